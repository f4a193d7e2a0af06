"""The responsibilities of EM, and the contingency tables of labels.

Responsibilities take a few bytes per transaction, so one task can transform those of the whole data.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from bigtx.cluster.mixture._kernels import (
    CLUSTER,
    LENGTH,
    NO_CLUSTER,
    RUNNER_UP,
    WEIGHT,
    relabel_slots,
    sum_by_cluster,
)
from bigtx.results.assignments import build_contingency_table
from bigtx.utils.arrays import make_read_only
from bigtx.utils.jit import Array


class ClusterTotals(NamedTuple):
    """Sums by cluster, each int64 (clusters,), in the order of the TOTAL_ columns of `sum_by_cluster`."""

    sizes: Array
    entry_counts: Array
    weights: Array
    scores: Array
    margins: Array

    @property
    def cluster_count(self) -> int:
        """The number of clusters that have members."""
        return int(np.count_nonzero(self.sizes))


class Responsibilities(NamedTuple):
    """How each transaction divides its weight among its best clusters, and how it scored in the last E-step.

    The SCORE and the MARGIN over the RUNNER_UP cluster are multiplied by the transaction's weight.
    """

    slots: Array  # int32 (transactions, slots, 2): a CLUSTER and a WEIGHT. Slot 0 is the label; a weight of 0 is empty.
    statistics: Array  # int32 (transactions, 4): RUNNER_UP, SCORE, MARGIN and LENGTH
    total_score: int = 0  # the sum of the weighted scores before clipping; 0 unless these come from an E-step

    @classmethod
    def from_labels(cls, labels: Array, weights: Array, lengths: Array, slot_count: int) -> Self:
        slots = np.zeros((len(labels), slot_count, 2), np.int32)
        slots[:, 0, CLUSTER] = np.maximum(labels, 0)
        slots[:, 0, WEIGHT] = np.where(labels >= 0, weights, 0)
        statistics = np.zeros((len(labels), 4), np.int32)
        statistics[:, RUNNER_UP] = NO_CLUSTER
        statistics[:, LENGTH] = lengths
        return cls(slots, statistics)

    @property
    def labels(self) -> Array:
        return np.where(self.slots[:, 0, WEIGHT] > 0, self.slots[:, 0, CLUSTER], np.int32(NO_CLUSTER))

    @property
    def runner_up_clusters(self) -> Array:
        return self.statistics[:, RUNNER_UP]

    @property
    def cluster_index_bound(self) -> int:
        """One more than the highest cluster index in any slot or runner-up."""
        return int(self.slots[:, :, CLUSTER].max(initial=self.runner_up_clusters.max())) + 1

    def compute_totals(self, min_length: int = 0) -> ClusterTotals:
        """Sum by cluster, into arrays of at least `min_length`."""
        totals = np.zeros((max(min_length, self.cluster_index_bound), len(ClusterTotals._fields)), np.int64)
        sum_by_cluster(make_read_only(self.slots), make_read_only(self.statistics), totals)
        return ClusterTotals(*totals.T)


def concatenate_responsibilities(parts: Sequence[Responsibilities]) -> Responsibilities:
    if len(parts) == 1:
        return parts[0]
    slots, statistics, total_scores = zip(*parts, strict=True)
    return Responsibilities(np.concatenate(slots), np.concatenate(statistics), sum(total_scores))


def relabel_transactions(
    responsibilities: Responsibilities, labels: Array | None = None, mapping: Array | None = None, hard: bool = False
) -> Responsibilities:
    """Move the transactions to `labels`, and then renumber each cluster by `mapping`, in which NO_CLUSTER drops it.

    A transaction without a cluster has no weight to move. With `hard`, every transaction's weight goes to its label.
    """
    if labels is None:
        labels = responsibilities.labels
    if mapping is None:
        mapping = np.arange(max(responsibilities.cluster_index_bound, labels.max() + 1))
    slots, statistics = responsibilities.slots.copy(), responsibilities.statistics.copy()
    relabel_slots(slots, statistics, labels.astype(np.int32, copy=False), mapping.astype(np.int32), hard)
    return Responsibilities(slots, statistics)


def map_labels(labels: Array, mapping: Array) -> Array:
    """Return `mapping[labels]`, with NO_CLUSTER mapped to itself."""
    return np.asarray(np.append(mapping, NO_CLUSTER)[labels])


def find_majority_labels(first_labels: Array, second_labels: Array, cluster_count: int) -> tuple[Array, Array]:
    """Return each first label's most frequent second label, or NO_CLUSTER, and its count. The highest wins a tie."""
    first, second, counts = build_contingency_table(first_labels, second_labels)
    packed_maxima = np.zeros(cluster_count, np.int64)
    np.maximum.at(packed_maxima, first, counts << 32 | (second + 1))
    return (packed_maxima & 0xFFFFFFFF) - 1, packed_maxima >> 32
