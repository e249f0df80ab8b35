"""Make Windows's shells and console behave as the others do."""

import glob
import os
import re
import shlex
import sys
from collections.abc import Iterable

from cnn_lab.system.storage import expand_home


def arguments() -> list[str]:
    """The command's words. Windows's shells leave `*.jpg` to the program."""
    if os.name != "nt":
        return sys.argv[1:]
    return [match for word in sys.argv[1:] for match in _matches(word) or [word]]


def _matches(word: str) -> list[str]:
    if "*" not in word and "?" not in word:  # no name on Windows holds them, but many hold a [
        return []
    return sorted(glob.glob(str(expand_home(word)).replace("[", "[[]")))  # noqa: PTH207


def prepare_streams() -> None:
    """Let any name be printed. Windows would write a file or a pipe in a small, local code page."""
    encoding = "utf-8" if os.name == "nt" and not os.environ.get("PYTHONIOENCODING") else None
    if encoding:  # a sweep's workers write to the same streams
        os.environ["PYTHONIOENCODING"] = f"{encoding}:backslashreplace"
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding=encoding, errors="backslashreplace")  # type: ignore[union-attr]


def join(words: Iterable[str]) -> str:
    """A command line for this system's shell; on Windows, for both cmd and PowerShell."""
    return " ".join(map(_quoted, words)) if os.name == "nt" else shlex.join(words)


def _quoted(word: str) -> str:
    if re.fullmatch(r"[\w+=:./\\-]+", word):
        return word
    # Backslashes count only before a quotation mark.
    escaped = re.sub(r'(\\*)("|\Z)', r"\1\1\2", word).replace('"', '\\"')
    return f'"{escaped}"'
