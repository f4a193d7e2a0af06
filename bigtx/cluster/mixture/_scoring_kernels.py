"""Kernels that find the clusters under which a transaction has the highest likelihood.

With m_i a cluster's weight in item i, M its total weight, and a·q_i the Dirichlet prior, a transaction of L items
scores L·log(a / (M + a)) + Σ log(1 + m_i / (a·q_i)). The sum has terms for shared items only, so short posting lists
are scanned, and yield the candidate clusters. An item that is in many clusters is *hot*: its terms lie in a dense row,
which is added to all clusters at once or, among very many clusters, is looked up for the candidates alone. For leave-
one-out, a transaction's own weight is subtracted from its clusters. Scores are relative to the *background*: a cluster
of average weight with the overall item frequencies.

`slots`, `clusters` and `scores` are as in `_kernels`. The helpers take one transaction's row of each.
"""

import math
from typing import NamedTuple

import numpy as np

from bigtx.cluster.mixture._kernels import CLUSTER, NO_CLUSTER, WEIGHT
from bigtx.utils.intrinsics import prefetch_row
from bigtx.utils.jit import Array, inline_kernel, kernel, uint64

# These five limits approximate the ranking, so they can change a result.
FULL_SCAN_MAX_CLUSTERS = 1024  # up to this many, a transaction with a hot item is scored against all clusters
FALLBACK_SCAN_MAX_CLUSTERS = 4096  # the same, if no short posting list yields a candidate
MAX_SCANNED_POSTINGS = 128  # a longer posting list makes its item hot
MAX_CANDIDATES = 64  # bounds the look-ups for each hot item
LOG_TABLE_SHIFT = 14  # the low bits of a float32 that the table of logarithms ignores

FLOAT_ONE_BITS = 0x3F800000
LOWEST_SCORE = np.float32(-3e38)
NOT_FOUND = -1
FIRST_POSTING, DENSE_ROW, ITEM_COUNT = range(3)  # the columns of `MixtureModel.item_table`
DENSE_TERMS, DENSE_WEIGHTS = range(2)  # the first axis of `MixtureModel.dense_tables`
BLOCK_SIZE = 64  # clusters whose maximum score is found at once, with vector instructions
PREFETCH_DISTANCE = 12  # in entries; about the latency of main memory


class MixtureModel(NamedTuple):
    """A mixture of multinomials, stored as sparse item-by-cluster weights and a prior."""

    item_table: Array  # int32 (items + 1, 3); DENSE_ROW may be NOT_FOUND; the last row ends the last posting list
    clusters: Array  # int32 (postings,): ascending within an item's list
    weights: Array  # float32 (postings,): m_i
    member_counts: Array  # int32 (postings,): the cluster's members that have the item
    dense_tables: Array  # float32 (2, dense rows, clusters)
    cluster_weights: Array  # float64 (clusters,): M
    log_prior_shares: Array  # float32 (clusters,): log(a / (M + a))
    intercepts: Array  # float32 (clusters,): added to each score
    prior_scale: float  # a, divided by the normalizer of q
    prior_strength: float  # a
    prior_flattening: float  # q_i is proportional to (count_i + ½) ** (1 - prior_flattening)
    background_weight: float  # the background's weight in an item, per transaction that has the item
    background_log_prior_share: float


class LookupTables(NamedTuple):
    logarithms: Array  # float32, indexed by the leading bits of a float32 >= 1
    count_powers: Array  # float64, indexed by a small count: (count + ½) ** (prior_flattening - 1)


class Workspace(NamedTuple):
    sums: Array  # float32 (clusters,): all 0 between transactions
    candidates: Array  # int32 (clusters + 1,)
    inverse_priors: Array  # float32 (longest transaction,): 1 / (a·q_i) for the items of the current transaction


@inline_kernel
def _compute_term(logarithms: Array, weight: float | np.float32, inverse_prior: np.float32) -> np.float32:
    """Return log(1 + weight·inverse_prior) to within 0.001."""
    bits = np.float32(np.float32(1) + np.float32(weight) * np.float32(inverse_prior)).view(np.uint32)
    return np.float32(logarithms[uint64(bits - FLOAT_ONE_BITS) >> uint64(LOG_TABLE_SHIFT)] * np.float32(weight > 0))


@inline_kernel
def _compute_inverse_prior(model: MixtureModel, tables: LookupTables, item_count: int) -> np.float32:
    if item_count < len(tables.count_powers):
        power = tables.count_powers[uint64(item_count)]
    else:
        power = (item_count + 0.5) ** (model.prior_flattening - 1)
    return np.float32(power / model.prior_scale)


@inline_kernel
def _find_posting(model: MixtureModel, item: int, cluster: int) -> int:
    """Return the index of the posting, or NOT_FOUND, by branchless binary search."""
    index = int(model.item_table[uint64(item), FIRST_POSTING])
    end = int(model.item_table[uint64(item + 1), FIRST_POSTING])
    length = end - index
    while length > 1:
        half = length >> 1
        index += half if model.clusters[uint64(index + half - 1)] < cluster else 0
        length -= half
    return index if index < end and model.clusters[uint64(index)] == cluster else NOT_FOUND


@inline_kernel
def _get_weight(model: MixtureModel, item: int, cluster: int) -> np.float32:
    dense_row = model.item_table[uint64(item), DENSE_ROW]
    if dense_row != NOT_FOUND:
        return np.float32(model.dense_tables[DENSE_WEIGHTS, uint64(dense_row), uint64(cluster)])
    posting = _find_posting(model, item, cluster)
    return np.float32(0 if posting == NOT_FOUND else model.weights[uint64(posting)])


@kernel
def fill_member_counts(model: MixtureModel, items: Array, clusters: Array, member_counts: Array) -> None:
    """Look up pairs of `items` and `clusters`, both int32 (pairs,), into `member_counts`, int64 (pairs,)."""
    for pair in range(len(items)):
        posting = _find_posting(model, items[pair], clusters[pair])
        member_counts[pair] = 0 if posting == NOT_FOUND else model.member_counts[uint64(posting)]


@kernel
def fill_dense_tables(model: MixtureModel, tables: LookupTables, items: Array, dense_tables: Array) -> None:
    """Scatter the postings of `items`, int64 (dense rows,), into the model's `dense_tables`, which start as 0."""
    for row, item in enumerate(items):
        inverse_prior = _compute_inverse_prior(model, tables, model.item_table[item, ITEM_COUNT])
        for posting in range(model.item_table[item, FIRST_POSTING], model.item_table[item + 1, FIRST_POSTING]):
            cluster = uint64(model.clusters[posting])
            weight = model.weights[posting]
            dense_tables[DENSE_TERMS, row, cluster] = _compute_term(tables.logarithms, weight, inverse_prior)
            dense_tables[DENSE_WEIGHTS, row, cluster] = weight


@inline_kernel
def _is_hot(model: MixtureModel, item: int) -> bool:
    length = model.item_table[uint64(item + 1), FIRST_POSTING] - model.item_table[uint64(item), FIRST_POSTING]
    return bool((model.item_table[uint64(item), DENSE_ROW] != NOT_FOUND) | (length > MAX_SCANNED_POSTINGS))


@inline_kernel
def _scan_postings(
    model: MixtureModel, tables: LookupTables, workspace: Workspace, item: int, inverse_prior: np.float32,
    candidate_count: int,
) -> int:  # fmt: skip
    """Add an item's terms to the clusters in its posting list, which become candidates. Return the new count."""
    for posting in range(
        model.item_table[uint64(item), FIRST_POSTING], model.item_table[uint64(item + 1), FIRST_POSTING]
    ):
        cluster = uint64(model.clusters[uint64(posting)])
        workspace.candidates[uint64(candidate_count)] = cluster
        candidate_count += workspace.sums[cluster] == 0
        workspace.sums[cluster] += _compute_term(tables.logarithms, model.weights[uint64(posting)], inverse_prior)
    return candidate_count


@inline_kernel
def _score_leave_one_out(
    model: MixtureModel, tables: LookupTables, workspace: Workspace, items: Array, cluster: int, own_weight: int
) -> np.float32:
    """Return the score of `cluster` after subtracting `own_weight` from its weight in each of `items`."""
    cluster_weight = max(model.cluster_weights[uint64(cluster)] - float(own_weight) * len(items), 0.0)
    score = np.float32(len(items) * math.log(model.prior_strength / (cluster_weight + model.prior_strength)))
    for index in range(len(items)):
        weight = max(_get_weight(model, items[index], cluster) - np.float32(own_weight), np.float32(0))
        score += _compute_term(tables.logarithms, weight, workspace.inverse_priors[index])
    return np.float32(score + model.intercepts[uint64(cluster)])


@inline_kernel
def _insert_ranked(clusters: Array, scores: Array, cluster: int, score: np.float32) -> None:
    """Insert a cluster among the best so far. On a tie, the one inserted earlier ranks higher."""
    rank = len(scores) - 1
    if score > scores[rank]:
        while rank and score > scores[rank - 1]:
            clusters[rank] = clusters[rank - 1]
            scores[rank] = scores[rank - 1]
            rank -= 1
        clusters[rank] = cluster
        scores[rank] = score


@inline_kernel
def _contains_cluster(slots: Array, cluster: int) -> bool:
    is_present = False
    for slot in range(len(slots)):
        is_present |= (slots[slot, CLUSTER] == cluster) & (slots[slot, WEIGHT] > 0)
    return is_present


@inline_kernel
def _to_sort_key(score: np.float32) -> np.int32:
    """Return an integer that is ordered like the float. LLVM vectorizes a maximum of integers, but not of floats."""
    bits = np.float32(score).view(np.int32)
    return np.int32(bits ^ (bits >> 31) & 0x7FFFFFFF)


@inline_kernel
def _rank_all_clusters(
    model: MixtureModel, tables: LookupTables, workspace: Workspace, items: Array, slots: Array, clusters: Array,
    scores: Array,
) -> None:  # fmt: skip
    """Add the terms of the hot items, and rank every cluster that is not in `slots`."""
    sums = workspace.sums
    cluster_count = len(model.cluster_weights)
    length = np.float32(len(items))
    for index in range(len(items)):
        dense_row = model.item_table[uint64(items[index]), DENSE_ROW]
        if dense_row != NOT_FOUND:
            terms = model.dense_tables[DENSE_TERMS, uint64(dense_row)]
            for cluster in range(cluster_count):
                sums[cluster] += terms[cluster]
        elif _is_hot(model, items[index]):
            _scan_postings(model, tables, workspace, items[index], workspace.inverse_priors[index], 0)
    for cluster in range(cluster_count):
        sums[cluster] += model.intercepts[cluster] + length * model.log_prior_shares[cluster]
    for slot in range(len(slots)):
        if slots[slot, WEIGHT]:
            sums[uint64(slots[slot, CLUSTER])] = LOWEST_SCORE
    for start in range(0, cluster_count, BLOCK_SIZE):
        end = min(start + BLOCK_SIZE, cluster_count)
        max_key = _to_sort_key(LOWEST_SCORE)
        for cluster in range(start, end):
            max_key = max(max_key, _to_sort_key(sums[uint64(cluster)]))
        if max_key > _to_sort_key(scores[-1]):
            for cluster in range(start, end):
                _insert_ranked(clusters, scores, cluster, sums[uint64(cluster)])
    for cluster in range(cluster_count):
        sums[cluster] = 0


@inline_kernel
def _prune_candidates(workspace: Workspace, candidate_count: int) -> int:
    """Keep the candidates with at least half of the largest partial sum, and return their count."""
    max_sum = np.float32(0)
    for cluster in workspace.candidates[:candidate_count]:
        max_sum = max(max_sum, workspace.sums[uint64(cluster)])
    kept_count = 0
    for cluster in workspace.candidates[:candidate_count]:
        is_kept = 2 * workspace.sums[uint64(cluster)] >= max_sum
        workspace.candidates[uint64(kept_count)] = cluster
        workspace.sums[uint64(cluster)] *= is_kept
        kept_count += is_kept
    return kept_count


@inline_kernel
def _rank_candidates(
    model: MixtureModel, tables: LookupTables, workspace: Workspace, items: Array, slots: Array, candidate_count: int,
    clusters: Array, scores: Array,
) -> None:  # fmt: skip
    """Add the terms of the hot items to the candidates, and rank those that are not in `slots`."""
    sums = workspace.sums
    if candidate_count > MAX_CANDIDATES:  # most share one item by chance, and are not worth the look-ups
        candidate_count = _prune_candidates(workspace, candidate_count)
    for index in range(len(items)):
        if _is_hot(model, items[index]):
            dense_row = model.item_table[uint64(items[index]), DENSE_ROW]
            for cluster in workspace.candidates[:candidate_count]:
                if dense_row == NOT_FOUND:
                    weight = _get_weight(model, items[index], cluster)
                    sums[uint64(cluster)] += _compute_term(tables.logarithms, weight, workspace.inverse_priors[index])
                else:
                    sums[uint64(cluster)] += model.dense_tables[DENSE_TERMS, uint64(dense_row), uint64(cluster)]
    length = np.float32(len(items))
    for cluster in workspace.candidates[:candidate_count]:
        score = (
            sums[uint64(cluster)] + model.intercepts[uint64(cluster)] + length * model.log_prior_shares[uint64(cluster)]
        )
        if score > scores[-1] and not _contains_cluster(slots, cluster):
            _insert_ranked(clusters, scores, cluster, score)
        sums[uint64(cluster)] = 0


@inline_kernel
def _select_fallback_candidates(model: MixtureModel, workspace: Workspace, items: Array) -> int:
    """Take the first clusters of the shortest hot posting list as candidates, and return their count."""
    first_posting = 0
    min_length = len(model.clusters) + 1
    for item in items:
        start = int(model.item_table[uint64(item), FIRST_POSTING])
        length = model.item_table[uint64(item + 1), FIRST_POSTING] - start
        if _is_hot(model, item) and length < min_length:
            first_posting = start
            min_length = length
    candidate_count = min(min_length, MAX_CANDIDATES)
    for index in range(candidate_count):
        workspace.candidates[index] = model.clusters[first_posting + index]
    return candidate_count


@kernel
def fill_ranking(
    model: MixtureModel, tables: LookupTables, workspace: Workspace, offsets: Array, items: Array, slots: Array,
    row_mask: Array, assign_all: bool, clusters: Array, scores: Array,
) -> None:  # fmt: skip
    """Fill the rows of `clusters` and `scores` that `row_mask` selects. They start as NO_CLUSTER and LOWEST_SCORE.

    The weights in `slots` are left out of the model. With `assign_all`, a transaction that shares no item with any
    cluster is ranked too.

    offsets   int64 (transactions + 1,)
    items     int32 (entries,)
    row_mask  bool (transactions,)
    """
    cluster_count = len(model.cluster_weights)
    for row in range(len(row_mask)):
        start, end = offsets[row], offsets[row + 1]
        if not row_mask[row] or start == end:
            continue
        row_items = items[start:end]
        candidate_count = 0
        has_hot_item = False
        background_score = np.float32(len(row_items) * model.background_log_prior_share)
        for entry in range(start, end):
            prefetch_row(model.item_table, items[min(entry + 2 * PREFETCH_DISTANCE, len(items) - 1)])
            later_posting = model.item_table[
                uint64(items[min(entry + PREFETCH_DISTANCE, len(items) - 1)]), FIRST_POSTING
            ]
            prefetch_row(model.clusters, later_posting)
            prefetch_row(model.weights, later_posting)
            item = items[uint64(entry)]
            item_count = model.item_table[uint64(item), ITEM_COUNT]
            inverse_prior = _compute_inverse_prior(model, tables, item_count)
            workspace.inverse_priors[uint64(entry - start)] = inverse_prior
            background_score += _compute_term(tables.logarithms, item_count * model.background_weight, inverse_prior)
            if _is_hot(model, item):
                has_hot_item = True
            else:
                candidate_count = _scan_postings(model, tables, workspace, item, inverse_prior, candidate_count)

        for slot in range(slots.shape[1]):
            if slots[row, slot, WEIGHT]:
                cluster = slots[row, slot, CLUSTER]
                score = _score_leave_one_out(model, tables, workspace, row_items, cluster, slots[row, slot, WEIGHT])
                _insert_ranked(clusters[row], scores[row], cluster, score)

        if has_hot_item:
            max_clusters = FULL_SCAN_MAX_CLUSTERS if candidate_count else FALLBACK_SCAN_MAX_CLUSTERS
            needs_full_scan = cluster_count <= max_clusters or 8 * candidate_count > cluster_count
        else:
            needs_full_scan = assign_all and candidate_count == 0
        if needs_full_scan:
            _rank_all_clusters(model, tables, workspace, row_items, slots[row], clusters[row], scores[row])
        else:
            if has_hot_item and candidate_count == 0:
                candidate_count = _select_fallback_candidates(model, workspace, row_items)
            _rank_candidates(
                model, tables, workspace, row_items, slots[row], candidate_count, clusters[row], scores[row]
            )
        for rank in range(scores.shape[1]):
            scores[row, rank] -= background_score * np.float32(clusters[row, rank] != NO_CLUSTER)
