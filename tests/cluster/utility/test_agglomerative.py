import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bigtx
from bigtx.cluster.utility.agglomerative import merge_transactions
from tests.datasets import build_utility_matrix, generate_utility_transactions
from tests.reference import merge_by_affinity

pytestmark = pytest.mark.kernels

SOYBEAN_OPTIONS = {"layout": "table", "header": False, "label": 36}
SMALL_UTILITIES = st.integers(1, 2)
LARGE_UTILITIES = st.sampled_from([1, 2**45, 2**45 + 1, 3 * 2**44])  # their products overflow 64 bits


def list_merges(transactions, min_affinity):
    history = merge_transactions(*build_utility_matrix(transactions), min_affinity)
    return list(zip(*(column.tolist() for column in history), strict=True))


@settings(max_examples=150)
@given(
    generate_utility_transactions(SMALL_UTILITIES) | generate_utility_transactions(LARGE_UTILITIES),
    st.sampled_from([0, 0.3, 0.5, 1]),
)
def test_merges_equal_brute_force(transactions, min_affinity):
    assert list_merges(transactions, min_affinity) == merge_by_affinity(transactions, min_affinity)


def test_merges_equal_brute_force_with_postings_and_compaction():
    rng = np.random.default_rng(0)
    transactions = [{int(90**exponent): int(rng.integers(1, 3)) for exponent in rng.random(3)} for _ in range(170)]
    assert list_merges(transactions, 0) == merge_by_affinity(transactions, 0)


@pytest.mark.parametrize("options", [{"clusters": 4, "min_affinity": 0}, {"min_affinity": 0.8, "min_utility_ratio": 0}])
def test_soybean_classes_are_recovered(data, tmp_path, options):
    summary = bigtx.utility(data / "soybean-small.csv", tmp_path / "out", **SOYBEAN_OPTIONS, **options)
    assert summary["clusters"] == 4
    assert summary["adjusted_rand_index"] == 1
    assert len(pd.read_parquet(tmp_path / "out/merges.parquet")) == 43


def test_lower_min_affinity_merges_soybean_classes_d3_and_d4(data, tmp_path):
    bigtx.utility(data / "soybean-small.csv", tmp_path / "out", min_affinity=0.75, **SOYBEAN_OPTIONS)
    affinities = pd.read_parquet(tmp_path / "out/merges.parquet").affinity
    assert affinities[43:].tolist() == [pytest.approx(0.79899, abs=1e-5)]
