"""The array kernels, against NumPy, Arrow or plain Python."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bigtx.utils.arrays import TEXT, compute_offsets, encode_integers, filter_entries, take_batch_rows

pytestmark = pytest.mark.kernels


@given(st.lists(st.lists(st.integers(0, 200), max_size=6), max_size=8))
def test_filter_entries_keeps_the_masked_values_of_each_row(rows):
    values = np.array([*row for row in rows], np.int32)
    offsets, values = filter_entries(compute_offsets(list(map(len, rows))), values, values % 2 == 0)
    expected = [[value for value in row if value % 2 == 0] for row in rows]
    assert [values[start:end].tolist() for start, end in pairwise(offsets)] == expected


@given(st.lists(st.integers(0, 20) | st.integers(0, 2**62), max_size=30))
def test_encode_integers_returns_unique_values_and_inverse(values):
    unique_values, codes = encode_integers(np.array(values, np.int64))
    assert unique_values.tolist() == sorted(set(values))
    assert unique_values[codes].tolist() == values


@given(st.lists(st.lists(st.text("aé", max_size=40), min_size=1, max_size=2) | st.just([]), min_size=1), st.data())
def test_take_batch_rows_equals_arrow_take(rows, data):
    table = pa.table({"list": pa.array(rows, pa.large_list(TEXT)), "text": pa.array(map("".join, rows), TEXT)})[1:]
    indices = np.array(data.draw(st.lists(st.integers(0, len(table) - 1))) if len(table) else [], np.int32)
    assert take_batch_rows(table, indices).to_pylist() == table.take(indices).to_pylist()
