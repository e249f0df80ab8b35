"""`split.csv`: each image file of a run, with its labels and its side of the split."""

import csv
import functools
import io
from pathlib import Path
from typing import Literal, NamedTuple

from cnn_lab.system.storage import csv_text, from_cell, write_text

SplitName = Literal["train", "val", "test"]
SCORED: tuple[SplitName, ...] = ("val", "test")
LABEL_SEPARATOR = "|"


class SplitRow(NamedTuple):
    path: str
    labels: tuple[str, ...]
    split: SplitName
    digest: int | None = None
    """Names the image's content. It is None for a file not yet opened, and in older runs."""
    group: str | None = None
    """Images of one group stay on one side. Copies are named by the digest of one of them."""
    fold: int | None = None
    """After cross-validation, the fold in which a training image was held out."""


def scored_rows(rows: list[SplitRow]) -> list[SplitRow]:
    """Most runs do not score their training images, so those need not be at hand."""
    return [row for row in rows if row.split != "train" or row.fold is not None] or rows


def digest_text(digest: int) -> str:
    # With its prefix a digest stays text in a spreadsheet, which would round a number.
    return f"{digest:#018x}"


def parse_split(content: bytes) -> list[SplitRow]:
    with io.StringIO(content.decode("utf-8-sig", "surrogateescape"), newline="") as file:
        return [
            SplitRow(
                from_cell(row["path"]),
                split_labels(from_cell(row["label"])),
                row["split"],  # type: ignore[arg-type]
                int(row["digest"], 16) if row.get("digest") else None,
                from_cell(row.get("group") or "") or None,
                int(row["fold"]) if row.get("fold") else None,
            )
            for row in csv.DictReader(file)
        ]


def write_split(path: Path, rows: list[SplitRow]) -> None:
    write_text(path, _text(tuple(rows)))


@functools.lru_cache(maxsize=1)  # the jobs of a sweep usually share their split
def _text(rows: tuple[SplitRow, ...]) -> str:
    lines: list[list[object]] = [["path", "label", "split", "digest", "group", "fold"]]
    for row in rows:
        digest = row.digest and digest_text(row.digest)
        lines.append([row.path, join_labels(row.labels), row.split, digest, row.group, row.fold])
    return csv_text(lines)


@functools.lru_cache(maxsize=10_000)
def join_labels(labels: tuple[str, ...]) -> str:
    # CSV within the cell, so that a class name may hold the separator.
    cell = io.StringIO()
    csv.writer(cell, delimiter=LABEL_SEPARATOR).writerow(labels)
    return cell.getvalue().removesuffix("\r\n")


@functools.lru_cache(maxsize=10_000)
def split_labels(cell: str) -> tuple[str, ...]:
    return tuple(next(csv.reader([cell], delimiter=LABEL_SEPARATOR), []))
