"""Converts between Arrow and NumPy, without copying where possible, and groups, filters and takes ragged arrays.

A ragged array is a pair `(offsets, values)`, as in a CSR matrix: row `i` is `values[offsets[i] : offsets[i + 1]]`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike

from bigtx.utils import _array_kernels
from bigtx.utils.jit import Array

TEXT = pa.large_string()


class StringBuffers(NamedTuple):
    """An Arrow string array as a kernel takes it."""

    offsets: Array  # int64 (n_strings + 1,)
    data: Array  # uint8 (n_bytes,), UTF-8


def combine_chunks(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return `column` as one array. Unlike Arrow's method, this does not copy a single chunk."""
    if isinstance(column, pa.Array):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def make_read_only(array: Array) -> Array:
    """Return a read-only view. numba compiles a kernel again for each combination of writable and read-only arrays."""
    view = array.view()
    view.flags.writeable = False
    return view


def wrap_buffer(buffer: pa.Buffer | bytes | None, dtype: type = np.uint8) -> Array:
    """Return a read-only array on `buffer`, without any trailing partial element."""
    buffer = buffer or b""
    return make_read_only(np.frombuffer(buffer, dtype, len(buffer) // np.dtype(dtype).itemsize))


def allocate_array(length: int, dtype: DTypeLike) -> Array:
    """Like `np.empty`, but from Arrow's pool, which reuses large blocks. A new block costs a page fault every 4 kB."""
    return np.frombuffer(pa.allocate_buffer(int(length) * np.dtype(dtype).itemsize), dtype)


def get_string_buffers(column: pa.Array | pa.ChunkedArray) -> StringBuffers:
    array = combine_chunks(column).cast(TEXT)
    _, offset_buffer, data_buffer = array.buffers()
    offsets = wrap_buffer(offset_buffer or bytes(8), np.int64)
    return StringBuffers(offsets[array.offset : array.offset + len(array) + 1], wrap_buffer(data_buffer))


def to_numpy(column: pa.Array | pa.ChunkedArray, dtype: type | None = None) -> Array:
    """Return a writable copy of `column`."""
    return np.array(combine_chunks(column).to_numpy(zero_copy_only=False), dtype)


def make_list_array(offsets: Array, values: pa.Array | Array) -> pa.Array:
    return pa.LargeListArray.from_arrays(pa.array(offsets, pa.int64()), values)


def flatten_lists(column: pa.Array | pa.ChunkedArray) -> tuple[Array, pa.Array]:
    """Return a list column as a ragged array whose offsets start at 0. A null list is an empty row."""
    array = combine_chunks(column)
    if len(array) and pa.types.is_large_list(array.type) and not array.null_count:
        offsets = array.offsets.to_numpy()
        return offsets - offsets[0], array.flatten()
    return compute_offsets(to_numpy(array.value_lengths().fill_null(0))), array.flatten()


def compute_offsets(lengths: Array | Sequence[int]) -> Array:
    """Return the int64 offsets of rows of these `lengths`."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def expand_row_indices(offsets: Array) -> Array:
    """Return the row index of each value of a ragged array."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def sum_rows(offsets: Array, values: Array) -> Array:
    """Return the exact int64 sum of each row of a ragged array of integers."""
    return np.diff(compute_offsets(values)[offsets])


def sum_positive_values(offsets: Array, values: Array) -> Array:
    """Like `sum_rows`, without the negative values."""
    return sum_rows(offsets, np.maximum(values, 0))


def pack_keys(major: Array, minor: Array) -> Array:
    """Pack pairs of 32-bit integers into int64 keys of the same order. A key is negative if either part is."""
    return np.asarray(major.astype(np.int64, copy=False) << 32 | minor)


def is_in(strings: pa.Array | pa.ChunkedArray, candidates: pa.Array) -> Array:
    return to_numpy(pc.is_in(strings.cast(TEXT), candidates), bool)


def concatenate_unique(string_arrays: list[pa.Array]) -> pa.Array:
    return pa.chunked_array(string_arrays, TEXT).unique()


def sort_by_key(keys: Array, key_count: int = 0) -> tuple[Array, Array]:
    """Counting sort: return the stable argsort of `keys`, and the offsets of at least `key_count` runs."""
    if len(keys) and keys.min() < 0:
        raise ValueError(f"keys must not be negative, but the minimum is {keys.min()}.")
    if len(keys):
        key_count = max(key_count, int(keys.max()) + 1)
    offsets = compute_offsets(count_by_key(keys, key_count))
    order = allocate_array(len(keys), np.int32)
    _array_kernels.fill_sort_order(make_read_only(keys), offsets.copy(), order)
    return order, offsets


def count_by_key(keys: Array, key_count: int) -> Array:
    """Like `np.bincount` for keys below `key_count`, but as int32 and without copying `keys`."""
    counts = np.zeros(key_count, np.int32)
    _array_kernels.count_keys(make_read_only(keys), counts)
    return counts


def sum_by_key(keys: Array, values: Array, key_count: int) -> Array:
    """Return the exact int64 sum of the integer `values` of each key below `key_count`."""
    sums = np.zeros(key_count, np.int64)
    np.add.at(sums, keys, values.astype(np.int64, copy=False))
    return sums


def encode_integers(values: Array) -> tuple[Array, Array]:
    """Like `np.unique_inverse` for non-negative `values`: return the int64 unique values and int32 inverse indices.

    It sorts each value with its index in the low bits, which is faster than an argsort.
    """
    index_bits = len(values).bit_length()
    if int(values.max(initial=0)).bit_length() + index_bits > 63:
        unique_values, codes = np.unique_inverse(values)
        return unique_values.astype(np.int64), codes.astype(np.int32)
    packed = allocate_array(len(values), np.int64)
    codes = allocate_array(len(values), np.int32)
    _array_kernels.pack_indices(make_read_only(values), index_bits, packed)
    packed.sort()
    unique_count = _array_kernels.encode_sorted_integers(packed, index_bits, codes)
    return packed[:unique_count], codes


def filter_offsets(offsets: Array, mask: Array) -> Array:
    """Return the offsets of a ragged array that keeps only the values where `mask` is true."""
    filtered_offsets = np.empty(len(offsets), np.int64)
    _array_kernels.count_masked(make_read_only(offsets), make_read_only(mask), filtered_offsets)
    return filtered_offsets


def filter_entries(offsets: Array, values: Array, mask: Array) -> tuple[Array, Array]:
    """Return the ragged array that keeps only the values where `mask` is true."""
    filtered_values = np.empty(np.count_nonzero(mask) + 1, values.dtype)
    _array_kernels.copy_masked(make_read_only(values), mask, filtered_values)
    return filter_offsets(offsets, mask), filtered_values[:-1]


def take_rows(offsets: Array, values: Array, rows: Array) -> tuple[Array, Array]:
    """Return the ragged array of these `rows`, in their order."""
    offsets = make_read_only(offsets)
    rows = make_read_only(rows.astype(np.int64, copy=False))
    taken_offsets = np.zeros(len(rows) + 1, np.int64)
    _array_kernels.measure_rows(offsets, rows, taken_offsets)
    taken_values = allocate_array(taken_offsets[-1], values.dtype)
    _array_kernels.copy_rows(offsets, make_read_only(values), rows, taken_offsets, taken_values)
    return taken_offsets, taken_values


def take_strings(column: pa.Array, rows: Array) -> pa.Array:
    """Like Arrow's `take`, which is slower where `rows` are far apart."""
    return _make_string_array(*take_rows(*get_string_buffers(column), rows))


def take_string_lists(column: pa.Array | pa.ChunkedArray, rows: Array) -> pa.Array:
    """Like Arrow's `take`, which copies one string at a time rather than one list."""
    offsets, strings = flatten_lists(column)
    if len(strings) == len(offsets) - 1 and (offsets[1:] > offsets[:-1]).all():  # one string in each list
        return make_list_array(np.arange(len(rows) + 1), take_strings(strings, rows))
    string_offsets, data = get_string_buffers(strings)
    taken_offsets, string_lengths = take_rows(offsets, np.diff(string_offsets), rows)
    _, taken_data = take_rows(string_offsets[offsets], data, rows)
    return make_list_array(taken_offsets, _make_string_array(compute_offsets(string_lengths), taken_data))


def take_batch_rows(batch: pa.RecordBatch | pa.Table, rows: Array) -> pa.RecordBatch:
    """Like Arrow's `take`, with the faster functions for string columns."""
    return pa.record_batch(
        [_take_column(combine_chunks(column), rows) for column in batch.columns], schema=batch.schema
    )


def _take_column(column: pa.Array, rows: Array) -> pa.Array:
    if column.type == TEXT and not column.null_count:
        return take_strings(column, rows)
    if column.type == pa.large_list(TEXT) and not column.null_count:
        return take_string_lists(column, rows)
    return column.take(rows)


def _make_string_array(offsets: Array, data: Array) -> pa.Array:
    return pa.Array.from_buffers(TEXT, len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)])
