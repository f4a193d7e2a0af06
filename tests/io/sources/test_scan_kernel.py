import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bigtx.io.sources._kernels import scan_text

pytestmark = pytest.mark.kernels


@given(st.binary(max_size=40), st.sampled_from([1, 7, 5000]), st.booleans())
def test_scan_text_counts_newlines_and_detects_ascii(pattern, repeat_count, is_ascii):
    text = (bytes(byte % 16 for byte in pattern) if is_ascii else pattern) * repeat_count
    assert scan_text(np.frombuffer(text, np.uint8).copy(), 10) == (text.count(b"\n"), text.isascii())
