"""Turn a source's image files into a `Dataset`."""

from collections.abc import Collection
from dataclasses import replace
from typing import get_args

import numpy as np
from natsort import natsorted, ns

from cnn_lab.data import groups, notes
from cnn_lab.data.cache import Entry, cached_files
from cnn_lab.data.changes import compare, newly_scored
from cnn_lab.data.dataset import Dataset, encode_labels
from cnn_lab.data.listing import Files, usual_spellings
from cnn_lab.data.scan import require_folder
from cnn_lab.runs.result import Skipped
from cnn_lab.runs.split import SplitName, SplitRow, digest_text, scored_rows
from cnn_lab.settings.data import DataSettings, Resize
from cnn_lab.settings.size import Size
from cnn_lab.system.errors import UserError
from cnn_lab.system.process import importing_torch
from cnn_lab.system.text import some
from cnn_lab.task import Task, make_task

Pairs = list[tuple[SplitRow, Entry]]


def load_listed(
    source: Files, data: DataSettings, size: Size, known: Collection[str] = ()
) -> Dataset:
    """The readable files that the source lists, in its own splits."""
    listing = groups.named(source.list(known), data.group)
    pixels, thumbnails, readable, unreadable = _decode(source, listing.files, size, data.resize)
    if not readable:
        raise UserError(f"No image of {source.origin} can be read: {_problems(unreadable)}.")
    # Content decides the order, so that names, formats and nesting change nothing in training.
    readable.sort(key=lambda pair: (pair[1].digest, pair[0].labels))
    near, similarities = _near_copies([] if source.distinct else readable, thumbnails)
    names = groups.joined(
        [file.group or digest_text(e.digest) for file, e in readable], near, similarities
    )
    grouped = [(f._replace(group=name), e) for (f, e), name in zip(readable, names, strict=True)]
    dataset = _assemble(source, pixels, grouped, None)
    found = [*notes.on_spellings(readable, dataset.classes), *notes.on_copies(readable, near)]
    return replace(dataset, skipped=listing.skipped + unreadable, notes=listing.notes + found)


def _near_copies(pairs: Pairs, thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each two places in `pairs` whose images are nearly the same, and how similar they are."""
    if len(pairs) < 2:
        return np.empty((0, 2), int), np.empty(0)
    with importing_torch():
        from cnn_lab.data import copies
    numbers: dict[tuple[str, ...], int] = {}
    labels = np.array([numbers.setdefault(file.labels, len(numbers)) for file, _ in pairs])
    return copies.by_thumbnails(thumbnails[[entry.row for _, entry in pairs]], labels)


def load_recorded(
    source: Files,
    size: Size,
    resize: Resize,
    recorded: list[SplitRow],
    task: Task | None,
    follow_changes: bool = False,
) -> Dataset:
    """The files of a run's `split.csv`, in its order. Data that has changed is refused.

    With `follow_changes`, it is only the images that the run scores, as they are now.
    """
    require_folder(source.root)
    found, wanted = [], scored_rows(recorded) if follow_changes else recorded
    try:
        listed = source.list(task.classes if task else ()).files
    except UserError as error:
        listed = recorded
        found.append(f"The labels are those of split.csv, since the data cannot be listed: {error}")
    pixels, _, readable, _ = _decode(source, wanted, size, resize)
    current, changes = compare(wanted, listed, {file.path: e.digest for file, e in readable})
    if follow_changes and (changes or len(listed) > len(recorded)):
        digests = {file.path: e.digest for file, e in _decode(source, listed, size, resize)[2]}
        current, changes = compare(recorded, listed, digests)
        current = scored_rows(current + newly_scored(recorded, current, listed, digests, changes))
    if (changes and not follow_changes) or not current:
        raise UserError(
            f"The data in {source.root} has changed since the run began: "
            f"{changes or 'it is empty'}. Restore it, name the folder it moved to with "
            "data.root, or start a new run from these weights with model.init_from=RUN."
        )
    if changes:
        found.append(f"The data has changed since the run began: {changes}.")
        pixels, _, readable, _ = _decode(source, current, size, resize)
    # An edited image keeps its key, and so the fold in which it was held out.
    readable = [(file, e._replace(digest=file.digest or e.digest)) for file, e in readable]
    return replace(_assemble(source, pixels, readable, task), notes=found)


def _decode(
    source: Files, files: list[SplitRow], size: Size, resize: Resize
) -> tuple[np.ndarray, np.ndarray, Pairs, list[Skipped]]:
    pixels, thumbnails, entries = cached_files(source.root, [f.path for f in files], size, resize)
    pairs = list(zip(files, entries, strict=True))
    unreadable = [Skipped(path=file.path, reason=e.problem) for file, e in pairs if e.problem]
    return pixels, thumbnails, [pair for pair in pairs if not pair[1].problem], unreadable


def _assemble(source: Files, pixels: np.ndarray, pairs: Pairs, task: Task | None) -> Dataset:
    names = [file.labels for file, _ in pairs]
    if task is None:
        spellings = usual_spellings(name for labels in names for name in labels)
        classes = natsorted(sorted(spellings.values()), alg=ns.IGNORECASE)
        task = make_task(classes, source.multi_label or any(len(each) != 1 for each in names))
    rows = np.array([entry.row for _, entry in pairs], np.int64)
    sides = np.array([file.split for file, _ in pairs])
    paths, digests = [""] * len(pixels), np.zeros(len(pixels), np.int64)
    group_names = [""] * len(pixels)
    for file, entry in pairs:
        paths[entry.row], digests[entry.row] = file.path, entry.digest
        group_names[entry.row] = file.group or digest_text(entry.digest)
    sizes = sorted((e.width * e.height, e.width, e.height) for _, e in pairs)
    _, width, height = sizes[len(sizes) // 2]
    return Dataset(
        task=task,
        pixels=pixels,
        labels=encode_labels(task, names, rows, len(pixels)),
        splits={split: rows[sides == split] for split in get_args(SplitName)},
        paths=paths,
        digests=digests,
        groups=group_names,
        origin=source.origin,
        source_size=f"{'' if sizes[0] == sizes[-1] else 'about '}{width}×{height}",
    )


def _problems(files: list[Skipped]) -> str:
    return some((f"{file.path} ({file.reason})" for file in files), 5)
