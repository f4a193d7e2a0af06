"""Chooses the executor of a command from its options and Dask's settings."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

import dask.config
lazy from distributed import Client, default_client

from bigtx.errors import RunError
from bigtx.execution.executor import Executor, ThreadExecutor
from bigtx.execution.local_cluster import start_local_cluster
from bigtx.options.output import ClusterOptions
lazy from bigtx.execution.dask_executor import DaskExecutor
lazy from bigtx.execution.monitor import REQUEST_TIMEOUT


@contextmanager
def open_executor(options: ClusterOptions, shared_paths: list[str]) -> Iterator[Executor]:
    """Yield an executor on the first of: --workers, --scheduler, Dask's active client, its setting, and threads.

    Each worker of a cluster is checked to have this version of bigtx and to reach `shared_paths`.
    """
    with ExitStack() as stack:
        local_cluster = stack.enter_context(start_local_cluster(options))
        address = local_cluster.address if local_cluster else options.scheduler
        client = None
        if not (address or options.threads or options.memory_limit):
            client = _get_active_client()
            address = None if client else dask.config.get("scheduler-address", None)
        if address:
            client = stack.enter_context(_connect_client(address, options.timeout))
        executor: Executor
        if client:
            executor = DaskExecutor(client, options.timeout, shared_paths, options.workers or 0)
        else:
            executor = ThreadExecutor(options.threads, options.memory_limit)
        yield stack.enter_context(closing(executor))


def _get_active_client() -> Client | None:
    if "distributed" in sys.modules:  # it is slow to import, and without it there is no client
        with suppress(ValueError):
            client: Client = default_client()
            return client
    return None


@contextmanager
def _connect_client(address: str, timeout: int) -> Iterator[Client]:
    try:
        client = Client(address, timeout=timeout, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise RunError(
            f"Cannot reach a Dask scheduler at {address}: {error}. Check the address, and the TLS settings if any."
        ) from error
    try:
        yield client
    finally:
        with suppress(OSError):  # a frozen scheduler never answers
            client.close(REQUEST_TIMEOUT)
