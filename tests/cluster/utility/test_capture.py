import pandas as pd
import pytest

import bigtx
from tests.helpers import assert_refused

pytestmark = pytest.mark.kernels

IDENTICAL_BASKETS = [list("abcdefghij")] * 9


def test_retail_clusters_capture_its_itemsets(data, tmp_path):
    bigtx.ingest(data / "retail.dat", tmp_path / "store", prices=data / "retail_prices.csv")
    options = {"sample": 8816, "phi": 50_000, "min_affinity": 0.1, "min_utility_ratio": 0.1}
    summaries = pd.DataFrame(
        bigtx.utility(tmp_path / "store", tmp_path / str(seed), seed=seed, **options) for seed in range(5)
    )
    assert summaries.capture.mean() >= 0.8
    assert summaries.inaccurate.mean() <= 0.15
    assert summaries.phi_scaled[0] == pytest.approx(50_000 * 8816 / 88_162)
    assert summaries.itemsets_in_data[0] == 111


def test_itemset_limit_error_names_an_option_of_utility(tmp_path):
    with assert_refused("limit of 99 such itemsets.*Leave out --phi"):
        bigtx.utility(IDENTICAL_BASKETS, tmp_path / "out", phi=1, max_itemsets=99)


def test_max_length_requires_phi(tmp_path):
    with assert_refused("they need --phi"):
        bigtx.utility(IDENTICAL_BASKETS, tmp_path / "out", max_length=2)
