"""Evaluates --where conditions on rows, and pushes them down to Hive partitions and Parquet row groups."""

import datetime
import operator
import re
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigtx.errors import InputError
from bigtx.io.numbers import MISSING_NUMBERS, is_numeric, parse_numbers, reject_invalid_numbers
from bigtx.io.rows import BadRowError, Rows, create_detached_rows, is_empty, quote_value
from bigtx.io.salted_hashes import HASHED_VALUE, match_hashes
from bigtx.io.times import DAY_MS, INVALID_TIME, ISO, detect_time_formats, parse_time, parse_times, reject_invalid_times
from bigtx.options.input import TIME_PATTERN, Condition
from bigtx.utils.arrays import TEXT, to_numpy
from bigtx.utils.jit import Array

COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "=": operator.eq}
BOOLEAN_TEXTS = ("true", "false")  # compared in any case, since Python, JSON and spreadsheets differ
ISO_DATE_LENGTH = len("2026-03-31")
CALENDAR_COLUMN = re.compile(r"year|month|day|date|dt|ds", re.IGNORECASE)  # the usual Hive partition keys
CALENDAR_VALUE = re.compile(r"\d[\d-]*", re.ASCII)
DATE_COLUMN = re.compile(r"date|day|month|time|(^|_)(at|dt|ds|ts)$", re.IGNORECASE)
PARTIAL_ISO_DATE = re.compile(r"(19|20)\d\d-?(0[1-9]|1[0-2])(\d\d){0,4}", re.ASCII)  # 2026-01, 202601, 20260131


def evaluate_condition(
    condition: Condition, rows: Rows, column: pa.Array, decimal_mark: str | None, time_format: str
) -> Array:
    """Return the mask of the rows that satisfy `condition`. An empty cell is unequal to any value, and unordered."""
    if condition.operator == "!=":
        return ~evaluate_condition(condition._replace(operator="="), rows, column, decimal_mark, time_format)
    if hashed_value := HASHED_VALUE.fullmatch(condition.value):
        return match_hashes(rows.to_text(column), hashed_value["salt"], {hashed_value["digest"]})
    if condition.kind == "time":
        return _compare_times(condition, rows, column, time_format)
    if condition.kind == "number":
        return _compare_numbers(condition, rows, column, decimal_mark)
    texts = rows.to_text(column)
    value = condition.value
    if value.lower() in BOOLEAN_TEXTS:
        texts = pc.ascii_lower(texts)
        value = value.lower()
    return to_numpy(pc.equal(texts, pa.scalar(value, TEXT)))


def _compare_numbers(condition: Condition, rows: Rows, column: pa.Array, decimal_mark: str | None) -> Array:
    compare = COMPARISONS[condition.operator]
    value = Decimal(condition.value)
    if pa.types.is_floating(column.type):
        floats = column.to_numpy(zero_copy_only=False)
        return np.asarray(compare(floats, floats.dtype.type(value)))
    if pa.types.is_boolean(column.type):
        column = column.cast(pa.int8())
    if value == int(value) and abs(value) < 2**63 and pa.types.is_signed_integer(column.type):
        return np.asarray(compare(to_numpy(column.fill_null(0), np.int64), int(value)) & to_numpy(column.is_valid()))

    encoded = rows.to_text(column).dictionary_encode()
    codes = to_numpy(encoded.indices)
    texts = encoded.dictionary.to_pylist()
    numbers, errors = parse_numbers(texts, "." if is_numeric(column.type) else decimal_mark)
    errors = {
        code: error
        for code, error in errors.items()
        if texts[code] not in MISSING_NUMBERS and (condition.is_ordering or error.is_fatal)
    }
    prefix = f"--where compares {quote_value(condition.column)} with a number, but"
    reject_invalid_numbers(
        rows, np.arange(len(codes)), codes, errors, lambda code: f"{prefix} {quote_value(texts[code])} {errors[code]}."
    )
    return np.asarray(np.array([number is not None and compare(number, value) for number in numbers], bool)[codes])


def _compare_times(condition: Condition, rows: Rows, column: pa.Array, time_format: str) -> Array:
    times = parse_times(rows, column, time_format)
    is_invalid = times == INVALID_TIME
    if is_invalid.any() and not pa.types.is_temporal(column.type):
        reject_invalid_times(
            rows, column, is_invalid & ~is_empty(rows.to_text(column)), time_format, condition.is_ordering
        )
    return np.asarray(_can_satisfy_time(condition, times, times) & ~is_invalid)


def _can_satisfy_time(condition: Condition, min_time: Any, max_time: Any) -> Any:
    """Return whether any time in the closed interval satisfies `condition`. A date stands for its whole day."""
    start = parse_time(condition.value, ISO)
    if start == INVALID_TIME:
        raise InputError(
            f"In --where, {quote_value(condition.value)} is no time. Write it like 2026-03-31 or 2026-03-31T10:00."
        )
    end = start + DAY_MS - 1 if len(condition.value) == ISO_DATE_LENGTH else start
    return _compare_intervals(condition.operator, min_time, max_time, start, end)


def _compare_intervals(comparison: str, minimum: Any, maximum: Any, start: Any, end: Any) -> Any:
    """Return whether any value from `minimum` to `maximum` satisfies `comparison` with the interval `start`..`end`."""
    results = {"<": minimum < start, "<=": minimum <= end, ">": maximum > end, ">=": maximum >= start}
    return results["<="] & results[">="] if comparison == "=" else results[comparison]


def is_value_excluded(condition: Condition, value: str | None) -> bool:
    """Return whether `value`, such as that of a Hive partition, certainly fails `condition`."""
    time_formats = detect_time_formats([value]) if value and condition.kind == "time" else [ISO]
    if len(time_formats) != 1:
        return False
    try:
        return not evaluate_condition(condition, create_detached_rows(1), pa.array([value], TEXT), ".", *time_formats)[
            0
        ]
    except BadRowError:
        return False


def is_range_excluded(condition: Condition, minimum: Any, maximum: Any) -> bool:
    """Return whether all values between a row group's `minimum` and `maximum` certainly fail `condition`."""
    if condition.operator == "!=" or HASHED_VALUE.fullmatch(condition.value):
        return False
    if isinstance(minimum, str):
        return _is_text_range_excluded(condition, minimum, maximum)
    if isinstance(minimum, datetime.date) and condition.kind == "time":
        min_time = parse_time(minimum.isoformat(), ISO) - 1
        max_time = parse_time(maximum.isoformat(), ISO) + 1
        return not _can_satisfy_time(condition, min_time, max_time)
    if isinstance(minimum, int | float | Decimal) and condition.kind == "number":
        if Decimal(minimum).is_nan() or Decimal(maximum).is_nan():
            return False
        value = Decimal(condition.value)
        margin = abs(value) / 2**10 if isinstance(minimum, float) else 0  # cells are compared in their own precision
        return not _compare_intervals(
            condition.operator, Decimal(minimum) - margin, Decimal(maximum) + margin, value, value
        )
    return False


def _is_text_range_excluded(condition: Condition, minimum: str, maximum: str) -> bool:
    if condition.kind == "time" and TIME_PATTERN.fullmatch(minimum) and TIME_PATTERN.fullmatch(maximum):
        first_day = parse_time(minimum[:ISO_DATE_LENGTH], ISO)
        last_day = parse_time(maximum[:ISO_DATE_LENGTH], ISO)
        if INVALID_TIME in (first_day, last_day):
            return False
        zone_margin = DAY_MS if len(minimum + maximum) > 2 * ISO_DATE_LENGTH else 0
        return not _can_satisfy_time(condition, first_day - zone_margin, last_day + DAY_MS - 1 + zone_margin)
    # Cells are trimmed before they are compared, and leading whitespace would sort before ! or after ~.
    is_trimmed = minimum >= "!" and maximum < "~"
    is_comparable = condition.kind == "text" and is_trimmed and condition.value.lower() not in BOOLEAN_TEXTS
    if is_comparable and not minimum.strip() <= condition.value <= maximum:
        return True
    return minimum == maximum and is_value_excluded(condition, minimum)


def is_period_condition(condition: Condition, time_column: str | None) -> bool:
    """Return whether `condition` compares with a time or a date. `time_column` is the value of --time.

    An ISO time is recognized by itself. Other formats could be amounts or codes, so the column name must agree.
    """
    column, value = condition.column, condition.value
    return bool(
        condition.kind == "time"
        or (value and time_column and column.casefold() == time_column.casefold())
        or (CALENDAR_COLUMN.fullmatch(column) and CALENDAR_VALUE.fullmatch(value))
        or (DATE_COLUMN.search(column) and PARTIAL_ISO_DATE.fullmatch(value))
    )
