"""A stored run's own data, wherever it now lies, told from other data."""

import math
from contextlib import suppress

import numpy as np

from cnn_lab.data.dataset import Dataset
from cnn_lab.data.listing import class_key
from cnn_lab.data.sources import load_dataset
from cnn_lab.data.table import list_table
from cnn_lab.errors import UserError
from cnn_lab.inference.model import Model
from cnn_lab.runs import SCORED, RunFolder, SplitRow
from cnn_lab.settings.data import AnyData, Cifar10, Csv, DataSettings

SAME_LOSS = 1e-4  # relative; another processor's rounding is far smaller


def find_own(run: RunFolder, model: Model, data: AnyData) -> Dataset | None:
    """The run's validation and test images if `data` is its own, maybe in a new place."""
    stored = model.settings.data
    if _source(data) == _source(stored):
        return load_own(run, model, data)
    if isinstance(data, Cifar10) != isinstance(stored, Cifar10) or (
        isinstance(data, Csv)
        and _source(data, "root") != _source(stored, "root")  # another table
        and not _labelled(run.read_split() or []) <= _labelled(list_table(data).files)
    ):
        return None
    with suppress(UserError):
        as_trained = load_own(run, model, data.model_copy(update={"resize": stored.resize}))
        if _has_same_content(run, model, as_trained):
            return load_own(run, model, data)
    return None


def _has_same_content(run: RunFolder, model: Model, dataset: Dataset) -> bool:
    """Two sets often share names such as `cat/1.jpg`, so the names are not enough."""
    result = run.result
    if result.val or result.test:
        return all(
            math.isclose(now["loss"] or 0, then["loss"] or 0, rel_tol=SAME_LOSS, abs_tol=1e-7)
            for split, (now, _) in model.evaluate(dataset).items()
            if (then := getattr(result, split))
        )
    if dataset.digests is None:
        return True
    # An unfinished run has no scores, but `split.csv` lists images in the order of their digests.
    steps = np.concatenate([np.diff(dataset.digests[dataset.splits[split]]) for split in SCORED])
    joins = 1 if model.settings.data.folds else 0  # a fold draws on two such lists
    return len(steps) > 0 and int((steps < 0).sum()) <= joins


def load_own(run: RunFolder, model: Model, data: AnyData) -> Dataset:
    recorded, result = run.read_split(), run.result
    if recorded is None and not isinstance(data, Cifar10):
        raise UserError(
            f"{run.split_file} is missing, so the run's validation images are unknown. "
            "Restore it, or score other data with data=folder data.root=DIR."
        )
    # Training images are not scored, so one that has gone since is no obstacle.
    scored = recorded and [row for row in recorded if row.split != "train"]
    if isinstance(data, Csv):  # the scored images alone may happen to have one label each
        data = data.model_copy(update={"multi_label": model.multi_label})
    dataset = load_dataset(data, model.network.image_size, scored or recorded, model.classes)
    dataset.require_counts({split: result.counts[split] for split in SCORED})
    return dataset


def count_trained_on(run: RunFolder, model: Model, other: Dataset) -> int:
    """How many of `other`'s images are copies of training images, if those are still at hand."""
    training = [row for row in run.read_split() or [] if row.split == "train"]
    with suppress(UserError):
        if training and other.digests is not None:
            own = load_dataset(model.settings.data, model.network.image_size, training)
            assert own.digests is not None
            seen = own.digests[own.splits["train"]]
            return int(np.isin(other.digests[other.splits["test"]], seen).sum())
    return 0


def _source(data: AnyData, *ignored: str) -> dict[str, object]:
    """The keys that say which images and labels are meant."""
    return data.model_dump(exclude={*DataSettings.model_fields, *ignored} - {"type"})


def _labelled(files: list[SplitRow]) -> set[tuple[str, frozenset[str]]]:
    return {(file.path, frozenset(map(class_key, file.labels))) for file in files}
