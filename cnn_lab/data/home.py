"""Making something in the data home, safely."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import filelock

from cnn_lab.system.console import stderr
from cnn_lab.system.errors import UserError

if sys.platform != "win32":  # which by itself keeps a file that is in use
    import fcntl


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """Be the only process that works on `target`, a path in the data home."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with _wait_for(target):
            yield
    except OSError as error:
        raise UserError(
            f"Cannot write {target}: {error.strerror or error}. "
            "Make room there, or set CNN_LAB_HOME to another folder."
        ) from error


def _wait_for(target: Path) -> AbstractContextManager[object]:
    try:
        return _lock(target).acquire(timeout=3)
    except filelock.Timeout:
        stderr.print(f"Waiting for another process that is writing {target}.")
        return _lock(target).acquire()


def only_if_idle(target: Path) -> AbstractContextManager[object]:
    """As `writing`, but it raises an `OSError` where that would wait."""
    return _lock(target).acquire(blocking=False)


def _lock(target: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(target.with_name(f".{target.name}.lock"))


def mark_in_use(file: BinaryIO) -> None:
    """The mark lasts while the file is open or mapped, and other machines see it over NFS."""
    if sys.platform != "win32":
        with suppress(OSError):  # without locks, `remove_unused` removes nothing
            fcntl.flock(file, fcntl.LOCK_SH)


def remove_unused(path: Path) -> None:
    """It raises an `OSError` if the file is in use. Over NFS, removing it would crash that job."""
    if sys.platform != "win32":
        with path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    path.unlink()


@contextmanager
def whole_folder(target: Path) -> Iterator[Path]:
    """A folder to fill, which then becomes `target`: that appears whole or not at all."""
    partial = target.with_name(f".{target.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)  # left by a kill
    partial.mkdir()
    try:
        yield partial
        if target.is_dir():
            for other in list(target.iterdir()):  # whatever the user left there stays
                other.replace(partial / other.name)
            target.rmdir()
        partial.replace(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
