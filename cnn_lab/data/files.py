"""Turn a source's image files into a `Dataset`."""

from collections.abc import Collection
from dataclasses import replace
from typing import get_args

import numpy as np
from natsort import natsorted, ns

from cnn_lab.data import notes
from cnn_lab.data.cache import Entry, cached_files
from cnn_lab.data.dataset import Dataset, encode_labels
from cnn_lab.data.listing import Files, usual_spellings
from cnn_lab.data.scan import require_folder
from cnn_lab.runs.result import Skipped
from cnn_lab.runs.split import SplitName, SplitRow
from cnn_lab.settings.data import Resize
from cnn_lab.settings.size import Size
from cnn_lab.system.errors import UserError
from cnn_lab.system.text import counted, some
from cnn_lab.task import Task, make_task

Pairs = list[tuple[SplitRow, Entry]]


def load_listed(source: Files, size: Size, resize: Resize, known: Collection[str] = ()) -> Dataset:
    """The readable files that the source lists, in its own splits."""
    listing = source.list(known)
    pixels, readable, unreadable = _decode(source, listing.files, size, resize)
    if not readable:
        raise UserError(f"No image of {source.origin} can be read: {_problems(unreadable)}.")
    # Content decides the order, so that names, formats and nesting change nothing in training.
    readable.sort(key=lambda pair: (pair[1].digest, pair[0].labels))
    dataset = _assemble(source, pixels, readable, None)
    found = [*notes.on_spellings(readable, dataset.classes), *notes.on_copies(readable)]
    return replace(dataset, skipped=listing.skipped + unreadable, notes=listing.notes + found)


def load_recorded(
    source: Files, size: Size, resize: Resize, recorded: list[SplitRow], task: Task | None
) -> Dataset:
    """The files of a run's `split.csv`, in its order and with its labels."""
    require_folder(source.root)
    pixels, readable, lost = _decode(source, recorded, size, resize)
    if lost:
        raise UserError(
            f"{counted(len(lost), 'image')} of this run's split.csv cannot be read in "
            f"{source.root}: {_problems(lost)}. Put them back, name the folder they moved to with "
            "data.root, or start a new run from these weights with model.init_from=RUN."
        )
    if not readable:
        raise UserError("This run's split.csv lists no images.")
    return _assemble(source, pixels, readable, task)


def _decode(
    source: Files, files: list[SplitRow], size: Size, resize: Resize
) -> tuple[np.ndarray, Pairs, list[Skipped]]:
    pixels, entries = cached_files(source.root, [file.path for file in files], size, resize)
    pairs = list(zip(files, entries, strict=True))
    unreadable = [Skipped(path=file.path, reason=e.problem) for file, e in pairs if e.problem]
    return pixels, [(file, entry) for file, entry in pairs if not entry.problem], unreadable


def _assemble(source: Files, pixels: np.ndarray, pairs: Pairs, task: Task | None) -> Dataset:
    names = [file.labels for file, _ in pairs]
    if task is None:
        spellings = usual_spellings(name for labels in names for name in labels)
        classes = natsorted(sorted(spellings.values()), alg=ns.IGNORECASE)
        task = make_task(classes, source.multi_label or any(len(each) != 1 for each in names))
    rows = np.array([entry.row for _, entry in pairs], np.int64)
    sides = np.array([file.split for file, _ in pairs])
    paths, digests = [""] * len(pixels), np.zeros(len(pixels), np.int64)
    for file, entry in pairs:
        paths[entry.row], digests[entry.row] = file.path, entry.digest
    sizes = sorted((e.width * e.height, e.width, e.height) for _, e in pairs)
    _, width, height = sizes[len(sizes) // 2]
    return Dataset(
        task=task,
        pixels=pixels,
        labels=encode_labels(task, names, rows, len(pixels)),
        splits={split: rows[sides == split] for split in get_args(SplitName)},
        paths=paths,
        digests=digests,
        origin=source.origin,
        source_size=f"{'' if sizes[0] == sizes[-1] else 'about '}{width}×{height}",
    )


def _problems(files: list[Skipped]) -> str:
    return some((f"{file.path} ({file.reason})" for file in files), 5)
