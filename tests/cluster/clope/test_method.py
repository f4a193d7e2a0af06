import pytest

import bigtx
from tests.datasets import generate_skewed_transactions
from tests.helpers import MUSHROOM_OPTIONS, read_assignments, write_file
from tests.reference import run_clope

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize(
    ("repulsion", "cluster_count", "majority_count", "profit"),
    [(2.0, 20, 7788, 20.71511), (2.6, 23, 8092, 2.29863), (3.1, 25, 8124, 0.32268)],
)
def test_mushroom_reference_values(data, tmp_path, repulsion, cluster_count, majority_count, profit):
    summary = bigtx.clope(
        data / "mushroom.csv", tmp_path / "out", repulsion=repulsion, sequential=True, **MUSHROOM_OPTIONS
    )
    assert summary["clusters"] == cluster_count
    assert round(summary["purity"] * 8124) == majority_count
    assert round(summary["profit"], 5) == profit


def test_parallel_form_exceeds_sequential_profit_on_mushroom(data, tmp_path):
    summary = bigtx.clope(data / "mushroom.csv", tmp_path / "out", repulsion=3.1, **MUSHROOM_OPTIONS)
    assert summary["purity"] == 1
    assert summary["profit"] >= 0.43


def test_sequential_form_follows_id_order_not_row_order(tmp_path):
    transactions = generate_skewed_transactions(60, 3)
    rows = [f"{number},{item}\n" for number, transaction in enumerate(transactions) for item in transaction]
    path = write_file(tmp_path / "in.csv", "id,item\n" + "".join(reversed(rows)))
    bigtx.clope(path, tmp_path / "out", id="id", item="item", repulsion=1.8, sequential=True)
    labels = read_assignments(tmp_path / "out").cluster[[str(number) for number in range(60)]]
    expected_labels = run_clope(transactions, 1.8)
    label_pairs = set(zip(labels, expected_labels, strict=True))
    assert len(label_pairs) == labels.nunique()
    assert len(label_pairs) == len(set(expected_labels))
