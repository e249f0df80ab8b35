"""The command line: words become calls, and errors become messages and exit statuses."""

import gc
import os
import sys
from typing import NoReturn

from cnn_lab.cli.arguments import parse_arguments
from cnn_lab.errors import UserError
from cnn_lab.signals import Interrupted, raise_on_signals


def main() -> NoReturn:
    raise_on_signals()
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        name, arguments = parse_arguments(sys.argv[1:])

        from cnn_lab.cli.commands import COMMANDS

        status = COMMANDS[name](arguments)
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        status = 2
    except Interrupted as interrupted:
        status = interrupted.exit_status
    except BrokenPipeError:  # as in `cnn-lab predict … | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    except OSError as error:
        print(f"Error: {error}", file=sys.stderr)
        status = 1
    gc.freeze()  # or exit spends most of a second collecting torch's objects
    sys.exit(status)
