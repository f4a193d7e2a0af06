"""Which files a path, a directory or a glob expands to."""

import errno
import re

import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

import bigtx
from bigtx.io.discovery import find_input_files
from bigtx.utils import remote_filesystem
from tests.helpers import assert_refused, write_file


def find_relative_paths(*patterns):
    return [file.url.rpartition("/in/")[2] for file in find_input_files(list(map(str, patterns)))]


def test_hidden_and_temporary_files_are_skipped(tmp_path):
    for name in ("part.10", "part.2", "a/part.1", "_temporary/0/part.3", "a/.part.1.crc", "_SUCCESS"):
        write_file(tmp_path / "in" / name, "x")
    expected = ["a/part.1", "part.2", "part.10"]
    assert find_relative_paths(tmp_path / "in") == expected
    assert find_relative_paths(tmp_path / "in/**/part*") == expected
    assert find_relative_paths(*(tmp_path / "in").iterdir()) == expected  # as a shell expands a *
    assert find_relative_paths(tmp_path / "in/*/*") == ["a/part.1"]


@pytest.mark.parametrize("pattern", ["", "/*/a.csv", "/**/*.csv"])
def test_listing_failure_is_not_treated_as_empty_directory(tmp_path, monkeypatch, pattern):
    original_ls = LocalFileSystem.ls

    def list_or_fail(self, path, **keywords):
        if path.endswith("/b"):
            raise OSError(errno.EIO, "Input/output error")
        return original_ls(self, path, **keywords)

    for name in "ab":
        write_file(tmp_path / name / "a.csv", "a,b\n")
    monkeypatch.setattr(LocalFileSystem, "ls", list_or_fail)
    with pytest.raises(bigtx.RunError, match=r"/b, because its storage failed.*Input/output"):
        find_input_files([f"{tmp_path}{pattern}"])


@pytest.mark.parametrize(
    ("table_format", "marker", "data_directory"),
    [
        ("Delta Lake", "_delta_log/0.json", "day=1"),
        ("Hudi", ".hoodie/hoodie.properties", "day=1"),
        ("Hudi", "2026/03/01/.hoodie_partition_metadata", "2026/03/01"),
        ("Iceberg", "metadata/v1.metadata.json", "data/day=1"),
    ],
)
def test_lakehouse_table_is_refused_unless_one_file_is_named(tmp_path, table_format, marker, data_directory):
    write_file(tmp_path / marker, "{}")
    paths = [str(write_file(tmp_path / data_directory / f"{name}.parquet", "x")) for name in "ab"]
    for patterns in ([str(tmp_path)], [f"{tmp_path}/{data_directory}/*.parquet"], paths):
        with assert_refused(f"table of {table_format}.*current rows"):
            find_input_files(patterns)
    assert len(find_input_files(paths[:1])) == 1


class FakeAzure(MemoryFileSystem):
    """Names its files as adlfs does: by container and path, with the account only in the URL."""

    protocol = "abfss"

    @classmethod
    def _strip_protocol(cls, path):
        return re.sub(r"^abfss://([^@/]+)(@[^/]*)?", r"\1", path).strip("/")


@pytest.mark.parametrize("path", ["", "/logs", "/logs/*.csv", "/*/a.csv", "/logs/a.csv"])
def test_azure_url_keeps_its_account(monkeypatch, path):
    monkeypatch.setattr(remote_filesystem, "url_to_fs", lambda url: (FakeAzure(), FakeAzure._strip_protocol(url)))
    monkeypatch.setattr(FakeAzure, "store", {})
    FakeAzure().pipe_file("sales/logs/a.csv", b"x")
    [file] = find_input_files([f"abfss://sales@shop.dfs.core.windows.net{path}"])
    assert file.url == "abfss://sales@shop.dfs.core.windows.net/logs/a.csv"
    assert str(file) == file.url
