"""k-Attractors as a `Method`: fits a numeric table, labels its rows, and writes the model and the tables."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from bigtx.cluster.attractors._kernels import BIN_COUNT
from bigtx.cluster.attractors.findings import AttractorFindings, AttractorSettings, ClusterTrial, compute_chart_data
from bigtx.cluster.attractors.model import AttractorModel, Attractors, Scaler, assign_points
from bigtx.cluster.attractors.search import AttractorFit, fit_attractors
from bigtx.cluster.base import Method, MethodOutput
from bigtx.cluster.prediction import predict_blocks
from bigtx.execution.columns import StoredColumn, concatenate_named_columns, write_columns
from bigtx.execution.context import Context
from bigtx.execution.executor import CompletedFuture
from bigtx.options.methods import AttractorOptions
from bigtx.results.assignments import count_labels
from bigtx.results.clusters import TOP_ITEM_COUNT, ClusterTables
from bigtx.results.model import SavedModel
from bigtx.results.summary import Shortfall
from bigtx.store.matrix import Matrix, MatrixPartition
from bigtx.utils import filesystem
from bigtx.utils.arrays import TEXT
from bigtx.utils.jit import Array
from bigtx.utils.parquet import write_parquet

MAX_PLOTTED_OUTLIERS = 100  # more would hide the clusters in the report's chart
AVERAGE_TOLERANCE = 0.1  # a scaled value within this distance of the mean is described as average


class LabeledPart(NamedTuple):
    columns: dict[str, StoredColumn]  # of the assignments
    cluster_sizes: Array
    worst_outliers: Array  # see `_select_worst_outliers`


@dataclass(frozen=True)
class AttractorMethod(Method[Matrix, AttractorOptions]):
    name = "attractors"
    findings = AttractorFindings
    cells = "numbers"

    matrix: Matrix
    options: AttractorOptions
    fitted: AttractorFit

    @classmethod
    def fit(cls, context: Context, data: Matrix, options: AttractorOptions) -> Self:
        with context.time_stage("attractors"):
            return cls(data, options, fit_attractors(context.executor, data, options, context.seed))

    def save(self, context: Context) -> MethodOutput:
        executor = context.executor
        model, search, sample = self.fitted
        futures = executor.map(_assign_part, self.matrix.parts, model=model, work_directory=context.scratch_directory)
        parts = executor.gather(futures, "Assigning")
        sizes = np.sum([part.cluster_sizes for part in parts], axis=0)
        outliers = _select_worst_outliers([part.worst_outliers for part in parts])[1:]
        column_names = [_format_column_name(self.matrix.columns[column]) for column in model.scaler.columns]
        cluster_tables = self._write_attractors(context.result_directory, column_names, sizes)
        self._write_itemsets(context.result_directory, column_names)
        settings = AttractorSettings(
            scaling=[array.tolist() for array in model.scaler],
            attractors=model.attractors.values.T.tolist(),
            weights=(model.attractors.hamming_weight, model.attractors.inner_weight),
            limits=model.outlier_thresholds.tolist(),
            view=compute_chart_data(model, sample, outliers, column_names),
        )
        findings = AttractorFindings(
            [ClusterTrial(count, score) for count, score in sorted(search.calinski_harabasz_scores.items())],
            Shortfall.from_counts(self.options.clusters, len(sizes), "the table has too few distinct rows."),
        )
        left_out = {"constant_columns": len(self.matrix.columns) - len(model.scaler.columns)}
        return MethodOutput(
            findings,
            concatenate_named_columns([part.columns for part in parts]),
            settings,
            left_out,
            CompletedFuture(cluster_tables),
            scored_column="nearest",
        )

    @classmethod
    def load(cls, saved: SavedModel) -> AttractorModel:
        settings = saved.read_settings(AttractorSettings)
        columns, *parameters = settings.scaling
        scaler = Scaler(np.array(columns, np.int64), *(np.array(values, float) for values in parameters))
        attractors = Attractors(np.array(settings.attractors, float).T, *settings.weights)
        return AttractorModel(scaler, attractors, np.array(settings.limits))

    def _write_attractors(self, directory: str, column_names: list[str], sizes: Array) -> ClusterTables:
        """Write attractors.parquet, and return the clusters, with the columns that deviate most from the mean."""
        scaler, attractors = self.fitted.model.scaler, self.fitted.model.attractors
        values = scaler.restore_units(attractors.values, self.matrix.minimums)
        values = np.vectorize(lambda value: float(f"{value:.12g}"))(values)  # removes the scaling's rounding error
        key = "cluster"
        while key in self.matrix.columns:
            key += "_"
        columns = {key: np.arange(len(sizes), dtype=np.int32), **dict(zip(self.matrix.columns, values, strict=True))}
        write_parquet(f"{directory}/attractors.parquet", pa.table(columns))

        deviations = attractors.values - scaler.fill_values[:, None]
        descriptions = [
            _describe_attractor(column_names, values[scaler.columns, cluster], deviations[:, cluster])
            for cluster in range(len(sizes))
        ]
        return ClusterTables.from_sizes(sizes, {"items": pa.array(descriptions, pa.large_list(TEXT))})

    def _write_itemsets(self, directory: str, column_names: list[str]) -> None:
        """Write the itemsets of the initial attractors, with the final cluster that contains each such attractor."""
        scaler, initialization = self.fitted.model.scaler, self.fitted.search.initialization
        initial_points = scaler.transform(scaler.restore_units(initialization.values, self.matrix.minimums))
        labels = assign_points(initial_points, self.fitted.model.attractors).labels

        def format_item(item: int) -> str:
            column, bin_index = divmod(item, BIN_COUNT)
            scaled_edges = np.array([bin_index, bin_index + 1]) / BIN_COUNT
            lower, upper = scaler.minimums[column] + scaled_edges / scaler.factors[column]
            return f"{column_names[column]} from {lower:.6g} to {upper:.6g}"

        schema = pa.schema({"items": pa.list_(pa.string()), "support": pa.int64(), "cluster": pa.int32()})
        rows = [
            {"items": list(map(format_item, itemset.items)), "support": itemset.support, "cluster": labels[attractor]}
            for attractor, itemset in initialization.itemsets
        ]
        itemset_directory = filesystem.make_directory(f"{directory}/itemsets")
        write_parquet(f"{itemset_directory}/part-00000.parquet", pa.Table.from_pylist(rows, schema))


def _assign_part(part: MatrixPartition, model: AttractorModel, work_directory: str) -> LabeledPart:
    blocks = part.read_blocks()
    columns = predict_blocks(model, blocks)
    is_outlier = columns["cluster"] < 0
    block_masks = np.split(is_outlier, np.cumsum([block.shape[1] for block in blocks[:-1]], dtype=int))
    outlier_values = np.hstack([block[:, mask] for block, mask in zip(blocks, block_masks, strict=True)])
    outliers = _select_worst_outliers([np.vstack([columns["score"][is_outlier], outlier_values])])
    sizes = count_labels(columns["cluster"], model.attractors.cluster_count)
    return LabeledPart(write_columns(columns, work_directory), sizes, outliers)


def _select_worst_outliers(parts: list[Array]) -> Array:
    """Keep the outliers of highest distance. The shape is (1 + all columns, outliers), with the distances first."""
    outliers = np.hstack(parts)
    return outliers[:, np.argsort(-outliers[0], kind="stable")[:MAX_PLOTTED_OUTLIERS]]


def _format_column_name(name: str) -> str:
    return f"column {name}" if name.isdecimal() else name


def _describe_attractor(column_names: list[str], values: Array, deviations: Array) -> list[str]:
    return [
        f"{column_names[column]} = {values[column]:.6g} ({_classify_deviation(deviations[column])})"
        for column in np.argsort(-np.abs(deviations), kind="stable")[:TOP_ITEM_COUNT]
    ]


def _classify_deviation(deviation: float) -> str:
    if deviation > AVERAGE_TOLERANCE:
        return "high"
    if deviation < -AVERAGE_TOLERANCE:
        return "low"
    return "average"
