"""What a result's tables cost the default run on the log"""

import time
from dataclasses import replace
from unittest.mock import patch

import bigtx
from benchmarks.datasets import get_log_files
from benchmarks.harness import Measurement, format_time_ratio, warm_page_cache
from bigtx.cluster.mixture.method import Consolidation


def run_suite(workspace):
    files = get_log_files(workspace)
    warm_page_cache(files)
    save = Consolidation.save

    def save_without_items(method, context):
        """The result then has no `items/`, no examples, and no counts for the report's search."""
        return replace(save(method, context), items=None)

    def measure_cpu_time(expect_items):
        output_directory = workspace.clear_directory()
        start_time = time.process_time()
        bigtx.run(files, output_directory, id="AnonID", item="Query")
        seconds = time.process_time() - start_time
        assert (output_directory / "items").exists() == expect_items
        return Measurement(seconds)

    full_runs = []
    reduced_runs = []
    for _ in range(4):
        full_runs.append(measure_cpu_time(expect_items=True))
        with patch.object(Consolidation, "save", save_without_items):
            reduced_runs.append(measure_cpu_time(expect_items=False))
    yield format_time_ratio("`run`, in CPU time", min(full_runs), "without items and examples", min(reduced_runs))
