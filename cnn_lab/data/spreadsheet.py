"""Read the rows of a CSV file, as spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cnn_lab.system.errors import UserError

MAX_BYTES = 10**9
DELIMITERS = ",;\t| "


class Row(NamedTuple):
    line: int
    cells: list[str]

    def __call__(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def read_text(table: Path, key: str, encoding: str | None = None) -> str:
    """`key` is the setting that names the table. Some tables may also be given an `encoding`."""
    try:
        if table.stat().st_size > MAX_BYTES:
            raise UserError(f"{table} is larger than the limit of {MAX_BYTES // 10**9} GB.")
        return table.read_text(encoding or "utf-8-sig")
    except OSError as error:
        raise UserError(f"{key}={table} cannot be read: {error.strerror}.") from error
    except LookupError as error:
        raise UserError(f"data.encoding={encoding} is not a text encoding.") from error
    except UnicodeError as error:
        otherwise = ", or name its encoding, as in data.encoding=cp1252 or data.encoding=utf-16"
        raise UserError(
            f"{table} is not text in the encoding {encoding or 'UTF-8'}. "
            f"Save it as CSV UTF-8{otherwise if encoding else ''}."
        ) from error


def read_rows(text: str, delimiter: str, table: Path) -> list[Row]:
    try:
        return list(parse_rows(text, delimiter))
    except csv.Error as error:
        raise UserError(f"{table}, {error}. Look for a quotation mark left open.") from error


def parse_rows(text: str, delimiter: str) -> Iterator[Row]:
    """The rows that are not blank, each with the line on which it starts."""
    csv.field_size_limit(MAX_BYTES)
    lines = io.StringIO(text).readlines()
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1
    try:
        for cells in reader:
            if reader.line_num > line or (cells and cells[-1].endswith("\n")):
                _require_closed_quotes(lines[line - 1 : reader.line_num], delimiter)
            cells = [cell.strip() for cell in cells]
            if any(cells):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {line}: {error}") from error


def _require_closed_quotes(lines: list[str], delimiter: str) -> None:
    """A stray quotation mark would swallow the rows after it. Within one line it does no harm."""
    tidy = (re.sub(rf'" +(?=[{re.escape(delimiter)}\n])', '"', line) for line in lines)
    next(csv.reader(tidy, delimiter=delimiter, skipinitialspace=True, strict=True))


def whole_number(cell: str) -> str:
    """Spreadsheets, pandas and NumPy turn 3 into 3.0 or 3.000e+00."""
    match = re.fullmatch(r"(-?\d+)(\.0+|(\.0*)?[eE][+-]0+)", cell)
    return match[1] if match else cell
