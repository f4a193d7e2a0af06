"""Converts rows of any layout to records. A record is all or part of one transaction, so several may share an id.

Records are an Arrow table with the following columns, all but `items` only if the input has them:

    id, label, person   string
    time                int64 milliseconds, with --session-gap
    items               list of strings
    by                  list of strings, see `encoding.build_by_column`
    utilities, scale    list of int64, and their number of decimal digits
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigtx.io.columns import ColumnMapping
from bigtx.io.encoding import (
    DAY_COLUMN,
    add_by_values,
    build_by_column,
    decode_onehot,
    hash_distinct_values,
    label_bins,
    take_column_names,
)
from bigtx.io.lookup_tables import PriceTable
from bigtx.io.numbers import FixedPoint, multiply_fixed_point, parse_fixed_point, parse_floats, reduce_scale
from bigtx.io.planning import InputSplit
from bigtx.io.rows import RaggedCells, ReadStatistics, Rows, is_empty, is_list, quote_value
from bigtx.io.schema import InputSchema
from bigtx.io.sources.printed_lists import parse_list_column
from bigtx.io.times import DAY_MS, parse_required_times
from bigtx.utils._string_kernels import mark_changes
from bigtx.utils.arrays import (
    TEXT,
    expand_row_indices,
    filter_offsets,
    flatten_lists,
    get_string_buffers,
    make_list_array,
    take_strings,
    to_numpy,
)
from bigtx.utils.jit import Array

FORMULA_PATTERN = r"'*[=+\-@\t\r＝＋－＠]"  # `export` prefixes such text with an apostrophe, so no spreadsheet runs it
EMPTY_TEXT = pa.scalar("", TEXT)
MAX_SHOWN_VALUES = 6
MAX_EXAMPLE_RECORDS = 100


class _Entries(NamedTuple):
    """The items of a chunk as a ragged array. An item is removed by making it empty, which keeps `offsets` valid."""

    offsets: Array  # int64 (n_rows + 1,)
    items: pa.Array  # (n_entries,)
    utilities: FixedPoint | None = None  # (n_entries,)


@dataclass(frozen=True)
class RecordReader:
    """Calling it yields the records of one split, a table for each chunk."""

    split: InputSplit
    prices: PriceTable | None = None
    excluded_items: pa.Array | None = None
    saves_example: bool = False  # whether to set `statistics.first_transaction`

    def __call__(self, statistics: ReadStatistics) -> Iterator[pa.Table]:
        statistics.skip_bad_rows = self.split.schema.options.skip_bad_rows
        with self.split.read(statistics) as chunks:
            for records in map(self.convert_rows, chunks):
                if self.saves_example and not statistics.first_transaction:
                    statistics.first_transaction = format_first_transaction(records)
                yield records

    def convert_rows(self, rows: Rows) -> pa.Table:
        mapping = self.split.mapping
        schema = self.split.schema
        options = schema.options
        entries = _read_entries(rows, mapping, schema)
        columns = read_ids_and_labels(mapping, rows, options.missing)
        if schema.inferred.has_persons:
            columns["person"] = _read_persons(rows, mapping.person, options.missing)
        by_columns = {name: rows.get_text(index) for name, index in zip(schema.by, mapping.by, strict=True)}
        for name, cells in by_columns.items():
            add_by_values(rows.statistics.by_value_hashes, name, hash_distinct_values(cells.filter(rows.is_valid)))
        days = None
        if mapping.time is not None:
            times = parse_required_times(rows, rows.get_column(mapping.time), mapping.time_formats[mapping.time])
            days = (np.where(rows.is_valid, times, 0) // DAY_MS).astype(np.int32)
            if options.session_gap:
                columns["time"] = pa.array(times)
        entries = self._transform_entries(rows, entries)
        return _build_records(rows.is_valid, columns, by_columns, days, entries)

    def _transform_entries(self, rows: Rows, entries: _Entries) -> _Entries:
        """Apply --lowercase, --exclude, --quantity and --price, --split-items and --prices, in this order."""
        mapping = self.split.mapping
        options = self.split.schema.options
        offsets, items, utilities = entries
        if options.lowercase:
            items = pc.utf8_lower(items)
        items = _remove_items(rows, offsets, items, self.excluded_items, "entries_excluded")
        utilities = utilities or _compute_utilities(rows, mapping, offsets, items)
        if options.split_items and mapping.layout != "table":
            part_offsets, items = _split_cells(rows, items, str(options.item_separator))
            offsets = part_offsets[offsets]
            if utilities:
                utilities = FixedPoint(utilities.values[expand_row_indices(part_offsets)], utilities.scale)
            items = _remove_items(rows, offsets, items, self.excluded_items, "entries_excluded")
        if self.prices:
            prices = self.prices.get_prices(rows, offsets, items)
            utilities = multiply_fixed_point(utilities, prices) if utilities else prices
        return _Entries(offsets, items, utilities)


def _read_entries(rows: Rows, mapping: ColumnMapping, schema: InputSchema) -> _Entries:
    if mapping.item is not None:
        return _read_item_column(rows, mapping, schema, mapping.item)
    if mapping.layout == "onehot":
        return _read_onehot_entries(rows, mapping, schema)
    cells = rows.get_cells(mapping.excluded)
    rows.skip_blank(_mark_empty_rows(cells.offsets, cells.values))
    if mapping.layout == "table":
        return _read_table_entries(rows, mapping, schema, cells)
    items = _remove_items(rows, cells.offsets, cells.values, schema.options.missing, "missing_cells")
    return _Entries(cells.offsets, items)


def _read_item_column(rows: Rows, mapping: ColumnMapping, schema: InputSchema, column_index: int) -> _Entries:
    column = rows.get_column(column_index)
    missing = schema.options.missing
    if schema.inferred.printed and not is_list(column.type):
        rows.skip_blank(is_empty(rows.get_text(column_index)))
        column = parse_list_column(rows, column)
    if is_list(column.type):
        offsets, values = flatten_lists(column)
        if "." in mapping.names[column_index]:  # an event that lacks the field, rather than an empty basket
            rows.skip_rows(np.diff(offsets) == 0, "rows_without_item")
        return _Entries(offsets, _remove_items(rows, offsets, rows.to_text(values, offsets), missing, "missing_cells"))

    items = rows.to_text(column)
    if mapping.has_escaped_formulas:  # `export` writes an empty transaction as a row without an item
        items = _unescape_formulas(items)
    elif (is_missing := _is_missing(items, missing)).any():
        rows.skip_blank(is_missing & is_empty(rows.get_text(mapping.keys[0] if mapping.keys else column_index)))
        rows.skip_rows(is_missing, "rows_without_item")
    return _Entries(np.arange(len(items) + 1), items)


def _read_onehot_entries(rows: Rows, mapping: ColumnMapping, schema: InputSchema) -> _Entries:
    missing = schema.options.missing or ()
    offsets, items, counts = decode_onehot(rows, mapping.names, mapping.excluded, missing, mapping.decimal)
    rows.skip_blank(np.diff(offsets) == 0)
    if schema.inferred.counts:
        return _Entries(offsets, items, parse_fixed_point(rows, pa.array(counts), "quantity", ".", offsets))
    rows.count_left_out(counts != 1, expand_row_indices(offsets), "counts_taken_as_1")
    return _Entries(offsets, items)


def _read_table_entries(rows: Rows, mapping: ColumnMapping, schema: InputSchema, cells: RaggedCells) -> _Entries:
    """Return a column=value item for each cell that is not missing."""
    options = schema.options
    offsets, column_indices, values = cells
    cell_rows = expand_row_indices(offsets)
    for name, bin_edges in schema.inferred.ranges.items():
        index = mapping.get_feature_index(name)
        numbers = parse_floats(rows, index, name, mapping.decimal, options.table_missing_markers)
        is_in_column = column_indices == index
        values = pc.replace_with_mask(values, is_in_column, label_bins(numbers[cell_rows[is_in_column]], bin_edges))
    is_filled = ~_is_missing(values, options.table_missing_markers)
    rows.count_left_out(~is_filled, cell_rows, "missing_cells")
    offsets = filter_offsets(offsets, is_filled)
    column_indices = column_indices[is_filled]
    values = values.filter(is_filled)
    if options.split_items:
        part_offsets, values = _split_cells(rows, values, str(options.item_separator))
        offsets = part_offsets[offsets]
        column_indices = column_indices[expand_row_indices(part_offsets)]
    items = pc.binary_join_element_wise(take_column_names(mapping.names, column_indices), values, pa.scalar("=", TEXT))
    return _Entries(offsets, pc.if_else(is_empty(values), EMPTY_TEXT, items) if options.split_items else items)


def read_ids_and_labels(mapping: ColumnMapping, rows: Rows, missing: Sequence[str] | None) -> dict[str, pa.Array]:
    """Return the `id` and `label` columns that the input has, and skip the rows that lack any part of their id."""
    columns = {}
    if key_parts := [rows.get_text(index) for index in mapping.keys]:
        for part in key_parts:
            rows.skip_rows(_is_missing(part, missing), "rows_without_id")
        columns["id"] = join_key_parts(key_parts)
    if mapping.label is not None:
        columns["label"] = rows.get_text(mapping.label)
    if mapping.has_escaped_formulas:
        return {name: _unescape_formulas(column) for name, column in columns.items()}
    return columns


def _read_persons(rows: Rows, column_index: int | None, missing: Sequence[str] | None) -> pa.Array:
    """Return each row's person, or "". Unlike a row without an id, a row without a person is kept."""
    if column_index is None:
        return pa.repeat(EMPTY_TEXT, len(rows.is_valid))
    persons = rows.get_text(column_index)
    return pc.if_else(_is_missing(persons, missing), EMPTY_TEXT, persons) if missing else persons


def join_key_parts(parts: Sequence[pa.Array]) -> pa.Array:
    """Join the parts of a composite key with |. Any | or backslash is escaped, so distinct keys stay distinct."""
    if len(parts) == 1:
        return parts[0]
    escaped = (pc.replace_substring(pc.replace_substring(part, "\\", "\\\\"), "|", "\\|") for part in parts)
    return pc.binary_join_element_wise(*escaped, pa.scalar("|", TEXT))


def _unescape_formulas(values: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(values, f"^'({FORMULA_PATTERN})", r"\1")


def _is_missing(values: pa.Array, missing: Sequence[str] | None) -> Array:
    return is_empty(values) | to_numpy(pc.is_in(values, pa.array(missing, TEXT))) if missing else is_empty(values)


def _mark_empty_rows(offsets: Array, items: pa.Array) -> Array:
    return np.asarray(np.diff(filter_offsets(offsets, ~is_empty(items))) == 0)


def _remove_items(
    rows: Rows, offsets: Array, items: pa.Array, removed_items: tuple[str, ...] | pa.Array | None, reason: str
) -> pa.Array:
    """Make each of `removed_items` empty, and count it as left out."""
    if not removed_items:
        return items
    if isinstance(removed_items, tuple):
        removed_items = pa.array(removed_items, TEXT)
    is_removed = to_numpy(pc.is_in(items, removed_items))
    rows.count_left_out(is_removed & ~is_empty(items), expand_row_indices(offsets), reason)
    return pc.if_else(is_removed, EMPTY_TEXT, items)


def _split_cells(rows: Rows, values: pa.Array, separator: str) -> tuple[Array, pa.Array]:
    offsets, parts = flatten_lists(pc.split_pattern(values, separator))
    return offsets, rows.to_text(parts)


def _compute_utilities(rows: Rows, mapping: ColumnMapping, offsets: Array, items: pa.Array) -> FixedPoint | None:
    """Return quantity times price for each entry."""
    if mapping.quantity is None and mapping.price is None:
        return None
    # A row without items needs no valid numbers, so it is masked while they are parsed.
    is_exempt = rows.is_valid & _mark_empty_rows(offsets, items)
    rows.is_valid &= ~is_exempt
    utilities = None
    for name, index in (("quantity", mapping.quantity), ("price", mapping.price)):
        if index is not None:
            factor = _parse_entry_numbers(rows, rows.get_column(index), name, mapping.decimal, offsets)
            utilities = multiply_fixed_point(utilities, factor) if utilities else factor
    rows.is_valid |= is_exempt
    return utilities


def _parse_entry_numbers(
    rows: Rows, column: pa.Array, name: str, decimal_mark: str | None, offsets: Array
) -> FixedPoint:
    """Return a number for each entry: its row's, or from a list column the element at the entry's position."""
    if not is_list(column.type):
        values, scale = parse_fixed_point(rows, column, name, decimal_mark)
        return FixedPoint(values[expand_row_indices(offsets)], scale)
    number_offsets, numbers = flatten_lists(column)
    mismatched_rows = np.flatnonzero(np.diff(number_offsets) != np.diff(offsets))
    rows.reject_rows(mismatched_rows, lambda _: "its lists of items and of numbers differ in length.")
    values, scale = parse_fixed_point(rows, numbers, name, decimal_mark, number_offsets)
    number_indices = np.arange(offsets[-1]) + (number_offsets - offsets)[expand_row_indices(offsets)]
    return FixedPoint(np.append(values, 0).take(number_indices, mode="clip"), scale)


def _build_records(
    is_valid: Array,
    columns: dict[str, pa.Array],
    by_columns: dict[str, pa.Array],
    days: Array | None,
    entries: _Entries,
) -> pa.Table:
    """Drop invalid rows and empty items.

    Logs are repetitive, so consecutive rows that differ only in their items become one record, and an item that
    repeats the previous row's is dropped.
    """
    offsets, items, utilities = entries
    has_one_item_per_row = len(items) == len(is_valid) and bool((np.diff(offsets) == 1).all())
    is_kept = ~is_empty(items) & (is_valid if has_one_item_per_row else is_valid[expand_row_indices(offsets)])
    is_record_start = is_valid
    if "id" in columns and "time" not in columns:
        is_record_start = np.concatenate([[True], ~is_valid[:-1]])[: len(is_valid)]
        for column in (*columns.values(), *by_columns.values()):
            mark_changes(get_string_buffers(column), is_record_start)
        if days is not None:
            is_record_start[1:] |= days[1:] != days[:-1]
        if has_one_item_per_row and utilities is None:
            is_new_item = is_record_start.copy()
            mark_changes(get_string_buffers(items), is_new_item)
            is_kept &= is_new_item
        is_record_start &= is_valid

    first_rows = np.flatnonzero(is_record_start)
    kept_entries = np.flatnonzero(is_kept)
    record_offsets = filter_offsets(np.append(offsets[first_rows], len(is_kept)), is_kept)
    if len(kept_entries) < len(items):
        items = take_strings(items, kept_entries)
    records = {name: column.take(first_rows) for name, column in columns.items()}
    records["items"] = make_list_array(record_offsets, items)
    by_columns = {name: cells.take(first_rows) for name, cells in by_columns.items()}
    if days is not None:
        dates = pa.array(days[first_rows], pa.date32()).dictionary_encode()
        by_columns[DAY_COLUMN] = dates.dictionary.cast(TEXT).take(dates.indices)
    if by_columns:
        records["by"] = build_by_column(by_columns)
    if utilities:
        values, scale = reduce_scale(FixedPoint(utilities.values[kept_entries], utilities.scale))
        records["utilities"] = make_list_array(record_offsets, values)
        records["scale"] = np.full(len(first_rows), scale, np.int8)
    return pa.table(records)


def format_first_transaction(records: pa.Table) -> str | None:
    """Format the first transaction that has any items, or return None."""
    records = records.filter(pc.greater(pc.list_value_length(records["items"]), 0))
    if not len(records):
        return None
    if "id" in records.column_names and "time" not in records.column_names:
        records = records.filter(pc.equal(records["id"], records["id"][0]))[:MAX_EXAMPLE_RECORDS]
    else:
        records = records[:1]
    utilities: dict[str, float | None] = {}
    for record in records.to_pylist():
        for index, item in enumerate(record["items"]):
            if "scale" in record:
                utilities[item] = (utilities.get(item) or 0) + record["utilities"][index] / 10 ** record["scale"]
            else:
                utilities[item] = None
    return format_items(utilities)


def format_items(values_by_item: Mapping[str, float | None]) -> str:
    """Format the first items, each with its value unless that is None."""
    text = ", ".join(
        quote_value(item) if value is None else f"{quote_value(item)} ({value:.12g})"
        for item, value in islice(values_by_item.items(), MAX_SHOWN_VALUES)
    )
    return f"{text} and more" if len(values_by_item) > MAX_SHOWN_VALUES else text
