"""`--previous`: the warm start, and the matching of cluster numbers."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

import bigtx
from tests.cluster.mixture.helpers import read_ordered_assignments
from tests.datasets import generate_planted_baskets, generate_themed_baskets
from tests.helpers import read_assignments


def test_unchanged_data_keeps_clusters(data, tmp_path):
    bigtx.ingest(data / "online_retail.parquet", tmp_path / "store", id="CustomerID", item="StockCode")
    bigtx.run(tmp_path / "store", tmp_path / "0", max_clusters=10)
    for day in (1, 2):
        summary = bigtx.run(tmp_path / "store", tmp_path / str(day), max_clusters=10, previous=tmp_path / str(day - 1))
        assert summary["clusters"] == 10
        assert not any(summary["changes"].values())
    assert (read_assignments(tmp_path / "0").cluster == read_assignments(tmp_path / "2").cluster).mean() >= 0.995


@pytest.mark.parametrize(("options", "removed_count"), [({}, 0), ({"max_clusters": 6}, 1), ({"clusters": 6}, 1)])
def test_new_topic_of_one_percent_gets_cluster(tmp_path, options, removed_count):
    bigtx.run(generate_planted_baskets(3000, 6)[0], tmp_path / "0", **options)
    baskets = generate_planted_baskets(2970, 6, seed=1)[0] + generate_planted_baskets(30, 1, prefix="new")[0]
    changes = bigtx.run(baskets, tmp_path / "1", previous=tmp_path / "0", **options)["changes"]
    labels = read_ordered_assignments(tmp_path / "1").cluster.to_numpy()
    assert changes["born"] == [6]
    assert np.flatnonzero(labels == 6).tolist() == list(range(2970, 3000))
    assert len(changes["gone"]) == removed_count
    assert len(changes["merged"]) == removed_count
    assert len(set(labels)) == 7 - removed_count
    assert bigtx.load(tmp_path / "1").predict(baskets).tolist() == labels.tolist()


def test_gradual_drift_gives_new_number(tmp_path):
    """Each day replaces a quarter of one topic's items, so no single day is a large change."""
    steady_baskets, _ = generate_planted_baskets(900, 3)
    daily_labels, replacements = [], []
    for day in range(5):
        rng = np.random.default_rng(day)
        drifting_baskets = [[f"d{item}" for item in 3 * day + rng.choice(12, 5, replace=False)] for _ in range(300)]
        previous = tmp_path / str(day - 1) if day else None
        summary = bigtx.run(drifting_baskets + steady_baskets, tmp_path / str(day), previous=previous)
        daily_labels.append(read_ordered_assignments(tmp_path / str(day)).cluster.iloc[[0, -1]].tolist())
        if previous:
            replacements += summary["changes"]["became"]
    drifting_label, steady_label = daily_labels[0]
    assert daily_labels == [[drifting_label, steady_label]] * 3 + [[4, steady_label]] * 2
    assert replacements == [[drifting_label, 4]]


def test_groups_keep_numbers_when_topic_disappears(tmp_path):
    bigtx.run(generate_themed_baskets(6000, 10, 5)[0], tmp_path / "0")
    baskets, topics = generate_themed_baskets(5000, 10, 5, seed=1)
    baskets = [basket for basket, topic in zip(baskets, topics, strict=True) if topic != 7]
    summary = bigtx.run(baskets, tmp_path / "1", previous=tmp_path / "0")
    expected = bigtx.load(tmp_path / "0").predict(baskets, details=True).to_pandas()
    actual = read_ordered_assignments(tmp_path / "1").reset_index(drop=True)
    pd.testing.assert_frame_equal(actual[["cluster", "level_1"]], expected[["cluster", "level_1"]])
    assert len(summary["changes"]["gone"]) == 1
    assert summary["changes"]["born"] == []
    assert summary["changes"]["merged"] == []
    assert summary["level_changes"][0]["born"] == []


def test_split_is_reported(tmp_path):
    bigtx.run(generate_planted_baskets(2000, 4)[0], tmp_path / "0", clusters=3)
    changes = bigtx.run(generate_planted_baskets(2000, 4)[0], tmp_path / "1", clusters=4, previous=tmp_path / "0")[
        "changes"
    ]
    assert changes["born"] == [3]
    assert changes["split"] == [[0, 3]]
    assert changes["gone"] == []


def test_pattern_selects_last_result_before_output(tmp_path):
    def run_day(day):
        return bigtx.run(
            generate_planted_baskets(400, seed=day)[0], tmp_path / f"topics/{day}", previous=tmp_path / "topics/*"
        )

    assert "changes" not in run_day(1)
    for day, previous_day in [(3, 1), (2, 1), (4, 3)]:
        assert run_day(day)["inputs"][-1]["path"] == str(tmp_path / f"topics/{previous_day}")
    assert run_day(4)["up_to_date"]


@pytest.mark.parametrize("options", [{}, {"max_clusters": 5}, {"clusters": 5}])
@pytest.mark.parametrize("seed", range(3))
def test_each_new_topic_gets_one_cluster(tmp_path, seed, options):
    old_baskets, old_topics = generate_planted_baskets(2000, 4, seed)
    bigtx.run(old_baskets, tmp_path / "old")
    new_baskets, new_topics = generate_planted_baskets(600, 2, seed, "new")
    baskets = [basket for basket, topic in zip(old_baskets, old_topics, strict=True) if topic > 0] + new_baskets
    topics = [*old_topics[old_topics > 0], *(new_topics + 4)]
    summary = bigtx.run(baskets, tmp_path / "new", previous=tmp_path / "old", **options)
    assert adjusted_rand_score(topics, bigtx.load(tmp_path / "new").predict(baskets)) == 1
    assert len(summary["changes"]["born"]) == 2
