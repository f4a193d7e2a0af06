"""Writes a store from some of another's transactions or entries: edited batches, exclusions and samples.

The new dictionary has only the items that remain, with their new counts.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigtx.execution.executor import Executor
from bigtx.store.encoding import StagedPartition, stage_partition, write_store
from bigtx.store.grouping import convert_to_records, merge_records
from bigtx.store.persons import filter_transaction_entries, split_by_person
from bigtx.store.store import MULTIPLE_FILES, Layout, Store, copy_schema, get_entries, replace_items
from bigtx.store.vocabulary import Selection, Vocabulary, select_vocabulary
from bigtx.utils.arrays import (
    combine_chunks,
    compute_offsets,
    count_by_key,
    encode_integers,
    make_list_array,
    take_strings,
    to_numpy,
)
from bigtx.utils.hashing import draw_uniform, hash_strings, mix_hashes
from bigtx.utils.jit import Array

SAMPLE_SALT = 1000


class PartitionTables(NamedTuple):
    """The tables of one partition, with the codes of the store that they were read from."""

    transactions: pa.Table
    shared: pa.Table | None = None


type PartitionEdit = Callable[[PartitionTables], PartitionTables]


def rewrite_store(
    executor: Executor,
    store: Store,
    loaders: Sequence[Callable[..., PartitionTables]],
    layout: Layout,
    scratch_directory: str,
    **loader_kwargs: Any,
) -> Store:
    """Write each `loader(**loader_kwargs)` as a partition. `layout` must have as many buckets as `store`.

    `loader_kwargs` may have futures, and `loaders` may not.
    """
    code_bounds = executor.submit(compute_offsets, store.bucket_sizes)
    futures = executor.map(
        _load_and_stage,
        loaders,
        loader_kwargs=loader_kwargs,
        code_bounds=code_bounds,
        scratch_directory=scratch_directory,
    )
    partitions = executor.gather(futures, "Choosing transactions")
    encode_bucket = partial(_select_requested_items, store.layout)
    return copy_schema(store, write_store(executor, partitions, encode_bucket, layout, scratch_directory))


def split_codes_by_bucket(codes: Array, counts: Array, code_bounds: Array) -> tuple[pa.Table, Array]:
    """Return a table of each ascending code's row in its bucket and its count, and the offsets of the buckets."""
    offsets = np.searchsorted(codes, code_bounds)
    rows = (codes - np.repeat(code_bounds[:-1], np.diff(offsets))).astype(np.int32)
    return pa.table({"row": rows, "count": counts}), offsets


def _load_and_stage(
    loader: Callable[..., PartitionTables], loader_kwargs: dict[str, Any], code_bounds: Array, scratch_directory: str
) -> StagedPartition:
    transactions, shared = loader(**loader_kwargs)
    offsets, codes = get_entries(transactions)
    distinct_codes, local_codes = encode_integers(codes)
    transactions = replace_items(transactions, make_list_array(offsets, local_codes))
    if shared is not None:
        offsets, codes = get_entries(shared)
        shared = replace_items(
            shared, make_list_array(offsets, np.searchsorted(distinct_codes, codes).astype(np.int32))
        )
    counts = count_by_key(local_codes, len(distinct_codes))
    dictionary, bucket_offsets = split_codes_by_bucket(distinct_codes, counts, code_bounds)
    return stage_partition(transactions, shared, dictionary, bucket_offsets, scratch_directory)


def _select_requested_items(source: Layout, bucket: int, requests: pa.RecordBatch) -> tuple[pa.Array, Array]:
    source_rows, rows = encode_integers(requests["row"].to_numpy())
    return take_strings(combine_chunks(source.read_table("items", bucket, ["item"])["item"]), source_rows), rows


# Editing a batch


def edit_batch(executor: Executor, store: Store, edit: PartitionEdit, directory: str, scratch_directory: str) -> Store:
    """Write a copy of a batch in `directory`, with `edit` applied to each partition."""
    loaders = [partial(_load_edited_partition, store, partition, edit) for partition in store.partitions]
    edited = rewrite_store(executor, store, loaders, replace(store.layout, directory=directory), scratch_directory)
    return replace(edited, has_file_column=store.has_file_column)


def _load_edited_partition(store: Store, partition: int, edit: PartitionEdit) -> PartitionTables:
    transactions = store.read_partition(partition, *store.batch_columns)
    shared = None
    if store.has_file_column and (to_numpy(transactions["file"]) == MULTIPLE_FILES).any():
        shared = store.layout.read_table("shared", partition, store.batch_columns)
    return edit(PartitionTables(transactions, shared))


def remove_persons(persons: pa.Array, session_gap: int | None, tables: PartitionTables) -> PartitionTables:
    """Return a partition that has the column `persons` as if the rows of these `persons` had never been read."""
    records = split_by_person(_split_by_file(tables))[0]
    if "start" not in tables.transactions.column_names:  # outside a batch, sessions are never split again
        records = records.select([name for name in records.column_names if name not in ("start", "end")])
        session_gap = None
    return _regroup_rows(records.filter(pc.invert(pc.is_in(records["person"], persons))), session_gap)


def remove_input_files(
    file_indices: Sequence[int], session_gap: int | None, tables: PartitionTables
) -> PartitionTables:
    """Return a partition as if these files had never been read. A transaction keeps its entries from other files."""
    table = _split_by_file(tables)
    table = table.filter(~np.isin(to_numpy(table["file"]), file_indices))
    return PartitionTables(table) if tables.shared is None else _regroup_rows(table, session_gap)


def _split_by_file(tables: PartitionTables) -> pa.Table:
    """Return a row for each input file of each transaction."""
    transactions, shared = tables
    if shared is None:
        return transactions
    return pa.concat_tables([transactions.filter(to_numpy(transactions["file"]) != MULTIPLE_FILES), shared])


def _regroup_rows(table: pa.Table, session_gap: int | None) -> PartitionTables:
    transactions, _, shared = merge_records(convert_to_records(table), session_gap)
    return PartitionTables(transactions, shared)


# Excluding items


def exclude_items(executor: Executor, store: Store, items: pa.Array, directory: str, scratch_directory: str) -> Store:
    """Write a copy without the strings in `items`. Empty transactions stay, so that every id gets a row in a result."""
    excluded = select_vocabulary(executor, store.code_bounds, partial(_find_items, store=store, items=items))
    loaders = [partial(_load_without_items, store, partition) for partition in store.partitions]
    layout = Layout(directory, len(loaders), len(store.buckets))
    return rewrite_store(executor, store, loaders, layout, scratch_directory, excluded=excluded)


def _find_items(bucket: int, store: Store, items: pa.Array) -> Selection:
    rows = np.flatnonzero(to_numpy(pc.is_in(store.read_bucket(bucket, "item")["item"], items))).astype(np.int32)
    return rows, rows


def _load_without_items(store: Store, partition: int, excluded: Vocabulary) -> PartitionTables:
    transactions = store.read_partition(partition)
    is_excluded = excluded.remap_entries(*get_entries(transactions))[2]
    return PartitionTables(filter_transaction_entries(transactions, ~is_excluded))


# Bottom-k sampling: a uniform sample of an exact size is the transactions with the lowest hashes of id and seed


def write_sample(
    executor: Executor, store: Store, size: int, seed: int, directory: str, scratch_directory: str
) -> Store:
    """Write a sample of `size` transactions, in partitions of about the size of the source's."""
    threshold = find_sample_threshold(executor, store, size, seed)
    step = store.transaction_count // size
    loaders = [
        partial(_load_sample, store, store.partitions[start : start + step], seed, threshold)
        for start in store.partitions[::step]
    ]
    layout = Layout(directory, len(loaders), len(store.buckets))
    sample = rewrite_store(executor, store, loaders, layout, scratch_directory)
    return replace(sample, source_size=store.source_size or store.transaction_count)


def find_sample_threshold(executor: Executor, store: Store, size: int, seed: int) -> float:
    """Return the largest hash in a sample of `size`. Only the hashes near its expected value reach the client."""
    if size >= store.transaction_count:
        return 1.0
    fraction = size / store.transaction_count
    margin = 4 * size**0.5 / store.transaction_count
    while True:
        window = (fraction - margin, fraction + margin)
        parts = executor.gather(executor.map(_collect_hashes, store.partitions, store=store, seed=seed, window=window))
        rank = size - sum(lower_count for lower_count, _ in parts)
        candidates = np.sort(np.concatenate([hashes for _, hashes in parts]))
        if 0 < rank <= len(candidates):
            return float(candidates[rank - 1])
        margin *= 4


def find_sampled_rows(ids: pa.ChunkedArray, seed: int, threshold: float) -> Array:
    return np.flatnonzero(_hash_ids(ids, seed) <= threshold)


def _hash_ids(ids: pa.ChunkedArray, seed: int) -> Array:
    return draw_uniform(mix_hashes(hash_strings(ids), seed), SAMPLE_SALT)


def _collect_hashes(partition: int, store: Store, seed: int, window: tuple[float, float]) -> tuple[int, Array]:
    """Return the number of hashes below `window`, and the hashes within it."""
    hashes = _hash_ids(store.read_partition(partition, "id")["id"], seed)
    return int(np.count_nonzero(hashes < window[0])), hashes[(hashes >= window[0]) & (hashes < window[1])]


def _load_sample(store: Store, partitions: range, seed: int, threshold: float) -> PartitionTables:
    tables = map(store.read_partition, partitions)
    return PartitionTables(
        pa.concat_tables(table.take(find_sampled_rows(table["id"], seed, threshold)) for table in tables)
    )
