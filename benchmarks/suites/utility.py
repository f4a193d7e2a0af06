"""Utility clustering and itemsets"""

import importlib.util
import re
import subprocess
import sys
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd

import bigtx
from benchmarks.datasets import convert_to_csr, format_baskets, read_retail_baskets
from benchmarks.harness import Measurement, format_single_value, format_speedup, measure_call, measure_process
from benchmarks.peers.baselines import merge_with_dense_matrix
from bigtx.cluster.utility.agglomerative import merge_transactions

MIN_AFFINITY = 0.1
HIGH_UTILITY_CASES = (  # the name and phi
    ("retail", 50_000),
    ("retail", 5000),
    ("foodmart", 2500),
    ("chess", 500_000),
    ("mushroom", 100_000),
)
FREQUENT_CASES = (  # the name, the file and the minimum support
    ("retail", "retail.dat", 5),
    ("bms1", "bms_webview1.dat", 35),
    ("mushroom", "mushroom_utility.txt", 569),
)
SPMF_HIGH_UTILITY_ALGORITHMS = ("EFIM", "D2HUP", "FHM")
SPMF_FREQUENT_ALGORITHMS = ("FPGrowth_itemsets", "PrePost+", "FIN", "DFIN", "NegFIN")  # LCMFreq takes ten times as long
SPMF_TIMEOUT_SECONDS = 20
MLXTEND_TIMEOUT_SECONDS = 120


def run_suite(workspace):
    yield from measure_merging(workspace)
    yield from measure_default_clustering(workspace)
    if (spmf := importlib.util.find_spec("spmf")) and spmf.origin:
        jar = Path(spmf.origin).parent / "binaries/spmf.jar"
        yield from compare_high_utility_mining(workspace, jar)
        yield from compare_frequent_mining(workspace, jar)
    yield from measure_out_of_core(workspace)


def read_retail_utilities(data_directory, count=None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the offsets, items and utilities of the first `count` baskets."""
    offsets, items = convert_to_csr(read_retail_baskets(data_directory, count))
    price_table = np.loadtxt(data_directory / "retail_prices.csv", np.int64, delimiter=",", skiprows=1)
    prices = price_table[np.argsort(price_table[:, 0]), 1]
    return offsets, items, prices[items]


def measure_merging(workspace):
    sample = read_retail_utilities(workspace.data_directory, 20_000)
    merge_with_dense_matrix(*read_retail_utilities(workspace.data_directory, 10), MIN_AFFINITY)  # compiles it
    sparse = measure_call(lambda: merge_transactions(*sample, MIN_AFFINITY))
    dense = measure_call(lambda: merge_with_dense_matrix(*sample, MIN_AFFINITY), repeats=1)
    assert abs(len(sparse.output.first) - dense.output) < 200  # float32 rounding breaks ties differently
    yield format_speedup("merging 20,000 retail baskets down to 0.1", sparse, "a dense matrix in numba", dense)
    process = measure_process(sys.executable, "-m", __name__, workspace.data_directory)
    seconds, megabytes = map(float, process.output.split())
    yield format_single_value("merging all 88,162", f"{seconds:.3g} s, {megabytes:.0f} MB beyond the loaded process")


def print_merging_cost(data_directory):
    """Print the seconds and the additional peak megabytes of merging all baskets. This needs its own Linux process."""
    transactions = read_retail_utilities(data_directory)
    merge_transactions(*read_retail_utilities(data_directory, 1000), MIN_AFFINITY)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    initial_megabytes = read_status_megabytes("VmRSS")
    measurement = measure_call(lambda: merge_transactions(*transactions, MIN_AFFINITY), repeats=1)
    print(measurement.seconds, read_status_megabytes("VmHWM") - initial_megabytes)


def read_status_megabytes(key):
    [kilobytes] = re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) / 1e3


def measure_default_clustering(workspace):
    file = workspace.data_directory / "online_retail.parquet"
    columns = {"item": "StockCode", "quantity": "Quantity", "price": "UnitPrice"}
    cases: dict[str, dict] = {"invoices": {"id": "InvoiceNo"}, "customers": {"id": "CustomerID", "clusters": 10}}
    for name, options in cases.items():
        measurement = measure_call(partial(workspace.call_function, bigtx.utility, file, **columns, **options))
        sizes = pd.read_parquet(workspace.output_directory / "clusters.parquet")["size"]
        clusters = f"{len(sizes)} clusters of {sizes.min():,} to {sizes.max():,}"
        value = f"{measurement}, {clusters}, {measurement.output['utility_share']:.0%} of the value"
        yield format_single_value(f"`utility` on Online Retail's {name}", value)


def measure_mining(workspace, file, **options):
    """Return the measurements on a store of `file` and on `file` itself. Removing the last result is not timed."""
    read_options: dict = {"layout": "basket"} if file.suffix == ".dat" else {}
    store = workspace.clear_directory("store")
    bigtx.ingest(file, store, **read_options)

    def measure_input(path, **keywords):
        calls = (partial(bigtx.itemsets, path, workspace.clear_directory(), **keywords) for _ in range(7))
        return min(measure_call(call, repeats=1) for call in calls)

    return measure_input(store, **options), measure_input(file, **options, **read_options)


def measure_spmf(workspace, jar, algorithms, file, threshold, expected_count):
    """Return the name and the measurement of the fastest of `algorithms` in a warm JVM, from text to text."""
    java_source = Path(__file__).parents[1] / "peers/WarmSpmf.java"
    output_file = workspace.work_directory / "spmf.txt"
    measurements = {}
    for algorithm in algorithms:
        with suppress(subprocess.TimeoutExpired):
            argv = ["java", "-XX:+UseSerialGC", "-cp", jar, java_source, algorithm, file, output_file, threshold]
            process = subprocess.run(argv, capture_output=True, text=True, check=True, timeout=SPMF_TIMEOUT_SECONDS)
            assert output_file.read_bytes().count(b"\n") == expected_count, algorithm
            measurements[f"SPMF {algorithm}"] = Measurement(float(process.stdout.split()[-1]))
    return min(measurements.items(), key=lambda pair: pair[1])


def write_spmf_utilities(data_directory, path):
    offsets, items, utilities = read_retail_utilities(data_directory)
    with path.open("w") as file:
        for start, end in pairwise(offsets):
            item_text = " ".join(map(str, items[start:end] + 1))  # SPMF has no item 0
            utility_text = " ".join(map(str, utilities[start:end]))
            file.write(f"{item_text}:{utilities[start:end].sum()}:{utility_text}\n")


def compare_high_utility_mining(workspace, jar):
    retail_file = workspace.ensure_input("retail.txt", partial(write_spmf_utilities, workspace.data_directory))
    for name, phi in HIGH_UTILITY_CASES:
        file = retail_file if name == "retail" else workspace.data_directory / f"{name}_utility.txt"
        from_store, from_text = measure_mining(workspace, file, phi=phi)
        spmf = measure_spmf(workspace, jar, SPMF_HIGH_UTILITY_ALGORITHMS, file, str(phi), from_store.output["itemsets"])
        yield format_speedup(f"{name} at {phi:,}, from a store ({from_text} from text)", from_store, *spmf)


def compare_frequent_mining(workspace, jar):
    for name, file_name, support in FREQUENT_CASES:
        lines = (workspace.data_directory / file_name).read_text().splitlines()
        baskets = [sorted({int(item) + 1 for item in line.partition(":")[0].split()}) for line in lines]
        file = workspace.ensure_input(f"frequent-{name}.dat", partial(Path.write_text, data=format_baskets(baskets)))
        from_store, from_text = measure_mining(workspace, file, min_support=support)
        count = from_store.output["itemsets"]
        relative_support = (support - 0.5) / len(baskets)
        title = f"{name}, {count:,} itemsets in {support} transactions or more, from a store ({from_text} from text)"
        spmf = measure_spmf(workspace, jar, SPMF_FREQUENT_ALGORITHMS, file, f"{relative_support:.12f}", count)
        yield format_speedup(title, from_store, *spmf)
        yield format_speedup("the same", from_store, *measure_mlxtend(file, relative_support, count))


def measure_mlxtend(file, relative_support, expected_count):
    """Return the name and the measurement of fpgrowth on a prepared frame, or of the timeout if it takes longer."""
    argv = [sys.executable, "-m", "benchmarks.peers.fpgrowth", file, str(relative_support)]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        assert process.stdout.readline() == "ready\n"
        try:
            seconds, count = process.communicate(timeout=MLXTEND_TIMEOUT_SECONDS)[0].split()
        except subprocess.TimeoutExpired:
            process.kill()
            return "mlxtend's fpgrowth, stopped after", Measurement(MLXTEND_TIMEOUT_SECONDS)
    assert int(count) == expected_count
    return "mlxtend's fpgrowth", Measurement(float(seconds))


def measure_out_of_core(workspace, copy_count=200):
    """Mine `copy_count` copies of retail.dat, which have the same itemsets at `copy_count` times the threshold."""
    file = workspace.data_directory / "retail.dat"
    large_file = workspace.ensure_input(
        f"retail-{copy_count}.dat", lambda path: path.write_bytes(file.read_bytes() * copy_count)
    )
    cases = {  # the flags end with the threshold's
        "by value": (("--prices", workspace.data_directory / "retail_prices.csv", "--phi"), 50_000),
        "by support, with rules": (("--min-confidence", 0.5, "--min-support"), 20),
    }
    for name, (flags, threshold) in cases.items():
        expected = workspace.run_command("itemsets", file, *flags, threshold).output
        large_run = workspace.run_command(
            "itemsets", large_file, *flags, copy_count * threshold, "--workers", 2, "--memory-limit", "1GB"
        )
        assert large_run.output["itemsets"] == expected["itemsets"]
        assert large_run.output.get("rules") == expected.get("rules")
        assert large_run.output["itemsets_utility"] == copy_count * expected["itemsets_utility"]
        title = f"retail.dat {copy_count} times {name}, 2 workers of 1 GB"
        yield format_single_value(title, f"{large_run}, the same {expected['itemsets']:,} itemsets")


if __name__ == "__main__":
    print_merging_cost(Path(sys.argv[1]))
