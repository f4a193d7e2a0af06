"""Limits on memory are kept or refused, and the advice works."""

import re
import subprocess
import sys
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import bigtx
from bigtx.errors import TooLittleMemoryError
from bigtx.execution.connect import open_executor
from bigtx.options.output import ClusterOptions
from tests.helpers import build_argv, run_command

# A child's peak starts at its parent's, so the command is started from a small process.
PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def parse_advised_size(message):
    return int(re.search(r"Give each worker (\d+)MB", message)[1]) * 10**6


@pytest.mark.parametrize("options", [("--workers", 1, "--memory-limit", "150MB"), ("--memory-limit", "270MB")])
def test_too_little_to_start_is_refused_before_any_work(log, tmp_path, options):
    log_text = run_command(
        "run", log, "--id", "AnonID", "--item", "Query", *options, "-o", tmp_path / "out", status=2
    ).stderr
    assert "cannot start" in log_text
    assert not list(tmp_path.iterdir())


def test_more_workers_than_the_machine_has_memory_for_are_refused(log, tmp_path, monkeypatch):
    monkeypatch.setattr("bigtx.execution.memory.get_machine_memory", lambda: 600_000_000)
    with pytest.raises(TooLittleMemoryError, match="has 300MB"):
        bigtx.run(log, tmp_path / "out", id="AnonID", item="Query", workers=2)


def test_the_advised_size_works_and_is_within_twice_the_peak(tmp_path):
    """Each transaction has 5 items of its group, and 45 of its own that make the index large."""
    rows = np.arange(45_000)[:, None]
    items = np.hstack([rows % 20 * 5 + np.arange(5), 100 + rows * 45 + np.arange(45)])
    pq.write_table(pa.table({"id": np.repeat(rows, 50), "item": items.ravel()}), tmp_path / "in.parquet")
    bigtx.ingest(tmp_path / "in.parquet", tmp_path / "store", id="id", item="item")
    arguments = ("clope", tmp_path / "store", "--repulsion", 1.01, "--threads", 1, "--force", "-o", tmp_path / "out")
    size = parse_advised_size(run_command(*arguments, "--memory-limit", "400MB", status=2).stderr)
    run_command(*arguments)  # which compiles the kernels, if no other test has
    for cluster_options in ((), ("--workers", 1)):
        code = [
            sys.executable,
            "-c",
            PEAK_MEMORY_SCRIPT,
            *build_argv(*arguments, *cluster_options, "--memory-limit", size),
        ]
        process = subprocess.run(code, capture_output=True, text=True, timeout=300)
        assert process.returncode == 0, process.stderr
        assert size / 2 <= int(process.stdout) <= size


def test_threads_stop_once_they_have_passed_the_limit():
    started = []

    def allocate_memory(number):
        started.append(number)
        return np.ones(450_000_000, np.uint8)

    with (
        open_executor(ClusterOptions(threads=1, memory_limit=400_000_000), []) as executor,
        pytest.raises(TooLittleMemoryError, match=r"exceeded its 400MB.* 800MB"),
    ):
        executor.gather(executor.map(allocate_memory, range(3)))
    assert started == [0]


def test_a_task_that_is_too_large_or_too_deep_for_a_worker_ends_the_call():
    def allocate_memory():
        ballast = np.ones(450_000_000, np.uint8)
        time.sleep(60)
        return len(ballast)

    def call_recursively():
        return call_recursively()

    with open_executor(ClusterOptions(workers=1, memory_limit=400_000_000), []) as executor:
        with pytest.raises(Exception, match="recursion depth"):
            executor.submit(call_recursively).result()
        with pytest.raises(bigtx.RunError, match=r"kept dying.* 800MB"):
            executor.submit(allocate_memory).result()
