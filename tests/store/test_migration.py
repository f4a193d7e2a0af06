"""Stores of formats 1 and 2 take appends."""

import itertools
import os
import shutil

import pytest

import bigtx
from tests.helpers import SimulatedKill, assert_refused, ingest_transactions, kill_at_step, read_store_contents
from tests.store.append_helpers import FIXTURES, PRICED, read_merged, write_rows


def test_first_append_to_format_1_loses_nothing_at_any_kill(tmp_path):
    day_1, day_2 = FIXTURES / "format-1/day1.csv", FIXTURES / "format-1/day2.csv"
    before = ingest_transactions(day_1, day_2, **PRICED)
    day_3 = write_rows(tmp_path / "day3.csv", f"{min(before)},tea,0.125", header="id,item,price")
    after = ingest_transactions(day_1, day_2, day_3, **PRICED)
    outcomes = []
    for step in itertools.count():
        store = shutil.copytree(FIXTURES / "format-1/store", tmp_path / f"{step}/store")
        try:
            with kill_at_step(step):
                bigtx.ingest(day_3, store, append=True)
            break
        except SimulatedKill:
            outcomes.append([before, after].index(read_merged(store).transactions))
        bigtx.ingest(day_3, store, append=True)
        assert read_store_contents(store) == after
    assert step > 20
    assert outcomes == sorted(outcomes)
    assert set(outcomes) == {0, 1}
    bigtx.ingest(day_3, store, append=True, keep_last=2)
    assert read_merged(store).transactions == ingest_transactions(day_2, day_3, **PRICED)


@pytest.mark.parametrize("version", ["format-1", "format-2"])
def test_renamed_file_is_recognized_and_gains_hashes(tmp_path, version):
    directory = shutil.copytree(FIXTURES / version, tmp_path / "copy")
    store = directory / "store"
    expected = read_store_contents(store)
    mtime = float(bigtx.info(store)["inputs"][0]["stamp"])
    renamed = (directory / "day1.csv").rename(directory / "sales.1.csv")
    os.utime(renamed, (mtime, mtime))
    bigtx.ingest(renamed, store, append=True)
    assert read_store_contents(store) == expected

    moved = renamed.rename(directory / "archived.csv")
    os.utime(moved, (0, mtime + 10))
    bigtx.ingest(moved, store, append=True)
    assert read_store_contents(store) == expected

    grown = moved.rename(directory / "grown.csv")
    grown.write_text(grown.read_text() + "1,tea,1\n")
    with assert_refused("grown.csv appears to be the appended file"):
        bigtx.ingest(grown, store, append=True)
