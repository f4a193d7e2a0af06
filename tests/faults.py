"""Fault injection for the local file system, and for an in-memory object store at `objects://`."""

import builtins
import errno
import io
import itertools
import os
import sys
import traceback
from contextlib import ExitStack, contextmanager
from typing import ClassVar, override
from unittest.mock import patch

import fsspec
import pyarrow as pa

from bigtx.utils import filesystem

LOCAL_FUNCTION_NAMES = {
    os: ("stat", "lstat", "listdir", "scandir", "mkdir", "rmdir", "replace", "link", "unlink", "open", "fsync"),
    pa: ("OSFile", "memory_map"),
    io: ("FileIO",),
    builtins: ("open",),
}
# After ETIMEDOUT the operation has taken effect, and only its response was lost.
INJECTED_ERRNOS = (errno.EIO, errno.EACCES, errno.ENOSPC, errno.ETIMEDOUT)
TRANSIENT_ERRNOS = (errno.EIO, errno.ETIMEDOUT)

# A second fsync would report success after data loss, and a stream cannot be written again.
NON_RETRYABLE_CODE = {filesystem.sync_to_disk.__code__, filesystem.open_output_stream.__wrapped__.__code__}
ATOMIC_FILE_CODE = filesystem.open_atomic_file.__wrapped__.__code__  # streams to a local file, but buffers a remote one


def is_retryable():
    """Return whether the storage call in progress on this thread belongs to an operation that must be retried."""
    return not any(
        frame.f_code in NON_RETRYABLE_CODE
        or (frame.f_code is ATOMIC_FILE_CODE and filesystem.is_local(frame.f_locals["url"]))
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


class Fault:
    """Raises OSError(`error_number`) from the storage call with `call_index`. By default it only counts the calls."""

    def __init__(self, call_index=-1, error_number=errno.EIO):
        self.call_index = call_index
        self.error_number = error_number
        self.failed_call = None
        self.is_retryable_by_call = {}
        self._call_counter = itertools.count()

    def __repr__(self):
        return f"{errno.errorcode[self.error_number]} at call {self.call_index}: {self.failed_call}"

    def wrap_function(self, function, is_target=lambda *_: True):
        """Count the calls of `function` whose first argument satisfies `is_target`, and fail the chosen one."""

        def call_or_raise(*args, **kwargs):
            if not is_target(*args[:1]):
                return function(*args, **kwargs)
            call_index = next(self._call_counter)
            self.is_retryable_by_call[call_index] = is_retryable()
            if call_index != self.call_index:
                return function(*args, **kwargs)
            self.failed_call = (function.__name__, *args[:2])
            if self.error_number == errno.ETIMEDOUT:
                function(*args, **kwargs)
            raise OSError(self.error_number, os.strerror(self.error_number))

        return call_or_raise


@contextmanager
def inject_fault(root, fault):
    """Apply `fault` to the calls within the local directory `root`, or to the whole object store if `root` is a URL."""

    def is_within_root(path=None):
        return isinstance(path, int) or str(path).startswith(str(root))

    with ExitStack() as stack:
        if "://" in str(root):
            stack.enter_context(patch.object(MemoryObjectStore, "fault", fault))
        else:
            for module, names in LOCAL_FUNCTION_NAMES.items():
                for name in names:
                    wrapper = fault.wrap_function(getattr(module, name), is_within_root)
                    stack.enter_context(patch.object(module, name, wrapper))
        yield fault


def mark_as_request(method):
    """Make each call of `method` one request, which the object store's `fault` may fail."""
    return lambda self, *args, **kwargs: self.fault.wrap_function(method.__get__(self))(*args, **kwargs)


class MemoryObjectStore(fsspec.AbstractFileSystem):
    """Like S3, it has neither directories nor renames. All instances share their objects."""

    protocol = "objects"
    fault = Fault()
    contents: ClassVar = {}  # the bytes of each key
    undeletable_keys: ClassVar = set()

    def _describe_path(self, path):
        if path in self.contents:
            return {
                "name": path,
                "type": "file",
                "size": len(self.contents[path]),
                "ETag": str(hash(self.contents[path])),
            }
        if "/" in path and not any(key.startswith(f"{path}/") for key in list(self.contents)):
            raise FileNotFoundError(path)
        return {"name": path, "type": "directory", "size": 0}

    def _get_content(self, path):
        key = self._strip_protocol(path)
        if key not in self.contents:
            raise FileNotFoundError(key)
        return self.contents[key]

    @override
    @mark_as_request
    def info(self, path):
        return self._describe_path(self._strip_protocol(path))

    @override
    @mark_as_request
    def ls(self, path, detail=True):
        if self._describe_path(path)["type"] == "file":
            names = [path]
        else:
            relative_keys = (key.removeprefix(f"{path}/") for key in list(self.contents) if key.startswith(f"{path}/"))
            names = sorted({f"{path}/{key.partition('/')[0]}" for key in relative_keys})
        return list(map(self._describe_path, names)) if detail else names

    @override
    @mark_as_request
    def cat_file(self, path, start=None, end=None):
        return self._get_content(path)[start:end]

    @override
    @mark_as_request
    def pipe_file(self, path, value, mode="overwrite"):
        if mode == "create" and path in self.contents:
            raise OSError(errno.EINVAL, "At least one of the pre-conditions you specified did not hold")
        self.contents[path] = bytes(value)

    @override
    @mark_as_request
    def cp_file(self, source, target):
        self.contents[target] = self._get_content(source)

    @override
    @mark_as_request
    def rm_file(self, path):
        if path in self.undeletable_keys:
            raise PermissionError("Access Denied")
        self.contents.pop(path, None)

    @override
    @mark_as_request
    def rm(self, paths):
        for path in set(paths) - self.undeletable_keys:
            self.contents.pop(path, None)

    @override
    @contextmanager
    def open(self, path, mode):
        file = io.BytesIO()
        yield file
        self.pipe_file(path, file.getvalue())


fsspec.register_implementation("objects", MemoryObjectStore)
