"""Kernels for the M-step, for responsibilities and for posteriors. The E-step's scoring is in `_scoring_kernels`.

Weights are integers, so no sum depends on the order of the transactions. These arrays recur:

    slots       int32 (transactions, slots, 2)   a CLUSTER and a WEIGHT. Slot 0 is the label; a weight of 0 is empty.
    statistics  int32 (transactions, 4)          RUNNER_UP, SCORE, MARGIN and LENGTH
    clusters    int32 (transactions, ranks)      the best clusters first, padded with NO_CLUSTER
    scores      float32 (transactions, ranks)    their log-likelihood ratios against the background
"""

import math
from typing import NamedTuple

from bigtx.utils.intrinsics import prefetch_row
from bigtx.utils.jit import Array, inline_kernel, kernel, uint64

NO_CLUSTER = -1
CLUSTER, WEIGHT = range(2)  # the last axis of `slots`
RUNNER_UP, SCORE, MARGIN, LENGTH = range(4)  # the columns of `statistics`
TOTAL_MEMBERS, TOTAL_ENTRIES, TOTAL_WEIGHT, TOTAL_SCORE, TOTAL_MARGIN = range(5)  # the columns of `totals`
ITEM_WEIGHT, ITEM_SUPPORT, ITEM_MEMBERS = range(3)  # the columns of `accumulators`
OTHER_CLUSTERS, BACKGROUND = -2, -1  # the last two columns of `posteriors`
PREFETCH_DISTANCE = 24  # in entries; about the latency of main memory
EPSILON = 1e-9


class ItemClusterCounts(NamedTuple):
    """The sufficient statistics of a range of items: a sparse item-by-cluster matrix, as one posting list per item."""

    lengths: Array  # int32 (items,): the length of each posting list
    clusters: Array  # int32 (postings,): ascending within a list
    weights: Array  # float32 (postings,): the sum of the responsibilities
    member_counts: Array  # int32 (postings,): the transactions with the item whose label is the cluster


@inline_kernel
def _sort_clusters(clusters: Array, count: int, accumulators: Array) -> None:
    """Sort `clusters[:count]` by insertion, or by a scan of `accumulators` if that is faster."""
    if count * count > 4 * len(accumulators):
        end = 0
        for cluster in range(len(accumulators)):
            clusters[uint64(end)] = cluster
            end += accumulators[cluster, ITEM_SUPPORT] > 0
        return
    for end in range(1, count):
        cluster = clusters[end]
        index = end
        while index and clusters[index - 1] > cluster:
            clusters[index] = clusters[index - 1]
            index -= 1
        clusters[index] = cluster


@kernel
def count_item_clusters(
    offsets: Array,
    rows: Array,
    slots: Array,
    min_support: int,
    accumulators: Array,
    touched_clusters: Array,
    out: ItemClusterCounts,
) -> int:
    """Sum the responsibilities by item and cluster into `out`, and return the number of postings.

    A posting to which fewer than `min_support` transactions contribute is dropped.

    offsets           int64 (items + 1,)     bounds of each item's transactions in `rows`
    rows              int32 (entries,)       indices into `slots`
    accumulators      int64 (clusters, 3)    workspace; all 0 before and after
    touched_clusters  int32 (clusters + 1,)  workspace
    """
    posting_count = 0
    for item in range(len(offsets) - 1):
        start = offsets[item]
        if offsets[item + 1] - start == min_support == 2 and slots.shape[1] == 1:  # half of the items of a large log
            prefetch_row(slots, rows[min(start + PREFETCH_DISTANCE, len(rows) - 1)])
            prefetch_row(slots, rows[min(start + PREFETCH_DISTANCE + 1, len(rows) - 1)])
            first = slots[uint64(rows[uint64(start)]), 0]
            second = slots[uint64(rows[uint64(start + 1)]), 0]
            out.clusters[uint64(posting_count)] = first[CLUSTER]
            out.weights[uint64(posting_count)] = first[WEIGHT] + second[WEIGHT]
            out.member_counts[uint64(posting_count)] = 2
            out.lengths[item] = (first[CLUSTER] == second[CLUSTER]) & (first[WEIGHT] > 0) & (second[WEIGHT] > 0)
            posting_count += out.lengths[item]
            continue
        touched_count = 0
        for entry in range(offsets[item], offsets[item + 1]):
            prefetch_row(slots, rows[min(entry + PREFETCH_DISTANCE, len(rows) - 1)])
            for slot in range(slots.shape[1]):
                cluster = slots[uint64(rows[uint64(entry)]), slot, CLUSTER]
                weight = slots[uint64(rows[uint64(entry)]), slot, WEIGHT]
                if weight:
                    touched_clusters[uint64(touched_count)] = cluster
                    touched_count += accumulators[uint64(cluster), ITEM_SUPPORT] == 0
                    accumulators[uint64(cluster), ITEM_WEIGHT] += weight
                    accumulators[uint64(cluster), ITEM_SUPPORT] += 1
                    accumulators[uint64(cluster), ITEM_MEMBERS] += slot == 0
        _sort_clusters(touched_clusters, touched_count, accumulators)
        first_posting = posting_count
        for cluster in touched_clusters[:touched_count]:
            sums = accumulators[uint64(cluster)]
            out.clusters[uint64(posting_count)] = cluster
            out.weights[uint64(posting_count)] = sums[ITEM_WEIGHT]
            out.member_counts[uint64(posting_count)] = sums[ITEM_MEMBERS]
            posting_count += sums[ITEM_SUPPORT] >= min_support
            sums[ITEM_WEIGHT] = sums[ITEM_SUPPORT] = sums[ITEM_MEMBERS] = 0
        out.lengths[item] = posting_count - first_posting
    return posting_count


@kernel
def apply_softmax(
    clusters: Array, scores: Array, temperatures: Array, weights: Array, min_score: float, slots: Array
) -> None:
    """Divide each transaction's weight among its best clusters, by the softmax of `scores / temperatures`.

    `slots` starts as 0, and stays so for a transaction whose best score does not exceed `min_score`.

    temperatures  float64 (transactions,)
    weights       int32 (transactions,)
    """
    for row in range(len(weights)):
        if clusters[row, 0] == NO_CLUSTER or scores[row, 0] <= min_score:
            continue
        total = 0.0
        for slot in range(slots.shape[1]):
            total += math.exp((scores[row, slot] - scores[row, 0]) / temperatures[row])
        for slot in range(slots.shape[1]):
            odds = math.exp((scores[row, slot] - scores[row, 0]) / temperatures[row])
            slots[row, slot, CLUSTER] = max(clusters[row, slot], 0)  # even an empty slot is used as an index
            slots[row, slot, WEIGHT] = max(int(weights[row] * odds / total + 0.5), int(slot == 0))


@kernel
def sum_by_cluster(slots: Array, statistics: Array, totals: Array) -> None:
    """Add the transactions to `totals`, int64 (clusters, 5). Only TOTAL_WEIGHT includes the slots after the first."""
    for row in range(len(slots)):
        for slot in range(slots.shape[1]):
            weight = int(slots[row, slot, WEIGHT]) * statistics[row, LENGTH]
            totals[uint64(slots[row, slot, CLUSTER]), TOTAL_WEIGHT] += weight
        if slots[row, 0, WEIGHT]:
            cluster_totals = totals[uint64(slots[row, 0, CLUSTER])]
            cluster_totals[TOTAL_MEMBERS] += 1
            cluster_totals[TOTAL_ENTRIES] += statistics[row, LENGTH]
            cluster_totals[TOTAL_SCORE] += statistics[row, SCORE]
            cluster_totals[TOTAL_MARGIN] += statistics[row, MARGIN]


@kernel
def relabel_slots(slots: Array, statistics: Array, labels: Array, mapping: Array, hard: bool) -> None:
    """Move each transaction to its label, and then renumber the clusters, in place.

    A transaction that moves puts all its weight in slot 0 and loses its statistics. With `hard`, the others put all
    their weight there too.

    labels   int32 (transactions,)
    mapping  int32 (clusters,)      each cluster's new index, or NO_CLUSTER to drop it
    """
    for row in range(len(slots)):
        row_slots = slots[row]
        label = labels[row]
        has_moved = label != (row_slots[0, CLUSTER] if row_slots[0, WEIGHT] else NO_CLUSTER)
        if has_moved:
            statistics[row, RUNNER_UP] = NO_CLUSTER
            statistics[row, SCORE] = statistics[row, MARGIN] = 0
        if has_moved or hard:
            for slot in range(1, len(row_slots)):
                row_slots[0, WEIGHT] += row_slots[slot, WEIGHT]
                row_slots[slot, WEIGHT] = 0
        row_slots[0, CLUSTER] = max(label, 0)
        is_assigned = label != NO_CLUSTER and mapping[label] != NO_CLUSTER
        for slot in range(len(row_slots)):
            cluster = mapping[row_slots[slot, CLUSTER]] if row_slots[slot, WEIGHT] and is_assigned else NO_CLUSTER
            row_slots[slot, CLUSTER] = max(cluster, 0)
            row_slots[slot, WEIGHT] *= cluster != NO_CLUSTER
        if statistics[row, RUNNER_UP] != NO_CLUSTER:
            statistics[row, RUNNER_UP] = mapping[statistics[row, RUNNER_UP]]


@inline_kernel
def _sum_unranked_proportions(ranked_clusters: Array, proportions: Array, background_proportion: float) -> float:
    remainder = 1 - background_proportion
    for cluster in ranked_clusters:
        remainder -= 0 if cluster == NO_CLUSTER else proportions[cluster]
    return remainder if remainder > EPSILON else 0.0


@kernel
def fill_posteriors(
    clusters: Array,
    scores: Array,
    temperatures: Array,
    proportions: Array,
    background_proportion: float,
    posteriors: Array,
) -> None:
    """Apply Bayes' rule to `scores / temperatures`, with the mixing proportions as the prior.

    Unranked clusters are assumed to score like the last ranked one or, if the ranking is padded, like the background.

    temperatures  float64 (transactions,)
    proportions   float64 (clusters,)
    posteriors    float32 (transactions, ranks + 2)   each ranked cluster, OTHER_CLUSTERS and BACKGROUND
    """
    for row in range(len(temperatures)):
        temperature = temperatures[row]
        last_score = 0.0 if clusters[row, -1] == NO_CLUSTER else float(scores[row, -1])
        max_score = max(float(scores[row, 0]), 0.0)
        odds = posteriors[row]
        for rank in range(clusters.shape[1]):
            cluster = clusters[row, rank]
            if cluster == NO_CLUSTER:
                odds[rank] = 0
            else:
                odds[rank] = proportions[cluster] * math.exp((scores[row, rank] - max_score) / temperature)
        unranked_proportion = _sum_unranked_proportions(clusters[row], proportions, background_proportion)
        odds[OTHER_CLUSTERS] = unranked_proportion * math.exp((last_score - max_score) / temperature)
        odds[BACKGROUND] = background_proportion * math.exp(-max_score / temperature)
        total = 1e-30
        for value in odds:
            total += value
        for column in range(len(odds)):
            odds[column] /= total


@kernel
def compute_agreement(
    first_clusters: Array,
    first_posteriors: Array,
    second_clusters: Array,
    second_posteriors: Array,
    proportions: Array,
    background_proportion: float,
    ratio_floor: float,
) -> float:
    """Sum the log-likelihood ratios that two rankings come from one component rather than from independent ones.

    The arrays are as in `fill_posteriors`. `ratio_floor` is added to each ratio.
    """
    total = 0.0
    for row in range(len(first_clusters)):
        first, second = first_posteriors[row], second_posteriors[row]
        first_unranked = _sum_unranked_proportions(first_clusters[row], proportions, background_proportion)
        second_unranked = _sum_unranked_proportions(second_clusters[row], proportions, background_proportion)
        ratio = first[BACKGROUND] * second[BACKGROUND] / max(background_proportion, EPSILON)
        unranked_lift = second[OTHER_CLUSTERS] / max(second_unranked, EPSILON)
        second_remainder = 1.0 - second[BACKGROUND]
        for rank, cluster in enumerate(first_clusters[row]):
            if cluster != NO_CLUSTER and proportions[cluster] > 0:
                second_posterior = unranked_lift * proportions[cluster]
                for second_rank in range(second_clusters.shape[1]):
                    if second_clusters[row, second_rank] == cluster:
                        second_posterior = second[second_rank]
                ratio += first[rank] * second_posterior / proportions[cluster]
                second_remainder -= second_posterior
        ratio += first[OTHER_CLUSTERS] * max(second_remainder, 0.0) / max(first_unranked, EPSILON)
        total += math.log(ratio + ratio_floor)
    return total
