"""--where on rows, Hive partitions and row groups."""

import operator
import tempfile
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import (
    assert_refused,
    ingest_transactions,
    ingest_with_statistics,
    write_file,
)
from tests.io.helpers import LONG

COMPARISONS = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
NOON = pd.Timestamp("2026-03-10T12:00")
CELL_FACTORIES = {
    "integer": lambda n: n,
    "large": lambda n: 2**60 + n,
    "real": lambda n: n / 10,
    "time": lambda n: NOON + pd.Timedelta(hours=9 * n),
    "day": lambda n: (NOON + pd.Timedelta(days=n)).date(),
    "text day": lambda n: str((NOON + pd.Timedelta(days=n)).date()),
}


@given(
    st.lists(st.none() | st.integers(-3, 11), min_size=1, max_size=9),
    st.sampled_from(list(CELL_FACTORIES)),
    st.sampled_from(list(COMPARISONS)),
    st.integers(-3, 11),
    st.sampled_from(["parquet", "csv", "hive"]),
)
def test_condition_matches_python_comparison(values, kind, comparison, bound, storage):
    cells = [None if value is None else CELL_FACTORIES[kind](value) for value in [*values, 0]]
    table = pa.table({"id": range(len(cells)), "item": ["a"] * len(cells), "c": cells})
    expected_ids = {
        str(index)
        for index, n in enumerate([*values, 0])
        if (comparison == "!=" if n is None else COMPARISONS[comparison](n, bound))
    }
    options = LONG | {"where": f"c {comparison} {CELL_FACTORIES[kind](bound)}"}
    with tempfile.TemporaryDirectory() as directory:
        if storage == "hive":
            pq.write_to_dataset(table, directory, ["c"])
        elif storage == "parquet":
            pq.write_table(table, f"{directory}/a.parquet", row_group_size=2)
        else:
            write_file(
                Path(directory, "a.csv"),
                "id,item,c\n"
                + "".join(f"{index},a,{'' if cell is None else cell}\n" for index, cell in enumerate(cells)),
            )
        if not expected_ids:
            with assert_refused("input is empty.*filtered"):
                ingest_transactions(directory, **options)
            return
        transactions, left_out = ingest_with_statistics(directory, **options)
    assert set(transactions) == expected_ids
    if storage != "hive":
        assert left_out.get("rows_filtered", 0) == len(cells) - len(expected_ids)


EVENTS = """id,item,type,at,price,ok
1,a,search,31/03/2026 10:00,"1,5",True
1,b,click,31/03/2026 23:00,none,False
007,c,search,01/04/2026 00:00,10,True
7,d,logout
"""


@pytest.mark.parametrize(
    ("where", "items"),
    [
        ("type=search", "ac"),
        (["TYPE = 'search'", "price>9"], "c"),
        (["type!=click", "price<=1.5"], "a"),
        ("at<=2026-03-31", "ab"),
        ("at=2026-03-31", "ab"),
        ("at>2026-03-31T11:00+01:00", "bc"),
        ("id=007", "c"),
        ("ok=true", "ac"),
        ("price!=", "abc"),
    ],
)
def test_condition_syntax(tmp_path, where, items):
    file = write_file(tmp_path / "a.csv", EVENTS.replace("7,d,logout\n", "7,d,logout,,,\n"))
    assert set().union(*ingest_transactions(file, where=where, **LONG).values()) == set(items)


def test_filtered_rows_may_be_malformed(tmp_path):
    file = write_file(tmp_path / "a.csv", EVENTS)
    transactions, left_out = ingest_with_statistics(file, where="type=search", price="price", time="at", **LONG)
    assert transactions == {"1": {"a": 1.5}, "007": {"c": 10}}
    assert left_out == {"rows_filtered": 2}


def test_invalid_conditions_are_refused(tmp_path):
    file = write_file(tmp_path / "a.csv", EVENTS)
    for where, message in [
        ("price>1", "line 3.*'none' is not a number"),
        ("type>a", "must be a number or a time"),
        ("type", "must be a column"),
        ("kind=a", "no column 'kind'"),
    ]:
        with assert_refused(message):
            ingest_transactions(file, where=where, **LONG)


def test_pruned_row_groups_and_partitions_are_not_read(tmp_path):
    table = pa.table({"id": range(300), "item": ["a"] * 300, "type": ["click"] * 200 + ["search"] * 100})
    file = write_file(tmp_path / "day=2026-03-02/a.parquet", "")
    pq.write_table(table, file, row_group_size=100)
    first_chunk_size = pq.read_metadata(file).row_group(0).column(0).total_compressed_size
    content = bytearray(file.read_bytes())
    content[4 : 4 + first_chunk_size] = bytes(first_chunk_size)
    write_file(file, bytes(content))
    write_file(tmp_path / "day=2026-03-01/a.parquet", "damaged")
    for where in ("type=search", "id>=200"):
        transactions, left_out = ingest_with_statistics(tmp_path, where=[where, "day>2026-03-01"], **LONG)
        assert len(transactions) == 100
        assert left_out == {"rows_filtered": 200, "files_filtered": 1}
    with assert_refused("damaged"):
        ingest_transactions(tmp_path, where="day>2026-03-01", **LONG)


def test_partition_keys_of_text_files_are_columns_if_named(tmp_path):
    write_file(tmp_path / "shop=1/a.csv", "a,b\nb\n")
    write_file(tmp_path / "shop=2/a.csv", "c,d\n")
    assert ingest_transactions(tmp_path, layout="basket", where="shop=2") == {"1": {"c", "d"}}
    assert ingest_transactions(tmp_path, layout="basket", id="shop") == {"1": {"a", "b"}, "2": {"c", "d"}}
