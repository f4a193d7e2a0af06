"""Kernels for CLOPE's profit, and for the searches against a frozen index: a transaction's cluster, a cluster's merge.

A search first lists *candidate* clusters from the posting lists of the transaction's items, counts each one's *overlap*
(the items that it shares with the transaction), and then selects the candidate with the greatest gain in profit.

The cost for one transaction is bounded however many clusters there are. An item is *hot* if it is in more than
`HOT_LIST_LENGTH` clusters. Other items supply the candidates, and hot items only add to their overlaps. If that gives
almost no candidates, a part of the shortest hot list is added. With few clusters no item is hot, and the search is
exact among the clusters that share an item.
"""

from typing import NamedTuple

from bigtx.cluster.clope._index_kernels import (
    COUNT_MASK,
    ENTRIES,
    LENGTH,
    NEW_CLUSTER,
    NONE,
    SIZE,
    WIDTH,
    ClusterHistograms,
    InvertedIndex,
    get_count,
    get_postings,
    prefetch_postings,
)
from bigtx.utils.intrinsics import count_set_bits
from bigtx.utils.jit import Array, inline_kernel, kernel, uint64

MOVE_TOLERANCE = 1e-9  # relative; a move must gain more than rounding errors could
MAX_EXACT_CLUSTERS = 256  # up to this many clusters, the search prunes nothing
HOT_LIST_LENGTH = MAX_EXACT_CLUSTERS
MIN_CANDIDATES = 16  # with fewer, the best cluster is likely to be one that shares only hot items
MOVE_OVERLAP_RATIO = 2  # a candidate is pruned if the greatest overlap exceeds this multiple of its own
MERGE_OVERLAP_RATIO = 32  # likewise; it is larger because the greatest overlap is that of the cluster with itself


class SearchState(NamedTuple):
    repulsion: float
    width_powers: Array  # float64 (n,): `width ** repulsion` for the widths below n
    marks: Array  # int32 (clusters,): 1 + the known overlap for a candidate, else 0; all 0 between searches
    candidates: Array  # int32 (clusters + 1,): its first `candidate_count` elements are valid


class HotItemBitsets(NamedTuple):
    """A bit in each cluster for each hot item seen so far, so that one popcount covers 64 items."""

    slots: Array  # int16 (items + 1,): 1 + the item's bit number, or 0; the last element counts the bits in use
    present: Array  # uint64 (words, clusters): set if the cluster contains the item
    singletons: Array  # uint64 (words, clusters): set if exactly one member contains the item
    query: Array  # uint64 (words,): the hot items of the current transaction; all 0 between searches


# Profit


@kernel
def fill_width_powers(width_powers: Array, repulsion: float) -> None:
    """Fill `SearchState.width_powers`. Width 0 gets 1, so that an empty cluster has a profit of 0."""
    for width in range(len(width_powers)):
        width_powers[width] = float(max(width, 1)) ** repulsion


@inline_kernel
def compute_cluster_profit(search: SearchState, size: int, entries: int, width: int) -> float:
    """Return one cluster's term of the profit: `entries * size / width ** repulsion`."""
    power = search.width_powers[uint64(width)] if width < len(search.width_powers) else float(width) ** search.repulsion
    return float(float(entries) * size / power)


@inline_kernel
def compute_join_gain(index: InvertedIndex, search: SearchState, cluster: int, length: int, overlap: int) -> float:
    """Return the gain from adding to `cluster` a transaction of `length` items, `overlap` of which it contains."""
    stats = index.cluster_stats[uint64(cluster)]
    size, entries, width = stats[SIZE], stats[ENTRIES], stats[WIDTH]
    joined_profit = compute_cluster_profit(search, size + 1, entries + length, width + length - min(overlap, width))
    return joined_profit - compute_cluster_profit(search, size, entries, width)


@inline_kernel
def compute_stay_gain(index: InvertedIndex, search: SearchState, length: int, current: int, unscanned: Array) -> float:
    """Return what a transaction contributes to the profit of its `current` cluster, plus `MOVE_TOLERANCE`.

    `search.marks` already counts the items that other members contain too, except the `unscanned` items.
    """
    if current < 0:
        return 0.0
    exclusive_count = length - max(search.marks[current] - 1, 0)
    for item in unscanned:
        exclusive_count -= get_count(index, item, current) > 1
    stats = index.cluster_stats
    size, entries, width = stats[current, SIZE], stats[current, ENTRIES], stats[current, WIDTH]
    profit = compute_cluster_profit(search, size, entries, width)
    gain = profit - compute_cluster_profit(search, size - 1, entries - length, width - exclusive_count)
    return gain + MOVE_TOLERANCE * abs(gain)


@inline_kernel
def _compute_merge_gain(index: InvertedIndex, search: SearchState, first: int, second: int, overlap: int) -> float:
    left, right = index.cluster_stats[first], index.cluster_stats[second]
    merged_profit = compute_cluster_profit(
        search, left[SIZE] + right[SIZE], left[ENTRIES] + right[ENTRIES], left[WIDTH] + right[WIDTH] - overlap
    )
    left_profit = compute_cluster_profit(search, left[SIZE], left[ENTRIES], left[WIDTH])
    right_profit = compute_cluster_profit(search, right[SIZE], right[ENTRIES], right[WIDTH])
    return merged_profit - (left_profit + right_profit)


# Candidates


@inline_kernel
def add_candidates(search: SearchState, postings: Array, current: int, candidate_count: int, increment: int) -> int:
    """List the clusters of `postings`, and add `increment` to their overlaps. Return the new `candidate_count`.

    An item does not count for the `current` cluster if the transaction is its only member with that item.
    """
    for posting in postings:
        cluster = uint64(posting >> 32)
        search.candidates[uint64(candidate_count)] = cluster
        candidate_count += search.marks[cluster] == 0
        search.marks[cluster] = max(search.marks[cluster], 1) + increment * (posting != (current << 32 | 1))
    return candidate_count


@inline_kernel
def _prune_by_overlap(search: SearchState, candidate_count: int, ratio: int) -> int:
    """Drop the candidates whose overlap times `ratio` is below the greatest. Return the new `candidate_count`.

    Among many clusters, most share an item or two by chance. Up to `MAX_EXACT_CLUSTERS`, none is dropped.
    """
    max_overlap = 0
    if len(search.marks) > MAX_EXACT_CLUSTERS:
        for cluster in search.candidates[:candidate_count]:
            max_overlap = max(max_overlap, search.marks[uint64(cluster)] - 1)
    kept_count = 0
    for cluster in search.candidates[:candidate_count]:
        is_kept = (search.marks[uint64(cluster)] - 1) * ratio >= max_overlap
        search.candidates[uint64(kept_count)] = cluster
        search.marks[uint64(cluster)] *= is_kept
        kept_count += is_kept
    return kept_count


@inline_kernel
def select_best_candidate(
    index: InvertedIndex,
    search: SearchState,
    length: int,
    current: int,
    stay_gain: float,
    candidate_count: int,
    unscanned: Array,
) -> int:
    """Return the candidate with the greatest gain, or `current`, or NEW_CLUSTER. Clear `search.marks`.

    The overlaps omit the `unscanned` items, which are looked up only while a candidate can still win. Ties go to
    `current`, then to the lowest cluster number, and last to a new cluster.
    """
    best, best_gain = NEW_CLUSTER, compute_cluster_profit(search, 1, length, length)
    if stay_gain >= best_gain:
        best, best_gain = current, stay_gain
    for cluster in search.candidates[:candidate_count]:
        overlap = search.marks[uint64(cluster)] - 1 + len(unscanned)  # an upper bound until all are looked up
        search.marks[uint64(cluster)] = 0
        gain = compute_join_gain(index, search, int(cluster), length, overlap)
        for item in unscanned[::-1]:  # the rarest first
            if gain < best_gain:
                break
            if not get_count(index, item, int(cluster)):
                overlap -= 1
                gain = compute_join_gain(index, search, int(cluster), length, overlap)
        if gain < best_gain or cluster == current:
            continue
        if gain > best_gain or best == NEW_CLUSTER or (best != current and cluster < best):
            best, best_gain = cluster, gain
    return best


# A transaction's best cluster


@inline_kernel
def _find_rarest_hot_item(index: InvertedIndex, items: Array) -> int:
    """Return the hot item with the shortest posting list, or NONE."""
    rarest, min_length = NONE, len(index.cluster_stats) + 1
    for item in items:
        if HOT_LIST_LENGTH < index.lists[uint64(item), LENGTH] < min_length:
            rarest, min_length = item, index.lists[uint64(item), LENGTH]
    return rarest


@inline_kernel
def _allocate_bit(bitsets: HotItemBitsets, item: int, postings: Array) -> None:
    word = bitsets.slots[-1] >> 6
    bit = uint64(1) << uint64(bitsets.slots[-1] & 63)
    bitsets.slots[-1] += 1
    bitsets.slots[item] = bitsets.slots[-1]
    for posting in postings:
        bitsets.present[word, posting >> 32] |= bit
        bitsets.singletons[word, posting >> 32] |= bit * uint64(posting & COUNT_MASK == 1)


@inline_kernel
def _add_hot_overlaps(
    index: InvertedIndex, search: SearchState, bitsets: HotItemBitsets, items: Array, current: int, candidate_count: int
) -> None:
    """Add the hot `items` to the candidates' overlaps: by popcount, or by lookup once all bits are allocated."""
    for item in items:
        if index.lists[uint64(item), LENGTH] <= HOT_LIST_LENGTH:
            continue
        if not bitsets.slots[item] and bitsets.slots[-1] < 64 * len(bitsets.query):
            _allocate_bit(bitsets, item, get_postings(index, item))
        if bitsets.slots[item]:
            bitsets.query[(bitsets.slots[item] - 1) >> 6] |= uint64(1) << uint64((bitsets.slots[item] - 1) & 63)
        else:
            for cluster in search.candidates[:candidate_count]:
                search.marks[uint64(cluster)] += get_count(index, item, cluster) > (cluster == current)
    for word in range((bitsets.slots[-1] + 63) >> 6):
        query = bitsets.query[word]
        if not query:
            continue
        bitsets.query[word] = 0
        for cluster in search.candidates[:candidate_count]:
            search.marks[uint64(cluster)] += count_set_bits(bitsets.present[word, uint64(cluster)] & query)
        if current >= 0:
            search.marks[current] -= count_set_bits(bitsets.singletons[word, current] & query)


@inline_kernel
def _find_best_cluster(
    index: InvertedIndex, search: SearchState, bitsets: HotItemBitsets, items: Array, current: int, random_value: int
) -> int:
    candidate_count = 0
    rarest_hot_item = _find_rarest_hot_item(index, items)
    if current >= 0:
        search.candidates[0] = current
        search.marks[current] = 1
        candidate_count = 1
    for item in items:
        if index.lists[uint64(item), LENGTH] <= HOT_LIST_LENGTH:
            candidate_count = add_candidates(search, get_postings(index, item), current, candidate_count, 1)
    if rarest_hot_item != NONE:
        if candidate_count < MIN_CANDIDATES:
            # Take the oldest clusters, which tend to be the largest, and a window that changes from pass to pass.
            postings = get_postings(index, rarest_hot_item)
            half = HOT_LIST_LENGTH // 2
            start = half + (random_value + len(index.cluster_stats)) % (len(postings) - HOT_LIST_LENGTH + 1)
            candidate_count = add_candidates(search, postings[:half], NONE, candidate_count, 0)
            candidate_count = add_candidates(search, postings[start : start + half], NONE, candidate_count, 0)
        _add_hot_overlaps(index, search, bitsets, items, current, candidate_count)
    unscanned = items[:0]
    stay_gain = compute_stay_gain(index, search, len(items), current, unscanned)
    candidate_count = _prune_by_overlap(search, candidate_count, MOVE_OVERLAP_RATIO)
    return select_best_candidate(index, search, len(items), current, stay_gain, candidate_count, unscanned)


@kernel
def find_best_clusters(
    index: InvertedIndex,
    search: SearchState,
    bitsets: HotItemBitsets,
    random_values: Array,
    offsets: Array,
    items: Array,
    labels: Array,
) -> None:
    """Replace each non-empty transaction's label with its best cluster or NEW_CLUSTER. `index` is only read.

    `random_values` is non-negative int64 (transactions,), and `labels` is int32 (transactions,).
    """
    for row in range(len(labels)):
        prefetch_postings(index, items, offsets[row], offsets[row + 1])
        transaction = items[offsets[row] : offsets[row + 1]]
        if len(transaction):
            labels[row] = _find_best_cluster(index, search, bitsets, transaction, int(labels[row]), random_values[row])


# A cluster's best merge


@kernel
def find_merge_partners(
    index: InvertedIndex,
    search: SearchState,
    histograms: ClusterHistograms,
    clusters: Array,
    partners: Array,
    gains: Array,
) -> None:
    """For each of `clusters`, fill in a partner or NONE, and the exact gain of merging the two. `index` is only read.

    `clusters` and `partners` are int64 (n,), and `gains` is float64 (n,). Scanning the hot lists for every cluster
    would take quadratic time, so a partner is selected as if it contained all of the cluster's hot items.
    """
    for position, cluster in enumerate(clusters):
        start, end = histograms.offsets[cluster], histograms.offsets[cluster + 1]
        candidate_count = 0
        hot_count = 0
        for entry in range(start, end):
            prefetch_postings(index, histograms.items, entry, entry + 1)
            postings = get_postings(index, histograms.items[entry])
            if len(postings) > HOT_LIST_LENGTH:
                hot_count += 1
            else:
                candidate_count = add_candidates(search, postings, NONE, candidate_count, 1)
        partners[position] = NONE
        gains[position] = 0.0
        for candidate in search.candidates[: _prune_by_overlap(search, candidate_count, MERGE_OVERLAP_RATIO)]:
            overlap = min(search.marks[candidate] - 1 + hot_count, index.cluster_stats[candidate, WIDTH])
            search.marks[candidate] = 0
            gain = _compute_merge_gain(index, search, cluster, int(candidate), overlap)
            if candidate != cluster and gain > gains[position]:
                partners[position] = candidate
                gains[position] = gain
        if hot_count and partners[position] != NONE:
            overlap = 0
            for item in histograms.items[start:end]:
                overlap += get_count(index, item, partners[position]) > 0
            gains[position] = _compute_merge_gain(index, search, cluster, partners[position], overlap)
