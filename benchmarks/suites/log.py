"""The 650,000-user log (2.1 GB)"""

import json
import sys

from benchmarks.datasets import LOG_FLAGS, combine_log_files, get_log_files, score_log_labels
from benchmarks.harness import Measurement, format_speedup, format_time_ratio, measure_process, warm_page_cache


def run_suite(workspace):
    files = get_log_files(workspace)
    run_on_log(workspace, "run", get_log_files(workspace, 140_000), repeats=1)  # fills numba's cache

    ingest = run_on_log(workspace, "ingest", files)
    peers = {
        engine: measure_peer(workspace, engine, files, ingest.output, repeats=2) for engine in ("polars", "duckdb")
    }
    best_engine = min(peers, key=lambda engine: peers[engine])
    yield format_speedup("`ingest`", ingest, best_engine, peers[best_engine])

    default_run = run_on_log(workspace, "run", files)
    labels = workspace.read_labels()
    yield format_time_ratio("default `run`", default_run, f"{best_engine}, only grouping,", peers[best_engine])
    dask_peer = measure_peer(workspace, "dask", files, ingest.output, repeats=1)
    yield format_speedup("the same", default_run, "Dask DataFrame, only grouping,", dask_peer)
    yield from compare_with_kmeans(files, default_run, labels)
    yield from measure_variants(workspace, files, default_run, labels)
    yield compare_profits(workspace, files)


def run_on_log(workspace, command, files, *flags, repeats=2):
    return workspace.run_command(command, *files, *LOG_FLAGS, *flags, repeats=repeats, cached_files=files)


def measure_peer(workspace, engine, files, expected_summary, repeats):
    def prepare_files():
        workspace.clear_directory("peer")
        warm_page_cache(files)

    argv = (sys.executable, "-m", "benchmarks.peers.ingest", engine, files[0].parent, workspace.work_directory / "peer")
    measurement = measure_process(*argv, repeats=repeats, setup=prepare_files)
    assert json.loads(measurement.output).items() <= expected_summary.items()
    return measurement


def compare_with_kmeans(files, default_run, labels):
    argv = (sys.executable, "-m", "benchmarks.peers.topics", files[0].parent)
    process = measure_process(*argv, setup=lambda: warm_page_cache(files))
    report = json.loads(process.output)
    kmeans = Measurement(report["seconds"], process.peak_gigabytes)
    yield format_speedup("the same", default_run, "DuckDB, SVD and mini-batch k-means", kmeans)
    score = f"{score_log_labels(labels, files):.3f} with {default_run.output['clusters']:,} clusters"
    kmeans_score = f"the same, told the {report['topic_count']:,} topics, {report['adjusted_rand_index']:.3f}"
    yield "its adjusted Rand index", score, kmeans_score, ""


def measure_variants(workspace, files, default_run, expected_labels):
    """Vary what must not change the labels."""
    variants = {
        "in one file": (combine_log_files(workspace, files, "one-file"), ()),
        "rows shuffled": (combine_log_files(workspace, files, "shuffled", "shuf"), ()),
        "`--memory-limit 750MB`": (files, ("--memory-limit", "750MB")),
    }
    for title, (inputs, flags) in variants.items():
        measurement = run_on_log(workspace, "run", inputs, *flags)
        assert workspace.read_labels().equals(expected_labels)
        yield format_time_ratio(f"default `run`, {title}", measurement, "default `run`", default_run)
    one_worker = run_on_log(workspace, "run", files, "--workers", 1, "--threads", 1)
    two_workers = run_on_log(workspace, "run", files, "--workers", 2, "--threads", 1)
    assert workspace.read_labels().equals(expected_labels)
    yield format_speedup("default `run`, 2 processes of one thread", two_workers, "1 such process", one_worker)


def compare_profits(workspace, files):
    flags = ("--repulsion", 1.1, "--no-consolidate")
    parallel = run_on_log(workspace, "run", files, *flags, repeats=1).output["profit"]
    sequential = run_on_log(workspace, "run", files, *flags, "--sequential", repeats=1).output["profit"]
    title = "profit of CLOPE's rounds, r = 1.1"
    return title, f"{parallel:.3f}", f"sequential {sequential:.3f}", f"{parallel / sequential:.3f}×"
