import pyarrow as pa
import pytest

from bigtx.results.erasure import Deletions, edit_table
from bigtx.utils.arrays import TEXT


@pytest.mark.parametrize(
    ("name", "rows", "expected"),
    [
        ("items/part.parquet", [{"item": "s"}, {"item": "a"}], [{"item": "a"}]),
        (
            "rules/part.parquet",
            [{"antecedent": ["a", "s"], "consequent": "b"}, {"antecedent": ["a"], "consequent": "s"}],
            [],
        ),
        ("profiles.parquet", [{"column": "mail", "value": "p"}], []),
        (
            "levels.parquet",
            [{"name": "s, a", "items": ["s", "a"], "lifts": [3, 2]}],
            [{"name": "a", "items": ["a"], "lifts": [2]}],
        ),
        ("large_orders.parquet", [{"id": "q", "returned_by": ["p", "r"]}], [{"id": "q", "returned_by": ["r"]}]),
        ("merges.parquet", [{"first": "p", "second": "q"}], [{"first": "(forgotten: first of step 1)", "second": "q"}]),
    ],
)
def test_tables_are_recognized_by_their_columns(name, rows, expected):
    deletions = Deletions(*(pa.array([text], TEXT) for text in ("p", "s", "mail\x1fp")))
    table, changed_row_count = edit_table(name, pa.Table.from_pylist(rows), deletions)
    assert table.to_pylist() == expected
    assert changed_row_count > 0
