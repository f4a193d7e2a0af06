"""Builds the clusters and the levels of a fitted mixture, and writes the model's postings.

In this module, `levels` has each cluster's group at each level, the coarsest first, and last the clusters themselves.
"""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from operator import itemgetter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigtx.cluster.mixture import parameters
from bigtx.cluster.mixture._kernels import NO_CLUSTER
from bigtx.cluster.mixture._scoring_kernels import FIRST_POSTING, MixtureModel
from bigtx.cluster.mixture.fitting import FittedMixture
from bigtx.cluster.mixture.matching import ClusterChanges, NumberedLevel, match_levels, write_original_items
from bigtx.cluster.mixture.prediction import PublicNumbers
from bigtx.cluster.mixture.responsibilities import find_majority_labels
from bigtx.cluster.mixture.selection import compute_stabilities
from bigtx.cluster.mixture.warm_start import PreviousResult
from bigtx.execution.columns import StoredColumn
from bigtx.execution.executor import Executor, Future
from bigtx.results import extracts
from bigtx.results.assignments import rank_by_size
from bigtx.results.catalogue import read_catalogue
from bigtx.results.clusters import (
    TOP_ITEM_COUNT,
    ClusterTables,
    build_cluster_table,
    decode_items,
    score_postings,
    select_top_items,
)
from bigtx.results.directory import CLUSTERS
from bigtx.results.extracts import EXTRACT_DIRECTORY
from bigtx.results.model import POSTINGS, ItemSettings, Postings, SavedModel
from bigtx.results.privacy import filter_descriptions
from bigtx.utils import filesystem
from bigtx.utils.arrays import (
    combine_chunks,
    compute_offsets,
    pack_keys,
    to_numpy,
)
from bigtx.utils.jit import Array
from bigtx.utils.parquet import write_parquet


@dataclass(frozen=True)
class TableSummary:
    """What model.json, the summary and the assignments need from the tables."""

    public_numbers: PublicNumbers
    cluster_weights: list[float]  # in order of number
    next_numbers: list[int]  # aligned with `levels`
    changes: list[ClusterChanges]  # likewise; empty without a previous result
    stable_share: float | None


def write_tables(
    executor: Executor,
    fitted: FittedMixture,
    item_counts: Future[Array],
    items: ItemSettings,
    reference_labels: StoredColumn | None,
    previous: PreviousResult | None,
    directory: str,
) -> tuple[TableSummary, Future[ClusterTables]]:
    filesystem.make_directory(f"{directory}/{EXTRACT_DIRECTORY}")
    levels = [_renumber_by_size(groups[: len(fitted.sizes)], fitted.sizes) for groups in fitted.levels]
    levels.append(np.arange(len(fitted.sizes)))
    top_item_count = parameters.MATCHING_ITEMS_FACTOR * TOP_ITEM_COUNT if previous else TOP_ITEM_COUNT
    top_items = executor.submit(
        _select_top_items, fitted.model, levels, fitted.sizes, item_counts, items.transactions, top_item_count
    )
    numbered_tables = executor.submit(
        _write_numbered_tables,
        model=fitted.model,
        label_column=fitted.columns["cluster"],
        levels=levels,
        top_items=decode_items(executor, top_items, directory, items.item_files),
        reference_labels=reference_labels,
        previous=previous,
        directory=directory,
    )
    return executor.submit(itemgetter(0), numbered_tables).result(), executor.submit(itemgetter(1), numbered_tables)


def _renumber_by_size(groups: Array, cluster_sizes: Array) -> Array:
    return rank_by_size(np.bincount(groups, cluster_sizes))[groups]


def _extract_postings(model: MixtureModel) -> Postings:
    lengths = np.diff(model.item_table[:, FIRST_POSTING])
    return Postings(np.repeat(np.arange(len(lengths), dtype=np.int32), lengths), model.clusters, model.member_counts)


def _select_top_items(
    model: MixtureModel,
    levels: list[Array],
    cluster_sizes: Array,
    item_counts: Array,
    transaction_count: int,
    top_item_count: int,
) -> pa.Table:
    """Return the size and the top items of each group, level after level."""
    cluster_postings = _extract_postings(model)
    item_shares = item_counts / transaction_count
    tables = []
    for groups in levels:
        sizes = np.bincount(groups, cluster_sizes).astype(np.int64)
        postings = cluster_postings
        if len(sizes) < len(groups):
            postings = Postings.from_entries(postings.items, groups[postings.clusters], postings.weights)
        tables.append(
            select_top_items(
                sizes, postings, partial(score_postings, cluster_sizes=sizes, item_shares=item_shares), top_item_count
            )
        )
    return pa.concat_tables(tables)


def _write_numbered_tables(
    model: MixtureModel,
    label_column: StoredColumn,
    levels: list[Array],
    top_items: pa.Table,
    reference_labels: StoredColumn | None,
    previous: PreviousResult | None,
    directory: str,
) -> tuple[TableSummary, ClusterTables]:
    labels = label_column.read_all()
    bounds = compute_offsets([len(np.unique(groups)) for groups in levels])
    tables = [top_items[start:end] for start, end in pairwise(bounds)]
    if previous:
        numbered_levels, changes = match_levels(previous, list(map(NumberedLevel.from_table, tables)), levels, labels)
        write_original_items(numbered_levels, directory)
        _write_previous_clusters(previous.saved, changes[-1], directory)
        level_numbers = [np.array(level.numbers, np.int32) for level in numbered_levels]
        next_numbers = [level.next_number for level in numbered_levels]
    else:
        changes = []
        level_numbers = [np.arange(len(table), dtype=np.int32) for table in tables]
        next_numbers = [len(table) for table in tables]

    cluster_numbers = level_numbers[-1]
    sizes = to_numpy(tables[-1]["size"])
    level_columns = {f"level_{index + 1}": level_numbers[index][groups] for index, groups in enumerate(levels[:-1])}
    stabilities = _compute_cluster_stabilities(labels, len(sizes), reference_labels, previous)
    columns = _truncate_top_items(tables[-1]) | level_columns | {"stability": pa.array(stabilities, from_pandas=True)}
    cluster_tables = ClusterTables(
        build_cluster_table(cluster_numbers, sizes, columns).sort_by("cluster"),
        _build_level_table(tables[:-1], level_numbers[:-1]) if level_columns else None,
    )
    _write_postings(model, cluster_numbers, directory)

    stable_share = None
    if not np.isnan(stabilities).all():
        stable_share = float(sizes[stabilities >= parameters.MIN_STABLE_JACCARD].sum() / len(labels))
    public_numbers = {
        name: np.append(column, NO_CLUSTER).astype(np.int32)
        for name, column in ({"cluster": cluster_numbers} | level_columns).items()
    }
    cluster_weights = model.cluster_weights[np.argsort(cluster_numbers)].tolist()
    return TableSummary(public_numbers, cluster_weights, next_numbers, changes, stable_share), cluster_tables


def _compute_cluster_stabilities(
    labels: Array, cluster_count: int, reference_labels: StoredColumn | None, previous: PreviousResult | None
) -> Array:
    """Without `reference_labels`, a cluster is at most as stable as the previous one that most of it comes from.

    If that one's stability is unknown, the cluster's is NaN.
    """
    if reference_labels:
        return compute_stabilities(labels, reference_labels.read_all(), cluster_count)
    assert previous
    table, previous_labels = previous.saved.read_table(CLUSTERS), previous.labels.read_all()
    previous_stabilities = np.full(len(table) + 1, np.nan)  # the last entry is NO_CLUSTER's
    if "stability" in table.column_names:
        previous_stabilities[:-1] = to_numpy(table["stability"], float)
    sources, _ = find_majority_labels(labels, previous_labels, cluster_count)
    stabilities = compute_stabilities(labels, previous_labels, cluster_count)
    return np.asarray(np.minimum(previous_stabilities[sources], stabilities))


def _truncate_top_items(table: pa.Table) -> dict[str, pa.Array]:
    return {name: pc.list_slice(table[name], 0, TOP_ITEM_COUNT) for name in ("items", "shares", "lifts")}


def _build_level_table(tables: list[pa.Table], level_numbers: list[Array]) -> pa.Table:
    parts = [
        build_cluster_table(group_numbers, to_numpy(table["size"]), _truncate_top_items(table))
        .rename_columns({"cluster": "group"})
        .add_column(0, "level", [np.full(len(table), level, np.int32)])
        .sort_by("group")
        for level, (table, group_numbers) in enumerate(zip(tables, level_numbers, strict=True), 1)
    ]
    return pa.concat_tables(parts)


def _write_postings(model: MixtureModel, cluster_numbers: Array, directory: str) -> None:
    """Write the postings in order of item and cluster number."""
    items, clusters, member_counts = _extract_postings(model)
    clusters = cluster_numbers[clusters]
    table = pa.table({"item": items, "cluster": clusters, "weight": member_counts, "mass": model.weights})
    if (np.diff(cluster_numbers) < 0).any():
        table = table.take(np.argsort(pack_keys(items, clusters), kind="stable"))
    write_parquet(f"{directory}/{POSTINGS}", table)


def _write_previous_clusters(saved: SavedModel, changes: ClusterChanges, directory: str) -> None:
    """Keep the previous size of each cluster that has changed or gone, and its name as the previous report shows it."""
    table = saved.read_table(CLUSTERS)
    table = table.filter(np.isin(to_numpy(table["cluster"]), changes.changed + changes.gone))
    table = filter_descriptions(saved.directory, table, combine_chunks(read_catalogue(saved.directory)["item"]))
    columns = [name for name in ("cluster", "size", "name", "items", "names") if name in table.column_names]
    write_parquet(f"{directory}/{extracts.BEFORE}", table.select(columns))
