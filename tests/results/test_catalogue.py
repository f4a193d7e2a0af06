"""Every combination of items in a report is shared by five persons, and a CRM file names what the report does."""

import pandas as pd
import pytest

import bigtx
from tests.datasets import generate_planted_baskets
from tests.report.helpers import get_item_lists, read_page_data

PRIVATE_BASKET = ["g0-1", "g1-1", "g2-1", "g3-1"]  # each item is common, and nobody else has two of them
OPTIONS = {"id": "invoice", "item": "item", "price": "price", "person": "buyer"}


def get_combinations(data):
    rows = [row for listing in data["listings"] for row in listing["rows"]]
    listed = [[*row["items"], *([row["then"][2:]] if row["then"] else [])] for row in rows]
    return listed + get_item_lists(data, "examples")


def build_invoices(private_invoice_count):
    rows = [
        (index, f"b{index}", item, 1)
        for index, basket in enumerate(generate_planted_baskets(240)[0])
        for item in basket
    ]
    rows += [(1000 + index, "rich", item, 900) for index in range(private_invoice_count) for item in PRIVATE_BASKET]
    return pd.DataFrame(rows, columns=["invoice", "buyer", "item", "price"])


@pytest.mark.parametrize(("person", "private_invoice_count"), [("none", 1), ("buyer", 8)])
@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("itemsets", {"top": 60}),
        ("itemsets", {"min_support": 1, "min_confidence": 0.3, "max_length": 3}),
        ("utility", {"phi": 40, "max_length": 2}),
        ("clope", {"repulsion": 2, "partition_size": "20kB"}),
    ],
)
def test_five_persons_share_each_combination(tmp_path, command, options, person, private_invoice_count):
    invoices = build_invoices(private_invoice_count)
    getattr(bigtx, command)(invoices, tmp_path / "result", **OPTIONS | options | {"person": person})
    baskets = invoices.groupby("buyer").item.agg(set)
    combinations = get_combinations(read_page_data(tmp_path / "result"))
    assert max(map(len, combinations)) > 1
    assert min(sum(set(items) <= basket for basket in baskets) for items in combinations) >= 5


@pytest.mark.parametrize(("holder_count", "expected"), [(4, []), (5, [["a", "b"]])])
def test_itemset_is_shown_from_five_persons_and_omissions_are_counted(tmp_path, holder_count, expected):
    rows = [(index, f"b{index % holder_count}", item, 1) for index in range(20) for item in "ab"]
    rows += [(index, f"b{index}", "ab"[index % 2], 1) for index in range(20, 40)]
    invoices = pd.DataFrame(rows, columns=["invoice", "buyer", "item", "price"])
    bigtx.itemsets(invoices, tmp_path / "result", top=1, min_length=2, partition_size="1kB", **OPTIONS)
    [listing] = read_page_data(tmp_path / "result")["listings"]
    assert [sorted(row["items"]) for row in listing["rows"]] == expected
    assert listing["withheld"] == 1 - len(expected)


@pytest.mark.parametrize(("person", "private_invoice_count"), [("none", 1), ("buyer", 8)])
def test_cluster_of_one_person_is_not_described(tmp_path, person, private_invoice_count):
    invoices, result = build_invoices(private_invoice_count), tmp_path / "result"
    bigtx.clope(invoices, result, repulsion=3, **OPTIONS | {"person": person})
    [cluster] = bigtx.load(result).clusters_of([1000])
    assert (bigtx.load(result).assignments["cluster"].to_numpy() == cluster).sum() == private_invoice_count
    data = read_page_data(result)
    assert get_item_lists(data, "clusters")[data["clusters"]["cluster"].index(cluster)] == []
    assert cluster not in data["items"]["clusters"]["values"]
    bigtx.export(result, tmp_path / "crm.csv")
    assert pd.read_csv(tmp_path / "crm.csv", index_col="id").name[1000] == f"Cluster {cluster}"


@pytest.mark.parametrize("has_names", [False, True])
def test_crm_names_have_no_rare_item(tmp_path, has_names):
    baskets = [["tea", "insulin"]] * 4 + [["tea"]] * 4 + [["nails", "glue"]] * 8
    (tmp_path / "names.csv").write_text("item,name\ntea,green tea\ninsulin,insulin pen\n")
    bigtx.clope(baskets, tmp_path / "model", repulsion=1.1, names=tmp_path / "names.csv" if has_names else None)
    assert "insulin" in " ".join(bigtx.load(tmp_path / "model").clusters["name"].to_pylist())
    bigtx.assign(tmp_path / "model", baskets[:1], tmp_path / "assigned")
    for name in ("model", "assigned"):
        bigtx.export(tmp_path / name, tmp_path / f"{name}.csv")
        assert pd.read_csv(tmp_path / f"{name}.csv", index_col="id").name[1] == ("green tea" if has_names else "tea")
