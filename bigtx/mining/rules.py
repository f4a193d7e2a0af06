"""Association rules: each item of a mined itemset as the consequent of the others.

The supports of antecedents are counted in the data. Looking them up among the itemsets would need a shuffle, and would
fail for high-utility itemsets, whose subsets need not match.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bigtx.execution.executor import Executor, Future
from bigtx.mining import _rule_kernels
from bigtx.mining.distributed import MiningResult, PartitionLoader, Ranking, split_batches
from bigtx.mining.efim import MAX_RULE_LENGTH, Itemsets, LogBlock, MiningCriteria, decode_itemsets, sum_sizes
from bigtx.mining.output import FileSummary, build_name_lists, write_rows
from bigtx.utils import filesystem
from bigtx.utils.arrays import compute_offsets, expand_row_indices, filter_entries, take_rows
from bigtx.utils.jit import Array

MAX_TRIE_ITEMS = 16_000_000  # in the antecedents of one trie; each trie costs a pass over the data


class RuleCriteria(NamedTuple):
    min_confidence: float
    transaction_count: int


class _TriePlan(NamedTuple):
    """One of `part_count` equal parts of the itemsets in `blocks`."""

    blocks: list[LogBlock]
    part: int
    part_count: int


class _AntecedentTrie(NamedTuple):
    itemsets: Itemsets  # of two or more items
    nodes: Array
    antecedent_nodes: Array  # for each entry of `itemsets`, the node of its itemset without that entry


def write_rules(
    executor: Executor,
    result: MiningResult,
    loaders: Sequence[PartitionLoader | Future[PartitionLoader]],
    names: Future[pa.Array],
    criteria: RuleCriteria,
    directory: str,
) -> list[FileSummary]:
    """Write the rules of the itemsets in `result` to `directory`, one file for each trie."""
    filesystem.make_directory(directory)
    plans = _plan_tries(result.blocks)
    reader_count = min(len(loaders), math.ceil(executor.thread_count / len(plans)))
    loader_groups = [list(loaders[index::reader_count]) for index in range(reader_count)]

    def submit_trie(index: int, plan: _TriePlan) -> Future[FileSummary]:
        trie = executor.submit(_build_trie, plan, result.criteria, result.ranking)
        supports = executor.map(_count_supports, loader_groups, trie=trie, ranking=result.ranking)
        url = f"{directory}/part-{index:05}.parquet"
        return executor.submit(_write_file, url, trie, supports, names, result.ranking, criteria, len(plans) == 1)

    summaries = []
    for batch in itertools.batched(enumerate(plans), executor.thread_count, strict=False):  # bounds the tries in memory
        summaries += executor.gather(list(itertools.starmap(submit_trie, batch)), "Finding rules")
    return summaries


def _plan_tries(blocks: list[LogBlock]) -> list[_TriePlan]:
    """Return at least one plan, so that a result without rules has an empty file."""
    blocks = [block for block in blocks if block.size.max_length > 1]
    sizes = [block.size.item_count * block.size.max_length for block in blocks]
    plans = []
    for batch in split_batches(blocks, sizes, MAX_TRIE_ITEMS):
        size = sum_sizes([block.size for block in batch])
        part_count = max(1, math.ceil(size.item_count * size.max_length / MAX_TRIE_ITEMS))
        plans += [_TriePlan(batch, part, part_count) for part in range(part_count)]
    return plans or [_TriePlan([], 0, 1)]


def _build_trie(plan: _TriePlan, criteria: MiningCriteria, ranking: Ranking) -> _AntecedentTrie:
    all_itemsets = decode_itemsets([block.read_log() for block in plan.blocks], criteria)
    rows = np.array_split(np.flatnonzero(np.diff(all_itemsets.offsets) > 1), plan.part_count)[plan.part]
    offsets, items = take_rows(all_itemsets.offsets.astype(np.int64), all_itemsets.items, rows)
    itemsets = Itemsets(offsets, items, all_itemsets.utilities[rows], all_itemsets.supports[rows])
    antecedent_nodes = np.empty(len(items), np.int32)
    item_count = len(ranking.ranks)
    capacity = 2 ** (item_count + 2 * len(rows)).bit_length()  # antecedents of frequent itemsets mostly coincide
    while True:
        nodes = np.zeros((capacity, _rule_kernels.NODE_SIZE), np.int32)
        hash_table = np.zeros(2 * capacity, np.int32)
        node_count = _rule_kernels.build_trie(offsets, items, item_count, nodes, hash_table, antecedent_nodes)
        if node_count or not len(rows):
            return _AntecedentTrie(itemsets, nodes[:node_count], antecedent_nodes)
        capacity *= 2


def _count_supports(loaders: Sequence[PartitionLoader], trie: _AntecedentTrie, ranking: Ranking) -> Array:
    supports = np.zeros(len(trie.nodes), np.int64)
    if len(trie.nodes) <= len(ranking.ranks):  # only single items, whose supports `ranking` has
        return supports
    item_bitsets = np.zeros(len(ranking.ranks), np.uint64)
    path_bitsets = np.empty(MAX_RULE_LENGTH + 1, np.uint64)
    for load_partition in loaders:
        offsets, items, _ = ranking.load_transactions(load_partition)
        _rule_kernels.count_supports(offsets, items, trie.nodes, item_bitsets, path_bitsets, supports)
    return supports


def _write_file(
    url: str,
    trie: _AntecedentTrie,
    partial_supports: list[Array],
    names: pa.Array,
    ranking: Ranking,
    criteria: RuleCriteria,
    should_sort: bool,
) -> FileSummary:
    itemsets = trie.itemsets
    node_supports = np.sum(partial_supports, axis=0)
    node_supports[: len(ranking.supports)] = ranking.supports
    entry_rows = expand_row_indices(itemsets.offsets)
    # Both sides are rounded to the nearest float, so a confidence that equals the threshold exactly is not lost.
    confidences = itemsets.supports[entry_rows] / node_supports[trie.antecedent_nodes]
    entries = np.flatnonzero(confidences >= criteria.min_confidence)
    rows, consequents, confidences = entry_rows[entries], itemsets.items[entries], confidences[entries]
    offsets, items = take_rows(itemsets.offsets, itemsets.items, rows)
    antecedents = filter_entries(offsets, items, items != np.repeat(consequents, np.diff(offsets)))
    lifts = confidences * criteria.transaction_count / ranking.supports[consequents]
    table = pa.table(
        {
            "antecedent": build_name_lists(*antecedents, names),
            "consequent": build_name_lists(compute_offsets([len(rows)]), consequents, names).flatten(),
            "support": itemsets.supports[rows],
            "confidence": confidences,
            "lift": lifts,
        }
    )
    return write_rows(url, table, [-lifts, -itemsets.supports[rows], consequents], *antecedents, should_sort)
