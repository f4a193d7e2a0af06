"""The commands that fit a method and write a result: run, clope, consolidate, utility, itemsets and attractors.

Each loads its input, calls `Method.fit` and `Method.save`, and then `write_result` adds the tables that all results
share.
"""

import glob
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pyarrow as pa

from bigtx.cluster.base import Method, MethodOutput, get_method
from bigtx.commands.inputs import LoadedInput, find_inputs, load_matrix, load_store
from bigtx.commands.outputs import ResultOutput, build_output, build_summary
from bigtx.execution.context import Context
from bigtx.execution.executor import Future
from bigtx.io.schema import CellKind, InputSchema
from bigtx.options.arguments import (
    AttractorsArguments,
    ClopeArguments,
    ConsolidateArguments,
    InputOutputArguments,
    ItemsetsArguments,
    RunArguments,
    UtilityArguments,
)
from bigtx.options.methods import CleansedClopeOptions
from bigtx.results.catalogue import read_described_items, write_allowlists
from bigtx.results.clusters import write_item_names
from bigtx.results.directory import find_previous_result, is_result_directory
from bigtx.results.extracts import EXTRACT_DIRECTORY
from bigtx.results.holders import write_holders
from bigtx.results.model import SETTINGS
from bigtx.results.privacy import PersonCounter, write_cluster_persons
from bigtx.results.profiles import ProfileWriter
from bigtx.results.summary import Summary, compute_coverage
from bigtx.results.tables import AssignmentColumns, AssignmentStatistics, TableWriter, write_numeric_tables
from bigtx.store.store import Dataset, Store
from bigtx.store.subjects import IdSchema
from bigtx.utils import filesystem
from bigtx.utils.serialization import Json, to_json
lazy from bigtx.cluster.mixture.method import Consolidation


def fit_default_method(arguments: RunArguments) -> Json:
    """`bigtx run`: cleanse, cluster with CLOPE, and consolidate the clusters with a multinomial mixture."""
    if arguments.previous and glob.has_magic(arguments.previous):
        pattern = filesystem.make_absolute(arguments.previous)
        if not is_result_directory(pattern):  # a result's own name may contain glob characters
            arguments = replace(
                arguments, previous=find_previous_result(pattern, filesystem.make_absolute(arguments.output))
            )
    return fit_method(arguments, get_method("consolidation" if arguments.consolidate else "clope"), arguments)


def fit_clope(arguments: ClopeArguments) -> Json:
    """`bigtx clope`: CLOPE on all items, without cleansing."""
    options = CleansedClopeOptions(cleanse=False, repulsion=arguments.repulsion, sequential=arguments.sequential)
    return fit_method(arguments, get_method("clope"), options)


def consolidate_result(arguments: ConsolidateArguments) -> Json:
    """`bigtx consolidate`: fit the mixture, initialized from the clusters of `arguments.result`."""
    result_path = filesystem.make_absolute(arguments.result)

    def fit(context: Context, store: Store) -> Consolidation:
        return Consolidation.from_result(context, store, result_path, arguments, arguments.min_count)

    return _fit_and_write_result(arguments, Consolidation.cells, fit)


def fit_command_method(arguments: UtilityArguments | ItemsetsArguments | AttractorsArguments) -> Json:
    """`bigtx utility`, `itemsets` and `attractors`: fit the method that has the command's name."""
    return fit_method(arguments, get_method(arguments.command), arguments)


def fit_method[D: Dataset, Options](
    arguments: InputOutputArguments, method: type[Method[D, Options]], options: Options
) -> Json:
    """Fit any `method` to `arguments.inputs`, write the result to `arguments.output`, and return its summary."""
    return _fit_and_write_result(
        arguments, method.cells, lambda context, dataset: method.fit(context, dataset, options)
    )


def _fit_and_write_result(
    arguments: InputOutputArguments, cells: CellKind, fit: Callable[[Context, Any], Method[Any, Any]]
) -> Json:
    inputs = find_inputs(arguments, cells)

    def build_result(context: Context) -> Summary:
        loaded = load_matrix(context, inputs) if cells == "numbers" else load_store(context, inputs)
        method = fit(context, loaded.dataset)
        with context.time_stage("write"):
            return replace(write_result(context, loaded, method.save(context)), method=method.name)

    return build_output(arguments, inputs, ResultOutput(filesystem.make_absolute(arguments.output)), build_result)


def write_result(
    context: Context, loaded: LoadedInput[Dataset], outcome: MethodOutput, model_path: str | None = None
) -> Summary:
    """Write the files that do not depend on the method to `context.result_directory`, and return the summary.

    `assign` passes `model_path`, the result whose model labelled the data.
    """
    dataset = loaded.dataset
    directory = context.result_directory
    if outcome.settings is not None:
        filesystem.make_directory(f"{directory}/model")
        filesystem.write_json(f"{directory}/{SETTINGS}", to_json(outcome.settings) | loaded.schema.to_json())

    labels = AssignmentColumns(outcome.columns, outcome.finalize_columns, outcome.scored_column)
    statistics = None
    if isinstance(dataset, Store):
        statistics = _write_store_tables(
            context, dataset, loaded.schema, loaded.item_names, outcome, labels, model_path
        )
    elif outcome.cluster_tables:
        statistics = write_numeric_tables(context.executor, dataset, labels, outcome.cluster_tables, directory)
    if loaded.item_names:
        write_item_names(context.executor, loaded.item_names, directory)

    totals = dataset.get_totals()
    summary = build_summary(
        context, "result", totals, outcome.findings, loaded.schema, loaded.left_out, outcome.left_out
    )
    if not statistics:
        return summary
    return replace(
        summary,
        coverage=replace(compute_coverage(statistics.sizes, totals), unassigned_utility=statistics.unassigned_utility),
        scores=statistics.scores,
        profiled=dataset.profile_columns if isinstance(dataset, Store) and dataset.profile_columns else None,
    )


def _write_store_tables(
    context: Context,
    store: Store,
    schema: InputSchema,
    item_names: Future[pa.Table] | None,
    outcome: MethodOutput,
    labels: AssignmentColumns,
    model_path: str | None,
) -> AssignmentStatistics | None:
    """Write the tables of a result on transactions, and the counts that the privacy threshold and `forget` need.

    Return None for a result without assignments, such as itemsets.
    """
    executor = context.executor
    directory = context.result_directory
    scratch = context.scratch_directory
    has_sessions = bool(schema.options.session_gap)
    filesystem.make_directory(f"{directory}/{EXTRACT_DIRECTORY}")
    counter = PersonCounter(executor, store, has_sessions, scratch)

    statistics = None
    catalog_parts: list[Future[pa.Table]] = []
    if outcome.cluster_tables:
        profiler = (
            ProfileWriter(store, has_sessions, bool(schema.options.time), scratch) if store.profile_columns else None
        )
        tables = TableWriter(
            store,
            labels,
            outcome.cluster_tables,
            item_names,
            outcome.items,
            outcome.has_utility_columns,
            profiler,
            directory,
            scratch,
        )
        statistics, described_items, catalog_parts = tables.write_tables(executor)
        write_cluster_persons(counter, directory, model_path)
    else:
        described_items = executor.submit(read_described_items, directory)

    write_allowlists(counter, described_items, catalog_parts, model_path, directory)
    if outcome.columns:
        vocabulary = outcome.items.vocabulary if outcome.items else None
        write_holders(executor, store, IdSchema.from_reading(schema), vocabulary, directory)
    return statistics
