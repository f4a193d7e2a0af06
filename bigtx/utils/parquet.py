"""Reads and writes bigtx's own Parquet files, always with page checksums."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from bigtx.utils import filesystem
from bigtx.utils.local_filesystem import map_file
from bigtx.utils.retry import retry_on_failure

TAIL_BYTES = 2**18  # one request for this much of a remote file gets its footer, or all of a small file

type RowGroupSelector = Callable[[int], range]  # from the number of row groups to those to read

# Arrow writes page checksums only on request, so every Parquet file is written through one of these.
encode_parquet = partial(pq.write_table, write_page_checksum=True)
open_parquet_writer = partial(pq.ParquetWriter, write_page_checksum=True)


def write_parquet(url: str, table: pa.Table, compression: str = "snappy", row_group_size: int | None = None) -> None:
    """Write `table` atomically."""
    sink = pa.BufferOutputStream()
    encode_parquet(
        table,
        sink,
        row_group_size,
        use_dictionary=["by.list.element"],  # the only column with few distinct values
        write_statistics=False,
        compression=compression,
    )
    filesystem.write_bytes(url, sink.getvalue())


@retry_on_failure("read")
def read_parquet(url: str, columns: list[str] | None = None, groups: RowGroupSelector = range) -> pa.Table:
    """Read `columns` of the row groups that `groups` selects. Raise DamagedError for a missing or corrupt file."""
    with _report_damage(url):
        file = map_file(url) if filesystem.is_local(url) else pa.BufferReader(_fetch_columns(url, columns, groups))
        with file:
            return decode_parquet(url, file, columns, groups)


def decode_parquet(
    url: str, file: pa.NativeFile, columns: list[str] | None = None, groups: RowGroupSelector = range
) -> pa.Table:
    """Like `read_parquet`, from an open `file`. `url` names the file in errors."""
    with _report_damage(url):
        reader = pq.ParquetFile(file, pre_buffer=False, page_checksum_verification=True)
        return reader.read_row_groups(groups(reader.num_row_groups), columns, use_threads=False)


@contextmanager
def _report_damage(url: str) -> Iterator[None]:
    """Raise DamagedError for a missing or undecodable file. Storage errors, which have an errno, pass through."""
    try:
        yield
    except FileNotFoundError:
        raise filesystem.make_damaged_file_error(url, "is missing") from None
    except (OSError, pa.ArrowInvalid) as error:
        if getattr(error, "errno", None):
            raise
        raise filesystem.make_damaged_file_error(url, "is cut short or corrupt") from error


def _fetch_columns(url: str, columns: list[str] | None, groups: RowGroupSelector) -> bytes | bytearray:
    """Return a remote file with only its footer and the selected column chunks filled in, in two round trips."""
    tail = filesystem.read_bytes(url, -TAIL_BYTES)
    if len(tail) != TAIL_BYTES:  # the whole file
        return tail
    footer_size = int.from_bytes(tail[-8:-4], "little") + 8
    if footer_size > len(tail):
        tail = filesystem.read_bytes(url, -footer_size)
    metadata = pq.read_metadata(pa.BufferReader(tail))
    selected_groups = groups(metadata.num_row_groups)
    data_size = 0
    ranges: list[filesystem.ByteRange] = []
    for group in range(metadata.num_row_groups):
        for chunk in map(metadata.row_group(group).column, range(metadata.num_columns)):
            start = chunk.dictionary_page_offset or chunk.data_page_offset
            end = start + chunk.total_compressed_size
            data_size = max(data_size, end)
            is_selected = columns is None or any(f"{chunk.path_in_schema}.".startswith(f"{name}.") for name in columns)
            if is_selected and group in selected_groups:
                if ranges and start - ranges[-1][2] < TAIL_BYTES:  # a small gap costs less than another request
                    start = ranges.pop()[1]
                ranges.append((url, start, end))
    content = bytearray(data_size + footer_size)
    content[data_size:] = tail[-footer_size:]
    for (_, start, end), buffer in zip(ranges, filesystem.read_buffers(ranges), strict=True):
        content[start:end] = memoryview(buffer)
    return content
