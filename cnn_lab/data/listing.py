"""What a folder or a table says about its files, before any of them is opened."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cnn_lab.runs.result import Skipped
from cnn_lab.runs.split import SplitName, SplitRow

SPLIT_WORDS: dict[str, SplitName] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


@dataclass
class Listing:
    files: list[SplitRow]
    """Data with no splits of its own is all in `train`."""
    notes: list[str] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)


@dataclass(frozen=True)
class Files:
    """What a source gives when its images are files. They are decoded and cached for it."""

    root: Path
    origin: str
    """The setting that names the data, as messages show it."""
    list: Callable[[Collection[str]], Listing]
    """Lists the files. It is given a trained model's classes, or none for a new run."""
    multi_label: bool = False
    """True makes the data multi-label even if every image has exactly one label."""
    distinct: bool = False
    """True where no image is a copy of another, however alike they look."""
    training_images: int | None = None
    """Their number, where listing them is slow."""
    decode: "Callable[[Any, Any], Any] | None" = None
    """Stands in for the cache, where the images only go by the names of files."""


def folded(name: str) -> str:
    """The same for a name however its accents are composed and whatever its letter case."""
    return unicodedata.normalize("NFC", name).casefold()


def class_key(name: str) -> str:
    """Spellings of one class share this. Single letters keep their case: `a` is not `A`."""
    composed = unicodedata.normalize("NFC", name.strip())
    return composed.casefold() if len(composed) > 1 else composed


def usual_spellings(names: Iterable[str]) -> dict[str, str]:
    """The commonest spelling of each class, by its `class_key`."""
    spellings: dict[str, str] = {}
    for name, _ in sorted(Counter(names).items(), key=lambda item: (-item[1], item[0])):
        spellings.setdefault(class_key(name), unicodedata.normalize("NFC", name.strip()))
    return spellings
