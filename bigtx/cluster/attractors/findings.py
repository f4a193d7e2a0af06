"""What k-Attractors stores in the summary and in model.json, and the charts made from it. Field names are JSON keys."""

import math
from dataclasses import dataclass

import numpy as np

from bigtx.cluster.attractors.model import AttractorModel, assign_points
from bigtx.results.description import BarChart, Description, Plot, Series, plot_trials
from bigtx.results.model import SavedModel
from bigtx.results.summary import Findings, Shortfall, Summary
from bigtx.utils.jit import Array
from bigtx.utils.serialization import make_inline_field

MAX_SERIES = 8  # the number of distinguishable colors
MAX_PROFILE_COLUMNS = 24  # the number that fits the chart's width
MAX_SCATTER_ROWS = 600  # more points would overlap
FRAME_SCALE = 1.2  # extreme outliers are drawn at this multiple of the inliers' bounding box
MAX_LABEL_COLUMNS = 3


@dataclass(frozen=True)
class ChartData:
    """A sample and the worst outliers on the first two principal components, and the scaled attractors."""

    rows: list[list[float]]
    clusters: list[int]  # the labels of `rows`
    outliers: list[list[float]]
    profiles: list[list[float]]
    columns: list[int]  # the indices of the non-constant columns
    outlier_labels: list[str]


@dataclass(frozen=True)
class AttractorSettings:
    scaling: list[list[float]]  # the fields of `Scaler`
    attractors: list[list[float]]  # (clusters, columns), scaled
    weights: tuple[float, float]  # `hamming_weight` and `inner_weight`
    limits: list[float]  # the outlier thresholds
    view: ChartData


@dataclass(frozen=True)
class ClusterTrial:
    clusters: int
    calinski_harabasz: float


@dataclass(frozen=True)
class AttractorFindings(Findings):
    cluster_trials: list[ClusterTrial]
    shortfall: Shortfall | None = make_inline_field(None)

    def describe(self, summary: Summary, directory: str) -> Description:
        settings = SavedModel(directory).read_settings(AttractorSettings)
        charts: list[BarChart | Plot] = []
        caveats = []
        if settings.view.columns:
            charts = [_plot_profiles(settings.view, summary.totals.columns or []), _plot_projection(settings.view)]
            caveats = ["Any table can be cut into clusters, so check in the charts that these stand apart."]
        description = Description(
            charts=charts,
            detail_charts=plot_trials(
                "Quality against the number of clusters",
                "Higher is better.",
                [(float(trial.clusters), round(trial.calinski_harabasz, 4)) for trial in self.cluster_trials],
                len(settings.attractors),
                "clusters",
                "Calinski-Harabasz",
            ),
            caveats=caveats,
            naming="Each is named by the columns in which it stands out.",
            positions=settings.attractors,
        )
        if self.shortfall:
            description += self.shortfall.describe()
        return description


def _plot_profiles(data: ChartData, column_names: list[str]) -> Plot:
    """Return a parallel coordinates plot of the attractors."""
    profiles = np.array(data.profiles)[:MAX_SERIES]
    columns = np.sort(np.argsort(-profiles.var(axis=0), kind="stable")[:MAX_PROFILE_COLUMNS])
    series = [
        Series(f"cluster {cluster}", list(enumerate(np.clip(profile[columns], 0, 1).tolist())), dot_size=2.5)
        for cluster, profile in enumerate(profiles)
    ]
    note = "Each column runs from its lowest value, 0, to its highest, 1."
    if len(profiles) < len(data.profiles) or len(columns) < len(data.columns):
        note += " Only the largest clusters and the columns in which they differ most are shown."
    x_labels = [column_names[data.columns[column]] for column in columns]
    return Plot("The clusters, column by column", note, series, x_labels=x_labels)


def _plot_projection(data: ChartData) -> Plot:
    rows = np.array(data.rows).reshape(-1, 2)
    series_indices = np.minimum(data.clusters, MAX_SERIES - 1)
    names = [f"cluster {cluster}" for cluster in range(len(data.profiles))]
    if len(names) > MAX_SERIES:
        names = [*names[: MAX_SERIES - 1], "others"]
    series = [
        Series(name, rows[series_indices == index].tolist(), line=False, dot_size=2.5)
        for index, name in enumerate(names)
    ]
    if data.outliers:
        bound = 1.5 * np.abs(rows).max(initial=0.1)  # so that the inliers fill most of the chart
        coordinates = np.clip(data.outliers, -bound, bound).tolist()
        series.append(
            Series("outliers", coordinates, line=False, dot_size=4, is_annotation=True, labels=data.outlier_labels)
        )
    return Plot(
        "The rows, seen from above",
        "A sample, in the two directions in which it varies most. Far outliers are at the edge.",
        series,
    )


def compute_chart_data(model: AttractorModel, sample: Array, outliers: Array, column_names: list[str]) -> ChartData:
    """Project `sample` and `outliers`, both unscaled and of shape (all columns, rows), by PCA of the inliers.

    `column_names` has the names of the non-constant columns.
    """
    points = model.scaler.transform(sample[:, :: math.ceil(sample.shape[1] / MAX_SCATTER_ROWS)])
    labels, distances, _ = assign_points(points, model.attractors)
    is_inlier = distances <= model.outlier_thresholds[labels]
    center = points.values[:, is_inlier].mean(axis=1, keepdims=True) if is_inlier.any() else points.values[:, :1]
    inliers = points.values[:, is_inlier] - center
    components = np.linalg.svd(inliers, full_matrices=False)[0][:, :2].T
    components = np.pad(components, ((0, 2 - len(components)), (0, 0)))
    outlier_coordinates = _project_outliers(model.scaler.transform(outliers).values - center, inliers, components)
    return ChartData(
        rows=(components @ inliers).T.round(3).tolist(),
        clusters=labels[is_inlier].tolist(),
        outliers=outlier_coordinates.T.round(3).tolist(),
        profiles=model.attractors.values.T.round(3).tolist(),
        columns=model.scaler.columns.tolist(),
        outlier_labels=_format_outlier_labels(model, outliers, column_names),
    )


def _project_outliers(outliers: Array, inliers: Array, components: Array) -> Array:
    """Project `outliers`, and move those with a larger norm than any inlier onto a frame around the inliers.

    The components follow the inliers' variance, so a row that is extreme in another direction can project among them.
    """
    coordinates = components @ outliers
    inlier_coordinates = components @ inliers
    frame_min = FRAME_SCALE * inlier_coordinates.min(axis=1, initial=-0.1, keepdims=True)
    frame_max = FRAME_SCALE * inlier_coordinates.max(axis=1, initial=0.1, keepdims=True)
    directions = np.where(np.abs(coordinates).sum(axis=0) > 1e-6, coordinates, 1.0)
    relative_radii = np.maximum(directions / frame_min, directions / frame_max).max(axis=0)  # 1 on the frame
    is_extreme = np.linalg.norm(outliers, axis=0) > np.linalg.norm(inliers, axis=0).max(initial=0)
    return np.where(is_extreme | (relative_radii > 1), directions / relative_radii, coordinates)


def _format_outlier_labels(model: AttractorModel, outliers: Array, column_names: list[str]) -> list[str]:
    """List each outlier's values in the columns where it deviates most from its attractor."""
    points = model.scaler.transform(outliers)
    nearest_values = model.attractors.values[:, assign_points(points, model.attractors).labels]
    rows = outliers[model.scaler.columns].T
    row_deviations = np.where(np.isnan(rows), -1, np.abs(points.values - nearest_values).T)
    labels = []
    for row, deviations in zip(rows, row_deviations, strict=True):
        columns = np.argsort(-deviations, kind="stable")[:MAX_LABEL_COLUMNS]
        columns = columns[deviations[columns] >= deviations.max() / 4]
        labels.append(", ".join(f"{column_names[column]} = {row[column]:,.7g}" for column in columns))
    return labels
