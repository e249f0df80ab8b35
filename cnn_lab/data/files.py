"""Turn a source's image files into a `Dataset`."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import get_args

import numpy as np
from natsort import natsorted, ns

from cnn_lab.data import groups, notes
from cnn_lab.data.cache import Entry, cached_files, cached_result
from cnn_lab.data.changes import compare, newly_scored
from cnn_lab.data.dataset import Dataset, encode_labels
from cnn_lab.data.images import Decoding, scale
from cnn_lab.data.listing import Files, usual_spellings
from cnn_lab.data.scan import require_folder
from cnn_lab.runs.result import Skipped
from cnn_lab.runs.split import SplitName, SplitRow, digest_text, scored_rows
from cnn_lab.settings.data import DataSettings
from cnn_lab.system.errors import UserError
from cnn_lab.system.process import importing_torch
from cnn_lab.system.text import counted, some
from cnn_lab.task import Task, make_task

Pairs = list[tuple[SplitRow, Entry]]


def load_listed(
    source: Files, data: DataSettings, decoding: Decoding, known: Collection[str] = ()
) -> Dataset:
    """The readable files that the source lists, in its own splits."""
    listing = groups.named(source.list(known), data.group)
    pixels, thumbnails, readable, unreadable = _decode(source, listing.files, decoding)
    if not readable:
        raise UserError(f"No image of {source.origin} can be read: {_problems(unreadable)}.")
    # Content decides the order, so that names, formats and nesting change nothing in training.
    readable.sort(key=lambda pair: (pair[1].digest, pair[0].labels))
    near, similarities = _near_copies(source.root, [] if source.distinct else readable, thumbnails)
    names = groups.joined(
        [file.group or digest_text(e.digest) for file, e in readable], near, similarities
    )
    grouped = [(f._replace(group=name), e) for (f, e), name in zip(readable, names, strict=True)]
    dataset = _assemble(source, pixels, grouped, None)
    if any(file.group for file, _ in readable):
        sets = groups.joined([digest_text(e.digest) for _, e in readable], near, similarities)
        numbers = np.zeros(len(pixels), int)
        numbers[[entry.row for _, entry in readable]] = np.unique(sets, return_inverse=True)[1]
        dataset = replace(dataset, copy_sets=numbers)
    found = [
        *notes.on_lost_classes(listing.files, dataset.classes),
        *notes.on_spellings(readable, dataset.classes),
        *notes.on_copies(readable, near),
    ]
    return replace(dataset, skipped=listing.skipped + unreadable, notes=listing.notes + found)


def with_one_scale(dataset: Dataset, source: Files, decoding: Decoding) -> Dataset:
    """Once the split is known, measure a range on the training images, and apply it to all."""
    if not (deep := dataset.extents):
        return dataset
    training = [deep[row] for row in dataset.splits["train"].tolist() if row in deep]
    found = scale.measure(training or list(deep.values()), 2 * len(deep) < len(dataset.rows))
    pixels, _, pairs, _ = _decode(source, dataset.split_rows(), decoding._replace(range=found))
    kept = {name: getattr(dataset, name) for name in ("skipped", "notes", "out_of_fold")}
    return replace(_assemble(source, pixels, pairs, dataset.task), measured_range=found, **kept)


def _near_copies(root: Path, pairs: Pairs, thumbnails: np.ndarray) -> Sequence[np.ndarray]:
    """Each two places in `pairs` whose images are nearly the same, and how similar they are."""
    if len(pairs) < 2:
        return np.empty((0, 2), int), np.empty(0)
    numbers: dict[tuple[str, ...], int] = {}
    labels = np.array([numbers.setdefault(file.labels, len(numbers)) for file, _ in pairs])
    own = thumbnails[[entry.row for _, entry in pairs]]

    def search() -> Sequence[np.ndarray]:
        with importing_torch():
            from cnn_lab.data import copies
        return copies.by_thumbnails(own, labels)

    return cached_result(root, (own, labels), search)


def load_recorded(
    source: Files,
    decoding: Decoding,
    recorded: list[SplitRow],
    task: Task | None,
    follow_changes: bool,
    left_out: Collection[str],
) -> Dataset:
    """The files of a run's `split.csv`, in its order. Data that has changed is refused.

    With `follow_changes`, it is only the images that the run scores, as they are now.
    """
    require_folder(source.root)
    found, wanted = [], scored_rows(recorded) if follow_changes else recorded
    try:
        listed = source.list(task.classes if task else ()).files
    except UserError as error:
        if source.decode:
            raise
        listed = recorded
        found.append(f"The labels are those of split.csv, since the data cannot be listed: {error}")
    listed = [file for file in listed if file.path not in left_out]
    pixels, _, readable, _ = _decode(source, wanted, decoding)
    current, changes = compare(wanted, listed, {file.path: e.digest for file, e in readable})
    if follow_changes and (changes or len(listed) > len(recorded)):
        digests = {file.path: e.digest for file, e in _decode(source, listed, decoding)[2]}
        current, changes = compare(recorded, listed, digests)
        current = scored_rows(current + newly_scored(recorded, current, listed, digests, changes))
    if (changes and not follow_changes) or not current:
        where, remedy = (
            f"in {source.root}",
            "Restore it, name the folder it moved to with data.root",
        )
        if source.decode:
            where, remedy = "given as data=", "Give the same images and labels"
        raise UserError(
            f"The data {where} has changed since the run began: {changes or 'it is empty'}. "
            f"{remedy}, or start a new run from these weights with model.init_from=RUN."
        )
    if changes:
        found.append(f"The data has changed since the run began: {changes}.")
        pixels, _, readable, _ = _decode(source, current, decoding)
    # An edited image keeps its key, and so the fold in which it was held out.
    readable = [(file, e._replace(digest=file.digest or e.digest)) for file, e in readable]
    return replace(_assemble(source, pixels, readable, task), notes=found)


def _decode(
    source: Files, files: list[SplitRow], decoding: Decoding
) -> tuple[np.ndarray, np.ndarray, Pairs, list[Skipped]]:
    decode = source.decode or partial(cached_files, source.root)
    pixels, thumbnails, entries = decode([file.path for file in files], decoding)
    pairs = list(zip(files, entries, strict=True))
    if odd := [f"{file.path} ({entry.problem})" for file, entry in pairs if entry.needs_bands]:
        raise UserError(
            f"{counted(len(odd), 'image')} of {source.origin} cannot be read as they are: "
            f"{some(odd, 2)}. Count the bands or pages from 1, as in data.bands=[1,2,3]."
        )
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
        root=None if source.decode else source.root,
        digests=digests,
        groups=group_names,
        aspects=np.array([entry.width / entry.height for _, entry in pairs]),
        bands=Counter(entry.bands for _, entry in pairs),
        extents={entry.row: entry.extent for _, entry in pairs if entry.extent},
        origin=source.origin,
        source_size=f"{'' if sizes[0] == sizes[-1] else 'about '}{width}×{height}",
    )


def _problems(files: list[Skipped]) -> str:
    return some((f"{file.path} ({file.reason})" for file in files), 5)
