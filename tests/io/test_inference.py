import pytest

import bigtx
from tests.helpers import assert_refused, ingest_transactions, write_file
from tests.io.helpers import BASKETS, count_contents, to_lines


@pytest.mark.parametrize("first", ["a.csv", "c.csv"])
def test_file_of_single_items_uses_the_separator_of_the_others(tmp_path, first):
    singles = write_file(tmp_path / "in/b.csv", "whole milk\nother vegetables\n")
    full = write_file(tmp_path / "in" / first, to_lines(BASKETS))
    assert count_contents(ingest_transactions(tmp_path / "in"))[:2] == (42, 8)
    bigtx.ingest(full, tmp_path / "s")
    assert bigtx.ingest(singles, tmp_path / "s", append=True)["items"] == 8
    bigtx.clope(full, tmp_path / "model", repulsion=1.5)
    assert bigtx.assign(tmp_path / "model", singles, tmp_path / "labelled")["items"] == 2
    with assert_refused("seems to have ';' between its items"):
        bigtx.ingest(other := write_file(tmp_path / "d.csv", to_lines(BASKETS, ";")), tmp_path / "s", append=True)
    assert bigtx.ingest(other, tmp_path / "s", append=True, separator=";")["items"] == 8


def test_single_row_without_header_is_not_a_header(tmp_path):
    write_file(tmp_path / "1.csv", "user,page\nu,a\nu,b\n")
    write_file(tmp_path / "2.csv", "v,c\n")
    with assert_refused("2.csv: the first row.*looks like data"):
        ingest_transactions(tmp_path, id=1, item=2)
