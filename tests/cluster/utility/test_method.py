import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import adjusted_rand_score

import bigtx
from tests.datasets import generate_planted_baskets
from tests.helpers import PRICED_INVOICE_OPTIONS, read_assignments, read_store_contents

pytestmark = pytest.mark.kernels


def fit_and_verify(tmp_path, baskets, **options):
    """Check the result's figures against `baskets`. Return the summary, the cluster table and the labels."""
    directory = tmp_path / "out"
    summary = bigtx.utility(baskets, directory, overwrite=True, **options)
    clusters = pd.read_parquet(directory / "clusters.parquet")
    labels = read_assignments(directory).cluster.rename(int).sort_index().to_numpy()
    utilities = np.array([sum(basket.values()) if isinstance(basket, dict) else len(basket) for basket in baskets])
    assert clusters.utility.tolist() == [utilities[labels == cluster].sum() for cluster in clusters.cluster]
    assert clusters["size"].tolist() == np.bincount(labels[labels >= 0]).tolist()
    assert summary["clusters_utility"] + summary["large_orders_utility"] + summary["other_utility"] == utilities.sum()
    assert clusters.utility_share.sum() == pytest.approx(summary["utility_share"])
    assert summary["utility_share"] <= 1
    assert (clusters.utility_share >= 0).all()
    for _, example in pd.read_parquet(directory / "examples.parquet").iterrows():
        row = int(example.id) - 1
        assert labels[row] == example.cluster
        assert set(example["items"]) <= set(baskets[row])
    return summary, clusters, labels


@settings(max_examples=25)
@given(
    st.lists(
        st.dictionaries(st.sampled_from("abcde"), st.sampled_from([-900, -5, 1, 5, 900]), min_size=1), max_size=30
    ),
    st.sampled_from([{}, {"clusters": 3}, {"min_affinity": 0.5}, {"min_utility_ratio": 0.2}]),
)
def test_utilities_sum_to_the_total_and_shares_are_bounded(tmp_path_factory, baskets, options):
    fit_and_verify(tmp_path_factory.mktemp("example"), [{"a": 5}, *baskets], **options)


@pytest.mark.parametrize(
    ("options", "large_order_count"), [({}, 1), ({"min_affinity": 0.5, "min_utility_ratio": 0}, 0)]
)
@pytest.mark.parametrize("item", ["tea", "piano"])
def test_cancelled_sale_has_zero_utility(tmp_path, item, options, large_order_count):
    baskets = [{item: 10_000}, {item: -10_000}] + [{"tea": 10}] * 28
    summary, clusters, _ = fit_and_verify(tmp_path, baskets, **options)
    assert summary["utility_share"] == 1
    assert clusters.utility[0] == 280
    assert clusters.utility_share[0] == 1
    assert summary["large_orders"] == large_order_count
    assert summary["large_orders_utility"] == 0


def test_returns_are_subtracted_from_the_cluster_of_their_items(tmp_path):
    sales = [{"tea": 10, "milk": 5}] * 40 + [{"wine": 20}] * 30 + [{"wine": 20, "cork": 15}]
    returns = [{"tea": -10}, {"cork": -15}, {"wine": -500}, {"fee": -50}]  # the wine exceeds the large order threshold
    summary, clusters, labels = fit_and_verify(tmp_path, sales + returns)
    assert labels[-4:].tolist() == [0, 1, 1, -1]
    assert clusters.utility.tolist() == [590, 120]
    assert clusters.utility_share.tolist() == pytest.approx([590 / 710, 120 / 710])
    assert summary["large_orders"] == 0
    assert summary["left_out"] == {"transactions_without_value": 1}
    assert bigtx.load(tmp_path / "out").predict([{"milk": -1}, {"wine": 3, "new": 9}]).tolist() == [0, 1]


@pytest.mark.parametrize("cluster_count", [2, 7, 25])
def test_planted_clusters_are_recovered(tmp_path, cluster_count):
    baskets, expected_labels = generate_planted_baskets(1500, cluster_count)
    summary, _, labels = fit_and_verify(tmp_path, [[*basket, "in every basket"] for basket in baskets])
    assert summary["clusters"] == cluster_count
    assert adjusted_rand_score(expected_labels, labels) == 1


@pytest.mark.parametrize("planted_count", [2, 7, 25])
def test_requested_cluster_count_is_met(tmp_path, planted_count):
    baskets, _ = generate_planted_baskets(1500, planted_count)
    summary, _, _ = fit_and_verify(tmp_path, baskets, clusters=12)
    assert summary["clusters"] == 12


def test_disjoint_transactions_form_no_cluster(tmp_path):
    summary, _, _ = fit_and_verify(tmp_path, [{f"item {index}": 5} for index in range(50)])
    assert summary["clusters"] == 0
    assert summary["utility_share"] == 0
    assert bigtx.load(tmp_path / "out").predict([{"item 1": 5}]).tolist() == [-1]


def test_soybean_classes_are_recovered(data, tmp_path):
    options = {"layout": "table", "header": False, "label": 36, "clusters": 4}
    summary = bigtx.utility(data / "soybean-small.csv", tmp_path / "out", **options)
    assert summary["clusters"] == 4
    assert summary["adjusted_rand_index"] == 1


def test_online_retail_invoices_with_default_options(data, tmp_path):
    path, directory = data / "online_retail.parquet", tmp_path / "out"
    bigtx.ingest(path, tmp_path / "store", **PRICED_INVOICE_OPTIONS)
    summary = bigtx.utility(tmp_path / "store", directory, sample=8000)
    labels = read_assignments(directory).cluster
    clusters = pd.read_parquet(directory / "clusters.parquet")
    invoices = read_store_contents(tmp_path / "store")
    net_utilities = pd.Series({invoice: float(sum(items.values())) for invoice, items in invoices.items()})
    assert clusters.utility.tolist() == pytest.approx(net_utilities.groupby(labels).sum().drop(-1).tolist())
    assert 10 <= len(clusters) <= 30
    assert clusters["size"].min() > 5
    assert clusters.utility.min() > 0
    assert summary["largest_share"] < 0.2
    assert 2 / 3 < summary["utility_share"] <= 1

    cancelled_order = pd.read_parquet(directory / "large_orders.parquet").set_index("id").loc["581483"]
    assert cancelled_order.utility == 0
    assert cancelled_order.returned == 168_469.6
    assert list(cancelled_order.returned_by) == ["C581484"]

    partitioned = bigtx.utility(
        path, tmp_path / "partitioned", sample=8000, partition_size="3MB", **PRICED_INVOICE_OPTIONS
    )
    assert read_assignments(tmp_path / "partitioned").cluster.equals(labels)
    assert partitioned["large_orders_utility"] == summary["large_orders_utility"]

    bigtx.assign(directory, path, tmp_path / "assigned")
    assert (read_assignments(tmp_path / "assigned").cluster == labels).mean() > 0.999


def test_online_retail_customers_form_ten_nontrivial_clusters(data, tmp_path):
    options = PRICED_INVOICE_OPTIONS | {"id": "CustomerID", "clusters": 10}
    summary = bigtx.utility(data / "online_retail.parquet", tmp_path / "out", **options)
    clusters = pd.read_parquet(tmp_path / "out/clusters.parquet")
    assert len(clusters) == 10
    assert clusters["size"].min() > 20
    assert clusters.utility_share.min() > 0.005
    assert summary["largest_share"] < 0.5
    assert summary["utility_share"] > 2 / 3
