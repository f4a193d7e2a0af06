"""Split boundaries, size estimates, and the number of tasks."""

import gzip
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bigtx.execution.executor import SerialExecutor
from bigtx.io.sources.text import WINDOW_BYTES
from tests.helpers import ingest_transactions, write_file
from tests.io.helpers import LONG, open_path, read_records


@pytest.mark.kernels
@given(st.lists(st.text('a,"\\\n ', max_size=12), min_size=1, max_size=12), st.booleans())
def test_span_boundaries_are_record_starts(cells, backslashes):
    def format_line(cell):
        escaped = cell.replace("\\", "\\\\").replace('"', '\\"') if backslashes else cell.replace('"', '""')
        return f'1,"x{escaped}"\n' if set(cell) - {"a"} else f"1,x{cell}\n"

    lines = ["id,item\n", *map(format_line, cells)]
    with tempfile.TemporaryDirectory() as directory:
        input_reader = open_path(write_file(Path(directory, "a.csv"), "".join(lines)), backslashes=backslashes, **LONG)
        source = input_reader.readers[0].split.source
        boundaries = {source.find_span_boundary(offset) for offset in range(source.start_offset, source.file.size)}
        items = {item for table in read_records(input_reader) for row in table["items"].to_pylist() for item in row}
    assert boundaries <= {None, *np.cumsum(list(map(len, lines))).tolist()}
    assert items == {f"x{cell}".strip() for cell in cells}


def test_multiline_cell_longer_than_window_is_not_split(tmp_path):
    long_cell = "Dear all\n" * (WINDOW_BYTES // 3)
    short_rows = "".join(f"u{index},cheap flights\n" for index in range(100))
    file = write_file(tmp_path / "a.csv", f'id,item\n{short_rows}v,"{long_cell}"\nw,b\n')
    transactions = ingest_transactions(file, partition_size="8kB", **LONG)
    assert len(transactions) == 102
    assert transactions["v"] == {long_cell.strip()}


@pytest.mark.parametrize("encoding", ["dictionary", "delta", "short values first", "gzip"])
def test_size_estimate_is_of_decoded_input(tmp_path, encoding):
    urls = pa.array([f"https://shop.example/{'x' * 2000}{index}" for index in range(400)] + ["short"])
    url_indices = np.arange(20_000) % 400
    if encoding == "short values first":
        url_indices[:5000] = 400
    table = pa.table({"id": np.arange(20_000), "item": urls.take(url_indices)})
    if encoding == "gzip":
        text = "id,item\n" + "".join(f"{row['id']},{row['item']}\n" for row in table.to_pylist())
        file = write_file(tmp_path / "a.csv.gz", gzip.compress(text.encode(), 1))
    else:
        file = tmp_path / "a.parquet"
        delta_options = {"use_dictionary": False, "column_encoding": {"item": "DELTA_BYTE_ARRAY"}}
        pq.write_table(table, file, compression="zstd", **(delta_options if encoding == "delta" else {}))
    input_reader = open_path(file, partition_size="16MB", **LONG)
    assert file.stat().st_size < table.nbytes / 30
    assert 0.9 < input_reader.size / table.nbytes < 1.5
    assert max(records.nbytes for records in read_records(input_reader)) < 1_200_000


class CountingExecutor(SerialExecutor):
    task_count = 0

    def submit(self, function, /, *args, **kwargs):
        self.task_count += 1
        return super().submit(function, *args, **kwargs)


def test_many_small_files_take_few_tasks_and_keep_their_order(tmp_path):
    for index in range(300):
        write_file(tmp_path / f"{index}.txt", f"first,item {index}\n" + ("first\n" if index % 2 else ""))
    executor = CountingExecutor()
    input_reader = open_path(tmp_path, executor, layout="basket")
    assert 0 < executor.task_count < 10
    assert len(input_reader.plan.group_splits(executor)) < 10
    second_items = [records["items"][0][1].as_py() for records in read_records(input_reader)]
    assert second_items == [f"item {index}" for index in range(300)]
