"""A subset of a store's items, indexed from 0 in the order of their codes.

It is a bit vector with a rank index, and has no item strings, so it is small enough to send to every worker.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bigtx.execution.executor import Executor, Future
from bigtx.store.store import Store
from bigtx.utils.arrays import compute_offsets, filter_entries
from bigtx.utils.jit import Array, uint64

type Selection = tuple[Array, Array]  # ascending rows of a dictionary bucket, and a value for each


class Vocabulary(NamedTuple):
    bits: Array  # uint64 (n_words,), with a bit for each of the store's codes
    ranks: Array  # int32 (n_words + 1,), the number of set bits before each word
    values: Array  # (n_items,), one for each selected item, such as its count

    def remap_entries(self, offsets: Array, codes: Array) -> tuple[Array, Array, Array]:
        """Return the offsets and the item indices of the entries in the vocabulary, and a mask of those entries."""
        mask = (self.bits.view(np.uint8).take(codes >> 3) >> (codes & 7).astype(np.uint8) & 1).view(bool)
        offsets, codes = filter_entries(offsets, codes, mask)
        bits_up_to_code = self.bits.take(codes >> 6) << (~codes & 63).astype(uint64)
        return offsets, self.ranks.take(codes >> 6) + np.bitwise_count(bits_up_to_code) - 1, mask

    def list_codes(self) -> Array:
        return np.flatnonzero(np.unpackbits(self.bits.view(np.uint8), bitorder="little"))

    def count_codes_below(self, codes: Array) -> Array:
        """Return the number of selected codes that are less than each of `codes`."""
        mask = (uint64(1) << (codes & 63).astype(uint64)) - uint64(1)
        return np.asarray(self.ranks[codes >> 6] + np.bitwise_count(self.bits[codes >> 6] & mask), np.int64)

    def find_codes(self, indices: Array) -> Array:
        """Return the codes of the items at `indices`, by binary search rather than by listing all codes."""
        codes = 64 * (np.searchsorted(self.ranks, indices, "right") - 1)
        for step in (32, 16, 8, 4, 2, 1):
            codes += step * (self.count_codes_below(codes + step) <= indices)
        return codes

    def filter_items(self, mask: Array) -> Vocabulary:
        code_bounds = np.array([0, 64 * len(self.bits) - 1])
        return _merge_selections([(self.list_codes()[mask], self.values[mask])], code_bounds)

    def read_texts(self, store: Store) -> pa.ChunkedArray:
        return pa.concat_tables(self.read_bucket(store, bucket, "item") for bucket in store.buckets)["item"]

    def read_bucket(self, store: Store, bucket: int, *columns: str) -> pa.Table:
        """Read the selected rows of one bucket of the dictionary."""
        return store.read_bucket(bucket, *columns).filter(self.get_bucket_mask(store, bucket))

    def get_bucket_mask(self, store: Store, bucket: int) -> Array:
        """Return whether each row of one bucket of the dictionary is selected."""
        start, end = store.code_bounds[bucket : bucket + 2]
        bits = np.unpackbits(self.bits[start >> 6 : (end >> 6) + 1].view(np.uint8), bitorder="little")
        return bits[start & 63 :][: end - start].view(bool)


def make_vocabulary(codes: Array, item_count: int) -> Vocabulary:
    """Return the vocabulary of ascending `codes` below `item_count`. Its values are the item indices."""
    return _merge_selections([(codes, np.arange(len(codes)))], np.array([0, item_count]))


def select_vocabulary(executor: Executor, code_bounds: Array, select: Callable[[int], Selection]) -> Future[Vocabulary]:
    """Build a vocabulary from one `select(bucket)` task for each bucket of the dictionary."""
    return executor.submit(_merge_selections, executor.map(select, range(len(code_bounds) - 1)), code_bounds)


def select_items_by_count(
    executor: Executor, store: Store, min_count: int, max_count: float = np.inf
) -> Future[Vocabulary]:
    """Select the items with counts from `min_count` to `max_count`, inclusive. The values are their counts."""
    select = partial(_select_by_count, store=store, min_count=min_count, max_count=max_count)
    return select_vocabulary(executor, store.code_bounds, select)


def _select_by_count(bucket: int, store: Store, min_count: int, max_count: float) -> Selection:
    counts = store.read_item_counts(bucket)
    rows = np.flatnonzero((counts >= min_count) & (counts <= max_count)).astype(np.int32)
    return rows, counts[rows]


def _merge_selections(selections: list[Selection], code_bounds: Array) -> Vocabulary:
    bits = np.zeros(code_bounds[-1] // 64 + 1, uint64)
    for (rows, _), first_code in zip(selections, code_bounds[:-1], strict=True):
        codes = rows + first_code
        np.bitwise_or.at(bits, codes >> 6, uint64(1) << (codes & 63).astype(uint64))
    ranks = compute_offsets(np.bitwise_count(bits)).astype(np.int32)
    return Vocabulary(bits, ranks, np.concatenate([values for _, values in selections]))
