"""A numeric table, parsed once into scratch files of raw floats, which each later pass reads without decoding."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, override

import numpy as np
import pyarrow as pa

from bigtx.errors import escape_unprintable
from bigtx.execution.executor import Executor
from bigtx.execution.progress import logger
from bigtx.execution.shuffle import ShuffleFile, get_shuffle_input, write_shuffle_file
from bigtx.io.file import InputFile
from bigtx.io.numbers import parse_floats
from bigtx.io.planning import InputSplit, make_empty_input_error, plan_read
from bigtx.io.reader import SplitReport, create_split_report, describe_input, merge_split_reports
from bigtx.io.records import format_items, read_ids_and_labels
from bigtx.io.rows import ReadStatistics, Rows
from bigtx.io.schema import InputSchema
from bigtx.store.build import SPILLS_PER_PARTITION
from bigtx.store.store import Dataset, Totals
from bigtx.utils import filesystem
from bigtx.utils.arrays import TEXT, compute_offsets
from bigtx.utils.jit import Array


class Block(NamedTuple):
    values: Array  # float64 (n_columns, n_rows), NaN where a cell is missing
    ids: pa.Table  # `id` and `label`, as far as the input has them


@dataclass(frozen=True)
class MatrixPartition:
    """A file of the concatenated `values` of some blocks, and one of their `ids` if those have any column."""

    url: str
    block_sizes: list[int]
    column_count: int
    ids_file: ShuffleFile | None

    def read_blocks(self) -> list[Array]:
        cells = np.frombuffer(filesystem.read_buffer(self.url), float)
        block_starts = self.column_count * np.cumsum(self.block_sizes)[:-1]
        return [block.reshape(self.column_count, -1) for block in np.split(cells, block_starts)]

    def read_rows(self, rows: Array) -> Array:
        rows_by_block = _split_rows(rows, compute_offsets(self.block_sizes))
        return np.hstack([block[:, indices] for block, indices in zip(self.read_blocks(), rows_by_block, strict=True)])


@dataclass(frozen=True)
class Matrix(Dataset):
    columns: list[str]
    parts: list[MatrixPartition]
    minimums: Array  # float64 (n_columns,), NaN for an empty column
    maximums: Array

    @property
    @override
    def row_bounds(self) -> Array:
        return compute_offsets([sum(part.block_sizes) for part in self.parts])

    @override
    def read_ids(self, partition: int) -> pa.Table:
        file = self.parts[partition].ids_file
        batch = get_shuffle_input([file]).read_batch() if file else pa.record_batch({})
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        if "id" not in columns:
            columns = {"id": pa.array(np.arange(*self.get_row_range(partition)) + 1).cast(TEXT), **columns}
        return pa.table(columns)

    @override
    def get_totals(self) -> Totals:
        return Totals(self.transaction_count, columns=self.columns)

    def take_rows(self, executor: Executor, rows: Array) -> Array:
        """Fetch a few ascending `rows`, as an array of shape (n_columns, n_rows)."""
        futures = executor.map(MatrixPartition.read_rows, self.parts, _split_rows(rows, self.row_bounds))
        return np.hstack(executor.gather(futures))


def _split_rows(rows: Array, bounds: Array) -> list[Array]:
    """Split ascending `rows` at `bounds`, and make each part relative to its lower bound."""
    slices = pairwise(np.searchsorted(rows, bounds))
    return [rows[start:end] - first_row for (start, end), first_row in zip(slices, bounds[:-1], strict=True)]


class _TaskOutput(NamedTuple):
    partitions: list[MatrixPartition]
    extremes: list[Array]  # the minimum and the maximum of each column, unless there was no row
    reports: list[SplitReport]


def read_matrix(
    executor: Executor, inputs: list[InputFile], reading: InputSchema, directory: str, scratch_directory: str
) -> tuple[Matrix, Counter[str], InputSchema]:
    """Return the table, the counts of what was left out, and `reading` with what was inferred from the files."""
    read_plan = plan_read(executor, inputs, replace(reading, cell_kind="numbers"))
    if not read_plan.splits:
        raise make_empty_input_error(inputs, +read_plan.left_out)
    columns = read_plan.schema.columns or []
    reading = replace(read_plan.schema, description=describe_input(read_plan.splits[0]))
    logger.info("%s", escape_unprintable(str(reading.description)))
    futures = executor.map(_read_splits, read_plan.group_splits(executor), scratch_directory=scratch_directory)
    outputs = executor.gather(futures, "Reading")
    left_out = merge_split_reports(read_plan, [*output.reports for output in outputs], f"{directory}/rejects")
    partitions = [*output.partitions for output in outputs]
    if not partitions:
        raise make_empty_input_error(inputs, left_out)
    extremes = [*output.extremes for output in outputs]
    matrix = Matrix(columns, partitions, np.fmin.reduce(extremes), np.fmax.reduce(extremes))
    first_row = executor.submit(MatrixPartition.read_rows, partitions[0], np.zeros(1, int)).result()[:, 0].tolist()
    return (
        matrix,
        Counter(left_out),
        replace(reading, first_transaction=format_items(dict(zip(columns, first_row, strict=True)))),
    )


def parse_block(split: InputSplit, rows: Rows) -> Block:
    """Parse the valid `rows`."""
    reading = split.schema
    mapping = split.mapping
    positions = dict(zip(mapping.feature_names, mapping.features, strict=True))
    missing_values = reading.options.table_missing_markers
    values = np.stack(
        [parse_floats(rows, positions[name], name, mapping.decimal, missing_values) for name in reading.columns or []]
    )
    is_missing = np.isnan(values)
    rows.skip_blank(is_missing.all(axis=0))
    ids = read_ids_and_labels(mapping, rows, reading.options.missing)
    rows.statistics.left_out["filled_cells"] += (
        int(np.count_nonzero(is_missing[:, rows.is_valid])) if is_missing.any() else 0
    )
    if not rows.is_valid.all():
        values = np.ascontiguousarray(values[:, rows.is_valid])
        ids = {name: column.filter(rows.is_valid) for name, column in ids.items()}
    return Block(values, pa.table(ids))


def _read_splits(splits: list[InputSplit], scratch_directory: str) -> _TaskOutput:
    options = splits[0].schema.options
    statistics = [ReadStatistics(options.skip_bad_rows) for _ in splits]
    partitions = []
    extremes = []
    pending: list[Block] = []
    pending_bytes = 0
    for block in _iterate_blocks(splits, statistics):
        extremes += [np.fmin.reduce(block.values, axis=1), np.fmax.reduce(block.values, axis=1)]
        pending.append(block)
        pending_bytes += block.values.nbytes
        if pending_bytes > options.partition_size // SPILLS_PER_PARTITION:
            partitions.append(_write_partition(pending, scratch_directory))
            pending = []
            pending_bytes = 0
    if pending:
        partitions.append(_write_partition(pending, scratch_directory))
    if extremes:
        extremes = [np.fmin.reduce(extremes), np.fmax.reduce(extremes)]
    reports = [create_split_report(split_statistics, scratch_directory) for split_statistics in statistics]
    return _TaskOutput(partitions, extremes, reports)


def _iterate_blocks(splits: list[InputSplit], statistics: list[ReadStatistics]) -> Iterator[Block]:
    for split, split_statistics in zip(splits, statistics, strict=True):
        with split.read(split_statistics) as chunks:
            for rows in chunks:
                block = parse_block(split, rows)
                if block.values.size:
                    yield block


def _write_partition(blocks: list[Block], scratch_directory: str) -> MatrixPartition:
    url = f"{scratch_directory}/matrix-{filesystem.generate_token()}"
    filesystem.write_bytes(url, *(block.values.data.cast("B") for block in blocks))
    ids = pa.concat_tables(block.ids for block in blocks)
    ids_file = write_shuffle_file(f"{url}-ids", ids) if ids.num_columns else None
    return MatrixPartition(url, [block.values.shape[1] for block in blocks], len(blocks[0].values), ids_file)
