"""Choose the validation images: stratified, from their content and `data.split_seed` alone."""

from dataclasses import replace

import numpy as np

from cnn_lab.data import notes
from cnn_lab.data.dataset import Dataset
from cnn_lab.settings.data import DataSettings
from cnn_lab.system.errors import UserError
from cnn_lab.system.text import some


def for_training(dataset: Dataset, data: DataSettings) -> Dataset:
    """Check that the data can be trained on, and give it validation images if it has none."""
    if len(dataset.classes) < 2:
        raise UserError(
            f"Training needs at least two classes, and {dataset.origin} has only "
            f"{some(dataset.classes) or 'unlabelled images'}. Add images of another class."
        )
    if not dataset.counts["train"]:
        raise UserError(f"{dataset.origin} has no labelled images in a train split.")
    if data.folds or not dataset.counts["val"]:
        # Folds are cut from the training and validation images together.
        rows = np.concatenate([dataset.splits["train"], dataset.splits["val"]])
        digests = rows if dataset.digests is None else dataset.digests[rows]
        held = held_out(dataset.task.strata(dataset.labels[rows]), digests, data)
        dataset = replace(
            dataset, splits=dataset.splits | {"train": rows[~held], "val": rows[held]}
        )
    return replace(dataset, notes=[*dataset.notes, *notes.on_split(dataset, data)])


def held_out(strata_of_images: np.ndarray, digests: np.ndarray, data: DataSettings) -> np.ndarray:
    """True for each image that goes to validation. Images that share a digest go together."""
    if not (data.folds or data.val_fraction):
        return np.zeros(len(digests), bool)
    distinct, group_of = np.unique(digests, return_inverse=True)
    strata = np.full(len(distinct), np.iinfo(np.int64).max)
    np.minimum.at(strata, group_of, strata_of_images)
    order = np.lexsort((scrambled(distinct, data.split_seed), strata))
    _, first, sizes = np.unique(strata[order], return_index=True, return_counts=True)

    # Dealing along the classes, one after another, keeps both their shares and the total exact.
    held = np.zeros(len(distinct), bool)
    if data.folds:
        if data.folds > len(distinct):
            raise UserError(f"data.folds={data.folds} is more than the {len(distinct)} images.")
        held[order[data.fold :: data.folds]] = True
    else:
        dealt = np.delete(order, first[sizes == 1])
        share = max(data.val_fraction, 1 / max(len(dealt), 1))
        held[dealt] = np.diff(np.floor(np.arange(len(dealt) + 1) * share + 0.5)) > 0
        emptied = np.logical_and.reduceat(held[order], first)
        held[order[first[emptied]]] = False
    return held[group_of]


def scrambled(values: np.ndarray, seed: int) -> np.ndarray:
    """SplitMix64 of each value: unlike a generator's draws, it depends on nothing else."""
    mixed = values.astype(np.uint64) + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    mixed = (mixed ^ (mixed >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> 27)) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> 31)
