"""Read a table of file names and labels, as Kaggle and spreadsheets write them."""

import csv
import itertools
import os
import re
from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from cnn_lab.data.listing import SPLIT_WORDS, Listing, class_key, folded
from cnn_lab.data.scan import SUFFIXES, require_folder, scan
from cnn_lab.data.sources.table.groups import asked_column, group_names, id_column
from cnn_lab.data.sources.table.labels import Column, choose_columns, read_labels
from cnn_lab.data.sources.table.settings import Csv
from cnn_lab.data.spreadsheet import DELIMITERS, Row, parse_rows, read_rows, read_text, whole_number
from cnn_lab.runs.result import Skipped
from cnn_lab.runs.split import SplitName, SplitRow
from cnn_lab.system.errors import UserError
from cnn_lab.system.storage import from_cell
from cnn_lab.system.text import counted, some

_FILE_HEADING = re.compile(r"file|path|im(a?g|$)|photo|picture|name|id$", re.I)
_SPLIT_HEADING = re.compile(r"(data[ _]?)?(split|set|subset|partition|usage)", re.I)


def list_table(data: Csv) -> Listing:
    text = read_text(data.table, "data.table", data.encoding)
    require_folder(data.image_root)
    files = _Files(data.image_root)
    delimiter = max(DELIMITERS, key=lambda d: _fit(text, d, files))
    rows = read_rows(text, delimiter, data.table)
    if not rows or (len(rows) == 1 and not any(map(files.find, rows[0].cells))):
        raise UserError(f"{data.table} has no rows of file names and labels.")
    position = _file_column(rows, files, data)
    header, rows = _split_header(rows, position, files)
    columns = _columns(header, rows, position)
    listing = Listing([])

    others = [column for column in columns if column.position != position]
    split = next((c for c in others if _is_split(c)), None)
    others = [column for column in others if column is not split]
    asked = asked_column(others, data)
    chosen = choose_columns([column for column in others if column is not asked], data)
    lines = [row.line for row in rows]
    labels, note = read_labels(chosen, lines, data)
    others = [column for column in others if column not in chosen]
    group = asked or (None if data.group else id_column(others, labels))
    unused = [column.name for column in others if column is not group and any(column.cells)]
    listing.notes.append(f"{note} Columns not used: {some(unused, 6)}." if unused else note)
    splits = _splits(split, lines, data)
    groups = group_names(group) if group else [None] * len(rows)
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
            listing.skipped.append(Skipped(path=path, reason=f"{where} of the table has no label"))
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


class _Files:
    """Finds the files that a cell may mean: by path, or else by its end, with or without suffix."""

    def __init__(self, root: Path) -> None:
        self.root, self.paths = root, set(scan(root))

    @cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for path in sorted(self.paths):
            parts = folded(path).split("/")
            stem = parts[-1].rpartition(".")[0]
            for ending in {parts[-1], stem} - {""}:
                index["/" + "/".join([*parts[:-1], ending])].append(path)
                for start in range(len(parts)):
                    index["/".join([*parts[start:-1], ending])].append(path)
        return index

    def find(self, cell: str) -> list[str]:
        if cell in self.paths:
            return [cell]
        name = from_cell(cell).replace("\\", "/").removeprefix("./")
        name = name.removeprefix(f"{self.root.as_posix()}/")
        if name in self.paths or ("/" in name and _is_image_file(self.root / name)):
            return [name]
        if re.match(r"/|[A-Za-z]:/", name):  # from another machine: its end may lie in the root
            ends = (name[slash.end() :] for slash in re.finditer("/", name))
            return [end for end in ends if end in self.paths][:1]
        key = folded(whole_number(name)).removeprefix(f"{folded(self.root.name)}/")
        return self._by_ending.get(f"/{key}") or self._by_ending.get(key, [])


def _is_image_file(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES) and os.path.isfile(path)  # noqa: PTH113 - never raises


def _fit(text: str, delimiter: str, files: _Files) -> tuple[int, int]:
    """The right delimiter gives the most rows that name an image, the header cut like them."""
    rows: list[Row] = []
    with suppress(csv.Error):
        rows.extend(itertools.islice(parse_rows(text[:1_000_000], delimiter), 50))
    cut = [row for row in rows if len(row.cells) > 1]
    named = sum(any(files.find(cell) for cell in {*row.cells[:20], row.cells[-1]}) for row in cut)
    return named, len(cut) * (delimiter != " ")


def _file_column(rows: list[Row], files: _Files, data: Csv) -> int:
    """The column that names the most images. Row numbers can resemble ids, so headings count."""
    if data.file_column is not None:
        if data.file_column.isdecimal() and int(data.file_column):
            return int(data.file_column) - 1
        for row in rows[:50]:
            if folded(data.file_column) in (headings := [folded(cell) for cell in row.cells]):
                return headings.index(folded(data.file_column))
        raise UserError(f"data.file_column={data.file_column} is not a heading in {data.table}.")
    sample = rows[:: max(len(rows) // 200, 1)]
    found = {
        column: {path for cell in {row(column) for row in sample} for path in files.find(cell)}
        for column in range(max((len(row.cells) for row in sample), default=0))
    }
    most = max(map(len, found.values()), default=0)
    if not most:
        example = f" Line {rows[-1].line} reads: {some(rows[-1].cells)[:200]}."
        raise UserError(
            f"No row of {data.table} names an image in {data.image_root}.{example} "
            "Set data.root to the folder that holds the images."
        )

    def evidence(column: int) -> tuple[bool, bool]:
        suffixed = any(row(column).lower().endswith(SUFFIXES) for row in sample)
        return suffixed, any(_is_heading(row(column)) for row in rows[:10])

    ranks = {c: (*evidence(c), len(found[c])) for c in found if 2 * len(found[c]) > most}
    best, *rivals = (column for column, rank in ranks.items() if rank == max(ranks.values()))
    if any(files.find(row(c)) != files.find(row(best)) for c in rivals for row in sample):
        raise UserError(
            f"Columns {some(str(c + 1) for c in (best, *rivals))} of {data.table} all name images. "
            "Choose one with data.file_column."
        )
    return best


def _is_heading(cell: str) -> bool:
    is_file = cell.lower().endswith(SUFFIXES) or any(map(str.isdigit, cell))
    return not is_file and bool(_FILE_HEADING.search(cell)) and not cell.startswith("Unnamed")


def _split_header(rows: list[Row], position: int, files: _Files) -> tuple[list[str], list[Row]]:
    """Titles come before the header; rows for missing files may come after it."""
    above = itertools.takewhile(lambda row: not files.find(row(position)), rows)
    candidates = [
        (sum(map(bool, row.cells)), _is_heading(row(position)), index)
        for index, row in enumerate(above)
        if not re.search(r"\d", row(position)) and not row(position).lower().endswith(SUFFIXES)
    ]
    candidates = [each for each in candidates if each[0] > 1]
    if not candidates:
        return [], list(itertools.dropwhile(lambda r: _is_title(r, position, files), rows))
    index = max(candidates, key=lambda c: (c[1], c[0], c[2] if c[1] else -c[2]))[2]
    header = rows[index].cells
    # Tables that were joined end to end repeat the header.
    return header, [row for row in rows[index + 1 :] if row.cells != header]


def _is_title(row: Row, position: int, files: _Files) -> bool:
    name = row(position)
    return sum(map(bool, row.cells)) == 1 and not (name.endswith(SUFFIXES) or files.find(name))


def _columns(header: list[str], rows: list[Row], position: int) -> list[Column]:
    """Cells beyond the last heading are more labels, written with unquoted commas."""
    headed = max((index + 1 for index, cell in enumerate(header) if cell), default=0)
    width = max(headed, position + 1) if header else max(position + 1, 2)
    headings = Row(0, header)
    columns = [Column(i, headings(i), [row(i) for row in rows]) for i in range(width)]
    if any(any(row.cells[width:]) for row in rows):
        start = width - (position != width - 1)
        rest = [",".join(filter(None, row.cells[start:])) for row in rows]
        columns[start:] = [Column(start, headings(start), rest)]
    return columns


def _is_split(column: Column) -> bool:
    known = sum(cell.casefold() in SPLIT_WORDS for cell in column.cells)
    return bool(_SPLIT_HEADING.fullmatch(column.heading)) and 2 * known > len(column.cells)


def _splits(column: Column | None, lines: list[int], data: Csv) -> list[SplitName]:
    if column is None:
        return ["train"] * len(lines)
    for line, cell in zip(lines, column.cells, strict=True):
        if cell.casefold() not in SPLIT_WORDS:
            raise UserError(f"{data.table}, line {line}: {cell!r} is not train, val or test.")
    return [SPLIT_WORDS[cell.casefold()] for cell in column.cells]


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
