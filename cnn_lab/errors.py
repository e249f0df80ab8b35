"""The error that users see: a short message, exit status 2, no traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class UserError(Exception):
    """Bad config or data. The message names the key or file, and the remedy."""


def suggest(word: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name or, with none near, all of them."""
    names = list(valid)
    near = difflib.get_close_matches(word.lower(), names, n=1)
    if near:
        return f"Did you mean {near[0]}?"
    return f"Choose from: {', '.join(names[:30])}{', …' if names[30:] else '.'}"


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"This needs {error.name}, which is not installed. "
            f'In your clone of cnn-lab, run: pip install ".[{extra}]"'
        ) from error
