"""Writes `items/`, the item-by-cluster counts of the model's items.

An item has a row for every cluster that holds it more than once, by descending count. Clusters that hold it once
follow, by ascending number, until half of its clustered transactions are listed. If no cluster holds it, it has one
row for -1. Partitions shuffle their pairs (see _kernels.py) to tasks that each count one range of the items.
"""

import math
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigtx.execution.shuffle import ShuffleFile, ShuffleInput, write_shuffle_file
from bigtx.results._kernels import LOW_32_BITS, fill_item_rows, fill_pairs
from bigtx.results.clusters import ClusterSizes
from bigtx.results.model import get_item_file_name
from bigtx.store.store import Store
from bigtx.store.vocabulary import Vocabulary
from bigtx.utils import filesystem
from bigtx.utils.arrays import (
    allocate_array,
    combine_chunks,
    compute_offsets,
    make_list_array,
    make_read_only,
    take_strings,
    to_numpy,
)
from bigtx.utils.jit import Array
from bigtx.utils.parquet import encode_parquet, read_parquet

ENTRIES_PER_TASK = 4_000_000  # which take about 100 MB to count

# The size of the report's search index
SEARCH_ITEM_COUNT = 30_000
SEARCH_POSTING_COUNT = 400_000
MIN_SEARCH_POSTINGS_PER_ITEM = 20


class ItemRanges(NamedTuple):
    """Splits a vocabulary into ranges, the same number for each bucket of the store."""

    bounds: Array
    ranges_per_bucket: int

    @classmethod
    def from_vocabulary(cls, vocabulary: Vocabulary, store: Store) -> Self:
        bucket_bounds = vocabulary.count_codes_below(store.code_bounds)
        count = max(1, math.ceil(store.entry_count / len(store.buckets) / ENTRIES_PER_TASK))
        starts = bucket_bounds[:-1, None] + np.diff(bucket_bounds)[:, None] * np.arange(count) // count
        return cls(np.append(starts, bucket_bounds[-1]), count)


class RequiredItems(NamedTuple):
    """The items that the report needs besides the most frequent, some by text and some by vocabulary index."""

    texts: pa.Array
    indices: Array


def build_pairs(offsets: Array, codes: Array, labels: Array, vocabulary: Vocabulary) -> tuple[Array, Array]:
    """Return a ragged array with each transaction's pairs, for its items that are in `vocabulary`."""
    pair_offsets = np.zeros(len(offsets), np.int64)
    pairs = allocate_array(len(codes) + 1, np.int64)
    fill_pairs(
        make_read_only(offsets),
        make_read_only(codes),
        make_read_only(labels.astype(np.int32, copy=False)),
        make_read_only(vocabulary.bits),
        make_read_only(vocabulary.ranks),
        pair_offsets,
        pairs,
    )
    return pair_offsets, pairs[: pair_offsets[-1]]


def shuffle_pairs(pairs: Array, ranges: ItemRanges, work_directory: str) -> ShuffleFile:
    """Sort a partition's `pairs` in place, and write them by range."""
    pairs.sort()
    url = f"{work_directory}/pairs-{filesystem.generate_token()}"
    return write_shuffle_file(url, pa.table({"pair": pairs}), np.searchsorted(pairs, ranges.bounds << 32))


def count_pairs(pairs: Array) -> tuple[Array, Array, Array]:
    """Sort `pairs` in place, and return the item, the cluster and the count of each row of the table."""
    pairs.sort()
    items = allocate_array(len(pairs), np.int32)
    packed_counts = allocate_array(len(pairs), np.int64)
    row_count = fill_item_rows(pairs, items, packed_counts)
    packed_counts = packed_counts[:row_count]
    return items[:row_count], (packed_counts & LOW_32_BITS).astype(np.int32) - 1, -(packed_counts >> 32)


def write_item_range(
    range_index: int,
    pair_input: ShuffleInput,
    ranges: ItemRanges,
    store: Store,
    vocabulary: Vocabulary,
    model_directory: str | None,
    sizes: ClusterSizes,
    required: RequiredItems,
    directory: str,
) -> pa.Table:
    """Write one file of the table, and return the range's candidates for the report's search index.

    Each has its `item`, its total `transactions`, its main `clusters` with their `counts`, and its vocabulary index
    as `number`. `model_directory` is that of `ModelItems`.
    """
    start, end = ranges.bounds[range_index : range_index + 2]
    bucket = range_index // ranges.ranges_per_bucket
    if model_directory:
        dictionary = read_parquet(f"{model_directory}/{get_item_file_name(bucket)}", ["item", "count"])
    else:
        dictionary = vocabulary.read_bucket(store, bucket)
    dictionary = dictionary.slice(start - ranges.bounds[bucket * ranges.ranges_per_bucket], end - start)
    texts = combine_chunks(dictionary["item"])
    totals = to_numpy(dictionary["count"], np.int64)

    parts = [batch["pair"].to_numpy() for batch in pair_input.read_by_writer()]
    items, clusters, counts = count_pairs(np.concatenate(parts, out=allocate_array(sum(map(len, parts)), np.int64)))
    items -= start
    if len(items) or range_index == 0:
        shares = counts / sizes.all_sizes[clusters]
        columns = {
            "item": take_strings(texts, items),
            "cluster": clusters,
            "transactions": counts,
            "share": shares,
            "lift": shares * store.transaction_count / totals[items],
        }
        _write_table(f"{directory}/items/part-{range_index:05}.parquet", pa.table(columns))

    # Hashing spreads the most frequent items evenly over the ranges, so twice a range's share includes them all.
    is_candidate = totals > compute_top_cutoff(totals, 2 * SEARCH_ITEM_COUNT // (len(ranges.bounds) - 1) + 100)
    is_candidate |= to_numpy(pc.is_in(texts, required.texts), bool)
    is_candidate[required.indices[(required.indices >= start) & (required.indices < end)] - start] = True
    candidates = np.flatnonzero(is_candidate)
    max_length = max(MIN_SEARCH_POSTINGS_PER_ITEM, SEARCH_POSTING_COUNT // max(1, ranges.bounds[-1]))
    offsets, rows = _select_first_rows(items, clusters, candidates, max_length)
    return pa.table(
        {
            "item": texts.take(candidates),
            "transactions": totals[candidates],
            "clusters": make_list_array(offsets, clusters[rows]),
            "counts": make_list_array(offsets, counts[rows]),
            "number": candidates + start,
        }
    )


def _write_table(url: str, table: pa.Table) -> None:
    with filesystem.open_atomic_file(url) as file:
        encode_parquet(
            table,
            file,
            use_dictionary=False,
            compression={"item": "snappy"},  # compressing the floats would take longer than all of the counting
            column_encoding={"transactions": "DELTA_BINARY_PACKED"},
            write_statistics=False,
            write_batch_size=2**16,
        )


def _select_first_rows(items: Array, clusters: Array, selected_items: Array, max_length: int) -> tuple[Array, Array]:
    """Return a ragged array of the first `max_length` rows of each selected item, without any row of cluster -1."""
    first_rows = np.searchsorted(items, selected_items)
    lengths = np.minimum(np.searchsorted(items, selected_items, "right") - first_rows, max_length)
    lengths[clusters[first_rows] < 0] = 0
    offsets = compute_offsets(lengths)
    return offsets, np.arange(offsets[-1]) + np.repeat(first_rows - offsets[:-1], lengths)


def compute_top_cutoff(counts: Array, top_count: int) -> int:
    """Return the largest of `counts` that is not among the `top_count` largest, or 0."""
    return int(np.partition(counts, -top_count - 1)[-top_count - 1]) if len(counts) > top_count else 0
