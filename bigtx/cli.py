"""The `bigtx` command. Exit status 0 is success, 2 is bad input or usage, and 1 is anything else."""

import argparse
import atexit
import gc
import io
import json
import logging
import os
import shutil
import sys
import threading
import traceback
from _thread import interrupt_main
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import Field
from typing import Any, NoReturn

from bigtx.api import COMMANDS, run_command
from bigtx.errors import BigtxError, InputError, escape_unprintable, format_as_flags, redact_urls
from bigtx.execution.local_cluster import start_local_cluster
from bigtx.execution.progress import TITLE_ATTRIBUTE, logger
from bigtx.options.arguments import POSITIONAL_HELP, CommandArguments
from bigtx.options.base import format_flag, parse_bool, parse_text_or_texts, parse_texts
from bigtx.options.output import ClusterOptions
from bigtx.utils.serialization import Json
from bigtx.version import VERSION
lazy from bigtx.commands.forget import format_removals
lazy from bigtx.commands.info import parse_output_summary
lazy from bigtx.io.reader import format_description
lazy from bigtx.results.clusters import read_largest_clusters
lazy from bigtx.results.description import COLUMN_FORMATTERS, ColumnKind, Listing, Row, build_rows, format_count
lazy from bigtx.results.summary import describe_summary
lazy from bigtx.utils.filesystem import make_absolute

FAILURE_STATUS = 1
BAD_INPUT_STATUS = 2
METAVARS = {"inputs": "INPUT", "paths": "PATH", "file": "FILE.toml"}  # the default is the name in upper case
VARIADIC_ARGUMENTS = ("inputs", "paths")
TITLE_REPEAT_INTERVAL = 10  # seconds; without it, a log would get the same title for each pass over the data
# These log a lost scheduler, or Ctrl-C during a request, as tracebacks. The command reports either in one line.
DISABLED_LOGGERS = ("distributed.client", "distributed.batched", "tornado.application")
MAX_TABLE_ROWS = 10
DEFAULT_LINE_WIDTH = 140  # without a terminal
MIN_ITEMS_WIDTH = 40


def main(argv: Sequence[str] | None = None) -> None:
    try:
        _run_command_line(argv)
    finally:
        _flush_standard_streams()


def _run_command_line(argv: Sequence[str] | None) -> None:
    keywords = vars(build_parser().parse_args(argv))
    command = COMMANDS[keywords.pop("command")]
    as_json = keywords.pop("json", False)
    configure_process()
    try:
        arguments = command.arguments_type(**keywords)
        # Started here, the workers boot while the command's lazy imports load.
        with start_local_cluster(ClusterOptions.from_attributes(arguments)), redirect_stdout(sys.stderr):
            summary = run_command(arguments)
        _print_output(summary, arguments.get_output_path(), as_json)
    except KeyboardInterrupt:
        _exit_with_error("Interrupted. Nothing already stored was lost; run the same command again to resume.")
    except InputError as error:
        _exit_with_error(error.format_for_command_line(), BAD_INPUT_STATUS)
    except BigtxError as error:
        _exit_with_error(error.format_for_command_line())
    except MemoryError:
        _exit_with_error(
            "The machine ran out of memory. Give fewer --threads, or use a cluster. Nothing already stored was lost."
        )
    except OSError as error:
        _exit_with_error(str(error))
    except Exception:
        _exit_with_error(traceback.format_exc())  # not re-raised, because its URLs must be redacted too


def _exit_with_error(message: str, status: int = FAILURE_STATUS) -> NoReturn:
    with suppress(BrokenPipeError):
        print("bigtx: " + _join_escaped_lines(redact_urls(message).split("\n")), file=sys.stderr)
    sys.exit(status)


def _flush_standard_streams() -> None:
    """Discard output that cannot be written. Python would otherwise print an error at exit and use status 120."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


# Argument parsing


def build_parser() -> argparse.ArgumentParser:
    """Build a parser that leaves values as text and omits absent options, for `CommandArguments` to parse and fill."""
    parser = argparse.ArgumentParser(
        prog="bigtx",
        description="Find groups in transaction data too large for memory.",
        epilog="Example: bigtx demo. Each command has its own --help.",
    )
    parser.add_argument("--version", action="version", version=f"bigtx {VERSION}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.description,
            description=command.description,
            epilog=f"Example: bigtx {command.example}",
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        _add_path_arguments(subparser, command.arguments_type)
        _add_options(subparser, command.arguments_type)
    return parser


def _add_path_arguments(parser: argparse.ArgumentParser, arguments_type: type[CommandArguments]) -> None:
    usage_words = []
    for name in arguments_type.get_positional_names():
        help_text = POSITIONAL_HELP[name]
        metavar = METAVARS.get(name, name.upper())
        if name in VARIADIC_ARGUMENTS:
            parser.add_argument(name, metavar=metavar, nargs="+", help=help_text)
            usage_words.append(f"{metavar}...")
        elif name != "output":
            parser.add_argument(name, metavar=metavar, help=help_text)
            usage_words.append(metavar)
        elif default := getattr(arguments_type, name, None):
            parser.add_argument("-o", "--output", help=f"{help_text} (default: {default})")
            usage_words.append("[-o OUTPUT]")
        else:
            parser.add_argument("-o", "--output", required=True, help=help_text)
            usage_words.append("-o OUTPUT")
    parser.usage = f"%(prog)s {' '.join(usage_words)} [options]"


def _add_options(parser: argparse.ArgumentParser, arguments_type: type[CommandArguments]) -> None:
    parser.add_argument("--json", action="store_true", help="print the summary as JSON, and nothing else (default: no)")
    for group in arguments_type.get_option_groups():
        section = parser.add_argument_group(group.__doc__)
        for name, option_field in group.get_fields().items():
            section.add_argument(format_flag(name), help=_format_help(option_field), **_select_action(option_field))


def _select_action(option_field: Field[Any]) -> dict[str, Any]:
    parse = option_field.metadata["parse"]
    if parse is parse_bool:
        return {"action": "store_true" if option_field.default is False else argparse.BooleanOptionalAction}
    is_repeatable = parse in (parse_texts, parse_text_or_texts)
    return {"action": "append" if is_repeatable else _StoreOnceAction, "metavar": option_field.metadata["metavar"]}


class _StoreOnceAction(argparse.Action):
    """Rejects a second, different value, with which argparse would silently replace the first."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, value: Any, flag: str | None = None) -> None:
        if getattr(namespace, self.dest, value) != value:
            parser.error(f"{flag} takes one value, but was given twice. Keep one.")
        setattr(namespace, self.dest, value)


def _format_help(option_field: Field[Any]) -> str:
    default = option_field.default
    if isinstance(default, bool):
        default = "yes" if default else "no"
    elif isinstance(default, tuple):
        default = " ".join(default) or "none"
    help_text = format_as_flags(option_field.metadata["help"])
    if default is not None:
        help_text += f" (default: {default})"
    return help_text.replace("%", "%%")


# Process-wide settings


def configure_process() -> None:
    """Apply the global settings that only the command may change, since its process runs nothing but bigtx."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin, and ours need the cores
    gc.set_threshold(5_000_000)  # imports create many objects and no garbage
    atexit.register(gc.freeze)  # skips the collection at exit
    sys.unraisablehook = _handle_unraisable
    for name in DISABLED_LOGGERS:
        logging.getLogger(name).disabled = True
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(message)s" if sys.stderr.isatty() else "%(asctime)s %(message)s"))
        handler.addFilter(_RepeatedTitleFilter())
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)


def _handle_unraisable(unraisable: sys.UnraisableHookArgs) -> None:
    """Raise again a Ctrl-C that arrived in a finalizer, such as a Dask future's. Python would print and ignore it."""
    if unraisable.exc_type is KeyboardInterrupt:
        threading.Timer(0.01, interrupt_main).start()  # raised within this hook, it would be ignored again
    else:
        sys.__unraisablehook__(unraisable)


class _RepeatedTitleFilter(logging.Filter):
    """Drops a progress title that repeats within `TITLE_REPEAT_INTERVAL`, unless another message came between."""

    def __init__(self) -> None:
        super().__init__()
        self._last_logged_times: dict[str, float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        message = record.getMessage()
        if not hasattr(record, TITLE_ATTRIBUTE):
            self._last_logged_times.clear()
        elif record.created - self._last_logged_times.get(message, 0) < TITLE_REPEAT_INTERVAL:
            return False
        self._last_logged_times[message] = record.created
        return True


# Standard output


def _print_output(summary: Json, output_path: str, as_json: bool) -> None:
    if as_json or not sys.stdout.isatty():
        summary = _remove_first_transaction(summary)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    text = json.dumps(summary, indent=1) if as_json else _join_escaped_lines(_format_summary(summary, output_path))
    with suppress(BrokenPipeError):  # a reader such as `head` has exited, and the command has still succeeded
        print(text, flush=True)


def _remove_first_transaction(summary: Json) -> Json:
    """Return a command's or a job's summary without the example, which is one person's data and must not be logged."""
    redacted = {key: value for key, value in summary.items() if key != "first_transaction"}
    if summary.get("kind") == "job" and not summary["dry_run"]:
        redacted["stages"] = [
            stage | {"summary": _remove_first_transaction(stage["summary"])} for stage in summary["stages"]
        ]
    return redacted


def _join_escaped_lines(lines: Iterable[str]) -> str:
    return "\n".join(map(escape_unprintable, lines))


def _format_summary(summary: Json, output_path: str) -> list[str]:
    match summary["kind"]:
        case "job":
            return _format_job_summary(summary)
        case "export":
            return [f"Wrote {format_count(summary['rows'], 'row')} to {summary['output']}."]
        case "forget":
            return format_removals(summary)
        case _:
            return _format_store_or_result(summary, make_absolute(output_path))


def _format_job_summary(summary: Json) -> list[str]:
    lines = []
    for stage in summary["stages"]:
        lines.append(f"$ {stage['command_line']}")
        if not summary["dry_run"]:
            lines += _format_summary(stage["summary"], stage["output"])
        lines.append("")
    return lines


def _format_store_or_result(document: Json, directory: str) -> list[str]:
    summary = parse_output_summary(document)
    description = describe_summary(summary, directory)
    schema_lines = [format_description(summary.read_as, summary.first_transaction)] if summary.read_as else []
    if summary.kind != "result":
        return schema_lines + description.sentences + description.caveats + description.details

    paragraphs = [schema_lines, description.sentences, description.caveats]
    if summary.coverage:
        paragraphs.append(_format_table(_list_top_clusters(directory, description.rank_by or "size")))
    paragraphs += map(_format_table, description.listings)
    if description.details:
        paragraphs.append(["Method:", *(f"  {detail}" for detail in description.details)])
    lines = []
    for paragraph in filter(None, paragraphs):
        lines += [*paragraph, ""]
    return [*lines, f"Report: {redact_urls(directory)}/report.html"]


def _list_top_clusters(directory: str, rank_by: str) -> Listing:
    table = read_largest_clusters(directory, MAX_TABLE_ROWS, rank_by)
    headers: dict[str, ColumnKind] = {"cluster": "count", "size": "count"}
    column_names = ["cluster", "size"]
    if "utility" in table.column_names:
        headers |= {"value": "value", "share": "share"}
        column_names += ["utility", "utility_share"]
    return Listing("Most telling items", "", headers, build_rows(table, *column_names))


def _format_table(listing: Listing) -> list[str]:
    """Return right-aligned numeric columns, followed by each row's items in the remaining width of the terminal."""
    rows = listing.rows[:MAX_TABLE_ROWS]
    if not rows:
        return []
    cell_rows = [list(listing.columns)]
    for row in rows:
        figures = zip(row.figures, listing.columns.values(), strict=True)
        cell_rows.append(["" if figure is None else COLUMN_FORMATTERS[kind](figure) for figure, kind in figures])
    widths = [max(map(len, column)) + 2 for column in zip(*cell_rows, strict=True)]
    line_width = shutil.get_terminal_size((DEFAULT_LINE_WIDTH, 0)).columns
    items_width = max(MIN_ITEMS_WIDTH, line_width - sum(widths) - 3)
    item_texts = [listing.title.lower(), *(_format_items(row, listing.rules, items_width) for row in rows)]
    return [
        "".join(map(str.rjust, cells, widths, strict=True)) + "  " + item_text
        for cells, item_text in zip(cell_rows, item_texts, strict=True)
    ]


def _format_items(row: Row, is_rule: bool, width: int) -> str:
    """Truncate the items of `row` to `width` characters. The consequent of a rule is always shown."""
    items = [escape_unprintable(item[:width]) for item in row.names or row.items]
    consequent = f" → {_truncate_text(items.pop(), width // 2)}" if is_rule else ""
    return _truncate_text(", ".join(items), width - len(consequent)) + consequent


def _truncate_text(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"
