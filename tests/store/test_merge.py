"""However files were appended, the merged store equals one ingest of them."""

import json
import os
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings, strategies

import bigtx
from tests.helpers import (
    LOG_OPTIONS,
    assert_refused,
    ingest_transactions,
    read_assignments,
    read_store_contents,
    run_command,
    write_file,
)
from tests.store.append_helpers import LONG, PRICED, read_merged, write_rows

READ_OPTIONS = [
    LONG,
    PRICED | {"label": "label", "by": "country"},
    PRICED | {"time": "time", "session_gap": "2h", "label": "label", "by": "country"},
    {"layout": "table", "drop": ["price", "time"], "label": "label"},
]


def write_random_file(path, rng):
    row_count = int(rng.integers(1, 40))
    columns = (rng.integers(0, limit, row_count) for limit in (9, 25, 900, 200, 3, 4))
    divisor = 10 ** int(rng.integers(0, 3))
    lines = (
        f"u@{user},i{item},{(price - 99) / divisor},{1_700_000_000 + 600 * time},l{label},c{country}"
        for user, item, price, time, label, country in zip(*columns, strict=True)
    )
    return write_rows(path, *lines, header="id,item,price,time,label,country")


@pytest.mark.kernels
@pytest.mark.parametrize("options", READ_OPTIONS)
@settings(max_examples=3)
@given(seed=strategies.integers(0, 99))
def test_appends_and_corrections_equal_one_ingest(options, seed):
    """Row groups and merge groups are tiny, and the smallest partitions cannot hold the code table."""
    rng = np.random.default_rng(seed)
    with (
        tempfile.TemporaryDirectory() as name,
        patch("bigtx.store.store.GROUP_VALUES", 2),
        patch("bigtx.store.merge.MAX_ROW_GROUPS", 2),
    ):
        directory = Path(name)
        store = directory / "store"
        files = [write_random_file(directory / f"{index}.csv", rng) for index in range(6)]
        for batch_files in (files[:3], files[3:4], files[4:]):
            bigtx.ingest(batch_files, store, append=True, partition_size=int(rng.choice([5000, 10**6])), **options)
        if "id" in options:  # rows without ids get new numbers when they are corrected
            bigtx.ingest(write_random_file(files[1], rng), store, append=True, replace=True)
        summary = bigtx.ingest(files, directory / "expected", **options)
        expected = read_merged(directory / "expected")
        assert read_merged(store) == expected
        assert read_merged(store, 2000) == expected
        with patch("bigtx.store.merge.CODE_BYTES", 10**6):
            assert read_merged(store, 5000) == expected
        for key in ("transactions", "items", "entries", "total_utility"):
            assert bigtx.info(store).get(key) == summary.get(key)


def test_thirty_appends_give_the_clusters_of_one_ingest(log, tmp_path):
    store = tmp_path / "store"
    header, *lines = log.read_text().splitlines()
    lines.sort(key=lambda line: line.split("\t")[2])
    for day, day_lines in enumerate(np.array_split(np.array(lines, object), 30), 1):
        file = write_rows(tmp_path / f"in/{day:02}.tsv", *day_lines, header=header)
        with patch("bigtx.commands.store_summary.APPEND_MAX_MERGE_COST", 0):
            summary = bigtx.ingest(file, store, append=True, day=f"2026-03-{day:02}", **LOG_OPTIONS)
    assert summary["transactions"] is None
    assert summary["added"]["transactions"] == len(ingest_transactions(file, **LOG_OPTIONS))
    assert len(os.listdir(store / "data")) == 30
    assert bigtx.info(store)["transactions"] == 3000
    first_days = ingest_transactions(tmp_path / "in/0[12].tsv", **LOG_OPTIONS)
    assert bigtx.info(f"{store}@2026-03-02")["transactions"] == len(first_days)

    stdout = run_command("ingest", file, "--append", "-o", store).stdout
    assert f"The input has {summary['added']['transactions']:,} transactions" in stdout
    assert "2026-03-17" in stdout

    bigtx.run(store, tmp_path / "appended")
    bigtx.run(tmp_path / "in", tmp_path / "expected", **LOG_OPTIONS)
    assert read_assignments(tmp_path / "appended").equals(read_assignments(tmp_path / "expected"))


def test_session_continues_across_batches(tmp_path):
    for name, *times in (("a", "01T23:20", "01T23:45"), ("c", "02T00:40", "02T02:00"), ("b", "02T00:10")):
        lines = [f"u,{name},2026-03-{time}" for time in times]
        file = write_rows(tmp_path / f"{name}.csv", *lines, header="id,item,time")
        bigtx.ingest(file, tmp_path / "store", append=True, time="time", session_gap="30m", **LONG)
    expected = {"u@2026-03-01T23:20:00": set("abc"), "u@2026-03-02T02:00:00": {"c"}}
    assert read_merged(tmp_path / "store").transactions == expected


def test_unmergeable_append_is_refused(tmp_path):
    store = tmp_path / "store"
    header = "id,item,price,country"
    bigtx.ingest(write_rows(tmp_path / "a.csv", "1,a,1e17,x", "1,a,1,y", header=header), store, by="country", **PRICED)
    with assert_refused("With 2 decimals, the utilities pass the limit"):
        bigtx.ingest(write_rows(tmp_path / "b.csv", "1,a,0.01,x", header=header), store, append=True)
    with patch("bigtx.store.merge.MAX_BY_VALUES", 2), assert_refused("'country' would have more than 2 values"):
        bigtx.ingest(write_rows(tmp_path / "c.csv", "1,a,1,z", header=header), store, append=True)
    assert len(os.listdir(store / "data")) == 1


@patch("bigtx.store.grouping.MAX_TRANSACTION_ITEMS", 3)
def test_oversized_transaction_is_left_out_and_counted(tmp_path):
    store = tmp_path / "store"
    file = write_rows(tmp_path / "a.csv", "1,a", "2,a", "2,b", *(f"bot,{item}" for item in "axyz"))
    with assert_refused("'bot' has more than the limit.*--skip-bad-rows"):
        bigtx.ingest(file, store, **LONG)
    summary = bigtx.ingest(file, store, skip_bad_rows=True, **LONG)
    assert read_store_contents(store) == {"1": {"a"}, "2": {"a", "b"}}
    assert summary["items"] == 2
    assert json.loads(Path(summary["rejects"][0], "transactions.jsonl").read_text())["id"] == "bot"

    bigtx.ingest(write_rows(tmp_path / "b.csv", "2,c", "2,d"), store, append=True)
    merged = read_merged(store)
    assert merged.transactions == {"1": {"a"}}
    assert merged.items == ["a"]
    assert merged.left_out == {"oversized_transactions": 2}

    baskets = write_file(tmp_path / "a.dat", "a\na b c d\nb\n")
    assert ingest_transactions(baskets, layout="basket", skip_bad_rows=True) == {"1": {"a"}, "3": {"b"}}
