"""`holders/` has each item that a result names, and no other."""

import pandas as pd
import pytest

import bigtx
from bigtx.results.holders import read_holders
from tests.datasets import generate_planted_baskets
from tests.helpers import find_files_containing, read_assignments, write_file


def read_dictionary(store):
    return [item for bucket in store.buckets for item in store.read_bucket(bucket, "item")["item"].to_pylist()]


def test_holders_have_the_entries_of_the_model_items(tmp_path):
    baskets = generate_planted_baskets(3000)[0]
    baskets = [[*basket, *(f"once-{row}-{index}" for index in range(50))] for row, basket in enumerate(baskets)]
    bigtx.run(baskets, tmp_path / "result", clusters=4, repulsion=2, partition_size="8MB")
    store = read_holders(tmp_path / "result").store
    assert len(store.buckets) > 1
    dictionary = read_dictionary(store)
    model_items = set(pd.read_parquet(tmp_path / "result/model/items").item)
    assert sorted(dictionary) == sorted(model_items)
    rows = [row for partition in store.partitions for row in store.read_partition(partition).to_pylist()]
    expected = {str(number): model_items.intersection(basket) for number, basket in enumerate(baskets, 1)}
    assert {row["id"]: {dictionary[code] for code in row["items"]} for row in rows} == expected


def test_shared_transaction_stays_if_the_other_person_has_no_named_item(tmp_path):
    baskets = generate_planted_baskets(200)[0]
    rows = [(f"q{index}", item, f"u{index}") for index, basket in enumerate(baskets) for item in basket]
    rows += [("shared", "g0-1", "zelda"), ("shared", "typed-once", "bob")]
    result = tmp_path / "result"
    frame = pd.DataFrame(rows, columns=["query", "item", "who"])
    bigtx.run(frame, result, id="query", item="item", person="who", clusters=4, repulsion=2)
    assert "typed-once" not in read_dictionary(read_holders(result).store)
    bigtx.forget(result, persons=write_file(tmp_path / "persons.txt", "zelda"))
    assert "shared" in read_assignments(result).index
    bigtx.forget(result, persons=write_file(tmp_path / "persons.txt", "bob"))
    assert "shared" not in read_assignments(result).index


@pytest.mark.parametrize("partition_size", ["128MB", "1kB"])
def test_named_items_outside_the_model_can_be_erased(tmp_path, partition_size):
    rows = [(f"u{index}", item, 10) for index in range(200) for item in ("tea", "jam")]
    rows += [("zelda", f"secret-{index}", 9000) for index in range(8)]
    result = tmp_path / "result"
    options = {"id": "user", "item": "item", "price": "price", "partition_size": partition_size}
    frame = pd.DataFrame(rows, columns=["user", "item", "price"])
    bigtx.utility(frame, result, sample=20, phi=5, max_length=1, **options)
    assert set(pd.read_parquet(result / "model/items").item) == {"tea", "jam"}
    assert set(read_dictionary(read_holders(result).store)) == set(frame.item)
    bigtx.forget(result, ids=write_file(tmp_path / "ids.txt", "zelda"))
    assert find_files_containing(result, "secret") == []
