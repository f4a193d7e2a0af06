"""SPMF's formats: `items` or `items:total:utilities`, each with an optional timestamp, and sequences of itemsets."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigtx.errors import InputError
from bigtx.io.numbers import convert_to_scale, parse_fixed_point
from bigtx.io.rows import ColumnRows, ReadStatistics, RowOrigin, Rows, is_empty
from bigtx.io.sources.base import Span
from bigtx.io.sources.chunks import Chunk, Dialect
from bigtx.io.sources.text import HEAD_GROWTH_FACTOR, MAX_HEAD_BYTES, FileHead, TextSource
from bigtx.utils.arrays import (
    TEXT,
    flatten_lists,
    make_list_array,
    sum_positive_values,
    sum_rows,
    to_numpy,
)
from bigtx.utils.jit import Array

COMMENT = "^[#%@]"
NUMBER = r"-?\d+(\.\d+)?"
SEQUENCE_MARKER = r"(^|\s)(-[12]|<\d+>)\b|<\d+>"  # the end of an itemset or a sequence, or an itemset's timestamp
UTILITY_LINE = re.compile(rf"([^:,;]+):\s*{NUMBER}\s*:((\s*{NUMBER})++)\s*(:\s*\d+)?")
ITEM_LINE = re.compile(r"((\d++|-[12]|<\d+>)\s*+)++(\|\s*\d+)?")
SAMPLE_LINES = 200
# Both by the number of fields in a line.
LINE_SYNTAX = {1: "items", 2: "items|time", 3: "items:total:utilities", 4: "items:total:utilities:time"}
COLUMNS = {1: ("items",), 2: ("items", "time"), 3: ("items", "utilities"), 4: ("items", "utilities", "time")}


@dataclass(frozen=True, kw_only=True)
class SpmfSource(TextSource):
    field_count: int
    has_item_names: bool  # whether @ITEM lines above the data map item numbers to names
    utility_scale: int  # `export` multiplied the utilities by 10 to this power

    format = "SPMF"

    def read(
        self, span: Span, column_indices: Sequence[int], chunk_size: int, statistics: ReadStatistics
    ) -> Iterator[Rows]:
        chunks = super().read(span, column_indices, chunk_size, statistics)
        if not self.has_item_names:
            yield from chunks
            return
        item_numbers, item_names = self._read_item_names()
        for rows in chunks:
            offsets, items = flatten_lists(rows.columns[0])
            rows.columns[0] = make_list_array(
                offsets, pc.coalesce(item_names.take(pc.index_in(items, item_numbers)), items)
            )
            yield rows

    def _read_item_names(self) -> tuple[pa.Array, pa.Array]:
        with self.file.open(self.encoding) as stream:
            pairs = re.findall(r"@ITEM=(\d+)=([^\r\n]*)", stream.read(self.start_offset).decode())
        item_numbers = pa.array([number for number, _ in pairs], TEXT)
        return item_numbers, pa.array([_decode_item_name(name) for _, name in pairs], TEXT)

    def parse_chunk(
        self, chunk: Chunk, column_indices: Sequence[int], origin: RowOrigin, statistics: ReadStatistics
    ) -> Rows:
        rows = ColumnRows({}, chunk.record_count, origin, statistics)
        lines = rows.to_text(chunk.get_records())
        rows.skip_rows(is_empty(lines), "blank_lines")
        rows.skip_rows(to_numpy(pc.match_substring_regex(lines, COMMENT)), "comment_lines")
        if "utilities" not in self.columns:
            lines = pc.replace_substring(pc.replace_substring_regex(lines, SEQUENCE_MARKER, ""), "|", ":")
        is_malformed = to_numpy(pc.count_substring(lines, ":")) != self.field_count - 1
        rows.reject_rows(
            np.flatnonzero(is_malformed), lambda _: f"it is not of the form {LINE_SYNTAX[self.field_count]}."
        )

        placeholder_line = ":0" * (self.field_count - 1)
        split_lines = pc.split_pattern(pc.if_else(rows.is_valid, lines, placeholder_line), ":")
        fields = [pc.utf8_trim_whitespace(pc.list_element(split_lines, index)) for index in range(self.field_count)]
        items = pc.ascii_split_whitespace(fields[0])
        columns = [items]
        if "utilities" in self.columns:
            columns.append(self._parse_utilities(rows, to_numpy(items.value_lengths()), fields[1], fields[2]))
        if "time" in self.columns:
            columns.append(fields[-1])
        rows.columns = dict(enumerate(columns))
        return rows

    def _parse_utilities(self, rows: Rows, item_counts: Array, total_field: pa.Array, field: pa.Array) -> pa.Array:
        """Parse `field` into lists of utilities, and reject the rows that contradict `item_counts` or `total_field`.

        A total is the sum of its line or, in SPMF's files with negative utilities, the sum of the positive ones.
        """
        offsets, texts = flatten_lists(pc.ascii_split_whitespace(field))
        utility_counts = np.diff(offsets)
        rows.reject_rows(
            np.flatnonzero(item_counts != utility_counts),
            lambda row: f"it has {item_counts[row]} items but {utility_counts[row]} utilities.",
        )
        parsed_totals = parse_fixed_point(rows, total_field, "total", ".")
        parsed_utilities = parse_fixed_point(rows, texts, "utility", ".", offsets)
        scale = max(parsed_totals.scale, parsed_utilities.scale)
        utilities = convert_to_scale(parsed_utilities, scale)
        totals = convert_to_scale(parsed_totals, scale)
        sums = sum_rows(offsets, utilities)
        positive_sums = sum_positive_values(offsets, utilities)

        def describe_mismatch(row: int) -> str:
            actual_total = Decimal(int(sums[row])).scaleb(-scale)
            return f"its total is {total_field[row]}, but its utilities add up to {actual_total}."

        rows.reject_rows(np.flatnonzero((sums != totals) & (positive_sums != totals)), describe_mismatch)
        output_scale = scale + self.utility_scale
        if not output_scale:
            return make_list_array(offsets, utilities)
        return make_list_array(
            offsets, pa.array(utilities).cast(pa.decimal128(38, 0)).view(pa.decimal128(38, output_scale))
        )


def _decode_item_name(text: str) -> str:
    """`export` writes a name as a JSON string if it cannot be written as a plain line."""
    if text.startswith('"'):
        with suppress(ValueError):
            return str(json.loads(text))
    return text


def _sample_data_lines(head: FileHead) -> list[str]:
    lines = (line.strip() for line in head.lines)
    return [line for line in lines if line and not re.match(COMMENT, line)][:SAMPLE_LINES]


def is_spmf(head: FileHead) -> bool:
    """Return whether `head` has syntax that only SPMF has. Plain lines of numbers are read as baskets instead."""
    if re.search(rb"(?m)^@(ITEM=\d|CONVERTED_FROM)", head.data):
        return True
    if not re.search(rb"(?m)^[#%@]|\d\s*:|\s-2\s*$|\d +\d+ *\| *\d+\s*$", head.data):
        return False
    lines = _sample_data_lines(head)
    utility_lines = filter(None, map(UTILITY_LINE.fullmatch, lines))
    if sum(len(match[1].split()) == len(match[3].split()) for match in utility_lines) > len(lines) / 2:
        return True
    return bool(lines) and all(map(ITEM_LINE.fullmatch, lines))


def open_spmf(head: FileHead, ignore_metadata: bool) -> SpmfSource:
    """With `ignore_metadata`, the item names and the utility scale in the comments are not applied."""
    while not (lines := _sample_data_lines(head)) and not head.is_complete:
        if len(head.data) > MAX_HEAD_BYTES / 2:
            limit = f"{MAX_HEAD_BYTES // 2**21} MB"
            raise InputError(f"{head.file} starts with more than {limit} of comments and item names.")
        head = head.extend_to(len(head.data) * HEAD_GROWTH_FACTOR)
    preamble_match = re.match(rb"(?:[ \t]*(?:[#%@][^\r\n]*+)?[\r\n])*+", head.data)
    preamble = preamble_match[0] if preamble_match else b""
    metadata = b"" if ignore_metadata else preamble
    scale_match = re.search(rb"(?m)^# utilities are in units of 0\.(0*1)\s*$", metadata)

    frequencies = Counter(line.count(":" if ":" in line else "|") + 1 for line in lines)
    field_count = max((count for count in frequencies if count in COLUMNS), key=frequencies.__getitem__, default=3)
    columns = COLUMNS[field_count]
    dialect = Dialect(newline=head.newline)
    return SpmfSource(
        layout="spmf",
        columns=columns,
        list_columns=tuple(index for index, name in enumerate(columns) if name != "time"),
        field_count=field_count,
        has_item_names=b"@ITEM=" in metadata,
        utility_scale=len(scale_match[1]) if scale_match else 0,
        **head.get_source_fields(dialect, len(preamble), comment_lines=head.count_lines(len(preamble))),
    )
