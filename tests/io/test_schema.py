"""What later data inherits from a saved schema: every --where, except those on times and dates."""

import pandas as pd
import pytest

import bigtx
from bigtx.execution.executor import SerialExecutor
from bigtx.io.discovery import find_input_files
from bigtx.io.filters import is_period_condition
from bigtx.io.reader import open_input
from bigtx.io.schema import InputSchema
from bigtx.options.input import Condition, ReadOptions
from bigtx.store.migration import upgrade_schema_document
from tests.helpers import read_assignments, read_store_contents, write_file
from tests.io.helpers import LONG, read_records


def write_rows(path, date, prefix):
    rows = (f"{prefix}{index},item{index % 2},{date},{'buy' if index < 6 else 'view'}\n" for index in range(8))
    return write_file(path, "id,item,at,type\n" + "".join(rows))


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        *((text, True) for text in ("at<=2026-01-31", "x>2026-01-31T10:00", "year=2026", "month=01", "dt<20260131")),
        *((text, True) for text in ("order_month=2026-01", "event_date=20260131", "Epoch>1767225600")),
        *((text, False) for text in ("type=buy", "price>2026", "sku=20260131", "day=Monday", "weekday<5", "epoch!=")),
    ],
)
def test_is_period_condition(condition, expected):
    assert is_period_condition(Condition.from_expression(condition), time_column="epoch") == expected


def test_assign_and_predict_ignore_the_fitted_period(tmp_path):
    january, february = (
        write_rows(tmp_path / "1.csv", "2026-01-05", "j"),
        write_rows(tmp_path / "2.csv", "2026-02-05", "f"),
    )
    bigtx.clope([january, february], tmp_path / "model", where=["at<=2026-01-31", "type=buy"], repulsion=2, **LONG)
    expected = read_assignments(tmp_path / "model").cluster.tolist()
    assert len(expected) == 6
    bigtx.assign(tmp_path / "model", february, tmp_path / "labels")
    assert read_assignments(tmp_path / "labels").cluster.tolist() == expected
    assert bigtx.load(tmp_path / "model").predict(pd.read_csv(february)).tolist() == expected
    bigtx.assign(tmp_path / "model", [january, february], tmp_path / "explicit", where="at>=2026-02-01")
    assert read_assignments(tmp_path / "explicit").index.tolist() == [f"f{index}" for index in range(8)]


@pytest.mark.parametrize("repeats_condition", [False, True])
def test_append_applies_a_period_only_if_given_again(tmp_path, repeats_condition):
    where = {"where": "at<=2026-01-31"}
    bigtx.ingest(write_rows(tmp_path / "1.csv", "2026-01-05", "j"), tmp_path / "store", **where, **LONG)
    later = write_file(tmp_path / "2.csv", "id,item,at,type\nlate,a,2026-01-31,buy\nnew,a,2026-02-01,buy\n")
    bigtx.ingest(later, tmp_path / "store", append=True, **(where if repeats_condition else {}))
    assert ("new" in read_store_contents(tmp_path / "store")) != repeats_condition


@pytest.mark.parametrize("layout", ["table", "onehot"])
def test_later_hive_partition_is_read_and_its_key_is_no_item(tmp_path, layout):
    for day in ("2026-01-05", "2026-02-05"):
        (directory := tmp_path / "in" / f"day={day}").mkdir(parents=True)
        pd.DataFrame({"id": [day], "tea": [1], "jam": [1]}).to_parquet(directory / "rows.parquet")
    bigtx.ingest(tmp_path / "in/*01-05", tmp_path / "store", id="id", layout=layout, where="day=2026-01-05")
    bigtx.ingest(tmp_path / "in/*02-05", tmp_path / "store", append=True)
    transactions = read_store_contents(tmp_path / "store")
    assert transactions["2026-02-05"] == transactions["2026-01-05"]


def test_compared_column_of_a_onehot_file_stays_out_of_the_items(tmp_path):
    first = write_file(tmp_path / "1.csv", "id,at,tea,jam\nold,2026-01-05,1,0\n")
    bigtx.ingest(first, tmp_path / "store", id="id", layout="onehot", where="at<=2026-01-31")
    bigtx.ingest(write_file(tmp_path / "2.csv", "id,at,tea,jam\nnew,2026-02-05,0,1\n"), tmp_path / "store", append=True)
    assert read_store_contents(tmp_path / "store") == {"old": {"tea"}, "new": {"jam"}}


def test_format_1_schema_keeps_its_items(tmp_path):
    schema = InputSchema.from_json(
        upgrade_schema_document({"input_options": {"missing": ["?"], "layout": None, "id": None}})
    )
    schema.check_compatible_options(ReadOptions(layout="basket", separator=","))
    files = find_input_files([str(write_file(tmp_path / "a.txt", "@ITEM=1=tea\n1 2\n2\n"))])
    [records] = read_records(open_input(SerialExecutor(), files, schema.override_options(ReadOptions())))
    assert records["items"].to_pylist() == [["1", "2"], ["2"]]
    assert schema.options.missing is None
