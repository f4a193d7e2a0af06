"""The `by` column of records, from --by and --time."""

import pyarrow as pa
import pytest

from bigtx.io.schema import InputSchema
from tests.helpers import assert_refused, ingest_transactions, write_file
from tests.io.helpers import LONG, open_path, read_records

CSV = "id,item,Country,at\n1,a,UK,2026-03-13T23:00-02:00\n1,b,FR,2026-03-14\n2,c,,2026-03-15\n"


def test_by_values_are_tagged_with_column_name(tmp_path):
    input_reader = open_path(write_file(tmp_path / "a.csv", CSV), by="country", time="at", **LONG)
    records = pa.concat_tables(read_records(input_reader))
    assert records["by"].type == pa.large_list(pa.large_string())
    assert "time" not in records.column_names
    assert records["by"].to_pylist() == [
        ["Country\x1fUK", "day\x1f2026-03-14"],
        ["Country\x1fFR", "day\x1f2026-03-14"],
        ["day\x1f2026-03-15"],
    ]
    assert InputSchema.from_json(input_reader.schema.to_json()).profile_columns == ["Country", "day"]


def test_by_column_is_no_feature(tmp_path):
    file = write_file(tmp_path / "a.csv", CSV)
    transactions = ingest_transactions(file, layout="table", id="id", by="Country", time="at")
    assert transactions == {"1": {"item=a", "item=b"}, "2": {"item=c"}}


@pytest.mark.parametrize("partition_size", ["20kB", "128MB"])
def test_by_column_with_too_many_values_is_refused(tmp_path, partition_size):
    file = write_file(tmp_path / "a.csv", "id,item,c\n" + "".join(f"1,a,v{index}\n" for index in range(10_001)))
    with assert_refused("'c' has more than 10,000 values"):
        ingest_transactions(file, by="c", partition_size=partition_size, **LONG)
