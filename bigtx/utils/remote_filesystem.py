"""The fsspec backend of `filesystem.py`. It avoids `isfile` and the like, which return False on any failure."""

import errno
import glob
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, cast

from fsspec.core import strip_protocol, url_to_fs
lazy from fsspec.asyn import sync

from bigtx.errors import InputError, redact_urls

AZURE_PROTOCOLS = ("abfs://", "abfss://", "az://")
COPY_POLL_SECONDS = 0.2


def get_filesystem(url: str) -> tuple[Any, str]:
    try:
        filesystem, path = url_to_fs(url)
    except ImportError as error:
        advice = "Install bigtx with its s3 extra." if url.startswith("s3") else str(error)
        raise InputError(f"Cannot open {redact_urls(url)}. {advice}") from None
    except ValueError as error:
        raise InputError(f"Cannot open {redact_urls(url)}: {error}.") from None
    return filesystem, path


def _get_uncached_filesystem(url: str) -> tuple[Any, str]:
    """Like `get_filesystem`, with its cache of listings cleared."""
    filesystem, path = get_filesystem(url)
    filesystem.invalidate_cache()
    return filesystem, path.rstrip("/")


def _strip_protocols(urls: Sequence[str]) -> list[str]:
    return [strip_protocol(url) for url in urls]


def is_object_store(filesystem: Any) -> bool:
    """Return whether an fsspec file system has arbitrary keys instead of directories."""
    return bool(filesystem.async_impl) and "http" not in filesystem.protocol


def get_info(filesystem: Any, path: str) -> dict[str, Any]:
    """Like fsspec's `info`, but an empty object with other objects below its key is a directory marker."""
    info: dict[str, Any] = filesystem.info(path)
    is_empty_object = is_object_store(filesystem) and info["type"] == "file" and not info["size"]
    if is_empty_object and any(name.startswith(f"{path}/") for name in filesystem.ls(path, detail=False)):
        return info | {"type": "directory"}
    return info


def get_path_type(url: str) -> str | None:
    with suppress(FileNotFoundError):
        return str(get_info(*_get_uncached_filesystem(url))["type"])
    return None


def list_directory(directory: str) -> list[str]:
    filesystem, path = _get_uncached_filesystem(directory)
    with suppress(FileNotFoundError, NotADirectoryError):
        entries = {entry.rstrip("/") for entry in filesystem.ls(path, detail=False)}
        return [entry.rpartition("/")[2] for entry in entries if entry != path]
    return []


def list_file_sizes(directory: str) -> dict[str, int]:
    filesystem, path = _get_uncached_filesystem(directory)
    sizes = _find_files(filesystem, path)
    return {name.removeprefix(f"{path}/"): size for name, size in sizes.items() if name.startswith(f"{path}/")}


def _find_files(filesystem: Any, path: str) -> dict[str, int]:
    """Return the size of each file at or below `path`. Only object stores have a `find` that raises on a failure."""
    if filesystem.async_impl:
        infos = filesystem.find(path, detail=True)  # adlfs returns a list if `path` is a file
        return {name: 0 if isinstance(infos, list) else infos[name]["size"] for name in infos if name[-1] != "/"}
    sizes: dict[str, int] = {}
    with suppress(FileNotFoundError):
        for info in filesystem.ls(path, detail=True):
            if info["type"] != "directory":
                sizes[info["name"]] = info["size"]
            elif info["name"].rstrip("/") != path:
                sizes |= _find_files(filesystem, info["name"].rstrip("/"))
    return sizes


def read_bytes(url: str, start: int = 0, end: int | None = None) -> bytes:
    filesystem, path = get_filesystem(url)
    if start < 0 and url.startswith("s3"):  # a suffix range saves the request for the size, but fails on an empty file
        with suppress(OSError):
            return cast(bytes, filesystem.cat_file(path, start=start))
    if start < 0:  # adlfs, for one, has no suffix ranges
        start = max(0, _get_uncached_filesystem(url)[0].size(path) + start)
    return cast(bytes, filesystem.cat_file(path, start=start if start or end else None, end=end))


def read_ranges(urls: Sequence[str], starts: Sequence[int], ends: Sequence[int | None]) -> list[bytes]:
    filesystem, _ = get_filesystem(urls[0])
    contents = filesystem.cat_ranges(_strip_protocols(urls), list(starts), list(ends), on_error="return")
    for content in contents:
        if isinstance(content, BaseException):
            raise content
    return cast(list[bytes], contents)


def write_bytes(url: str, content: bytes, exclusive: bool) -> None:
    filesystem, path = get_filesystem(url)
    try:
        filesystem.pipe_file(path, content, mode="create" if exclusive else "overwrite")
    except OSError as error:  # servers report a failed precondition in several ways, and s3fs knows only one
        if exclusive and get_path_type(url):
            raise FileExistsError(url) from error
        raise


def remove_path(url: str) -> None:
    filesystem, path = _get_uncached_filesystem(url)
    paths = list(_find_files(filesystem, path))
    _remove_objects(filesystem, paths)
    if paths not in ([], [path]) and list_file_sizes(url):  # S3 reports success for a batch of which it has kept some
        raise OSError(errno.EIO, "some of its files are still there")


def remove_files(urls: Sequence[str]) -> None:
    _remove_objects(get_filesystem(urls[0])[0], _strip_protocols(urls))


def _remove_objects(filesystem: Any, paths: list[str]) -> None:
    single_paths = [path for path in paths if len(paths) == 1 or glob.has_magic(path)]  # `rm` expands patterns
    for path in single_paths:
        with suppress(FileNotFoundError):
            filesystem.rm_file(path)
    if batch_paths := sorted(set(paths) - set(single_paths)):
        with suppress(FileNotFoundError):
            filesystem.rm(batch_paths)


def move_files(sources: Sequence[str], targets: Sequence[str]) -> None:
    filesystem, _ = _get_uncached_filesystem(sources[0])
    target_paths = _strip_protocols(targets)
    filesystem.copy(_strip_protocols(sources), target_paths, on_error="raise")
    if sources[0].startswith(AZURE_PROTOCOLS):
        for path in target_paths:
            _wait_for_azure_copy(filesystem, path)


def _wait_for_azure_copy(filesystem: Any, path: str) -> None:
    """adlfs only starts a copy, which fails if its source is removed before it has ended."""
    blob = filesystem.service_client.get_blob_client(*filesystem.split_path(path)[:2])
    while (copy := sync(filesystem.loop, blob.get_blob_properties).copy).status == "pending":
        time.sleep(COPY_POLL_SECONDS)
    if copy.status in ("failed", "aborted"):
        raise OSError(errno.EIO, f"its copy {copy.status} ({copy.status_description})")
