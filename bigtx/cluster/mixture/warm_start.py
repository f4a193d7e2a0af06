"""Starts EM from the model of a previous result (`--previous`), and creates clusters for new topics."""

from dataclasses import dataclass

import numpy as np

from bigtx.cluster.base import TransactionBatch
from bigtx.cluster.clope.corpus import Corpus
from bigtx.cluster.mixture import parameters
from bigtx.cluster.mixture.em import EMSolver, EMState, WeightedShard, read_labels
from bigtx.cluster.mixture.prediction import MixturePredictor, select_level_columns
from bigtx.cluster.mixture.responsibilities import Responsibilities, find_majority_labels, relabel_transactions
from bigtx.cluster.mixture.search import (
    AnnealingSchedule,
    compute_min_cluster_size,
    label_by_anchor,
    prune_clusters,
    reduce_to_count,
    refine_by_split_merge,
    remove_clusters,
    split_to_count,
)
from bigtx.cluster.mixture.selection import ClusterCountSelection
from bigtx.cluster.prediction import open_model
from bigtx.errors import InputError, redact_urls
from bigtx.execution.columns import StoredColumn, concatenate_columns, write_column
from bigtx.execution.context import Context
from bigtx.execution.progress import report_progress
from bigtx.options.methods import ConsolidateOptions
from bigtx.results.directory import CLUSTERS
from bigtx.results.model import SavedModel, find_known_items
from bigtx.store.shards import Shard
from bigtx.store.vocabulary import Vocabulary
from bigtx.utils.arrays import filter_entries, filter_offsets, to_numpy
from bigtx.utils.jit import Array

UNKNOWN_ITEM = -1


@dataclass(frozen=True)
class PreviousResult:
    """A previous result, applied to the present data. A cluster's index is its row in that clusters.parquet."""

    saved: SavedModel
    cluster_count: int
    levels: list[Array]  # each cluster's group number, the coarsest level first
    labels: StoredColumn  # of the present transactions, under the previous model
    new_items: StoredColumn  # the items that are new or far more frequent, by ascending count
    is_data_unchanged: bool


def open_previous_result(context: Context, corpus: Corpus, directory: str) -> PreviousResult:
    method, saved = open_model(directory)
    if method.name != "consolidation":
        raise InputError(f"--previous needs a result of run or consolidate, and {redact_urls(directory)} is neither.")
    executor = context.executor
    predictor = executor.submit(MixturePredictor.load, saved)
    item_mapping = executor.submit(_map_items, corpus.vocabulary, find_known_items(executor, corpus.store, saved))
    comparison = executor.submit(
        _compare_item_counts, corpus.vocabulary, item_mapping, predictor, context.scratch_directory
    )
    label_parts = executor.map(
        _predict_shard,
        corpus.unseeded_data.shards,
        item_mapping=item_mapping,
        predictor=predictor,
        directory=context.scratch_directory,
    )
    labels = concatenate_columns(executor.gather(label_parts, "Assigning"))
    new_items, drift = comparison.result()
    cluster_table = saved.read_table(CLUSTERS)
    levels = [to_numpy(cluster_table[name]) for name in select_level_columns(cluster_table.column_names)]
    return PreviousResult(saved, len(cluster_table), levels, labels, new_items, drift <= parameters.MAX_UNCHANGED_DRIFT)


def _map_items(vocabulary: Vocabulary, known_vocabulary: Vocabulary) -> Array:
    """Return each item's index in the previous model, or UNKNOWN_ITEM."""
    codes = vocabulary.list_codes()
    _, known_indices, is_known = known_vocabulary.remap_entries(np.array([0, len(codes)]), codes)
    item_mapping = np.full(len(codes), UNKNOWN_ITEM, np.int32)
    item_mapping[is_known] = known_vocabulary.values[known_indices]
    return item_mapping


def _compare_item_counts(
    vocabulary: Vocabulary, item_mapping: Array, predictor: MixturePredictor, directory: str
) -> tuple[StoredColumn, float]:
    """Return the new items, and the drift: the L1 distance of the item counts, as a share of the present entries."""
    counts = vocabulary.values
    previous_counts = np.append(predictor.item_counts, 0)[item_mapping]
    previous_total = predictor.item_counts.sum()
    has_grown = counts / counts.sum() >= parameters.NEW_ITEM_GROWTH * (previous_counts + 1) / max(1, previous_total)
    new_items = np.flatnonzero(has_grown & (counts >= parameters.MIN_CLUSTER_SIZE))
    distance = np.abs(counts - previous_counts).sum() + previous_total - previous_counts.sum()
    sorted_items = new_items[np.argsort(counts[new_items], kind="stable")]
    return write_column(sorted_items, directory), float(distance / max(1, counts.sum()))


def _predict_shard(shard: Shard, item_mapping: Array, predictor: MixturePredictor, directory: str) -> StoredColumn:
    items = item_mapping[shard.items]
    offsets, items = filter_entries(shard.offsets, items, items != UNKNOWN_ITEM)
    no_utilities = items[:0]
    return write_column(
        predictor.predict_indices(TransactionBatch(offsets, items, no_utilities, no_utilities)), directory
    )


def fit_warm_start(
    solver: EMSolver,
    previous: PreviousResult,
    options: ConsolidateOptions,
    selection: ClusterCountSelection | None,
    seed: int,
) -> EMState:
    """Fit the present data, moving as few transactions between the previous clusters as it allows."""
    state = solver.initialize_state(_label_by_previous_or_new, previous=previous)
    new_count = 0
    if len(state.sizes) > previous.cluster_count:
        is_count_limited = bool(options.clusters or options.max_clusters)
        state, new_count = _create_new_clusters(solver, state, previous.cluster_count, is_count_limited)
    target_count = options.get_target_count(
        _choose_count(state.cluster_count, selection, options, previous.is_data_unchanged)
    )
    if previous.is_data_unchanged and state.cluster_count == target_count:
        return state
    report_progress(0.4)

    protected_count = min(new_count, target_count // 2)
    state = solver.run_hard_em(state)
    if state.cluster_count > target_count:
        state = reduce_to_count(solver, state, target_count, protected_count)
    elif state.cluster_count < target_count and (options.clusters or selection):
        state = split_to_count(solver, state, target_count, seed, protected_count)
        state = reduce_to_count(solver, state, target_count, protected_count)
    if solver.is_small:
        state = solver.run_hard_em(state)
        min_improvement = parameters.MIN_WARM_START_IMPROVEMENT
        state = refine_by_split_merge(solver, state, target_count, seed, protected_count, min_improvement)
    if options.clusters:
        return split_to_count(solver, state, target_count, seed, protected_count)
    return prune_clusters(solver, state, protected_count)


def _choose_count(
    current_count: int, selection: ClusterCountSelection | None, options: ConsolidateOptions, is_data_unchanged: bool
) -> int:
    """Keep `current_count` while it scores about as well as any, and does not fall short of `options.max_clusters`.

    Too few clusters cost more than too many, so on changed data the count also rises if the best is well above it.
    """
    if not selection:
        return max(1, current_count)
    best_count = selection.best_count
    min_count = min(selection.acceptable_range[0], best_count) if is_data_unchanged else best_count
    max_count = max(selection.acceptable_range[1], best_count)
    if options.max_clusters and best_count >= options.max_clusters and current_count < min_count:
        return best_count
    tolerance = parameters.CLUSTER_COUNT_TOLERANCE
    return max(1, current_count) if min_count / tolerance <= current_count <= max_count * tolerance else best_count


def _label_by_previous_or_new(shard: WeightedShard, previous: PreviousResult) -> Array:
    """Anchor a transaction at its most frequent new item if half of its items are new. Otherwise keep its label."""
    transactions = shard.transactions
    new_items = previous.new_items.read_all()
    new_item_counts = np.diff(filter_offsets(transactions.offsets, np.isin(transactions.items, new_items)))
    is_new = 2 * new_item_counts >= np.maximum(transactions.lengths, 1)
    new_labels = previous.cluster_count + label_by_anchor(shard, new_items)
    return np.where(is_new, new_labels, read_labels(shard, previous.labels))


def _create_new_clusters(
    solver: EMSolver, state: EMState, previous_count: int, is_count_limited: bool
) -> tuple[EMState, int]:
    """Let the clusters from index `previous_count` grow, and keep those that are large enough and not redundant.

    Return a state in which they come first, and their count.
    """
    schedule = AnnealingSchedule.from_solver(solver, previous_count)
    state = solver.run_hard_em(state, len(schedule.initial_temperatures))
    for _ in range(parameters.MAX_MERGE_ROUNDS):
        merged_state = solver.transform_state(state, _merge_new_clusters, previous_count)
        if merged_state.cluster_count == state.cluster_count:
            break
        state = solver.run_hard_em(merged_state)
    if is_count_limited:
        min_size = int(parameters.MIN_NEW_CLUSTER_SHARE * solver.transaction_count)
    else:
        min_size = compute_min_cluster_size(state, previous_count)
    min_size = max(min_size, parameters.MIN_CLUSTER_SIZE)
    previous_clusters = np.flatnonzero(state.sizes[:previous_count])
    state = solver.transform_state(
        state, remove_clusters, state.cluster_count, min_size, previous_clusters, remove_redundant=True
    )
    new_count = state.cluster_count - len(previous_clusters)
    new_first = np.roll(np.arange(state.cluster_count), -new_count)
    return solver.transform_state(state, relabel_transactions, mapping=new_first), new_count


def _merge_new_clusters(responsibilities: Responsibilities, previous_count: int) -> Responsibilities:
    """Merge each new cluster into another new one under which its members score nearly as well.

    Several items of one new topic may each have anchored a cluster, and each fragment would count against the target.
    """
    totals = responsibilities.compute_totals(previous_count)
    labels, runner_ups = responsibilities.labels, responsibilities.runner_up_clusters
    nearest_clusters, _ = find_majority_labels(labels, runner_ups, len(totals.sizes))
    mapping = np.arange(len(totals.sizes))
    is_near_duplicate = totals.margins < parameters.NEAR_DUPLICATE_MARGIN_RATIO * totals.scores
    is_new_pair = (mapping >= previous_count) & (nearest_clusters >= previous_count)
    for cluster in np.flatnonzero(is_new_pair & is_near_duplicate):
        destination, source = sorted((mapping[cluster], mapping[nearest_clusters[cluster]]))
        mapping[mapping == source] = destination
    return relabel_transactions(responsibilities, mapping=mapping)
