"""Batches. A batch holds what one ingest or append read, in its own directory, so it can be replaced or expire."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, Self

import pyarrow as pa

from bigtx.execution.executor import Executor
from bigtx.io.file import InputFile
from bigtx.io.fingerprints import PREFIX_KEYS, build_file_records
from bigtx.io.schema import InputSchema
from bigtx.store.build import OVERSIZED_KEY, build_store
from bigtx.store.erasure_log import ErasureLog
from bigtx.store.rewrite import edit_batch, remove_input_files
from bigtx.store.store import MULTIPLE_FILES, Layout, Store
from bigtx.utils import filesystem
from bigtx.utils.arrays import TEXT, combine_chunks, flatten_lists
from bigtx.utils.parquet import read_parquet, write_parquet
from bigtx.utils.serialization import Json

VALUES_FILE = "values.parquet"  # the distinct values of a batch's `by` column
REJECTS_FILE_NAME = re.compile(r"(part-\d+|transactions)\.jsonl")


class RetentionPeriod(NamedTuple):
    """Batches that expire together: those of one day, or one undated batch and its corrections."""

    name: str
    day: str | None

    @classmethod
    def from_day(cls, day: str | None) -> Self:
        return cls(day or filesystem.generate_token(), day)


@dataclass(frozen=True)
class BatchInput:
    """A file or frame that a batch was read from. The field names are keys of the manifest."""

    file: Json  # the input record: `InputFile.describe()` and the hashes of io/fingerprints.py; a frame has no `size`
    number: int = 0  # its value in the batch's `file` column
    left_out: dict[str, int] = field(default_factory=dict)

    @property
    def original_path(self) -> str:
        """The path at which the file was read, which its rejected rows name."""
        return str(self.file.get("original_path", self.file["path"]))


@dataclass(frozen=True)
class Batch:
    """The field names are keys of the manifest."""

    name: str  # of its directory, which changes whenever the batch does; empty once a batch without data has expired
    inputs: list[BatchInput]
    data: Store | None  # None if the inputs had no entries, or the batch has expired
    left_out: dict[str, int]
    next_id: int  # the first row number of a later batch whose rows have no id
    turn: str  # the name of its retention period
    day: str | None = None
    expired_on: str | None = None  # the store's last day when the batch expired

    @property
    def period(self) -> RetentionPeriod:
        return RetentionPeriod(self.turn, self.day)


def get_data_directory(root: str, name: str) -> str:
    return f"{root}/data/{name}"


def get_directory_name(directory: str) -> str:
    return directory.rpartition("/")[2]


def list_stores(batches: Iterable[Batch]) -> list[Store]:
    return [batch.data for batch in batches if batch.data]


def sum_left_out(sources: Iterable[Batch | BatchInput]) -> dict[str, int]:
    return dict(sum((Counter(source.left_out) for source in sources), Counter[str]()))


@dataclass(frozen=True)
class BatchWriter:
    """Writes new batches of the store at `root`. They are not part of it until a manifest that lists them commits."""

    root: str
    erasures: ErasureLog | None
    executor: Executor
    scratch_directory: str
    generate_directory: Callable[[], str]
    time_stage: Callable[[str], AbstractContextManager[None]]

    def read_inputs(
        self,
        input_files: list[InputFile],
        frame_record: Json | None,
        reading: InputSchema,
        period: RetentionPeriod,
        first_id: int = 1,
    ) -> tuple[Batch, InputSchema]:
        """Return a batch of `input_files`, and `reading` with what was inferred from them.

        With `frame_record`, the files are the scratch files of one frame, and count as one input.
        """
        directory = self.generate_directory()
        with self.time_stage("ingest"):
            records = [frame_record] if frame_record else build_file_records(self.executor, input_files)
            filters = self.erasures.create_filters(period.name, period.day, records) if self.erasures else []
            store, left_out, left_out_by_file, reading = build_store(
                self.executor,
                input_files,
                reading,
                directory,
                self.scratch_directory,
                first_id,
                is_persistent=True,
                has_file_column=len(records) > 1,
                filters=filters * len(input_files) if frame_record else filters,
            )
            if store:
                write_distinct_values(self.executor, store)
            inputs = [BatchInput(record, index, dict(left_out_by_file[index])) for index, record in enumerate(records)]
            inputs = drop_empty_prefixes(self.executor, inputs, store)
        next_id = first_id + (store.transaction_count if store else 0) + left_out.get(OVERSIZED_KEY, 0)
        return Batch(get_directory_name(directory), inputs, store, left_out, next_id, *period), reading

    def remove_inputs(self, batch: Batch, removed: list[BatchInput], session_gap: int | None) -> Batch:
        """Rewrite `batch` without the rows of the `removed` inputs. The other inputs are not read, and may be gone."""
        directory = self.generate_directory()
        removed_paths = {batch_input.original_path for batch_input in removed}
        store = None
        with self.time_stage("replace"):
            if batch.data:
                edit = partial(remove_input_files, [batch_input.number for batch_input in removed], session_gap)
                store = edit_batch(self.executor, batch.data, edit, directory, self.scratch_directory)
                write_distinct_values(self.executor, store)
            source = get_data_directory(self.root, batch.name)
            filter_rejects(self.executor, source, directory, lambda row: row.get("file") not in removed_paths)
        return replace(
            batch,
            name=get_directory_name(directory),
            inputs=[batch_input for batch_input in batch.inputs if batch_input not in removed],
            data=store if store and store.entry_count else None,
            left_out=dict(Counter(batch.left_out) - Counter(sum_left_out(removed))),
        )


def drop_empty_prefixes(executor: Executor, inputs: list[BatchInput], store: Store | None) -> list[BatchInput]:
    """Remove the prefix hash of each input that has no rows in `store`. A bare header is a prefix of any later file."""
    if store is None:
        nonempty_numbers = set[int]()
    elif store.has_file_column:
        futures = executor.map(_read_file_numbers, store.partitions, layout=store.layout)
        nonempty_numbers = set[int]().union(*executor.gather(futures))
    else:
        return inputs
    return [
        batch_input
        if batch_input.number in nonempty_numbers
        else replace(
            batch_input, file={key: value for key, value in batch_input.file.items() if key not in PREFIX_KEYS}
        )
        for batch_input in inputs
    ]


def _read_file_numbers(partition_index: int, layout: Layout) -> set[int]:
    numbers = set(layout.read_table("transactions", partition_index, ["file"])["file"].unique().to_pylist())
    if MULTIPLE_FILES in numbers:
        numbers.update(layout.read_table("shared", partition_index, ["file"])["file"].unique().to_pylist())
    return numbers


def write_distinct_values(executor: Executor, store: Store) -> None:
    """Save the distinct values of the `by` column beside a batch, so that an append can count them without a scan."""
    if store.profile_columns:
        task_count = min(executor.thread_count, len(store.partitions))
        partition_groups = [store.partitions[start::task_count] for start in range(task_count)]
        values = executor.gather(executor.map(_find_distinct_values, partition_groups, layout=store.layout))
        write_parquet(f"{store.directory}/{VALUES_FILE}", pa.table({"value": _merge_distinct(values)}))


def read_distinct_values(stores: Sequence[Store]) -> pa.Array:
    return _merge_distinct(
        combine_chunks(read_parquet(f"{store.directory}/{VALUES_FILE}")["value"]) for store in stores
    )


def _find_distinct_values(partitions: range, layout: Layout) -> pa.Array:
    return _merge_distinct(
        flatten_lists(layout.read_table("transactions", index, ["by"])["by"])[1] for index in partitions
    )


def _merge_distinct(arrays: Iterable[pa.Array]) -> pa.Array:
    """Return the distinct values of `arrays`, holding only one of them at a time."""
    distinct = pa.array([], TEXT)
    for array in arrays:
        distinct = pa.concat_arrays([distinct, array.unique()]).unique()
    return distinct


def filter_rejects(executor: Executor, source: str, target: str | None, keep: Callable[[Json], bool]) -> int:
    """Copy the rejected rows that satisfy `keep` from directory `source` to `target`, and count the other rows.

    If `target` is None, only count.
    """
    names = list(filter(REJECTS_FILE_NAME.fullmatch, filesystem.list_directory(f"{source}/rejects")))
    if names and target:
        filesystem.make_directory(f"{target}/rejects")
    return sum(executor.gather(executor.map(_filter_rejects_file, names, source=source, target=target, keep=keep)))


def _filter_rejects_file(name: str, source: str, target: str | None, keep: Callable[[Json], bool]) -> int:
    lines = filesystem.read_bytes(f"{source}/rejects/{name}").splitlines(keepends=True)
    kept_lines = [line for line in lines if keep(json.loads(line))]
    if kept_lines and target:
        filesystem.write_bytes(f"{target}/rejects/{name}", b"".join(kept_lines))
    return len(lines) - len(kept_lines)
