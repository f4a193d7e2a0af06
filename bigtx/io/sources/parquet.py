"""Parquet files, with column projection, row-group pruning by --where, and verification of page checksums."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from bigtx.io.file import REQUEST_BYTES, START_BYTES, InputFile
from bigtx.io.filters import is_range_excluded
from bigtx.io.rows import ReadStatistics, Rows
from bigtx.io.sources.arrow import ArrowSource, describe_schema
from bigtx.io.sources.base import Span
from bigtx.options.input import Condition
from bigtx.utils import filesystem
from bigtx.utils.arrays import compute_offsets

BYTES_PER_VALUE = 8  # of a decoded number or offset; in the file it may take far less than a byte
SAMPLE_VALUES = 4096  # read from a string column to estimate its value sizes
MAX_CHUNK_OVERSHOOT = 8  # the factor by which a chunk may exceed `chunk_size` if every string has the maximum length
LIST_PATH_LEVELS = re.compile(r"\.(list\.[^.]+|bag\.[^.]+|array)(?=\.|$)")  # what a list adds to its values' path


@dataclass(frozen=True, kw_only=True)
class ParquetSource(ArrowSource):
    """Its spans are ranges of row groups."""

    row_counts: tuple[int, ...]  # of every row group
    row_groups: tuple[int, ...]  # the indices of those to read
    bytes_per_row: float  # converts `chunk_size` to a batch size
    metadata: Any = None  # the file's footer, kept only during planning

    format = "Parquet"

    @property
    def has_rows(self) -> bool:
        return bool(self.row_groups)

    def prune_rows(self, conditions: Sequence[tuple[int, Condition]]) -> Self:
        row_groups = self.row_groups
        for index, condition in conditions:
            if index < 0 or index in self.list_columns:
                continue
            leaves = self._find_leaves(self.metadata, [index])
            if len(leaves) == 1:
                row_groups = tuple(
                    group
                    for group in row_groups
                    if not _is_excluded(self.metadata.row_group(group).column(leaves[0]).statistics, condition)
                )
        pruned_count = sum(self.row_counts) - sum(self.row_counts[group] for group in row_groups)
        return replace(self, row_groups=row_groups, left_out={"rows_filtered": pruned_count} if pruned_count else {})

    def estimate_size(self, column_indices: Sequence[int]) -> Self:
        source = replace(self, file=replace(self.file, head=b""), metadata=None, size=0, value_count=0)
        if not self.row_groups:
            return source
        leaves = self._find_leaves(self.metadata, [index for index in column_indices if index >= 0])
        with _open_stream(self.file) as stream:
            value_sizes = [_estimate_value_sizes(stream, self.metadata, self.row_groups, leaf) for leaf in leaves]
        mean_sizes, max_sizes = np.array(value_sizes).reshape(-1, 2).T
        groups = [self.metadata.row_group(group) for group in self.row_groups]
        row_counts = np.array([group.num_rows for group in groups])
        value_counts = np.array([[group.column(leaf).num_values for leaf in leaves] for group in groups])
        leaf_totals = value_counts.sum(axis=0)
        row_sizes = value_counts @ np.maximum(mean_sizes, max_sizes / MAX_CHUNK_OVERSHOOT) / row_counts
        return replace(
            source,
            size=int(max(row_counts.sum(), leaf_totals @ mean_sizes)),
            value_count=int(leaf_totals.max(initial=row_counts.sum())),
            bytes_per_row=float(row_sizes.max(initial=BYTES_PER_VALUE)),
        )

    def _find_leaves(self, metadata: Any, column_indices: Sequence[int]) -> list[int]:
        """Return the physical (leaf) columns that store `column_indices`. A map key needs the whole map."""
        leaves_by_prefix = defaultdict[str, list[int]](list)
        for leaf in range(metadata.num_columns):
            parts = LIST_PATH_LEVELS.sub("", metadata.schema.column(leaf).path).split(".")
            for depth in range(len(parts)):
                leaves_by_prefix[".".join(parts[: depth + 1])].append(leaf)
        leaves = set()
        for index in column_indices:
            path = self.paths[index]
            leaves.update(leaves_by_prefix[".".join(path)] or leaves_by_prefix[path[0]])
        return sorted(leaves)

    def plan_split_offsets(self, span_size: int) -> list[int]:
        row_counts = [self.row_counts[group] for group in self.row_groups]
        span_indices = compute_offsets(row_counts)[:-1] * (self.size / max(1, sum(row_counts))) // span_size
        _, span_starts = np.unique(span_indices, return_index=True)
        return [self.row_groups[index] for index in span_starts[1:].tolist()]

    def get_spans(self, boundaries: Sequence[int]) -> list[Span]:
        """Return runs of consecutive row groups, so a pruned row group also ends a span."""
        span_starts = set(boundaries)
        spans: list[Span] = []
        for group in self.row_groups:
            if spans and spans[-1][1] == group and group not in span_starts:
                spans[-1] = (spans[-1][0], group + 1)
            else:
                spans.append((group, group + 1))
        return spans

    def read(
        self, span: Span, column_indices: Sequence[int], chunk_size: int, statistics: ReadStatistics
    ) -> Iterator[Rows]:
        max_buffer_size = 2**20 if filesystem.is_local(self.file.url) else REQUEST_BYTES
        buffer_size = max(START_BYTES, min(chunk_size, max_buffer_size))
        batch_size = max(1, int(chunk_size / self.bytes_per_row))
        with _open_stream(self.file) as stream:
            reader = _open_reader(stream, metadata=self.metadata, buffer_size=buffer_size, pre_buffer=False)
            leaves = self._find_leaves(reader.metadata, column_indices)
            leaf_paths = [reader.metadata.schema.column(leaf).path for leaf in leaves]
            for batch in reader.iter_batches(batch_size, range(*span), leaf_paths, use_threads=False):
                yield self.convert_batch(batch, column_indices, statistics.line_count, statistics)
                statistics.line_count += len(batch)

    def count_lines_before(self, span: Span) -> int:
        return sum(self.row_counts[: span[0]])


def open_parquet(file: InputFile, named_columns: Sequence[str]) -> ParquetSource | None:
    """Return None if `file` has no rows."""
    file = _prefetch_small_file(file)
    with _open_stream(file) as stream:
        reader = _open_reader(stream)
        schema = reader.schema_arrow
        metadata = reader.metadata
    if not metadata.num_rows:
        return None
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    size = sum(group.total_byte_size for group in groups)
    first_group_values = sum(groups[0].column(leaf).num_values for leaf in range(metadata.num_columns))
    values_per_row = first_group_values / max(1, groups[0].num_rows)
    return ParquetSource(
        file=file,
        metadata=metadata,
        size=size,
        value_count=metadata.num_rows,
        row_counts=tuple(group.num_rows for group in groups),
        row_groups=tuple(index for index, group in enumerate(groups) if group.num_rows),
        bytes_per_row=max(1, size / metadata.num_rows, values_per_row * BYTES_PER_VALUE),
        **describe_schema(schema, named_columns),
    )


def _prefetch_small_file(file: InputFile) -> InputFile:
    """Fetch a small remote file with one request, instead of one for each column."""
    if filesystem.is_local(file.url) or file.size > REQUEST_BYTES:
        return file
    with file.open_raw() as stream:
        return replace(file, head=stream.read(file.size))


def _open_stream(file: InputFile) -> Any:
    with file.translate_errors():
        return pa.OSFile(file.url) if filesystem.is_local(file.url) else _prefetch_small_file(file).open_raw()


def _open_reader(stream: Any, **options: Any) -> pq.ParquetFile:
    """By default Arrow ignores page checksums, and decodes a corrupt page into wrong values."""
    return pq.ParquetFile(stream, page_checksum_verification=True, **options)


def _is_excluded(column_statistics: Any, condition: Condition) -> bool:
    """Return whether the minimum and maximum of a column chunk prove that no row meets `condition`."""
    if not (column_statistics and column_statistics.has_min_max):
        return False
    try:
        return is_range_excluded(condition, column_statistics.min, column_statistics.max)
    except ValueError:  # nanosecond timestamps convert to Python only if pandas is installed
        return False


def _estimate_value_sizes(stream: Any, metadata: Any, row_groups: Sequence[int], leaf: int) -> tuple[float, float]:
    """Estimate the mean and the maximum decoded size in bytes of the values of column `leaf`.

    The footer has only encoded sizes, and dictionary encoding stores a long string once for all rows. So this reads the
    dictionary and the first values of two row groups: the first, and the one with the most encoded bytes per value.
    """
    column = metadata.schema.column(leaf)
    if column.physical_type != "BYTE_ARRAY":
        size = max(BYTES_PER_VALUE, column.length)
        return size, size
    chunks = {group: metadata.row_group(group).column(leaf) for group in row_groups}
    encoded_sizes = {group: chunk.total_uncompressed_size / max(1, chunk.num_values) for group, chunk in chunks.items()}
    weights = [chunk.num_values + 1 for chunk in chunks.values()]
    mean_size = float(np.average(list(encoded_sizes.values()), weights=weights))
    max_size = 0
    for group in {row_groups[0], max(encoded_sizes, key=encoded_sizes.__getitem__)}:
        chunk = chunks[group]
        has_dictionary = chunk.has_dictionary_page and not any("DELTA" in encoding for encoding in chunk.encodings)
        dictionary_leaves = [leaf] if has_dictionary else []
        reader = _open_reader(stream, metadata=metadata, read_dictionary=dictionary_leaves, buffer_size=2**18)
        row_count = max(1, SAMPLE_VALUES * metadata.row_group(group).num_rows // max(1, chunk.num_values))
        values = next(reader.iter_batches(row_count, [group], [column.path], use_threads=False)).column(0)
        while pa.types.is_nested(values.type):
            values = values.field(0) if pa.types.is_struct(values.type) else values.values
        is_dictionary = pa.types.is_dictionary(values.type)
        with suppress(pa.ArrowNotImplementedError):  # such as for decimals, which are short
            lengths = pc.binary_length(values.dictionary if is_dictionary else values)
            row_lengths = lengths.take(values.indices) if is_dictionary else lengths
            mean_size = max(mean_size, pc.mean(lengths).as_py() or 0, pc.mean(row_lengths).as_py() or 0)
            max_size = max(max_size, pc.max(lengths).as_py() or 0)
    return mean_size + BYTES_PER_VALUE, max_size
