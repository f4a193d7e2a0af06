"""Days, retention, corrections and commits of appends."""

import json
import os
import time
from pathlib import Path
from unittest.mock import patch

import pytest

import bigtx
from bigtx.cluster.base import get_method
from bigtx.store.manifest import GRACE_PERIOD_SECONDS
from tests.helpers import LOG_OPTIONS, assert_refused, read_store_contents, write_file
from tests.store.append_helpers import LONG, PRICED, read_merged, write_rows


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


def append_item(store, name, day=None, item=None, **options):
    """Append the file `name`.csv for a day of March. Its one item is `name` by default."""
    file = write_rows(store.parent / f"{name}.csv", f"1,{item or name}")
    return bigtx.ingest(file, store, append=True, day=f"2026-03-{day:02}" if day else None, **LONG, **options)


def read_items(store):
    return "".join(sorted(read_store_contents(store)["1"]))


def test_late_file_joins_its_day(tmp_path, store):
    for day, name in enumerate("abc", 1):
        append_item(store, name, day, keep_last=3)
    assert append_item(store, "x", 2, keep_last=3)["days"] == ["2026-03-01", "2026-03-02", "2026-03-03"]
    assert read_items(store) == "abcx"

    append_item(store, "d", 4, keep_last=3)
    assert read_items(store) == "bcdx"
    assert read_merged(f"{store}@2026-03-02").transactions == {"1": set("bx")}

    append_item(store, "e", 5, keep_last=3)
    with assert_refused(r"y\.csv belongs to 2026-03-02, which is older than the 3 days"):
        append_item(store, "y", 2, keep_last=3)
    assert read_items(store) == "cde"
    assert bigtx.ingest(tmp_path / "a.csv", store, append=True)["up_to_date"]

    append_item(store, "c", item="C", replace=True, keep_last=3)
    append_item(store, "f", 6, keep_last=3)
    assert read_items(store) == "def"  # the correction expired with its own day


@pytest.mark.parametrize("is_dated", [False, True])
def test_replace_never_drops_new_rows(tmp_path, store, is_dated):
    for day, name in enumerate("abc", 1):
        append_item(store, name, day if is_dated else None, keep_last=2)
    assert "up_to_date" not in append_item(store, "a", 4 if is_dated else None, "AA", replace=True, keep_last=2)
    assert read_items(store) == "AAc"
    files = [write_rows(tmp_path / "c.csv", "1,CC"), write_rows(tmp_path / "e.csv", "1,e")]
    bigtx.ingest(files, store, append=True, replace=True, keep_last=2, day="2026-03-05" if is_dated else None)
    assert read_items(store) == "AACCe"


def test_replace_keeps_rows_of_deleted_sibling(tmp_path, store):
    header = "id,item,price"
    first = write_rows(tmp_path / "a.csv", "1,x,1", "1,old,1", "2,x,1", "9,x,bad", header=header)
    second = write_rows(tmp_path / "b.csv", "1,x,10", "3,y,10", "8,x,worse", header=header)
    bigtx.ingest([first, second], store, skip_bad_rows=True, **PRICED)
    second.unlink()
    summary = bigtx.ingest(write_rows(first, "1,x,2", header=header), store, append=True, replace=True, keep_last=1)
    assert read_store_contents(store) == {"1": {"x": 12}, "3": {"y": 10}}
    assert summary["left_out"] == {"malformed_rows": 1}
    assert [json.loads(file.read_text())["text"] for file in Path(summary["rejects"][0]).iterdir()] == ["8,x,worse"]


def test_day_without_rows_is_recorded(tmp_path, store):
    header_only = write_rows(tmp_path / "header.csv")
    assert bigtx.ingest(header_only, store, append=True, day="2026-03-01", **LONG)["transactions"] == 0
    with assert_refused("has no transactions"):
        bigtx.run(store, tmp_path / "result")
    append_item(store, "a", 2)
    (tmp_path / "empty").mkdir()
    empty_inputs = [
        write_file(tmp_path / "zero-bytes.csv", ""),
        tmp_path / "empty",
        tmp_path / "empty/*.csv",
        write_rows(tmp_path / "no-id.csv", ",b"),
    ]
    for day, path in enumerate(empty_inputs, 3):
        summary = bigtx.ingest(path, store, append=True, day=f"2026-03-0{day}")
    assert len(summary["days"]) == 6
    assert summary["left_out"] == {"rows_without_id": 1}
    assert read_items(store) == "a"
    with assert_refused("No such file"):
        bigtx.ingest(tmp_path / "typo/*.csv", store, append=True, day="2026-03-07")


def test_expired_data_outlives_its_reader_until_the_grace_period_ends(log, tmp_path, store):
    bigtx.ingest(log, store, **LOG_OPTIONS)
    [first_name] = os.listdir(store / "data")
    method = get_method("clope")
    original_fit = method.fit

    def append_query(name):
        bigtx.ingest(write_rows(tmp_path / name, f"1,{name}", header="AnonID,Query"), store, append=True, keep_last=1)

    def fit_after_appends(*arguments):
        for name in "abc":
            append_query(name)
        return original_fit(*arguments)

    with patch.object(method, "fit", fit_after_appends):
        assert bigtx.clope(store, tmp_path / "result", repulsion=2)["transactions"] == 3000
    with patch("time.time", return_value=time.time() + GRACE_PERIOD_SECONDS + 1):
        append_query("d")
    assert len(os.listdir(store / "data")) == 2
    assert first_name not in os.listdir(store / "data")


def test_data_is_synced_before_the_commit(tmp_path, store):
    synced_inodes = set()
    original_link = os.link

    def link_if_synced(source, target):
        if "manifests" in target:
            assert {path.stat().st_ino for path in (Path(source), *store.glob("data/**/*"))} <= synced_inodes
            synced_inodes.clear()
        original_link(source, target)

    with patch("os.fsync", lambda file: synced_inodes.add(os.fstat(file).st_ino)), patch("os.link", link_if_synced):
        bigtx.ingest(write_rows(tmp_path / "a.csv", "1,a"), store, **LONG)
    assert synced_inodes == {(store / "manifests").stat().st_ino}
