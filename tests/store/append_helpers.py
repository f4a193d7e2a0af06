"""Helpers for the tests of appends, merges and migration."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from bigtx.execution.executor import SerialExecutor
from bigtx.store.manifest import open_manifest
from bigtx.store.merge import open_store
from tests.helpers import decode_store, write_file

LONG = {"id": "id", "item": "item"}
PRICED = LONG | {"price": "price"}
FIXTURES = Path(__file__).parents[1] / "fixtures"


class MergedContents(NamedTuple):
    transactions: dict
    items: list  # in the order of their codes
    other_columns: dict
    totals: object
    left_out: dict


def read_merged(path, partition_size=None):
    """Return a store's contents as a method sees them."""
    with tempfile.TemporaryDirectory() as scratch_directory:
        store, left_out = open_store(SerialExecutor(), open_manifest(str(path)), scratch_directory, partition_size)
        items = pa.concat_tables(map(store.read_bucket, store.buckets))["item"].to_pylist()
        rows = pa.concat_tables(map(store.read_partition, store.partitions)).drop_columns("items").to_pylist()
        other_columns = {row.pop("id"): {name: row[name] for name in row.keys() - {"utilities"}} for row in rows}
        return MergedContents(decode_store(store), items, other_columns, store.get_totals(), left_out)


def write_rows(path, *lines, header="id,item"):
    return write_file(path, "".join(f"{line}\n" for line in (header, *lines)))
