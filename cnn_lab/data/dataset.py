"""What every source yields: uint8 images, labels, class names and the split."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from cnn_lab.data.listing import class_key
from cnn_lab.runs.result import Skipped
from cnn_lab.runs.split import SplitName, SplitRow
from cnn_lab.settings.size import Size
from cnn_lab.system.errors import UserError, suggest
from cnn_lab.system.text import some
from cnn_lab.task import Task


@dataclass(frozen=True)
class Dataset:
    task: Task
    pixels: np.ndarray
    """(images, height, width, 3) uint8, often memory-mapped: index it, never copy it whole."""
    labels: np.ndarray
    """Each row's label, as the task encodes it."""
    splits: dict[SplitName, np.ndarray]
    """The rows of `pixels` and `labels` in train, val and test; any but train may be empty.

    Rows in no split are left-overs of the cache, so a row's number says nothing about its image.
    """
    paths: list[str] | None = None
    """Each row's file, relative to the data's root; None where images are not files."""
    root: Path | None = None
    """Where those files lie."""
    digests: np.ndarray | None = None
    """For files, a number that each row shares with the copies of its image."""
    groups: list[str] | None = None
    """For files, each row's group: one that the user named, or an image and its near copies."""
    copy_sets: np.ndarray | None = None
    """Where the user named groups, a number that each row shares with its near copies."""
    skipped: list[Skipped] = field(default_factory=list)
    origin: str = "The data"
    """The setting that names the data, as messages show it."""
    source_size: str = ""
    """The images' size before resizing, in words for the run's first lines."""
    aspects: np.ndarray = field(default_factory=lambda: np.ones(1))
    """The images' widths over their heights before resizing, in no order."""
    bands: Mapping[int, int] = field(default_factory=dict)
    """How many images have each number of bands or pages."""
    extents: Mapping[int, tuple[float, float]] = field(default_factory=dict)
    """By row, where the values of an image of more than 8 bits lie."""
    measured_range: tuple[float, float] | None = None
    """What `data.range` was found to be, where it was not given."""
    notes: list[str] = field(default_factory=list)
    """Sentences on what a careful person would check: duplicates, conflicts, guesses made."""
    trained_groups: frozenset[str] = frozenset()
    """Groups with training images that were not loaded."""
    out_of_fold: bool = False
    """Whether `val` is empty, and cross-validation scores the training images in its place."""

    @property
    def classes(self) -> list[str]:
        return self.task.classes

    @property
    def size(self) -> Size:
        return Size(*self.pixels.shape[1:3])

    @property
    def rows(self) -> np.ndarray:
        """The rows of all splits."""
        return np.concatenate(list(self.splits.values()))

    @property
    def counts(self) -> dict[SplitName, int]:
        return {split: len(self.rows_of(split)) for split in self.splits}

    @property
    def keys(self) -> np.ndarray:
        """A number for each row that names its image in any run on this data."""
        return np.arange(len(self.pixels)) if self.digests is None else self.digests

    def group_names(self, rows: np.ndarray) -> list[str]:
        return [self.groups[row] if self.groups else str(row) for row in rows.tolist()]

    def regrouped(self, renamed: Mapping[str, str]) -> "Dataset":
        """With some groups joined to others."""
        groups = self.group_names(np.arange(len(self.pixels)))
        return replace(self, groups=[renamed.get(name, name) for name in groups])

    def shares_scored_group(self) -> np.ndarray:
        """For each training image, whether the val or test split has its group or a copy."""
        scored = np.concatenate([self.splits["val"], self.splits["test"]])
        return self._related(self.splits["train"], scored)

    def _related(
        self, rows: np.ndarray, others: np.ndarray, more: Iterable[str] = ()
    ) -> np.ndarray:
        """For each row, whether it is a copy of one of `others`, or in their groups or `more`."""
        groups = {*self.group_names(others), *more}
        copied = np.isin(self.keys[rows], self.keys[others])
        return copied | np.array([name in groups for name in self.group_names(rows)], bool)

    def leaked(self, split: SplitName) -> np.ndarray:
        """For each image of the user's own `split`, whether its group is also trained on."""
        rows = self.rows_of(split)
        if self.groups is None or (split == "val" and self.out_of_fold):
            return np.zeros(len(rows), bool)
        return self._related(rows, self.splits["train"], self.trained_groups)

    def rows_of(self, split: SplitName) -> np.ndarray:
        """The rows that a split's score is taken on."""
        return self.splits["train" if split == "val" and self.out_of_fold else split]

    def path(self, row: int) -> str:
        """An image's name in tables and on the page."""
        return self.paths[row] if self.paths else f"image {row}"

    @property
    def fingerprint(self) -> str | None:
        """Where images are not files, a hash of every label and of a few hundred images."""
        if self.paths is not None:
            return None
        spaced = self.pixels[:: 1 + len(self.pixels) // 256]
        return hashlib.sha256(self.labels.tobytes() + spaced.tobytes()).hexdigest()[:16]

    def require_counts(self, recorded: dict[SplitName, int]) -> None:
        if any(self.counts[split] != count for split, count in recorded.items()):
            raise UserError(
                f"The run had {recorded} images, but its data now has {self.counts}. "
                "Restore the data, or name where it is with data.root=DIR."
            )

    def class_counts(self, split: SplitName) -> np.ndarray:
        return self.task.counts(self.labels[self.rows_of(split)])

    def sample(self, count: int) -> np.ndarray:
        """The same few training images on every call."""
        return self.pixels[self.sample_rows(count)]

    def sample_rows(self, count: int) -> np.ndarray:
        return np.random.default_rng(0).permutation(self.splits["train"])[:count]

    def split_rows(self, folds: Mapping[int, int] | None = None) -> list[SplitRow]:
        """The contents of `split.csv`, which is empty where images are not files."""
        if self.paths is None or self.digests is None:
            return []
        digests, folds = self.digests.tolist(), folds or {}
        return [
            SplitRow(
                self.paths[row],
                self.label_names(row),
                split,
                digests[row],
                self.groups[row] if self.groups else None,
                folds.get(digests[row]) if split == "train" else None,
            )
            for split, rows in self.splits.items()
            for row in rows.tolist()
        ]

    def label_names(self, row: int) -> tuple[str, ...]:
        return self.task.names(self.labels[row])


def encode_labels(
    task: Task, names: Iterable[tuple[str, ...]], rows: np.ndarray, total: int
) -> np.ndarray:
    """Labels for `total` rows, of which `rows` have these class names."""
    names, by_key = list(names), {class_key(name): i for i, name in enumerate(task.classes)}
    index_of = {name: by_key.get(class_key(name), -1) for name in set().union(*names)}
    if unknown := sorted(name for name, index in index_of.items() if index < 0):
        raise UserError(
            f"The run was not trained on the class {some(unknown, 10)}. "
            f"{suggest(unknown[0], task.classes)}"
        )
    encoded = task.encode([[index_of[name] for name in each] for each in names])
    labels = np.zeros((total, *encoded.shape[1:]), encoded.dtype)
    labels[rows] = encoded
    return labels
