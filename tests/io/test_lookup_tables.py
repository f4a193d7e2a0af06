"""The files of --prices, --names and --exclude-from."""

import pytest

import bigtx
from bigtx.io.lookup_tables import read_names, read_prices
from bigtx.options.input import ReadOptions
from tests.datasets import generate_planted_baskets
from tests.helpers import ingest_with_statistics, read_assignments, write_baskets, write_file
from tests.io.helpers import LONG


@pytest.mark.parametrize(
    "content",
    [
        "Tea,1.5\nJam,2\n",
        "product,cost\nTea,1.5\nJam,2\n",
        "price,shop,item\n1.5,x,Tea\n2,x,Jam\n",
        ",item,price\n0,Tea,1.5\n1,Jam,2\n",
    ],
)
def test_read_prices_finds_its_columns(tmp_path, content):
    table = read_prices(ReadOptions(prices=write_file(tmp_path / "prices.csv", content), lowercase=True))
    assert table.items.to_pylist() == ["tea", "jam"]
    assert (table.prices.values / 10**table.prices.scale).tolist() == [1.5, 2]


def test_read_names_prefers_most_frequent_name(tmp_path):
    file = write_file(tmp_path / "names.csv", "shop,item,title\nx,1,tee\nx,1,tea\nx,2,\nx,1,tea\nx,3,jam\n")
    assert read_names(str(file), ReadOptions()).to_pylist() == [
        {"item": "1", "name": "tea", "others": 1},
        {"item": "3", "name": "jam", "others": 0},
    ]


def test_excluded_items_are_counted_and_need_no_price(tmp_path):
    file = write_file(tmp_path / "a.csv", "id,item,price\n1,The Tea,2\n1,POSTAGE,\n2,how the,1\n2,free text,1\n")
    words = write_file(tmp_path / "words.txt", "\ufeffthe\r\n\r\n How \r\nfree text")
    options = LONG | {"price": "price", "lowercase": True, "split_items": " ", "exclude": "Postage"}
    assert ingest_with_statistics(file, exclude_from=words, **options) == (
        {"1": {"tea": 2}, "2": {}},
        {"entries_excluded": 5},
    )


def test_exclusion_from_store_equals_exclusion_from_file(tmp_path):
    file = write_baskets(
        tmp_path / "a.dat", [["the", "how", *basket] for basket in generate_planted_baskets(200)[0]] + [["the"]]
    )
    options = {"exclude": "the", "exclude_from": write_file(tmp_path / "words.txt", "how\n"), "repulsion": 1.5}
    bigtx.ingest(file, tmp_path / "s", layout="basket", partition_size="4kB")
    stored = bigtx.clope(tmp_path / "s", tmp_path / "a", **options)
    direct = bigtx.clope(file, tmp_path / "b", layout="basket", **options)
    assert read_assignments(tmp_path / "a").equals(read_assignments(tmp_path / "b"))
    for summary in (stored, direct):
        assert summary["items"] == 48
        assert summary["left_out"] == {"entries_excluded": 401}
    options["exclude_from"].unlink()
    assert bigtx.assign(tmp_path / "a", file, tmp_path / "c")["clusters"] == 4
