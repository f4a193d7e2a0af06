import csv
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bigtx.io.sources.chunks import MAX_LINE_BYTES, Chunk, Dialect
from bigtx.store import grouping
from tests.helpers import assert_refused, ingest_transactions, write_file
from tests.io.helpers import LONG

pytestmark = pytest.mark.kernels


CELLS = st.text('ab,"\né', max_size=4) | st.text("xy", min_size=28, max_size=70) | st.just("")


@given(
    st.lists(st.lists(CELLS, min_size=2, max_size=12), min_size=1, max_size=12),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_extract_columns_returns_the_written_cells(rows, newline, quoting):
    csv.writer(text := io.StringIO(), lineterminator=newline, quoting=quoting).writerows(rows)
    chunk = Chunk(np.frombuffer(bytearray(text.getvalue().encode()), np.uint8), Dialect(quoted=True))
    width = max(map(len, rows))
    for index, column in chunk.extract_columns(range(width + 1), width).items():
        assert column.to_pylist() == [row[index].encode() if index < len(row) else None for row in rows]
    assert chunk.extract_columns([0], width - 1) is None


def test_long_line_and_long_transaction_are_read(tmp_path):
    assert (
        len(
            ingest_transactions(
                write_file(tmp_path / "a.dat", " ".join(map(str, range(450_000))) + "\n1 2\n"), layout="basket"
            )["1"]
        )
        == 450_000
    )
    rows = "id,item\n" + "".join(f"bot,{n % 300_000}\n" for n in range(1_000_000))
    assert (
        len(ingest_transactions(write_file(tmp_path / "a.csv", rows), partition_size="8MB", **LONG)["bot"]) == 300_000
    )


def test_line_and_transaction_limits_are_enforced(tmp_path, monkeypatch):
    with assert_refused("line 2: it is longer than the limit of 64 MB"):
        ingest_transactions(write_file(tmp_path / "a.dat", b"a b\n" + b"x" * (MAX_LINE_BYTES + 9)), layout="basket")
    monkeypatch.setattr(grouping, "MAX_TRANSACTION_ITEMS", 2)
    with assert_refused("'2' has more than the limit of 2 items"):
        ingest_transactions(write_file(tmp_path / "b.dat", "a b\na b c\n"), layout="basket")
