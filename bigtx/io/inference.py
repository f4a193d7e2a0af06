"""Infers the separator, the quoting, the header and the layout (baskets or columns) of delimited text.

The head of the file is parsed with each candidate separator, and the results are compared. `inferred` is what earlier
data has established, and is empty for the first file.
"""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, pairwise

from bigtx.io.ambiguity import (
    Ambiguity,
    find_generic_header,
    find_header_or_title,
    find_non_item_cells,
    format_preview,
    has_basket_statistics,
)
from bigtx.io.rows import quote_shell_argument
from bigtx.io.schema import InferredFormat
from bigtx.io.sources.chunks import Chunk, Dialect
from bigtx.io.sources.delimited import DelimitedSource
from bigtx.io.sources.text import FileHead
from bigtx.options.input import ReadOptions

SEPARATORS = ("\t", "::", ";", "|", ",", " ")  # by priority: commas and spaces also occur in numbers and names
INFERENCE_ROWS = 1000
VERIFICATION_ROWS = 100  # enough to verify that a later file has the layout of the first
MAX_TITLE_LINES = 30


@dataclass(frozen=True)
class ParsedHead:
    """The non-blank records of a file's head, as one dialect parses them."""

    chunk: Chunk
    record_indices: list[int]  # of each row in `chunk`
    rows: list[list[str]]  # without trailing empty cells
    widths: list[int]  # with trailing empty cells

    @property
    def separator(self) -> str:
        return self.chunk.dialect.separator

    @cached_property
    def modal_width(self) -> int:
        counts = Counter(self.widths)
        return max(counts, key=lambda width: (counts[width], width), default=0)

    @property
    def regularity(self) -> float:
        """The share of rows that have `modal_width`, or 0 if that is a single cell."""
        return self.widths.count(self.modal_width) / len(self.widths) if self.modal_width > 1 else 0

    @property
    def split_row_count(self) -> int:
        return sum(len(row) > 1 for row in self.rows)

    @property
    def preview(self) -> str:
        return format_preview(self.rows, self.separator)

    def get_start_offset(self, row: int) -> int:
        return int(self.chunk.record_bounds[self.record_indices[row]])

    def get_end_offset(self, row: int) -> int:
        bounds = self.chunk.record_bounds
        return int(bounds[min(self.record_indices[row] + 1, len(bounds) - 1)])


def _parse_head(
    head: FileHead, separator: str, options: ReadOptions, inferred: InferredFormat, max_rows: int = INFERENCE_ROWS
) -> ParsedHead:
    chunk = head.to_chunk(_infer_dialect(head, separator, options, inferred))
    # If the first quote never closes there are no records. Parse without quotes, and let the full read report it.
    readable_chunk = chunk if chunk.record_count else head.to_chunk(replace(chunk.dialect, quoted=False))
    all_offsets, values = readable_chunk.split_cells()
    offsets = all_offsets[: max_rows + 1].tolist()
    cells = [cell.decode(errors="replace").strip() for cell in values[: offsets[-1]].to_pylist()]
    parsed = ParsedHead(chunk, [], [], [])
    for record_index, (start, end) in enumerate(pairwise(offsets)):
        row = cells[start:end]
        while row and not row[-1]:
            row.pop()
        if row:
            parsed.record_indices.append(record_index)
            parsed.rows.append(row)
            parsed.widths.append(len(row) if separator == " " else end - start)
    return parsed


def _infer_dialect(head: FileHead, separator: str, options: ReadOptions, inferred: InferredFormat) -> Dialect:
    """Take the quoting from `options`, or else from `inferred`, or else from `head`.

    Logs are tab-separated and contain the quotes that users typed. So with tabs and spaces, quotes are text unless
    there is evidence of a writer that quotes.
    """
    if inferred.separator != separator:
        inferred = InferredFormat()
    unquoted = Dialect(separator, quoted=False, newline=head.newline)
    backslashes = inferred.backslashes if options.backslashes is None else options.backslashes
    quoted = replace(unquoted, quoted=True, backslashes=backslashes)
    if options.backslashes is None and b'\\"' in head.data:
        candidates = (quoted, replace(quoted, backslashes=not backslashes))
        quoted = min(candidates, key=lambda dialect: head.to_chunk(dialect).quote_error_count)
    if options.quotes is not None:
        return quoted if options.quotes else unquoted
    if separator not in ("\t", " ") or inferred.quoted or options.backslashes or _has_quoted_cells(head, quoted):
        return quoted
    return unquoted


def _has_quoted_cells(head: FileHead, dialect: Dialect) -> bool:
    """Return whether all quotes are valid, and either a cell has doubled quotes or the first row has a quoted cell."""
    if b'"' not in head.data:
        return False
    chunk = head.to_chunk(dialect)
    if len(chunk.invalid_quotes) or not len(chunk.quotes):
        return False
    if re.search(rb'(?m)(^|\t)"("")*[^"\n]+""', chunk.data.tobytes()):
        return True
    separator = dialect.separator
    first_line = next((line for line in head.lines if separator in line.strip()), "")
    return bool(re.search(rf'(^|{separator})"[^"]*"({separator}|\r?$)', first_line))


def _count_matches(folded_names: set[str], row: Iterable[str]) -> int:
    return len(folded_names & set(map(str.casefold, row)))


# Columns


def open_columns(
    head: FileHead, options: ReadOptions, inferred: InferredFormat, is_layout_known: bool
) -> DelimitedSource | None:
    """Open a file with a fixed number of columns. Return None if it has nothing but separators.

    With `is_layout_known`, raise InputError if the header resembles data. Otherwise schema inference reports that.
    """
    names = set()
    if options.header is not False:
        names = {name.strip().casefold() for name in options.named_columns if not name.isdecimal()}
    candidates = _parse_column_candidates(head, names, options, inferred)
    if not all(candidate.rows for candidate in candidates):
        return None
    named_header = _find_named_header(candidates, names, options, head.file.extension)
    parsed, first_row = named_header or _find_first_row(candidates, options)
    rows = parsed.rows[first_row:]
    preview = format_preview(rows, parsed.separator)

    header_resembles_data = options.header is None and not named_header and _is_first_row_data(rows, inferred.header)
    if is_layout_known and header_resembles_data:
        choices = {"--no-header": "it is data; columns are then positions from 1", "--header": "it names the columns"}
        raise Ambiguity("the first row looks like data rather than column names", choices).to_error(head.file, preview)

    if options.header is False:
        header = []
        columns = [str(index + 1) for index in range(_infer_column_count(rows))]
        first_data_row = first_row
        data_offset = parsed.get_start_offset(first_row)
    else:
        header = ["", *rows[0]] if _has_r_row_names(parsed, first_row) else rows[0]
        # An unnamed first column keeps its empty name, which marks it as row numbers.
        columns = [name if name or index == 0 else str(index + 1) for index, name in enumerate(header)]
        first_data_row = first_row + 1
        data_offset = parsed.get_end_offset(first_row)

    blank_count = parsed.record_indices[first_row] - first_row
    table_rows = [  # up to the next blank line, after which a second table may start
        row for row in range(first_data_row, len(parsed.rows)) if parsed.record_indices[row] - row == blank_count
    ]
    return DelimitedSource(
        columns=tuple(columns),
        header=tuple(header),
        header_resembles_data=header_resembles_data,
        is_exported=head.data.startswith(b'"id","item"'),
        preview=preview,
        rows_are_complete=bool(table_rows) and all(parsed.widths[row] >= len(columns) for row in table_rows),
        rows_have_digits=len(table_rows) > 2 and all(re.search(r"\d", "".join(parsed.rows[row])) for row in table_rows),
        min_separator_count=sorted(parsed.widths)[len(parsed.widths) // 4] - 1,
        **head.get_source_fields(parsed.chunk.dialect, data_offset, title_lines=first_row),
    )


def _parse_column_candidates(
    head: FileHead, names: set[str], options: ReadOptions, inferred: InferredFormat
) -> list[ParsedHead]:
    """Parse `head` with each possible separator. The `inferred` one suffices if its first row has all `names`."""
    if options.separator:
        return [_parse_head(head, options.separator, options, inferred)]
    if inferred.separator:
        parsed = _parse_head(head, inferred.separator, options, inferred, VERIFICATION_ROWS)
        first_row = parsed.rows[0] if parsed.rows else []
        if len(first_row) == parsed.modal_width > 1 and _count_matches(names, first_row) == len(names):
            return [parsed]
    return [_parse_head(head, separator, options, inferred) for separator in SEPARATORS]


def _find_named_header(
    candidates: list[ParsedHead], names: set[str], options: ReadOptions, extension: str
) -> tuple[ParsedHead, int] | None:
    """Return the candidate and the index of the row that has the most of `names`, or None if no row has any."""

    def score_row(parsed: ParsedHead, row: list[str]) -> tuple[int, bool, int, bool]:
        match_count = _count_matches(names, row)
        if parsed.separator == " " and match_count < len(names):  # a title can contain some of the names as words
            match_count = 0
        return match_count, parsed.separator != " ", len(row), parsed.separator == "," and extension == ".csv"

    max_rows = MAX_TITLE_LINES if options.skip_lines is None else 1
    scored_rows = [
        (score_row(parsed, row), parsed, index)
        for parsed in candidates
        for index, row in enumerate(parsed.rows[:max_rows])
    ]
    (match_count, *_), parsed, index = max(scored_rows, key=lambda scored_row: scored_row[0])
    return (parsed, index) if match_count else None


def _find_first_row(candidates: list[ParsedHead], options: ReadOptions) -> tuple[ParsedHead, int]:
    """Return the candidate with the most regular width, and the index of its first row that is too wide for a title."""

    def score_candidate(parsed: ParsedHead) -> tuple[bool, float]:
        score = parsed.regularity
        if parsed.separator == " ":
            score /= 2
        elif parsed.separator == "\t":
            score += 0.5
        return parsed.modal_width > 1, round(score, 1)

    best = max(candidates, key=score_candidate)
    if best.modal_width == 1 or (best.regularity < 0.8 and best.separator == " "):
        return next((parsed for parsed in candidates if parsed.separator == ","), candidates[0]), 0
    if options.skip_lines is not None:
        return best, 0
    [(modal_length, _)] = Counter(map(len, best.rows)).most_common(1)
    max_title_width = min(modal_length - 1, 1 if options.header is False else max(1, modal_length // 2))
    wide_rows = (index for index, row in enumerate(best.rows[:MAX_TITLE_LINES]) if len(row) > max_title_width)
    return best, next(wide_rows, 0)


def _is_first_row_data(rows: list[list[str]], known_header: list[str]) -> bool:
    """Return whether at least half of the first row's cells recur in their column, literally or as a digit pattern."""
    first_row = rows[0]
    if _count_matches(set(map(str.casefold, known_header)), first_row):
        return False
    if known_header and len(rows) < 3:  # it is not the known header, and there are too few rows for statistics
        return True
    other_rows = [row for row in rows[1:] if row != first_row]
    match_count = 0
    for index, cell in enumerate(first_row):
        values = {row[index] for row in other_rows if index < len(row)}
        pattern = _mask_numbers(cell)
        if cell in values or ("9" in pattern and pattern in map(_mask_numbers, values)):
            match_count += 1
    return match_count >= len(first_row) / 2


def _mask_numbers(cell: str) -> str:
    return re.sub(r"[-+]?\d[\d.,]*", "9", cell)


def _has_r_row_names(parsed: ParsedHead, header_row: int) -> bool:
    """R's `write.table` quotes the header, and omits the name of the first column from it."""
    header, *rows = parsed.rows[header_row:]
    if not (parsed.chunk.dialect.quoted and rows and all(len(row) == len(header) + 1 for row in rows)):
        return False
    return parsed.chunk.get_record_text(parsed.record_indices[header_row]).startswith('"')


def _infer_column_count(rows: list[list[str]]) -> int:
    """Return the greatest length that either the first row or over 5% of `rows` have."""
    length_counts = Counter(map(len, rows))
    return max(length for length, count in length_counts.items() if count > len(rows) / 20 or length == len(rows[0]))


# Baskets


def open_baskets(
    head: FileHead, options: ReadOptions, inferred: InferredFormat, is_layout_known: bool
) -> DelimitedSource | None:
    """Open a file with one basket on each line. Unless `is_layout_known`, return None if it does not resemble one.

    Only the first data gets the statistical checks, since among thousands of small files some would fail by chance.
    """
    known_separator = (
        inferred.separator if inferred.layout == "basket" and inferred.format == DelimitedSource.format else None
    )
    separator = (
        options.separator or known_separator or _infer_basket_separator(head.append_next_files(), options, inferred)
    )
    parsed = _parse_head(head, separator or ",", options, inferred, VERIFICATION_ROWS)
    names = {name.casefold() for name in options.named_columns if not name.isdecimal()}
    first_row = parsed.rows[0] if parsed.rows else []
    has_header = _count_matches(names, first_row) > 0 if options.header is None else options.header
    header = first_row if has_header else []

    if known_separator:
        ambiguity = None if options.separator else _find_changed_separator(parsed)
        if not header and options.header is None:
            ambiguity = ambiguity or find_generic_header(parsed.rows)
        if ambiguity:
            raise ambiguity.to_error(head.file, parsed.preview)
    elif not _verify_baskets(head.append_next_files(), separator, header, options, inferred, is_layout_known):
        return None

    fields = head.get_source_fields(parsed.chunk.dialect, parsed.get_end_offset(0) if header else 0)
    mean_length = sum(map(len, parsed.rows)) // max(1, len(parsed.rows))
    fields["value_count"] *= max(1, mean_length)
    return DelimitedSource(
        layout="basket",
        columns=tuple(header),
        header=tuple(header),
        is_ragged=True,
        is_separator_known=separator is not None,
        has_comments=separator == " " and all("".join(row).isdecimal() for row in parsed.rows),
        **fields,
    )


def _infer_basket_separator(head: FileHead, options: ReadOptions, inferred: InferredFormat) -> str | None:
    """Return the separator that gives the lowest share of distinct cells. A space counts only if no other does."""
    candidates = [
        _parse_head(head, separator, options, inferred) for separator in SEPARATORS if separator.encode() in head.data
    ]
    candidates = [parsed for parsed in candidates if parsed.split_row_count > len(parsed.rows) / 20]
    lines_are_quoted = all(re.fullmatch(r'\s*("[^"]*")?\s*', line) for line in head.lines)
    if options.split_items or len(candidates) > 1 or lines_are_quoted:
        candidates = [parsed for parsed in candidates if parsed.separator != " "]
    if not candidates:
        return None
    return min(candidates, key=lambda parsed: len(set(chain(*parsed.rows))) / sum(map(len, parsed.rows))).separator


def _verify_baskets(
    head: FileHead,
    separator: str | None,
    header: list[str],
    options: ReadOptions,
    inferred: InferredFormat,
    is_layout_known: bool,
) -> bool:
    """Return whether the first data consists of baskets. Raise InputError if it does, but not all cells are items."""
    parsed = _parse_head(head, separator or ",", options, inferred)
    rows = [row for row in parsed.rows if row != header]
    column_ambiguity = _find_column_separator(head, parsed.separator, options, inferred)
    has_single_words = not separator and not options.named_columns and all(re.fullmatch(r"\w+", row[0]) for row in rows)
    resembles_baskets = not column_ambiguity and has_basket_statistics(rows, is_padded=parsed.regularity > 0.9)
    if not (is_layout_known or has_single_words or resembles_baskets):
        return False

    may_have_header = not header and options.header is None and options.skip_lines is None
    if may_have_header and (ambiguity := find_header_or_title(parsed.rows, parsed.record_indices)):
        raise ambiguity.to_error(head.file, parsed.preview)
    if header and not header[0]:  # pandas' row numbers
        rows = [row[1:] for row in rows if len(row) > 1]
    if not rows or (is_layout_known and options.separator):
        return True
    if ambiguity := column_ambiguity or find_non_item_cells(rows, parsed.separator, options):
        choices = {
            **ambiguity.choices,
            f"--layout basket --separator {quote_shell_argument(parsed.separator)}": "each cell is an item",
        }
        raise Ambiguity(ambiguity.evidence, choices).to_error(head.file, parsed.preview)
    return True


def _find_column_separator(
    head: FileHead, basket_separator: str, options: ReadOptions, inferred: InferredFormat
) -> Ambiguity | None:
    """Detect another separator that splits nearly all lines into the same number of cells."""
    for separator in SEPARATORS:
        if separator in (basket_separator, " ") or separator.encode() not in head.data:
            continue
        parsed = _parse_head(head, separator, options, inferred)
        if parsed.regularity > 0.9 and len(parsed.rows) > 2 and parsed.split_row_count > len(parsed.rows) / 2:
            choices = {"--id COL --item COL --split-items SEP": "one column holds the items"}
            return Ambiguity(f"its lines have columns, separated by {separator!r}", choices)
    return None


def _find_changed_separator(parsed: ParsedHead) -> Ambiguity | None:
    """Detect a later file that has another separator than the earlier data, which `parsed` used.

    Such a file may have one item on each line, but not another separator in most of its lines.
    """
    if parsed.separator != " " and parsed.split_row_count:
        return None
    for separator in SEPARATORS:
        if separator == parsed.separator:
            continue
        rows = [row for row in parsed.rows if any(separator in cell for cell in row)]
        if separator == " " and not all(re.search(r"\d", word) for row in rows for word in row[0].split()):
            continue  # the spaces are within names
        if len(rows) > max(1, len(parsed.rows) / 2):
            evidence = (
                f"it seems to have {separator!r} between its items, but the data before it has {parsed.separator!r}. "
                "Read it on its own"
            )
            choices = {
                f"--separator {quote_shell_argument(separator)}": "that separates its items",
                f"--separator {quote_shell_argument(parsed.separator)}": "each cell is an item",
            }
            return Ambiguity(evidence, choices)
    return None
