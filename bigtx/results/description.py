"""The view model of a method's findings, which the terminal, the report and notebooks each render in their own way.

Only a `Row` may contain items. The report removes the rare ones from rows, and could not find them in any other text.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

import pyarrow as pa

type ColumnKind = Literal["count", "value", "share", "times"]


@dataclass(frozen=True)
class Figure:
    """A headline number."""

    value: str
    caption: str


@dataclass(frozen=True)
class BarChart:
    title: str
    note: str
    labels: Sequence[str]
    values: Sequence[float]


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[Sequence[float]]  # x and y
    line: bool = True
    dot_size: float = 0  # their size
    is_annotation: bool = False  # whether it is an annotation, such as a threshold, rather than data
    labels: Sequence[str] = ()  # none, or one for each point, the most important first


@dataclass(frozen=True)
class Plot:
    title: str
    note: str
    series: list[Series]
    x_title: str | None = None
    y_title: str | None = None
    logarithmic: bool = False
    x_labels: Sequence[str] = ()  # if x is the index of a category


class Row(NamedTuple):
    figures: Sequence[float | None]
    items: Sequence[str]
    names: Sequence[str] = ()  # of the items, with --names


@dataclass(frozen=True)
class Listing:
    """The top rows of a table, each with numbers and a list of items."""

    title: str
    note: str
    columns: Mapping[str, ColumnKind]  # aligned with each row's `figures`
    rows: list[Row]
    table: str = ""  # the name of the result's table that has all rows
    total: int = 0  # the number of rows in that table
    rules: bool = False  # whether a row's last item is the consequent of the others


@dataclass(frozen=True)
class Change:
    """How a cluster differs from the previous result."""

    cluster: int
    kind: Literal["new", "grown", "shrunk", "shifted", "gone"]
    relation: str = ""  # to the `other` cluster, such as "split off from"
    other: int | None = None
    previous_size: int | None = None
    previous_name: str = ""  # without rare items


@dataclass(frozen=True)
class Description:
    """All but `details` and `detail_charts` is for a reader who knows nothing of the method."""

    sentences: list[str] = field(default_factory=list)  # what was found
    details: list[str] = field(default_factory=list)  # how the method found it
    figures: list[Figure] = field(default_factory=list)
    charts: list[BarChart | Plot] = field(default_factory=list)
    listings: list[Listing] = field(default_factory=list)
    verdict: str = ""  # a few words on how reliable the findings are
    is_warning: bool = False  # whether the verdict is a warning
    caveats: list[str] = field(default_factory=list)  # the reasons for the verdict
    detail_charts: list[BarChart | Plot] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    naming: str = ""  # a sentence on how clusters are named
    item_note: str = ""  # what `shares` and `lifts` of clusters.parquet are, if not of the cluster's transactions
    rank_by: str = ""  # the column of clusters.parquet that ranks the clusters, if not `size`
    positions: Sequence[Sequence[float]] = ()  # a point for each cluster, if distance measures similarity

    def __add__(self, other: Description) -> Description:
        """Concatenate the lists. For each other field, the first value that is set wins."""
        values: dict[str, Any] = {}
        for name in (declared_field.name for declared_field in fields(self)):
            left, right = getattr(self, name), getattr(other, name)
            if isinstance(left, list) and isinstance(right, list):
                values[name] = left + right
            else:
                values[name] = left or right
        return Description(**values)


def build_rows(table: pa.Table, *columns: str) -> list[Row]:
    """Return the rows of `table`, with these numeric `columns`, its `items` and any `names`."""
    return [Row([row[name] for name in columns], row["items"], row.get("names", ())) for row in table.to_pylist()]


def plot_trials(
    title: str, note: str, points: list[tuple[float, float]], selected_x: float, x_title: str, y_title: str
) -> list[BarChart | Plot]:
    """Plot the score of each setting that was tried, if there was more than one."""
    if len(points) < 2:
        return []
    selected_points = [(x, y) for x, y in points if x == selected_x]
    series = [Series("", points, dot_size=3), Series("", selected_points, dot_size=6)]
    return [Plot(title, f"{note} The large dot is nearest to what was chosen.", series, x_title, y_title)]


def pluralize_noun(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {pluralize_noun(noun, count)}"


def format_number(value: float) -> str:
    """Format `value` without trailing zeros."""
    decimals = 9 if abs(value) < 1 else 3
    return f"{value:z,.{decimals}f}".rstrip("0").rstrip(".")


def format_money(value: float) -> str:
    return format_number(round(value) if abs(value) >= 1000 else value)


def format_percent(share: float) -> str:
    """Format `share`, which is never rounded to 0% or 100%."""
    if share in (0, 1):
        return f"{share:z.0%}"
    if 0 < share < 0.0005:
        return "under 0.1%"
    if 0.9995 <= share < 1:
        return f"{min(share, 0.9999):.2%}"
    return f"{share:z.1%}"


COLUMN_FORMATTERS: dict[ColumnKind, Callable[[float], str]] = {  # with fixed decimals, so that a column lines up
    "count": "{:,}".format,
    "value": lambda value: f"{value:z,.2f}" if isinstance(value, float) else f"{value:,}",
    "share": "{:z.1%}".format,
    "times": "{:,.2f}".format,
}
