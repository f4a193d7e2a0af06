"""Retries transient storage failures, and turns the others into a StorageError.

A failure never counts as "absent" or "done". Only a file that is really absent raises FileNotFoundError, and only one
that really exists raises FileExistsError.
"""

import errno
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Concatenate

from bigtx.errors import BigtxError, StorageError, redact_urls

RETRY_DELAYS = (0.1, 1.0, 4.0)  # seconds; a failover takes a few, and a permanent failure should show soon
TRANSIENT_ERRNOS = (errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ETIMEDOUT, errno.ECONNRESET)
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
DISK_FULL_ADVICE = (
    "Free some space and run the command again. Scratch files beside the output take about as much as the input, or "
    "more if its rows are short."
)


@contextmanager
def translate_storage_errors(action: str, url: str, error_type: type[Exception] = Exception) -> Iterator[None]:
    """Turn an `error_type` into a StorageError that names the `action` and the `url`."""
    try:
        yield
    except BigtxError, FileExistsError, MemoryError:
        raise
    except error_type as error:
        # fsspec reports every failure of a web server as a missing file, with the real error as its cause.
        cause = error.__cause__ if url.startswith("http") and isinstance(error.__cause__, Exception) else error
        if isinstance(error, FileNotFoundError) and (cause is error or getattr(cause, "status", None) in (404, 410)):
            raise
        raise _make_storage_error(f"Cannot {action} {redact_urls(url)}", cause, is_remote="://" in url) from error


def _make_storage_error(prefix: str, error: Exception, is_remote: bool) -> StorageError:
    code = getattr(error, "errno", None)
    detail = getattr(error, "strerror", None) or str(error) or type(error).__name__
    detail = redact_urls(detail).splitlines()[0].rstrip(".")
    if code in DISK_FULL_ERRNOS:
        return StorageError(f"{prefix}, because the disk is full ({detail}). {DISK_FULL_ADVICE}")
    if isinstance(error, PermissionError) or code == errno.EROFS or "Credential" in type(error).__name__:
        settings = "the permissions and the credentials" if is_remote else "the permissions"
        return StorageError(f"{prefix}: {detail}. Check {settings}.")
    storage_error = StorageError(f"{prefix}, because its storage failed: {detail}. Try again.")
    if is_remote:
        status = getattr(error, "status", None) or getattr(error, "status_code", None)
        is_client_error = isinstance(status, int) and status < 500 and status not in (408, 429)
        storage_error.is_transient = not (is_client_error or isinstance(error, ValueError | TypeError))
    else:
        storage_error.is_transient = code in TRANSIENT_ERRNOS
    return storage_error


def call_with_retries[T](action: str, url: str, operation: Callable[[], T]) -> T:
    """Return the result of an idempotent `operation`, with its errors translated and the transient ones retried."""
    delays = iter(RETRY_DELAYS)
    while True:
        try:
            with translate_storage_errors(action, url):
                return operation()
        except StorageError as error:
            delay = next(delays, None)
            if not error.is_transient or delay is None:
                error.is_transient = False  # so that the retries of nested calls do not multiply
                raise
        time.sleep(delay)


def retry_on_failure[**P, T](
    action: str,
) -> Callable[[Callable[Concatenate[str, P], T]], Callable[Concatenate[str, P], T]]:
    """Apply `call_with_retries` to a function whose first parameter is a URL."""

    def wrap_function(function: Callable[Concatenate[str, P], T]) -> Callable[Concatenate[str, P], T]:
        @wraps(function)
        def call_function(url: str, /, *args: P.args, **kwargs: P.kwargs) -> T:
            return call_with_retries(action, url, lambda: function(url, *args, **kwargs))

        return call_function

    return wrap_function
