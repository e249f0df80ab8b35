"""`data.corrections`: a table that gives some images another label, or leaves them out."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from cnn_lab.data.dataset import Dataset, encode_labels
from cnn_lab.data.listing import Files, Listing, class_key, folded, usual_spellings
from cnn_lab.data.spreadsheet import DELIMITERS, read_rows, read_text, whole_number
from cnn_lab.runs.split import split_labels
from cnn_lab.system.errors import UserError, suggest
from cnn_lab.system.storage import from_cell
from cnn_lab.system.text import counted

Corrections = dict[str, tuple[str, ...] | None]
"""By path, an image's new labels, or None to leave it out."""
SKIP, NO_LABEL = "skip", "none"


def on_files(source: Files, tables: Sequence[Path]) -> Files:
    def corrected(known: Collection[str]) -> Listing:
        listing = source.list(known)
        names = [*known, *(name for file in listing.files for name in file.labels)]
        several = source.multi_label or any(len(file.labels) != 1 for file in listing.files)
        changes = _read_all(tables, [file.path for file in listing.files], names, several)
        kept = [(file, changes.get(file.path, file.labels)) for file in listing.files]
        files = [file._replace(labels=labels) for file, labels in kept if labels is not None]
        if not files:
            raise UserError("data.corrections skips every image. Clear some of its rows.")
        return replace(listing, files=files, notes=[*listing.notes, _note(changes)])

    return replace(source, list=corrected) if tables else source


def on_dataset(dataset: Dataset, tables: Sequence[Path]) -> Dataset:
    """For data that is not files."""
    if not tables:
        return dataset
    row_of = {dataset.path(row): row for row in dataset.rows.tolist()}
    changes = _read_all(tables, row_of, dataset.classes, dataset.task.multi_label)
    relabelled = {path: labels for path, labels in changes.items() if labels is not None}
    names = (relabelled.get(path, dataset.label_names(row)) for path, row in row_of.items())
    skipped = [row_of[path] for path, labels in changes.items() if labels is None]
    return replace(
        dataset,
        labels=encode_labels(dataset.task, names, dataset.rows, len(dataset.pixels)),
        splits={split: rows[~np.isin(rows, skipped)] for split, rows in dataset.splits.items()},
        notes=[*dataset.notes, _note(changes)],
    )


def _note(changes: Corrections) -> str:
    skipped = sum(labels is None for labels in changes.values())
    return (
        f"Corrections: {counted(len(changes) - skipped, 'label')} set, {skipped:,} left out. "
        "Where they only follow an audit's suggestions, scores on these images are too high."
    )


def _read_all(
    tables: Sequence[Path], paths: Collection[str], names: list[str], several: bool
) -> Corrections:
    changes: Corrections = {}
    for table in tables:
        changes |= _read(table, paths, names, several)
    return changes


def _read(table: Path, paths: Collection[str], names: Iterable[str], several: bool) -> Corrections:
    classes, exact = usual_spellings(names), set(paths)
    by_folded: dict[str, list[str]] = {}
    for path in paths:
        by_folded.setdefault(folded(path), []).append(path)
    changes: Corrections = {}
    lines: dict[str, int] = {}
    for line, cell, correction in _filled_rows(table):
        where, name = f"{table}, line {line}", from_cell(cell)
        typed = folded(name.replace("\\", "/").removeprefix("./"))
        matches = [each for each in (name, cell) if each in exact][:1] or by_folded.get(typed, [])
        if len(matches) != 1:
            raise UserError(
                f"{where}: the data has no image {name!r}. Write the path as audit.csv does, such "
                f"as {next(iter(paths))}, or clear that row's correction."
            )
        path, labels = matches[0], _labels(correction, classes, several, where)
        if changes.setdefault(path, labels) != labels:
            raise UserError(f"{where}: line {lines[path]} corrects {path} differently. Clear one.")
        lines.setdefault(path, line)
    return changes


def _filled_rows(table: Path) -> Iterator[tuple[int, str, str]]:
    """The line, the path and the correction of each row that has a correction."""
    text = read_text(table, "data.corrections")
    line, delimiter, headings = _header(text, table)
    path, correction = headings.index("path"), headings.index("correction")
    for row in read_rows(text, delimiter, table):
        # Tables that were joined end to end repeat the header.
        if row.line <= line or row(correction).casefold() == "correction":
            continue
        if any(row.cells[len(headings) :]):
            raise UserError(f"{table}, line {row.line} has more cells than the header. Mend it.")
        if row(correction):
            yield row.line, row(path), row(correction)


def _header(text: str, table: Path) -> tuple[int, str, list[str]]:
    """The header's line, its delimiter and its headings. Titles may come before it."""
    for line, content in enumerate(text.split("\n", 50)[:50], 1):
        for delimiter in DELIMITERS.strip():
            headings = [cell.strip(' "').casefold() for cell in content.split(delimiter)]
            if "path" in headings and "correction" in headings:
                return line, delimiter, headings
    raise UserError(
        f"data.corrections={table} needs the columns path and correction. "
        "Start from a run's audit.csv, and save it as CSV."
    )


def _labels(
    cell: str, classes: dict[str, str], several: bool, where: str
) -> tuple[str, ...] | None:
    def find(name: str) -> str | None:
        spellings = (from_cell(name), name, whole_number(name))
        return next((classes[key] for key in map(class_key, spellings) if key in classes), None)

    if cell.casefold() == SKIP and SKIP in classes:
        raise UserError(f"{where}: {cell} is also a class, so it is ambiguous. Rename that class.")
    if whole := find(cell):
        return (whole,)
    if cell.casefold() == SKIP:
        return None
    if several and cell.casefold() == NO_LABEL:
        return ()
    labels = set()
    for name in split_labels(cell) if several else [cell]:
        if not (label := find(name.strip())):
            others = f" Part labels with |, or write {NO_LABEL}." if several else ""
            raise UserError(
                f"{where}: {name.strip()!r} is not a class. {suggest(name, classes.values())} "
                f"To leave the image out, write {SKIP}.{others}"
            )
        labels.add(label)
    return tuple(sorted(labels))
