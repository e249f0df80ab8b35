"""Find a stored run's own data wherever it now lies, and tell it from other data."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from cnn_lab.data.cache import cached_files
from cnn_lab.data.dataset import Dataset
from cnn_lab.data.earlier import lineage
from cnn_lab.data.images import Decoding
from cnn_lab.data.listing import Files, class_key
from cnn_lab.data.prepare import load_stored
from cnn_lab.data.sources import load_dataset, read_source
from cnn_lab.runs.folder import RunFolder
from cnn_lab.runs.split import SCORED, SplitRow, scored_rows
from cnn_lab.settings import Settings
from cnn_lab.settings.data import DataSettings
from cnn_lab.system.console import stderr
from cnn_lab.system.errors import DamagedFile, UserError


def find_own(run: RunFolder, stored: Settings, data: DataSettings) -> Dataset | None:
    """The run's validation and test images if `data` is its own, maybe in a new place."""
    if _source_keys(data) == _source_keys(stored.data):
        return load_own(run, stored, data)
    try:
        recorded, result = run.read_split() or [], run.result
    except DamagedFile as damage:
        if run.split_file.exists():
            raise
        stderr.print(f"{damage}\nWithout it, the run's own images go unnoticed.", style="yellow")
        return None
    source = read_source(data, stored.model.size)
    if isinstance(source, Files) != bool(recorded):  # only files have a `split.csv`
        return None
    only_moved = _source_keys(data, "root") == _source_keys(stored.data, "root")
    if isinstance(source, Files) and not only_moved:
        relisted = source.list(result.classes).files
        # Corrections change labels, so with them the paths have to do.
        names = _paths if data.corrections else _labelled
        if not names(recorded) <= names(relisted):
            return None
    with suppress(UserError):
        dataset = load_own(run, stored, data)
        # Two sets often share names such as `cat/1.jpg`, so the names are not enough.
        if recorded and recorded[0].digest is None:
            return dataset if _is_in_digest_order(dataset, stored, data, recorded) else None
        if not isinstance(source, Files) or _has_most(source, stored, data, scored_rows(recorded)):
            return dataset
    return None


def load_own(run: RunFolder, stored: Settings, data: DataSettings) -> Dataset:
    """The images that the run scores, as they are now. Its notes say what has changed."""
    recorded, result = run.read_split(), run.result
    dataset = load_stored(run, data, stored.model.size, recorded, follow_changes=True)
    if recorded is None:
        dataset.require_counts({split: result.counts[split] for split in SCORED})
    trained = frozenset(row.group for row in recorded or [] if row.split == "train" and row.group)
    return replace(dataset, trained_groups=trained, out_of_fold=result.out_of_fold)


def _has_most(source: Files, stored: Settings, data: DataSettings, rows: list[SplitRow]) -> bool:
    decoding = Decoding.of(data, stored.model.size)
    entries = cached_files(source.root, [row.path for row in rows], decoding).entries
    same = sum(row.digest == entry.digest for row, entry in zip(rows, entries, strict=True))
    return 2 * same > len(rows)


def count_trained_on(run: RunFolder, stored: Settings, other: Dataset) -> int:
    """How many of `other`'s images are copies of those that the run's weights learnt from."""
    recorded = run.read_split() if run.split_file.exists() else None
    training = [row for row in recorded or [] if row.split == "train"]
    if training and training[0].digest is None:
        with suppress(UserError):  # the images may have gone
            training = load_dataset(
                stored.data, stored.model.size, training, follow_changes=True
            ).split_rows()
    if start := stored.model.init_from:
        with suppress(UserError):  # that run may have gone
            for earlier, _ in lineage([start]):
                training += [row for row in earlier.read_split() or [] if row.split == "train"]
    seen = {row.digest for row in training} - {None}
    return sum(row.digest in seen for row in other.split_rows())


def _is_in_digest_order(
    scored: Dataset, stored: Settings, data: DataSettings, recorded: list[SplitRow]
) -> bool:
    """A `split.csv` without digests still lists each split's images in digest order."""
    dataset = scored
    with suppress(UserError):  # the training images are more evidence, if they are there
        dataset = load_dataset(data, stored.model.size, recorded, scored.task)
    assert dataset.digests is not None
    steps = np.concatenate([np.diff(dataset.digests[rows]) for rows in dataset.splits.values()])
    joins = 2 if stored.data.folds else 0  # both sides of a fold draw on two such lists
    # Other images are out of order at every second step. An edited image costs one step.
    return len(steps) > 0 and int((steps < 0).sum()) <= joins + len(steps) // 8


def _source_keys(data: DataSettings, *ignored: str) -> dict[str, object]:
    """The keys that say which images and labels are meant."""
    return data.model_dump(exclude={*DataSettings.model_fields, "side_files", *ignored} - {"type"})


def _paths(files: list[SplitRow]) -> set[object]:
    return {file.path for file in files}


def _labelled(files: list[SplitRow]) -> set[object]:
    return {(file.path, frozenset(map(class_key, file.labels))) for file in files}
