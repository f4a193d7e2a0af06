"""Kernels that tokenize delimited text.

As in simdjson, a vectorized pass first indexes the structural bytes, so unused columns are never scanned byte by byte.
This keeps ingest faster than with `pyarrow.csv`, which tokenizes every column.

`data` is always uint8 (byte_count,). A *delimiter* is a separator or a newline outside quotes. `delimiters` is int32
(cell_count + 1,) and starts with -1, so cell i lies between the offsets `delimiters[i]` and `delimiters[i + 1]`.
"""

import numpy as np

from bigtx.utils.intrinsics import BLOCK_BYTES, count_set_bits, count_trailing_zeros, match_byte_block
from bigtx.utils.jit import Array, inline_kernel, kernel, uint64

QUOTE = ord('"')
SPACE = ord(" ")
TAB = ord("\t")
LF = ord("\n")
CR = ord("\r")
BACKSLASH = ord("\\")
UNROLLED_DELIMITERS = 8  # written per step even if the block has fewer, since a branch on their count costs more
UNROLLED_COPY_BYTES = 32  # copied for every cell of at most this length, for the same reason


@kernel
def scan_text(data: Array, newline: int) -> tuple[int, bool]:
    """Return the number of `newline` bytes in `data`, and whether it is all ASCII."""
    line_count = 0
    combined_bits = np.uint8(0)
    for start in range(0, len(data), 2**15):
        block_line_count = np.uint16(0)  # a narrow counter fits more lanes into a vector register
        for offset in range(start, min(start + 2**15, len(data))):
            block_line_count = np.uint16(block_line_count + np.uint16(data[uint64(offset)] == np.uint8(newline)))
            combined_bits = np.uint8(combined_bits | data[uint64(offset)])
        line_count += int(block_line_count)
    return line_count, bool(combined_bits < 128)


@kernel
def pair_quotes(
    data: Array,
    quotes: Array,
    separator: int,
    is_inside: bool,
    has_escapes: bool,
    cell_quotes: Array,
    is_valid: Array,
) -> int:
    """Select the quotes that open or close a cell, and return their count.

    data: modified in place. An opening quote after spaces is swapped with the first space, so that a quoted cell
        starts with its quote. With `has_escapes`, a backslash before a quote becomes a second quote, as in RFC 4180.
    quotes: int64 (quote_count,), the offsets of all quote bytes.
    is_inside: whether `data` starts inside a quoted cell.
    cell_quotes: int64 (quote_count,), output, the offsets of the selected quotes.
    is_valid: bool (quote_count,), output, false for a closing quote that is followed by text.
    """
    count = 0
    index = 0
    while index < len(quotes):
        quote = quotes[index]
        index += 1
        escape_start = quote
        while is_inside and has_escapes and escape_start > 0 and data[escape_start - 1] == BACKSLASH:
            escape_start -= 1
        if (quote - escape_start) % 2:
            data[quote - 1] = QUOTE
            continue
        if is_inside and quote + 1 < len(data) and data[quote + 1] == QUOTE:
            index += 1
            continue
        step = 1 if is_inside else -1
        neighbor = quote + step
        while 0 <= neighbor < len(data) and data[neighbor] == SPACE and separator != SPACE:
            neighbor += step
        byte = data[neighbor] if 0 <= neighbor < len(data) else LF
        is_at_cell_edge = (byte == separator) | (byte == LF) | (byte == CR)
        if not is_inside:
            if not is_at_cell_edge:
                continue
            data[quote] = SPACE
            quote = neighbor + 1
            data[quote] = QUOTE
        cell_quotes[count] = quote
        is_valid[count] = is_at_cell_edge
        count += 1
        is_inside = not is_inside
    return count


@kernel
def find_delimiters(data: Array, separator: int, newline: int, cell_quotes: Array, delimiters: Array) -> int:
    """Fill `delimiters`, and return the number of elements that were set.

    cell_quotes: int64 (quote_count,), the offsets of alternating opening and closing quotes.
    delimiters: int32 (byte_count + 1 + UNROLLED_DELIMITERS,), output.
    """
    delimiters[0] = -1
    count = 1
    blocks_end = len(data) - len(data) % BLOCK_BYTES
    for start in range(0, blocks_end, BLOCK_BYTES):
        bits = match_byte_block(data, start, separator) | match_byte_block(data, start, newline)
        match_count = count_set_bits(bits)
        for first in range(count, count + match_count, UNROLLED_DELIMITERS):
            for lane in range(UNROLLED_DELIMITERS):
                delimiters[uint64(first + lane)] = start + count_trailing_zeros(bits)
                bits &= bits - uint64(bits != 0)
        count += match_count
    for offset in range(blocks_end, len(data)):
        delimiters[count] = offset
        count += (data[offset] == separator) | (data[offset] == newline)
    return _drop_quoted_delimiters(delimiters[:count], cell_quotes) if len(cell_quotes) else count


@inline_kernel
def _drop_quoted_delimiters(delimiters: Array, cell_quotes: Array) -> int:
    """Compact `delimiters` in place to those outside `cell_quotes`, and return their count."""
    count = 0
    quotes_before = 0
    for offset in delimiters:
        while quotes_before < len(cell_quotes) and cell_quotes[uint64(quotes_before)] < offset:
            quotes_before += 1
        delimiters[uint64(count)] = offset
        count += quotes_before % 2 == 0
    return count


@kernel
def find_row_offsets(data: Array, newline: int, delimiters: Array, row_offsets: Array) -> None:
    """Fill `row_offsets`, a zeroed int32 (row_count + 1,), with each row's first cell. `data` ends with `newline`."""
    row = 1
    for cell in range(1, len(delimiters)):
        row_offsets[uint64(row)] = cell
        row += data[uint64(delimiters[cell])] == newline


@inline_kernel
def _copy_quoted_cell(data: Array, start: int, values: Array, length: int) -> int:
    """Append `data` from `start` up to the closing quote to `values[:length]`, unescaped. Return the new length."""
    while data[uint64(start)] != QUOTE or data[uint64(start + 1)] == QUOTE:
        values[uint64(length)] = data[uint64(start)]
        start += 1 + (data[uint64(start)] == QUOTE)
        length += 1
    return length


@kernel
def copy_column(
    data: Array, delimiters: Array, row_offsets: Array, column: int, has_quotes: bool, offsets: Array, values: Array
) -> None:
    """Copy cell `column` of each row into the buffers of an Arrow binary array. A missing cell becomes empty.

    data: ends with a newline, and an opening quote is the first byte of its cell.
    row_offsets: int32 (row_count + 1,), from `find_row_offsets`.
    offsets: int64 (row_count + 1,), output.
    values: uint8 (byte_count,), output.
    """
    offsets[0] = 0
    length = 0
    for row in range(len(row_offsets) - 1):
        cell = row_offsets[row] + column
        if cell < row_offsets[row + 1]:
            start = delimiters[uint64(cell)] + 1
            end = int(delimiters[uint64(cell + 1)])
            if cell + 1 == row_offsets[row + 1]:
                end -= (end > start) & (data[end - 1] == CR)
            if has_quotes and data[uint64(start)] == QUOTE:
                length = _copy_quoted_cell(data, start + 1, values, length)
            elif end - start <= UNROLLED_COPY_BYTES and start + UNROLLED_COPY_BYTES <= len(data):
                for index in range(UNROLLED_COPY_BYTES):
                    values[uint64(length + index)] = data[uint64(start + index)]
                length += end - start
            else:
                for index in range(end - start):
                    values[uint64(length + index)] = data[uint64(start + index)]
                length += end - start
        offsets[row + 1] = length
