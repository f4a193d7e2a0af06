"""Options, sample data and serializers that the tests of inputs share."""

import csv
import io
import shlex
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bigtx.cli import build_parser
from bigtx.execution.executor import SerialExecutor
from bigtx.io.discovery import find_input_files
from bigtx.io.reader import open_input
from bigtx.io.rows import ReadStatistics
from bigtx.io.schema import InputSchema
from bigtx.options.input import ReadOptions

INPUTS = Path(__file__).parents[1] / "fixtures" / "inputs"
SHOP_COUNTS = (30, 15, 93)  # transactions, items and entries of most files in INPUTS
LONG = {"id": "id", "item": "item"}
PRICED = LONG | {"price": "price"}
SIMPLE = {"1": {"a", "b"}, "2": {"c"}}
WORDS = ["whole milk", "yogurt", "soda", "other vegetables", "bottled beer", "tropical fruit", "sausage", "pip fruit"]
_rng = np.random.default_rng(0)
BASKETS = [_rng.choice(WORDS, _rng.integers(1, 6), replace=False).tolist() for _ in range(40)]


def parse_flags(flags):
    """Convert the command-line options of `ingest` to keywords."""
    arguments = vars(build_parser().parse_args(["ingest", "in", "-o", "out", *shlex.split(flags)]))
    return {name: value for name, value in arguments.items() if name not in ("command", "inputs", "output")}


def open_path(path, executor=None, **options):
    return open_input(executor or SerialExecutor(), find_input_files([str(path)]), InputSchema(ReadOptions(**options)))


def read_records(input_reader):
    """Return the records of each chunk."""
    return [table for reader in input_reader.readers for table in reader(ReadStatistics())]


def count_contents(transactions):
    """Return the numbers of transactions, items and entries, and the total utility if there are utilities."""
    baskets = list(transactions.values())
    counts = (len(baskets), len(set().union(*baskets)), sum(map(len, baskets)))
    if isinstance(baskets[0], dict):
        return (*counts, sum(sum(basket.values()) for basket in baskets))
    return counts


def to_lines(rows, separator=","):
    """Join the cells without any quoting."""
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def to_csv(rows, **options):
    buffer = io.StringIO()
    csv.writer(buffer, **options).writerows(rows)
    return buffer.getvalue()


def to_parquet(columns):
    buffer = io.BytesIO()
    pq.write_table(pa.table(columns), buffer, row_group_size=2)
    return buffer.getvalue()
