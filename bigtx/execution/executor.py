"""The executor interface, and the executors that run tasks in this process.

The interface is that of `concurrent.futures` and `distributed.Client`: `submit`, `map` and `gather`. A driver written
against it runs unchanged on a Dask cluster, on threads, and inside a single task.
"""

import concurrent.futures
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, override

from dask.system import CPU_COUNT

from bigtx.execution import memory
from bigtx.execution.progress import track_steps

_cleanup_functions: list[Callable[[], None]] = []


class Future[T](ABC):
    """The result of a task. It stays with the workers until a driver fetches it."""

    @abstractmethod
    def result(self) -> T:
        """Wait for the task and return its result."""


@dataclass(frozen=True, eq=False)
class CompletedFuture[T](Future[T]):
    """A value that is already in this process."""

    completed_value: T

    @override
    def result(self) -> T:
        return self.completed_value


@dataclass(frozen=True, eq=False)
class ThreadFuture[T](Future[T]):
    future: concurrent.futures.Future[T]

    @override
    def result(self) -> T:
        return self.future.result()


class Executor(ABC):
    """Runs tasks, which are plain functions of plain values. A task may run twice, and on any worker.

    A future among a task's arguments reaches the function as its result, also from within a list, tuple or dict.
    """

    worker_count = 1
    thread_count = 1  # of all workers together
    threads_per_worker = 1  # of the smallest worker
    memory_limit = math.inf  # of the smallest worker, in bytes
    client: Any = None  # the `distributed.Client`, on a cluster
    is_synchronous = False  # whether a task finishes before `submit` returns
    is_elastic = False  # whether more workers may join

    @abstractmethod
    def submit[T](self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Start `function(*args, **kwargs)`."""

    def map[T](self, function: Callable[..., T], /, *iterables: Iterable[Any], **kwargs: Any) -> list[Future[T]]:
        """Start one task for each element of `iterables`, as the built-in `map` calls it. All tasks get `kwargs`."""
        return [self.submit(function, *args, **kwargs) for args in zip(*iterables, strict=False)]

    def gather[T](self, futures: Sequence[Future[T]], title: str | None = None) -> list[T]:
        """Wait for `futures` and return their results in order. With a `title`, show the progress."""
        return [future.result() for future in futures]

    def refresh_resources(self) -> None:  # noqa: B027
        """Update the counts of workers, threads and memory. They change only here, so a driver can rely on them."""

    def close(self) -> None:  # noqa: B027
        """Release what the executor and its workers hold for this command."""


class SerialExecutor(Executor):
    """Runs each task when it is submitted. A task uses it to run a driver on data that is too small to distribute."""

    is_synchronous = True

    @override
    def submit[T](self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return CompletedFuture(_call_with_results(function, args, kwargs))


class ThreadExecutor(Executor):
    """Runs tasks in threads of this process. They start in order, so a task's dependencies have already started."""

    def __init__(self, thread_count: int | None, memory_limit: int | None) -> None:
        available_bytes = memory_limit or memory.get_machine_memory()
        self.memory_limit = available_bytes
        self.thread_count = self.threads_per_worker = thread_count or memory.choose_thread_count(
            available_bytes, CPU_COUNT
        )
        self._pool = concurrent.futures.ThreadPoolExecutor(self.thread_count, "bigtx")
        self._monitor = memory.MemoryMonitor(memory_limit) if memory_limit else None

    @override
    def submit[T](self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return ThreadFuture(self._pool.submit(self._run_task, function, args, kwargs))

    def _run_task[T](self, function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
        if self._monitor is None:
            return _call_with_results(function, args, kwargs)
        with self._monitor.enforce_limit():
            return _call_with_results(function, args, kwargs)

    @override
    def gather[T](self, futures: Sequence[Future[T]], title: str | None = None) -> list[T]:
        pending = [future.future for future in futures if isinstance(future, ThreadFuture)]
        with track_steps(title, len(pending)) as report_steps:
            for finished_count, finished in enumerate(concurrent.futures.as_completed(pending), 1):
                if finished.exception():
                    break
                report_steps(finished_count)
        return super().gather(futures)  # in order, so that the error does not depend on which task failed first

    @override
    def close(self) -> None:
        """Cancel the tasks that have not started, and wait for the others."""
        self._pool.shutdown(cancel_futures=True)
        if self._monitor:
            self._monitor.close()


def replace_futures(value: Any, replace: Callable[[Future[Any]], Any]) -> Any:
    """Return `value` with `replace` applied to each future in it, at any depth of plain lists, tuples and dicts."""
    if type(value) in (list, tuple):
        return type(value)(replace_futures(element, replace) for element in value)
    if type(value) is dict:
        return {key: replace_futures(element, replace) for key, element in value.items()}
    return replace(value) if isinstance(value, Future) else value


def _call_with_results[T](function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
    args, kwargs = replace_futures((args, kwargs), lambda future: future.result())
    return function(*args, **kwargs)


def register_cleanup(function: Callable[[], None]) -> None:
    """Have `function` called on each worker of a cluster when a command ends. Call this when a module is imported."""
    _cleanup_functions.append(function)


def clean_up_worker() -> None:
    """Drop this process's caches, and leave its memory to other users of the cluster."""
    for function in _cleanup_functions:
        function()
    memory.collect_garbage()
