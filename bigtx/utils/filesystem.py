"""Files by URL, local or remote. A local path is absolute and has forward slashes, so it is the same on any worker.

A storage failure is retried where that is safe, and then raises StorageError (see `retry.py`).
"""

import json
import os
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import IO, Any, Protocol, cast

import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from bigtx.errors import DamagedError, redact_urls
from bigtx.utils import local_filesystem, remote_filesystem
from bigtx.utils.retry import call_with_retries, retry_on_failure, translate_storage_errors

type ByteRange = tuple[str, int, int]  # URL, start, end

LAST_BYTES_BY_EXTENSION = {"parquet": b"PAR1", "json": b"}", "html": b">"}  # a file that ends otherwise is truncated
MAX_CONCURRENT_REQUESTS = 32


class _Backend(Protocol):
    """The functions that `local_filesystem` and `remote_filesystem` both have."""

    def get_path_type(self, url: str, /) -> str | None: ...
    def list_directory(self, directory: str, /) -> list[str]: ...
    def list_file_sizes(self, directory: str, /) -> dict[str, int]: ...
    def read_bytes(self, url: str, start: int, end: int | None, /) -> bytes: ...
    def remove_path(self, url: str, /) -> None: ...
    def remove_files(self, urls: Sequence[str], /) -> None: ...
    def move_files(self, sources: Sequence[str], targets: Sequence[str], /) -> None: ...


def _get_backend(url: str) -> _Backend:
    if is_local(url):
        return local_filesystem
    return remote_filesystem


def is_local(url: str) -> bool:
    return "://" not in url


def get_filesystem(url: str) -> tuple[Any, str]:
    """Return fsspec's file system for `url`, and the path within it."""
    return (LocalFileSystem(), url) if is_local(url) else remote_filesystem.get_filesystem(url)


def make_absolute(path: str | os.PathLike[str]) -> str:
    url = os.fspath(path).removeprefix("file://")
    return url.rstrip("/") if "://" in url else os.path.abspath(os.path.expanduser(url)).replace(os.path.sep, "/")


def resolve_links(url: str) -> str:
    """Return the canonical path of `url`, with symbolic links resolved."""
    return make_absolute(os.path.realpath(url)) if is_local(url) else url


def generate_token() -> str:
    """Return 16 random hexadecimal digits, for a unique file name."""
    return uuid.uuid4().hex[:16]


@retry_on_failure("read")
def read_bytes(url: str, start: int = 0, end: int | None = None) -> bytes:
    """Return a file's bytes from `start` to `end`. A negative `start` counts from the end."""
    return _get_backend(url).read_bytes(url, start, end)


@retry_on_failure("read")
def read_buffer(url: str, start: int = 0, end: int | None = None) -> pa.Buffer:
    """Like `read_bytes`, as a read-only Arrow buffer. Without `end`, a local file is memory-mapped."""
    if not is_local(url):
        return pa.py_buffer(remote_filesystem.read_bytes(url, start, end))
    with local_filesystem.map_file(url) if end is None else pa.OSFile(url) as file:
        file.seek(start)
        return file.read_buffer(None if end is None else end - start)


def read_buffers(ranges: Sequence[tuple[str, int, int | None]]) -> list[pa.Buffer]:
    """Read byte ranges on one file system. Remote ones are fetched concurrently, since each takes a round trip."""
    if not ranges or is_local(ranges[0][0]):
        return [read_buffer(*byte_range) for byte_range in ranges]
    urls, starts, ends = zip(*ranges, strict=True)
    contents = call_with_retries("read", urls[0], lambda: remote_filesystem.read_ranges(urls, starts, ends))
    return [pa.py_buffer(content) for content in contents]


def read_json(url: str) -> Any:
    return json.loads(read_bytes(url))


def drop_page_cache(url: str, start: int, end: int) -> None:
    """Advise the system that a byte range is not needed again. `start` and `end` of 0 mean the whole file."""
    if is_local(url) and hasattr(os, "posix_fadvise"):
        with suppress(OSError), open(url, "rb") as file:
            os.posix_fadvise(file.fileno(), start, end - start, os.POSIX_FADV_DONTNEED)


@retry_on_failure("write")
def write_bytes(url: str, *parts: Any, exclusive: bool = False, durable: bool = False) -> None:
    """Write the buffers in `parts` atomically as one file. If `durable`, the bytes reach the disk first.

    If `exclusive`, raise FileExistsError rather than replace a file. The content must then be unique, because that is
    how a retried request recognizes its own file.
    """
    try:
        if is_local(url):
            with local_filesystem.open_atomic_file(url, exclusive, durable) as file:
                for part in parts:
                    file.write(part)
        else:
            remote_filesystem.write_bytes(url, b"".join(parts), exclusive)
    except FileExistsError:
        if not is_file(url) or read_bytes(url) != b"".join(parts):
            raise


def write_json(url: str, value: Any, durable: bool = False) -> None:
    write_bytes(url, json.dumps(value, indent=1, allow_nan=False).encode(), durable=durable)


@contextmanager
def open_atomic_file(url: str) -> Iterator[pa.NativeFile]:
    """Yield a stream for a file that appears, complete, when the block ends. A remote file is buffered in memory."""
    if is_local(url):
        with (
            translate_storage_errors("write", url, OSError),
            local_filesystem.open_atomic_file(url, exclusive=False, durable=False) as file,
        ):
            yield file
    else:
        sink = pa.BufferOutputStream()
        yield sink
        write_bytes(url, sink.getvalue())


@contextmanager
def open_output_stream(url: str) -> Iterator[IO[bytes]]:
    """Yield a stream for a scratch file that is too large to buffer in memory. The write is not atomic."""
    fsspec_filesystem, path = get_filesystem(url)
    error_type = OSError if is_local(url) else Exception
    with translate_storage_errors("write", url, error_type), fsspec_filesystem.open(path, "wb") as file:
        yield cast(IO[bytes], file)


def sync_to_disk(url: str, recursive: bool = True) -> None:
    """Wait until a local file or directory would survive a power failure. Object storage promises that on each write.

    A failure is not retried, since a second fsync would report success.
    """
    if is_local(url):
        with translate_storage_errors("write", url):
            local_filesystem.sync_to_disk(url, recursive)


def make_damaged_file_error(url: str, problem: str) -> DamagedError:
    return DamagedError(
        f"{redact_urls(url)} {problem}, so the store or result that it belongs to is damaged. Restore the file, or run "
        "the command that made it again with `--force`."
    )


def find_damaged_file(directory: str, names: Sequence[str]) -> str | None:
    """Describe the first of `names` in `directory` that is missing or truncated. Only their last bytes are read."""

    def describe_damage(name: str) -> str | None:
        try:
            tail = read_bytes(f"{directory}/{name}", -64).rstrip()
        except FileNotFoundError:
            return f"{name} is missing"
        expected_tail = LAST_BYTES_BY_EXTENSION.get(name.rpartition(".")[2], b"")
        return None if tail.endswith(expected_tail) else f"{name} is cut short"

    if is_local(directory):
        return next(filter(None, map(describe_damage, names)), None)
    with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
        return next(filter(None, pool.map(describe_damage, names)), None)


@retry_on_failure("list")
def list_directory(directory: str) -> list[str]:
    """Return the sorted names in `directory`, uncached. An absent directory is empty."""
    return sorted(_get_backend(directory).list_directory(directory))


@retry_on_failure("list")
def list_file_sizes(directory: str) -> dict[str, int]:
    """Return the size of each file at any depth below `directory`, by its relative path."""
    return dict(sorted(_get_backend(directory).list_file_sizes(directory).items()))


def list_files(directory: str) -> list[str]:
    """Return the relative path of each file at any depth below `directory`."""
    return list(list_file_sizes(directory))


@retry_on_failure("look up")
def is_file(url: str) -> bool:
    return _get_backend(url).get_path_type(url) == "file"


@retry_on_failure("look up")
def is_directory(url: str) -> bool:
    return _get_backend(url).get_path_type(url) == "directory"


@retry_on_failure("create")
def make_directory(url: str, private: bool = False) -> str:
    """Create a directory and return `url`. Only drivers call this, so a task that outlives its run recreates none."""
    if is_local(url):
        local_filesystem.make_directory(url, 0o700 if private else 0o777)
    return url


@retry_on_failure("remove")
def remove_path(url: str) -> None:
    """Remove a file, or a directory with its contents, if it exists."""
    _get_backend(url).remove_path(url)


def remove_files(urls: Sequence[str]) -> None:
    """Remove files of one file system. S3 takes a thousand in one request, but may then silently keep some."""
    if urls:
        call_with_retries("remove", urls[0], lambda: _get_backend(urls[0]).remove_files(urls))


def remove_if_empty(url: str) -> None:
    if is_local(url):
        with suppress(OSError):
            os.rmdir(url)


def move_files(source_directory: str, target_directory: str, names: Sequence[str]) -> None:
    """Move each of `names` atomically, replacing any file of that name.

    Object storage copies them on the server instead, so the caller removes `source_directory` afterwards.
    """
    if names:
        sources = [f"{source_directory}/{name}" for name in names]
        targets = [f"{target_directory}/{name}" for name in names]
        call_with_retries("write", target_directory, lambda: _get_backend(sources[0]).move_files(sources, targets))


def publish_file(source: str, target: str) -> None:
    """Move a scratch file durably: after a power failure, `target` is either complete or the previous file."""
    sync_to_disk(source)
    call_with_retries("write", target, lambda: _get_backend(source).move_files([source], [target]))
    sync_to_disk(target.rpartition("/")[0] + "/", recursive=False)
