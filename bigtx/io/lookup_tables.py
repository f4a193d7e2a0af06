"""Reads the small files that options name: --prices, --names and --exclude-from."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigtx.errors import InputError
from bigtx.execution.executor import SerialExecutor
from bigtx.io.detection import convert_decoder_errors, open_source
from bigtx.io.discovery import find_input_files
from bigtx.io.file import InputFile
from bigtx.io.numbers import FixedPoint, convert_to_scale, is_number, parse_fixed_point
from bigtx.io.planning import make_empty_input_error, plan_read
from bigtx.io.rows import ReadStatistics, Rows, is_empty, quote_value
from bigtx.io.schema import InputSchema
from bigtx.options.input import ReadOptions
from bigtx.utils import filesystem
from bigtx.utils.arrays import (
    TEXT,
    combine_chunks,
    expand_row_indices,
    pack_keys,
    sum_by_key,
    to_numpy,
)
from bigtx.utils.jit import Array

VALUE_COLUMNS = {"price": ("price",), "name": ("name", "description", "title")}  # accepted headers, best first


class PriceTable(NamedTuple):
    items: pa.Array
    prices: FixedPoint
    file_name: str

    def get_prices(self, rows: Rows, offsets: Array, items: pa.Array) -> FixedPoint:
        """Return the price of each entry of the ragged array, and reject the rows that have an unknown item."""
        indices = to_numpy(pc.index_in(items, self.items).fill_null(-1))
        unknown_entries = np.flatnonzero((indices < 0) & ~is_empty(items))
        entry_of_row = dict(
            zip(expand_row_indices(offsets)[unknown_entries].tolist(), unknown_entries.tolist(), strict=True)
        )
        rows.reject_rows(
            np.array(list(entry_of_row)),
            lambda row: f"{quote_value(items[entry_of_row[row]].as_py())} has no price in {self.file_name}.",
        )
        return FixedPoint(self.prices.values[indices], self.prices.scale)


def read_prices(options: ReadOptions) -> PriceTable:
    files = find_input_files([filesystem.make_absolute(str(options.prices))])
    chunks = list(_read_item_values(files, options, "price", _parse_prices))
    if not chunks:
        raise make_empty_input_error(files)
    scale = max(prices.scale for _, prices in chunks)
    items = pa.concat_arrays([items for items, _ in chunks])
    values = np.concatenate([convert_to_scale(prices, scale) for _, prices in chunks])
    conflicts = np.flatnonzero(values != values[to_numpy(pc.index_in(items, items))])
    if len(conflicts):
        raise InputError(f"{files[0]} gives {quote_value(items[conflicts[0]].as_py())} two different prices. Keep one.")
    return PriceTable(items, FixedPoint(values, scale), str(files[0]))


def _parse_prices(rows: Rows, column: pa.Array, decimal_mark: str | None) -> FixedPoint:
    values, scale = parse_fixed_point(rows, column, "price", decimal_mark)
    return FixedPoint(values[rows.is_valid], scale)


def read_names(url: str, options: ReadOptions) -> pa.Table:
    """Return each `item` once, with its `name` and the number of `others` that the file gives it.

    A catalogue that was extracted from sales data often has stray names for an item. The most frequent name wins, and
    the first on a tie.
    """
    files = find_input_files([url])
    pair_counts = pa.table({"item": pa.array([], TEXT), "name": pa.array([], TEXT), "rows": pa.array([], pa.int64())})
    pending: list[pa.Table] = []
    for items, names in _read_item_values(files, options, "name", _parse_names):
        pending.append(pa.table([items, names, np.ones(len(items), np.int64)], pair_counts.column_names))
        if sum(map(len, pending)) > len(pair_counts):  # memory is then proportional to the distinct pairs
            pair_counts = _sum_pair_counts([pair_counts, *pending])
            pending = []
    pair_counts = _sum_pair_counts([pair_counts, *pending])
    if not len(pair_counts):
        raise InputError(f"{files[0]} gives no item a name. It needs two columns: the item, and then its name.")
    item_codes = _encode_texts(pair_counts["item"])
    order = np.lexsort((-to_numpy(pair_counts["rows"]), item_codes))
    _, first_indices, name_counts = np.unique(item_codes[order], return_index=True, return_counts=True)
    return pair_counts.take(order[first_indices]).set_column(2, "others", [name_counts - 1])


def _parse_names(rows: Rows, column: pa.Array, decimal_mark: str | None) -> pa.Array:
    names = rows.to_text(column)
    rows.skip_rows(is_empty(names), "blank_lines")
    return names.filter(rows.is_valid)


def _encode_texts(texts: pa.ChunkedArray) -> Array:
    return to_numpy(combine_chunks(texts).dictionary_encode().indices, np.int64)


def _sum_pair_counts(tables: list[pa.Table]) -> pa.Table:
    """Sum `rows` for each pair of `item` and `name`, in order of first occurrence."""
    table = pa.concat_tables(tables)
    keys = pack_keys(_encode_texts(table["item"]), _encode_texts(table["name"]))
    _, first_indices, pair_codes = np.unique(keys, return_index=True, return_inverse=True)
    sums = sum_by_key(pair_codes, to_numpy(table["rows"]), len(first_indices))
    order = np.argsort(first_indices)
    return table.take(first_indices[order]).set_column(2, "rows", [sums[order]])


def _read_item_values[T](
    files: list[InputFile],
    data_options: ReadOptions,
    value_kind: str,
    parse_values: Callable[[Rows, pa.Array, str | None], T],
) -> Iterator[tuple[pa.Array, T]]:
    """Yield the items and the values of each chunk. `parse_values` returns the values of the valid rows."""
    schema = InputSchema(_choose_columns(files, data_options, value_kind))
    schema = replace(schema, previous=schema)  # no option is the user's, so none may be rejected as unused
    for split in plan_read(SerialExecutor(), files, schema).splits:
        mapping = split.mapping
        with split.read(ReadStatistics()) as chunks:
            for rows in chunks:
                items = rows.get_text(mapping.keys[0])
                rows.skip_rows(is_empty(items), "blank_lines")
                values = parse_values(rows, rows.get_column(mapping.item or 0), mapping.decimal)
                yield (pc.utf8_lower(items) if data_options.lowercase else items).filter(rows.is_valid), values


def _choose_columns(files: list[InputFile], data_options: ReadOptions, value_kind: str) -> ReadOptions:
    """Return the options that read the item column as --id, and the value column as --item."""
    options = ReadOptions(layout="table", header=True, encoding=data_options.encoding)
    with convert_decoder_errors(files[0], options):
        source = open_source(files[0], InputSchema(options), ())
    if source is None:
        raise make_empty_input_error(files)
    columns = [name.casefold() for name in source.columns]
    item_column = next((name for name in ((data_options.item or "item").casefold(), "item") if name in columns), None)
    other_columns = [name for name in columns if name != item_column]
    value_column = next((name for name in VALUE_COLUMNS[value_kind] if name in other_columns), None)
    if value_kind == "name" and len(other_columns) == 1:
        value_column = other_columns[0]

    if not (item_column and value_column):
        if len(columns) != 2:
            raise InputError(
                f"{files[0]} must have two columns, the item and its {value_kind}, or columns named item and "
                f"{value_kind}. It has {', '.join(map(quote_value, source.columns))}."
            )
        item_column, value_column = "1", "2"
        # An unrecognized header of a names file is read as a row, where it is harmless.
        has_header = value_kind == "price" and not is_number(columns[1])
        options = replace(options, header=has_header if source.format == "text" else None)
    options = replace(options, layout="long", id=item_column, item=value_column, as_is=value_column)
    return replace(options, price=value_column, decimal=data_options.decimal) if value_kind == "price" else options


def read_exclusions(options: ReadOptions) -> pa.Array | None:
    """Return the items of --exclude and --exclude-from, normalized like the data's, or None if there are none."""
    lines = list(options.exclude)
    if options.exclude_from:
        for file in find_input_files([filesystem.make_absolute(options.exclude_from)]):
            with file.open() as stream:
                try:
                    lines += stream.read().decode("utf-8-sig").splitlines()
                except UnicodeError:
                    raise InputError(f"{file} is not UTF-8 text. Save it as that, with one item a line.") from None
    items = pa.array(sorted({line.strip() for line in lines} - {""}), TEXT)
    if not len(items):
        return None
    return pc.utf8_lower(items) if options.lowercase else items
