"""Parses times into milliseconds since the Unix epoch. A time without a zone is UTC.

A `time_format` is a `strptime` format, or one of ISO, EPOCH and EXCEL.
"""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigtx.io.rows import Rows, quote_value
from bigtx.utils.arrays import to_numpy
from bigtx.utils.jit import Array

ISO = "iso"
EPOCH = "epoch"
EXCEL = "excel"
INVALID_TIME = np.iinfo(np.int64).min
DAY_MS = 86_400_000
MIN_TIME_MS = -62_135_596_800_000  # the start of year 1
MAX_TIME_MS = 253_402_300_800_000  # the end of year 9999
EXCEL_EPOCH_DAY = 25_569  # Excel's serial number of 1970-01-01
MIN_EXCEL_DAY = 20_000  # in 1954
MAX_EXCEL_DAY = 80_000  # in 2119

# Formats in which the day and the month can be mistaken for each other.
DAY_MONTH_FORMATS = [
    delimiter.join([*order, year])
    for delimiter in "/.-"
    for order in (("%d", "%m"), ("%m", "%d"))
    for year in ("%Y", "%y")
]
DATE_FORMATS = [
    *("%Y/%m/%d", "%d/%b/%Y", "%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%d %B %Y", "%B %d, %Y"),
    *DAY_MONTH_FORMATS,
]
CLOCK_FORMATS = ["", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p", ":%H:%M:%S %z"]
STRPTIME_FORMATS = [date + clock for date in DATE_FORMATS for clock in CLOCK_FORMATS]
ORDER_DEPENDENT_FORMATS = frozenset(date + clock for date in DAY_MONTH_FORMATS for clock in CLOCK_FORMATS)
COMPACT_FORMATS = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}  # by number of digits
MAX_DIAGNOSED_CELLS = 20  # of a chunk, since each costs a search through all formats


def parse_time(text: str, time_format: str) -> int:
    """Return milliseconds, or INVALID_TIME."""
    try:
        if time_format in (EXCEL, EPOCH):
            return _convert_numeric_time(float(text), time_format)
        if time_format != ISO:
            time = datetime.strptime(text, time_format)
        elif text.isdigit():  # `fromisoformat` would take some epoch seconds for dates
            return INVALID_TIME
        else:
            time = datetime.fromisoformat(text.replace(" UTC", "Z"))
        return round(time.replace(tzinfo=time.tzinfo or UTC).timestamp() * 1000)
    except ValueError, OverflowError:
        return INVALID_TIME


def _convert_numeric_time(value: float, time_format: str) -> int:
    if time_format == EXCEL:
        milliseconds = round((value - EXCEL_EPOCH_DAY) * 86_400) * 1000
    else:
        # The unit is the largest of s, ms, µs and ns that puts the time before about the year 5000.
        units_per_second = next((units for units in (1, 1e3, 1e6) if abs(value) < 1e11 * units), 1e9)
        milliseconds = round(value * 1000 / units_per_second)
    return milliseconds if MIN_TIME_MS <= milliseconds < MAX_TIME_MS else INVALID_TIME


def _count_valid_times(texts: Sequence[str], time_format: str) -> int:
    return sum(parse_time(text, time_format) != INVALID_TIME for text in texts)


def detect_time_formats(samples: Sequence[str], preferred_formats: Sequence[str] = ()) -> list[str]:
    """Return the formats that parse the most `samples`. More than one means that the samples are ambiguous.

    If any of `preferred_formats` (by default ISO) parses all samples, no others are tried.
    """
    matching_formats = [
        time_format
        for time_format in preferred_formats or [ISO]
        if _count_valid_times(samples, time_format) == len(samples)
    ]
    if matching_formats:
        return matching_formats
    if all(MIN_EXCEL_DAY < parse_time(text, EPOCH) / 1000 < MAX_EXCEL_DAY for text in samples):
        return [EXCEL, EPOCH]
    compact_formats = {
        COMPACT_FORMATS[len(text)] for text in samples if len(text) in COMPACT_FORMATS and text.startswith(("19", "20"))
    }
    subsample = samples[:: max(1, len(samples) // 3)]
    valid_counts = {
        time_format: _count_valid_times(samples, time_format)
        for time_format in (ISO, *compact_formats, EPOCH, *STRPTIME_FORMATS)
        if _count_valid_times(subsample, time_format)
    }
    for time_format in compact_formats:
        if valid_counts.get(time_format, 0) > len(samples) * 0.9:  # epoch seconds are seldom valid dates
            return [time_format]
    max_count = max(valid_counts.values(), default=0)
    return [time_format for time_format, count in valid_counts.items() if count == max_count]


def parse_times(rows: Rows, column: pa.Array, time_format: str) -> Array:
    """Return the milliseconds of each row as int64, with INVALID_TIME where the cell does not parse."""
    if not pa.types.is_temporal(column.type):
        column = rows.to_text(column)
        if time_format == ISO:
            column = _cast_iso_times(column)
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return to_numpy(column.cast(pa.timestamp("ms"), safe=False).cast(pa.int64()).fill_null(INVALID_TIME))
    encoded = pc.dictionary_encode(rows.to_text(column))
    distinct_times = np.array([parse_time(text, time_format) for text in encoded.dictionary.to_pylist()], np.int64)
    return np.asarray(distinct_times[to_numpy(encoded.indices)])


def _cast_iso_times(texts: pa.Array) -> pa.Array:
    """Return timestamps if Arrow can parse all of `texts`, all with a zone or all without. Otherwise return `texts`."""
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):
            return texts.cast(pa.timestamp("us", zone))
    return texts


def reject_invalid_times(
    rows: Rows, column: pa.Array, is_invalid: Array, time_format: str, malformed: bool = True
) -> None:
    """Fail if an `is_invalid` row has a time in another format. Reject the other such rows if they are `malformed`."""
    invalid_rows = np.flatnonzero(is_invalid & rows.is_valid)
    if not len(invalid_rows):
        return
    texts = rows.to_text(column)
    invalid_texts = texts.take(invalid_rows)
    for text in filter(None, invalid_texts.unique()[:MAX_DIAGNOSED_CELLS].to_pylist()):
        other_formats = [other for other in detect_time_formats([text]) if other == ISO or other in STRPTIME_FORMATS]
        if other_formats:
            rows.raise_error(
                invalid_rows[pc.index(invalid_texts, text).as_py()],
                f"{quote_value(text)} is a time of the form {other_formats[0]}, but the others have the form "
                f"{time_format}. Write them all alike, or give the right --time-format.",
            )
    if malformed:
        expected = "a time" if time_format in (ISO, EPOCH, EXCEL) else f"a time of the form {time_format}"
        rows.reject_rows(invalid_rows, lambda row: f"{quote_value(texts[row].as_py())} is not {expected}.")


def parse_required_times(rows: Rows, column: pa.Array, time_format: str) -> Array:
    """Like `parse_times`, but reject the rows without a valid time."""
    times = parse_times(rows, column, time_format)
    reject_invalid_times(rows, column, times == INVALID_TIME, time_format)
    return times
