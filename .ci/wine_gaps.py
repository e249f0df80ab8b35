"""Stand in for what Windows has and Wine 8 lacks. Python under Wine runs this at its start."""

import _winapi
import ntpath

del _winapi.CopyFile2

MORE_DATA = 234
_final_name = ntpath._getfinalpathname


def _final_name_of_any_length(path):
    try:
        return _final_name(path)
    except OSError as error:
        if error.winerror != MORE_DATA:  # Wine's own buffer holds 260 characters
            raise
        return ntpath.abspath(path)


ntpath._getfinalpathname = _final_name_of_any_length
