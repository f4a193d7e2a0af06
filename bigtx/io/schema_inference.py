"""Infers what the options leave open about a source's columns, from a sample of its rows.

`infer_schema` runs on the first file, and determines the layout and the role of each column. `detect_value_formats`
runs on every file, and `resolve_value_formats` applies the decimal mark and time formats that one file proves to all.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, zip_longest

import pyarrow as pa

from bigtx.errors import InputError
from bigtx.io.ambiguity import (
    ITEM_SEPARATORS,
    PREVIEW_COLUMNS,
    PREVIEW_ROWS,
    STRONG_ITEM_SEPARATORS,
    Ambiguity,
    find_item_separator,
    format_preview,
)
from bigtx.io.columns import (
    ColumnMapping,
    find_column,
    format_column_names,
    get_column_index,
    get_known_layout,
    map_columns,
)
from bigtx.io.encoding import MIN_COUNT_SPARSITY, MIN_QUANTITY_SPARSITY, classify_numbers, detect_onehot
from bigtx.io.numbers import detect_decimal_marks, is_numeric
from bigtx.io.rows import quote_shell_argument, quote_value
from bigtx.io.schema import InferredFormat, InputSchema
from bigtx.io.sources.arff import ArffSource
from bigtx.io.sources.base import Source, sample_chunks, sample_columns, to_strings
from bigtx.io.sources.delimited import DelimitedSource
from bigtx.io.sources.printed_lists import is_printed_list_column
from bigtx.io.times import EXCEL, ISO, ORDER_DEPENDENT_FORMATS, detect_time_formats

SAMPLE_NUMBERS = 4000  # over all numeric columns
SAMPLE_TIMES = 200  # in one sample of one column
# If every day at the start of a file could be a month, about this many further samples of this size are read.
EXTRA_SAMPLE_COUNT = 16
EXTRA_SAMPLE_BYTES = 2**20
DECIMAL_POINT_FORMATS = ("SPMF", "ARFF")  # their specifications fix the decimal mark
LAYOUT_CHOICES = {
    "--id COL --item COL": "one column has ids, and another their items (COL is a name, or a position from 1)",
    "--layout basket": "each row is a list of items",
    "--layout onehot": "there is a column for each item",
    "--layout table": "each row is a transaction, with column=value as its items",
    "--split-items SEP": "a cell also holds several items",
}
TEXT_CHOICES = {
    "--no-header": "the first row is data; give it with one of the above",
    "--header": "the first row names the columns; only baskets need it",
    "--separator SEP": "the rows above are split wrongly",
}


def infer_schema(source: Source, schema: InputSchema) -> tuple[InputSchema, ColumnMapping]:
    """Return `schema` completed from the first rows of `source`, and the source's column mapping.

    Raise InputError if the rows are ambiguous.
    """
    if schema.is_for_prediction:
        schema = schema.drop_absent_columns(lambda name: find_column(source, name) is not None)
    inferred = schema.inferred
    is_first_data = inferred.layout is None
    layout = get_known_layout(source, schema)
    if layout is None or (layout == "onehot" and inferred.layout != layout):
        layout, inferred = _infer_wide_layout(source, schema, layout)
    if is_first_data and schema.options.item and not inferred.literal:
        inferred = replace(inferred, printed=_has_printed_lists(source, schema, schema.options.item))
    mapping = map_columns(source, replace(schema, inferred=inferred), layout)
    if is_first_data and not inferred.printed:
        _check_item_column(source, schema, mapping)
    if layout == "table" and schema.columns is None and schema.cell_kind != "numbers":
        inferred = replace(inferred, ranges={name: [] for name in _select_binned_columns(source, schema, mapping)})

    has_item_lists = inferred.printed or mapping.item in source.list_columns
    inferred = replace(
        _record_dialect(inferred, source),
        layout="basket" if layout == "long" and has_item_lists else layout,
        format=source.format,
        keys=list(map(mapping.get_name, mapping.keys)),
        lists=[source.columns[index] for index in source.list_columns if index in mapping.required],
    )
    columns = (schema.columns or mapping.feature_names) if layout == "table" else None
    return replace(
        schema, inferred=inferred, columns=columns, by=schema.by or list(map(mapping.get_name, mapping.by))
    ), mapping


def _record_dialect(inferred: InferredFormat, source: Source) -> InferredFormat:
    if not isinstance(source, DelimitedSource):
        return replace(inferred, separator=None, header=[], quoted=False, backslashes=False)
    return replace(
        inferred,
        separator=source.dialect.separator if source.is_separator_known else None,
        header=list(source.header[:10]),
        quoted=source.dialect.quoted,
        backslashes=source.dialect.backslashes,
    )


def _infer_wide_layout(source: Source, schema: InputSchema, given_layout: str | None) -> tuple[str, InferredFormat]:
    """Choose between the one-hot and the table layout. Only frames and ARFF files default to a table."""
    if _is_sparse(source):
        return given_layout or "table", schema.inferred
    options = schema.options
    frame = schema.frame if source.format == "Parquet" else None
    excluded = {*source.opt_in_columns, *(get_column_index(source, name) for name in options.named_columns)}
    feature_columns = [index for index, name in enumerate(source.columns) if name and index not in excluded]
    index_columns = [index for index in source.opt_in_columns if "." not in source.columns[index]]
    sample = sample_columns(source, index_columns + feature_columns)
    needs_utilities = schema.cell_kind == "utilities"
    onehot = detect_onehot(
        {source.columns[index]: sample[index] for index in feature_columns if index in sample},
        has_id=bool(options.id),
        is_layout_known=bool(given_layout),
        min_sparsity=MIN_QUANTITY_SPARSITY if needs_utilities and frame else MIN_COUNT_SPARSITY,
    )
    if given_layout and onehot.invalid_column:
        column = _format_column(source, onehot.invalid_column)
        choices = {
            f"--drop {column}": "it is no item; --id, --label and --by also take it",
            f"--as-is {column}": "it counts an item",
        }
        raise _build_error(
            source, f"the column {quote_value(onehot.invalid_column)} does not hold 0 and 1 like the others", choices
        )
    if given_layout or (onehot.is_onehot and not _has_data_as_header(source)):
        keys = [onehot.id_column] if onehot.id_column else []
        keys += [source.columns[index] for index in index_columns if sample and _is_unique(to_strings(sample[index]))]
        has_counts = onehot.has_counts or needs_utilities or bool(options.prices)
        return "onehot", replace(schema.inferred, keys=keys[:1], counts=has_counts)

    # A frame of two columns could also be ids and items.
    is_table_frame = (
        frame and frame.kind in ("columns", "table") and frame.width != 2 and schema.inferred.layout is None
    )
    if isinstance(source, ArffSource) or (is_table_frame and not onehot.is_ambiguous):
        return "table", schema.inferred
    evidence = "the layout is not clear"
    if len(source.names) > PREVIEW_COLUMNS:
        evidence += f". {format_column_names(source).removesuffix('.')}"
    is_text = isinstance(source, DelimitedSource)
    raise _build_error(source, evidence, LAYOUT_CHOICES | TEXT_CHOICES if is_text else LAYOUT_CHOICES)


def _is_sparse(source: Source) -> bool:
    return isinstance(source, ArffSource) and source.is_sparse


def _has_data_as_header(source: Source) -> bool:
    return isinstance(source, DelimitedSource) and source.header_resembles_data


def _is_unique(values: list[str]) -> bool:
    return len(set(values)) == len(values)


def _format_column(source: Source, name: str) -> str:
    """Return the column `name` as a shell argument, or its position if the name cannot be shown or typed."""
    if name and name.isprintable() and "`" not in name and not _has_data_as_header(source):
        return quote_shell_argument(name)
    return str(source.names.index(name) + 1)


def _build_error(source: Source, evidence: str, choices: Mapping[str, str]) -> InputError:
    preview = source.preview if isinstance(source, DelimitedSource) else _format_column_preview(source)
    return Ambiguity(evidence, choices).to_error(source.file, preview)


def _format_column_preview(source: Source) -> str:
    """Format the column names and the first rows. A cell that is not a scalar is shown as empty."""
    indices = range(min(len(source.columns), PREVIEW_COLUMNS))
    sample = sample_columns(source, [index for index in indices if index not in source.list_columns])
    columns = [to_strings(sample[index][:PREVIEW_ROWS]) if index in sample else [] for index in indices]
    return format_preview([source.columns, *zip_longest(*columns, fillvalue="")])


def _sample_scalar_columns(source: Source, schema: InputSchema, column_indices: list[int]) -> dict[int, list[str]]:
    """Return the first cells of `column_indices` as strings, except for list columns and those of --as-is."""
    exempt = {*source.list_columns, *(get_column_index(source, name) for name in schema.options.as_is)}
    if _is_sparse(source):
        return {}
    sample = sample_columns(source, [index for index in column_indices if index not in exempt])
    return {index: to_strings(column) for index, column in sample.items()}


def _has_printed_lists(source: Source, schema: InputSchema, column_name: str) -> bool:
    index = find_column(source, column_name)
    if index is None:
        return False
    return is_printed_list_column(_sample_scalar_columns(source, schema, [index]).get(index, []))


def _check_item_column(source: Source, schema: InputSchema, mapping: ColumnMapping) -> None:
    """Raise InputError if no id repeats and the item cells split into baskets, so that each row may be a basket."""
    if schema.options.split_items or mapping.item is None:
        return
    sample = _sample_scalar_columns(source, schema, [mapping.item, *mapping.keys])
    ids = ["\0".join(parts) for parts in zip(*(sample.get(index, []) for index in mapping.keys), strict=False)]
    if mapping.item in sample and _is_unique(ids):
        # In a shuffled log the first ids may be unique too, and its queries do split at spaces.
        is_sorted = len(ids) > 20 and ids == sorted(ids, key=lambda key: (len(key), key))
        separators = ITEM_SEPARATORS if is_sorted else STRONG_ITEM_SEPARATORS
        _check_single_items(source, mapping.item, sample[mapping.item], separators)


def _check_single_items(source: Source, column_index: int, cells: list[str], separators: str) -> None:
    """Raise InputError if `cells` are printed lists, or split into baskets at one of `separators`."""
    name = source.names[column_index]
    column = _format_column(source, name)
    if is_printed_list_column(cells):
        choices = {f"--item {column}": "its lists are the transactions"}
    elif separator := find_item_separator(cells, separators):
        choices = {f"--split-items {quote_shell_argument(separator)}": "that separates the items"}
    else:
        return
    choices[f"--as-is {column}"] = "each cell is one item"
    evidence = (
        f"the column {quote_value(name)} has several items in a cell, as in {quote_value(max(cells[:5], key=len))}"
    )
    raise _build_error(source, evidence, choices)


def _select_binned_columns(source: Source, schema: InputSchema, mapping: ColumnMapping) -> list[str]:
    """Return the columns of a table to discretize. Raise InputError for a column whose values are ambiguous."""
    options = schema.options
    binned = {get_column_index(source, name) for name in options.bin}
    if binned - set(mapping.features) or binned & {get_column_index(source, name) for name in options.as_is}:
        raise InputError("A column of --bin must be one that is clustered on, and not one of --as-is.")
    sample = _sample_scalar_columns(source, schema, [index for index in mapping.features if index not in binned])
    if not options.split_items:
        for index, cells in sample.items():
            _check_single_items(source, index, cells, "|;")
    kinds = {index: classify_numbers(cells, options.table_missing_markers) for index, cells in sample.items()}
    ambiguous_names = [mapping.names[index] for index, kind in kinds.items() if kind == "ambiguous"]
    if ambiguous_names:
        choices = {
            " ".join(f"--bin {_format_column(source, name)}" for name in ambiguous_names): "they measure something",
            "--drop COL": "they number the rows; --id also takes them",
            "--as-is COL": "they are codes",
        }
        evidence = f"it has whole numbers that seldom repeat in {', '.join(map(quote_value, ambiguous_names))}"
        raise _build_error(source, evidence, choices)
    return [mapping.names[index] for index in mapping.features if index in binned or kinds.get(index)]


# Decimal marks and time formats


@dataclass(frozen=True)
class ValueFormats:
    """What the sample of one file shows about its text columns of numbers and times."""

    decimal_marks: set[str] = field(default_factory=set)  # each is required by some number
    time_formats: dict[int, list[str]] = field(default_factory=dict)  # the candidate time formats, by column index
    example_times: dict[int, str] = field(default_factory=dict)


def get_numeric_columns(mapping: ColumnMapping, schema: InputSchema) -> list[int]:
    are_all_numeric = schema.cell_kind == "numbers" or (mapping.layout == "onehot" and schema.inferred.counts)
    features = [
        index for index in mapping.features if are_all_numeric or mapping.names[index] in schema.inferred.ranges
    ]
    filtered = [index for index, condition in mapping.filters if condition.kind == "number"]
    return [*features, *filtered, *(index for index in (mapping.quantity, mapping.price) if index is not None)]


def detect_value_formats(
    source: Source, mapping: ColumnMapping, schema: InputSchema, preferred_formats: Mapping[str, list[str]]
) -> ValueFormats:
    """Sample `source`. `preferred_formats` has the time formats to try first, by case-folded column name."""
    options = schema.options
    is_mark_known = options.decimal or source.format in DECIMAL_POINT_FORMATS
    numeric_columns = [] if is_mark_known else get_numeric_columns(mapping, schema)
    time_columns = [index for index in mapping.time_columns if not (options.time_format and index == mapping.time)]
    sample = sample_columns(source, [*numeric_columns, *time_columns])
    detected = ValueFormats()
    if not sample:
        return detected
    for index in numeric_columns:
        if not is_numeric(sample[index].type):
            distinct_texts = dict.fromkeys(to_strings(sample[index]))
            texts = islice(distinct_texts, 1 + SAMPLE_NUMBERS // len(numeric_columns))
            detected.decimal_marks.update(detect_decimal_marks(texts))
    for index in time_columns:
        if pa.types.is_temporal(sample[index].type):
            continue
        formats = preferred_formats.get(mapping.get_name(index).casefold(), [])
        if options.time_format:
            formats = [options.time_format]
        for cells in filter(None, _iter_time_samples(source, index, sample[index])):
            formats = detect_time_formats(cells, formats)
            detected.time_formats[index] = formats
            detected.example_times.setdefault(index, cells[0])
            if len(formats) < 2 or EXCEL in formats:  # more samples cannot tell Excel's days from seconds
                break
    return detected


def _iter_time_samples(source: Source, column_index: int, first_cells: pa.Array) -> Iterator[list[str]]:
    """Yield distinct cells of a column: first from `first_cells`, and then from offsets throughout the file."""
    yield _sample_distinct_cells(first_cells)
    offsets = source.plan_split_offsets(max(EXTRA_SAMPLE_BYTES, source.size // EXTRA_SAMPLE_COUNT))
    spans = source.get_spans([boundary for boundary in map(source.find_span_boundary, offsets) if boundary is not None])
    for span in spans:
        chunk_count = 4 * EXTRA_SAMPLE_COUNT // len(spans) if len(spans) < 4 else 1  # a compressed file is one span
        for rows in islice(sample_chunks(source, span, [column_index], EXTRA_SAMPLE_BYTES), chunk_count):
            yield _sample_distinct_cells(rows.get_column(column_index).filter(rows.is_valid))


def _sample_distinct_cells(column: pa.Array) -> list[str]:
    cells = [cell for cell in to_strings(column.unique()[: 100 * SAMPLE_TIMES]) if cell]
    return cells[:: len(cells) // SAMPLE_TIMES + 1]


def resolve_value_formats(
    schema: InputSchema, files: Sequence[tuple[Source, ColumnMapping, ValueFormats]]
) -> tuple[InputSchema, list[ColumnMapping]]:
    """Return `schema` with the formats that `files` prove together, and each file's mapping with its own formats."""
    inferred = schema.inferred
    options = schema.options
    marks = {
        mark
        for source, _, detected in files
        if _has_inferred_dialect(source, inferred)
        for mark in detected.decimal_marks
    }
    shared_mark = inferred.decimal or (marks.pop() if len(marks) == 1 else None)
    shared_formats = dict(inferred.times)
    for _, mapping, detected in files:
        for index, formats in detected.time_formats.items():
            name = mapping.get_name(index).casefold()
            if len(formats) != 1:
                continue
            # A proven order of day and month is what other files need most, so it replaces any other kind of format.
            is_new_order = (
                formats[0] in ORDER_DEPENDENT_FORMATS and shared_formats.get(name) not in ORDER_DEPENDENT_FORMATS
            )
            if name not in shared_formats or is_new_order:
                shared_formats[name] = formats[0]

    mappings = []
    for source, mapping, detected in files:
        time_formats = {
            index: _choose_time_format(source, index, detected, shared_formats.get(mapping.get_name(index).casefold()))
            for index in mapping.time_columns
        }
        if options.time_format and mapping.time is not None:
            time_formats[mapping.time] = options.time_format
        default_mark = shared_mark if _has_inferred_dialect(source, inferred) else None
        decimal_mark = options.decimal or _choose_decimal_mark(source, detected.decimal_marks, default_mark)
        mappings.append(replace(mapping, decimal=decimal_mark, time_formats=time_formats))
    return replace(schema, inferred=replace(inferred, decimal=shared_mark, times=shared_formats)), mappings


def _get_separator(source: Source) -> str | None:
    return source.dialect.separator if isinstance(source, DelimitedSource) else None


def _has_inferred_dialect(source: Source, inferred: InferredFormat) -> bool:
    """Return whether `source` has the format and separator of `inferred`, and so presumably the same locale."""
    return source.format == inferred.format and _get_separator(source) == inferred.separator


def _choose_decimal_mark(source: Source, detected_marks: set[str], default_mark: str | None) -> str | None:
    """Return a `decimal_mark` as `io.numbers` defines it."""
    if source.format in DECIMAL_POINT_FORMATS:
        return "."
    if detected_marks:
        return min(detected_marks) if len(detected_marks) == 1 else None
    if default_mark:
        return default_mark
    # Semicolons usually come with decimal commas, so only there is a single point ambiguous.
    return None if _get_separator(source) == ";" else ""


def _choose_time_format(source: Source, column_index: int, detected: ValueFormats, shared_format: str | None) -> str:
    if column_index not in detected.time_formats:
        return shared_format or ISO
    formats = detected.time_formats[column_index]
    example = quote_value(detected.example_times[column_index])
    if not formats:
        raise InputError(f"{source.file}: {example} is no time that bigtx knows. Give its --time-format.")
    if shared_format in ORDER_DEPENDENT_FORMATS and ORDER_DEPENDENT_FORMATS.issuperset(formats):
        same_order_formats = [time_format for time_format in formats if time_format[:2] == shared_format[:2]]
        if not same_order_formats:
            raise InputError(
                f"{source.file} has its days and months the other way round than the other data, whose times are "
                f"{shared_format}. Read it on its own, with `--time-format '{formats[0]}'`."
            )
        formats = same_order_formats
    if shared_format in formats:
        return shared_format
    if len(formats) > 1:
        problem = (
            "could be a spreadsheet's days or seconds" if EXCEL in formats else "are ambiguous in their day and month"
        )
        choices = " or ".join(f"`--time-format {name if name.isalpha() else repr(name)}`" for name in formats[:2])
        raise InputError(f"{source.file}: times such as {example} {problem}. Give {choices}.")
    return formats[0]
