from pathlib import Path

import pytest

import bigtx
from bigtx.store.manifest import commit_manifest, generate_data_directory, open_manifest
from tests.helpers import read_store_contents, write_file


def test_commit_on_a_stale_manifest_fails(tmp_path):
    store = str(tmp_path / "store")
    bigtx.ingest(write_file(tmp_path / "a.csv", "id,item\n1,a\n"), store, id="id", item="item")
    stale_manifest = open_manifest(store)
    for item in "bcd":
        bigtx.ingest(write_file(tmp_path / f"{item}.csv", f"id,item\n1,{item}\n"), store, append=True)
    with pytest.raises(bigtx.RunError, match="Another run"):
        commit_manifest(stale_manifest, stale_manifest)
    assert read_store_contents(store) == {"1": set("abcd")}


def test_unreferenced_data_is_removed_only_if_old(tmp_path):
    store = str(tmp_path / "store")
    recent_directory = Path(generate_data_directory(store))
    old_directory = Path(store, "data", "1000-0123456789abcdef")
    for directory in (recent_directory, old_directory):
        write_file(directory / "part", "")
    bigtx.ingest(write_file(tmp_path / "a.csv", "id,item\n1,a\n"), store, id="id", item="item")
    assert recent_directory.exists()
    assert not old_directory.exists()
