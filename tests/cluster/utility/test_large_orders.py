import re

import numpy as np
import pandas as pd
import pytest

import bigtx

pytestmark = pytest.mark.kernels


@pytest.fixture(scope="module")
def result_directory(tmp_path_factory):
    rows = [(f"cheap-{index}", "tea", 10) for index in range(50)]
    rows += [(f"expensive-{index}", "tv", 900) for index in range(20)]
    rows += [
        ("secret-1", "tea", 8000),
        ("secret-1", "rarity", 1),
        ("secret-2", "tea", 5000),
        ("secret-3", "tea", -5000),
    ]
    directory = tmp_path_factory.mktemp("large_orders") / "out"
    bigtx.utility(pd.DataFrame(rows, columns=["id", "item", "price"]), directory, id="id", item="item", price="price")
    return directory


def test_large_orders_are_listed_with_their_returns(result_directory):
    table = pd.read_parquet(result_directory / "large_orders.parquet")
    assert table.map(lambda cell: list(cell) if np.ndim(cell) else cell).to_numpy().tolist() == [
        ["secret-1", 8001, 0, [], 2, ["tea", "rarity"]],
        ["secret-2", 0, 5000, ["secret-3"], 1, ["tea"]],
    ]


def test_frequent_expensive_orders_form_a_cluster(result_directory):
    assert pd.read_parquet(result_directory / "clusters.parquet").utility.tolist() == [500, 18_000]


def test_report_counts_large_orders(result_directory):
    assert "2 very large orders stand apart" in (result_directory / "report.html").read_text()


def test_report_has_no_utility_of_a_large_order(result_directory):
    assert not re.search(r"\b(8,?001|5,?000)\b", (result_directory / "report.html").read_text())


def test_summary_lists_no_large_order(result_directory):
    keys = {key for key in bigtx.info(result_directory) if "large_order" in key}
    assert keys == {"large_orders", "large_orders_utility"}


@pytest.mark.parametrize("private_text", ["secret", "rarity"])
@pytest.mark.parametrize("file_name", ["report.html", "summary.json"])
def test_report_and_summary_omit_ids_and_rare_items(result_directory, file_name, private_text):
    assert private_text not in (result_directory / file_name).read_text()
