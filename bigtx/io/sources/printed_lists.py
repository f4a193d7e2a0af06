"""Lists that a program has printed as text: Python's ['a', 'b'], JSON's, Spark's [a, b], PostgreSQL's and R's {a,b}.

They occur as the cells of a column in any format, and as a format of their own, with one list on each line.
"""

import ast
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from bigtx.io.rows import ColumnRows, ReadStatistics, RowOrigin, Rows, is_empty, quote_value
from bigtx.io.sources.chunks import Chunk, Dialect
from bigtx.io.sources.text import FileHead, TextSource
from bigtx.utils.arrays import TEXT, compute_offsets, make_list_array

QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
NUMBER = r"-?\d++(?:\.\d*+)?"
ITEM = rf"""\s*+(?:(?:np\.\w+\()?({QUOTED})\)?\s*+|([^,\[\]{{}}'"][^,\[\]{{}}]*+))"""
BRACKETED = re.compile(r"(?s)(?:frozenset\()?[\[({](.*?)[\])}]\)?|set\(\)")
SPACE_SEPARATED = re.compile(rf"(?:\s*+(?:{QUOTED}|{NUMBER}(?!\S)))*+\s*")  # as NumPy prints arrays
COMMA_SEPARATED = re.compile(rf"(?:{ITEM}(?:,|$))*+\s*")
ELLIPSIS = re.compile(r"(^|\s)\.\.\.(\s|$)")
STARTS_WITH_QUOTED_ITEM = re.compile(r"""\W?[\[({]\s*['"]""")
NULL_LITERALS = ("None", "null", "NULL", "nan")
SAMPLE_LINES = 1000


@dataclass(frozen=True, kw_only=True)
class PrintedListSource(TextSource):
    format = "printed lists"

    def parse_chunk(
        self, chunk: Chunk, column_indices: Sequence[int], origin: RowOrigin, statistics: ReadStatistics
    ) -> Rows:
        rows = ColumnRows({}, chunk.record_count, origin, statistics)
        lines = rows.to_text(chunk.get_records())
        rows.skip_rows(is_empty(lines), "blank_lines")
        rows.columns[0] = parse_list_column(rows, lines)
        return rows


def open_printed_lists(head: FileHead, has_header: bool | None) -> PrintedListSource | None:
    """Return None unless the lines are lists. If `has_header` is None, a first line of one identifier is a header."""
    if has_header is None:
        has_header = head.lines[0].strip().isidentifier()
    lines = head.append_next_files().lines[1 if has_header else 0 : SAMPLE_LINES]
    if not is_printed_list_column(line.strip() for line in lines):
        return None
    data_offset = head.data.index(head.newline) + 1 if has_header else 0
    fields = head.get_source_fields(Dialect(newline=head.newline), data_offset)
    return PrintedListSource(columns=("items",), list_columns=(0,), **fields)


def parse_printed_list(text: str) -> list[str] | None:
    """Return the items of `text`, or None if it is not a list or was truncated with an ellipsis."""
    if not text:
        return []
    match = BRACKETED.fullmatch(text)
    if not match:
        return None
    content = match[1] or ""
    if SPACE_SEPARATED.fullmatch(content):
        tokens = re.findall(f"{QUOTED}|{NUMBER}", content)
    elif COMMA_SEPARATED.fullmatch(content):
        tokens = [quoted or bare.strip() for quoted, bare in re.findall(f"{ITEM}(?:,|$)", content)]
    else:
        return None
    if any(ELLIPSIS.search(token) for token in tokens if token[0] not in "'\""):
        return None
    return [_strip_quotes(token) for token in tokens if token not in NULL_LITERALS]


def _strip_quotes(token: str) -> str:
    if token[0] not in "'\"":
        return token
    if "\\" in token:
        for decode in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError):
                return str(decode(token))
    return token[1:-1]


def is_printed_list_column(cells: Iterable[str]) -> bool:
    """Return whether over 90% of the non-empty `cells` parse as lists, and at least one can only be a list.

    A word in brackets, such as (not set), and a pair of numbers in parentheses can also be single items.
    """
    texts = [cell for cell in cells if cell]
    if not all(map(BRACKETED.fullmatch, texts[:10])):
        return False
    parsed = [(text, items) for text in texts if (items := parse_printed_list(text)) is not None]
    has_definite_list = any(
        STARTS_WITH_QUOTED_ITEM.match(text) or (len(items) > 1 and text[0] != "(") for text, items in parsed
    )
    return has_definite_list and len(parsed) > 0.9 * len(texts)


def parse_list_column(rows: Rows, column: pa.Array) -> pa.Array:
    """Parse `column` into a list array, and reject the rows whose cell is not a complete list."""
    texts = rows.to_text(column).to_pylist()
    parsed = list(map(parse_printed_list, texts))
    invalid_rows = np.flatnonzero([items is None for items in parsed])
    rows.reject_rows(invalid_rows, lambda row: f"{quote_value(texts[row])} is not a complete list.")
    values = pa.array([item for items in parsed for item in items or ()], TEXT)
    return make_list_array(compute_offsets([len(items or ()) for items in parsed]), values)
