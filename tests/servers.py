"""Real scheduler, worker and S3 processes, all on loopback."""

import socket
import subprocess
import sys
import time
from contextlib import suppress

from distributed import Client

LOOPBACK = "127.0.0.1"


def find_free_port():
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(0.01)


def is_listening(port):
    with suppress(OSError), socket.create_connection((LOOPBACK, port)):
        return True
    return False


class ProcessGroup:
    """Python subprocesses that log to `directory`, and are killed when the `with` block ends."""

    def __init__(self, directory):
        self.directory = directory
        self.processes = []

    def start_process(self, *arguments, env=None):
        argv = [sys.executable, *map(str, arguments)]
        with (self.directory / f"{len(self.processes)}.log").open("w") as log_file:
            process = subprocess.Popen(argv, stdout=log_file, stderr=log_file, cwd=self.directory, env=env)
        self.processes.append(process)
        return process

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.wait()


class Cluster(ProcessGroup):
    """A Dask scheduler, initially without workers."""

    def __init__(self, directory, protocol="tcp", env=None):
        super().__init__(directory)
        port = find_free_port()
        self.address = f"{protocol}://{LOOPBACK}:{port}"
        self.workers = []
        self.env = env
        self.network_flags = ["--host", LOOPBACK, "--protocol", protocol]
        self.network_flags += ["--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0"]
        self.scheduler = self.start_process(
            "-m", "distributed.cli.dask_scheduler", "--port", port, *self.network_flags, env=env
        )
        wait_until(lambda: is_listening(port))

    def add_workers(self, count, wait=True, env=None, memory="auto"):
        arguments = ["-m", "distributed.cli.dask_worker", self.address, *self.network_flags]
        arguments += ["--no-nanny", "--nthreads", 1, "--memory-limit", memory, "--local-directory", self.directory]
        self.workers += [self.start_process(*arguments, env=env or self.env) for _ in range(count)]
        if wait:
            live_worker_count = sum(worker.poll() is None for worker in self.workers)
            with Client(self.address, set_as_default=False) as client:
                client.wait_for_workers(live_worker_count, timeout=60)

    def kill_workers(self):
        """Kill all workers, and wait until the scheduler has removed them."""
        for worker in self.workers:
            worker.kill()
            worker.wait()
        with Client(self.address, set_as_default=False) as client:
            wait_until(lambda: not client.nthreads())
