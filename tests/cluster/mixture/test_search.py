import numpy as np
import pytest

import bigtx
from tests.cluster.mixture.helpers import read_ordered_assignments
from tests.datasets import generate_planted_baskets
from tests.helpers import MUSHROOM_OPTIONS, write_baskets

pytestmark = pytest.mark.kernels


def test_search_recovers_from_single_clope_cluster(data, tmp_path):
    assert bigtx.run(data / "vote.arff", tmp_path / "out", label=17)["purity"] > 0.8


@pytest.mark.parametrize("max_clusters", [1, 3, 7])
def test_max_clusters_caps_count(tmp_path, max_clusters):
    path = write_baskets(tmp_path / "in.dat", generate_planted_baskets(2000, 12)[0])
    assert bigtx.run(path, tmp_path / "out", layout="basket", max_clusters=max_clusters)["clusters"] == max_clusters


@pytest.mark.parametrize("cluster_count", [1, 2, 5, 12, 40])
def test_exact_count_has_no_undersized_cluster(tmp_path, cluster_count):
    baskets = [*generate_planted_baskets(2000, 12)[0], *[["odd", "pair"]] * 3, ["g0-1", "once"], ["unknown"]]
    summary = bigtx.run(baskets, tmp_path / "out", clusters=cluster_count)
    labels = read_ordered_assignments(tmp_path / "out").cluster
    assert summary["clusters"] == cluster_count
    assert "requested_clusters" not in summary
    assert np.flatnonzero(labels < 0).tolist() == [2004]
    assert labels[:-1].value_counts().min() >= 5
    assert bigtx.load(tmp_path / "out").predict([["odd"], ["never"]]).clip(max=0).tolist() == [0, -1]


def test_unreachable_count_is_reported(tmp_path):
    summary = bigtx.run([["a", "b"], ["c", "d"]] * 100, tmp_path / "out", clusters=5)
    assert summary["clusters"] == 2
    assert summary["requested_clusters"] == 5
    assert "5 clusters were asked for" in repr(bigtx.load(tmp_path / "out"))


@pytest.mark.parametrize(
    ("name", "label", "cluster_count", "min_rand_index"), [("soybean-small", 36, 4, 1), ("mushroom", 1, 2, 0.56)]
)
def test_search_recovers_classes_of_tables(data, tmp_path, name, label, cluster_count, min_rand_index):
    summary = bigtx.run(
        data / f"{name}.csv", tmp_path / "out", **MUSHROOM_OPTIONS | {"label": label}, clusters=cluster_count
    )
    assert summary["adjusted_rand_index"] >= min_rand_index
