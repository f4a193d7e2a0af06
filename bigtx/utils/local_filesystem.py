"""The local backend of `filesystem.py`. It avoids `os.path.isdir` and the like, which return False on any failure."""

import errno
import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import pyarrow as pa

NOT_FOUND_ERRORS = (FileNotFoundError, NotADirectoryError)
NO_HARD_LINK_ERRNOS = (errno.EPERM, errno.EACCES, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL)
TEMPORARY_NAME = re.compile(r"\.(.+)\.[0-9a-f]{16}")  # of a file that is being written; the group is its final name
OPEN_FILE_PREFIXES = (".nfs", ".fuse_hidden")  # a removed file has such a name until its last reader closes it
CAN_MAP = os.name != "nt"  # Windows can neither remove nor replace a memory-mapped file


def get_path_type(path: str) -> str | None:
    with suppress(*NOT_FOUND_ERRORS):
        return "directory" if stat.S_ISDIR(os.stat(path).st_mode) else "file"
    return None


def list_directory(directory: str) -> list[str]:
    with suppress(*NOT_FOUND_ERRORS):
        return os.listdir(directory)
    return []


def list_file_sizes(directory: str) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for name in list_directory(directory):
        path = f"{directory}/{name}"
        with suppress(*NOT_FOUND_ERRORS):
            status = os.lstat(path)
            if stat.S_ISDIR(status.st_mode):
                sizes |= {f"{name}/{relative_path}": size for relative_path, size in list_file_sizes(path).items()}
            else:
                sizes[name] = status.st_size
    return sizes


def make_directory(path: str, mode: int = 0o777) -> None:
    try:
        os.makedirs(path, mode, exist_ok=True)
    except FileExistsError:
        if get_path_type(path) != "directory":
            raise NotADirectoryError(errno.ENOTDIR, "a file has that name") from None


def read_bytes(path: str, start: int = 0, end: int | None = None) -> bytes:
    with open(path, "rb") as file:
        file.seek(start if start >= 0 else max(0, file.seek(0, os.SEEK_END) + start))
        return file.read(None if end is None else end - start)


def map_file(path: str) -> pa.NativeFile:
    return pa.memory_map(path) if CAN_MAP else pa.OSFile(path)


@contextmanager
def open_atomic_file(path: str, exclusive: bool, durable: bool) -> Iterator[pa.NativeFile]:
    directory, _, name = path.rpartition("/")
    temporary_path = f"{directory}/.{name}.{uuid.uuid4().hex[:16]}"
    try:
        with pa.OSFile(temporary_path, "wb") as file:
            yield file
            if durable:
                os.fsync(file.fileno())
        if exclusive:
            _rename_exclusively(temporary_path, path)
        else:
            os.replace(temporary_path, path)
    finally:
        with suppress(OSError):
            os.unlink(temporary_path)


def _rename_exclusively(temporary_path: str, path: str) -> None:
    """Give a file the name `path`, or raise FileExistsError if another file has or is about to get that name.

    Without hard links, a writer first removes the temporary files of competing writers. Of any two, at least one sees
    the other's file under one of its names. So both may fail, but never both succeed, and a kill leaves no lock.
    """
    try:
        return os.link(temporary_path, path)
    except OSError as error:
        if error.errno not in NO_HARD_LINK_ERRNOS:
            raise
    directory, _, name = path.rpartition("/")
    matches = filter(None, map(TEMPORARY_NAME.fullmatch, list_directory(directory)))
    competing_paths = {f"{directory}/{match[0]}" for match in matches if match[1] == name}
    remove_files(sorted(competing_paths - {temporary_path}))
    if not get_path_type(path):
        with suppress(FileNotFoundError):
            return os.replace(temporary_path, path)
    raise FileExistsError(path)


def sync_to_disk(path: str, recursive: bool) -> None:
    if os.name == "nt":  # Windows can sync neither a directory nor a file that is opened for reading
        return
    if recursive:
        for name in list_directory(path):
            sync_to_disk(f"{path}/{name}", recursive)
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:
        if recursive:
            raise
        return  # a parent directory that may be entered but not read
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot sync a directory
            raise
    finally:
        os.close(descriptor)


def remove_path(path: str) -> None:
    with suppress(*NOT_FOUND_ERRORS):
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            return os.unlink(path)
        for name in list_directory(path):
            if not name.startswith(OPEN_FILE_PREFIXES):
                remove_path(f"{path}/{name}")
        try:
            os.rmdir(path)
        except OSError as error:
            if error.errno != errno.ENOTEMPTY:
                raise
            if not any(name.startswith(OPEN_FILE_PREFIXES) for name in list_directory(path)):
                remove_path(path)  # a task of a stopped run was still writing here


def remove_files(paths: Sequence[str]) -> None:
    for path in paths:
        with suppress(*NOT_FOUND_ERRORS):
            os.unlink(path)


def move_files(sources: Sequence[str], targets: Sequence[str]) -> None:
    for source, target in zip(sources, targets, strict=True):
        make_directory(target.rpartition("/")[0] + "/")
        try:
            os.replace(source, target)
        except FileNotFoundError:
            is_already_moved = not get_path_type(source) and get_path_type(target)  # by a retry or another process
            if not is_already_moved:
                raise
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            with open(source, "rb") as source_file, open_atomic_file(target, exclusive=False, durable=True) as file:
                shutil.copyfileobj(source_file, file)
