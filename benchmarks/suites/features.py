"""Segments, tables and nightly work at two sizes ten times apart, in a warm process"""

import shutil
from datetime import date, timedelta
from functools import cache, partial

import numpy as np
import pandas as pd

import bigtx
from benchmarks.datasets import generate_topic_baskets
from benchmarks.harness import GROWTH_COLUMNS, measure_growth

COLUMNS = GROWTH_COLUMNS
CUSTOMER_COUNT = 500_000
DAY_COUNT = 360
ROWS_PER_CUSTOMER = 10
FIRST_DAY = date(2026, 1, 1)
LONG_OPTIONS: dict = {"id": "customer", "item": "product"}
PRICE_OPTIONS = LONG_OPTIONS | {"quantity": "quantity", "price": "price"}


def run_suite(workspace):
    yield from measure_features(workspace)
    yield from measure_daily_appends(workspace)


@cache
def generate_sales(customer_count, topic_count=50):
    """Return a long frame with product names of 60 characters, 900 towns and 365 days."""
    rng = np.random.default_rng(0)
    codes, products = pd.factorize(generate_topic_baskets(rng, customer_count, ROWS_PER_CUSTOMER, topic_count).ravel())
    names = np.array([f"{rng.bytes(26).hex()} {product:07}" for product in products], object)
    customers = np.arange(customer_count).repeat(ROWS_PER_CUSTOMER)
    return pd.DataFrame(
        {
            "customer": customers,
            "product": names[codes],
            "town": customers % 900,
            "day": np.datetime64(FIRST_DAY) + rng.integers(0, 365, len(codes)),
            "quantity": rng.integers(1, 9, len(codes)),
            "price": (codes % 500 + 1) / 4,
        }
    )


def get_sales_file(workspace, customer_count, topic_count=50):
    return workspace.ensure_input(
        f"sales-{customer_count}-{topic_count}.csv",
        lambda path: generate_sales(customer_count, topic_count).to_csv(path, index=False),
    )


def measure_features(workspace):
    get_file = partial(get_sales_file, workspace)

    @cache
    def get_output(function, size):
        directory = workspace.clear_directory(f"{function.__name__}-{size}")
        function(get_file(size), directory, **LONG_OPTIONS)
        return directory

    get_store = partial(get_output, bigtx.ingest)
    get_result = partial(get_output, bigtx.run)

    def prepare_call(function, get_input, **options):
        return lambda size: partial(workspace.call_function, function, get_input(size), **options)

    def prepare_command(size):
        return partial(workspace.run_command, "run", get_file(size), "--id", "customer", "--item", "product")

    def prepare_fit(size):
        return partial(bigtx.CLOPE(**LONG_OPTIONS).fit, generate_sales(size))

    def prepare_warm_start(size):
        return partial(workspace.call_function, bigtx.run, get_store(size), previous=get_result(size))

    def prepare_export(size):
        result = get_result(size)
        return lambda: bigtx.export(result, workspace.clear_directory() / "a.csv")

    def prepare_forget(size):
        id_file = workspace.work_directory / "ids.txt"
        id_file.write_text("".join(f"{customer}\n" for customer in range(0, size, 100)))
        originals = [get_store(size), get_result(size)]
        return lambda: bigtx.forget(
            [shutil.copytree(path, workspace.clear_directory(f"copy-{path.name}")) for path in originals], ids=id_file
        )

    def prepare_predict(size):
        baskets = generate_sales(size)["product"].to_numpy().reshape(-1, ROWS_PER_CUSTOMER).tolist()
        return partial(bigtx.load(get_result(size)).predict, baskets)

    cases = {
        "`run` from a CSV file": prepare_call(bigtx.run, get_file, **LONG_OPTIONS),
        "the same as a command": prepare_command,
        "the same on a frame": prepare_call(bigtx.run, generate_sales, **LONG_OPTIONS),
        "the same as `CLOPE.fit` on a frame": prepare_fit,
        "`run` with prices, `--time`, and `--by` of 900 values": prepare_call(
            bigtx.run, get_file, by="town", time="day", **PRICE_OPTIONS
        ),
        "`run` with a topic for each 100 customers": prepare_call(
            bigtx.run, lambda size: get_file(size, size // 100), **LONG_OPTIONS
        ),
        "`ingest --where`": prepare_call(bigtx.ingest, get_file, where="quantity>2", **LONG_OPTIONS),
        "`run --clusters 10`, from a store": prepare_call(bigtx.run, get_store, clusters=10),
        "`run --previous`": prepare_warm_start,
        "`utility` with prices": prepare_call(bigtx.utility, get_file, **PRICE_OPTIONS),
        "`itemsets` with rules": prepare_call(bigtx.itemsets, get_store, min_support=0.0005, min_confidence=0.5),
        "`export` of a result to CSV": prepare_export,
        "`forget` of 1% in a store and a result": prepare_forget,
        "`bigtx.load(...).predict`": prepare_predict,
    }
    for title, prepare in cases.items():
        yield measure_growth(title, CUSTOMER_COUNT, prepare)


def write_daily_files(directory):
    directory.mkdir()
    for day, sales in generate_sales(100_000).groupby("day"):
        sales.to_csv(directory / f"{day:%F}.csv", index=False)


def measure_daily_appends(workspace):
    files = sorted(workspace.ensure_input("sales-days", write_daily_files).iterdir())

    def append_days(day_count):
        store = workspace.clear_directory(f"days-{day_count}")
        for index, file in enumerate(files[:day_count]):
            bigtx.ingest(file, store, append=True, day=str(FIRST_DAY + timedelta(index)), **LONG_OPTIONS)

    def cluster_store(day_count):
        workspace.call_function(bigtx.run, workspace.work_directory / f"days-{day_count}")

    yield measure_growth("appending day after day (size in days)", DAY_COUNT, lambda size: partial(append_days, size))
    yield measure_growth("`run` on that store", DAY_COUNT, lambda size: partial(cluster_store, size))
