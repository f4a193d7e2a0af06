"""Helpers that run commands, and read their outputs with Arrow and pandas, independently of bigtx's readers."""

import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bigtx import InputError
from bigtx.execution.executor import SerialExecutor
from bigtx.io.discovery import find_input_files
from bigtx.io.schema import InputSchema
from bigtx.options.input import ReadOptions
from bigtx.store.build import build_temporary_store

LOG_OPTIONS = {"id": "AnonID", "item": "Query"}
MUSHROOM_OPTIONS = {"layout": "table", "header": False, "label": 1}
INVOICE_OPTIONS = {"id": "InvoiceNo", "item": "StockCode"}
PRICED_INVOICE_OPTIONS = INVOICE_OPTIONS | {"quantity": "Quantity", "price": "UnitPrice"}


def skip_unless_ci(reason):
    """Skip a test whose prerequisite is missing. In CI, where a skip would go unnoticed, fail it."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def build_argv(*arguments):
    return [sys.executable, "-m", "bigtx", *map(str, arguments)]


def run_command(*arguments, status=0, **kwargs):
    """Run bigtx in a subprocess, and assert that it exits with `status` and without a traceback."""
    process = subprocess.run(build_argv(*arguments), capture_output=True, text=True, timeout=300, **kwargs)
    assert process.returncode == status, process.stderr
    assert "Traceback" not in process.stderr
    return process


@contextmanager
def assert_refused(pattern):
    """Expect an InputError whose message, as the command line shows it, matches `pattern`."""
    with pytest.raises(InputError) as error_info:
        yield
    message = error_info.value.format_for_command_line()
    assert re.search(pattern, message), message


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_baskets(path, baskets):
    return write_file(path, "".join(" ".join(map(str, basket)) + "\n" for basket in baskets))


def decode_transactions(transaction_table, item_table, scale):
    """Return {id: set of items}, or {id: {item: utility}} if `scale` is not None. Assert the store's invariants."""
    item_texts = item_table["item"].to_pylist()
    counts = Counter(code for codes in transaction_table["items"].to_pylist() for code in codes)
    assert item_table["count"].to_pylist() == [counts.get(code) for code in range(len(item_texts))]
    transactions = {}
    for row in transaction_table.to_pylist():
        assert row["id"] not in transactions
        assert row["items"] == sorted(set(row["items"]))
        items = [item_texts[code] for code in row["items"]]
        if scale is None:
            transactions[row["id"]] = set(items)
        else:
            utilities = (Decimal(utility).scaleb(-scale) for utility in row["utilities"])
            transactions[row["id"]] = dict(zip(items, utilities, strict=True))
    return transactions


def decode_store(store):
    """Apply `decode_transactions` to a `Store`."""
    transaction_table = pa.concat_tables(map(store.read_partition, store.partitions))
    item_table = pa.concat_tables(map(store.read_bucket, store.buckets))
    return decode_transactions(transaction_table, item_table, store.utility_scale)


def read_batch_contents(directory, scale):
    """Apply `decode_transactions` to a data directory of a store."""
    return decode_transactions(pq.read_table(f"{directory}/transactions"), pq.read_table(f"{directory}/items"), scale)


def read_store_contents(store_path):
    """Return the transactions of the store at `store_path`, with its batches merged by id in plain Python."""
    manifest = json.loads(max(Path(store_path, "manifests").glob("[0-9]*.json")).read_text())
    if manifest["data"]:
        layouts = [manifest["data"]]
    else:
        layouts = [batch["data"] for batch in manifest["batches"] if batch["data"]]
    transactions = {}
    for layout in layouts:
        for transaction_id, items in read_batch_contents(Path(store_path, layout["folder"]), layout["scale"]).items():
            if layout["scale"] is None:
                transactions.setdefault(transaction_id, set()).update(items)
            else:
                utilities = transactions.setdefault(transaction_id, {})
                utilities |= {item: utility + utilities.get(item, 0) for item, utility in items.items()}
    return transactions


def ingest_with_statistics(*paths, **options):
    """Ingest `paths` in this thread. Return the decoded transactions and the `left_out` counts."""
    files = find_input_files([str(path) for path in paths])
    schema = InputSchema(ReadOptions(**options))
    with tempfile.TemporaryDirectory() as directory:
        store, left_out, _ = build_temporary_store(SerialExecutor(), files, schema, f"{directory}/store", directory)
        return decode_store(store), left_out


def ingest_transactions(*paths, **options):
    return ingest_with_statistics(*paths, **options)[0]


def read_assignments(result_path, **kwargs):
    frame = pd.read_parquet(f"{result_path}/assignments", **kwargs)
    assert frame.id.is_unique
    return frame.set_index("id").sort_index()


def read_itemsets(result_path):
    """Return {frozenset of items: (utility, support)}."""
    rows = pq.read_table(f"{result_path}/itemsets").to_pylist()
    itemsets = {frozenset(row["items"]): (row["utility"], row["support"]) for row in rows}
    assert len(itemsets) == len(rows)
    return itemsets


def list_hidden_files(directory):
    return [name for name in os.listdir(directory) if name.startswith(".")]


def find_files_containing(directory, text):
    """List the files that contain `text`, also within compressed Parquet. Inputs (.csv and .txt) are ignored."""
    names = []
    for path in directory.rglob("*"):
        if not path.is_file() or path.suffix in (".csv", ".txt"):
            continue
        content = path.read_bytes()
        decoded_rows = str(pq.read_table(path).to_pylist()) if content.startswith(b"PAR1") else ""
        if text.encode() in content or text in decoded_rows:
            names.append(str(path.relative_to(directory)))
    return names


class SimulatedKill(BaseException):
    """Raised in place of the process being killed."""


@contextmanager
def kill_at_step(step):
    """Allow `step` links, renames and removals. All later ones raise SimulatedKill, so that no cleanup runs either."""
    step_counter = itertools.count()

    def wrap_operation(operation):
        def call_or_raise(*args, **kwargs):
            if next(step_counter) >= step:
                raise SimulatedKill
            return operation(*args, **kwargs)

        return call_or_raise

    wrappers = {name: wrap_operation(getattr(os, name)) for name in ("link", "rename", "replace", "unlink")}
    with patch.multiple(os, **wrappers):
        yield
