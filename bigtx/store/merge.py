"""Merges batches into one store by a range-partitioned join, so no text is shuffled.

Every batch has its dictionary sorted by the hash of the item, and its transactions by the hash of the id. A task can
therefore read one hash range directly from every batch.

1. Each bucket merges its range of the dictionaries, and records the new index of each batch's items.
2. Each partition merges its range of the transactions, and maps their codes to those of the union.
3. Each bucket writes its item counts, less the entries that a transaction had in more than one batch.

For step 2, an item's *key* is its code in its batch plus the item counts of all earlier batches. If the table from key
to code fits in a task, it is broadcast. Otherwise each partition requests just its own keys from the buckets.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bigtx.errors import InputError, redact_urls
from bigtx.execution.executor import Executor, Future
from bigtx.execution.progress import logger
from bigtx.execution.shuffle import (
    ShuffleFile,
    ShuffleInput,
    read_shuffle_file,
    remove_shuffle_files,
    shuffle_partitions,
    write_shuffle_file,
)
from bigtx.io.encoding import BY_SEPARATOR, MAX_BY_VALUES
from bigtx.io.numbers import check_range
from bigtx.io.reader import BYTES_PER_ENTRY
from bigtx.io.rows import quote_value
from bigtx.store.batch import read_distinct_values, sum_left_out
from bigtx.store.build import GROUPING_COPIES, MIXED_INPUTS_MESSAGE, OVERSIZED_KEY, choose_partition_count
from bigtx.store.encoding import PartitionStatistics, check_item_count, make_store, read_codes
from bigtx.store.grouping import convert_to_records, mark_oversized, merge_records
from bigtx.store.manifest import Manifest
from bigtx.store.persons import scale_utilities
from bigtx.store.rewrite import PartitionTables, edit_batch, split_codes_by_bucket
from bigtx.store.store import MAX_ROW_GROUPS, Layout, Store, copy_schema, get_entries, replace_items
from bigtx.utils import filesystem
from bigtx.utils.arrays import (
    allocate_array,
    combine_chunks,
    compute_offsets,
    encode_integers,
    make_list_array,
    sum_by_key,
    take_rows,
    take_strings,
    to_numpy,
)
from bigtx.utils.hashing import encode_strings
from bigtx.utils.jit import Array

MAX_READ_AMPLIFICATION = 4  # with no more tasks than this, each of them may read a whole batch
CODE_BYTES = 4

type _BatchTables = list[tuple[int, pa.Table]]  # transactions, with the index of their batch
type _Loader = Callable[[], _BatchTables]


class OpenedStore(NamedTuple):
    store: Store
    left_out: dict[str, int]


class _BatchSource(NamedTuple):
    layout: Layout
    utility_factor: int  # converts the batch's utilities to the common scale


class _MergedBucket(NamedTuple):
    item_count: int
    batch_item_counts: list[int]  # of each batch within this bucket
    indexes: ShuffleFile  # the index in the bucket of each of those items, batch after batch
    counts: ShuffleFile  # of each item, summed over the batches


class _KeyRuns(NamedTuple):
    """A run is the keys that one batch has in one bucket. Runs are sorted by key, and so batch by batch."""

    batch_offsets: Array  # int64 (n_batches + 1,), the first key of each batch
    run_offsets: Array  # int64 (n_runs + 1,), the first key of each run
    row_shifts: Array  # int64 (n_runs,), added to a key to get its row in `_MergedBucket.indexes`
    bucket_order: Array  # int64 (n_runs,), the runs sorted by bucket
    code_offsets: Array  # int64 (n_buckets + 1,), the union's first code in each bucket


class _MergedPartition(NamedTuple):
    statistics: PartitionStatistics
    oversized_count: int
    duplicates: ShuffleFile  # by bucket, the number of entries of each item that repeated one of another batch


def open_store(
    executor: Executor, manifest: Manifest, scratch_directory: str, partition_size: int | None = None
) -> OpenedStore:
    """Return all transactions of a store. Several batches are merged into `scratch_directory`."""
    left_out = Counter(sum_left_out(manifest.batches) if manifest.batches else manifest.summary["left_out"])
    if not any(store.entry_count for store in manifest.stores):
        cause = "The days up to that one have expired." if manifest.missing_batches else "Append some first."
        raise InputError(f"{redact_urls(manifest.root)} has no transactions to read. {cause}")
    if expired_days := [batch.day for batch in manifest.missing_batches if batch.day]:
        logger.warning("The store no longer has its days up to %s, so they are not part of this.", max(expired_days))
    if len(manifest.stores) == 1:
        return OpenedStore(manifest.data, dict(left_out))
    options = manifest.reading.options
    store, oversized_count = merge_stores(
        executor, manifest.stores, partition_size or options.partition_size, options.session_gap, scratch_directory
    )
    return OpenedStore(store, dict(left_out + Counter({OVERSIZED_KEY: oversized_count})))


def get_common_scale(stores: Sequence[Store]) -> int | None:
    return max((store.utility_scale for store in stores if store.utility_scale is not None), default=None)


def _get_utility_factor(store: Store, common_scale: int | None) -> int:
    return int(10 ** ((common_scale or 0) - (store.utility_scale or 0)))


def check_mergeable(stores: Sequence[Store]) -> None:
    """Raise InputError unless `stores` can be merged, so that an append never commits a store that cannot open."""
    layouts = {
        (store.has_labels, store.utility_scale is None, tuple(store.profile_columns), store.has_persons)
        for store in stores
    }
    if len(layouts) > 1:
        raise InputError(MIXED_INPUTS_MESSAGE)
    scale = get_common_scale(stores) or 0
    check_range(sum(store.absolute_utility * _get_utility_factor(store, scale) for store in stores), scale)
    if len(stores) < 2 or not stores[0].profile_columns:
        return
    value_counts = Counter(value.partition(BY_SEPARATOR)[0] for value in read_distinct_values(stores).to_pylist())
    for column, value_count in value_counts.items():
        if value_count > MAX_BY_VALUES:
            raise InputError(
                f"With these files, the column {quote_value(column)} would have more than {MAX_BY_VALUES:,} values, "
                "too many for --by. Let old batches expire with --keep-last, or ingest into a new store without that "
                "column."
            )


def merge_stores(
    executor: Executor, stores: Sequence[Store], partition_size: int, session_gap: int | None, scratch_directory: str
) -> tuple[Store, int]:
    """Return the union as a raw store in `scratch_directory`, and the number of oversized transactions left out."""
    store, oversized_count = _merge_group(executor, stores, partition_size, session_gap, scratch_directory, True)
    if oversized_count:
        store = edit_batch(executor, store, _remove_oversized, f"{store.directory}-within-limits", scratch_directory)
    return store, oversized_count


def _remove_oversized(part: PartitionTables) -> PartitionTables:
    return PartitionTables(part.transactions.filter(~mark_oversized(part.transactions)))


def _merge_group(
    executor: Executor,
    stores: Sequence[Store],
    partition_size: int,
    session_gap: int | None,
    scratch_directory: str,
    is_final: bool,
) -> tuple[Store, int]:
    """A union that is not final is written like a batch, since it will be merged with others."""
    size = sum(max(store.entry_count * BYTES_PER_ENTRY, store.text_bytes * GROUPING_COPIES) for store in stores)
    range_count = 2 ** math.ceil(
        math.log2(choose_partition_count(executor, size, partition_size))
    )  # aligned with row groups
    while len(stores) > MAX_ROW_GROUPS and range_count > MAX_READ_AMPLIFICATION:  # a range would be part of a row group
        offsets = np.linspace(0, len(stores), math.ceil(len(stores) / MAX_ROW_GROUPS) + 1).astype(int)
        stores = [
            _merge_group(executor, stores[start:end], partition_size, session_gap, scratch_directory, False)[0]
            for start, end in pairwise(offsets)
        ]

    scale = get_common_scale(stores)
    order = next((store.sort_key for store in stores if store.sort_key), None)
    sources = [_BatchSource(store.layout, _get_utility_factor(store, scale)) for store in stores]
    columns = replace(stores[0], sort_key=order, has_file_column=False).batch_columns
    if order:
        loaders = [partial(_read_hash_range, sources, columns, index, range_count) for index in range(range_count)]
    else:
        groups = _group_partitions(stores, range_count)
        loaders = [partial(_read_partitions, sources, columns, group) for group in groups]
    directory = f"{scratch_directory}/union-{filesystem.generate_token()}"
    layout = Layout(directory, len(loaders), range_count, None if is_final else order, is_temporary=is_final)
    layout.make_directories()

    futures = executor.map(
        _merge_bucket, range(range_count), sources=sources, layout=layout, scratch_directory=scratch_directory
    )
    buckets = executor.gather(futures, "Joining items")
    bucket_sizes = [bucket.item_count for bucket in buckets]
    check_item_count(sum(bucket_sizes))

    runs = executor.submit(_locate_runs, np.array([bucket.batch_item_counts for bucket in buckets]), bucket_sizes)
    partition_futures = executor.map(
        _merge_partition,
        range(len(loaders)),
        loaders,
        _route_codes(executor, buckets, runs, loaders, partition_size, scratch_directory),
        runs=runs,
        has_shared_ids=order is not None,
        session_gap=session_gap,
        layout=layout,
        scratch_directory=scratch_directory,
    )
    partitions = executor.gather(partition_futures, "Joining transactions")

    duplicates = shuffle_partitions([partition.duplicates for partition in partitions], executor)
    counts = [bucket.counts for bucket in buckets]
    executor.gather(executor.map(_write_counts, range(range_count), counts, duplicates, layout=layout))
    remove_shuffle_files([*duplicates, *counts, *(bucket.indexes for bucket in buckets)])

    text_bytes = sum(store.text_bytes for store in stores)
    union = make_store(layout, [partition.statistics for partition in partitions], bucket_sizes, text_bytes)
    return replace(copy_schema(stores[0], union), utility_scale=scale), sum(
        partition.oversized_count for partition in partitions
    )


def _write_scratch_file(directory: str, name: str, table: pa.Table, offsets: Array | None = None) -> ShuffleFile:
    return write_shuffle_file(f"{directory}/{name}-{filesystem.generate_token()}", table, offsets)


def _merge_bucket(index: int, sources: list[_BatchSource], layout: Layout, scratch_directory: str) -> _MergedBucket:
    """Write the distinct items of one hash range. Their counts follow in `_write_counts`."""
    tables_by_batch = [
        source.layout.read_hash_range("items", ["item", "count"], index, layout.bucket_count) for source in sources
    ]
    table = pa.concat_tables(table for tables in tables_by_batch for table in tables)
    items = combine_chunks(table["item"])
    indexes, first_rows, _ = encode_strings(items)
    replace(layout, is_temporary=True).write_table("items", index, pa.table({"item": take_strings(items, first_rows)}))
    counts = sum_by_key(indexes, table["count"].to_numpy(), len(first_rows))
    counts = counts.astype(np.min_scalar_type(counts.max(initial=0)))
    return _MergedBucket(
        len(first_rows),
        [sum(map(len, tables)) for tables in tables_by_batch],
        _write_scratch_file(scratch_directory, "indexes", pa.table({"code": indexes})),
        _write_scratch_file(scratch_directory, "counts", pa.table({"count": counts})),
    )


def _group_partitions(stores: Sequence[Store], group_count: int) -> list[list[tuple[int, int]]]:
    """Split the (batch, partition) pairs into consecutive groups of similar size. The batches must share no ids."""
    pairs = [(batch_index, index) for batch_index, store in enumerate(stores) for index in store.partitions]
    sizes = [store.entry_count // len(store.partitions) + 1 for store in stores for _ in store.partitions]
    entry_offsets = compute_offsets(sizes)
    offsets = np.unique(np.searchsorted(entry_offsets, np.linspace(0, entry_offsets[-1], group_count + 1)))
    return [pairs[start:end] for start, end in pairwise(offsets)]


def _read_hash_range(sources: list[_BatchSource], columns: list[str], index: int, range_count: int) -> _BatchTables:
    return [
        (batch_index, scale_utilities(table, source.utility_factor))
        for batch_index, source in enumerate(sources)
        for table in source.layout.read_hash_range("transactions", columns, index, range_count)
    ]


def _read_partitions(sources: list[_BatchSource], columns: list[str], pairs: list[tuple[int, int]]) -> _BatchTables:
    tables = []
    for batch_index, index in pairs:
        layout, utility_factor = sources[batch_index]
        tables.append((batch_index, scale_utilities(layout.read_table("transactions", index, columns), utility_factor)))
    return tables


def _merge_partition(
    index: int,
    load: _Loader,
    code_source: Array | ShuffleInput,
    runs: _KeyRuns,
    has_shared_ids: bool,
    session_gap: int | None,
    layout: Layout,
    scratch_directory: str,
) -> _MergedPartition:
    batch_tables = load()
    table = pa.concat_tables(table for _, table in batch_tables)
    no_codes = np.empty(0, np.int32)
    lengths = np.concatenate([no_codes, *(to_numpy(chunk.value_lengths()) for chunk in table["items"].chunks)])
    table = replace_items(table, make_list_array(compute_offsets(lengths), _map_codes(batch_tables, code_source, runs)))
    duplicate_codes = no_codes
    if has_shared_ids:  # otherwise each list is complete, and still sorted, since all dictionaries have the same order
        table, duplicate_codes, _ = merge_records(convert_to_records(table), session_gap)
    layout.write_table("transactions", index, table)
    codes, counts = np.unique_counts(duplicate_codes)
    duplicates = _write_scratch_file(
        scratch_directory, "duplicates", *split_codes_by_bucket(codes, counts, runs.code_offsets)
    )
    return _MergedPartition(PartitionStatistics.from_table(table), int(mark_oversized(table).sum()), duplicates)


def _write_counts(index: int, summed_counts: ShuffleFile, duplicates: ShuffleInput, layout: Layout) -> None:
    counts = to_numpy(read_shuffle_file(summed_counts)["count"], np.int64)
    rows, duplicate_counts = duplicates.read_batch().columns
    np.subtract.at(counts, rows.to_numpy(), duplicate_counts.to_numpy())
    table = pa.table({"count": counts})
    if not layout.is_temporary:
        table = table.add_column(
            0, "item", replace(layout, is_temporary=True).read_table("items", index, ["item"])["item"]
        )
    layout.write_table("items", index, table)


def _locate_runs(run_sizes: Array, bucket_sizes: list[int]) -> _KeyRuns:
    """`run_sizes` is int64 (n_buckets, n_batches)."""
    bucket_count = len(run_sizes)
    run_offsets = compute_offsets(run_sizes.T.ravel())
    first_rows = (np.cumsum(run_sizes, axis=1) - run_sizes).T.ravel()
    return _KeyRuns(
        batch_offsets=run_offsets[::bucket_count],
        run_offsets=run_offsets,
        row_shifts=first_rows - run_offsets[:-1],
        bucket_order=np.arange(run_sizes.size).reshape(-1, bucket_count).T.ravel(),
        code_offsets=compute_offsets(bucket_sizes),
    )


def _route_codes(
    executor: Executor,
    buckets: list[_MergedBucket],
    runs: Future[_KeyRuns],
    loaders: Sequence[_Loader],
    partition_size: int,
    scratch_directory: str,
) -> Sequence[Future[Array] | ShuffleInput]:
    """Return for each partition either the whole table from key to code, or the buckets' replies to its requests."""
    if sum(sum(bucket.batch_item_counts) for bucket in buckets) * CODE_BYTES <= partition_size:
        return [executor.submit(_build_code_table, buckets, runs)] * len(loaders)
    futures = executor.map(_write_requests, loaders, runs=runs, scratch_directory=scratch_directory)
    requests = shuffle_partitions(executor.gather(futures), executor)
    indexes = [bucket.indexes for bucket in buckets]
    futures = executor.map(_write_replies, requests, indexes, scratch_directory=scratch_directory)
    return shuffle_partitions(executor.gather(futures), executor)


def _build_code_table(buckets: list[_MergedBucket], runs: _KeyRuns) -> Array:
    code_table = allocate_array(runs.run_offsets[-1], np.int32)
    first_keys = runs.run_offsets[:-1].reshape(-1, len(buckets))
    for index, bucket in enumerate(buckets):
        indexes = read_shuffle_file(bucket.indexes)["code"].to_numpy()
        bucket_runs = np.split(indexes, np.cumsum(bucket.batch_item_counts)[:-1])
        for first_key, run in zip(first_keys[:, index], bucket_runs, strict=True):
            np.add(run, int(runs.code_offsets[index]), out=code_table[first_key : first_key + len(run)])
    return code_table


def _build_requests(batch_tables: _BatchTables, runs: _KeyRuns) -> tuple[Array, Array, Array]:
    """Return the distinct keys as rows of their buckets, the offsets of the buckets, and the request of each entry."""
    entry_keys = np.concatenate([get_entries(table)[1] + runs.batch_offsets[index] for index, table in batch_tables])
    keys, entry_requests = encode_integers(entry_keys)
    key_offsets = np.searchsorted(keys, runs.run_offsets)
    run_lengths = np.diff(key_offsets)
    rows = (keys + np.repeat(runs.row_shifts, run_lengths)).astype(np.int32)
    request_offsets, rows = take_rows(key_offsets, rows, runs.bucket_order)
    first_requests = np.empty(len(run_lengths), np.int64)
    first_requests[runs.bucket_order] = request_offsets[:-1]
    entry_requests += np.repeat((first_requests - key_offsets[:-1]).astype(np.int32), run_lengths).take(entry_requests)
    batch_count = len(runs.batch_offsets) - 1
    return rows, request_offsets[::batch_count], entry_requests


def _write_requests(load: _Loader, runs: _KeyRuns, scratch_directory: str) -> ShuffleFile:
    rows, bucket_offsets, _ = _build_requests(load(), runs)
    return _write_scratch_file(scratch_directory, "requests", pa.table({"row": rows}), bucket_offsets)


def _write_replies(requests: ShuffleInput, indexes: ShuffleFile, scratch_directory: str) -> ShuffleFile:
    batch, writer_offsets = requests.read_with_offsets()
    return _write_scratch_file(
        scratch_directory, "codes", read_shuffle_file(indexes).take(batch["row"]), writer_offsets
    )


def _map_codes(batch_tables: _BatchTables, code_source: Array | ShuffleInput, runs: _KeyRuns) -> Array:
    """Return the union's code for each entry. `code_source` comes from `_route_codes`."""
    if isinstance(code_source, ShuffleInput):
        return read_codes(code_source, runs.code_offsets).take(_build_requests(batch_tables, runs)[2])
    return np.concatenate(
        [code_source[runs.batch_offsets[index] :].take(get_entries(table)[1]) for index, table in batch_tables]
    )
