"""Decoding, through the exports that use it."""

import pytest

import bigtx
from tests.helpers import assert_refused, ingest_transactions, read_store_contents, write_file

pytestmark = pytest.mark.kernels


@pytest.fixture
def store(tmp_path):
    path = write_file(tmp_path / "input.csv", 'id,item,price\n007,=1+1,0.5\n007,"a,""b""",-2\n-5,@x,3\n')
    bigtx.ingest(path, tmp_path / "store", id="id", item="item", price="price")
    return tmp_path / "store"


def test_parquet_export_round_trips(store, tmp_path):
    bigtx.export(store, tmp_path / "export.parquet")
    assert ingest_transactions(tmp_path / "export.parquet") == read_store_contents(store)


def test_csv_export_escapes_formulas(store, tmp_path):
    bigtx.export(store, tmp_path / "export.csv")
    expected = {"007": {"'=1+1": 0.5, 'a,"b"': -2}, "-5": {"'@x": 3}}
    assert ingest_transactions(tmp_path / "export.csv", id="id", item="item", price="utility") == expected


def test_spmf_export_keeps_utilities(store, tmp_path):
    bigtx.export(store, tmp_path / "export.spmf")
    transactions = ingest_transactions(tmp_path / "export.spmf")
    assert sorted([*utilities.values() for utilities in transactions.values()]) == [-2, 0.5, 3]


def test_export_refuses_an_existing_file(store, tmp_path):
    with assert_refused("--overwrite"):
        bigtx.export(store, tmp_path / "input.csv")
