"""Converts data in memory (lists, NumPy, SciPy, pandas, Arrow and Dask) to Arrow tables, which are read like Parquet.

`fitted_shape` is the shape of the data that a model was fitted on, and None during the fit.
"""

import re
from collections.abc import Iterable, Mapping, Sized
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
lazy import pandas as pd
lazy from dask.base import compute
lazy from dask.delayed import delayed
lazy from scipy import sparse

from bigtx.errors import InputError, reject_surrogates
from bigtx.io.encoding import BOOLEAN_VALUES, MIN_COUNT_SPARSITY, MIN_QUANTITY_SPARSITY, detect_onehot, parse_counts
from bigtx.io.rows import create_detached_rows, is_list, quote_value
from bigtx.io.schema import CellKind, FrameShape
from bigtx.io.sources.base import SAMPLE_ROWS
from bigtx.io.sources.printed_lists import is_printed_list_column, parse_printed_list
from bigtx.options.input import ReadOptions
from bigtx.utils.arrays import TEXT, combine_chunks, compute_offsets, flatten_lists, make_list_array, to_numpy
from bigtx.utils.parquet import write_parquet

MIN_PIVOT_SPARSITY = 0.25  # the share of zeros from which a pandas pivot table holds counts rather than answers
NUMERIC_DTYPE_KINDS = "biuf"
PRINTED_NUMBER_LIST = re.compile(r"\[[-\d., ]*\]")  # ambiguous in a file, but not in a Dask frame
HEAD_ROWS = 1000
MAX_HEAD_PARTITIONS = 4


@dataclass(frozen=True)
class Frame:
    table: pa.Table
    shape: FrameShape
    is_onehot: bool = False  # whether `table` is a pandas pivot table with a column for each item


def is_from_package(data: Any, package: str) -> bool:
    """Like `isinstance` for any class of `package`, without importing it."""
    return any(base.__module__.partition(".")[0] == package for base in type(data).__mro__)


def is_empty_batch(data: Any) -> bool:
    """Return whether a list, an array, a matrix or a frame has no rows."""
    return bool(data.shape[:1] == (0,) if hasattr(data, "shape") else isinstance(data, Sized) and not len(data))


@reject_surrogates()
def convert_to_frame(
    data: Any, cell_kind: CellKind, fitted_shape: FrameShape | None = None, options: ReadOptions | None = None
) -> Frame:
    """Convert any container of transactions or numbers.

    A one-hot matrix becomes a list column, which is far smaller, unless `options` name columns or another layout.
    """
    needs_columns = options and (options.named_columns or options.layout not in (None, "onehot"))
    can_compress = cell_kind != "numbers" and not needs_columns
    if is_from_package(data, "scipy"):
        return _convert_array(data.toarray() if cell_kind == "numbers" else data, cell_kind, fitted_shape, can_compress)
    is_pandas_frame = is_from_package(data, "pandas") and data.ndim == 2
    if is_pandas_frame and data.size and can_compress and all(map(_is_sparse_dtype, data.dtypes)):
        columns = (_to_arrow_array(series) for _, series in data.items())
        return _convert_onehot_columns(columns, len(data), list(map(str, data.columns)), cell_kind, fitted_shape)
    table = _to_arrow_table(data)
    if table is not None:
        is_pivot = is_pandas_frame and any(data.columns.names) and not (options and options.explicit_layout)
        return _convert_table(table, cell_kind, fitted_shape, can_compress, is_pivot)
    if not hasattr(data, "__array__") and isinstance(data, Iterable) and not isinstance(data, Mapping):
        data = list(data)
        if cell_kind != "numbers" and not (fitted_shape and _has_fitted_columns(data, fitted_shape, cell_kind)):
            return _convert_baskets(data)

    try:
        array = np.asarray(data)
    except ValueError:
        raise InputError("The rows of the data differ in length.") from None
    if array.ndim == 1 and array.dtype == object and cell_kind != "numbers":
        return _convert_baskets(array)
    if array.dtype.kind == "c":
        raise InputError("Complex data not supported. Give real numbers.")
    if array.ndim != 2:
        raise InputError("The data must have two dimensions. Reshape your data to a row for each thing to cluster.")
    if not array.shape[1]:
        raise InputError(f"The data has 0 feature(s) (shape={array.shape}) while a minimum of 1 is required.")
    return _convert_array(array, cell_kind, fitted_shape, can_compress)


def _is_sparse_dtype(dtype: Any) -> bool:
    return hasattr(dtype, "fill_value") and dtype.subtype.kind in NUMERIC_DTYPE_KINDS


def _to_arrow_table(data: Any) -> pa.Table | None:
    if is_from_package(data, "pandas"):
        frame = data.to_frame("items") if data.ndim == 1 else data
        columns = [_to_arrow_array(frame.iloc[:, index]) for index in range(frame.shape[1])]
        return pa.table(columns, names=list(map(str, frame.columns)))
    if not hasattr(data, "__arrow_c_stream__") and not isinstance(data, pa.Array):
        return None
    column = pa.chunked_array([data] if isinstance(data, pa.Array) else data)
    table = pa.Table.from_struct_array(column) if pa.types.is_struct(column.type) else pa.table({"items": column})
    return table.cast(pa.schema(field.with_type(_replace_view_types(field.type)) for field in table.schema))


def _replace_view_types(data_type: pa.DataType) -> pa.DataType:
    """Polars exports string views, which few Arrow kernels accept."""
    if is_list(data_type):
        return pa.large_list(_replace_view_types(data_type.value_type))
    if pa.types.is_dictionary(data_type):
        return pa.dictionary(data_type.index_type, _replace_view_types(data_type.value_type))
    return TEXT if pa.types.is_string_view(data_type) else data_type


def _has_fitted_columns(rows: list[Any], fitted_shape: FrameShape, cell_kind: CellKind) -> bool:
    """Return whether `rows` belong to a matrix or a table of `fitted_shape`, rather than being baskets."""
    if fitted_shape.kind not in ("matrix", "table") or not rows:
        return False
    if not all(isinstance(row, list | tuple | np.ndarray) and len(row) == fitted_shape.width for row in rows):
        return False
    if fitted_shape.kind == "matrix":
        return _is_onehot_array(np.asarray(rows), cell_kind)
    name, equals_sign, _ = str(rows[0][0]).partition("=")  # a basket would have column=value items
    return not equals_sign or name not in (fitted_shape.names or _make_default_names(fitted_shape.width))


def _is_onehot_array(array: Any, cell_kind: CellKind) -> bool:
    if array.dtype.kind not in NUMERIC_DTYPE_KINDS:
        return False
    return bool(cell_kind == "utilities" or np.isin(array, (0, 1)).all() or np.mean(array == 0) >= MIN_COUNT_SPARSITY)


def _make_default_names(width: int) -> list[str]:
    return [str(index + 1) for index in range(width)]


def _check_width(width: int, fitted_shape: FrameShape) -> None:
    if width != fitted_shape.width:
        raise InputError(
            f"X has {width} features, but bigtx is expecting {fitted_shape.width} features as input, as in the fit."
        )


def _convert_table(
    table: pa.Table, cell_kind: CellKind, fitted_shape: FrameShape | None, can_compress: bool, is_pivot: bool
) -> Frame:
    names = table.column_names
    if cell_kind != "numbers" and any(map(is_list, table.schema.types)):
        return Frame(table, FrameShape("baskets") if len(names) == 1 else FrameShape("lists", len(names), names))
    fitted_kind = fitted_shape.kind if fitted_shape else None
    if fitted_shape and fitted_kind in ("matrix", "table") and not fitted_shape.names:  # fitted on an array
        _check_width(len(names), fitted_shape)
        table = table.rename_columns(_make_default_names(fitted_shape.width))
    shape = FrameShape("columns", len(names), names)
    if cell_kind == "numbers" or not len(table) or fitted_kind not in (None, "matrix", "baskets"):
        return Frame(table, shape)

    if fitted_kind != "matrix":
        min_sparsity = MIN_PIVOT_SPARSITY if is_pivot else MIN_COUNT_SPARSITY
        if cell_kind == "utilities":
            min_sparsity = MIN_QUANTITY_SPARSITY
        sampled_rows = table.take(np.arange(0, len(table), len(table) // SAMPLE_ROWS + 1))
        sample = dict(zip(names, map(combine_chunks, sampled_rows.columns), strict=True))
        evidence = detect_onehot(sample, has_id=False, is_layout_known=False, min_sparsity=min_sparsity)
        if not (evidence.is_onehot and can_compress) or evidence.id_column:
            return Frame(table, shape, evidence.is_onehot and is_pivot)
    return _convert_onehot_columns(map(combine_chunks, table.columns), len(table), names, cell_kind, fitted_shape)


def _convert_onehot_columns(
    columns: Iterable[pa.Array], row_count: int, names: list[str], cell_kind: CellKind, fitted_shape: FrameShape | None
) -> Frame:
    """Convert one column at a time, so that a sparse frame is never dense in memory."""
    item_names: list[str] | None = names
    if fitted_shape and fitted_shape.kind == "matrix":
        if not fitted_shape.names:
            item_names = None
        elif unmatched_names := set(names) ^ set(fitted_shape.names):
            name = quote_value(min(unmatched_names))
            raise InputError(f"The data and the model differ in their columns: only one has {name}.")
        _check_width(len(names), fitted_shape)
    row_indices = []
    values = []
    for name, column in zip(names, columns, strict=True):
        counts = parse_counts(column, BOOLEAN_VALUES)
        if not np.isfinite(counts).all():
            raise InputError(f"There is a column for each item, so {quote_value(name)} must hold numbers or booleans.")
        row_indices.append(np.flatnonzero(counts))
        values.append(counts[row_indices[-1]])
    offsets = compute_offsets(list(map(len, row_indices)))
    matrix = sparse.csc_array((np.concatenate(values), np.concatenate(row_indices), offsets), (row_count, len(names)))
    return _convert_onehot_matrix(matrix, item_names, cell_kind)


def _convert_array(array: Any, cell_kind: CellKind, fitted_shape: FrameShape | None, can_compress: bool) -> Frame:
    """Convert a two-dimensional array or a sparse matrix, which has no column names of its own."""
    width = array.shape[1]
    shape = FrameShape("columns", width)
    is_fitted_on_baskets = fitted_shape is not None and fitted_shape.kind == "baskets"
    if fitted_shape and not is_fitted_on_baskets:
        _check_width(width, fitted_shape)
        shape = fitted_shape
    if cell_kind != "numbers":
        if not isinstance(array, np.ndarray) or shape.kind == "matrix":
            return _convert_onehot_matrix(array, shape.names, cell_kind)
        if shape is not fitted_shape and can_compress and _is_onehot_array(array, cell_kind):
            return _convert_onehot_matrix(array, None, cell_kind)
    if is_fitted_on_baskets:
        return _convert_baskets(array)
    try:
        columns = list(
            np.ascontiguousarray(array.T, float) if cell_kind == "numbers" else map(_to_arrow_array, array.T)
        )
    except UnicodeEncodeError:  # a ValueError, which `reject_surrogates` reports
        raise
    except ValueError as error:
        raise InputError(f"The data must be a table of numbers: {error}.") from None
    return Frame(pa.table(columns, names=shape.names or _make_default_names(width)), shape)


def _convert_onehot_matrix(array: Any, item_names: list[str] | None, cell_kind: CellKind) -> Frame:
    """Without `item_names`, the items are the column indices from 0."""
    if isinstance(array, np.ndarray) and array.dtype.kind not in NUMERIC_DTYPE_KINDS:
        raise InputError("The model was fitted on a column for each item, so the cells must be numbers or booleans.")
    matrix = sparse.csr_array(array, copy=True)
    matrix.data[np.isnan(matrix.data)] = 0  # a pivot table has NaN for an absent item
    matrix.eliminate_zeros()
    items = pa.array(item_names).take(matrix.indices) if item_names else matrix.indices
    columns = {"items": make_list_array(matrix.indptr, items)}
    if cell_kind == "utilities":
        utilities = matrix.data.astype(np.int64) if matrix.dtype == bool else matrix.data
        columns["utilities"] = make_list_array(matrix.indptr, utilities)
    return Frame(pa.table(columns), FrameShape("matrix", matrix.shape[1], item_names))


def _convert_baskets(baskets: Any) -> Frame:
    basket_types = set(map(type, baskets))
    for basket_type in basket_types:
        if issubclass(basket_type, str | bytes) or not issubclass(basket_type, Iterable):
            raise InputError("Each transaction must be a list of items, or a dict of items and their utilities.")
    columns = {"items": build_list_column(baskets)}
    if basket_types and all(issubclass(basket_type, Mapping) for basket_type in basket_types):
        columns["utilities"] = build_list_column(basket.values() for basket in baskets)
    return Frame(pa.table(columns), FrameShape("baskets"))


def build_list_column(rows: Iterable[Any]) -> pa.Array:
    """None and NaN are empty rows. No list is created for a row, since many lists slow down the garbage collector."""
    values: list[Any] = []
    offsets = [0]
    for row in rows:
        if row is not None and not isinstance(row, float):
            values.extend(row)
        offsets.append(len(values))
    return make_list_array(np.array(offsets), _to_arrow_array(values, allow_nested=False))


def to_python_lists(column: pa.ChunkedArray) -> list[list[str]]:
    """Like `to_pylist`, but equal items share one string."""
    offsets, items = flatten_lists(column)
    encoded = items.dictionary_encode()
    strings = to_numpy(encoded.dictionary)[to_numpy(encoded.indices)].tolist()
    return [strings[start:end] for start, end in pairwise(offsets.tolist())]


@reject_surrogates()
def to_text_array(values: Any) -> pa.Array:
    """Normalize ids or items like those of a file: 17850, 17850.0 and " 17850" are all "17850"."""
    table = _to_arrow_table(values)
    column = _to_arrow_array(list(values), allow_nested=False) if table is None else combine_chunks(table.column(0))
    return create_detached_rows(len(column)).to_text(column)


def _to_arrow_array(values: Any, allow_nested: bool = True) -> pa.Array:
    """Values of mixed types, which Arrow rejects, are all converted to strings."""
    if hasattr(getattr(values, "dtype", None), "fill_value"):  # a sparse pandas column
        values = np.asarray(values)
    if isinstance(values, np.ndarray) and values.dtype.kind == "U":  # Arrow's own error for a surrogate omits the text
        values = values.astype(object)
    try:
        array = pa.array(values, from_pandas=True)
        if allow_nested or not pa.types.is_nested(array.type):
            return array.cast(TEXT) if pa.types.is_null(array.type) else array
    except pa.ArrowException, OverflowError, TypeError:
        if allow_nested and any(isinstance(value, Iterable) and not isinstance(value, str | bytes) for value in values):
            return build_list_column(values)
    return pa.array([None if value is None or value != value else str(value) for value in values], TEXT)


# Dask collections, whose own workers write them to Parquet files


@dataclass(frozen=True)
class DaskFrame:
    partitions: list[Any]  # delayed partitions
    cell_kind: CellKind
    shape: FrameShape
    printed_columns: list[str]  # those whose lists Dask has converted to strings

    def write(self, urls: list[str], scheduler: Any) -> None:
        """Write each partition to its URL. With `scheduler=None`, Dask's default scheduler runs the tasks."""
        fitted_shape: FrameShape | None = self.shape  # so that no partition infers a layout of its own
        if self.shape.kind in ("baskets", "lists"):
            fitted_shape = None
        elif self.shape.kind != "matrix":
            fitted_shape = FrameShape("table", self.shape.width, self.shape.names)
        write_partition = delayed(partial(_write_partition, self.cell_kind, fitted_shape, self.printed_columns))
        tasks = [write_partition(partition, url) for partition, url in zip(self.partitions, urls, strict=True)]
        compute(*tasks, scheduler=scheduler)


def convert_dask_collection(
    data: Any, cell_kind: CellKind, fitted_shape: FrameShape | None, options: ReadOptions
) -> DaskFrame:
    """Infer the shape of a Dask array or frame from the heads of its first partitions."""
    is_array = hasattr(data, "chunks")
    partitions = list(np.ravel(np.array(data.rechunk({1: -1}).to_delayed())) if is_array else data.to_delayed())
    heads = []
    for partition in partitions:
        head = partition[:HEAD_ROWS].compute()
        if len(head):
            heads.append(head)
        if sum(map(len, heads)) >= HEAD_ROWS or len(heads) == MAX_HEAD_PARTITIONS:
            break
    if not heads:
        raise InputError("The data is empty.")
    sample = convert_to_frame(np.concatenate(heads) if is_array else pd.concat(heads), cell_kind, fitted_shape, options)
    printed_columns = _find_printed_columns(sample.table)
    if printed_columns:
        sample = convert_to_frame(
            _parse_printed_columns(sample.table, printed_columns), cell_kind, fitted_shape, options
        )
    return DaskFrame(partitions, cell_kind, sample.shape, printed_columns)


def _write_partition(
    cell_kind: CellKind, fitted_shape: FrameShape | None, printed_columns: list[str], partition: Any, url: str
) -> None:
    table = pa.table({})
    if len(partition):
        table = _parse_printed_columns(convert_to_frame(partition, cell_kind, fitted_shape).table, printed_columns)
    write_parquet(url, table)


def _find_printed_columns(table: pa.Table) -> list[str]:
    """Dask replaces a column of Python lists by their `repr` when the frame is created."""
    names = []
    for name in table.column_names:
        if table[name].type in (TEXT, pa.string()):
            texts = table[name].drop_null().to_pylist()
            if is_printed_list_column(texts) or (texts and all(map(PRINTED_NUMBER_LIST.fullmatch, texts))):
                names.append(name)
    return names


def _parse_printed_columns(table: pa.Table, names: list[str]) -> pa.Table:
    for name in names:
        column = build_list_column(map(_parse_printed_cell, table[name].to_pylist()))
        table = table.set_column(table.column_names.index(name), name, column)
    return table


def _parse_printed_cell(text: str | None) -> list[str]:
    items = parse_printed_list(text or "")
    if items is None:
        raise InputError(
            "Dask has turned a list column into text that cannot be read back. Make the frame under "
            "dask.config.set({'dataframe.convert-string': False})."
        )
    return items
