"""The cluster behind --workers: Dask's `LocalCluster`, with nannies, hosted by a child process.

In a child process, it needs no `__main__` guard in the caller's script, leaves the caller's Dask settings alone, starts
while the caller imports its libraries, and ends even if the caller is killed.
"""

import json
import logging
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from functools import cached_property
from importlib.util import find_spec
from typing import NamedTuple

lazy import dask.config
lazy from dask.system import CPU_COUNT
lazy from distributed import LocalCluster

from bigtx.errors import RunError
from bigtx.execution import memory
from bigtx.execution.progress import logger
from bigtx.options.output import ClusterOptions

LOOPBACK = "127.0.0.1"
DASK_SETTINGS = {
    # With Dask's 64 kB, glibc maps, faults in and unmaps every large array. These are the highest that it would choose.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": 2**26,
    "distributed.nanny.pre-spawn-environ.MALLOC_MMAP_THRESHOLD_": 2**25,
    "distributed.scheduler.work-stealing-interval": "50ms",  # most tasks take less than Dask's 1 s
    # Most of a worker's memory belongs to running tasks, so pausing or spilling would free little.
    "distributed.worker.memory.target": False,
    "distributed.worker.memory.spill": False,
    "distributed.worker.memory.pause": False,
    "distributed.worker.memory.terminate": 1.0,  # --memory-limit itself, not Dask's 95% of it
}


class ClusterSize(NamedTuple):
    worker_count: int
    threads_per_worker: int | None
    memory_limit: int  # of each worker, in bytes


class LocalClusterProcess:
    """The child process. It closes its cluster when its standard input closes."""

    def __init__(self, size: ClusterSize) -> None:
        self.size = size
        # The workers import from the caller's path alone, not from the current directory.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"}
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, json.dumps(size)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment,
            start_new_session=True,  # Ctrl-C is the caller's to handle
        )

    @cached_property
    def address(self) -> str:
        """The scheduler's address. The first access waits for the cluster to start."""
        assert self._process.stdout
        line = self._process.stdout.readline()
        if not line:
            raise RunError("The local workers did not start. Run without --workers to use threads instead.")
        address, dashboard_link = json.loads(line)
        if dashboard_link:
            logger.info("Dashboard: %s", dashboard_link)
        return str(address)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        """Close the cluster and wait until its processes have ended."""
        if self.is_running:
            self._process.communicate()


_running_cluster: ContextVar[LocalClusterProcess | None] = ContextVar("local cluster", default=None)


@contextmanager
def start_local_cluster(options: ClusterOptions) -> Iterator[LocalClusterProcess | None]:
    """Yield the cluster that `options.workers` asks for, or None. A nested block with the same sizes reuses it."""
    memory_limit = options.memory_limit or memory.get_machine_memory() // (options.workers or 1)
    if options.workers or options.memory_limit:
        memory.require_minimum_memory(memory_limit)
    if not options.workers:
        yield None
        return
    size = ClusterSize(options.workers, options.threads, memory_limit)
    outer_cluster = _running_cluster.get()
    if outer_cluster and outer_cluster.size == size and outer_cluster.is_running:
        try:
            yield outer_cluster
        except BaseException:
            outer_cluster.close()  # or its tasks would go on writing while the work directory is removed
            raise
    else:
        with closing(LocalClusterProcess(size)) as cluster, _running_cluster.set(cluster):
            yield cluster


def serve_cluster(size: ClusterSize) -> None:
    """Start a cluster, print its address and dashboard link as JSON, and run it until standard input closes."""
    has_dashboard = find_spec("bokeh") is not None
    thread_count = size.threads_per_worker or memory.choose_thread_count(
        size.memory_limit, CPU_COUNT // size.worker_count
    )
    logging.disable()  # the client raises a task's error, so a log would only repeat it
    with (
        dask.config.set(DASK_SETTINGS),
        LocalCluster(
            n_workers=size.worker_count,
            threads_per_worker=thread_count,
            memory_limit=size.memory_limit,
            host=LOOPBACK,
            dashboard_address=f"{LOOPBACK}:0",
            scheduler_kwargs={"dashboard": has_dashboard},
            silence_logs=logging.CRITICAL,
        ) as cluster,
    ):
        print(json.dumps([cluster.scheduler_address, cluster.dashboard_link if has_dashboard else None]), flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    serve_cluster(ClusterSize(*json.loads(sys.argv[1])))
