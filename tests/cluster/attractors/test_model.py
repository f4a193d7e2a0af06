import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from bigtx.cluster.attractors.model import (
    Attractors,
    Scaler,
    assign_points,
    combine_medoids,
    combine_statistics,
    compute_statistics,
    find_medoids,
)
from tests.reference import compute_attractor_distances

pytestmark = pytest.mark.kernels

IDENTITY_SCALER = Scaler(np.arange(3), np.zeros(3), np.ones(3), np.zeros(3))
WEIGHTS = (0.03, 1.0)


def generate_tables(max_rows):
    shapes = st.tuples(st.integers(1, max_rows), st.just(3))
    return arrays(float, shapes, elements=st.integers(0, 16).map(lambda numerator: numerator / 16))


@given(generate_tables(30), generate_tables(4))
def test_assignment_equals_brute_force(rows, centers):
    labels = assign_points(IDENTITY_SCALER.transform(rows.T), Attractors(centers.T, *WEIGHTS)).labels
    distances = compute_attractor_distances(rows, centers, *WEIGHTS)
    assert distances[np.arange(len(rows)), labels] == pytest.approx(distances.min(axis=1))


@given(generate_tables(30), generate_tables(4), st.integers(1, 3))
def test_medoids_of_partitioned_rows_equal_brute_force(rows, centers, block_count):
    attractors = Attractors(centers.T, *WEIGHTS)
    blocks = [IDENTITY_SCALER.transform(block.T) for block in np.array_split(rows, block_count) if len(block)]
    assigned_blocks = [(points, assign_points(points, attractors)) for points in blocks]
    statistics = combine_statistics(
        compute_statistics(points, attractors, assignment) for points, assignment in assigned_blocks
    )
    medoids = combine_medoids(
        find_medoids(points, attractors, assignment.labels, statistics) for points, assignment in assigned_blocks
    )
    labels = np.concatenate([assignment.labels for _, assignment in assigned_blocks])
    for cluster in set(labels):
        members = rows[labels == cluster]
        costs = compute_attractor_distances(members, members, *WEIGHTS).sum(axis=1)
        is_medoid = (members == medoids.values[:, cluster]).all(axis=1)
        assert costs[is_medoid][0] == pytest.approx(costs.min())
