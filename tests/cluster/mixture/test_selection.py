import numpy as np
import pandas as pd
import pytest

import bigtx
from bigtx.cluster.mixture import parameters
from bigtx.cluster.mixture.selection import choose_count_from_curve, draw_validation_set, score_model
from tests.cluster.mixture.helpers import create_solver, initialize_from_labels
from tests.datasets import generate_planted_baskets, generate_skewed_transactions
from tests.helpers import write_baskets

pytestmark = pytest.mark.kernels


def test_held_out_bits_match_definition():
    transactions = generate_skewed_transactions(900, 4)
    solver = create_solver(transactions)
    validation_set = draw_validation_set(solver).result()
    training_solver = solver.select_transactions(parameters.VALIDATION_SHARE, 1, parameters.VALIDATION_SALT)
    state = initialize_from_labels(training_solver, np.arange(900) % 5)
    model = training_solver.run_m_step(state).result()
    labels = state.responsibilities.result().labels
    query_clusters = validation_set.rank_queries(model).clusters[:, 0]
    entry_items = np.array([item for transaction in transactions for item in transaction])
    entry_labels = np.repeat(labels, list(map(len, transactions)))
    item_counts = np.bincount(entry_items) + 0.5
    strengths = parameters.SMOOTHING_STRENGTHS

    lifts = []
    for item, query in zip(validation_set.hidden_items, validation_set.query_indices, strict=True):
        visible_items = validation_set.queries.take_rows(np.array([query])).items
        row = validation_set.queries.rows[query]
        assert labels[row] == -1
        assert item in transactions[row] - set(visible_items)
        cluster_counts = np.bincount(entry_items[entry_labels == query_clusters[query]], minlength=len(item_counts))
        base_rate = (item_counts[item] - 1) / (item_counts.sum() - (item_counts[visible_items] - 0.5).sum())
        eligible_entries = cluster_counts.sum() - cluster_counts[visible_items].sum()
        lifts.append((cluster_counts[item] + strengths * base_rate) / (eligible_entries + strengths) / base_rate)
    expected = max(validation_set.aggregate_bits(bits).mean() for bits in np.log2(lifts).T)
    assert score_model(validation_set, model, state.totals, assign_all=True).bits.mean() == pytest.approx(expected)


@pytest.mark.parametrize(("noise", "is_cliff"), [(0.005, True), (0.04, False)])
def test_only_significant_drop_is_cliff(noise, is_cliff):
    errors = noise * np.resize([10, -10], 100)
    bits = [0.94 + errors, 0.98 + errors, 0.97 + errors, np.ones(100), 0.87 + errors]
    assert (choose_count_from_curve([80, 56, 39, 27, 19], bits) == 27) == is_cliff


@pytest.mark.parametrize("seed", range(3))
def test_independent_items_have_no_structure(tmp_path, seed):
    rng = np.random.default_rng(seed)
    frequencies = 1 / np.arange(1, 121)
    lengths = np.minimum(rng.lognormal(1.7, 0.8, 3000).astype(int) + 1, 50)
    baskets = [rng.choice(120, length, False, frequencies / frequencies.sum()) for length in lengths]
    path = write_baskets(tmp_path / "in.dat", baskets)
    assert bigtx.run(path, tmp_path / "baskets", seed=seed)["structure_found"] is False
    assert bigtx.run(path, tmp_path / "capped", max_clusters=3, seed=seed)["structure"] == "none"
    table = pd.DataFrame({f"c{column}": rng.choice(list("abcd"), 4000) for column in range(8)})
    table.to_csv(tmp_path / "t.csv", index=False)
    assert bigtx.run(tmp_path / "t.csv", tmp_path / "table", layout="table", seed=seed)["structure_found"] is False


def test_verdict_and_count_depend_on_neither_seed_nor_cap(data, tmp_path):
    variants = [{}, {"seed": 1}, {"max_clusters": 3}, {"clusters": 20, "seed": 2}]
    summaries = [
        bigtx.run(data / "groceries.csv", tmp_path / str(index), **options) for index, options in enumerate(variants)
    ]
    assert {summary["structure"] for summary in summaries} == {"weak"}
    assert len({summary["best_clusters"] for summary in summaries}) == 1


@pytest.mark.parametrize("baskets", [[["a", "b"]] * 2, [["a"]] * 300, generate_planted_baskets(24, 2)[0]])
def test_data_too_small_to_score_uses_defaults(tmp_path, baskets):
    summary = bigtx.run(write_baskets(tmp_path / "in.dat", baskets), tmp_path / "out", layout="basket")
    assert summary["too_small_to_tune"]
    assert summary["repulsion"] == 2
    assert "held_out_bits" not in summary
    assert 1 <= summary["clusters"] <= 6
    assert summary["unassigned"] == 0


def test_random_splits_of_one_group_are_unstable(tmp_path):
    assert bigtx.run(generate_planted_baskets(3000, 2)[0], tmp_path / "out", clusters=16)["stable_share"] < 0.4
