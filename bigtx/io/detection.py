"""Detects the format of a file from its name and its first bytes, and opens it as a `Source`."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

import pyarrow as pa

from bigtx.errors import InputError
from bigtx.io.columns import get_column_index
from bigtx.io.file import InputFile
from bigtx.io.inference import open_baskets, open_columns
from bigtx.io.schema import InferredFormat, InputSchema
from bigtx.io.sources.arff import is_arff, open_arff
from bigtx.io.sources.base import Source
from bigtx.io.sources.json_lines import is_json_lines, open_json_lines
from bigtx.io.sources.parquet import open_parquet
from bigtx.io.sources.printed_lists import open_printed_lists
from bigtx.io.sources.spmf import is_spmf, open_spmf
from bigtx.io.sources.text import HEAD_BYTES, FileHead, read_head
from bigtx.options.input import ReadOptions

SPREADSHEET_EXTENSIONS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
ARCHIVE_EXTENSIONS = (".zip", ".tar", ".tgz", ".7z", ".xz")
UNSUPPORTED_EXTENSIONS = (*ARCHIVE_EXTENSIONS, ".orc", ".avro", ".feather", ".pkl", ".xml", ".html", ".pdf")
EXCEL_SEPARATOR_LINE = re.compile(rb'(?i)"?sep=([,;|\t])"?[,;\t]*[\r\n]')


def open_source(file: InputFile, schema: InputSchema, next_files: Sequence[InputFile] | None = None) -> Source | None:
    """Return None if `file` is empty.

    `next_files` is given only for the first file of an input. If that file is short, they extend its sample.
    """
    if not file.size:
        return None
    if file.extension in SPREADSHEET_EXTENSIONS:
        raise InputError(f"{file}: bigtx does not read {file.extension} files. Save the sheet as CSV.")
    if file.extension in UNSUPPORTED_EXTENSIONS:
        raise InputError(f"{file}: bigtx does not read {file.extension} files. Unpack or convert it to CSV or Parquet.")
    file = file.prefetch_head()
    if file.head.startswith(b"PAR1") or (file.extension in (".parquet", ".pq") and not file.compression):
        source = open_parquet(file, schema.options.named_columns)
        if source is None:
            return None
        conditions = schema.options.conditions
        return source.prune_rows([(get_column_index(source, condition.column), condition) for condition in conditions])
    return _open_text(file, schema, next_files)


def _open_text(file: InputFile, schema: InputSchema, next_files: Sequence[InputFile] | None) -> Source | None:
    """Try the text formats from the most specific to the least."""
    head, options = _read_head_and_separator(file, schema.options)
    if not head.data.strip():
        return None
    head = replace(head, next_files_data=_read_next_files(head, next_files or (), options))
    inferred = schema.inferred
    layout = options.explicit_layout or ("table" if schema.columns is not None else None)
    may_be_baskets = layout in (None, "basket")

    if file.extension == ".arff" or is_arff(head):
        return open_arff(head)
    if file.extension in (".jsonl", ".ndjson", ".json") or (not options.separator and is_json_lines(head)):
        known_list_columns = inferred.lists if next_files is None else None
        return open_json_lines(head, options.named_columns, known_list_columns, layout == "table")
    if layout == "spmf" or (may_be_baskets and _should_read_as_spmf(head, options, inferred)):
        return open_spmf(head, inferred.literal)
    source: Source | None = None
    if may_be_baskets and not options.separator and not inferred.literal:
        source = open_printed_lists(head, options.header)

    if layout is None and (inferred.format == "text" or inferred.layout == "onehot"):
        layout = inferred.layout
    if source is None and layout in (None, "basket") and not options.item:
        source = open_baskets(head, options, inferred, is_layout_known=layout is not None)
    return source or open_columns(head, options, inferred, is_layout_known=layout is not None)


def _read_head_and_separator(file: InputFile, options: ReadOptions) -> tuple[FileHead, ReadOptions]:
    """Read the head of `file`. Excel's `sep=` line is skipped, and becomes the default of `options.separator`."""
    head = read_head(file, options.encoding, options.skip_lines or 0)
    if match := EXCEL_SEPARATOR_LINE.match(head.data):
        head = read_head(file, options.encoding, head.skipped_line_count + 1)
        options = replace(options, separator=options.separator or match[1].decode())
    return head, options


def _read_next_files(head: FileHead, next_files: Sequence[InputFile], options: ReadOptions) -> bytes:
    """Concatenate the heads of `next_files` of the same type, until there is enough text for inference."""
    data = b""
    for file in next_files:
        if len(head.data) + len(data) > HEAD_BYTES / 2:
            break
        if file.extension != head.file.extension or not file.size:
            continue
        with suppress(InputError), convert_decoder_errors(file, options):  # raised again when that file is opened
            next_head, _ = _read_head_and_separator(file.prefetch_head(), options)
            if next_head.newline == head.newline:
                data += next_head.data
    return data


def _should_read_as_spmf(head: FileHead, options: ReadOptions, inferred: InferredFormat) -> bool:
    if options.separator or options.header or any(map(str.isdecimal, options.named_columns)):
        return False
    if inferred.format == "SPMF" and re.fullmatch(rb"(?s)[\d\s]*|.*:.*", head.data):
        return True
    return inferred.separator in (None, " ") and is_spmf(head)


@contextmanager
def convert_decoder_errors(file: InputFile, options: ReadOptions) -> Iterator[None]:
    """Convert the exceptions of decoders to an InputError that names `file`.

    A storage failure, or a file that changed during the read, is reported as that and never as corruption.
    """
    try:
        yield
    except UnicodeError as error:
        file.verify_unchanged()
        raise InputError(f"{file} is not {options.encoding} text ({error}). Give its --encoding.") from None
    except (OSError, pa.ArrowInvalid) as error:
        if getattr(error, "errno", None):
            with file.translate_errors():
                raise
        file.verify_unchanged()
        raise InputError(f"{file} is damaged or cut short ({error}). Fetch or write it again.") from None
