"""The `itemsets` method: mines a store's frequent or high-utility itemsets, and their association rules."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Self

import pyarrow as pa

from bigtx.cluster.base import Method, MethodOutput
from bigtx.errors import InputError
from bigtx.execution.context import Context
from bigtx.execution.executor import Future
from bigtx.mining.distributed import MiningResult, TransactionSource, mine_itemsets, split_batches
from bigtx.mining.efim import UNBOUNDED, LogBlock, MiningCriteria, SearchLimitError, decode_itemsets
from bigtx.mining.findings import Itemset, ItemsetFindings, Rule, RuleFindings
from bigtx.mining.output import FileSummary, load_item_names, write_itemsets, write_top_rows
from bigtx.mining.rules import RuleCriteria, write_rules
from bigtx.options.methods import ItemsetOptions, MiningOptions
from bigtx.results import extracts
from bigtx.store.store import Store
from bigtx.utils import filesystem

MAX_SORTED_ITEMS = 500_000  # a result up to this size is one sorted file, which is easier to use
MAX_FILE_ITEMS = 4_000_000  # in each file of a larger result
SUGGESTED_ITEMSET_COUNT = 100_000  # a refusal suggests the support that leaves this many; finding it takes a second


@dataclass(frozen=True)
class Mining(Method[Store, ItemsetOptions]):
    name = "itemsets"
    findings = ItemsetFindings
    cells = "utilities"

    store: Store
    options: ItemsetOptions
    result: MiningResult

    @classmethod
    def fit(cls, context: Context, data: Store, options: ItemsetOptions) -> Self:
        criteria = _build_itemset_criteria(options, data)
        with context.time_stage("mine"):
            try:
                return cls(data, options, mine_store(context, data, criteria))
            except SearchLimitError as error:
                cause = error.args[0]
        raise InputError(f"{cause}, so nothing was written. {_suggest_min_support(context, data, criteria)}")

    def save(self, context: Context) -> MethodOutput:
        options, criteria = self.options, self.result.criteria
        names = load_item_names(context.executor, self.result.ranking, self.store)
        findings = build_itemset_findings(self._write_itemsets(context, names), self.store, context.result_directory)
        if not criteria.by_support:
            fraction = _get_sample_fraction(self.store)
            if options.phi:
                phi_scaled = float(Fraction(options.phi) * fraction)
            else:
                phi_scaled = self.store.to_input_unit(criteria.min_utility)
            findings = replace(findings, phi=float(options.phi or phi_scaled / fraction), phi_scaled=phi_scaled)
        if criteria.by_support or options.min_support:
            findings = replace(findings, min_support=criteria.min_support)
        if options.min_confidence is not None:
            findings = replace(findings, rules=self._write_rules(context, names, options.min_confidence))
        return MethodOutput(findings)

    def _write_itemsets(self, context: Context, names: Future[pa.Array]) -> list[FileSummary]:
        executor, blocks = context.executor, self.result.blocks
        directory = filesystem.make_directory(f"{context.result_directory}/itemsets")
        sizes = [block.size.item_count for block in blocks]
        should_sort = sum(sizes) <= MAX_SORTED_ITEMS
        max_file_items = min(MAX_FILE_ITEMS, sum(sizes) // (4 * executor.thread_count))
        batches = [blocks] if should_sort else split_batches(blocks, sizes, max_file_items)
        futures = executor.map(
            _write_file,
            [f"{directory}/part-{index:05}.parquet" for index in range(len(batches))],
            batches,
            criteria=self.result.criteria,
            names=names,
            store=self.store,
            should_sort=should_sort,
        )
        return executor.gather(futures, "Writing the result")

    def _write_rules(self, context: Context, names: Future[pa.Array], min_confidence: float) -> RuleFindings:
        directory = context.result_directory
        loaders = TransactionSource.from_store(self.store).loaders
        criteria = RuleCriteria(min_confidence, self.store.transaction_count)
        summaries = write_rules(context.executor, self.result, loaders, names, criteria, f"{directory}/rules")
        top_rules = [Rule(**row) for row in write_top_rows(summaries, f"{directory}/{extracts.RULES}")]
        return RuleFindings(min_confidence, sum(summary.row_count for summary in summaries), top_rules)


def mine_store(context: Context, store: Store, criteria: MiningCriteria) -> MiningResult:
    source = TransactionSource.from_store(store)
    return mine_itemsets(context.executor, source, criteria, context.partition_size, context.scratch_directory)


def build_itemset_findings(summaries: Sequence[FileSummary], store: Store, directory: str) -> ItemsetFindings:
    """Write the top itemsets of the result in `directory`, and return its findings without the thresholds."""
    top_itemsets = [Itemset(**row) for row in write_top_rows(summaries, f"{directory}/{extracts.ITEMSETS}")]
    utility = store.to_input_unit(sum(summary.utility for summary in summaries))
    return ItemsetFindings(sum(summary.row_count for summary in summaries), utility, top_itemsets)


def build_criteria(options: MiningOptions, store: Store, fraction: Fraction) -> MiningCriteria:
    """Return the limits, and any φ scaled to this `fraction` of the data, in the store's integer utilities."""
    max_length = options.max_length or UNBOUNDED
    criteria = MiningCriteria(
        options.max_itemsets, max_length=max_length, has_unit_utilities=store.utility_scale is None
    )
    if not options.phi:
        return criteria
    min_utility = math.ceil(Fraction(options.phi) * fraction * 10 ** (store.utility_scale or 0))
    return replace(criteria, min_utility=min(min_utility, 2**63 - 1))


def _build_itemset_criteria(options: ItemsetOptions, store: Store) -> MiningCriteria:
    criteria = replace(
        build_criteria(options, store, _get_sample_fraction(store)),
        top=options.top,
        min_length=options.min_length,
        needs_rules=options.min_confidence is not None,
    )
    if options.top:  # without utilities it ranks by support, and then a single occurrence is no pattern
        criteria = replace(criteria, min_support=2) if store.utility_scale is None else replace(criteria, min_utility=1)
    if options.min_support:
        support = Fraction(options.min_support)
        support *= store.transaction_count if support < 1 else _get_sample_fraction(store)
        criteria = replace(criteria, min_support=min(math.ceil(support), 2**32))
    return criteria


def _get_sample_fraction(store: Store) -> Fraction:
    """Return the fraction of its source that `store` holds, which is 1 unless it is a sample."""
    return Fraction(store.transaction_count, store.source_size or store.transaction_count)


def _suggest_min_support(context: Context, store: Store, failed_criteria: MiningCriteria) -> str:
    """Find a support that few itemsets reach. A search with it visits only those, whatever its other criteria."""
    top = min(SUGGESTED_ITEMSET_COUNT, failed_criteria.max_itemsets)
    criteria = MiningCriteria(
        failed_criteria.max_itemsets,
        min_support=failed_criteria.min_support,
        max_length=failed_criteria.max_length,
        keep_ties=False,
    )
    while True:
        try:
            criteria = mine_store(context, store, replace(criteria, top=top)).criteria
            break
        except SearchLimitError:
            if top == 1:
                raise
            top = max(1, top // 10)
    max_excluded_support = criteria.min_support if criteria.tied_length < UNBOUNDED else criteria.min_support - 1
    min_support = math.floor(max_excluded_support / _get_sample_fraction(store)) + 1
    return (
        "Usually a few long transactions are the cause, since all of their subsets count. "
        f"Give `--min-support {min_support}`, which leaves fewer than {top:,} itemsets."
    )


def _write_file(
    url: str, blocks: list[LogBlock], criteria: MiningCriteria, names: pa.Array, store: Store, should_sort: bool
) -> FileSummary:
    itemsets = decode_itemsets([block.read_log() for block in blocks], criteria)
    return write_itemsets(url, itemsets, names, store, criteria, should_sort)
