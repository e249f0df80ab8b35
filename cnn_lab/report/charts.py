"""Curves as inline SVG. Leather lays out the scales and axes, in a tenth of Matplotlib's time."""

import xml.etree.ElementTree as ET
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import leather
import numpy as np
from markupsafe import Markup

COLOURS = ("#2563eb", "#ea580c", "#059669", "#c026d3", "#ca8a04", "#0891b2", "#dc2626", "#4b5563")
FAINT = "#cbd2dc"
WIDTH, HEIGHT = 460, 300
MOST_DOTS = 30
LARGEST = 1e9  # a loss on its way to infinity
SPARK_WIDTH, SPARK_HEIGHT = 120, 40

Metrics = list[dict[str, float]]


@dataclass
class Curve:
    name: str
    colour: str
    steps: np.ndarray
    values: np.ndarray
    """(runs, steps), with NaN where a run has no value."""


@dataclass
class Chart:
    title: str
    svg: Markup
    curves: list[Curve]


def curve(name: str, colour: str, runs: Sequence[Metrics], key: str, most: int = 150) -> Curve:
    """One column of each run's metrics, averaged down to `most` points, on common steps."""
    lines = []
    for rows in runs:
        points = np.array([(row["step"], row[key]) for row in rows if key in row]).reshape(-1, 2)
        if len(points := points[np.isfinite(points[:, 1])]):
            starts = np.linspace(0, len(points), min(most, len(points)), endpoint=False).astype(int)
            counts = np.diff(starts, append=len(points))
            lines.append((np.add.reduceat(points, starts) / counts[:, None]).T)
    steps = max((line[0] for line in lines), key=lambda steps: steps[-1], default=np.empty(0))
    # Folds end their epochs a step or two apart, so a run counts for a little past its end.
    values = [np.where(steps <= 1.02 * x[-1], np.interp(steps, x, y), np.nan) for x, y in lines]
    return Curve(name, colour, steps, np.array(values))


def chart(title: str, curves: Sequence[Curve], clip: bool = False) -> Chart | None:
    """Each curve's mean, in a band from its lowest run to its highest; the first lies on top.

    With `clip`, values far above the usual ones are drawn at the top edge.
    """
    if not (curves := [each for each in curves if len(each.steps)]):
        return None
    values = np.concatenate([each.values.ravel() for each in curves])
    low, high = np.nanmin(values), np.nanmax(values)
    if clip:
        starts = np.median([each.values[0, 0] for each in curves])
        high = min(high, LARGEST, 3 * max(starts, np.nanmedian(values)))
    if high - low <= 0.01 * high or low < 0.3 * high:
        low, high = 0, high or 1
    corners = [(0, low), (max(4, *(each.steps[-1] for each in curves)), high)]
    plot = leather.Chart()
    domain = leather.Series([[Decimal(f"{value:.4g}") for value in corner] for corner in corners])
    plot.add_series(domain, _Curves(curves))
    plot.add_x_axis(tick_formatter=_tick, name="step")
    plot.add_y_axis(tick_formatter=_tick)
    svg = ET.Element("svg", {"class": "chart", "role": "img", "aria-label": title})
    svg.set("viewBox", f"14 10 {WIDTH - 14} {HEIGHT - 22}")  # less of leather's wide margins
    svg.append(plot.to_svg_group(WIDTH, HEIGHT))
    return Chart(title, Markup(ET.tostring(svg, encoding="unicode")), curves)


def spark(steps: Sequence[int], values: np.ndarray, low: float, high: float) -> list[str]:
    """SVG points for a chart with no axes: rows of percentiles give nested bands, then a median."""
    if len(steps) == 1:
        steps, values = [0, 1], values.repeat(2, 1)
    x = np.interp(steps, (steps[0], steps[-1]), (0, SPARK_WIDTH))
    y = np.interp(values, (low, high if high > low else low + 1), (SPARK_HEIGHT - 2, 2))
    middle = len(y) // 2
    return [*(_band(x, y[i], y[-1 - i], 0) for i in range(middle)), _points(x, y[middle], 0)]


class _Curves(leather.Shape):
    """Leather's own lines have no bands, and write 28 digits to a coordinate."""

    def __init__(self, curves: Sequence[Curve]) -> None:
        self.curves = curves

    def validate_series(self, series: leather.Series) -> None:
        """The series only spans the axes."""

    def to_svg(
        self, width: float, height: float, x_scale: Any, y_scale: Any, *_: Any
    ) -> ET.Element:
        group = ET.Element("g")
        x_ends, y_ends = (np.array(s.ticks(), float)[[0, -1]] for s in (x_scale, y_scale))
        for each in reversed(self.curves):
            x = np.interp(each.steps, x_ends, (0, width))
            low, mean, high = (
                np.interp(reduce(each.values, axis=0), y_ends, (height, 0))
                for reduce in (np.nanmin, np.nanmean, np.nanmax)
            )
            node = ET.SubElement(group, "g", {"class": "curve", "color": each.colour})
            ET.SubElement(node, "title").text = each.name
            if len(each.values) > 1 and each.colour != FAINT:
                ET.SubElement(node, "polygon", points=_band(x, low, high, 1))
            ET.SubElement(node, "polyline", points=_points(x, mean, 1))
            if len(x) <= (1 if each.colour == FAINT else MOST_DOTS):
                for left, top in zip(x, mean, strict=True):
                    ET.SubElement(node, "circle", cx=f"{left:.1f}", cy=f"{top:.1f}", r="2.5")
        return group


def _points(x: np.ndarray, y: np.ndarray, digits: int) -> str:
    return " ".join(f"{a:.{digits}f},{b:.{digits}f}" for a, b in zip(x, y, strict=True))


def _band(x: np.ndarray, low: np.ndarray, high: np.ndarray, digits: int) -> str:
    return f"{_points(x, low, digits)} {_points(x[::-1], high[::-1], digits)}"


def _tick(value: Decimal, index: int, count: int) -> str:
    return f"{float(value) / 1000:g}k" if 10_000 <= value < 10**6 else f"{float(value):g}"
