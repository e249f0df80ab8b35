"""Printing. Names and paths are users' text, so nothing is read as markup."""

import multiprocessing
import os
import shlex
import subprocess
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.table import Table

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
stderr = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], names: int = 1) -> None:
    """The first `names` columns are set left, the rest right. No cell is cut or wrapped."""
    table = Table(box=None, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(name, justify="left" if index < names else "right")
    for row in rows:
        table.add_row(*row)
    Console(markup=False, highlight=False, emoji=False, width=10_000).print(table)


@contextmanager
def progress_bar(label: str, total: int | None, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yields the function that advances a bar, which only a terminal shows."""
    screen = console if console.file.isatty() else stderr  # lines are printed above its bar
    if not screen.file.isatty() or multiprocessing.parent_process():  # workers share one screen
        yield lambda _: None
        return
    from rich.progress import Progress

    with Progress(
        console=screen, transient=True, redirect_stdout=False, refresh_per_second=2
    ) as bar:
        task = bar.add_task(label, total=total, completed=done)
        yield lambda amount: bar.advance(task, amount)


def shown(path: Path) -> str:
    """A path as short as the working folder allows."""
    here = Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) and path != here else path)


def command(*words: str | Path) -> str:
    """A command that can be pasted into this system's shell."""
    texts = [shown(word) if isinstance(word, Path) else word for word in words]
    return subprocess.list2cmdline(texts) if os.name == "nt" else shlex.join(texts)


def some(items: Iterable[str], most: int = 3, separator: str = ", ") -> str:
    """The first few items, and how many more there are."""
    every = list(items)
    rest = f" and {len(every) - most:,} more" if len(every) > most else ""
    return separator.join(every[:most]) + rest


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_scores(scores: Mapping[str, float | None]) -> str:
    return ", ".join(
        f"{name} not finite"
        if value is None
        else f"loss {value:.3f}"
        if name == "loss"
        else f"{name} {value:.2f}%"
        for name, value in scores.items()
    )
