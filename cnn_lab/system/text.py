"""Paths, commands, lists and scores as they appear in messages."""

import os
import shlex
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path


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
