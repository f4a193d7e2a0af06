"""Monitors a cluster's scheduler and workers, so that a command never waits forever."""

import concurrent.futures
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple, Self

from distributed import Client

from bigtx.errors import RunError
from bigtx.execution import memory
from bigtx.execution.progress import logger
from bigtx.version import VERSION

MIN_POLL_INTERVAL = 0.5  # seconds
POLLED_WORKERS_PER_SECOND = 100  # a poll costs the scheduler some time for each worker
REQUEST_TIMEOUT = 5  # seconds for an optional request; a frozen or departed worker must not block the command
NOT_INSTALLED = "none"


class WorkerInfo(NamedTuple):
    address: str
    thread_count: int
    memory_limit: float
    is_paused: bool
    is_busy: bool

    @classmethod
    def from_scheduler_info(cls, address: str, info: dict[str, Any]) -> Self:
        is_busy = bool(info["metrics"].get("task_counts", {}).get("executing"))
        return cls(address, info["nthreads"], info["memory_limit"] or math.inf, info["status"] == "paused", is_busy)


def call_in_background[T](function: Callable[[], T]) -> concurrent.futures.Future[T]:
    """Call a blocking method of the client, which has no timeout of its own.

    The thread is a daemon, unlike those of a `ThreadPoolExecutor`, so a call that never returns cannot block the exit.
    """
    future = concurrent.futures.Future[T]()

    def run_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run_function, name="bigtx-request", daemon=True).start()
    return future


def require_version(process: str, installed_version: str, client_version: str) -> None:
    """Raise RunError unless `process`, such as "The scheduler", has the client's version of bigtx."""
    if installed_version != client_version:
        problem = "cannot import bigtx" if installed_version == NOT_INSTALLED else f"has bigtx {installed_version}"
        raise RunError(f"{process} {problem}. Install bigtx {client_version} on the scheduler and on every worker.")


def _make_version_getter() -> Callable[[], str]:
    """Return a nested function, which is pickled by value and so runs in a process without bigtx."""

    def get_installed_version() -> str:
        try:
            return str(import_module("bigtx").__version__)
        except ImportError:
            return NOT_INSTALLED

    return get_installed_version


class ClusterMonitor:
    """The client's view of a cluster. Every request that it makes has a timeout."""

    def __init__(self, client: Client, timeout: int) -> None:
        self.workers: list[WorkerInfo] = []
        self.memory_limit = math.inf  # of the smallest worker at the last poll that found one
        self._client = client
        self._timeout = timeout
        self._scheduler_address = client.scheduler.address if client.scheduler else None
        self._is_scheduler_lost = False
        self._checked_addresses: set[str] = set()
        self._poll_time = -math.inf
        self._stall_start_time: float | None = None
        self._last_warning = ""

    @property
    def poll_interval(self) -> float:
        return max(MIN_POLL_INTERVAL, len(self.workers) / POLLED_WORKERS_PER_SECOND)

    def try_request[T](self, request: Callable[[], T]) -> T | None:
        """Return the result of an optional request, or None if it fails or times out."""
        if not self._is_scheduler_lost:
            with suppress(Exception):
                return call_in_background(request).result(REQUEST_TIMEOUT)
        return None

    def run_on_workers(self, function: Callable[[], Any], addresses: list[str] | None = None) -> dict[str, Any]:
        """Call `function` on all workers or on `addresses`. Return the results by address, or none after a timeout."""
        return self.try_request(partial(self._client.run, function, workers=addresses, on_error="ignore")) or {}

    def poll_workers(self) -> list[WorkerInfo]:
        """Return the current workers. Raise an error if the scheduler is lost, or if a worker is unusable."""
        timeout = max(self._timeout, REQUEST_TIMEOUT)
        try:
            info = call_in_background(partial(self._client.scheduler_info, n_workers=-1)).result(timeout)
            if self._client.status != "running":  # then `info` is stale
                raise ConnectionError
        except (OSError, RuntimeError) as error:
            self._is_scheduler_lost = True
            if isinstance(error, TimeoutError) and self._client.status == "running":
                cause = f"has not answered for {timeout} s (--timeout)"
            else:
                cause = "has stopped or cannot be reached"
            raise RunError(
                f"The scheduler at {self._scheduler_address} {cause}. Run the command again once it is back."
            ) from None
        self._poll_time = time.monotonic()
        self.workers = [WorkerInfo.from_scheduler_info(*item) for item in info["workers"].items()]
        self.memory_limit = min((worker.memory_limit for worker in self.workers), default=self.memory_limit)
        memory.require_minimum_memory(self.memory_limit)
        self._check_new_workers()
        return self.workers

    def check_scheduler_version(self) -> None:
        if version := self.try_request(partial(self._client.run_on_scheduler, _make_version_getter())):
            require_version("The scheduler", version, VERSION)

    def _check_new_workers(self) -> None:
        """Check each worker's version once, if possible before it gets a task, since one it cannot unpickle ends it."""
        addresses = [worker.address for worker in self.workers if worker.address not in self._checked_addresses]
        if addresses:
            self._checked_addresses.update(addresses)
            for address, version in self.run_on_workers(_make_version_getter(), addresses).items():
                require_version(f"The worker at {address}", version, VERSION)

    def get_recent_workers(self) -> list[WorkerInfo]:
        """Return the workers, and poll only if the last poll is older than `poll_interval`."""
        return self.workers if time.monotonic() - self._poll_time < self.poll_interval else self.poll_workers()

    def wait_for_workers(self, worker_count: int) -> None:
        """Wait for `worker_count` workers. After the timeout, one is enough."""
        deadline = time.monotonic() + self._timeout
        while len(self.poll_workers()) < worker_count and time.monotonic() < deadline:
            time.sleep(0.01)
        if not self.workers:
            raise self._make_no_workers_error()

    def reset_stall_timer(self) -> None:
        self._stall_start_time = None

    def check_for_stall(self) -> None:
        """Raise RunError if no worker has been able to run a task for longer than the timeout."""
        workers = self.poll_workers()
        paused_addresses = [worker.address for worker in workers if worker.is_paused]
        if paused_addresses:
            self.run_on_workers(memory.collect_garbage, paused_addresses)
        if (workers and not paused_addresses) or any(worker.is_busy for worker in workers):
            self.reset_stall_timer()
        elif self._stall_start_time is None:
            self._stall_start_time = time.monotonic()
            self._warn_of_stall(paused_addresses)
        elif time.monotonic() - self._stall_start_time > self._timeout:
            if not paused_addresses:
                raise self._make_no_workers_error()
            raise RunError(
                f"The worker at {paused_addresses[0]} has been paused for {self._timeout} s, for lack of memory. "
                + memory.format_memory_advice(self.memory_limit)
            )

    def _warn_of_stall(self, paused_addresses: list[str]) -> None:
        if paused_addresses:
            warning = f"Dask has paused the worker at {paused_addresses[0]}"
            if warning == self._last_warning:  # a worker near its limit may pause after every task
                return
        else:
            warning = "The scheduler has no workers"
        self._last_warning = warning
        logger.warning("%s. Waiting for up to %d s.", warning, self._timeout, extra={"stalled": True})

    def _make_no_workers_error(self) -> RunError:
        return RunError(f"The scheduler had no workers for {self._timeout} s. Start some, or raise --timeout.")
