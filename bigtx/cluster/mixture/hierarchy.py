"""Nests the clusters in groups, and those in larger groups, as far as the validation set supports it.

Backward elimination continues below the cluster count, and each cluster joins the group that most of its members go to.
A level is an array with the group of each cluster.
"""

import math
from dataclasses import replace

import numpy as np

from bigtx.cluster.mixture import parameters
from bigtx.cluster.mixture._scoring_kernels import MixtureModel
from bigtx.cluster.mixture.em import EMSolver, EMState, WeightedShard, read_labels
from bigtx.cluster.mixture.responsibilities import Responsibilities, find_majority_labels, map_labels
from bigtx.cluster.mixture.search import reduce_to_count, split_to_count
from bigtx.cluster.mixture.selection import ValidationSet
from bigtx.cluster.validation import compute_standard_error
from bigtx.execution.columns import StoredColumn
from bigtx.execution.executor import Future
from bigtx.utils.jit import Array

# A level's model, its entries by group, and each cluster's group. A plain tuple, so that the model may be a future.
type LevelModel = tuple[MixtureModel, Array, Array]


def compute_level_sizes(cluster_count: int) -> list[int]:
    """Return the number of groups at each level, the finest first."""
    top_count = parameters.TOP_LEVEL_GROUP_COUNT
    level_count = round(math.log(max(1, cluster_count / top_count), parameters.BRANCHING_FACTOR))
    exponents = [level / level_count for level in reversed(range(level_count))]
    return [round(top_count * (cluster_count / top_count) ** exponent) for exponent in exponents]


def find_levels(
    solver: EMSolver,
    state: EMState,
    training_solver: EMSolver,
    training_state: EMState,
    training_model: Future[MixtureModel],
    validation_set: Future[ValidationSet],
    cluster_bits: float,
) -> list[Array]:
    """Return the levels above `state`, the coarsest first. The first level without support ends the search.

    The `training_` arguments are the same clustering without the transactions of `validation_set`, on which it scores
    `cluster_bits`.
    """
    executor = solver.executor
    level_sizes = compute_level_sizes(state.cluster_count)
    if not level_sizes:
        return []
    entry_counts = training_state.totals.entry_counts
    has_related_clusters = executor.submit(
        _is_nearest_cluster_predictive,
        validation_set,
        training_model,
        entry_counts,
        state.responsibilities,
        cluster_bits,
    )
    if not has_related_clusters.result():
        return []

    group_solver = _create_group_solver(solver)
    group_state = group_solver.run_hard_em(state)
    groups = np.arange(len(state.sizes))
    finer_level = (training_model, entry_counts, groups)
    levels: list[Array] = []
    for group_count in level_sizes:
        group_state = reduce_to_count(group_solver, group_state, group_count)
        group_state = split_to_count(group_solver, group_state, group_count, seed=0)
        groups = executor.submit(_nest_groups, state.responsibilities, groups, group_state.responsibilities).result()
        level_state = training_solver.initialize_state(
            label_by_group, responsibilities=state.responsibilities, groups=groups
        )
        coarser_level = (training_solver.run_m_step(level_state), level_state.totals.entry_counts, groups)
        is_supported = executor.submit(
            _is_group_predictive, validation_set, training_model, finer_level, coarser_level, cluster_bits
        )
        if not is_supported.result():
            break
        levels.insert(0, groups)
        finer_level = coarser_level
    return levels


def inherit_levels(
    solver: EMSolver, state: EMState, previous_labels: StoredColumn, previous_levels: list[Array]
) -> list[Array]:
    """Like `find_levels`, but start each level from that of a previous result, whose model gave `previous_labels`."""
    group_solver = _create_group_solver(solver)
    groups = np.arange(len(state.sizes))
    levels: list[Array] = []
    for previous_groups in reversed(previous_levels):
        dense_groups = np.unique(previous_groups, return_inverse=True)[1]
        group_state = group_solver.initialize_state(_label_by_saved_group, labels=previous_labels, groups=dense_groups)
        group_state = group_solver.run_hard_em(group_state, leave_one_out=False)
        nesting = solver.executor.submit(_nest_groups, state.responsibilities, groups, group_state.responsibilities)
        groups = nesting.result()
        levels.insert(0, groups)
    return levels


def label_by_group(shard: WeightedShard, responsibilities: Responsibilities, groups: Array) -> Array:
    return map_labels(shard.slice_responsibilities(responsibilities).labels, groups)


def _label_by_saved_group(shard: WeightedShard, labels: StoredColumn, groups: Array) -> Array:
    return map_labels(read_labels(shard, labels), groups)


def _create_group_solver(solver: EMSolver) -> EMSolver:
    return replace(solver, assign_all=True, max_prior_strength=math.inf)


def _nest_groups(fine: Responsibilities, finer_groups: Array, coarse: Responsibilities) -> Array:
    """Put each of `finer_groups` into the `coarse` cluster with most of its members. Return the level, from 0."""
    parents, _ = find_majority_labels(map_labels(fine.labels, finer_groups), coarse.labels, finer_groups.max() + 1)
    return np.unique(parents, return_inverse=True)[1][finer_groups]


def _is_nearest_cluster_predictive(
    validation_set: ValidationSet,
    model: MixtureModel,
    entry_counts: Array,
    responsibilities: Responsibilities,
    cluster_bits: float,
) -> bool:
    """Test whether the most frequent runner-up of a query's cluster predicts its hidden items.

    This is cheap, and if it fails, no EM iterations need be spent on groups.
    """
    labels, runner_ups = responsibilities.labels, responsibilities.runner_up_clusters
    nearest_clusters, _ = find_majority_labels(labels, runner_ups, len(entry_counts))
    query_clusters = map_labels(validation_set.rank_queries(model).clusters[:, 0], nearest_clusters)
    hits, entries = validation_set.count_hits(model, entry_counts, query_clusters)
    return _is_significant_gain(validation_set, hits, entries, cluster_bits)


def _is_group_predictive(
    validation_set: ValidationSet,
    model: MixtureModel,
    finer_level: LevelModel,
    coarser_level: LevelModel,
    cluster_bits: float,
) -> bool:
    """Test whether a query's coarser group, without its finer group, predicts its hidden items."""
    query_clusters = validation_set.rank_queries(model).clusters[:, 0]
    (finer_hits, finer_entries), (coarser_hits, coarser_entries) = (
        validation_set.count_hits(level_model, entry_counts, map_labels(query_clusters, groups))
        for level_model, entry_counts, groups in (finer_level, coarser_level)
    )
    hits, entries = coarser_hits - finer_hits, coarser_entries - finer_entries
    return _is_significant_gain(validation_set, hits, entries, cluster_bits)


def _is_significant_gain(validation_set: ValidationSet, hits: Array, entries: Array, cluster_bits: float) -> bool:
    bits = validation_set.score_hits(np.maximum(hits, 0), np.maximum(entries, 0)).bits
    min_bits = parameters.MIN_LEVEL_SCORE_RATIO * cluster_bits
    return bool(bits.mean() > max(min_bits, parameters.LEVEL_STANDARD_ERRORS * compute_standard_error(bits)))
