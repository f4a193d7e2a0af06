"""The kernels of `arrays.py`. An index is cast to uint64 so that numba emits no check for a negative one."""

from bigtx.utils.intrinsics import PREFETCH_DISTANCE, prefetch_row
from bigtx.utils.jit import Array, kernel, uint64


@kernel
def measure_rows(offsets: Array, rows: Array, taken_offsets: Array) -> None:
    """Compute the offsets of the selected rows.

    offsets: int64 (n_rows + 1,). rows: int64 (n_taken,). taken_offsets: int64 (n_taken + 1,), output, starting with 0.
    """
    for index in range(len(rows)):
        prefetch_row(offsets, rows[min(index + 2 * PREFETCH_DISTANCE, len(rows) - 1)])
        row = rows[index]
        taken_offsets[index + 1] = taken_offsets[index] + offsets[uint64(row + 1)] - offsets[uint64(row)]


@kernel
def copy_rows(offsets: Array, values: Array, rows: Array, taken_offsets: Array, taken_values: Array) -> None:
    """Copy the selected rows. A short row is copied as a fixed-length block if that fits, which avoids a branch.

    offsets: int64 (n_rows + 1,). values: any dtype (n_values,). rows: int64 (n_taken,).
    taken_offsets: int64 (n_taken + 1,). taken_values: the dtype of `values` (taken_offsets[-1],), output.
    """
    block_length = 32 if values.itemsize < 8 else 4
    for index in range(len(rows)):
        prefetch_row(offsets, rows[min(index + 2 * PREFETCH_DISTANCE, len(rows) - 1)])
        prefetch_row(values, offsets[uint64(rows[min(index + PREFETCH_DISTANCE, len(rows) - 1)])])
        source = offsets[uint64(rows[index])]
        target = taken_offsets[index]
        length = taken_offsets[index + 1] - target
        if (
            length <= block_length
            and source + block_length <= len(values)
            and target + block_length <= len(taken_values)
        ):
            for step in range(block_length):
                taken_values[uint64(target + step)] = values[uint64(source + step)]
        else:
            for step in range(length):
                taken_values[uint64(target + step)] = values[uint64(source + step)]


@kernel
def count_masked(offsets: Array, mask: Array, filtered_offsets: Array) -> None:
    """Count the true values of `mask` before each offset.

    offsets: int64 (n_rows + 1,). mask: bool (n_values,). filtered_offsets: int64 (n_rows + 1,), output.
    """
    count = start = 0
    for row in range(len(offsets)):
        for entry in range(start, offsets[row]):
            count += mask[uint64(entry)]
        filtered_offsets[row] = count
        start = offsets[row]


@kernel
def copy_masked(values: Array, mask: Array, filtered_values: Array) -> None:
    """Copy the values where `mask` is true. Every value is written, so the output needs one spare element.

    values: any dtype (n_values,). mask: bool (n_values,). filtered_values: (mask.sum() + 1,), output.
    """
    count = 0
    for entry in range(len(values)):
        filtered_values[uint64(count)] = values[entry]
        count += mask[entry]


@kernel
def count_keys(keys: Array, counts: Array) -> None:
    """Add 1 to `counts`, int32 (n_keys,), for each of `keys`, any integer dtype (n,)."""
    for key in keys:
        counts[uint64(key)] += 1


@kernel
def fill_sort_order(keys: Array, cursors: Array, order: Array) -> None:
    """Compute the permutation of a stable counting sort.

    keys: any integer dtype (n,). cursors: int64 (n_keys + 1,), each key's offset, overwritten.
    order: int32 (n,), output.
    """
    for index in range(len(keys)):
        order[cursors[keys[index]]] = index
        cursors[keys[index]] += 1


@kernel
def pack_indices(values: Array, index_bits: int, packed: Array) -> None:
    """Fill `packed`, int64 (n,), with each of `values`, any integer dtype (n,), above its index."""
    for index in range(len(values)):
        packed[index] = values[index] << index_bits | index


@kernel
def encode_sorted_integers(packed: Array, index_bits: int, codes: Array) -> int:
    """Dictionary-encode the sorted output of `pack_indices`, and return the number of unique values.

    packed: int64 (n,); afterwards it starts with the unique values. codes: int32 (n,), output, by original index.
    """
    unique_count = 0
    previous_value = -1
    for element in packed:
        value = element >> index_bits
        unique_count += value != previous_value
        packed[uint64(unique_count - 1)] = previous_value = value
        codes[uint64(element & ((1 << index_bits) - 1))] = unique_count - 1
    return unique_count
