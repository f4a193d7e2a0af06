"""The stages of a fit, in order: search or warm start, hard labels, and then score, calibration and levels."""

import math
from dataclasses import dataclass, replace

import numpy as np

from bigtx.cluster.mixture import parameters
from bigtx.cluster.mixture._kernels import SCORE
from bigtx.cluster.mixture._scoring_kernels import MixtureModel
from bigtx.cluster.mixture.calibration import (
    Calibration,
    MixingProportions,
    build_assignment_columns,
    fit_calibration,
)
from bigtx.cluster.mixture.em import EMSolver, EMState, WeightedShard, rank_shard
from bigtx.cluster.mixture.hierarchy import find_levels, inherit_levels, label_by_group
from bigtx.cluster.mixture.model import DirichletPrior
from bigtx.cluster.mixture.responsibilities import Responsibilities, relabel_transactions
from bigtx.cluster.mixture.search import compute_min_cluster_size, search_clusters
from bigtx.cluster.mixture.selection import (
    ClusterCountSelection,
    ValidationSet,
    compute_validation_share,
    draw_validation_set,
    score_model,
)
from bigtx.cluster.mixture.warm_start import PreviousResult, fit_warm_start
from bigtx.execution.columns import StoredColumn, concatenate_named_columns, write_columns
from bigtx.execution.executor import Future
from bigtx.execution.progress import report_progress, scale_progress
from bigtx.options.methods import ConsolidateOptions
from bigtx.results.assignments import rank_by_size
from bigtx.utils.jit import Array


@dataclass(frozen=True)
class FittedMixture:
    """Clusters are indexed from 0 by descending size."""

    model: Future[MixtureModel]
    prior: DirichletPrior
    calibration: Calibration
    columns: dict[str, StoredColumn]  # of the assignments
    sizes: Array
    levels: list[Array]  # each cluster's group, the coarsest level first
    held_out_bits: Array | None  # of each transaction of the validation set


def fit_mixture(
    solver: EMSolver,
    clope_labels: StoredColumn,
    options: ConsolidateOptions,
    selection: ClusterCountSelection | None,
    previous: PreviousResult | None,
    seed: int,
) -> FittedMixture:
    solver = replace(solver, assign_all=bool(options.clusters))
    if (
        selection
        and selection.best_smoothing
        and options.get_target_count(selection.best_count) >= selection.best_count
    ):
        solver = replace(solver, max_prior_strength=parameters.MAX_PRIOR_STRENGTH_RATIO * selection.best_smoothing)
    requested_counts = (options.clusters, options.max_clusters)
    with scale_progress(0, 0.6):  # about the shares of the time on a large log
        if previous:
            state = fit_warm_start(solver, previous, options, selection, seed)
        else:
            count = options.get_target_count(selection.best_count if selection else 1)
            target_count = options.get_target_count(math.ceil(parameters.TARGET_COUNT_SLACK * count))
            state = search_clusters(solver, clope_labels, target_count, exact=count in requested_counts, seed=seed)
    with scale_progress(0.6, 0.7):
        state = _compute_hard_labels(solver, state, exact=state.cluster_count in requested_counts)
    with scale_progress(0.7, 1):
        return _finalize_model(solver, state, previous)


def _compute_hard_labels(solver: EMSolver, state: EMState, exact: bool) -> EMState:
    """Give each transaction the cluster that the saved model will predict, and renumber the clusters by size.

    If the count is to be `exact`, stop before a cluster becomes undersized.
    """
    min_size = compute_min_cluster_size(state, state.cluster_count) if exact else 0
    converged = solver.run_until_convergence(state, min_size)
    return solver.transform_state(
        converged, _finalize_labels, state.responsibilities, rank_by_size(converged.sizes)[:-1]
    )


def _finalize_labels(converged: Responsibilities, leave_one_out: Responsibilities, mapping: Array) -> Responsibilities:
    """Keep the leave-one-out statistics of transactions that did not move. Without it, margins are too high."""
    is_unmoved = (converged.labels == leave_one_out.labels) & (leave_one_out.statistics[:, SCORE] > 0)
    statistics = np.where(is_unmoved[:, None], leave_one_out.statistics, converged.statistics)
    return relabel_transactions(Responsibilities(converged.slots, statistics), mapping=mapping, hard=True)


def _finalize_model(solver: EMSolver, state: EMState, previous: PreviousResult | None) -> FittedMixture:
    """Score and calibrate the hard labels of `state`, find their levels, and write the assignments."""
    executor = solver.executor
    proportions = MixingProportions.from_sizes(state.sizes, None if solver.assign_all else solver.transaction_count)
    calibration = Calibration()
    held_out_bits = None
    levels = []
    if previous and state.cluster_count:
        levels = inherit_levels(solver, state, previous.labels, previous.levels)

    validation_set = draw_validation_set(solver)
    if validation_set is not None:
        training_solver = solver.select_transactions(compute_validation_share(solver), 1, parameters.VALIDATION_SALT)
        training_state = training_solver.initialize_state(
            label_by_group, responsibilities=state.responsibilities, groups=np.arange(len(state.sizes))
        )
        training_model = training_solver.run_m_step(training_state)
        score = executor.submit(score_model, validation_set, training_model, training_state.totals, solver.assign_all)
        calibration = executor.submit(_calibrate_model, validation_set, training_model, proportions).result()
        held_out_bits = score.result().bits
        with scale_progress(0.3, 0.6):
            if not levels:
                mean_bits = float(held_out_bits.mean())
                levels = find_levels(
                    solver, state, training_solver, training_state, training_model, validation_set, mean_bits
                )

    model = solver.run_m_step(state)
    report_progress(0.75)
    column_parts = solver.map_shards(
        _write_assignments,
        model=model,
        responsibilities=state.responsibilities,
        calibration=calibration,
        proportions=proportions,
        assign_all=solver.assign_all,
        directory=solver.work_directory,
    )
    return FittedMixture(
        model=model,
        prior=solver.compute_prior(state),
        calibration=calibration,
        columns=concatenate_named_columns(executor.gather(column_parts)),
        sizes=state.sizes[: state.cluster_count].copy(),
        levels=levels,
        held_out_bits=held_out_bits,
    )


def _calibrate_model(validation_set: ValidationSet, model: MixtureModel, proportions: MixingProportions) -> Calibration:
    return fit_calibration(validation_set.transactions, model, proportions)


def _write_assignments(
    shard: WeightedShard,
    model: MixtureModel,
    responsibilities: Responsibilities,
    calibration: Calibration,
    proportions: MixingProportions,
    assign_all: bool,
    directory: str,
) -> dict[str, StoredColumn]:
    """The confidences are leave-one-out, so that a transaction's own counts do not raise them."""
    ranking = rank_shard(shard, model, responsibilities, parameters.POSTERIOR_CLUSTER_COUNT, assign_all)
    posteriors = calibration.compute_posteriors(ranking, shard.transactions.lengths, proportions)
    labels = shard.slice_responsibilities(responsibilities).labels
    return write_columns(build_assignment_columns(labels, ranking, posteriors), directory)
