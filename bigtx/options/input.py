"""Options that say how to read the input."""

import codecs
import re
from typing import Any, NamedTuple

from bigtx.errors import InputError
from bigtx.options.base import (
    OneOrMany,
    OptionalPath,
    OptionalQuantity,
    OptionalRepeated,
    Options,
    Parsed,
    Quantity,
    Repeated,
    format_flag,
    make_choice_parser,
    option,
    parse_bool,
    parse_duration,
    parse_non_negative_int,
    parse_path,
    parse_size,
    parse_text,
    parse_text_or_texts,
    parse_texts,
)

PER_CALL_OPTIONS = ("partition_size", "skip_bad_rows")  # they do not describe the data, so are never saved with it
NO_PERSON = "none"  # the value of --person that turns its inference off
SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
CONDITION_PATTERN = re.compile(r"\s*(.+?)\s*(!=|<>|<=|>=|==?|<|>)\s*(?:'(.*)'|\"(.*)\"|(.*?))\s*", re.DOTALL)
OPERATOR_ALIASES = {"==": "=", "<>": "!="}
NUMBER_PATTERN = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)", re.ASCII)
TIME_PATTERN = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d.*)?", re.ASCII)
LAYOUTS_BY_OPTION = {  # any other option applies to all layouts
    "item": ("long", "basket"),
    "quantity": ("long", "basket"),
    "price": ("long", "basket"),
    "split_items": ("long", "basket", "table"),
    "bin": ("table",),
}

type ColumnName = Parsed[str | int | None, str | None]  # a name, or a position from 1
type ColumnNames = Parsed[OneOrMany | None, str | tuple[str, ...] | None]


class Condition(NamedTuple):
    """The row predicate of one --where."""

    column: str
    operator: str
    value: str

    @classmethod
    def from_expression(cls, expression: str) -> Condition:
        match = CONDITION_PATTERN.fullmatch(expression)
        if not match:
            raise InputError(f"--where must be a column, one of = != < <= > >= and a value, not {expression!r}.")
        column, operator, single_quoted, double_quoted, unquoted = match.groups(default="")
        condition = cls(column, OPERATOR_ALIASES.get(operator, operator), single_quoted or double_quoted or unquoted)
        if condition.kind == "text" and condition.is_ordering:
            raise InputError(f"In --where {expression!r}, the value must be a number or a time such as 2026-03-31.")
        return condition

    @property
    def is_ordering(self) -> bool:
        return self.operator not in ("=", "!=")

    @property
    def kind(self) -> str:
        """The type that cells are compared as: number, time or text. For = and !=, a code such as 007 is text."""
        if NUMBER_PATTERN.fullmatch(self.value) or (
            self.is_ordering and self.value.isascii() and self.value.isdecimal()
        ):
            return "number"
        return "time" if TIME_PATTERN.fullmatch(self.value) else "text"


def _parse_separator(value: Any) -> str:
    separator = SEPARATOR_NAMES.get(str(value).lower(), str(value))
    if not separator or set(separator) & set('"\r\n'):
        raise ValueError("tab, space, or the characters between two cells")
    return separator


def _parse_encoding(value: Any) -> str:
    try:
        "".encode(str(value))  # rejects codecs that are not text encodings, such as base64
        return codecs.lookup(str(value)).name.removesuffix("-sig")
    except LookupError:
        raise ValueError("the name of an encoding, such as cp1252 or utf-16") from None


class TableOptions(Options):
    """Input (COL is a name in any letter case, a field such as a.b, or a position from 1)"""

    id: ColumnNames = option(
        None, parse_text_or_texts, "column of ids; repeated, a key of several (default: number the rows from 1)", "COL"
    )
    label: ColumnName = option(None, parse_text, "column of known classes, to score against (default: none)", "COL")
    drop: Repeated = option((), parse_texts, "column to ignore; may be repeated", "COL")
    where: Repeated = option(
        (), parse_texts, "keep only matching rows; also !=, <, <=, > and >=; may be repeated", "COL=VALUE"
    )
    missing: OptionalRepeated = option(
        None, parse_texts, "marker of a missing value; may be repeated (default: ? in a table)", "TEXT"
    )
    separator: str | None = option(None, _parse_separator, "column separator (default: detect)", "SEP")
    header: bool | None = option(
        None, parse_bool, "whether the first row names the columns (default: yes, except for baskets)"
    )
    quotes: bool | None = option(
        None, parse_bool, 'whether "…" encloses a cell (default: yes, except in an unquoted TSV)'
    )
    backslashes: bool | None = option(
        None, parse_bool, 'whether \\" is a quote in a cell, as in Spark (default: detect)'
    )
    skip_lines: int | None = option(
        None, parse_non_negative_int, "lines above the header or the data (default: detect)", "N"
    )
    encoding: str = option("utf-8", _parse_encoding, "encoding of text files", "NAME")
    decimal: str | None = option(None, make_choice_parser(".", ","), "decimal mark (default: detect)", "CHAR")
    time_format: str | None = option(
        None, parse_text, "a strptime format, or iso, epoch or excel (default: detect)", "FORMAT"
    )
    skip_bad_rows: bool = option(False, parse_bool, "write malformed rows to a rejects file instead of stopping")
    partition_size: Quantity = option("128MB", parse_size, "input bytes for each task; never changes a result", "SIZE")

    def check_combination(self) -> None:
        for expression in self.where:
            Condition.from_expression(expression)

    @property
    def id_columns(self) -> tuple[str, ...]:
        """The columns of --id."""
        return (self.id,) if isinstance(self.id, str) else self.id or ()

    @property
    def table_missing_markers(self) -> tuple[str, ...]:
        return ("?",) if self.missing is None else self.missing

    @property
    def conditions(self) -> list[Condition]:
        return list(map(Condition.from_expression, self.where))

    def get_per_call_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in PER_CALL_OPTIONS}


class ReadOptions(TableOptions):
    __doc__ = TableOptions.__doc__

    layout: str | None = option(
        None,
        make_choice_parser("long", "basket", "table", "onehot", "spmf"),
        "long: one item per row; basket: one transaction per line; table: column=value items; onehot: one column per "
        "item; spmf (default: detect)",
        "NAME",
    )
    item: ColumnName = option(None, parse_text, "column of items; implies `--layout long` (default: none)", "COL")
    person: ColumnName = option(
        None,
        parse_text,
        "column that identifies a row's person, for the privacy threshold; or none (default: detect)",
        "COL",
    )
    lowercase: bool = option(False, parse_bool, "lower-case the items")
    split_items: str | None = option(None, parse_text, "split each item at this text (default: do not split)", "SEP")
    exclude: Repeated = option((), parse_texts, "item to exclude, also from a store; may be repeated", "ITEM")
    exclude_from: OptionalPath = option(
        None, parse_path, "file of items to exclude, one per line (default: none)", "FILE"
    )
    bin: Repeated = option((), parse_texts, "numeric column of a table to bin into ranges; may be repeated", "COL")
    as_is: Repeated = option(
        (), parse_texts, "column never to be read as lists or measurements; may be repeated", "COL"
    )
    by: Repeated = option(
        (), parse_texts, "column to describe the clusters by, never clustered on; may be repeated", "COL"
    )
    time: ColumnName = option(
        None, parse_text, "column of times, for trends by day and --session-gap (default: none)", "COL"
    )
    session_gap: OptionalQuantity = option(
        None, parse_duration, "a longer gap starts a new transaction, such as 30m (default: never)", "TIME"
    )
    quantity: ColumnName = option(None, parse_text, "column of quantities (default: none)", "COL")
    price: ColumnName = option(None, parse_text, "column of unit prices (default: none)", "COL")
    prices: OptionalPath = option(None, parse_path, "file of items and their unit prices (default: none)", "FILE")

    def check_combination(self) -> None:
        if self.price and self.prices:
            raise InputError("Give --price or --prices, not both.")
        if self.session_gap and not (self.time and self.id):
            raise InputError("To cut sessions, give all of --id, --time and --session-gap.")
        if self.layout:
            self.check_layout(self.layout)

    def check_layout(self, layout: str) -> None:
        for name, layouts in LAYOUTS_BY_OPTION.items():
            if getattr(self, name) and layout not in layouts:
                raise InputError(f"{format_flag(name)} belongs to `--layout {layouts[0]}`, not {layout}.")

    @property
    def explicit_layout(self) -> str | None:
        return self.layout or ("long" if self.item else None)

    @property
    def person_column(self) -> str | None:
        return None if self.person == NO_PERSON else self.person

    @property
    def named_columns(self) -> list[str]:
        """Every column that an option names."""
        role_columns = (self.item, self.person_column, self.label, self.time, self.quantity, self.price)
        filter_columns = (condition.column for condition in self.conditions)
        return [
            *self.id_columns,
            *filter(None, role_columns),
            *self.drop,
            *self.by,
            *self.bin,
            *self.as_is,
            *filter_columns,
        ]

    @property
    def item_separator(self) -> str | None:
        return SEPARATOR_NAMES.get(self.split_items or "", self.split_items)
