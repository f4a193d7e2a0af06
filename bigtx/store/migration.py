"""Everything that knows stores and saved input schemas of formats 1 and 2.

A manifest is upgraded in memory whenever it is read. Batches of format 1 are rewritten by the first command that
commits to the store. Neither format has hashes in its input records; `matching.add_missing_hashes` supplies them.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigtx.errors import InputError
from bigtx.execution.executor import Executor
from bigtx.io.discovery import MissingInputError, find_input_files
from bigtx.io.encoding import DAY_COLUMN, build_by_column
from bigtx.io.file import InputFile, normalize_protocol
from bigtx.io.schema import InputSchema
from bigtx.store.batch import Batch, BatchInput, filter_rejects, get_directory_name, write_distinct_values
from bigtx.store.rewrite import PartitionTables, rewrite_store
from bigtx.store.store import SortKey, Store
from bigtx.utils import filesystem
from bigtx.utils.arrays import TEXT, combine_chunks
from bigtx.utils.serialization import Json


class VersionedManifest(Protocol):
    """The part of `Manifest` that an upgrade needs. That class's module imports this one."""

    @property
    def format(self) -> int: ...
    @property
    def reading(self) -> InputSchema: ...


def upgrade_manifest(document: Json) -> Json:
    """Return a manifest document with the keys of the present format. `format` still says how the data is stored."""
    if document["format"] > 1:
        return document
    batches = [
        _create_batch_document(
            get_directory_name(batch["data"]["folder"]),
            batch["inputs"],
            data=batch["data"],
            left_out=batch["left_out"],
            next_id=batch["first_id"] + sum(batch["data"]["partition_sizes"]),
        )
        for batch in document["batches"]
    ]
    expired = []
    if document["expired"]:
        expired.append(_create_batch_document("", document["expired"], data=None, left_out={}, next_id=1))
    upgraded = document | {
        "batches": batches,
        "expired": expired,
        "retired": {},
        "columns": document["data"]["columns"],
        "is_merged": True,  # `data` is the union of the batches, which cannot be merged until they are rewritten
    }
    return upgrade_schema_document(upgraded)


def upgrade_schema_document(document: Json) -> Json:
    """Return a manifest or a model's settings with the saved input schema in the present format."""
    if "form" in document:
        return document
    options = dict(document["input_options"] or {})
    if not document.get("columns"):  # format 1 saved --missing, but applied it only to tables
        options.pop("missing", None)
    return document | {"input_options": options, "form": {"literal": True}}


def _create_batch_document(name: str, records: list[Json], **fields: object) -> Json:
    return {"name": name, "turn": name, "inputs": [{"file": record} for record in records], **fields}


def get_file_identity(record: Json) -> str:
    """Return the `InputFile.identity` of an input record, which format 1 did not save."""
    path = record["path"]
    identity = record.get("identity") or (os.path.realpath(path) if filesystem.is_local(path) else path)
    return normalize_protocol(identity)


def upgrade_batch(
    executor: Executor,
    manifest: VersionedManifest,
    batch: Batch,
    generate_directory: Callable[[], str],
    scratch_directory: str,
) -> Batch:
    """Return a batch of `manifest` in the present format, so that it can be merged. Its old files are not changed."""
    source = batch.data
    if manifest.format > 1 or source is None:
        return batch
    options = manifest.reading.options
    order: SortKey = "user" if options.session_gap else "id"
    if not options.id and executor.submit(_has_row_numbers, source, batch.next_id - source.transaction_count).result():
        order = None
    directory = generate_directory()
    loaders = [partial(_load_partition, source, index, order) for index in source.partitions]
    store = rewrite_store(
        executor, source, loaders, replace(source.layout, directory=directory, sort_key=order), scratch_directory
    )
    store = replace(store, profile_columns=manifest.reading.profile_columns)
    write_distinct_values(executor, store)
    filter_rejects(executor, source.directory, directory, lambda row: True)
    return replace(batch, name=get_directory_name(directory), data=store)


def _has_row_numbers(store: Store, first_id: int) -> bool:
    """Return whether the ids are row numbers. Even without --id, a Parquet file may have had ids of its own."""
    ids = combine_chunks(store.read_partition(0, "id")["id"])
    return len(ids) > 0 and bool(ids.equals(pa.array(first_id + np.arange(len(ids))).cast(TEXT)))


def _load_partition(store: Store, index: int, order: SortKey) -> PartitionTables:
    """Read a partition of format 1 with the present columns.

    Format 1 kept only a session's start time, in its id. That also serves as the session's end and its day.
    """
    table = store.read_partition(index)
    if order != "user":
        return PartitionTables(table)
    id_parts = pc.split_pattern(combine_chunks(table["id"]), "@", max_splits=1, reverse=True)
    start_times = pc.list_element(id_parts, 1).cast(pa.timestamp("ms"))
    table = table.append_column("by", build_by_column({DAY_COLUMN: start_times.cast(pa.date32()).cast(TEXT)}))
    milliseconds = start_times.cast(pa.int64())
    return PartitionTables(table.append_column("start", milliseconds).append_column("end", milliseconds))


def find_files_to_reread(
    batch: Batch, replaced: Sequence[BatchInput], input_files: Sequence[InputFile]
) -> list[InputFile]:
    """Return the other files of `batch` that must be read again for `replaced` to be removed from it.

    Only a batch that was read in format 1 needs any, because it has no `file` column.
    """
    if batch.data is None or batch.data.has_file_column:
        return []
    files_by_path = {str(file): file for file in input_files}
    files = []
    for path in (batch_input.file["path"] for batch_input in batch.inputs if batch_input not in replaced):
        try:
            files.append(files_by_path.get(path) or find_input_files([path])[0])
        except MissingInputError:
            raise InputError(
                f"{replaced[0].file['path']} was read together with {path}, which is gone, by a version that did not "
                "keep their rows apart. Restore that file, or put an empty one in its place to drop its rows."
            ) from None
    return files
