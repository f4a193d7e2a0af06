"""Initial attractors: mine frequent itemsets of bins, partition their graph, and build one attractor from each part."""

from typing import NamedTuple

import numpy as np

from bigtx.cluster.attractors._kernels import BIN_COUNT
from bigtx.cluster.attractors.model import Points
from bigtx.mining.efim import MiningCriteria, Subtree, build_database, decode_itemsets, search_subtree
from bigtx.options.methods import AttractorOptions
from bigtx.utils.jit import Array

# The initial attractors need only be approximate, so more or longer itemsets only cost time.
MAX_ITEMSET_LENGTH = 4
MAX_ITEMSETS_PER_LENGTH = 250
MAX_MINED_COLUMNS = 32  # correlated columns multiply the itemsets without adding information


class Itemset(NamedTuple):
    items: tuple[int, ...]  # column * BIN_COUNT + bin
    support: int


class Initialization(NamedTuple):
    values: Array  # float64 (columns, attractors), scaled
    itemsets: list[tuple[int, Itemset]]  # each with the index of the attractor that it contributed to


def initialize_attractors(points: Points, part_count: int, options: AttractorOptions) -> Initialization:
    """Build an attractor from each part, unless it shares over `similarity_ratio` of its items with an earlier one."""
    itemsets = mine_frequent_itemsets(points, options.support)
    parts = partition_itemsets(itemsets, part_count)
    means = points.values.mean(axis=1)
    attractors: list[Array] = []
    attractor_items: list[set[int]] = []
    used_itemsets: list[tuple[int, Itemset]] = []
    for part in dict.fromkeys(parts.tolist()):
        items, sources = _select_items([itemsets[index] for index in np.flatnonzero(parts == part)])
        if any(len(items & other) > options.similarity_ratio * len(items) for other in attractor_items):
            continue
        attractor = means.copy()
        for item in items:
            column, bin_index = divmod(item, BIN_COUNT)
            attractor[column] = points.values[column, points.bins[column] == bin_index].mean()
        used_itemsets += [(len(attractors), itemset) for itemset in sources]
        attractor_items.append(items)
        attractors.append(attractor)
    return Initialization(np.array(attractors or [means]).T, used_itemsets)


def _select_items(itemsets: list[Itemset]) -> tuple[set[int], list[Itemset]]:
    """Return the first item of each column in `itemsets`, and the itemsets that supplied one."""
    item_by_column: dict[int, int] = {}
    sources = []
    for itemset in itemsets:
        new_items = {item // BIN_COUNT: item for item in itemset.items if item // BIN_COUNT not in item_by_column}
        if new_items:
            item_by_column |= new_items
            sources.append(itemset)
    return set(item_by_column.values()), sources


def mine_frequent_itemsets(points: Points, min_support: float) -> list[Itemset]:
    """Return the most frequent itemsets of the highest-variance columns, by descending length and then support."""
    columns = np.sort(np.argsort(-points.values.var(axis=1), kind="stable")[:MAX_MINED_COLUMNS])
    row_count = points.values.shape[1]
    local_items = (points.bins[columns] + BIN_COUNT * np.arange(len(columns))[:, None]).T.ravel()
    global_items = (BIN_COUNT * columns[:, None] + np.arange(BIN_COUNT)).ravel()  # indexed by local item
    database = build_database(np.arange(row_count + 1) * len(columns), local_items, np.ones_like(local_items))
    min_count = max(2, int(np.ceil(min_support * row_count)))
    itemsets = []
    for length in range(min(MAX_ITEMSET_LENGTH, len(columns)), 0, -1):
        criteria = MiningCriteria(
            10**9, min_support=min_count, min_length=length, max_length=length, top=MAX_ITEMSETS_PER_LENGTH
        )
        mined = decode_itemsets(list(search_subtree([database], len(global_items), criteria, Subtree())), criteria)
        sort_keys = np.column_stack([-mined.supports, global_items[mined.items].reshape(-1, length)])
        top_keys = sort_keys[np.lexsort(sort_keys.T[::-1])[:MAX_ITEMSETS_PER_LENGTH]].tolist()
        itemsets += [Itemset(tuple(items), -negated_support) for negated_support, *items in top_keys]
    return itemsets


def partition_itemsets(itemsets: list[Itemset], part_count: int) -> Array:
    """Return each itemset's part in a balanced partition with a small edge cut, by greedy graph growing.

    Two itemsets have one edge for each shared item. A part starts from the first unassigned itemset, and grows by the
    one with the largest fraction of its edges into the part. Edge counts are integers, so all machines agree.
    """
    item_count = max((max(itemset.items) for itemset in itemsets), default=0) + 1
    incidence = np.zeros((item_count, len(itemsets)), np.int64)
    for index, itemset in enumerate(itemsets):
        incidence[list(itemset.items), index] = 1
    parts = np.full(len(itemsets), -1)
    part_sizes = map(len, np.array_split(np.arange(len(itemsets)), part_count))
    for part, size in enumerate(part_sizes):
        degrees = incidence[:, parts < 0].sum(axis=1) @ incidence  # among the unassigned itemsets
        edges_into_part = np.zeros(len(itemsets), np.int64)
        for _ in range(size):
            index = int(np.argmax(np.where(parts < 0, edges_into_part / np.maximum(degrees, 1), -1)))
            parts[index] = part
            edges_into_part += incidence[list(itemsets[index].items)].sum(axis=0)
    return parts
