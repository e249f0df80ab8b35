"""The page of a sweep, or of several runs: the leaderboard, the differences, overlaid curves."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from cnn_lab.report.charts import COLOURS, FAINT, Chart, chart, curve
from cnn_lab.report.pages import render
from cnn_lab.report.ranking import REPEATS, Leaderboard, Row, differences, shown_value
from cnn_lab.runs.folder import RunFolder
from cnn_lab.system.storage import write_text
from cnn_lab.task.metrics import METRICS

MOST_COLUMNS = 6  # of swept keys in the leaderboard
MOST_DETAILED = 100  # settings in the charts and the table of differences


@dataclass
class Entry:
    """A row of the leaderboard, as the page shows it."""

    row: Row
    colour: str
    name: str
    links: dict[str, str | None]
    """Each run's name and, where it lies below this page, the address of its own."""


def write_comparison(path: Path, board: Leaderboard) -> None:
    keys = board.keys if len(board.keys) <= MOST_COLUMNS else []
    runs = [member.run for row in board.rows for member in row.members]
    names = _short_names(runs)
    entries = []
    for place, row in enumerate(board.rows):
        links = {names[m.run.path]: _link(m.run, path) for m in row.members}
        words = [f"{key}={shown_value(row.swept[key])}" for key in keys if key in row.swept]
        colour = COLOURS[place] if place < len(COLOURS) else FAINT
        entries.append(Entry(row, colour, " ".join(words) or ", ".join(links), links))
    detailed = [entry for entry in entries if entry.row.members[0].settings][:MOST_DETAILED]
    best = entries[0] if entries and entries[0].row.rank else None
    page = render(
        "comparison.html",
        name=", ".join(dict.fromkeys(run.path.parent.name for run in runs)),
        notes=board.notes,
        keys=keys,
        entries=entries,
        runs=len(runs),
        finished=sum(m.status == "finished" for row in board.rows for m in row.members),
        best=best,
        repeat=best and best.row.repeat_command,
        detailed=detailed,
        coloured=[entry for entry in detailed if entry.colour != FAINT],
        differences=_differences(detailed),
        charts=list(_charts(detailed)),
        shown=shown_value,
    )
    write_text(path, page)


def _short_names(runs: list[RunFolder]) -> dict[Path, str]:
    """The fewest last parts of their paths that tell the runs apart."""
    paths = {run.path for run in runs}
    parts = 1 if len({path.parent for path in paths}) == 1 else 2
    while len({path.parts[-parts:] for path in paths}) < len(paths):
        parts += 1
    return {path: "/".join(path.parts[-parts:]) for path in paths}


def _link(run: RunFolder, page: Path) -> str | None:
    if run.report_file.is_relative_to(page.parent) and run.report_file.is_file():
        return quote(os.fsencode(run.report_file.relative_to(page.parent).as_posix()))
    return None


def _differences(entries: list[Entry]) -> dict[str, list[Any]]:
    values = differences([entry.row.members[0].run for entry in entries])
    keys = [key for key in values[0] if key not in REPEATS] if values else []
    return {key: [each[key] for each in values] for key in keys}


def _charts(entries: list[Entry]) -> Iterator[Chart]:
    metrics = [[member.run.read_metrics() for member in entry.row.members] for entry in entries]
    used = sorted({entry.row.metric for entry in entries if entry.row.metric})
    titles = {f"val/{key}": f"validation {METRICS[key].title}, %" for key in used}
    titles |= {"val/loss": "validation loss", "train/loss": "training loss"}
    for key, title in titles.items():
        curves = [
            curve(entry.name, entry.colour, runs, key, most=40 if entry.colour == FAINT else 150)
            for entry, runs in zip(entries, metrics, strict=True)
        ]
        if drawn := chart(title, curves, clip=key.endswith("loss")):
            yield drawn
