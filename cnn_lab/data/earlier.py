"""Which images an earlier run trained on, for `data.split_from` and `model.init_from`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from cnn_lab.data.dataset import Dataset
from cnn_lab.data.lots import dealt
from cnn_lab.runs.folder import RunFolder
from cnn_lab.runs.split import SplitRow
from cnn_lab.settings import Settings
from cnn_lab.settings.data import DataSettings


def earlier_sides(
    dataset: Dataset, data_type: str, runs: Sequence[Path]
) -> tuple[np.ndarray, np.ndarray]:
    """For each row, whether any of the runs trained on it, and whether any validated on it.

    Runs that they started from count too. Of a cross-validated run, the first fold validated.
    """
    trained, validated = np.zeros((2, len(dataset.pixels)), bool)
    for run, settings in lineage(runs):
        recorded = run.read_split()
        if recorded and dataset.paths:
            sides = _sides_by_name(run, recorded)
            rows = dataset.rows
            for row, key, group in zip(
                rows, dataset.keys[rows].tolist(), dataset.group_names(rows), strict=True
            ):
                # Photos that were resized in place, and new ones of a patient, have other digests.
                names = (key, dataset.paths[row], ("group", group))
                side = next((sides[name] for name in names if name in sides), None)
                trained[row] |= side == "train"
                validated[row] |= side == "val"
        elif not (recorded or dataset.paths) and settings.data.type == data_type:
            rows = dataset.splits["train"]
            held = _held_by(run, settings.data, dataset, rows)
            trained[rows[~held]], validated[rows[held]] = True, True
    return trained, validated


def lineage(runs: Sequence[Path]) -> Iterator[tuple[RunFolder, Settings]]:
    """The runs, and those that their weights came from, as far as those still exist."""
    waiting, seen = list(runs), set(runs)
    while waiting:
        run = RunFolder(waiting.pop())
        yield run, (settings := run.read_settings(trust_code=True))
        before = settings.model.init_from
        if before and before not in seen and RunFolder(before).started:
            waiting.append(before)
            seen.add(before)


def _sides_by_name(run: RunFolder, recorded: list[SplitRow]) -> dict[object, str]:
    """By digest, path and group. A name that was on several sides counts as trained on."""
    first_fold = 0 if run.started and run.result.out_of_fold else -1
    sides: dict[object, str] = {}
    for row in recorded:
        for name in (row.digest, row.path, ("group", row.group)):
            if sides.get(name) != "train":
                sides[name] = "val" if row.fold == first_fold else row.split
    return sides


def _held_by(run: RunFolder, data: DataSettings, dataset: Dataset, rows: np.ndarray) -> np.ndarray:
    """Which of `rows` a run on the same data, which is not files, validated on."""
    if run.result.out_of_fold:
        from cnn_lab.runs.checkpoints import read_folds  # imports torch

        return np.isin(rows, [row for row, fold in read_folds(run).fold_of.items() if fold == 0])
    if run.result.held_out is not None:
        return np.isin(rows, run.result.held_out)
    return dealt(dataset.task.strata(dataset.labels[rows]), rows, data)
