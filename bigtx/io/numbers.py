"""Parses numbers in their locale formats, into exact fixed-point integers or into floats.

A `decimal_mark` is "." or ",", or one of two values for a file that has not proved its mark. With None, each number
must be unambiguous. With "", a single point is also accepted as the decimal mark.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from decimal import Context, Decimal
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigtx.errors import InputError
from bigtx.io.rows import Rows, quote_value
from bigtx.utils.arrays import expand_row_indices, to_numpy
from bigtx.utils.jit import Array

MAX_DECIMALS = 9
MAX_MAGNITUDE = 2.0**62  # of a fixed-point integer
FLOAT_PRECISION = Context(prec=15)  # the significant digits of a float64, so that 0.30000000000000004 is 0.3
MISSING_NUMBERS = ("", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None")
NON_FINITE_LITERALS = ("nan", "inf", "infinity")
NUMERIC_TYPES = (pa.types.is_floating, pa.types.is_integer, pa.types.is_decimal, pa.types.is_boolean, pa.types.is_null)
CURRENCY_SIGN = re.compile(r"(?:^|(?<=^[-+(]))[A-Z]{0,2}[$€£¥₹₩₽₺₪฿₫]\s?|\s?[$€£¥₹₩₽₺₪฿₫](?=\)?$)")
AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
NUMBER_PATTERNS = {  # by decimal mark
    ".": re.compile(r"[-+]?(?=\.?\d)(\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?(e[-+]?\d{1,3})?", re.IGNORECASE | re.ASCII),
    ",": re.compile(r"[-+]?(?=,?\d)(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?(e[-+]?\d{1,3})?", re.IGNORECASE | re.ASCII),
}


class FixedPoint(NamedTuple):
    """The numbers `values / 10**scale`, where `values` is an int64 array."""

    values: Array
    scale: int


class NumberFormatError(ValueError):
    """The message is a predicate whose subject is the text, such as "is not a number"."""

    is_fatal = False  # whether it stops the run even with --skip-bad-rows


class DecimalMarkError(NumberFormatError):
    """The text is a number with another decimal mark. Other rows may be misread too, so it is never skipped."""

    is_fatal = True


def is_numeric(data_type: pa.DataType) -> bool:
    return any(is_type(data_type) for is_type in NUMERIC_TYPES)


def is_number(text: str) -> bool:
    return any(pattern.fullmatch(_normalize_number(text)) for pattern in NUMBER_PATTERNS.values())


def detect_decimal_marks(samples: Iterable[str]) -> set[str]:
    """Return each decimal mark that at least one of `samples` requires."""
    marks: set[str] = set()
    for text in map(_normalize_number, samples):
        if ("." in text or "," in text) and not AMBIGUOUS_NUMBER.fullmatch(text):
            marks.update(mark for mark, pattern in NUMBER_PATTERNS.items() if pattern.fullmatch(text))
    return marks


def _normalize_number(text: str) -> str:
    """Remove a currency sign and spaces between thousands, and convert the accounting notation (5) to -5."""
    if text.isdigit():
        return text
    text = re.sub(r"(?<=\d)[ '’\u00a0\u202f](?=\d{3})", "", text).replace("−", "-")
    return re.sub(r"^\(([\d.,]+)\)$", r"-\1", CURRENCY_SIGN.sub("", text, 1))


def parse_number(text: str, decimal_mark: str | None) -> Decimal:
    """Raise NumberFormatError unless `text` is a number with `decimal_mark`."""
    text = _normalize_number(text)
    if not decimal_mark and AMBIGUOUS_NUMBER.fullmatch(text) and ("," in text or decimal_mark is None):
        raise DecimalMarkError("could have decimals or thousands. Give `--decimal .` or `--decimal ,`")
    for mark in decimal_mark or NUMBER_PATTERNS:
        if NUMBER_PATTERNS[mark].fullmatch(text):
            thousands_mark = "," if mark == "." else "."
            return Decimal(text.replace(thousands_mark, "").replace(mark, "."))
    if is_number(text):
        raise DecimalMarkError(
            f"does not have the decimal mark {decimal_mark!r}. Write all numbers alike, or give --decimal"
        )
    raise NumberFormatError("is not a number")


def parse_numbers(
    texts: Iterable[str], decimal_mark: str | None
) -> tuple[list[Decimal | None], dict[int, NumberFormatError]]:
    """Return the numbers, with None for each invalid text, and the errors by index."""
    values: list[Decimal | None] = []
    errors = {}
    for index, text in enumerate(texts):
        try:
            values.append(parse_number(text, decimal_mark))
        except NumberFormatError as error:
            values.append(None)
            errors[index] = error
    return values, errors


def reject_invalid_numbers(
    rows: Rows,
    row_indices: Array,
    codes: Array,
    errors: dict[int, NumberFormatError],
    describe_error: Callable[[int], str],
) -> None:
    """Reject the rows that have an invalid value in a dictionary-encoded column.

    Value i has the code `codes[i]`, and is in row `row_indices[i]`. `errors` and `describe_error` take codes.
    """

    def reject_rows(is_fatal: bool) -> None:
        invalid_codes = [code for code, error in errors.items() if error.is_fatal == is_fatal]
        invalid_values = np.flatnonzero(np.isin(codes, invalid_codes))
        code_by_row = dict(zip(row_indices[invalid_values].tolist(), codes[invalid_values].tolist(), strict=True))
        rows.reject_rows(np.array(list(code_by_row), int), lambda row: describe_error(code_by_row[row]), is_fatal)

    if errors:
        reject_rows(is_fatal=True)
        reject_rows(is_fatal=False)


def parse_fixed_point(
    rows: Rows, column: pa.Array, name: str, decimal_mark: str | None, offsets: Array | None = None
) -> FixedPoint:
    """Parse `column` exactly, and reject the rows with invalid values, which error messages call `name`.

    If `column` has the flattened values of lists, `offsets` delimits its rows.
    """
    if is_numeric(column.type):
        decimal_mark = "."
    encoded = rows.to_text(column, offsets).dictionary_encode()
    codes = to_numpy(encoded.indices)
    may_be_hexadecimal = pc.any(pc.match_substring(encoded.dictionary, "x", ignore_case=True)).as_py()
    if not may_be_hexadecimal:  # Arrow's cast would accept 0x1F
        with suppress(pa.ArrowInvalid):
            return FixedPoint(to_numpy(encoded.dictionary.cast(pa.int64()))[codes], 0)

    texts = encoded.dictionary.to_pylist()
    values, errors = parse_numbers(texts, decimal_mark)
    for code, value in enumerate(values):
        if value and abs(value) >= MAX_MAGNITUDE:
            errors[code] = NumberFormatError("is too large")

    def describe_error(code: int) -> str:
        return f"the {name} {quote_value(texts[code])} {errors[code]}." if texts[code] else f"the {name} is empty."

    row_indices = np.arange(len(codes)) if offsets is None else expand_row_indices(offsets)
    reject_invalid_numbers(rows, row_indices, codes, errors, describe_error)
    rounded = [
        _round_decimal(value) if value and code not in errors else Decimal(0) for code, value in enumerate(values)
    ]
    scale = max((max(0, -int(value.as_tuple().exponent)) for value in rounded), default=0)
    integers = [int(value.scaleb(scale)) for value in rounded]
    check_range(max(map(abs, integers), default=0), scale)
    return FixedPoint(np.array(integers, np.int64)[codes], scale)


def _round_decimal(value: Decimal) -> Decimal:
    if value != value.to_integral():
        value = round(FLOAT_PRECISION.plus(value), MAX_DECIMALS)
    return value.normalize()


def check_range(magnitude: float, scale: int) -> None:
    """Raise InputError if a fixed-point integer of this `magnitude` could overflow."""
    if magnitude >= MAX_MAGNITUDE:
        raise InputError(
            f"With {scale} decimals, the utilities pass the limit of {MAX_MAGNITUDE / 10**scale:.2g} up to which they "
            "add up exactly. Round the prices to fewer decimals, or give them in a larger unit."
        )


def _get_max_magnitude(values: Array) -> float:
    return float(np.abs(values).max(initial=0))


def convert_to_scale(number: FixedPoint, scale: int) -> Array:
    """Return the integers of `number` at `scale`, which must be at least its own."""
    factor = 10 ** (scale - number.scale)
    check_range(_get_max_magnitude(number.values) * factor, scale)
    return np.asarray(number.values * factor)


def multiply_fixed_point(left: FixedPoint, right: FixedPoint) -> FixedPoint:
    scale = left.scale + right.scale
    check_range(_get_max_magnitude(left.values * right.values.astype(float)), scale)
    return FixedPoint(left.values * right.values, scale)


def reduce_scale(number: FixedPoint) -> FixedPoint:
    """Return `number` at its smallest exact scale, so that a store's scale does not depend on partitioning."""
    values, scale = number
    while scale and not (values % 10).any():
        values = values // 10
        scale -= 1
    return FixedPoint(values, scale)


def parse_floats(rows: Rows, column_index: int, name: str, decimal_mark: str | None, missing: Sequence[str]) -> Array:
    """Return a column as float64, with NaN for `missing` and MISSING_NUMBERS. Reject invalid and infinite values."""
    column = rows.get_column(column_index)
    if is_numeric(column.type):
        values = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    else:
        texts = rows.to_text(column)
        is_missing = pc.is_in(texts, pa.array([*missing, *MISSING_NUMBERS], texts.type))
        values = _parse_float_texts(rows, pc.if_else(is_missing, "nan", texts), name, decimal_mark)
    if len(values) and np.isinf([np.fmin.reduce(values), np.fmax.reduce(values)]).any():
        message = f"the column {quote_value(name)} is infinite. Empty the cell."
        rows.reject_rows(np.flatnonzero(np.isinf(values)), lambda _: message)
    return np.asarray(values)


def _parse_float_texts(rows: Rows, column: pa.Array, name: str, decimal_mark: str | None) -> Array:
    # Arrow's cast takes every point for a decimal mark.
    if decimal_mark in (".", "") or not pc.any(pc.match_substring(column, ".")).as_py():
        normalized = pc.replace_substring(column, ",", ".") if decimal_mark == "," else column
        with suppress(pa.ArrowInvalid):
            return to_numpy(normalized.cast(pa.float64()))

    encoded = column.dictionary_encode()
    codes = to_numpy(encoded.indices)
    texts = encoded.dictionary.to_pylist()
    values, errors = parse_numbers(texts, decimal_mark)
    floats = np.array([np.nan if value is None else float(value) for value in values])
    for code in list(errors):
        if texts[code].lower().lstrip("+-") in NON_FINITE_LITERALS:
            floats[code] = float(texts[code])
            del errors[code]

    def describe_error(code: int) -> str:
        message = f"in the column {quote_value(name)}, {quote_value(texts[code])} {errors[code]}."
        if isinstance(errors[code], DecimalMarkError):
            return message
        return f"{message} If the column holds text, give it to --drop, --label or --id."

    reject_invalid_numbers(rows, np.arange(len(codes)), codes, errors, describe_error)
    return np.asarray(floats[codes])
