import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bigtx.results.items import build_pairs, count_pairs
from bigtx.store.vocabulary import make_vocabulary
from bigtx.utils.arrays import compute_offsets
from tests.reference import list_item_clusters


@pytest.mark.kernels
@given(
    st.lists(st.tuples(st.integers(-1, 20), st.sets(st.sampled_from([0, 1, 2, 63, 64, 130]))), max_size=80),
    st.sets(st.sampled_from([0, 1, 5, 63, 64, 130])).map(sorted),
)
def test_count_pairs_matches_reference(transactions, known_codes):
    offsets = compute_offsets([len(codes) for _, codes in transactions])
    entries = np.array([code for _, codes in transactions for code in sorted(codes)], np.int32)
    labels = np.array([label for label, _ in transactions], np.int32)
    _, pairs = build_pairs(offsets, entries, labels, make_vocabulary(np.array(known_codes, int), 131))

    expected = []
    for item, code in enumerate(known_codes):
        if item_labels := [label for label, codes in transactions if code in codes]:
            expected += [(item, *row) for row in list_item_clusters(item_labels)]
    assert list(zip(*count_pairs(pairs), strict=True)) == expected
