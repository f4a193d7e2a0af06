"""Builds a store from input files, out of core, in stages that communicate only through shuffle files.

1. Each task reads some splits of the input, and spills their records, partitioned by the hash of the id.
2. Each partition groups its records into transactions, with a dictionary of its own (grouping.py).
3. The dictionaries are merged, and the partitions are written with global codes (encoding.py).
"""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigtx.errors import InputError
from bigtx.execution.executor import Executor
from bigtx.execution.shuffle import (
    ShuffleFile,
    ShuffleInput,
    get_shuffle_input,
    read_shuffle_file,
    remove_shuffle_files,
    shuffle_partitions,
    write_shuffle_file,
)
from bigtx.io.file import InputFile
from bigtx.io.numbers import check_range
from bigtx.io.planning import make_empty_input_error
from bigtx.io.reader import SplitReport, create_split_report, open_input
from bigtx.io.rows import ReadStatistics
from bigtx.io.schema import InputSchema
from bigtx.options.input import ReadOptions
from bigtx.store.encoding import StagedPartition, stage_partition, write_store
from bigtx.store.erasure_log import ErasureFilter, apply_filter
from bigtx.store.grouping import MAX_TRANSACTION_ITEMS, RecordSource, group_records
from bigtx.store.store import Layout, SortKey, Store
from bigtx.utils import filesystem
from bigtx.utils.arrays import (
    combine_chunks,
    compute_offsets,
    make_list_array,
    sort_by_key,
    take_batch_rows,
    take_strings,
    to_numpy,
)
from bigtx.utils.hashing import encode_strings, find_bucket_bounds
from bigtx.utils.jit import Array

SPILLS_PER_PARTITION = 6  # a task holds about three copies of its records while it spills, beside the chunk it parses
GROUPING_COPIES = 2  # of the records that grouping holds
GROUPING_BYTES_PER_ENTRY = 40  # that it holds in addition
OVERSIZED_KEY = "oversized_transactions"  # in the summary's `left_out`
MIXED_INPUTS_MESSAGE = "Some inputs have labels or utilities and others do not. Read them in separate runs."


class IngestResult(NamedTuple):
    store: Store | None  # None if the files have no entry
    left_out: dict[str, int]
    left_out_by_file: list[Counter[str]]
    reading: InputSchema  # with what was inferred from the files


class _Spill(NamedTuple):
    file: ShuffleFile
    record_count: int
    entry_count: int
    scale: int


def build_temporary_store(
    executor: Executor, inputs: list[InputFile], reading: InputSchema, directory: str, scratch_directory: str
) -> tuple[Store, dict[str, int], InputSchema]:
    """Like `build_store` for a single command, but raise InputError if the files have no entry."""
    store, left_out, _, reading = build_store(executor, inputs, reading, directory, scratch_directory)
    if store is None:
        raise make_empty_input_error(inputs, left_out)
    return store, left_out, reading


def build_store(
    executor: Executor,
    inputs: list[InputFile],
    reading: InputSchema,
    directory: str,
    scratch_directory: str,
    first_id: int = 1,
    is_persistent: bool = False,
    has_file_column: bool = False,
    filters: Sequence[ErasureFilter | None] = (),
) -> IngestResult:
    """Read `inputs` into a store in `directory`, and write the rejected rows to its subdirectory `rejects`.

    Records without ids are numbered from `first_id`. Only a store that `is_persistent` can be a batch. `filters` has,
    for each file, the forgotten ids to drop from it.
    """
    if not inputs:
        return IngestResult(None, {}, [], reading)
    options = reading.options
    intake = open_input(executor, inputs, reading)
    index_by_url = {file.url: index for index, file in enumerate(inputs)}
    file_indices = [index_by_url[reader.split.source.file.url] for reader in intake.readers]
    sources: Iterator[RecordSource] = iter(intake.readers)
    if any(filters):
        sources = map(apply_filter, sources, [filters[index] for index in file_indices], strict=True)
    if has_file_column:
        sources = (partial(_add_file_column, *pair) for pair in zip(sources, file_indices, strict=True))
    sources_by_task = [list(islice(sources, len(splits))) for splits in intake.plan.group_splits(executor)]

    scratch_directory = filesystem.make_directory(f"{scratch_directory}/build-{filesystem.generate_token()}")
    futures = executor.map(
        _read_sources,
        sources_by_task,
        partition_count=choose_partition_count(executor, intake.size, options.partition_size),
        spill_size=options.partition_size // SPILLS_PER_PARTITION,
        scratch_directory=scratch_directory,
    )
    task_outputs = executor.gather(futures, "Reading")
    spills = [*task_spills for task_spills, _ in task_outputs]
    reports = [*task_reports for _, task_reports in task_outputs]

    store: Store | None = None
    oversized_ids: list[str] = []
    if spills:
        store, oversized_ids = _write_transactions(
            executor, spills, options, first_id, is_persistent, directory, scratch_directory
        )

    left_out = intake.finish_read(reports, f"{directory}/rejects")
    left_out_by_file = [Counter[str]() for _ in inputs]
    for file_index, report in zip(file_indices, reports, strict=True):
        left_out_by_file[file_index] += report.left_out
    if oversized_ids:
        left_out[OVERSIZED_KEY] = len(oversized_ids)
        _write_oversized_ids(oversized_ids, f"{directory}/rejects")
    if store is None or not store.entry_count:
        return IngestResult(None, left_out, left_out_by_file, reading)
    reading = intake.schema
    if any(filters):  # the first record was captured before the filter, and may be a forgotten one
        reading = replace(reading, first_transaction=None)
    store = replace(store, columns=reading.columns, profile_columns=reading.profile_columns)
    return IngestResult(store, left_out, left_out_by_file, reading)


def choose_partition_count(executor: Executor, total_bytes: int, partition_size: int) -> int:
    """Return enough partitions to bound their memory, and one for each thread if each is then worth a task."""
    parallel_count = min(executor.thread_count, total_bytes * 8 // partition_size)
    return max(1, math.ceil(total_bytes / partition_size), parallel_count)


def _write_oversized_ids(ids: list[str], directory: str) -> None:
    cause = f"it has more than the limit of {MAX_TRANSACTION_ITEMS:,} items."
    lines = (json.dumps({"id": oversized_id, "cause": cause}, ensure_ascii=False) + "\n" for oversized_id in ids)
    filesystem.write_bytes(f"{filesystem.make_directory(directory)}/transactions.jsonl", "".join(lines).encode())


# Reading and spilling


def _add_file_column(source: RecordSource, file_index: int, statistics: ReadStatistics) -> Iterator[pa.Table]:
    for records in source(statistics):
        yield records.append_column("file", [np.full(len(records), file_index, np.int32)])


def _read_sources(
    sources: Sequence[RecordSource], partition_count: int, spill_size: int, scratch_directory: str
) -> tuple[list[_Spill], list[SplitReport]]:
    reports = []

    def iterate_records() -> Iterator[pa.Table]:
        for source in sources:
            statistics = ReadStatistics()
            yield from source(statistics)
            reports.append(create_split_report(statistics, scratch_directory))

    batches = _concatenate_up_to(iterate_records(), spill_size)
    return [_spill_records(records, partition_count, scratch_directory) for records in batches], reports


def _concatenate_up_to(tables: Iterable[pa.Table], target_bytes: int) -> Iterator[pa.Table]:
    pending: list[pa.Table] = []
    pending_bytes = 0
    for table in filter(len, tables):
        if pending and table.schema != pending[0].schema:
            raise InputError(MIXED_INPUTS_MESSAGE)
        pending.append(table)
        pending_bytes += table.nbytes
        if pending_bytes >= target_bytes:
            yield pa.concat_tables(pending)
            pending = []
            pending_bytes = 0
    if pending:
        yield pa.concat_tables(pending)


def _spill_records(records: pa.Table, partition_count: int, scratch_directory: str) -> _Spill:
    entry_count = sum(len(chunk.flatten()) for chunk in records["items"].chunks)
    offsets = None
    if "id" in records.column_names and partition_count > 1:
        records, hashes = _combine_by_id(records)
        offsets = find_bucket_bounds(hashes, partition_count)
    scale = pc.max(records["scale"]).as_py() if "scale" in records.column_names else 0
    file = write_shuffle_file(f"{scratch_directory}/records-{filesystem.generate_token()}", records, offsets)
    return _Spill(file, len(records), entry_count, scale)


def _combine_by_id(records: pa.Table) -> tuple[pa.Table, Array]:
    """Sort the records by the hash of their id, and also return those hashes.

    This is a map-side combine: adjacent records that differ only in their entries become one, and share their id.
    """
    ids = combine_chunks(records["id"])
    codes, first_rows, hashes = encode_strings(ids)
    order, id_offsets = sort_by_key(codes, len(first_rows))
    values = take_batch_rows(records.drop_columns("id"), order)
    is_run_start = np.full(len(order), "by" in records.column_names)
    is_run_start[id_offsets[:-1]] = True
    for column in values.columns:
        if not pa.types.is_large_list(column.type):
            is_run_start[1:] |= to_numpy(pc.not_equal(column[1:], column[:-1]))
    run_starts = np.flatnonzero(is_run_start)
    run_offsets = np.append(run_starts, len(order))
    run_codes = codes.take(order.take(run_starts))
    columns = {"id": take_strings(ids, first_rows.take(run_codes))}
    for name, column in zip(values.schema.names, values.columns, strict=True):
        if pa.types.is_large_list(column.type):
            columns[name] = make_list_array(column.offsets.take(run_offsets), column.values)
        else:
            columns[name] = column.take(run_starts)
    return pa.table(columns).select(records.column_names), hashes.take(run_codes)


# Grouping and writing


def _write_transactions(
    executor: Executor,
    spills: list[_Spill],
    options: ReadOptions,
    first_id: int,
    is_persistent: bool,
    directory: str,
    scratch_directory: str,
) -> tuple[Store, list[str]]:
    """Return the store, and the sorted ids of the oversized transactions that it leaves out."""
    files = [spill.file for spill in spills]
    columns = files[0].schema.names
    if any(file.schema.names != columns for file in files):
        raise InputError(MIXED_INPUTS_MESSAGE)
    total_bytes = sum(
        GROUPING_COPIES * spill.file.size + GROUPING_BYTES_PER_ENTRY * spill.entry_count for spill in spills
    )
    required_count = choose_partition_count(executor, total_bytes, options.partition_size)
    sort_key: SortKey = None
    if "id" in columns:
        inputs = _shuffle_records(executor, files, required_count, scratch_directory)
        first_ids = [0] * len(inputs)
        if is_persistent:
            sort_key = "user" if options.session_gap else "id"
    else:  # each record is a whole transaction, so each spill is already a partition
        inputs = [get_shuffle_input([file]) for file in files]
        first_ids = (first_id + compute_offsets([spill.record_count for spill in spills])[:-1]).tolist()

    scale = max(spill.scale for spill in spills) if "scale" in columns else None
    layout = Layout(directory, len(inputs), min(len(inputs), required_count), sort_key, is_temporary=not is_persistent)
    futures = executor.map(
        _group_partition,
        inputs,
        first_ids,
        layout=layout,
        scale=scale,
        session_gap=options.session_gap,
        skip_bad_rows=options.skip_bad_rows,
        scratch_directory=scratch_directory,
    )
    partitions, oversized_ids = zip(*executor.gather(futures, "Grouping"), strict=True)
    remove_shuffle_files(inputs)
    check_range(sum(partition.statistics.absolute_utility for partition in partitions), scale or 0)
    store = replace(
        write_store(executor, partitions, _encode_requested_items, layout, scratch_directory),
        utility_scale=scale,
        has_labels="label" in columns,
        has_file_column="file" in columns,
        has_persons="person" in columns,
    )
    return store, sorted([*ids for ids in oversized_ids])


def _shuffle_records(
    executor: Executor, files: list[ShuffleFile], required_count: int, scratch_directory: str
) -> list[ShuffleInput]:
    """Return each partition's records. Repartition first if the estimate from the input's size was far too low."""
    if required_count > 2 * files[0].partition_count:
        futures = executor.map(
            _repartition_file, files, partition_count=required_count, scratch_directory=scratch_directory
        )
        new_files = executor.gather(futures, "Sorting")
        remove_shuffle_files(files)
        files = new_files
    return shuffle_partitions(files, executor)


def _repartition_file(file: ShuffleFile, partition_count: int, scratch_directory: str) -> ShuffleFile:
    return _spill_records(read_shuffle_file(file), partition_count, scratch_directory).file


def _group_partition(
    records: ShuffleInput,
    first_id: int,
    layout: Layout,
    scale: int | None,
    session_gap: int | None,
    skip_bad_rows: bool,
    scratch_directory: str,
) -> tuple[StagedPartition, tuple[str, ...]]:
    encoded = group_records(
        records.read_batch(), first_id, session_gap, scale, skip_bad_rows, keep_session_times=not layout.is_temporary
    )
    bucket_offsets = find_bucket_bounds(encoded.hashes, layout.bucket_count)
    staged = stage_partition(
        encoded.transactions, encoded.shared, encoded.dictionary, bucket_offsets, scratch_directory
    )
    return staged, encoded.oversized_ids


def _encode_requested_items(bucket: int, requests: pa.RecordBatch) -> tuple[pa.Array, Array]:
    rows, first_requests, _ = encode_strings(requests["item"])
    return take_strings(requests["item"], first_requests), rows
