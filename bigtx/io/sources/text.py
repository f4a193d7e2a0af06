"""What the line-based formats share: the head of a file, splitting by byte ranges, and chunked reading."""

import codecs
import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np

from bigtx.errors import InputError
from bigtx.io.file import InputFile
from bigtx.io.rows import BadRowError, ReadStatistics, RowOrigin, Rows
from bigtx.io.sources._kernels import CR, LF
from bigtx.io.sources.base import Source, Span
from bigtx.io.sources.chunks import MAX_LINE_BYTES, Chunk, Dialect, LineTooLongError, read_chunks

HEAD_BYTES = 64_000
MIN_HEAD_LINES = 20  # a head with fewer lines is extended, up to MAX_SAMPLED_HEAD_BYTES
MAX_SAMPLED_HEAD_BYTES = 2**24
MAX_HEAD_BYTES = 2**29  # SPMF and ARFF declare every item above the data
HEAD_GROWTH_FACTOR = 8
END_OF_STREAM = 2**62  # the end of the span of a stream whose decoded length is unknown
WINDOW_BYTES = 2**15  # read to find a span boundary: hundreds of rows, and small relative to the span
UNSUPPORTED_SIGNATURES = {
    b"PK\x03\x04": "is a zip archive or a spreadsheet. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "is an Excel workbook. Save the sheet as CSV",
    b"%PDF-": "is a PDF document. Export the data as CSV",
    b"SQLite format": "is a SQLite database. Export the table as CSV or Parquet",
    b"ARROW1": "is an Arrow file. Save it as Parquet",
    b"PAR1\x15": "is a Parquet file that was compressed once more. Unpack it",
    b"\xfd7zXZ": "is compressed with xz. Unpack it, or use gzip, bzip2 or zstd",
    b"\x1f\x8b": "is compressed with gzip. End its name with .gz",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd. End its name with .zst",
    b"BZh91AY": "is compressed with bzip2. End its name with .bz2",
    codecs.BOM_UTF16_LE: "is UTF-16 text. Give `--encoding utf-16`",
    codecs.BOM_UTF16_BE: "is UTF-16 text. Give `--encoding utf-16`",
}


@dataclass(frozen=True)
class FileHead:
    """The first lines of a text file as UTF-8, from which its format is inferred."""

    file: InputFile
    encoding: str
    data: bytes  # complete lines, unless the first line is longer than the head
    start_offset: int  # bytes before `data`
    skipped_line_count: int  # lines before `data`
    newline: int
    is_complete: bool  # whether the file ends with `data`
    next_files_data: bytes = b""  # lines of the next files, if this one is too short for inference

    @cached_property
    def lines(self) -> list[str]:
        return self.data.decode(errors="replace").split(chr(self.newline))[:-1]

    def append_next_files(self) -> Self:
        if not self.next_files_data:
            return self
        return replace(self, data=self.data + self.next_files_data, next_files_data=b"")

    def extend_to(self, size: int) -> FileHead:
        if self.is_complete:
            return self
        return read_head(self.file, self.encoding, self.skipped_line_count, min(size, MAX_HEAD_BYTES))

    def to_chunk(self, dialect: Dialect) -> Chunk:
        return Chunk(np.frombuffer(self.data, np.uint8).copy(), dialect)

    def count_lines(self, end_offset: int) -> int:
        return self.data.count(self.newline, 0, end_offset)

    def get_source_fields(self, dialect: Dialect, data_offset: int = 0, **left_out: int) -> dict[str, Any]:
        """Return the fields of a `TextSource` whose rows start at `data_offset` in `data`.

        `left_out` counts the lines before `data_offset` that the summary should report, by reason.
        """
        size = self.start_offset + len(self.data) if self.is_complete else self.file.estimate_content_size()
        is_empty = self.is_complete and not self.data[data_offset:].strip()
        return {
            "file": self.file,
            "encoding": self.encoding,
            "dialect": dialect,
            "start_offset": self.start_offset + data_offset,
            "skipped_line_count": self.skipped_line_count + self.count_lines(data_offset),
            "size": size,
            "value_count": 0 if is_empty else size * self.data.count(self.newline) // len(self.data),
            "left_out": dict(Counter(title_lines=self.skipped_line_count) + Counter(left_out)),
        }


def read_head(file: InputFile, encoding: str, skip_lines: int, size: int = HEAD_BYTES) -> FileHead:
    """Read at least `size` bytes, and drop the first `skip_lines` lines. Raise InputError for a binary file."""
    with file.open(encoding) as stream:
        data = stream.read(size if file.compression or encoding != "utf-8" else min(size, file.size))
    for signature, message in UNSUPPORTED_SIGNATURES.items():
        if data.startswith(signature):
            raise InputError(f"{file} {message}.")
    prefix = data[:1000]
    if b"\0\0" in prefix or prefix.count(0) > len(prefix) / 4:
        raise InputError(f"{file} is not {encoding} text. Save it as CSV or Parquet, or give its --encoding.")

    newline = CR if CR in data and LF not in data else LF
    terminator = bytes([newline])
    parts = data.removeprefix(codecs.BOM_UTF8).split(terminator, skip_lines)
    body = parts[-1] if len(parts) > skip_lines else b""
    start_offset = len(data) - len(body)
    is_complete = len(data) < size
    if not is_complete:
        if body.strip().count(newline) < MIN_HEAD_LINES and size < MAX_SAMPLED_HEAD_BYTES:
            return read_head(file, encoding, skip_lines, size * HEAD_GROWTH_FACTOR)
        if newline in body:
            body = body[: body.rindex(newline)]
    body = body.removesuffix(terminator) + terminator
    return FileHead(file, encoding, body, start_offset, skip_lines, newline, is_complete)


@dataclass(frozen=True, kw_only=True)
class TextSource(Source):
    """A line-based format. Its spans are byte ranges of the decoded stream."""

    dialect: Dialect
    encoding: str
    start_offset: int  # of the first row
    skipped_line_count: int  # lines before the first row
    min_separator_count: int = 0  # three quarters of the sampled lines have at least this many

    @abstractmethod
    def parse_chunk(
        self, chunk: Chunk, column_indices: Sequence[int], origin: RowOrigin, statistics: ReadStatistics
    ) -> Rows:
        """Return one row for each record of `chunk`."""

    @property
    def is_seekable(self) -> bool:
        return not self.file.compression and self.encoding == "utf-8"

    def plan_split_offsets(self, span_size: int) -> list[int]:
        if not (self.is_seekable and self.file.supports_ranges):
            return []
        length = self.file.size - self.start_offset
        span_count = math.ceil(length / span_size)
        return [self.start_offset + length * index // span_count for index in range(1, span_count)]

    def find_span_boundary(self, offset: int) -> int | None:
        """Find the start of a record by speculative parsing of a window at `offset`.

        `offset` may be inside or outside quotes, so the window is parsed under both assumptions, and a newline that
        ends a record under both is a boundary. If no quote closes in the window, its lines must have as many
        separators as rows do. If that test is wrong, the previous span ends inside quotes, which is an error and
        never a wrong result.
        """
        newline = bytes([self.dialect.newline])
        window = self._read_window(offset)
        first_line_end = window.find(newline) + 1
        if not first_line_end:
            return None
        is_at_end = offset + len(window) == self.file.size
        last_line_end = len(window) if is_at_end else window.rfind(newline) + 1
        data = np.frombuffer(window[first_line_end:last_line_end], np.uint8)

        bounds = Chunk(data.copy(), self.dialect).record_bounds
        record_ends = bounds[1:]
        is_filled = np.diff(bounds) > len(b"\r\n")
        if is_filled.any():  # a blank line must stay in the span of the line after it, which may start a second table
            record_ends = record_ends[is_filled]
        if self.dialect.quoted:
            quoted_chunk = Chunk(data.copy(), self.dialect, starts_inside_quotes=True)
            separator_counts = [line.count(self.dialect.separator.encode()) for line in window.split(newline)]
            if len(quoted_chunk.quotes):
                record_ends = np.intersect1d(record_ends, quoted_chunk.record_bounds)
            elif not is_at_end and np.median(separator_counts) < self.min_separator_count:
                return None
        return offset + first_line_end + int(record_ends[0]) if len(record_ends) else None

    def _read_window(self, offset: int) -> bytes:
        """Read WINDOW_BYTES from `offset`, and more until there are three newlines."""
        window = b""
        with self.file.open(start=offset) as stream:
            while window.count(self.dialect.newline) < 3 and len(window) < MAX_LINE_BYTES:
                block = stream.read(max(WINDOW_BYTES, len(window)))
                if not block:
                    break
                window += block
        return window

    def get_spans(self, boundaries: Sequence[int]) -> list[Span]:
        end = self.file.size if self.is_seekable else END_OF_STREAM
        return list(pairwise(sorted({self.start_offset, *boundaries, end})))

    def read(
        self, span: Span, column_indices: Sequence[int], chunk_size: int, statistics: ReadStatistics
    ) -> Iterator[Rows]:
        start, end = span
        file = self.file
        is_last_span = end >= file.size
        if self.is_seekable and is_last_span:
            file = file.extend_to_line_end()
            end = file.size
        buffer_size = min(chunk_size, 2 * self.size + 4096)  # a small file needs no full-size buffer
        with file.open(self.encoding, start if self.is_seekable else 0, chunk_size) as stream:
            if not self.is_seekable:
                stream.read(start)
            try:
                for chunk in read_chunks(stream, self.dialect, buffer_size, end - start):
                    yield self.parse_chunk(
                        chunk, column_indices, _make_origin(chunk, statistics.line_count), statistics
                    )
                    statistics.line_count += chunk.line_count
            except LineTooLongError:
                causes = "lost line ends"
                if self.dialect.quoted:
                    causes = f"a quote that never closes (`--no-quotes` reads quotes as text) or {causes}"
                message = f"it is longer than the limit of {MAX_LINE_BYTES // 10**6} MB. Look for {causes}."
                raise BadRowError(statistics.line_count + 1, message) from None
        if statistics.is_in_second_table and not is_last_span:
            message = "this is part of a second table, too long to set aside. Give it its own file."
            raise BadRowError(statistics.line_count, message)

    def count_lines_before(self, span: Span) -> int:
        line_count = self.skipped_line_count
        remaining_bytes = span[0] - self.start_offset
        if remaining_bytes:
            with self.file.open(start=self.start_offset) as stream:
                while block := stream.read(min(remaining_bytes, 2**23)):
                    remaining_bytes -= len(block)
                    line_count += block.count(self.dialect.newline)
        return line_count


def _make_origin(chunk: Chunk, line_offset: int) -> RowOrigin:
    return RowOrigin(lambda row: line_offset + chunk.count_lines_before(row) + 1, chunk.get_record_text)
