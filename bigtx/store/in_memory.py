"""Reads an Arrow table by the same rules as files, without scratch files or tasks, for `predict` and `transform`."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from bigtx.errors import InputError
from bigtx.io.columns import ColumnMapping, align_column_names, get_column_index
from bigtx.io.lookup_tables import PriceTable
from bigtx.io.planning import InputSplit
from bigtx.io.records import RecordReader, read_ids_and_labels
from bigtx.io.rows import ReadStatistics
from bigtx.io.schema import InputSchema
from bigtx.io.schema_inference import detect_value_formats, infer_schema, resolve_value_formats
from bigtx.io.sources.arrow import open_table
from bigtx.store.grouping import EncodedTransactions, group_records
from bigtx.store.matrix import parse_block
from bigtx.store.store import sort_id_indices
from bigtx.utils.jit import Array


def read_transactions(
    table: pa.Table, reading: InputSchema, prices: PriceTable | None, excluded: pa.Array | None = None
) -> tuple[EncodedTransactions, bool]:
    """Group the rows into transactions, and also return whether they have ids.

    If each row is a transaction, they keep the order of the rows. Otherwise they are sorted by id.
    """
    split = _make_split(table, reading)
    [records] = RecordReader(split, prices, excluded)(ReadStatistics())
    if not len(records):
        raise InputError("No row of the data has both an id and an item.")
    scale = records["scale"][0].as_py() if "scale" in records.column_names else None
    encoded = group_records(records.combine_chunks().to_batches()[0], 1, reading.options.session_gap, scale)
    if "id" not in records.column_names:
        if len(records) < len(table):
            raise make_dropped_rows_error(len(table) - len(records))
        return encoded, False
    transactions = encoded.transactions
    row_ids = read_row_ids(table, split.schema)
    if row_ids is None:
        transactions = transactions.take(sort_id_indices(transactions["id"]))
    else:
        transactions = transactions.take(pc.index_in(row_ids, transactions["id"])).set_column(0, "id", row_ids)
    return encoded._replace(transactions=transactions), True


def read_numbers(table: pa.Table, reading: InputSchema) -> Array:
    """Return the cells of a numeric table, as an array of shape (n_columns, n_rows)."""
    split = _make_split(table, replace(reading, cell_kind="numbers"))
    with split.read(ReadStatistics()) as chunks:
        return parse_block(split, next(chunks)).values


def read_row_ids(table: pa.Table, reading: InputSchema) -> pa.Array | None:
    """Return each row's id, which is empty where it has none. Return None unless each row is a transaction."""
    options = reading.options
    form = reading.inferred
    if not form.keys or options.session_gap or (form.layout == "long" and not options.split_items):
        return None
    source = open_table(table, form.keys)
    mapping = ColumnMapping("", source.names, tuple(get_column_index(source, name) for name in form.keys))
    rows = next(source.read_rows((0, len(table)), mapping.keys, 0, ReadStatistics()))
    ids = read_ids_and_labels(mapping, rows, options.missing)["id"]
    return ids if len(ids.filter(rows.is_valid).unique()) == rows.is_valid.sum() else None


def make_dropped_rows_error(row_count: int) -> InputError:
    return InputError(
        f"{row_count:,} rows of the data are left out, so labels would not line up with the rows. Give an --id, or "
        "remove those rows first."
    )


def _make_split(table: pa.Table, reading: InputSchema) -> InputSplit:
    """Return the whole table as one split. Without ids, every row needs a label, so the fit's `where` is dropped."""
    options = reading.options
    if options.where and (reading.cell_kind == "numbers" or not reading.inferred.keys):
        filter_columns = [condition.column for condition in options.conditions if reading.inferred.layout == "onehot"]
        options = replace(options, where=(), drop=(*options.drop, *filter_columns))
    source = open_table(table, options.named_columns)
    form = replace(reading.inferred, person=None)  # only a report needs the persons
    reading, mapping = infer_schema(
        source, replace(reading, options=options, inferred=form, previous=None, is_for_prediction=True)
    )
    if mapping.layout == "table" and reading.columns:
        mapping = align_column_names(mapping, reading.columns, source)
    value_formats = detect_value_formats(source, mapping, reading, {})
    reading, [mapping] = resolve_value_formats(reading, [(source, mapping, value_formats)])
    return InputSplit(source, mapping, reading, (0, len(table)))
