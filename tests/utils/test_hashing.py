import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bigtx.utils._string_kernels import encode_sorted_strings, pack_hashes
from bigtx.utils.arrays import TEXT, get_string_buffers
from bigtx.utils.hashing import StringLookup, encode_strings, hash_strings

pytestmark = pytest.mark.kernels


@given(st.lists(st.text("abé", max_size=20)))
def test_dictionary_is_sorted_by_hash_and_bytes(values):
    column = pa.array(values, TEXT)
    pairs = set(zip(hash_strings(column).tolist(), map(str.encode, values), strict=True))
    expected = [text.decode() for _, text in sorted(pairs)]
    codes, first_rows, _ = encode_strings(column)
    assert [values[row] for row in first_rows] == expected
    assert [expected[code] for code in codes] == values


@given(st.lists(st.text("ab", max_size=18), min_size=1), st.sampled_from([0, 1, 2**40]))
def test_hash_collisions_do_not_merge_strings(values, hash_step):
    """Strings of one length get the same hash. With an outlier among the hashes, their packed bits collide too."""
    hashes = np.array([*(len(value) * hash_step for value in values), 2**64 - 1], np.uint64)
    values = [*values, "c" * 30]
    row_bits = len(values).bit_length()
    packed = np.empty(len(values), np.uint64)
    codes = np.empty(len(values), np.int32)
    first_rows = np.empty(len(values), np.int32)
    pack_hashes(hashes, row_bits, packed)
    strings = get_string_buffers(pa.array(values))
    code_count = encode_sorted_strings(strings, hashes, np.sort(packed), row_bits, codes, first_rows)
    expected = [text for _, text in sorted(set(zip(hashes.tolist(), values, strict=True)))]
    assert [values[row] for row in first_rows[:code_count]] == expected
    assert [expected[code] for code in codes] == values


@given(st.lists(st.text(min_size=1, max_size=4), unique=True, min_size=1), st.sets(st.integers(0, 9)))
def test_lookup_skips_erased_items(values, erased_rows):
    column = pa.array(values, TEXT)
    column = column.take(encode_strings(column).first_rows)
    dictionary = pa.array(["" if row in erased_rows else text for row, text in enumerate(column.to_pylist())])
    expected = [-1 if row in erased_rows else row for row in range(len(values))]
    assert StringLookup.from_dictionary(dictionary).find_rows(column).tolist() == expected
