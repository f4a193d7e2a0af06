"""The report's charts, as inline SVG. page.css gives them their colors. Coordinates are in viewBox units."""

import math
from collections.abc import Iterator
from html import escape
from typing import NamedTuple, Self

import numpy as np

from bigtx.errors import escape_unprintable
from bigtx.results.description import BarChart, Plot, Series
from bigtx.utils.jit import Array

WIDTH = 500
LEFT, RIGHT, TOP, BOTTOM = 62, 484, 10, 220  # the edges of a plot's area
ROW_HEIGHT = 20
CHARACTER_WIDTH = 6  # approximate
COLOR_COUNT = 8
LEGEND_COLUMNS = 5
MAX_BARS = 15
MAX_CALLOUTS = 4  # more would hide the dots
MAX_CALLOUT_LENGTH = 40

type Point = tuple[float, float]


class RenderedChart(NamedTuple):
    title: str
    note: str
    svg: str


class _Axis(NamedTuple):
    scaled_ticks: Array  # round values, or their log10 if `is_logarithmic`
    is_logarithmic: bool
    extent: tuple[int, int]  # the coordinates of the first and the last tick

    @classmethod
    def from_values(cls, values: Array, is_logarithmic: bool, extent: tuple[int, int]) -> Self:
        scaled = np.log10(values) if is_logarithmic else values
        low, high = (float(scaled.min()), float(scaled.max())) if len(scaled) else (0.0, 1.0)
        min_step = (high - low or 1) / 6
        if is_logarithmic:
            step = float(math.ceil(min_step))
        else:
            power = 10.0 ** math.floor(math.log10(min_step))
            step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= min_step)
        first = math.floor(low / step + 1e-9)
        last = max(first + 1, math.ceil(high / step - 1e-9))
        return cls(np.arange(first, last + 1) * step, is_logarithmic, extent)

    @property
    def ticks(self) -> list[float]:
        return list((10**self.scaled_ticks if self.is_logarithmic else self.scaled_ticks).tolist())

    def to_coordinate(self, value: float) -> float:
        scaled = math.log10(value) if self.is_logarithmic else value
        return float(np.interp(scaled, self.scaled_ticks[[0, -1]], self.extent))


def render_chart(chart: BarChart | Plot) -> RenderedChart:
    if isinstance(chart, BarChart):
        elements = "".join(_draw_bars(chart))
        height = ROW_HEIGHT * min(len(chart.values), MAX_BARS)
    else:
        elements = "".join(_draw_plot(chart))
        legend_rows = math.ceil(sum(1 for series in chart.series if series.name) / LEGEND_COLUMNS)
        height = BOTTOM + 60 + ROW_HEIGHT * legend_rows
    svg = f'<svg viewBox="0 0 {WIDTH} {height}" role="img" aria-label="{escape(chart.title)}">{elements}</svg>'
    return RenderedChart(chart.title, chart.note, svg)


def _format_compact(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.3g}{suffix}"
    return f"{value:z.3g}"


def _draw_text(
    x: float, y: float, text: str, anchor: str = "middle", angle: int = 0, max_length: int = 28, css_class: str = ""
) -> str:
    content = escape(escape_unprintable(text[:max_length]))
    if len(text) > max_length:
        content += "…"
    tag = f'text class="{css_class}"' if css_class else "text"
    return f'<{tag} transform="translate({x:.1f} {y:.1f}) rotate({angle})" text-anchor="{anchor}">{content}</text>'


def _draw_bars(chart: BarChart) -> Iterator[str]:
    max_value = max(map(abs, chart.values[:MAX_BARS]), default=0) or 1
    for row, (label, value) in enumerate(zip(chart.labels[:MAX_BARS], chart.values, strict=False)):
        y = row * ROW_HEIGHT
        length = 240 * abs(value) / max_value
        color = 1 if value < 0 else 0
        yield f'<rect class="series-{color}" x="210" y="{y + 3}" width="{length:.1f}" height="14" rx="2"/>'
        yield _draw_text(204, y + 14, label, "end")
        yield _draw_text(214 + length, y + 14, _format_compact(value), "start")


def _draw_plot(plot: Plot) -> Iterator[str]:
    xs, ys = np.array([point for series in plot.series for point in series.points], float).reshape(-1, 2).T
    x_axis = _Axis.from_values(xs, plot.logarithmic, (LEFT, RIGHT))
    y_axis = _Axis.from_values(ys, plot.logarithmic, (BOTTOM, TOP))
    for tick in y_axis.ticks:
        y = y_axis.to_coordinate(tick)
        yield f'<path class="guide" d="M{LEFT} {y:.1f}H{RIGHT}"/>'
        yield _draw_text(LEFT - 6, y + 4, _format_compact(tick), "end")
    if plot.x_labels:
        for index, label in enumerate(plot.x_labels):
            yield _draw_text(x_axis.to_coordinate(index), BOTTOM + 14, label, "end", angle=-35, max_length=12)
    else:
        for tick in x_axis.ticks:
            yield _draw_text(x_axis.to_coordinate(tick), BOTTOM + 18, _format_compact(tick))
    yield _draw_text((LEFT + RIGHT) / 2, BOTTOM + 40, plot.x_title or "", max_length=60)
    yield _draw_text(12, BOTTOM / 2, plot.y_title or "", angle=-90)
    for index, series in enumerate(plot.series):
        points = [(round(x_axis.to_coordinate(x), 1), round(y_axis.to_coordinate(y), 1)) for x, y in series.points]
        yield from _draw_series(series, index, points)


def _draw_series(series: Series, index: int, points: list[Point]) -> Iterator[str]:
    css_class = "marker" if series.is_annotation else f"series-{index % COLOR_COUNT}"
    yield f'<g class="{css_class}">'
    if series.line:
        yield f'<polyline points="{" ".join(f"{x},{y}" for x, y in points)}"/>'
    if series.labels:
        yield from _draw_labelled_dots(series, points)
    elif series.dot_size:
        yield from (f'<circle cx="{x}" cy="{y}" r="{series.dot_size}"/>' for x, y in points)
    if series.name:
        legend_row, legend_column = divmod(index, LEGEND_COLUMNS)
        left = 20 + legend_column * 95
        baseline = BOTTOM + 70 + legend_row * ROW_HEIGHT
        yield f'<circle cx="{left}" cy="{baseline - 4}" r="4"/>'
        yield _draw_text(left + 8, baseline, series.name, "start")
    yield "</g>"


def _draw_labelled_dots(series: Series, points: list[Point]) -> Iterator[str]:
    """Draw dots with tooltips. The first labels are also drawn as callouts, where they overlap no other."""
    callouts: list[tuple[float, float, float]] = []  # left, right and y
    for (x, y), label in zip(points, series.labels, strict=True):
        title = escape(escape_unprintable(label))
        yield f'<circle cx="{x}" cy="{y}" r="{series.dot_size}"><title>{title}</title></circle>'
        width = CHARACTER_WIDTH * min(len(label), MAX_CALLOUT_LENGTH)
        left = x + 8 if x + 8 + width < WIDTH else max(0, x - 8 - width)
        is_free = all(abs(y - other_y) > 14 or left > end or left + width < start for start, end, other_y in callouts)
        if is_free and len(callouts) < MAX_CALLOUTS:
            callouts.append((left, left + width, y))
            text_x, anchor = (left, "start") if left > x else (left + width, "end")
            yield _draw_text(text_x, y + 4, label, anchor, max_length=MAX_CALLOUT_LENGTH, css_class="callout")
