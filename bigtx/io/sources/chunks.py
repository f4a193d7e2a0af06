"""Splits a byte stream into chunks of complete records, and chunks into cells.

A record is one line, or several if a quoted cell contains newlines.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from bigtx.io.sources._kernels import (
    BACKSLASH,
    CR,
    LF,
    QUOTE,
    SPACE,
    TAB,
    UNROLLED_DELIMITERS,
    copy_column,
    find_delimiters,
    find_row_offsets,
    pair_quotes,
    scan_text,
)
from bigtx.utils.arrays import allocate_array, compute_offsets
from bigtx.utils.jit import Array

MAX_LINE_BYTES = 64_000_000
UNIT_SEPARATOR = 0x1F


class LineTooLongError(Exception):
    """A record exceeds MAX_LINE_BYTES."""


@dataclass(frozen=True)
class Dialect:
    separator: str = ","  # a space matches any run of spaces and tabs
    quoted: bool = False
    newline: int = LF
    backslashes: bool = False  # whether a backslash escapes a quote or a backslash within quotes

    @property
    def separator_byte(self) -> int:
        return ord(self.separator) if len(self.separator.encode()) == 1 else UNIT_SEPARATOR

    @property
    def separator_placeholder(self) -> bytes:
        """What replaces a multi-byte separator: `separator_byte` padded with spaces, which are trimmed from cells."""
        return bytes([self.separator_byte]).ljust(len(self.separator.encode()))


class Chunk:
    """Takes ownership of `data` (uint8), and normalizes it in place without changing its length or meaning."""

    def __init__(self, data: Array, dialect: Dialect, starts_inside_quotes: bool = False) -> None:
        separator = dialect.separator.encode()
        if len(separator) > 1:
            data = np.frombuffer(bytearray(data.tobytes().replace(separator, dialect.separator_placeholder)), np.uint8)
        self.data = data
        self.dialect = dialect
        self.starts_inside_quotes = starts_inside_quotes

        all_quotes = np.flatnonzero(data == QUOTE) if dialect.quoted else np.empty(0, np.int64)
        quotes = np.empty_like(all_quotes)
        is_valid = np.empty(len(all_quotes), bool)
        quote_count = 0
        if len(all_quotes):
            quote_count = pair_quotes(
                data, all_quotes, dialect.separator_byte, starts_inside_quotes, dialect.backslashes, quotes, is_valid
            )
        self.quotes = quotes[:quote_count]  # offsets of the quotes that open or close a cell
        self.invalid_quotes = self.quotes[~is_valid[:quote_count]]  # closing quotes that are followed by text
        self.line_count, self.is_ascii = scan_text(data, dialect.newline)

        if len(separator) > 1 and quote_count:  # within quotes the separator is text, so restore it
            placeholders = self._select_quoted(np.flatnonzero(data == UNIT_SEPARATOR))
            data[placeholders[:, None] + np.arange(len(separator))] = np.frombuffer(separator, np.uint8)

    @property
    def ends_inside_quotes(self) -> bool:
        return (len(self.quotes) % 2 == 1) != self.starts_inside_quotes

    @property
    def quote_error_count(self) -> int:
        return len(self.invalid_quotes) + int(self.ends_inside_quotes)

    @cached_property
    def newlines(self) -> Array:
        return np.flatnonzero(self.data == self.dialect.newline)

    @cached_property
    def record_bounds(self) -> Array:
        """The byte offset of each record, followed by the end of the last."""
        return np.concatenate([[0], self._select_unquoted(self.newlines) + 1])

    @property
    def record_count(self) -> int:
        return len(self.record_bounds) - 1 if len(self.quotes) else self.line_count

    @cached_property
    def escaped_backslashes(self) -> Array:
        """The offset of the second backslash of each pair within quotes."""
        if not self.dialect.backslashes:
            return np.empty(0, np.int64)
        offsets = self._select_quoted(np.flatnonzero(self.data == BACKSLASH))
        run_starts = np.maximum.accumulate(np.where(np.diff(offsets, prepend=-2) > 1, offsets, 0))
        return np.asarray(offsets[(offsets - run_starts) % 2 == 1])

    def _is_quoted(self, offsets: Array) -> Array:
        return np.asarray((np.searchsorted(self.quotes, offsets) + int(self.starts_inside_quotes)) % 2 == 1)

    def _select_quoted(self, offsets: Array) -> Array:
        return offsets[self._is_quoted(offsets)]

    def _select_unquoted(self, offsets: Array) -> Array:
        if not (len(self.quotes) or self.starts_inside_quotes):
            return offsets
        return offsets[~self._is_quoted(offsets)]

    def count_lines_before(self, record: int) -> int:
        return int(np.searchsorted(self.newlines, self.record_bounds[record]))

    def get_record_text(self, record: int) -> str:
        start, end = self.record_bounds[record : record + 2]
        line = self.data[start:end].tobytes()
        line = line.replace(self.dialect.separator_placeholder, self.dialect.separator.encode())
        return line.decode(errors="replace").rstrip("\r\n")

    def get_records(self) -> pa.Array:
        """Return a binary array of the records, each with its newline."""
        return _make_binary_array(self.record_bounds, self.data)

    def decode_lines(self) -> list[str]:
        """Return the lines. Invalid UTF-8 becomes surrogates, so that it is an error only in a used column."""
        return self.data.tobytes().decode(errors="surrogateescape").split(chr(self.dialect.newline))[:-1]

    def extract_columns(self, column_indices: Sequence[int], column_count: int) -> dict[int, pa.Array] | None:
        """Return a binary array for each of `column_indices`, with nulls where a row is too short.

        Return None if a row has more than `column_count` cells. The chunk must have no quote errors.
        """
        data = self.data
        newline = self.dialect.newline
        delimiters = allocate_array(len(data) + 1 + UNROLLED_DELIMITERS, np.int32)
        delimiters = delimiters[: find_delimiters(data, self.dialect.separator_byte, newline, self.quotes, delimiters)]
        row_offsets = np.zeros(self.record_count + 1, np.int32)
        find_row_offsets(data, newline, delimiters, row_offsets)
        widths = np.diff(row_offsets)
        if widths.max() > column_count:
            return None

        min_width = widths.min()
        buffer = allocate_array(len(data), np.uint8)
        columns = {}
        for index in column_indices:
            offsets = allocate_array(len(row_offsets), np.int64)
            copy_column(data, delimiters, row_offsets, index, bool(len(self.quotes)), offsets, buffer)
            values = allocate_array(offsets[-1], np.uint8)
            values[:] = buffer[: len(values)]
            columns[index] = _make_binary_array(offsets, values, None if index < min_width else index < widths)
        return columns

    def split_cells(self) -> tuple[Array, pa.Array]:
        """Return each record's offset into a binary array of all cells. Delimiters and quotes become spaces."""
        data = self.data.copy()
        is_newline = data == self.dialect.newline
        is_separator = data == self.dialect.separator_byte
        if self.dialect.separator_byte == SPACE:
            is_blank = is_separator | (data == TAB) | (data == CR)
            follows_text = ~np.concatenate([[True], (is_blank | is_newline)[:-1]])
            is_separator = is_blank & follows_text
        cell_ends = self._select_unquoted(np.flatnonzero(is_separator | is_newline))
        record_offsets = np.concatenate([[0], np.flatnonzero(is_newline[cell_ends]) + 1])
        data[cell_ends] = SPACE
        data[self.quotes] = SPACE
        if len(self.quotes):
            doubled_quotes = self._select_quoted(np.flatnonzero(data == QUOTE))[::2]
            escapes = np.union1d(doubled_quotes, self.escaped_backslashes)
            data = np.delete(data, escapes)
            cell_ends = cell_ends - np.searchsorted(escapes, cell_ends)
        return record_offsets, _make_binary_array(compute_offsets(np.diff(cell_ends, prepend=-1)), data)

    def _find_last_record_end(self) -> int:
        window_size = 256
        while True:
            start = max(0, len(self.data) - window_size)
            ends = self._select_unquoted(start + np.flatnonzero(self.data[start:] == self.dialect.newline))
            if len(ends):
                return int(ends[-1]) + 1
            if start == 0:
                return 0
            window_size *= 16

    def pop_partial_record(self) -> Array:
        """Truncate the chunk after its last complete record, and return the removed bytes."""
        end = self._find_last_record_end()
        remainder = self.data[end:].copy()
        self.data = self.data[:end]
        self.quotes = self.quotes[self.quotes < end]
        self.invalid_quotes = self.invalid_quotes[self.invalid_quotes < end]
        self.line_count -= int(np.count_nonzero(remainder == self.dialect.newline))
        return remainder


def _make_binary_array(offsets: Array, values: Array, is_valid: Array | None = None) -> pa.Array:
    validity = None if is_valid is None else pa.py_buffer(np.packbits(is_valid, bitorder="little"))
    buffers = [validity, pa.py_buffer(offsets), pa.py_buffer(values)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def read_chunks(stream: Any, dialect: Dialect, chunk_size: int, max_bytes: int) -> Iterator[Chunk]:
    """Read up to `max_bytes` from `stream`. Every chunk ends with a newline."""
    remainder = np.empty(0, np.uint8)
    while max_bytes or len(remainder):
        request_size = min(max(chunk_size, len(remainder)), max_bytes, MAX_LINE_BYTES + 1 - len(remainder))
        data = np.frombuffer(pa.allocate_buffer(len(remainder) + request_size + 1), np.uint8)
        data[: len(remainder)] = remainder
        read_size = stream.readinto(data[len(remainder) : -1]) if request_size else 0
        max_bytes -= read_size
        if not read_size:
            if len(remainder):
                data[len(remainder)] = dialect.newline
                yield Chunk(data[: len(remainder) + 1], dialect)
            return
        chunk = Chunk(data[: len(remainder) + read_size], dialect)
        remainder = chunk.pop_partial_record()
        if len(chunk.data):
            yield chunk
        if len(remainder) > MAX_LINE_BYTES:
            raise LineTooLongError
