import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bigtx.cluster.mixture._kernels import LENGTH, MARGIN, SCORE
from bigtx.cluster.mixture.responsibilities import relabel_transactions
from tests.cluster.mixture.helpers import create_solver, initialize_from_labels
from tests.datasets import draw_clustered_transactions

pytestmark = pytest.mark.kernels


@given(draw_clustered_transactions(), st.randoms(), st.booleans())
def test_relabeling_matches_definition(case, random, hard):
    transactions, initial_labels = case
    solver = create_solver(transactions)
    before = solver.run_annealed_em(initialize_from_labels(solver, initial_labels), [0.8]).responsibilities.result()
    labels = np.array([random.choice([label, random.randint(-1, 5)]) for label in before.labels])
    mapping = np.array([random.choice([-1, 5 - cluster]) for cluster in range(6)] + [-1])

    after = relabel_transactions(before, labels, mapping[:-1], hard)
    for row, label in enumerate(labels):
        has_moved = label != before.labels[row]
        slots = before.slots[row].tolist()
        if has_moved or hard:
            slots = [[label, sum(weight for _, weight in slots)]]
        expected = [
            [mapping[cluster], weight]
            for cluster, weight in slots
            if weight and mapping[cluster] >= 0 and mapping[label] >= 0
        ]
        assert [[cluster, weight] for cluster, weight in after.slots[row].tolist() if weight] == expected
        assert after.runner_up_clusters[row] == (-1 if has_moved else mapping[before.runner_up_clusters[row]])

    totals = after.compute_totals(6)
    expected_sums = np.array([after.statistics[after.labels == cluster].sum(axis=0) for cluster in range(6)])
    assert totals.scores.tolist() == expected_sums[:, SCORE].tolist()
    assert totals.margins.tolist() == expected_sums[:, MARGIN].tolist()
    assert totals.entry_counts.tolist() == expected_sums[:, LENGTH].tolist()
