"""The error that users see: a short message, exit status 2, no traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class UserError(Exception):
    """Bad config or data. The message names the key or file, and the remedy."""


class UnknownKeyError(UserError):
    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


def suggest(word: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name or, with none near, all of them."""
    names = list(valid)
    near = difflib.get_close_matches(word.lower(), names, n=1)
    if near:
        return f"Did you mean {near[0]}?"
    return f"Choose from: {', '.join(names[:30])}{', …' if names[30:] else '.'}"


def missing_extra(what: str, extra: str) -> str:
    return f'{what} is not installed. In your clone of cnn-lab, run: pip install ".[{extra}]"'


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(missing_extra(str(error.name), extra)) from error
