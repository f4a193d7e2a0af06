"""Kernels of k-Attractors. Tables have the shape (columns, rows), so that the inner loops over rows vectorize."""

import numpy as np

from bigtx.utils.jit import Array, kernel, uint64

BIN_COUNT = 6
FIXED_POINT_SCALE = 2.0**24  # sums are integers, so that they do not depend on the partitioning
MAX_SCALED_VALUE = 1e6


@kernel
def scale_and_bin(
    table: Array, columns: Array, minimums: Array, factors: Array, fill_values: Array, values: Array, bins: Array
) -> None:
    """Apply min-max scaling to `columns` of `table`, impute NaN, and discretize into equal-width bins.

    table: float64 (all columns, rows)
    columns: int64 (columns,), indices into `table`
    minimums, factors, fill_values: float64 (columns,)
    values: float64 (columns, rows), output
    bins: uint8 (columns, rows), output
    """
    for column in range(len(columns)):
        cells = table[columns[column]]
        column_values, column_bins = values[column], bins[column]
        minimum, factor, fill_value = minimums[column], factors[column], fill_values[column]
        for row in range(len(cells)):
            value = (cells[row] - minimum) * factor
            value = fill_value if np.isnan(value) else value
            value = -MAX_SCALED_VALUE if value < -MAX_SCALED_VALUE else value
            value = MAX_SCALED_VALUE if value > MAX_SCALED_VALUE else value
            column_values[row] = value
            column_bins[row] = min(max(np.int32(value * BIN_COUNT), np.int32(0)), np.int32(BIN_COUNT - 1))


@kernel
def find_nearest_attractors(
    values: Array, bins: Array, attractor_values: Array, attractor_bins: Array, hamming_weight: float,
    inner_weight: float, buffer: Array, labels: Array, distances: Array, second_distances: Array,
) -> None:  # fmt: skip
    """Find each row's nearest attractor, the lowest index on a tie, and its distances to the two nearest.

    values: float64 (columns, rows); bins: uint8 (columns, rows)
    attractor_values: float64 (columns, clusters); attractor_bins: uint8 (columns, clusters)
    buffer: float64 (rows per chunk,), scratch
    labels: int32 (rows,), output
    distances, second_distances: float64 (rows,), output, initialized to inf
    """
    for start in range(0, len(labels), len(buffer)):
        end = min(start + len(buffer), len(labels))
        first, second, chunk_labels = distances[start:end], second_distances[start:end], labels[start:end]
        for cluster in range(attractor_values.shape[1]):
            for row in range(end - start):
                buffer[row] = 0
            for column in range(len(values)):
                chunk_values, chunk_bins = values[column, start:end], bins[column, start:end]
                attractor_value, attractor_bin = attractor_values[column, cluster], attractor_bins[column, cluster]
                for row in range(len(chunk_values)):
                    hamming_term = hamming_weight if chunk_bins[row] != attractor_bin else 0.0
                    buffer[row] += inner_weight * (chunk_values[row] - attractor_value) ** 2 + hamming_term
            for row in range(len(first)):  # conditional expressions vectorize, and branches do not
                is_nearer = buffer[row] < first[row]
                second[row] = first[row] if is_nearer else buffer[row] if buffer[row] < second[row] else second[row]
                chunk_labels[row] = cluster if is_nearer else chunk_labels[row]
                first[row] = buffer[row] if is_nearer else first[row]


@kernel
def accumulate_by_cluster(values: Array, bins: Array, labels: Array, value_sums: Array, bin_counts: Array) -> None:
    """Sum values and count bins by cluster. Values are clipped to [0, 1], so that an outlier cannot shift a mean.

    values: float64 (columns, rows); bins: uint8 (columns, rows); labels: int32 (rows,)
    value_sums: int64 (columns, clusters), fixed point, incremented
    bin_counts: int64 (columns, clusters, BIN_COUNT), incremented
    """
    for column in range(len(values)):
        column_values, column_bins = values[column], bins[column]
        sums, counts = value_sums[column], bin_counts[column]
        for row in range(len(labels)):
            sums[uint64(labels[row])] += np.int64(min(max(column_values[row], 0.0), 1.0) * FIXED_POINT_SCALE + 0.5)
            counts[uint64(labels[row]), column_bins[row]] += 1


@kernel
def find_medoid_rows(
    values: Array, bins: Array, labels: Array, means: Array, bin_costs: Array, inner_weight: float, costs: Array,
    medoid_rows: Array,
) -> None:  # fmt: skip
    """Find each cluster's first member of minimum cost: its mean distance to all members, minus a constant.

    values: float64 (columns, rows); bins: uint8 (columns, rows); labels: int32 (rows,)
    means: float64 (columns, clusters)
    bin_costs: float64 (columns, clusters, BIN_COUNT), the mean Hamming term between a bin and the members
    costs: float64 (rows,), output, initialized to 0
    medoid_rows: int64 (clusters,), output, initialized to -1
    """
    for column in range(len(values)):
        column_values, column_bins = values[column], bins[column]
        column_means, column_costs = means[column], bin_costs[column]
        for row in range(len(labels)):
            cluster = uint64(labels[row])
            squared_error = (column_values[row] - column_means[cluster]) ** 2
            costs[row] += inner_weight * squared_error + column_costs[cluster, column_bins[row]]
    for row in range(len(labels)):
        if medoid_rows[labels[row]] < 0 or costs[row] < costs[medoid_rows[labels[row]]]:
            medoid_rows[labels[row]] = row
