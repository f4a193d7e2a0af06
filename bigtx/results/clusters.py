"""Builds clusters.parquet and levels.parquet: each cluster's top items, its name and its utility."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigtx.execution.executor import Executor, Future
from bigtx.results._kernels import fill_top_indices
from bigtx.results.directory import CLUSTERS, LEVELS, list_table_urls
from bigtx.results.extracts import CATALOGUE, ITEMSETS, MAX_REPORT_CLUSTERS, RULES
from bigtx.results.model import Postings, get_item_file_name
from bigtx.store.store import Store
from bigtx.utils import filesystem
from bigtx.utils.arrays import (
    TEXT,
    combine_chunks,
    compute_offsets,
    encode_integers,
    flatten_lists,
    make_list_array,
    sum_by_key,
    to_numpy,
)
from bigtx.utils.jit import Array
from bigtx.utils.parquet import read_parquet, write_parquet

TOP_ITEM_COUNT = 12
NAME_ITEM_COUNT = 3
SCORING_BATCH_SIZE = 100_000  # postings, so that the temporary arrays stay in the processor's cache

# For each column of items, the column that --names adds beside it.
NAME_COLUMNS = {"item": "name", "items": "names", "antecedent": "antecedent_names", "consequent": "consequent_name"}
TABLES_WITH_ITEMS = ("items", "examples", "itemsets", "rules", "large_orders", "model/items")

type PostingScorer = Callable[[Postings], tuple[Array, Array, Array]]  # returns shares, lifts and scores


class ClusterTables(NamedTuple):
    """The contents of clusters.parquet and levels.parquet, which stay in memory until they have all their columns."""

    clusters: pa.Table
    levels: pa.Table | None = None

    @classmethod
    def from_sizes(cls, sizes: Array, columns: dict[str, Any]) -> Self:
        """Number the clusters from 0, and drop the empty ones. `columns` must include `items`."""
        return cls(build_cluster_table(np.arange(len(sizes)), sizes, columns).filter(sizes > 0))

    @classmethod
    def from_top_items(cls, top_items: pa.Table) -> Self:
        """Like `from_sizes`, for a table from `decode_items`, which may have further columns."""
        columns = dict(zip(top_items.column_names, top_items.columns, strict=True))
        return cls.from_sizes(to_numpy(columns.pop("size")), columns)


class ClusterSizes(NamedTuple):
    """Arrays indexed by cluster number, whose last entry is that of -1."""

    all_sizes: Array
    reported_sizes: Array  # 0 for all but the largest clusters, which the report lists

    @classmethod
    def from_tables(cls, tables: ClusterTables, transaction_count: int) -> Self:
        clusters, sizes = map(to_numpy, tables.clusters.select(["cluster", "size"]).columns)
        all_sizes, reported_sizes = np.zeros((2, clusters.max(initial=-1) + 2), np.int64)
        all_sizes[clusters] = sizes
        all_sizes[-1] = transaction_count - sizes.sum()
        largest = np.argsort(-sizes, kind="stable")[:MAX_REPORT_CLUSTERS]
        reported_sizes[clusters[largest]] = sizes[largest]
        return cls(all_sizes, reported_sizes)

    @classmethod
    def read(cls, directory: str, transaction_count: int) -> Self:
        clusters = read_parquet(f"{directory}/{CLUSTERS}", ["cluster", "size"])
        return cls.from_tables(ClusterTables(clusters), transaction_count)


class ClusterUtilities(NamedTuple):
    """Arrays like those of `ClusterSizes`, in a store's integer unit."""

    totals: Array  # net of returns
    maxima: Array  # of one transaction, or 0
    minima: Array

    @classmethod
    def from_transactions(cls, labels: Array, utilities: Array, length: int) -> Self:
        maxima, minima = np.zeros((2, length), np.int64)
        np.maximum.at(maxima, labels, utilities)
        np.minimum.at(minima, labels, utilities)
        return cls(sum_by_key(labels, utilities, length), maxima, minima)

    @classmethod
    def merge_parts(cls, parts: Sequence[Self]) -> Self:
        totals, maxima, minima = zip(*parts, strict=True)
        return cls(np.sum(totals, axis=0), np.max(maxima, axis=0), np.min(minima, axis=0))

    def find_dominated_clusters(self) -> Array:
        """Return the clusters in which one transaction makes most of the total.

        An order and its cancellation are the maximum and the minimum, which cancel out.
        """
        is_dominated = 2 * np.abs(self.maxima + self.minima) > np.abs(self.totals)
        return np.flatnonzero(is_dominated[:-1])


def select_top_by_group(groups: Array, scores: Array, group_count: int, max_count: int) -> tuple[Array, Array]:
    """Return a ragged array with a row for each group: the indices of its `max_count` highest scores, in order."""
    top_indices = np.full((group_count, max_count), -1, np.int64)
    fill_top_indices(groups.astype(np.int32, copy=False), scores.astype(float, copy=False), top_indices)
    is_filled = top_indices >= 0
    return compute_offsets(is_filled.sum(axis=1)), top_indices[is_filled]


def score_postings(postings: Postings, cluster_sizes: Array, item_shares: Array) -> tuple[Array, Array, Array]:
    """Return each posting's share of its cluster, its lift over the item's share of all transactions, and a score.

    The score is count times log lift, so it is high for an item that is common in the cluster and rare elsewhere.
    One occurrence is discounted as chance.
    """
    shares = postings.weights / cluster_sizes[postings.clusters]
    lifts = shares / item_shares[postings.items]
    return shares, lifts, (postings.weights - 0.9) * (np.log(lifts) + 0.01)


def select_top_items(
    sizes: Array, postings: Postings, scorer: PostingScorer, item_count: int = TOP_ITEM_COUNT
) -> pa.Table:
    """Return each cluster's `size`, and lists of its top `items`, as indices, with their `shares` and `lifts`."""
    scores = np.empty(len(postings.items))
    for start in range(0, len(scores), SCORING_BATCH_SIZE):
        batch = slice(start, start + SCORING_BATCH_SIZE)
        _, _, scores[batch] = scorer(postings.select_rows(batch))
    offsets, top_rows = select_top_by_group(postings.clusters, scores, len(sizes), item_count)
    shares, lifts, _ = scorer(postings.select_rows(top_rows))
    lists = {"items": postings.items[top_rows], "shares": shares, "lifts": lifts}
    return pa.table({"size": sizes} | {name: make_list_array(offsets, values) for name, values in lists.items()})


def decode_items(
    executor: Executor, table: Future[pa.Table], directory: str, file_sizes: list[int]
) -> Future[pa.Table]:
    """Replace the indices in a table's `items` with text. One task reads each of the model's files of items."""
    indices = executor.submit(_find_unique_items, table)
    urls = [f"{directory}/{get_item_file_name(index)}" for index in range(len(file_sizes))]
    texts = executor.map(_read_item_texts, urls, pairwise(compute_offsets(file_sizes).tolist()), indices=indices)
    return executor.submit(_replace_items, table, indices, texts)


def _find_unique_items(table: pa.Table) -> Array:
    _, items = flatten_lists(table["items"])
    return encode_integers(to_numpy(items, np.int64))[0]


def _read_item_texts(url: str, index_range: tuple[int, int], indices: Array) -> pa.Array:
    start, end = np.searchsorted(indices, index_range)
    return combine_chunks(read_parquet(url, ["item"])["item"]).take(indices[start:end] - index_range[0])


def _replace_items(table: pa.Table, indices: Array, texts: list[pa.Array]) -> pa.Table:
    offsets, items = flatten_lists(table["items"])
    item_texts = pa.concat_arrays(texts).take(np.searchsorted(indices, to_numpy(items)))
    return set_column(table, "items", make_list_array(offsets, item_texts))


def build_cluster_names(item_lists: pa.Array | pa.ChunkedArray) -> pa.Array:
    first_items = pc.list_slice(combine_chunks(item_lists).cast(pa.large_list(TEXT)), 0, NAME_ITEM_COUNT)
    return pc.binary_join(first_items, pa.scalar(", ", TEXT))


def build_cluster_table(numbers: Array, sizes: Array, columns: dict[str, Any]) -> pa.Table:
    """Return `cluster`, `size`, `name` and `columns`, which must include `items`."""
    names = build_cluster_names(columns["items"])
    return pa.table({"cluster": numbers.astype(np.int32), "size": sizes, "name": names, **columns})


def write_cluster_tables(tables: ClusterTables, item_names: pa.Table | None, directory: str) -> None:
    for name, table in ((CLUSTERS, tables.clusters), (LEVELS, tables.levels)):
        if table is not None:
            write_parquet(f"{directory}/{name}", table if item_names is None else add_name_columns(table, item_names))


def read_largest_clusters(directory: str, count: int, by: str = "size") -> pa.Table:
    table = read_parquet(f"{directory}/{CLUSTERS}")
    return table.take(np.argsort(-to_numpy(table[by]), kind="stable")[:count])


def set_column(table: pa.Table, name: str, column: pa.Array) -> pa.Table:
    """Replace the column `name`, or append it if the table has none."""
    if name in table.column_names:
        return table.set_column(table.column_names.index(name), name, column)
    return table.append_column(name, column)


def sum_by_group(levels: pa.Table, clusters: pa.Table, values: Array) -> Array:
    """Return, for each row of `levels`, the sum of the integer `values` of its rows in `clusters`."""
    level_numbers = to_numpy(levels["level"])
    groups = to_numpy(levels["group"])
    sums = np.zeros(len(levels), np.int64)
    for level in np.unique(level_numbers).tolist():
        group_sums = sum_by_key(to_numpy(clusters[f"level_{level}"]), values, groups.max() + 1)
        rows = level_numbers == level
        sums[rows] = group_sums[groups[rows]]
    return sums


def add_utilities(tables: ClusterTables, totals: Array, store: Store) -> ClusterTables:
    """Add `utility` and `utility_share` to the clusters and the levels. `totals` is indexed by cluster number."""
    clusters, levels = tables
    utilities = totals[to_numpy(clusters["cluster"])]
    if levels is not None:
        levels = _set_utility_columns(levels, sum_by_group(levels, clusters, utilities), store)
    return ClusterTables(_set_utility_columns(clusters, utilities, store), levels)


def _set_utility_columns(table: pa.Table, utilities: Array, store: Store) -> pa.Table:
    """The shares are null unless the store's total is positive."""
    shares = (
        pa.array(utilities / store.total_utility) if store.total_utility > 0 else pa.nulls(len(utilities), pa.float64())
    )
    table = set_column(table, "utility", pa.array(store.to_input_unit(utilities)))
    return set_column(table, "utility_share", shares)


def write_item_names(executor: Executor, item_names: Future[pa.Table], directory: str) -> None:
    """Apply `add_name_columns` to each file of the result that has items, except those of `ClusterTables`."""
    prefixes = (*TABLES_WITH_ITEMS, CATALOGUE, ITEMSETS, RULES)
    urls = [f"{directory}/{name}" for name in filesystem.list_files(directory) if name.startswith(prefixes)]
    executor.gather(executor.map(_rewrite_with_names, urls, item_names=item_names), "Adding names")


def _rewrite_with_names(url: str, item_names: pa.Table) -> None:
    write_parquet(url, add_name_columns(read_parquet(url), item_names))


def add_name_columns(table: pa.Table, item_names: pa.Table) -> pa.Table:
    """Add a column of names for each column of items, and rebuild a cluster's `name` from them.

    `item_names` has the columns `item` and `name`. An item without a name is its own name.
    """
    for item_column, name_column in NAME_COLUMNS.items():
        if item_column in table.column_names:
            table = set_column(table, name_column, _look_up_names(combine_chunks(table[item_column]), item_names))
    if {"name", "names"} <= set(table.column_names):
        table = set_column(table, "name", build_cluster_names(table["names"]))
    return table


def _look_up_names(items: pa.Array, item_names: pa.Table) -> pa.Array:
    if hasattr(items.type, "value_type"):
        offsets, values = flatten_lists(items)
        return make_list_array(offsets, _look_up_names(values, item_names))
    items = items.cast(TEXT)
    indices = pc.index_in(items, combine_chunks(item_names["item"]))
    return pc.coalesce(combine_chunks(item_names["name"]).take(indices), items)


def read_item_names(directory: str) -> pa.Table:
    """Read the names that a result's model was saved with."""
    return pa.concat_tables(read_parquet(url, ["item", "name"]) for url in list_table_urls(directory, "model/items"))
