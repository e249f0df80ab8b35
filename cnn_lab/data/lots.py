"""Draw validation images or folds: stratified, by whole groups, from their names and a seed."""

import hashlib
from collections.abc import Sequence

import numpy as np

from cnn_lab.settings.data import DataSettings
from cnn_lab.system.errors import UserError


def drawn(strata: np.ndarray, groups: Sequence[str], data: DataSettings) -> np.ndarray:
    """True for each image that goes to validation. A few images more or less move few others."""
    if data.folds:
        return into_folds(strata, groups, data.folds, data.split_seed) == data.fold
    places, alone, group_of = _queue(strata, groups, data.split_seed)
    # A stratum's only group stays in training.
    eligible = np.sort(places[~alone])
    count = max(data.val_fraction > 0, int(data.val_fraction * len(eligible) + 0.5))
    return np.isin(places, eligible[:count])[group_of]


def into_folds(strata: np.ndarray, groups: Sequence[str], folds: int, seed: int) -> np.ndarray:
    """Each image's fold."""
    places, _, group_of = _queue(strata, groups, seed)
    require_groups(folds, len(places))
    return (places * folds // len(places))[group_of]


def _queue(
    strata_of_images: np.ndarray, groups: Sequence[str], seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Line the groups up so that every stratum is spread evenly along the queue.

    Gives each group's place, whether it is alone in its stratum, and each image's group.
    """
    hashes = (hashlib.blake2s(f"{seed} {name}".encode(errors="surrogateescape")) for name in groups)
    lots = np.frombuffer(b"".join(each.digest()[:8] for each in hashes), "<u8")
    lots, group_of = np.unique(lots, return_inverse=True)
    # A group counts under the rarest stratum among its images.
    rarity = np.bincount(strata_of_images).argsort(kind="stable").argsort()
    strata = np.full(len(lots), len(rarity))
    np.minimum.at(strata, group_of, rarity[strata_of_images])
    order = strata.argsort(kind="stable")
    _, first, sizes = np.unique(strata[order], return_index=True, return_counts=True)
    shares = np.empty(len(order))
    shares[order] = (np.arange(len(order)) - first.repeat(sizes) + 0.5) / sizes.repeat(sizes)
    return shares.argsort(kind="stable").argsort(), np.bincount(strata)[strata] == 1, group_of


def dealt(strata: np.ndarray, rows: np.ndarray, data: DataSettings) -> np.ndarray:
    """As `drawn`, for data that is not files. Its runs store no split, so this cannot change."""
    held = np.zeros(len(rows), bool)
    order = np.lexsort((_scrambled(rows, data.split_seed), strata))
    _, first, sizes = np.unique(strata[order], return_index=True, return_counts=True)
    if data.folds:
        require_groups(data.folds, len(rows))
        held[order[data.fold :: data.folds]] = True
    elif data.val_fraction:
        eligible = np.delete(order, first[sizes == 1])
        share = max(data.val_fraction, 1 / max(len(eligible), 1))
        held[eligible] = np.diff(np.floor(np.arange(len(eligible) + 1) * share + 0.5)) > 0
        emptied = np.logical_and.reduceat(held[order], first)
        held[order[first[emptied]]] = False
    return held


def require_groups(folds: int, groups: int) -> None:
    if folds > groups:
        raise UserError(
            f"There are {groups} distinct training images or groups, too few for {folds} folds. "
            "Add images, change data.group, or lower data.folds or data.cross_validation."
        )


def _scrambled(values: np.ndarray, seed: int) -> np.ndarray:
    """SplitMix64 of each value: unlike a generator's draws, it depends on nothing else."""
    mixed = values.astype(np.uint64) + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    mixed = (mixed ^ (mixed >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> 27)) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> 31)
