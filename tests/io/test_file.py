"""File identity, files that change during a read, HTTP servers, and reads under Dask's profiler."""

import csv
import gzip
import io
import os
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from distributed import Client

import bigtx
from bigtx.execution.executor import SerialExecutor
from bigtx.io.discovery import find_input_files
from bigtx.io.file import InputFile
from tests.faults import MemoryObjectStore
from tests.helpers import assert_refused, ingest_transactions, read_store_contents, write_file
from tests.io.helpers import LONG, open_path, read_records
from tests.servers import LOOPBACK

CSV = b"id,item\n1,a\n1,b\n2,a\n"


@contextmanager
def retain_frames():
    """Keep every frame of this thread alive, with its local variables, as Dask's profiler does."""
    frames, previous_profiler = [], sys.getprofile()
    sys.setprofile(lambda frame, event, argument: frames.append(frame))
    try:
        yield
    finally:
        sys.setprofile(previous_profiler)


@pytest.mark.parametrize("remote", [False, True])
def test_short_read_with_retained_frames(tmp_path, monkeypatch, remote):
    monkeypatch.setattr(MemoryObjectStore, "contents", {"bucket/rows.csv": CSV})
    [file] = find_input_files(["objects://bucket/rows.csv" if remote else str(write_file(tmp_path / "rows.csv", CSV))])
    with retain_frames(), file.open_raw() as stream:
        assert stream.read(2 * len(CSV)) == CSV


@pytest.mark.parametrize("name", ["rows.csv", "rows.csv.gz", "rows.parquet"])
def test_ingest_with_retained_frames(tmp_path, name):
    write_file(tmp_path / "rows.csv", CSV)
    write_file(tmp_path / "rows.csv.gz", gzip.compress(CSV))
    pd.read_csv(tmp_path / "rows.csv").to_parquet(tmp_path / "rows.parquet")
    with retain_frames():
        assert ingest_transactions(tmp_path / name, id="id", item="item") == {"1": {"a", "b"}, "2": {"a"}}


def test_read_on_workers_with_default_profiler(cluster, tmp_path):
    def count_bytes(file):
        with file.open_raw() as stream:
            return sum(len(stream.read(2 * len(CSV))) for _ in range(5_000) if stream.seek(0) == 0)

    for index in range(400):
        path = write_file(tmp_path / "input" / f"{index}.csv", f"id,item\n{index},a\n")
    with Client(cluster.address) as client:
        assert all(client.run(lambda dask_worker: "profile" in dask_worker.periodic_callbacks).values())
        # Enough reads for the profiler to sample many of them.
        assert client.submit(count_bytes, find_input_files([str(path)])[0]).result() == 5_000 * path.stat().st_size
        bigtx.ingest(tmp_path / "input", tmp_path / "store", id="id", item="item")
    assert read_store_contents(tmp_path / "store") == {str(index): {"a"} for index in range(400)}


def get_identity(url):
    return InputFile(url, 1, "").to_json()["identity"]


def test_identity_resolves_symlinks(tmp_path):
    write_file(tmp_path / "days/a.csv", "a,b\n")
    (tmp_path / "link").symlink_to(tmp_path / "days")
    [direct] = find_input_files([f"{tmp_path}/days"])
    [linked] = find_input_files([f"{tmp_path}/link"])
    assert direct.identity == linked.identity
    assert direct.url != linked.url
    assert find_input_files([f"{tmp_path}/link", f"{tmp_path}/days"]) == [direct]


def test_identity_includes_query_but_not_signature():
    assert len({get_identity(f"https://host/log{query}") for query in ("", "?day=1", "?day=2")}) == 3
    signed_url = "https://host/log?day=1&X-Amz-Date={0}&X-Amz-Signature={0}"
    assert get_identity(signed_url.format(1)) == get_identity("https://host/log?day=1")
    assert get_identity(signed_url.format(2)) == get_identity("https://host/log?day=1")


def test_identity_omits_credentials_but_not_azure_container():
    assert "secret" not in get_identity("https://ann:secret@host/log?key=secret")
    url = "abfss://{}@shop.dfs.core.windows.net/a"
    assert get_identity(url.format("sales")) != get_identity(url.format("logs"))


def generate_log(user_count, prefix="u", item="cheap flights"):
    return ("id,item\n" + "".join(f"{prefix}{index},{item}\n" for index in range(user_count))).encode()


def convert_to_parquet(content):
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(list(csv.DictReader(io.StringIO(content.decode())))), buffer)
    return buffer.getvalue()


ENCODERS = {"a.csv": bytes, "a.csv.gz": gzip.compress, "a.parquet": convert_to_parquet}


@pytest.mark.parametrize("name", ENCODERS)
@pytest.mark.parametrize("change", ["truncated", "emptied", "removed", "same size", "rotated and longer"])
def test_change_after_planning_is_reported(tmp_path, name, change):
    encode = ENCODERS[name]
    file = write_file(tmp_path / name, encode(generate_log(9000)))
    os.utime(file, (1, 1))
    input_reader = open_path(file, partition_size="40kB", **LONG)
    replacements = {"truncated": (4000, "u"), "same size": (9000, "v"), "rotated and longer": (9900, "v")}
    write_file(file, encode(generate_log(*replacements[change])) if change in replacements else b"")
    if change == "removed":
        file.unlink()
    with assert_refused(f"{name} was cut short, replaced or removed"):
        read_records(input_reader)


def test_appended_file_is_read_to_end_of_last_line(tmp_path):
    file = write_file(tmp_path / "a.csv", generate_log(9000)[:-5])
    input_reader = open_path(file, partition_size="40kB", **LONG)
    write_file(file, generate_log(9500))
    records = pa.concat_tables(read_records(input_reader))
    assert len(records) == 9000
    assert set(records["items"].combine_chunks().flatten().to_pylist()) == {"cheap flights"}


class FileHandler(BaseHTTPRequestHandler):
    """Serves `server.content` at any path. A header whose value is None gets the length of the body."""

    def do_HEAD(self):
        self.send_headers()

    def do_GET(self):
        body = self.send_headers()[: self.server.max_body_size]
        self.server.body_sizes.append(len(body))
        self.wfile.write(body)

    def send_headers(self):
        body = self.server.content
        status = 200
        if self.server.supports_ranges and "Range" in self.headers:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            body = body[first : last + 1]
            status = 206
        self.send_response(self.server.error_status or status)
        for name, value in self.server.headers.items():
            self.send_header(name, value or len(body))
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer((LOOPBACK, 0), FileHandler) as server:
        server.url = f"http://{LOOPBACK}:{server.server_port}/"
        server.content = generate_log(20_000)
        server.headers = {"Content-Length": None}
        server.supports_ranges = True
        server.error_status = None
        server.max_body_size = None
        server.body_sizes = []
        server.handle_error = lambda *_: None  # a client may disconnect early
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("supports_ranges", [True, False])
@pytest.mark.parametrize("name", ENCODERS)
def test_http_read_with_and_without_ranges(server, supports_ranges, name):
    server.supports_ranges = supports_ranges
    server.content = ENCODERS[name](server.content)
    transactions = ingest_transactions(f"{server.url}{name}?day=1", partition_size="100kB", **LONG)
    assert transactions == {f"u{index}": {"cheap flights"} for index in range(20_000)}


def test_http_file_is_up_to_date_only_with_same_version_header(server, tmp_path):
    url = f"{server.url}a.csv"
    store = tmp_path / "store"
    server.content = generate_log(2)
    bigtx.ingest(url, store, **LONG)
    server.content = generate_log(2, "v")
    assert not bigtx.ingest(url, store, overwrite=True, **LONG).get("up_to_date")
    assert set(read_store_contents(store)) == {"v0", "v1"}
    for day, expected in (("Sun, 01", False), ("Sun, 01", True), ("Mon, 02", False)):
        server.headers["Last-Modified"] = f"{day} Mar 2020 10:00:00 GMT"
        assert bigtx.ingest(url, store, overwrite=True, **LONG).get("up_to_date", False) == expected


def test_http_file_without_length_is_refused(server):
    server.headers = {}
    with assert_refused("does not say how long.*Download it"):
        ingest_transactions(f"{server.url}a.csv", **LONG)


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz"])
def test_server_failure_is_not_reported_as_missing_or_damaged_file(server, name):
    server.content = ENCODERS[name](server.content)
    server.error_status = 404
    with assert_refused("No such file"):
        ingest_transactions(server.url + name, **LONG)
    for error_status, max_body_size in ((503, None), (403, None), (None, 1000)):
        server.error_status = error_status
        server.max_body_size = max_body_size
        with pytest.raises(bigtx.RunError, match="its storage failed"):
            ingest_transactions(server.url + name, **LONG)


@pytest.mark.parametrize("item", ["cheap flights", '"cheap, ""direct""\nflights"'])
def test_many_splits_fetch_remote_file_about_once(server, item):
    server.content = generate_log(400_000, item=item)
    executor = SerialExecutor()
    executor.thread_count = 16
    input_reader = open_path(f"{server.url}a.csv", executor, partition_size="32MB", **LONG)
    assert sum(map(len, read_records(input_reader))) == 400_000
    assert len(input_reader.readers) >= 15
    assert sum(server.body_sizes) < 1.2 * len(server.content)
    assert len(server.body_sizes) < 2 * len(input_reader.readers) + 10
