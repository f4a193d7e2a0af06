"""Kernels of the sequential pass, which finds each transaction's best cluster exactly without scoring every cluster.

The posting lists of a transaction's items give the clusters that overlap it. As in MaxScore retrieval, the longest
lists can be skipped. A cluster that appears only in `k` skipped lists has an overlap of at most `k`, so it can win only
if it beats a new cluster with that overlap. Such clusters are cached in a *shortlist* for each transaction length and
each `k`, and lists are skipped when the shortlist is short. For `k` = 0 it has the clusters that can win with no
overlap. A shortlist is built once the scans that it would have saved approach its cost, and is then updated from a log
of changed clusters. In late passes that log is so short that its clusters are the only candidates.
"""

from typing import NamedTuple

from bigtx.cluster.clope._index_kernels import (
    LENGTH,
    NEW_CLUSTER,
    NONE,
    SIZE,
    InvertedIndex,
    get_postings,
    prefetch_postings,
    update_cluster,
)
from bigtx.cluster.clope._kernels import (
    SearchState,
    add_candidates,
    compute_cluster_profit,
    compute_join_gain,
    compute_stay_gain,
    select_best_candidate,
)
from bigtx.utils.intrinsics import count_set_bits
from bigtx.utils.jit import Array, inline_kernel, kernel, uint64

MAX_SKIPPED_LISTS = 24  # bounds the number of shortlists for each transaction length
MIN_SKIPPED_LENGTH = 32  # postings; scanning a list up to this length costs less than maintaining a shortlist
MIN_CLUSTERS_PER_CHANGE = 24  # from this ratio of clusters to unseen log entries, only the log supplies candidates
# The fields of a shortlist. VERSION is 1 + the length of the log at its last update, or 0 if it is not built.
# SCAN_COST counts the postings that it could have saved.
HEAD, NODE_COUNT, VERSION, SCAN_COST = 0, 1, 2, 3
CLUSTER, NEXT = 0, 1  # columns of `SequentialState.nodes`
CLUSTER_COUNT, LOG_LENGTH, USED_NODES = 0, 1, 2  # elements of `SequentialState.counters`


class SequentialState(NamedTuple):
    shortlists: Array  # int64 (distinct lengths, MAX_SKIPPED_LISTS + 1, 4): the headers of linked lists
    nodes: Array  # int32 (capacity, 2): the nodes of those lists; node 0 terminates a list
    change_log: Array  # int32 (capacity,): two clusters for each move of the previous pass, and then of this one
    log_positions: Array  # int64 (transactions,): the length of the log at the transaction's last visit, or NONE
    counters: Array  # int64 (3,)
    signatures: Array  # uint64 (cluster capacity,): bit `item % 64` is set if the cluster has or had the item
    longest_items: Array  # int32 (MAX_SKIPPED_LISTS + 1,): one transaction's items, by descending list length


@inline_kernel
def _can_beat_new_cluster(index: InvertedIndex, search: SearchState, cluster: int, length: int, overlap: int) -> bool:
    return bool(
        index.cluster_stats[cluster, SIZE] > 0
        and compute_join_gain(index, search, cluster, length, overlap)
        >= compute_cluster_profit(search, 1, length, length)
    )


@inline_kernel
def _update_shortlist(
    index: InvertedIndex, search: SearchState, state: SequentialState, shortlist: Array, length: int, overlap: int
) -> None:
    """Add the qualifying clusters that changed since the last update, or rebuild `shortlist` if that is cheaper."""
    shortlists, nodes, counters = state.shortlists, state.nodes, state.counters
    if counters[USED_NODES] + counters[CLUSTER_COUNT] >= len(nodes):  # the nodes could run out, so discard all lists
        for row in range(shortlists.shape[0]):
            for column in range(shortlists.shape[1]):
                shortlists[row, column, VERSION] = 0
                shortlists[row, column, SCAN_COST] = 0
        counters[USED_NODES] = 0
    pending_count = counters[LOG_LENGTH] + 1 - shortlist[VERSION]
    should_rebuild = shortlist[VERSION] == 0 or pending_count > counters[CLUSTER_COUNT]
    if should_rebuild:
        shortlist[HEAD] = 0
        shortlist[NODE_COUNT] = 0
    for position in range(counters[CLUSTER_COUNT] if should_rebuild else pending_count):
        cluster = position if should_rebuild else state.change_log[shortlist[VERSION] - 1 + position]
        if _can_beat_new_cluster(index, search, cluster, length, overlap):
            counters[USED_NODES] += 1
            nodes[counters[USED_NODES], CLUSTER] = cluster
            nodes[counters[USED_NODES], NEXT] = shortlist[HEAD]
            shortlist[HEAD] = counters[USED_NODES]
            shortlist[NODE_COUNT] += 1
    shortlist[VERSION] = counters[LOG_LENGTH] + 1


@inline_kernel
def _add_shortlist_candidates(
    index: InvertedIndex, search: SearchState, nodes: Array, shortlist: Array, length: int, overlap: int
) -> int:
    """List the clusters of `shortlist`, and return their number. Unlink duplicates and those that no longer qualify."""
    candidate_count = 0
    previous_node, node = 0, shortlist[HEAD]
    while node:
        cluster, next_node = int(nodes[node, CLUSTER]), nodes[node, NEXT]
        if not search.marks[cluster] and _can_beat_new_cluster(index, search, cluster, length, overlap):
            search.marks[cluster] = 1
            search.candidates[candidate_count] = cluster
            candidate_count += 1
            previous_node = node
        elif previous_node:
            nodes[previous_node, NEXT] = next_node
        else:
            shortlist[HEAD] = next_node
        node = next_node
    shortlist[NODE_COUNT] = candidate_count
    return candidate_count


@inline_kernel
def _choose_skip_count(
    index: InvertedIndex, search: SearchState, state: SequentialState, items: Array, shortlists: Array
) -> int:
    """Fill `state.longest_items`, and return how many of their posting lists it is cheapest to skip."""
    longest_items = state.longest_items
    long_count = 0
    for item in items:  # an insertion sort
        if index.lists[item, LENGTH] > MIN_SKIPPED_LENGTH:
            position = long_count
            while position and index.lists[longest_items[position - 1], LENGTH] < index.lists[item, LENGTH]:
                longest_items[position] = longest_items[position - 1]
                position -= 1
            longest_items[position] = item
            long_count = min(long_count + 1, MAX_SKIPPED_LISTS)
    best_count, best_saving = 0, 0
    skipped_postings = 0
    for skip_count in range(1, long_count + 1):
        shortlist = shortlists[skip_count]
        list_length = index.lists[longest_items[skip_count - 1], LENGTH]
        shortlist[SCAN_COST] += list_length
        skipped_postings += list_length
        if shortlist[VERSION] or 8 * shortlist[SCAN_COST] > state.counters[CLUSTER_COUNT]:
            _update_shortlist(index, search, state, shortlist, len(items), skip_count)
            saving = skipped_postings - 2 * shortlist[NODE_COUNT]
            if saving < best_saving:
                break
            best_count, best_saving = skip_count, saving
    return best_count


@inline_kernel
def _compute_signature(items: Array) -> uint64:
    signature = uint64(0)
    for item in items:
        signature |= uint64(1) << uint64(item & 63)
    return signature


@kernel
def fill_cluster_signatures(index: InvertedIndex, signatures: Array) -> None:
    """Fill `SequentialState.signatures`, which starts as zeros."""
    for item in range(len(index.lists)):
        for posting in get_postings(index, item):
            signatures[posting >> 32] |= uint64(1) << uint64(item & 63)


@inline_kernel
def _prune_by_gain_bound(
    index: InvertedIndex,
    search: SearchState,
    signatures: Array,
    length: int,
    unscanned: Array,
    min_gain: float,
    shortlisted_count: int,
    candidate_count: int,
) -> int:
    """Drop the candidates that cannot reach `min_gain` with every `unscanned` item that their signatures allow.

    Only the first `shortlisted_count` can win with an overlap of `len(unscanned)` or less. Return the new count.
    """
    query = _compute_signature(unscanned)
    collision_count = len(unscanned) - count_set_bits(query)
    kept_count = 0
    for position in range(candidate_count):
        cluster = search.candidates[position]
        max_overlap = (
            search.marks[uint64(cluster)] - 1 + count_set_bits(signatures[uint64(cluster)] & query) + collision_count
        )
        is_eligible = max_overlap > len(unscanned) or position < shortlisted_count
        if is_eligible and compute_join_gain(index, search, int(cluster), length, max_overlap) >= min_gain:
            search.candidates[kept_count] = cluster
            kept_count += 1
        else:
            search.marks[uint64(cluster)] = 0
    return kept_count


@inline_kernel
def _add_changed_candidates(search: SearchState, changed_clusters: Array, current: int) -> int:
    """List `changed_clusters` and return their distinct number, or return NONE if `current` is among them.

    `current` was the best at the transaction's last visit, so only a cluster that has changed can be better now.
    """
    for cluster in changed_clusters:
        if cluster == current:
            return NONE
    candidate_count = 0
    for cluster in changed_clusters:
        search.candidates[uint64(candidate_count)] = cluster
        candidate_count += search.marks[uint64(cluster)] == 0
        search.marks[uint64(cluster)] = 1
    return candidate_count


@inline_kernel
def _find_exact_best_cluster(
    index: InvertedIndex,
    search: SearchState,
    state: SequentialState,
    items: Array,
    current: int,
    shortlists: Array,
    log_position: int,
) -> int:
    length = len(items)
    log_length = state.counters[LOG_LENGTH]
    unscanned = items
    shortlisted_count = NONE
    if log_position != NONE and (log_length - log_position) * MIN_CLUSTERS_PER_CHANGE <= state.counters[CLUSTER_COUNT]:
        shortlisted_count = _add_changed_candidates(search, state.change_log[log_position:log_length], current)
    candidate_count = shortlisted_count
    if shortlisted_count == NONE:
        skip_count = _choose_skip_count(index, search, state, items, shortlists)
        shortlist = shortlists[skip_count]
        _update_shortlist(index, search, state, shortlist, length, skip_count)
        shortlisted_count = _add_shortlist_candidates(index, search, state.nodes, shortlist, length, skip_count)
        candidate_count = shortlisted_count
        unscanned = state.longest_items[:skip_count]
        for item in items:
            should_scan = True
            for skipped_item in unscanned:
                should_scan &= skipped_item != item
            if should_scan:
                candidate_count = add_candidates(search, get_postings(index, item), current, candidate_count, 1)
    stay_gain = compute_stay_gain(index, search, length, current, unscanned)
    min_gain = max(stay_gain, compute_cluster_profit(search, 1, length, length))
    candidate_count = _prune_by_gain_bound(
        index, search, state.signatures, length, unscanned, min_gain, shortlisted_count, candidate_count
    )
    return select_best_candidate(index, search, length, current, stay_gain, candidate_count, unscanned)


@kernel
def move_sequentially(
    index: InvertedIndex,
    search: SearchState,
    state: SequentialState,
    offsets: Array,
    items: Array,
    length_ranks: Array,
    labels: Array,
) -> None:
    """Move each transaction in order to its best cluster, updating `index` and `labels`, int32 (transactions,).

    `length_ranks` is int64 (transactions,): the row of `state.shortlists` for the transaction's length.
    """
    counters = state.counters
    for row in range(len(labels)):
        prefetch_postings(index, items, offsets[row], offsets[row + 1])
        transaction = items[offsets[row] : offsets[row + 1]]
        log_position = state.log_positions[row]
        state.log_positions[row] = counters[LOG_LENGTH]
        if not len(transaction):
            continue
        source = int(labels[row])
        shortlists = state.shortlists[length_ranks[row]]
        target = _find_exact_best_cluster(index, search, state, transaction, source, shortlists, log_position)
        if target == NEW_CLUSTER:
            target = counters[CLUSTER_COUNT]
            counters[CLUSTER_COUNT] += 1
        if target != source:
            update_cluster(index, transaction, source, -1)
            update_cluster(index, transaction, target, 1)
            labels[row] = target
            state.signatures[target] |= _compute_signature(transaction)
            state.change_log[counters[LOG_LENGTH]] = target
            state.change_log[counters[LOG_LENGTH] + 1] = max(source, 0)
            counters[LOG_LENGTH] += 2
