import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bigtx
from bigtx.utils.hashing import StringLookup, encode_strings
from tests.datasets import convert_to_long_frame, generate_planted_baskets
from tests.helpers import read_assignments

BASKETS, _ = generate_planted_baskets(240)
LONG_FRAME = convert_to_long_frame(BASKETS)
INVALID_TEXT = "caf\ud800"


@pytest.fixture(scope="module")
def result_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("result")
    LONG_FRAME.to_csv(directory / "in.csv", index=False)
    bigtx.run(directory / "in.csv", directory / "out", id="user", item="page", lowercase=True)
    return directory / "out"


@pytest.fixture(scope="module")
def result(result_directory):
    return bigtx.load(result_directory)


@pytest.fixture(scope="module")
def expected_labels(result):
    return result.clusters_of(range(240)).tolist()


@pytest.fixture(scope="module")
def frame_result(tmp_path_factory):
    """A model that was fitted on a frame, and therefore checks the width of its input."""
    directory = tmp_path_factory.mktemp("frame") / "result"
    bigtx.run(LONG_FRAME, directory, id="user", item="page", clusters=2)
    return bigtx.load(directory)


def test_result_has_summary_and_tables(result, result_directory):
    assert result.summary == bigtx.info(result_directory)
    assert len(result.clusters) == 4
    assert len(result.assignments) == 240


@pytest.mark.parametrize("ids", [[7, 31, 999], ["7", " 31", "x"], np.array([7, 31, np.nan]), pl.Series([7, 31, None])])
def test_clusters_of_accepts_any_id_type(result, result_directory, ids):
    labels = read_assignments(result_directory).cluster
    assert result.clusters_of(ids).tolist() == [labels["7"], labels["31"], -1]


def test_repr_describes_result(result):
    assert "4 clusters cover" in repr(result)
    assert result.clusters["name"][0].as_py() in result._repr_html_()


def test_html_repr_escapes_items(tmp_path):
    bigtx.run(generate_planted_baskets(100, prefix="<script>")[0], tmp_path / "out")
    assert "<script>" not in bigtx.load(tmp_path / "out")._repr_html_()


def test_predict_is_thread_safe_and_needs_no_files(result_directory, expected_labels, tmp_path):
    result = bigtx.load(shutil.copytree(result_directory, tmp_path / "copy"))
    shutil.rmtree(tmp_path / "copy")
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda basket: result.predict([basket])[0], BASKETS)) == expected_labels


def test_predict_normalizes_items_and_ignores_unknown_ones(result, expected_labels):
    baskets = [[item.upper() for item in BASKETS[0]], ["unseen"], []]
    assert result.predict(baskets).tolist() == [expected_labels[0], -1, -1]


def test_details_of_long_frame_are_sorted_by_id(result, expected_labels):
    table = result.predict(LONG_FRAME.sample(frac=1, random_state=0), details=True)
    assert table["id"].to_pylist() == list(map(str, range(240)))
    assert table["cluster"].to_pylist() == expected_labels


@pytest.mark.parametrize("data", [[], (), iter([]), np.empty((0, 3)), pd.DataFrame({"user": [], "page": []})])
def test_predict_of_empty_batch_is_empty(frame_result, data):
    labels = frame_result.predict(data)
    assert labels.shape == (0,)
    assert labels.dtype == np.int64


@pytest.mark.parametrize("data", [BASKETS, pa.table({"user": [1], "page": ["g0-1"]})], ids=type)
def test_details_of_empty_batch_have_the_usual_schema(frame_result, data):
    assert frame_result.predict(data[:0], details=True).schema == frame_result.predict(data, details=True).schema


@pytest.mark.parametrize(
    ("method_name", "data"),
    [
        ("predict", [["tea", INVALID_TEXT]]),
        ("predict", [{INVALID_TEXT: 1}]),
        ("predict", np.array([["tea", INVALID_TEXT]])),
        ("clusters_of", [INVALID_TEXT]),
    ],
)
def test_lone_surrogate_raises_input_error(frame_result, method_name, data):
    with pytest.raises(bigtx.InputError, match=r"caf\\ud800.*lone surrogate"):
        getattr(frame_result, method_name)(data)


@pytest.mark.kernels
@given(st.lists(st.text(max_size=10)), st.lists(st.text(max_size=10)))
def test_item_lookup_matches_list_index(model_items, other_items):
    column = pa.array(model_items, pa.large_string())
    dictionary = column.take(encode_strings(column).first_rows)
    unique_items = dictionary.to_pylist()
    items = model_items + other_items
    rows = StringLookup.from_dictionary(dictionary).find_rows(pa.array(items, pa.large_string()))
    assert rows.tolist() == [unique_items.index(item) if item in unique_items else -1 for item in items]
