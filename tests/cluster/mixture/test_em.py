import weakref
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bigtx.cluster.mixture import em, parameters
from bigtx.cluster.mixture._kernels import WEIGHT, apply_softmax
from bigtx.cluster.mixture.model import get_member_counts
from bigtx.cluster.mixture.search import remove_clusters, split_clusters
from tests.cluster.mixture.helpers import create_solver, initialize_from_labels
from tests.datasets import draw_clustered_transactions, generate_skewed_transactions
from tests.reference import sum_mixture_weights

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("min_support", [1, 2])
@given(draw_clustered_transactions(), st.sampled_from([1, 3]))
def test_m_step_matches_reference(min_support, case, slot_count):
    transactions, labels = case
    solver = create_solver(transactions)
    state = solver.run_annealed_em(initialize_from_labels(solver, labels), [0.8])
    state = solver.transform_state(state, lambda soft: soft._replace(slots=soft.slots[:, :slot_count].copy()))
    responsibilities = state.responsibilities.result()
    weights = sum_mixture_weights(transactions, responsibilities.slots)
    supports = sum_mixture_weights(transactions, responsibilities.slots.clip(max=[99, 1]))
    labelled_transactions = zip(transactions, responsibilities.labels, strict=True)
    member_counts = Counter((item, label) for transaction, label in labelled_transactions for item in transaction)

    counts = em.count_block(solver.item_blocks[0].result(), responsibilities, len(state.sizes), min_support)
    keys = list(zip(np.repeat(np.arange(len(counts.lengths)), counts.lengths), counts.clusters, strict=True))
    assert keys == sorted(key for key in weights if supports[key] >= min_support)
    assert counts.weights.tolist() == [weights[key] for key in keys]
    assert counts.member_counts.tolist() == [member_counts[key] for key in keys]
    assert state.totals.weights.sum() == weights.total()
    pairs = [(item, cluster) for item in range(len(counts.lengths)) for cluster in range(6)]
    model = solver.run_m_step(state).result()
    assert get_member_counts(model, *np.array(pairs).T).tolist() == [member_counts[pair] for pair in pairs]


@given(st.lists(st.floats(-9, 9), min_size=3, max_size=3), st.floats(0.1, 3))
def test_responsibilities_follow_softmax(scores, temperature):
    scores = np.array([sorted(scores, reverse=True)], np.float32)
    slots = np.zeros((1, 3, 2), np.int32)
    clusters, weights = np.array([[4, 2, 7]], np.int32), np.array([900], np.int32)
    apply_softmax(clusters, scores, np.array([temperature]), weights, 0.0, slots)
    odds = np.exp((scores[0] - scores[0, 0]) / temperature)
    expected = 900 * odds / odds.sum() if scores[0, 0] > 0 else np.zeros(3)
    assert slots[0, :, WEIGHT] == pytest.approx(expected, abs=0.51)


@pytest.mark.parametrize("small_data_max_entries", [10**6, 0])
@given(st.integers(2, 9), st.integers(0, 50))
def test_results_do_not_depend_on_sharding(small_data_max_entries, tmp_path_factory, shard_count, seed):
    def fit_shards(count):
        solver = create_solver(generate_skewed_transactions(150, seed), count, tmp_path_factory.mktemp("work"))
        state = solver.run_annealed_em(initialize_from_labels(solver, np.arange(150) % 9), [0.8, 0.3])
        state = solver.transform_state(state, remove_clusters, 4, 1, np.arange(0))
        state = solver.run_annealed_em(split_clusters(solver, state, np.arange(2), seed), [0.5])
        return state.responsibilities.result().slots.tolist(), state.mean_score

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parameters, "SMALL_DATA_MAX_ENTRIES", small_data_max_entries)
        assert fit_shards(shard_count) == fit_shards(1)


@pytest.fixture
def model_references(monkeypatch):
    """A weak reference to an array of each model that an M-step builds."""
    references = []
    build_model = em.build_model

    def record_model(*arguments):
        model = build_model(*arguments)
        references.append(weakref.ref(model.item_table))
        return model

    monkeypatch.setattr(em, "build_model", record_model)
    return references


def test_em_stops_at_convergence(model_references):
    """The first iteration corrects one label, and the second moves nothing."""
    solver = create_solver([frozenset({0, 1, 2})] * 20 + [frozenset({3, 4, 5})] * 20)
    state = solver.run_until_convergence(initialize_from_labels(solver, [0] * 21 + [1] * 19))
    assert state.responsibilities.result().labels.tolist() == [0] * 20 + [1] * 20
    assert len(model_references) == 2


def test_state_does_not_retain_earlier_iterations(model_references):
    solver = create_solver(generate_skewed_transactions(150, 0))
    state = initialize_from_labels(solver, np.arange(150) % 9)
    initial_slots = weakref.ref(state.responsibilities.result().slots)
    state = solver.run_annealed_em(state, [0.8] * 5)
    assert [reference() is None for reference in model_references] == [True] * 5
    assert initial_slots() is None
