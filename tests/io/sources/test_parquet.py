import gzip
import uuid
from decimal import Decimal

import dask.dataframe as dd
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.helpers import assert_refused, ingest_transactions, ingest_with_statistics, write_file
from tests.io.helpers import LONG


def test_float_ids_and_hive_partitions(tmp_path):
    frame = pd.DataFrame({"id": [17850.0, None, 1e15], "item": ["a", "b", "c d"], "day": [1, 1, 2]})
    frame.to_parquet(tmp_path / "t", partition_cols=["item"])
    write_file(tmp_path / "t/_SUCCESS", "x")
    assert ingest_with_statistics(tmp_path / "t", **LONG) == (
        {"17850": {"a"}, str(10**15): {"c d"}},
        {"rows_without_id": 1},
    )


def test_nested_fields_uuids_and_decimals(tmp_path):
    key = uuid.UUID(int=2**100 + 5)
    table = pa.table(
        {
            "uuid": pa.array([key.bytes, None], pa.uuid()),
            "number": pa.array([Decimal(17850), Decimal(0)], pa.decimal128(38, 9)),
            "items": [[{"item": "a", "price": 1.5, "other": 1}, {"item": "b", "price": 2, "other": 1}], []],
            "event": [{"page": {"path": "/x"}}, None],
            "tags": pa.array([[("Color", "red")], [("Color", "blue")]], pa.map_(pa.string(), pa.string())),
        }
    )
    pq.write_table(table, file := tmp_path / "df.parquet.gzip", compression="gzip")
    assert ingest_transactions(file, id="uuid", item="items.item", price="items.price") == {
        str(key): {"a": 1.5, "b": 2}
    }
    assert ingest_transactions(file, id="number", item="event.page.path") == {"17850": {"/x"}}
    assert ingest_transactions(file, id="number", item="tags.Color") == {"17850": {"red"}, "0": {"blue"}}
    with assert_refused("one of its fields"):
        ingest_transactions(file, id="number", item="event")
    with assert_refused("compressed once more"):
        ingest_transactions(write_file(tmp_path / "a.parquet.gz", gzip.compress(file.read_bytes())))
    with assert_refused("--skip-lines is for text"):
        ingest_transactions(file, id="number", item="event.page.path", skip_lines=1)


@pytest.mark.parametrize("index", [None, "customer"])
def test_dask_output_keeps_its_order_and_drops_its_index(tmp_path, index):
    frame = pd.DataFrame({"a": [f"x{n}" for n in range(24)], "b": "y"}, pd.Index(range(100, 124), name=index))
    dd.from_pandas(frame, 12).to_parquet(tmp_path / "t")
    assert ingest_transactions(tmp_path / "t", layout="table") == {str(n + 1): {f"a=x{n}", "b=y"} for n in range(24)}


@pytest.mark.parametrize("use_dictionary", [True, False])
@pytest.mark.parametrize("row", [0, 15, 29])
def test_wrong_page_checksum_names_the_file(tmp_path, row, use_dictionary):
    file = tmp_path / "sales.parquet"
    table = pa.table({"id": range(30), "item": [f"item-{index:02}" for index in range(30)]})
    options = {"compression": "none", "write_statistics": False, "use_dictionary": use_dictionary}
    pq.write_table(table, file, row_group_size=10, write_page_checksum=True, **options)
    assert ingest_transactions(file, **LONG)[str(row)] == {f"item-{row:02}"}

    file.write_bytes(file.read_bytes().replace(f"item-{row:02}".encode(), b"item-XX"))
    assert pq.read_table(file)["item"][row].as_py() == "item-XX"  # only the checksum reveals the corruption
    with assert_refused(r"sales\.parquet is damaged.*checksum"):
        ingest_transactions(file, skip_bad_rows=True, **LONG)
