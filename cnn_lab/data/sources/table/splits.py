"""Which of a table's columns give the split, and what their cells mean."""

import re
from collections import Counter

from cnn_lab.data.listing import SPLIT_WORDS
from cnn_lab.data.sources.table.columns import Column, require_column
from cnn_lab.data.sources.table.settings import Csv
from cnn_lab.data.spreadsheet import whole_number
from cnn_lab.runs.split import SplitName
from cnn_lab.system.errors import UserError

_SIDES: dict[str, SplitName] = {**SPLIT_WORDS, "holdout": "test", "heldout": "test"}
_SPLIT_HEADING = re.compile(
    r"((data|official|eval|train|test|val(id)?) ?)*"
    r"(split|set|subset|partition|usage)( (name|type))?"
)
_SIDE_HEADING = re.compile(
    rf"(?P<lead>(is|in|for|use for) ?)?(?P<side>{'|'.join(_SIDES)})"
    r"(?P<tail> ?(set|split|data|image|img|sample|flag))?"
)
_NUMBERED: dict[str, SplitName] = {"0": "train", "1": "val", "2": "test"}


def split_columns(columns: list[Column], data: Csv) -> list[Column]:
    """One column of sides, or a yes-or-no column for each of some sides."""
    if data.split_column == "none":
        return []
    if data.split_column:
        return [require_column("data.split_column", data.split_column, columns, data)]
    for column in columns:
        if _holds_sides(column, alone=len(columns) == 1):
            return [column]
    flags = [column for column in columns if column.of_flags and any(column.cells)]
    return [column for column in flags if _marks_a_side(column, flags, data)]


def _words(heading: str) -> str:
    return re.sub(r"[\s_./-]+", " ", heading).strip().casefold().replace("hold out", "holdout")


def _holds_sides(column: Column, alone: bool) -> bool:
    sides = [_SIDES.get(_words(cell)) for cell in set(column.cells)]
    if not _SPLIT_HEADING.fullmatch(_words(column.heading)):
        return not alone and all(sides) and len(set(sides)) > 1
    if any(sides):
        return True
    numbered = {whole_number(cell) for cell in column.cells} <= {*_NUMBERED, "3"}
    return not _SIDE_HEADING.fullmatch(_words(column.heading)) and (numbered or column.of_flags)


def _marks_a_side(column: Column, flags: list[Column], data: Csv) -> bool:
    """Among the 0/1 columns of vehicles, `train` is a class."""
    if not (match := _SIDE_HEADING.fullmatch(_words(column.heading))):
        return False
    classes = [other for other in flags if not _SIDE_HEADING.fullmatch(_words(other.heading))]
    if match["side"] != "train" or match["tail"] or not classes or len(flags) - len(classes) > 1:
        return True
    rows = list(zip(column.flags, *(other.flags for other in classes), strict=True))
    if all(row.count(1) == 1 for row in rows):
        return False
    if all(row[1:].count(1) == 1 for row in rows) or len(classes) == 1:
        return True
    if 2 * column.flags.count(1) < len(rows) and not match["lead"]:
        return False
    raise UserError(
        f"Is the column {column.heading} of {data.table} a class or the split? Set "
        f"data.split_column=none for a class, or data.split_column={column.key}."
    )


def read_splits(columns: list[Column], lines: list[int], data: Csv) -> list[SplitName]:
    if not columns:
        return ["train"] * len(lines)
    first = columns[0]
    if _SIDE_HEADING.fullmatch(_words(first.heading)) and first.of_flags:
        return _from_marks(columns, lines, data)
    meanings = _meanings(first, data)
    for line, cell in zip(lines, first.cells, strict=True):
        if cell not in meanings:
            raise UserError(
                f"{data.table}, line {line}: {cell!r} is not train, val or test. Correct it, or "
                f"leave {first.name} unused with data.split_column=none."
            )
    return [meanings[cell] for cell in first.cells]


def _meanings(column: Column, data: Csv) -> dict[str, SplitName]:
    if words := {c: _SIDES[_words(c)] for c in set(column.cells) if _words(c) in _SIDES}:
        return words
    flags = column.flags
    codes = list(map(whole_number, column.cells)) if None in flags else list(map(str, flags))
    (commonest, count), *_ = counts = Counter(codes).most_common()
    ordered = sorted(set(codes))
    # Bare codes do not say which is which, but training is the largest part.
    if 2 * count > len(codes) and (
        len(counts) < 3 or (len(counts) == 3 and commonest == ordered[0])
    ):
        ordered.remove(commonest)
        sides = dict(zip([commonest, *ordered], _NUMBERED.values(), strict=False))
        return {cell: sides[code] for cell, code in zip(column.cells, codes, strict=True)}
    raise UserError(
        f"{data.table}: which value of {column.name} means training? Write train, val and test "
        "in that column, or leave it unused with data.split_column=none."
    )


def _from_marks(columns: list[Column], lines: list[int], data: Csv) -> list[SplitName]:
    matches = (_SIDE_HEADING.fullmatch(_words(column.heading)) for column in columns)
    sides = [_SIDES[match["side"]] for match in matches if match]
    order: tuple[SplitName, ...] = ("train", "val", "test")
    unmarked = [side for side in order if side not in sides][:1]
    splits = []
    for line, *marks in zip(lines, *(column.flags for column in columns), strict=True):
        marked = {side for side, mark in zip(sides, marks, strict=True) if mark == 1}
        if None in marks or len(marked := marked or set(unmarked)) != 1:
            names = " and ".join(column.name for column in columns)
            raise UserError(f"{data.table}, line {line}: {names} must name one split. Correct it.")
        splits.append(marked.pop())
    return splits
