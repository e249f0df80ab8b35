"""Where things are kept, files that are whole or absent, and CSV cells that stay text."""

import csv
import io
import os
import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import platformdirs

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
_RENAME_PAUSES = (0.01, 0.03, 0.1, 0.3, 1, 1, 2)  # in seconds
PARTIAL = ".*.partial"
"""Matches the unfinished files that a kill leaves."""


def user_path(path: str | os.PathLike[str]) -> Path:
    """Absolute, with links left as named."""
    return Path(os.path.abspath(expand_home(path)))  # noqa: PTH100


def expand_home(path: str | os.PathLike[str]) -> Path:
    """Unlike pathlib, this takes `~photos` as a plain name."""
    if os.name == "nt" and Path(path).parts[:1] != ("~",):  # there, any name passes for a user's
        return Path(path)
    return Path(os.path.expanduser(path))  # noqa: PTH111


def data_home() -> Path:
    """Where downloads, the demo data, decoded images and compiled kernels are kept."""
    named = os.environ.get("CNN_LAB_HOME")
    return user_path(named) if named else platformdirs.user_cache_path("cnn_lab", appauthor=False)


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path` and swap it in, so that a kill or a full disk leaves the old file."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _rename(partial, path)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        partial.unlink(missing_ok=True)


def _rename(source: Path, target: Path) -> None:
    """Windows refuses while a virus scanner or a sync client has either file open."""
    for pause in _RENAME_PAUSES:
        try:
            source.replace(target)
            return
        except PermissionError:
            time.sleep(pause)
    source.replace(target)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="surrogateescape"))


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    write_text(path, csv_text(rows))


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([to_cell(c) if isinstance(c, str) else c for c in r] for r in rows)
    return text.getvalue()


def to_cell(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text


def from_cell(cell: str) -> str:
    return cell.removeprefix("'")
