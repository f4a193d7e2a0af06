"""Detects input that has more than one plausible meaning, and builds the error that asks the user to decide.

Any text can be split into items, so most checks here look for evidence against reading it as baskets. An error states
that evidence, shows the first rows as they were parsed, and lists the options that decide. It does not rank them.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

from bigtx.errors import InputError
from bigtx.io.file import InputFile
from bigtx.io.rows import quote_shell_argument, quote_value
from bigtx.options.input import ReadOptions

type TextRows = Sequence[Sequence[str]]

PREVIEW_ROWS = 5
PREVIEW_COLUMNS = 8
PREVIEW_CELL_LENGTH = 30
ITEM_SEPARATORS = "|;,+>/ "  # all that are common between the items in one cell
STRONG_ITEM_SEPARATORS = "|;,"  # those that seldom occur within an item
# Fragments of a printed list, an item:count pair, or a line of SPMF's results.
STRUCTURED_CELL = re.compile(r"""^[\[{]|^\(['"]|[\]}]$|^'.*'$|:[\d.]+$|^#[A-Z]+:""")
GENERIC_COLUMN_NAME = re.compile(
    r"(?i)(order|t?id|items?|products?|baskets?|transactions?|tags?|v|x|col(umn)?|)[ _]?\d*|item\(s\)"
)


class Ambiguity(NamedTuple):
    evidence: str
    choices: Mapping[str, str]  # maps command-line options to the condition under which they are right

    def to_error(self, file: InputFile, preview: str) -> InputError:
        choices = "".join(f"\n    `{options}`   if {condition}" for options, condition in self.choices.items())
        return InputError(f"{file}: {self.evidence}.\n{preview}\nThese options decide:{choices}")


def format_preview(rows: TextRows, separator: str | None = None) -> str:
    """Format the first `rows` as an aligned table. Cells are truncated, quoted and escaped for a terminal."""
    table = []
    for row in rows[:PREVIEW_ROWS]:
        cells = [_format_cell(cell) for cell in row[:PREVIEW_COLUMNS]]
        if len(row) > PREVIEW_COLUMNS:
            cells.append(f"and {len(row) - PREVIEW_COLUMNS:,} more")
        table.append(cells)
    widths = Counter[int]()
    for cells in table:
        for index, cell in enumerate(cells):
            widths[index] = max(widths[index], len(cell))
    lines = ["  ".join(cell.ljust(widths[index]) for index, cell in enumerate(cells)).rstrip() for cells in table]
    title = f"The first rows, split at {separator!r}:" if separator else "The first rows:"
    return "\n    ".join([title, *lines])


def _format_cell(cell: str) -> str:
    if len(cell) > PREVIEW_CELL_LENGTH:
        cell = cell[: PREVIEW_CELL_LENGTH - 1] + "…"
    return quote_value(cell)


def has_basket_statistics(rows: TextRows, is_padded: bool = False) -> bool:
    """Return whether `rows` vary in length and have the same value in several positions, which columns do not.

    If the lines were padded with empty cells to one width (`is_padded`), varying lengths alone are no evidence.
    """
    length_counts = Counter(map(len, rows))
    if not rows or sum("" in row for row in rows) > len(rows) / 10 or max(length_counts.values()) > 0.9 * len(rows):
        return False
    has_moving_values = _compute_moving_value_share(rows) > 0.1
    if is_padded:
        return has_moving_values and len(length_counts) > 2
    return has_moving_values or len(length_counts) > 3


def _compute_moving_value_share(rows: TextRows) -> float:
    """Return the share of cells whose value also occurs in another position."""
    occurrences = {(cell, index) for row in rows for index, cell in enumerate(row)}
    position_counts = Counter(cell for cell, _ in occurrences)
    return sum(position_counts[cell] > 1 for row in rows for cell in row) / sum(map(len, rows))


def find_item_separator(cells: Sequence[str], candidates: str) -> str | None:
    """Return the first of `candidates` that splits `cells` into baskets, or None."""
    for separator in candidates:
        rows = [[part.strip() for part in cell.strip(separator).split(separator)] for cell in cells if cell]
        split_count = sum(len(row) > 1 for row in rows)
        if len(rows) > 4 and split_count > len(rows) / 3 and has_basket_statistics(rows, is_padded=True):
            return separator
    return None


def find_non_item_cells(rows: TextRows, separator: str, options: ReadOptions) -> Ambiguity | None:
    """Return the first evidence that some cells of the baskets in `rows` are not single items."""
    cell_counts = Counter(chain(*rows))
    first_cells = [row[0] for row in rows]
    last_cells = [row[-1] for row in rows]
    has_constant_width = len({len(row) for row in rows}) == 1

    if len(rows) > 4 and all(map(_has_id_prefix, rows)):
        choice = f"--separator : --no-header --id 1 --item 2 --split-items {quote_shell_argument(separator)}"
        return Ambiguity("its lines start with an id and a colon", {choice: "those are ids"})

    if separator == " " and (symbol := _find_separating_symbol(cell_counts, len(rows))):
        choice = f"--separator {quote_shell_argument(f' {symbol} ')}"
        return Ambiguity(f"{quote_value(symbol)} stands between its items", {choice: "that is the separator"})

    structured_cells = [cell for cell in cell_counts.elements() if STRUCTURED_CELL.search(cell)]
    if len(structured_cells) >= max(2, 0.9 * len(rows)):
        evidence = f"cells such as {quote_value(structured_cells[0])} are more than an item"
        return Ambiguity(evidence, {"--item COL": "a column holds lists"})

    may_have_packed_cells = has_constant_width and len(rows[0]) <= 2 and not options.split_items
    if may_have_packed_cells and (item_separator := find_item_separator(last_cells, ITEM_SEPARATORS)):
        choices = {f"--split-items {quote_shell_argument(item_separator)}": "that separates the items"}
        return Ambiguity(f"cells such as {quote_value(last_cells[0])} hold several items", choices)

    if separator == " " and _has_multiword_names(rows):
        choices = {"--layout basket --separator ,": "each line is one item"}
        return Ambiguity("its lines could be single items with spaces in their names", choices)

    if has_constant_width and (padding := _find_padding(rows, options.missing or ())):
        return Ambiguity(
            f"{quote_value(padding)} pads its rows",
            {f"--missing {quote_shell_argument(padding)}": "that means no item"},
        )

    if options.named_columns:
        return None
    if _is_separate_column(first_cells, cell_counts, accept_distinct_values=True):
        choices = {"--layout basket --id 1": "they are ids", "--layout basket --drop 1": "they are to be ignored"}
        return Ambiguity(f"first cells such as {quote_value(first_cells[0])} look like a column", choices)
    if _is_separate_column(last_cells, cell_counts, accept_distinct_values=False):
        choices = {"--layout basket --drop 1": "they are no items, after you move them to the front"}
        return Ambiguity(f"last cells such as {quote_value(last_cells[0])} look like a column", choices)
    return None


def _has_id_prefix(row: Sequence[str]) -> bool:
    return bool(re.match(r"[\w ]+:(\s|[^\W\d])", row[0])) and "".join(row).count(":") == 1


def _find_separating_symbol(cell_counts: Counter[str], row_count: int) -> str | None:
    """Return a short and frequent cell without letters or digits, such as "->"."""
    min_count = max(4, row_count / 2)
    symbol = next((cell for cell, count in cell_counts.items() if count > min_count and not re.search(r"\w", cell)), "")
    return symbol if 0 < len(symbol) < 4 and symbol.isascii() and '"' not in symbol else None


def _find_padding(rows: TextRows, missing: Sequence[str]) -> str | None:
    """Return a value, not in `missing`, that fills the last two cells of over a tenth of `rows`."""
    counts = Counter(row[-1] for row in rows if len(row) > 1 and row[-2] == row[-1] and row[-1] not in missing)
    if not counts:
        return None
    [(value, count)] = counts.most_common(1)
    return value if count > max(1, len(rows) / 10) else None


def _is_separate_column(cells: list[str], cell_counts: Counter[str], accept_distinct_values: bool) -> bool:
    """Return whether `cells`, one from each row, differ in kind from the other cells, which repeat as items do.

    They do if they are consecutive integers. They also do if they occur nowhere else, and either are codes among words
    or, with `accept_distinct_values`, are as varied as ids.
    """
    other_counts = cell_counts - Counter(cells)
    if len(cells) < 5 or len(other_counts) >= 0.7 * other_counts.total():
        return False
    are_integers = all(map(str.isdecimal, cells))
    if len(cells) > 9 and are_integers and all(int(left) + 1 == int(right) for left, right in pairwise(cells)):
        return True
    if any(cell in other_counts for cell in cells):
        return False
    word_count = sum(len(cell) > 1 and not re.search(r"\d", cell) for cell in other_counts)
    are_codes = all(len(cell) == 1 or re.fullmatch(r"[-+$\d.,:/T ]+", cell) for cell in cells)
    if are_codes and word_count > 0.8 * len(other_counts):
        return True
    return accept_distinct_values and len(set(cells)) > max(4, len(cells) / 4)


def _has_multiword_names(rows: TextRows) -> bool:
    """Return whether `rows` are names such as "whole milk": words in fixed combinations, and some only on their own."""
    words = set(chain(*rows))
    distinct_rows = set(map(tuple, rows))
    if sum(len(word) > 2 and not re.search(r"\d", word) for word in words) < 0.8 * len(words):
        return False
    if len(distinct_rows) > len(words):
        return False
    if len(words) > 100 and len(distinct_rows) < 0.8 * len(rows):
        return True
    combined_words = {word for row in distinct_rows if len(row) > 1 for word in row}
    single_words = {row[0] for row in distinct_rows if len(row) == 1}
    return len(single_words - combined_words) > len(single_words) / 2


def find_generic_header(rows: TextRows) -> Ambiguity | None:
    """Detect a first row such as "items", or "V1, V2, V3" with or without another column before them."""
    if len(rows) < 3:
        return None
    first_row = rows[0]
    names = first_row[1:] if len(first_row) > 2 else first_row
    if not all(map(GENERIC_COLUMN_NAME.fullmatch, names)):
        return None
    if any(GENERIC_COLUMN_NAME.fullmatch(row[-1]) for row in rows[1:] if row != first_row):
        return None
    is_widest = len(first_row) >= max(map(len, rows)) > 2
    if is_widest or not re.search(r"\d|^.$", first_row[-1]):
        return _describe_basket_header()
    return None


def find_header_or_title(rows: TextRows, record_indices: Sequence[int]) -> Ambiguity | None:
    """Detect first lines that do not resemble the baskets below. A gap in `record_indices` is a blank line."""
    if ambiguity := find_generic_header(rows):
        return ambiguity
    cell_counts = Counter(chain(*rows))
    is_unique = [all(cell_counts[cell] == 1 for cell in row) for row in rows]  # shares no cell with another row
    if len(rows) > 20 and is_unique[0] and not any(is_unique[1:]) and len(rows[0]) == max(map(len, rows)) > 1:
        return _describe_basket_header()

    title_count = [*is_unique, False].index(False)
    rows_after_gaps = [row for row in range(1, len(rows)) if record_indices[row] > record_indices[row - 1] + 1]
    if len(rows) > 5 and len(rows_after_gaps) == 1 and rows_after_gaps[0] <= title_count:
        title_count = rows_after_gaps[0]
    elif len(rows) < 40 or any(is_unique[title_count:-1]):
        return None
    if not 0 < title_count <= 3:
        return None
    choices = {f"--skip-lines {record_indices[title_count]}": "it is a title", "--skip-lines 0": "it is a basket"}
    return Ambiguity("the first line looks like a title", choices)


def _describe_basket_header() -> Ambiguity:
    choices = {"--layout basket --header": "it names the columns", "--no-header": "it is a basket"}
    return Ambiguity("the first line looks like a header rather than a basket", choices)
