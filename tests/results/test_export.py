import csv

import pandas as pd
import pytest

import bigtx
from tests.helpers import assert_refused, read_assignments
from tests.results.helpers import assert_same_rows, read_table


def test_assignments_csv_has_each_number_with_its_name(demo, tmp_path):
    bigtx.export(demo, tmp_path / "crm.csv")
    exported = pd.read_csv(tmp_path / "crm.csv", dtype={"id": str}).set_index("id").sort_index()
    assert list(exported)[:5] == ["cluster", "name", "level_1", "level_1_name", "confidence"]
    assert_same_rows(exported.reset_index(), read_assignments(demo)[["cluster", "level_1"]].reset_index(), ["id"])
    assert exported.name.equals(exported.cluster.map(read_table(demo, "clusters").set_index("cluster").name))
    assert exported.level_1_name.equals(exported.level_1.map(read_table(demo, "levels").set_index("group").name))


@pytest.mark.parametrize("name", ["clusters", "levels", "items", "profiles", "examples"])
def test_table_exports_as_csv_and_parquet(demo, tmp_path, name):
    expected = read_table(demo, name)
    for extension in ("csv", "parquet"):
        assert bigtx.export(demo, tmp_path / f"out.{extension}", table=name)["rows"] == len(expected)
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out.parquet"), expected)
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == list(expected)
    assert len(rows) == len(expected)
    if "items" in expected:
        assert rows[0]["items"] == " | ".join(expected["items"][0])


def test_missing_table_is_refused_with_available_tables(demo, tmp_path):
    with assert_refused("has no table 'rules'. It has: assignments, clusters, levels, items, profiles, examples"):
        bigtx.export(demo, tmp_path / "out.csv", table="rules")


def test_spmf_is_refused_for_items_table(demo, tmp_path):
    with assert_refused("SPMF has no place for items"):
        bigtx.export(demo, tmp_path / "out.spmf", table="items")
