"""Selects the repulsion on a sample, by the held-out score of CLOPE's clusters."""

from collections.abc import Iterator
from functools import partial
from itertools import batched

import numpy as np

from bigtx.cluster.clope._index_kernels import ENTRIES, SIZE
from bigtx.cluster.clope._kernels import MAX_EXACT_CLUSTERS
from bigtx.cluster.clope.index import ClusteringState, count_pairs
from bigtx.cluster.clope.passes import fit_parallel
from bigtx.cluster.clope.replication import ReplicatedClustering
from bigtx.cluster.validation import (
    HeldOutScore,
    HeldOutSet,
    Sample,
    compute_held_out_bits,
    is_significantly_worse,
    select_best_score,
    split_sample,
)
from bigtx.execution.columns import StoredColumn, write_column
from bigtx.execution.executor import Executor, Future, SerialExecutor
from bigtx.execution.progress import report_progress, track_progress
from bigtx.store.shards import ShardedData
from bigtx.utils.jit import Array

REPULSION_GRID = (1.05, 1.1, 1.2, 1.4, 1.7, 2.0, 2.5, 3.0, 4.0)  # sparse data peaks just above 1, and tables near 3
DEFAULT_REPULSION = 2.0  # for data that is too small to tune on; the CLOPE paper's own example
# The search stops at a trial that exceeds all of these against one earlier trial.
STOP_CLUSTER_RATIO = 1.5
STOP_LOSS_BITS = 0.02
STOP_STANDARD_ERRORS = 3

type SampleSplit = tuple[Sample, HeldOutSet]


def select_repulsion(
    executor: Executor, sample: Future[Sample], scratch: str
) -> tuple[float, dict[float, HeldOutScore]]:
    """Return the best repulsion and the score of each that was tried. None is tried if `sample` is too small."""
    split = executor.submit(split_sample, sample)
    if not executor.submit(bool, split).result():  # tests for None without fetching the split
        return DEFAULT_REPULSION, {}
    scores: dict[float, HeldOutScore] = {}
    with track_progress("Tuning"):
        for repulsion, score in _iterate_trials(executor, split, scratch):
            scores[repulsion] = score
            report_progress(len(scores) / len(REPULSION_GRID))
            if any(_is_past_optimum(score, earlier_score) for earlier_score in scores.values()):
                break
    return list(scores)[select_best_score(list(scores.values()))], scores


def _iterate_trials(
    executor: Executor, split: Future[SampleSplit | None], scratch: str
) -> Iterator[tuple[float, HeldOutScore]]:
    """Score `REPULSION_GRID` in ascending order, in batches of one trial for each thread."""
    for repulsions in batched(REPULSION_GRID, executor.thread_count, strict=False):
        scores = executor.gather(executor.map(_score_repulsion, repulsions, split=split, scratch=scratch))
        yield from zip(repulsions, scores, strict=True)


def _is_past_optimum(score: HeldOutScore, earlier_score: HeldOutScore) -> bool:
    """Return whether a higher repulsion gave many more clusters and a significantly worse score.

    A worse score alone is not enough: while CLOPE still makes giant clusters, scores near 0 may fall before they rise.
    """
    if score.cluster_count <= max(MAX_EXACT_CLUSTERS, STOP_CLUSTER_RATIO * earlier_score.cluster_count):
        return False
    loss_bits = earlier_score.validation_bits.mean() - score.validation_bits.mean()
    return bool(loss_bits > STOP_LOSS_BITS) and is_significantly_worse(score, earlier_score, STOP_STANDARD_ERRORS)


def _score_repulsion(repulsion: float, split: SampleSplit, scratch: str) -> HeldOutScore:
    training_sample, held_out_set = split
    labels = fit_parallel(SerialExecutor(), training_sample.to_cleansed_data(), repulsion, scratch).labels
    return score_labels(SerialExecutor(), training_sample.to_data(), held_out_set, labels, scratch)


def score_sample(sample: Sample, repulsion: float, scratch: str) -> Array | None:
    """Return the bits of each hidden item under CLOPE on `sample`, or None if that is too small.

    If grouping by transaction length alone scores better, return those bits. CLOPE finds that grouping only by chance,
    and the permutation test must not depend on whether it does.
    """
    split = split_sample(sample)
    if split is None:
        return None
    training_sample, held_out_set = split
    length_labels = write_column(np.log2(training_sample.shard.lengths + 1).astype(int), scratch)
    clope_score = _score_repulsion(repulsion, split, scratch)
    length_score = score_labels(SerialExecutor(), training_sample.to_data(), held_out_set, length_labels, scratch)
    return max(clope_score, length_score, key=lambda score: score.validation_bits.mean()).all_bits


def score_labels(
    executor: Executor,
    training_data: ShardedData,
    held_out_set: HeldOutSet | Future[HeldOutSet],
    labels: StoredColumn,
    scratch: str,
) -> HeldOutScore:
    """Return the held-out score of the clustering `labels` of `training_data`."""
    clustering = ReplicatedClustering(executor, training_data, scratch)
    clustering.load_labels(labels)
    return clustering.submit(_score_state, held_out_set).result()


def _score_state(state: ClusteringState, held_out_set: HeldOutSet) -> HeldOutScore:
    index = state.inverted_index
    validation_bits, test_bits = compute_held_out_bits(
        held_out_set, state.labels, state.item_counts, index.cluster_stats[:, ENTRIES], partial(count_pairs, index)
    )
    return HeldOutScore(int(np.count_nonzero(index.cluster_stats[:, SIZE])), validation_bits, test_bits)
