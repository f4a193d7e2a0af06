"""16 workers against 1, by CPU time"""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import bigtx
from benchmarks.datasets import LOG_FLAGS, convert_to_csr, get_blob_file, get_log_files, read_retail_baskets
from benchmarks.scale_out import measure_cost, start_cluster
from bigtx.utils.arrays import filter_entries, make_list_array, take_rows

COLUMNS = ("Work", "Span on 1", "On 16", "Shorter by", "Work on 16 over 1", "A worker's memory on 1", "On 16")
WORKER_COUNT = 16
BASKETS_PER_BATCH = 100_000


def run_suite(workspace):
    log = [*get_log_files(workspace, 2_600_000), *LOG_FLAGS]
    small_log = [*get_log_files(workspace, 140_000), *LOG_FLAGS]
    baseline = measure_on_cluster(workspace, 1, ["run", *log], ["run", *small_log])
    expected_labels = workspace.read_labels()
    model = workspace.output_directory.rename(workspace.clear_directory("model"))
    memory_limits = {"`run` on 2.6 million users (8.4 GB)": "8GB", "the same on 16 workers of 800 MB": "800MB"}
    for title, memory_limit in memory_limits.items():
        cost = measure_on_cluster(workspace, WORKER_COUNT, ["run", *log], ["run", *small_log], memory_limit)
        assert workspace.read_labels().equals(expected_labels)
        yield format_costs(title, baseline, cost)

    small_store = get_mixed_retail_store(workspace, 100_000, "4MB")  # enough partitions to warm up every worker
    store = get_mixed_retail_store(workspace, 5_000_000)
    large_store = get_mixed_retail_store(workspace, 20_000_000)
    rule_flags = ("--min-support", 0.0002, "--min-confidence", 0.5)
    cases = {  # the command, and its warm-up
        "`assign` of that log": (["assign", model, *log], ["assign", model, *small_log]),
        "`utility` on 20 million baskets": (["utility", large_store], ["utility", small_store]),
        "`itemsets` by value on 5 million": (
            ["itemsets", store, "--phi", 2_500_000],
            ["itemsets", small_store, "--phi", 50_000],
        ),
        "`itemsets` by support, with rules": (["itemsets", store, *rule_flags], ["itemsets", small_store, *rule_flags]),
        "`attractors` on 30 million rows": (
            ["attractors", get_blob_file(workspace, 30)],
            ["attractors", get_blob_file(workspace, 1)],
        ),
    }
    for title, (arguments, warm_up_arguments) in cases.items():
        baseline = measure_on_cluster(workspace, 1, arguments, warm_up_arguments)
        cost = measure_on_cluster(workspace, WORKER_COUNT, arguments, warm_up_arguments)
        yield format_costs(title, baseline, cost)


def get_mixed_retail_store(workspace, basket_count, partition_size="128MB"):
    """Return a store in which each basket has 70% of the items of two of retail.dat's, so that few are equal."""

    def write_file(path):
        rng = np.random.default_rng(0)
        retail_offsets, retail_items = convert_to_csr(read_retail_baskets(workspace.data_directory))
        with pq.ParquetWriter(path, pa.schema({"items": pa.large_list(pa.int32())})) as writer:
            for _ in range(basket_count // BASKETS_PER_BATCH):
                rows = rng.integers(0, len(retail_offsets) - 1, 2 * BASKETS_PER_BATCH)
                offsets, items = take_rows(retail_offsets, retail_items, rows)
                offsets, items = filter_entries(offsets[::2].copy(), items, rng.random(len(items)) < 0.7)
                writer.write_table(pa.table({"items": make_list_array(offsets, items)}))

    file = workspace.ensure_input(f"mixed-retail-{basket_count}.parquet", write_file)
    prices = workspace.data_directory / "retail_prices.csv"
    ingest_file = partial(bigtx.ingest, file, layout="basket", prices=prices, partition_size=partition_size)
    return workspace.ensure_input(f"mixed-retail-{basket_count}", ingest_file)


def measure_on_cluster(workspace, worker_count, arguments, warm_up_arguments, memory_limit="8GB"):
    """Return the cost of a command on workers that have already loaded its modules and kernels."""
    with start_cluster(worker_count, memory_limit) as cluster:
        measure_cost(cluster, *warm_up_arguments, "-o", workspace.clear_directory())
        return measure_cost(cluster, *arguments, "-o", workspace.clear_directory())


def format_costs(title, baseline, cost):
    return (
        title,
        f"{baseline.span_seconds:.1f} s",
        f"{cost.span_seconds:.1f} s",
        f"{baseline.span_seconds / cost.span_seconds:.1f}×",
        f"{cost.work_seconds / baseline.work_seconds:.2f}×",
        f"{baseline.worker_megabytes:,.0f} MB",
        f"{cost.worker_megabytes:,.0f} MB",
    )
