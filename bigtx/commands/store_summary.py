"""The summary of a store, which `ingest`, `forget` and `info` compute from its batches.

Batches may share ids and items, so exact counts need a merge. Where that is too costly, the counts are None.
"""

from dataclasses import dataclass, replace
from datetime import date
from itertools import groupby
from typing import override

from bigtx.cluster.cleansing import CleansingFindings
from bigtx.commands.outputs import build_summary
from bigtx.errors import redact_urls
from bigtx.execution.context import Context
from bigtx.execution.executor import Executor, SerialExecutor
from bigtx.io.schema import InputSchema
from bigtx.results.description import Description, format_count
from bigtx.results.summary import Findings, Summary
from bigtx.store.batch import Batch, get_data_directory, list_stores, sum_left_out
from bigtx.store.build import OVERSIZED_KEY
from bigtx.store.merge import get_common_scale, merge_stores
from bigtx.store.store import Store, Totals
from bigtx.utils import filesystem
from bigtx.utils.serialization import Json, to_json

COUNT_KEYS = ("transactions", "items", "entries")
BATCH_OPEN_COST = 5_000  # costs are in entries: opening a batch takes as long as merging this many
APPEND_MAX_MERGE_COST = 1_000_000  # about a tenth of a second
MAX_LISTED_DAYS = 31  # more are shown as ranges


@dataclass(frozen=True)
class StoreFindings(Findings):
    batches: int | None = None
    days: list[str] | None = None
    added: Totals | None = None  # by an append, summed over its batches without deduplication
    rejects: list[str] | None = None  # the directories of rejected rows
    cleansing: CleansingFindings | None = None

    @override
    def describe(self, summary: Summary, directory: str) -> Description:
        sentences = []
        if self.batches and self.batches > 1:
            sentences.append(f"The store has {self.batches} batches.")
        if self.days:
            sentences.append(f"It holds {format_count(len(self.days), 'day')}: {_format_days(self.days)}.")
        if self.added and not self.added.entries:
            sentences.append("The last append brought no data.")
        sentences += [f"Rejected rows are in {path}." for path in self.rejects or []]
        if self.cleansing:
            return Description(sentences) + self.cleansing.describe(summary.fingerprint.options["min_count"])
        return Description(sentences)


def _format_days(days: list[str]) -> str:
    if len(days) <= MAX_LISTED_DAYS:
        return ", ".join(days)
    ranges = []
    # The ordinal minus the index is constant within a run of consecutive days.
    for _, run in groupby(enumerate(days), lambda pair: date.fromisoformat(pair[1]).toordinal() - pair[0]):
        first_day, *later_days = (day for _, day in run)
        ranges.append(f"{first_day} to {later_days[-1]}" if later_days else first_day)
    return ", ".join(ranges)


def summarize_batches(
    context: Context, batches: list[Batch], schema: InputSchema, added_batches: list[Batch] | None = None
) -> Json:
    """Return the summary of a store of `batches`. An append also passes its `added_batches`."""
    stores = list_stores(batches)
    findings = build_store_findings(filesystem.make_absolute(context.arguments.get_output_path()), batches)
    if added_batches is not None:
        findings = replace(findings, added=sum_totals(list_stores(added_batches)))
    totals = sum_totals(stores)
    has_exact_counts = len(stores) < 2 or estimate_merge_cost(stores) <= APPEND_MAX_MERGE_COST
    if has_exact_counts:
        scratch_directory = context.scratch_directory
        totals = context.executor.submit(count_totals, SerialExecutor(), stores, schema, scratch_directory).result()
    summary: Json = to_json(build_summary(context, "store", totals, findings, schema, sum_left_out(batches)))
    return summary if has_exact_counts else summary | dict.fromkeys(COUNT_KEYS)


def build_store_findings(store_path: str, batches: list[Batch]) -> StoreFindings:
    reject_directories = [
        redact_urls(f"{get_data_directory(store_path, batch.name)}/rejects")
        for batch in batches
        if batch.left_out.keys() & {"malformed_rows", OVERSIZED_KEY}
    ]
    days = sorted({batch.day for batch in batches if batch.day})
    return StoreFindings(len(batches), days or None, rejects=reject_directories or None)


def sum_totals(stores: list[Store]) -> Totals:
    """Add up the totals of batches. The utility is exact, and the counts are upper bounds."""
    totals = Totals(
        sum(store.transaction_count for store in stores),
        sum(store.item_count for store in stores),
        sum(store.entry_count for store in stores),
    )
    scale = get_common_scale(stores)
    if scale is None:
        return totals
    utility = sum(store.total_utility * 10 ** (scale - (store.utility_scale or 0)) for store in stores)
    return replace(totals, total_utility=replace(stores[0], utility_scale=scale).to_input_unit(utility))


def estimate_merge_cost(stores: list[Store]) -> int:
    return sum(store.entry_count + BATCH_OPEN_COST for store in stores)


def count_totals(executor: Executor, stores: list[Store], schema: InputSchema, scratch_directory: str) -> Totals:
    """Return the exact totals of batches, by merging them in `scratch_directory`."""
    if not stores:
        return Totals(0, 0, 0)
    if len(stores) == 1:
        return stores[0].get_totals()
    options = schema.options
    merged_store, _ = merge_stores(executor, stores, options.partition_size, options.session_gap, scratch_directory)
    return merged_store.get_totals()
