"""The ranking of clusters, against its slow twin."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bigtx.cluster.mixture import parameters
from bigtx.cluster.mixture.em import rank_shard
from tests.cluster.mixture.helpers import create_solver, initialize_from_labels
from tests.datasets import draw_clustered_transactions
from tests.reference import compute_mixture_scores, sum_mixture_weights

pytestmark = pytest.mark.kernels


def check_ranking(transactions, labels, rows, temperatures):
    solver = create_solver(transactions)
    state = solver.run_annealed_em(initialize_from_labels(solver, labels), temperatures)
    responsibilities = state.responsibilities.result()
    model = solver.run_m_step(state).result()
    prior = solver.compute_prior(state)
    ranking = rank_shard(solver.shards[0].result(), model, responsibilities, 3, assign_all=False)
    for row in rows:
        expected = compute_mixture_scores(transactions, responsibilities.slots, row, prior.strength, prior.flattening)
        tolerance = 0.004 * len(transactions[row]) + 1e-4  # logarithms come from a table
        pairs = zip(ranking.clusters[row], ranking.scores[row], strict=True)
        actual = {cluster: score for cluster, score in pairs if cluster >= 0}
        assert actual == pytest.approx({cluster: expected[cluster] for cluster in actual}, abs=tolerance)
        other_weights = sum_mixture_weights(transactions, responsibilities.slots, row)
        candidates = {cluster for item, cluster in other_weights if item in transactions[row]}
        if candidates:
            assert ranking.scores[row, 0] >= max(expected[cluster] for cluster in candidates) - tolerance


@given(draw_clustered_transactions(), st.sampled_from([[], [0.8]]))
def test_clusters_are_ranked_by_leave_one_out_likelihood(case, temperatures):
    transactions, labels = case
    check_ranking(transactions, labels, range(len(labels)), temperatures)


@pytest.mark.parametrize(("cluster_count", "dense_cells"), [(300, 10**6), (1500, 10**6), (1500, 0), (5000, 10_000)])
def test_candidate_pruning_finds_best_cluster(cluster_count, dense_cells, monkeypatch):
    """Every transaction has a hot item. Pairs of clusters share their other items, and some labels are wrong."""
    monkeypatch.setattr(parameters, "MAX_DENSE_CELLS", dense_cells)
    rng = np.random.default_rng(0)
    labels = np.arange(3 * cluster_count) % cluster_count
    transactions = [
        frozenset([*(9 + label // 2 * 6 + rng.choice(6, 4, False)).tolist(), rng.integers(0, 3)]) for label in labels
    ]
    labels = np.where(rng.random(len(labels)) < 0.2, rng.integers(-1, cluster_count, len(labels)), labels)
    check_ranking(transactions, labels, range(12_000 // cluster_count), [])
