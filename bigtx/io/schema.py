"""The input schema: the user's options, and what was inferred from the first data.

Stores and models save it, so that later data is read in the same way.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from bigtx.errors import InputError, redact_urls
from bigtx.io.encoding import DAY_COLUMN
from bigtx.io.filters import is_period_condition
from bigtx.io.salted_hashes import is_hash_of
from bigtx.options.base import format_flag
from bigtx.options.input import NO_PERSON, PER_CALL_OPTIONS, Condition, ReadOptions
from bigtx.utils import filesystem
from bigtx.utils.serialization import Json, from_json, to_json

type CellKind = Literal["items", "utilities", "numbers"]  # what the numbers in a matrix stand for

LAYOUT_OPTIONS = ("layout", "id", "item")  # giving one for later data discards all saved options but ITEM_OPTIONS
ITEM_OPTIONS = ("lowercase", "split_items", "exclude", "exclude_from")  # these define the items in any layout
DIALECT_OPTIONS = ("separator", "header", "quotes", "backslashes", "skip_lines", "encoding", "decimal", "time_format")
CASE_SENSITIVE_OPTIONS = ("prices", "split_items", "missing", "where", "exclude", "exclude_from")
PATH_OPTIONS = ("prices", "exclude_from")


@dataclass(frozen=True)
class InferredFormat:
    """What was inferred from the first data. The field names are stored JSON keys."""

    layout: str | None = None  # None until data has been read
    format: str = ""  # text, Parquet, JSON Lines, ARFF or SPMF
    separator: str | None = None  # None for baskets that have had only one item each
    header: list[str] = field(default_factory=list)  # the first names, to recognize a later file without a header
    quoted: bool = False
    backslashes: bool = False
    decimal: str | None = None
    times: dict[str, str] = field(default_factory=dict)  # time formats, by case-folded column name
    keys: list[str] = field(default_factory=list)  # the id columns
    person: str | None = None  # the person column, which may be the id column
    lists: list[str] = field(default_factory=list)  # the list columns
    printed: bool = False  # whether the item column holds lists as text, such as ['a', 'b']
    counts: bool = False  # whether the cells of a one-hot layout are quantities
    ranges: dict[str, list[float]] = field(default_factory=dict)  # bin edges, by column name
    literal: bool = False  # whether to leave printed lists unparsed, and SPMF's item numbers without their names

    @property
    def has_persons(self) -> bool:
        """Whether records have a `person` column, which is redundant if the id is the person."""
        return self.person is not None and [self.person.casefold()] != [key.casefold() for key in self.keys]


@dataclass(frozen=True)
class FrameShape:
    """The layout of data in memory. Its `kind` is one of:

    baskets   a list of items for each transaction
    matrix    a column for each item
    table     a row for each transaction, whose cells are items or numbers
    columns   scalar columns whose roles are still to be inferred
    lists     several columns, of which some hold lists
    """

    kind: Literal["baskets", "matrix", "table", "columns", "lists"]
    width: int = 0
    names: list[str] | None = None


@dataclass(frozen=True)
class InputSchema:
    options: ReadOptions
    columns: list[str] | None = None  # the feature columns that a table must have
    frame: FrameShape | None = None  # set if the data was in memory
    by: list[str] = field(default_factory=list)  # the --by columns, with the names that the first file has
    inferred: InferredFormat = field(default_factory=InferredFormat)
    description: str | None = None  # one sentence for the user on how the data was read
    # The remaining fields belong to one call, and are not saved.
    first_transaction: str | None = field(default=None, compare=False)  # the formatted items of the first transaction
    cell_kind: CellKind = "items"
    previous: InputSchema | None = None  # the saved schema that this one was derived from
    is_for_prediction: bool = False  # whether the data may lack the descriptive columns, such as --label and --by

    @property
    def profile_columns(self) -> list[str]:
        """The column names that occur in the records' `by` lists."""
        return [*self.by, DAY_COLUMN] if self.options.time else list(self.by)

    @property
    def explicit_options(self) -> list[str]:
        """The names of the options that this call has set, as opposed to inherited."""
        if self.is_for_prediction and not self.previous:  # all options are the model's
            return []
        inherited = self.previous.options.to_dict() if self.previous else {}
        return [name for name, value in self.options.get_non_defaults().items() if value != inherited.get(name)]

    def to_json(self) -> Json:
        """Return the schema's keys of a manifest or of model.json."""
        options = {
            name: value for name, value in to_json(self.options.to_dict()).items() if name not in PER_CALL_OPTIONS
        }
        for name in PATH_OPTIONS:
            if options[name]:
                options[name] = _normalize_path(options[name])
        inferred = {"columns": self.columns, "frame": self.frame, "by": self.by, "form": self.inferred}
        return {"input_options": options, **to_json(inferred), "read_as": self.description}

    @classmethod
    def from_json(cls, document: Json) -> Self:
        return cls(
            ReadOptions(**document["input_options"]),
            document.get("columns"),
            from_json(FrameShape, document["frame"]) if document.get("frame") else None,
            document.get("by", []),
            from_json(InferredFormat, document["form"]),
            document.get("read_as"),
        )

    def remove_period(self) -> Self:
        """Return a copy without the --where conditions on times and dates, which would filter out later data."""
        options = self.options
        where = tuple(
            text for text in options.where if not is_period_condition(Condition.from_expression(text), options.time)
        )
        if where == options.where:
            return self
        remaining = replace(options, where=where)
        if not options.item:  # a column that was only compared must not become an item
            used_columns = {name.casefold() for name in (*remaining.named_columns, *(self.columns or ()))}
            compared_columns = dict.fromkeys(condition.column for condition in options.conditions)
            unused_columns = [name for name in compared_columns if name.casefold() not in used_columns]
            if self.columns is not None:  # in a table, a column that is given by position is always a feature
                unused_columns = [name for name in unused_columns if not name.isdecimal()]
            remaining = replace(remaining, drop=(*options.drop, *unused_columns))
        return replace(self, options=remaining)

    def override_options(self, overrides: ReadOptions) -> Self:
        """Return the schema for later data: this one, with the options that `overrides` sets in place of its own."""
        previous = self.remove_period()
        inherited = previous.options.to_dict()
        changed = overrides.get_non_defaults()
        if changed.keys() & set(LAYOUT_OPTIONS):
            inherited = {name: inherited[name] for name in ITEM_OPTIONS}
        if "where" in changed:
            changed["where"] = tuple(map(self._restore_hashed_condition, changed["where"]))
        options = ReadOptions(**inherited | changed)
        inferred = self.inferred
        if not all(self._is_equivalent(name, options, self.options) for name in LAYOUT_OPTIONS):
            inferred = InferredFormat(
                decimal=inferred.decimal, times=inferred.times, ranges=inferred.ranges, literal=inferred.literal
            )
        by = self.by if self._is_equivalent("by", options, self.options) else []
        return replace(
            self, options=options, inferred=inferred, by=by, description=None, first_transaction=None, previous=previous
        )

    def _restore_hashed_condition(self, text: str) -> str:
        """Return the saved condition that `forget` made of this one by hashing its value, or else `text`."""
        condition = Condition.from_expression(text)
        for saved_text, saved in zip(self.options.where, self.options.conditions, strict=True):
            is_same_comparison = (saved.column, saved.operator) == (condition.column, condition.operator)
            if is_same_comparison and is_hash_of(saved.value, condition.value):
                return saved_text
        return text

    def merge_inferred_format(self, later_schema: Self) -> Self:
        """Return a copy that takes what is still unknown from `later_schema`, if its format and layout are the same."""
        inferred = self.inferred
        later = later_schema.inferred
        if (later.format, later.layout) != (inferred.format, inferred.layout):
            return self
        description = self.description
        if later.separator and not inferred.separator:
            inferred = replace(inferred, separator=later.separator, quoted=later.quoted, backslashes=later.backslashes)
            description = later_schema.description
        decimal_mark = inferred.decimal or (later.decimal if later.separator == inferred.separator else None)
        return replace(
            self, inferred=replace(inferred, decimal=decimal_mark, times=later.times), description=description
        )

    def check_compatible_options(self, overrides: ReadOptions) -> None:
        """Raise InputError if `overrides` would change the meaning of the data. Its dialect may change."""
        requested = self.override_options(overrides).options
        accepted = (self.options, self.remove_period().options)
        for name in requested.get_fields():
            if name in DIALECT_OPTIONS or name in PER_CALL_OPTIONS:
                continue
            if not any(self._is_equivalent(name, requested, options) for options in accepted):
                saved_value = to_json(getattr(self.options, name))
                requested_value = to_json(getattr(requested, name))
                raise InputError(
                    f"The store was read with {format_flag(name)} {saved_value!r}, not {requested_value!r}. "
                    "Append with the same input options, or with none."
                )

    def _is_equivalent(self, name: str, left: ReadOptions, right: ReadOptions) -> bool:
        """Return whether the option `name` has the same effect in `left` and `right`."""
        return self._normalize_option(name, left) == self._normalize_option(name, right)

    def _normalize_option(self, name: str, options: ReadOptions) -> str:
        value = getattr(options, name)
        if name == "layout":
            value = "long" if options.item else value or self.inferred.layout or "basket"
        elif name == "person":
            value = value or self.inferred.person or NO_PERSON
        elif name == "missing" and self.columns is not None:
            value = options.table_missing_markers
        elif name in PATH_OPTIONS and value:
            value = _normalize_path(value)
        return str(value) if name in CASE_SENSITIVE_OPTIONS else str(value).casefold()

    def get_expected_shape(self) -> FrameShape:
        """Return the shape to assume for later data in memory that has no column names."""
        if self.columns is None:
            return self.frame or FrameShape("baskets")
        return replace(self.frame, kind="table") if self.frame else FrameShape("table", len(self.columns), self.columns)

    def apply_frame_shape(self, shape: FrameShape, later: bool) -> Self:
        """Return the schema for data in memory. Baskets that come `later` than the fit need no saved columns."""
        if not (later and shape.kind in ("baskets", "matrix")):
            return replace(self, frame=shape)
        inherited = {
            name: getattr(self.options, name) for name in (*ITEM_OPTIONS, *PER_CALL_OPTIONS, "prices", "missing")
        }
        inferred = InferredFormat(
            literal=self.inferred.literal, person=self.inferred.person if self.inferred.has_persons else None
        )
        return replace(self, options=ReadOptions(**inherited), frame=shape, by=[], inferred=inferred)

    def drop_absent_columns(self, has_column: Callable[[str], bool]) -> Self:
        """Return a copy without the inherited descriptive columns that the data lacks."""
        options = self.options
        changes: dict[str, Any] = {name: tuple(filter(has_column, getattr(options, name))) for name in ("by", "drop")}
        changes["label"] = options.label if options.label and has_column(options.label) else None
        if options.person_column and not has_column(options.person_column):
            changes["person"] = None
        if options.time and not options.session_gap and not has_column(options.time):
            changes["time"] = None
        for name in self.explicit_options:
            changes.pop(name, None)
        if all(value == getattr(options, name) for name, value in changes.items()):
            return self
        by = [name for name, given_name in zip(self.by, options.by, strict=False) if has_column(given_name)]
        options = replace(options, **changes)
        previous = replace(self.previous, options=options) if self.previous else None
        return replace(self, options=options, by=by, previous=previous)


def _normalize_path(path: str) -> str:
    return redact_urls(filesystem.make_absolute(path))
