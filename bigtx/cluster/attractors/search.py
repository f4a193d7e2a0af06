"""Fits k-Attractors: k-medoids with backward elimination and swaps on a sample, then k-medoids on the whole table.

`run_k_medoids` is the core loop, `search_attractors` the search on the sample, and `fit_attractors` the driver.
"""

from typing import NamedTuple

import numpy as np

from bigtx.cluster.attractors.initialization import Initialization, initialize_attractors
from bigtx.cluster.attractors.model import (
    FENCE_FACTOR,
    Assignment,
    AttractorModel,
    Attractors,
    ClusterStatistics,
    Medoids,
    Points,
    Scaler,
    assign_points,
    combine_medoids,
    combine_statistics,
    compute_statistics,
    find_medoids,
    fit_scaler,
)
from bigtx.errors import InputError
from bigtx.execution.executor import Executor
from bigtx.options.methods import AttractorOptions
from bigtx.store.matrix import Matrix, MatrixPartition
from bigtx.utils.jit import Array

MIN_SAMPLE_ROWS = 1000
MAX_SAMPLE_ROWS = 10_000
MAX_SAMPLE_CELLS = 1_000_000
MAX_CLUSTERS = 500
MIN_GRAPH_PARTS = 20  # also the largest cluster count that is tried without `clusters`
MAX_SAMPLE_ITERATIONS = 30  # k-medoids nearly always converges within ten
MAX_TABLE_ITERATIONS = 10
TABLE_TOLERANCE = 0.02  # the relative decrease of the total distance that justifies another iteration
SWAP_ROUNDS = 3  # a swap costs two runs of k-medoids, so all swaps together at most double the search time
SWAPS_PER_ROUND = 4


class Clustering(NamedTuple):
    attractors: Attractors
    assignment: Assignment

    @property
    def cluster_count(self) -> int:
        return self.attractors.cluster_count


class SearchResult(NamedTuple):
    attractors: Attractors
    initialization: Initialization
    calinski_harabasz_scores: dict[int, float]  # by cluster count


class AttractorFit(NamedTuple):
    model: AttractorModel  # its clusters are in descending order of size
    search: SearchResult
    sample: Array  # float64 (all columns, rows), unscaled


def fit_attractors(executor: Executor, matrix: Matrix, options: AttractorOptions, seed: int) -> AttractorFit:
    if options.clusters and options.clusters > MAX_CLUSTERS:
        raise InputError(f"--clusters is limited to {MAX_CLUSTERS}.")
    row_count = matrix.transaction_count
    sample_size = min(row_count, max(MIN_SAMPLE_ROWS, min(MAX_SAMPLE_ROWS, MAX_SAMPLE_CELLS // len(matrix.columns))))
    sample = matrix.take_rows(
        executor, np.sort(np.random.default_rng(seed).choice(row_count, sample_size, replace=False))
    )
    scaler = fit_scaler(sample, matrix.minimums, matrix.maximums)
    search_future = executor.submit(search_attractors, scaler.transform(sample), options)
    [search] = executor.gather([search_future], "Finding attractors")

    def gather_statistics(attractors: Attractors) -> ClusterStatistics:
        futures = executor.map(_compute_part_statistics, matrix.parts, scaler=scaler, attractors=attractors)
        return combine_statistics(executor.gather(futures, "Assigning"))

    attractors = search.attractors
    statistics = gather_statistics(attractors)
    if sample_size < row_count:
        for _ in range(MAX_TABLE_ITERATIONS):
            previous_cost = statistics.distance_sums.sum()
            futures = executor.map(
                _find_part_medoids, matrix.parts, scaler=scaler, attractors=attractors, statistics=statistics
            )
            medoids = combine_medoids(executor.gather(futures, "Moving to medoids"))
            attractors = attractors._replace(values=medoids.values)
            statistics = gather_statistics(attractors)
            if statistics.distance_sums.sum() >= (1 - TABLE_TOLERANCE) * previous_cost:
                break
    order = np.argsort(-statistics.sizes, kind="stable")[: np.count_nonzero(statistics.sizes)]
    outlier_thresholds = options.outlier_factor * statistics.mean_distances[order]
    return AttractorFit(AttractorModel(scaler, attractors.select_clusters(order), outlier_thresholds), search, sample)


def _compute_part_statistics(part: MatrixPartition, scaler: Scaler, attractors: Attractors) -> ClusterStatistics:
    return combine_statistics(
        compute_statistics(points, attractors, assign_points(points, attractors))
        for points in map(scaler.transform, part.read_blocks())
    )


def _find_part_medoids(
    part: MatrixPartition, scaler: Scaler, attractors: Attractors, statistics: ClusterStatistics
) -> Medoids:
    return combine_medoids(
        find_medoids(points, attractors, assign_points(points, attractors).labels, statistics)
        for points in map(scaler.transform, part.read_blocks())
    )


def search_attractors(points: Points, options: AttractorOptions) -> SearchResult:
    """Start with too many clusters, and remove one at a time.

    Without `options.clusters`, go down to two and keep the count with the highest Calinski-Harabasz score.
    """
    points = _remove_outliers(points)
    weights = (options.hamming_weight, options.inner_weight)
    if not len(points.values):  # all columns are constant
        return SearchResult(Attractors(np.empty((0, 1)), *weights), Initialization(np.empty((0, 1)), []), {})
    min_count = options.clusters or 2
    part_count = max(MIN_GRAPH_PARTS, 2 * min_count)
    initialization = initialize_attractors(points, part_count, options)
    clustering = run_k_medoids(points, Attractors(initialization.values, *weights))
    initial_count = min(part_count, max(min_count, points.values.shape[1] // 5))
    clustering = _add_farthest_points(points, clustering, initial_count)

    candidates: dict[int, Attractors] = {}
    scores: dict[int, float] = {}
    while True:
        candidates[clustering.cluster_count] = clustering.attractors
        scores[clustering.cluster_count] = _compute_calinski_harabasz(points, clustering.assignment.labels)
        if clustering.cluster_count <= min_count:
            break
        clustering = _remove_attractor(points, clustering)

    if not options.clusters:
        attractors = candidates[max(sorted(scores), key=scores.__getitem__)]
    elif clustering.cluster_count < options.clusters:
        attractors = _add_farthest_points(points, clustering, options.clusters).attractors
    else:
        attractors = clustering.attractors
    return SearchResult(_refine_by_swaps(points, attractors), initialization, scores)


def run_k_medoids(points: Points, attractors: Attractors) -> Clustering:
    """Alternate assignment and medoid update until the attractors repeat. Empty clusters are removed."""
    visited: set[bytes] = set()
    while True:
        assignment = assign_points(points, attractors)
        statistics = compute_statistics(points, attractors, assignment)
        if not statistics.sizes.all():
            attractors = attractors.select_clusters(statistics.sizes > 0)
            continue
        if attractors.values.tobytes() in visited or len(visited) == MAX_SAMPLE_ITERATIONS:
            return Clustering(attractors, assignment)
        visited.add(attractors.values.tobytes())
        medoids = find_medoids(points, attractors, assignment.labels, statistics)
        attractors = attractors._replace(values=medoids.values)


def _remove_outliers(points: Points) -> Points:
    """Drop extreme rows, which would each get an attractor, unless they are the majority. Clip the rest to [0, 1]."""
    is_inlier = (np.abs(points.values - 0.5) < FENCE_FACTOR).all(axis=0)
    if is_inlier.mean() > 0.5:
        points = Points(*(np.ascontiguousarray(array[:, is_inlier]) for array in points))
    return points._replace(values=np.clip(points.values, 0, 1))


def _add_farthest_points(points: Points, clustering: Clustering, cluster_count: int) -> Clustering:
    """Add attractors by farthest-first traversal, up to `cluster_count` or until every distance is 0."""
    attractors = clustering.attractors
    distances = clustering.assignment.distances
    while attractors.cluster_count < cluster_count and distances.max() > 0:
        attractors = attractors.append_point(points, int(distances.argmax()))
        new_attractor = attractors.select_clusters(np.array([-1]))
        distances = np.minimum(distances, assign_points(points, new_attractor).distances)
    return run_k_medoids(points, attractors)


def _remove_attractor(points: Points, clustering: Clustering) -> Clustering:
    """Remove the attractor whose removal increases the total distance least, and rerun k-medoids."""
    labels, distances, second_distances = clustering.assignment
    removal_losses = np.bincount(labels, second_distances - distances)
    is_kept = np.arange(clustering.cluster_count) != removal_losses.argmin()
    return run_k_medoids(points, clustering.attractors.select_clusters(is_kept))


def _refine_by_swaps(points: Points, attractors: Attractors) -> Attractors:
    """Try a swap for each of the clusters with the highest total distance, to depend less on the initialization."""
    best = run_k_medoids(points, attractors)
    for _ in range(SWAP_ROUNDS):
        has_improved = False
        cluster_costs = np.bincount(best.assignment.labels, best.assignment.distances)
        for cluster in np.argsort(-cluster_costs, kind="stable")[:SWAPS_PER_ROUND]:
            candidate = _swap_attractor(points, best, cluster)
            is_better = candidate.assignment.distances.sum() < best.assignment.distances.sum() * (1 - 1e-9)
            if is_better and candidate.cluster_count == best.cluster_count:
                best = candidate
                has_improved = True
        if not has_improved:
            break
    return best.attractors


def _swap_attractor(points: Points, clustering: Clustering, cluster: int) -> Clustering:
    """Add a second attractor to `cluster`, and then remove the one with the lowest removal loss."""
    labels, distances, _ = clustering.assignment
    members = np.flatnonzero(labels == cluster)
    # The member at the third quartile is far from the attractor, but is not an outlier.
    row = members[np.argsort(distances[members], kind="stable")[len(members) * 3 // 4]]
    candidate = run_k_medoids(points, clustering.attractors.append_point(points, row))
    if candidate.cluster_count > clustering.cluster_count:
        return _remove_attractor(points, candidate)
    return candidate


def _compute_calinski_harabasz(points: Points, labels: Array) -> float:
    """Return the ratio of between-cluster to within-cluster variance, or 0 where it is undefined."""
    sizes = np.bincount(labels)
    if not 1 < len(sizes) < len(labels):
        return 0.0
    centered = points.values - points.values.mean(axis=1, keepdims=True)
    total_squares = (centered**2).sum()
    between_squares = sum((np.bincount(labels, column) ** 2 / sizes).sum() for column in centered)
    within_squares = max(total_squares - between_squares, 1e-12 * total_squares)
    return float(between_squares / (len(sizes) - 1) / (within_squares / (len(labels) - len(sizes))))
