"""Kernels of the inverted index from an item to the clusters that contain it.

Each item has a posting list in cluster order, and no posting has a count of 0. A list has capacity for every cluster
that could contain its item, so an update shifts postings within the list and never relocates the list.

In all of CLOPE's kernels, transactions are in CSR form: `offsets` is int64 (transactions + 1,), and `items` is
int32 (entries,). A cluster's *width* is its number of distinct items.
"""

from typing import NamedTuple

from bigtx.utils.intrinsics import prefetch_row
from bigtx.utils.jit import Array, inline_kernel, kernel, uint64

NONE = -1  # no cluster, item or position
NEW_CLUSTER = -2  # as a move's target: a new cluster with this transaction alone
START, LENGTH = 0, 1  # columns of `InvertedIndex.lists`
SIZE, ENTRIES, WIDTH = 0, 1, 2  # columns of `InvertedIndex.cluster_stats`
COUNT_MASK = 2**32 - 1
PREFETCH_DISTANCE = 24  # entries; enough work to hide the latency of a memory access
POSTINGS_PER_CACHE_LINE = 8
MAX_PREFETCHED_POSTINGS = 256  # of a longer list, only the two ends are prefetched


class InvertedIndex(NamedTuple):
    lists: Array  # int64 (items, 2): the START and LENGTH of each item's list in `postings`
    postings: Array  # int64 (capacity + 1,): cluster << 32 | count
    cluster_stats: Array  # int64 (clusters, 3): SIZE in transactions, ENTRIES and WIDTH


class ClusterHistograms(NamedTuple):
    """The transposed index, in CSR form with a row for each cluster."""

    offsets: Array  # int64 (clusters + 1,)
    items: Array  # int32 (postings,), ascending within a cluster
    counts: Array  # int32 (postings,)


@inline_kernel
def prefetch_postings(index: InvertedIndex, items: Array, start: int, end: int) -> None:
    """Prefetch the postings of the entries `PREFETCH_DISTANCE` after `items[start:end]`, and the next list headers."""
    for entry in range(start + PREFETCH_DISTANCE, min(end + PREFETCH_DISTANCE, len(items) - PREFETCH_DISTANCE)):
        first, length = index.lists[uint64(items[entry]), START], index.lists[uint64(items[entry]), LENGTH]
        prefetch_row(index.postings, first)
        prefetch_row(index.postings, first + length)
        prefetched_length = length * (length <= MAX_PREFETCHED_POSTINGS)
        for offset in range(POSTINGS_PER_CACHE_LINE, prefetched_length, POSTINGS_PER_CACHE_LINE):
            prefetch_row(index.postings, first + offset)
        prefetch_row(index.lists, items[entry + PREFETCH_DISTANCE])


@inline_kernel
def get_postings(index: InvertedIndex, item: int) -> Array:
    start = index.lists[uint64(item), START]
    return index.postings[start : start + index.lists[uint64(item), LENGTH]]


@inline_kernel
def _bisect_postings(index: InvertedIndex, item: int, cluster: int) -> int:
    """Return the position in `index.postings` of the posting of `item` and `cluster`, or its insertion point."""
    position, length = index.lists[item, START], index.lists[item, LENGTH]
    if length == 0:
        return int(position)
    while length > 1:
        half = length >> 1
        position += half if index.postings[position + half - 1] >> 32 < cluster else 0
        length -= half
    return int(position + (index.postings[position] >> 32 < cluster))


@inline_kernel
def get_count(index: InvertedIndex, item: int, cluster: int) -> int:
    """Return the number of members of `cluster` that contain `item`."""
    position = _bisect_postings(index, item, cluster)
    if position < index.lists[item, START] + index.lists[item, LENGTH] and index.postings[position] >> 32 == cluster:
        return int(index.postings[position] & COUNT_MASK)
    return 0


@kernel
def fill_pair_counts(index: InvertedIndex, items: Array, clusters: Array, counts: Array) -> None:
    """Set `counts[i]` to the count of `items[i]` in `clusters[i]`. All are (pairs,): int32, int32 and int64."""
    for pair in range(len(items)):
        prefetch_postings(index, items, pair, pair + 1)
        counts[pair] = get_count(index, items[pair], int(clusters[pair]))


@inline_kernel
def update_cluster(index: InvertedIndex, items: Array, cluster: int, delta: int) -> None:
    """Add the transaction `items` to `cluster` (`delta` 1), or remove it (`delta` -1). Ignore a negative `cluster`."""
    lists, postings, cluster_stats = index
    if cluster < 0:
        return
    for item in items:
        position = _bisect_postings(index, item, cluster)
        end = lists[item, START] + lists[item, LENGTH]
        tail = postings[position : end + 1]
        if position == end or tail[0] >> 32 != cluster:  # insert a posting
            for offset in range(end - position - 1, -1, -1):
                tail[offset + 1] = tail[offset]
            tail[0] = int(cluster) << 32 | 1
        elif (tail[0] & COUNT_MASK) + delta:
            tail[0] += delta
            continue
        else:  # delete the posting, whose count reaches 0
            for offset in range(end - position - 1):
                tail[offset] = tail[offset + 1]
        lists[item, LENGTH] += delta
        cluster_stats[cluster, WIDTH] += delta
    cluster_stats[cluster, SIZE] += delta
    cluster_stats[cluster, ENTRIES] += delta * len(items)


@kernel
def move_transactions(index: InvertedIndex, offsets: Array, items: Array, sources: Array, targets: Array) -> None:
    """Move each transaction from its cluster in `sources` to that in `targets`, both int32 (transactions,)."""
    for row in range(len(targets)):
        prefetch_postings(index, items, offsets[row], offsets[row + 1])
        transaction = items[offsets[row] : offsets[row + 1]]
        update_cluster(index, transaction, int(sources[row]), -1)
        update_cluster(index, transaction, int(targets[row]), 1)


@kernel
def copy_posting_lists(source: InvertedIndex, target: InvertedIndex) -> None:
    """Copy every list to its START in `target`, which must have the capacity for it."""
    for item in range(len(source.lists)):
        target.lists[item, LENGTH] = source.lists[item, LENGTH]
        for offset in range(source.lists[item, LENGTH]):
            target.postings[target.lists[item, START] + offset] = source.postings[source.lists[item, START] + offset]


@kernel
def transpose_postings(index: InvertedIndex, cursors: Array, items: Array, counts: Array) -> None:
    """Fill `items` and `counts` of `ClusterHistograms`. `cursors` is a copy of its `offsets`, and is overwritten."""
    for item in range(len(index.lists)):
        for posting in get_postings(index, item):
            position = cursors[posting >> 32]
            items[position] = item
            counts[position] = posting & COUNT_MASK
            cursors[posting >> 32] += 1
