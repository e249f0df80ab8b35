"""The command line: words become calls, and errors become messages and exit statuses."""

import atexit
import os
import sys
from typing import NoReturn

from cnn_lab.cli.arguments import parse_arguments
from cnn_lab.system import process, shell
from cnn_lab.system.errors import UserError
from cnn_lab.system.signals import Interrupted, raise_on_signals


def main() -> NoReturn:
    ended: list[int] = []
    atexit.register(_leave, ended)  # first, so that it runs after every library's own handler
    raise_on_signals()
    process.allow_tuning()
    shell.prepare_streams()
    try:
        name, arguments = parse_arguments(shell.arguments())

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
    ended.append(status)
    sys.exit(status)


def _leave(ended: list[int]) -> None:
    """Skip taking torch's modules apart, which would add most of a second to every command."""
    if ended:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(ended[0])
