"""The report names an item or a value only if five distinct persons have it."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bigtx
from bigtx.results.privacy import _match_prefixes
from tests.datasets import generate_planted_baskets
from tests.helpers import INVOICE_OPTIONS, read_assignments
from tests.report.helpers import read_page_data

OPTIONS = {"id": "Invoice", "item": "Product"}
PERSONS_BY_ITEM = {
    "held-by-one": ["c1"] * 10,
    "held-by-four": ["c1", "c2", "c3", "c4"] * 3,
    "held-by-nobody": [None] * 10,
    "held-by-four-and-nobody": ["c1", "c2", "c3", "c4", *[None] * 6],
    "held-by-five": ["c1", "c2", "c3", "c4", "c5"] * 2,
}


def generate_invoices():
    """300 invoices of 60 customers, and an invoice for each entry of PERSONS_BY_ITEM."""
    rows = [
        (f"n{index}", item, f"c{index % 60}", "Commonland")
        for index, basket in enumerate(generate_planted_baskets(300)[0])
        for item in basket
    ]
    for rare_item, persons in PERSONS_BY_ITEM.items():
        for index, person in enumerate(persons):
            basket = [rare_item, "g0-1", "g0-2", "g0-3", "g0-4"]
            rows += [(f"{rare_item}/{index}", item, person, f"land/{rare_item}") for item in basket]
    return pd.DataFrame(rows, columns=["Invoice", "Product", "CustomerID", "Country"])


def read_named_items(result):
    return set(pd.read_parquet(result / "shown/items.parquet").item)


def read_named_rare_items(result):
    return read_named_items(result) & PERSONS_BY_ITEM.keys()


def run_clope(source, result, **options):
    return bigtx.clope(source, result, repulsion=1.5, **options)


@pytest.fixture
def invoices(tmp_path):
    generate_invoices().to_csv(tmp_path / "invoices.csv", index=False)
    return tmp_path / "invoices.csv"


@pytest.mark.parametrize("partition_size", ["128MB", "20kB"])
def test_run_names_only_items_of_five_persons(tmp_path, invoices, partition_size):
    bigtx.run(invoices, tmp_path / "result", partition_size=partition_size, **OPTIONS)
    assert read_named_rare_items(tmp_path / "result") == {"held-by-five"}
    assert "held-by-one" not in (tmp_path / "result/report.html").read_text()


def test_person_none_counts_ids_and_changes_no_cluster(tmp_path, invoices):
    with_persons = bigtx.run(invoices, tmp_path / "persons", **OPTIONS)
    without_persons = bigtx.run(invoices, tmp_path / "ids", person="none", **OPTIONS)
    pd.testing.assert_frame_equal(read_assignments(tmp_path / "persons"), read_assignments(tmp_path / "ids"))
    assert read_named_rare_items(tmp_path / "ids") == PERSONS_BY_ITEM.keys()
    assert with_persons["person_column"] == "CustomerID"
    assert "person_column" not in without_persons
    assert "values of the column <bdi>CustomerID" in (tmp_path / "persons/report.html").read_text()
    assert "this page counts ids" in (tmp_path / "ids/report.html").read_text()


def test_values_are_counted_by_persons_of_the_cluster(tmp_path, invoices):
    run_clope(invoices, tmp_path / "result", by="Country", partition_size="20kB", **OPTIONS)
    assert set(pd.read_parquet(tmp_path / "result/shown/values.parquet").value) == {"Commonland", "land/held-by-five"}


@pytest.mark.parametrize(
    "options", [OPTIONS, {"id": "CustomerID", "item": "Product", "session_gap": "1m"}], ids=["invoices", "sessions"]
)
def test_cluster_of_one_person_has_no_trend_and_no_values(tmp_path, options):
    rows = generate_invoices().dropna()
    own_rows = [(f"own{index}", item, "c1", "Commonland") for index in range(30) for item in ("x", "y", "z")]
    rows = pd.concat([rows, pd.DataFrame(own_rows, columns=rows.columns)])
    rows["At"] = pd.Timestamp("2026-03-01") + pd.to_timedelta(rows.Invoice.factorize()[0], "h")
    run_clope(rows, tmp_path / "result", time="At", by="Country", **options)
    [own_cluster] = pd.read_parquet(tmp_path / "result/items").query("item == 'x'").cluster
    trend_clusters = set(pd.read_parquet(tmp_path / "result/shown/trends.parquet").cluster)
    assert own_cluster not in trend_clusters
    assert {-1, 0, 1} <= trend_clusters
    assert own_cluster not in set(pd.read_parquet(tmp_path / "result/shown/values.parquet").cluster)


def test_query_log_counts_the_users_of_a_word(tmp_path):
    rows = [(f"u{index % 60}", " ".join(basket)) for index, basket in enumerate(generate_planted_baskets(300)[0])]
    rows += [("u1", f"ailment g0-{index} g0-11") for index in range(8)]
    rows += [(f"u{index}", f"weather g1-{index % 2}") for index in range(5)]
    frame = pd.DataFrame(rows, columns=["AnonID", "Query"])
    run_clope(frame, tmp_path / "result", id="Query", item="Query", split_items="space")
    assert read_named_items(tmp_path / "result") & {"ailment", "weather"} == {"weather"}


def test_item_does_not_count_other_persons_of_its_transaction(tmp_path):
    rows = generate_invoices()
    rows.loc[rows.Product.str.startswith("g"), "CustomerID"] = "c" + (rows.index.to_series() % 60).astype(str)
    run_clope(rows, tmp_path / "result", **OPTIONS)
    assert read_named_rare_items(tmp_path / "result") == {"held-by-five"}


def test_persons_are_counted_once_over_appends(tmp_path):
    for index, rows in generate_invoices().groupby(lambda row_index: row_index % 3):
        rows.to_csv(tmp_path / f"{index}.csv", index=False)
        bigtx.ingest(tmp_path / f"{index}.csv", tmp_path / "store", append=True, **({} if index else OPTIONS))
    run_clope(tmp_path / "store", tmp_path / "result", partition_size="20kB")
    assert read_named_rare_items(tmp_path / "result") == {"held-by-five"}


def test_cleansed_store_keeps_its_persons(tmp_path):
    rows = generate_invoices()
    singletons = rows.assign(Product="once-" + rows.index.astype(str))[::3]
    bigtx.cleanse(pd.concat([rows, singletons]), tmp_path / "store", **OPTIONS)
    run_clope(tmp_path / "store", tmp_path / "result")
    assert read_named_rare_items(tmp_path / "result") == {"held-by-five"}


def test_dask_frame_on_a_cluster(tmp_path, cluster):
    frame = dd.from_pandas(generate_invoices(), npartitions=3)
    run_clope(frame, tmp_path / "result", by="Country", scheduler=cluster.address, partition_size="20kB", **OPTIONS)
    assert read_named_rare_items(tmp_path / "result") == {"held-by-five"}


@pytest.mark.parametrize("dropped_columns", [[], ["CustomerID"]])
def test_assign_names_no_item_of_too_few_persons(tmp_path, invoices, dropped_columns):
    run_clope(invoices, tmp_path / "model", person="CustomerID", **OPTIONS)
    bigtx.assign(tmp_path / "model", generate_invoices().drop(columns=dropped_columns), tmp_path / "result")
    assert read_named_rare_items(tmp_path / "result") == {"held-by-five"}


def test_report_hides_the_person_that_where_names(tmp_path):
    rows = generate_invoices().rename(columns={"CustomerID": "Who"})
    run_clope(rows, tmp_path / "result", person="Who", where="who!=someone-secret", **OPTIONS)
    assert "someone-secret" not in (tmp_path / "result/report.html").read_text()


def test_online_retail_names_the_products_of_five_customers(tmp_path, data):
    rows = pd.read_parquet(data / "online_retail.parquet")
    customer_counts = rows.groupby(rows.StockCode.str.strip()).CustomerID.nunique()
    run_clope(data / "online_retail.parquet", tmp_path / "result", **INVOICE_OPTIONS)
    assert read_named_items(tmp_path / "result") == set(customer_counts.index[customer_counts >= 5])


@pytest.mark.kernels
@given(
    st.lists(st.tuples(st.sampled_from("abcdefgh"), st.sets(st.integers(0, 5))), max_size=40),
    st.lists(st.lists(st.integers(0, 6), unique=True), max_size=5),
)
def test_prefix_records_match_the_reference(records, combinations):
    list_type = pa.large_list(pa.int32())
    persons = pa.array([person for person, _ in records], pa.large_string())
    table = pa.table({"person": persons, "items": pa.array([sorted(items) for _, items in records], list_type)})
    record_indices, keys = _match_prefixes(table, 0, pa.array(combinations, list_type), 7)
    prefixes = [set(codes[: end + 1]) for codes in combinations for end in range(len(codes))]
    expected = [min(5, len({person for person, items in records if prefix <= items})) for prefix in prefixes]
    assert np.bincount(keys, minlength=len(prefixes)).tolist() == expected
    assert all(prefixes[key] <= records[index][1] for index, key in zip(record_indices, keys, strict=True))


@pytest.mark.parametrize(("person_count", "is_named"), [(1, False), (5, True)])
def test_previous_cluster_name_needs_five_persons(tmp_path, person_count, is_named):
    """The cluster has 40 invoices, and its items are common because others have them too."""
    columns = ["Invoice", "Product", "CustomerID"]
    items = ("x", "y", "z")
    baskets = generate_planted_baskets(600)[0]
    rows = [(f"n{index}", item, f"c{index}") for index, basket in enumerate(baskets) for item in basket]
    own_rows = [(f"own{index}", item, f"p{index % person_count}") for index in range(40) for item in items]
    other_rows = [(f"n{index}", items[index % 3], f"c{index}") for index in range(15)]
    bigtx.run(pd.DataFrame(rows + own_rows + other_rows, columns=columns), tmp_path / "0", **OPTIONS)
    assert read_named_items(tmp_path / "0").issuperset(items)
    cluster = read_assignments(tmp_path / "0").cluster["own0"]
    bigtx.run(pd.DataFrame(rows, columns=columns), tmp_path / "1", previous=tmp_path / "0", **OPTIONS)
    [change] = [change for change in read_page_data(tmp_path / "1")["changes"] if change["cluster"] == cluster]
    assert change["previous_size"] == 40
    assert bool(change["previous_name"]) == is_named
