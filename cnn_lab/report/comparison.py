"""The page of a sweep, or of several runs: the leaderboard, the differences, overlaid curves."""

import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from cnn_lab.report.charts import FAINT, STYLES, Chart, Style, best_step, chart, curve
from cnn_lab.report.pages import render
from cnn_lab.report.ranking import REPEATS, Leaderboard, Row, shown_value
from cnn_lab.settings import Settings
from cnn_lab.settings.overrides import differing
from cnn_lab.system.storage import write_text
from cnn_lab.task.metrics import METRICS

MOST_LISTED = 1000  # settings in the leaderboard
MOST_DETAILED = 100  # settings in the charts and the list of differences
MOST_CHARTED_CONTESTS, MOST_LOSS_KINDS = 4, 4
MOST_WORDS = 6  # in a setting's name


@dataclass
class Entry:
    """A row of the leaderboard, as the page shows it."""

    row: Row
    style: Style
    words: list[str]
    """The overrides that tell it from the others of its contest."""
    differences: list[str]
    """All the keys on which it differs from the first of those."""
    links: dict[str, str | None]
    """Each run's name, and the address of its page."""

    @property
    def name(self) -> str:
        return " ".join(self.words) or ", ".join(self.links)


@dataclass
class Contest:
    """Settings that were scored on the same images, by the same metric."""

    title: str
    entries: list[Entry]
    lead: str | None
    charts: list[Chart]


def write_comparison(path: Path, board: Leaderboard, sweeps: Sequence[Path] = ()) -> None:
    """`sweeps` are the folders of the sweeps that the runs belong to."""
    members = board.members
    folders = [member.run.path for member in members]
    names, contests = _short_names(folders), []
    groups = itertools.groupby(board.rows[:MOST_LISTED], lambda row: row.contest)
    for place, (number, rows) in enumerate(groups):
        entries = _entries(list(rows), board.keys, names, path)
        charts = list(_charts(entries[:MOST_DETAILED])) if place < MOST_CHARTED_CONTESTS else []
        title = "Without a validation score" if number is None else _title(entries[0].row)
        contests.append(Contest(title, entries, board.leads.get(number), charts))  # type: ignore[arg-type]
    above = {folder.parent.name for folder in folders}
    page = render(
        "comparison.html",
        name=above.pop() if len(above) == 1 else path.parent.name,
        board=board,
        contests=contests,
        most_detailed=MOST_DETAILED,
        most_listed=MOST_LISTED,
        runs=len(members),
        finished=sum(member.status == "finished" for member in members),
        sweeps={
            name: _link(folder / "report.html", path)
            for folder, name in _short_names(sweeps).items()
        },
    )
    write_text(path, page)


def _entries(rows: list[Row], keys: list[str], names: dict[Path, str], page: Path) -> list[Entry]:
    if len(keys) > MOST_WORDS:  # runs of all kinds, of which these may share most settings
        keys = [
            key for key in keys if any(r.swept.get(key) != rows[0].swept.get(key) for r in rows)
        ]
    detailed = {
        i: s for i, row in enumerate(rows[:MOST_DETAILED]) if (s := row.members[0].settings)
    }
    values = dict(zip(detailed, differing(list(detailed.values())), strict=True))
    entries = []
    for place, row in enumerate(rows):
        words = _words({key: row.swept[key] for key in keys if row.swept.get(key) is not None})
        own, first = values.get(place, {}), values.get(0, {})
        changed = {k: v for k, v in own.items() if k not in REPEATS and v != first.get(k)}
        entries.append(
            Entry(
                row,
                STYLES[place] if place < len(STYLES) else FAINT,
                words if len(keys) <= MOST_WORDS else [],
                _words(changed),
                {names[m.run.path]: _link(m.run.report_file, page) for m in row.members},
            )
        )
    return entries


def _words(values: dict[str, Any]) -> list[str]:
    return [f"{key}={shown_value(value) or 'null'}" for key, value in values.items()]


def _title(row: Row) -> str:
    settings = row.members[0].settings
    assert settings and row.metric
    data = settings.data.model_dump()
    source = Path(data.get("table") or data.get("root") or data["type"]).name
    return f"Validation {METRICS[row.metric].title} on {source}"


def _short_names(folders: Sequence[Path]) -> dict[Path, str]:
    """The fewest last parts of the paths that tell them apart."""
    paths = set(folders)
    parts = 1 if len({path.parent for path in paths}) == 1 else 2
    while len({path.parts[-parts:] for path in paths}) < len(paths):
        parts += 1
    return {path: "/".join(path.parts[-parts:]) for path in folders}


def _link(target: Path, page: Path) -> str | None:
    with suppress(ValueError):  # on another drive
        if target.is_file():
            return quote(os.fsencode(Path(os.path.relpath(target, page.parent)).as_posix()))
    return None


def _charts(entries: list[Entry]) -> Iterator[Chart]:
    logs = []
    for entry in entries:
        members = entry.row.members
        metrics = [member.run.read_metrics() for member in members]
        pairs = zip(metrics, members, strict=True)
        best = sorted({step for rows, member in pairs for step in best_step(rows, member.result)})
        if max(map(len, metrics)) > 1 and (settings := members[0].settings):
            logs.append((entry, metrics, best, _loss_kind(settings)))
    metric = entries[0].row.metric if entries[0].row.scores else None
    wanted = {f"validation {METRICS[metric].title}, %": (f"val/{metric}", logs)} if metric else {}
    # Losses of different kinds have different scales, so they share no axis.
    for kind in list(dict.fromkeys(log[3] for log in logs))[:MOST_LOSS_KINDS]:
        own = [log for log in logs if log[3] == kind]
        wanted[f"validation loss ({kind})"] = "val/loss", own
        wanted[f"training loss ({kind})"] = "train/loss", own
    for title, (key, own) in wanted.items():
        curves = [curve(entry.name, entry.style, runs, key, best) for entry, runs, best, _ in own]
        if drawn := chart(title, curves, may_be_logarithmic=key.endswith("loss")):
            yield drawn


def _loss_kind(settings: Settings) -> str:
    return getattr(settings.loss, "path", settings.loss.type.removeprefix("sparse_"))
