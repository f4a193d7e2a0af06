"""Encodes the tables of a store or a result as CSV or SPMF text."""

import json
from decimal import Decimal
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from bigtx.io.records import FORMULA_PATTERN
from bigtx.results.clusters import set_column
from bigtx.store.store import Store, get_entries
from bigtx.utils.arrays import (
    TEXT,
    combine_chunks,
    compute_offsets,
    expand_row_indices,
    flatten_lists,
    get_string_buffers,
    make_list_array,
    sum_rows,
    to_numpy,
)

NUMBER_PATTERN = r"^[+-]?\d+(\.\d+)?$"
UNSCALED_DECIMAL = pa.decimal128(19, 0)

type Column = pa.Array | pa.ChunkedArray


def convert_utilities_to_decimals(table: pa.Table, scale: int | None) -> pa.Table:
    """Convert a store's integer `utilities` to exact decimals in the input's unit."""
    if not scale:
        return table
    offsets, utilities = flatten_lists(table["utilities"])
    decimals = utilities.cast(UNSCALED_DECIMAL).view(pa.decimal128(19, scale))
    return set_column(table, "utilities", make_list_array(offsets, decimals))


def explode_transactions(table: pa.Table) -> pa.Table:
    """Return a row for each entry of a store's partition. An empty transaction has one row, with a null item."""
    offsets, items = flatten_lists(table["items"])
    lengths = np.diff(offsets)
    padded_offsets = compute_offsets(np.maximum(lengths, 1))
    rows = expand_row_indices(padded_offsets)
    entries = pa.array(np.arange(len(rows)) + (offsets - padded_offsets)[rows], mask=lengths[rows] == 0)
    columns = {"id": table["id"].take(rows), "item": items.take(entries)}
    if "utilities" in table.column_names:
        columns["utility"] = flatten_lists(table["utilities"])[1].take(entries)
    if "label" in table.column_names:
        columns["label"] = table["label"].take(rows)
    return pa.table(columns)


def write_csv(file: IO[bytes], table: pa.Table, first: bool) -> int:
    """Write the rows, after a header if this is the file's `first` table, and return their number."""
    table = pa.table([_format_csv_column(column) for column in table.columns], names=table.column_names)
    sink = pa.BufferOutputStream()
    csv.write_csv(table, sink, csv.WriteOptions(include_header=first))
    file.write(sink.getvalue())
    return len(table)


def _format_csv_column(column: Column) -> Column:
    """Join lists with bars, and put an apostrophe before text that a spreadsheet would run as a formula."""
    if hasattr(column.type, "value_type"):
        column = _join_lists(column, " | ")
    if column.type not in (TEXT, pa.string()):
        return column
    is_formula = pc.and_not(
        pc.match_substring_regex(column, f"^{FORMULA_PATTERN}"), pc.match_substring_regex(column, NUMBER_PATTERN)
    )
    return pc.if_else(is_formula, _concatenate_text("'", column), column.cast(TEXT))


def write_spmf(file: IO[bytes], table: pa.Table, first: bool) -> int:
    """Write itemsets or transactions, and return the number of lines.

    SPMF takes integers, so decimal utilities are scaled, and a comment before the `first` table gives the unit.
    """
    if "support" in table.column_names:
        items = pc.replace_substring_regex(_join_lists(table["items"], " "), r"[\r\n]", " ")
        return write_lines(file, _concatenate_text(items, " #SUP: ", table["support"], " #UTIL: ", table["utility"]))

    table = table.filter(to_numpy(combine_chunks(table["items"]).value_lengths()) > 0)
    offsets, items = flatten_lists(table["items"])
    utilities = flatten_lists(table["utilities"])[1] if "utilities" in table.column_names else pa.repeat(1, len(items))
    if pa.types.is_decimal(utilities.type):
        if first:
            file.write(f"# utilities are in units of {Decimal(1).scaleb(-utilities.type.scale):f}\n".encode())
        utilities = utilities.view(UNSCALED_DECIMAL).cast(pa.int64())
    totals = pa.array(sum_rows(offsets, to_numpy(utilities)))
    utility_lists = _join_lists(make_list_array(offsets, utilities), " ")
    return write_lines(file, _concatenate_text(_join_lists(table["items"], " "), ":", totals, ":", utility_lists))


def has_integer_items(bucket: int, store: Store) -> bool:
    items = store.read_bucket(bucket, "item")["item"]
    return bool(pc.all(pc.match_substring_regex(items, r"^(0|[1-9]\d*)$"), min_count=0).as_py())


def build_spmf_header(store: Store, bucket: int) -> pa.Table:
    """Return each `line` that numbers an item of `bucket`, from 1, and names it, as SPMF's own converters do."""
    items = combine_chunks(store.read_bucket(bucket, "item")["item"])
    needs_quotes = pc.match_substring_regex(items, r'^"|[\x00-\x1f]')
    quoted_items = pa.array(map(json.dumps, items.filter(needs_quotes).to_pylist()), items.type)
    numbers = pa.array(store.code_bounds[bucket] + 1 + np.arange(len(items)))
    lines = _concatenate_text("@ITEM=", numbers, "=", pc.replace_with_mask(items, needs_quotes, quoted_items))
    if bucket == 0:
        lines = pa.concat_arrays([pa.array(["@CONVERTED_FROM_TEXT"], TEXT), lines])
    return pa.table({"line": lines})


def read_numbered_partition(store: Store, partition: int) -> pa.Table:
    """Read a partition with its items numbered as in `build_spmf_header`."""
    table = convert_utilities_to_decimals(store.read_partition(partition), store.utility_scale)
    offsets, codes = get_entries(table)
    return set_column(table, "items", make_list_array(offsets, codes + 1))


def write_lines(file: IO[bytes], lines: Column) -> int:
    offsets, data = get_string_buffers(_concatenate_text(lines, "\n"))
    file.write(data[offsets[0] : offsets[-1]].data)
    return len(lines)


def _concatenate_text(*parts: Column | str) -> Column:
    """Concatenate columns and constants, row by row."""
    texts = [pa.scalar(part, TEXT) if isinstance(part, str) else part.cast(TEXT) for part in parts]
    return pc.binary_join_element_wise(*texts, pa.scalar("", TEXT))


def _join_lists(column: Column, separator: str) -> pa.Array:
    offsets, values = flatten_lists(column)
    return pc.binary_join(make_list_array(offsets, values.cast(TEXT)), pa.scalar(separator, TEXT))
