"""CLOPE as a `Method`: cleanse, select the repulsion, cluster, and save or load the model."""

import time
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import pyarrow as pa

from bigtx.cluster.base import Method, MethodOutput, Model, Prediction, TransactionBatch
from bigtx.cluster.clope._index_kernels import SIZE, InvertedIndex
from bigtx.cluster.clope.corpus import Corpus, is_in_range, load_cleansed_corpus, load_corpus
from bigtx.cluster.clope.findings import CleansingTrial, ClopeFindings, RepulsionSelection, RepulsionTrial
from bigtx.cluster.clope.index import ClusteringState, build_compact_index, extract_postings
from bigtx.cluster.clope.passes import (
    ClopeFit,
    compute_objective,
    fit_parallel,
    fit_sampled,
    fit_sequential,
    predict_clusters,
)
from bigtx.cluster.clope.replication import ReplicatedClustering
from bigtx.cluster.clope.repulsion import score_labels, score_sample, select_repulsion
from bigtx.cluster.validation import PermutationTest, compute_sample_fraction, split_data
from bigtx.execution.columns import StoredColumn
from bigtx.execution.context import Context
from bigtx.execution.executor import Executor, Future
from bigtx.options.methods import CleansedClopeOptions, ClopeOptions
from bigtx.results.assignments import relabel_by_size, score_assignments
from bigtx.results.clusters import ClusterTables, decode_items, score_postings, select_top_items
from bigtx.results.model import ItemSettings, ModelItems, Postings, SavedModel, write_items, write_postings
from bigtx.store.shards import Shard, ShardedData
from bigtx.store.store import Store, read_id_order
from bigtx.utils.arrays import to_numpy
from bigtx.utils.jit import Array, uint64
from bigtx.utils.serialization import make_inline_field

INITIALIZATION_SAMPLE_ENTRIES = 1_000_000  # one task clusters these in about a second, however large the data


@dataclass(frozen=True)
class ClopeSettings:
    """The keys of model.json."""

    repulsion: float
    cuts: tuple[int, int]  # the least and the greatest count of an item that CLOPE used
    items: ItemSettings = make_inline_field()


@dataclass(frozen=True)
class ClopeModel(Model[TransactionBatch]):
    """Assigns a transaction to the cluster with the greatest gain in profit, or to none if a new one gains more."""

    index: InvertedIndex
    is_usable: Array  # for each item, whether CLOPE used it
    repulsion: float

    def predict(self, batch: TransactionBatch) -> Prediction:
        rows = np.arange(len(batch.offsets) - 1)
        shard = Shard(rows, rows.astype(uint64), batch.offsets, batch.items).filter_items(self.is_usable)
        return {"cluster": predict_clusters(self.index, shard, self.repulsion)}


@dataclass(frozen=True)
class Clope(Method[Store, CleansedClopeOptions]):
    name = "clope"
    findings = ClopeFindings

    corpus: Corpus
    labels: StoredColumn
    fit_findings: ClopeFindings

    @classmethod
    def fit(cls, context: Context, data: Store, options: CleansedClopeOptions) -> Self:
        corpus = load_cleansed_corpus(context, data, options, needs_full_index=True)
        return cls._fit_corpus(context, corpus, options, fraction=1, test_structure=True)

    @classmethod
    def fit_initial_clusters(cls, context: Context, corpus: Corpus, options: CleansedClopeOptions) -> Self:
        """Fit the initial clusters for consolidation, for which a sample of large data is enough."""
        fraction = 1 if options.sequential else min(1, INITIALIZATION_SAMPLE_ENTRIES / max(1, corpus.data.entry_count))
        return cls._fit_corpus(context, corpus, options, fraction, test_structure=False)

    @classmethod
    def _fit_corpus(
        cls, context: Context, corpus: Corpus, options: CleansedClopeOptions, fraction: float, test_structure: bool
    ) -> Self:
        """Cluster `fraction` of the transactions, and label all of them."""
        selection = context.run_checkpointed(
            "choose repulsion",
            RepulsionSelection,
            lambda: _resolve_repulsion(context, corpus, options, fraction, test_structure),
        )
        fit = context.run_checkpointed(
            "clope",
            ClopeFit,
            lambda: _cluster_corpus(context, corpus, selection.repulsion, options.sequential, fraction),
        )
        comparison = None
        if options.compare_cleansing:
            with context.time_stage("compare"):
                comparison = _compare_cleansing(context, corpus, selection.repulsion)
        findings = ClopeFindings(
            fit.profit,
            fit.cluster_count,
            selection,
            cleansing=corpus.cleansing.findings if corpus.cleansing else None,
            cleansing_comparison=comparison,
            clope_share=fraction if fraction < 1 else None,
        )
        return cls(corpus, fit.labels, findings)

    def save(self, context: Context) -> MethodOutput:
        executor, corpus, directory = context.executor, self.corpus, context.result_directory
        item_settings = write_items(executor, corpus.store, corpus.vocabulary, directory)
        clustering = ReplicatedClustering(executor, corpus.data, context.scratch_directory)
        clustering.load_labels(self.labels)
        top_items = clustering.submit(_write_model, directory)
        top_items = decode_items(executor, top_items, directory, item_settings.item_files)
        settings = ClopeSettings(self.fit_findings.repulsion_selection.repulsion, corpus.count_range, item_settings)
        return MethodOutput(
            self.fit_findings,
            {"cluster": self.labels},
            settings,
            corpus.left_out,
            executor.submit(ClusterTables.from_top_items, top_items),
            items=ModelItems(corpus.vocabulary, directory),
        )

    @classmethod
    def load(cls, saved: SavedModel) -> ClopeModel:
        settings = saved.read_settings(ClopeSettings)
        is_usable = is_in_range(to_numpy(saved.read_item_column("count")), settings.cuts)
        postings = saved.read_postings()
        postings = postings.select_rows(is_usable[postings.items])
        index = build_compact_index(*postings, len(is_usable), saved.read_cluster_sizes())
        return ClopeModel(index, is_usable, settings.repulsion)


def _resolve_repulsion(
    context: Context, corpus: Corpus, options: ClopeOptions, max_fraction: float, test_structure: bool
) -> RepulsionSelection:
    """Take the given repulsion, or select one on a sample of at most `max_fraction` of the data."""
    if options.repulsion != "auto":
        return RepulsionSelection(float(options.repulsion))
    executor = context.executor
    fraction = min(max_fraction, compute_sample_fraction(corpus.data))
    sample = corpus.draw_sample(executor, fraction)
    repulsion, scores = select_repulsion(executor, sample, context.scratch_directory)
    if not scores:
        return RepulsionSelection(repulsion, too_small_to_tune=True)
    trials = [
        RepulsionTrial(trial_repulsion, score.cluster_count, float(score.validation_bits.mean()))
        for trial_repulsion, score in scores.items()
    ]
    if not test_structure:
        return RepulsionSelection(repulsion, trials, fraction)
    scorer = partial(score_sample, repulsion=repulsion, scratch=context.scratch_directory)
    test = PermutationTest(executor, sample, scorer, context.seed)
    best_score = scores[repulsion]
    test_result = test.evaluate_structure(best_score.test_bits, best_score.all_bits, is_same_size=True, is_table=False)
    return RepulsionSelection(repulsion, trials, fraction, structure_test=test_result)


def _cluster_corpus(context: Context, corpus: Corpus, repulsion: float, sequential: bool, fraction: float) -> ClopeFit:
    """Run the applicable form of CLOPE, and number the clusters by descending size."""
    executor, scratch = context.executor, context.scratch_directory
    if fraction < 1:
        fit = fit_sampled(executor, corpus.data, corpus.draw_sample(executor, fraction), repulsion, scratch)
    else:
        data = corpus.data.filter_items(executor, corpus.is_usable)
        if sequential:
            fit = data.run_driver(
                executor, fit_sequential, executor.submit(read_id_order, corpus.store), repulsion, scratch
            )
        else:
            fit = data.run_driver(executor, fit_parallel, repulsion, scratch)
    return replace(fit, labels=executor.submit(relabel_by_size, fit.labels, scratch).result())


def _write_model(state: ClusteringState, directory: str) -> pa.Table:
    """Write the postings, and return the table of each cluster's top items."""
    postings = Postings(*extract_postings(state.inverted_index))
    write_postings(directory, postings)
    sizes = state.inverted_index.cluster_stats[:, SIZE].copy()
    scorer = partial(score_postings, cluster_sizes=sizes, item_shares=state.item_counts / len(state.labels))
    return select_top_items(sizes, postings, scorer)


def _compare_cleansing(context: Context, corpus: Corpus, repulsion: float) -> dict[str, CleansingTrial]:
    """Run the cleansing paper's experiment: CLOPE with and without cleansing, scored on the same data."""
    executor = context.executor
    raw_corpus = load_corpus(context, corpus.store, needs_full_index=True)
    is_kept = executor.submit(is_in_range, raw_corpus.data.item_counts, corpus.count_range)
    trials = {}
    for name, is_usable in (("with_cleansing", is_kept), ("without_cleansing", raw_corpus.is_usable)):
        labels, trial = raw_corpus.data.run_driver(
            executor, _run_cleansing_trial, is_usable, is_kept, repulsion, context.scratch_directory
        )
        class_scores = score_assignments(executor, corpus.store, labels)
        trials[name] = replace(trial, **vars(class_scores)) if class_scores else trial
    return trials


def _run_cleansing_trial(
    executor: Executor,
    raw_data: ShardedData,
    is_usable: Future[Array],
    is_kept: Future[Array],
    repulsion: float,
    scratch: str,
) -> tuple[StoredColumn, CleansingTrial]:
    """Cluster the items in the mask `is_usable`. `is_kept` is the mask of the items that cleansing keeps."""
    start_time = time.perf_counter()
    fit = fit_parallel(executor, raw_data.filter_items(executor, is_usable), repulsion, scratch)
    seconds = round(time.perf_counter() - start_time, 3)

    # Shorter transactions have a higher profit by themselves, so the clustering is scored on both versions of the data.
    raw_profit = _compute_profit(executor, raw_data, fit.labels, repulsion, scratch)
    cleansed_profit = _compute_profit(
        executor, raw_data.filter_items(executor, is_kept), fit.labels, repulsion, scratch
    )

    held_out_bits = None
    if split := split_data(executor, raw_data):
        training_data, held_out_set = split
        labels = fit_parallel(executor, training_data.filter_items(executor, is_usable), repulsion, scratch).labels
        held_out_bits = float(score_labels(executor, training_data, held_out_set, labels, scratch).test_bits.mean())
    return fit.labels, CleansingTrial(seconds, fit.cluster_count, raw_profit, cleansed_profit, held_out_bits)


def _compute_profit(
    executor: Executor, data: ShardedData, labels: StoredColumn, repulsion: float, scratch: str
) -> float:
    clustering = ReplicatedClustering(executor, data, scratch)
    clustering.load_labels(labels)
    return clustering.submit(compute_objective, repulsion).result().profit
