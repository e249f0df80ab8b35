"""Paths, commands, lists and scores as they appear in messages."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from cnn_lab.system import shell

_UNITS = {"GB": 1e9, "MB": 1e6, "kB": 1e3}


def shown(path: Path) -> str:
    """A path as short as the working folder allows."""
    here = Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) and path != here else path)


def command(*words: str | Path) -> str:
    """A command that can be pasted into this system's shell."""
    return shell.join(shown(word) if isinstance(word, Path) else word for word in words)


def some(items: Iterable[str], most: int = 3, separator: str = ", ") -> str:
    """The first few items, and how many more there are."""
    every = list(items)
    rest = f" and {len(every) - most:,} more" if len(every) > most else ""
    return separator.join(every[:most]) + rest


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def in_bytes(count: float) -> str:
    unit, size = next(each for each in _UNITS.items() if count >= each[1] or each[0] == "kB")
    return f"{count / size:,.1f} {unit}"


def format_scores(scores: Mapping[str, Any], metric: str | None = None) -> str:
    """The loss and the metrics. Given the run's `metric`, also its margin and its baseline."""
    parts = []
    for name, value in scores.items():
        if name == "loss":
            parts.append("loss not finite" if value is None else f"loss {value:.3f}")
        elif isinstance(value, float) and name not in ("margin", "baseline"):
            parts.append(f"{name} {value:.2f}%")
            if name == metric and "margin" in scores:
                parts[-1] += f" ± {scores['margin']:.1f} (baseline {scores['baseline']:.1f}%)"
    return ", ".join(parts)


def score_lines(
    split: str, scores: Mapping[str, Any], images: int, metric: str, out_of_fold: bool
) -> Iterator[str]:
    """A split's final scores, and what a reader should know about them."""
    name = "Validation" if split == "val" else "Test"
    how = ", each out of fold" if split == "val" and out_of_fold else ""
    yield f"{name} ({counted(images, 'image')}{how}): {format_scores(scores, metric)}"
    if clean := scores.get("without_leaks"):
        score = format_scores(clean, metric) or "none is left"
        yield f"  Without the {images - clean['images']:,} that leak from training: {score}"
    if scores.get("chose_epoch"):
        yield "  These images also chose the best epoch, so expect a little less on new ones."
