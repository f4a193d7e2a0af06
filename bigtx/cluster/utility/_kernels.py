"""Kernels of utility clustering: assignment to clusters, and exact agglomeration without a pairwise matrix.

A *share* is an item's fraction of a transaction's or cluster's positive utility. The *affinity* of two clusters is the
histogram intersection of their shares: the sum, over common items, of the smaller share.

In agglomeration, each cluster caches its nearest neighbor, and a tournament tree gives the best cached pair. A stale
neighbor is only searched again when its pair reaches the root, which is exact because a merged cluster searches all
others itself. A search sums float32 shares through an inverted index, or through dense rows for frequent items, and
computes the exact affinity only for the candidates near the maximum.
"""

from typing import NamedTuple

import numpy as np

from bigtx.utils.jit import Array, inline_kernel, kernel, uint64

TOLERANCE = 1e-12  # an affinity this close to a threshold counts as equal to it
LOW_32_BITS = 0xFFFFFFFF
BLOCK_SIZE = 128  # slots for each element of `MergeState.block_maximums`

# The columns of `MergeState.clusters`.
CLUSTER_ID = 0  # the row of its first member
TOTAL_UTILITY = 1  # 0 once the slot is empty
FIRST_ENTRY = 2
ITEM_COUNT = 3
VERSION = 4  # incremented by each merge, and -1 once the slot is empty
NEIGHBOR = 5  # the slot of the cached nearest neighbor
NEIGHBOR_VERSION = 6
PAIR_KEY = 7  # the smaller of the pair's ids << 32 | the larger; the smallest key wins a tie
CLUSTER_FIELD_COUNT = 8

# The columns of `MergeState.entries`.
ITEM = 0
UTILITY = 1
NEXT_ENTRY = 2  # -1 ends the list
POSTING = 3  # the entry's position in the inverted index
ENTRY_FIELD_COUNT = 4


@kernel
def assign_by_score(
    offsets: Array, items: Array, shares: Array, score_table: Array, labels: Array, scores: Array, sums: Array
) -> None:
    """Label each row with the cluster of maximum Σ share · score, the lowest on a tie, or -1 if none is above 0.

    offsets: int64 (rows + 1,); items: int32 (entries,); shares: float32 (entries,)
    score_table: float32 (items, clusters)
    labels: int32 (rows,); scores: float32 (rows,). Both are outputs. Where a label is not -1 on entry, the given score
        replaces the computed one for that cluster.
    sums: float32 (clusters,), scratch
    """
    for row in range(len(labels)):
        for cluster in range(len(sums)):
            sums[cluster] = 0
        for entry in range(offsets[row], offsets[row + 1]):
            share, item = shares[uint64(entry)], uint64(items[uint64(entry)])
            for cluster in range(len(sums)):
                sums[cluster] += share * score_table[item, cluster]
        if labels[row] >= 0:
            sums[labels[row]] = scores[row]
        label, score = -1, 0.0
        for cluster in range(len(sums)):
            if sums[cluster] > score:
                label, score = cluster, sums[cluster]
        labels[row], scores[row] = label, score


@kernel
def assign_by_affinity(
    offsets: Array, items: Array, shares: Array, posting_offsets: Array, posting_clusters: Array,
    posting_shares: Array, min_affinity: float, affinities: Array, candidates: Array, labels: Array,
) -> None:  # fmt: skip
    """Label each row with the cluster of maximum affinity, the lowest on a tie, or -1 if none reaches `min_affinity`.

    offsets: int64 (rows + 1,); items: int32 (entries,); shares: float64 (entries,)
    posting_offsets: int64 (items + 1,); posting_clusters: int32 (postings,); posting_shares: float64 (postings,)
    affinities: float64 (clusters,), scratch, initialized to 0
    candidates: int32 (clusters + 1,), scratch
    labels: int32 (rows,), output
    """
    for row in range(len(labels)):
        candidate_count = 0
        for entry in range(offsets[row], offsets[row + 1]):
            for posting in range(posting_offsets[items[entry]], posting_offsets[items[entry] + 1]):
                candidates[candidate_count] = posting_clusters[posting]
                candidate_count += affinities[posting_clusters[posting]] == 0  # a branchless append
                affinities[posting_clusters[posting]] += min(shares[entry], posting_shares[posting])
        max_affinity = 0.0
        for cluster in candidates[:candidate_count]:
            max_affinity = max(max_affinity, affinities[cluster])
        labels[row] = -1
        for cluster in candidates[:candidate_count]:
            if affinities[cluster] >= max(max_affinity, min_affinity) - TOLERANCE and not 0 <= labels[row] < cluster:
                labels[row] = cluster
            affinities[cluster] = 0


class MergeState(NamedTuple):
    """The state of agglomeration. Each cluster occupies a slot. Items are numbered by descending frequency."""

    clusters: Array  # int64 (slots, CLUSTER_FIELD_COUNT)
    entries: Array  # int64 (entries, ENTRY_FIELD_COUNT), a linked list for each cluster
    neighbor_affinities: Array  # float64 (slots,)
    tournament_tree: Array  # int64 (2 * slots,), the winning slot of each node; the root is node 1
    posting_ranges: Array  # int64 (items, 2), start and end; unused for dense items
    posting_slots: Array  # int32 (entries,)
    posting_entries: Array  # int32 (entries,)
    posting_shares: Array  # float32 (entries,)
    dense_shares: Array  # float32 (dense items, slots), for the most frequent items
    estimates: Array  # float32 (slots,), approximate affinities; all 0 between searches
    estimate_bits: Array  # an int32 view of `estimates`, which has the same order and a faster maximum
    block_maximums: Array  # int32 (ceil(slots / BLOCK_SIZE),), of `estimate_bits`
    entry_by_item: Array  # int64 (items,), the current cluster's entry, or -1


@kernel
def initialize_neighbors(state: MergeState, min_affinity: float) -> None:
    """Before any merge, each slot needs to search only the later slots: that covers every pair."""
    for slot in range(len(state.clusters)):
        _find_neighbor(state, slot, slot, min_affinity)
    build_tournament_tree(state)


@kernel
def merge_best_pairs(state: MergeState, min_affinity: float, pair_keys: Array, affinities: Array) -> int:
    """Merge until the outputs are full or no pair reaches `min_affinity`, and return the number of merges.

    pair_keys: int64 (max merges,), output
    affinities: float64 (max merges,), output
    """
    clusters = state.clusters
    merge_count = 0
    while merge_count < len(pair_keys):
        slot = state.tournament_tree[1]
        neighbor = clusters[slot, NEIGHBOR]
        if state.neighbor_affinities[slot] == 0 or state.neighbor_affinities[slot] < min_affinity - TOLERANCE:
            break
        if neighbor >= 0 and clusters[neighbor, VERSION] == clusters[slot, NEIGHBOR_VERSION]:
            pair_keys[merge_count] = clusters[slot, PAIR_KEY]
            affinities[merge_count] = state.neighbor_affinities[slot]
            merge_count += 1
            if clusters[slot, ITEM_COUNT] < clusters[neighbor, ITEM_COUNT]:  # merge the smaller into the larger
                slot, neighbor = neighbor, slot
            _merge_slots(state, slot, neighbor)
            _update_tree_path(state, neighbor)
        _find_neighbor(state, slot, 0, min_affinity)
        _update_tree_path(state, slot)
    return merge_count


@kernel
def build_tournament_tree(state: MergeState) -> None:
    for node in range(len(state.clusters) - 1, 0, -1):
        _update_tree_node(state, node)


@inline_kernel
def _update_tree_path(state: MergeState, slot: int) -> None:
    node = (len(state.clusters) + slot) >> 1
    while node:
        _update_tree_node(state, node)
        node >>= 1


@inline_kernel
def _update_tree_node(state: MergeState, node: int) -> None:
    tree, affinities = state.tournament_tree, state.neighbor_affinities
    left, right = tree[2 * node], tree[2 * node + 1]
    if affinities[left] == affinities[right]:
        tree[node] = left if state.clusters[left, PAIR_KEY] <= state.clusters[right, PAIR_KEY] else right
    else:
        tree[node] = left if affinities[left] > affinities[right] else right


@inline_kernel
def _find_neighbor(state: MergeState, slot: int, start_slot: int, min_affinity: float) -> None:
    """Cache the nearest neighbor of `slot` among the slots from `start_slot` on."""
    _estimate_affinities(state, slot, start_slot)
    max_bits = np.int32(0)
    for block in range(start_slot // BLOCK_SIZE, len(state.block_maximums)):
        bits = state.estimate_bits[block * BLOCK_SIZE : (block + 1) * BLOCK_SIZE]
        block_maximum = np.int32(0)
        for index in range(len(bits)):
            block_maximum = max(block_maximum, bits[index])
        state.block_maximums[block] = block_maximum
        max_bits = max(max_bits, block_maximum)
    max_estimate = float(np.int32(max_bits).view(np.float32))
    error_bound = 1e-6 + 2.4e-7 * state.clusters[slot, ITEM_COUNT]  # of a float32 sum
    cutoff_bits = np.float32(max(max(max_estimate, min_affinity) - error_bound, 1e-37)).view(np.int32)

    _set_entry_lookup(state, slot, True)
    state.neighbor_affinities[slot] = 0
    for block in range(start_slot // BLOCK_SIZE, len(state.block_maximums)):
        bits = state.estimate_bits[block * BLOCK_SIZE : (block + 1) * BLOCK_SIZE]
        if state.block_maximums[block] >= cutoff_bits:
            for index in range(len(bits)):
                if bits[index] >= cutoff_bits:
                    _evaluate_candidate(state, slot, block * BLOCK_SIZE + index)
        for index in range(len(bits)):
            bits[index] = 0
    _set_entry_lookup(state, slot, False)


@inline_kernel
def _estimate_affinities(state: MergeState, slot: int, start_slot: int) -> None:
    estimates = state.estimates
    entry = state.clusters[slot, FIRST_ENTRY]
    while entry >= 0:
        item = state.entries[entry, ITEM]
        if item < len(state.dense_shares):
            share = state.dense_shares[item, slot]
            other_shares, sums = state.dense_shares[item, start_slot:], estimates[start_slot:]
            for index in range(len(sums)):
                sums[index] += other_shares[index] if other_shares[index] < share else share
        else:
            own_posting = state.entries[entry, POSTING]
            share = state.posting_shares[own_posting]
            # `start_slot` is above 0 only before the first merge, when postings are still sorted by slot.
            first_posting = own_posting if start_slot else state.posting_ranges[item, 0]
            for posting in range(first_posting, state.posting_ranges[item, 1]):
                other_share = state.posting_shares[uint64(posting)]
                estimates[uint64(state.posting_slots[uint64(posting)])] += other_share if other_share < share else share
        entry = state.entries[entry, NEXT_ENTRY]
    estimates[slot] = 0


@inline_kernel
def _set_entry_lookup(state: MergeState, slot: int, enabled: bool) -> None:
    """Fill `entry_by_item` with the entries of `slot`, or reset it."""
    entry = state.clusters[slot, FIRST_ENTRY]
    while entry >= 0:
        state.entry_by_item[state.entries[entry, ITEM]] = entry if enabled else -1
        entry = state.entries[entry, NEXT_ENTRY]


@inline_kernel
def _evaluate_candidate(state: MergeState, slot: int, candidate: int) -> None:
    clusters = state.clusters
    affinity = _compute_affinity(state, slot, candidate)
    ids = (clusters[slot, CLUSTER_ID], clusters[candidate, CLUSTER_ID])
    pair_key = min(ids) << 32 | max(ids)
    best_affinity = state.neighbor_affinities[slot]
    if affinity > best_affinity or (affinity == best_affinity and pair_key < clusters[slot, PAIR_KEY]):
        state.neighbor_affinities[slot] = affinity
        clusters[slot, PAIR_KEY] = pair_key
        clusters[slot, NEIGHBOR] = candidate
        clusters[slot, NEIGHBOR_VERSION] = clusters[candidate, VERSION]


@inline_kernel
def _compute_affinity(state: MergeState, slot: int, other_slot: int) -> float:
    """Return the affinity as two integer sums, each divided once, so that it does not depend on the entries' order.

    `entry_by_item` must be set for `slot`. Of two equal shares, that of the cluster with the larger id is summed.
    """
    total, other_total = state.clusters[slot, TOTAL_UTILITY], state.clusters[other_slot, TOTAL_UTILITY]
    has_smaller_id = state.clusters[slot, CLUSTER_ID] < state.clusters[other_slot, CLUSTER_ID]
    own_sum, other_sum = 0, 0
    other_entry = state.clusters[other_slot, FIRST_ENTRY]
    while other_entry >= 0:
        entry = state.entry_by_item[state.entries[other_entry, ITEM]]
        if entry >= 0:
            utility, other_utility = state.entries[entry, UTILITY], state.entries[other_entry, UTILITY]
            if has_smaller_id:
                uses_own_share = _is_share_smaller(utility, total, other_utility, other_total)
            else:
                uses_own_share = not _is_share_smaller(other_utility, other_total, utility, total)
            own_sum += utility * uses_own_share  # branchless
            other_sum += other_utility * (not uses_own_share)
        other_entry = state.entries[other_entry, NEXT_ENTRY]
    return float(float(own_sum) / float(total) + float(other_sum) / float(other_total))


@inline_kernel
def _is_share_smaller(utility: int, total: int, other_utility: int, other_total: int) -> bool:
    """Return whether utility / total < other_utility / other_total, exactly, by 128-bit cross-multiplication."""
    if (total | other_total) >> 31:
        left, right = (
            _multiply_high(uint64(utility), uint64(other_total)),
            _multiply_high(uint64(other_utility), uint64(total)),
        )
        if left != right:
            return bool(left < right)
    return bool(uint64(utility) * uint64(other_total) < uint64(other_utility) * uint64(total))


@inline_kernel
def _multiply_high(left: uint64, right: uint64) -> uint64:
    """Return the upper 64 bits of the 128-bit product."""
    left_high, left_low = left >> uint64(32), left & uint64(LOW_32_BITS)
    right_high, right_low = right >> uint64(32), right & uint64(LOW_32_BITS)
    first_cross = left_high * right_low + ((left_low * right_low) >> uint64(32))
    second_cross = left_low * right_high + (first_cross & uint64(LOW_32_BITS))
    return left_high * right_high + (first_cross >> uint64(32)) + (second_cross >> uint64(32))


@inline_kernel
def _merge_slots(state: MergeState, target: int, source: int) -> None:
    """Move the entries of slot `source` into slot `target`, and update the index with the new shares."""
    clusters, entries = state.clusters, state.entries
    _set_entry_lookup(state, target, True)
    entry = clusters[source, FIRST_ENTRY]
    while entry >= 0:
        item, next_entry = entries[entry, ITEM], entries[entry, NEXT_ENTRY]
        if item < len(state.dense_shares):
            state.dense_shares[item, source] = 0
        if state.entry_by_item[item] < 0:
            entries[entry, NEXT_ENTRY] = clusters[target, FIRST_ENTRY]
            clusters[target, FIRST_ENTRY] = entry
            clusters[target, ITEM_COUNT] += 1
        else:
            entries[state.entry_by_item[item], UTILITY] += entries[entry, UTILITY]
            if item >= len(state.dense_shares):
                _remove_posting(state, item, entries[entry, POSTING])
        entry = next_entry

    clusters[target, CLUSTER_ID] = min(clusters[target, CLUSTER_ID], clusters[source, CLUSTER_ID])
    clusters[target, TOTAL_UTILITY] += clusters[source, TOTAL_UTILITY]
    clusters[target, VERSION] += 1
    clusters[source, TOTAL_UTILITY] = 0
    clusters[source, VERSION] = -1
    state.neighbor_affinities[source] = 0

    entry = clusters[target, FIRST_ENTRY]
    while entry >= 0:
        item = entries[entry, ITEM]
        share = entries[entry, UTILITY] / clusters[target, TOTAL_UTILITY]
        state.entry_by_item[item] = -1
        if item < len(state.dense_shares):
            state.dense_shares[item, target] = share
        else:
            state.posting_slots[entries[entry, POSTING]] = target
            state.posting_shares[entries[entry, POSTING]] = share
        entry = entries[entry, NEXT_ENTRY]


@inline_kernel
def _remove_posting(state: MergeState, item: int, posting: int) -> None:
    """Overwrite `posting` with the last posting of `item`."""
    last = state.posting_ranges[item, 1] - 1
    state.posting_ranges[item, 1] = last
    state.posting_slots[posting] = state.posting_slots[last]
    state.posting_shares[posting] = state.posting_shares[last]
    state.posting_entries[posting] = state.posting_entries[last]
    state.entries[state.posting_entries[posting], POSTING] = posting
