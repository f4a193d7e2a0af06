from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bigtx.store.vocabulary import make_vocabulary
from bigtx.utils.arrays import compute_offsets

pytestmark = pytest.mark.kernels


@given(
    st.lists(st.lists(st.integers(0, 200), max_size=6), max_size=8),
    st.sets(st.integers(0, 200), max_size=150).map(sorted),
)
def test_entries_are_remapped_to_item_indices(rows, selected_codes):
    vocabulary = make_vocabulary(np.array(selected_codes, int), 201)
    codes = np.array([*row for row in rows], np.int32)
    offsets, items, _ = vocabulary.remap_entries(compute_offsets(list(map(len, rows))), codes)
    expected = [[selected_codes.index(code) for code in row if code in selected_codes] for row in rows]
    assert [items[start:end].tolist() for start, end in pairwise(offsets)] == expected


@given(st.sets(st.integers(0, 255), max_size=200).map(sorted))
def test_rank_and_select_equal_a_sorted_list(selected_codes):
    vocabulary = make_vocabulary(np.array(selected_codes, int), 256)
    assert vocabulary.find_codes(np.arange(len(selected_codes))).tolist() == selected_codes
    assert (
        vocabulary.count_codes_below(np.arange(257)).tolist()
        == np.searchsorted(selected_codes, np.arange(257)).tolist()
    )
