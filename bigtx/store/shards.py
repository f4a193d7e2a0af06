"""A store's transactions in the workers' memory, as CSR matrices of consecutive rows, for iterative algorithms."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bigtx.errors import InputError
from bigtx.execution.executor import CompletedFuture, Executor, Future, SerialExecutor
from bigtx.store.store import Store, get_entries
from bigtx.store.vocabulary import Vocabulary
from bigtx.utils.arrays import compute_offsets, expand_row_indices, filter_entries, take_rows
from bigtx.utils.hashing import draw_uniform, hash_strings, mix_hashes
from bigtx.utils.jit import Array

type HashRange = tuple[float, float]  # half-open, within [0, 1)

FULL_RANGE = (0, 1)
MAX_TRANSACTIONS = 2**31 - 1  # row indices are int32

SINGLE_SHARD_ENTRIES = 400_000  # up to here, an iteration takes less time than scheduling its tasks
CLUSTER_SINGLE_TASK_ENTRIES = 1_000_000  # the same, with the round trips to a Dask scheduler
MAX_SHARD_ENTRIES = 2_500_000  # the allocator reuses arrays of this size, and a late worker finds shards to take
MEMORY_PER_ENTRY = 256  # in bytes, so that a task's copies of its shard take a small part of its memory
MIN_ELASTIC_THREADS = 8  # a smaller cluster gets shards for this many threads, as it may still be starting

BOT_MIN_LENGTH = 2000  # in items; a shop's largest wholesale customers stay below this
BOT_MEDIAN_RATIO = 50  # so that nothing is truncated where all transactions are long, as documents are
MIN_TRUNCATED_LENGTH = 20  # leaves a bot enough items to be assigned to a cluster


@dataclass(frozen=True)
class Shard:
    rows: Array  # int64 (n_rows,), the indices in the whole data
    keys: Array  # uint64 (n_rows,), hashes of the ids and the seed: the source of every order and random choice
    offsets: Array  # int64 (n_rows + 1,)
    items: Array  # int32 (n_entries,), indices into a vocabulary

    def __len__(self) -> int:
        return len(self.rows)

    def __sizeof__(self) -> int:
        return sum(array.nbytes for array in vars(self).values())

    @property
    def lengths(self) -> Array:
        return np.diff(self.offsets)

    def take_rows(self, indices: Array) -> Shard:
        return Shard(self.rows[indices], self.keys[indices], *take_rows(self.offsets, self.items, indices))

    def filter_entries(self, mask: Array) -> Shard:
        return Shard(self.rows, self.keys, *filter_entries(self.offsets, self.items, mask))

    def filter_items(self, item_mask: Array) -> Shard:
        """Keep the entries of the items in `item_mask`. The item indices do not change."""
        return self if item_mask.all() else self.filter_entries(item_mask[self.items])

    def renumber_items(self, item_mask: Array) -> Shard:
        """Keep the entries of the items in `item_mask`, and index those items consecutively from 0."""
        filtered = self.filter_items(item_mask)
        new_indices = np.cumsum(item_mask, dtype=np.int32) - 1
        return replace(filtered, items=new_indices[filtered.items])

    def sort_by_key(self) -> Shard:
        return self.take_rows(np.lexsort((self.rows, self.keys)))

    def apply_seed(self, seed: int) -> Shard:
        return replace(self, keys=mix_hashes(self.keys, seed))

    def select_hash_range(self, hash_range: HashRange, salt: int = 0) -> Shard:
        """Sample the transactions whose key, hashed with `salt` to [0, 1), is in `hash_range`."""
        if hash_range == FULL_RANGE:
            return self
        hashes = draw_uniform(self.keys, salt)
        return self.take_rows(np.flatnonzero((hashes >= hash_range[0]) & (hashes < hash_range[1])))


def concatenate_shards(shards: Sequence[Shard]) -> Shard:
    if len(shards) == 1:
        return shards[0]
    return Shard(
        np.concatenate([shard.rows for shard in shards]),
        np.concatenate([shard.keys for shard in shards]),
        compute_offsets(np.concatenate([shard.lengths for shard in shards])),
        np.concatenate([shard.items for shard in shards]),
    )


@dataclass(frozen=True)
class ShardedData:
    """A driver's handle to all shards. It holds futures, so it cannot be an argument of a task."""

    shards: list[Future[Shard]]
    item_counts: Future[Array]  # these and `entry_count` are upper bounds once items have been filtered
    transaction_count: int
    entry_count: int

    @classmethod
    def from_shard(cls, shard: Shard, item_count: int = 0) -> Self:
        """Wrap a shard that is in this process, with its rows indexed from 0."""
        shard = replace(shard, rows=np.arange(len(shard)))
        item_counts = np.bincount(shard.items, minlength=item_count)
        return cls([CompletedFuture(shard)], CompletedFuture(item_counts), len(shard), len(shard.items))

    def filter_items(self, executor: Executor, item_mask: Future[Array]) -> Self:
        return replace(self, shards=executor.map(Shard.filter_items, self.shards, item_mask=item_mask))

    def apply_seed(self, executor: Executor, seed: int) -> Self:
        return replace(self, shards=executor.map(Shard.apply_seed, self.shards, seed=seed))

    def should_use_single_task(self, executor: Executor) -> bool:
        """Return whether distributing the iterations of an algorithm would take longer than the iterations do."""
        return self.entry_count <= (CLUSTER_SINGLE_TASK_ENTRIES if executor.client else SINGLE_SHARD_ENTRIES)

    def run_driver[T](self, executor: Executor, driver: Callable[..., T], *args: Any) -> T:
        """Run `driver(executor, data, *args)`: in a single task if the data is small, and otherwise from here."""
        if self.should_use_single_task(executor):
            return self.submit_driver(executor, driver, *args).result()
        return driver(executor, self, *args)

    def submit_driver[T](self, executor: Executor, driver: Callable[..., T], *args: Any) -> Future[T]:
        """Start `driver(SerialExecutor(), data, *args)` as one task. A future in `args` reaches it as its result."""
        return executor.submit(_run_driver_serially, driver, self.shards, self.item_counts, self.entry_count, *args)


def _run_driver_serially[T](
    driver: Callable[..., T], shards: list[Shard], item_counts: Array, entry_count: int, *args: Any
) -> T:
    transaction_count = sum(map(len, shards))
    data = ShardedData(list(map(CompletedFuture, shards)), CompletedFuture(item_counts), transaction_count, entry_count)
    return driver(SerialExecutor(), data, *args)


# Loading


def load_shards(executor: Executor, store: Store, vocabulary: Future[Vocabulary], entry_count: int) -> ShardedData:
    """Load the `entry_count` entries of the items in `vocabulary`, whose values are counts. The keys have no seed."""
    if store.transaction_count > MAX_TRANSACTIONS:
        raise InputError(
            f"The input has {store.transaction_count:,} transactions, and at most {MAX_TRANSACTIONS:,} can be "
            "clustered at once. Cluster a `sample` of them, and then `assign` them all."
        )
    shard_count = min(_choose_shard_count(executor, entry_count), store.transaction_count)
    bounds = np.linspace(0, store.transaction_count, shard_count + 1).astype(int).tolist()
    shards = executor.map(_load_shard, bounds[:-1], bounds[1:], vocabulary=vocabulary, store=store)
    return ShardedData(shards, executor.submit(_get_item_counts, vocabulary), store.transaction_count, entry_count)


def _choose_shard_count(executor: Executor, entry_count: int) -> int:
    if entry_count <= SINGLE_SHARD_ENTRIES:
        return 1
    max_entries = min(MAX_SHARD_ENTRIES, executor.memory_limit / executor.threads_per_worker / MEMORY_PER_ENTRY)
    thread_count = max(executor.thread_count, MIN_ELASTIC_THREADS) if executor.is_elastic else executor.thread_count
    shards_per_thread = math.ceil(entry_count / max_entries / thread_count)
    return shards_per_thread * min(thread_count, 4 * entry_count // SINGLE_SHARD_ENTRIES)


def _load_shard(start: int, end: int, vocabulary: Vocabulary, store: Store) -> Shard:
    parts = []
    bounds = store.row_bounds
    for partition in np.flatnonzero((bounds[:-1] < end) & (bounds[1:] > start)).tolist():
        first_row = bounds[partition]
        rows = np.arange(max(start, first_row), min(end, bounds[partition + 1]))
        table = store.read_partition(partition, "id", "items").slice(max(start - first_row, 0), len(rows))
        offsets, items, _ = vocabulary.remap_entries(*get_entries(table))
        parts.append(Shard(rows, hash_strings(table["id"]), offsets, items))
    return concatenate_shards(parts)


def _get_item_counts(vocabulary: Vocabulary) -> Array:
    return vocabulary.values


# Truncating bots


def truncate_bots(
    executor: Executor, vocabulary: Future[Vocabulary], data: ShardedData, min_count: int
) -> tuple[Future[Vocabulary], ShardedData, int]:
    """Truncate extremely long transactions to the median length, and drop the items that fall below `min_count`.

    Return the new vocabulary and data, and the number of truncated transactions. A crawler's tens of thousands of items
    would outweigh all other members of its cluster, and make the items of a single person look shared. A truncated bot
    still gets a cluster, with the weight of any other transaction.
    """
    histograms = executor.gather(executor.map(_count_lengths, data.shards))
    lengths, frequencies = map(np.concatenate, zip(*histograms, strict=True))
    median = int(np.quantile(lengths, 0.5, weights=frequencies, method="inverted_cdf")) if len(lengths) else 0
    max_length = max(BOT_MIN_LENGTH, BOT_MEDIAN_RATIO * median)
    bot_count = int(frequencies[lengths > max_length].sum())
    if not bot_count:
        return vocabulary, data, 0

    limits = {"max_length": max_length, "truncated_length": max(MIN_TRUNCATED_LENGTH, median)}
    excess_items = executor.map(_extract_excess_items, data.shards, **limits)
    item_counts = executor.submit(_subtract_items, data.item_counts, excess_items, min_count)
    entry_count = int(executor.submit(np.sum, item_counts).result())
    if not entry_count:  # all shared items are shared through bots
        return vocabulary, data, 0

    item_mask = executor.submit(np.greater, item_counts, 0)
    shards = executor.map(_truncate_shard, data.shards, item_mask=item_mask, **limits)
    data = ShardedData(shards, executor.submit(np.extract, item_mask, item_counts), data.transaction_count, entry_count)
    return executor.submit(Vocabulary.filter_items, vocabulary, item_mask), data, bot_count


def _count_lengths(shard: Shard) -> tuple[Array, Array]:
    """Return the distinct positive lengths, and the number of transactions of each."""
    return np.unique(shard.lengths[shard.lengths > 0], return_counts=True)


def _mark_excess_entries(shard: Shard, max_length: int, truncated_length: int) -> Array:
    """Items are in hash order, so the first `truncated_length` of a transaction are a uniform sample."""
    rows = expand_row_indices(shard.offsets)
    positions = np.arange(len(rows)) - shard.offsets[rows]
    return np.asarray((shard.lengths > max_length)[rows] & (positions >= truncated_length))


def _extract_excess_items(shard: Shard, max_length: int, truncated_length: int) -> Array:
    return np.asarray(shard.items[_mark_excess_entries(shard, max_length, truncated_length)])


def _subtract_items(item_counts: Array, removed_items: list[Array], min_count: int) -> Array:
    """Return each item's remaining count, or 0 if that is below `min_count`."""
    remaining_counts = item_counts - np.bincount(np.concatenate(removed_items), minlength=len(item_counts))
    return np.where(remaining_counts >= min_count, remaining_counts, 0).astype(item_counts.dtype)


def _truncate_shard(shard: Shard, max_length: int, truncated_length: int, item_mask: Array) -> Shard:
    return shard.filter_entries(~_mark_excess_entries(shard, max_length, truncated_length)).renumber_items(item_mask)
