"""From the `data` settings to a `Dataset`."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np
from natsort import natsorted, ns

from cnn_lab.console import counted, some
from cnn_lab.data import cifar, demo, notes
from cnn_lab.data.cache import Entry, cached_files
from cnn_lab.data.dataset import Dataset
from cnn_lab.data.folder import list_folder, require_folder
from cnn_lab.data.listing import Listing, class_key, usual_spellings
from cnn_lab.data.split import held_out
from cnn_lab.data.table import list_table
from cnn_lab.errors import UserError, suggest
from cnn_lab.runs import Skipped, SplitName, SplitRow
from cnn_lab.settings.data import AnyData, Cifar10, Csv, DataSettings, Demo, Folder


def load_dataset(
    data: AnyData,
    size: int,
    recorded: list[SplitRow] | None = None,
    classes: list[str] | None = None,
) -> Dataset:
    """Data to train on. With a run's `recorded` split and `classes`, exactly that run's data."""
    if isinstance(data, Cifar10):
        dataset = cifar.load(data, size)
        if not len(dataset.splits["train"]):
            raise UserError(f"data.root={data.root} has no data_batch_*.bin file to train on.")
        return _with_validation(dataset, data)
    files = demo.drawn(data) if isinstance(data, Demo) else data
    if recorded is not None:
        return _load_recorded(files, size, recorded, classes)
    dataset = _load_files(_list(files), files, size)
    if len(dataset.classes) < 2:
        raise UserError(
            f"Training needs at least two classes, and {_name(files)} has only "
            f"{some(dataset.classes) or 'unlabelled images'}. Add images of another class."
        )
    if not len(dataset.splits["train"]):
        raise UserError(f"{_name(files)} has no labelled images in a train split.")
    dataset = _with_validation(dataset, data)
    dataset.notes.extend(notes.on_split(dataset, data))
    return dataset


def load_shared(data: AnyData, size: int) -> Dataset:
    """For a sweep, whose jobs mostly share their data: it is read again only for other settings."""
    return _load_last(data.model_copy(update={"batch_size": 1}), size)


_load_last = functools.lru_cache(maxsize=1)(load_dataset)


def load_for_scoring(data: AnyData, size: int, classes: list[str], multi_label: bool) -> Dataset:
    """Other data than a run's own: all of it in `test`, labelled with the run's `classes`."""
    if isinstance(data, Cifar10):
        dataset = cifar.load(data, size)
    else:
        files = demo.drawn(data) if isinstance(data, Demo) else data
        dataset = _load_files(_list(files, classes), files, size)
    rows = np.concatenate(list(dataset.splits.values()))
    names = [dataset.label_names(row) for row in rows]
    if not multi_label and any(len(labels) != 1 for labels in names):
        raise UserError(
            "This data has images with several labels or none, but the run gives each image one. "
            "Score it on single-label data."
        )
    labels = _encoded(names, rows, len(dataset.pixels), classes, multi_label)
    splits = {"train": rows[:0], "val": rows[:0], "test": rows}
    return replace(dataset, classes=list(classes), labels=labels, splits=splits)  # type: ignore[arg-type]


def _list(data: Folder | Csv, known: list[str] | None = None) -> Listing:
    return list_table(data) if isinstance(data, Csv) else list_folder(data.root, known or ())


def _name(data: Folder | Csv) -> str:
    return f"data.table={data.table}" if isinstance(data, Csv) else f"data.root={data.root}"


def _load_files(listing: Listing, data: Folder | Csv, size: int) -> Dataset:
    """The readable files in their own splits."""
    pixels, entries = cached_files(listing.root, [f.path for f in listing.files], size, data.resize)
    pairs = list(zip(listing.files, entries, strict=True))
    unreadable = [Skipped(path=f.path, reason=e.problem) for f, e in pairs if e.problem]
    # Content decides the order, so that names, formats and nesting change nothing in training.
    readable = sorted(
        ((file, entry) for file, entry in pairs if not entry.problem),
        key=lambda pair: (pair[1].digest, pair[0].labels),
    )
    if not readable:
        raise UserError(f"No image of {_name(data)} can be read: {_problems(unreadable)}.")
    dataset = _assemble(data, pixels, readable, None)
    dataset.skipped.extend([*listing.skipped, *unreadable])
    dataset.notes.extend([*listing.notes, *notes.on_spellings(readable, dataset.classes)])
    dataset.notes.extend(notes.on_copies(readable))
    return dataset


def _load_recorded(
    data: Folder | Csv, size: int, recorded: list[SplitRow], classes: list[str] | None
) -> Dataset:
    root: Path = data.image_root if isinstance(data, Csv) else data.root
    require_folder(root)
    pixels, entries = cached_files(root, [file.path for file in recorded], size, data.resize)
    pairs = list(zip(recorded, entries, strict=True))
    if lost := [Skipped(path=f.path, reason=e.problem) for f, e in pairs if e.problem]:
        raise UserError(
            f"{counted(len(lost), 'image')} of this run's split.csv cannot be read in {root}: "
            f"{_problems(lost)}. Put them back, name the folder they moved to with data.root, "
            "or start a new run from these weights with model.init_from=RUN."
        )
    if not pairs:
        raise UserError("This run's split.csv lists no images.")
    return _assemble(data, pixels, pairs, classes)


def _assemble(
    data: Folder | Csv,
    pixels: np.ndarray,
    pairs: list[tuple[SplitRow, Entry]],
    classes: list[str] | None,
) -> Dataset:
    names = [file.labels for file, _ in pairs]
    if classes is None:
        spellings = usual_spellings(name for labels in names for name in labels)
        classes = natsorted(sorted(spellings.values()), alg=ns.IGNORECASE)
    multi_label = isinstance(data, Csv) and (data.multi_label or any(len(n) != 1 for n in names))
    rows = np.array([entry.row for _, entry in pairs], np.int64)
    sides = np.array([file.split for file, _ in pairs])
    paths, digests = [""] * len(pixels), np.zeros(len(pixels), np.int64)
    for file, entry in pairs:
        paths[entry.row], digests[entry.row] = file.path, entry.digest
    sizes = sorted((e.width * e.height, e.width, e.height) for _, e in pairs)
    _, width, height = sizes[len(sizes) // 2]
    return Dataset(
        classes=list(classes),
        pixels=pixels,
        labels=_encoded(names, rows, len(pixels), classes, multi_label),
        splits={split: rows[sides == split] for split in get_args(SplitName)},
        paths=paths,
        digests=digests,
        source_size=f"{'' if sizes[0] == sizes[-1] else 'about '}{width}×{height}",
    )


def _encoded(
    names: list[tuple[str, ...]], rows: np.ndarray, total: int, classes: list[str], multi: bool
) -> np.ndarray:
    by_key = {class_key(name): index for index, name in enumerate(classes)}
    index_of = {name: by_key.get(class_key(name)) for name in {n for each in names for n in each}}
    if unknown := sorted(name for name, index in index_of.items() if index is None):
        raise UserError(
            f"The run was not trained on the class {some(unknown, 10)}. "
            f"{suggest(unknown[0], classes)}"
        )
    indices = np.array([index_of[name] for labels in names for name in labels], np.int64)
    if multi:
        hot = np.zeros((total, len(classes)), np.uint8)
        hot[np.repeat(rows, [len(labels) for labels in names]), indices] = 1
        return hot
    labels = np.zeros(total, np.int64)
    labels[rows] = indices
    return labels


def _with_validation(dataset: Dataset, data: DataSettings) -> Dataset:
    """Folds are cut from the training and validation images together."""
    if len(dataset.splits["val"]) and not data.folds:
        return dataset
    rows = np.concatenate([dataset.splits["train"], dataset.splits["val"]])
    digests = rows if dataset.digests is None else dataset.digests[rows]
    held = held_out(dataset.labels[rows], digests, data)
    return replace(dataset, splits={**dataset.splits, "train": rows[~held], "val": rows[held]})


def _problems(files: list[Skipped]) -> str:
    return some((f"{file.path} ({file.reason})" for file in files), 5)
