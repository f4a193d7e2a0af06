"""A store that is built by appends, against one that is built from all files at once."""

import numpy as np
import pytest

import bigtx
from tests.datasets import generate_planted_baskets
from tests.helpers import (
    assert_refused,
    ingest_transactions,
    list_hidden_files,
    read_assignments,
    read_store_contents,
    write_baskets,
    write_file,
)

pytestmark = pytest.mark.kernels

LONG = {"id": "id", "item": "item"}


def write_daily_files(directory, layout):
    rng = np.random.default_rng(0)
    for day in range(7):
        if layout == "long":
            rows = (f"u{user},{item},{item / 4 * 10**-day:f}\n" for user, item in rng.integers(0, 30, (80, 2)))
            yield write_file(directory / f"day{day}.csv", "id,item,price\n" + "".join(rows))
        else:
            yield write_baskets(directory / f"day{day}.dat", generate_planted_baskets(20, seed=day)[0])


@pytest.mark.parametrize("options", [LONG | {"layout": "long", "price": "price"}, {"layout": "basket"}])
def test_seven_appends_equal_one_ingest(tmp_path, options):
    paths = list(write_daily_files(tmp_path, options["layout"]))
    for path in paths:
        bigtx.ingest(path, tmp_path / "all", append=True, **options)
    for path in [*paths[:-1], tmp_path / "day*"]:
        summary = bigtx.ingest(path, tmp_path / "recent", append=True, keep_last=3, **options)

    expected = ingest_transactions(*paths, **options)
    if "id" in options:
        expected_recent = ingest_transactions(*paths[4:], **options)
    else:
        expected_recent = {str(row): expected[str(row)] for row in range(81, 141)}
    assert read_store_contents(tmp_path / "all") == expected
    assert read_store_contents(tmp_path / "recent") == expected_recent
    assert summary["batches"] == 3

    bigtx.run(tmp_path / "all", tmp_path / "from_store")
    bigtx.run(paths, tmp_path / "from_files", **options)
    assert read_assignments(tmp_path / "from_store").equals(read_assignments(tmp_path / "from_files"))


def test_refused_appends_change_nothing_and_replace_does(tmp_path):
    first_path = write_file(tmp_path / "a.csv", "id,item\n1,a\n")
    second_path = write_file(tmp_path / "b.csv", "id,item\n1,b\n")
    store = tmp_path / "store"
    bigtx.ingest(first_path, store, **LONG)
    bigtx.ingest(second_path, store, append=True)
    assert bigtx.ingest(second_path, store, append=True, id="ID", item="Item")["up_to_date"]

    write_file(first_path, "id,item\n2,changed\n")
    with assert_refused(r"a\.csv has changed.*--replace"):
        bigtx.ingest(first_path, store, append=True)
    with assert_refused("--lowercase False, not True"):
        bigtx.ingest(first_path, store, append=True, lowercase=True, **LONG)
    with assert_refused("line 2"):
        bigtx.ingest(write_file(tmp_path / "c.csv", "id,item\n1,2,3\n"), store, append=True)
    assert read_store_contents(store) == {"1": {"a", "b"}}

    bigtx.ingest(first_path, store, append=True, replace=True)
    assert read_store_contents(store) == {"1": {"b"}, "2": {"changed"}}
    assert not list_hidden_files(tmp_path)


def test_separator_inferred_by_an_append_is_saved(tmp_path):
    for day, text in enumerate(["tea\nmilk\n", "tea;whole milk\nbread;tea;jam\njam;milk\n", "rye bread\nwhole milk\n"]):
        bigtx.ingest(write_file(tmp_path / f"{day}.txt", text), tmp_path / "store", append=True, layout="basket")
    contents = read_store_contents(tmp_path / "store")
    assert [contents[row] for row in "367"] == [{"tea", "whole milk"}, {"rye bread"}, {"whole milk"}]


def test_decimal_mark_inferred_by_an_append_is_saved(tmp_path):
    for day, price in enumerate(["2", "2,5", "1.250"]):
        path = write_file(tmp_path / f"{day}.csv", f"id;item;price\n{day};tea;{price}\n")
        bigtx.ingest(path, tmp_path / "store", append=True, price="price", **LONG)
    assert read_store_contents(tmp_path / "store") == {"0": {"tea": 2}, "1": {"tea": 2.5}, "2": {"tea": 1250}}
