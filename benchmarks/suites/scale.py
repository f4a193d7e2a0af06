"""Ten times the size: 6.5 million users (21 GB)"""

from benchmarks.datasets import LOG_FLAGS, combine_log_files, get_log_files, score_log_labels
from benchmarks.harness import format_time_ratio


def run_suite(workspace):
    small_files = get_log_files(workspace)
    large_files = get_log_files(workspace, 6_500_000)
    baseline = workspace.run_command("run", *small_files, *LOG_FLAGS, repeats=2, cached_files=small_files)
    sorted_run = workspace.run_command("run", *large_files, *LOG_FLAGS)
    expected_labels = workspace.read_labels()
    title = f"default `run` (adjusted Rand index {score_log_labels(expected_labels, large_files):.3f})"
    yield format_time_ratio(title, sorted_run, "the smaller log", baseline)

    shuffled_files = combine_log_files(workspace, large_files, "shuffled-large", "shuf")
    shuffled_run = workspace.run_command("run", *shuffled_files, *LOG_FLAGS)
    assert workspace.read_labels().equals(expected_labels)
    yield format_time_ratio("rows shuffled, in ten files", shuffled_run, "the smaller log", baseline)
