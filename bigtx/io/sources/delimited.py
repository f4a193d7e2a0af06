"""Delimited text: CSV, TSV and basket lines. `io.inference` constructs the source."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigtx.io.rows import ColumnRows, RaggedCells, RaggedRows, ReadStatistics, RowOrigin, Rows
from bigtx.io.sources.chunks import Chunk
from bigtx.io.sources.text import TextSource
from bigtx.utils.arrays import TEXT, expand_row_indices, to_numpy
from bigtx.utils.jit import Array

QUOTE_HINT = "If quotes are plain text in this file, give `--no-quotes`."
ESCAPE_HINT = 'If \\" is a quote within a cell, give `--backslashes`.'
COMMENT_PREFIXES = np.frombuffer(b"#%@", np.uint8)


@dataclass(frozen=True, kw_only=True)
class DelimitedSource(TextSource):
    header: tuple[str, ...] = ()  # as in the file, to detect its repetitions in concatenated files
    header_resembles_data: bool = False
    is_ragged: bool = False  # whether lines are baskets, with any number of cells
    is_separator_known: bool = True  # false while every basket has had a single item
    has_comments: bool = False  # whether items are numbers, so a line that starts with #, % or @ is an SPMF comment
    is_exported: bool = False  # whether it starts with the header that `export` writes
    # Properties of all sampled rows. After a blank line, a row that lacks one may be the header of a second table.
    rows_are_complete: bool = False
    rows_have_digits: bool = False
    preview: str = ""  # the first rows, formatted for an error message

    format = "text"

    def parse_chunk(
        self, chunk: Chunk, column_indices: Sequence[int], origin: RowOrigin, statistics: ReadStatistics
    ) -> Rows:
        columns = self._extract_columns(chunk, column_indices)
        rows: Rows
        if columns is None:
            rows = _parse_ragged_rows(chunk, origin, statistics)
        else:
            rows = ColumnRows(columns, chunk.record_count, origin, statistics)
        if self.has_comments:
            rows.skip_rows(np.isin(chunk.data[chunk.record_bounds[:-1]], COMMENT_PREFIXES), "comment_lines")
        if self.header and column_indices:
            rows.skip_rows(self._find_repeated_headers(rows, max(column_indices)), "repeated_headers")
        if column_indices and not self.is_ragged:
            self._reject_second_table(rows, self._skip_blank_lines(chunk, rows, max(column_indices)))
        if isinstance(rows, RaggedRows) and not self.is_ragged:
            self._reject_long_rows(rows)
        return rows

    def check_rows(self, rows: Rows, column_indices: Sequence[int]) -> None:
        last_index = max(column_indices, default=-1)
        if last_index < 0 or self.is_ragged:
            return
        column = rows.get_column(last_index)
        if column.null_count:
            is_short = to_numpy(column.is_null())
            rows.skip_blank(is_short)
            rows.reject_rows(
                np.flatnonzero(is_short), lambda _: f"it ends before the column {self.columns[last_index]!r}."
            )

    def _extract_columns(self, chunk: Chunk, column_indices: Sequence[int]) -> dict[int, pa.Array] | None:
        """The fast path, for a well-formed chunk. Return None if it must be split into all of its cells instead."""
        if self.is_ragged or not column_indices or self.dialect.separator == " ":
            return None
        if chunk.quote_error_count or len(chunk.escaped_backslashes):
            return None
        columns = chunk.extract_columns(column_indices, len(self.columns))
        if columns is None:
            return None
        if chunk.is_ascii:
            return {index: column.view(TEXT) for index, column in columns.items()}
        try:
            return {index: column.cast(TEXT) for index, column in columns.items()}
        except pa.ArrowInvalid:  # invalid UTF-8
            return None

    def _reject_long_rows(self, rows: RaggedRows) -> None:
        widths = rows.compute_widths()
        hint = "A cell that holds the separator needs quotes, and a TSV with quotes needs `--quotes`."
        rows.reject_rows(
            np.flatnonzero(widths > len(self.columns)),
            lambda row: f"it has {widths[row]} cells, but the file has {len(self.columns)} columns. {hint}",
        )

    def _find_repeated_headers(self, rows: Rows, last_index: int) -> Array:
        """Return a mask of the rows that equal the header. Only rows that match in one column are compared in full."""
        is_header = np.zeros(len(rows.is_valid), bool)
        index = min(last_index, len(self.header) - 1)
        joined_header = "".join(self.header).replace(self.dialect.separator, "")
        for row in np.flatnonzero(to_numpy(pc.equal(rows.get_text(index), self.header[index]))).tolist():
            cells = rows.origin.get_text(row).split(self.dialect.separator)
            is_header[row] = "".join(cell.strip('\ufeff" ') for cell in cells) == joined_header
        return is_header

    def _skip_blank_lines(self, chunk: Chunk, rows: Rows, last_index: int) -> list[int]:
        """Skip blank lines, and return the rows that follow a blank line or a # comment."""
        next_rows = [0] if rows.statistics.is_after_blank_line else []
        lengths = pc.binary_length(rows.get_column(last_index)).fill_null(0)
        if pc.min(lengths).as_py() == 0 or isinstance(rows, RaggedRows):
            bounds = chunk.record_bounds
            is_comment = (chunk.data[bounds[:-1]] == ord("#")) & (to_numpy(lengths) == 0)
            was_valid = rows.is_valid.copy()
            rows.skip_blank(np.diff(bounds) <= len(self.columns) * len(self.dialect.separator) + 1)
            next_rows += (np.flatnonzero(is_comment | (was_valid & ~rows.is_valid)) + 1).tolist()
        rows.statistics.is_after_blank_line = len(rows.is_valid) in next_rows
        return [row for row in next_rows if row < len(rows.is_valid)]

    def _reject_second_table(self, rows: Rows, candidate_rows: list[int]) -> None:
        """Reject everything from the first of `candidate_rows` that is a header, such as the totals of a report."""
        headers = (row for row in candidate_rows if rows.is_valid[row] and self._is_header(rows.origin.get_text(row)))
        start = 0 if rows.statistics.is_in_second_table else next(headers, None)
        if start is not None:
            rows.statistics.is_in_second_table = True
            message = "it belongs to a second table, below the file's own."
            rows.reject_rows(np.arange(start, len(rows.is_valid)), lambda _: message)

    def _is_header(self, line: str) -> bool:
        cells = line.split(self.dialect.separator.strip(" ") or None)
        if sum(1 for cell in cells if cell.strip()) < 2 or re.search(r"\d", line):
            return False
        return self.rows_have_digits or (self.rows_are_complete and len(cells) < len(self.columns))


def _parse_ragged_rows(chunk: Chunk, origin: RowOrigin, statistics: ReadStatistics) -> RaggedRows:
    """Split `chunk` into all of its cells, and reject the rows with quote errors."""
    offsets, values = chunk.split_cells()
    cell_columns = np.arange(offsets[-1]) - offsets[expand_row_indices(offsets)]
    rows = RaggedRows(RaggedCells(offsets, cell_columns, values[: offsets[-1]]), origin, statistics)
    if not chunk.quote_error_count:
        return rows
    hint = ESCAPE_HINT if b'\\"' in chunk.data.tobytes() else QUOTE_HINT
    invalid_rows = np.unique(np.searchsorted(chunk.record_bounds, chunk.invalid_quotes, "right") - 1)
    for row in invalid_rows[invalid_rows < len(rows.is_valid)]:
        if chunk.count_lines_before(row + 1) - chunk.count_lines_before(row) > 1:
            rows.raise_error(row, f"a quote opens a cell that swallows the following lines. {hint}")
        is_fatal = '\\"' in chunk.get_record_text(row)  # then the dialect is wrong for other rows too
        rows.reject_rows(np.array([row]), lambda _: f"text follows a closing quote. {hint}", is_fatal)
    if chunk.ends_inside_quotes:
        rows.raise_error(len(rows.is_valid), f"a quote opens a cell and never closes. {hint}")
    return rows
