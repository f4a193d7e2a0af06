"""Commands against moto's S3 server on loopback, with dummy keys."""

import json
import os
import subprocess
from functools import partial

import pytest
import s3fs

import bigtx
from tests.helpers import (
    LOG_OPTIONS,
    build_argv,
    ingest_transactions,
    list_hidden_files,
    read_assignments,
    read_store_contents,
    run_command,
    write_file,
)
from tests.servers import LOOPBACK, Cluster, ProcessGroup, find_free_port, is_listening, wait_until

SECRET_KEY = "dummy-secret-key"
COLUMN_FLAGS = ("--id", "id", "--item", "item")
DAILY_JOB = """
[[stage]]
command = "ingest"
inputs = "s3://bucket/d/in/{date}"
output = "s3://bucket/d/store"
id = "id"
item = "item"
append = true
skip-bad-rows = true

[[stage]]
command = "clope"
inputs = "s3://bucket/d/store"
output = "s3://bucket/d/out/{date}"
repulsion = 1.5
"""


def make_s3_environment(endpoint):
    return os.environ | {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": endpoint,
        "FSSPEC_S3_ENDPOINT_URL": endpoint,
    }


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    port = find_free_port()
    with ProcessGroup(tmp_path_factory.mktemp("s3")) as processes:
        processes.start_process("-m", "moto.server", "-H", LOOPBACK, "-p", port)
        wait_until(lambda: is_listening(port))
        yield f"http://{LOOPBACK}:{port}"


@pytest.fixture(scope="module")
def s3(endpoint):
    client = s3fs.S3FileSystem(key="dummy", secret=SECRET_KEY, endpoint_url=endpoint, use_listings_cache=False)
    client.mkdir("bucket")
    return client


@pytest.fixture
def environment(endpoint):
    return make_s3_environment(endpoint)


@pytest.fixture
def run_with_s3(environment):
    return partial(run_command, env=environment)


def test_commands_work_when_workers_share_only_the_bucket(s3, environment, run_with_s3, log, tmp_path):
    s3.put(str(log), "bucket/a/in/log.tsv")
    s3.pipe("bucket/a/table.csv", b"x,y\n" + b"1,2\n8,9\n" * 20)
    with Cluster(tmp_path, env=environment) as cluster:
        cluster.add_workers(2)
        for command_line in [
            "ingest @in/*.tsv --id AnonID --item Query --partition-size 4MB -o @store",
            "run @store --repulsion 2 -o @out",
            "run @store --overwrite -o @out",
            "assign @out @in -o @assigned",
            "sample @store --size 500 -o @sample",
            "utility @sample --phi 300 --max-length 2 -o @groups",
            "attractors @table.csv -o @attractors",
            "export @out -o @out.csv",
        ]:
            process = run_with_s3(*command_line.replace("@", "s3://bucket/a/").split(), "--scheduler", cluster.address)
            assert SECRET_KEY not in process.stdout + process.stderr
    assert "up to date" in run_with_s3("run", "s3://bucket/a/store", "-o", "s3://bucket/a/out").stdout

    keys = s3.find("bucket/a")
    assert not [key for key in keys if ".work" in key]
    assert not [key for key in keys if SECRET_KEY.encode() in s3.cat(key)]
    s3.get("bucket/a/out", str(tmp_path / "out"), recursive=True)
    bigtx.run(log, tmp_path / "local", **LOG_OPTIONS)
    assert read_assignments(tmp_path / "out").equals(read_assignments(tmp_path / "local"))
    assert s3.cat("bucket/a/out.csv").count(b"\n") == 3001
    assert json.loads(s3.cat("bucket/a/attractors/summary.json"))["clusters"] == 2


@pytest.mark.parametrize("is_remote", [False, True])
def test_concurrent_appends_neither_lose_nor_duplicate_rows(s3, environment, run_with_s3, tmp_path, is_remote):
    store = "s3://bucket/b/store" if is_remote else tmp_path / "store"
    paths = [write_file(tmp_path / f"{day}.csv", f"id,item,price\n1,a,{day}\n{day},b,1\n") for day in (10, 20, 40)]
    run_with_s3("ingest", paths[0], *COLUMN_FLAGS, "--price", "price", "-o", store)
    appends = [("ingest", path, "--append", "-o", store) for path in paths[1:]]
    processes = [
        subprocess.Popen(build_argv(*arguments), env=environment, stderr=subprocess.PIPE, text=True)
        for arguments in appends
    ]
    error_outputs = [process.communicate()[1] for process in processes]
    assert any(process.returncode == 0 for process in processes), error_outputs
    for arguments, process, error_output in zip(appends, processes, error_outputs, strict=True):
        if process.returncode:
            assert "Another run" in error_output
            assert "Traceback" not in error_output
            run_with_s3(*arguments)
    if is_remote:
        s3.get(store, str(tmp_path / "store"), recursive=True)
    assert read_store_contents(tmp_path / "store") == ingest_transactions(*paths, id="id", item="item", price="price")


def test_worker_without_bucket_access_is_reported(s3, run_with_s3, log, tmp_path):
    closed_endpoint = f"http://{LOOPBACK}:{find_free_port()}"
    with Cluster(tmp_path) as cluster:
        cluster.add_workers(1, env=make_s3_environment(closed_endpoint) | {"AWS_MAX_ATTEMPTS": "1"})
        flags = ("--id", "AnonID", "--item", "Query", "--scheduler", cluster.address)
        process = run_with_s3("ingest", log, *flags, "-o", "s3://bucket/c/store", status=1)
    assert "cannot reach s3://bucket/c" in process.stderr
    assert not s3.find("bucket/c")


@pytest.mark.parametrize(
    ("bucket", "path", "keys", "directory_markers"),
    [
        ("slashes", "/in", ["in/a.csv", "in//b.csv", "in///c.csv", "in//x/d.csv", "in//x//e.csv", "in/y//f.csv"], []),
        ("glob", "/in/*.csv", ["in/a.csv", "in//b.csv"], []),
        ("recursive-glob", "/in/**/*.csv", ["in//a.csv", "in/x//y/b.csv"], []),
        ("bucket-root", "", ["a.csv", "/b.csv", "/x/c.csv"], []),
        ("markers", "/in", ["in/a.csv", "in/x/b.csv"], ["in", "in/", "in/x", "in/x/"]),
        ("marker-and-glob", "/*/*.csv", ["in/a.csv", "in/b.csv"], ["in"]),
    ],
)
def test_all_objects_under_prefix_are_read(s3, run_with_s3, tmp_path, bucket, path, keys, directory_markers):
    s3.mkdir(bucket)
    for key in keys:
        s3.call_s3("put_object", Bucket=bucket, Key=key, Body=f"id,item\n{key},a\n")
    for key in directory_markers:
        s3.call_s3("put_object", Bucket=bucket, Key=key, Body="")
    run_with_s3("ingest", f"s3://{bucket}{path}", *COLUMN_FLAGS, "-o", tmp_path / "store")
    assert read_store_contents(tmp_path / "store") == {key: {"a"} for key in keys}


def test_daily_job_and_forget_on_cluster(s3, environment, run_with_s3, tmp_path):
    for day in (1, 2):
        s3.pipe(f"bucket/d/in/2026-03-0{day}/a.csv", f"id,item\nann,tea\nann,own{day}\nbob,tea\nbad\n".encode())
    s3.pipe("bucket/d/in/2026-03-02/b.csv", b"id,item\nann,jam\nbob,jam\n")
    job_path = write_file(tmp_path / "job.toml", DAILY_JOB)
    ids_path = write_file(tmp_path / "ids", "ann")
    with Cluster(tmp_path, env=environment) as cluster:
        cluster.add_workers(1)
        run_with_s3("job", job_path, "--date", "2026-03-01", "--until", "2026-03-02", "--scheduler", cluster.address)
        process = run_with_s3(
            "forget", "s3://bucket/d/store", "s3://bucket/d/out/*", "--ids", ids_path, "--scheduler", cluster.address
        )
    s3.get("bucket/d", str(tmp_path / "d"), recursive=True)
    assert "store: 1 id, 2 items" in process.stdout
    assert read_store_contents(tmp_path / "d/store") == {"bob": {"tea", "jam"}}
    assert list(read_assignments(tmp_path / "d/out/2026-03-02").index) == ["bob"]
    assert not list_hidden_files(tmp_path / "d")


def test_append_recognizes_protocol_alias_and_moved_object(s3, run_with_s3, tmp_path):
    s3.pipe("bucket/moved/in/sales.csv", b"id,item,price\n" + b"1,tea,1\n" * 30_000)
    flags = (*COLUMN_FLAGS, "--price", "price", "--append", "-o", tmp_path / "store")
    run_with_s3("ingest", "s3://bucket/moved/in", *flags)
    run_with_s3("ingest", "s3a://bucket/moved/in", *flags)
    s3.mv("bucket/moved/in/sales.csv", "bucket/moved/archive/old.csv")
    run_with_s3("ingest", "s3a://bucket/moved", *flags)
    assert read_store_contents(tmp_path / "store") == {"1": {"tea": 30_000}}
