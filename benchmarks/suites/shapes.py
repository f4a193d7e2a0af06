"""Every command and estimator at two sizes ten times apart, in a warm process"""

import gzip
from functools import partial

import numpy as np
import pandas as pd

import bigtx
from benchmarks.datasets import generate_topic_baskets
from benchmarks.harness import GROWTH_COLUMNS, measure_growth
from bigtx.cluster.base import parse_summary
from bigtx.report.page import write_report

COLUMNS = GROWTH_COLUMNS
BASKET_COUNT = 500_000
SMALL_BASKET_COUNT = 5000  # of an appended batch, and of the training data for `predict`


def generate_dense_table(rng, size):
    """Return 12 columns of 7 values: copies of 30 prototype rows, with 30% noise."""
    prototypes = rng.integers(0, 7, (30, 12))[rng.integers(0, 30, size)]
    return np.where(rng.random((size, 12)) < 0.3, rng.integers(0, 7, (size, 12)), prototypes) + 7 * np.arange(12)


def generate_universal_item(rng, size):
    return np.column_stack([np.full(size, -1), generate_topic_baskets(rng, size, 6, size // 100)])


def generate_many_items(rng, size):
    return generate_topic_baskets(rng, size, 5, size // 38, items_per_topic=6)


# The larger size, the generator, and whether `run` cleanses.
SHAPES = {
    "long baskets": (20_000, partial(generate_topic_baskets, length=400, items_per_topic=2000), True),
    "a dense table": (1_000_000, generate_dense_table, True),
    "one item in every basket": (500_000, generate_universal_item, False),
    "one huge cluster": (1_000_000, partial(generate_topic_baskets, length=8, topic_count=1, items_per_topic=30), True),
    "no shared items": (1_000_000, lambda _, size: np.arange(3 * size).reshape(size, 3), False),
    "2.7 million baskets of 350,000 items": (2_700_000, generate_many_items, True),
}


def run_suite(workspace):
    for name, shape in SHAPES.items():
        yield from measure_shape(workspace, name, *shape)
    yield from measure_interfaces(workspace)


def get_basket_file(workspace, name, generate, size):
    def write_file(path):
        pd.DataFrame(generate(np.random.default_rng(0), size)).to_csv(path, sep=" ", header=False, index=False)

    return workspace.ensure_input(f"{name.replace(' ', '-')}-{size}.dat", write_file)


def measure_shape(workspace, name, larger_size, generate, cleanse):
    def prepare_call(function, size):
        file = get_basket_file(workspace, name, generate, size)
        return partial(workspace.call_function, function, file, layout="basket")

    functions = {
        "run": partial(bigtx.run, cleanse=cleanse),
        "utility": bigtx.utility,
        "itemsets --top 100": partial(bigtx.itemsets, top=100),
    }
    for command, function in functions.items():
        yield measure_growth(f"{name}: `{command}`", larger_size, partial(prepare_call, function))


def measure_interfaces(workspace):
    cases_by_size = {size: prepare_cases(workspace, size) for size in (BASKET_COUNT // 10, BASKET_COUNT)}
    for title in cases_by_size[BASKET_COUNT]:
        yield measure_growth(title, BASKET_COUNT, lambda size, title=title: cases_by_size[size][title])


def prepare_cases(workspace, size):
    """Return the functions to time, by title."""
    generate = partial(generate_topic_baskets, length=10)
    file = get_basket_file(workspace, "topics", generate, size)
    gzip_file = workspace.ensure_input(
        f"{file.name}.gz", lambda path: path.write_bytes(gzip.compress(file.read_bytes(), 1))
    )
    daily_files = [get_basket_file(workspace, f"day-{day}", generate, SMALL_BASKET_COUNT) for day in range(2)]
    job_file = workspace.work_directory / f"job-{size}.toml"
    job_file.write_text(
        f'[[stage]]\ncommand = "clope"\ninputs = "{file}"\noutput = "out"\nlayout = "basket"\nrepulsion = 1.3'
    )

    store, append_store, clope_result, result = (
        workspace.clear_directory(f"{name}-{size}") for name in ("store", "append-store", "clope", "result")
    )
    bigtx.ingest(file, store, layout="basket")
    bigtx.ingest(file, append_store, layout="basket")
    bigtx.clope(store, clope_result, repulsion=1.3)
    summary = parse_summary(bigtx.run(store, result))

    table = generate(np.random.default_rng(0), size)
    baskets = table.tolist()
    clope = bigtx.CLOPE(repulsion=1.3).fit(baskets[:SMALL_BASKET_COUNT])
    utility = bigtx.UtilityClustering().fit(baskets[:SMALL_BASKET_COUNT])
    attractors = bigtx.KAttractors().fit(table[:SMALL_BASKET_COUNT])

    def run_job():
        workspace.clear_directory()
        bigtx.job(job_file)

    call = workspace.call_function
    return {
        "`ingest`": lambda: call(bigtx.ingest, file, layout="basket"),
        "`ingest`, gzip": lambda: call(bigtx.ingest, gzip_file, layout="basket"),
        "`ingest --append` of 5,000 more": lambda: bigtx.ingest(daily_files.pop(), append_store, append=True),
        "`info`": lambda: bigtx.info(store),
        "`cleanse`": lambda: call(bigtx.cleanse, store),
        "`clope`": lambda: call(bigtx.clope, store),
        "`consolidate`": lambda: call(bigtx.consolidate, clope_result, store),
        "`assign`": lambda: call(bigtx.assign, result, store),
        "`sample`": lambda: call(bigtx.sample, store, fraction=0.1),
        "`utility`": lambda: call(bigtx.utility, store),
        "`itemsets --top 100`": lambda: call(bigtx.itemsets, store, top=100),
        "`attractors`": lambda: call(bigtx.attractors, file, header=False),
        "`export` to CSV": lambda: bigtx.export(store, workspace.clear_directory() / "out.csv"),
        "`export` to Parquet": lambda: bigtx.export(store, workspace.clear_directory() / "out.parquet"),
        "`export` to SPMF": lambda: bigtx.export(store, workspace.clear_directory() / "out.spmf"),
        "the report": lambda: write_report(str(result), summary),
        "CLOPE at r = 1.3 as a command": lambda: workspace.run_command(
            "clope", file, "--layout", "basket", "--repulsion", 1.3
        ),
        "the same as a function": lambda: call(bigtx.clope, file, repulsion=1.3, layout="basket"),
        "the same as a job": run_job,
        "the same as `CLOPE.fit` on lists": lambda: bigtx.CLOPE(repulsion=1.3).fit(baskets),
        "`CLOPE.predict`": lambda: clope.predict(baskets),
        "`Cleanser.fit_transform`": lambda: bigtx.Cleanser().fit_transform(baskets),
        "`UtilityClustering.fit`": lambda: bigtx.UtilityClustering().fit(baskets),
        "`UtilityClustering.predict`": lambda: utility.predict(baskets),
        "`KAttractors.fit`": lambda: bigtx.KAttractors().fit(table),
        "`KAttractors.predict`": lambda: attractors.predict(table),
    }
