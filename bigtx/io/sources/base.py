"""The interface of every source format, and sampling through it.

A format subclasses `Source` and implements `get_spans`, `read` and `count_lines_before`. If it is splittable, it
also overrides `plan_split_offsets`. A line-based format subclasses `text.TextSource`, and has only `parse_chunk`.
`detection.open_source` selects the format of a file.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import pyarrow as pa

from bigtx.io.file import START_BYTES, InputFile
from bigtx.io.rows import BadRowError, ReadStatistics, Rows, create_detached_rows, is_list
from bigtx.options.input import Condition
from bigtx.utils.arrays import TEXT

type Span = tuple[int, int]  # a half-open range in the format's own unit, such as bytes or row groups

SAMPLE_ROWS = 2000
SAMPLE_BYTES_PER_COLUMN = 1600  # so that the sample of a very wide file still has some hundreds of rows


@dataclass(frozen=True, kw_only=True)
class Source(ABC):
    """An input whose format and columns are known. It is pickled into tasks, so it holds no open handle.

    Columns are addressed by index. Hive partition columns have negative indices, and the last of them is -1.
    """

    file: InputFile
    layout: str | None = None  # set if the format determines it
    columns: tuple[str, ...] = ()  # empty for basket lines without a header
    list_columns: tuple[int, ...] = ()
    opt_in_columns: tuple[int, ...] = ()  # read only if an option names them: nested fields, pandas' index
    size: int = 0  # estimated bytes after decoding
    value_count: int = 0  # estimated number of rows, or of the values in their lists
    left_out: dict[str, int] = field(default_factory=dict)  # lines or rows outside all spans, by reason

    format: ClassVar[str]  # shown to users, and saved in stores and models
    unit: ClassVar[str] = "line"  # what the position in an error message counts

    @property
    def partition_columns(self) -> dict[str, str | None]:
        """The Hive partition columns and their values, except those that the file also has."""
        return {name: value for name, value in self.file.partition_values.items() if name not in self.columns}

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.columns, *self.partition_columns)

    @property
    def has_rows(self) -> bool:
        return self.value_count > 0

    def estimate_size(self, column_indices: Sequence[int]) -> Self:
        """Return a copy whose `size` and `value_count` count only `column_indices`, without the caches of planning."""
        return replace(self, file=replace(self.file, head=b""))

    def prune_rows(self, conditions: Sequence[tuple[int, Condition]]) -> Self:
        """Return a copy without the rows whose metadata proves that they fail a (column index, condition) pair."""
        return self

    def plan_split_offsets(self, span_size: int) -> list[int]:
        """Return approximate offsets that divide the source into spans of `span_size` decoded bytes."""
        return []

    def find_span_boundary(self, offset: int) -> int | None:
        """Return a valid span boundary at or after `offset`, or None if there is none nearby.

        This may cost a request, so the planner calls it in parallel tasks.
        """
        return offset

    @abstractmethod
    def get_spans(self, boundaries: Sequence[int]) -> list[Span]:
        """Return the spans that cover all rows, in order, divided at the sorted `boundaries`."""

    @abstractmethod
    def read(
        self, span: Span, column_indices: Sequence[int], chunk_size: int, statistics: ReadStatistics
    ) -> Iterator[Rows]:
        """Yield the file's own `column_indices` within `span`, in chunks of about `chunk_size` bytes."""

    def read_rows(
        self, span: Span, column_indices: Sequence[int], chunk_size: int, statistics: ReadStatistics
    ) -> Iterator[Rows]:
        """Like `read`, but `column_indices` may include Hive partition columns."""
        partition_values = list(self.partition_columns.values())
        stored_indices = [index for index in column_indices if index >= 0]
        partition_indices = [index for index in column_indices if index < 0]
        for rows in self.read(span, stored_indices, chunk_size, statistics):
            for index in partition_indices:
                rows.columns[index] = pa.repeat(pa.scalar(partition_values[index], TEXT), len(rows.is_valid))
            yield rows

    def check_rows(self, rows: Rows, column_indices: Sequence[int]) -> None:  # noqa: B027
        """Reject malformed rows. This runs after --where, for defects that do not matter in a filtered row."""

    @abstractmethod
    def count_lines_before(self, span: Span) -> int:
        """Count the lines or rows of the file before `span`, for positions in error messages."""


def sample_chunks(
    source: Source, span: Span, column_indices: Sequence[int], chunk_size: int = START_BYTES // 2
) -> Iterator[Rows]:
    """Yield chunks for inference. A fatal row ends the sample silently, since the full read reports it."""
    chunk_size = max(chunk_size, SAMPLE_BYTES_PER_COLUMN * len(column_indices))
    with suppress(BadRowError):
        yield from source.read_rows(span, sorted(set(column_indices)), chunk_size, ReadStatistics(skip_bad_rows=True))


def sample_columns(source: Source, column_indices: Sequence[int]) -> dict[int, pa.Array]:
    """Return the valid cells of `column_indices` in the first SAMPLE_ROWS rows, or {} if no chunk can be read."""
    spans = source.get_spans([])
    if not column_indices or not spans:
        return {}
    rows = next(sample_chunks(source, spans[0], column_indices), None)
    if rows is None:
        return {}
    return {index: rows.get_column(index)[:SAMPLE_ROWS].filter(rows.is_valid[:SAMPLE_ROWS]) for index in column_indices}


def to_strings(column: pa.Array) -> list[str]:
    """Return a sampled column, or the values in its lists, as strings. Return [] if it has no text form."""
    values = column.flatten()[:SAMPLE_ROWS] if is_list(column.type) else column
    try:
        return list(create_detached_rows(0).to_text(values).to_pylist())
    except BadRowError:
        return []
