"""The leaderboard: one row per setting, ranked by the validation metric."""

import json
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cnn_lab.runs.folder import RunFolder
from cnn_lab.runs.result import Result, Scores
from cnn_lab.runs.split import SplitRow
from cnn_lab.runs.sweep import SweepFolder
from cnn_lab.settings import Settings
from cnn_lab.system.console import stderr
from cnn_lab.system.storage import write_csv
from cnn_lab.system.text import counted

REPEATS = ("seed", "data.fold")
"""Runs that differ only in these share a row."""
_VERDICTS = ("healthy", "warning", "broken")


@dataclass
class Member:
    run: RunFolder
    settings: Settings | None
    """None for a trial that was refused before it had a folder."""
    result: Result | None
    """None until the job starts."""

    @classmethod
    def of(cls, run: RunFolder) -> "Member":
        if run.started:
            return cls(run, run.read_settings(trust_code=True), run.result)
        needed = run.result_file if run.log_file.exists() else run.config_file
        if run.path.is_dir() and not needed.exists():
            stderr.print(f"{needed} is missing, so that job has no score.", style="yellow")
        has_settings = run.config_file.is_file()
        return cls(run, run.read_settings(trust_code=True) if has_settings else None, None)

    @cached_property
    def split(self) -> list[SplitRow]:
        return self.run.read_split() or []

    def images(self, scored: bool = False) -> int:
        """Equal for runs on the same images and labels; with `scored`, on the same validation."""
        rows = (r for r in self.split if not scored or r.split == "val" or r.fold is not None)
        held_out = self.result.held_out if scored and self.result else None
        return hash(frozenset(held_out or ((row.digest or row.path, row.labels) for row in rows)))

    @property
    def status(self) -> str:
        return self.result.status if self.result else "waiting" if self.settings else "failed"


@dataclass
class Row:
    swept: dict[str, Any]
    members: list[Member]
    rank: int | None = None
    contest: int | None = None
    """Rows with the same number were scored on the same images, by the same metric."""

    @property
    def results(self) -> list[Result]:
        return [member.result for member in self.members if member.result]

    @property
    def validations(self) -> dict[tuple[int, int], Scores]:
        """Of the finished runs, by seed and fold. One seed run twice is no new evidence."""
        return {
            (member.settings.seed, member.settings.data.fold): scores
            for member in self.members
            if member.settings and (result := member.result) and result.status == "finished"
            if (scores := result.val_to_rank)
        }

    @property
    def scores(self) -> list[float]:
        return self._each(self.metric)

    @property
    def margin(self) -> float | None:
        """Of the mean. More folds score more images, and more seeds do not."""
        margins, folds = self._each("margin"), {fold for _, fold in self.validations}
        return statistics.mean(margins) / math.sqrt(len(folds)) if margins else None

    @property
    def baseline(self) -> float | None:
        return statistics.mean(baselines) if (baselines := self._each("baseline")) else None

    def repeat_command(self, anywhere: bool = False) -> str:
        """After cross-validation, it trains on the images of all the folds."""
        run, settings = self.members[0].run, self.members[0].settings
        words = []
        if settings and settings.data.folds:
            words += ["data.folds=null", "data.fold=0", "data.val_fraction=0"]
            words += ["data.train_on_val=true"] if settings.data.type in ("folder", "csv") else []
            words += ["trainer.patience=null"] if settings.trainer.patience else []
        return run.command("repeat", settings, *words, anywhere=anywhere)

    def _each(self, key: str | None) -> list[float]:
        values = (scores.get(key or "") for scores in self.validations.values())
        return [value for value in values if value is not None]

    @property
    def unleaked(self) -> frozenset[int]:
        """For each run with images that leak, how many others it was scored on."""
        found = (scores.get("without_leaks") for scores in self.validations.values())
        return frozenset(rest["images"] for rest in found if rest)

    @property
    def lost_a_run(self) -> bool:
        return any(member.status not in ("finished", "pruned") for member in self.members)

    @property
    def mean(self) -> float | None:
        return statistics.mean(self.scores) if self.scores else None

    @property
    def deviation(self) -> float | None:
        return statistics.stdev(self.scores) if len(self.scores) > 1 else None

    @property
    def metric(self) -> str | None:
        return next(
            (result.metric for result in self.results if result.val or result.classes), None
        )

    @property
    def status(self) -> str:
        counts = Counter(member.status for member in self.members)
        return ", ".join(
            f"{n} {status}" if len(counts) > 1 else status for status, n in counts.items()
        )

    @property
    def verdict(self) -> str:
        """The worst among the runs."""
        return max((r.health.verdict for r in self.results), key=_VERDICTS.index, default="")


@dataclass
class Leaderboard:
    keys: list[str]
    rows: list[Row]
    leads: dict[int, str]
    """By contest, whether its leader is really ahead."""
    caveats: list[str]

    @property
    def members(self) -> list[Member]:
        return [member for row in self.rows for member in row.members]

    @property
    def notes(self) -> list[str]:
        return [*self.leads.values(), *self.caveats]

    def cells(self) -> tuple[list[str], list[list[Any]]]:
        """The header and the rows; None stands for an empty cell."""
        metrics = sorted({row.metric for row in self.rows if row.metric}) or ["accuracy"]
        scores = [f"val_{metric}_{part}" for metric in metrics for part in ("mean", "std")]
        header = [
            "rank",
            *self.keys,
            "runs",
            *scores,
            "val_margin",
            "val_baseline",
            "status",
            "health",
            "folders",
        ]
        return header, [
            [
                row.rank,
                *(row.swept.get(key) for key in self.keys),
                len(row.members),
                *(
                    round(value, 4) if value is not None and metric == row.metric else None
                    for metric in metrics
                    for value in (row.mean, row.deviation)
                ),
                *(value and round(value, 4) for value in (row.margin, row.baseline)),
                row.status,
                row.verdict,
                " ".join(member.run.path.name for member in row.members),
            ]
            for row in self.rows
        ]


def shown_value(value: Any) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def write_leaderboard(sweep: SweepFolder) -> Leaderboard:
    board = rank([(Member.of(run), swept) for run, swept in sweep.jobs()])
    header, rows = board.cells()
    write_csv(sweep.leaderboard_file, [header, *rows])
    return board


def rank(jobs: Sequence[tuple[Member, dict[str, Any]]], one_sweep: bool = True) -> Leaderboard:
    """Rank runs, each given with the values that tell it from the others."""
    rows: dict[object, Row] = {}
    for member, swept in jobs:
        setting = {key: value for key, value in swept.items() if key not in REPEATS}
        # The same settings may have found other images on another day.
        key = json.dumps(setting, sort_keys=True), None if one_sweep else member.images()
        rows.setdefault(key, Row(setting, [])).members.append(member)

    contests: dict[object, list[Row]] = defaultdict(list)
    # Within a sweep, only the run that a job starts from can give the same data another split.
    same_split = one_sweep and len({m.settings.earlier_runs for m, _ in jobs if m.settings}) < 2
    for row in rows.values():
        if row.scores and (settings := row.members[0].settings):
            images = None if same_split else frozenset(m.images(scored=True) for m in row.members)
            contests[settings.data.selection, row.metric, images, row.unleaked].append(row)
    notes, leads = [], {}
    for number, contest in enumerate(contests.values()):
        contest.sort(key=_order)
        places: dict[object, int] = {}
        for place, row in enumerate(contest, 1):
            row.contest, shared = number, places.setdefault(_order(row), place)
            row.rank = shared if len(contest) > 1 or len(contests) == 1 else None
        if len(contest) > 1:
            leads[number] = _margin(*contest[:2])
    if len(contests) > 1:
        notes.append(
            "Settings scored on different validation images, or by different metrics, are not "
            "ranked against each other."
        )
    if any(len(contest) > 1 for contest in contests.values()):
        notes.append("These scores also chose the best setting, so expect a little less of it.")
    if left := [images for row in rows.values() for images in row.unleaked if images]:
        notes.append(
            "Images that leak from training are left out of the scores, which leaves "
            f"{'' if len(set(left)) == 1 else 'as few as '}{counted(min(left), 'image')}."
        )
    if flattered := sum(0 in row.unleaked for row in rows.values()):
        notes.append(
            f"In {counted(flattered, 'setting')}, every scored image leaks from training, "
            "which flatters the score."
        )
    unscored = [row for row in rows.values() if not row.scores]
    if any(row.status == "finished" for row in unscored):
        notes.append("Settings with no validation data are not ranked.")
    ordered = [row for contest in contests.values() for row in contest] + unscored
    keys = list(dict.fromkeys(key for row in rows.values() for key in row.swept))
    return Leaderboard(keys, ordered, leads, notes)


def _order(row: Row) -> tuple[bool, float]:
    """A setting that fails on some seeds must not win on the strength of the others."""
    return row.lost_a_run, -round(row.mean or 0, 6)


def _margin(first: Row, second: Row) -> str:
    """Student's t test at 95%, with the two settings' deviations pooled."""
    margin = (first.mean or 0) - (second.mean or 0)
    if margin < 0:
        return (
            "The runner-up scores higher, but ranks lower because some of its runs did not finish."
        )
    if first.rank == second.rank:
        return "The leaders have the same score."
    counts = [len(first.scores), len(second.scores)]
    lead = f"The leader is ahead by {margin:.2f} points"
    if (freedom := sum(counts) - 2) == 0:
        if margin > (noise := math.hypot(first.margin or math.inf, second.margin or math.inf)):
            return f"{lead}: more than the scores' own margins explain (±{noise:.2f} at 95%)."
        return f"{lead}; with one run each, it may be noise between seeds. Add seed=0,1,2 to tell."
    squares = sum((len(row.scores) - 1) * (row.deviation or 0) ** 2 for row in (first, second))
    noise = _critical_t(freedom) * math.sqrt(squares / freedom * sum(1 / count for count in counts))
    side = "within" if margin <= noise else "beyond"
    return f"{lead}: {side} the noise between seeds (±{noise:.2f} at 95%)."


def _critical_t(freedom: int) -> float:
    import mpmath  # torch installs it; SciPy takes eight times as long to import

    def excess(t: float) -> float:
        tails = mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + t**2), regularized=True)
        return tails - 0.05

    return float(mpmath.findroot(excess, (1.9, 13), solver="bisect", tol=1e-6))
