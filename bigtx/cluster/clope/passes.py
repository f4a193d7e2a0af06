"""The CLOPE algorithm: passes that move each transaction to the cluster that increases the profit most.

    profit = sum over clusters of (entries * size / width ** repulsion) / transactions

where a cluster has `size` transactions, `entries` item occurrences and `width` distinct items. There are three forms:

- `fit_parallel` divides a pass into rounds. A round's transactions are assigned against a frozen index, and their moves
  are then applied together. A transaction's round depends only on its key, so the shards do not affect the result.
- `fit_sequential` is the published algorithm, which updates the index after every transaction.
- `fit_sampled` runs the parallel form on a sample in one task, and assigns all transactions to its clusters.
"""

import itertools
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from bigtx.cluster.clope._index_kernels import ENTRIES, NONE, SIZE, WIDTH, InvertedIndex
from bigtx.cluster.clope._kernels import (
    HotItemBitsets,
    SearchState,
    fill_width_powers,
    find_best_clusters,
    find_merge_partners,
)
from bigtx.cluster.clope._sequential_kernels import (
    CLUSTER_COUNT,
    LOG_LENGTH,
    MAX_SKIPPED_LISTS,
    SequentialState,
    fill_cluster_signatures,
    move_sequentially,
)
from bigtx.cluster.clope.index import (
    ClusteringState,
    allocate_index,
    build_compact_index,
    build_histograms,
    ensure_capacity,
    extract_postings,
)
from bigtx.cluster.clope.replication import JournalEntry, ReplicatedClustering
from bigtx.cluster.validation import Sample
from bigtx.execution.columns import StoredColumn, concatenate_columns, write_column
from bigtx.execution.executor import Executor, Future, SerialExecutor
from bigtx.store.shards import Shard, ShardedData, concatenate_shards
from bigtx.store.vocabulary import Vocabulary, make_vocabulary
from bigtx.utils.jit import Array, uint64

SEQUENTIAL_START_SIZE = 1000  # transactions; in a round against an empty index, each would create its own cluster
ROUND_GROWTH_FACTOR = 1.25  # of the assigned data in the first pass; more would create many copies of one cluster
REFINEMENT_BOUNDS = np.linspace(0, 1, 9).tolist()  # eight rounds a pass, so that few transactions move at once
MAX_REFINEMENT_PASSES = 8  # bounds the time if the profit keeps increasing slowly
PROFIT_TOLERANCE = 0.01  # refinement stops once a pass increases the profit by no more than this fraction
MAX_BITSET_WORDS = 64  # of hot items, for each cluster
MAX_TOTAL_BITSET_WORDS = 2**25  # for all clusters; words that are never touched take no memory


class Objective(NamedTuple):
    profit: float
    cluster_count: int  # without empty clusters


@dataclass(frozen=True)
class ClopeFit:
    labels: StoredColumn
    profit: float
    cluster_count: int


# The parallel form


def fit_parallel(executor: Executor, data: ShardedData, repulsion: float, scratch: str) -> ClopeFit:
    clustering = ReplicatedClustering(executor, data, scratch)
    objective = run_passes(clustering, repulsion)
    return ClopeFit(clustering.save_labels(), *objective)


def run_passes(clustering: ReplicatedClustering, repulsion: float) -> Objective:
    """Assign every transaction, and then alternate merges and refinement passes while the profit increases.

    Simultaneous moves can decrease the profit, so `clustering` is rolled back to the best state at the end.
    """
    assign = partial(assign_clusters, repulsion=repulsion)

    def take_snapshot() -> _Snapshot:
        return _Snapshot(clustering.submit(compute_objective, repulsion).result(), clustering.journal)

    _run_first_pass(clustering, repulsion)
    best = take_snapshot()
    for pass_number in range(1, MAX_REFINEMENT_PASSES + 1):
        previous_profit = best.objective.profit
        _merge_clusters(clustering, repulsion)
        after_merges = take_snapshot()
        clustering.run_rounds(assign, REFINEMENT_BOUNDS, salt=pass_number, title=f"CLOPE, refinement {pass_number}")
        after_moves = take_snapshot()
        best = max(best, after_merges, after_moves, key=lambda snapshot: snapshot.objective.profit)
        if best.objective.profit <= previous_profit * (1 + PROFIT_TOLERANCE):
            break
    clustering.journal = best.journal
    return best.objective


class _Snapshot(NamedTuple):
    objective: Objective
    journal: tuple[JournalEntry, ...]


def _run_first_pass(clustering: ReplicatedClustering, repulsion: float) -> None:
    """Cluster about `SEQUENTIAL_START_SIZE` transactions sequentially, and the others in rounds of growing size."""
    executor, data = clustering.executor, clustering.data
    bounds = [min(1.0, SEQUENTIAL_START_SIZE / data.transaction_count)]
    while bounds[-1] < 1:
        bounds.append(min(1.0, bounds[-1] * ROUND_GROWTH_FACTOR))
    initial_parts = executor.map(Shard.select_hash_range, data.shards, hash_range=(0, bounds[0]))
    initial_shard = executor.submit(_concatenate_in_key_order, initial_parts)
    clustering.run_single_task_round(initial_shard, partial(_assign_sequentially, repulsion=repulsion, max_passes=1))
    clustering.run_rounds(partial(assign_clusters, repulsion=repulsion), bounds, title="CLOPE, first pass")


def _concatenate_in_key_order(shards: list[Shard]) -> Shard:
    return concatenate_shards(shards).sort_by_key()


def _merge_clusters(clustering: ReplicatedClustering, repulsion: float) -> None:
    """Merge disjoint pairs of clusters, greedily by descending gain."""
    proposals = clustering.executor.gather(clustering.map_parts(partial(propose_merges, repulsion=repulsion)))
    clusters, partners, gains = (np.concatenate(column) for column in zip(*proposals, strict=True))
    order = np.lexsort((clusters, -gains))
    mapping: dict[int, int] = {}
    for cluster, partner in zip(clusters[order].tolist(), partners[order].tolist(), strict=True):
        if cluster not in mapping and partner not in mapping:
            mapping[cluster] = mapping[partner] = min(cluster, partner)
    if mapping:
        clustering.relabel_clusters(mapping)


def assign_clusters(state: ClusteringState, shard: Shard, repulsion: float) -> Array:
    """Return each transaction's best cluster in the frozen `state`, or NEW_CLUSTER.

    Only a cluster that shares an item can win. Otherwise all short transactions of a round would join the same one.
    """
    return _search_index(state.inverted_index, shard, state.labels[shard.rows], repulsion)


def predict_clusters(index: InvertedIndex, shard: Shard, repulsion: float) -> Array:
    """Label transactions that are not in `index`. One whose best choice is a new cluster gets NONE."""
    return np.maximum(_search_index(index, shard, np.full(len(shard), NONE, np.int32), repulsion), NONE)


def _search_index(index: InvertedIndex, shard: Shard, labels: Array, repulsion: float) -> Array:
    """Overwrite `labels`, the current clusters of `shard`, with the best clusters, and return it."""
    item_count, cluster_count = len(index.lists), len(index.cluster_stats)
    word_count = min(MAX_BITSET_WORDS, item_count // 64 + 1, MAX_TOTAL_BITSET_WORDS // (cluster_count + 1) + 1)
    present, singletons = np.zeros((2, word_count, cluster_count), uint64)
    bitsets = HotItemBitsets(np.zeros(item_count + 1, np.int16), present, singletons, np.zeros(word_count, uint64))
    random_values = (shard.keys >> uint64(33)).astype(np.int64)
    search = _create_search_state(repulsion, cluster_count)
    find_best_clusters(index, search, bitsets, random_values, shard.offsets, shard.items, labels)
    return labels


def propose_merges(state: ClusteringState, part: int, part_count: int, repulsion: float) -> tuple[Array, Array, Array]:
    """Return the clusters of `part` that have a profitable merge, their partners and the gains.

    Singleton clusters are skipped, since a pass has already evaluated the same move for their transactions.
    """
    index = state.inverted_index
    clusters = np.flatnonzero(index.cluster_stats[:, SIZE] > 1)[part::part_count].copy()
    partners, gains = np.empty_like(clusters), np.empty(len(clusters))
    search = _create_search_state(repulsion, len(index.cluster_stats))
    find_merge_partners(index, search, build_histograms(index), clusters, partners, gains)
    is_profitable = gains > 0
    return clusters[is_profitable], partners[is_profitable], gains[is_profitable]


def compute_objective(state: ClusteringState, repulsion: float) -> Objective:
    stats = state.inverted_index.cluster_stats
    stats = stats[stats[:, WIDTH] > 0].astype(float)
    cluster_profits = stats[:, ENTRIES] * stats[:, SIZE] / stats[:, WIDTH] ** repulsion
    return Objective(float(cluster_profits.sum() / max(1, stats[:, SIZE].sum())), len(stats))


def _create_search_state(repulsion: float, cluster_count: int) -> SearchState:
    marks = np.zeros(cluster_count, np.int32)
    return SearchState(repulsion, _compute_width_powers(repulsion), marks, np.empty(cluster_count + 1, np.int32))


@lru_cache(maxsize=32)
def _compute_width_powers(repulsion: float) -> Array:
    width_powers = np.empty(2**16)
    fill_width_powers(width_powers, repulsion)
    return width_powers


# The sequential form


class PassHistory(NamedTuple):
    """What a sequential pass hands to the next."""

    cluster_count: int  # including the clusters that have become empty
    change_log: Array  # the target and the source cluster of each move
    log_positions: Array  # for each transaction, the length of `change_log` when the pass reached it

    @classmethod
    def create_empty(cls, transaction_count: int) -> PassHistory:
        return cls(0, np.empty(0, np.int32), np.full(transaction_count, NONE))


def fit_sequential(
    executor: Executor, data: ShardedData, order: Future[Array], repulsion: float, scratch: str
) -> ClopeFit:
    """Cluster in one task, visiting the rows in `order`."""
    clustering = ReplicatedClustering(executor, data, scratch)
    shard = executor.submit(_concatenate_in_order, data.shards, order)
    clustering.run_single_task_round(shard, partial(_assign_sequentially, repulsion=repulsion), "CLOPE, one by one")
    objective = clustering.submit(compute_objective, repulsion).result()
    return ClopeFit(clustering.save_labels(), *objective)


def _concatenate_in_order(shards: list[Shard], order: Array) -> Shard:
    return concatenate_shards(shards).take_rows(order)


def _assign_sequentially(state: ClusteringState, shard: Shard, repulsion: float, max_passes: float = np.inf) -> Array:
    """Adapt `cluster_sequentially` to the first round of a clustering, whose `state` is empty."""
    return cluster_sequentially(shard, repulsion, max_passes)


def cluster_sequentially(shard: Shard, repulsion: float, max_passes: float = np.inf) -> Array:
    """Run passes from an empty clustering until nothing moves or `max_passes` is reached. Return the labels."""
    _, items, item_counts = np.unique(shard.items, return_inverse=True, return_counts=True)
    shard = replace(shard, items=items.astype(np.int32))
    index = allocate_index(item_counts, len(shard))
    labels = np.full(len(shard), NONE, np.int32)
    history = PassHistory.create_empty(len(shard))
    for pass_number in itertools.count(1):
        index = ensure_capacity(index, item_counts, history.cluster_count + len(shard))
        history = run_sequential_pass(index, shard, labels, history, repulsion)
        if len(history.change_log) == 0 or pass_number >= max_passes:
            break
    return labels


def run_sequential_pass(
    index: InvertedIndex, shard: Shard, labels: Array, history: PassHistory, repulsion: float
) -> PassHistory:
    """Move each transaction in order to its best cluster, updating `index` and `labels` in place."""
    distinct_lengths, length_ranks = np.unique_inverse(shard.lengths)
    cluster_capacity = history.cluster_count + len(shard)
    log_start = len(history.change_log)
    state = SequentialState(
        shortlists=np.zeros((len(distinct_lengths), MAX_SKIPPED_LISTS + 1, 4), np.int64),
        nodes=np.empty((64 * cluster_capacity + 2, 2), np.int32),
        change_log=np.pad(history.change_log, (0, 2 * len(shard))),
        log_positions=history.log_positions.copy(),
        counters=np.array([history.cluster_count, log_start, 0]),
        signatures=np.zeros(cluster_capacity, np.uint64),
        longest_items=np.empty(MAX_SKIPPED_LISTS + 1, np.int32),
    )
    fill_cluster_signatures(index, state.signatures)
    search = _create_search_state(repulsion, cluster_capacity)
    move_sequentially(index, search, state, shard.offsets, shard.items, length_ranks, labels)
    change_log = state.change_log[log_start : state.counters[LOG_LENGTH]]
    return PassHistory(int(state.counters[CLUSTER_COUNT]), change_log, state.log_positions - log_start)


# The sampled form


class _SampleModel(NamedTuple):
    inverted_index: InvertedIndex  # without spare capacity, so that it is small enough to send to every worker
    vocabulary: Vocabulary  # the items of the full data that are in the sample and usable
    sample_items: Array  # the number of each of those in the sample
    objective: Objective


def fit_sampled(
    executor: Executor, data: ShardedData, sample: Future[Sample], repulsion: float, scratch: str
) -> ClopeFit:
    """Return the labels of all of `data`, with the profit and the number of clusters of `sample`."""
    model = executor.submit(_fit_sample, sample, data.item_counts, repulsion, scratch)
    columns = executor.map(_label_shard, data.shards, model=model, repulsion=repulsion, scratch=scratch)
    labels = concatenate_columns(executor.gather(columns, "CLOPE"))
    return ClopeFit(labels, *executor.submit(_get_objective, model).result())


def _fit_sample(sample: Sample, item_counts: Array, repulsion: float, scratch: str) -> _SampleModel:
    clustering = ReplicatedClustering(SerialExecutor(), sample.to_cleansed_data(), scratch)
    objective = run_passes(clustering, repulsion)
    index = clustering.submit(_compact_index).result()
    vocabulary = make_vocabulary(sample.original_items[sample.is_usable], len(item_counts))
    return _SampleModel(index, vocabulary, np.flatnonzero(sample.is_usable).astype(np.int32), objective)


def _compact_index(state: ClusteringState) -> InvertedIndex:
    index = state.inverted_index
    return build_compact_index(*extract_postings(index), len(index.lists), index.cluster_stats[:, SIZE])


def _label_shard(shard: Shard, model: _SampleModel, repulsion: float, scratch: str) -> StoredColumn:
    offsets, items, _ = model.vocabulary.remap_entries(shard.offsets, shard.items)
    shard = replace(shard, offsets=offsets, items=model.sample_items[items])
    return write_column(predict_clusters(model.inverted_index, shard, repulsion), scratch)


def _get_objective(model: _SampleModel) -> Objective:
    return model.objective
