import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_blobs

import bigtx
from tests.helpers import read_assignments

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize(
    ("name", "options", "min_f_measure"),
    [
        ("iris", {"label": 5, "clusters": 3}, 0.87),
        ("wisconsin", {"label": 11, "clusters": 2, "drop": [1]}, 0.95),
        ("vehicle", {"label": 19, "clusters": 4}, 0.33),
        ("haberman", {"label": 4, "clusters": 2}, 0.52),
    ],
)
def test_f_measure_on_datasets_of_the_paper(data, tmp_path, name, options, min_f_measure):
    summary = bigtx.attractors(data / f"{name}.csv", tmp_path / "out", header=False, **options)
    assert summary["f_measure"] >= min_f_measure


def test_wisconsin_has_two_clusters_and_sixteen_missing_values(data, tmp_path):
    summary = bigtx.attractors(data / "wisconsin.csv", tmp_path / "out", header=False, label=11, drop=1)
    assert summary["clusters"] == 2
    assert summary["left_out"] == {"filled_cells": 16}


def test_cluster_count_is_recovered_on_blobs():
    is_recovered = []
    for cluster_count in range(3, 11):
        for column_count in (5, 12, 20):
            table, _ = make_blobs(800, column_count, centers=cluster_count, random_state=cluster_count + column_count)
            is_recovered.append(bigtx.KAttractors().fit(table).n_clusters_ == cluster_count)
    assert np.mean(is_recovered) >= 0.9


def test_cluster_count_is_recovered_with_a_thousand_columns():
    table, _ = make_blobs(300, 1000, centers=3, random_state=0)
    assert bigtx.KAttractors().fit(table).n_clusters_ == 3


@pytest.mark.parametrize("row", [0, 70, 149])
def test_extreme_row_is_an_outlier_and_does_not_degrade_the_clusters(data, tmp_path, row):
    iris = pd.read_csv(data / "iris.csv", names=list("abcde"))
    iris.iloc[row, :4] *= 100
    iris.to_csv(tmp_path / "in.csv", index=False)
    assert bigtx.attractors(tmp_path / "in.csv", tmp_path / "out", label="e", clusters=3)["f_measure"] >= 0.87
    assert read_assignments(tmp_path / "out").cluster[str(row + 1)] == -1
