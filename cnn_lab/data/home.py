"""Making something in the data home: the lock on it, and the progress bar."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from cnn_lab.errors import UserError


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """Be the only process that works on `target`, a path in the data home."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(target.with_name(f".{target.name}.lock")):
            yield
    except OSError as error:
        raise UserError(
            f"Cannot write {target}: {error.strerror or error}. "
            "Make room there, or set CNN_LAB_HOME to another folder."
        ) from error


@contextmanager
def progress(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yields the function that advances a bar, which only a terminal shows."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total)
        yield lambda amount: bar.advance(task, amount)
