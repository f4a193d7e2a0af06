"""The shuffle: tables pass from writer tasks to reader tasks through files, and each reader fetches only its own bytes.

    files  = executor.gather(executor.map(write_part, ...))    each task calls `write_shuffle_file`
    inputs = shuffle_partitions(files, executor)               one `ShuffleInput` for each output partition
    executor.map(read_part, inputs)                            each task calls `read_batch`

Every writer splits its table into the same output partitions. Reading those directly takes writers × partitions
requests. So with many partitions, a writer splits only between a few groups of them, and relay tasks split each group
further, in as many stages as it takes. A file then has a bounded number of slices, and the requests grow with
writers × stages.

Unlike Dask's P2P shuffle, it does not restart when a worker leaves, and it uses workers that join.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise

import numpy as np
import pyarrow as pa

from bigtx.execution.executor import Executor, SerialExecutor
from bigtx.utils import filesystem
from bigtx.utils.arrays import (
    combine_chunks,
    compute_offsets,
    expand_row_indices,
    sort_by_key,
    take_batch_rows,
    to_numpy,
)
from bigtx.utils.jit import Array

# With more slices in a file, small reads cost more than a relay stage, which copies all data once.
MAX_LOCAL_SLICES = 512
MAX_REMOTE_SLICES = 128  # a remote read costs about twenty times the CPU time of a local one
MIN_RELAY_BYTES = 2**20  # a relay reads as much as the largest writer wrote, and at least this, to be worth a task
PARTITION_COLUMN = "#partition"  # where a relayed row goes
WRITER_COLUMN = "#writer"  # where it came from


@dataclass(frozen=True)
class ShuffleFile:
    """An Arrow IPC stream with one record batch for each non-empty slice."""

    url: str
    schema: pa.Schema
    offsets: Array  # int64 (n_slices + 1,), in bytes
    partition_count: int
    partitions_per_slice: int

    @property
    def size(self) -> int:
        return int(self.offsets[-1])


@dataclass(frozen=True)
class ShuffleInput:
    """The byte ranges that one task reads."""

    schema: pa.Schema
    ranges: list[filesystem.ByteRange]
    writer_count: int = 0  # if relays have merged the writers' slices; otherwise there is one range for each writer

    def read_batch(self) -> pa.RecordBatch:
        """Return the rows of all writers, in order of writer."""
        return self.read_with_offsets()[0]

    def read_with_offsets(self) -> tuple[pa.RecordBatch, Array]:
        """Return the rows, and the offsets of each writer's. Those partition a shuffle file that replies to them."""
        slices = self._read_slices()
        batch = slices[0] if len(slices) == 1 else pa.concat_batches(slices)
        if not self.writer_count:
            return batch, compute_offsets(list(map(len, slices)))
        offsets = np.searchsorted(to_numpy(batch[WRITER_COLUMN]), np.arange(self.writer_count + 1))
        return batch.drop_columns([WRITER_COLUMN]), offsets

    def read_by_writer(self) -> list[pa.RecordBatch]:
        """Return one batch for each writer."""
        if not self.writer_count:
            return self._read_slices()
        batch, offsets = self.read_with_offsets()
        return [batch[start:end] for start, end in pairwise(offsets)]

    def _read_slices(self) -> list[pa.RecordBatch]:
        buffers = iter(filesystem.read_buffers([(url, start, end) for url, start, end in self.ranges if start < end]))
        empty_batch = _make_empty_batch(self.schema)
        return [
            pa.ipc.read_record_batch(next(buffers), self.schema) if start < end else empty_batch
            for _, start, end in self.ranges
        ]


def write_shuffle_file(url: str, table: pa.Table, offsets: Array | Sequence[int] | None = None) -> ShuffleFile:
    """Write `table`, whose rows from `offsets[i]` to `offsets[i + 1]` belong to partition `i`. The default is one."""
    batch = pa.record_batch([combine_chunks(column) for column in table.columns], schema=table.schema)
    row_offsets = np.array((0, len(batch)) if offsets is None else offsets)
    partition_count = len(row_offsets) - 1
    max_slices = MAX_LOCAL_SLICES if filesystem.is_local(url) else MAX_REMOTE_SLICES
    if partition_count <= max_slices:
        return _write_slices(url, batch, row_offsets, partition_count, 1)
    stage_count = math.ceil(math.log(partition_count, max_slices))
    fan_out = math.ceil(partition_count ** (1 / stage_count))
    partitions_per_slice = fan_out ** (stage_count - 1)
    batch = batch[row_offsets[0] : row_offsets[-1]]
    row_offsets = row_offsets - row_offsets[0]
    batch = batch.append_column(PARTITION_COLUMN, pa.array(expand_row_indices(row_offsets).astype(np.int32)))
    first_partitions = np.minimum(np.arange(fan_out + 1) * partitions_per_slice, partition_count)
    return _write_slices(url, batch, row_offsets[first_partitions], partition_count, partitions_per_slice)


def shuffle_partitions(files: Sequence[ShuffleFile], executor: Executor | None = None) -> list[ShuffleInput]:
    """Return each partition's input from all `files`. Without an `executor`, any relays run in this process."""
    executor = executor or SerialExecutor()
    relay_bytes = max(MIN_RELAY_BYTES, *(file.size for file in files))
    fan_out = len(files[0].offsets) - 1
    groups = [list(files)]  # each has the files of one range of partitions
    writer_count = 0
    while (partitions_per_slice := groups[0][0].partitions_per_slice) > 1:
        relays_by_group = [
            _split_input(get_shuffle_input(group, index), relay_bytes) for group in groups for index in range(fan_out)
        ]
        first_writers, relay_inputs = zip(*chain.from_iterable(relays_by_group), strict=True)
        futures = executor.map(
            _relay_slices,
            relay_inputs,
            first_writers,
            fan_out=fan_out,
            partitions_per_slice=partitions_per_slice // fan_out,
        )
        relayed_files = iter(executor.gather(futures, "Shuffling"))
        remove_shuffle_files(chain.from_iterable(groups))
        groups = [list(islice(relayed_files, len(relays))) for relays in relays_by_group]
        writer_count = len(files)
    inputs = [get_shuffle_input(group, index, writer_count) for group in groups for index in range(fan_out)]
    return inputs[: files[0].partition_count]


def get_shuffle_input(files: Sequence[ShuffleFile], slice_index: int = 0, writer_count: int = 0) -> ShuffleInput:
    """Return the input that has the slice at `slice_index` of each of `files`."""
    ranges = [(file.url, int(file.offsets[slice_index]), int(file.offsets[slice_index + 1])) for file in files]
    return ShuffleInput(files[0].schema, ranges, writer_count)


def read_shuffle_file(file: ShuffleFile) -> pa.Table:
    """Read the rows of all of a file's partitions."""
    table = pa.ipc.open_stream(filesystem.read_buffer(file.url)).read_all()
    return table.drop_columns([PARTITION_COLUMN]) if file.partitions_per_slice > 1 else table


def remove_shuffle_files(sources: Iterable[ShuffleFile | ShuffleInput]) -> None:
    """Remove the files behind `sources`. Every task that reads them must have finished."""
    urls: set[str] = set()
    for source in sources:
        if isinstance(source, ShuffleFile):
            urls.add(source.url)
        else:
            urls.update(url for url, _, _ in source.ranges)
    filesystem.remove_files(list(urls))


def _write_slices(
    url: str, batch: pa.RecordBatch, row_offsets: Array, partition_count: int, partitions_per_slice: int
) -> ShuffleFile:
    with filesystem.open_atomic_file(url) as file:
        stream = pa.ipc.new_stream(file, batch.schema)
        stream.write_batch(_make_empty_batch(batch.schema))  # puts the stream's header before the first slice
        byte_offsets = [file.tell()]
        for start, end in pairwise(row_offsets.tolist()):
            if start < end:
                stream.write_batch(batch[start:end])
            byte_offsets.append(file.tell())
    return ShuffleFile(url, batch.schema, np.array(byte_offsets), partition_count, partitions_per_slice)


def _make_empty_batch(schema: pa.Schema) -> pa.RecordBatch:
    return pa.record_batch([pa.nulls(0, data_type) for data_type in schema.types], schema=schema)


def _split_input(shuffle_input: ShuffleInput, target_bytes: int) -> list[tuple[int, ShuffleInput]]:
    """Split the ranges into runs of about `target_bytes`, and return each with the index of its first range."""
    byte_offsets = compute_offsets([end - start for _, start, end in shuffle_input.ranges])[:-1]
    starts = np.unique(byte_offsets // target_bytes, return_index=True)[1].tolist()
    return [
        (start, ShuffleInput(shuffle_input.schema, shuffle_input.ranges[start:end]))
        for start, end in pairwise([*starts, len(byte_offsets)])
    ]


def _relay_slices(relay_input: ShuffleInput, first_writer: int, fan_out: int, partitions_per_slice: int) -> ShuffleFile:
    """Write the rows of one range of partitions again, split into `fan_out` narrower ranges."""
    batch, writer_offsets = relay_input.read_with_offsets()
    if WRITER_COLUMN not in batch.schema.names:
        writers = first_writer + expand_row_indices(writer_offsets)
        batch = batch.append_column(WRITER_COLUMN, pa.array(writers.astype(np.int32)))
    order, row_offsets = sort_by_key(to_numpy(batch[PARTITION_COLUMN]) // partitions_per_slice % fan_out, fan_out)
    if partitions_per_slice == 1:
        batch = batch.drop_columns([PARTITION_COLUMN])
    directory = relay_input.ranges[0][0].rpartition("/")[0]
    url = f"{directory}/relay-{filesystem.generate_token()}"
    return _write_slices(
        url, take_batch_rows(batch, order), row_offsets, fan_out * partitions_per_slice, partitions_per_slice
    )
