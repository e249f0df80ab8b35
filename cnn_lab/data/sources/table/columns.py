"""Cut a table's rows into a header and columns."""

import itertools
import re
from collections import Counter
from typing import NamedTuple

from cnn_lab.data.listing import folded
from cnn_lab.data.scan import SUFFIXES
from cnn_lab.data.sources.table.paths import ImageFinder
from cnn_lab.data.sources.table.settings import Csv
from cnn_lab.data.spreadsheet import Row, whole_number
from cnn_lab.system.errors import UserError, suggest
from cnn_lab.system.text import some

_FILE_HEADING = re.compile(r"file|path|im(a?g|$)|photo|picture|url|name|id$", re.I)
_PLAIN_FILE_HEADING = re.compile(r"file|path|image|photo|picture|\b(img|url|name|id)\b|_id$", re.I)
_FLAGS = {
    **dict.fromkeys(("1", "+1", "true", "yes", "y", "x", "✓"), 1),
    **dict.fromkeys(("0", "false", "no", "n", ""), 0),
    "-1": -1,
}


class Column(NamedTuple):
    position: int
    heading: str
    cells: list[str]

    @property
    def name(self) -> str:
        return self.heading or f"column {self.position + 1}"

    @property
    def key(self) -> str:
        """What names it in a setting."""
        return self.heading if re.fullmatch(r"\w+", self.heading) else str(self.position + 1)

    @property
    def flags(self) -> list[int | None]:
        """Each cell as 1, 0 or −1. A blank is 0, and anything else None."""
        meanings = {cell: _flag(cell) for cell in set(self.cells)}
        return [meanings[cell] for cell in self.cells]

    @property
    def of_flags(self) -> bool:
        """Mostly such, so that a slip in one cell is reported and the class is not dropped."""
        counts = Counter(filter(None, self.cells))
        odd = sum(count for cell, count in counts.items() if _flag(cell) is None)
        return odd <= max(counts.total() // 10, counts.total() > 3)


def _flag(cell: str) -> int | None:
    return _FLAGS.get(whole_number(cell.replace(",", ".").replace("−", "-")).casefold())


def find_column(name: str, columns: list[Column]) -> Column | None:
    """By its heading, or else by its number."""
    headed = (column for column in columns if folded(column.heading) == folded(name))
    numbered = (column for column in columns if name == str(column.position + 1))
    return next(itertools.chain(headed, numbered), None)


def require_column(key: str, name: str, columns: list[Column], data: Csv) -> Column:
    if column := find_column(name, columns):
        return column
    raise UserError(
        f"{key}: {data.table} has no column {name}. "
        f"{suggest(name, [column.heading or column.key for column in columns])}"
    )


def file_column(rows: list[Row], files: ImageFinder, data: Csv) -> int:
    """The column that names the most images. Row numbers can resemble ids, so headings count."""
    if data.file_column is not None:
        if data.file_column.isdecimal() and int(data.file_column):
            return int(data.file_column) - 1
        for row in rows[:50]:
            if folded(data.file_column) in (headings := [folded(cell) for cell in row.cells]):
                place = headings.index(folded(data.file_column))
                named = [any(files.find(row(c)) for row in rows[:50]) for c in (place, place + 1)]
                return place + (named == [False, True])  # the header may be one short
        raise UserError(f"data.file_column={data.file_column} is not a heading in {data.table}.")
    sample = rows[:: max(len(rows) // 200, 1)]
    found = {
        column: {path for cell in {row(column) for row in sample} for path in files.find(cell)}
        for column in range(max((len(row.cells) for row in sample), default=0))
    }
    most = max(map(len, found.values()), default=0)
    if not most:
        paths = [cell for cell in rows[-1].cells if any(s in cell.lower() for s in SUFFIXES)]
        raise UserError(
            f"No row of {data.table} names an image in {data.image_root}. Line {rows[-1].line} "
            f"reads: {some(paths or rows[-1].cells)[:200]}. "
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


def split_header(rows: list[Row], position: int, files: ImageFinder) -> tuple[list[str], list[Row]]:
    """Titles come before the header; rows for missing files may come after it."""
    above = itertools.takewhile(lambda row: _width(row) < 2 or not files.find(row(position)), rows)
    candidates = [
        (sum(map(bool, row.cells)), _is_heading(row(position)), index)
        for index, row in enumerate(above)
        if _may_be_header(row, position)
    ]
    if not candidates:
        return [], list(itertools.dropwhile(lambda r: _is_title(r, position, files), rows))
    index = max(candidates, key=lambda c: (c[1], c[0], c[2] if c[1] else -c[2]))[2]
    header = rows[index]
    # Tables that were joined end to end repeat the header.
    rows = [row for row in rows[index + 1 :] if row.cells != header.cells]
    # R, and some published sets, write no heading over the first column.
    short = rows and all(len(row.cells) > _width(header) for row in rows)
    short = short and max(map(_width, rows)) == _width(header) + 1
    if short and not _PLAIN_FILE_HEADING.search(header(position)):
        return ["", *header.cells], rows
    return header.cells, rows


def _may_be_header(row: Row, position: int) -> bool:
    """A heading may hold a digit, as `5_o_Clock_Shadow` does, but few of a header's do."""
    filled = list(filter(None, row.cells))
    if len(filled) < 2 or any(cell.lower().endswith(SUFFIXES) for cell in filled):
        return False
    with_digits = sum(bool(re.search(r"\d", cell)) for cell in filled)
    return not re.search(r"\d", row(position)) or 5 * with_digits <= len(filled)


def _is_title(row: Row, position: int, files: ImageFinder) -> bool:
    name = row(position)
    return sum(map(bool, row.cells)) == 1 and not (name.endswith(SUFFIXES) or files.find(name))


def _width(row: Row) -> int:
    return max((index + 1 for index, cell in enumerate(row.cells) if cell), default=0)


def into_columns(header: list[str], rows: list[Row], data: Csv) -> list[Column]:
    """Cells past the last heading are unnamed columns, unless a stray comma may have made them."""
    headings = Row(0, header)
    headed, width = _width(headings), max(map(len, (row.cells for row in rows)), default=0)
    columns = [Column(i, headings(i), [row(i) for row in rows]) for i in range(max(headed, width))]
    extra = [column for column in columns[headed:] if any(column.cells)]
    if header and extra and data.label_columns is None:
        cells = extra[0].cells
        more_labels = set(cells) & set(columns[headed - 1].cells)
        if more_labels or not all(cells):
            line = next(row.line for row, cell in zip(rows, cells, strict=True) if cell)
            numbers = ",".join(str(column.position + 1) for column in extra)
            raise UserError(
                f"{data.table}, line {line} has more cells than the header's {headed}. Quote any "
                "cell that holds the separator, add the missing headings, or name "
                f"the labels' columns by number, as in data.label_columns=[{headed},{numbers}]."
            )
    return columns[:headed] + extra
