"""The stores and results that released versions wrote."""

import json
import shutil
from pathlib import Path

import pytest

import bigtx
from tests.helpers import assert_refused, ingest_transactions, read_assignments, read_store_contents, write_file

FIXTURES = Path(__file__).parents[1] / "fixtures"
READ_OPTIONS = {"id": "id", "item": "item", "price": "price"}


@pytest.mark.parametrize("version", ["format-1", "format-2"])
def test_released_store_opens_and_takes_appends(tmp_path, version):
    shutil.copytree(FIXTURES / version, tmp_path, dirs_exist_ok=True)
    expected = ingest_transactions(tmp_path / "day1.csv", tmp_path / "day2.csv", **READ_OPTIONS)
    bigtx.export(tmp_path / "store", tmp_path / "store.parquet")
    assert ingest_transactions(tmp_path / "store.parquet") == expected
    path = write_file(tmp_path / "day3.csv", "id,item,price,land\nnew,tea,1,NO\n")
    bigtx.ingest(path, tmp_path / "store", append=True)
    assert read_store_contents(tmp_path / "store") == expected | {"new": {"tea": 1}}


@pytest.mark.parametrize("version", ["format-1", "format-2"])
@pytest.mark.parametrize(
    ("result", "inputs"), [("run", "day[12].csv"), ("utility", "day[12].csv"), ("attractors", "table.csv")]
)
def test_released_result_reproduces_its_assignments(tmp_path, version, result, inputs):
    shutil.copytree(FIXTURES / version, tmp_path, dirs_exist_ok=True)
    assert bigtx.info(tmp_path / result)["clusters"] == 2
    bigtx.assign(tmp_path / result, tmp_path / inputs, tmp_path / "assigned")
    assert read_assignments(tmp_path / "assigned").cluster.equals(read_assignments(tmp_path / result).cluster)


def test_format_2_keeps_its_days_names_and_tables(tmp_path):
    shutil.copytree(FIXTURES / "format-2", tmp_path, dirs_exist_ok=True)
    bigtx.export(f"{tmp_path}/store@2026-03-01", tmp_path / "first.parquet")
    assert ingest_transactions(tmp_path / "first.parquet") == ingest_transactions(tmp_path / "day1.csv", **READ_OPTIONS)
    result = bigtx.load(tmp_path / "run")
    assert set(result.table("profiles")["value"].to_pylist()) == {"NO", "SE"}
    assert "Green tea" in result.table("items")["name"].to_pylist()
    assert len(bigtx.load(tmp_path / "itemsets").table("rules")) == 18
    assert not bigtx.run(tmp_path / "store", tmp_path / "next", previous=tmp_path / "run")["changes"]["born"]


@pytest.mark.parametrize("name", ["store/manifests/00000002.json", "run/summary.json"])
def test_newer_format_is_refused(tmp_path, name):
    shutil.copytree(FIXTURES / "format-1", tmp_path, dirs_exist_ok=True)
    write_file(tmp_path / name, json.dumps(json.loads((tmp_path / name).read_text()) | {"format": 99}))
    with assert_refused(r"format 99.*Upgrade bigtx"):
        bigtx.info(tmp_path / name.partition("/")[0])
