"""Choose the validation images: stratified, from their content and `data.split_seed` alone."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from cnn_lab.data import notes
from cnn_lab.data.dataset import Dataset
from cnn_lab.runs.folder import RunFolder
from cnn_lab.settings.data import DataSettings
from cnn_lab.system.errors import UserError
from cnn_lab.system.text import counted, shown, some


def for_training(dataset: Dataset, data: DataSettings, earlier: Sequence[Path] = ()) -> Dataset:
    """Check that the data can be trained on, and give it validation images if it has none."""
    if len(dataset.classes) < 2:
        raise UserError(
            f"Training needs at least two classes, and {dataset.origin} has only "
            f"{some(dataset.classes) or 'unlabelled images'}. Add images of another class."
        )
    if not dataset.counts["train"]:
        raise UserError(f"{dataset.origin} has no labelled images in a train split.")
    rows = np.concatenate([dataset.splits["train"], dataset.splits["val"]])
    trained, validated = (side[rows] for side in _earlier_sides(dataset, earlier))
    groups, strata = dataset.keys[rows], dataset.task.strata(dataset.labels[rows])
    if dataset.counts["val"] and not data.folds:
        held = np.isin(rows, dataset.splits["val"]) & ~trained
    else:
        # Folds are cut from the training and validation images together.
        held, barred = held_out(strata, groups, data), np.isin(groups, groups[trained])
        if not data.folds and (data.val_fraction or data.cross_validation):
            held |= np.isin(groups, groups[validated])
        held &= ~barred
    dataset = with_validation(dataset, rows, held, data)
    if dataset.out_of_fold and trained.any():
        raise UserError(
            f"{shown(earlier[-1])} trained on these images, so cross-validation would flatter it. "
            "Add new images in a val folder, or set data.cross_validation=null."
        )
    distinct = len(np.unique(groups[~held]))
    if data.cross_validation and distinct < data.cross_validation:
        raise UserError(
            f"{dataset.origin} has {counted(distinct, 'distinct training image')}, too few for "
            f"{data.cross_validation} folds. Add images, or lower data.cross_validation."
        )
    found = list(notes.on_split(dataset, data))
    if trained.any():
        found.append(
            f"The split follows {shown(earlier[0])}: what that trained on stays in training."
        )
    return replace(dataset, notes=dataset.notes + found)


def with_validation(
    dataset: Dataset, rows: np.ndarray, held: np.ndarray, data: DataSettings
) -> Dataset:
    dataset = replace(dataset, splits=dataset.splits | {"train": rows[~held], "val": rows[held]})
    return replace(dataset, out_of_fold=is_out_of_fold(dataset, data))


def is_out_of_fold(dataset: Dataset, data: DataSettings) -> bool:
    return bool(data.cross_validation and not len(dataset.splits["val"]))


def _earlier_sides(dataset: Dataset, runs: Sequence[Path]) -> tuple[np.ndarray, np.ndarray]:
    """For each row, whether any of the runs trained on it, and whether any validated on it.

    Runs that they started from count too. Of a cross-validated run, the first fold validated.
    """
    trained, validated = np.zeros((2, len(dataset.pixels)), bool)
    waiting, seen = list(runs), set(runs)
    while waiting:
        run = RunFolder(waiting.pop())
        settings, recorded = run.read_settings(trust_code=True), run.read_split()
        if recorded and dataset.paths:
            # Older runs name their images by path alone.
            names = dataset.paths if recorded[0].digest is None else dataset.keys.tolist()
            sides: dict[str, set[object]] = {"train": set(), "val": set(), "test": set()}
            first_fold = 0 if run.started and run.result.out_of_fold else -1
            for row in recorded:
                sides["val" if row.fold == first_fold else row.split].add(row.digest or row.path)
            trained |= [name in sides["train"] for name in names]
            validated |= [name in sides["val"] for name in names]
        elif not (recorded or dataset.paths) and run.result.fingerprint in (
            None,
            dataset.fingerprint,
        ):
            rows = dataset.splits["train"]
            held = _held_by(run, settings.data, dataset, rows)
            trained[rows[~held]], validated[rows[held]] = True, True
        before = settings.model.init_from
        if before and before not in seen and RunFolder(before).started:
            waiting.append(before)
            seen.add(before)
    return trained, validated


def _held_by(run: RunFolder, data: DataSettings, dataset: Dataset, rows: np.ndarray) -> np.ndarray:
    """Which of `rows` a run on the same data, which is not files, validated on."""
    if run.result.out_of_fold:
        from cnn_lab.runs.checkpoints import read_folds  # imports torch

        return np.isin(rows, [row for row, fold in read_folds(run).fold_of.items() if fold == 0])
    if run.result.held_out is not None:
        return np.isin(rows, run.result.held_out)
    return held_out(dataset.task.strata(dataset.labels[rows]), rows, data)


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


def into_folds(strata: np.ndarray, groups: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """Each image's fold. Every fold gets its share of each stratum, and groups stay whole."""
    distinct, group_of = np.unique(groups, return_inverse=True)
    group_strata = np.full(len(distinct), np.iinfo(np.int64).max)
    np.minimum.at(group_strata, group_of, strata)
    return (_places(group_strata, scrambled(distinct, seed)) * folds // len(distinct))[group_of]


def _places(strata: np.ndarray, lots: np.ndarray) -> np.ndarray:
    """Each item's place in a queue along which every stratum is spread evenly.

    Within a stratum the lots give the order, so adding or removing an item hardly moves the rest.
    """
    order = np.lexsort((lots, strata))
    _, first, sizes = np.unique(strata[order], return_index=True, return_counts=True)
    shares = np.empty(len(order))
    shares[order] = (np.arange(len(order)) - first.repeat(sizes) + 0.5) / sizes.repeat(sizes)
    return np.lexsort((lots, shares)).argsort()


def scrambled(values: np.ndarray, seed: int) -> np.ndarray:
    """SplitMix64 of each value: unlike a generator's draws, it depends on nothing else."""
    mixed = values.astype(np.uint64) + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    mixed = (mixed ^ (mixed >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> 27)) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> 31)
