"""The executor that runs tasks on a Dask cluster, whose workers may join and leave."""

import concurrent.futures
import socket
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, override

import distributed

from bigtx.errors import BigtxError, RunError, redact_urls
from bigtx.execution import memory
from bigtx.execution.executor import Executor, Future, clean_up_worker, replace_futures
from bigtx.execution.monitor import ClusterMonitor, call_in_background, require_version
from bigtx.execution.progress import track_steps
from bigtx.utils import filesystem
from bigtx.version import VERSION

type DistributedFuture = distributed.Future[Any]


@dataclass(frozen=True, eq=False)
class DaskFuture[T](Future[T]):
    """A `distributed.Future` whose `result` monitors the cluster while it waits."""

    future: distributed.Future[T]
    executor: DaskExecutor

    @override
    def result(self) -> T:
        return self.executor.gather([self])[0]

    def __reduce__(self) -> str:
        raise TypeError("A future must be an argument of a task, or directly within a list, tuple or dict argument.")


class DaskExecutor(Executor):
    """No task is pinned to a worker, so a worker that leaves blocks nothing, and one that joins gets its share."""

    def __init__(
        self, client: distributed.Client, timeout: int, shared_paths: list[str], local_worker_count: int = 0
    ) -> None:
        """Wait for one worker, or for all `local_worker_count` workers of a cluster that bigtx has started."""
        self.client = client
        self.is_elastic = not local_worker_count
        self._monitor = ClusterMonitor(client, timeout)
        self._shared_paths = tuple(shared_paths)
        self._initial_addresses: set[str] = set()
        if self.is_elastic:
            self._monitor.check_scheduler_version()
            self._wait_for_results([client.submit(int, pure=False)])  # an adaptive cluster grows only for a task
        self._monitor.wait_for_workers(local_worker_count or 1)
        self._initial_addresses = {worker.address for worker in self._monitor.workers}
        self.refresh_resources()

    @override
    def submit[T](self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return self._submit_tasks(function, [args], kwargs)[0]

    @override
    def map[T](self, function: Callable[..., T], /, *iterables: Iterable[Any], **kwargs: Any) -> list[Future[T]]:
        return self._submit_tasks(function, list(zip(*iterables, strict=False)), kwargs)

    @override
    def gather[T](self, futures: Sequence[Future[T]], title: str | None = None) -> list[T]:
        remote_futures = [future.future for future in futures if isinstance(future, DaskFuture)]
        results = iter(self._wait_for_results(remote_futures, title))
        return [next(results) if isinstance(future, DaskFuture) else future.result() for future in futures]

    @override
    def refresh_resources(self) -> None:
        if workers := self._monitor.get_recent_workers():
            self.worker_count = len(workers)
            self.thread_count = sum(worker.thread_count for worker in workers)
            self.threads_per_worker = min(worker.thread_count for worker in workers)
            self.memory_limit = self._monitor.memory_limit

    @override
    def close(self) -> None:
        if self.is_elastic:  # other clusters end with the command
            self._monitor.run_on_workers(clean_up_worker)

    def _submit_tasks[T](
        self, function: Callable[..., T], task_args: Sequence[tuple[Any, ...]], kwargs: dict[str, Any]
    ) -> list[Future[T]]:
        if not task_args:
            return []
        calls, dependencies = zip(*(_unwrap_futures((args, kwargs)) for args in task_args), strict=True)
        run = partial(_run_task, function, VERSION, self._shared_paths, self.memory_limit)
        prefix = f"{_get_task_name(function)}-{uuid.uuid4().hex}"
        with self._explain_errors():
            addresses = {worker.address for worker in self._monitor.get_recent_workers()}
            self._broadcast_shared_inputs(dependencies, addresses)
            futures = self.client.map(run, calls, key=[(prefix, index) for index in range(len(calls))])
        return [DaskFuture(future, self) for future in futures]

    def _broadcast_shared_inputs(self, dependencies: Sequence[set[DistributedFuture]], addresses: set[str]) -> None:
        """Copy the inputs that all tasks of a map read to every worker, where placement depends on it.

        Dask places a task only on a worker that holds one of its inputs. So tasks that read nothing but shared inputs
        would all go to one worker, and a worker that joins late would get no task.
        """
        shared_inputs = set.intersection(*dependencies)
        if len(dependencies) < 2 or not shared_inputs:
            return
        has_new_workers = not addresses <= self._initial_addresses
        has_own_inputs = any(inputs != shared_inputs for inputs in dependencies)
        if len(addresses) > 1 and (has_new_workers or not has_own_inputs):
            futures = list(shared_inputs)
            self._wait_for_request(partial(self._try_replicate, futures), futures)

    def _try_replicate(self, futures: list[DistributedFuture]) -> None:
        with suppress(Exception):  # it fails if a worker leaves meanwhile, and then the tasks fetch their own inputs
            self.client.replicate(futures)

    def _wait_for_results(self, futures: list[DistributedFuture], title: str | None = None) -> list[Any]:
        # Even a finished result can be lost and computed again, so the transfer is monitored too.
        with self._explain_errors(futures):
            return list(self._wait_for_request(partial(self.client.gather, futures), futures, title))

    def _wait_for_request[T](
        self, request: Callable[[], T], futures: list[DistributedFuture], title: str | None = None
    ) -> T:
        """Return the result of a `request` that waits for `futures`, and monitor the cluster meanwhile."""
        response = call_in_background(request)
        max_finished_count = 0
        self._monitor.reset_stall_timer()
        with track_steps(title, len(futures)) as report_steps:
            while not concurrent.futures.wait([response], self._monitor.poll_interval).done:
                finished_count = sum(future.status == "finished" for future in futures)
                report_steps(finished_count)
                if finished_count > max_finished_count:
                    max_finished_count = finished_count
                    self._monitor.reset_stall_timer()
                self._monitor.check_for_stall()
        return response.result()

    @contextmanager
    def _explain_errors(self, futures: Sequence[DistributedFuture] = ()) -> Iterator[None]:
        """Cancel `futures` after any error, and raise RunError for one that the cluster has caused."""
        try:
            yield
        except BaseException as error:
            if futures:
                self._monitor.try_request(partial(self.client.cancel, futures))
            if isinstance(error, Exception) and not isinstance(error, BigtxError):
                self._raise_cluster_error(error)
            raise

    def _raise_cluster_error(self, error: Exception) -> None:
        self._monitor.poll_workers()  # raises if the scheduler is lost, or if a worker has another version
        if isinstance(error, distributed.KilledWorker):
            advice = memory.format_memory_advice(self.memory_limit)
            raise RunError(
                f"Workers kept dying on the same task, most likely for lack of memory. {advice} A worker also "
                "exits if it cannot import bigtx; its log then says so."
            ) from error
        if isinstance(error, concurrent.futures.CancelledError):
            raise RunError(
                "The cluster was restarted, or its scheduler dropped the tasks. Run the command again."
            ) from error


def _unwrap_futures(value: Any) -> tuple[Any, set[DistributedFuture]]:
    """Return `value` with Dask's own futures in it, and the set of those."""
    dependencies: set[DistributedFuture] = set()

    def unwrap_future(future: Future[Any]) -> Any:
        if not isinstance(future, DaskFuture):
            return future.result()
        dependencies.add(future.future)
        return future.future

    return replace_futures(value, unwrap_future), dependencies


def _get_task_name(function: Callable[..., Any]) -> str:
    """Return the name that the dashboard shows, and by which Dask estimates a task's duration."""
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__name__", "task").strip("_<>")


def _run_task(
    function: Callable[..., Any],
    client_version: str,
    shared_paths: tuple[str, ...],
    memory_limit: float,
    call: tuple[tuple[Any, ...], dict[str, Any]],
) -> Any:
    """Run one task on a worker. The checks are part of each task, since a worker may join at any time."""
    require_version(f"A worker on {socket.gethostname()}", VERSION, client_version)
    _require_paths(shared_paths)
    args, kwargs = call
    try:
        return function(*args, **kwargs)
    except RecursionError as error:  # Dask cannot pickle a traceback this deep, loses the error, and waits forever
        raise RecursionError(*error.args) from None
    finally:
        memory.release_unused_memory(memory.RELEASE_AFTER_TASK * memory_limit)


@lru_cache(maxsize=8)
def _require_paths(shared_paths: tuple[str, ...]) -> None:
    for path in shared_paths:
        try:
            if not (filesystem.is_file(path) or filesystem.is_directory(path)):
                raise RunError("It does not exist.")
        except BigtxError as error:
            raise RunError(
                f"A worker on {socket.gethostname()} cannot reach {redact_urls(path)}. "
                f"Use storage that every worker can read and write. {error.args[0]}"
            ) from None
