"""The `persons` column, against the same figures computed from the input rows."""

from collections import defaultdict
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import bigtx
from bigtx.execution.executor import SerialExecutor
from bigtx.store.manifest import open_manifest
from bigtx.store.merge import open_store
from bigtx.store.persons import count_persons, read_person_records, split_by_person
from bigtx.store.rewrite import edit_batch, exclude_items, remove_persons
from bigtx.store.store import get_entries
from bigtx.utils.arrays import TEXT, expand_row_indices

OPTIONS = {"id": "key", "item": "item", "price": "price", "by": "shop", "label": "kind", "partition_size": "20kB"}
SESSION_OPTIONS = OPTIONS | {"time": "time", "session_gap": "30m"}


def generate_rows(seed, row_count=600):
    """Rows in which transactions have several persons, persons several transactions, and some rows no person."""
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "key": [f"k{index}" for index in rng.integers(0, 80, row_count)],
            "item": [f"i{index}" for index in rng.geometric(0.05, row_count)],
            "user": [f"u{index}" if index else "" for index in rng.integers(0, 12, row_count)],
            "price": rng.integers(1, 9, row_count),
            "shop": rng.choice(["north", "south", "east"], row_count),
            "kind": rng.choice(["a", "b", "c"], row_count),
            "time": pd.Timestamp("2026-03-01") + pd.to_timedelta(rng.integers(0, 240, row_count), "min"),
        }
    )


def write_files(directory, rows, file_count):
    directory.mkdir()
    paths = [directory / f"{index}.csv" for index in range(file_count)]
    for index, path in enumerate(paths):
        rows[index::file_count].to_csv(path, index=False)
    return paths


def load_store(path):
    return open_store(SerialExecutor(), open_manifest(str(path)), str(path.parent), 20_000).store


def read_item_texts(store):
    return pa.concat_tables(map(store.read_bucket, store.buckets))["item"].to_pylist()


def read_person_utilities(store):
    """Return {(id, person, item): utility}."""
    texts, utilities = read_item_texts(store), defaultdict(float)
    for index in store.partitions:
        for record in split_by_person(store.read_partition(index))[0].to_pylist():
            for code, utility in zip(record["items"], record["utilities"], strict=True):
                utilities[record["id"], record["person"], texts[code]] += store.to_input_unit(utility)
    return utilities


def sum_prices(rows):
    return rows.groupby(["key", "user", "item"]).price.sum().to_dict()


def read_transactions(store):
    texts = read_item_texts(store)
    rows = (row for index in store.partitions for row in store.read_partition(index).to_pylist())
    return {row["id"]: row | {"items": [texts[code] for code in row["items"]]} for row in rows}


def match_items(records, partition_index):
    offsets, codes = get_entries(records)
    return expand_row_indices(offsets), codes


@pytest.mark.parametrize("seed", range(3))
def test_count_persons_counts_only_those_whose_rows_have_the_item(tmp_path, seed):
    rows = generate_rows(seed)
    bigtx.ingest(write_files(tmp_path / "input", rows, 2), tmp_path / "store", **OPTIONS)
    store = load_store(tmp_path / "store")
    assert len(store.partitions) > 1
    counts = count_persons(
        SerialExecutor(), store, match_items, store.item_count, sessions=False, scratch_directory=str(tmp_path)
    )
    expected = rows.groupby("item").user.agg(lambda users: len(set(users) - {""})).to_dict()
    assert dict(zip(read_item_texts(store), counts.result(), strict=True)) == expected


def test_appends_with_different_scales_keep_each_persons_utilities(tmp_path):
    first, second = generate_rows(0), generate_rows(1)
    second["price"] = second.price / 4
    for index, rows in enumerate([first, second]):
        bigtx.ingest(write_files(tmp_path / f"day{index}", rows, 1), tmp_path / "store", append=True, **OPTIONS)
    assert read_person_utilities(load_store(tmp_path / "store")) == sum_prices(pd.concat([first, second]))


@pytest.mark.parametrize("options", [OPTIONS, SESSION_OPTIONS], ids=["ids", "sessions"])
def test_appends_equal_one_ingest(tmp_path, options):
    paths = write_files(tmp_path / "input", generate_rows(2), 3)
    bigtx.ingest(paths, tmp_path / "whole", **options)
    for path in paths:
        bigtx.ingest(path, tmp_path / "appended", append=True, **options)
    assert read_transactions(load_store(tmp_path / "appended")) == read_transactions(load_store(tmp_path / "whole"))


def test_replacing_a_file_replaces_its_persons(tmp_path):
    rows, corrected = generate_rows(3), generate_rows(4, 100)
    paths = write_files(tmp_path / "input", rows, 2)
    bigtx.ingest(paths, tmp_path / "store", **OPTIONS)
    corrected.to_csv(paths[1], index=False)
    bigtx.ingest(paths[1], tmp_path / "store", append=True, replace=True)
    assert read_person_utilities(load_store(tmp_path / "store")) == sum_prices(pd.concat([rows[::2], corrected]))


@pytest.mark.parametrize("options", [OPTIONS, SESSION_OPTIONS], ids=["ids", "sessions"])
@pytest.mark.parametrize("file_count", [1, 3])
def test_remove_persons_equals_never_reading_their_rows(tmp_path, options, file_count):
    rows = generate_rows(5)
    bigtx.ingest(write_files(tmp_path / "all", rows, file_count), tmp_path / "store", **options)
    bigtx.ingest(
        write_files(tmp_path / "rest", rows[~rows.user.isin(["u1", "u2"])], 1), tmp_path / "expected", **options
    )
    edit = partial(remove_persons, pa.array(["u1", "u2"], TEXT), 1800 if "session_gap" in options else None)
    edited = edit_batch(SerialExecutor(), load_store(tmp_path / "store"), edit, f"{tmp_path}/edited", str(tmp_path))
    assert read_transactions(edited) == read_transactions(load_store(tmp_path / "expected"))


def test_excluding_items_keeps_the_persons_of_the_others(tmp_path):
    rows, excluded = generate_rows(6), ["i1", "i3", "i8"]
    bigtx.ingest(rows, tmp_path / "store", **OPTIONS)
    store, items = load_store(tmp_path / "store"), pa.array(excluded, TEXT)
    rest = exclude_items(SerialExecutor(), store, items, f"{tmp_path}/rest", str(tmp_path))
    assert read_person_utilities(rest) == sum_prices(rows[~rows.item.isin(excluded)])


def test_sample_keeps_the_persons_of_its_transactions(tmp_path):
    rows = generate_rows(7)
    bigtx.sample(rows, tmp_path / "sample", size=20, **OPTIONS)
    store = load_store(tmp_path / "sample")
    assert read_person_utilities(store) == sum_prices(rows[rows.key.isin(read_transactions(store))])


def test_store_has_no_persons_column_if_the_id_is_the_person(tmp_path):
    bigtx.ingest(generate_rows(8).query("user != ''"), tmp_path / "store", id="user", item="item")
    store = load_store(tmp_path / "store")
    assert store.data_columns == ["id", "items"]
    assert read_person_records(store, 0, sessions=False)["person"] == store.read_partition(0)["id"]


def test_export_has_no_persons(tmp_path):
    bigtx.ingest(generate_rows(9), tmp_path / "store", id="key", item="item")
    bigtx.export(tmp_path / "store", tmp_path / "export.parquet")
    assert list(pd.read_parquet(tmp_path / "export.parquet").columns) == ["id", "items"]
