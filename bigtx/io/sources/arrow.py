"""Maps Arrow's nested columns to flat source columns, and reads an in-memory table as a source."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from bigtx.io.file import InputFile
from bigtx.io.rows import ColumnRows, ReadStatistics, RowOrigin, Rows, is_list
from bigtx.io.sources.base import Source, Span
from bigtx.options.arguments import IN_MEMORY
from bigtx.utils.arrays import TEXT, combine_chunks, flatten_lists, make_list_array

type FieldPath = tuple[str, ...]  # a top-level name, followed by the names of nested fields

UNNAMED_INDEX_PREFIXES = ("__index_level_", "__null_dask_index__")


@dataclass(frozen=True, kw_only=True)
class ArrowSource(Source):
    """The base of formats that are read as Arrow record batches. `describe_schema` returns its column fields."""

    paths: tuple[FieldPath, ...]  # of each column

    unit = "row"

    def convert_batch(
        self,
        batch: pa.RecordBatch | pa.Table,
        column_indices: Sequence[int],
        row_offset: int,
        statistics: ReadStatistics,
    ) -> Rows:
        """Return `column_indices` of `batch`, which starts `row_offset` rows into its span."""
        columns = {}
        for index in column_indices:
            path = self.paths[index]
            columns[index] = _get_nested_field(combine_chunks(batch[path[0]]), path[1:])
        origin = RowOrigin(lambda row: row_offset + row + 1, lambda row: _format_row(batch, row))
        return ColumnRows(columns, len(batch), origin, statistics)


@dataclass(frozen=True, kw_only=True)
class TableSource(ArrowSource):
    table: pa.Table

    format = "Parquet"  # a table is read by the same rules as a Parquet file with its columns

    def get_spans(self, boundaries: Sequence[int]) -> list[Span]:
        return [(0, len(self.table))]

    def read(
        self, span: Span, column_indices: Sequence[int], chunk_size: int, statistics: ReadStatistics
    ) -> Iterator[Rows]:
        yield self.convert_batch(self.table, column_indices, 0, statistics)

    def count_lines_before(self, span: Span) -> int:
        return 0


def open_table(table: pa.Table, named_columns: Sequence[str]) -> TableSource:
    file = InputFile("", 0, "", name=f"the {IN_MEMORY}")
    return TableSource(file=file, table=table, **describe_schema(table.schema, named_columns))


def describe_schema(schema: pa.Schema, named_columns: Sequence[str]) -> dict[str, Any]:
    """Return the column fields of an `ArrowSource`.

    The top-level columns come first, and then their struct fields and the map keys among `named_columns`.
    """
    top_fields = [field for field in schema if not field.name.startswith(UNNAMED_INDEX_PREFIXES)]
    columns: list[tuple[FieldPath, bool]] = [((field.name,), is_list(field.type)) for field in top_fields]
    for field in top_fields:
        columns.extend(_iter_nested_fields((field.name,), field.type, False, named_columns))
    pandas_metadata = json.loads((schema.metadata or {}).get(b"pandas", b"{}"))
    index_names = pandas_metadata.get("index_columns", [])
    paths = tuple(path for path, _ in columns)
    return {
        "paths": paths,
        "columns": tuple(".".join(path) for path in paths),
        "list_columns": tuple(index for index, (_, has_lists) in enumerate(columns) if has_lists),
        "opt_in_columns": tuple(index for index, path in enumerate(paths) if len(path) > 1 or path[0] in index_names),
    }


def _iter_nested_fields(
    path: FieldPath, data_type: pa.DataType, is_in_list: bool, named_columns: Sequence[str]
) -> Iterator[tuple[FieldPath, bool]]:
    """Yield the path of each field below `path`, and whether it has a list for each row."""
    if pa.types.is_map(data_type):
        prefix = ".".join(path).casefold() + "."
        for key in dict.fromkeys(name[len(prefix) :] for name in named_columns if name.casefold().startswith(prefix)):
            yield (*path, key), is_in_list or is_list(data_type.item_type)
    elif is_list(data_type):
        yield from _iter_nested_fields(path, data_type.value_type, True, named_columns)
    elif pa.types.is_struct(data_type):
        for field in data_type:
            yield (*path, field.name), is_in_list or is_list(field.type)
            yield from _iter_nested_fields((*path, field.name), field.type, is_in_list, named_columns)


def _get_nested_field(column: pa.Array, path: FieldPath) -> pa.Array:
    """Follow `path` into `column`. The fields of structs in lists of any depth are flattened into one list."""
    if not path:
        return column
    if pa.types.is_map(column.type):
        return pc.map_lookup(column, pa.scalar(path[0]).cast(column.type.key_type), "last")
    if not is_list(column.type):
        return _get_nested_field(pc.struct_field(column, [path[0]]), path[1:])
    offsets, values = flatten_lists(column)
    values = _get_nested_field(values, path)
    if is_list(values.type):
        inner_offsets, values = flatten_lists(values)
        offsets = inner_offsets[offsets]
    return make_list_array(offsets, values)


def _format_row(batch: pa.RecordBatch | pa.Table, row: int) -> str:
    cells = {}
    for name, column in zip(batch.schema.names, batch[row : row + 1].columns, strict=True):
        if pa.types.is_temporal(column.type):  # Python has no type for nanoseconds
            column = column.cast(TEXT)
        cells[name] = column[0].as_py()
    return str(cells)
