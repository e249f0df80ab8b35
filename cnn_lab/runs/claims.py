"""Claiming a folder for a run or a sweep, so that nothing is overwritten or trained twice."""

import itertools
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from cnn_lab.runs.folder import LOCK, RunFolder
from cnn_lab.runs.sweep import SweepFolder
from cnn_lab.system.errors import UserError
from cnn_lab.system.ranks import is_writer
from cnn_lab.system.text import command


@contextmanager
def claim(wanted: Path | None) -> Iterator[Path]:
    """An empty folder, locked: the one asked for, or a new one under `outputs/`."""
    is_new = wanted is None or not wanted.exists()
    try:
        if wanted is None:
            folder = _new_folder()
        else:
            folder = wanted
            refuse_used(folder)
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot make {error.filename}: {error.strerror}. Choose a folder with hydra.run.dir=."
        ) from error
    with ExitStack() as afterwards, locked(folder):
        refuse_used(folder)  # another process may have been quicker
        for left in [entry for entry in folder.iterdir() if entry.name != LOCK]:
            shutil.rmtree(left) if left.is_dir() else left.unlink()
        try:
            yield folder
        except UserError:
            if is_new and _is_unused(folder):
                shutil.rmtree(folder, ignore_errors=True)
                afterwards.callback(_remove_if_empty, folder)  # Windows keeps it while it is locked
            raise


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def refuse_used(folder: Path | None) -> None:
    if is_writer() and folder and folder.is_dir() and not _is_unused(folder):
        run = RunFolder(folder)
        resumable = run.config_file.is_file() or run.started or SweepFolder(folder).exists
        resume = command("cnn-lab", "resume", run.path)
        rest = f", or continue what is there with: {resume}" if resumable else "."
        raise UserError(f"{folder} is not empty. Choose another folder{rest}")


def _is_unused(folder: Path) -> bool:
    return not any(folder.iterdir()) or RunFolder(folder).is_false_start


def _new_folder() -> Path:
    stem = Path("outputs", time.strftime("%Y-%m-%d"), time.strftime("%H-%M-%S")).absolute()
    stem.parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        folder = stem.with_name(f"{stem.name}-{number}") if number > 1 else stem
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes from training in `folder`. The system frees a dead process's lock."""
    if not is_writer():  # the first process of a run holds the lock for all
        yield
        return
    lock = filelock.FileLock(folder / LOCK, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"Another process is training in {folder}. Wait, or stop it.") from None
    except OSError as error:
        raise UserError(f"Cannot write in {folder}: {error.strerror}. Use a copy.") from error
    try:
        yield
    finally:
        lock.release()
