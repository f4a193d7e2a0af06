"""The shuffle gives each reader the same rows, whether or not they pass through relays."""

import os
import tempfile
from itertools import pairwise
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bigtx
from bigtx.execution import shuffle
from bigtx.utils.arrays import TEXT
from tests.helpers import LOG_OPTIONS, ingest_transactions, read_store_contents

pytestmark = pytest.mark.kernels


def run_shuffle(row_counts, directory):
    """Shuffle `row_counts[writer][partition]` rows. Return the writers' files and the partitions' inputs."""
    files = []
    for writer, counts in enumerate(row_counts):
        rows = [f"{writer}-{partition}-{row}" for partition, count in enumerate(counts) for row in range(count)]
        table = pa.table({"row": pa.array(rows, TEXT)})
        files.append(shuffle.write_shuffle_file(f"{directory}/{writer}", table, np.cumsum([0, *counts])))
        assert shuffle.read_shuffle_file(files[-1]) == table
    return files, shuffle.shuffle_partitions(files)


@settings(max_examples=30)
@given(st.integers(1, 6), st.integers(1, 30), st.sampled_from([2, 3, 8, 512]), st.integers(0, 99))
def test_partition_gets_its_rows_in_writer_order(writer_count, partition_count, max_slices, seed):
    row_counts = np.random.default_rng(seed).integers(0, 3, (writer_count, partition_count))
    with (
        tempfile.TemporaryDirectory() as directory,
        patch.multiple(shuffle, MAX_LOCAL_SLICES=max_slices, MIN_RELAY_BYTES=1),
    ):
        _, inputs = run_shuffle(row_counts, directory)
        assert len(inputs) == partition_count
        for partition, shuffle_input in enumerate(inputs):
            expected = [
                [f"{writer}-{partition}-{row}" for row in range(count)]
                for writer, count in enumerate(row_counts[:, partition])
            ]
            batch, offsets = shuffle_input.read_with_offsets()
            assert batch.schema.names == ["row"]
            assert [batch["row"][start:end].to_pylist() for start, end in pairwise(offsets)] == expected
            assert [part["row"].to_pylist() for part in shuffle_input.read_by_writer()] == expected


def test_reads_and_offsets_do_not_grow_quadratically(tmp_path):
    with patch.multiple(shuffle, MAX_LOCAL_SLICES=8, MIN_RELAY_BYTES=1):
        files, inputs = run_shuffle(np.full((64, 64), 20), tmp_path)
    assert max(len(file.offsets) for file in files) == 9
    assert sum(len(shuffle_input.ranges) for shuffle_input in inputs) < 64 * 12
    shuffle.remove_shuffle_files(inputs)
    assert not os.listdir(tmp_path)


def test_store_is_built_and_exported_through_relays(log, tmp_path):
    expected = ingest_transactions(log, **LOG_OPTIONS)
    with patch.object(shuffle, "MAX_LOCAL_SLICES", 3):
        assert bigtx.ingest(log, tmp_path / "store", partition_size="1MB", **LOG_OPTIONS)["transactions"] == 3000
        bigtx.export(tmp_path / "store", tmp_path / "export.parquet")
    assert bigtx.info(tmp_path / "store")["partitions"] > 9
    assert read_store_contents(tmp_path / "store") == expected
    assert ingest_transactions(tmp_path / "export.parquet") == expected
