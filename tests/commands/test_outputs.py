"""Committing outputs: among the user's own files, over damaged ones, and when the writer is interrupted."""

import errno
import itertools
import ntpath
import os
import shutil
import threading
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from fsspec.asyn import get_loop

import bigtx
from bigtx.commands import export, fit, outputs
from bigtx.errors import StorageError
from bigtx.execution.checkpoint import WorkDirectory
from bigtx.results.directory import finish_swap, publish_result
from bigtx.utils import filesystem, remote_filesystem
from bigtx.utils.parquet import read_parquet
from tests.datasets import generate_planted_baskets
from tests.faults import MemoryObjectStore
from tests.helpers import (
    SimulatedKill,
    assert_refused,
    kill_at_step,
    list_hidden_files,
    read_assignments,
    read_store_contents,
    write_baskets,
    write_file,
)

FORMAT_1_FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"
BASKET_OPTIONS = {"layout": "basket", "threads": 1}
OLD_COUNT = 30
NEW_COUNT = 40

run_clope = partial(bigtx.clope, repulsion=2, **BASKET_OPTIONS)
run_ingest = partial(bigtx.ingest, **BASKET_OPTIONS)
overwrite_with_itemsets = partial(bigtx.itemsets, top=3, overwrite=True, **BASKET_OPTIONS)


@pytest.fixture
def old_input(tmp_path):
    return write_baskets(tmp_path / "old.dat", generate_planted_baskets(OLD_COUNT)[0])


@pytest.fixture
def new_input(tmp_path):
    return write_baskets(tmp_path / "new.dat", generate_planted_baskets(NEW_COUNT)[0])


@pytest.fixture
def result(old_input, tmp_path):
    run_clope(old_input, tmp_path / "out")
    return tmp_path / "out"


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def bucket():
    MemoryObjectStore.contents.clear()
    yield "objects://b"
    MemoryObjectStore.undeletable_keys.clear()


def list_files(directory):
    return {str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()}


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-9])


def assert_transaction_count(result, expected_count):
    assert bigtx.info(result)["transactions"] == expected_count
    assert len(read_assignments(result)) == expected_count


@pytest.mark.parametrize("is_format_1", [False, True])
def test_overwrite_keeps_user_files(result, new_input, tmp_path, is_format_1):
    if is_format_1:
        result = shutil.copytree(FORMAT_1_FIXTURES / "utility", tmp_path / "format-1")
    user_files = {"model/notes.txt", "model/items/own.parquet", "itemsets/a.csv", "assignments/b.csv", "rules.parquet"}
    for name in user_files:
        write_file(result / name, "user data")
    work_directory_file = write_file(result.parent / f".{result.name}.work/run-notes.txt", "user data")
    assert bigtx.export(result, tmp_path / "all.csv")["rows"] == bigtx.info(result)["transactions"]
    overwrite_with_itemsets(new_input, result)
    overwrite_with_itemsets(new_input, tmp_path / "reference")
    assert list_files(result) == list_files(tmp_path / "reference") | user_files
    assert work_directory_file.exists()


@pytest.mark.parametrize("name", ["itemsets/part-00000.parquet", "itemsets"])
def test_conflicting_user_file_prevents_overwrite(result, new_input, name):
    user_file = write_file(result / name, "user data")
    with assert_refused(f"{name} was not written by bigtx"):
        overwrite_with_itemsets(new_input, result)
    assert user_file.read_text() == "user data"
    assert_transaction_count(result, OLD_COUNT)
    assert not list_hidden_files(result.parent)


def test_failed_ingest_keeps_existing_directory(store, tmp_path):
    store.mkdir()
    with assert_refused("empty"):
        run_ingest(write_file(tmp_path / "empty.dat", ""), store)
    assert store.is_dir()


def test_store_cleanup_keeps_user_files(old_input, store, tmp_path):
    store.mkdir()
    run_ingest(old_input, store)
    user_files = {"data/notes/a.txt", "manifests/.keep", "README"}
    for name in user_files:
        write_file(store / name, "user data")
    bigtx.forget(store, ids=write_file(tmp_path / "ids", "1"))
    run_ingest(old_input, store, force=True)
    assert user_files <= list_files(store)


def test_output_cannot_replace_source(result, new_input, tmp_path):
    link = tmp_path / "link"
    link.symlink_to(result)
    for output_path in (result, link):
        with assert_refused("would replace the model"):
            bigtx.assign(result, new_input, output_path, force=True)
    with assert_refused("would replace a part of"):
        bigtx.export(result, link / "clusters.parquet", overwrite=True)


def test_export_fails_if_result_is_replaced_meanwhile(result, new_input, tmp_path):
    def replace_and_read(url):
        run_clope(new_input, result, overwrite=True)
        return read_parquet(url)

    with (
        patch.object(export, "read_parquet", replace_and_read),
        pytest.raises(bigtx.RunError, match="was replaced while"),
    ):
        bigtx.export(result, tmp_path / "all.csv")
    assert not (tmp_path / "all.csv").exists()


def test_read_only_directory_keeps_old_result(result, new_input):
    with (
        patch("os.access", lambda path, _: not path.endswith("/model")),  # chmod would have no effect for root
        pytest.raises(StorageError, match=r"Cannot write in .*/model"),
    ):
        run_clope(new_input, result, overwrite=True)
    assert_transaction_count(result, OLD_COUNT)


def test_failed_object_deletion_is_reported(old_input, bucket):
    run_clope(old_input, f"{bucket}/out")
    MemoryObjectStore.undeletable_keys.add("b/out/model/model.json")
    with pytest.raises(StorageError, match=r"Cannot remove .*model\.json: Access Denied"):
        overwrite_with_itemsets(old_input, f"{bucket}/out")
    with pytest.raises(StorageError, match=r"Cannot remove .*/out"):
        filesystem.remove_path(f"{bucket}/out")


@pytest.mark.parametrize("damage_file", [Path.unlink, truncate_file])
@pytest.mark.parametrize("name", ["assignments/part-00000.parquet", "model/model.json", "model/postings.parquet"])
def test_damaged_result_is_reported_and_rebuilt(result, old_input, new_input, tmp_path, damage_file, name):
    damage_file(result / name)
    pattern = f"damaged: {name} is (missing|cut short)|{name} is .* damaged"
    with assert_refused(pattern):
        run_clope(old_input, result)
    with assert_refused(pattern):
        bigtx.info(result)
    with assert_refused(pattern):
        if name.startswith("model"):
            bigtx.assign(result, new_input, tmp_path / "assigned")
        else:
            bigtx.export(result, tmp_path / "all.csv")
    assert not run_clope(old_input, result, overwrite=True).get("up_to_date")
    assert run_clope(old_input, result)["up_to_date"]


@pytest.mark.parametrize("damage_file", [Path.unlink, truncate_file])
@pytest.mark.parametrize(("append", "rebuild_option"), [(False, "overwrite"), (True, "force")])
def test_damaged_store_is_reported_and_rebuilt(old_input, store, tmp_path, damage_file, append, rebuild_option):
    run_ingest(old_input, store, append=append)
    expected = read_store_contents(store)
    damage_file(next(store.glob("data/*/transactions/*")))
    pattern = r"damaged.*part-00000|part-00000.*damaged"
    with assert_refused(pattern):
        run_ingest(old_input, store, append=append)
    with assert_refused(pattern):
        bigtx.info(store)
    with assert_refused(pattern):
        bigtx.clope(store, tmp_path / "out", repulsion=2)
    run_ingest(old_input, store, append=append, **{rebuild_option: True})
    assert read_store_contents(store) == expected
    assert run_ingest(old_input, store, append=append)["up_to_date"]


def test_store_with_corrupt_manifest_can_be_overwritten(old_input, store):
    run_ingest(old_input, store)
    write_file(store / "manifests/00000001.json", "{")
    with assert_refused("damaged.*--overwrite"):
        run_ingest(old_input, store)
    assert run_ingest(old_input, store, overwrite=True)["transactions"] == OLD_COUNT
    assert len(read_store_contents(store)) == OLD_COUNT


def test_force_rebuilds_up_to_date_output(result, old_input):
    first_finish_time = bigtx.info(result)["finished"]
    forced_finish_time = run_clope(old_input, result, force=True)["finished"]
    assert forced_finish_time > first_finish_time
    assert run_clope(old_input, result)["finished"] == forced_finish_time


def test_force_implies_overwrite(result, new_input, tmp_path):
    assert run_clope(new_input, result, force=True)["transactions"] == NEW_COUNT
    assert bigtx.export(result, write_file(tmp_path / "all.csv", "old"), force=True)["rows"] == NEW_COUNT


def test_kill_at_any_swap_step_leaves_old_or_new_result(result, new_input, tmp_path):
    def publish_until_killed(*args):
        with kill_at_step(step):
            publish_result(*args)

    overwrite_with_itemsets(new_input, tmp_path / "reference")
    expected_files = {OLD_COUNT: list_files(result), NEW_COUNT: list_files(tmp_path / "reference")}
    transaction_counts = []
    for step in itertools.count():
        directory = shutil.copytree(result, tmp_path / f"{step}/out")
        with patch.object(outputs, publish_result.__name__, publish_until_killed), suppress(SimulatedKill):
            overwrite_with_itemsets(new_input, directory)
            break
        transaction_count = bigtx.info(directory)["transactions"]
        assert {name for name in list_files(directory) if ".bigtx-new" not in name} == expected_files[transaction_count]
        transaction_counts.append(transaction_count)
    assert transaction_counts == sorted(transaction_counts)
    assert transaction_counts.count(OLD_COUNT) > 3
    assert transaction_counts.count(NEW_COUNT) > 8


def test_reader_can_finish_swap_concurrently_with_writer(result, old_input, new_input):
    stop_event = threading.Event()

    def finish_swaps():
        while not stop_event.is_set():
            finish_swap(str(result))

    reader = threading.Thread(target=finish_swaps)
    reader.start()
    try:
        for input_path, expected_count in [(new_input, NEW_COUNT), (old_input, OLD_COUNT)] * 3:
            run_clope(input_path, result, overwrite=True)
            assert_transaction_count(result, expected_count)
    finally:
        stop_event.set()
        reader.join()


def test_new_result_is_synced_before_old_one_is_removed(result, new_input):
    synced_inodes = set()

    def record_sync(descriptor):
        synced_inodes.add(os.fstat(descriptor).st_ino)

    def check_and_unlink(path, unlink=os.unlink):
        if path == f"{result}/summary.json":
            [staging_directory] = result.glob(".bigtx-new-*")
            staged_paths = (result, staging_directory, *staging_directory.rglob("*"))
            assert {staged_path.stat().st_ino for staged_path in staged_paths} <= synced_inodes
            synced_inodes.clear()
        unlink(path)

    with patch("os.fsync", record_sync), patch("os.unlink", check_and_unlink):
        run_clope(new_input, result, overwrite=True)
    assert synced_inodes == {path.stat().st_ino for path in (result, *result.rglob("*")) if path.is_dir()}


@pytest.mark.parametrize("error", [KeyboardInterrupt(), StorageError("The disk is full.")])
@pytest.mark.parametrize("is_checkpoint_damaged", [False, True])
def test_interrupted_run_resumes_from_intact_checkpoints(
    old_input, result, tmp_path, caplog, error, is_checkpoint_damaged
):
    output_path = tmp_path / "resumed"
    with patch.object(fit, "write_result", side_effect=error), pytest.raises(type(error)):
        run_clope(old_input, output_path)
    [work_directory] = tmp_path.glob(".resumed.work/*")
    assert "Finished stages are kept" in caplog.text
    assert not (work_directory / "result").exists()
    if is_checkpoint_damaged:
        next(work_directory.glob("store/items/*")).write_bytes(b"")

    computed_stages = set()

    def record_stage(self, name, result_type, compute, run_checkpointed=WorkDirectory.run_checkpointed):
        def record_and_compute():
            computed_stages.add(name)
            return compute()

        return run_checkpointed(self, name, result_type, record_and_compute)

    with patch.object(WorkDirectory, "run_checkpointed", record_stage):
        run_clope(old_input, output_path)
    assert computed_stages & {"ingest", "clope"} == ({"ingest", "clope"} if is_checkpoint_damaged else set())
    assert read_assignments(output_path).equals(read_assignments(result))
    assert not list_hidden_files(tmp_path)


@pytest.mark.parametrize("command", [run_clope, run_ingest])
def test_output_can_be_bucket_root(old_input, new_input, bucket, command):
    command(old_input, bucket)
    assert command(new_input, f"{bucket}/", overwrite=True)["transactions"] == NEW_COUNT
    assert bigtx.info(bucket)["transactions"] == NEW_COUNT
    assert all(key.startswith("b/") for key in MemoryObjectStore.contents)
    assert not [key for key in MemoryObjectStore.contents if ".work" in key]


@pytest.fixture
def no_hard_links():
    with patch("os.link", side_effect=OSError(errno.EPERM, "Operation not permitted")):
        yield


def test_append_works_without_hard_links(no_hard_links, old_input, new_input, store):
    run_ingest(old_input, store, append=True)
    run_ingest(new_input, store, append=True)
    assert len(read_store_contents(store)) == OLD_COUNT + NEW_COUNT
    assert not list_hidden_files(store.parent)


def test_one_exclusive_write_wins_without_hard_links(no_hard_links, tmp_path):
    url = f"{tmp_path}/file"
    competing_contents = [b"second"]

    def compete_and_replace(source, target, replace=os.replace):
        if competing_contents:
            filesystem.write_bytes(target, competing_contents.pop(), exclusive=True)
        replace(source, target)

    with patch("os.replace", compete_and_replace), pytest.raises(FileExistsError):
        filesystem.write_bytes(url, b"first", exclusive=True)
    with pytest.raises(FileExistsError):
        filesystem.write_bytes(url, b"third", exclusive=True)
    assert filesystem.read_bytes(url) == b"second"
    assert not list_hidden_files(tmp_path)


def test_result_can_be_mount_point(result, new_input):
    def replace_within_device(source, target, replace=os.replace):
        if source.startswith(f"{result}/") != target.startswith(f"{result}/"):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        replace(source, target)

    with patch("os.replace", replace_within_device):
        run_clope(new_input, result, overwrite=True)
    assert_transaction_count(result, NEW_COUNT)
    assert list_hidden_files(result) == [".bigtx"]


@pytest.mark.parametrize(
    ("output_path", "expected"),
    [(r"C:\data\out", "C:/data/.out.work"), (r"C:\out", "C:/.out.work"), (r"\\nas\share\out", "//nas/share/.out.work")],
)
def test_work_directory_is_sibling_of_windows_path(output_path, expected):
    with patch.object(filesystem, "os", SimpleNamespace(path=ntpath, fspath=os.fspath)):
        assert WorkDirectory(filesystem.make_absolute(output_path), {}).root == expected


@pytest.mark.parametrize("final_status", ["success", "failed"])
def test_publish_waits_for_azure_copy(monkeypatch, bucket, final_status):
    status_sequence = ["pending", "pending", final_status]
    statuses = itertools.cycle(status_sequence)  # a failed copy is retried

    async def get_blob_properties():
        return SimpleNamespace(copy=SimpleNamespace(status=next(statuses), status_description="no source"))

    blob_client = SimpleNamespace(get_blob_properties=get_blob_properties)
    adlfs_attributes = {
        "loop": get_loop(),
        "service_client": SimpleNamespace(get_blob_client=lambda container, name: blob_client),
        "split_path": lambda _, path: (*path.split("/", 1), None),
    }
    for name, value in adlfs_attributes.items():
        monkeypatch.setattr(MemoryObjectStore, name, value, raising=False)
    monkeypatch.setattr(remote_filesystem, "AZURE_PROTOCOLS", ("objects://",))
    monkeypatch.setattr(remote_filesystem, "COPY_POLL_SECONDS", 0)
    filesystem.write_bytes(f"{bucket}/a", b"x")
    with pytest.raises(StorageError, match="copy failed") if final_status == "failed" else nullcontext():
        filesystem.publish_file(f"{bucket}/a", f"{bucket}/b")
    assert list(itertools.islice(statuses, 3)) == status_sequence  # each copy was polled until its final status
