"""Measures processes and function calls, manages their files, and formats table rows."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd
import psutil

DEFAULT_COLUMNS = ("Work", "bigtx", "Against", "Ratio")
GROWTH_COLUMNS = ("Work", "Larger size", "Smaller", "Larger", "Growth")
MEMORY_POLL_SECONDS = 0.05


@dataclass(order=True)
class Measurement:
    """Ordered by time, so `min` selects the fastest."""

    seconds: float
    peak_gigabytes: float = field(default=0, compare=False)
    output: Any = field(default=None, compare=False)

    def __str__(self):
        duration = f"{self.seconds:.3g} s"
        return f"{duration}, {self.peak_gigabytes:.2f} GB" if self.peak_gigabytes else duration


def measure_process(*argv, repeats=1, setup=lambda: None):
    """Return the fastest of `repeats` runs, with its standard output. `setup` runs before each, and is not timed."""
    measurements = []
    for _ in range(repeats):
        setup()
        measurements.append(_run_process(argv))
    return min(measurements)


def _run_process(argv):
    """The peak memory is the resident set size of the process and all its descendants."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        peak_bytes = 0
        exit_status = None
        start_time = time.perf_counter()
        process = psutil.Popen(list(map(str, argv)), stdout=stdout, stderr=stderr)
        while exit_status is None:
            with suppress(psutil.Error):
                process_tree = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in process_tree))
            with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                exit_status = process.wait(MEMORY_POLL_SECONDS)
        seconds = time.perf_counter() - start_time
        stdout.seek(0)
        stderr.seek(0)
        assert exit_status == 0, stderr.read()
        return Measurement(seconds, peak_bytes / 1e9, stdout.read())


def measure_command(*arguments, **keywords):
    """Like `measure_process`, for a bigtx command. The output is its summary."""
    measurement = measure_process(sys.executable, "-m", "bigtx", *arguments, "--json", **keywords)
    return replace(measurement, output=json.loads(measurement.output))


def measure_call(function, repeats=3):
    """Return the fastest of `repeats` calls, with its return value. The first may serve as a warm-up."""
    measurements = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        output = function()
        measurements.append(Measurement(time.perf_counter() - start_time, output=output))
    return min(measurements)


def measure_growth(title, size, prepare):
    """Return a row of `GROWTH_COLUMNS` for `size` and a tenth of it. `prepare(size)` returns the function to time."""
    small = measure_call(prepare(size // 10), repeats=2)
    large = measure_call(prepare(size), repeats=1)
    return title, f"{size:,}", str(small), str(large), f"{large.seconds / small.seconds:.1f}×"


def warm_page_cache(paths):
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            while file.read(2**24):
                pass


def format_speedup(title, measurement, peer_name, peer):
    return title, str(measurement), f"{peer_name} {peer}", f"{peer.seconds / measurement.seconds:.1f}× as fast"


def format_time_ratio(title, measurement, baseline_name, baseline):
    ratio = measurement.seconds / baseline.seconds
    return title, str(measurement), f"{baseline_name} {baseline}", f"{ratio:.2f}× the time"


def format_single_value(title, value):
    return title, str(value), "", ""


@dataclass
class Workspace:
    data_directory: Path  # public data sets
    work_directory: Path  # generated inputs, and outputs

    @property
    def output_directory(self):
        return self.work_directory / "out"

    def clear_directory(self, name="out"):
        """Remove the directory `name`, and return its path."""
        self.work_directory.mkdir(parents=True, exist_ok=True)
        for stale_name in (name, f".{name}.work"):  # a command would resume from the checkpoints of a failed one
            shutil.rmtree(self.work_directory / stale_name, ignore_errors=True)
        return self.work_directory / name

    def ensure_input(self, name, write):
        """Return the path of a generated input. Call `write(path)` unless an earlier run has completed it."""
        path = self.work_directory / name
        if not path.exists():
            temporary_path = self.clear_directory(f"making-{name}")
            write(temporary_path)
            temporary_path.rename(path)
        return path

    def run_command(self, *arguments, repeats=1, cached_files=()):
        """Measure a bigtx command that writes to an empty `output_directory`."""

        def prepare_files():
            self.clear_directory()
            warm_page_cache(cached_files)

        return measure_command(*arguments, "-o", self.output_directory, repeats=repeats, setup=prepare_files)

    def call_function(self, function, *inputs, **options):
        """Call a bigtx function that writes to an empty `output_directory`."""
        return function(*inputs, self.clear_directory(), **options)

    def read_labels(self):
        """Return the clusters of the last result, as a Series sorted by its integer ids."""
        assignments = pd.read_parquet(self.output_directory / "assignments", columns=["id", "cluster"])
        return assignments.astype("int64").set_index("id").cluster.sort_index()
