"""Transactions with utilities, and the two models that assign them to clusters: by log lift and by affinity.

A negative utility is a return. A transaction that returns more than it buys is assigned like a sale of what it returns.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from bigtx.cluster.base import Model, Prediction, TransactionBatch
from bigtx.cluster.utility import _kernels
from bigtx.results.model import Postings
from bigtx.store.vocabulary import Vocabulary
from bigtx.utils.arrays import (
    compute_offsets,
    expand_row_indices,
    filter_offsets,
    make_read_only,
    sum_by_key,
    sum_positive_values,
    sum_rows,
    take_rows,
)
from bigtx.utils.jit import Array

# Jelinek-Mercer smoothing: a cluster's distribution is 70% its own and 30% the overall one, so that one unseen item
# cannot exclude it. On Online Retail, held-out invoices fit about equally well with 10% to 50%.
SMOOTHING_ODDS = 0.7 / 0.3


class UtilityMatrix(NamedTuple):
    """A CSR matrix of utilities, with a row for each transaction and a column for each item."""

    offsets: Array  # int64 (rows + 1,)
    items: Array  # integer (entries,)
    utilities: Array  # int64 (entries,)

    def filter_entries(self, mask: Array) -> UtilityMatrix:
        return UtilityMatrix(filter_offsets(self.offsets, mask), self.items[mask], self.utilities[mask])

    def filter_positive(self) -> UtilityMatrix:
        return self.filter_entries(self.utilities > 0)

    def select_items(self, items: Array) -> UtilityMatrix:
        """Keep only `items`, renumbered by their index in that array."""
        index_by_item = np.full(max(self.items.max(initial=0), items.max(initial=0)) + 1, -1, np.int32)
        index_by_item[items] = np.arange(len(items))
        renumbered = self._replace(items=index_by_item[self.items])
        return renumbered.filter_entries(renumbered.items >= 0)

    def apply_vocabulary(self, vocabulary: Vocabulary) -> UtilityMatrix:
        """Map a store's item codes to those of `vocabulary`, and drop the other items."""
        offsets, items, mask = vocabulary.remap_entries(self.offsets, self.items)
        return UtilityMatrix(offsets, items, self.utilities[mask])

    def take_rows(self, rows: Array) -> UtilityMatrix:
        offsets, items = take_rows(self.offsets, self.items, rows)
        return UtilityMatrix(offsets, items, take_rows(self.offsets, self.utilities, rows)[1])

    def sum_rows(self) -> Array:
        """Return each row's net utility."""
        return sum_rows(self.offsets, self.utilities)

    def sum_sales(self) -> Array:
        """Return the sum of each row's positive utilities."""
        return sum_positive_values(self.offsets, self.utilities)

    def sum_sales_and_returns(self) -> tuple[Array, Array]:
        """Return the sum of each row's positive utilities, and the absolute sum of its negative ones."""
        sales = self.sum_sales()
        return sales, sales - self.sum_rows()

    def convert_returns_to_sales(self, is_return: Array) -> UtilityMatrix:
        """Negate the rows where `is_return` is true, and keep the positive entries."""
        if not is_return.any():
            return self.filter_positive()
        signs = np.repeat(np.where(is_return, -1, 1), np.diff(self.offsets))
        return self._replace(utilities=self.utilities * signs).filter_positive()


def sum_by_label(labels: Array, utilities: Array, cluster_count: int) -> Array:
    """Return exact int64 sums of shape (cluster_count + 1,). The last is that of label -1."""
    return sum_by_key(labels, utilities, cluster_count + 1)


def aggregate_by_cluster(matrix: UtilityMatrix, labels: Array, reduction: np.ufunc = np.add) -> Postings:
    """Reduce the utilities, which must be positive, by item and cluster. Rows with label -1 are ignored."""
    return Postings.from_entries(matrix.items, labels[expand_row_indices(matrix.offsets)], matrix.utilities, reduction)


class UtilityModel(Model[TransactionBatch]):
    def predict(self, batch: TransactionBatch) -> Prediction:
        matrix = UtilityMatrix(batch.offsets, batch.items, batch.utilities)
        _, returns = matrix.sum_sales_and_returns()
        return {"cluster": self.assign_rows(matrix, batch.sales, returns)}

    def assign_rows(self, matrix: UtilityMatrix, sales: Array, returns: Array) -> Array:
        """Return each row's cluster or -1. `matrix` has only the model's items; `sales` and `returns` cover all."""
        offsets, items, utilities = matrix.convert_returns_to_sales(returns > sales)
        return self._assign_shares(offsets, items, utilities / np.maximum(sales, returns)[expand_row_indices(offsets)])

    @abstractmethod
    def _assign_shares(self, offsets: Array, items: Array, shares: Array) -> Array: ...


@dataclass(frozen=True)
class AffinityModel(UtilityModel):
    """The paper's model: the cluster of maximum affinity, if that reaches `min_affinity`."""

    postings: Postings  # each cluster's positive utility in each item
    min_affinity: float

    def _assign_shares(self, offsets: Array, items: Array, shares: Array) -> Array:
        postings = self.postings
        totals = np.bincount(postings.clusters, postings.weights)
        labels = np.empty(len(offsets) - 1, np.int32)
        _kernels.assign_by_affinity(
            offsets,
            items.astype(np.int32),
            shares,
            posting_offsets=compute_offsets(np.bincount(postings.items, minlength=items.max(initial=0) + 1)),
            posting_clusters=postings.clusters,
            posting_shares=postings.weights / totals[postings.clusters],
            min_affinity=self.min_affinity,
            affinities=np.zeros(len(totals)),
            candidates=np.empty(len(totals) + 1, np.int32),
            labels=labels,
        )
        return labels


@dataclass(frozen=True)
class LiftModel(UtilityModel):
    """The default model: the smoothed multinomial under which a row's shares have maximum likelihood."""

    score_table: Array  # float32 (items, clusters)

    @classmethod
    def from_postings(cls, postings: Postings, item_count: int, cluster_count: int) -> Self:
        weights = np.zeros((item_count, cluster_count))
        weights[postings.items, postings.clusters] = postings.weights
        return cls(build_score_table(weights))

    def _assign_shares(self, offsets: Array, items: Array, shares: Array) -> Array:
        return find_best_clusters(offsets, items, shares, self.score_table)[0]


def score_lifts(lifts: Array) -> Array:
    """Return an item's log-likelihood ratio between a cluster with this lift and a cluster that lacks the item."""
    return np.log1p((SMOOTHING_ODDS * lifts).astype(np.float32))


def build_score_table(weights: Array) -> Array:
    """Convert `weights`, of shape (items, clusters), to scores."""
    item_totals = np.maximum(weights.sum(axis=1, keepdims=True), 1)
    return score_lifts(weights / item_totals * (weights.sum() / np.maximum(weights.sum(axis=0), 1)))


def find_best_clusters(
    offsets: Array, items: Array, shares: Array, score_table: Array, overrides: tuple[Array, Array] | None = None
) -> tuple[Array, Array]:
    """Return each row's best cluster or -1, and its score.

    `overrides` has a cluster for each row, and the score to use for that cluster instead of the computed one.
    """
    row_count = len(offsets) - 1
    labels, scores = overrides or (np.full(row_count, -1), np.zeros(row_count))
    labels, scores = labels.astype(np.int32), scores.astype(np.float32)
    _kernels.assign_by_score(
        make_read_only(offsets),
        make_read_only(items.astype(np.int32, copy=False)),
        shares.astype(np.float32, copy=False),
        score_table.astype(np.float32, copy=False),
        labels,
        scores,
        np.empty(score_table.shape[1], np.float32),
    )
    return labels, scores


class MergeHistory(NamedTuple):
    """A cluster's id is the row of its first member, so `first` is also the id of the merged cluster."""

    first: Array  # int64 (merges,)
    second: Array  # int64 (merges,)
    affinities: Array  # float64 (merges,), not monotonic

    def truncate_below(self, min_affinity: float) -> MergeHistory:
        """Return the merges before the first one whose affinity is below `min_affinity`."""
        merge_count = int(np.argmax(np.append(self.affinities < min_affinity - _kernels.TOLERANCE, True)))
        return MergeHistory(*(column[:merge_count] for column in self))

    def compute_cluster_ids(self, row_count: int) -> Array:
        """Return the id of each row's final cluster, by pointer jumping."""
        parents = np.arange(row_count)
        parents[self.second] = self.first
        while (parents != parents[parents]).any():
            parents = parents[parents]
        return parents


class Thresholds(NamedTuple):
    """The thresholds that agglomerative clustering applied, whether given or selected."""

    min_affinity: float
    min_utility_ratio: float
    dropped_cluster_count: int


class SampleClustering(NamedTuple):
    """The result of either algorithm on a sample."""

    model: UtilityModel
    items: Array  # the sample's item for each of the model's
    postings: Postings  # the model's stored form
    nearest_clusters: Array  # of each row, or -1, even for a large order
    large_order_thresholds: Array  # float64 (clusters + 1,); the last is for rows without a cluster
    merges: MergeHistory
    thresholds: Thresholds | None = None
