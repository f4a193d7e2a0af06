"""What holds for every source format."""

# ruff: noqa: E501 (the tables have one case on each line)

import bz2
import csv
import gzip
import json
import tempfile
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bigtx
from tests.helpers import (
    INVOICE_OPTIONS,
    MUSHROOM_OPTIONS,
    assert_refused,
    ingest_transactions,
    read_store_contents,
    write_file,
)
from tests.io.helpers import (
    LONG,
    to_csv,
    to_parquet,
)

pytestmark = pytest.mark.kernels


TEXT = st.text("ab7 ,;\"'\t\n\r\\é=%{?", min_size=1, max_size=5).filter(lambda text: text == text.strip())


def quote_arff(text):
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'").replace("\n", "\\n").replace("\r", "\\r") + "'"


def serialize_in_all_formats(transactions):
    """Return the file name, the content and the read options for each format."""
    pairs = [(name, item) for name, items in transactions.items() for item in items]
    rows = [("id", "item"), *pairs]
    records = [{"id": name, "items": list(items)} for name, items in transactions.items()]
    return [
        ("a.csv", to_csv(rows), LONG),
        ("a.csv", to_csv(rows, delimiter=";", lineterminator="\r\n"), LONG),
        ("a.tsv", to_csv(rows, delimiter="\t", quoting=csv.QUOTE_ALL), LONG),
        ("a.csv.gz", gzip.compress(to_csv(rows).encode()), LONG),
        ("a.csv.bz2", bz2.compress(to_csv(rows).encode()), LONG),
        ("a.csv.zst", pa.compress(to_csv(rows).encode(), "zstd", asbytes=True), LONG),
        ("a.csv", to_csv(rows).encode("utf-16"), LONG | {"encoding": "utf-16"}),
        ("a.jsonl", "".join(json.dumps({"id": name, "item": item}) + "\n" for name, item in pairs), LONG),
        ("a.jsonl", "".join(json.dumps(record) + "\n" for record in records), {}),
        ("a.parquet", to_parquet({"item": [item for _, item in pairs], "id": [name for name, _ in pairs]}), LONG),
        ("a.parquet", to_parquet(pa.Table.from_pylist(records)), {}),
        ("a.arff", "@attribute id string\n@attribute item string\n@data\n" + "".join(",".join(map(quote_arff, pair)) + "\n" for pair in pairs), LONG),
        ("a.csv", to_csv((name, *items) for name, items in transactions.items()), {"layout": "basket", "id": 1, "separator": ",", "header": False}),
    ]  # fmt: skip


@settings(max_examples=300)
@given(
    st.dictionaries(TEXT, st.sets(TEXT, min_size=1, max_size=4), min_size=1, max_size=6),
    st.integers(0, 12),
    st.sampled_from([60, 200, 1000, 10**8]),
)
def test_round_trip_in_every_format_at_any_partition_size(transactions, format_index, size):
    name, content, options = serialize_in_all_formats(transactions)[format_index]
    with tempfile.TemporaryDirectory() as directory:
        assert (
            ingest_transactions(write_file(Path(directory, name), content), partition_size=size * 5, **options)
            == transactions
        )


@given(
    st.lists(st.dictionaries(st.integers(0, 99).map(str), st.integers(-5, 99), min_size=1), min_size=1),
    st.sampled_from([500, 10**8]),
)
def test_round_trip_of_baskets_and_spmf(transactions, size):
    baskets = "".join(" ".join(basket) + " \n" for basket in transactions)
    spmf = "".join(
        f"{' '.join(basket)}:{sum(basket.values())}:{' '.join(map(str, basket.values()))}\n" for basket in transactions
    )
    expected = {str(number): basket for number, basket in enumerate(transactions, 1)}
    with tempfile.TemporaryDirectory() as directory:
        assert ingest_transactions(write_file(Path(directory, "a.txt"), spmf), partition_size=size) == expected
        # Without `separator`, random baskets whose first items happen to resemble ids are refused as ambiguous.
        options = {"layout": "basket", "separator": " ", "header": False}
        actual = ingest_transactions(write_file(Path(directory, "a.dat"), baskets), partition_size=size, **options)
    assert actual == {name: set(basket) for name, basket in expected.items()}


@pytest.mark.parametrize(
    ("name", "options", "counts"),
    [
        ("mushroom.csv", MUSHROOM_OPTIONS, (8124, 116, 176_248)),
        ("soybean-small.csv", MUSHROOM_OPTIONS | {"label": 36}, (47, 72, 1645)),
        ("vote.arff", {"label": "class"}, (435, 32, 6568)),
        ("supermarket.arff", {"label": 217}, (4627, 122, 85_762)),
        ("retail.dat", {}, (88_162, 16_470, 908_576)),
        ("groceries.csv", {}, (9835, 169, 43_367)),
        ("bms_webview1.dat", {}, (59_601, 497, 149_638)),
        ("epub_sessions.dat", {"id": 1, "item": 2, "header": False}, (15_732, 936, 26_132)),
        ("msweb_long.csv", {"id": "user", "item": "vroot"}, (32_711, 285, 98_654)),
        ("online_retail.csv.gz", INVOICE_OPTIONS, (25_900, 4070, 531_225)),
        ("online_retail.parquet", INVOICE_OPTIONS, (25_900, 4070, 531_225)),
        ("online_retail.parquet", INVOICE_OPTIONS | {"id": "customerid"}, (4372,)),
        ("foodmart_utility.txt", {}, (4141, 1559)),
        ("ecommerce_utility.txt", {}, (14_975, 3468)),
        ("chess_utility.txt", {}, (3196, 75)),
        ("mushroom_utility.txt", {}, (8124, 119)),
    ],
)
def test_public_file_has_expected_counts(data, tmp_path, name, options, counts):
    summary = bigtx.ingest(data / name, tmp_path / "store", **options)
    assert (summary["transactions"], summary["items"], summary["entries"])[: len(counts)] == counts


def test_directories_above_the_input_are_not_partition_columns(tmp_path):
    file = write_file(tmp_path / "run=7/day=1/a.parquet", to_parquet({"x": ["a"]}))
    assert ingest_transactions(file, layout="table") == {"1": {"x=a"}}
    assert ingest_transactions(tmp_path / "run=7/*/*.parquet", layout="table") == {"1": {"x=a", "day=1"}}


def test_files_are_matched_by_column_name_and_numbered_in_name_order(tmp_path):
    write_file(tmp_path / "b.csv", "Y;X\nd;c\n")
    write_file(tmp_path / "a.csv", "x,y\na,b\n")
    write_file(tmp_path / "empty.csv", "")
    assert ingest_transactions(tmp_path / "*.csv", layout="table") == {"1": {"x=a", "y=b"}, "2": {"x=c", "y=d"}}
    assert ingest_transactions(tmp_path, id="x", item="y") == {"a": {"b"}, "c": {"d"}}
    with assert_refused("only one side has 'y', 'z'"):
        ingest_transactions(tmp_path / "a.csv", write_file(tmp_path / "c.csv", "x,z\na,b\n"), layout="table")


EXPORTED_TEXT = st.text("ab7 ,\"'=-@#:\n\\é", min_size=1, max_size=4).filter(lambda text: text == text.strip())
TRANSACTIONS = st.dictionaries(
    EXPORTED_TEXT,
    st.dictionaries(EXPORTED_TEXT | st.sampled_from("123"), st.integers(-99, 999), max_size=3),
    min_size=1,
    max_size=4,
)


@settings(max_examples=40)
@given(
    TRANSACTIONS.filter(lambda transactions: any(transactions.values())), st.sampled_from([None, 0, 2]), st.booleans()
)
def test_exported_files_read_back_without_options(transactions, decimals, many):
    if many:
        transactions["many"] = dict.fromkeys((f"item {n}" for n in range(60)), 1)
    rows = [{"id": name, "items": list(basket), "label": name} for name, basket in transactions.items()]
    if decimals is not None:
        for row in rows:
            row["utilities"] = [value / 10**decimals for value in transactions[row["id"]].values()]
    with tempfile.TemporaryDirectory() as directory:
        bigtx.ingest(pa.Table.from_pylist(rows), f"{directory}/s")
        expected = read_store_contents(f"{directory}/s")
        for name in ("a.parquet", "a.csv", "a.spmf"):
            bigtx.export(f"{directory}/s", f"{directory}/{name}")
        assert ingest_transactions(f"{directory}/a.parquet") == expected
        assert ingest_transactions(f"{directory}/a.csv") == expected

        def drop_ids(transactions):  # SPMF has no ids and no empty lines, and always has utilities
            return sorted(
                sorted((basket if isinstance(basket, dict) else dict.fromkeys(basket, 1)).items())
                for basket in transactions.values()
                if basket
            )

        assert drop_ids(ingest_transactions(f"{directory}/a.spmf")) == drop_ids(expected)
