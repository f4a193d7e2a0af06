"""Draws the sample and clusters it in one task. For EM, it also weights the entries and sets the outlier thresholds."""

import math
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bigtx.cluster.utility import em
from bigtx.cluster.utility.agglomerative import fit_agglomerative
from bigtx.cluster.utility.model import (
    LiftModel,
    MergeHistory,
    SampleClustering,
    Thresholds,
    UtilityMatrix,
    UtilityModel,
    aggregate_by_cluster,
)
from bigtx.errors import InputError
from bigtx.execution.executor import Executor, Future
from bigtx.options.methods import UtilityOptions
from bigtx.results.assignments import count_labels
from bigtx.results.model import Postings
from bigtx.store.rewrite import find_sample_threshold, find_sampled_rows
from bigtx.store.store import Store, get_entries, sort_id_indices
from bigtx.store.vocabulary import Vocabulary, make_vocabulary
from bigtx.utils.arrays import combine_chunks, expand_row_indices, to_numpy
from bigtx.utils.jit import Array

AGGLOMERATIVE_DEFAULT_ROWS = 20_000
AGGLOMERATIVE_MAX_ROWS = 150_000
AGGLOMERATIVE_MAX_COST = 2e11  # rows times entries

EM_DEFAULT_ENTRIES = 600_000  # the fit then takes about a second
EM_DEFAULT_MIN_ROWS = 2000
EM_DEFAULT_MAX_ROWS = 50_000
EM_MAX_ENTRIES = 20_000_000  # at this limit and the next, the task needs a few minutes and 2 GB
EM_MAX_CLUSTERS = 1000
MAX_TABLE_CELLS = 4_000_000  # items times initial clusters, which allows 66,000 items by default
MIN_CLUSTER_SIZE = 10  # in the sample
ROWS_PER_REQUIRED_MEMBER = 15  # so a sample of under 150 rows has a lower minimum cluster size

MEDIAN_ROW_WEIGHT = 2**20
MIN_ITEM_RETENTION = 0.01  # a fully returned item keeps some weight, so that its returns join the cluster of its sales
OUTLIER_MEDIAN_RATIO = 20  # caps a row's weight, and is the lowest large order threshold, in medians
OUTLIER_CLUSTER_FRACTION = 1 / 4  # a large order also exceeds these fractions of its cluster's sales and of all sales
OUTLIER_TOTAL_FRACTION = 1 / 1000


class Labeler(NamedTuple):
    """The part of a fit that is needed to label a partition."""

    model: UtilityModel
    vocabulary: Vocabulary  # of the model
    sample_rows: Array  # their indices in the store
    sample_clusters: Array  # `SampleClustering.nearest_clusters`
    large_order_thresholds: Array


class SampleFit(NamedTuple):
    sample: UtilityMatrix  # sorted by id, with the store's item codes
    ids: pa.Array
    labels: Array  # -1 for large orders
    labeler: Labeler
    postings: Postings  # of the model
    merges: MergeHistory
    thresholds: Thresholds | None


def choose_sample_size(store: Store, options: UtilityOptions) -> int:
    """Return the number of rows to fit on. Raise InputError if `sample` or `clusters` exceeds the algorithm's limit."""
    row_count, entry_count = store.transaction_count, max(1, store.entry_count)
    if options.has_thresholds:
        max_size = min(AGGLOMERATIVE_MAX_ROWS, int(math.sqrt(AGGLOMERATIVE_MAX_COST * row_count / entry_count)))
        default_size = min(AGGLOMERATIVE_DEFAULT_ROWS, max_size // 2 + 1)
        reason = "agglomerative clustering takes quadratic time"
    else:
        if options.clusters and options.clusters > EM_MAX_CLUSTERS:
            raise InputError(
                f"--clusters is limited to {EM_MAX_CLUSTERS:,}. "
                "Agglomerative clustering, with `--min-affinity 0`, has no such limit."
            )
        max_size = EM_MAX_ENTRIES * row_count // entry_count + 1
        min_size = max(EM_DEFAULT_MIN_ROWS, MIN_CLUSTER_SIZE * em.get_max_seed_count(options.clusters))
        default_size = min(EM_DEFAULT_ENTRIES * row_count // entry_count, EM_DEFAULT_MAX_ROWS)
        default_size = min(max(min_size, default_size), max_size)
        reason = "the sample must fit in the memory of one task"
    size = min(options.sample or default_size, row_count)
    if size > max_size:
        raise InputError(
            f"A sample of {size:,} transactions exceeds the maximum of {max_size:,} for this input, because {reason}. "
            f"Give `--sample {max_size}` or less; the other transactions are assigned after the fit."
        )
    return size


def fit_sample(executor: Executor, store: Store, size: int, seed: int, options: UtilityOptions) -> Future[SampleFit]:
    max_key = find_sample_threshold(executor, store, size, seed)
    parts = executor.map(_sample_partition, store.partitions, store=store, seed=seed, max_key=max_key)
    return executor.submit(_fit_sampled_rows, parts, store, seed, options)


def _sample_partition(partition: int, store: Store, seed: int, max_key: float) -> pa.Table:
    columns = ["id", "items"]
    if store.utility_scale is not None:
        columns.append("utilities")
    table = store.read_partition(partition, *columns)
    rows = find_sampled_rows(table["id"], seed, max_key)
    return table.take(rows).append_column("row", [rows + store.row_bounds[partition]])


def _fit_sampled_rows(parts: list[pa.Table], store: Store, seed: int, options: UtilityOptions) -> SampleFit:
    table = pa.concat_tables(parts).combine_chunks()
    table = table.take(sort_id_indices(table["id"]))
    sample = UtilityMatrix(*get_entries(table), store.get_utilities(table))
    if not (sample.utilities > 0).any():
        raise InputError("No transaction has any positive value. Check --quantity and --price.")
    codes, items = np.unique(sample.items, return_inverse=True)
    if options.has_thresholds:
        clustering = fit_agglomerative(sample._replace(items=items), options)
    else:
        clustering = _fit_lift_model(sample._replace(items=items), options.clusters, store.transaction_count, seed)
    nearest_clusters, large_order_thresholds = clustering.nearest_clusters, clustering.large_order_thresholds
    vocabulary = make_vocabulary(codes[clustering.items], store.item_count)
    is_large = np.maximum(*sample.sum_sales_and_returns()) > large_order_thresholds[nearest_clusters]
    return SampleFit(
        sample,
        ids=combine_chunks(table["id"]),
        labels=np.where(is_large, -1, nearest_clusters),
        labeler=Labeler(clustering.model, vocabulary, to_numpy(table["row"]), nearest_clusters, large_order_thresholds),
        postings=clustering.postings,
        merges=clustering.merges,
        thresholds=clustering.thresholds,
    )


def _fit_lift_model(sample: UtilityMatrix, target_count: int | None, total_rows: int, seed: int) -> SampleClustering:
    """Cluster a sample of `total_rows` transactions by EM. Its items are numbered consecutively from 0."""
    sales, returns = sample.sum_sales_and_returns()
    order_values = np.where(returns > sales, 0, sales)
    row_count = len(sales)
    weighted = _compute_weights(sample, order_values)
    items = _select_model_items(weighted, MAX_TABLE_CELLS // em.get_max_seed_count(target_count))
    weighted, sample = weighted.select_items(items), sample.select_items(items)
    if target_count:
        min_size = min(MIN_CLUSTER_SIZE, max(1, row_count // (3 * target_count)))
    else:
        min_size = min(MIN_CLUSTER_SIZE, max(2, row_count // ROWS_PER_REQUIRED_MEMBER))
    labels, merges = em.fit_clusters(em.TrainingData.from_matrix(weighted, len(items)), target_count, min_size, seed)
    while True:  # the final model excludes large orders, and its assignment can leave a cluster below `min_size`
        thresholds = _compute_large_order_thresholds(order_values, labels, total_rows / row_count)
        cluster_count = len(thresholds) - 1
        postings = aggregate_by_cluster(weighted, np.where(order_values > thresholds[labels], -1, labels))
        model = LiftModel.from_postings(postings, len(items), cluster_count)
        nearest_clusters = model.assign_rows(sample, sales, returns)
        is_member = (order_values > 0) & (order_values <= thresholds[nearest_clusters])
        sizes = count_labels(nearest_clusters[is_member], cluster_count)
        small_clusters = np.append(em.find_small_clusters(sizes, target_count, min_size), np.flatnonzero(sizes == 0))
        if not len(small_clusters):
            return SampleClustering(model, items, postings, nearest_clusters, thresholds, merges)
        labels = em.remove_clusters(labels, small_clusters)


def _compute_weights(sample: UtilityMatrix, order_values: Array) -> UtilityMatrix:
    """Convert positive utilities to integer weights, reduced by each item's return rate and capped for each row.

    An item with more returns than sales, such as a fee or a discount, is not a product, and is dropped.
    """
    item_sales = np.bincount(sample.items, np.maximum(sample.utilities, 0))
    item_returns = np.bincount(sample.items, np.maximum(-sample.utilities, 0))
    retention = np.maximum(1 - item_returns / np.maximum(item_sales, 1), MIN_ITEM_RETENTION)
    retention = np.where(item_returns > item_sales, 0, retention)
    row_scales = np.minimum(1 / _compute_median(order_values), OUTLIER_MEDIAN_RATIO / np.maximum(order_values, 1))
    row_scales = np.where(order_values > 0, MEDIAN_ROW_WEIGHT * row_scales, 0)
    weights = np.ceil(sample.utilities * retention[sample.items] * row_scales[expand_row_indices(sample.offsets)])
    return sample._replace(utilities=np.maximum(weights, 0).astype(np.int64)).filter_positive()


def _select_model_items(weighted: UtilityMatrix, max_items: int) -> Array:
    """Return up to `max_items` items, sorted. Items in at least two rows rank first, and then by weight."""
    frequencies = np.bincount(weighted.items)
    weights = np.bincount(weighted.items, weighted.utilities)
    return np.sort(np.lexsort((-weights, frequencies < 2))[: min(max_items, np.count_nonzero(frequencies))])


def _compute_median(values: Array) -> float:
    """Return the lower median of the positive values, so that the larger of two can still be an outlier."""
    return float(np.percentile(values[values > 0], 50, method="lower")) if values.any() else 1.0


def _compute_large_order_thresholds(order_values: Array, labels: Array, expansion_factor: float) -> Array:
    """Return the value above which a row is a large order, for each cluster and last for label -1.

    `expansion_factor` is the number of transactions for each sampled one.
    """
    global_threshold = max(
        OUTLIER_MEDIAN_RATIO * _compute_median(order_values),
        OUTLIER_TOTAL_FRACTION * expansion_factor * order_values.sum(),
    )
    thresholds = np.full(labels.max() + 2, global_threshold)
    for cluster in range(len(thresholds) - 1):
        values = order_values[labels == cluster]
        median_threshold = OUTLIER_MEDIAN_RATIO * _compute_median(values)
        sum_threshold = OUTLIER_CLUSTER_FRACTION * expansion_factor * values[values <= median_threshold].sum()
        thresholds[cluster] = max(global_threshold, median_threshold, sum_threshold)
    return thresholds
