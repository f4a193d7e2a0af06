"""Model selection: the held-out score, and the validation curve that chooses the number of clusters.

The score is item completion. Some items of a held-out transaction are hidden, and the others choose its cluster. A
hidden item scores log2 of its probability under that cluster's counts over its overall probability, in bits.

The curve comes from backward elimination on the training part of the data, scored after each step. It uses neither the
seed nor CLOPE. So the cluster count and the verdict depend on the data alone, and the curve's own clusters are an
independent reference for the stability of the final ones.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from bigtx.cluster.mixture import parameters
from bigtx.cluster.mixture._kernels import NO_CLUSTER
from bigtx.cluster.mixture._scoring_kernels import MixtureModel
from bigtx.cluster.mixture.em import EMSolver, EMState, WeightedShard, read_labels
from bigtx.cluster.mixture.model import Ranking, compute_min_score, get_member_counts, rank_clusters
from bigtx.cluster.mixture.responsibilities import ClusterTotals, Responsibilities
from bigtx.cluster.mixture.search import (
    AnnealingSchedule,
    iter_elimination_steps,
    label_by_anchor,
    reduce_to_count,
    select_anchor_items,
    split_clusters,
)
from bigtx.cluster.validation import Sample, compute_standard_error
from bigtx.execution.columns import StoredColumn, concatenate_columns, write_column
from bigtx.execution.executor import Future, SerialExecutor
from bigtx.execution.progress import scale_progress
from bigtx.options.methods import ConsolidateOptions
from bigtx.results.assignments import build_contingency_table, count_labels
from bigtx.store.shards import Shard, concatenate_shards
from bigtx.utils.arrays import expand_row_indices
from bigtx.utils.hashing import draw_uniform
from bigtx.utils.jit import Array

NOT_FITTED = -2  # the reference label of a transaction outside the training part


# The held-out score


class HeldOutScore(NamedTuple):
    bits: Array  # float64 (transactions,): the mean over each transaction's hidden items
    smoothing: float  # the strength that maximizes the mean of `bits`


class ValidationSet(NamedTuple):
    """Held-out transactions, and their queries. A query is a transaction with one fold of its items hidden."""

    transactions: Shard
    queries: Shard  # their visible items
    hidden_items: Array  # int32 (hidden,)
    query_indices: Array  # int64 (hidden,)
    transaction_indices: Array  # int64 (hidden,)
    base_rates: Array  # float64 (hidden,): the item's share of the entries of all items that its query does not show

    def rank_queries(self, model: MixtureModel) -> Ranking:
        return rank_clusters(model, self.queries.offsets, self.queries.items, 1)

    def count_hits(self, model: MixtureModel, entry_counts: Array, query_clusters: Array) -> tuple[Array, Array]:
        """Return the numerator and the denominator of each hidden item's lift in its query's cluster, unsmoothed.

        The numerator is the item's count over its base rate. The denominator is the cluster's entries, without those
        of the visible items, which a hidden item cannot be.
        """
        rows = expand_row_indices(self.queries.offsets)
        visible_counts = get_member_counts(model, self.queries.items, query_clusters[rows])
        eligible_entries = np.append(entry_counts, 0)[query_clusters] - np.bincount(
            rows, visible_counts, len(query_clusters)
        )
        hits = get_member_counts(model, self.hidden_items, query_clusters[self.query_indices])
        return hits / self.base_rates, eligible_entries[self.query_indices]

    def score_hits(self, hits: Array, entries: Array) -> HeldOutScore:
        """Score the output of `count_hits` at the best smoothing strength."""
        scores = (
            HeldOutScore(self.aggregate_bits(np.log2((hits + strength) / (entries + strength))), float(strength))
            for strength in parameters.SMOOTHING_STRENGTHS
        )
        return max(scores, key=lambda score: score.bits.mean())

    def aggregate_bits(self, item_bits: Array) -> Array:
        """Return the mean over each transaction's hidden items."""
        return np.asarray(np.bincount(self.transaction_indices, item_bits) / np.bincount(self.transaction_indices))


def compute_validation_share(solver: EMSolver) -> float:
    return min(parameters.VALIDATION_SHARE, parameters.MAX_VALIDATION_ENTRIES / solver.entry_count)


def draw_validation_set(solver: EMSolver) -> Future[ValidationSet] | None:
    """Hold out the transactions with the lowest hashes under VALIDATION_SALT. Return None if they are too few."""
    parts = solver.map_shards(_take_held_out_transactions, share=compute_validation_share(solver))
    validation_set = solver.executor.submit(_build_validation_set, parts, solver.item_counts)
    transaction_count = solver.executor.submit(_count_scored_transactions, validation_set).result()
    return validation_set if transaction_count >= parameters.MIN_VALIDATION_TRANSACTIONS else None


def _take_held_out_transactions(shard: WeightedShard, share: float) -> Shard:
    transactions = shard.transactions
    lengths = transactions.lengths
    is_drawn = draw_uniform(transactions.keys, parameters.VALIDATION_SALT) < share
    return transactions.take_rows(
        np.flatnonzero(is_drawn & (lengths > 1) & (lengths <= parameters.MAX_VALIDATION_LENGTH))
    )


def _build_validation_set(parts: list[Shard], item_counts: Array) -> ValidationSet:
    transactions = concatenate_shards(parts).sort_by_key()
    fold_counts = np.minimum(transactions.lengths, parameters.FOLD_COUNT)
    max_queries = max(1, parameters.MAX_VALIDATION_ENTRIES // max(1, len(transactions.items)))
    query_transactions = np.repeat(np.arange(len(transactions)), np.minimum(fold_counts, max_queries))
    copies = transactions.take_rows(query_transactions)

    # A transaction's queries hide consecutive folds, from a random one.
    query_fold_counts = fold_counts[query_transactions]
    first_folds = (draw_uniform(copies.keys, parameters.FOLD_SALT) * query_fold_counts).astype(int)
    folds = first_folds + np.arange(len(copies)) - np.searchsorted(query_transactions, query_transactions)
    entry_queries = expand_row_indices(copies.offsets)
    positions = np.arange(len(entry_queries)) - copies.offsets[entry_queries]
    is_hidden = (positions + folds[entry_queries]) % query_fold_counts[entry_queries] == 0

    queries = copies.filter_entries(~is_hidden)
    hidden_items, query_indices = copies.items[is_hidden], entry_queries[is_hidden]
    # Every item gets half a count, and a hidden item's own occurrence is subtracted.
    total_count = item_counts.sum() + len(item_counts) / 2
    eligible_counts = total_count - np.bincount(
        expand_row_indices(queries.offsets), item_counts[queries.items], len(queries)
    )
    base_rates = (item_counts[hidden_items] - 0.5) / eligible_counts[query_indices]
    return ValidationSet(
        transactions, queries, hidden_items, query_indices, query_transactions[query_indices], base_rates
    )


def _count_scored_transactions(validation_set: ValidationSet) -> int:
    return int(validation_set.transaction_indices.max(initial=-1)) + 1


def score_model(
    validation_set: ValidationSet, model: MixtureModel, totals: ClusterTotals, assign_all: bool = False
) -> HeldOutScore:
    clusters, scores = validation_set.rank_queries(model)
    is_assigned = assign_all | (scores[:, 0] > compute_min_score(totals.cluster_count))
    query_clusters = np.where(is_assigned, clusters[:, 0], NO_CLUSTER)
    return validation_set.score_hits(*validation_set.count_hits(model, totals.entry_counts, query_clusters))


# The validation curve


@dataclass(frozen=True)
class CurvePoint:
    """The field names are keys of the summary."""

    clusters: int
    bits: float


@dataclass(frozen=True)
class ClusterCountSelection:
    best_count: int
    acceptable_range: tuple[int, int]  # the counts whose score is not significantly below the best
    reference_labels: StoredColumn  # at the count that the options ask for; NOT_FITTED outside the training part
    curve: list[CurvePoint]  # by descending count; empty if the data is too small to score
    best_bits: list[float]  # of each held-out transaction, at the curve's maximum
    best_smoothing: float | None


def select_cluster_count(solver: EMSolver, options: ConsolidateOptions) -> ClusterCountSelection | None:
    """Trace the validation curve, and choose a count from it. Return None if the data is too small to score."""
    validation_set = draw_validation_set(solver)
    if validation_set is None:
        return None
    training_solver = _select_training_part(solver)
    counts, scores, saved_labels = [], [], []
    with scale_progress(0.1, 0.95):
        for state, score in _iter_validation_curve(training_solver, validation_set):
            counts.append(state.cluster_count)
            scores.append(score)
            saved_labels.append(_save_labels(training_solver, state))  # so that no state has to stay in memory
    bits = [score.bits for score in scores]
    best_count = choose_count_from_curve(counts, bits)

    target_count = options.get_target_count(best_count)
    nearest_point = max((index for index, count in enumerate(counts) if count >= target_count), default=0)
    reference_labels = saved_labels[nearest_point]
    if solver.is_small or counts[nearest_point] > parameters.MAX_REFERENCE_COUNT_RATIO * target_count:
        schedule = AnnealingSchedule.from_solver(training_solver, target_count)
        state = training_solver.initialize_state(read_labels, labels=reference_labels)
        state = training_solver.run_annealed_em(state, schedule.step_temperatures[:1])
        reference_labels = _save_labels(training_solver, reduce_to_count(training_solver, state, target_count))

    best_score = max(scores, key=lambda score: score.bits.mean())
    acceptable_counts = [
        count
        for count, point_bits in zip(counts, bits, strict=True)
        if not _is_significant_drop(point_bits, best_score.bits, parameters.SMALL_DROP_RATIO)
    ]
    return ClusterCountSelection(
        best_count=best_count,
        acceptable_range=(min(acceptable_counts), max(acceptable_counts)),
        reference_labels=reference_labels,
        curve=[CurvePoint(count, float(point_bits.mean())) for count, point_bits in zip(counts, bits, strict=True)],
        best_bits=best_score.bits.tolist(),
        best_smoothing=best_score.smoothing,
    )


def select_default_count(solver: EMSolver, options: ConsolidateOptions, default_count: int) -> ClusterCountSelection:
    """Take `default_count` for data that is too small to score, and fit only the reference clustering."""
    training_solver = _select_training_part(solver)
    target_count = options.get_target_count(default_count)
    state = _initialize_from_anchors(training_solver, 2 * target_count)
    reference_labels = _save_labels(training_solver, reduce_to_count(training_solver, state, target_count))
    return ClusterCountSelection(default_count, (default_count, default_count), reference_labels, [], [], None)


def compute_best_bits(sample: Sample, work_directory: str) -> Array | None:
    """For the permutation test: trace the curve of `sample` in this task, and return the bits at its maximum."""
    solver = EMSolver.from_data(SerialExecutor(), sample.to_data(), work_directory)
    validation_set = draw_validation_set(solver)
    if validation_set is None:
        return None
    curve = _iter_validation_curve(_select_training_part(solver), validation_set)
    return max((score.bits for _, score in curve), key=np.mean)


def _iter_validation_curve(
    solver: EMSolver, validation_set: Future[ValidationSet]
) -> Iterator[tuple[EMState, HeldOutScore]]:
    """Yield each state of the backward elimination with its score, until the score has dropped far below the best."""
    state = _initialize_from_anchors(solver, _compute_start_count(solver.transaction_count))
    # Unlike the list itself, its iterator releases the first state once it is exhausted.
    states = chain(iter([state]), iter_elimination_steps(solver, state, 2, remove_redundant=True))
    curve_bits = []
    for state in states:
        score = solver.executor.submit(score_model, validation_set, solver.run_m_step(state), state.totals).result()
        yield state, score
        curve_bits.append(score.bits)
        if _is_significant_drop(score.bits, max(curve_bits, key=np.mean), parameters.LARGE_DROP_RATIO):
            return


def choose_count_from_curve(counts: Sequence[int], bits: Sequence[Array]) -> int:
    """Choose a cluster count, given descending `counts` and the held-out `bits` at each.

    Well-separated clusters give a cliff, whose edge is their number. Otherwise the peak is too flat to locate through
    the noise, but the slope below it is steep, so the peak is extrapolated from the knee.
    """
    best_bits = max(bits, key=np.mean)
    best_mean = best_bits.mean()
    means = np.array([point_bits.mean() for point_bits in bits])
    errors = np.array([compute_standard_error(best_bits - point_bits) for point_bits in bits])
    tolerances = np.maximum(parameters.TIE_STANDARD_ERRORS * errors, parameters.TIE_SCORE_RATIO * best_mean)
    edge = int(np.flatnonzero(means >= best_mean - tolerances)[-1])
    if best_mean <= 0 or edge == len(means) - 1 or _is_cliff(bits[edge + 1], best_bits):
        return max(1, counts[edge])
    smoothed_means = np.convolve(np.pad(means, 1, "edge"), parameters.CURVE_SMOOTHING_WINDOW, "valid")
    peak = int(smoothed_means.argmax())
    ascending_means = np.minimum.accumulate(smoothed_means[peak:])[::-1]
    log_counts = np.log(np.maximum(counts[peak:], 1))[::-1]
    knee = math.exp(np.interp(parameters.KNEE_SCORE_RATIO * smoothed_means[peak], ascending_means, log_counts))
    return min(counts[0], round(parameters.PEAK_TO_KNEE_RATIO * knee))


def _is_significant_drop(bits: Array, best_bits: Array, min_ratio: float) -> bool:
    drops = best_bits - bits
    min_drop = min(min_ratio * best_bits.mean(), parameters.LARGE_DROP_BITS)
    return bool(drops.mean() > max(min_drop, parameters.DROP_STANDARD_ERRORS * compute_standard_error(drops)))


def _is_cliff(bits: Array, best_bits: Array) -> bool:
    """Test the lower confidence bound of the drop. On a gentle slope, noise alone makes some drops look large."""
    drops = best_bits - bits
    lower_bound = drops.mean() - parameters.CLIFF_STANDARD_ERRORS * compute_standard_error(drops)
    return bool(lower_bound > min(parameters.LARGE_DROP_RATIO * best_bits.mean(), parameters.LARGE_DROP_BITS))


def _select_training_part(solver: EMSolver) -> EMSolver:
    excluded_share = parameters.VALIDATION_SHARE if solver.is_small else parameters.LARGE_DATA_EXCLUDED_SHARE
    return solver.select_transactions(excluded_share, 1, parameters.VALIDATION_SALT)


def _compute_start_count(transaction_count: int) -> int:
    """Return a cluster count that is certainly too high, but no higher, since each cluster costs time."""
    count = int(parameters.START_CLUSTERS_PER_SQRT * math.sqrt(transaction_count))
    max_count = transaction_count // parameters.START_MIN_AVERAGE_SIZE
    min_count = transaction_count // parameters.START_MAX_AVERAGE_SIZE
    return max(2, min(max_count, count), min_count)


def _initialize_from_anchors(solver: EMSolver, cluster_count: int) -> EMState:
    anchor_items = solver.executor.submit(select_anchor_items, solver.item_counts, cluster_count)
    state = solver.initialize_state(label_by_anchor, anchor_items=anchor_items)
    for salt in range(parameters.MAX_INITIAL_SPLITS):
        if 2 * state.cluster_count <= cluster_count:
            state = split_clusters(solver, state, np.flatnonzero(state.sizes), salt)
    schedule = AnnealingSchedule.from_solver(solver, state.cluster_count)
    return solver.run_annealed_em(state, schedule.initial_temperatures)


def _save_labels(solver: EMSolver, state: EMState) -> StoredColumn:
    parts = solver.map_shards(_write_labels, responsibilities=state.responsibilities, directory=solver.work_directory)
    return concatenate_columns(solver.executor.gather(parts))


def _write_labels(shard: WeightedShard, responsibilities: Responsibilities, directory: str) -> StoredColumn:
    labels = shard.slice_responsibilities(responsibilities).labels
    return write_column(np.where(shard.weights > 0, labels, NOT_FITTED), directory)


def compute_stabilities(labels: Array, reference_labels: Array, cluster_count: int) -> Array:
    """Return each cluster's highest Jaccard index with a reference cluster, over the transactions that both fitted."""
    is_fitted = reference_labels != NOT_FITTED
    labels, reference_labels = labels[is_fitted], reference_labels[is_fitted]
    clusters, reference_clusters, intersections = build_contingency_table(labels, reference_labels)
    unions = count_labels(labels)[clusters] + count_labels(reference_labels)[reference_clusters] - intersections
    stabilities = np.zeros(cluster_count)
    np.maximum.at(stabilities, clusters, intersections / unions)
    return stabilities
