"""`run`, `consolidate` and `assign`, end to end."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

import bigtx
from tests.cluster.mixture.helpers import read_ordered_assignments
from tests.datasets import generate_planted_baskets
from tests.helpers import INVOICE_OPTIONS, LOG_OPTIONS, MUSHROOM_OPTIONS, read_assignments, write_baskets

pytestmark = pytest.mark.kernels


def test_default_run_finds_topics_of_log(log, tmp_path):
    summary = bigtx.run(log, tmp_path / "out", **LOG_OPTIONS)
    labels = read_assignments(tmp_path / "out").cluster
    topics = pd.read_parquet(log.parent / "truth.parquet").set_index("AnonID").topic[labels.index.astype(int)]
    assert adjusted_rand_score(topics, np.where(labels < 0, -1 - np.arange(3000), labels)) > 0.8
    assert summary["structure_found"]
    assert [trial["repulsion"] for trial in summary["repulsion_trials"]] == [1.05, 1.1, 1.2, 1.4]
    sizes = labels[labels >= 0].value_counts().sort_index()
    assert sizes.is_monotonic_decreasing
    assert sizes.tolist() == pd.read_parquet(tmp_path / "out/clusters.parquet")["size"].tolist()
    assert summary["unassigned"] == (labels < 0).sum()


def test_run_equals_clope_followed_by_consolidate(log, tmp_path):
    bigtx.ingest(log, tmp_path / "store", partition_size="1MB", **LOG_OPTIONS)
    bigtx.run(log, tmp_path / "run", repulsion=1.2, **LOG_OPTIONS)
    bigtx.cleanse(tmp_path / "store", tmp_path / "clean")
    bigtx.clope(tmp_path / "clean", tmp_path / "clope", repulsion=1.2)
    bigtx.consolidate(tmp_path / "clope", tmp_path / "store", tmp_path / "both")
    assert read_assignments(tmp_path / "run").equals(read_assignments(tmp_path / "both"))
    assert read_assignments(tmp_path / "run").clope_cluster.equals(read_assignments(tmp_path / "clope").cluster)
    bigtx.sample(tmp_path / "store", tmp_path / "part", size=100)
    with pytest.raises(bigtx.InputError, match="same transactions"):
        bigtx.consolidate(tmp_path / "clope", tmp_path / "part", tmp_path / "wrong")


def test_mushroom_needs_no_tuning(data, tmp_path):
    summary = bigtx.run(data / "mushroom.csv", tmp_path / "out", **MUSHROOM_OPTIONS)
    assert summary["purity"] >= 0.99
    assert summary["clusters"] <= 30


def test_data_without_shared_items_has_no_clusters(tmp_path):
    path = write_baskets(tmp_path / "in.dat", [[f"a{row}", f"b{row}"] for row in range(500)])
    summary = bigtx.run(path, tmp_path / "out", layout="basket", cleanse=False)
    assert summary["clusters"] == 0
    assert summary["unassigned"] == 500
    assert summary["structure_found"] is False


@pytest.mark.parametrize("options", [{}, {"consolidate": False}])
def test_assign_reproduces_training_labels(data, tmp_path, options):
    path = data / "online_retail.parquet"
    bigtx.run(path, tmp_path / "fit", **INVOICE_OPTIONS, **options)
    bigtx.assign(tmp_path / "fit", path, tmp_path / "again", partition_size="4MB")
    assert (read_assignments(tmp_path / "fit").cluster == read_assignments(tmp_path / "again").cluster).mean() >= 0.98


def test_assign_ignores_unknown_items(tmp_path):
    baskets, _ = generate_planted_baskets(600)
    bigtx.run(write_baskets(tmp_path / "old.dat", baskets), tmp_path / "fit", layout="basket")
    path = write_baskets(tmp_path / "new.dat", [[*baskets[0], "unseen"], ["never", "seen"]])
    summary = bigtx.assign(tmp_path / "fit", path, tmp_path / "out")
    assert read_assignments(tmp_path / "out").cluster.tolist() == [read_assignments(tmp_path / "fit").cluster["1"], -1]
    assert summary["left_out"] == {"items_not_in_model": 3}


def test_cleansing_is_compared_on_same_data(log, tmp_path):
    summary = bigtx.run(log, tmp_path / "out", compare_cleansing=True, repulsion=1.2, **LOG_OPTIONS)
    raw_summary = bigtx.clope(log, tmp_path / "raw", repulsion=1.2, **LOG_OPTIONS)
    cleansed, raw = summary["cleansing_comparison"].values()
    assert cleansed["profit_on_cleansed_data"] == pytest.approx(summary["profit"])
    assert raw["profit_on_raw_data"] == pytest.approx(raw_summary["profit"])
    assert cleansed["held_out_bits"] > raw["held_out_bits"]


@pytest.mark.parametrize("options", [{}, {"clusters": 8}])
def test_bots_change_neither_clusters_nor_bits(tmp_path, options):
    rng = np.random.default_rng(0)
    baskets, groups = generate_planted_baskets(2000, 8)
    users = [[*basket, f"own-{row}-1", f"own-{row}-2"] for row, basket in enumerate(baskets)]
    all_items = sorted({item for basket in users for item in basket})
    bots = [rng.choice(all_items, 3500, replace=False).tolist() for _ in range(10)]
    clean = bigtx.run(users, tmp_path / "clean", **options)
    crawled = bigtx.run(users + bots, tmp_path / "crawled", **options)
    assert crawled["left_out"]["long_transactions_cut"] == 10
    assert "long_transactions_cut" not in clean["left_out"]
    assert crawled["held_out_bits"] == pytest.approx(clean["held_out_bits"], rel=0.03)
    assert adjusted_rand_score(groups, read_ordered_assignments(tmp_path / "crawled").cluster[:2000]) == 1
    assert adjusted_rand_score(groups, bigtx.load(tmp_path / "crawled").predict(users)) == 1


def test_uniformly_long_transactions_are_not_truncated(tmp_path):
    documents = [[f"{row % 2}-{word}" for word in range(2500)] for row in range(12)]
    assert "long_transactions_cut" not in bigtx.run(documents, tmp_path / "out")["left_out"]


def test_more_than_max_transactions_are_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr("bigtx.store.shards.MAX_TRANSACTIONS", 99)
    with pytest.raises(bigtx.InputError, match=r"100 transactions, and at most 99"):
        bigtx.run(generate_planted_baskets(100)[0], tmp_path / "out")
