"""The search for a given number of clusters: backward elimination, and split-merge refinement.

EM starts with too many clusters. Each elimination step removes those whose members lose the least log-likelihood by
moving to their runner-up, and runs EM again. Refinement splits every cluster and eliminates again, to escape a local
optimum. Where a function takes `protected_count`, that many clusters from index 0 are never removed.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bigtx.cluster.mixture import parameters
from bigtx.cluster.mixture._kernels import NO_CLUSTER
from bigtx.cluster.mixture.em import EMSolver, EMState, WeightedShard, read_labels
from bigtx.cluster.mixture.responsibilities import (
    ClusterTotals,
    Responsibilities,
    find_majority_labels,
    relabel_transactions,
)
from bigtx.execution.columns import StoredColumn, write_column
from bigtx.execution.executor import SerialExecutor
from bigtx.execution.progress import report_progress, scale_progress
from bigtx.results.assignments import count_labels, rank_by_size
from bigtx.store.shards import Shard, ShardedData, concatenate_shards
from bigtx.utils.arrays import sum_rows
from bigtx.utils.hashing import mix_hashes
from bigtx.utils.jit import Array, uint64


@dataclass(frozen=True)
class AnnealingSchedule:
    """The temperature of each EM iteration of a search."""

    initial_temperatures: list[float]  # after initialization or a split of all clusters
    step_temperatures: list[float]  # after each elimination step
    cooling_temperatures: list[float]  # after the last elimination step
    retention_ratio: float  # the share of the clusters that remain after an elimination step

    @classmethod
    def from_solver(cls, solver: EMSolver, cluster_count: int) -> Self:
        """Large data has large clusters, whose counts a few hard iterations estimate well."""
        if not solver.is_small:
            hard = [parameters.MIN_TEMPERATURE]
            return cls(hard, hard, hard, parameters.LARGE_DATA_RETENTION_RATIO)
        if _estimate_iteration_cost(solver, cluster_count) > parameters.MAX_CHEAP_ITERATION_COST:
            initial_count, step_count, cooling_count = parameters.EXPENSIVE_ITERATION_COUNTS
            retention_ratio = parameters.EXPENSIVE_RETENTION_RATIO
        else:
            initial_count, step_count, cooling_count = parameters.CHEAP_ITERATION_COUNTS
            retention_ratio = parameters.CHEAP_RETENTION_RATIO
        temperature = parameters.INITIAL_TEMPERATURE
        cooling = np.geomspace(temperature, parameters.FINAL_TEMPERATURE, cooling_count).tolist()
        return cls([temperature] * initial_count, [temperature] * step_count, cooling, retention_ratio)


def _estimate_iteration_cost(solver: EMSolver, cluster_count: int) -> int:
    return solver.entry_count * (cluster_count + parameters.ENTRY_COST)


def search_clusters(solver: EMSolver, clope_labels: StoredColumn, target_count: int, exact: bool, seed: int) -> EMState:
    """Fit `target_count` clusters, or unless `exact` at most that many, starting from CLOPE's.

    Large data is searched on a sample if that has enough transactions per cluster. Two iterations then fit the whole.
    """
    share = parameters.SMALL_DATA_MAX_ENTRIES / solver.entry_count
    if solver.is_small or share * solver.transaction_count < parameters.MIN_SAMPLE_CLUSTER_SIZE * target_count:
        return _run_search(solver, clope_labels, target_count, exact, seed)
    sample = solver.select_transactions(0, parameters.SAMPLE_SIZE_MARGIN * share, parameters.SAMPLE_SALT + seed)
    parts = sample.map_shards(_take_weighted_transactions)
    labels = solver.executor.submit(
        _search_sample, parts, clope_labels, target_count, exact, seed, solver.assign_all, solver.work_directory
    ).result()
    state = solver.initialize_state(read_labels, labels=labels)
    for progress in (0.2, 0.6):
        report_progress(progress)
        state = solver.run_hard_em(state)
    return split_to_count(solver, state, target_count, seed) if exact else state


def _run_search(solver: EMSolver, clope_labels: StoredColumn, target_count: int, exact: bool, seed: int) -> EMState:
    state = _initialize_from_clope(solver, clope_labels, target_count)
    with scale_progress(0, 0.25):
        schedule = AnnealingSchedule.from_solver(solver, state.cluster_count)
        state = solver.run_annealed_em(state, schedule.initial_temperatures)
    with scale_progress(0.25, 0.75):
        state = reduce_to_count(solver, state, target_count)
    with scale_progress(0.75, 0.8):
        state = refine_by_split_merge(solver, state, target_count, seed)
    if exact:
        return split_to_count(solver, state, target_count, seed)
    if not solver.is_small:  # after so few iterations, tiny clusters still hide which larger ones are duplicates
        state = solver.run_hard_em(prune_clusters(solver, state))
    return prune_clusters(solver, state)


def _take_weighted_transactions(shard: WeightedShard) -> Shard:
    return shard.transactions.take_rows(np.flatnonzero(shard.weights))


def _search_sample(
    parts: list[Shard],
    clope_labels: StoredColumn,
    target_count: int,
    exact: bool,
    seed: int,
    assign_all: bool,
    work_directory: str,
) -> StoredColumn:
    """Search within one task. Return labels for the whole data, with NO_CLUSTER outside the sample."""
    sample = concatenate_shards(parts)
    dense_items = np.unique(sample.items, return_inverse=True)[1].astype(np.int32)
    solver = EMSolver.from_data(
        SerialExecutor(), ShardedData.from_shard(replace(sample, items=dense_items)), work_directory
    )
    all_clope_labels = clope_labels.read_all()
    sample_clope_labels = write_column(all_clope_labels[sample.rows], work_directory)
    state = _run_search(replace(solver, assign_all=assign_all), sample_clope_labels, target_count, exact, seed)
    labels = np.full(len(all_clope_labels), NO_CLUSTER)
    labels[sample.rows] = state.responsibilities.result().labels
    return write_column(labels, work_directory)


# Initialization


def _initialize_from_clope(solver: EMSolver, clope_labels: StoredColumn, target_count: int) -> EMState:
    """Start from CLOPE's largest clusters, the seeds, and from as many anchor items."""
    seed_count = int(parameters.INITIAL_CLUSTERS_PER_TARGET * target_count)
    max_seed_size = parameters.MAX_SEED_SIZE_RATIO * solver.transaction_count / target_count
    return solver.initialize_state(
        _label_by_seed_or_anchor,
        clope_labels=clope_labels,
        seed_mapping=solver.executor.submit(_select_seed_clusters, clope_labels, seed_count, max_seed_size),
        anchor_items=solver.executor.submit(select_anchor_items, solver.item_counts, seed_count),
        seed_count=seed_count,
        prefer_anchors=not solver.is_small,  # CLOPE saw a sparse sample, in which it joins small topics by chance
    )


def _select_seed_clusters(clope_labels: StoredColumn, seed_count: int, max_size: float) -> Array:
    """Map each of CLOPE's clusters to its index as a seed, or to NO_CLUSTER. A last entry maps NO_CLUSTER to itself."""
    sizes = count_labels(clope_labels.read_all())
    ranks = rank_by_size(np.where(sizes <= max_size, sizes, 0))
    return np.where(ranks < seed_count, ranks, NO_CLUSTER)


def select_anchor_items(item_counts: Array, max_count: int) -> Array:
    """Return the `max_count` most frequent items, by descending count."""
    threshold = np.partition(item_counts, -max_count)[-max_count] if len(item_counts) > max_count else 0
    items = np.flatnonzero(item_counts >= threshold)
    return items[np.argsort(-item_counts[items], kind="stable")[:max_count]]


def label_by_anchor(shard: WeightedShard, anchor_items: Array) -> Array:
    """Label each transaction with the highest index in `anchor_items` of any of its items, or with NO_CLUSTER."""
    items, offsets = shard.transactions.items, shard.transactions.offsets
    ranks = np.zeros(max(items.max(initial=0), anchor_items.max(initial=0)) + 1, np.int32)
    ranks[anchor_items] = np.arange(len(anchor_items)) + 1
    max_ranks = np.maximum.reduceat(np.append(ranks[items], 0), offsets[:-1])
    return np.where(np.diff(offsets) > 0, max_ranks, 0) - 1


def _label_by_seed_or_anchor(
    shard: WeightedShard,
    clope_labels: StoredColumn,
    seed_mapping: Array,
    anchor_items: Array,
    seed_count: int,
    prefer_anchors: bool,
) -> Array:
    seed_labels = seed_mapping[read_labels(shard, clope_labels)]
    anchor_labels = label_by_anchor(shard, anchor_items)
    uses_anchor = ((seed_labels == NO_CLUSTER) | prefer_anchors) & (anchor_labels != NO_CLUSTER)
    return np.where(uses_anchor, seed_count + anchor_labels, seed_labels)


# Backward elimination


def iter_elimination_steps(
    solver: EMSolver, state: EMState, target_count: int, protected_count: int = 0, remove_redundant: bool = False
) -> Iterator[EMState]:
    """Yield the state after each elimination step and its EM iterations, down to `target_count` clusters."""
    initial_count = state.cluster_count
    while state.cluster_count > target_count:
        count = state.cluster_count
        schedule = AnnealingSchedule.from_solver(solver, count)
        state = solver.transform_state(
            state,
            remove_clusters,
            target_count=max(target_count, int(count * schedule.retention_ratio)),
            min_size=compute_min_cluster_size(state, count),
            protected_clusters=np.arange(protected_count),
            remove_redundant=remove_redundant,
        )
        if state.cluster_count == count:
            return
        state = solver.run_annealed_em(state, schedule.step_temperatures)
        report_progress(
            0.85 * (initial_count - state.cluster_count) / (initial_count - target_count)
        )  # cooling is the rest
        yield state


def reduce_to_count(solver: EMSolver, state: EMState, target_count: int, protected_count: int = 0) -> EMState:
    """Eliminate down to at most `target_count` clusters, and cool. `state` must come from an E-step."""
    for reduced_state in iter_elimination_steps(solver, state, target_count, protected_count):
        state = reduced_state
    if len(state.sizes) > target_count:  # a cluster without members may still have weight, and could regain some
        state = solver.transform_state(state, remove_clusters, state.cluster_count, 1, np.arange(protected_count))
    return solver.run_annealed_em(state, AnnealingSchedule.from_solver(solver, target_count).cooling_temperatures)


def prune_clusters(solver: EMSolver, state: EMState, protected_count: int = 0) -> EMState:
    """Remove the clusters that are undersized or redundant."""
    min_size = compute_min_cluster_size(state, state.cluster_count)
    return solver.transform_state(
        state, remove_clusters, state.cluster_count, min_size, np.arange(protected_count), remove_redundant=True
    )


def compute_min_cluster_size(state: EMState, cluster_count: int) -> int:
    average_size = state.sizes.sum() / max(1, cluster_count)
    absolute_minimum = min(parameters.MIN_CLUSTER_SIZE, average_size / 2)
    return int(max(parameters.MIN_CLUSTER_SIZE_RATIO * average_size, absolute_minimum, 1))


def remove_clusters(
    responsibilities: Responsibilities,
    target_count: int,
    min_size: int,
    protected_clusters: Array,
    remove_redundant: bool = False,
) -> Responsibilities:
    """Remove the clusters below `min_size`, and then those with the least removal loss, down to `target_count`.

    Members move to their runner-up, and the remaining clusters are renumbered in order. A cluster that absorbs another
    is not removed in the same step, so more than `target_count` may remain. With `remove_redundant`, the redundant
    clusters are removed in any case. If they are many, no others are, which finds a natural number of clusters.
    """
    labels, runner_ups = responsibilities.labels, responsibilities.runner_up_clusters
    totals = responsibilities.compute_totals()
    sizes = totals.sizes
    nearest_clusters, nearest_votes = find_majority_labels(labels, runner_ups, len(sizes))

    is_protected = np.isin(np.arange(len(sizes) + 1), protected_clusters)  # the last entry stands for NO_CLUSTER
    is_kept = (sizes >= max(1, min(min_size, sizes.max()))) | (is_protected[:-1] & (sizes > 0))
    is_redundant = _find_redundant_clusters(totals, is_kept, nearest_votes)
    is_protected[:-1] |= is_redundant & ~np.append(is_kept, True)[nearest_clusters]  # its duplicate is being removed

    losses = totals.margins / np.maximum(totals.weights, 1) ** parameters.REMOVAL_LOSS_EXPONENT
    candidates = np.flatnonzero(is_kept)[np.argsort(losses[is_kept], kind="stable")]
    max_removals = len(candidates) - target_count
    has_many_redundant = is_redundant.sum() >= parameters.MIN_REDUNDANT_SHARE * len(candidates)
    if remove_redundant and (max_removals <= 0 or has_many_redundant):
        candidates = candidates[is_redundant[candidates]]
        max_removals = len(candidates)
    removals: list[int] = []
    for cluster, nearest_cluster in zip(candidates.tolist(), nearest_clusters[candidates].tolist(), strict=True):
        if len(removals) < max_removals and not is_protected[cluster]:
            is_kept[cluster] = False
            is_protected[nearest_cluster] = True
            removals.append(cluster)

    moved_rows = np.flatnonzero(~np.append(is_kept, True)[labels])
    is_destination = np.append(is_kept, False)
    is_destination[protected_clusters[protected_clusters < len(sizes)]] = False
    unmatched_counts = np.bincount(labels[moved_rows], ~is_destination[runner_ups[moved_rows]], len(sizes))
    is_isolated = ~is_redundant[removals] & (2 * unmatched_counts[removals] > sizes[removals])
    isolated_clusters = np.array(removals, int)[is_isolated]
    fallbacks = _assign_fallback_clusters(isolated_clusters, np.flatnonzero(is_destination), sizes)[labels[moved_rows]]
    labels[moved_rows] = np.where(fallbacks == NO_CLUSTER, runner_ups[moved_rows], fallbacks)
    return relabel_transactions(responsibilities, labels, np.where(is_kept, np.cumsum(is_kept) - 1, NO_CLUSTER))


def _find_redundant_clusters(totals: ClusterTotals, is_kept: Array, nearest_votes: Array) -> Array:
    """Mark duplicate and spurious clusters. `nearest_votes` counts the members with the most frequent runner-up."""
    is_redundant = totals.margins < parameters.DUPLICATE_MARGIN_RATIO * totals.scores
    if is_kept.sum() > parameters.CHANCE_MATCH_CLUSTER_COUNT:
        mean_margins = totals.margins / np.maximum(totals.weights, 1)
        reference_margin = np.quantile(mean_margins[is_kept], parameters.REFERENCE_MARGIN_QUANTILE)
        is_redundant |= mean_margins < parameters.SPURIOUS_MARGIN_RATIO * reference_margin
        has_one_neighbor = nearest_votes > parameters.RUNNER_UP_MAJORITY * totals.sizes
        is_redundant |= has_one_neighbor & (totals.margins < parameters.NEAR_DUPLICATE_MARGIN_RATIO * totals.scores)
    return np.asarray(is_kept & is_redundant)


def _assign_fallback_clusters(isolated_clusters: Array, destinations: Array, sizes: Array) -> Array:
    """Map each of `isolated_clusters` to one of `destinations`, smallest first, and all others to NO_CLUSTER.

    An isolated cluster resembles no destination, so its members would otherwise scatter, or swamp a protected cluster.
    """
    fallbacks = np.full(len(sizes), NO_CLUSTER)
    if len(destinations):
        smallest_first = destinations[np.argsort(sizes[destinations], kind="stable")]
        fallbacks[isolated_clusters] = np.resize(smallest_first, len(isolated_clusters))
    return fallbacks


# Splitting


def refine_by_split_merge(
    solver: EMSolver, state: EMState, target_count: int, seed: int, protected_count: int = 0, min_improvement: float = 0
) -> EMState:
    """Split every cluster and eliminate again, for a few cycles. Return the state with the best mean score.

    To replace the given `state`, which must come from an E-step, another must beat it by the share `min_improvement`.
    """
    affordable_cycles = int(parameters.REFINEMENT_COST_BUDGET / _estimate_iteration_cost(solver, target_count))
    schedule = AnnealingSchedule.from_solver(solver, target_count)
    for cycle in range(min(parameters.MAX_REFINEMENT_CYCLES, affordable_cycles)):
        clusters = protected_count + np.flatnonzero(state.sizes[protected_count:])
        candidate = split_clusters(solver, state, clusters, salt=parameters.MAX_REFINEMENT_CYCLES * seed + cycle)
        candidate = solver.run_annealed_em(candidate, schedule.initial_temperatures)
        candidate = reduce_to_count(solver, candidate, target_count, protected_count)
        if candidate.mean_score > state.mean_score + min_improvement * abs(state.mean_score):
            state = candidate
            min_improvement = 0
    return state


def split_to_count(solver: EMSolver, state: EMState, target_count: int, seed: int, protected_count: int = 0) -> EMState:
    """Remove undersized clusters, and split the largest until there are `target_count`, as far as the data allows."""
    min_size = compute_min_cluster_size(state, target_count)
    for attempt in range(parameters.MAX_SPLIT_ATTEMPTS):
        is_undersized = (state.sizes > 0) & (state.sizes < min(min_size, state.sizes.max()))
        if is_undersized[protected_count:].any():
            state = solver.transform_state(state, remove_clusters, target_count, min_size, np.arange(protected_count))
        elif state.cluster_count >= target_count:
            break
        split_count = min(target_count - state.cluster_count, state.cluster_count)
        largest_clusters = np.argsort(-state.sizes, kind="stable")[:split_count]
        salt = parameters.MAX_SPLIT_ATTEMPTS * seed + attempt + parameters.SPLIT_ATTEMPT_SALT
        state = split_clusters(solver, state, largest_clusters, salt)
        if attempt < parameters.SPLIT_ATTEMPTS_WITH_EM:
            state = solver.run_hard_em(state, parameters.ITERATIONS_AFTER_SPLIT)
    return state


def split_clusters(solver: EMSolver, state: EMState, clusters: Array, salt: int) -> EMState:
    """Split each of `clusters` at the mean of a random projection. Equal transactions stay together."""
    projections = solver.map_shards(_project_transactions, salt=salt)
    return solver.transform_state(state, _split_at_mean, projections, clusters, len(state.sizes))


def _project_transactions(shard: WeightedShard, salt: int) -> Array:
    transactions = shard.transactions
    coefficients = (mix_hashes(transactions.items.astype(uint64), salt) >> uint64(48)).astype(np.int64) - 2**15
    return sum_rows(transactions.offsets, coefficients) // np.maximum(transactions.lengths, 1)


def _split_at_mean(
    responsibilities: Responsibilities, shard_projections: list[Array], clusters: Array, cluster_count: int
) -> Responsibilities:
    projections = np.concatenate(shard_projections)
    labels = responsibilities.labels
    sizes = responsibilities.compute_totals(cluster_count).sizes
    means = np.bincount(labels + 1, projections, cluster_count + 1)[1:] / np.maximum(sizes, 1)
    new_clusters = np.full(cluster_count + 1, NO_CLUSTER)
    new_clusters[clusters] = cluster_count + np.arange(len(clusters))
    is_moved = (new_clusters[labels] != NO_CLUSTER) & (projections > means[labels])
    return relabel_transactions(responsibilities, np.where(is_moved, new_clusters[labels], labels))
