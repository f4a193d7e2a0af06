"""Many files, long items and single baskets"""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import bigtx
from benchmarks.datasets import LOG_FLAGS, get_log_files
from benchmarks.harness import format_single_value, measure_call, measure_command


def run_suite(workspace):
    small_files = workspace.ensure_input("small-files", write_small_files)
    yield format_single_value("`ingest` of 20,000 small basket files", workspace.run_command("ingest", small_files))

    flags = ("--id", "id", "--item", "item", "--threads", 2)
    ingest = workspace.run_command("ingest", workspace.ensure_input("long-urls", write_long_urls), *flags)
    yield format_single_value("`ingest` of 2 GB of URLs in 4 MB of Parquet, on 2 threads", ingest)
    one_row_file = workspace.ensure_input("one-row.csv", lambda path: path.write_text("id,item\n1,a\n"))
    append = measure_command("ingest", one_row_file, *flags, "--append", "-o", workspace.output_directory)
    yield format_single_value("appending one row to it", append)

    workspace.run_command("run", *get_log_files(workspace), *LOG_FLAGS)
    result = bigtx.load(workspace.output_directory)
    basket = result.clusters["items"][0].as_py()[:10]
    milliseconds_per_call = measure_call(lambda: [result.predict([basket]) for _ in range(1000)]).seconds
    title = "`predict` on one basket, with the model of the 650,000-user log"
    yield format_single_value(title, f"{milliseconds_per_call:.2f} ms")


def write_small_files(directory, file_count=20_000):
    directory.mkdir()
    rng = np.random.default_rng(0)
    for index in range(file_count):
        baskets = [rng.choice(30, rng.integers(1, 9), replace=False) + 30 * rng.integers(20) for _ in range(10)]
        lines = [",".join(f"item {item}" for item in basket) + "\n" for basket in baskets]
        (directory / f"{index}.csv").write_text("".join(lines))


def write_long_urls(directory, row_count=1_000_000):
    """Write rows of 400 distinct URLs of 2 KB, which dictionary encoding shrinks to a few megabytes."""
    directory.mkdir()
    rng = np.random.default_rng(0)
    urls = pa.array([f"https://shop.example/{rng.bytes(1000).hex()}" for _ in range(400)])
    items = pa.DictionaryArray.from_arrays(rng.integers(0, len(urls), row_count, np.int32), urls)
    table = pa.table({"id": np.arange(row_count) // 5, "item": items})
    pq.write_table(table, directory / "a.parquet", store_schema=False)
