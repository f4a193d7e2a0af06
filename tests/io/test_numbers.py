from tests.helpers import assert_refused, ingest_transactions, write_file


def test_prices_file(tmp_path):
    baskets, prices = write_file(tmp_path / "a.dat", "a a b\nc\n"), "Item;Price\na;1,5\nb;2\n"
    with assert_refused("line 2: 'c' has no price"):
        ingest_transactions(baskets, layout="basket", prices=write_file(tmp_path / "p.csv", prices))
    transactions = ingest_transactions(
        baskets, layout="basket", prices=write_file(tmp_path / "p.csv", "a,1.5\nb,2\nc,0\n")
    )
    assert transactions == {"1": {"a": 3, "b": 2}, "2": {"c": 0}}
    with assert_refused("'a' two different prices"):
        ingest_transactions(baskets, layout="basket", prices=write_file(tmp_path / "p.csv", prices + "a;3\n"))
