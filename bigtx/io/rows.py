"""The format-independent chunk of rows that every source yields, with its validity mask and its error reporting."""

import shlex
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn, override

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigtx.utils._string_kernels import has_possible_padding
from bigtx.utils.arrays import (
    TEXT,
    combine_chunks,
    expand_row_indices,
    filter_offsets,
    get_string_buffers,
    to_numpy,
    wrap_buffer,
)
from bigtx.utils.jit import Array

BLANK_LINE_CHARACTERS = ' \t\r\u00a0,;|"'


class BadRowError(Exception):
    """Its arguments are the line number within the split, and the cause."""


@dataclass
class ReadStatistics:
    """The counters and the parser state that are carried from chunk to chunk of one split."""

    skip_bad_rows: bool = False
    line_count: int = 0
    left_out: Counter[str] = field(default_factory=Counter)  # by reason
    rejects: list[tuple[int, str, str]] = field(default_factory=list)  # line number, cause, text
    by_value_hashes: dict[str, Array] = field(default_factory=dict)  # of the distinct values of each --by column
    first_transaction: str | None = None
    is_after_blank_line: bool = False
    is_in_second_table: bool = False


class RowOrigin(NamedTuple):
    """Maps a row index to the source, for error messages and the rejects file."""

    get_line_number: Callable[[int], int]
    get_text: Callable[[int], str]


class RaggedCells(NamedTuple):
    offsets: Array  # int64 (n_rows + 1,)
    column_indices: Array  # integer (n_cells,)
    values: pa.Array  # (n_cells,)


class Rows(ABC):
    """A chunk of rows. Skipping or rejecting a row only clears its flag in the mask, so row indices stay stable."""

    def __init__(self, row_count: int, origin: RowOrigin, statistics: ReadStatistics) -> None:
        self.origin = origin
        self.statistics = statistics
        self.is_valid = np.ones(row_count, bool)
        self.columns: dict[int, pa.Array] = {}  # by column index, which is negative for a Hive partition column

    @abstractmethod
    def get_column(self, column_index: int) -> pa.Array:
        """Return a column in the type that the source has."""

    @abstractmethod
    def get_cells(self, excluded_columns: Sequence[int]) -> RaggedCells:
        """Return the text of all other columns, in row-major order."""

    def get_text(self, column_index: int) -> pa.Array:
        return self.to_text(self.get_column(column_index))

    def skip_rows(self, mask: Array, reason: str) -> None:
        if count := int(np.count_nonzero(mask & self.is_valid)):
            self.statistics.left_out[reason] += count
            self.is_valid &= ~mask

    def skip_blank(self, candidate_mask: Array) -> None:
        """Skip the candidates whose line has only separators. A Parquet row is never blank."""
        is_blank = candidate_mask & self.is_valid
        lines = map(self.origin.get_text, np.flatnonzero(is_blank).tolist())
        is_blank[is_blank] = [not line.strip(BLANK_LINE_CHARACTERS) for line in lines]
        self.skip_rows(is_blank, "blank_lines")

    def count_left_out(self, entry_mask: Array, entry_rows: Array, reason: str) -> None:
        """Count the masked entries that belong to valid rows. `entry_rows` has the row index of each entry."""
        self.statistics.left_out[reason] += int(np.count_nonzero(entry_mask & self.is_valid[entry_rows]))

    def reject_rows(self, row_indices: Array, describe_cause: Callable[[int], str], is_fatal: bool = False) -> None:
        """Raise at the first valid row of `row_indices`, or with --skip-bad-rows record them all as rejects.

        An error `is_fatal` if it suggests that other rows are misread too. It is never skipped.
        """
        for row in map(int, row_indices):
            if not self.is_valid[row]:
                continue
            cause = describe_cause(row)
            if is_fatal:
                self.raise_error(row, cause)
            if not self.statistics.skip_bad_rows:
                self.raise_error(row, f"{cause} To set such rows aside, give `--skip-bad-rows`.")
            self.statistics.rejects.append((self.origin.get_line_number(row), cause, self.origin.get_text(row)))
            self.statistics.left_out["malformed_rows"] += 1
            self.is_valid[row] = False

    def raise_error(self, row: int, cause: str) -> NoReturn:
        raise BadRowError(self.origin.get_line_number(row), cause)

    def to_text(self, values: pa.Array, offsets: Array | None = None) -> pa.Array:
        """Return trimmed strings, with "" for null. Pass `offsets` unless there is one value for each row."""
        if pa.types.is_dictionary(values.type):
            values = values.dictionary_decode()
        if pa.types.is_floating(values.type):
            values = _format_floats(values)
        elif pa.types.is_decimal(values.type):
            values = _format_decimals(values)
        elif isinstance(values.type, pa.UuidType) or values.type == pa.binary(16):
            values = _format_uuids(getattr(values, "storage", values))
        try:
            values = values.cast(TEXT).fill_null("")
        except pa.ArrowNotImplementedError:
            advice = "--drop it."
            if "struct" in str(values.type):
                advice = f"Name one of its fields, as in a.b, or {advice}"
            self.raise_error(0, f"a column holds {values.type}, where one text or number a row belongs. {advice}")
        except pa.ArrowInvalid:
            cells = values.fill_null(b"").to_pylist()
            index = next(index for index, cell in enumerate(cells) if cell.decode(errors="ignore").encode() != cell)
            row = index if offsets is None else expand_row_indices(offsets)[index]
            self.raise_error(row, "the text is not UTF-8. Name the file's encoding, such as `--encoding cp1252`.")
        return pc.utf8_trim_whitespace(values) if has_possible_padding(get_string_buffers(values)) else values


def _format_floats(values: pa.Array) -> pa.Array:
    """Format 17850.0 as 17850, since one missing value turns a pandas integer column into floats."""
    values = pc.if_else(pc.is_nan(values), None, values)
    is_integer = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), 2.0**63))
    integers = pc.if_else(is_integer, values, None).cast(pa.int64(), safe=False)
    return pc.coalesce(integers.cast(TEXT), values.cast(TEXT))


def _format_decimals(values: pa.Array) -> pa.Array:
    """Format decimals without an exponent, and without the trailing zeros of the column's scale."""
    texts = values.cast(TEXT)
    if pc.any(pc.match_substring(texts, "E")).as_py():
        texts = pa.array([None if value is None else f"{value:f}" for value in values.to_pylist()], TEXT)
    return pc.utf8_rtrim(pc.utf8_rtrim(texts, "0"), ".") if values.type.scale > 0 else texts


def _format_uuids(values: pa.Array) -> pa.Array:
    data = wrap_buffer(values.buffers()[1])[16 * values.offset :][: 16 * len(values)]
    hex_digits = wrap_buffer(data.tobytes().hex().encode()).reshape(-1, 32)
    characters = np.insert(hex_digits, [8, 12, 16, 20], ord("-"), axis=1)
    texts = pa.Array.from_buffers(pa.binary(36), len(values), [None, pa.py_buffer(characters.tobytes())])
    return pc.if_else(values.is_valid(), texts.cast(pa.large_binary()).cast(TEXT), None)


class ColumnRows(Rows):
    """Rows that all have the same columns."""

    def __init__(
        self, columns: dict[int, pa.Array], row_count: int, origin: RowOrigin, statistics: ReadStatistics
    ) -> None:
        super().__init__(row_count, origin, statistics)
        self.columns = columns

    @override
    def get_column(self, column_index: int) -> pa.Array:
        return combine_chunks(self.columns[column_index])

    @override
    def get_cells(self, excluded_columns: Sequence[int]) -> RaggedCells:
        row_count = len(self.is_valid)
        indices = [index for index in self.columns if index not in excluded_columns]
        column_major = pa.concat_arrays([self.get_text(index) for index in indices] or [pa.array([], TEXT)])
        return RaggedCells(
            np.arange(row_count + 1) * len(indices),
            np.tile(np.array(indices, np.int64), row_count),
            column_major.take(get_row_major_order(row_count, len(indices))),
        )


class RaggedRows(Rows):
    """Rows that differ in their columns. An absent cell is its column's entry in `defaults`, or else null."""

    def __init__(
        self, cells: RaggedCells, origin: RowOrigin, statistics: ReadStatistics, defaults: Sequence[str] = ()
    ) -> None:
        super().__init__(len(cells.offsets) - 1, origin, statistics)
        self.cells = cells
        self.defaults = defaults

    @override
    def get_column(self, column_index: int) -> pa.Array:
        if column_index in self.columns:
            return self.columns[column_index]
        cell_indices = np.flatnonzero(self.cells.column_indices == column_index)
        cell_of_row = np.full(len(self.is_valid), -1)
        cell_of_row[np.searchsorted(self.cells.offsets, cell_indices, "right") - 1] = cell_indices
        values = self.cells.values.take(pa.array(cell_of_row, mask=cell_of_row < 0))
        return values.fill_null(self.defaults[column_index]) if self.defaults else values

    @override
    def get_cells(self, excluded_columns: Sequence[int]) -> RaggedCells:
        offsets, column_indices, values = self.cells
        if excluded_columns:
            is_kept = ~np.isin(column_indices, excluded_columns)
            offsets = filter_offsets(offsets, is_kept)
            column_indices = column_indices[is_kept]
            values = values.filter(is_kept)
        return RaggedCells(offsets, column_indices, self.to_text(values, offsets))

    def compute_widths(self) -> Array:
        """Return the number of cells in each row, without trailing empty ones."""
        offsets, column_indices, values = self.cells
        filled_cells = np.flatnonzero(to_numpy(pc.binary_length(pc.ascii_trim_whitespace(values.view(TEXT)))))
        widths = np.zeros(len(self.is_valid), np.int64)
        np.maximum.at(widths, expand_row_indices(offsets)[filled_cells], column_indices[filled_cells] + 1)
        return widths


def create_detached_rows(row_count: int) -> Rows:
    """Return rows without a source or columns, to convert and compare values by the rules that files get."""
    return ColumnRows({}, row_count, RowOrigin(int, str), ReadStatistics())


def get_row_major_order(row_count: int, column_count: int) -> Array:
    """Return the indices that reorder concatenated columns into concatenated rows."""
    return (np.arange(row_count)[:, None] + row_count * np.arange(column_count)).ravel()


def is_empty(texts: pa.Array) -> Array:
    offsets = get_string_buffers(texts).offsets
    return np.asarray(offsets[1:] == offsets[:-1])


def is_list(data_type: pa.DataType) -> bool:
    types = pa.types
    return bool(types.is_list(data_type) or types.is_large_list(data_type) or types.is_fixed_size_list(data_type))


def quote_value(value: object) -> str:
    """Format a user's value for a message: truncated, quoted, and with control characters escaped."""
    quoted = repr(value)
    return quoted if len(quoted) <= 60 else quoted[:57] + "…" + quoted[-1]


def quote_shell_argument(value: str) -> str:
    return {"\t": "tab", " ": "space"}.get(value) or shlex.quote(value)
