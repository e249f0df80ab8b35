"""Read a table of file names and labels, as Kaggle and spreadsheets write them."""

import csv
import itertools
from collections import Counter
from contextlib import suppress

from cnn_lab.data.listing import Listing, class_key
from cnn_lab.data.scan import require_folder
from cnn_lab.data.sources.table.columns import file_column, find_column, into_columns, split_header
from cnn_lab.data.sources.table.groups import group_names, id_column
from cnn_lab.data.sources.table.labels import asked_columns, find_label_columns, read_labels
from cnn_lab.data.sources.table.paths import ImageFinder
from cnn_lab.data.sources.table.settings import Csv
from cnn_lab.data.sources.table.splits import read_splits, split_columns
from cnn_lab.data.spreadsheet import DELIMITERS, Row, parse_rows, read_rows, read_text
from cnn_lab.runs.result import Skipped
from cnn_lab.runs.split import SplitRow
from cnn_lab.system.errors import UserError
from cnn_lab.system.text import counted, some


def list_table(data: Csv) -> Listing:
    text = read_text(data.table, "data.table", data.encoding)
    require_folder(data.image_root)
    files = ImageFinder(data.image_root)
    delimiter = max(DELIMITERS, key=lambda d: _fit(text, d, files))
    rows = read_rows(text, delimiter, data.table)
    if not rows or (len(rows) == 1 and not any(map(files.find, rows[0].cells))):
        raise UserError(f"{data.table} has no rows of file names and labels.")
    position = file_column(rows, files, data)
    header, rows = split_header(rows, position, files)
    columns, lines = into_columns(header, rows, data), [row.line for row in rows]

    # What the user names is taken first, and no column serves twice.
    unused = [column for column in columns if column.position != position]
    chosen = asked_columns(unused, data)
    group = find_column(data.group, unused) if data.group and data.group != "none" else None
    unused = [column for column in unused if column not in chosen and column is not group]
    split = split_columns(unused, data)
    unused = [column for column in unused if column not in split]
    chosen = chosen or find_label_columns(unused, data)
    labels, how = read_labels(chosen, lines, data)
    unused = [column for column in unused if column not in chosen and any(column.cells)]
    group = group or (None if data.group else id_column(unused, labels))
    splits = read_splits(split, lines, data)
    groups = group_names(group) if group else [None] * len(rows)

    sides = ", ".join(f"{count:,} {side}" for side, count in Counter(splits).most_common())
    roles = {
        "paths from": some(column.name for column in columns if column.position == position),
        "labels from": some((column.name for column in chosen), 6) + how,
        "the split from": split and f"{some(column.name for column in split)} ({sides})",
        "groups from": group and group.name,
        "not used:": some((column.name for column in unused if column is not group), 6),
    }
    found = "; ".join(f"{role} {names}" for role, names in roles.items() if names)
    listing = Listing([], [f"Columns: {found}."])
    if group:
        listing.notes.append(
            f"Groups: images with the same {group.name} stay on one side of the split "
            f"({len(set(groups) - {None}):,} groups; data.group=none turns this off)."
        )

    missing = []
    first_seen: dict[str, tuple[int, SplitRow]] = {}
    for row, names, side, group_name in zip(rows, labels, splits, groups, strict=True):
        name, where = row(position), f"line {row.line}"
        path = _only(files.find(name), row.line, name, data)
        if path is None:
            missing.append(f"{where} ({name or 'no file name'})")
            listing.skipped.append(Skipped(path=name, reason=f"{where} of the table: no such file"))
        elif names is None:
            listing.skipped.append(
                Skipped(path=path, reason=f"{where} of the table has no sure label")
            )
        else:
            file = SplitRow(path, names, side, group=group_name)
            line, earlier = first_seen.get(path, (row.line, file))
            first_seen[path] = line, _merged(earlier, file, (line, row.line), data)
    if missing and not data.skip_missing:
        raise UserError(
            f"{data.table} names {counted(len(missing), 'file')} not found in {data.image_root}: "
            f"{some(missing, 5)}. Correct the table or data.root, or set data.skip_missing=true."
        )
    listing.files = [file for _, file in first_seen.values()]
    return listing


def _fit(text: str, delimiter: str, files: ImageFinder) -> tuple[int, int]:
    """The right delimiter gives the most rows that name an image, the header cut like them."""
    rows: list[Row] = []
    with suppress(csv.Error):
        rows.extend(itertools.islice(parse_rows(text[:1_000_000], delimiter), 50))
    cut = [row for row in rows if len(row.cells) > 1]
    named = sum(any(files.find(cell) for cell in {*row.cells[:20], row.cells[-1]}) for row in cut)
    return named, len(cut) * (delimiter != " ")


def _only(paths: list[str], line: int, name: str, data: Csv) -> str | None:
    if len(paths) > 1:
        raise UserError(
            f"{data.table}, line {line}: {name} could be {some(paths, 3, ' or ')}. "
            "Set data.root to the one folder that the table describes, or give fuller paths."
        )
    return paths[0] if paths else None


def _merged(earlier: SplitRow, file: SplitRow, lines: tuple[int, int], data: Csv) -> SplitRow:
    if earlier is file:
        return file
    where = f"{data.table}, lines {lines[0]} and {lines[1]}: {file.path}"
    if earlier.split != file.split:
        raise UserError(f"{where} is in both {earlier.split} and {file.split}. Remove one row.")
    if set(map(class_key, earlier.labels)) != set(map(class_key, file.labels)):
        if not data.multi_label:
            raise UserError(
                f"{where} has different labels. Remove one row or, if both apply, "
                "set data.multi_label=true."
            )
        return earlier._replace(labels=(*earlier.labels, *file.labels))
    return earlier
