"""Real schedulers and workers with Dask's default settings, which fail, leave and join."""

import os
import random
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import yaml
from distributed import Client, Security

import bigtx
from bigtx.execution.connect import open_executor
from bigtx.execution.dask_executor import DaskExecutor
from bigtx.options.output import ClusterOptions
from tests.helpers import LOG_OPTIONS, list_hidden_files, read_assignments, read_itemsets, run_command, write_file
from tests.servers import LOOPBACK, Cluster, find_free_port, wait_until

LOG_FLAGS = ("--id", "AnonID", "--item", "Query")


def count_tasks_by_worker(client):
    return Counter(task["worker"] for task in client.get_task_stream())


def call_after_task_batches(monkeypatch, batch_count, action):
    """Call `action` once, just before the executor submits its `batch_count`-th batch of several tasks from now."""
    submit_tasks = DaskExecutor._submit_tasks
    remaining_count = batch_count

    def submit_counted_tasks(executor, function, task_args, kwargs):
        nonlocal remaining_count
        if len(task_args) > 1:
            remaining_count -= 1
            if remaining_count == 0:
                action()
        return submit_tasks(executor, function, task_args, kwargs)

    monkeypatch.setattr(DaskExecutor, "_submit_tasks", submit_counted_tasks)


def test_clusters_do_not_depend_on_workers_partitions_or_row_order(large_log, large_assignments, tmp_path):
    rows = [line for file in large_log for line in file.read_bytes().splitlines(keepends=True)[1:]]
    random.Random(0).shuffle(rows)
    file = write_file(tmp_path / "shuffled.tsv", b"AnonID\tQuery\tQueryTime\tItemRank\tClickURL\n" + b"".join(rows))
    run_command("run", file, *LOG_FLAGS, "--workers", 2, "--partition-size", "40MB", "-o", tmp_path / "out")
    assert read_assignments(tmp_path / "out").equals(large_assignments)


def test_run_survives_replaced_workers(large_log, large_assignments, cluster, on_events, tmp_path):
    def replace_busy_worker():
        wait_until(lambda: any(client.processing().values()))
        cluster.workers.pop(0).kill()
        cluster.add_workers(1, wait=False)

    def schedule_replacement():
        replacements.append(pool.submit(replace_busy_worker))

    replacements = []
    with (
        Client(cluster.address, set_as_default=False) as client,
        ThreadPoolExecutor(1) as pool,
        on_events({"ingest": schedule_replacement, "consolidate": schedule_replacement}),
    ):
        bigtx.run(large_log, tmp_path / "out", scheduler=cluster.address, timeout=120, **LOG_OPTIONS)
    assert [replacement.exception() for replacement in replacements] == [None, None]
    assert read_assignments(tmp_path / "out").equals(large_assignments)


def test_tasks_with_one_shared_input_are_spread_over_workers(cluster):
    """Later tasks follow their inputs, so otherwise one worker would do all of the clustering."""
    with open_executor(ClusterOptions(scheduler=cluster.address), []) as executor:
        futures = executor.map(lambda index, shared: os.getpid(), range(4), shared=executor.submit(int))
        assert len(set(executor.gather(futures))) == 2


def test_late_worker_takes_its_share(large_store, large_assignments, on_events, tmp_path):
    def add_worker():
        cluster.add_workers(1)
        client.get_task_stream()  # starts the recording

    with Cluster(tmp_path) as cluster, Client(cluster.address, set_as_default=False) as client:
        cluster.add_workers(1)
        [first_worker] = client.nthreads()
        with on_events({"consolidate": add_worker}):
            bigtx.run(large_store, tmp_path / "out", scheduler=cluster.address)
        task_counts = count_tasks_by_worker(client)
    assert task_counts[first_worker] / task_counts.total() < 0.8
    assert read_assignments(tmp_path / "out").equals(large_assignments)


def test_clope_survives_loss_of_all_workers(large_store, on_events, monkeypatch, tmp_path):
    """The index replica, the shards and the pending tasks must not stay tied to an address that is gone."""
    options = {"repulsion": 1.1, "consolidate": False}

    def add_two_workers():
        cluster.add_workers(1)
        call_after_task_batches(monkeypatch, 3, lambda: cluster.add_workers(1))

    with Cluster(tmp_path) as cluster, Client(cluster.address, set_as_default=False) as client:
        cluster.add_workers(1)
        client.get_task_stream()
        actions = {
            "clope": lambda: call_after_task_batches(monkeypatch, 3, cluster.kill_workers),
            "stalled": add_two_workers,
        }
        with on_events(actions):
            bigtx.run(large_store, tmp_path / "out", scheduler=cluster.address, timeout=120, **options)
        task_counts = count_tasks_by_worker(client)
        addresses = list(client.nthreads())
    assert len(addresses) == 2
    assert min(task_counts[address] for address in addresses) >= 8
    bigtx.run(large_store, tmp_path / "expected", **options)
    assert read_assignments(tmp_path / "out").equals(read_assignments(tmp_path / "expected"))


ADAPTIVE_SCRIPT = """
import sys
from distributed import Client, LocalCluster
import bigtx
if __name__ == "__main__":
    with LocalCluster(0, 1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster, Client(cluster) as client:
        cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=1000)
        bigtx.run(sys.argv[1], sys.argv[2], id="AnonID", item="Query", timeout=120)
        print(len(client.nthreads()))
"""


def test_adaptive_cluster_scales_up_from_zero(log, tmp_path):
    arguments = [sys.executable, write_file(tmp_path / "adaptive.py", ADAPTIVE_SCRIPT), log, tmp_path / "out"]
    process = subprocess.run(arguments, capture_output=True, text=True, timeout=300, cwd=tmp_path)
    assert process.stdout.split() == ["1"], process.stderr
    assert len(read_assignments(tmp_path / "out")) == 3000


def test_paused_worker_times_out_unless_it_resumes(log, on_events, tmp_path):
    def allocate_memory(dask_worker):
        dask_worker.ballast = np.ones(900_000_000 - dask_worker.monitor.get_process_memory(), np.uint8)

    def pause_worker():
        client.run(allocate_memory)
        wait_until(lambda: [info["status"] for info in client.scheduler_info()["workers"].values()] == ["paused"])

    def resume_worker():
        client.run(lambda dask_worker: delattr(dask_worker, "ballast"))

    with Cluster(tmp_path) as cluster, Client(cluster.address, set_as_default=False) as client:
        cluster.add_workers(1, memory="1GB")
        with (
            on_events({"consolidate": pause_worker}),
            pytest.raises(bigtx.RunError, match=r"paused for 3 s.*worker 2\.0GB"),
        ):
            bigtx.run(log, tmp_path / "out", scheduler=cluster.address, timeout=3, **LOG_OPTIONS)
        with on_events({"stalled": resume_worker}):
            bigtx.run(log, tmp_path / "out", scheduler=cluster.address, timeout=120, **LOG_OPTIONS)
    assert len(read_assignments(tmp_path / "out")) == 3000


def test_run_resumes_after_losing_workers_and_then_scheduler(log, on_events, tmp_path, caplog):
    def run_log(**options):
        return bigtx.run(log, tmp_path / "run/out", **options, **LOG_OPTIONS)

    def kill_scheduler():
        cluster.scheduler.kill()
        cluster.scheduler.wait()

    with Cluster(tmp_path) as cluster:
        cluster.add_workers(1)
        with (
            on_events({"choose repulsion": cluster.kill_workers}),
            pytest.raises(bigtx.RunError, match="no workers for 3"),
        ):
            run_log(scheduler=cluster.address, timeout=3)
        assert "The scheduler has no workers. Waiting for up to 3 s" in caplog.text
        cluster.add_workers(1)
        with (
            on_events({"consolidate": kill_scheduler}),
            pytest.raises(bigtx.RunError, match=r"scheduler at .* stopped"),
        ):
            run_log(scheduler=cluster.address)
    with on_events({}):
        run_log()
    resumed_stages = Counter(getattr(record, "resumed_stage", None) for record in caplog.records)
    assert resumed_stages["ingest"] == 2
    assert resumed_stages["clope"] == 1
    assert not list_hidden_files(tmp_path / "run")
    bigtx.run(log, tmp_path / "expected", **LOG_OPTIONS)
    assert read_assignments(tmp_path / "run/out").equals(read_assignments(tmp_path / "expected"))


def test_mining_survives_killed_worker(log, cluster, on_events, monkeypatch, tmp_path):
    options = {"phi": 40, "max_length": 3, "partition_size": "1MB", **LOG_OPTIONS}
    bigtx.itemsets(log, tmp_path / "expected", **options)
    with on_events({"mine": lambda: call_after_task_batches(monkeypatch, 2, cluster.workers[0].kill)}):
        bigtx.itemsets(log, tmp_path / "out", scheduler=cluster.address, **options)
    assert cluster.workers[0].poll() is not None
    assert read_itemsets(tmp_path / "expected")
    assert read_itemsets(tmp_path / "out") == read_itemsets(tmp_path / "expected")


def test_unreachable_or_empty_scheduler_times_out(log, tmp_path):
    arguments = ("ingest", log, *LOG_FLAGS, "--timeout", 1, "-o", tmp_path / "out")
    assert "Cannot reach" in run_command(*arguments, "--scheduler", f"{LOOPBACK}:{find_free_port()}", status=1).stderr
    with Cluster(tmp_path) as cluster:
        environment = os.environ | {"DASK_SCHEDULER_ADDRESS": cluster.address}
        assert "no workers" in run_command(*arguments, status=1, env=environment).stderr


def test_worker_with_other_version_is_reported_whenever_it_joins(log, on_events, tmp_path):
    shutil.copytree(Path(bigtx.__file__).parent, tmp_path / "site/bigtx", ignore=shutil.ignore_patterns("__pycache__"))
    version_file = tmp_path / "site/bigtx/version.py"
    write_file(version_file, version_file.read_text().replace(bigtx.__version__, "0.0.1"))

    def replace_worker():
        cluster.add_workers(1, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
        cluster.workers.pop(0).kill()

    with Cluster(tmp_path) as cluster:
        cluster.add_workers(1)
        for actions in ({"consolidate": replace_worker}, {}):
            with on_events(actions), pytest.raises(bigtx.RunError, match=r"has bigtx 0\.0\.1"):
                bigtx.run(log, tmp_path / "out", scheduler=cluster.address, **LOG_OPTIONS)


def test_worker_without_bigtx_is_reported_and_gets_no_task(log, tmp_path):
    write_file(tmp_path / "site/bigtx/__init__.py", "raise ImportError")
    with Cluster(tmp_path) as cluster:
        cluster.add_workers(1, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
        with pytest.raises(bigtx.RunError, match="cannot import bigtx"):
            bigtx.run(log, tmp_path / "out", scheduler=cluster.address, **LOG_OPTIONS)
        assert cluster.workers[0].poll() is None


def test_scheduler_with_other_version_is_reported(log, tmp_path):
    write_file(tmp_path / "site/bigtx/__init__.py", "__version__ = '0.0.1'")
    with Cluster(tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}) as cluster:
        cluster.add_workers(1, env=dict(os.environ))
        with pytest.raises(bigtx.RunError, match=r"scheduler has bigtx 0\.0\.1"):
            bigtx.run(log, tmp_path / "out", scheduler=cluster.address, **LOG_OPTIONS)


def test_tls(log, tmp_path):
    security = Security.temporary()
    key_files = {
        "key": str(write_file(tmp_path / "key.pem", security.tls_client_key)),
        "cert": str(write_file(tmp_path / "cert.pem", security.tls_client_cert)),
    }
    tls = {"ca-file": key_files["cert"]} | {role: dict(key_files) for role in ("scheduler", "worker", "client")}
    settings = {"distributed": {"comm": {"require-encryption": True, "tls": tls}}}
    environment = os.environ | {"DASK_CONFIG": str(write_file(tmp_path / "dask.yaml", yaml.dump(settings)))}
    with Cluster(tmp_path, "tls", environment) as cluster:
        cluster.add_workers(1, wait=False)
        run_command("ingest", log, *LOG_FLAGS, "--scheduler", cluster.address, "-o", tmp_path / "out", env=environment)
    assert bigtx.info(tmp_path / "out")["transactions"] == 3000
