"""Which of a table's columns hold the labels, and what their cells mean."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from cnn_lab.data.listing import class_key
from cnn_lab.data.sources.table.columns import Column, require_column
from cnn_lab.data.sources.table.settings import Csv
from cnn_lab.data.spreadsheet import whole_number
from cnn_lab.system.errors import UserError
from cnn_lab.system.text import some

Labels = tuple[str, ...] | None
"""None for a row that nobody has labelled, or that is left out as uncertain."""

_LABEL_HEADING = re.compile(
    r"(label|class|categor|tag|target|genre|breed|species|diagnosis|choice)(s|es|y|ies)?"
    r"([ _-]?(name|\d+)s?)?",
    re.I,
)
_PLURAL_HEADING = re.compile("labels|tags|classes|categories|genres", re.I)
_NO_CLASS_HEADING = re.compile(r"Unnamed:.*|k?[ _-]?fold|annotator|(data)?[ _-]?split", re.I)
ID_HEADING = re.compile(
    r"(patient|lesion|subject|site|video|case|study|person|participant|individual|user|session"
    r"|slide|scene|series|seq|sequence|specimen|clip|burst|animal|group)"
    r"[ _.-]?(?P<id>(instance)?u?id|no|nr|num|number|name|code)?",
    re.I,
)
NO_VALUE = {"", "#n/a", "n/a", "nan", "null", "NA"}


def asked_columns(columns: list[Column], data: Csv) -> list[Column]:
    if (names := data.label_columns) == ():
        raise UserError("data.label_columns is empty. Name a column, or set it to null.")
    names = (names,) if isinstance(names, str) else names or ()
    return [require_column("data.label_columns", name, columns, data) for name in names]


def find_label_columns(columns: list[Column], data: Csv) -> list[Column]:
    # pandas writes its row numbers under an empty heading.
    headed = [c for c in columns if c.heading and not c.heading.startswith("Unnamed:")]
    hinted = [column for column in headed if _LABEL_HEADING.fullmatch(column.heading)]
    if hinted and not any(cell for column in hinted for cell in column.cells):
        raise UserError(
            f"The column {hinted[0].name} of {data.table} is empty. Fill in the labels, or name "
            "the column that holds them with data.label_columns."
        )
    used = [column for column in headed or columns if any(column.cells)]
    hinted = [column for column in hinted if column in used]
    if len(used) == 1 and (match := ID_HEADING.fullmatch(used[0].heading)) and match["id"]:
        raise UserError(
            f"{data.table} has no labels, only the ids in {used[0].name}. Add a column of labels "
            f"or, if those are the classes, set data.label_columns={used[0].key}."
        )
    flags = [
        c for c in used if c.heading and c.of_flags and not _NO_CLASS_HEADING.fullmatch(c.heading)
    ]
    numbered = all(column.heading[-1].isdigit() for column in hinted)
    if len(flags) > 1 and all(column in flags for column in hinted):
        if len(hinted) != 1:  # a lone `target` may be the label, and the rest facts about the image
            return flags
    elif len(used) == 1 or len(hinted) == 1 or (hinted and numbered):
        return hinted or used
    if not used:
        raise UserError(f"{data.table} has no labels. Add a column of them beside the file names.")
    raise UserError(
        f"Which column of {data.table} holds the labels: {some((c.name for c in used), 12)}? "
        f"Name it, as in data.label_columns={min(hinted or used, key=_unlike_labels).key}."
    )


def _unlike_labels(column: Column) -> tuple[bool, bool, int]:
    """Labels have few values, but more than one, and are more often words than numbers."""
    values = set(column.cells)
    few = 1 < len(values) <= max(2, len(column.cells) // 2)
    return not few, not any(re.search(r"[^\W\d]", value) for value in values), len(values)


def read_labels(columns: list[Column], lines: list[int], data: Csv) -> tuple[list[Labels], str]:
    """Each row's labels, and a few words on how they were read."""
    if all(column.of_flags for column in columns):
        if len(columns) > 1:
            marks = zip(*(_marks(column, lines, data) for column in columns), strict=True)
            return [_marked(columns, row) for row in marks], ", as 0 or 1"
        flags = columns[0].flags
        as_marks = data.uncertain != "class" if data.uncertain else _has_uncertain(flags)
        if as_marks and None not in flags:
            single = _marks(columns[0], lines, data)
            return [None if mark is None else (str(int(mark)),) for mark in single], ", as 0 or 1"

    distinct = {cell for column in columns for cell in column.cells}
    separator = data.label_separator or _separator(distinct, columns[0], lines, data)
    parts = {cell: _parts(cell, separator) for cell in distinct}
    rows = [
        tuple({class_key(name): name for cell in cells for name in parts[cell]}.values())
        for cells in zip(*(column.cells for column in columns), strict=True)
    ]
    several = data.multi_label or any(len(labels) > 1 for labels in rows)
    how = f", separated by {separator!r}" if several and separator != "none" else ""
    return [r if r or several else None for r in rows], how


def _marked(columns: list[Column], marks: tuple[bool | None, ...]) -> Labels:
    if None in marks:
        return None
    return tuple(column.name for column, on in zip(columns, marks, strict=True) if on)


def _has_uncertain(flags: list[int | None]) -> bool:
    """In a column of only −1 and 1, the −1 means no."""
    return -1 in flags and 0 in flags


def _marks(column: Column, lines: list[int], data: Csv) -> list[bool | None]:
    """None where the row is to be left out."""
    flags = column.flags
    minus: bool | None = False
    if None in flags:
        row = flags.index(None)
        raise UserError(
            f"{data.table}, line {lines[row]}: {column.name} is {column.cells[row]!r}, not 0 or 1. "
            "Correct it, or list the classes' columns in data.label_columns."
        )
    if _has_uncertain(flags):
        if data.uncertain in (None, "class"):
            raise UserError(
                f"{data.table}, line {lines[flags.index(-1)]}: {column.name} is -1, in a column "
                "that also has 0 or blanks. Say what it means: data.uncertain=positive, negative "
                "or skip, which leaves those images out. In a lone column of labels, "
                "data.uncertain=class makes it a class."
            )
        minus = {"positive": True, "negative": False}.get(data.uncertain or "")
    return [minus if flag == -1 else flag == 1 for flag in flags]


def _is_structured(cell: str) -> bool:
    return cell[:1] + cell[-1:] in ("[]", "{}") or (cell[:2] in ("('", '("') and cell[-1] == ")")


def _parts(cell: str, separator: str) -> list[str]:
    if _is_structured(cell):
        pieces = _listed(cell)
    elif separator == "none":
        pieces = [cell]
    else:
        pieces = cell.split(None if separator == "space" else separator)
    names = [whole_number(re.sub(r"[\s\0-\x1f]+", " ", piece).strip()) for piece in pieces]
    return [name for name in names if name not in NO_VALUE and name.lower() not in NO_VALUE]


def _listed(cell: str) -> list[str]:
    """The labels in a JSON or Python value, or in a list as NumPy prints it."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return list(_names_in(parse(re.sub(r"(?<=') +(?=')", ",", cell)), cell))
    return re.split(r"," if "," in cell else r"\s", cell[1:-1])


def _names_in(value: Any, cell: str) -> Iterator[str]:
    if isinstance(value, list | tuple | set):
        for item in value:
            yield from _names_in(item, cell)
    elif not isinstance(value, dict):
        yield "" if value is None else str(value)
    elif all(isinstance(mark, int) and mark in (0, 1) for mark in value.values()):
        yield from (str(name) for name, mark in value.items() if mark)
    else:
        named = [item for key, item in value.items() if _LABEL_HEADING.fullmatch(str(key))]
        if len(inner := named or list(value.values())) != 1:
            raise UserError(
                f"Which part of the cell {cell[:200]} holds its labels? Export the labels alone, "
                'as a list such as ["cat", "dog"].'
            )
        yield from _names_in(inner[0], cell)


def _separator(cells: set[str], column: Column, lines: list[int], data: Csv) -> str:
    """Commas and spaces also occur inside names, so they part labels only if the parts recur."""
    cells = {cell for cell in cells if not _is_structured(cell)}
    for separator in "|;":
        if any(separator in cell for cell in cells):
            return separator
    by_comma = _sets(cells, ",")
    if sum(map(len, by_comma)) > len(frozenset().union(*by_comma)):
        return ","

    sets = _sets(cells, "space")
    words = frozenset().union(*sets)
    alone = frozenset().union(*(each for each in sets if len(each) == 1))
    groups = {each for each in sets if len(each) > 1}
    joined = {each for each in groups if each <= alone}
    expected = data.multi_label or bool(_PLURAL_HEADING.fullmatch(column.heading))
    # "cat dog" beside "cat" and "dog"; or more combinations than words, of differing lengths.
    if 2 * len(joined) > max(len(groups), 0 if expected else 2):
        return "space"
    if len(groups) > 1 and len(sets) > len(words) and len(set(map(len, sets))) > 1:
        return "space"
    doubtful = joined or (groups if expected and sum(map(len, sets)) > len(words) else set())
    for line, cell in zip(lines, column.cells, strict=True) if doubtful else ():
        if _sets({cell}, "space") & doubtful:
            raise UserError(
                f"{data.table}, line {line}: is {cell!r} one label or several? "
                "Set data.label_separator=none for one, or data.label_separator=space."
            )
    return "none"


def _sets(cells: set[str], separator: str) -> set[frozenset[str]]:
    return {frozenset(map(class_key, names)) for c in cells if (names := _parts(c, separator))}
