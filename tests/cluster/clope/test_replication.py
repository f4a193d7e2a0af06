"""The journal and the replicas, and the index that they maintain."""

import gc
import pickle
import weakref
from collections import Counter

import numpy as np
import pytest
from distributed import Client
from hypothesis import given
from hypothesis import strategies as st

from bigtx.cluster.clope import index
from bigtx.execution.connect import open_executor
from bigtx.execution.executor import SerialExecutor
from bigtx.options.output import ClusterOptions
from tests.cluster.clope.helpers import build_clustering, set_labels
from tests.datasets import draw_clustered_transactions, generate_skewed_transactions

pytestmark = pytest.mark.kernels


def assert_state_matches(clustering, transactions, labels):
    state = clustering.submit(lambda state: state).result()
    counts = Counter(
        (item, label) for items, label in zip(transactions, labels, strict=True) if label >= 0 for item in items
    )
    postings = list(zip(*index.extract_postings(state.inverted_index), strict=True))
    assert postings == [(*pair, count) for pair, count in sorted(counts.items())]
    items_by_cluster = [item for item, _ in sorted(counts, key=lambda pair: pair[::-1])]
    assert index.build_histograms(state.inverted_index).items.tolist() == items_by_cluster
    assert state.labels.tolist() == labels
    for cluster, stats in enumerate(state.inverted_index.cluster_stats.tolist()):
        cluster_counts = [count for (_, label), count in counts.items() if label == cluster]
        assert stats == [labels.count(cluster), sum(cluster_counts), len(cluster_counts)]


@given(draw_clustered_transactions(), st.randoms())
def test_index_follows_moves_and_rollback(case, random):
    transactions, labels = case
    clustering = build_clustering(transactions, labels)
    earlier_journal = clustering.journal
    new_labels = [random.randint(-1, 600) for _ in labels]
    set_labels(clustering, new_labels)
    assert_state_matches(clustering, transactions, new_labels)
    clustering.journal = earlier_journal
    assert_state_matches(clustering, transactions, labels)


@pytest.mark.parametrize("thread_count", [1, 2, 5])
def test_moves_can_be_split_over_chunks_and_threads(thread_count, monkeypatch):
    monkeypatch.setattr(index, "MIN_ENTRIES_PER_THREAD", 100)
    monkeypatch.setattr(index, "ENTRIES_PER_CHUNK", 100)
    monkeypatch.setattr(SerialExecutor, "threads_per_worker", thread_count)
    transactions = generate_skewed_transactions(2000, 6)
    labels, new_labels = np.random.default_rng(0).integers(-1, 40, (2, 2000), np.int32)
    clustering = build_clustering(transactions, labels, item_count=60)
    set_labels(clustering, new_labels)
    assert_state_matches(clustering, transactions, new_labels.tolist())


def test_worker_caches_received_replica_until_command_ends(cluster):
    """Dask drops idle copies of a result, and a new replica would replay the whole journal."""
    replica = build_clustering(generate_skewed_transactions(100, 7), [0] * 100, item_count=60).replica.result()
    pickled_replica = pickle.dumps(replica)

    def receive_replica(dask_worker):
        dask_worker.replica_reference = weakref.ref(pickle.loads(pickled_replica))

    def is_replica_alive(dask_worker):
        gc.collect()
        return dask_worker.replica_reference() is not None

    with Client(cluster.address, set_as_default=False) as client:
        with open_executor(ClusterOptions(scheduler=cluster.address), []):
            client.run(receive_replica)
            assert set(client.run(is_replica_alive).values()) == {True}
        assert set(client.run(is_replica_alive).values()) == {False}
