"""The `persons` column of a partition, and exact counts of distinct persons.

A store whose ids are not persons keeps, for each transaction, a list of structs: what each person's own rows gave to
it. A struct has `person`, `indices` into the transaction's `items`, and the person's own `utilities`, `label`, `by`,
`start` and `end` where the store has those columns. Indices, unlike codes, stay valid when a partition is recoded. An
empty `person` stands for the rows that had none, and is never counted.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigtx.execution.executor import Executor, Future
from bigtx.execution.shuffle import ShuffleFile, ShuffleInput, shuffle_partitions, write_shuffle_file
from bigtx.store.store import Store, get_entries, get_session_users
from bigtx.utils import filesystem
from bigtx.utils.arrays import (
    combine_chunks,
    compute_offsets,
    encode_integers,
    expand_row_indices,
    filter_offsets,
    flatten_lists,
    make_list_array,
    pack_keys,
    sort_by_key,
    to_numpy,
)
from bigtx.utils.hashing import encode_strings, find_bucket_bounds
from bigtx.utils.jit import Array

type RecordMatcher = Callable[..., tuple[Array, Array]]


def build_persons_column(transactions: pa.Table, records: pa.Table, row_indices: Array) -> pa.Array:
    """Return the `persons` column. Each of `records` is one person's part of the transaction at its row index."""
    order, bounds = sort_by_key(row_indices, len(transactions))
    records, row_indices = records.take(order), row_indices[order].astype(np.int64)
    offsets, codes = get_entries(transactions)
    record_offsets, record_codes = get_entries(records)
    entry_rows = row_indices[expand_row_indices(record_offsets)]
    positions = np.searchsorted(pack_keys(expand_row_indices(offsets), codes), pack_keys(entry_rows, record_codes))
    fields = {name: combine_chunks(records[name]) for name in records.column_names if name != "items"}
    fields["indices"] = make_list_array(record_offsets, (positions - offsets[entry_rows]).astype(np.int32))
    return make_list_array(bounds, pa.StructArray.from_arrays(list(fields.values()), list(fields)))


def split_by_person(transactions: pa.Table) -> tuple[pa.Table, Array]:
    """Return a record for each person's part of each transaction, and the row index of its transaction.

    A record has the fields of `persons`, with `items` for `indices`, and its transaction's `id` and `file`, if present.
    """
    bounds, parts = flatten_lists(transactions["persons"])
    row_indices, fields = expand_row_indices(bounds), _get_fields(parts)
    offsets, codes = get_entries(transactions)
    record_offsets, positions = _locate_entries(offsets, row_indices, fields.pop("indices"))
    inherited = {
        name: transactions[name].take(row_indices) for name in ("id", "file") if name in transactions.schema.names
    }
    return pa.table({**inherited, "items": make_list_array(record_offsets, codes[positions]), **fields}), row_indices


def filter_transaction_entries(transactions: pa.Table, mask: Array) -> pa.Table:
    """Return the transactions with only the entries where `mask` is true. Transactions that are left empty stay."""
    offsets = flatten_lists(transactions["items"])[0]
    kept_offsets = filter_offsets(offsets, mask)
    columns = {name: transactions[name] for name in transactions.column_names}
    for name in columns.keys() & {"items", "utilities"}:
        columns[name] = make_list_array(kept_offsets, flatten_lists(columns[name])[1].filter(mask))
    if "persons" in columns:
        bounds, parts = flatten_lists(columns["persons"])
        row_indices, fields = expand_row_indices(bounds), _get_fields(parts)
        record_offsets, positions = _locate_entries(offsets, row_indices, fields["indices"])
        is_kept = mask[positions]
        indices = compute_offsets(mask)[positions] - kept_offsets[row_indices][expand_row_indices(record_offsets)]
        record_offsets = filter_offsets(record_offsets, is_kept)
        fields["indices"] = make_list_array(record_offsets, indices[is_kept].astype(np.int32))
        if "utilities" in fields:
            fields["utilities"] = make_list_array(record_offsets, flatten_lists(fields["utilities"])[1].filter(is_kept))
        columns["persons"] = make_list_array(bounds, pa.StructArray.from_arrays(list(fields.values()), list(fields)))
    return pa.table(columns)


def scale_utilities(transactions: pa.Table, factor: int) -> pa.Table:
    """Multiply the utilities of the transactions, and those of their persons, by `factor`."""
    if factor == 1:
        return transactions
    columns = {name: transactions[name] for name in transactions.column_names}
    offsets, utilities = flatten_lists(columns["utilities"])
    columns["utilities"] = make_list_array(offsets, to_numpy(utilities) * factor)
    if "persons" in columns:
        bounds, parts = flatten_lists(columns["persons"])
        scaled_parts = scale_utilities(pa.Table.from_struct_array(parts), factor)
        columns["persons"] = make_list_array(
            bounds, pa.StructArray.from_arrays(list(map(combine_chunks, scaled_parts.columns)), fields=list(parts.type))
        )
    return pa.table(columns).cast(transactions.schema)


def _get_fields(parts: pa.StructArray) -> dict[str, pa.Array]:
    return dict(zip(parts.type.names, parts.flatten(), strict=True))


def _locate_entries(offsets: Array, row_indices: Array, indices: pa.Array) -> tuple[Array, Array]:
    """Return the offsets of the lists in `indices`, and the position of each index among the partition's entries."""
    record_offsets, values = flatten_lists(indices)
    return record_offsets, to_numpy(values) + offsets[row_indices][expand_row_indices(record_offsets)]


def read_person_records(store: Store, partition_index: int, sessions: bool) -> pa.Table:
    """Read a record for each known person's part of each transaction of a partition.

    The columns are `row` (the transaction's index in the partition), `person`, `items`, and `by` if the store has it.
    Without `store.has_persons`, the person is the id, or its user if the ids are those of `sessions`.
    """
    columns = ["items", "by"] if store.profile_columns else ["items"]
    if store.has_persons:
        records, row_indices = split_by_person(store.read_partition(partition_index, "items", "persons"))
        records = records.select(["person", *columns]).append_column("row", [row_indices])
        return records.filter(pc.not_equal(records["person"], ""))
    table = store.read_partition(partition_index, "id", *columns)
    table = table.set_column(0, "person", get_session_users(table["id"]) if sessions else table["id"])
    return table.append_column("row", [np.arange(len(table))])


def count_persons(
    executor: Executor,
    store: Store,
    match: RecordMatcher,
    key_count: int,
    *,
    sessions: bool,
    scratch_directory: str,
    **shared: Any,
) -> Future[Array]:
    """Count the distinct persons of each key in `range(key_count)`, over all partitions.

    `match(records, partition_index, **shared)` takes what `read_person_records` returns. It returns pairs as two
    arrays: indices into `records`, and keys. Pairs may repeat, and `shared` may hold futures.
    """
    arguments = {"store": store, "match": match, "key_count": key_count, "sessions": sessions, "shared": shared}
    if not store.has_persons or len(store.partitions) == 1:  # no person is in two partitions
        return executor.submit(_sum_counts, executor.map(_count_partition, store.partitions, **arguments))
    files = executor.gather(
        executor.map(_spill_pairs, store.partitions, scratch_directory=scratch_directory, **arguments)
    )
    return executor.submit(
        _sum_counts, executor.map(_count_bucket, shuffle_partitions(files, executor), key_count=key_count)
    )


def _find_distinct_pairs(person_codes: Array, keys: Array, key_count: int) -> tuple[Array, Array]:
    """Return the person code and the key of each distinct pair, sorted by person code."""
    divisor = max(1, key_count)
    return np.divmod(encode_integers(person_codes.astype(np.int64) * divisor + keys)[0], divisor)


def _count_partition(
    partition_index: int, store: Store, match: RecordMatcher, key_count: int, sessions: bool, shared: dict[str, Any]
) -> Array:
    records = read_person_records(store, partition_index, sessions)
    record_indices, keys = match(records, partition_index, **shared)
    person_codes = encode_strings(combine_chunks(records["person"])).codes[record_indices]
    return np.bincount(_find_distinct_pairs(person_codes, keys, key_count)[1], minlength=key_count)


def _spill_pairs(
    partition_index: int,
    store: Store,
    match: RecordMatcher,
    key_count: int,
    sessions: bool,
    shared: dict[str, Any],
    scratch_directory: str,
) -> ShuffleFile:
    """Write each person of a partition with a list of their keys, bucketed by the hash of the person."""
    records = read_person_records(store, partition_index, sessions)
    record_indices, keys = match(records, partition_index, **shared)
    person_codes, first_indices, hashes = encode_strings(combine_chunks(records["person"]))
    person_codes, keys = _find_distinct_pairs(person_codes[record_indices], keys, key_count)
    offsets = np.searchsorted(person_codes, np.arange(len(first_indices) + 1))
    table = pa.table({"person": records["person"].take(first_indices), "keys": make_list_array(offsets, keys)})
    return write_shuffle_file(
        f"{scratch_directory}/persons-{filesystem.generate_token()}",
        table,
        find_bucket_bounds(hashes, len(store.partitions)),
    )


def _count_bucket(bucket: ShuffleInput, key_count: int) -> Array:
    table = bucket.read_batch()
    offsets, keys = flatten_lists(table["keys"])
    person_codes = encode_strings(table["person"]).codes[expand_row_indices(offsets)]
    return np.bincount(_find_distinct_pairs(person_codes, to_numpy(keys), key_count)[1], minlength=key_count)


def _sum_counts(counts: list[Array]) -> Array:
    return np.asarray(sum(counts), np.int64)
