"""The method of `run` and `consolidate`: select a cluster count, and fit the mixture from CLOPE's clusters."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self, override

import numpy as np

from bigtx.cluster.base import Method, MethodOutput, parse_summary
from bigtx.cluster.cleansing import fit_cleansing
from bigtx.cluster.clope.corpus import Corpus, load_cleansed_corpus, load_corpus
from bigtx.cluster.clope.findings import ClopeFindings, RepulsionSelection
from bigtx.cluster.clope.method import Clope
from bigtx.cluster.mixture import parameters
from bigtx.cluster.mixture.em import EMSolver
from bigtx.cluster.mixture.findings import ConsolidationFindings
from bigtx.cluster.mixture.fitting import FittedMixture, fit_mixture
from bigtx.cluster.mixture.prediction import MixturePredictor, MixtureSettings, apply_public_numbers
from bigtx.cluster.mixture.selection import (
    ClusterCountSelection,
    compute_best_bits,
    select_cluster_count,
    select_default_count,
)
from bigtx.cluster.mixture.tables import TableSummary, write_tables
from bigtx.cluster.mixture.warm_start import PreviousResult, open_previous_result
from bigtx.cluster.validation import PERMUTATION_TEST_ENTRIES, PermutationTest, StructureTestResult
from bigtx.errors import InputError, redact_urls
from bigtx.execution.context import Context
from bigtx.execution.executor import Executor, Future
from bigtx.execution.progress import track_progress
from bigtx.options.methods import CleanseOptions, ConsolidateOptions, RunOptions
from bigtx.results.assignments import read_assignments
from bigtx.results.directory import open_result
from bigtx.results.model import ModelItems, SavedModel, write_items
from bigtx.results.summary import Shortfall
from bigtx.store.shards import ShardedData
from bigtx.store.store import Store
from bigtx.utils import filesystem


@dataclass(frozen=True)
class Consolidation(Method[Store, RunOptions]):
    name = "consolidation"
    findings = ConsolidationFindings

    clope: Clope
    options: ConsolidateOptions
    selection: ClusterCountSelection | None
    verdict: StructureTestResult | None
    fitted: FittedMixture
    previous: PreviousResult | None

    @classmethod
    @override
    def fit(cls, context: Context, data: Store, options: RunOptions) -> Self:
        corpus = load_cleansed_corpus(context, data, options)
        corpus = corpus.truncate_bots(context, options.min_count if options.cleanse else 1)
        previous = None
        if options.previous:
            previous = open_previous_result(context, corpus, filesystem.make_absolute(options.previous))
        fit_clope = partial(Clope.fit_initial_clusters, context, corpus, options)
        return cls._fit_corpus(context, corpus, fit_clope, ConsolidateOptions.from_attributes(options), previous)

    @classmethod
    def from_result(
        cls, context: Context, data: Store, directory: str, options: ConsolidateOptions, min_count: int
    ) -> Self:
        """Start from the clusters that CLOPE made in the result at `directory`."""
        findings = parse_summary(open_result(directory)).findings
        label_column = "cluster"
        if isinstance(findings, ConsolidationFindings):
            findings = findings.clope
            label_column = "clope_cluster"
        if not isinstance(findings, ClopeFindings):
            raise InputError(f"{redact_urls(directory)} is not a result of clope or run.")
        labels = read_assignments(context.executor, data, directory, label_column, context.scratch_directory)
        cleansing = fit_cleansing(context.executor, data, CleanseOptions(min_count=min_count))
        corpus = load_corpus(context, data, min_count, cleansing).truncate_bots(context, min_count)
        clope_findings = ClopeFindings(
            findings.profit, findings.clope_clusters, RepulsionSelection(findings.repulsion_selection.repulsion)
        )
        clope = Clope(corpus, labels, clope_findings)
        return cls._fit_corpus(
            context, corpus, lambda: clope, ConsolidateOptions.from_attributes(options), previous=None
        )

    @classmethod
    def _fit_corpus(
        cls,
        context: Context,
        corpus: Corpus,
        fit_clope: Callable[[], Clope],
        options: ConsolidateOptions,
        previous: PreviousResult | None,
    ) -> Self:
        """The permutation test, and on small data the validation curve, run concurrently with `fit_clope`."""
        executor, data = context.executor, corpus.unseeded_data
        jobs = _SolverJobs(executor, data, context.scratch_directory)
        sample = corpus.draw_sample(executor, min(1, PERMUTATION_TEST_ENTRIES / max(1, data.entry_count)), seeded=False)
        pending_selection = jobs.submit_job(select_cluster_count, options) if jobs.is_small else None
        permutation_test = PermutationTest(
            executor, sample, partial(compute_best_bits, work_directory=context.scratch_directory), seed=0
        )
        clope = fit_clope()

        def select_count() -> ClusterCountSelection:
            with track_progress("Choosing the number of clusters"):
                if pending_selection is None:
                    selection = jobs.run_job(select_cluster_count, options)
                else:
                    selection = pending_selection.result()
            default_count = max(1, min(clope.fit_findings.clope_clusters, corpus.store.transaction_count // 2))
            return selection or jobs.run_job(select_default_count, options, default_count)

        # On large data the curve costs more than a whole warm start, which therefore keeps the previous count.
        selection = None
        if jobs.is_small or not previous:
            selection = context.run_checkpointed("survey", ClusterCountSelection, select_count)
        with context.time_stage("consolidate"), track_progress("Consolidating"):
            fitted = jobs.run_job(fit_mixture, clope.labels, options, selection, previous, context.seed)
            verdict = None
            if fitted.held_out_bits is not None:
                test_bits = np.array(selection.best_bits) if selection and selection.best_bits else fitted.held_out_bits
                is_same_size = data.entry_count <= PERMUTATION_TEST_ENTRIES
                is_table = bool(corpus.store.columns)
                verdict = permutation_test.evaluate_structure(fitted.held_out_bits, test_bits, is_same_size, is_table)
        return cls(clope, options, selection, verdict, fitted, previous)

    @override
    def save(self, context: Context) -> MethodOutput:
        executor, directory = context.executor, context.result_directory
        corpus, fitted = self.clope.corpus, self.fitted
        items = write_items(executor, corpus.store, corpus.vocabulary, directory)
        reference_labels = self.selection.reference_labels if self.selection else None
        tables, cluster_tables = write_tables(
            executor, fitted, corpus.unseeded_data.item_counts, items, reference_labels, self.previous, directory
        )
        settings = MixtureSettings(
            smoothing=fitted.prior.strength,
            next_cluster=tables.next_numbers[-1],
            items=items,
            flattening=fitted.prior.flattening,
            always=bool(self.options.clusters),
            totals=tables.cluster_weights,
            calibration=fitted.calibration,
            next_groups=tables.next_numbers[:-1],
        )
        return MethodOutput(
            self._build_findings(tables),
            fitted.columns | {"clope_cluster": self.clope.labels},
            settings,
            corpus.left_out,
            cluster_tables,
            items=ModelItems(corpus.vocabulary, directory),
            finalize_columns=partial(apply_public_numbers, public_numbers=tables.public_numbers),
        )

    def _build_findings(self, tables: TableSummary) -> ConsolidationFindings:
        cluster_count = len(self.fitted.sizes)
        selection = self.selection if self.selection and self.selection.curve else None
        tuning = replace(
            self.clope.fit_findings.repulsion_selection,
            structure_test=self.verdict,
            too_small_to_tune=None if self.verdict else True,
        )
        shortfall_reason = "the data has too few distinct transactions to fill them."
        return ConsolidationFindings(
            smoothing=self.fitted.prior.strength / parameters.WEIGHT_UNIT,
            clope=replace(self.clope.fit_findings, repulsion_selection=tuning),
            levels=[len(np.unique(groups[:cluster_count])) for groups in self.fitted.levels],
            stable_share=tables.stable_share,
            best_clusters=selection.best_count if selection else None,
            consolidation_trials=selection.curve if selection else None,
            shortfall=Shortfall.from_counts(self.options.clusters, cluster_count, shortfall_reason),
            changes=tables.changes[-1] if tables.changes else None,
            level_changes=tables.changes[:-1] or None,
        )

    @classmethod
    @override
    def load(cls, saved: SavedModel) -> MixturePredictor:
        return MixturePredictor.load(saved)


@dataclass
class _SolverJobs:
    """Runs jobs of many EM iterations on one data set. A job is a function whose first argument is an `EMSolver`."""

    executor: Executor
    data: ShardedData
    work_directory: str

    @property
    def is_small(self) -> bool:
        return self.data.entry_count <= parameters.SMALL_DATA_MAX_ENTRIES

    @cached_property
    def solver(self) -> EMSolver:
        return EMSolver.from_data(self.executor, self.data, self.work_directory)

    def run_job[T](self, job: Callable[..., T], *arguments: Any) -> T:
        # Threads cost no round trips, and from here the job can report its progress.
        if self.executor.client and self.data.should_use_single_task(self.executor):
            return self.submit_job(job, *arguments).result()
        return job(self.solver, *arguments)

    def submit_job[T](self, job: Callable[..., T], *arguments: Any) -> Future[T]:
        """Start the whole job in one task."""
        return self.data.submit_driver(self.executor, _run_job, job, self.work_directory, *arguments)


def _run_job[T](
    executor: Executor, data: ShardedData, job: Callable[..., T], work_directory: str, *arguments: Any
) -> T:
    return job(EMSolver.from_data(executor, data, work_directory), *arguments)
