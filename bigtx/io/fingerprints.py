"""Content hashes of files and frames, by which an append recognizes data that a store already has.

The hashes are saved in manifests, so their definitions are part of the store format. `sample_hash` and `content_hash`
are of a file's stored bytes. `prefix_hash` is of the start of its decompressed content, so it survives both growth and
compression.
"""

import hashlib
import json
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa

from bigtx.execution.executor import Executor
from bigtx.io.file import REQUEST_BYTES, InputFile
from bigtx.io.rows import is_list
from bigtx.utils import filesystem
from bigtx.utils.arrays import TEXT, combine_chunks, flatten_lists, to_numpy
from bigtx.utils.hashing import hash_strings, mix_hashes
from bigtx.utils.jit import Array
from bigtx.utils.parquet import read_parquet
from bigtx.utils.serialization import Json

HASH_KEYS = ("sample_hash", "content_hash")
PREFIX_KEYS = ("prefix_hash", "prefix_size", "content_size")
SAMPLE_BLOCK_BYTES = 2**16  # `sample_hash` covers one block each at the start, the middle and the end of a file
COMPRESSED_PREFIX_BYTES = 2**20  # longer than any header, since no other hash confirms a match with a compressed file
FULL_HASH_BUDGET_BYTES = 2**27  # per batch; SHA-256 takes about 0.1 s for this, and would add 20% to a large ingest
FRAME_BYTES_PER_TASK = 2**23
# A file that raises one of these matches nothing, so the reader opens it and reports the error.
DECODING_ERRORS = (OSError, EOFError, pa.ArrowInvalid)


class HashRequest(NamedTuple):
    file: InputFile
    full: bool  # compute `content_hash` even if the samples do not cover the file
    content_size: int | None = None  # if set, hash this many bytes of the decompressed content as if they were a file


class PrefixHashes(NamedTuple):
    hashes: dict[int, str]  # by the size of the prefix
    content_size: int | None  # None if the content is longer than the longest prefix


def build_file_records(executor: Executor, input_files: Sequence[InputFile]) -> list[Json]:
    """Return the input record of each file. The smallest local ones get a full hash, up to FULL_HASH_BUDGET_BYTES."""
    remaining_bytes = FULL_HASH_BUDGET_BYTES
    fully_hashed_urls = set()
    for file in sorted(input_files, key=lambda file: file.size):
        if filesystem.is_local(file.url) and file.size <= remaining_bytes:
            remaining_bytes -= file.size
            fully_hashed_urls.add(file.url)
    requests = [HashRequest(file, file.url in fully_hashed_urls) for file in input_files]
    return _map_requests(executor, _build_file_record, requests)


def compute_file_hashes(executor: Executor, requests: Sequence[HashRequest]) -> list[Json]:
    """Return `sample_hash`, and `content_hash` where all bytes were read, for each request.

    With `content_size`, the result also has `is_longer`, or is empty if the content is shorter.
    """
    return _map_requests(executor, _hash_file, requests)


def compute_prefix_hashes(executor: Executor, input_files: Sequence[InputFile], sizes: list[int]) -> list[PrefixHashes]:
    """Hash the prefixes of each file's content that have the ascending `sizes`."""
    requests = [HashRequest(file, False) for file in input_files]
    return _map_requests(executor, partial(_hash_prefixes, sizes=sizes), requests)


def measure_content_size(file: InputFile) -> int | None:
    """Return the exact decompressed size, or None if the file cannot be decoded."""
    try:
        with file.open() as stream:
            return sum(map(len, iter(partial(stream.read, REQUEST_BYTES), b"")))
    except DECODING_ERRORS:
        return None


def _map_requests[T](
    executor: Executor, function: Callable[[HashRequest], T], requests: Sequence[HashRequest]
) -> list[T]:
    groups = map(list, batched(requests, len(requests) // executor.thread_count + 1, strict=False))
    return [
        result for group in executor.gather(executor.map(_run_requests, groups, function=function)) for result in group
    ]


def _run_requests[T](requests: list[HashRequest], function: Callable[[HashRequest], T]) -> list[T]:
    if all(filesystem.is_local(request.file.url) for request in requests):
        return list(map(function, requests))
    with ThreadPoolExecutor(filesystem.MAX_CONCURRENT_REQUESTS) as pool:
        return list(pool.map(function, requests))


def _build_file_record(request: HashRequest) -> Json:
    file = request.file
    record = file.to_json() | _hash_file(request)
    max_size = COMPRESSED_PREFIX_BYTES if file.compression else SAMPLE_BLOCK_BYTES
    content = _read_prefix(file, max_size + 1) if file.supports_ranges else b""
    if content:
        digest = _create_digest(file)
        digest.update(content[:max_size])
        record |= {"prefix_hash": _format_digest(digest), "prefix_size": min(len(content), max_size)}
        if len(content) <= max_size:
            record["content_size"] = len(content)
    return record


def _hash_prefixes(request: HashRequest, sizes: list[int]) -> PrefixHashes:
    content = _read_prefix(request.file, sizes[-1] + 1)
    digest = _create_digest(request.file)
    hashes = {}
    for start, size in zip([0, *sizes], sizes, strict=False):
        if size <= len(content):
            digest.update(content[start:size])
            hashes[size] = _format_digest(digest)
    return PrefixHashes(hashes, len(content) if len(content) <= sizes[-1] else None)


def _read_prefix(file: InputFile, size: int) -> bytes:
    try:
        with file.open() as stream:
            return bytes(stream.read(size))
    except DECODING_ERRORS:
        return b""


def _hash_file(request: HashRequest) -> Json:
    """Return no hashes for an empty file, or for one on a server without range requests."""
    file, full, content_size = request
    if not file.size or not file.supports_ranges:
        return {}
    if content_size is None:
        return _hash_content(file, file.open_raw, file.size, full)[0]
    try:
        hashes, is_longer = _hash_content(file, partial(file.open, request_bytes=REQUEST_BYTES), content_size, full)
    except DECODING_ERRORS:
        return {}
    return hashes | {"is_longer": is_longer}


def _hash_content(file: InputFile, open_stream: Callable[[], IO[bytes]], size: int, full: bool) -> tuple[Json, bool]:
    """Return the hashes of the first `size` bytes of a stream, and whether more bytes follow."""
    digest = _create_digest(file, size)
    is_small = size <= 3 * SAMPLE_BLOCK_BYTES
    block_size = size if is_small else SAMPLE_BLOCK_BYTES
    offsets = [0] if is_small else [0, size // 2 - block_size // 2, size - block_size]
    with open_stream() as stream:
        position = 0
        for offset in offsets:
            _skip_bytes(stream, offset - position)
            digest.update(b"".join(_read_blocks(stream, block_size)))
            position = offset + block_size
        is_longer = bool(stream.read(1))
    hashes = {"sample_hash": _format_digest(digest)}
    if full and not is_small:
        with open_stream() as stream:
            for block in _read_blocks(stream, size):
                digest.update(block)
    if full or is_small:
        hashes["content_hash"] = _format_digest(digest)
    return hashes, is_longer


def _skip_bytes(stream: IO[bytes], size: int) -> None:
    if stream.seekable():
        stream.seek(size, os.SEEK_CUR)
    else:  # a decompressing stream
        for _ in _read_blocks(stream, size):
            pass


def _read_blocks(stream: IO[bytes], size: int) -> Iterator[bytes]:
    """Yield the next `size` bytes, or raise EOFError if the stream has fewer."""
    while size:
        block = stream.read(min(REQUEST_BYTES, size))
        if not block:
            raise EOFError
        size -= len(block)
        yield block


def _create_digest(file: InputFile, size: int | None = None) -> hashlib._Hash:
    # Hive partition values are columns of every row, so equal bytes in another partition are other data.
    return hashlib.sha256(json.dumps([size, file.partition_values], sort_keys=True).encode())


def _format_digest(digest: hashlib._Hash) -> str:
    return digest.hexdigest()[:32]


def compute_frame_hash(executor: Executor, parquet_files: Sequence[InputFile]) -> Json:
    """Return the `content_hash` of the multiset of rows in these files.

    It does not depend on the order of rows or columns, on the partitioning, or on the width of a type.
    """
    futures = []
    for file in parquet_files:
        task_count = file.size // FRAME_BYTES_PER_TASK + 1
        futures += executor.map(_sum_row_hashes, range(task_count), task_count=task_count, url=file.url)
    totals = np.sum(executor.gather(futures), axis=0, dtype=np.uint64)
    return {"content_hash": "".join(f"{total:016x}" for total in totals.tolist())}


def _sum_row_hashes(task_index: int, task_count: int, url: str) -> Array:
    """Return two independent sums, modulo 2**64, over every `task_count`-th row group."""
    table = read_parquet(url, groups=partial(_select_row_groups, task_index, task_count))
    row_hashes = _hash_rows(table.column_names, list(map(combine_chunks, table.columns)), len(table))
    return np.array([mix_hashes(row_hashes, salt).sum() for salt in (0, 1)], np.uint64)


def _select_row_groups(task_index: int, task_count: int, row_group_count: int) -> range:
    return range(task_index, row_group_count, task_count)


def _hash_rows(names: list[str], columns: list[pa.Array], row_count: int) -> Array:
    # Parallel lists, such as items and utilities, pair by position. A single list may come from an unordered set.
    ordered_lists = sum(is_list(column.type) for column in columns) > 1
    row_hashes = np.zeros(row_count, np.uint64)
    for name, column in zip(names, columns, strict=True):
        row_hashes += mix_hashes(_hash_values(column, ordered_lists), zlib.crc32(name.encode()))
    return row_hashes


def _hash_values(column: pa.Array, ordered_lists: bool) -> Array:
    """Return a uint64 for each value, and 0 for null."""
    data_type = column.type
    if column.null_count == len(column):
        return np.zeros(len(column), np.uint64)
    if pa.types.is_dictionary(data_type):
        hashes = _hash_values(column.dictionary, ordered_lists)[to_numpy(column.indices.fill_null(0))]
    elif is_list(data_type):
        hashes = _hash_lists(column, ordered_lists)
    elif pa.types.is_struct(data_type):
        hashes = _hash_rows([field.name for field in data_type], column.flatten(), len(column))
    elif pa.types.is_integer(data_type) or pa.types.is_floating(data_type):
        hashes = _hash_numbers(column)
    elif pa.types.is_temporal(data_type):
        hashes = _hash_numbers(column.view(pa.int64() if data_type.bit_width == 64 else pa.int32()))
    elif data_type in (pa.string(), TEXT, pa.bool_()) or pa.types.is_decimal(data_type):
        hashes = hash_strings(column)
    else:
        hashes = hash_strings(pa.array(map(repr, column.to_pylist()), TEXT))
    return np.where(to_numpy(column.is_valid()), hashes, np.uint64(0)) if column.null_count else hashes


def _hash_numbers(column: pa.Array) -> Array:
    """Hash 30 and 30.0 alike, since one missing value turns a pandas integer column into floats."""
    values = to_numpy(column.fill_null(0))
    floats = values.astype(np.float64)
    bits = floats.view(np.uint64)
    if values.dtype.kind in "iu":
        bits = np.where(np.abs(floats) < 2**53, bits, mix_hashes(values.astype(np.uint64), 1))
    return mix_hashes(bits, 0)


def _hash_lists(column: pa.Array, ordered: bool) -> Array:
    offsets, values = flatten_lists(column)
    hashes = _hash_values(values, ordered)
    if ordered:
        hashes += (np.arange(len(values)) - np.repeat(offsets[:-1], np.diff(offsets))).astype(np.uint64)
    prefix_sums = np.zeros(len(values) + 1, np.uint64)
    np.cumsum(mix_hashes(hashes, 2), out=prefix_sums[1:])
    return mix_hashes(np.diff(prefix_sums[offsets]), 3)
