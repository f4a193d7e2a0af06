import json
from pathlib import Path

import msgspec
import pyarrow as pa
import pytest

from bigtx.store.store import Store, sort_id_indices

MANIFESTS = Path(__file__).parents[1] / "fixtures/format-2/store/manifests"


def read_store_document():
    return json.loads(max(MANIFESTS.glob("*.json")).read_text())["batches"][0]["data"]


def test_document_keeps_the_keys_and_values_of_a_released_manifest():
    document = read_store_document()
    assert Store.from_document(document).to_document() == document | {"has_persons": False}


def test_document_with_a_wrong_type_is_rejected():
    with pytest.raises(msgspec.ValidationError):
        Store.from_document(read_store_document() | {"entries": "many"})


@pytest.mark.parametrize("expected", [["2", "007", "7", "10"], ["007", "10", "2", "a"]], ids=["digits", "text"])
def test_ids_sort_as_numbers_only_if_all_are_digits(expected):
    ids = pa.chunked_array([expected[::-1]])
    assert ids.take(sort_id_indices(ids)).to_pylist() == expected
