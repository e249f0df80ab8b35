"""Choose the validation images: stratified, from their content and `data.split_seed` alone."""

import numpy as np

from cnn_lab.errors import UserError
from cnn_lab.settings.data import DataSettings


def held_out(labels: np.ndarray, digests: np.ndarray, data: DataSettings) -> np.ndarray:
    """True for each image that goes to validation. Images that share a digest go together."""
    if not (data.folds or data.val_fraction):
        return np.zeros(len(labels), bool)
    distinct, group_of = np.unique(digests, return_inverse=True)
    strata = np.full(len(distinct), np.iinfo(np.int64).max)
    np.minimum.at(strata, group_of, _strata(labels))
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


def _strata(labels: np.ndarray) -> np.ndarray:
    """An image with several labels counts under its rarest; one with none, apart."""
    if labels.ndim == 1:
        return labels
    places = labels.sum(0).argsort(kind="stable").argsort()
    images, classes = labels.nonzero()
    strata = np.full(len(labels), len(places))
    np.minimum.at(strata, images, places[classes])
    return strata
