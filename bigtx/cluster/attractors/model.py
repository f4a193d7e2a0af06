"""The k-Attractors model: robust min-max scaling, and the assignment and update steps of k-medoids.

The distance between a row and an attractor is `hamming_weight` times the number of columns whose bins differ, plus
`inner_weight` times the squared Euclidean distance. Results call it `score`. Both steps reduce to integer sums and
minima, so any partitioning of the rows gives the same result.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bigtx.cluster.attractors import _kernels
from bigtx.cluster.attractors._kernels import BIN_COUNT, FIXED_POINT_SCALE
from bigtx.cluster.base import Model, Prediction
from bigtx.utils.arrays import make_read_only
from bigtx.utils.jit import Array

FENCE_FACTOR = 10  # outlier fences lie this many times p99 - p1 outside those percentiles
CHUNK_ROWS = 512


class Points(NamedTuple):
    """Scaled rows."""

    values: Array  # float64 (columns, rows)
    bins: Array  # uint8 (columns, rows)


class Scaler(NamedTuple):
    """Min-max scaling and mean imputation of the non-constant columns."""

    columns: Array  # int64 indices of the non-constant columns; the other fields are float64 of the same length
    minimums: Array
    factors: Array
    fill_values: Array  # the scaled means

    def transform(self, table: Array) -> Points:
        """Scale and bin `table`, of shape (all columns, rows)."""
        table = make_read_only(np.ascontiguousarray(table, float))
        shape = (len(self.columns), table.shape[1])
        points = Points(np.empty(shape), np.empty(shape, np.uint8))
        _kernels.scale_and_bin(table, *self, *points)
        return points

    def restore_units(self, values: Array, constants: Array) -> Array:
        """Invert the scaling of `values`, and take the constant columns from `constants`, of shape (all columns,)."""
        table = np.repeat(constants[:, None], values.shape[1], axis=1)
        table[self.columns] = values / self.factors[:, None] + self.minimums[:, None]
        return table


def fit_scaler(sample: Array, minimums: Array, maximums: Array) -> Scaler:
    """Scale by the whole table's range, or, if that crosses an outlier fence, by the range of the sample's inliers."""
    columns = np.flatnonzero(maximums > minimums)
    sample, minimums, maximums = sample[columns], minimums[columns], maximums[columns]
    fences = [_compute_fences(column[~np.isnan(column)]) for column in sample]
    lower_fences, upper_fences = np.array(fences).reshape(-1, 2).T
    if (minimums < lower_fences).any() or (maximums > upper_fences).any():
        is_outlier_cell = (sample < lower_fences[:, None]) | (sample > upper_fences[:, None])
        is_outlier_row = is_outlier_cell.any(axis=0)
        sample = np.where(is_outlier_row if is_outlier_row.mean() < 0.5 else is_outlier_cell, np.nan, sample)
        inlier_minimums, inlier_maximums = np.fmin.reduce(sample, axis=1), np.fmax.reduce(sample, axis=1)
        has_range = inlier_minimums < inlier_maximums
        minimums = np.where(has_range, inlier_minimums, minimums)
        maximums = np.where(has_range, inlier_maximums, maximums)
    factors = np.minimum(0.5 / (maximums / 2 - minimums / 2), np.finfo(float).max)  # halved to avoid overflow
    scaled = (sample - minimums[:, None]) * factors[:, None]
    means = np.nansum(scaled, axis=1) / np.maximum(1, np.count_nonzero(~np.isnan(scaled), axis=1))
    return Scaler(columns, minimums, factors, means)


def _compute_fences(values: Array) -> tuple[float, float]:
    """Return the lower and upper outlier fence. The percentiles round inwards, since an extreme may be the outlier."""
    if len(values) > 10:
        lower, upper = np.percentile(values, 1, method="higher"), np.percentile(values, 99, method="lower")
        margin = FENCE_FACTOR * (upper - lower)
        if margin:
            return lower - margin, upper + margin
    return -np.inf, np.inf


class Attractors(NamedTuple):
    """The cluster centers, and the weights of the distance."""

    values: Array  # float64 (columns, clusters), scaled
    hamming_weight: float
    inner_weight: float

    @property
    def cluster_count(self) -> int:
        return int(self.values.shape[1])

    def select_clusters(self, clusters: Array) -> Attractors:
        return self._replace(values=self.values[:, clusters])

    def append_point(self, points: Points, row: int) -> Attractors:
        return self._replace(values=np.hstack([self.values, points.values[:, [row]]]))


class Assignment(NamedTuple):
    labels: Array  # int32 (rows,)
    distances: Array  # float64 (rows,), to the nearest attractor
    second_distances: Array  # float64 (rows,), to the second nearest


class ClusterStatistics(NamedTuple):
    """Sufficient statistics of the update step. All are int64, and the sums are in fixed point."""

    sizes: Array  # (clusters,)
    distance_sums: Array  # (clusters,)
    value_sums: Array  # (columns, clusters)
    bin_counts: Array  # (columns, clusters, BIN_COUNT)

    @property
    def mean_distances(self) -> Array:
        return np.asarray(self.distance_sums / FIXED_POINT_SCALE / np.maximum(self.sizes, 1))


class Medoids(NamedTuple):
    costs: Array  # float64 (clusters,), inf for a cluster without members
    values: Array  # float64 (columns, clusters)


def assign_points(points: Points, attractors: Attractors) -> Assignment:
    row_count = points.values.shape[1]
    assignment = Assignment(np.zeros(row_count, np.int32), np.full(row_count, np.inf), np.full(row_count, np.inf))
    values = np.ascontiguousarray(attractors.values)
    bins = np.clip(values * BIN_COUNT, 0, BIN_COUNT - 1).astype(np.uint8)
    _kernels.find_nearest_attractors(
        *points, values, bins, attractors.hamming_weight, attractors.inner_weight, np.empty(CHUNK_ROWS), *assignment
    )
    return assignment


def compute_statistics(points: Points, attractors: Attractors, assignment: Assignment) -> ClusterStatistics:
    """Aggregate by cluster. Distances are capped at the unit cube's diameter, so that no outlier masks another."""
    column_count, cluster_count = attractors.values.shape
    value_sums = np.zeros((column_count, cluster_count), np.int64)
    bin_counts = np.zeros((column_count, cluster_count, BIN_COUNT), np.int64)
    _kernels.accumulate_by_cluster(*points, assignment.labels, value_sums, bin_counts)
    distances = np.minimum(assignment.distances, (attractors.hamming_weight + attractors.inner_weight) * column_count)
    distance_sums = np.zeros(cluster_count, np.int64)
    np.add.at(distance_sums, assignment.labels, np.ceil(distances * FIXED_POINT_SCALE).astype(np.int64))
    sizes = np.bincount(assignment.labels, minlength=cluster_count)
    return ClusterStatistics(sizes, distance_sums, value_sums, bin_counts)


def combine_statistics(parts: Iterable[ClusterStatistics]) -> ClusterStatistics:
    return ClusterStatistics(*(np.sum(arrays, axis=0) for arrays in zip(*parts, strict=True)))


def find_medoids(points: Points, attractors: Attractors, labels: Array, statistics: ClusterStatistics) -> Medoids:
    """Return each cluster's best medoid among `points`, in linear time. `statistics` covers all rows of the table."""
    sizes = np.maximum(statistics.sizes, 1)
    means = statistics.value_sums / FIXED_POINT_SCALE / sizes
    bin_costs = attractors.hamming_weight * (1 - statistics.bin_counts / sizes[:, None])
    costs = np.zeros(len(labels))
    rows = np.full(attractors.cluster_count, -1)
    _kernels.find_medoid_rows(*points, labels, means, bin_costs, attractors.inner_weight, costs, rows)
    is_empty = rows < 0
    values = np.where(is_empty, attractors.values, points.values[:, rows])
    return Medoids(np.where(is_empty, np.inf, costs[rows]), values)


def combine_medoids(parts: Iterable[Medoids]) -> Medoids:
    """Return each cluster's medoid of minimum cost. The first part wins a tie."""
    costs, values = (np.array(arrays) for arrays in zip(*parts, strict=True))
    return Medoids(costs.min(axis=0), np.take_along_axis(values, costs.argmin(axis=0)[None, None], axis=0)[0])


@dataclass(frozen=True)
class AttractorModel(Model[Array]):
    scaler: Scaler
    attractors: Attractors
    outlier_thresholds: Array  # float64 (clusters,), the distance above which a member is an outlier

    def predict(self, batch: Array) -> Prediction:
        labels, distances, _ = assign_points(self.scaler.transform(batch), self.attractors)
        is_outlier = distances > self.outlier_thresholds[labels]
        return {"cluster": np.where(is_outlier, np.int32(-1), labels), "nearest": labels, "score": distances}
