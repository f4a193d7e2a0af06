"""One input file: its identity, and a stream of its bytes that fails if the file changes during the read."""

import hashlib
import io
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import IO, Any, Self, cast, override
from urllib.parse import unquote

import pyarrow as pa

from bigtx.errors import InputError, StorageError, redact_urls
from bigtx.utils import filesystem
from bigtx.utils.retry import call_with_retries, retry_on_failure, translate_storage_errors

COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd"}
START_BYTES = 2**17  # fetched once during planning, and used for all inference
END_BYTES = 2**12
RATIO_SAMPLE_BYTES = 2**19  # decompressed to estimate the ratio; Arrow's decoders read an eighth of this at a time
REQUEST_BYTES = 2**22  # large enough to amortize a round trip
VERSION_KEYS = ("ETag", "etag", "mtime", "LastModified", "last_modified", "Last-Modified", "updated", "created")
PROTOCOL_ALIASES = {"s3a": "s3", "gcs": "gs", "abfss": "abfs", "az": "abfs"}
# The query parameters with which S3, Google and Azure sign a URL. They differ between URLs of the same file.
SIGNATURE_PARAMETER = re.compile(r"(?i)(x-amz-|x-goog-)?signature=|sig=")
SIGNING_PARAMETER = re.compile(
    r"(?i)x-amz-|x-goog-|(signature|expires|awsaccesskeyid|googleaccessid|sig|s[etvpri]|spr|sk\w+)="
)


@dataclass(frozen=True)
class InputFile:
    """A file as it was when it was listed."""

    url: str  # empty for data in memory
    size: int
    stamp: str  # the ETag or the modification time
    directories: tuple[str, ...] = ()  # the directories between the given path, up to any wildcard, and the file
    name: str = ""  # replaces `url` in messages
    supports_ranges: bool = True  # false on an HTTP server without range requests
    # `prefetch_head` sets the rest.
    head: bytes = field(default=b"", repr=False)
    checksum: int | None = None  # of the first START_BYTES and the last END_BYTES
    ends_mid_line: bool = False

    def __str__(self) -> str:
        return self.name or (self.url if filesystem.is_local(self.url) else redact_urls(self.url))

    @cached_property
    def compression(self) -> str | None:
        return COMPRESSIONS.get(os.path.splitext(str(self).lower())[1])

    @cached_property
    def extension(self) -> str:
        stem, extension = os.path.splitext(str(self).lower())
        return os.path.splitext(stem)[1] if self.compression else extension

    @cached_property
    def identity(self) -> str:
        """The canonical URL: links and protocol aliases are resolved, and credentials removed or hashed."""
        if filesystem.is_local(self.url):
            return os.path.realpath(self.url)
        redacted_url = redact_urls(self.url)
        has_query = redacted_url.count("?") < self.url.count("?")
        parameters = self.url.partition("?")[2].split("&") if has_query else []
        if any(map(SIGNATURE_PARAMETER.match, parameters)):
            parameters = [parameter for parameter in parameters if not SIGNING_PARAMETER.match(parameter)]
        identity = normalize_protocol(redacted_url)
        if parameters:
            identity += f"#{hashlib.sha256('&'.join(parameters).encode()).hexdigest()[:16]}"
        return identity

    @property
    def partition_values(self) -> dict[str, str | None]:
        """The Hive partition values, from the `key=value` directories."""
        pairs = (map(unquote, directory.split("=", 1)) for directory in self.directories if "=" in directory)
        return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}

    def to_json(self) -> dict[str, Any]:
        return {"path": str(self), "size": self.size, "stamp": self.stamp, "identity": self.identity}

    def prefetch_head(self) -> Self:
        """Return a copy with `head`, and with the `checksum` that distinguishes an append from a log rotation."""
        with _SnapshotStream(replace(self, head=b"")) as stream:
            head = stream.read(START_BYTES)
            stream.seek(max(len(head), self.size - END_BYTES))
            tail = stream.read(END_BYTES if self.supports_ranges else 0)
        ends_mid_line = (tail or head)[-1:] not in b"\r\n"
        return replace(self, head=head, checksum=zlib.crc32(head + tail), ends_mid_line=ends_mid_line)

    def verify_unchanged(self) -> int:
        """Return the current size. Raise InputError unless the file is unchanged or was only appended to."""
        if not self.url:
            return self.size
        with self.translate_errors():
            size, stamp = _fetch_size_and_stamp(self.url)
        if size == self.size and stamp == self.stamp.partition(" #")[0]:
            return size
        if size <= self.size or self.checksum not in (None, self.prefetch_head().checksum):
            raise self.make_changed_error()
        return size

    def extend_to_line_end(self) -> Self:
        """Return a copy whose `size` includes the rest of a line that was being written when the file was listed."""
        if not self.ends_mid_line:
            return self
        size = self.verify_unchanged()
        if size == self.size:
            return self
        with replace(self, size=size).open(start=self.size) as stream:
            line_rest = re.split(rb"[\r\n]", stream.read(REQUEST_BYTES), maxsplit=1)[0]
        return replace(self, size=self.size + len(line_rest))

    def make_changed_error(self) -> InputError:
        return InputError(
            f"{self} was cut short, replaced or removed while it was being read. Run the command again once nothing "
            "writes to it, and include any file that it was rotated to."
        )

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Like `translate_input_errors`, but a missing file is reported as changed."""
        try:
            with translate_input_errors(str(self)):
                yield
        except FileNotFoundError:
            raise self.make_changed_error() from None

    def open_raw(self) -> IO[bytes]:
        """Open the stored bytes, without decompression or read-ahead."""
        return cast(IO[bytes], _SnapshotStream(self))

    def open(self, encoding: str = "utf-8", start: int = 0, request_bytes: int = START_BYTES) -> Any:
        """Open the decompressed content as a UTF-8 stream. Only an uncompressed UTF-8 file supports `start`.

        Decoders make small reads, so their input is buffered in requests of `request` bytes.
        """
        stream = _SnapshotStream(self)
        stream.seek(start)
        if not self.compression and encoding == "utf-8":
            return stream
        return pa.transcoding_input_stream(self._decompress_stream(stream, request_bytes)[0], encoding, "utf-8")

    def estimate_content_size(self) -> int:
        """Return the decompressed size. For a large compressed file, it is extrapolated from the start."""
        if not self.compression:
            return self.size
        content, compressed = self._decompress_stream(_SnapshotStream(self), START_BYTES)
        content_size = 0
        with content:
            while block_size := content.read_buffer(2**20).size:
                content_size += block_size
                if self.size > compressed.tell() >= RATIO_SAMPLE_BYTES:
                    return int(self.size * content_size // compressed.tell())
        return content_size

    def _decompress_stream(self, stream: _SnapshotStream, request_bytes: int) -> tuple[pa.NativeFile, IO[bytes]]:
        """Return the decompressed stream, and the buffered stream that it reads from."""
        buffered = io.BufferedReader(stream, min(self.size + 1, max(START_BYTES, request_bytes)))
        content = pa.PythonFile(buffered, "r")
        if self.compression:
            content = pa.CompressedInputStream(content, self.compression)
        return content, buffered


class _SnapshotStream(io.RawIOBase):
    """The first `file.size` bytes of a file. A short read means that the file has changed, and is an error."""

    def __init__(self, file: InputFile) -> None:
        self.file = file
        self.position = 0
        self.handle: Any = None

    @override
    def readable(self) -> bool:
        return True

    @override
    def seekable(self) -> bool:
        return True

    @override
    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self.position, os.SEEK_END: self.file.size}[whence]
        return self.position

    @override
    def readinto(self, buffer: Any) -> int:
        # `read` resizes `buffer` afterwards, which fails while any view of it exists. Dask's profiler keeps frames and
        # their variables alive, so every view is released explicitly.
        with memoryview(buffer) as typed_view, typed_view.cast("B") as view:
            byte_count = min(len(view), max(0, self.file.size - self.position))
            cached_bytes = self.file.head[self.position : self.position + byte_count]
            filled_count = len(cached_bytes)
            view[:filled_count] = cached_bytes
            while filled_count < byte_count:
                with self.file.translate_errors(), view[filled_count:byte_count] as unfilled_view:
                    fetch = partial(self._fetch_range, self.position + filled_count, unfilled_view)
                    fetched_count = call_with_retries("read", self.file.url, fetch)
                if not fetched_count:
                    raise self.file.make_changed_error()
                filled_count += fetched_count
        self.position += filled_count
        return filled_count

    def _fetch_range(self, start: int, view: memoryview) -> int:
        """Read into `view`. Return the number of bytes, or 0 if the server sent more than the range."""
        if filesystem.is_local(self.file.url):
            self.handle = self.handle or io.FileIO(self.file.url)
            self.handle.seek(start)
            return int(self.handle.readinto(view))
        try:
            if self.file.supports_ranges:
                data = filesystem.read_bytes(self.file.url, start, start + len(view))
            else:
                data = self._read_sequentially(start, len(view))
        except Exception:
            self.handle = None
            self.file.verify_unchanged()  # a range past the end of a truncated object fails with a misleading error
            raise
        if len(data) > len(view):
            return 0
        view[: len(data)] = data
        return len(data)

    def _read_sequentially(self, start: int, byte_count: int) -> bytes:
        """Read from a server without range requests, by discarding the bytes before `start`."""
        if self.handle is None or self.handle.tell() > start:
            fsspec_filesystem, path = filesystem.get_filesystem(self.file.url)
            self.handle = fsspec_filesystem.open(path, "rb", block_size=0, size=self.file.size)
        while self.handle.tell() < start:
            if not self.handle.read(min(start - self.handle.tell(), REQUEST_BYTES)):
                break
        return bytes(self.handle.read(byte_count))

    @override
    def close(self) -> None:
        if self.handle:
            self.handle.close()
        super().close()


@contextmanager
def translate_input_errors(url: str) -> Iterator[None]:
    """Like `translate_storage_errors`, but a denied permission is an InputError."""
    try:
        with translate_storage_errors("read", url):
            try:
                yield
            except NotADirectoryError:
                raise FileNotFoundError(url) from None
    except StorageError as error:
        if isinstance(error.__cause__, PermissionError):
            raise InputError(error.args[0]) from None
        raise


def normalize_protocol(url: str) -> str:
    """Return `url` with one name for all aliases of its protocol, such as s3:// for s3a://."""
    protocol, separator, path = url.partition("://")
    return PROTOCOL_ALIASES.get(protocol, protocol) + separator + path


def get_version_stamp(info: dict[str, Any]) -> str:
    """Return the ETag or the modification time from fsspec's `info`, or "" if it has neither."""
    return next((str(info[key]).strip('"') for key in VERSION_KEYS if info.get(key)), "")


@retry_on_failure("read")
def _fetch_size_and_stamp(url: str) -> tuple[int, str]:
    if filesystem.is_local(url):
        status = os.stat(url)
        return status.st_size, get_version_stamp({"mtime": status.st_mtime, "created": status.st_ctime})
    fsspec_filesystem, path = filesystem.get_filesystem(url)
    fsspec_filesystem.invalidate_cache()
    info = fsspec_filesystem.info(path)
    return info["size"] or 0, get_version_stamp(info)
