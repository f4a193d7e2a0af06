"""The paper's algorithm: agglomerative clustering by affinity, after which clusters of low utility are dropped.

The merge loop is `_kernels.merge_best_pairs`.
"""

import math

import numpy as np

from bigtx.cluster.utility import _kernels
from bigtx.cluster.utility._kernels import BLOCK_SIZE, LOW_32_BITS, TOLERANCE, MergeState
from bigtx.cluster.utility.model import (
    AffinityModel,
    MergeHistory,
    SampleClustering,
    Thresholds,
    UtilityMatrix,
    aggregate_by_cluster,
    sum_by_label,
)
from bigtx.options.methods import UtilityOptions
from bigtx.utils.arrays import compute_offsets, expand_row_indices
from bigtx.utils.jit import Array

AFFINITY_GRID = (0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.35, 0.3, 0.25, 0.2, 0.175, 0.15, 0.125, 0.1, 0.08, 0.06, 0.04)
DEFAULT_MAX_CLUSTERS = 50  # when only one threshold is given
MAX_DENSE_ITEMS = 128
MIN_DENSE_FRACTION = 1 / 24  # an item in a larger fraction of the slots is faster as a dense row than as postings
COMPACTION_OCCUPANCY = 0.7  # the slots are compacted whenever only this fraction is occupied


def fit_agglomerative(sample: UtilityMatrix, options: UtilityOptions) -> SampleClustering:
    """Cluster `sample`, whose items are numbered consecutively from 0. A threshold that is "auto" is selected."""
    positive = sample.filter_positive()
    sales, returns = sample.sum_sales_and_returns()
    if options.min_affinity == "auto" and not options.clusters:
        merges = merge_transactions(*positive, min(AFFINITY_GRID))
        min_affinity = max(AFFINITY_GRID, key=lambda affinity: _compute_entropy(merges.truncate_below(affinity), sales))
        merges = merges.truncate_below(min_affinity)
    else:
        min_affinity = 0.0 if options.min_affinity == "auto" else float(options.min_affinity)
        merges = merge_transactions(*positive, min_affinity, options.clusters or 1)

    utilities = _sum_cluster_utilities(merges, sales)
    ranked_ids = np.argsort(-utilities, kind="stable")[: np.count_nonzero(utilities)]
    ratios = utilities[ranked_ids] / max(1, utilities.max())
    if options.min_utility_ratio == "auto":
        kept_ids = ranked_ids[: options.clusters or _choose_cluster_count(ranked_ids, merges)]
        min_ratio = float(ratios[len(kept_ids) - 1]) if 0 < len(kept_ids) < len(ranked_ids) else 0.0
    else:
        min_ratio = float(options.min_utility_ratio)
        kept_ids = ranked_ids[ratios >= min_ratio * (1 - TOLERANCE)]

    label_by_id = np.full(len(sales), -1, np.int32)
    label_by_id[kept_ids] = np.arange(len(kept_ids))
    labels = label_by_id[merges.compute_cluster_ids(len(sales))]
    model = AffinityModel(aggregate_by_cluster(positive, labels), min_affinity)
    return SampleClustering(
        model,
        items=np.arange(sample.items.max() + 1),
        postings=model.postings,
        nearest_clusters=np.where(sales > 0, labels, model.assign_rows(sample, sales, returns)),
        large_order_thresholds=np.full(len(kept_ids) + 1, np.inf),
        merges=merges,
        thresholds=Thresholds(min_affinity, min_ratio, len(ranked_ids) - len(kept_ids)),
    )


def _sum_cluster_utilities(merges: MergeHistory, sales: Array) -> Array:
    """Return each cluster's positive utility, indexed by cluster id."""
    return sum_by_label(merges.compute_cluster_ids(len(sales)), sales, len(sales))[:-1]


def _compute_entropy(merges: MergeHistory, sales: Array) -> float:
    """Return the top clusters' terms of the utility's entropy, which is maximal when they divide all of it evenly."""
    utilities = _sum_cluster_utilities(merges, sales)
    cluster_count = min(DEFAULT_MAX_CLUSTERS, math.ceil(math.sqrt(len(sales) / 2)))
    shares = np.sort(utilities)[::-1][:cluster_count] / max(1, utilities.sum())
    return float(-(shares * np.log(np.maximum(shares, 1e-300))).sum())


def _choose_cluster_count(ranked_ids: Array, merges: MergeHistory) -> int:
    """Keep the top clusters up to the last one that is not a singleton, or all of them if all are singletons."""
    merged_ranks = np.flatnonzero(np.isin(ranked_ids[:DEFAULT_MAX_CLUSTERS], merges.first))
    return int(merged_ranks[-1]) + 1 if len(merged_ranks) else DEFAULT_MAX_CLUSTERS


def merge_transactions(
    offsets: Array, items: Array, utilities: Array, min_affinity: float, min_clusters: int = 1
) -> MergeHistory:
    """Merge the pair of maximum affinity until none reaches `min_affinity`, or `min_clusters` remain.

    The input is a CSR matrix of positive utilities. Empty rows are ignored.
    """
    rows = np.flatnonzero(np.diff(offsets))
    max_merges = max(0, len(rows) - min_clusters)
    pair_keys, affinities = np.empty(max_merges, np.int64), np.empty(max_merges)
    if max_merges:
        state = _build_state(rows, np.unique(offsets), items, utilities)
        _kernels.initialize_neighbors(state, min_affinity)
    merge_count = 0
    while merge_count < max_merges:
        batch_size = max(BLOCK_SIZE, int(len(state.clusters) * (1 - COMPACTION_OCCUPANCY)))
        batch = slice(merge_count, min(max_merges, merge_count + batch_size))
        merge_count += _kernels.merge_best_pairs(state, min_affinity, pair_keys[batch], affinities[batch])
        if merge_count < batch.stop:
            break
        state = _compact_state(state)
    pair_keys = pair_keys[:merge_count]
    return MergeHistory(pair_keys >> 32, pair_keys & LOW_32_BITS, affinities[:merge_count])


def _build_state(cluster_ids: Array, offsets: Array, items: Array, utilities: Array) -> MergeState:
    """Put each row, none of which is empty, into a slot of its own."""
    slot_count = len(cluster_ids)
    slots = expand_row_indices(offsets)
    _, items, frequencies = np.unique(items, return_inverse=True, return_counts=True)
    frequency_order = np.argsort(-frequencies, kind="stable")
    items = np.argsort(frequency_order)[items]
    frequencies = frequencies[frequency_order]

    clusters = np.zeros((slot_count, _kernels.CLUSTER_FIELD_COUNT), np.int64)
    clusters[:, _kernels.CLUSTER_ID] = cluster_ids
    clusters[:, _kernels.TOTAL_UTILITY] = np.add.reduceat(utilities, offsets[:-1])
    clusters[:, _kernels.FIRST_ENTRY] = offsets[:-1]
    clusters[:, _kernels.ITEM_COUNT] = np.diff(offsets)

    posting_entries = np.argsort(items, kind="stable").astype(np.int32)
    posting_offsets = compute_offsets(frequencies)
    entries = np.empty((len(items), _kernels.ENTRY_FIELD_COUNT), np.int64)
    entries[:, _kernels.ITEM] = items
    entries[:, _kernels.UTILITY] = utilities
    entries[:, _kernels.NEXT_ENTRY] = np.arange(len(items)) + 1
    entries[offsets[1:] - 1, _kernels.NEXT_ENTRY] = -1
    entries[posting_entries, _kernels.POSTING] = np.arange(len(items))

    shares = (utilities / clusters[slots, _kernels.TOTAL_UTILITY]).astype(np.float32)
    dense_item_count = int(np.count_nonzero(frequencies[:MAX_DENSE_ITEMS] > MIN_DENSE_FRACTION * slot_count))
    is_dense = items < dense_item_count
    dense_shares = np.zeros((dense_item_count, slot_count), np.float32)
    dense_shares[items[is_dense], slots[is_dense]] = shares[is_dense]

    return MergeState(
        clusters=clusters,
        entries=entries,
        neighbor_affinities=np.zeros(slot_count),
        posting_ranges=np.stack([posting_offsets[:-1], posting_offsets[1:]], axis=1),
        posting_slots=slots[posting_entries].astype(np.int32),
        posting_entries=posting_entries,
        posting_shares=shares[posting_entries],
        dense_shares=dense_shares,
        entry_by_item=np.full(len(frequencies), -1),
        **_allocate_search_arrays(slot_count),
    )


def _compact_state(state: MergeState) -> MergeState:
    """Remove the empty slots, which every search would otherwise scan."""
    is_occupied = state.clusters[:, _kernels.TOTAL_UTILITY] > 0
    new_slots = np.append(np.where(is_occupied, np.cumsum(is_occupied) - 1, -1), -1)  # the last maps -1 to itself
    clusters = state.clusters[is_occupied]
    clusters[:, _kernels.NEIGHBOR] = new_slots[clusters[:, _kernels.NEIGHBOR]]
    compacted = state._replace(
        clusters=clusters,
        neighbor_affinities=state.neighbor_affinities[is_occupied],
        posting_slots=new_slots[state.posting_slots].astype(np.int32),
        dense_shares=np.ascontiguousarray(state.dense_shares[:, is_occupied]),
        **_allocate_search_arrays(len(clusters)),
    )
    _kernels.build_tournament_tree(compacted)
    return compacted


def _allocate_search_arrays(slot_count: int) -> dict[str, Array]:
    estimates = np.zeros(slot_count, np.float32)
    return {
        "tournament_tree": np.concatenate([np.zeros(slot_count, np.int64), np.arange(slot_count)]),
        "estimates": estimates,
        "estimate_bits": estimates.view(np.int32),
        "block_maximums": np.zeros(math.ceil(slot_count / BLOCK_SIZE), np.int32),
    }
