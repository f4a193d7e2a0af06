"""Weka's ARFF, dense and sparse."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from bigtx.errors import InputError
from bigtx.io.rows import RaggedCells, RaggedRows, ReadStatistics, RowOrigin, Rows
from bigtx.io.sources.chunks import Chunk, Dialect
from bigtx.io.sources.text import HEAD_GROWTH_FACTOR, MAX_HEAD_BYTES, FileHead, TextSource
from bigtx.utils.arrays import compute_offsets

QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
CELL = re.compile(rf"(?:^|,)\s*((?:\d+\s+)?(?:{QUOTED})|[^,]*)\s*")
WEIGHTED_ROW = re.compile(r"(.*[^\s,])\s*,\s*\{\s*[\d.eE+-]+\s*\}")
ATTRIBUTE = re.compile(rf"(?i)\s*@attribute\s+({QUOTED}|[^\s{{]+)\s*(.*)")
DATA_MARKER = re.compile(rb"(?i)(?:^|[\r\n])[ \t]*@data[ \t]*(?:%[^\r\n]*)?(?:\r?\n|\r)")
ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}


@dataclass(frozen=True, kw_only=True)
class ArffSource(TextSource):
    defaults: tuple[str, ...]  # the value of each column in a sparse row that omits it
    is_sparse: bool

    format = "ARFF"

    def parse_chunk(
        self, chunk: Chunk, column_indices: Sequence[int], origin: RowOrigin, statistics: ReadStatistics
    ) -> Rows:
        lines = [line.strip() for line in chunk.decode_lines()]
        parsed_rows = []
        for line in map(_strip_comment, lines):
            if line.endswith("}") and (match := WEIGHTED_ROW.fullmatch(line)):
                statistics.left_out["weights_of_rows"] += 1
                line = match[1]
            parsed_rows.append(self._parse_row(line))

        pairs = [pair for row in parsed_rows for pair in row or ()]
        cells = RaggedCells(
            compute_offsets([len(row or ()) for row in parsed_rows]),
            np.array([index for index, _ in pairs], np.int64),
            pa.array([value.encode(errors="surrogateescape") for _, value in pairs], pa.large_binary()),
        )
        rows = RaggedRows(cells, origin, statistics, self.defaults)
        rows.skip_rows(np.array([not line for line in lines]), "blank_lines")
        rows.skip_rows(np.array([line.startswith("%") for line in lines]), "comment_lines")
        message = f"it does not fit the {len(self.columns)} attributes of the header."
        rows.reject_rows(np.flatnonzero([row is None for row in parsed_rows]), lambda _: message)
        return rows

    def _parse_row(self, line: str) -> list[tuple[int, str]] | None:
        """Return the (column index, value) pairs of `line`, or None if it is malformed."""
        if not line.startswith("{"):
            cells = _split_cells(line)
            return list(enumerate(map(_decode_cell, cells))) if len(cells) == len(self.columns) else None
        if not line.endswith("}"):
            return None
        pairs = [cell.split(None, 1) for cell in _split_cells(line[1:-1]) if cell.strip()]
        if not all(len(pair) == 2 and pair[0].isdecimal() and int(pair[0]) < len(self.columns) for pair in pairs):
            return None
        return [(int(index), _decode_cell(value)) for index, value in pairs]


def _strip_comment(line: str) -> str:
    if "%" in line:
        for token in re.finditer(f"{QUOTED}|%", line):
            if token[0] == "%":
                return line[: token.start()].rstrip()
    return line


def _split_cells(line: str) -> list[str]:
    return CELL.findall(line) if "'" in line or '"' in line else line.split(",")


def _decode_cell(cell: str) -> str:
    cell = cell.strip()
    if not re.fullmatch(QUOTED, cell):
        return cell
    return re.sub(r"\\(.)", lambda match: ESCAPES.get(match[1], match[1]), cell[1:-1])


def _get_default_value(attribute_type: str) -> str:
    """Return the first value of a nominal type, and 0 for any other."""
    nominal = re.match(r"\{(.*)\}", attribute_type)
    return _decode_cell(_split_cells(nominal[1])[0]) if nominal else "0"


def is_arff(head: FileHead) -> bool:
    return bool(re.match(rb"(?i)(\s*+%[^\r\n]*+)*+\s*@relation\s", head.data))


def open_arff(head: FileHead) -> ArffSource:
    while not (marker := DATA_MARKER.search(head.data)):
        if head.is_complete or len(head.data) > MAX_HEAD_BYTES / 2:
            raise InputError(f"{head.file} has no @data line, so it is not ARFF.")
        head = head.extend_to(len(head.data) * HEAD_GROWTH_FACTOR)
    lines = head.data[: marker.start()].decode(errors="replace").splitlines()
    attributes = [match for line in lines if (match := ATTRIBUTE.match(_strip_comment(line)))]
    return ArffSource(
        is_sparse=re.search(rb"(?m)^\s*\{", head.data[marker.end() :]) is not None,
        columns=tuple(_decode_cell(match[1]) for match in attributes),
        defaults=tuple(_get_default_value(match[2]) for match in attributes),
        **head.get_source_fields(Dialect(newline=head.newline), marker.end()),
    )
