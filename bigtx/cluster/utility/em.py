"""The default algorithm: leave-one-out hard EM for a mixture of multinomials, alternating with Ward merges.

Agglomeration of single transactions by affinity, as in the paper, ends in one giant cluster or in many tiny ones,
because a broad cluster overlaps every other. Here the E-step scores by lift, under which a cluster as broad as the
whole data attracts no row, and Ward's criterion merges small clusters first.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from bigtx.cluster.utility.model import MergeHistory, UtilityMatrix, build_score_table, find_best_clusters, score_lifts
from bigtx.results.assignments import count_labels
from bigtx.utils.arrays import expand_row_indices
from bigtx.utils.jit import Array

DEFAULT_MAX_CLUSTERS = 30
SEEDING_ROUNDS = 12
MAX_ITERATIONS = 10  # before the first merge and after the last
MAX_ITERATIONS_BETWEEN_MERGES = 3
TOLERANCE = 0.005  # EM has converged when at most this fraction of the labels changes
MAX_REMOVED_FRACTION = 1 / 4  # of the clusters, in one round of merges or one iteration
MERGE_COSINE = 0.55  # clusters with no common item reach 0.5; two halves of a planted cluster reach 0.6 to 0.9


class TrainingData(NamedTuple):
    """A CSR matrix of weights. They are whole numbers, so that subtracting a row from its cluster is exact."""

    offsets: Array  # int64 (rows + 1,)
    items: Array  # int32 (entries,)
    weights: Array  # float64 (entries,)
    rows: Array  # int64 (entries,)
    row_totals: Array  # float64 (rows,)
    shares: Array  # float32 (entries,), the weights divided by their row's total
    item_count: int

    @classmethod
    def from_matrix(cls, matrix: UtilityMatrix, item_count: int) -> Self:
        rows = expand_row_indices(matrix.offsets)
        weights = matrix.utilities.astype(float)
        row_totals = matrix.sum_rows().astype(float)
        shares = (weights / row_totals[rows]).astype(np.float32)
        return cls(matrix.offsets, matrix.items.astype(np.int32), weights, rows, row_totals, shares, item_count)


def fit_clusters(data: TrainingData, target_count: int | None, min_size: int, seed: int) -> tuple[Array, MergeHistory]:
    """Start with too many clusters, and merge them down. Return each row's cluster or -1, and the merges.

    A cluster needs `min_size` members, unless fewer than `target_count` clusters would remain.
    """
    seed_count = max(target_count or 1, min(get_max_seed_count(target_count), len(data.row_totals) // min_size))
    labels = _initialize_labels(data, seed_count, seed)
    labels = _run_em(data, labels, MAX_ITERATIONS, target_count, min_size)
    first_ids, second_ids, affinities = [], [], []
    while True:
        weights = _run_m_step(data, labels)
        pairs = _select_merge_pairs(weights, target_count)
        if not pairs:
            break
        cluster_count = weights.shape[1]
        cluster_ids = np.unique(labels, return_index=True)[1][-cluster_count:]  # the first member; skips label -1
        shares = weights / weights.sum(axis=0)
        label_mapping = np.append(np.arange(cluster_count), -1)
        for target, source in pairs:
            label_mapping[source] = target
            first_ids.append(min(cluster_ids[target], cluster_ids[source]))
            second_ids.append(max(cluster_ids[target], cluster_ids[source]))
            affinities.append(np.minimum(shares[:, target], shares[:, source]).sum())
        labels = compact_labels(label_mapping[labels])
        labels = _run_em(data, labels, MAX_ITERATIONS_BETWEEN_MERGES, target_count, min_size)
    labels = _run_em(data, labels, MAX_ITERATIONS, target_count, min_size)
    return labels, MergeHistory(np.array(first_ids, int), np.array(second_ids, int), np.array(affinities, float))


def _run_em(data: TrainingData, labels: Array, max_iterations: int, target_count: int | None, min_size: int) -> Array:
    """Return the labels after hard EM. Each iteration first removes some of the clusters below `min_size`."""
    for _ in range(max_iterations):
        max_removed = math.ceil(MAX_REMOVED_FRACTION * (labels.max() + 1))
        small_clusters = find_small_clusters(count_labels(labels), target_count, min_size)[:max_removed]
        previous_labels = remove_clusters(labels, small_clusters)
        weights = _run_m_step(data, previous_labels)
        new_labels = _run_e_step(data, previous_labels, weights, leave_one_out=min_size > 1)
        compacted_labels = compact_labels(new_labels)
        if compacted_labels.max() + 1 < min(target_count or 0, weights.shape[1]):
            break  # this step emptied a cluster that `target_count` requires
        labels = compacted_labels
        if not len(small_clusters) and np.mean(new_labels != previous_labels) <= TOLERANCE:
            break
    return labels


def _run_m_step(data: TrainingData, labels: Array) -> Array:
    """Return the summed weights, of shape (items, clusters)."""
    column_count = labels.max() + 2  # the last column collects label -1
    cells = data.items * np.int64(column_count) + (labels % column_count)[data.rows]
    sums = np.bincount(cells, data.weights, data.item_count * column_count)
    return sums.reshape(-1, column_count)[:, :-1].astype(float)


def _run_e_step(data: TrainingData, labels: Array, weights: Array, leave_one_out: bool) -> Array:
    overrides = None
    if leave_one_out and weights.size:
        overrides = (labels, _compute_leave_one_out_scores(data, labels, weights))
    return find_best_clusters(data.offsets, data.items, data.shares, build_score_table(weights), overrides)[0]


def _compute_leave_one_out_scores(data: TrainingData, labels: Array, weights: Array) -> Array:
    """Score each row in its own cluster without its own weights, which would otherwise keep it there."""
    remaining_weights = np.maximum(weights[data.items, labels[data.rows]] - data.weights, 0)
    scales = weights.sum() / np.maximum(weights.sum(axis=0)[labels] - data.row_totals, 1)
    lifts = remaining_weights / np.maximum(weights.sum(axis=1), 1)[data.items] * scales[data.rows]
    return np.bincount(data.rows, data.shares * score_lifts(lifts), len(labels))


def get_max_seed_count(target_count: int | None) -> int:
    """With twice as many initial clusters as final ones, the result depends little on the initialization."""
    return 2 * max(target_count or 0, DEFAULT_MAX_CLUSTERS)


def _initialize_labels(data: TrainingData, cluster_count: int, seed: int) -> Array:
    """Draw seed rows by weighted k-means++ in batches, and label each row with its most similar seed.

    The similarity is the Bhattacharyya coefficient of the shares.
    """
    rng = np.random.default_rng(seed)
    row_count = len(data.row_totals)
    sqrt_shares = np.sqrt(data.shares)
    labels = np.full(row_count, -1)
    max_similarities = np.zeros(row_count)
    drawn_count = 0
    for _ in range(2 * SEEDING_ROUNDS):  # the extra rounds replace duplicate seeds
        distances = np.maximum(1 - 1e-4 - max_similarities, 0)
        priorities = data.row_totals * distances**2 / rng.exponential(size=row_count)  # sampling without replacement
        batch_size = min(cluster_count - compact_labels(labels).max() - 1, math.ceil(cluster_count / SEEDING_ROUNDS))
        seed_rows = np.argsort(-priorities, kind="stable")[: min(batch_size, np.count_nonzero(priorities))]
        if not len(seed_rows):
            break
        seed_table = np.zeros((data.item_count, len(seed_rows)), np.float32)
        for column, row in enumerate(seed_rows):
            entries = slice(data.offsets[row], data.offsets[row + 1])
            seed_table[data.items[entries], column] = sqrt_shares[entries]
        nearest_seeds, similarities = find_best_clusters(data.offsets, data.items, sqrt_shares, seed_table)
        labels = np.where(similarities > max_similarities, drawn_count + nearest_seeds, labels)
        max_similarities = np.maximum(similarities, max_similarities)
        drawn_count += len(seed_rows)
    return compact_labels(labels)


def _select_merge_pairs(weights: Array, target_count: int | None) -> list[tuple[int, int]]:
    """Return disjoint pairs to merge: by Ward's criterion while there are too many clusters, and then by cosine.

    Both use the square roots of the shares (the Hellinger distance), so that no single item dominates.
    """
    cluster_count = weights.shape[1]
    excess_count = cluster_count - (target_count or DEFAULT_MAX_CLUSTERS)
    if cluster_count < 2 or (target_count and excess_count <= 0):
        return []
    totals = weights.sum(axis=0)
    sqrt_shares = np.sqrt(weights / totals)
    left, right = np.triu_indices(cluster_count, 1)
    if excess_count > 0:
        squared_distances = 1 - (sqrt_shares.T @ sqrt_shares)[left, right].round(9)
        ward_costs = squared_distances * totals[left] * totals[right] / (totals[left] + totals[right])
        order = np.argsort(ward_costs, kind="stable")
        max_pairs = min(excess_count, math.ceil(MAX_REMOVED_FRACTION * cluster_count))
    else:
        sqrt_shares -= np.sqrt(weights.sum(axis=1, keepdims=True) / totals.sum())  # center on the overall distribution
        products = (sqrt_shares.T @ sqrt_shares).round(9) + 1e-9
        cosines = products[left, right] / np.sqrt(products[left, left] * products[right, right])
        order = np.argsort(-cosines, kind="stable")[: np.count_nonzero(cosines > MERGE_COSINE)]
        max_pairs = cluster_count
    pairs: list[tuple[int, int]] = []
    matched_clusters: set[int] = set()
    for pair in zip(left[order].tolist(), right[order].tolist(), strict=True):
        if matched_clusters.isdisjoint(pair):
            pairs.append(pair)
            matched_clusters.update(pair)
        if len(pairs) == max_pairs:
            break
    return pairs


def find_small_clusters(sizes: Array, target_count: int | None, min_size: int) -> Array:
    """Return the clusters below `min_size`, smallest first, but leave at least `target_count` others."""
    candidates = np.argsort(sizes, kind="stable")[: max(0, len(sizes) - (target_count or 0))]
    return candidates[sizes[candidates] < min_size]


def remove_clusters(labels: Array, clusters: Array) -> Array:
    """Give the members of `clusters` the label -1, and renumber the other clusters."""
    return compact_labels(np.where(np.isin(labels, clusters), -1, labels))


def compact_labels(labels: Array) -> Array:
    """Renumber the non-empty clusters consecutively from 0."""
    return np.append(np.cumsum(count_labels(labels) > 0) - 1, -1)[labels]
