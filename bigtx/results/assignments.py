"""Cluster labels: numbering, contingency tables, scores against known classes, and reading them back from a result.

The label -1 means no cluster.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigtx.errors import InputError
from bigtx.execution.columns import StoredColumn, concatenate_columns, write_column
from bigtx.execution.executor import Executor
from bigtx.execution.shuffle import ShuffleFile, ShuffleInput, shuffle_partitions, write_shuffle_file
from bigtx.results._kernels import LOW_32_BITS
from bigtx.store.store import Store
from bigtx.utils import filesystem
from bigtx.utils.arrays import (
    combine_chunks,
    encode_integers,
    pack_keys,
    sort_by_key,
    to_numpy,
)
from bigtx.utils.hashing import assign_buckets, hash_strings
from bigtx.utils.jit import Array
from bigtx.utils.parquet import read_parquet


def count_labels(labels: Array, cluster_count: int = 0) -> Array:
    """Return the sizes of at least `cluster_count` clusters."""
    return np.bincount(labels + 1, minlength=cluster_count + 1)[1:]


def sum_sizes(partial_sizes: Sequence[Array]) -> Array:
    """Add up results of `count_labels`, which may differ in length."""
    total = np.zeros(max(map(len, partial_sizes)), np.int64)
    for sizes in partial_sizes:
        total[: len(sizes)] += sizes
    return total


def rank_by_size(sizes: Array) -> Array:
    """Map each cluster to its rank by descending size, or to -1 if it is empty. A last entry maps -1 to itself."""
    ranks = np.full(len(sizes) + 1, -1, np.int32)
    order = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
    ranks[order] = np.arange(len(order))
    return ranks


def relabel_by_size(label_column: StoredColumn, work_directory: str) -> StoredColumn:
    labels = label_column.read_all()
    return write_column(rank_by_size(count_labels(labels))[labels], work_directory)


def build_contingency_table(
    row_labels: Array, column_labels: Array, weights: Array | None = None, reduction: np.ufunc = np.add
) -> tuple[Array, Array, Array]:
    """Return the int64 rows, columns and values of the occupied cells, sorted. Negative labels are ignored.

    A cell's value is its count, or else the `reduction` of its integer `weights`, starting from 0.
    """
    is_labeled = (row_labels >= 0) & (column_labels >= 0)
    keys = pack_keys(row_labels[is_labeled], column_labels[is_labeled])
    if weights is None:
        cells, values = np.unique_counts(keys)
    else:
        cells, cell_indices = encode_integers(keys)
        values = np.zeros(len(cells), np.int64)
        reduction.at(values, cell_indices, weights[is_labeled].astype(np.int64, copy=False))
    return cells >> 32, cells & LOW_32_BITS, values


@dataclass(frozen=True)
class ClassScores:
    """The field names are keys of the summary."""

    labelled: int  # the number of transactions with a known class
    purity: float
    adjusted_rand_index: float
    f_measure: float


def count_classes(labels: Array, classes: pa.Array | pa.ChunkedArray, weights: Array | None = None) -> pa.Table:
    """Return the `count` of each `cluster`, -1 included, and `class`, sorted by both. Empty text is no class."""
    class_names = classes.unique().sort()
    class_names = class_names.filter(pc.not_equal(class_names, ""))
    class_indices = to_numpy(pc.index_in(classes, class_names).fill_null(-1))
    rows, columns, counts = build_contingency_table(labels + 1, class_indices, weights)
    return pa.table({"cluster": rows - 1, "class": class_names.take(columns), "count": counts})


def compute_class_scores(partial_counts: Sequence[pa.Table | None]) -> ClassScores | None:
    """Score the sum of tables from `count_classes`. A transaction without a cluster is never right."""
    tables = [table for table in partial_counts if table]
    if not tables:
        return None
    table = pa.concat_tables(tables)
    table = count_classes(to_numpy(table["cluster"]), table["class"], to_numpy(table["count"]))
    clusters = to_numpy(table["cluster"])
    classes = to_numpy(combine_chunks(table["class"]).dictionary_encode().indices)
    counts = to_numpy(table["count"], float)
    class_sizes = np.bincount(classes, counts)
    total = counts.sum()

    clusters, classes, counts = (column[clusters >= 0] for column in (clusters, classes, counts))
    cluster_sizes = np.bincount(clusters, counts)
    majority_counts = np.zeros(len(cluster_sizes))
    np.maximum.at(majority_counts, clusters, counts)
    weighted_f = 2 * counts / (cluster_sizes[clusters] + class_sizes[classes]) * class_sizes[classes] / total
    return ClassScores(
        labelled=int(total),
        purity=float(majority_counts.sum() / total),
        adjusted_rand_index=_compute_adjusted_rand_index(counts, cluster_sizes, class_sizes),
        f_measure=_compute_matching_weight(classes, clusters, weighted_f, len(class_sizes), len(cluster_sizes)),
    )


def _compute_adjusted_rand_index(cell_counts: Array, cluster_sizes: Array, class_sizes: Array) -> float:
    cell_pairs, cluster_pairs, class_pairs, all_pairs = (
        (sizes * (sizes - 1)).sum() / 2 for sizes in (cell_counts, cluster_sizes, class_sizes, class_sizes.sum())
    )
    expected = cluster_pairs * class_pairs / all_pairs if all_pairs else 0
    maximum = (cluster_pairs + class_pairs) / 2
    return float((cell_pairs - expected) / (maximum - expected)) if maximum != expected else 1.0


def _compute_matching_weight(
    classes: Array, clusters: Array, weights: Array, class_count: int, cluster_count: int
) -> float:
    """Return the weight of a maximum-weight matching of classes to clusters."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import min_weight_full_bipartite_matching

    # Each class also gets a dummy cluster of weight 0, so that a full matching exists.
    rows = np.append(classes, np.arange(class_count)).astype(np.int32)
    columns = np.append(clusters, cluster_count + np.arange(class_count)).astype(np.int32)
    graph = csr_array((1 + np.append(weights, np.zeros(class_count)), (rows, columns)))
    return float((graph[min_weight_full_bipartite_matching(graph, maximize=True)] - 1).sum())


def score_assignments(executor: Executor, store: Store, labels: StoredColumn) -> ClassScores | None:
    """Score `labels` against the store's known classes, if it has any."""
    if not store.has_labels:
        return None
    partial_counts = executor.map(_count_partition_classes, store.partitions, store=store, labels=labels)
    return compute_class_scores(executor.gather(partial_counts))


def _count_partition_classes(partition: int, store: Store, labels: StoredColumn) -> pa.Table:
    return count_classes(
        labels.read_range(*store.get_row_range(partition)), store.read_partition(partition, "label")["label"]
    )


def read_assignments(
    executor: Executor, store: Store, directory: str, column: str, work_directory: str
) -> StoredColumn:
    """Read a `column` of a result's assignments, in the order of the store that the result was made from.

    It is a partitioned hash join on the id, so neither side has to fit in memory.
    """
    urls = [f"{directory}/assignments/{name}" for name in filesystem.list_directory(f"{directory}/assignments")]
    assignment_files = executor.map(
        _shuffle_assignments, urls, column=column, bucket_count=len(store.partitions), work_directory=work_directory
    )
    row_files = executor.map(_shuffle_store_ids, store.partitions, store=store, work_directory=work_directory)
    joined_files = executor.map(
        _join_bucket,
        shuffle_partitions(executor.gather(row_files), executor),
        shuffle_partitions(executor.gather(assignment_files), executor),
        work_directory=work_directory,
    )
    joined_inputs = shuffle_partitions(executor.gather(joined_files), executor)
    parts = executor.map(_write_joined_labels, joined_inputs, work_directory=work_directory)
    return concatenate_columns(executor.gather(parts))


def _shuffle_assignments(url: str, column: str, bucket_count: int, work_directory: str) -> ShuffleFile:
    table = read_parquet(url, ["id", column]).rename_columns({column: "cluster"})
    return _shuffle_by_id(table, bucket_count, work_directory)


def _shuffle_store_ids(partition: int, store: Store, work_directory: str) -> ShuffleFile:
    table = store.read_partition(partition, "id")
    return _shuffle_by_id(table.append_column("row", [np.arange(len(table))]), len(store.partitions), work_directory)


def _shuffle_by_id(table: pa.Table, bucket_count: int, work_directory: str) -> ShuffleFile:
    order, offsets = sort_by_key(assign_buckets(hash_strings(table["id"]), bucket_count), bucket_count)
    return write_shuffle_file(f"{work_directory}/ids-{filesystem.generate_token()}", table.take(order), offsets)


def _join_bucket(row_input: ShuffleInput, assignment_input: ShuffleInput, work_directory: str) -> ShuffleFile:
    """Write each `row` with its `cluster`, for the store partition that it came from."""
    rows, partition_offsets = row_input.read_with_offsets()
    assignments = assignment_input.read_batch()
    indices = pc.index_in(rows["id"], assignments["id"])
    if indices.null_count or len(rows) != len(assignments):
        raise InputError(
            "The result and the store do not hold the same transactions. Give the store that was clustered."
        )
    table = pa.table({"row": rows["row"], "cluster": assignments["cluster"].take(indices)})
    return write_shuffle_file(f"{work_directory}/joined-{filesystem.generate_token()}", table, partition_offsets)


def _write_joined_labels(joined_input: ShuffleInput, work_directory: str) -> StoredColumn:
    return write_column(to_numpy(joined_input.read_batch().sort_by("row")["cluster"]), work_directory)
