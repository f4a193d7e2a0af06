"""Inputs that several suites share."""

import math
import subprocess

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score

from benchmarks.peers.held_out import split_unassigned
from bigtx.query_log import HEADER, write_log

LOG_FLAGS = ("--id", "AnonID", "--item", "Query")
BLOB_COLUMNS = list("abcdefghij")


def get_log_files(workspace, user_count=650_000):
    directory = workspace.ensure_input(f"log-{user_count}", lambda path: write_log(path, user_count))
    return sorted(directory.glob("*.tsv"))


def combine_log_files(workspace, files, name, shell_filter="cat"):
    """Return a tenth as many files with the same rows. Each is piped through `shell_filter`."""

    def write_files(directory):
        directory.mkdir()
        output_count = math.ceil(len(files) / 10)
        for index in range(output_count):
            with (directory / f"{10 * index:03}.tsv").open("wb", buffering=0) as output:
                output.write(HEADER)
                script = f'tail -q -n +2 "$@" | {shell_filter}'
                subprocess.run(["sh", "-c", script, "sh", *files[index::output_count]], stdout=output, check=True)

    return sorted(workspace.ensure_input(name, write_files).glob("*.tsv"))


def score_log_labels(labels, files):
    """Return the adjusted Rand index of `labels` against the planted topics of the log `files`."""
    topics = pd.read_parquet(files[0].parent / "truth.parquet").topic
    return adjusted_rand_score(topics, split_unassigned(labels))


def get_blob_file(workspace, million_rows):
    """Return a Parquet file of 8 Gaussian blobs."""

    def write_file(path):
        centers = np.random.default_rng(0).uniform(-10, 10, (8, len(BLOB_COLUMNS)))
        with pq.ParquetWriter(path, pa.schema(dict.fromkeys(BLOB_COLUMNS, pa.float64()))) as writer:
            for seed in range(million_rows):
                points, _ = make_blobs(1_000_000, centers=centers, cluster_std=2, random_state=seed)
                writer.write_table(pa.table(list(points.T), names=BLOB_COLUMNS))

    return workspace.ensure_input(f"blobs-{million_rows}.parquet", write_file)


def read_retail_baskets(data_directory, count=None):
    """Return the first `count` baskets of retail.dat, as sorted lists of integers."""
    lines = (data_directory / "retail.dat").read_text().splitlines()
    return [sorted(map(int, line.split())) for line in lines[:count]]


def convert_to_csr(baskets):
    """Return the int64 offsets and the int32 items."""
    return np.cumsum([0, *map(len, baskets)]), np.concatenate(baskets).astype(np.int32)


def format_baskets(baskets):
    return "".join(" ".join(map(str, basket)) + "\n" for basket in baskets)


def generate_topic_baskets(rng, count, length, topic_count=50, items_per_topic=200):
    """Return items of shape (count, length). Each row draws log-uniformly from the items of one topic."""
    first_items = rng.integers(0, topic_count, (count, 1)) * items_per_topic
    return first_items + (items_per_topic ** rng.random((count, length))).astype(int)
