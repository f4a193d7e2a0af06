import gzip
from collections import Counter, defaultdict

import pandas as pd
import pytest

import bigtx
from tests.datasets import generate_planted_baskets
from tests.helpers import LOG_OPTIONS, read_store_contents, write_baskets, write_file

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("partition_size", ["700kB", "128MB"])
def test_contents_do_not_depend_on_partition_size(log, tmp_path, partition_size):
    expected = defaultdict(set)
    for line in log.read_text().splitlines()[1:]:
        user, query = line.split("\t")[:2]
        expected[user].add(query)
    bigtx.ingest(log, tmp_path / "store", partition_size=partition_size, **LOG_OPTIONS)
    assert read_store_contents(tmp_path / "store") == expected
    [data_directory] = (tmp_path / "store/data").iterdir()
    counts = pd.read_parquet(data_directory / "items").set_index("item")["count"]
    assert counts.to_dict() == Counter([*queries for queries in expected.values()])


def test_small_files_share_partitions(tmp_path):
    baskets = generate_planted_baskets(300)[0]
    for index in range(100):
        write_baskets(tmp_path / f"input/{index:03}.dat", baskets[3 * index : 3 * index + 3])
    bigtx.ingest(tmp_path / "input", tmp_path / "store", layout="basket")
    assert read_store_contents(tmp_path / "store") == {str(row): set(basket) for row, basket in enumerate(baskets, 1)}
    assert bigtx.info(tmp_path / "store")["partitions"] <= 6


def test_highly_compressed_input_is_repartitioned(tmp_path):
    rows = [(f"u{row % 500}", f"{row % 7}" * 2000) for row in range(2000)]
    text = "id,item\n" + "".join(f"{user},{item}\n" for user, item in rows)
    path = write_file(tmp_path / "a.csv.gz", gzip.compress(text.encode()))
    bigtx.ingest(path, tmp_path / "store", partition_size="1MB", id="id", item="item")
    assert bigtx.info(tmp_path / "store")["partitions"] >= 4
    contents = read_store_contents(tmp_path / "store")
    assert {(user, item) for user, items in contents.items() for item in items} == set(rows)
