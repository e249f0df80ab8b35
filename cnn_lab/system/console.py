"""Printing. Names and paths are users' text, so nothing is read as markup."""

import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.table import Table

from cnn_lab.system.notebook import in_notebook, notebook_bar

Advance = Callable[..., None]
"""Moves a progress bar on by an amount. Its `total` may be given late."""


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """A run goes on without its reader, as in `cnn-lab … | head`."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


# In a notebook, rich would make each line an output of its own.
_plain = partial(_Console, markup=False, highlight=False, emoji=False, force_jupyter=False)
console, stderr = _plain(soft_wrap=True), _plain(soft_wrap=True, stderr=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], names: int = 1) -> None:
    """The first `names` columns are set left, the rest right. No cell is cut or wrapped."""
    table = Table(box=None, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(name, justify="left" if index < names else "right")
    for row in rows:
        table.add_row(*row)
    _plain(width=10_000).print(table)


@contextmanager
def progress_bar(label: str, total: int | None, done: int = 0) -> Iterator[Advance]:
    """Yields the function that advances a bar, which only a terminal or a notebook shows."""
    if in_notebook():
        with notebook_bar(label, total, done) as advance:
            yield advance
        return
    screen = console if console.file.isatty() else stderr  # lines are printed above its bar
    if not screen.file.isatty() or multiprocessing.parent_process():  # workers share one screen
        yield lambda amount, total=None: None
        return
    from rich.progress import Progress

    with Progress(
        console=screen, transient=True, redirect_stdout=False, refresh_per_second=2
    ) as bar:
        task = bar.add_task(label, total=total, completed=done)
        yield lambda amount, total=None: bar.update(task, advance=amount, total=total)
