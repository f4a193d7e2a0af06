import re
import tempfile
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bigtx
from bigtx.mining import method, rules
from tests import reference
from tests.helpers import (
    INVOICE_OPTIONS,
    PRICED_INVOICE_OPTIONS,
    assert_refused,
    read_itemsets,
    write_baskets,
    write_file,
)

pytestmark = pytest.mark.kernels


def read_rules(result):
    rows = list(pd.read_parquet(f"{result}/rules").itertuples(index=False))
    measures = {(frozenset(antecedent), consequent): tuple(values) for antecedent, consequent, *values in rows}
    assert len(measures) == len(rows)
    return measures


@settings(max_examples=25)
@given(
    st.lists(st.dictionaries(st.sampled_from("abcdefg"), st.integers(1, 9), min_size=1), min_size=1, max_size=12),
    st.sampled_from([1, 7]),
    st.sampled_from([{"min_support": 2}, {"min_support": "0.25"}, {"phi": 20}, {"top": 9, "min_length": 2}]),
    st.sampled_from(["0", "0.5", "0.6", "0.75", "1"]),
    st.sampled_from([20, 10**6]),
)
def test_rules_match_reference(baskets, copy_count, options, confidence, max_trie_items):
    baskets = baskets * copy_count  # more than fit in one word of a bitset
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        patch.setattr(rules, "MAX_TRIE_ITEMS", max_trie_items)
        summary = bigtx.itemsets(baskets, f"{directory}/out", min_confidence=confidence, **options)
        actual = read_rules(f"{directory}/out")
        expected = reference.derive_rules(baskets, read_itemsets(f"{directory}/out"), Fraction(confidence))
    assert actual == {rule: pytest.approx(tuple(map(float, measures))) for rule, measures in expected.items()}
    assert summary["rules"] == len(actual)
    lifts = sorted((float(lift) for _, _, lift in expected.values()), reverse=True)
    assert [rule["lift"] for rule in summary["top_rules"]] == pytest.approx(lifts[:25])


@pytest.mark.parametrize(("min_support", "count"), [(0.07, 7), ("0.071", 8), (7, 7), (1, 1)])
def test_min_support_is_fraction_below_one_and_count_otherwise(tmp_path, min_support, count):
    baskets = [[f"in {n}" for n in range(1, 101) if row < n] for row in range(100)]  # 0.07 * 100 is above 7 in floats
    summary = bigtx.itemsets(baskets, tmp_path / "out", min_support=min_support, max_length=1)
    assert (summary["min_support"], summary["itemsets"]) == (count, 101 - count)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_confidence": 0.5}, "Say which itemsets"),
        ({"min_support": 2.5}, "--min-support must be a share below 1"),
        ({"top": 3, "phi": 1}, "either --phi"),
        ({"top": 3, "min_length": 3, "max_length": 2}, "above --max-length"),
        ({"top": 3, "max_length": 1, "min_confidence": 0}, "A rule needs two items"),
    ],
)
def test_contradictory_options_are_refused(tmp_path, options, message):
    with assert_refused(message):
        bigtx.itemsets([["a"]], tmp_path / "out", **options)


def test_groceries_itemsets_reference_values_on_any_partitions(data, tmp_path, monkeypatch):
    options = {"min_support": 0.01, "min_confidence": 0.5}
    summary = bigtx.itemsets(data / "groceries.csv", tmp_path / "out", **options)
    itemsets, mined_rules = read_itemsets(tmp_path / "out"), read_rules(tmp_path / "out")
    assert np.bincount(list(map(len, itemsets))).tolist() == [0, 88, 213, 32]
    assert len(mined_rules) == 15
    top_rule = frozenset(["citrus fruit", "root vegetables"]), "other vegetables"
    assert mined_rules[top_rule] == pytest.approx((102, 0.5862069, 3.029608))
    page = (tmp_path / "out/report.html").read_text()
    assert "15 rules hold at least 50% of the time" in page
    assert "→ other vegetables" in page
    monkeypatch.setattr(method, "MAX_SORTED_ITEMS", 100)
    split_summary = bigtx.itemsets(data / "groceries.csv", tmp_path / "split", partition_size="200kB", **options)
    assert len(list((tmp_path / "split/itemsets").iterdir())) > 1
    assert (read_itemsets(tmp_path / "split"), read_rules(tmp_path / "split")) == (itemsets, mined_rules)
    assert (split_summary["top_itemsets"], split_summary["top_rules"]) == (
        summary["top_itemsets"],
        summary["top_rules"],
    )


def test_top_without_prices_gives_the_most_frequent(data, tmp_path):
    counts = pd.read_parquet(data / "online_retail.parquet").groupby("StockCode").InvoiceNo.nunique().nlargest(10)
    bigtx.itemsets(data / "online_retail.parquet", tmp_path / "out", top=10, **INVOICE_OPTIONS)
    assert read_itemsets(tmp_path / "out") == {frozenset([item]): (count, count) for item, count in counts.items()}


@pytest.fixture(scope="module")
def bot_store(tmp_path_factory):
    """A store of short baskets, and of two bots that share 4,000 queries."""
    rng, directory = np.random.default_rng(0), tmp_path_factory.mktemp("bots")
    baskets = [{int(20**x) for x in rng.random(4)} for _ in range(300)] + [range(30_000), range(4000)]
    bigtx.ingest(write_baskets(directory / "in.dat", baskets), directory / "store", layout="basket")
    return directory / "store"


def test_top_k_ignores_itemsets_of_bots(bot_store, tmp_path):
    summary = bigtx.itemsets(bot_store, tmp_path / "out", top=20)
    assert 20 <= summary["itemsets"] < 25
    assert summary["min_support"] > 10


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"phi": 30_000}, "too much memory"),
        ({"phi": 10, "max_itemsets": 5000}, "limit of"),
        ({"min_support": 2, "min_confidence": 0.5, "max_itemsets": 50}, "limit of 50 such"),
        ({"top": 900, "min_length": 2, "max_itemsets": 9000}, "limit of 9,000 such"),
    ],
)
def test_suggested_min_support_succeeds(bot_store, tmp_path, options, cause):
    with pytest.raises(bigtx.InputError, match=cause) as caught:
        bigtx.itemsets(bot_store, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())
    options = options | {"min_support": re.search(r"--min-support (\d+)", caught.value.format_for_command_line())[1]}
    summary = bigtx.itemsets(bot_store, tmp_path / "out", **options)
    assert summary["itemsets"] == len(read_itemsets(tmp_path / "out"))
    assert summary["itemsets"] or options["phi"] == 30_000


@pytest.mark.parametrize(
    ("name", "phi", "count", "utility"),
    [
        ("retail.dat", 50_000, 111, 14_450_298),
        ("retail.dat", 5000, 6562, 78_393_335),
        ("foodmart_utility.txt", 2500, 117_592, 450_991_193),
        ("chess_utility.txt", 500_000, 24_979, 13_203_431_423),
        ("mushroom_utility.txt", 100_000, 1_045_780, 145_908_825_720),
    ],
)
def test_reference_values(data, tmp_path, name, phi, count, utility):
    prices = {"prices": data / "retail_prices.csv", "partition_size": "16MB"} if name == "retail.dat" else {}
    summary = bigtx.itemsets(data / name, tmp_path / "out", phi=phi, **prices)
    assert (summary["itemsets"], summary["itemsets_utility"]) == (count, utility)


def test_online_retail_is_net_of_returns(data, tmp_path):
    summary = bigtx.itemsets(
        data / "online_retail.csv.gz", tmp_path / "out", phi=50_000, max_length=2, **PRICED_INVOICE_OPTIONS
    )
    itemsets = read_itemsets(tmp_path / "out")
    assert np.bincount(list(map(len, itemsets))).tolist() == [0, 12, 268]
    assert summary["total_utility"] == 9_747_747.934
    assert frozenset(["23843"]) not in itemsets


def test_decimal_threshold_is_exact(tmp_path):
    file = write_file(tmp_path / "in.csv", "id,item,price\n1,a,0.1\n1,b,0.7\n")
    bigtx.itemsets(file, tmp_path / "out", id="id", item="item", price="price", phi=0.8)
    assert read_itemsets(tmp_path / "out") == {frozenset("ab"): (0.8, 1)}


def test_one_high_utility_basket_exceeds_itemset_limit(tmp_path):
    file = write_file(tmp_path / "in.txt", f"{' '.join(map(str, range(1, 41)))}:4000:{' '.join(['100'] * 40)}\n")
    with assert_refused(r"limit of 10,000,000 such itemsets.*--min-support 2"):
        bigtx.itemsets(file, tmp_path / "out", phi=300)
    assert [path.name for path in tmp_path.iterdir()] == ["in.txt"]
    assert bigtx.itemsets(file, tmp_path / "out", top=2)["itemsets"] == 41


def test_thresholds_are_scaled_to_sample(data, tmp_path):
    bigtx.sample(data / "foodmart_utility.txt", tmp_path / "sample", size=2000)
    summary = bigtx.itemsets(tmp_path / "sample", tmp_path / "out", phi=41_410)
    assert (summary["phi"], summary["phi_scaled"]) == (41_410, 20_000)
    assert summary["itemsets"] == bigtx.export(tmp_path / "out", tmp_path / "out.csv")["rows"]
    assert bigtx.itemsets(tmp_path / "sample", tmp_path / "frequent", min_support=20)["min_support"] == 10
