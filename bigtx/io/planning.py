"""Plans a read: infers the schema, opens each file, and divides the input into splits that tasks read in parallel."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import batched, chain
from typing import NamedTuple

import numpy as np

from bigtx.errors import InputError
from bigtx.execution.executor import Executor
from bigtx.io.columns import ColumnMapping, align_column_names, get_known_layout, map_columns, resolve_person_column
from bigtx.io.detection import convert_decoder_errors, open_source
from bigtx.io.encoding import compute_bin_edges, merge_sketches
from bigtx.io.file import InputFile
from bigtx.io.filters import evaluate_condition, is_value_excluded
from bigtx.io.numbers import parse_floats
from bigtx.io.rows import BadRowError, ReadStatistics, Rows
from bigtx.io.schema import InputSchema
from bigtx.io.schema_inference import (
    ValueFormats,
    detect_value_formats,
    get_numeric_columns,
    infer_schema,
    resolve_value_formats,
)
from bigtx.io.sources.base import Source, Span
from bigtx.io.sources.text import TextSource
from bigtx.io.times import ISO
from bigtx.options.base import format_flag
from bigtx.options.input import TableOptions
from bigtx.utils import filesystem
from bigtx.utils.jit import Array

CHUNKS_PER_PARTITION = 16  # a chunk is parsed at once, and a small one stays in the CPU cache
TASKS_PER_THREAD = 4  # for opening files: enough to balance the load, and never one for each of thousands of files
MAX_SAMPLED_FILES = 50  # short files are concatenated for inference
# The cost of opening a file, as the bytes that could be read in that time.
LOCAL_OPEN_COST = 2**15
REMOTE_OPEN_COST = 2**20


@dataclass(frozen=True)
class InputSplit:
    """A span of one source, with everything that a task needs to read it."""

    source: Source
    mapping: ColumnMapping
    schema: InputSchema
    span: Span
    cost: float = 0  # of reading it, in bytes
    drops_page_cache: bool = False  # set if the whole input would evict the scratch files from the page cache

    @contextmanager
    def read(self, statistics: ReadStatistics, chunk_size: int | None = None) -> Iterator[Iterator[Rows]]:
        """Provide the chunks, masked by --where. In this block, BadRowError becomes InputError with file and line."""
        chunk_size = chunk_size or max(16, self.schema.options.partition_size // CHUNKS_PER_PARTITION)
        try:
            yield self._iter_chunks(chunk_size, statistics)
        except BadRowError as error:
            line_number, cause = error.args
            source = self.source
            source.file.verify_unchanged()
            line_number += source.count_lines_before(self.span)
            raise InputError(f"{source.file}, {source.unit} {line_number}: {cause}") from None

    def _iter_chunks(self, chunk_size: int, statistics: ReadStatistics) -> Iterator[Rows]:
        source = self.source
        mapping = self.mapping
        with convert_decoder_errors(source.file, self.schema.options):
            for rows in source.read_rows(self.span, mapping.projection, chunk_size, statistics):
                for index, condition in mapping.filters:
                    time_format = mapping.time_formats.get(index, ISO)
                    is_match = evaluate_condition(condition, rows, rows.get_column(index), mapping.decimal, time_format)
                    rows.skip_rows(~is_match, "rows_filtered")
                source.check_rows(rows, mapping.required)
                yield rows
        source.file.verify_unchanged()
        if self.drops_page_cache and isinstance(source, TextSource):
            filesystem.drop_page_cache(source.file.url, *self.span)


@dataclass(frozen=True)
class ReadPlan:
    splits: list[InputSplit]  # in input order; empty if there are no rows
    schema: InputSchema  # completed by inference
    left_out: Counter[str]  # what no split covers, by reason

    def group_splits(self, executor: Executor) -> list[list[InputSplit]]:
        """Group consecutive splits into tasks of similar cost, so that thousands of small files take only a few."""
        start_costs = np.cumsum([0, *(split.cost for split in self.splits)])
        task_cost = _choose_split_size(executor, self.schema, start_costs[-1])
        groups = defaultdict(list)
        for split, start_cost in zip(self.splits, start_costs[:-1], strict=True):
            groups[start_cost // task_cost].append(split)
        return list(groups.values())


class _OpenedFile(NamedTuple):
    source: Source
    mapping: ColumnMapping
    value_formats: ValueFormats


def plan_read(executor: Executor, input_files: list[InputFile], schema: InputSchema) -> ReadPlan:
    files = _prune_partitions(input_files, schema)
    left_out = Counter({"files_filtered": len(input_files) - len(files)})
    schema, time_formats = executor.submit(_infer_from_first_file, files, schema).result()
    opened_files = []
    for opened in _map_in_batches(executor, partial(_open_file, schema, time_formats), files):
        if opened is None:
            continue
        left_out.update(opened.source.left_out)
        if opened.source.has_rows:
            opened_files.append(opened)
    if not opened_files:
        return ReadPlan([], schema, left_out)

    _reject_mixed_layouts(opened_files)
    _reject_unused_options(schema, opened_files)
    schema, mappings = resolve_value_formats(schema, opened_files)
    sources = [opened.source for opened in opened_files]
    plan = ReadPlan(_split_sources(executor, sources, mappings, schema), schema, left_out)
    return plan if all(schema.inferred.ranges.values()) else _fit_bins(executor, plan)


def make_empty_input_error(input_files: list[InputFile], left_out: Mapping[str, int] | None = None) -> InputError:
    other_files = f" or the {len(input_files) - 1} other files" if len(input_files) > 1 else ""
    message = f"The input is empty: there is no data in {input_files[0]}{other_files}."
    for reason, count in (left_out or {}).items():
        message += f" Left out: {count:,} {reason.replace('_', ' ')}."
    return InputError(message)


def _prune_partitions(files: list[InputFile], schema: InputSchema) -> list[InputFile]:
    """Return the files whose Hive partition values may satisfy --where. The others are never opened."""
    conditions = schema.options.conditions
    if not conditions:
        return files
    is_excluded = cache(is_value_excluded)

    def can_match(file: InputFile) -> bool:
        values = {name.casefold(): value for name, value in file.partition_values.items()}
        return not any(
            is_excluded(condition, values[condition.column.casefold()])
            for condition in conditions
            if condition.column.casefold() in values
        )

    return list(filter(can_match, files))


def _infer_from_first_file(files: list[InputFile], schema: InputSchema) -> tuple[InputSchema, dict[str, list[str]]]:
    """Complete `schema` from the first file with rows. Also return the candidate time formats, by column name."""
    source = None
    for index, file in enumerate(files):
        with convert_decoder_errors(file, schema.options):
            source = open_source(file, schema, files[index + 1 : index + MAX_SAMPLED_FILES]) or source
        if source and source.has_rows:
            break
    if source is None:
        return schema, {}
    with convert_decoder_errors(source.file, schema.options):
        infer_person = schema.is_for_prediction or (schema.inferred.layout is None and not schema.inferred.literal)
        schema, mapping = infer_schema(source, schema)
        schema = resolve_person_column(source, schema, mapping, infer_person)
        saved_formats = {name: [time_format] for name, time_format in schema.inferred.times.items()}
        detected_formats = detect_value_formats(source, mapping, schema, saved_formats).time_formats
    time_formats = {mapping.get_name(index).casefold(): formats for index, formats in detected_formats.items()}
    return schema, time_formats | saved_formats


def _open_file(schema: InputSchema, time_formats: dict[str, list[str]], file: InputFile) -> _OpenedFile | None:
    with convert_decoder_errors(file, schema.options):
        source = open_source(file, schema)
        if source is None:
            return None
        layout = get_known_layout(source, schema)
        mapping = map_columns(source, schema, layout) if layout else infer_schema(source, schema)[1]
        if mapping.layout == "table" and schema.columns is not None:
            mapping = align_column_names(mapping, schema.columns, source)
        value_formats = detect_value_formats(source, mapping, schema, time_formats)
        return _OpenedFile(source.estimate_size(mapping.projection), mapping, value_formats)


def _map_in_batches[T, R](executor: Executor, operation: Callable[[T], R], values: Sequence[T]) -> list[R]:
    batch_size = math.ceil(len(values) / (executor.thread_count * TASKS_PER_THREAD)) or 1
    futures = executor.map(_map_batch, batched(values, batch_size, strict=False), operation=operation)
    return list(chain.from_iterable(executor.gather(futures)))


def _map_batch[T, R](values: Sequence[T], operation: Callable[[T], R]) -> list[R]:
    return list(map(operation, values))


def _reject_mixed_layouts(opened_files: list[_OpenedFile]) -> None:
    first_files = {
        (bool(mapping.keys), mapping.layout == "table"): source.file for source, mapping, _ in reversed(opened_files)
    }
    if len(first_files) > 1:
        later_file, earlier_file, *_ = first_files.values()
        raise InputError(f"{earlier_file} and {later_file} have different layouts. Read them in separate runs.")


def _reject_unused_options(schema: InputSchema, opened_files: list[_OpenedFile]) -> None:
    """Raise InputError for an explicit option that has no effect on this input."""
    options = schema.options
    formats = {opened.source.format for opened in opened_files}
    source, mapping, _ = opened_files[0]
    reasons: dict[str, str] = {}
    if "text" not in formats:
        reason = f"is for CSV and the like, but {source.file} is not that"
        reasons |= dict.fromkeys(("separator", "quotes", "backslashes"), reason)
        has_column_names = "SPMF" not in formats
        if options.header != has_column_names:  # a value that agrees with the format is harmless
            reasons["header"] = reason
    if formats == {"Parquet"}:
        reasons["skip_lines"] = "is for text files"
        if not options.prices:
            reasons["encoding"] = "is for text files"
    if not (get_numeric_columns(mapping, schema) or options.prices):
        reasons["decimal"] = "is for prices, quantities and other numbers, but none are read"
    if not mapping.time_columns:
        reasons["time_format"] = "needs --time, or a time in --where"
    if schema.previous and schema.previous.columns:
        reasons |= dict.fromkeys(("bin", "as_is"), "was settled by the data before this")
    if schema.cell_kind == "numbers":
        transaction_options = options.get_fields().keys() - {"layout", *TableOptions.get_fields()}
        reasons |= dict.fromkeys(transaction_options, "is for transactions")
    for name in schema.explicit_options:
        if name in reasons:
            raise InputError(f"{format_flag(name)} {reasons[name]}. Leave it out.")


def _choose_split_size(executor: Executor, schema: InputSchema, total_size: float) -> int:
    """Return a size that gives each thread two splits, within the bounds that --partition-size sets."""
    partition_size = schema.options.partition_size
    return int(min(partition_size * 2, max(total_size / executor.thread_count / 2, partition_size / 64))) + 1


def _split_sources(
    executor: Executor, sources: list[Source], mappings: list[ColumnMapping], schema: InputSchema
) -> list[InputSplit]:
    split_size = _choose_split_size(executor, schema, sum(source.size for source in sources))
    requests = [
        (source, offset)
        for source in sources
        if source.size > split_size
        for offset in source.plan_split_offsets(split_size)
    ]
    boundaries = defaultdict(list)
    for (source, _), boundary in zip(requests, _map_in_batches(executor, _find_boundary, requests), strict=True):
        if boundary is not None:
            boundaries[id(source)].append(boundary)

    drops_page_cache = sum(source.file.size for source in sources) > executor.memory_limit / 2
    splits = []
    for source, mapping in zip(sources, mappings, strict=True):
        spans = source.get_spans(boundaries[id(source)])
        open_cost = LOCAL_OPEN_COST if filesystem.is_local(source.file.url) else REMOTE_OPEN_COST
        for span in spans:
            cost = open_cost + source.size / len(spans)
            splits.append(InputSplit(source, mapping, schema, span, cost, drops_page_cache))
    return splits


def _find_boundary(request: tuple[Source, int]) -> int | None:
    source, offset = request
    return source.find_span_boundary(offset)


def _fit_bins(executor: Executor, plan: ReadPlan) -> ReadPlan:
    """Choose the bin edges from a pass over all rows, so that they do not depend on the row order."""
    schema = plan.schema
    task_sketches = executor.gather(executor.map(_build_sketches, plan.group_splits(executor)), "Measuring")
    bin_edges = {
        name: compute_bin_edges(merge_sketches(sketches[name] for sketches in task_sketches))
        for name in schema.inferred.ranges
    }
    schema = replace(schema, inferred=replace(schema.inferred, ranges=bin_edges))
    return ReadPlan([replace(split, schema=schema) for split in plan.splits], schema, plan.left_out)


def _build_sketches(splits: list[InputSplit]) -> dict[str, Array]:
    schema = splits[0].schema
    missing = schema.options.table_missing_markers
    sketches = dict.fromkeys(schema.inferred.ranges, np.empty(0))
    for split in splits:
        mapping = split.mapping
        with split.read(ReadStatistics(schema.options.skip_bad_rows)) as chunks:
            for rows in chunks:
                # Parse all columns first, since any of them may reject a row.
                columns = {
                    name: parse_floats(rows, mapping.get_feature_index(name), name, mapping.decimal, missing)
                    for name in sketches
                }
                for name, values in columns.items():
                    sketches[name] = merge_sketches([sketches[name], values[rows.is_valid]])
    return sketches
