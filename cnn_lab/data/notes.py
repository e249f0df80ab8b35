"""Sentences on what a careful person would check in the data."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from cnn_lab.data.cache import Entry
from cnn_lab.data.dataset import Dataset
from cnn_lab.data.listing import class_key, usual_spellings
from cnn_lab.runs.split import SCORED, SplitName, SplitRow
from cnn_lab.settings.data import DataSettings
from cnn_lab.system.text import counted, some

FEW_TO_VALIDATE = 20


def on_split(dataset: Dataset, data: DataSettings) -> Iterator[str]:
    words: dict[SplitName, str] = {"train": "training", "val": "validation"}
    for split, word in words.items():
        absent = [dataset.classes[i] for i in np.flatnonzero(dataset.class_counts(split) == 0)]
        if absent and dataset.counts[split]:
            yield f"No {word} image has the label {some(absent)}."
    if leak := leak_sentence(dataset):
        yield f"Leak between your splits: {leak}"
    counts = zip(dataset.classes, dataset.class_counts("train"), strict=True)
    if rare := [f"{name} ({n})" for name, n in counts if 0 < n < (data.cross_validation or 0)]:
        yield (
            f"Fewer images than the {data.cross_validation} folds: {some(rare, 10)}. Such a class "
            "is learnt, but its score says little, and a lone image counts as wrong. Add images."
        )
    if (count := dataset.counts["val"]) < FEW_TO_VALIDATE and (count or data.val_fraction):
        yield (
            f"With {counted(count, 'validation image')}, scores say little. "
            "Add images, or raise data.val_fraction."
        )


def leak_sentence(dataset: Dataset) -> str | None:
    parts = []
    for split in SCORED:
        if len(rows := dataset.rows_of(split)[dataset.leaked(split)]):
            examples = some(map(dataset.path, rows.tolist()))
            parts.append(
                f"{len(rows):,} of the {dataset.counts[split]:,} {split} images ({examples})"
            )
    if not parts:
        return None
    return f"{' and '.join(parts)} have a copy, or others of their group, in training."


def on_lost_classes(listed: list[SplitRow], classes: list[str]) -> list[str]:
    kept = set(map(class_key, classes))
    names = {name for file in listed for name in file.labels}
    lost = sorted(name for name in names if class_key(name) not in kept)
    return [f"No image of {some(lost, 10)} can be read, so it is no class."] if lost else []


def on_spellings(pairs: list[tuple[SplitRow, Entry]], classes: list[str]) -> list[str]:
    usual = {class_key(name): name for name in classes}
    written = sorted({name for file, _ in pairs for name in file.labels})
    merged = [
        f"{name} as {usual[class_key(name)]}"
        for name in written
        if usual_spellings([name]).popitem()[1] != usual[class_key(name)]
    ]
    return [f"Letter case is ignored in class names: read {some(merged)}."] if merged else []


def on_copies(pairs: list[tuple[SplitRow, Entry]], near: np.ndarray) -> list[str]:
    """`near` holds the places of the pairs of near copies."""
    by_digest = defaultdict(list)
    for file, entry in pairs:
        by_digest[entry.digest].append(file)
    copies = sorted(sorted(files) for files in by_digest.values() if len(files) > 1)
    findings = {
        "Duplicates: {} with exact copies: {}.": copies,
        "Conflicting labels: {} with copies that are labelled differently: {}.": [
            files
            for files in copies
            if len({frozenset(map(class_key, file.labels)) for file in files}) > 1
        ],
        "Near copies: {} with one: {}.": [
            [pairs[one][0], pairs[other][0]]
            for other, one in {other: one for one, other in near.tolist()}.items()
            if pairs[one][1].digest != pairs[other][1].digest
        ],
    }
    return [
        sentence.format(
            counted(len(groups), "image"),
            some((some((file.path for file in files), 4, " = ") for files in groups), 3, "; "),
        )
        for sentence, groups in findings.items()
        if groups
    ]
