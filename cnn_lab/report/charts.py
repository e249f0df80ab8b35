"""Curves as inline SVG, drawn by Matplotlib. Users' text stays outside it, in the page's legend."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from markupsafe import Markup

from cnn_lab.runs.result import Result

WIDTH, HEIGHT = 400, 250
MOST_POINTS, MOST_FAINT_POINTS = 200, 30
LOG_FROM = 10  # times the median
_SETTINGS = {"svg.fonttype": "none", "svg.hashsalt": "cnn-lab", "font.size": 12}

Metrics = list[dict[str, float]]


class Style(NamedTuple):
    """The dashes and the marker tell lines apart where colour does not."""

    colour: str
    dashes: tuple[int, ...]
    marker: str
    glyph: str


STYLES = (
    Style("#3b78f0", (), "o", "●"),
    Style("#e8650f", (4, 2), "s", "■"),
    Style("#0d9f6e", (1, 1), "^", "▲"),
    Style("#c63fd8", (5, 1, 1, 1), "D", "◆"),
    Style("#b8860b", (8, 2), "v", "▼"),
    Style("#0c9bbd", (2, 2), "X", "✖"),
    Style("#e23d4b", (4, 1, 1, 1, 1, 1), "P", "✚"),
    Style("#7c869a", (1, 3), "*", "★"),
)
FAINT = Style("#9aa3b255", (), "", "")


@dataclass
class Curve:
    name: str
    style: Style
    steps: np.ndarray
    values: np.ndarray
    """(runs, steps), with NaN where a run has no value."""
    best_steps: list[float] = field(default_factory=list)
    lost_at: float | None = None
    """The first step whose value was not finite."""

    @property
    def means(self) -> np.ndarray:
        return np.nanmean(self.values, 0)


@dataclass
class Chart:
    title: str
    svg: Markup
    curves: list[Curve]
    logarithmic: bool
    points: list[dict[str, Any]]
    """For the page's script: each curve's name, and each point's step, value and place."""


def best_step(metrics: Metrics, result: Result | None) -> list[float]:
    """Where the best epoch ended, if validation chose one."""
    ends = [r["step"] for r in metrics if result and r.get("epoch") == result.best_epoch]
    return ends[-1:] if any("val/loss" in row for row in metrics) else []


def curve(
    name: str, style: Style, runs: Sequence[Metrics], key: str, best: Sequence[float] = ()
) -> Curve:
    """One column of each run's metrics, at some of the longest run's steps."""
    lines, lost = [], []
    for rows in runs:
        points = np.array([(row["step"], row[key]) for row in rows if key in row]).reshape(-1, 2)
        finite = np.isfinite(points[:, 1])
        lost += points[~finite, 0].tolist()
        lines += [points[finite].T] if finite.any() else []
    if not lines:
        return Curve(name, style, np.empty(0), np.empty((0, 0)))
    steps, longest = max(lines, key=lambda line: line[0, -1])
    # Points are left out, never averaged, so each one that is drawn was measured.
    most = MOST_FAINT_POINTS if style == FAINT else MOST_POINTS
    spaced = np.linspace(0, len(steps) - 1, most).round().astype(int)
    kept = [*spaced, longest.argmin(), longest.argmax(), *np.flatnonzero(np.isin(steps, best))]
    steps = steps[np.unique(kept)]
    # Folds end their epochs a step or two apart, so a run counts for a little past its end.
    values = [np.where(steps <= 1.02 * x[-1], np.interp(steps, x, y), np.nan) for x, y in lines]
    return Curve(name, style, steps, np.array(values), list(best), min(lost, default=None))


def chart(title: str, curves: Sequence[Curve], may_be_logarithmic: bool = False) -> Chart | None:
    """Each curve's mean, in a band from its lowest run to its highest. The first lies on top."""
    if not (curves := [each for each in curves if len(each.steps)]):
        return None
    import matplotlib.style  # a run without curves does not wait for it
    from matplotlib.figure import Figure

    values = np.concatenate([each.values.ravel() for each in curves])
    values = values[~np.isnan(values)]
    usual = min(float(np.median(np.abs(each.means))) for each in curves)
    logarithmic = may_be_logarithmic and bool(values.max() > LOG_FROM * usual > 0)
    with matplotlib.style.context(["default", _SETTINGS]):
        figure = Figure((WIDTH / 72, HEIGHT / 72), dpi=72)
        axes = figure.add_axes((0.17, 0.17, 0.79, 0.8))
        if logarithmic and values.min() > 0:
            axes.set_yscale("log", subs=())
        elif logarithmic:
            axes.set_yscale("symlog", linthresh=usual)
        for each in reversed(curves):
            _draw(axes, each)
        if not logarithmic and not title.endswith("%") and values.min() >= 0:
            axes.set_ylim(0, 1.08 * values.max() or 1)  # a value that is stuck should look flat
        _label(axes, logarithmic, max(each.steps[-1] for each in curves))
        figure.savefig(text := io.StringIO(), format="svg", transparent=True)
    svg = re.sub(r"^.*?</metadata>|\s+(?=\s)", "", text.getvalue(), flags=re.S)
    opening = f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" aria-hidden="true">'
    # Its style sheet would apply to the whole page.
    svg = opening + re.sub(r"<style.*?</style>", "", svg)
    return Chart(title, Markup(svg), curves, logarithmic, [_points(axes, c) for c in curves])


def _draw(axes: Any, curve: Curve) -> None:
    colour, dashes, marker, _ = curve.style
    steps, means, faint = curve.steps, curve.means, curve.style == FAINT
    if len(curve.values) > 1 and not faint:
        low, high = np.nanmin(curve.values, 0), np.nanmax(curve.values, 0)
        axes.fill_between(steps, low, high, color=colour, alpha=0.15, linewidth=0)
    marker = marker or ("." if len(steps) == 1 else "")
    every = max(1, len(steps) // 6)
    axes.plot(steps, means, color=colour, dashes=dashes, marker=marker, ms=5, markevery=every)
    if curve.best_steps and not faint:
        heights = np.interp(curve.best_steps, steps, means)
        axes.plot(curve.best_steps, heights, "o", ms=13, mfc="none", mec=colour, clip_on=False)


def _label(axes: Any, logarithmic: bool, last_step: float) -> None:
    axes.set_xlim(0, 1.03 * last_step)
    axes.locator_params("x", nbins=4, integer=True)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_major_formatter("{x:.4g}")
    axes.set_xlabel("step")
    if logarithmic:
        axes.yaxis.get_major_locator().set_params(numticks=7)
    else:
        axes.locator_params("y", nbins=5)
    axes.tick_params(length=0)
    axes.grid(color="#8884")
    axes.spines[:].set_visible(False)


def _points(axes: Any, curve: Curve) -> dict[str, Any]:
    places = axes.transData.transform(np.c_[curve.steps, curve.means]).tolist()
    points = [
        [int(step), float(f"{value:.4g}"), round(x, 1), round(HEIGHT - y, 1)]
        for step, value, (x, y) in zip(curve.steps, curve.means, places, strict=True)
    ]
    return {"name": curve.name, "points": points, "best": curve.best_steps}
