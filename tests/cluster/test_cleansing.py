from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bigtx
from bigtx.cluster.cleansing import fit_histogram
from bigtx.execution.executor import SerialExecutor
from bigtx.options.methods import CleanseOptions
from bigtx.store.manifest import open_manifest
from bigtx.store.merge import open_store
from bigtx.store.persons import split_by_person
from tests.helpers import LOG_OPTIONS, assert_refused, ingest_transactions, read_store_contents, write_file


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"min_count": 1, "sigmas": 3}, (16470, 2.449206, 1.678773, 1782.06, 19)),
        ({}, (14246, 2.831561, 1.474988, 27078.69, 2)),
        ({"min_count": 1, "sigmas": 3, "distribution": "exponential"}, (16470, 55.1655, 55.1655, 220.66, 712)),
    ],
)
def test_retail_reference_values(data, tmp_path, options, expected):
    findings = bigtx.cleanse(data / "retail.dat", tmp_path / "out", **options)["cleansing"]
    keys = ("items_fitted", "mean", "deviation", "upper_bound", "items_too_frequent")
    assert [findings[key] for key in keys] == pytest.approx(expected, rel=2e-5)


@given(st.lists(st.integers(2, 500), min_size=1), st.sampled_from([1.1, 1.5, 3]))
def test_histogram_fit_matches_fit_of_raw_counts(counts, sigmas):
    log_counts = np.log(counts)
    kept_counts = np.array(counts)[np.abs(log_counts - log_counts.mean()) <= sigmas * log_counts.std() + 1e-9]
    fit = fit_histogram(*np.unique_counts(counts), CleanseOptions(sigmas=sigmas))
    assert fit.count_range == (kept_counts.min(), kept_counts.max())
    assert fit.findings.entries_kept == kept_counts.sum()


def test_cleansed_store_has_all_transactions_and_only_kept_items(log, tmp_path):
    summary = bigtx.cleanse(log, tmp_path / "out", sigmas=2, partition_size="1MB", **LOG_OPTIONS)
    transactions = ingest_transactions(log, **LOG_OPTIONS)
    counts = Counter(item for items in transactions.values() for item in items)
    kept_items = {item for item, count in counts.items() if 2 <= count <= summary["cleansing"]["upper_bound"]}
    assert read_store_contents(tmp_path / "out") == {name: items & kept_items for name, items in transactions.items()}
    assert summary["items"] + sum(summary["left_out"].values()) == len(counts)


def test_cleansing_that_drops_every_item_is_rejected(tmp_path):
    with assert_refused(r"leaves nothing.*--min-count"):
        bigtx.cleanse(write_file(tmp_path / "in.dat", "a b\nc\n"), tmp_path / "out", layout="basket")
    assert not (tmp_path / "out").exists()


def test_cleansed_store_keeps_each_persons_kept_items(tmp_path):
    rows = ["1,ann,rare1,1", "1,ann,milk,2", "1,bob,tea,3", "2,bob,rare2,4", "2,bob,milk,5", "2,cy,tea,6"]
    path = write_file(tmp_path / "in.csv", "\n".join(["order,user,item,price", *rows]) + "\n")
    bigtx.cleanse(path, tmp_path / "out", id="order", item="item", price="price", person="user")
    store = open_store(SerialExecutor(), open_manifest(str(tmp_path / "out")), str(tmp_path), 20_000).store
    items = store.read_bucket(0)["item"].to_pylist()
    entries = {
        (record["id"], record["person"], items[code], store.to_input_unit(utility))
        for record in split_by_person(store.read_partition(0))[0].to_pylist()
        for code, utility in zip(record["items"], record["utilities"], strict=True)
    }
    assert entries == {("1", "ann", "milk", 2), ("1", "bob", "tea", 3), ("2", "bob", "milk", 5), ("2", "cy", "tea", 6)}
