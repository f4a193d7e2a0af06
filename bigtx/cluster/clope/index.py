"""CLOPE's mutable inverted index: allocation, batched updates and conversion.

An item's posting list has capacity for as many clusters as could contain the item, so kernels never have to grow one.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from bigtx.cluster.clope._index_kernels import (
    COUNT_MASK,
    ENTRIES,
    LENGTH,
    SIZE,
    START,
    WIDTH,
    ClusterHistograms,
    InvertedIndex,
    copy_posting_lists,
    fill_pair_counts,
    move_transactions,
    transpose_postings,
)
from bigtx.utils.arrays import (
    compute_offsets,
    filter_entries,
    pack_keys,
)
from bigtx.utils.jit import Array

INITIAL_CLUSTER_CAPACITY = 100_000  # a list could be as long as its item's count, but few items give few clusters
CAPACITY_GROWTH_FACTOR = 4
MIN_ENTRIES_PER_THREAD = 20_000  # fewer take less time than starting a thread
ENTRIES_PER_CHUNK = 50_000  # the postings that these touch fit in the CPU cache
ITEM_SAMPLE_STRIDE = 499  # a prime, so that transactions of equal length do not all contribute the same column


class ClusteringState(NamedTuple):
    """A hard clustering and its index."""

    inverted_index: InvertedIndex
    labels: Array  # int32: the cluster of every transaction, or NONE
    item_counts: Array  # of each item in the data; an upper bound of the length of its posting list


class MoveBatch(NamedTuple):
    """Transactions in CSR form, with the clusters that they leave and join."""

    offsets: Array
    items: Array
    sources: Array
    targets: Array

    def get_chunk(self, chunk: int, chunk_count: int) -> MoveBatch:
        start = len(self.targets) * chunk // chunk_count
        end = len(self.targets) * (chunk + 1) // chunk_count
        offsets = self.offsets[start : end + 1]
        items = self.items[offsets[0] : offsets[-1]]
        return MoveBatch(offsets - offsets[0], items, self.sources[start:end], self.targets[start:end])


def allocate_index(item_counts: Array, cluster_capacity: int) -> InvertedIndex:
    starts = compute_offsets(np.minimum(item_counts, cluster_capacity))
    lists = np.zeros((len(item_counts), 2), np.int64)
    lists[:, START] = starts[:-1]
    return InvertedIndex(lists, np.empty(starts[-1] + 1, np.int64), np.zeros((cluster_capacity, 3), np.int64))


def ensure_capacity(index: InvertedIndex, item_counts: Array, cluster_count: int) -> InvertedIndex:
    """Return `index`, or a larger copy if it has no capacity for `cluster_count` clusters."""
    if cluster_count <= len(index.cluster_stats):
        return index
    larger_index = allocate_index(item_counts, CAPACITY_GROWTH_FACTOR * cluster_count)
    copy_posting_lists(index, larger_index)
    larger_index.cluster_stats[: len(index.cluster_stats)] = index.cluster_stats
    return larger_index


def apply_moves(index: InvertedIndex, batches: Sequence[MoveBatch], max_threads: int) -> None:
    """Update `index` in place. Each thread takes a range of items, and accumulates its own changes to `cluster_stats`.

    The batches are interleaved in chunks. If each is sorted by target, a cluster's postings are thus still in the cache
    when they are needed again, and new postings are inserted near the end of their lists.
    """
    entry_count = sum(len(batch.items) for batch in batches)
    chunk_count = entry_count // (ENTRIES_PER_CHUNK * len(batches)) + 1
    chunks = [batch.get_chunk(chunk, chunk_count) for chunk in range(chunk_count) for batch in batches]
    thread_count = min(max_threads, entry_count // MIN_ENTRIES_PER_THREAD)
    if thread_count <= 1:
        for chunk in chunks:
            move_transactions(index, *chunk)
        return

    def update_item_range(start: int, end: int) -> Array:
        view = index._replace(cluster_stats=np.zeros_like(index.cluster_stats))
        for offsets, items, sources, targets in chunks:
            move_transactions(view, *filter_entries(offsets, items, (items >= start) & (items < end)), sources, targets)
        return view.cluster_stats

    sampled_items = np.sort(np.concatenate([batch.items[::ITEM_SAMPLE_STRIDE] for batch in batches]))
    quantiles = sampled_items[np.arange(1, thread_count) * len(sampled_items) // thread_count].tolist()
    with ThreadPoolExecutor(thread_count) as pool:
        deltas = list(pool.map(update_item_range, [0, *quantiles], [*quantiles, len(index.lists)]))
    for delta in deltas[1:]:
        delta[:, SIZE] = 0  # every thread has counted every transaction
    for delta in deltas:
        index.cluster_stats[:] += delta


def build_histograms(index: InvertedIndex) -> ClusterHistograms:
    offsets = compute_offsets(index.cluster_stats[:, WIDTH])
    histograms = ClusterHistograms(offsets, np.empty(offsets[-1], np.int32), np.empty(offsets[-1], np.int32))
    transpose_postings(index, offsets.copy(), histograms.items, histograms.counts)
    return histograms


def count_pairs(index: InvertedIndex, items: Array, clusters: Array) -> Array:
    """Return, for each `i`, the number of members of `clusters[i]` that contain `items[i]`."""
    counts = np.empty(len(items), np.int64)
    fill_pair_counts(index, items, clusters, counts)
    return counts


def extract_postings(index: InvertedIndex) -> tuple[Array, Array, Array]:
    """Return the items, clusters and counts of all postings, sorted by item and then by cluster."""
    lengths = index.lists[:, LENGTH]
    offsets = compute_offsets(lengths)
    packed = np.empty(offsets[-1] + 1, np.int64)
    copy_posting_lists(index, InvertedIndex(np.stack([offsets[:-1], lengths], axis=1), packed, index.cluster_stats))
    items = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    clusters = (packed[:-1] >> 32).astype(np.int32)
    packed &= COUNT_MASK
    return items, clusters, packed[:-1]


def build_compact_index(items: Array, clusters: Array, counts: Array, item_count: int, sizes: Array) -> InvertedIndex:
    """Invert `extract_postings`, for clusters of `sizes` transactions. The index has no spare capacity for moves."""
    lengths = np.bincount(items, minlength=item_count)
    cluster_stats = np.empty((len(sizes), 3), np.int64)
    cluster_stats[:, SIZE] = sizes
    cluster_stats[:, ENTRIES] = np.bincount(clusters, counts, len(sizes))
    cluster_stats[:, WIDTH] = np.bincount(clusters, minlength=len(sizes))
    packed = np.append(pack_keys(clusters, counts), 0)
    return InvertedIndex(np.stack([compute_offsets(lengths)[:-1], lengths], axis=1), packed, cluster_stats)
