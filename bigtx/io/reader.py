"""The driver's side of reading transactions: opens the input, describes it to the user, and collects the rejects."""

import json
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from bigtx.errors import InputError, escape_unprintable, format_as_flags
from bigtx.execution.executor import Executor
from bigtx.execution.progress import logger
from bigtx.io.columns import ColumnMapping
from bigtx.io.encoding import add_by_values
from bigtx.io.file import InputFile
from bigtx.io.lookup_tables import read_exclusions, read_prices
from bigtx.io.planning import InputSplit, ReadPlan, plan_read
from bigtx.io.records import MAX_SHOWN_VALUES, RecordReader, format_first_transaction
from bigtx.io.rows import ReadStatistics, quote_value
from bigtx.io.schema import InputSchema
from bigtx.io.sources.text import HEAD_BYTES
from bigtx.options.arguments import IN_MEMORY
from bigtx.utils import filesystem
from bigtx.utils.jit import Array

BYTES_PER_ENTRY = 96  # the memory that grouping takes for an entry, which --partition-size bounds
SEPARATOR_PLURALS = {",": "commas", "\t": "tabs", ";": "semicolons", " ": "spaces"}


@dataclass(frozen=True)
class SplitReport:
    """The `ReadStatistics` of one split, small enough to send to the client: its rejects are in a scratch file."""

    line_count: int
    left_out: Counter[str]
    rejects_url: str | None
    by_value_hashes: dict[str, Array]
    first_transaction: str | None


@dataclass
class InputReader:
    readers: list[RecordReader]  # one for each split
    schema: InputSchema  # completed by inference
    size: int  # the estimated bytes that grouping all records takes
    plan: ReadPlan

    def finish_read(self, reports: list[SplitReport], rejects_directory: str) -> dict[str, int]:
        """Like `merge_split_reports`. Also take the first transaction from `reports` if the first chunk had none."""
        if not self.schema.first_transaction:
            examples = (report.first_transaction for report in reports)
            self.schema = replace(self.schema, first_transaction=next(filter(None, examples), None))
        return merge_split_reports(self.plan, reports, rejects_directory)


def open_input(executor: Executor, input_files: list[InputFile], schema: InputSchema) -> InputReader:
    """Plan the read, and log how the files are interpreted. If they have no rows, there are no readers."""
    plan = plan_read(executor, input_files, schema)
    prices = read_prices(schema.options) if schema.options.prices else None
    excluded_items = read_exclusions(schema.options)
    readers = [RecordReader(split, prices, excluded_items) for split in plan.splits]
    if not readers:
        return InputReader([], schema, 0, plan)

    description = describe_input(plan.splits[0])
    example = executor.submit(_read_first_transaction, readers[0]).result()
    if not example:
        readers = [replace(reader, saves_example=True) for reader in readers]
    is_interactive = sys.stderr is not None and sys.stderr.isatty()  # the example is personal data, so no log gets it
    logger.info("%s", escape_unprintable(format_description(description, example if is_interactive else None)))
    file_sizes = {split.source.file.url: _estimate_grouping_bytes(split) for split in plan.splits}
    schema = replace(plan.schema, description=description, first_transaction=example)
    return InputReader(readers, schema, sum(file_sizes.values()), plan)


def _read_first_transaction(reader: RecordReader) -> str | None:
    """Read only the first chunk, so that a misreading shows before a long run. The full read reports any error."""
    with suppress(InputError), reader.split.read(ReadStatistics(skip_bad_rows=True), HEAD_BYTES) as chunks:
        return next(map(format_first_transaction, map(reader.convert_rows, chunks)), None)
    return None


def _estimate_grouping_bytes(split: InputSplit) -> int:
    """Return the estimate for the whole file of `split`."""
    entry_count = split.source.value_count
    if split.mapping.layout == "table":
        entry_count *= len(split.mapping.features)
    return max(split.source.size, entry_count * BYTES_PER_ENTRY)


def create_split_report(statistics: ReadStatistics, scratch_directory: str) -> SplitReport:
    rejects_url = None
    if statistics.rejects:
        rejects_url = f"{scratch_directory}/rejects-{filesystem.generate_token()}"
        filesystem.write_json(rejects_url, sorted(statistics.rejects))
    return SplitReport(
        statistics.line_count,
        statistics.left_out,
        rejects_url,
        statistics.by_value_hashes,
        statistics.first_transaction,
    )


def merge_split_reports(plan: ReadPlan, reports: list[SplitReport], rejects_directory: str) -> dict[str, int]:
    """Return what was left out, by reason, and write a JSON Lines file for each split that has rejects."""
    left_out = plan.left_out.copy()
    by_value_hashes: dict[str, Array] = {}
    line_offset = 0
    previous_end = None
    for index, (split, report) in enumerate(zip(plan.splits, reports, strict=True)):
        source = split.source
        start, end = split.span
        if previous_end != (source.file.url, start):
            line_offset = source.count_lines_before(split.span)
        previous_end = (source.file.url, end)
        if report.rejects_url:
            rejects = (
                {
                    "file": str(source.file),
                    source.unit: line_offset + line,
                    "cause": format_as_flags(cause),
                    "text": text,
                }
                for line, cause, text in filesystem.read_json(report.rejects_url)
            )
            content = "".join(json.dumps(reject, ensure_ascii=False) + "\n" for reject in rejects)
            filesystem.make_directory(rejects_directory)
            filesystem.write_bytes(f"{rejects_directory}/part-{index:05}.jsonl", content.encode())
        for name, hashes in report.by_value_hashes.items():
            add_by_values(by_value_hashes, name, hashes)
        line_offset += report.line_count
        left_out += report.left_out
    return dict(+left_out)


def describe_input(split: InputSplit) -> str:
    """Return one sentence on how the input is read. It names columns and options, and none of the data."""
    schema = split.schema
    mapping = split.mapping
    options = schema.options
    inferred = schema.inferred
    format_name = IN_MEMORY if IN_MEMORY in split.source.file.name else inferred.format
    if inferred.separator:
        format_name = f"text separated by {SEPARATOR_PLURALS.get(inferred.separator) or repr(inferred.separator)}"

    clauses = [_describe_layout(mapping, schema, format_name == IN_MEMORY)]
    if mapping.keys:
        clauses.append(f"ids from {_join_names(list(map(mapping.get_name, mapping.keys)))}")
    if inferred.has_persons:
        clause = f"persons from {quote_value(inferred.person)}"
        if mapping.person is None:
            clause += ", which it lacks"
        elif not options.person:
            clause += " (inferred; --person none turns that off)"
        clauses.append(clause)
    for noun, index in (("quantities", mapping.quantity), ("prices", mapping.price), ("classes", mapping.label)):
        if index is not None and mapping.layout != "spmf":
            clauses.append(f"{noun} from {quote_value(mapping.get_name(index))}")
    if mapping.decimal == ",":
        clauses.append("decimal commas")
    for index, time_format in mapping.time_formats.items():
        clauses.append(f"times in {quote_value(mapping.get_name(index))} as {time_format}")
    if inferred.ranges:
        clauses.append(f"{_join_names(list(inferred.ranges))} cut into ranges")
    if options.split_items:
        clauses.append(f"cells split at {quote_value(options.item_separator)}")
    if options.where:
        clauses.append(f"only rows where {' and '.join(options.where)}")
    return f"Read as {format_name}: {'; '.join(clauses)}."


def _describe_layout(mapping: ColumnMapping, schema: InputSchema, is_in_memory: bool) -> str:
    if mapping.layout == "spmf":
        return "a transaction a line" if mapping.quantity is None else "a transaction a line, with utilities"
    if is_in_memory and schema.frame and schema.frame.kind in ("baskets", "matrix"):
        width = schema.frame.width
        return f"{width:,} columns, each for one item" if width else "a list of items for each transaction"
    if mapping.item is not None:
        noun = "lists of items" if schema.inferred.layout == "basket" else "items"
        return f"{noun} from {quote_value(mapping.get_name(mapping.item))}"
    if mapping.layout == "basket":
        return "a basket a line" if schema.inferred.format == "text" else "a basket a row"
    columns = "1 column" if len(mapping.features) == 1 else f"{len(mapping.features):,} columns"
    if mapping.layout == "onehot":
        description = f"{columns}, each for one item"
        return f"{description}, with its quantity" if schema.inferred.counts else description
    return (
        f"numbers in {columns}" if schema.cell_kind == "numbers" else f"a table of {columns}, with column=value items"
    )


def _join_names(names: Sequence[str]) -> str:
    parts = list(map(quote_value, names[:MAX_SHOWN_VALUES]))
    if len(names) > MAX_SHOWN_VALUES:
        parts.append(f"{len(names) - MAX_SHOWN_VALUES} more")
    return parts[0] if len(parts) == 1 else f"{', '.join(parts[:-1])} and {parts[-1]}"


def format_description(description: str, first_transaction: str | None) -> str:
    return f"{description} The first transaction has {first_transaction}." if first_transaction else description
