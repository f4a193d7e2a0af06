"""Utility clustering as a `Method`: fits a sample, assigns all transactions, and writes the model and the tables."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from bigtx.cluster.base import Method, MethodOutput
from bigtx.cluster.utility.capture import mine_clusters
from bigtx.cluster.utility.findings import UtilityBreakdown, UtilityFindings
from bigtx.cluster.utility.large_orders import (
    LargeTransaction,
    Matching,
    MatchingSummary,
    extract_large_transactions,
    match_returns,
    summarize_matching,
    write_large_orders,
)
from bigtx.cluster.utility.model import (
    AffinityModel,
    LiftModel,
    Thresholds,
    UtilityMatrix,
    UtilityModel,
    aggregate_by_cluster,
    sum_by_label,
)
from bigtx.cluster.utility.sample import Labeler, SampleFit, choose_sample_size, fit_sample
from bigtx.execution.columns import StoredColumn, concatenate_columns, write_column
from bigtx.execution.context import Context
from bigtx.execution.executor import Future
from bigtx.options.methods import UtilityOptions
from bigtx.results.assignments import count_labels, rank_by_size
from bigtx.results.clusters import ClusterTables, decode_items, select_top_items
from bigtx.results.model import ItemSettings, ModelItems, Postings, SavedModel, write_items, write_postings
from bigtx.results.summary import Shortfall
from bigtx.store.store import Store
from bigtx.store.vocabulary import Vocabulary
from bigtx.utils.arrays import pack_keys
from bigtx.utils.jit import Array
from bigtx.utils.parquet import write_parquet
from bigtx.utils.serialization import make_inline_field


@dataclass(frozen=True)
class UtilitySettings:
    min_affinity: float | None  # None unless the clustering was agglomerative
    items: ItemSettings = make_inline_field()


class PartitionAssignment(NamedTuple):
    """The sums exclude large transactions."""

    labels: StoredColumn
    cluster_sizes: Array  # int64 (clusters,)
    cluster_utilities: Array  # int64 (clusters + 1,), net; the last is that of label -1
    valueless_count: int  # transactions with neither a cluster nor a positive utility


type PartitionResult = tuple[PartitionAssignment, list[LargeTransaction]]


@dataclass(frozen=True)
class UtilityMethod(Method[Store, UtilityOptions]):
    name = "utility"
    findings = UtilityFindings
    cells = "utilities"

    store: Store
    options: UtilityOptions
    sample_size: int
    sample_fit: Future[SampleFit]
    thresholds: Thresholds | None
    assignments: list[PartitionAssignment]
    matching: Future[Matching]

    @classmethod
    def fit(cls, context: Context, data: Store, options: UtilityOptions) -> Self:
        executor = context.executor
        sample_size = choose_sample_size(data, options)
        with context.time_stage("agglomerate"):
            sample_fit = fit_sample(executor, data, sample_size, context.seed, options)
            [thresholds] = executor.gather([executor.submit(_get_thresholds, sample_fit)], "Clustering the sample")
        with context.time_stage("assign"):
            labeler = executor.submit(_get_labeler, sample_fit)
            results = executor.map(
                _assign_partition,
                data.partitions,
                labeler=labeler,
                store=data,
                work_directory=context.scratch_directory,
            )
            assignments = executor.gather(executor.map(_get_assignment, results), "Assigning")
        matching = executor.submit(_match_large_transactions, results)
        return cls(data, options, sample_size, sample_fit, thresholds, assignments, matching)

    def save(self, context: Context) -> MethodOutput:
        executor, store = context.executor, self.store
        large = executor.submit(summarize_matching, self.matching).result()
        sizes = np.sum([assignment.cluster_sizes for assignment in self.assignments], axis=0)
        sizes += count_labels(large.return_labels, len(sizes))
        utilities = np.sum([assignment.cluster_utilities for assignment in self.assignments], axis=0)
        utilities += sum_by_label(large.return_labels, large.return_utilities, len(sizes))
        # A negative utility counts as 0 in both the numerator and the denominator, so no share exceeds 1.
        clipped_utilities = np.maximum(utilities, 0)
        share_denominator = max(1, int(clipped_utilities.sum()) + max(0, large.order_utility))

        label_mapping = rank_by_size(sizes)
        order = np.argsort(label_mapping[:-1])
        labels = self._write_labels(context, large, label_mapping)
        utility_columns = {
            "utility": store.to_input_unit(utilities[order]),
            "utility_share": clipped_utilities[order] / share_denominator,
        }
        vocabulary = executor.submit(_get_vocabulary, self.sample_fit)
        item_settings = write_items(executor, store, vocabulary, context.result_directory)
        table = executor.submit(_build_cluster_table, self.sample_fit, label_mapping, sizes[order], utility_columns)
        table = decode_items(executor, table, context.result_directory, item_settings.item_files)
        executor.submit(_write_postings_and_merges, self.sample_fit, label_mapping, context.result_directory).result()
        if large.order_count:
            write_large_orders(executor, store, self.matching, context.result_directory)

        breakdown = UtilityBreakdown(
            large_orders=large.order_count,
            clusters_utility=store.to_input_unit(int(utilities[:-1].sum())),
            large_orders_utility=store.to_input_unit(large.order_utility),
            other_utility=store.to_input_unit(int(utilities[-1])),
            shared_utility=store.to_input_unit(share_denominator),
        )
        min_affinity, min_utility_ratio, dropped_cluster_count = self.thresholds or (None, 0.0, 0)
        cause = "the thresholds allow no more." if self.thresholds else "the transactions do not fall into that many."
        findings = UtilityFindings(
            min_affinity,
            min_utility_ratio,
            utility_share=int(clipped_utilities[:-1].sum()) / share_denominator,
            sample_size=self.sample_size,
            split=breakdown,
            shortfall=Shortfall.from_counts(self.options.clusters, len(sizes), cause),
        )
        if self.options.phi:
            itemset_findings, capture = mine_clusters(
                context, store, self.options, self.sample_fit, label_mapping, self.sample_size
            )
            findings = replace(findings, mined=itemset_findings, captured=capture)
        valueless_count = sum(assignment.valueless_count for assignment in self.assignments)
        valueless_count += int(np.count_nonzero(large.return_labels < 0))
        return MethodOutput(
            findings,
            {"cluster": labels},
            UtilitySettings(min_affinity, item_settings),
            {"transactions_without_value": valueless_count, "clusters_of_little_value": dropped_cluster_count},
            cluster_tables=executor.submit(ClusterTables.from_top_items, table),
            items=ModelItems(vocabulary, context.result_directory),
            has_utility_columns=True,
        )

    @classmethod
    def load(cls, saved: SavedModel) -> UtilityModel:
        settings, postings = saved.read_settings(UtilitySettings), saved.read_postings()
        if settings.min_affinity is not None:
            return AffinityModel(postings, settings.min_affinity)
        return LiftModel.from_postings(postings, sum(settings.items.item_files), postings.clusters.max(initial=-1) + 1)

    def _write_labels(self, context: Context, large: MatchingSummary, label_mapping: Array) -> StoredColumn:
        futures = context.executor.map(
            _finalize_labels,
            [assignment.labels for assignment in self.assignments],
            [self.store.get_row_range(partition) for partition in self.store.partitions],
            large=large,
            label_mapping=label_mapping,
            work_directory=context.scratch_directory,
        )
        return concatenate_columns(context.executor.gather(futures))


# These tasks select one field, so that the rest of a large result is not sent to the client or to other workers.


def _get_thresholds(sample_fit: SampleFit) -> Thresholds | None:
    return sample_fit.thresholds


def _get_labeler(sample_fit: SampleFit) -> Labeler:
    return sample_fit.labeler


def _get_vocabulary(sample_fit: SampleFit) -> Vocabulary:
    return sample_fit.labeler.vocabulary


def _get_assignment(result: PartitionResult) -> PartitionAssignment:
    return result[0]


def _assign_partition(partition: int, labeler: Labeler, store: Store, work_directory: str) -> PartitionResult:
    """Label a partition's rows with the model. Rows of the sample keep the labels of the fit."""
    matrix = UtilityMatrix(*store.read_entries(partition))
    sales, returns = matrix.sum_sales_and_returns()
    nearest_clusters = labeler.model.assign_rows(matrix.apply_vocabulary(labeler.vocabulary), sales, returns)
    _update_labels(nearest_clusters, store.get_row_range(partition), labeler.sample_rows, labeler.sample_clusters)
    is_large = np.maximum(sales, returns) > labeler.large_order_thresholds[nearest_clusters]
    labels = np.where(is_large, -1, nearest_clusters)
    cluster_count = len(labeler.large_order_thresholds) - 1
    assignment = PartitionAssignment(
        labels=write_column(labels, work_directory),
        cluster_sizes=count_labels(labels, cluster_count),
        cluster_utilities=sum_by_label(labels[~is_large], (sales - returns)[~is_large], cluster_count),
        valueless_count=int(np.count_nonzero((sales == 0) & (nearest_clusters < 0) & ~is_large)),
    )
    return assignment, extract_large_transactions(store, partition, matrix, np.flatnonzero(is_large), nearest_clusters)


def _match_large_transactions(results: list[PartitionResult]) -> Matching:
    return match_returns([transaction for _, transactions in results for transaction in transactions])


def _finalize_labels(
    column: StoredColumn, row_range: tuple[int, int], large: MatchingSummary, label_mapping: Array, work_directory: str
) -> StoredColumn:
    """Put a partition's unmatched large returns into their nearest clusters, and apply `label_mapping`."""
    labels = column.read_all()
    _update_labels(labels, row_range, large.return_rows, large.return_labels)
    return write_column(label_mapping[labels], work_directory)


def _update_labels(labels: Array, row_range: tuple[int, int], rows: Array, new_labels: Array) -> None:
    """Set the labels of those store `rows` that lie in `row_range`, which is the range that `labels` covers."""
    start, end = row_range
    is_in_range = (rows >= start) & (rows < end)
    labels[rows[is_in_range] - start] = new_labels[is_in_range]


def _write_postings_and_merges(sample_fit: SampleFit, label_mapping: Array, directory: str) -> None:
    postings, merges = sample_fit.postings, sample_fit.merges
    write_postings(directory, postings._replace(clusters=label_mapping[postings.clusters]))
    columns = {
        "step": np.arange(len(merges.first)) + 1,
        "first": sample_fit.ids.take(merges.first),
        "second": sample_fit.ids.take(merges.second),
        "affinity": merges.affinities,
    }
    write_parquet(f"{directory}/merges.parquet", pa.table(columns))


def _build_cluster_table(
    sample_fit: SampleFit, label_mapping: Array, sizes: Array, extra_columns: dict[str, Array]
) -> pa.Table:
    """List each cluster's top items by utility times log lift. They are computed on the sample only, for speed."""
    labels = label_mapping[sample_fit.labels]
    sales = sample_fit.sample.apply_vocabulary(sample_fit.labeler.vocabulary).filter_positive()
    postings = aggregate_by_cluster(sales, labels)
    posting_keys = pack_keys(postings.items, postings.clusters)
    max_utilities = aggregate_by_cluster(sales, labels, np.maximum).weights
    cluster_totals = sum_by_label(labels, sample_fit.sample.sum_sales(), len(sizes))
    overall_shares = np.bincount(postings.items, postings.weights) / max(1, cluster_totals[:-1].sum())

    def score_postings(batch: Postings) -> tuple[Array, Array, Array]:
        shares = batch.weights / cluster_totals[batch.clusters]
        lifts = shares / overall_shares[batch.items]
        indices = np.searchsorted(posting_keys, pack_keys(batch.items, batch.clusters))
        discounted_utilities = batch.weights - 0.9 * max_utilities[indices]  # a single sale may be noise
        return shares, lifts, discounted_utilities * (np.log(lifts) + 0.01)

    table = select_top_items(sizes, postings, score_postings)
    return pa.table([*table.columns, *extra_columns.values()], names=[*table.column_names, *extra_columns])
