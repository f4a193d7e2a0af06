"""Hashes route and order values. They never stand for a value: strings with equal hashes are still compared."""

from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from bigtx.utils._string_kernels import encode_sorted_strings, fill_hashes, find_strings, pack_hashes
from bigtx.utils.arrays import StringBuffers, allocate_array, get_string_buffers
from bigtx.utils.jit import Array, uint64


class DictionaryEncoding(NamedTuple):
    codes: Array  # int32 (n_rows,)
    first_rows: Array  # int32 (n_codes,), the first row with each code
    hashes: Array  # uint64 (n_codes,), ascending


def hash_strings(column: pa.Array | pa.ChunkedArray) -> Array:
    hashes = allocate_array(len(column), uint64)
    fill_hashes(get_string_buffers(column), hashes)
    return hashes


def encode_strings(column: pa.Array) -> DictionaryEncoding:
    """Dictionary-encode `column`. The codes depend on the set of strings alone, not on the order of the rows."""
    hashes = hash_strings(column)
    row_count = len(column)
    row_bits = row_count.bit_length()
    packed = allocate_array(row_count, uint64)
    pack_hashes(hashes, row_bits, packed)
    packed.sort()
    codes = allocate_array(row_count, np.int32)
    first_rows = allocate_array(row_count, np.int32)
    code_count = encode_sorted_strings(get_string_buffers(column), hashes, packed, row_bits, codes, first_rows)
    return DictionaryEncoding(codes, first_rows[:code_count], hashes.take(first_rows[:code_count]))


class StringLookup(NamedTuple):
    """Finds strings in a dictionary that is sorted by hash, as those of stores and models are."""

    strings: StringBuffers
    hashes: Array

    @classmethod
    def from_dictionary(cls, dictionary: pa.Array | pa.ChunkedArray) -> Self:
        strings = get_string_buffers(dictionary)
        hashes = hash_strings(dictionary)
        is_erased = strings.offsets[1:] == strings.offsets[:-1]
        if is_erased.any():  # an erased item is an empty string; clip its hash to its neighbours', to keep the order
            lower_bounds = np.maximum.accumulate(np.where(is_erased, uint64(0), hashes))
            upper_bounds = np.minimum.accumulate(np.where(is_erased, ~uint64(0), hashes)[::-1])[::-1]
            hashes = np.clip(hashes, lower_bounds, upper_bounds)
        return cls(strings, hashes)

    def find_rows(self, column: pa.Array | pa.ChunkedArray) -> Array:
        """Return the dictionary row of each string of `column`, or -1."""
        hashes = hash_strings(column)
        rows = np.searchsorted(self.hashes, hashes)
        find_strings(self.strings, self.hashes, get_string_buffers(column), hashes, rows)
        return rows


def assign_buckets(hashes: Array, bucket_count: int) -> Array:
    """Return each hash's bucket. Buckets are equal ranges, so sorted hashes have ascending buckets."""
    return (((hashes >> uint64(32)) * uint64(bucket_count)) >> uint64(32)).astype(np.int32)


def find_bucket_bounds(hashes: Array, bucket_count: int, first: int = 0, count: int | None = None) -> Array:
    """Return the offsets of the buckets in sorted `hashes`: of all, or of `count` buckets from `first`."""
    buckets = np.arange(first, first + (count or bucket_count) + 1, dtype=uint64)
    min_prefixes = ((buckets << uint64(32)) + uint64(bucket_count - 1)) // uint64(bucket_count)
    return np.where(buckets < bucket_count, np.searchsorted(hashes, min_prefixes << uint64(32)), len(hashes))


def mix_hashes(keys: Array, salt: int) -> Array:
    """Return independent random bits for each uint64 key and `salt` (the SplitMix64 finalizer)."""
    mixed = keys + uint64((salt + 1) * 0x9E3779B97F4A7C15 % 2**64)
    mixed = (mixed ^ (mixed >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> uint64(27))) * uint64(0x94D049BB133111EB)
    return np.asarray(mixed ^ (mixed >> uint64(31)))


def draw_uniform(keys: Array, salt: int) -> Array:
    """Return a float64 in [0, 1) for each uint64 key, which depends only on the key and `salt`."""
    return np.asarray((mix_hashes(keys, salt) >> uint64(11)) * 2.0**-53)
