"""Estimates how a command would scale out, on a machine that has fewer cores than workers.

Wall-clock time is meaningless there, so this samples the CPU time of the client, the scheduler and each worker. The
*span* is the sum, over all seconds, of the CPU time of the busiest process. It estimates the wall-clock time with a
core for each process and no network latency. The *work* is the total CPU time.
"""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from distributed import Client

LOOPBACK_FLAGS = ("--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0")
SAMPLES_PER_SECOND = 5


class Cluster(NamedTuple):
    address: str
    scheduler: psutil.Popen
    workers: list[psutil.Popen]


class Cost(NamedTuple):
    span_seconds: float
    work_seconds: float
    worker_megabytes: float  # the greatest growth of one worker's resident memory


def _start_dask_process(*arguments):
    argv = [sys.executable, "-m", "dask", *arguments, *LOOPBACK_FLAGS]
    return psutil.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


@contextmanager
def start_cluster(worker_count, memory_limit):
    """Start single-threaded workers with Dask's default settings."""
    with tempfile.TemporaryDirectory() as directory:
        scheduler_file = Path(directory, "scheduler.json")
        file_flag = f"--scheduler-file={scheduler_file}"
        worker_flags = (
            "--nthreads=1",
            f"--memory-limit={memory_limit}",
            "--no-nanny",
            f"--local-directory={directory}",
        )
        scheduler = _start_dask_process("scheduler", "--port=0", file_flag)
        workers: list[psutil.Popen] = []
        try:
            workers.extend(_start_dask_process("worker", file_flag, *worker_flags) for _ in range(worker_count))
            with Client(scheduler_file=scheduler_file) as client:
                client.wait_for_workers(worker_count, timeout=300)
            yield Cluster(json.loads(scheduler_file.read_text())["address"], scheduler, workers)
        finally:
            for process in (scheduler, *workers):
                process.kill()


def measure_cost(cluster, *arguments):
    """Run a bigtx command on `cluster`."""
    argv = [sys.executable, "-m", "bigtx", *map(str, arguments), f"--scheduler={cluster.address}", "--json"]
    cpu_samples = []
    memory_samples = []
    with tempfile.TemporaryFile("w+") as output:
        client = psutil.Popen(argv, stdout=output, stderr=output)
        processes = [client, cluster.scheduler, *cluster.workers]
        while client.poll() is None:
            with suppress(psutil.Error):
                cpu_samples.append([sum(process.cpu_times()[:2]) for process in processes])  # user and system
                memory_samples.append([worker.memory_info().rss for worker in cluster.workers])
            time.sleep(1 / SAMPLES_PER_SECOND)
        output.seek(0)
        assert client.returncode == 0, output.read()
    cpu_by_second = np.diff([*cpu_samples[::SAMPLES_PER_SECOND], cpu_samples[-1]], axis=0)
    memory_growth = np.subtract(memory_samples, memory_samples[0])
    return Cost(cpu_by_second.max(axis=1).sum(), cpu_by_second.sum(), memory_growth.max() / 1e6)
