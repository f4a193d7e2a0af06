"""JSON Lines: one object, or one list of items, on each line.

This uses Python's decoder. `pyarrow.json` infers types, and fails on ids that are numbers in some lines and strings in
others.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from bigtx.errors import InputError
from bigtx.io.rows import ColumnRows, ReadStatistics, RowOrigin, Rows
from bigtx.io.sources.arrow import FieldPath
from bigtx.io.sources.chunks import Chunk, Dialect
from bigtx.io.sources.text import FileHead, TextSource

type Record = dict[str, Any]

KEY_SEARCH_BYTES = 2**25  # searched for a named key that the head lacks, since only a rare event type may have it
KEY_SEARCH_LINES = 100  # parsed for each such key
MAX_NESTING_DEPTH = 8
DECODER = json.JSONDecoder(parse_int=str, parse_float=lambda text: text.removesuffix(".0"), parse_constant=lambda _: "")


class _Field(NamedTuple):
    path: FieldPath
    is_list: bool


@dataclass(frozen=True, kw_only=True)
class JsonLinesSource(TextSource):
    paths: tuple[FieldPath, ...]  # of each column
    rejects_unknown_keys: bool  # true in the table layout, where every key is a feature

    format = "JSON Lines"

    def parse_chunk(
        self, chunk: Chunk, column_indices: Sequence[int], origin: RowOrigin, statistics: ReadStatistics
    ) -> Rows:
        lines = chunk.decode_lines()
        records = [_parse_record(line) for line in lines]
        rows = ColumnRows({}, len(lines), origin, statistics)
        rows.skip_rows(np.array([not line.strip() for line in lines]), "blank_lines")
        invalid_rows = np.flatnonzero([record is None for record in records])
        rows.reject_rows(invalid_rows, lambda _: "it is not a JSON object or list.")
        if self.rejects_unknown_keys:
            known_keys = {name.casefold() for name in self.columns}
            unknown_keys = [[key for key in record or () if key.casefold() not in known_keys] for record in records]
            rows.reject_rows(
                np.flatnonzero(list(map(len, unknown_keys))),
                lambda row: f"no early line has the key {unknown_keys[row][0]!r}.",
            )
        for index in column_indices:
            values = [_get_field(record, self.paths[index]) for record in records]
            rows.columns[index] = _build_column(rows, values, self.columns[index], index in self.list_columns)
        return rows


def _parse_record(line: str) -> Record | None:
    try:
        value = DECODER.decode(line)
    except ValueError, RecursionError:
        return None
    if isinstance(value, list):
        return {"items": value}
    return value if isinstance(value, dict) else None


def _to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _get_field(value: Any, path: FieldPath) -> Any:
    """Follow `path`, ignoring case. The fields of objects in lists of any depth are flattened into one list."""
    for depth, key in enumerate(path):
        if isinstance(value, list):
            return [leaf for element in value for leaf in _to_list(_get_field(element, path[depth:]))]
        if not isinstance(value, dict):
            return None
        if key not in value:
            key = next((candidate for candidate in value if candidate.casefold() == key.casefold()), key)
        value = value.get(key)
    return value


def _build_column(rows: Rows, values: list[Any], name: str, is_list: bool) -> pa.Array:
    """Convert one value for each row to Arrow, and reject the rows that have a nested value instead of a scalar."""

    def encode_scalar(row: int, value: Any) -> bytes | None:
        if isinstance(value, bool):
            return json.dumps(value).encode()
        if isinstance(value, str):
            return value.encode(errors="surrogatepass")
        if value:  # null, {} and [] are missing values
            message = f"{name!r} holds a nested value where text or a number belongs."
            if isinstance(value, dict):
                message += f" Name one of its fields, such as {name}.{next(iter(value))}."
            rows.reject_rows(np.array([row]), lambda _: message)
        return None

    if not is_list:
        scalars = [encode_scalar(row, value) for row, value in enumerate(values)]
        return rows.to_text(pa.array(scalars, pa.large_binary()))
    encoded_lists = [
        [] if value is None else [encode_scalar(row, element) for element in _to_list(value)]
        for row, value in enumerate(values)
    ]
    return pa.array(encoded_lists, pa.large_list(pa.large_binary()))


def is_json_lines(head: FileHead) -> bool:
    return _parse_record(next(line for line in head.lines if line.strip())) is not None


def open_json_lines(
    head: FileHead, named_columns: Sequence[str], known_list_columns: Sequence[str] | None, rejects_unknown_keys: bool
) -> JsonLinesSource:
    """Open a file whose columns are the keys in `head` and the fields nested in them.

    `known_list_columns` is None for the first file, which is searched further for any of `named_columns` that `head`
    lacks. A later file need not have them at all.
    """
    records = [record for record in map(_parse_record, head.append_next_files().lines) if record is not None]
    if not records or _is_json_document(head, records[0]):
        raise InputError(f"{head.file} is not JSON Lines. Write one object a line, for example with: jq -c '.[]'")
    fields = _collect_fields(records)
    available_names = {*fields, *map(str.casefold, head.file.partition_values)}
    missing_names = [name for name in named_columns if name.casefold() not in available_names and not name.isdecimal()]
    if missing_names and known_list_columns is None:
        fields = _collect_fields([*records, *_search_records(head, missing_names)])
    else:
        fields |= {name.casefold(): _Field(tuple(name.split(".")), False) for name in missing_names}

    list_names = {name.casefold() for name in known_list_columns or ()}
    names = sorted(fields, key=lambda name: len(fields[name].path) > 1)  # top-level keys first
    paths = tuple(fields[name].path for name in names)
    return JsonLinesSource(
        paths=paths,
        columns=tuple(".".join(path) for path in paths),
        list_columns=tuple(index for index, name in enumerate(names) if fields[name].is_list or name in list_names),
        opt_in_columns=tuple(index for index, path in enumerate(paths) if len(path) > 1),
        rejects_unknown_keys=rejects_unknown_keys,
        **head.get_source_fields(Dialect(newline=head.newline)),
    )


def _is_json_document(head: FileHead, first_record: Record) -> bool:
    """Return whether the file is one array of rows on a single line, or one indented document."""
    if head.data.lstrip().startswith(b"["):
        elements = _get_field([first_record], ("items",))
        if any(isinstance(element, dict | list) for element in elements):
            return True
    return head.data.split(None, 1)[0] in (b"[", b"{") and _parse_record(head.lines[0]) is None


def _search_records(head: FileHead, names: Sequence[str]) -> Iterator[Record]:
    """Yield records in the first KEY_SEARCH_BYTES whose text contains the last key of one of `names`."""
    lines = head.extend_to(KEY_SEARCH_BYTES).lines
    for name in names:
        key = f'{name.rpartition(".")[2].casefold()}"'
        matching_lines = (line for line in lines if key in line.casefold())
        yield from filter(None, map(_parse_record, islice(matching_lines, KEY_SEARCH_LINES)))


def _collect_fields(records: Iterable[Record]) -> dict[str, _Field]:
    """Return the fields by case-folded name. A field has its first spelling, and is a list if it ever is one."""
    fields: dict[str, _Field] = {}
    for path, is_list in dict.fromkeys(field for record in records for field in _iter_fields(record, (), False)):
        name = ".".join(path).casefold()
        previous = fields.get(name, _Field(path, False))
        fields[name] = _Field(previous.path, previous.is_list or is_list)
    return fields


def _iter_fields(value: Any, path: FieldPath, is_in_list: bool) -> Iterator[_Field]:
    if isinstance(value, list):
        for element in value:
            if isinstance(element, dict):
                yield from _iter_fields(element, path, True)
    elif isinstance(value, dict) and len(path) < MAX_NESTING_DEPTH:
        for key, child in value.items():
            yield _Field((*path, key), is_in_list or isinstance(child, list))
            yield from _iter_fields(child, (*path, key), is_in_list)
