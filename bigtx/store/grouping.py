"""Groups the records of one partition into transactions, in memory. The result does not depend on their order.

A record is a row with a list of `items` and, optionally, an `id`, a `time` and a value for each other stored column.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigtx.errors import InputError
from bigtx.io.numbers import check_range
from bigtx.io.rows import ReadStatistics, quote_value
from bigtx.store._kernels import deduplicate_entries, fill_entry_keys, mark_session_starts
from bigtx.store.persons import build_persons_column, split_by_person
from bigtx.store.store import MULTIPLE_FILES, get_session_users, replace_items
from bigtx.utils.arrays import (
    TEXT,
    allocate_array,
    combine_chunks,
    count_by_key,
    encode_integers,
    expand_row_indices,
    flatten_lists,
    make_list_array,
    make_read_only,
    take_strings,
    to_numpy,
)
from bigtx.utils.hashing import encode_strings
from bigtx.utils.jit import Array, uint64

type RecordSource = Callable[[ReadStatistics], Iterator[pa.Table]]

MAX_TRANSACTION_ITEMS = 5_000_000


class EncodedTransactions(NamedTuple):
    transactions: pa.Table  # whose codes are rows of `dictionary`
    dictionary: pa.Table
    hashes: Array  # of the dictionary's items
    scale: int | None
    shared: pa.Table | None = None
    oversized_ids: tuple[str, ...] = ()  # of the transactions that were left out for exceeding MAX_TRANSACTION_ITEMS


class MergedRecords(NamedTuple):
    transactions: pa.Table
    duplicates: Array  # the code of each entry that duplicated another of its transaction
    shared: pa.Table | None = None


def group_records(
    records: pa.RecordBatch,
    first_id: int,
    session_gap: int | None,
    scale: int | None,
    skip_bad_rows: bool = False,
    keep_session_times: bool = False,
) -> EncodedTransactions:
    """Dictionary-encode and group records whose items are strings. Those without an `id` count from `first_id`."""
    offsets, texts = flatten_lists(records["items"])
    codes, first_rows, hashes = encode_strings(texts)
    encoded = replace_items(pa.table(records), make_list_array(offsets, codes))
    if scale is not None:
        encoded = _rescale_utilities(encoded, scale)
    transactions, _, shared = merge_records(encoded, session_gap, first_id)

    is_oversized = mark_oversized(transactions)
    if is_oversized.any():
        oversized_ids = tuple(transactions["id"].filter(is_oversized).to_pylist())
        if not skip_bad_rows:
            raise InputError(
                f"The transaction {quote_value(oversized_ids[0])} has more than the limit of "
                f"{MAX_TRANSACTION_ITEMS:,} items. Check that --id and --separator are right. "
                "To set such transactions aside, give `--skip-bad-rows`."
            )
        groups = _find_groups(encoded, session_gap, first_id)[1]
        if "id" not in records.schema.names:  # so that the other transactions keep their numbers
            records = records.append_column("id", combine_chunks(transactions["id"]))
        remaining_records = records.filter(~is_oversized[groups])
        remaining = group_records(
            remaining_records, first_id, session_gap, scale, keep_session_times=keep_session_times
        )
        return remaining._replace(oversized_ids=oversized_ids)

    counts = count_by_key(flatten_lists(transactions["items"])[1].to_numpy(), len(first_rows))
    dictionary = pa.table({"item": take_strings(texts, first_rows), "count": counts})
    if session_gap and not keep_session_times:
        transactions = transactions.drop_columns(["start", "end"])
    return EncodedTransactions(transactions, dictionary, hashes, scale, shared)


def merge_records(records: pa.Table, session_gap: int | None, first_id: int = 1) -> MergedRecords:
    """Group records whose items are codes. If they have a `file`, so do the transactions."""
    transactions, groups, duplicates = _aggregate_with_persons(records, session_gap, first_id)
    if "file" not in records.column_names:
        return MergedRecords(transactions, duplicates)

    record_files = to_numpy(records["file"])
    files = _take_any_per_group(record_files, groups, len(transactions))
    files[groups[record_files != files[groups]]] = MULTIPLE_FILES
    transactions = transactions.append_column("file", [files])
    is_shared = files[groups] == MULTIPLE_FILES
    if not is_shared.any():
        return MergedRecords(transactions, duplicates)

    record_files = record_files[is_shared]
    shared, groups, _ = _aggregate_with_persons(records.filter(is_shared), session_gap, subkeys=record_files)
    shared = shared.append_column("file", [_take_any_per_group(record_files, groups, len(shared))])
    return MergedRecords(transactions, duplicates, shared)


def convert_to_records(transactions: pa.Table) -> pa.Table:
    """Return a batch's transactions as records that can be grouped again. A session's id becomes its user."""
    if "start" not in transactions.column_names:
        return transactions
    return transactions.set_column(0, "id", get_session_users(transactions["id"])).rename_columns({"start": "time"})


def mark_oversized(transactions: pa.Table) -> Array:
    return to_numpy(combine_chunks(transactions["items"]).value_lengths()) > MAX_TRANSACTION_ITEMS


def _rescale_utilities(records: pa.Table, scale: int) -> pa.Table:
    """Convert the utilities from each record's own `scale` column to the common `scale`."""
    offsets, utilities = flatten_lists(records["utilities"])
    values = to_numpy(utilities)
    factors = (10 ** (scale - to_numpy(records["scale"], np.int64)))[expand_row_indices(offsets)]
    check_range(float((np.abs(values) * factors.astype(float)).sum()), scale)
    records = records.drop_columns(["utilities", "scale"])
    return records.append_column("utilities", make_list_array(offsets, values * factors))


def _aggregate_with_persons(
    records: pa.Table, session_gap: int | None, first_id: int = 1, subkeys: Array | None = None
) -> tuple[pa.Table, Array, Array]:
    """Return a row for each group, the group of each record, and the codes of the duplicate entries."""
    table, groups = _find_groups(records, session_gap, first_id, subkeys)
    table, duplicates = _aggregate_entries(table, records, groups)
    if "person" in records.column_names or "persons" in records.column_names:
        table = table.append_column("persons", _aggregate_persons(table, records, groups, session_gap))
    return table, groups, duplicates


def _find_groups(
    records: pa.Table, session_gap: int | None, first_id: int = 1, subkeys: Array | None = None
) -> tuple[pa.Table, Array]:
    """Group by id, `subkeys` and session. Return a row without entries for each group, and the group of each record."""
    if "id" in records.column_names:
        ids = combine_chunks(records["id"])
        groups, first_rows, _ = encode_strings(ids)
        if subkeys is not None:
            subkey_count = np.int64(subkeys.max(initial=0)) + 1
            pairs, groups = encode_integers(groups * subkey_count + subkeys)
            first_rows = first_rows[pairs // subkey_count]
        columns = {"id": take_strings(ids, first_rows)}
    else:
        groups = np.arange(len(records), dtype=np.int32)
        columns = {"id": pa.array(first_id + np.arange(len(records))).cast(TEXT)}
    if session_gap:
        columns, groups = _split_sessions(records, columns["id"], groups, session_gap * 1000)
    for name, aggregate in (("label", _aggregate_labels), ("by", _aggregate_profiles)):
        if name in records.column_names:
            columns[name] = aggregate(combine_chunks(records[name]), groups, len(columns["id"]))
    return pa.table(columns), groups


def _split_sessions(
    records: pa.Table, users: pa.Array, user_indices: Array, gap_milliseconds: int
) -> tuple[dict[str, pa.Array], Array]:
    """Split each user's records at every longer gap. Return the sessions' columns, and the session of each record.

    A record lasts from its `time` to its `end`, if it has one.
    """
    starts = to_numpy(records["time"])
    order = np.lexsort((starts, user_indices))
    starts = starts[order]
    ends = to_numpy(records["end" if "end" in records.column_names else "time"])[order]
    is_first = np.empty(len(order), bool)
    mark_session_starts(user_indices[order], starts, ends, gap_milliseconds, is_first)
    sessions = np.empty_like(user_indices)
    sessions[order] = np.cumsum(is_first) - 1
    start_texts = pc.replace_substring(pa.array(starts[is_first] // 1000, pa.timestamp("s")).cast(TEXT), " ", "T")
    ids = pc.binary_join_element_wise(users.take(user_indices[order[is_first]]), start_texts, pa.scalar("@", TEXT))
    return {"id": ids, "start": pa.array(starts[is_first]), "end": pa.array(ends[np.roll(is_first, -1)])}, sessions


def _aggregate_entries(table: pa.Table, records: pa.Table, groups: Array) -> tuple[pa.Table, Array]:
    """Add each group's distinct items, ascending, and their summed utilities. Also return the duplicates' codes."""
    record_offsets, codes = flatten_lists(records["items"])
    keys = allocate_array(len(codes), uint64)
    fill_entry_keys(record_offsets, groups, make_read_only(codes.to_numpy()), keys)
    has_utilities = "utilities" in records.column_names
    if has_utilities:
        order = keys.argsort()
        keys = keys.take(order)
        utilities = flatten_lists(records["utilities"])[1].to_numpy().take(order)
    else:
        keys.sort()
        utilities = np.empty(0, np.int64)
    items = allocate_array(len(keys), np.int32)
    duplicates = allocate_array(len(keys), np.int32)
    offsets = np.zeros(len(table) + 1, np.int64)
    entry_count = deduplicate_entries(keys, utilities, items, duplicates, offsets[1:])
    offsets = np.maximum.accumulate(offsets)  # for the groups without items
    table = table.add_column(1, "items", make_list_array(offsets, items[:entry_count]))
    if has_utilities:
        table = table.add_column(2, "utilities", make_list_array(offsets, utilities[:entry_count]))
    return table, duplicates[: len(keys) - entry_count]


def _aggregate_persons(table: pa.Table, records: pa.Table, groups: Array, session_gap: int | None) -> pa.Array:
    """Return the `persons` column of `table`, from records that have a `person` or `persons`."""
    if "persons" in records.column_names:
        records, record_indices = split_by_person(records)
        groups = groups[record_indices]
        if session_gap:
            records = records.rename_columns({"start": "time"})
    records = records.select([name for name in records.column_names if name != "id"]).rename_columns({"person": "id"})
    parts, part_indices = _find_groups(records, session_gap, subkeys=groups)
    parts = _aggregate_entries(parts, records, part_indices)[0]
    parts = parts.set_column(0, "person", get_session_users(parts["id"]) if session_gap else parts["id"])
    return build_persons_column(table, parts, _take_any_per_group(groups, part_indices, len(parts)))


def _aggregate_labels(labels: pa.Array, groups: Array, group_count: int) -> pa.Array:
    """Return each group's least non-empty label."""
    distinct_labels = labels.unique().sort()
    distinct_labels = pa.concat_arrays(
        [distinct_labels.filter(pc.not_equal(distinct_labels, "")), pa.array([""], TEXT)]
    )
    min_ranks = np.full(group_count, len(distinct_labels) - 1)
    np.minimum.at(min_ranks, groups, to_numpy(pc.index_in(labels, distinct_labels)))
    return distinct_labels.take(min_ranks)


def _aggregate_profiles(profiles: pa.Array, groups: Array, group_count: int) -> pa.Array:
    """Return each group's distinct values, sorted as text."""
    record_offsets, values = flatten_lists(profiles)
    codes, first_rows, _ = encode_strings(values)
    value_count = len(first_rows)
    order = to_numpy(pc.sort_indices(take_strings(values, first_rows)), np.int64)
    ranks = np.argsort(order)[codes]
    pairs = encode_integers(groups[expand_row_indices(record_offsets)] * np.int64(value_count) + ranks)[0]
    offsets = np.searchsorted(pairs, np.arange(group_count + 1) * value_count)
    return make_list_array(offsets, take_strings(values, first_rows[order][pairs % max(1, value_count)]))


def _take_any_per_group(values: Array, groups: Array, group_count: int) -> Array:
    group_values = np.empty(group_count, values.dtype)
    group_values[groups] = values
    return group_values
