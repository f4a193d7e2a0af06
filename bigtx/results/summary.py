"""The typed summary of a store or a result, and the sentences that describe it whatever the method.

Field names are the keys of summary.json, in which the inline fields are flattened.
"""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np

from bigtx.options.arguments import RunFingerprint
from bigtx.results.assignments import ClassScores
from bigtx.results.description import Description, Figure, format_count, format_money, format_percent, pluralize_noun
from bigtx.store.store import Totals
from bigtx.utils.jit import Array
from bigtx.utils.serialization import make_inline_field

LEFT_OUT_TEMPLATES = {  # with [singular|plural] where the words depend on the count
    "items_too_rare": "item[ that was|s that were] too rare",
    "items_too_frequent": "item[ that was|s that were] too frequent to start clusters from",
    "long_transactions_cut": "very long transaction[|s], such as a bot's, of which only a sample was fitted",
    "items_not_in_model": "item[|s] that the model does not know",
    "rows_without_id": "row[|s] without an id",
    "rows_without_item": "row[|s] without an item",
    "rows_filtered": "row[|s] that failed the filter",
    "files_filtered": "file[|s] whose directories failed the filter",
    "entries_excluded": "entr[y|ies] of excluded items",
    "entries_forgotten": "entr[y|ies] of forgotten ids",
    "counts_taken_as_1": "count[, which was|s, which were] taken as 1",
    "weights_of_rows": "weight[ of a row|s of rows]",
    "malformed_rows": "malformed row[|s] (see the rejects directory)",
    "second_names": "further name[ of an item that has|s of items that have] a commoner one",
    "clusters_of_little_value": "cluster[|s] of little value",
    "transactions_without_value": "transaction[ that has no value and fits|s that have no value and fit] no cluster",
    "filled_cells": "missing cell[, which was filled with its|s, which were filled with their] column's mean",
}

ASSIGN_DESCRIPTION = Description(
    ["The clusters and their names are those of an earlier result. Their sizes are those in this data."],
    item_note="Shares and lifts are those in the data that the model was fitted on.",
)


@dataclass(frozen=True)
class Findings:
    """What a method found. Each field of a subclass becomes a key of the summary."""

    def describe(self, summary: Summary, directory: str, /) -> Description:
        """Return sentences and charts for these findings, which are those of the result in `directory`."""
        return Description()


@dataclass(frozen=True)
class Shortfall:
    """Why the number of clusters differs from the requested one."""

    requested_clusters: int
    clusters_note: str

    @classmethod
    def from_counts(cls, requested_count: int | None, actual_count: int, cause: str) -> Self | None:
        return cls(requested_count, cause) if requested_count and requested_count != actual_count else None

    def describe(self) -> Description:
        return Description([f"{self.requested_clusters:,} clusters were asked for, but {self.clusters_note}"])


@dataclass(frozen=True)
class Coverage:
    clusters: int
    largest_share: float
    unassigned: int
    unassigned_share: float
    outliers: int | None = None  # in a numeric table, the rows without a cluster
    unassigned_utility: int | float | None = None  # if the input has prices, and the method has no breakdown of its own


@dataclass(frozen=True, kw_only=True)
class Summary:
    kind: str  # "store" or "result"
    format: int
    method: str | None = None  # None for a store, and for a result of `assign`
    totals: Totals = make_inline_field()
    coverage: Coverage | None = make_inline_field(None)
    scores: ClassScores | None = make_inline_field(None)
    findings: Findings = make_inline_field()
    profiled: list[str] | None = None  # the columns of profiles.parquet
    read_as: str | None = None  # how the input was read; it holds none of the data
    person_column: str | None = None  # whose values the privacy threshold counts; without one, it counts ids
    first_transaction: str | None = None  # its first items, which no report may show, as they are one person's
    left_out: dict[str, int]
    seconds: dict[str, float]
    finished: str
    command_line: str
    fingerprint: RunFingerprint = make_inline_field()
    up_to_date: bool | None = None  # only in what a command returns


def compute_coverage(sizes: Array, totals: Totals) -> Coverage:
    unassigned_count = totals.transactions - int(sizes.sum())
    return Coverage(
        clusters=int(np.count_nonzero(sizes)),
        largest_share=int(sizes.max(initial=0)) / totals.transactions,
        unassigned=unassigned_count,
        unassigned_share=unassigned_count / totals.transactions,
        outliers=unassigned_count if totals.columns else None,
    )


def describe_summary(summary: Summary, directory: str) -> Description:
    """Return the whole description of the store or the result in `directory`."""
    totals, coverage = summary.totals, summary.coverage
    noun = "row" if totals.columns else "transaction"
    size_figure = Figure(f"{totals.transactions:,}", f"{noun}s")
    findings = summary.findings.describe(summary, directory)
    description = Description(["The output is up to date."] if summary.up_to_date else [])
    if coverage:
        description += _describe_coverage(coverage, format_count(totals.transactions, noun), size_figure)
        description += Description(details=[_format_size(summary)])
        if not summary.method:
            description += ASSIGN_DESCRIPTION
        description += findings + _describe_utility(coverage, totals.total_utility)
    else:
        description = Description([_format_size(summary)]) + description + findings + Description(figures=[size_figure])
    if summary.scores:
        description += _describe_class_scores(summary.scores)
    if summary.left_out:
        clauses = [_format_left_out(reason, count) for reason, count in summary.left_out.items()]
        description += Description(caveats=[f"Left out: {'; '.join(clauses)}."])
    return description


def _describe_coverage(coverage: Coverage, transactions_text: str, size_figure: Figure) -> Description:
    assigned_percent = format_percent(1 - coverage.unassigned_share)
    verb = "covers" if coverage.clusters == 1 else "cover"
    sentence = f"{format_count(coverage.clusters, 'cluster')} {verb} {assigned_percent} of {transactions_text}"
    sentence += f", all but {coverage.unassigned:,}." if 0 < coverage.unassigned_share < 0.5 else "."
    if coverage.clusters > 1:
        sentence += f" The largest holds {format_percent(coverage.largest_share)}."
    cluster_figure = Figure(f"{coverage.clusters:,}", pluralize_noun("cluster", coverage.clusters))
    description = Description(
        [sentence], figures=[cluster_figure, size_figure, Figure(assigned_percent, "are in a cluster")]
    )
    if coverage.outliers is not None:
        description += _describe_outliers(coverage.outliers)
    return description


def _describe_outliers(count: int) -> Description:
    sentence = "There are no outliers."
    if count:
        sentence = f"{format_count(count, 'outlier')} {'lies' if count == 1 else 'lie'} far from every cluster."
    return Description([sentence], figures=[Figure(f"{count:,}", pluralize_noun("outlier", count))])


def _describe_utility(coverage: Coverage, total_utility: float | None) -> Description:
    if total_utility is None or coverage.unassigned_utility is None:
        return Description()
    sentence = f"The value of all transactions is {format_money(total_utility)}, net of any returns."
    if coverage.unassigned and coverage.unassigned_utility:
        sentence += f" Those without a cluster count for {format_money(coverage.unassigned_utility)}."
    return Description([sentence], figures=[Figure(format_money(total_utility), "in value")])


def _format_size(summary: Summary) -> str:
    totals = summary.totals
    if totals.columns:
        return f"The table has {format_count(len(totals.columns), 'numeric column')}."
    subject = "store" if summary.kind == "store" else "input"
    sentence = f"The {subject} has {format_count(totals.transactions, 'transaction')}"
    if totals.sampled_from is not None:
        sentence += f" (a sample of {totals.sampled_from:,})"
    sentence += f", {format_count(totals.items or 0, 'distinct item')} and {totals.entries:,} entries"
    if totals.total_utility is not None:
        sentence += f", with a value of {format_money(totals.total_utility)}"
    return f"{sentence}."


def _describe_class_scores(scores: ClassScores) -> Description:
    detail = (
        f"Against the known classes, purity is {scores.purity:.3f}, the adjusted Rand index "
        f"{scores.adjusted_rand_index:z.3f} and F {scores.f_measure:.3f}."
    )
    purity = format_percent(scores.purity)
    reason = f"{purity} of those with a known class are in a cluster where that class is the commonest."
    return Description(details=[detail], caveats=[reason])


def _format_left_out(reason: str, count: int) -> str:
    template = LEFT_OUT_TEMPLATES.get(reason, reason.replace("_", " "))
    return f"{count:,} " + re.sub(r"\[(.*?)\|(.*?)\]", r"\1" if count == 1 else r"\2", template)
