"""Choose a new run's validation images, from the user's split, an earlier run's or a draw."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from cnn_lab.data import corrections, notes
from cnn_lab.data.dataset import Dataset
from cnn_lab.data.earlier import earlier_sides
from cnn_lab.data.lots import dealt, drawn, require_groups
from cnn_lab.runs.result import DROPPED_LEAK, STRAY_COPY, TRAINED_ON, Skipped
from cnn_lab.runs.split import SCORED
from cnn_lab.settings.data import DataSettings
from cnn_lab.system.errors import UserError
from cnn_lab.system.text import shown, some


def for_training(dataset: Dataset, data: DataSettings, earlier: Sequence[Path] = ()) -> Dataset:
    """Check that the data can be trained on, and give it validation images if it has none."""
    was_trained, was_validated = earlier_sides(dataset, data.type, earlier)
    if dataset.paths is None:  # only now, since the earlier runs' draws followed the labels
        dataset = corrections.on_dataset(dataset, data.correction_tables)
    if len(dataset.classes) < 2:
        raise UserError(
            f"Training needs at least two classes, and {dataset.origin} has only "
            f"{some(dataset.classes) or 'unlabelled images'}. Add images of another class."
        )
    if not dataset.counts["train"]:
        raise UserError(f"{dataset.origin} has no labelled images in a train split.")
    dataset = _without_stray_copies(dataset, data, was_trained)
    found, own_split = [], dataset.counts["val"] > 0 and not data.train_on_val
    for split in ("test",) if data.folds or not own_split else SCORED:
        if (seen := was_trained[dataset.splits[split]]).any():
            dataset = _without(dataset, dataset.splits[split][seen], TRAINED_ON)
            found.append(f"Left out {seen.sum():,} of your {split} images, which were trained on.")
    rows = np.concatenate([dataset.splits["train"], dataset.splits["val"]])
    trained, validated = was_trained[rows], was_validated[rows]
    if own_split and not data.folds:
        held = np.isin(rows, dataset.splits["val"])
    else:
        held = _draw(dataset, rows, data, trained, validated)
    if own_split and data.folds:
        found.append(
            f"data.folds={data.folds} pools your train and val splits, and cuts them anew. If your "
            "split keeps patients or sites apart, they must be named by data.group."
        )
    if trained.any():
        found.append(
            f"The split follows {shown(earlier[0])}: its training images stay in training."
        )
    dataset = with_validation(dataset, rows, held, data)
    if data.drop_leaks:
        leaking = dataset.splits["train"][dataset.shares_scored_group()]
        dataset = _without(dataset, leaking, DROPPED_LEAK)
    if dataset.out_of_fold and trained.any():
        raise UserError(
            f"{shown(earlier[-1])} trained on these images, so cross-validation would flatter it. "
            "Add new images in a val folder, or set data.cross_validation=null."
        )
    if folds := data.cross_validation:
        require_groups(folds, len(set(dataset.group_names(dataset.splits["train"]))))
    return replace(dataset, notes=[*dataset.notes, *found, *notes.on_split(dataset, data)])


def _draw(
    dataset: Dataset,
    rows: np.ndarray,
    data: DataSettings,
    trained: np.ndarray,
    validated: np.ndarray,
) -> np.ndarray:
    """Which of `rows` go to validation, given those that earlier runs trained and validated on."""
    task, labels, names = dataset.task, dataset.labels[rows], dataset.group_names(rows)
    strata = task.strata(labels)
    held = drawn(strata, names, data) if dataset.paths else dealt(strata, rows, data)
    _, groups = np.unique(names, return_inverse=True)
    if not data.folds and dataset.paths:
        # A class that would have no training image gets one of its groups back.
        for index in np.flatnonzero((task.counts(labels[~held]) == 0) & (task.counts(labels) > 0)):
            own = (
                place
                for place, label in enumerate(labels)
                if task.classes[index] in task.names(label)
            )
            held &= groups != groups[next(own)]
    if not data.folds and (data.val_fraction or data.cross_validation):
        held |= np.isin(groups, groups[validated])
    return held & ~np.isin(groups, groups[trained])


def _without_stray_copies(dataset: Dataset, data: DataSettings, trained: np.ndarray) -> Dataset:
    """A few large groups cannot be joined over a copy, so only one of them keeps the picture."""
    if dataset.copy_sets is None:
        return dataset
    test, val, train = (dataset.splits[split] for split in ("test", "val", "train"))
    # The first copy stays. After one that an earlier run trained on, no other may be validated.
    rows = np.concatenate([test, val, train[trained[train]], train[~trained[train]]])
    _, first, sets = np.unique(dataset.copy_sets[rows], return_index=True, return_inverse=True)
    groups = np.array(dataset.group_names(rows))
    stray = rows[groups != groups[first][sets]]
    fixed = test if data.folds or data.train_on_val else np.concatenate([test, val])
    return _without(dataset, np.setdiff1d(stray, fixed), STRAY_COPY)


def _without(dataset: Dataset, rows: np.ndarray, reason: str) -> Dataset:
    splits = {split: own[~np.isin(own, rows)] for split, own in dataset.splits.items()}
    if not len(splits["train"]):
        raise UserError(
            f"No training image is left, since for each, {reason}. Cut anew with data.folds=5."
        )
    skipped = [Skipped(path=dataset.path(row), reason=reason) for row in rows.tolist()]
    return replace(dataset, splits=splits, skipped=[*dataset.skipped, *skipped])


def with_validation(
    dataset: Dataset, rows: np.ndarray, held: np.ndarray, data: DataSettings
) -> Dataset:
    dataset = replace(dataset, splits=dataset.splits | {"train": rows[~held], "val": rows[held]})
    return replace(dataset, out_of_fold=is_out_of_fold(dataset, data))


def is_out_of_fold(dataset: Dataset, data: DataSettings) -> bool:
    return bool(data.cross_validation and not len(dataset.splits["val"]))


def unusual_validation(dataset: Dataset, data: DataSettings) -> list[int] | None:
    """For data that is not files, the validation rows, unless the settings alone give them."""
    if dataset.paths:
        return None
    held = dataset.splits["val"]
    rows = np.sort(np.concatenate([dataset.splits["train"], held]))
    usual = rows[dealt(dataset.task.strata(dataset.labels[rows]), rows, data)]
    return None if np.array_equal(held, usual) and not data.corrections else held.tolist()
