import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bigtx.cluster.clope import passes
from bigtx.cluster.clope._index_kernels import NEW_CLUSTER
from bigtx.cluster.clope.passes import assign_clusters, cluster_sequentially, fit_parallel, propose_merges
from bigtx.execution.executor import SerialExecutor
from bigtx.store.shards import ShardedData
from tests.cluster.clope.helpers import build_clustering
from tests.datasets import SMALL_TRANSACTIONS, draw_clustered_transactions, generate_skewed_transactions, make_shard
from tests.reference import choose_clope_cluster, compute_clope_value, group_members, run_clope

pytestmark = pytest.mark.kernels

REPULSIONS = st.sampled_from([0.8, 1.0, 1.05, 1.1, 1.3, 1.5, 1.9, 2.0, 2.6, 4.0])


def assert_sequential_matches_reference(transactions, repulsion):
    assert cluster_sequentially(make_shard(transactions), repulsion).tolist() == run_clope(transactions, repulsion)


def compute_targets(transactions, labels, repulsion, item_count=12):
    clustering = build_clustering(transactions, labels, item_count)
    return clustering.submit(assign_clusters, make_shard(transactions), repulsion).result()


def compute_expected_target(clusters, transaction, label, repulsion):
    target = choose_clope_cluster(clusters, transaction, label, repulsion, True)
    return NEW_CLUSTER if target is None else target


@given(SMALL_TRANSACTIONS, REPULSIONS)
def test_sequential_matches_reference(transactions, repulsion):
    assert_sequential_matches_reference(transactions, repulsion)


@pytest.mark.parametrize("repulsion", [1.3, 1.7, 2.0, 3.0])
def test_sequential_matches_reference_when_long_lists_are_skipped(repulsion):
    assert_sequential_matches_reference(generate_skewed_transactions(330, 1), repulsion)


@given(SMALL_TRANSACTIONS, REPULSIONS)
def test_sequential_matches_reference_when_change_log_supplies_candidates(transactions, repulsion):
    """The disjoint transactions add so many clusters that every later pass has few changes for each cluster."""
    disjoint_transactions = [frozenset(range(20 + 9 * row, 29 + 9 * row)) for row in range(60)]
    assert_sequential_matches_reference(transactions + disjoint_transactions, repulsion)


def test_sequential_can_select_cluster_without_overlap():
    transactions = [frozenset(range(30))] * 2 + [frozenset([99])]
    assert cluster_sequentially(make_shard(transactions), 1.1).tolist() == [0, 0, 0]


@given(draw_clustered_transactions(), REPULSIONS)
def test_round_selects_best_overlapping_cluster(case, repulsion):
    transactions, labels = case
    targets = compute_targets(transactions, labels, repulsion)
    for row, transaction in enumerate(transactions):
        clusters = group_members(transactions, labels, row)
        assert targets[row] == compute_expected_target(clusters, transaction, labels[row], repulsion)


def test_hot_items_are_scored_exactly():
    """Transactions form pairs that share one rare item, and only the hot items make joining the pair profitable."""
    transactions = [frozenset([0, 1, 2, 3, 4, 5 + row // 2]) for row in range(1200)]
    labels = list(range(1200))
    assert compute_targets(transactions, labels, 4.0, item_count=700).tolist() == [row ^ 1 for row in labels]


@pytest.mark.parametrize("repulsion", [2.0, 4.4])
@pytest.mark.parametrize("word_count", [0, 1, 64])
def test_hot_item_bitsets_and_lookups_agree(word_count, repulsion, monkeypatch):
    """All 100 common items are hot. Rare items supply the candidates, so the selection among those is exact."""
    monkeypatch.setattr(passes, "MAX_BITSET_WORDS", word_count)
    rng = np.random.default_rng(0)
    transactions = [frozenset([*rng.choice(100, 70, replace=False).tolist(), 100 + row // 45]) for row in range(900)]
    labels = [row // 2 for row in range(900)]
    targets = compute_targets(transactions, labels, repulsion, item_count=120)
    for row in range(0, 900, 29):
        clusters = group_members(transactions, labels, row)
        rare_item = 100 + row // 45
        candidates = [cluster if any(rare_item in member for member in cluster) else [] for cluster in clusters]
        candidates[labels[row]] = clusters[labels[row]]
        assert targets[row] == compute_expected_target(candidates, transactions[row], labels[row], repulsion)


@given(draw_clustered_transactions(), REPULSIONS)
def test_merge_proposals_have_greatest_gain(case, repulsion):
    clusters = group_members(*case)
    proposers, _, proposed_gains = build_clustering(*case).submit(propose_merges, 0, 1, repulsion).result()
    gain_by_label = dict(zip(proposers.tolist(), proposed_gains.tolist(), strict=True))
    for label, cluster in enumerate(clusters):
        gains = [
            compute_clope_value(cluster + other, repulsion)
            - compute_clope_value(cluster, repulsion)
            - compute_clope_value(other, repulsion)
            for other in clusters
            if other is not cluster and set().union(*other) & set().union(*cluster)
        ]
        expected = max([0, *gains]) if len(cluster) > 1 else 0
        assert gain_by_label.get(label, 0) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("repulsion", [1.2, 2.0, 3.0])
def test_clusters_do_not_depend_on_shard_count(repulsion, tmp_path):
    executor = SerialExecutor()
    shard = make_shard(generate_skewed_transactions(4000, 2))

    def fit_with_shards(shard_count):
        shards = executor.map(shard.take_rows, np.array_split(np.arange(4000), shard_count))
        data = ShardedData(shards, executor.submit(np.bincount, shard.items), 4000, len(shard.items))
        fit = fit_parallel(executor, data, repulsion, str(tmp_path))
        return fit.labels.read_all().tolist(), fit.profit

    expected = fit_with_shards(1)
    assert fit_with_shards(2) == expected
    assert fit_with_shards(7) == expected
