"""Loads a store into the workers for CLOPE and consolidation, after checking that they have enough memory."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from bigtx.cluster.cleansing import CleansingFit, fit_cleansing
from bigtx.cluster.clope.index import INITIAL_CLUSTER_CAPACITY
from bigtx.cluster.validation import Sample, draw_sample
from bigtx.execution import memory
from bigtx.execution.context import Context
from bigtx.execution.executor import Executor, Future
from bigtx.options.methods import CleansedClopeOptions
from bigtx.store.shards import ShardedData, load_shards, truncate_bots
from bigtx.store.store import Store
from bigtx.store.vocabulary import Vocabulary, select_items_by_count
from bigtx.utils.arrays import TEXT, combine_chunks, to_numpy
from bigtx.utils.jit import Array


class DataSize(NamedTuple):
    """The counts that determine a worker's memory, or the bytes for each. Workers divide only the entries."""

    transactions: int
    items: int
    postings: int  # an upper bound for CLOPE's index
    entries: int


# These are fitted to the peak memory of runs on search logs of 3,000 to 6,500,000 users. They are about 10% below the
# peaks, so that a worker with enough memory is not rejected.
CONSOLIDATION_BYTES = DataSize(transactions=16, items=60, postings=0, entries=20)
FULL_INDEX_BYTES = DataSize(transactions=16, items=85, postings=13, entries=12)


@dataclass(frozen=True)
class Corpus:
    """A store in the workers' memory. `data` has every item that reaches `min_count`; CLOPE sees the usable ones."""

    store: Store
    vocabulary: Future[Vocabulary]
    data: ShardedData
    unseeded_data: ShardedData  # the same transactions, with keys that do not depend on the seed
    is_usable: Future[Array]  # for each item, whether its count is in `count_range`
    count_range: tuple[int, int]
    cleansing: CleansingFit | None
    truncated_count: int = 0  # transactions that were truncated as bots

    @property
    def left_out(self) -> dict[str, int]:
        dropped_items = self.cleansing.left_out if self.cleansing else {}
        return dropped_items | {"long_transactions_cut": self.truncated_count}

    def truncate_bots(self, context: Context, min_count: int) -> Corpus:
        """Truncate the transactions of bots, and drop the items that then fall below `min_count`."""
        vocabulary, unseeded_data, bot_count = truncate_bots(
            context.executor, self.vocabulary, self.unseeded_data, min_count
        )
        if not bot_count:
            return self
        return _build_corpus(
            context, self.store, vocabulary, unseeded_data, self.count_range, self.cleansing, bot_count
        )

    def draw_sample(self, executor: Executor, fraction: float, seeded: bool = True) -> Future[Sample]:
        item_columns = executor.submit(_get_item_columns, self.vocabulary, self.store)
        return draw_sample(
            executor, self.data if seeded else self.unseeded_data, self.is_usable, item_columns, fraction
        )


def load_cleansed_corpus(
    context: Context, store: Store, options: CleansedClopeOptions, needs_full_index: bool = False
) -> Corpus:
    """Load `store`, with cleansing unless `options` turn it off."""
    needs_full_index = needs_full_index or options.sequential
    with context.time_stage("cleanse"):
        if not options.cleanse:
            return load_corpus(context, store, needs_full_index=needs_full_index)
        cleansing = fit_cleansing(context.executor, store, options)
        return load_corpus(context, store, options.min_count, cleansing, needs_full_index)


def load_corpus(
    context: Context,
    store: Store,
    min_count: int = 1,
    cleansing: CleansingFit | None = None,
    needs_full_index: bool = False,
) -> Corpus:
    """Load the items that are in at least `min_count` transactions. `cleansing` must have the same `min_count`.

    Raise TooLittleMemoryError if the workers are too small. `needs_full_index` means that CLOPE will take no sample.
    """
    executor = context.executor
    vocabulary = select_items_by_count(executor, store, min_count)
    size = executor.submit(_measure_data, vocabulary, store.transaction_count).result()
    _check_memory(executor, size, needs_full_index)
    unseeded_data = load_shards(executor, store, vocabulary, size.entries)
    count_range = cleansing.count_range if cleansing else (min_count, store.transaction_count)
    return _build_corpus(context, store, vocabulary, unseeded_data, count_range, cleansing)


def _build_corpus(
    context: Context,
    store: Store,
    vocabulary: Future[Vocabulary],
    unseeded_data: ShardedData,
    count_range: tuple[int, int],
    cleansing: CleansingFit | None,
    truncated_count: int = 0,
) -> Corpus:
    data = unseeded_data.apply_seed(context.executor, context.seed)
    is_usable = context.executor.submit(is_in_range, data.item_counts, count_range)
    return Corpus(store, vocabulary, data, unseeded_data, is_usable, count_range, cleansing, truncated_count)


def is_in_range(item_counts: Array, count_range: tuple[int, int]) -> Array:
    """Return a mask of the counts within `count_range`, which includes both ends."""
    return (item_counts >= count_range[0]) & (item_counts <= count_range[1])


def _get_item_columns(vocabulary: Vocabulary, store: Store) -> Array:
    """Return the table column of each item, numbered by first occurrence. All are 0 if `store` is not a table."""
    if not store.columns:
        return np.zeros(len(vocabulary.values), np.int32)
    column_names = pc.list_element(pc.split_pattern(vocabulary.read_texts(store), "=", max_splits=1), 0).cast(TEXT)
    return to_numpy(combine_chunks(column_names).dictionary_encode().indices)


def _measure_data(vocabulary: Vocabulary, transaction_count: int) -> DataSize:
    item_counts = vocabulary.values
    posting_count = int(np.minimum(item_counts, INITIAL_CLUSTER_CAPACITY).sum())
    return DataSize(transaction_count, len(item_counts), posting_count, int(item_counts.sum()))


def _check_memory(executor: Executor, size: DataSize, needs_full_index: bool) -> None:
    """Raise TooLittleMemoryError if a worker is too small for consolidation, or for an index of all the data."""
    # On a cluster that can grow, the entries may end up divided among any number of workers.
    worker_size = size._replace(entries=0 if executor.is_elastic else size.entries // executor.worker_count)
    if needs_full_index:
        required_bytes = np.dot(worker_size, FULL_INDEX_BYTES)
        advice = "raise --min-count, or use run, where CLOPE takes a sample"
    else:
        required_bytes = np.dot(worker_size, CONSOLIDATION_BYTES)
        advice = "raise --min-count, or use more workers"
    memory.require_memory(int(required_bytes), executor.memory_limit, executor.threads_per_worker, advice)
