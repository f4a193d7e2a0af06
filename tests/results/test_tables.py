"""The tables of a result, against pandas."""

from unittest.mock import patch

import pandas as pd
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import adjusted_rand_score

import bigtx
from bigtx.utils import filesystem
from tests.helpers import PRICED_INVOICE_OPTIONS, assert_refused, read_assignments, write_file
from tests.reference import list_item_clusters
from tests.results.helpers import SALES_OPTIONS, assert_same_rows, read_table, write_sales


def assert_utilities_match(result, rows):
    """`rows` has the `cluster` and the `value` of each row of the input, and any levels."""
    utilities = rows.groupby("cluster").value.sum()
    expected = pd.DataFrame({"utility": utilities, "utility_share": utilities / utilities.sum()})
    expected = expected.drop(index=-1, errors="ignore").assign(size=rows.groupby("cluster").id.nunique())
    assert_same_rows(read_table(result, "clusters"), expected.reset_index(), ["cluster"])
    assert bigtx.info(result)["unassigned_utility"] == pytest.approx(utilities.get(-1, 0))
    for column in rows.filter(regex="^level_"):
        groups = rows[rows.cluster >= 0].groupby(column).agg(utility=("value", "sum"), size=("id", "nunique"))
        actual = read_table(result, "levels").query(f"level == {column.removeprefix('level_')}")
        assert_same_rows(actual, groups.rename_axis("group").reset_index(), ["group"])


def add_shares_and_lifts(cells, rows, column):
    sizes = rows.groupby("cluster").id.nunique()
    shares = cells.transactions / cells.cluster.map(sizes)
    return cells.assign(share=shares, lift=shares * sizes.sum() / cells[column].map(rows.groupby(column).id.nunique()))


def assert_profiles_match(result, rows, columns):
    parts = []
    for column in columns:
        cells = rows[rows.cluster >= 0].groupby(["cluster", column]).id.nunique().reset_index(name="transactions")
        parts.append(add_shares_and_lifts(cells, rows, column).rename(columns={column: "value"}).assign(column=column))
    assert_same_rows(read_table(result, "profiles"), pd.concat(parts), ["cluster", "column", "value"])


def assert_items_match(result, rows, known_items):
    entries = rows[rows["item"].isin(known_items)].drop_duplicates(["id", "item"]).groupby("item").cluster
    cells = [(item, *row) for item, labels in entries for row in list_item_clusters(labels.tolist())]
    expected = add_shares_and_lifts(pd.DataFrame(cells, columns=["item", "cluster", "transactions"]), rows, "item")
    assert_same_rows(read_table(result, "items"), expected, ["item", "cluster"])


def test_tables_match_pandas_on_online_retail(data, tmp_path):
    path, result = data / "online_retail.parquet", tmp_path / "out"
    bigtx.run(path, result, **PRICED_INVOICE_OPTIONS, by="Country", time="InvoiceDate", partition_size="4MB")
    rows = pd.read_parquet(path).rename(columns={"InvoiceNo": "id", "StockCode": "item"})
    rows = rows.assign(value=rows.Quantity * rows.UnitPrice, day=rows.InvoiceDate.astype(str).str[:10])
    rows = rows.join(read_assignments(result), on="id")
    assert "level_1" in rows
    assert_utilities_match(result, rows)
    assert_profiles_match(result, rows, ["Country", "day"])
    item_counts = rows.groupby("item").id.nunique()
    assert_items_match(result, rows, item_counts.index[item_counts > 1])

    baskets = rows.groupby("id")["item"].agg(set)
    examples = read_table(result, "examples")
    for example in examples.itertuples():
        assert set(example.items) <= baskets[example.id]
    assert examples.cluster.tolist() == read_assignments(result).cluster[examples.id].tolist()
    assert set(examples.cluster) == set(read_table(result, "clusters").cluster)


@pytest.mark.parametrize("command", ["run", "clope", "utility", "assign"])
def test_tables_match_pandas_with_many_partitions(tmp_path, monkeypatch, command):
    monkeypatch.setattr("bigtx.results.items.ENTRIES_PER_TASK", 100)
    path, result = tmp_path / "in.csv", tmp_path / "out"
    rows = write_sales(path)
    if command == "assign":
        write_sales(tmp_path / "training.csv", seed=1, count=300)
        bigtx.run(tmp_path / "training.csv", tmp_path / "model", **SALES_OPTIONS)
        bigtx.assign(tmp_path / "model", path, result, partition_size="30kB")
    else:
        getattr(bigtx, command)(path, result, **SALES_OPTIONS, partition_size="30kB")
    assert len(list(result.glob("assignments/*"))) > 2
    assert len(list(result.glob("items/*"))) > 4

    rows = rows.join(read_assignments(result), on="id")
    assert_profiles_match(result, rows, ["town", "day"])
    assert_items_match(result, rows, set(rows["item"]))
    if command != "utility":
        assert_utilities_match(result, rows)


def test_dask_workers_write_same_tables(tmp_path, cluster):
    write_sales(tmp_path / "in.csv")
    options = SALES_OPTIONS | {"names": write_file(tmp_path / "names.csv", "g0-1,tea\n")}
    bigtx.run(tmp_path / "in.csv", tmp_path / "local", **options)
    bigtx.run(tmp_path / "in.csv", tmp_path / "dask", **options, partition_size="20kB", scheduler=cluster.address)
    for name in ("clusters", "items", "profiles", "examples"):
        expected = bigtx.load(tmp_path / "local").table(name).to_pylist()
        actual = bigtx.load(tmp_path / "dask").table(name).to_pylist()
        assert sorted(actual, key=str) == sorted(expected, key=str)


@pytest.mark.parametrize("option", ["by", "time"])
def test_itemsets_refuses_profile_options(tmp_path, option):
    with assert_refused(f"--{option} describes clusters"):
        bigtx.itemsets(tmp_path / "in.csv", tmp_path / "out", top=5, **{option: "at"})


def find_files_containing(directory, text):
    """Search all files but the inputs, and Parquet files also after decoding."""
    paths = []
    for path in directory.rglob("*"):
        if path.is_file() and path.suffix not in (".csv", ".txt"):
            content = path.read_bytes()
            decoded = str(pq.read_table(path).to_pylist()) if content.startswith(b"PAR1") else ""
            if text.encode() in content or text in decoded:
                paths.append(path)
    return paths


def test_forget_reaches_every_table(tmp_path):
    path = tmp_path / "in.csv"
    write_sales(path, count=200)
    with path.open("a") as file:
        for item in ("g0-1", "g0-2", "g0-3", "her-item"):
            file.write(f"zelda77,{item},1,1,her-town,2026-03-01,2026-03-01 10:00\n")
    options = SALES_OPTIONS | {"names": write_file(tmp_path / "names.csv", "g0-1,tea\nher-item,her-name\n")}
    results = [tmp_path / name for name in ("run", "next", "assigned", "utility")]
    bigtx.run(path, results[0], **options, min_count=1)
    bigtx.run(path, results[1], **options, min_count=1, previous=results[0], clusters=3)
    bigtx.assign(results[0], path, results[2])
    bigtx.utility(path, results[3], **options)
    secrets = ("zelda77", "her-item", "her-name", "her-town")
    for result in results:
        assert [secret for secret in secrets if not find_files_containing(result, secret)] == []
    items = read_table(results[0], "items").query("item != 'her-item'")
    profiles = read_table(results[0], "profiles").query("value != 'her-town'")

    bigtx.forget(results, ids=write_file(tmp_path / "ids.txt", "zelda77"))
    for secret in secrets:
        assert find_files_containing(tmp_path, secret) == []
    assert_same_rows(read_table(results[0], "items"), items, ["item", "cluster"])
    assert_same_rows(read_table(results[0], "profiles"), profiles, ["cluster", "column", "value"])
    for result in results:
        assert b"tea" in (result / "report.html").read_bytes()


def test_demo_recovers_topics_and_themes(demo):
    truth = pd.read_parquet(demo.parent / "log/truth.parquet")
    assignments = read_assignments(demo).loc[truth.AnonID.astype(str)]
    assert adjusted_rand_score(truth.topic, assignments.cluster) > 0.95
    assert adjusted_rand_score(truth.theme, assignments.level_1) > 0.95
    assert read_table(demo, "clusters").name.str.contains("sourdough starter").sum() == 1
    assert read_table(demo, "profiles").query("column == 'Device'").lift.max() > 2


def test_clusters_with_utilities_and_names_are_written_once(tmp_path):
    write_sales(tmp_path / "in.csv")
    names = write_file(tmp_path / "names.csv", "g0-1,tea\n")
    with patch.object(filesystem, "write_bytes", wraps=filesystem.write_bytes) as write_bytes:
        bigtx.run(tmp_path / "in.csv", tmp_path / "out", **SALES_OPTIONS, names=names)
    assert sum(call.args[0].endswith("/clusters.parquet") for call in write_bytes.call_args_list) == 1
    assert {"utility", "names"} <= set(read_table(tmp_path / "out", "clusters"))
