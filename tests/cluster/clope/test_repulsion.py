import numpy as np
import pytest

from bigtx.cluster.clope.repulsion import REPULSION_GRID, select_repulsion
from bigtx.cluster.validation import HeldOutScore, Sample
from bigtx.execution.executor import SerialExecutor
from tests.datasets import generate_skewed_transactions, make_shard


@pytest.mark.parametrize("thread_count", [1, 2, 9])
@pytest.mark.parametrize(
    ("trials", "expected_repulsion", "expected_trial_count"),
    [
        ([(50, 1.0), (300, 2.0), (900, 1.5), (2000, 0.5)], 1.1, 3),
        ([(2, 0.01), (600, 0.0), (900, 1.5), (2000, 0.5)], 1.2, 4),
        ([(2, 0.1), (9, 0.0), (30, 1.5), (2000, 0.5)], 1.2, 4),
    ],
)
def test_search_stops_after_optimum(monkeypatch, thread_count, trials, expected_repulsion, expected_trial_count):
    def get_fake_score(repulsion, split, scratch):
        cluster_count, bits = trials[min(REPULSION_GRID.index(repulsion), 3)]
        return HeldOutScore(cluster_count, np.full(99, bits), np.full(99, bits))

    monkeypatch.setattr("bigtx.cluster.clope.repulsion._score_repulsion", get_fake_score)
    monkeypatch.setattr(SerialExecutor, "thread_count", thread_count)
    executor = SerialExecutor()
    shard = make_shard(generate_skewed_transactions(900, 4))
    sample = executor.submit(Sample, shard, np.ones(60, bool), np.zeros(60, int), np.arange(60))
    repulsion, scores = select_repulsion(executor, sample, "unused")
    assert repulsion == expected_repulsion
    assert len(scores) == expected_trial_count
