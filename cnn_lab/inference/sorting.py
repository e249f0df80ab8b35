"""`predict --sort`: copy pictures into a folder for each label. No file is ever replaced."""

import filecmp
import hashlib
import itertools
import os
import re
import secrets
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from cnn_lab.data.listing import folded
from cnn_lab.inference.answers import Prediction

UNSURE, UNFAMILIAR, NO_LABEL = "_unsure", "_unfamiliar", "_no_label"
MOST_NAME_BYTES = 200  # of the usual 255, leaving room for a suffix
# What some file system refuses or changes, and starts that would hide a folder or pass for ours.
_UNSAFE = re.compile(
    r'[\x00-\x1f<>:"/\\|?*%]|^[._ ]|[. ]\Z|^(?=(con|prn|aux|nul|com\d|lpt\d)(\.|\Z)).', re.I
)


class Sorter:
    def __init__(self, root: Path, classes: Sequence[str]) -> None:
        self.root, self.copied, self.present = root, 0, 0
        self._folders = folder_names(classes)

    def add(self, prediction: Prediction) -> None:
        assert prediction.path is not None
        names = [self._folders[label] for label in prediction.given] or [NO_LABEL]
        above = self.root / UNSURE if prediction.doubt else self.root
        for name in [UNFAMILIAR] if prediction.doubt == "unfamiliar" else names:
            self._copy(prediction.path, (self.root if name == UNFAMILIAR else above) / name)

    def _copy(self, source: Path, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        target = folder / source.name
        for attempt in itertools.count():
            if not os.path.lexists(target):
                break
            if target.is_file() and filecmp.cmp(source, target, shallow=False):
                self.present += 1
                return
            # Named by content, so that a second call finds it at once among many of one name.
            mark = hashlib.sha256(source.read_bytes() + bytes(attempt)).hexdigest()[:8]
            target = folder / f"{_shortened(source.stem)}-{mark}{source.suffix}"
        partial = folder / f".{secrets.token_hex(8)}.partial"
        try:
            shutil.copy2(source, partial)
            partial.rename(target)
        finally:
            partial.unlink(missing_ok=True)
        self.copied += 1


def folder_names(classes: Sequence[str]) -> dict[str, str]:
    """A different name for each class, also where letter case counts for nothing."""
    names = {name: _UNSAFE.sub(lambda found: f"%{ord(found[0]):02X}", name) for name in classes}
    alike = Counter(folded(_shortened(name)) for name in names.values())
    for label, name in names.items():
        if (short := _shortened(name)) != name or alike[folded(short)] > 1:
            names[label] = f"{short}%{hashlib.sha256(os.fsencode(label)).hexdigest()[:8]}"
    return names


def _shortened(name: str) -> str:
    while len(os.fsencode(name)) > MOST_NAME_BYTES:
        name = name[: min(len(name) - 1, MOST_NAME_BYTES)]
    return name
