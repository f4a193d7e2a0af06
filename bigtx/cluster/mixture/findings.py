"""What the summary and the report say about a fitted mixture."""

from dataclasses import dataclass
from typing import Literal, override

from bigtx.cluster.clope.findings import ClopeFindings
from bigtx.cluster.mixture import parameters
from bigtx.cluster.mixture.matching import ClusterChanges
from bigtx.cluster.mixture.selection import CurvePoint
from bigtx.results import extracts
from bigtx.results.description import Change, Description, Figure, format_count, format_percent, plot_trials
from bigtx.results.directory import CLUSTERS
from bigtx.results.migration import read_extract
from bigtx.results.summary import Findings, Shortfall, Summary
from bigtx.utils.parquet import read_parquet
from bigtx.utils.serialization import make_inline_field


@dataclass(frozen=True)
class ConsolidationFindings(Findings):
    """The field names are keys of the summary."""

    smoothing: float  # the prior's strength, in entries
    clope: ClopeFindings = make_inline_field()
    levels: list[int] | None = None  # the number of groups at each, the coarsest first
    stable_share: float | None = None  # of the transactions
    best_clusters: int | None = None  # the count that the validation curve selects
    consolidation_trials: list[CurvePoint] | None = None
    shortfall: Shortfall | None = make_inline_field(None)
    changes: ClusterChanges | None = None
    level_changes: list[ClusterChanges] | None = None

    @override
    def describe(self, summary: Summary, directory: str) -> Description:
        description = Description([_format_levels(self.levels)] if self.levels else [])
        description += self.clope.describe(summary, directory)
        if self.stable_share is not None:
            description += _describe_stability(self.stable_share)
        if self.shortfall:
            description += self.shortfall.describe()
        if self.changes:
            description += Description([_format_changes(self.changes)], changes=_list_changes(self.changes, directory))
        return description + _describe_curve(self.consolidation_trials or [], self.best_clusters or 0)


def _format_levels(levels: list[int]) -> str:
    finest_count, *coarser_counts = reversed(levels)
    coarser_clauses = "".join(f", and those in {count:,}" for count in coarser_counts)
    return f"They nest in {format_count(finest_count, 'group')}{coarser_clauses}."


def _describe_stability(stable_share: float) -> Description:
    sentence = (
        f"{format_percent(stable_share)} of the transactions are in stable clusters, which came back in a second fit."
    )
    if stable_share < 0.5:
        sentence += " The others have soft borders: another fit may draw them differently."
    return Description(figures=[Figure(format_percent(stable_share), "are in stable clusters")], caveats=[sentence])


def _describe_curve(curve: list[CurvePoint], best_count: int) -> Description:
    points = [(float(point.clusters), round(point.bits, 4)) for point in curve if point.clusters]
    marked_count = min((count for count, _ in points), key=lambda count: abs(count - best_count), default=0)
    title = "Quality against the number of clusters"
    note = "How well each number predicts hidden items."
    return Description(detail_charts=plot_trials(title, note, points, marked_count, "clusters", "bits"))


def _format_changes(changes: ClusterChanges) -> str:
    if not (changes.born or changes.gone or changes.changed):
        return "No cluster has changed since the previous result."
    return (
        f"Since the previous result: {format_count(len(changes.born), 'new cluster')}, {len(changes.gone):,} gone, "
        f"{len(changes.changed):,} changed."
    )


def _list_changes(changes: ClusterChanges, directory: str) -> list[Change]:
    """Return a row for each cluster that is new, changed or gone."""
    previous_rows = read_extract(directory, extracts.BEFORE).to_pylist()
    previous_clusters = {row["cluster"]: (row["size"], row["name"]) for row in previous_rows}
    table = read_parquet(f"{directory}/{CLUSTERS}")
    sizes = dict(zip(table["cluster"].to_pylist(), table["size"].to_pylist(), strict=True))
    links: dict[int, tuple[str, int | None]] = {new: ("split off from", old) for old, new in changes.split or []}
    links |= {old: ("merged into", new) for old, new in changes.merged or []}
    for old, new in changes.became or []:
        links |= {old: ("became", new), new: ("took the place of", old)}

    rows = [Change(cluster, "new", *links.get(cluster, ("", None))) for cluster in changes.born]
    for cluster in changes.changed:
        previous_size, previous_name = previous_clusters.get(cluster, (None, ""))
        growth = sizes[cluster] / previous_size - 1 if previous_size else 0
        rows.append(Change(cluster, _classify_growth(growth), "", None, previous_size, previous_name))
    for cluster in changes.gone:
        previous_size, previous_name = previous_clusters.get(cluster, (None, ""))
        rows.append(Change(cluster, "gone", *links.get(cluster, ("", None)), previous_size, previous_name))
    return rows


def _classify_growth(growth: float) -> Literal["grown", "shrunk", "shifted"]:
    if growth > parameters.SIZE_CHANGE_RATIO:
        return "grown"
    return "shrunk" if growth < -parameters.SIZE_CHANGE_RATIO else "shifted"
