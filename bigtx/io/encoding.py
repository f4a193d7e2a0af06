"""Encodes columns as strings: one-hot columns and binned measurements as items, and --by columns as tagged values."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigtx.errors import InputError
from bigtx.io.numbers import MISSING_NUMBERS, is_number, is_numeric, parse_number
from bigtx.io.rows import ColumnRows, Rows, get_row_major_order, is_empty, quote_value
from bigtx.utils.arrays import TEXT, compute_offsets, expand_row_indices, filter_offsets, make_list_array, to_numpy
from bigtx.utils.hashing import hash_strings, mix_hashes
from bigtx.utils.jit import Array

BOOLEAN_VALUES = {"true": 1, "false": 0, "nan": 0} | dict.fromkeys(map(str.lower, MISSING_NUMBERS), 0)
# These are no evidence of a one-hot layout, since categorical tables have them too.
YES_NO_VALUES = dict.fromkeys(("t", "y", "yes", "x"), 1) | dict.fromkeys(("f", "n", "no", "?"), 0)
ID_COLUMN = re.compile(r"(?i)(^|[\W_])(id|tid|key)$|(?-i:I[dD]$)|^(order|invoice|transaction|basket|customer|user)")
MIN_COUNT_SPARSITY = 2 / 3  # the share of zeros from which numbers count items; coded answers have about half
MIN_QUANTITY_SPARSITY = 0.1  # the same, in a frame for a method that needs quantities

BIN_COUNT = 5  # enough for low, middle and high to differ, and few enough for rows to share them
MAX_ORDINAL_LEVELS = 12  # a scale of half stars or of months has no more
SKETCH_SIZE = 4096  # puts the bin edges within about 1% of their rank

DAY_COLUMN = "day"  # the --by column that --time implies
BY_SEPARATOR = "\x1f"  # between a column's name and its value
MAX_BY_VALUES = 10_000  # for each column; a table of more for each cluster is useless as a profile


# One-hot columns


class OneHotEvidence(NamedTuple):
    """What a sample shows about whether each column stands for one item."""

    is_onehot: bool
    is_ambiguous: bool  # it is too similar to a one-hot layout to default to a table
    id_column: str | None
    invalid_column: str | None  # the first that holds neither indicators nor counts
    has_counts: bool  # there are other numbers than 0 and 1


def parse_counts(values: pa.Array, keywords: Mapping[str, int], decimal_mark: str | None = ".") -> Array:
    """Return float64 counts: 0 for an empty cell, and NaN for one that is neither a number nor in `keywords`."""
    if is_numeric(values.type):
        counts = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        return np.asarray(np.where(np.isnan(counts), 0, counts))
    try:
        encoded = values.cast(TEXT).fill_null("").dictionary_encode()
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        return np.full(len(values), np.nan)
    distinct_counts = np.full(len(encoded.dictionary), np.nan)
    for code, cell in enumerate(encoded.dictionary.to_pylist()):
        text = cell.strip().lower()
        with suppress(ValueError):
            distinct_counts[code] = keywords[text] if text in keywords else parse_number(text, decimal_mark)
    return np.asarray(distinct_counts[to_numpy(encoded.indices)])


def detect_onehot(
    sample: Mapping[str, pa.Array], *, has_id: bool, is_layout_known: bool, min_sparsity: float
) -> OneHotEvidence:
    """Analyze the `sample` columns. With `has_id`, the id is a column outside `sample`.

    Numbers other than 0 and 1 count items only if at least `min_sparsity` of all cells are 0 or empty.
    """
    keywords = BOOLEAN_VALUES | YES_NO_VALUES if is_layout_known else BOOLEAN_VALUES
    counts = {name: parse_counts(column, keywords, "") for name, column in sample.items()}
    binary_columns = {name for name, values in counts.items() if np.isin(values, (0, 1)).all()}
    id_column = None if has_id else _find_id_column(sample, counts, binary_columns)
    counts = {name: values for name, values in counts.items() if name != id_column}
    zero_shares = {name: float(np.mean(values == 0)) if len(values) else 1 for name, values in counts.items()}
    sparsity = float(np.mean([*zero_shares.values()] or [0]))
    count_columns = [name for name in counts if name not in binary_columns]

    text_columns = [name for name, values in counts.items() if not np.isfinite(values).all()]
    # Among items that most rows lack, a number that all rows have is an age or a total.
    dense_columns = [
        name for name in count_columns if sparsity > 0.5 and not zero_shares[name] and len(counts[name]) >= 10
    ]
    invalid_column = next(filter(None, text_columns + dense_columns), None)
    is_plausible = len(counts) > 1 and sparsity < 1 and (not count_columns or sparsity >= min_sparsity)

    indicator_shares = [zero_shares[name] for name in binary_columns if 0 < zero_shares[name] < 1]
    has_many_indicators = len(indicator_shares) > max(2, len(count_columns))
    has_sparse_indicators = has_many_indicators and bool(np.mean(indicator_shares) >= MIN_COUNT_SPARSITY)
    may_be_counts = bool(counts) and not text_columns and (is_plausible or min_sparsity == MIN_QUANTITY_SPARSITY)
    return OneHotEvidence(
        is_onehot=is_plausible and not invalid_column,
        is_ambiguous=has_sparse_indicators or may_be_counts,
        id_column=id_column,
        invalid_column=invalid_column,
        has_counts=bool(count_columns),
    )


def _find_id_column(sample: Mapping[str, pa.Array], counts: dict[str, Array], binary_columns: set[str]) -> str | None:
    """Return the first column of unique text or integers that its type, name or position sets apart."""
    for index, (name, values) in enumerate(counts.items()):
        if name in binary_columns or pa.types.is_nested(sample[name].type):
            continue
        if (values % 1 > 0).any() or (values == 0).sum() > 1:
            continue
        precedes_indicators = index == 0 and len(binary_columns) == len(counts) - 1
        is_distinctive = np.isnan(values).any() or ID_COLUMN.search(name) or precedes_indicators
        if is_distinctive and len(sample[name].unique()) == len(values):
            return name
    return None


def decode_onehot(
    rows: Rows, names: Sequence[str], excluded_columns: Sequence[int], missing: Sequence[str], decimal_mark: str | None
) -> tuple[Array, pa.Array, Array]:
    """Return the row offsets, items and counts of the nonzero cells. Reject rows with a cell that is no count."""
    keywords = BOOLEAN_VALUES | YES_NO_VALUES | dict.fromkeys(map(str.lower, missing), 0)
    if isinstance(rows, ColumnRows):
        feature_indices = [index for index in rows.columns if index not in excluded_columns]
        columns = map(rows.get_column, feature_indices)
        columns_to_parse = (column if is_numeric(column.type) else rows.to_text(column) for column in columns)
        matrix = np.stack([parse_counts(column, keywords, decimal_mark) for column in columns_to_parse], axis=1)
        row_indices, matrix_columns = np.nonzero(matrix)
        column_indices = np.array(feature_indices)[matrix_columns]
        counts = matrix[row_indices, matrix_columns]
    else:
        cells = rows.get_cells(excluded_columns)
        counts = parse_counts(cells.values, keywords, decimal_mark)
        is_nonzero = counts != 0
        row_indices = expand_row_indices(cells.offsets)[is_nonzero]
        column_indices = cells.column_indices[is_nonzero]
        counts = counts[is_nonzero]

    is_invalid = ~np.isfinite(counts)
    invalid_columns = dict(zip(row_indices[is_invalid].tolist(), column_indices[is_invalid].tolist(), strict=True))

    def describe_cause(row: int) -> str:
        index = invalid_columns[row]
        cell = rows.get_text(index)[row].as_py()
        return f"the column {quote_value(names[index])} holds {quote_value(cell)}, not 0 or 1."

    rows.reject_rows(np.array(list(invalid_columns), int), describe_cause)
    offsets = compute_offsets(np.bincount(row_indices, minlength=len(rows.is_valid)))
    return offsets, take_column_names(names, column_indices), np.nan_to_num(counts, posinf=0, neginf=0)


def take_column_names(names: Sequence[str], column_indices: Array) -> pa.Array:
    """Like Arrow's `take`, with the negative indices of Hive partition columns."""
    return pa.array(names, TEXT).take(column_indices % len(names))


# Quantile binning. Each value of a measurement would be an item that no other row has, but rows share a bin.


def classify_numbers(cells: list[str], missing: Iterable[str]) -> Literal["continuous", "ambiguous"] | None:
    """Return "continuous" for many fractions, "ambiguous" for integers that seldom repeat, and None for categories."""
    missing_values = {*missing, *MISSING_NUMBERS, "nan", "NaN"}
    values = [cell for cell in cells if cell not in missing_values]
    distinct_values = set(values)
    distinct_count = len(distinct_values)
    if distinct_count <= MAX_ORDINAL_LEVELS or sum(map(is_number, distinct_values)) < 0.9 * distinct_count:
        return None
    if any("." in value or "," in value for value in distinct_values):
        return "continuous"
    return "ambiguous" if distinct_count > max(2.5 * MAX_ORDINAL_LEVELS, len(values) / 4) else None


def merge_sketches(sketches: Iterable[Array]) -> Array:
    """Return a bottom-k sketch: the distinct values with the lowest hashes, whatever their order or partitioning."""
    values = np.unique(np.concatenate([np.empty(0), *sketches]) + 0.0)  # the addition turns -0.0 into 0.0
    values = values[np.isfinite(values)]
    return np.asarray(values[np.argsort(mix_hashes(values.view(np.uint64), 0))[:SKETCH_SIZE]])


def compute_bin_edges(sketch: Array) -> list[float]:
    """Return the inner quantiles of `sketch`, each rounded as far as the distance to its neighbours allows."""
    if len(sketch) < 2:
        return [float(value) for value in sketch] or [0.0]
    quantiles = np.quantile(sketch, np.linspace(0, 1, BIN_COUNT + 1))
    widths = np.diff(quantiles)
    edges = set()
    for quantile, gap in zip(quantiles[1:-1].tolist(), np.minimum(widths[:-1], widths[1:]).tolist(), strict=True):
        digit_count = -math.floor(math.log10(gap / 2)) if gap > 1e-300 else 0
        edges.add(round(quantile, digit_count))
    return sorted(edges)


def label_bins(values: Array, edges: list[float]) -> pa.Array:
    """Return the label of each value's bin, or "" for NaN. A bin includes its lower edge."""
    texts = [f"{edge:.15g}" for edge in edges]
    labels = [f"under {texts[0]}", *(f"{low} to {high}" for low, high in pairwise(texts)), f"{texts[-1]} or more", ""]
    bins = np.where(np.isnan(values), len(labels) - 1, np.searchsorted(edges, values, "right"))
    return pa.array(labels, TEXT).take(bins)


# --by columns, which profile the clusters and are never clustered on


def build_by_column(columns: Mapping[str, pa.Array]) -> pa.Array:
    """Return a list for each row, with name + BY_SEPARATOR + value for each of its cells that is not empty."""
    row_count = len(next(iter(columns.values())))
    separator = pa.scalar(BY_SEPARATOR, TEXT)
    tagged = [pc.binary_join_element_wise(pa.scalar(name, TEXT), cells, separator) for name, cells in columns.items()]
    is_filled = ~np.column_stack([is_empty(cells) for cells in columns.values()]).ravel()
    offsets = filter_offsets(np.arange(row_count + 1) * len(columns), is_filled)
    order = get_row_major_order(row_count, len(columns))
    return make_list_array(offsets, pa.concat_arrays(tagged).take(order[is_filled]))


def hash_distinct_values(cells: pa.Array) -> Array:
    distinct_cells = cells.unique()
    return hash_strings(distinct_cells.filter(~is_empty(distinct_cells)))


def add_by_values(hashes_by_column: dict[str, Array], name: str, hashes: Array) -> None:
    """Add `hashes` to those of the column `name`. Raise InputError if it then has more than MAX_BY_VALUES."""
    hashes_by_column[name] = np.union1d(hashes_by_column.get(name, hashes), hashes)
    if len(hashes_by_column[name]) > MAX_BY_VALUES:
        raise InputError(
            f"The column {quote_value(name)} has more than {MAX_BY_VALUES:,} values, too many for --by. Give a column "
            "of groups, such as a country or a channel. For days, give --time."
        )
