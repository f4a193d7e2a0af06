"""How much memory a worker has, how much it needs, and the errors for when it has too little.

The need is only an estimate before the work is done. So a worker is refused only if it is clearly too small, and the
limit is also checked while tasks run.
"""

import gc
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
lazy import pyarrow as pa

from bigtx.errors import TooLittleMemoryError

LIBRARY_BYTES = 200_000_000  # Python, Arrow, numba and Dask in one process
TASK_BYTES = 200_000_000  # one task at the default partition size
BYTES_PER_THREAD = 350_000_000  # so that running tasks leave about half of the memory to the data
ADVICE_MARGIN = 1.5  # covers the estimate's error, the first run's compilation, and Dask's pause at 80%
RELEASE_AFTER_TASK = 0.5  # below this fraction of the limit, freed memory is kept, because reusing it is faster
RELEASE_DURING_TASK = 0.85
POLL_SECONDS = 0.02  # in which a thread can touch about 30 MB of new memory


def get_machine_memory() -> int:
    """Return the bytes of the machine or container. `distributed` knows them too, but is slow to import."""
    limits = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return int(min(limits))


def get_resident_memory() -> int:
    return int(psutil.Process().memory_info().rss)


def choose_thread_count(memory_limit: int, core_count: int) -> int:
    return max(1, min(core_count, memory_limit // BYTES_PER_THREAD))


def release_unused_memory(threshold: float = 0) -> None:
    """Return the allocators' free memory to the system if this process has more than `threshold` bytes."""
    if get_resident_memory() > threshold:
        pa.default_memory_pool().release_unused()
        pa.system_memory_pool().release_unused()  # glibc's malloc_trim


def collect_garbage() -> None:
    """Release as much memory as possible, which is slower than `release_unused_memory`."""
    gc.collect()
    release_unused_memory()


def require_minimum_memory(memory_limit: float) -> None:
    """Raise TooLittleMemoryError if a worker with `memory_limit` bytes cannot run even one task."""
    minimum = LIBRARY_BYTES + TASK_BYTES
    if memory_limit < minimum:
        raise TooLittleMemoryError(
            f"A worker has {format_size(memory_limit)} of memory, and bigtx cannot start with less than "
            f"{format_size(minimum)}. Give each worker {format_size(2 * minimum)} (--memory-limit). "
            "If the data needs more, bigtx says so once it has read it."
        )


def require_memory(data_bytes: int, memory_limit: float, thread_count: int, alternatives: str) -> None:
    """Raise TooLittleMemoryError if `data_bytes` do not fit a worker. `alternatives` completes the advice."""
    required = LIBRARY_BYTES + data_bytes + (thread_count - 1) * TASK_BYTES // 2  # tasks seldom peak together
    if memory_limit < required:
        threads = "one thread" if thread_count == 1 else f"{thread_count} threads"
        raise TooLittleMemoryError(
            f"This data needs about {format_size(required)} in a worker with {threads}, but one has "
            f"{format_size(memory_limit)}. Give each worker {format_size(ADVICE_MARGIN * required)} (--memory-limit), "
            f"{alternatives}."
        )


def format_memory_advice(memory_limit: float) -> str:
    """Return the advice for a worker that has exceeded `memory_limit`, when the real need is unknown."""
    size = format_size(2 * memory_limit) if math.isfinite(memory_limit) else "more memory"
    return f"Give each worker {size} (--memory-limit), or use fewer threads or a lower --partition-size."


def format_size(byte_count: float) -> str:
    """Return a size in the form that --memory-limit accepts."""
    return f"{byte_count / 1e6:.0f}MB" if byte_count < 1e9 else f"{byte_count / 1e9:.1f}GB"


class MemoryMonitor:
    """Applies a memory limit to threads. Data that a Python caller already holds does not count.

    A thread cannot be stopped. So once the limit is exceeded, running tasks fail as they end, and no more start.
    """

    def __init__(self, memory_limit: int) -> None:
        self._memory_limit = memory_limit
        self._max_resident_bytes = memory_limit + max(0, get_resident_memory() - LIBRARY_BYTES)
        self._is_exceeded = False
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._poll_memory, name="bigtx-memory", daemon=True)
        self._thread.start()

    @contextmanager
    def enforce_limit(self) -> Iterator[None]:
        """Raise TooLittleMemoryError before or after the block if the limit has ever been exceeded."""
        self._check_limit()
        yield
        self._check_limit()
        release_unused_memory(RELEASE_AFTER_TASK * self._memory_limit)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _poll_memory(self) -> None:
        while not self._closed.wait(POLL_SECONDS):
            self._measure_memory()
            release_unused_memory(RELEASE_DURING_TASK * self._max_resident_bytes)

    def _measure_memory(self) -> None:
        if get_resident_memory() > self._max_resident_bytes:
            self._is_exceeded = True

    def _check_limit(self) -> None:
        self._measure_memory()
        if self._is_exceeded:
            raise TooLittleMemoryError(
                f"The run has exceeded its {format_size(self._memory_limit)} of memory. "
                + format_memory_advice(self._memory_limit)
            )
