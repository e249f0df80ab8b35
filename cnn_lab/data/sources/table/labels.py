"""Which of a table's columns hold the labels, and what their cells mean."""

import re
from typing import NamedTuple

from cnn_lab.data.listing import class_key, folded
from cnn_lab.data.sources.table.settings import Csv
from cnn_lab.data.spreadsheet import whole_number
from cnn_lab.system.errors import UserError, suggest
from cnn_lab.system.text import some

Labels = tuple[str, ...] | None
"""None for a row that nobody has labelled."""

_LABEL_HEADING = re.compile(
    r"(label|class|categor|tag|target|genre|breed|species|diagnosis)(s|es|y|ies)?"
    r"([ _-]?(name|\d+)s?)?",
    re.I,
)
_PLURAL_HEADING = re.compile("labels|tags|classes|categories|genres", re.I)
_FLAGS = {
    **dict.fromkeys(("1", "true", "yes", "y", "x", "✓"), True),
    **dict.fromkeys(("0", "false", "no", "n", ""), False),
}
NO_VALUE = {"", "#n/a", "n/a", "nan", "null", "NA"}


class Column(NamedTuple):
    position: int
    heading: str
    cells: list[str]

    @property
    def name(self) -> str:
        return self.heading or f"column {self.position + 1}"

    @property
    def of_flags(self) -> bool:
        """Mostly 0 and 1, so that a slip in one cell is reported and the class is not dropped."""
        filled = [cell for cell in self.cells if cell]
        odd = sum(_flag(cell) is None and whole_number(cell) != "-1" for cell in filled)
        return bool(self.heading) and odd <= max(len(filled) // 10, len(filled) > 3)


def choose_columns(columns: list[Column], data: Csv) -> list[Column]:
    if data.label_columns is not None:
        names = [data.label_columns] if isinstance(data.label_columns, str) else data.label_columns
        return [_named(name, columns, data) for name in names]
    # pandas writes its row numbers under an empty heading.
    headed = [c for c in columns if c.heading and not c.heading.startswith("Unnamed:")]
    used = [column for column in headed or columns if any(column.cells)]
    hinted = [column for column in used if _LABEL_HEADING.fullmatch(column.heading)]
    flags = [column for column in used if column.of_flags]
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
        f"Name it, as in data.label_columns={(hinted or used)[0].name}."
    )


def read_labels(columns: list[Column], lines: list[int], data: Csv) -> tuple[list[Labels], str]:
    """Each row's labels, and a sentence that says how they were read."""
    if not columns:
        raise UserError("data.label_columns is empty. Name a column, or set it to null.")
    names = some((column.name for column in columns), 6)
    if len(columns) > 1 and all(column.of_flags for column in columns):
        marks = zip(*(_marks(column, lines, data) for column in columns), strict=True)
        flagged = [
            tuple(c.heading for c, on in zip(columns, row, strict=True) if on) for row in marks
        ]
        return list(flagged), f"Labels come from the 0/1 columns {names}."

    distinct = {cell for column in columns for cell in column.cells}
    separator = data.label_separator or _separator(distinct, columns[0], lines, data)
    parts = {cell: _parts(cell, separator) for cell in distinct}
    rows = [
        tuple({class_key(name): name for cell in cells for name in parts[cell]}.values())
        for cells in zip(*(column.cells for column in columns), strict=True)
    ]
    several = data.multi_label or any(len(labels) > 1 for labels in rows)
    how = f", separated by {separator!r}" if several and separator != "none" else ""
    return [r if r or several else None for r in rows], f"Labels come from {names}{how}."


def _named(name: str, columns: list[Column], data: Csv) -> Column:
    by_heading = [column for column in columns if folded(column.heading) == folded(name)]
    for column in by_heading or [c for c in columns if name == str(c.position + 1)]:
        return column
    raise UserError(
        f"data.label_columns: {data.table} has no column {name}. "
        f"{suggest(name, [column.name for column in columns])}"
    )


def _flag(cell: str) -> bool | None:
    return (
        _FLAGS[cell]
        if cell in _FLAGS
        else _FLAGS.get(whole_number(cell.replace(",", ".")).casefold())
    )


def _marks(column: Column, lines: list[int], data: Csv) -> list[bool | None]:
    marks = [_flag(cell) for cell in column.cells]
    if None in marks:
        row = marks.index(None)
        raise UserError(
            f"{data.table}, line {lines[row]}: {column.name} is {column.cells[row]!r}, not 0 or 1. "
            "Correct it, or list the classes' columns in data.label_columns."
        )
    return marks


def _parts(cell: str, separator: str) -> list[str]:
    if cell.startswith("[") and cell.endswith("]"):  # a Python or JSON list
        quoted = [one or other for one, other in re.findall(r"'([^']*)'|\"([^\"]*)\"", cell)]
        pieces = quoted or re.split(r"," if "," in cell else r"\s", cell[1:-1])
    elif separator == "none":
        pieces = [cell]
    else:
        pieces = cell.split(None if separator == "space" else separator)
    names = [whole_number(re.sub(r"[\s\0-\x1f]+", " ", piece).strip()) for piece in pieces]
    return [name for name in names if name not in NO_VALUE and name.lower() not in NO_VALUE]


def _separator(cells: set[str], column: Column, lines: list[int], data: Csv) -> str:
    """Commas and spaces also occur inside names, so they part labels only if the parts recur."""
    cells = {cell for cell in cells if not cell.startswith("[")}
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
