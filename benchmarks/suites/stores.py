"""Stores: daily appends and object storage"""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from itertools import islice
from unittest.mock import patch

import pandas as pd
import pyarrow as pa
import s3fs

from benchmarks.datasets import LOG_FLAGS, get_log_files
from benchmarks.harness import Measurement, format_time_ratio, measure_command, warm_page_cache
from bigtx.query_log import DURATION_SECONDS, HEADER

DAY_COUNT = 30


def run_suite(workspace):
    yield from measure_log_appends(workspace)
    yield from measure_retail_appends(workspace)
    yield from measure_object_storage(workspace)


def measure_megabytes(directory, pattern="**/*"):
    return sum(path.stat().st_size for path in directory.glob(pattern) if path.is_file()) / 1e6


def split_log_by_time(files, directory):
    """Write `DAY_COUNT` files that each cover an equal part of the log's period."""
    directory.mkdir()
    for file in files:
        lines = pd.Series(file.read_text().splitlines()[1:], dtype=pd.ArrowDtype(pa.large_string()))
        times = lines.str.split("\t").list[2].astype(pd.ArrowDtype(pa.timestamp("s"))).astype("int64[pyarrow]")
        for day, day_lines in lines.groupby((times - times.min()) * DAY_COUNT // DURATION_SECONDS):
            with (directory / f"{day + 1:02}.tsv").open("ab") as output:
                if output.tell() == 0:
                    output.write(HEADER)
                output.write(("\n".join(day_lines.tolist()) + "\n").encode())


def append_daily_files(workspace, files, flags):
    """Build `store`, and return the measurements of the second and the last append.

    `snapshot` is left as the store before the last append.
    """
    store = workspace.clear_directory("store")
    measurements = []
    for day, file in enumerate(files, 1):
        arguments = ("ingest", file, *flags, "--append", "--day", f"2026-03-{day:02}", "-o", store)
        if day not in (2, len(files)):
            measure_command(*arguments)
            continue
        snapshot = shutil.copytree(store, workspace.clear_directory("snapshot"), copy_function=os.link)

        def restore_store(snapshot=snapshot, file=file):
            shutil.copytree(snapshot, workspace.clear_directory("store"), copy_function=shutil.copy)
            os.sync()
            warm_page_cache([file])

        measurements.append(measure_command(*arguments, repeats=3, setup=restore_store))
    return measurements


def compare_store_sizes(workspace, files, flags):
    """Compare `store` with a single ingest of `files`."""
    workspace.run_command("ingest", *files, *flags)
    appended_size = measure_megabytes(workspace.work_directory / "store")
    ingested_size = measure_megabytes(workspace.output_directory)
    shared_size = measure_megabytes(workspace.output_directory, "data/*/shared/*")
    baseline = f"one ingest {ingested_size:.3g} MB, or {ingested_size - shared_size:.3g} MB without its `shared` table"
    return "its store", f"{appended_size:.3g} MB", baseline, f"{appended_size / ingested_size:.2f}× the size"


def measure_log_appends(workspace):
    directory = workspace.ensure_input("log-days", lambda path: split_log_by_time(get_log_files(workspace), path))
    files = sorted(directory.iterdir())
    second_append, last_append = append_daily_files(workspace, files, LOG_FLAGS)
    yield format_time_ratio(f"log: the append of day {DAY_COUNT}", last_append, "day 2", second_append)
    yield compare_store_sizes(workspace, files, LOG_FLAGS)

    store = workspace.work_directory / "store"
    previous_result = workspace.clear_directory("previous")
    measure_command("run", workspace.work_directory / "snapshot", "-o", previous_result)
    full_run = workspace.run_command("run", *files, *LOG_FLAGS, repeats=2, cached_files=files)
    expected_labels = workspace.read_labels()
    workspace.run_command("run", store)
    assert workspace.read_labels().equals(expected_labels)
    warm_start = workspace.run_command("run", store, "--previous", previous_result, repeats=2)
    update = Measurement(last_append.seconds + warm_start.seconds)
    yield format_time_ratio("that append, and `run --previous`", update, f"`run` on the {DAY_COUNT} files", full_run)


def measure_retail_appends(workspace):
    def write_daily_files(directory):
        directory.mkdir()
        sales = pd.read_parquet(workspace.data_directory / "online_retail.parquet").dropna(subset="CustomerID")
        sales_by_date = sales.groupby(pd.to_datetime(sales.InvoiceDate).dt.date)
        for day, (_, day_sales) in enumerate(islice(sales_by_date, DAY_COUNT)):
            day_sales.to_csv(directory / f"{day:02}.csv", index=False)

    files = sorted(workspace.ensure_input("retail-days", write_daily_files).iterdir())
    flags = ("--id", "CustomerID", "--item", "StockCode")
    second_append, last_append = append_daily_files(workspace, files, flags)
    title = f"Online Retail's customers: the append of day {DAY_COUNT}"
    yield format_time_ratio(title, last_append, "day 2", second_append)
    yield compare_store_sizes(workspace, files, flags)


@contextmanager
def start_slow_s3():
    """Start `benchmarks.slow_s3`, point this process and its children at it, and yield a client."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    endpoint = f"http://127.0.0.1:{port}"
    environment = {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": endpoint,
        "FSSPEC_S3_ENDPOINT_URL": endpoint,
    }
    server = subprocess.Popen([sys.executable, "-m", "benchmarks.slow_s3", str(port)])
    try:
        with patch.dict(os.environ, environment):
            time.sleep(2)  # for the server to listen
            yield s3fs.S3FileSystem(endpoint_url=endpoint)
    finally:
        server.kill()


def measure_object_storage(workspace):
    files = get_log_files(workspace)
    flags = (*LOG_FLAGS, "--workers", 4, "--threads", 1)
    with start_slow_s3() as s3:
        for file in files:
            s3.pipe_file(f"bucket/log/{file.name}", file.read_bytes(), chunksize=2**30)
        for command in ("ingest", "run"):
            local = workspace.run_command(command, *files, *flags, cached_files=files)
            remote = measure_command(command, "s3://bucket/log", *flags, "-o", f"s3://bucket/{command}")
            assert remote.output["entries"] == local.output["entries"]
            title = f"`{command}` on 4 workers, on S3 with 30 ms a request"
            yield format_time_ratio(title, remote, "local disk", local)
