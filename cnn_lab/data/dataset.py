"""What every source yields: uint8 images, labels, class names and the split."""

from dataclasses import dataclass, field

import numpy as np

from cnn_lab.errors import UserError
from cnn_lab.runs import Skipped, SplitName, SplitRow


@dataclass(frozen=True)
class Dataset:
    classes: list[str]
    pixels: np.ndarray
    """(images, side, side, 3) uint8, often memory-mapped: index it, never copy it whole."""
    labels: np.ndarray
    """int64 class indices, or (images, classes) of 0 and 1 for multi-label data."""
    splits: dict[SplitName, np.ndarray]
    """The rows of `pixels` and `labels` in train, val and test; any but train may be empty.

    Rows in no split are left-overs of the cache, so a row's number says nothing about its image.
    """
    paths: list[str] | None = None
    """Each row's file, relative to the data's root; None where images are not files."""
    digests: np.ndarray | None = None
    """For files, a number that each row shares with the copies of its image."""
    skipped: list[Skipped] = field(default_factory=list)
    source_size: str = ""
    """The images' size before resizing, in words for the run's first lines."""
    notes: list[str] = field(default_factory=list)
    """Sentences on what a careful person would check: duplicates, conflicts, guesses made."""

    @property
    def multi_label(self) -> bool:
        return self.labels.ndim == 2

    @property
    def counts(self) -> dict[SplitName, int]:
        return {name: len(rows) for name, rows in self.splits.items()}

    def require_counts(self, recorded: dict[SplitName, int]) -> None:
        if any(self.counts[split] != count for split, count in recorded.items()):
            raise UserError(
                f"The run had {recorded} images, but its data now has {self.counts}. "
                "Restore the data, or name where it is with data.root=DIR."
            )

    def class_counts(self, split: SplitName) -> np.ndarray:
        labels = self.labels[self.splits[split]]
        if self.multi_label:
            return labels.sum(0, dtype=np.int64)
        return np.bincount(labels, minlength=len(self.classes))

    def split_rows(self) -> list[SplitRow]:
        """The contents of `split.csv`; empty where images are not files."""
        if self.paths is None:
            return []
        return [
            SplitRow(self.paths[row], self.label_names(row), split)
            for split, rows in self.splits.items()
            for row in rows
        ]

    def label_names(self, row: int) -> tuple[str, ...]:
        indices = self.labels[row].nonzero()[0] if self.multi_label else [self.labels[row]]
        return tuple(self.classes[index] for index in indices)
