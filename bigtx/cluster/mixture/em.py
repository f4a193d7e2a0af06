"""Leave-one-out, annealed expectation-maximization (EM) for a mixture of multinomials.

M-step: sum the responsibilities by item and cluster. With a Dirichlet prior, these counts are the model.
E-step: score each transaction under the model without its own counts (leave-one-out), so that no cluster keeps a member
merely because it was fitted on it. The responsibilities are the softmax of the best scores at a temperature, which
falls from one iteration to the next (deterministic annealing).

The data is held twice: in shards of transactions for the E-step, and in blocks of items for the M-step. Only the model
and the responsibilities pass between them, as futures. The driver fetches only the totals of each cluster. A state
refers to no earlier state, so the executor frees an iteration's arrays as soon as the next has been computed.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from bigtx.cluster.mixture import parameters
from bigtx.cluster.mixture._kernels import (
    CLUSTER,
    LENGTH,
    MARGIN,
    NO_CLUSTER,
    RUNNER_UP,
    SCORE,
    ItemClusterCounts,
    apply_softmax,
    count_item_clusters,
)
from bigtx.cluster.mixture._scoring_kernels import MixtureModel
from bigtx.cluster.mixture.model import (
    DirichletPrior,
    Ranking,
    build_model,
    compute_min_score,
    compute_prior_normalizer,
    rank_clusters,
)
from bigtx.cluster.mixture.responsibilities import (
    ClusterTotals,
    Responsibilities,
    concatenate_responsibilities,
    relabel_transactions,
)
from bigtx.execution.columns import StoredColumn
from bigtx.execution.executor import Executor, Future
from bigtx.execution.shuffle import ShuffleFile, ShuffleInput, shuffle_partitions, write_shuffle_file
from bigtx.store.shards import Shard, ShardedData
from bigtx.utils import filesystem
from bigtx.utils.arrays import filter_offsets, make_read_only, sort_by_key, to_numpy
from bigtx.utils.hashing import draw_uniform
from bigtx.utils.jit import Array

MAX_WEIGHTED_SCORE = 2**30  # fits the int32 statistics


class WeightedShard(NamedTuple):
    """Consecutive transactions: the unit of work of the E-step."""

    transactions: Shard
    weights: Array  # int32 (transactions,): the weight of each of a transaction's entries; 0 excludes it from the fit
    has_shared_item: Array  # bool (transactions,): whether another transaction has one of its items

    def slice_responsibilities(self, responsibilities: Responsibilities) -> Responsibilities:
        """Return this shard's rows of the responsibilities of the whole data."""
        rows = slice(self.transactions.rows[0], self.transactions.rows[-1] + 1)
        return Responsibilities(responsibilities.slots[rows], responsibilities.statistics[rows])


class ItemBlock(NamedTuple):
    """The inverted index of a range of items: the unit of work of the M-step."""

    offsets: Array  # int64 (items + 1,)
    rows: Array  # int32 (entries,): the transactions that have each item


@dataclass(frozen=True)
class EMState:
    """The driver's view of one set of responsibilities. Clusters may be empty."""

    responsibilities: Future[Responsibilities]
    totals: ClusterTotals
    mean_score: float  # per entry: the log-likelihood ratio against the background; 0 unless an E-step made this state

    @property
    def sizes(self) -> Array:
        return self.totals.sizes

    @property
    def cluster_count(self) -> int:
        return self.totals.cluster_count


@dataclass(frozen=True)
class EMSolver:
    """Runs EM on one data set. It is immutable: each step takes an `EMState` and returns another."""

    executor: Executor
    shards: list[Future[WeightedShard]]
    item_blocks: list[Future[ItemBlock]]
    item_counts: Future[Array]
    transaction_count: int
    entry_count: int  # at least 1
    prior_normalizer: float
    work_directory: str
    max_prior_strength: float = math.inf  # in entries
    assign_all: bool = False  # whether every transaction that has an item gets a cluster

    def run_annealed_em(self, state: EMState, temperatures: Sequence[float], leave_one_out: bool = True) -> EMState:
        """Run one iteration at each temperature."""
        for temperature in temperatures:
            model = self.run_m_step(state)
            state = self.run_e_step(state, model, temperature, leave_one_out)
        return state

    def run_hard_em(self, state: EMState, iteration_count: int = 1, leave_one_out: bool = True) -> EMState:
        """Run iterations in which each transaction goes to its best cluster."""
        return self.run_annealed_em(state, [parameters.MIN_TEMPERATURE] * iteration_count, leave_one_out)

    def run_until_convergence(self, state: EMState, min_cluster_size: int = 0) -> EMState:
        """Run hard EM without leave-one-out, until the labels are those that the model itself predicts.

        Large data gets one iteration. An iteration that shrinks a cluster below `min_cluster_size` is undone, and ends
        the loop.
        """
        for _ in range(parameters.MAX_FINAL_ITERATIONS if self.is_small else 1):
            previous = state
            model = self.run_m_step(previous)
            state = self.run_e_step(previous, model, parameters.MIN_TEMPERATURE, leave_one_out=False)
            if (state.sizes < np.minimum(previous.sizes, min_cluster_size)).any():
                return self.transform_state(state, _undo_moves, previous.responsibilities)
            if self.is_small and self._has_converged(previous, state):
                break
        return state

    def run_m_step(self, state: EMState) -> Future[MixtureModel]:
        block_counts = self.executor.map(
            count_block,
            self.item_blocks,
            responsibilities=state.responsibilities,
            cluster_count=len(state.sizes),
            min_support=1 if self.is_small else parameters.LARGE_DATA_MIN_SUPPORT,
        )
        prior = self.compute_prior(state)
        return self.executor.submit(_merge_block_counts, block_counts, state.totals.weights, self.item_counts, prior)

    def run_e_step(
        self, state: EMState, model: Future[MixtureModel], temperature: float, leave_one_out: bool
    ) -> EMState:
        """Compute new responsibilities under `model`, which must be the M-step of `state`."""
        # While annealing, a cluster that lost members to the background would only shrink further.
        is_annealing = self.is_small and temperature > parameters.MIN_TEMPERATURE
        min_score = -math.inf if self.assign_all or is_annealing else compute_min_score(state.cluster_count)
        parts = self.map_shards(
            _compute_responsibilities,
            model=model,
            previous=state.responsibilities,
            temperature=temperature,
            min_score=min_score,
            leave_one_out=leave_one_out,
            assign_all=self.assign_all,
        )
        return self._create_state(self.executor.submit(concatenate_responsibilities, parts), len(state.sizes))

    def _has_converged(self, previous: EMState, state: EMState) -> bool:
        moved_share = self.executor.submit(_compute_moved_share, previous.responsibilities, state.responsibilities)
        return moved_share.result() < parameters.CONVERGENCE_TOLERANCE

    def compute_prior(self, state: EMState) -> DirichletPrior:
        """Scale the prior to the average cluster of `state`.

        Strong smoothing keeps a cluster from fitting noise. Long transactions give more evidence, and need less.
        """
        total_strength = min(
            parameters.PRIOR_STRENGTH_PER_ENTRY * int(state.totals.entry_counts.sum()),
            parameters.PRIOR_STRENGTH_PER_MEMBER * int(state.sizes.sum()),
        )
        strength = max(1, min(total_strength / max(1, state.cluster_count), self.max_prior_strength))
        return DirichletPrior(
            parameters.WEIGHT_UNIT * strength, parameters.PRIOR_FLATTENING, self.prior_normalizer, self.entry_count
        )

    def initialize_state(self, label_function: Callable[..., Array], **keywords: Any) -> EMState:
        """Assign each transaction to the cluster that `label_function(shard, **keywords)` gives it."""
        slot_count = parameters.SOFT_SLOT_COUNT if self.is_small else 1
        parts = self.map_shards(_initialize_shard, label_function=label_function, slot_count=slot_count, **keywords)
        return self._create_state(self.executor.submit(concatenate_responsibilities, parts))

    def transform_state(
        self, state: EMState, function: Callable[..., Responsibilities], *arguments: Any, **keywords: Any
    ) -> EMState:
        """Apply `function(responsibilities, *arguments, **keywords)` in one task."""
        return self._create_state(self.executor.submit(function, state.responsibilities, *arguments, **keywords))

    def _create_state(self, responsibilities: Future[Responsibilities], min_length: int = 0) -> EMState:
        totals, total_score = self.executor.submit(_summarize_responsibilities, responsibilities, min_length).result()
        return EMState(responsibilities, totals, total_score / parameters.WEIGHT_UNIT / self.entry_count)

    def map_shards[T](self, function: Callable[..., T], **keywords: Any) -> list[Future[T]]:
        return self.executor.map(function, self.shards, **keywords)

    def select_transactions(self, low: float, high: float, salt: int) -> Self:
        """Return a solver that fits only the transactions whose uniform hash under `salt` is in [`low`, `high`)."""
        return replace(self, shards=self.map_shards(_mask_weights, low=low, high=high, salt=salt))

    @property
    def is_small(self) -> bool:
        return self.entry_count <= parameters.SMALL_DATA_MAX_ENTRIES

    @classmethod
    def from_data(cls, executor: Executor, data: ShardedData, work_directory: str) -> Self:
        """Weigh the transactions, and build the inverted index."""
        vocabulary_size, prior_normalizer = executor.submit(_measure_vocabulary, data.item_counts).result()
        total_weight = sum(executor.gather(executor.map(_sum_entry_weights, data.shards)))
        scale = parameters.WEIGHT_UNIT**2 * data.entry_count / max(1, total_weight)
        return cls(
            executor=executor,
            shards=executor.map(_add_weights, data.shards, item_counts=data.item_counts, scale=scale),
            item_blocks=_build_item_blocks(executor, data.shards, vocabulary_size, work_directory),
            item_counts=data.item_counts,
            transaction_count=data.transaction_count,
            entry_count=max(1, data.entry_count),
            prior_normalizer=prior_normalizer,
            work_directory=work_directory,
        )


# The tasks of the M-step


def count_block(
    block: ItemBlock, responsibilities: Responsibilities, cluster_count: int, min_support: int
) -> ItemClusterCounts:
    """Sum the responsibilities by item and cluster. Drop a count from fewer than `min_support` transactions."""
    slots = responsibilities.slots
    capacity = min(len(block.rows) * slots.shape[1], cluster_count * len(block.offsets)) + 1
    counts = ItemClusterCounts(
        lengths=np.empty(len(block.offsets) - 1, np.int32),
        clusters=np.empty(capacity, np.int32),
        weights=np.empty(capacity, np.float32),
        member_counts=np.empty(capacity, np.int32),
    )
    accumulators = np.zeros((cluster_count, 3), np.int64)
    touched_clusters = np.empty(cluster_count + 1, np.int32)
    offsets, rows = make_read_only(block.offsets), make_read_only(block.rows)
    end = count_item_clusters(offsets, rows, make_read_only(slots), min_support, accumulators, touched_clusters, counts)
    return ItemClusterCounts(counts.lengths, counts.clusters[:end], counts.weights[:end], counts.member_counts[:end])


def _merge_block_counts(
    block_counts: list[ItemClusterCounts], cluster_weights: Array, item_counts: Array, prior: DirichletPrior
) -> MixtureModel:
    counts = block_counts[0]
    if len(block_counts) > 1:
        counts = ItemClusterCounts(*map(np.concatenate, zip(*block_counts, strict=True)))
    return build_model(counts, cluster_weights, item_counts, prior)


# The tasks of the E-step


def _compute_responsibilities(
    shard: WeightedShard,
    model: MixtureModel,
    previous: Responsibilities,
    temperature: float,
    min_score: float,
    leave_one_out: bool,
    assign_all: bool,
) -> Responsibilities:
    slot_count = previous.slots.shape[1]
    lengths = shard.transactions.lengths
    clusters, scores = rank_shard(shard, model, previous, max(2, slot_count), assign_all, leave_one_out)

    slots = np.zeros((len(lengths), slot_count, 2), np.int32)
    temperatures = temperature * np.maximum(lengths, 1) ** parameters.TEMPERATURE_LENGTH_EXPONENT
    apply_softmax(clusters, scores, temperatures, shard.weights, min_score, slots)

    floor = np.float32(max(min_score, parameters.SCORE_FLOOR))
    best_scores = np.where(clusters[:, 0] == NO_CLUSTER, 0, np.maximum(scores[:, 0], floor))
    runner_up_scores = np.where(clusters[:, 1] == NO_CLUSTER, max(min_score, 0), np.maximum(scores[:, 1], floor))
    weighted_scores = best_scores * shard.weights
    statistics = np.empty((len(lengths), 4), np.int32)
    statistics[:, RUNNER_UP] = clusters[:, 1]
    statistics[:, SCORE] = np.clip(weighted_scores, 0, MAX_WEIGHTED_SCORE)
    statistics[:, MARGIN] = np.clip((best_scores - runner_up_scores) * shard.weights, 0, MAX_WEIGHTED_SCORE)
    statistics[:, LENGTH] = lengths
    return Responsibilities(slots, statistics, int(weighted_scores.astype(np.int64).sum()))


def rank_shard(
    shard: WeightedShard,
    model: MixtureModel,
    responsibilities: Responsibilities,
    rank_count: int,
    assign_all: bool,
    leave_one_out: bool = True,
) -> Ranking:
    """Rank the clusters of `model`, which was counted from `responsibilities`, for the transactions of `shard`.

    With one slot, that is on large data, a transaction with a certain margin keeps its two best clusters unscored.
    """
    previous = shard.slice_responsibilities(responsibilities)
    margins, scores = previous.statistics[:, MARGIN], previous.statistics[:, SCORE]
    is_certain = np.zeros(len(margins), bool)
    if previous.slots.shape[1] == 1:
        is_certain = (margins > parameters.CERTAIN_MARGIN * shard.weights) & (margins > scores // 2)
        is_certain &= previous.labels != NO_CLUSTER
    ranking = rank_clusters(
        model,
        shard.transactions.offsets,
        shard.transactions.items,
        rank_count,
        excluded_slots=previous.slots if leave_one_out else None,
        row_mask=(shard.weights > 0) & (assign_all | shard.has_shared_item) & ~is_certain,
        assign_all=assign_all,
    )
    weights = np.maximum(shard.weights, 1).astype(np.float32)
    has_runner_up = previous.runner_up_clusters != NO_CLUSTER
    np.copyto(ranking.clusters[:, 0], previous.slots[:, 0, CLUSTER], where=is_certain)
    np.copyto(ranking.clusters[:, 1], previous.runner_up_clusters, where=is_certain)
    np.copyto(ranking.scores[:, 0], scores.astype(np.float32) / weights, where=is_certain)
    np.copyto(ranking.scores[:, 1], (scores - margins).astype(np.float32) / weights, where=is_certain & has_runner_up)
    return ranking


def _summarize_responsibilities(responsibilities: Responsibilities, min_length: int) -> tuple[ClusterTotals, int]:
    return responsibilities.compute_totals(min_length), responsibilities.total_score


# The tasks of the convergence test


def _compute_moved_share(previous: Responsibilities, current: Responsibilities) -> float:
    return float(np.mean(previous.labels != current.labels))


def _undo_moves(current: Responsibilities, previous: Responsibilities) -> Responsibilities:
    """Restore the previous label of every transaction that had one."""
    return relabel_transactions(current, np.where(previous.labels == NO_CLUSTER, current.labels, previous.labels))


# Preparing the data


def read_labels(shard: WeightedShard, labels: StoredColumn) -> Array:
    """A label function for `EMSolver.initialize_state` that reads saved labels."""
    return labels.read_rows(shard.transactions.rows)


def _initialize_shard(
    shard: WeightedShard, label_function: Callable[..., Array], slot_count: int, **keywords: Any
) -> Responsibilities:
    labels = label_function(shard, **keywords)
    return Responsibilities.from_labels(labels, shard.weights, shard.transactions.lengths, slot_count)


def _measure_vocabulary(item_counts: Array) -> tuple[int, float]:
    return len(item_counts), compute_prior_normalizer(item_counts, parameters.PRIOR_FLATTENING) or 1.0


def _compute_entry_weights(lengths: Array) -> Array:
    discounted_lengths = np.maximum(lengths - parameters.LENGTH_DISCOUNT, 0)
    return np.asarray(discounted_lengths / np.maximum(lengths, 1) ** parameters.LENGTH_EXPONENT)


def _sum_entry_weights(shard: Shard) -> int:
    """Sum in integer units, so that the total does not depend on the sharding."""
    return int((parameters.WEIGHT_UNIT * shard.lengths * _compute_entry_weights(shard.lengths)).astype(np.int64).sum())


def _add_weights(shard: Shard, item_counts: Array, scale: float) -> WeightedShard:
    weights = np.ceil(np.minimum(scale * _compute_entry_weights(shard.lengths), parameters.MAX_ENTRY_WEIGHT))
    is_shared = item_counts > 1
    shared_offsets = shard.offsets if is_shared.all() else filter_offsets(shard.offsets, is_shared[shard.items])
    return WeightedShard(shard, weights.astype(np.int32), np.diff(shared_offsets) > 0)


def _mask_weights(shard: WeightedShard, low: float, high: float, salt: int) -> WeightedShard:
    draws = draw_uniform(shard.transactions.keys, salt)
    return shard._replace(weights=np.where((draws >= low) & (draws < high), shard.weights, 0))


def _build_item_blocks(
    executor: Executor, shards: list[Future[Shard]], vocabulary_size: int, work_directory: str
) -> list[Future[ItemBlock]]:
    """Shuffle the entries by item into as many blocks as there are shards."""
    if len(shards) == 1:
        return executor.map(_invert_shard, shards, vocabulary_size=vocabulary_size)
    bounds = np.linspace(0, vocabulary_size, len(shards) + 1).astype(int)
    shuffle_files = executor.gather(executor.map(_partition_by_item, shards, bounds=bounds, directory=work_directory))
    return executor.map(_read_item_block, shuffle_partitions(shuffle_files, executor), pairwise(bounds.tolist()))


def _expand_rows(shard: Shard) -> Array:
    return np.repeat(shard.rows.astype(np.int32), shard.lengths)


def _group_by_item(items: Array, rows: Array, item_count: int) -> ItemBlock:
    order, offsets = sort_by_key(items, item_count)
    return ItemBlock(offsets, rows[order])


def _invert_shard(shard: Shard, vocabulary_size: int) -> ItemBlock:
    return _group_by_item(shard.items, _expand_rows(shard), vocabulary_size)


def _partition_by_item(shard: Shard, bounds: Array, directory: str) -> ShuffleFile:
    block_count = len(bounds) - 1
    item_to_block = np.repeat(np.arange(block_count, dtype=np.int32), np.diff(bounds))
    order, block_offsets = sort_by_key(item_to_block[shard.items], block_count)
    table = pa.table({"item": shard.items[order], "row": _expand_rows(shard)[order]})
    return write_shuffle_file(f"{directory}/entries-{filesystem.generate_token()}", table, block_offsets)


def _read_item_block(entries: ShuffleInput, item_range: tuple[int, int]) -> ItemBlock:
    start, end = item_range
    table = entries.read_batch()
    return _group_by_item(to_numpy(table["item"]) - np.int32(start), to_numpy(table["row"]), end - start)
