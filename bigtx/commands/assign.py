"""`bigtx assign`: label new data with a saved model. The clusters keep the model's numbers and descriptions."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from bigtx.cluster.base import MethodOutput, Model
from bigtx.cluster.prediction import label_matrix, label_store, load_input_schema, open_model
from bigtx.commands.fit import write_result
from bigtx.commands.inputs import Inputs, LoadedInput, find_inputs, load_matrix, load_store
from bigtx.commands.outputs import ResultOutput, build_output
from bigtx.errors import InputError, redact_urls
from bigtx.execution.columns import StoredColumn
from bigtx.execution.context import Context
from bigtx.execution.executor import Future
from bigtx.options.arguments import AssignArguments
from bigtx.results.assignments import count_labels
from bigtx.results.clusters import ClusterTables, read_item_names, set_column, sum_by_group
from bigtx.results.directory import CLUSTERS, LEVELS, open_result
from bigtx.results.extracts import read_optional_table
from bigtx.results.model import ModelItems, SavedModel, find_known_items
from bigtx.results.summary import Findings, Summary
from bigtx.store.store import Dataset
from bigtx.store.vocabulary import Vocabulary
from bigtx.utils import filesystem
from bigtx.utils.arrays import to_numpy
from bigtx.utils.jit import Array
from bigtx.utils.serialization import Json

TRAINING_DATA_COLUMNS = ("utility", "utility_share")  # of the model's tables; they would be wrong for new data


def assign_clusters(arguments: AssignArguments) -> Json:
    model_path = filesystem.make_absolute(arguments.result)
    output_path = filesystem.make_absolute(arguments.output)
    method, saved_model = open_model(model_path)
    if filesystem.resolve_links(output_path) == filesystem.resolve_links(model_path):
        raise InputError(f"The output would replace the model {redact_urls(model_path)}. Choose another path.")
    if arguments.names and method.cells == "numbers":
        raise InputError("--names is for items, and this model is of a numeric table. Leave it out.")
    inputs = find_inputs(arguments, method.cells, load_input_schema(saved_model, method.cells))

    def build_result(context: Context) -> Summary:
        model = context.executor.submit(method.load, saved_model)
        if method.cells == "numbers":
            loaded, outcome = _assign_rows(context, inputs, model)
        else:
            loaded, outcome = _assign_transactions(context, inputs, model, saved_model)
        with context.time_stage("write"):
            labels = outcome.columns["cluster"]
            cluster_tables = context.executor.submit(_build_cluster_tables, saved_model, labels)
            return write_result(context, loaded, replace(outcome, cluster_tables=cluster_tables), model_path)

    return build_output(arguments, inputs, ResultOutput(output_path), build_result)


def _assign_rows(
    context: Context, inputs: Inputs, model: Future[Model[Any]]
) -> tuple[LoadedInput[Dataset], MethodOutput]:
    loaded = load_matrix(context, inputs, for_prediction=True)
    with context.time_stage("assign"):
        columns = label_matrix(context, loaded.dataset, model)
    return loaded, MethodOutput(Findings(), columns, scored_column="nearest")


def _assign_transactions(
    context: Context, inputs: Inputs, model: Future[Model[Any]], saved_model: SavedModel
) -> tuple[LoadedInput[Dataset], MethodOutput]:
    executor = context.executor
    loaded = load_store(context, inputs, for_prediction=True)
    if not loaded.item_names and open_result(saved_model.directory)["options"].get("names"):
        loaded = replace(loaded, item_names=executor.submit(read_item_names, saved_model.directory))
    store = loaded.dataset
    with context.time_stage("assign"):
        vocabulary = find_known_items(executor, store, saved_model)
        left_out = {"items_not_in_model": store.item_count - executor.submit(_count_items, vocabulary).result()}
        columns = label_store(context, store, vocabulary, model)
    return loaded, MethodOutput(Findings(), columns, left_out=left_out, items=ModelItems(vocabulary))


def _count_items(vocabulary: Vocabulary) -> int:
    return len(vocabulary.values)


def _build_cluster_tables(saved_model: SavedModel, labels: StoredColumn) -> ClusterTables:
    """Return the model's tables of clusters and levels, with the sizes that they have under `labels`."""
    cluster_table = saved_model.read_table(CLUSTERS)
    clusters = to_numpy(cluster_table["cluster"])
    sizes = count_labels(labels.read_all(), int(np.max(clusters, initial=0)) + 1)[clusters]
    level_table = read_optional_table(saved_model.directory, LEVELS)
    if level_table is not None:
        level_table = _replace_sizes(level_table, sum_by_group(level_table, cluster_table, sizes))
    return ClusterTables(_replace_sizes(cluster_table, sizes), level_table)


def _replace_sizes(table: pa.Table, sizes: Array) -> pa.Table:
    """Set the `size` column, and drop the rows of size 0 and `TRAINING_DATA_COLUMNS`."""
    table = table.drop_columns([name for name in TRAINING_DATA_COLUMNS if name in table.column_names])
    return set_column(table, "size", pa.array(sizes)).filter(sizes > 0)
