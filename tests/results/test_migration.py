import json
from pathlib import Path

import pytest

import bigtx
from bigtx.results.migration import read_extract, upgrade_summary
from bigtx.results.model import SavedModel
from tests.helpers import write_file

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize(
    ("command", "options", "method"),
    [
        ("run", {"consolidate": True}, "consolidation"),
        ("run", {"consolidate": False}, "clope"),
        ("consolidate", {}, "consolidation"),
        ("utility", {}, "utility"),
        ("assign", {}, None),
    ],
)
def test_format_1_summary_gets_its_method(command, options, method):
    assert upgrade_summary({"format": 1, "command": command, "options": options}).get("method") == method


def test_format_1_mixture_has_cluster_weights_from_its_counts():
    directory = FIXTURES / "format-1/run"
    settings = SavedModel(str(directory)).document
    assert len(settings["totals"]) == 2
    assert sum(settings["totals"]) == bigtx.info(directory)["entries"]


def test_format_2_settings_are_unchanged():
    directory = FIXTURES / "format-2/run"
    assert SavedModel(str(directory)).document == json.loads((directory / "model/model.json").read_text())


def test_best_itemsets_are_built_from_format_1_summary(tmp_path):
    itemsets = [{"items": ["tea", "milk"], "utility": 12, "support": 3}]
    write_file(tmp_path / "summary.json", json.dumps({"top_itemsets": itemsets}))
    assert read_extract(str(tmp_path), "shown/itemsets.parquet").to_pylist() == itemsets
