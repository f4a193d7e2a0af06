"""Maps the columns of one source to their roles: id, item, label, time, person and so on."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property

from bigtx.errors import InputError
from bigtx.io.encoding import DAY_COLUMN
from bigtx.io.rows import quote_value
from bigtx.io.schema import InputSchema
from bigtx.io.sources.base import Source
from bigtx.options.base import format_flag
from bigtx.options.input import NO_PERSON, Condition

SINGLE_COLUMN_ROLES = ("item", "label", "time", "quantity", "price")
# The roles of the columns that `export` writes: in a long file, and beside a list column.
EXPORTED_LONG_ROLES = {"id": "id", "item": "item", "utility": "price", "label": "label"}
EXPORTED_LIST_ROLES = {"id": "id", "utilities": "quantity", "label": "label"}
MAX_LISTED_COLUMNS = 40

PERSON_NOUNS = "buyer|client|cust|customer|patient|person|shopper|subscriber|user|visitor"
ID_NOUNS = "code|guid|hash|id|key|no|nr|num|number|uuid"
# Best first, for names in lower case without separators. Unlike the names that the report hides values of, these must
# not match order_id or session_id: one person has many of those.
PERSON_COLUMN_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        r"(user)?pseudoid|fullvisitorid|anonymousid|customeruniqueid",  # set where the accompanying user id is not
        rf"({PERSON_NOUNS}|account|anon|card|household|loyalty|loyaltycard|member)({ID_NOUNS})|id({PERSON_NOUNS})|uid",
        rf"({PERSON_NOUNS})(name|email)?|(cookie|device)id|email(address)?",
        r"(client|remote|user)?ip(address)?",
    )
]


@dataclass(frozen=True)
class ColumnMapping:
    """Column indices by role. Without `item`, the columns that have no other role are `features`, and hold items."""

    layout: str
    names: tuple[str, ...]  # of all columns, capitalized as in the first file
    keys: tuple[int, ...] = ()  # the id columns
    item: int | None = None
    label: int | None = None
    time: int | None = None
    quantity: int | None = None
    price: int | None = None
    person: int | None = None  # None also in a file that lacks an inferred column
    by: tuple[int, ...] = ()
    filters: tuple[tuple[int, Condition], ...] = ()
    excluded: tuple[int, ...] = ()  # from the features
    required: tuple[int, ...] = ()  # what every row must have
    has_escaped_formulas: bool = False  # a CSV file from `export` has an apostrophe before each formula
    decimal: str | None = "."
    time_formats: dict[int, str] = field(default_factory=dict)

    @cached_property
    def features(self) -> list[int]:
        excluded = set(self.excluded)
        return [index for index in self.required if index not in excluded]

    @property
    def feature_names(self) -> list[str]:
        return [self.names[index] for index in self.features]

    @property
    def projection(self) -> tuple[int, ...]:
        """The columns to read: `required`, and `person`, which a row may lack."""
        return self.required if self.person is None else _sort_indices({*self.required, self.person})

    @property
    def time_columns(self) -> list[int]:
        indices = [self.time, *(index for index, condition in self.filters if condition.kind == "time")]
        return [index for index in dict.fromkeys(indices) if index is not None]

    def get_name(self, index: int) -> str:
        """Return the column's name, or its position from 1 if it has none."""
        return self.names[index] if index < len(self.names) and self.names[index] else str(index + 1)

    def get_feature_index(self, name: str) -> int:
        return next(index for index in self.features if self.names[index] == name)


def _sort_indices(indices: set[int]) -> tuple[int, ...]:
    """Sort the file's own columns before the Hive partition columns."""
    return tuple(sorted(indices, key=lambda index: (index < 0, index)))


def get_known_layout(source: Source, schema: InputSchema) -> str | None:
    """Return the layout if the options, the format, the column names or earlier data determine it."""
    given_layout = schema.options.explicit_layout
    has_lists = any(index not in source.opt_in_columns for index in source.list_columns)
    if given_layout == "spmf" and source.layout != "spmf":
        raise InputError(f"{source.file} is {source.format}, so `--layout spmf` does not fit it.")
    if has_lists and schema.frame and schema.frame.kind == "matrix":  # its columns have been converted to lists
        return "basket"
    if source.layout or given_layout:
        return source.layout or given_layout
    if has_lists:
        return "basket"
    if schema.columns is not None:
        return "table"
    if _is_exported_long(source):
        return "long"
    return "onehot" if schema.inferred.layout == "onehot" else None


def map_columns(source: Source, schema: InputSchema, layout: str) -> ColumnMapping:
    options = schema.options
    options.check_layout(layout)
    keys = tuple(dict.fromkeys(get_column_index(source, name) for name in options.id_columns))
    roles = {role: get_column_index(source, name) for role in SINGLE_COLUMN_ROLES if (name := getattr(options, role))}
    dropped = {get_column_index(source, name) for name in options.drop}
    by = tuple(dict.fromkeys(get_column_index(source, name) for name in options.by))
    filters = tuple((get_column_index(source, condition.column), condition) for condition in options.conditions)
    for role, index in (*roles.items(), *(("id", index) for index in keys), *(("by", index) for index in by)):
        if index in dropped:
            raise InputError(f"--drop and {format_flag(role)} name the same column. Give it to one of them.")

    if "item" not in roles:
        roles = _infer_roles(source, schema, layout, {*dropped, *by, *roles.values()}) | roles
        id_index = roles.pop("id", None)
        if not keys and id_index is not None:
            keys = (id_index,)

    is_table = layout == "table"
    excluded = {*dropped, *roles.values(), *keys, *by, *source.opt_in_columns}
    excluded.update(index for index, _ in filters if not is_table or index < 0)
    if source.columns[:1] == ("",):  # the row numbers that pandas and R write
        excluded.add(0)
    if options.person_column:
        person_index = get_column_index(source, options.person_column)
        if not is_table:  # in a table it stays a feature, as it does when it is inferred
            excluded.add(person_index)
    features = set()
    if "item" not in roles:
        first_index = -len(source.partition_columns) if is_table and source.format == "Parquet" else 0
        features = set(range(first_index, len(source.columns))) - excluded

    mapping = ColumnMapping(
        layout,
        source.names,
        keys,
        **roles,  # type: ignore[arg-type]
        person=find_column(source, str(schema.inferred.person)) if schema.inferred.has_persons else None,
        by=by,
        filters=filters,
        excluded=tuple(sorted(excluded)),
        required=_sort_indices({*features, *roles.values(), *keys, *by, *(index for index, _ in filters)}),
        has_escaped_formulas=layout == "long" and not options.item and getattr(source, "is_exported", False),
    )
    _validate_roles(source, schema, mapping)
    if layout in ("table", "onehot"):
        _validate_features(source, mapping)
    return mapping


def _infer_roles(source: Source, schema: InputSchema, layout: str, assigned: set[int]) -> dict[str, int]:
    """Return the column index of each role that needs no option. The `assigned` columns already have one."""
    indices = {name.casefold(): index for index, name in enumerate(source.columns) if index not in assigned}
    if layout == "long" and _is_exported_long(source):
        return {role: indices[name] for name, role in EXPORTED_LONG_ROLES.items() if name in indices}
    if layout == "long":
        if len(source.columns) != 2 or assigned or schema.options.id:
            raise InputError(f"`--layout long` needs --id and --item. {format_column_names(source)}")
        return {"id": 0, "item": 1}
    if layout == "onehot":
        key = schema.inferred.keys[0].casefold() if schema.inferred.keys else None
        return {"id": indices[key]} if key and key in indices else {}
    unavailable = {*assigned, *source.opt_in_columns, indices.get("utilities")}
    list_columns = [index for index in source.list_columns if index not in unavailable]
    if layout == "table" or not list_columns:
        return {}
    list_columns = [index for index in list_columns if index != indices.get("by")] or list_columns
    if len(list_columns) > 1:
        raise InputError(
            f"{source.file} has several list columns. Choose one with --item. {format_column_names(source)}"
        )
    return {"item": list_columns[0]} | {
        role: indices[name] for name, role in EXPORTED_LIST_ROLES.items() if name in indices
    }


def _is_exported_long(source: Source) -> bool:
    return {"id", "item"} <= {name.casefold() for name in source.columns} <= EXPORTED_LONG_ROLES.keys()


def _validate_roles(source: Source, schema: InputSchema, mapping: ColumnMapping) -> None:
    item = mapping.item
    is_item_split = schema.options.split_items or schema.inferred.printed
    if item is None:
        if mapping.quantity is not None or mapping.price is not None:
            raise InputError("--quantity and --price need --id and --item.")
    elif not (mapping.keys or item in source.list_columns or is_item_split):
        raise InputError(f"--item needs --id, to say which rows belong together. {format_column_names(source)}")
    elif item in (mapping.label, *mapping.by) or (item in mapping.keys and not is_item_split):
        raise InputError(
            "--item must be another column than --label and --by and, unless it has --split-items, than --id. "
            f"{format_column_names(source)}"
        )
    if mapping.time is not None and DAY_COLUMN in map(mapping.get_name, mapping.by):
        raise InputError(f"--time already describes the clusters by {DAY_COLUMN!r}. Leave out `--by {DAY_COLUMN}`.")


def _validate_features(source: Source, mapping: ColumnMapping) -> None:
    names = mapping.feature_names
    if not names:
        raise InputError(f"{source.file} has no columns left to cluster on. {format_column_names(source)}")
    if mapping.layout == "onehot" and len(set(names)) == len(names):  # items may differ only in case
        return
    for name, count in Counter(map(str.casefold, names)).items():
        if count > 1:
            raise InputError(
                f"{source.file} has several columns named {quote_value(name)}. Rename one, or --drop its position."
            )


def find_column(source: Source, name: str) -> int | None:
    """Return the index of a column that is given by its name, preferably in the same case, or its position from 1."""
    names = source.names
    for normalize in (str.strip, lambda text: text.strip().casefold()):
        matches = [index for index, column in enumerate(names) if normalize(column) == normalize(name)]
        if len(matches) > 1:
            raise InputError(
                f"{source.file} has several columns named {quote_value(name)}. Give a position from 1 instead."
            )
        if matches:
            return matches[0] if matches[0] < len(source.columns) else matches[0] - len(names)
    index = int(name) - 1 if name.isdecimal() else -1
    if index < 0:
        return None
    if index < len(source.columns) or source.layout == "basket":
        return index
    return index - len(names) if index < len(names) else None


def get_column_index(source: Source, name: str) -> int:
    index = find_column(source, name)
    if index is None:
        raise InputError(f"{source.file} has no column {quote_value(name)}. {format_column_names(source)}")
    return index


def align_column_names(mapping: ColumnMapping, expected_names: list[str], source: Source) -> ColumnMapping:
    """Rename a table's features to `expected_names`, from which they may differ only in order and case."""
    expected = {name.casefold(): name for name in expected_names}
    unmatched_names = {name.casefold() for name in mapping.feature_names} ^ expected.keys()
    if unmatched_names:
        raise InputError(
            f"{source.file} does not have the same columns as the data before it: only one side has "
            f"{', '.join(map(quote_value, sorted(unmatched_names)[:10]))}."
        )
    return replace(mapping, names=tuple(expected.get(name.casefold(), name) for name in mapping.names))


def format_column_names(source: Source) -> str:
    if not source.columns:
        return "Lines of baskets have no column names; give a position from 1."
    names = ", ".join(map(quote_value, source.names[:MAX_LISTED_COLUMNS]))
    if len(source.names) > MAX_LISTED_COLUMNS:
        names += f" and {len(source.names) - MAX_LISTED_COLUMNS} more"
    return f"Its columns are {names}."


def resolve_person_column(source: Source, schema: InputSchema, mapping: ColumnMapping, infer: bool) -> InputSchema:
    """Return `schema` with its person column set. Without --person, keep the saved column, or else `infer` one."""
    option = schema.options.person
    name = schema.inferred.person
    if option:
        name = None if option == NO_PERSON else mapping.get_name(get_column_index(source, option))
    elif name and (index := find_column(source, name)) is not None:
        name = mapping.get_name(index)
    elif infer and schema.cell_kind != "numbers":
        name = _infer_person_column(source, mapping) or name
    return replace(schema, inferred=replace(schema.inferred, person=name))


def _infer_person_column(source: Source, mapping: ColumnMapping) -> str | None:
    """Return the best-named scalar column. An id column comes first, as it may make the `person` column redundant."""
    names = [name.strip().casefold() for name in source.names]
    indices = [*range(len(source.columns)), *range(-len(source.partition_columns), 0)]
    candidates = [
        (index not in mapping.keys, rank, names[index], index)
        for index in indices
        for rank, pattern in enumerate(PERSON_COLUMN_PATTERNS)
        if pattern.fullmatch(re.sub(r"[\W_]", "", names[index]))
        and names.count(names[index]) == 1
        and index not in source.list_columns
        and not any(name.startswith(f"{names[index]}.") for name in names)  # a struct
        and (mapping.layout == "table" or index not in mapping.features)  # a one-hot column is an item
    ]
    return mapping.get_name(min(candidates)[-1]) if candidates else None
