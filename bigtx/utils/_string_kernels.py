"""Kernels that hash, compare and dictionary-encode the strings of an Arrow array.

Strings are encoded by sorting their hashes, which NumPy does with vector instructions, faster than a hash table fills.
Rows with equal hashes are still compared byte by byte, so a collision never merges two strings.
"""

from typing import Any

import numpy as np

from bigtx.utils.arrays import StringBuffers
from bigtx.utils.intrinsics import PREFETCH_DISTANCE, prefetch_row
from bigtx.utils.jit import Array, inline_kernel, kernel, uint64


@inline_kernel
def _load_word(data: Array, start: int) -> uint64:
    """Return eight bytes of `data`, uint8, as little-endian. With unsigned indices this compiles to one load."""
    word = uint64(0)
    for byte in range(8):
        word |= uint64(data[uint64(start) + uint64(byte)]) << uint64(8 * byte)
    return word


@inline_kernel
def _update_hash(state: uint64, word: uint64) -> uint64:
    state = (state ^ word) * uint64(0x9E3779B97F4A7C15)
    return state ^ (state >> uint64(32))


@kernel
def fill_hashes(strings: StringBuffers, hashes: Array) -> None:
    """Fill `hashes`, uint64 (n_strings,). Stores are ordered by this hash, so it is part of their format."""
    offsets, data = strings
    for row in range(len(hashes)):
        start, end = offsets[row], offsets[row + 1]
        state = _update_hash(uint64(0x243F6A8885A308D3), uint64(end - start))
        last_word = uint64(0)
        if end - start < 8:
            for index in range(start, end):
                last_word = last_word << uint64(8) | uint64(data[uint64(index)])
        else:
            while start + 8 < end:
                state = _update_hash(state, _load_word(data, start))
                start += 8
            last_word = _load_word(data, end - 8)
        hashes[row] = _update_hash(_update_hash(state, last_word), uint64(0))


@inline_kernel
def _is_same_string(strings: StringBuffers, left_row: int, right_row: int) -> bool:
    offsets, data = strings
    left, right = offsets[uint64(left_row)], offsets[uint64(right_row)]
    length = offsets[uint64(left_row + 1)] - left
    if length != offsets[uint64(right_row + 1)] - right:
        return False
    differences = uint64(0)
    if length < 8:
        for index in range(length):
            differences |= uint64(data[uint64(left + index)] ^ data[uint64(right + index)])
        return bool(differences == 0)
    for index in range(0, length - 8, 8):
        differences |= _load_word(data, left + index) ^ _load_word(data, right + index)
    differences |= _load_word(data, left + length - 8) ^ _load_word(data, right + length - 8)
    return bool(differences == 0)


@inline_kernel
def _is_ordered_before(strings: StringBuffers, hashes: Array, left_row: int, right_row: int) -> bool:
    """Compare two rows by (hash, bytes)."""
    if hashes[left_row] != hashes[right_row]:
        return bool(hashes[left_row] < hashes[right_row])
    offsets, data = strings
    left, right = offsets[left_row], offsets[right_row]
    left_length, right_length = offsets[left_row + 1] - left, offsets[right_row + 1] - right
    for index in range(min(left_length, right_length)):
        if data[left + index] != data[right + index]:
            return bool(data[left + index] < data[right + index])
    return bool(left_length < right_length)


@kernel
def mark_changes(strings: StringBuffers, is_changed: Array) -> None:
    """Set `is_changed`, bool (n_strings,), for the first row and each row whose string differs from the previous."""
    for row in range(len(is_changed)):
        if not is_changed[row] and (row == 0 or not _is_same_string(strings, row - 1, row)):
            is_changed[row] = True


@kernel
def has_possible_padding(strings: StringBuffers) -> bool:
    """Return whether any string starts or ends with ASCII whitespace, or with a non-ASCII character."""
    offsets, data = strings
    is_padded = False
    for row in range(len(offsets) - 1):
        start, end = offsets[row], offsets[row + 1]
        if start < end:
            first, last = data[uint64(start)], data[uint64(end - 1)]
            is_padded |= (first <= 32) | (first > 127) | (last <= 32) | (last > 127)
    return is_padded


@kernel
def find_strings(
    dictionary: StringBuffers, dictionary_hashes: Array, strings: StringBuffers, hashes: Array, indices: Array
) -> None:
    """Find each of `strings` in a `dictionary` that is sorted by hash.

    dictionary_hashes: uint64 (n_dictionary,). hashes: uint64 (n_strings,).
    indices: int64 (n_strings,); on input the first index with an equal hash, on output the match or -1.
    """
    for row in range(len(indices)):
        candidate = indices[row]
        start = strings.offsets[row]
        length = strings.offsets[row + 1] - start
        indices[row] = -1
        while indices[row] < 0 and candidate < len(dictionary_hashes) and dictionary_hashes[candidate] == hashes[row]:
            candidate_start = dictionary.offsets[candidate]
            is_equal = dictionary.offsets[candidate + 1] - candidate_start == length
            for byte in range(length if is_equal else 0):
                is_equal &= dictionary.data[uint64(candidate_start + byte)] == strings.data[uint64(start + byte)]
            indices[row] = candidate if is_equal else -1
            candidate += 1


@kernel
def pack_hashes(hashes: Array, row_bits: int, packed: Array) -> None:
    """Put each row's index in the low `row_bits`, below as much of its hash as fits, keeping the hashes' order.

    hashes: uint64 (n_strings,). packed: uint64 (n_strings,), output.
    """
    min_hash, max_hash = ~uint64(0), uint64(0)
    for value in hashes:
        min_hash, max_hash = min(min_hash, value), max(max_hash, value)
    shared_bits = 0  # the hashes of one bucket share their top bits, which need not be stored
    while shared_bits < row_bits and not (max_hash - min_hash) >> uint64(63 - shared_bits):
        shared_bits += 1
    for row in range(len(hashes)):
        packed[row] = (hashes[row] - min_hash) >> uint64(row_bits - shared_bits) << uint64(row_bits) | uint64(row)


@kernel
def encode_sorted_strings(
    strings: StringBuffers, hashes: Array, packed: Array, row_bits: int, codes: Array, first_rows: Array
) -> int:
    """Assign codes in order of (hash, bytes), and return the number of unique strings.

    hashes: uint64 (n_strings,). packed: uint64 (n_strings,), the sorted output of `pack_hashes`.
    codes: int32 (n_strings,), output, by row. first_rows: int32 (n_strings,), output, by code.

    A run of equal packed hashes nearly always has one string, and a run of one row needs no comparison.
    """
    row_mask = (uint64(1) << uint64(row_bits)) - uint64(1)
    unique_count = start = 0
    while start < len(packed):
        first_row = _unpack_row(packed[uint64(start)], row_mask)
        end = start
        is_one_string = True
        while end < len(packed) and packed[uint64(end)] ^ packed[uint64(start)] <= row_mask:
            _prefetch_strings(strings, packed, row_mask, end)
            row = _unpack_row(packed[uint64(end)], row_mask)
            codes[uint64(row)] = unique_count
            is_one_string &= row == first_row or _is_same_string(strings, first_row, row)
            end += 1
        if is_one_string:
            first_rows[uint64(unique_count)] = first_row
            unique_count += 1
        else:
            run = packed[start:end]
            unique_count = _encode_collisions(strings, hashes, run, row_mask, codes, first_rows, unique_count)
        start = end
    return unique_count


@inline_kernel
def _unpack_row(packed: uint64, row_mask: uint64) -> Any:
    return np.int64(packed & row_mask)


@inline_kernel
def _prefetch_strings(strings: StringBuffers, packed: Array, row_mask: uint64, index: int) -> None:
    """Prefetch the bytes of a later row, and the offset of a row after that, since the offset gives the address."""
    last = len(packed) - 1
    prefetch_row(strings.offsets, _unpack_row(packed[uint64(min(index + 2 * PREFETCH_DISTANCE, last))], row_mask))
    prefetch_row(strings.data, strings.offsets[packed[uint64(min(index + PREFETCH_DISTANCE, last))] & row_mask])


@inline_kernel
def _encode_collisions(
    strings: StringBuffers, hashes: Array, run: Array, row_mask: uint64, codes: Array, first_rows: Array, next_code: int
) -> int:
    """Encode the few different strings of a `run` of `packed` by selection sort, and return the next free code."""
    for element in run:
        codes[element & row_mask] = -1
    while True:
        min_row = -1
        for element in run:
            row = _unpack_row(element, row_mask)
            if codes[row] < 0 and (min_row < 0 or _is_ordered_before(strings, hashes, row, min_row)):
                min_row = row
        if min_row < 0:
            return next_code
        for element in run:
            if _is_same_string(strings, min_row, _unpack_row(element, row_mask)):
                codes[element & row_mask] = next_code
        first_rows[next_code] = min_row
        next_code += 1
