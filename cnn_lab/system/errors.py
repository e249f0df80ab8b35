"""The error that users see: a short message, exit status 2, no traceback."""

import difflib
import importlib
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from types import ModuleType


class UserError(Exception):
    """Bad config or data. The message names the key or file, and the remedy."""


class UnknownKeyError(UserError):
    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


class DamagedFile(UserError):
    """A stored file is missing, cut short or overwritten."""

    def __init__(self, message: str, file: Path = Path()) -> None:
        super().__init__(message)
        self.file = file


def suggest(word: str, valid: Iterable[str], prefix: str = "") -> str:
    """A sentence that offers the nearest valid name or, with none near, all of them."""
    names = list(valid)
    near = difflib.get_close_matches(word.lower(), names, n=1)
    near = near or [name for name in names if sorted(name) == sorted(word)]  # as in `rl`
    if near:
        return f"Did you mean {prefix}{near[0]}?"
    return f"Choose from: {', '.join(names[:30])}{', …' if names[30:] else '.'}"


def missing_extra(what: str, extra: str) -> str:
    requirements = (line.partition(";") for line in metadata.requires("cnn-lab") or [])
    packages = [f'"{name.strip()}"' for name, _, when in requirements if extra in when]
    return f"{what} is not installed. Add the {extra} extra: pip install {' '.join(packages)}"


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(missing_extra(str(error.name), extra)) from error
