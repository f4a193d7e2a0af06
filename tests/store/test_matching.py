"""An append is idempotent: frames, and files that were renamed, moved, rotated or compressed, count once."""

import datetime
import itertools
import json
import os
import shutil
from decimal import Decimal
from functools import partial
from pathlib import Path

import dask.dataframe as dd
import pandas as pd
import pyarrow as pa
import pytest

import bigtx
from bigtx.io import fingerprints
from bigtx.io.file import InputFile
from bigtx.store.manifest import read_latest_manifest
from bigtx.utils import filesystem
from tests.helpers import SimulatedKill, assert_refused, kill_at_step, read_store_contents, write_file
from tests.store.append_helpers import PRICED

DAY_1, DAY_2, DAY_3, DAY_4 = (f"2026-03-0{day}" for day in range(1, 5))
CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def sampled_hashes(monkeypatch):
    """Make small files behave like those that are too large to hash in full."""
    monkeypatch.setattr(fingerprints, "SAMPLE_BLOCK_BYTES", 4)
    monkeypatch.setattr(fingerprints, "FULL_HASH_BUDGET_BYTES", 0)


def append_input(data, store, **options):
    return bigtx.ingest(data, store, append=True, **PRICED, **options)


def get_total(store):
    return sum(sum(utilities.values()) for utilities in read_store_contents(store).values())


def write_sales(path, *prices):
    return write_file(path, "id,item,price\n" + "".join(f"{index},tea,{price}\n" for index, price in enumerate(prices)))


def make_frame(*prices):
    return pd.DataFrame({"id": range(len(prices)), "item": "tea", "price": prices})


def make_dask_frame(*prices):
    return dd.from_pandas(make_frame(*prices), npartitions=2)


def shift_mtime(path):
    os.utime(path, (0, path.stat().st_mtime + 10))


def edit_manifest(store, edit):
    path = max((store / "manifests").glob("*.json"))
    document = json.loads(path.read_text())
    edit(document)
    path.write_text(json.dumps(document))


def remove_hashes(document):
    document["format"] = 2
    for batch in document["batches"]:
        for stored_input in batch["inputs"]:
            for key in (*fingerprints.HASH_KEYS, *fingerprints.PREFIX_KEYS):
                stored_input["file"].pop(key, None)


@pytest.mark.parametrize("make", [make_frame, make_dask_frame])
def test_frame_is_identified_by_day(store, make):
    append_input(make(10, 20), store, day=DAY_1)
    assert append_input(make(10, 20), store, day=DAY_1)["up_to_date"]
    assert append_input(make(10, 20), store, day=DAY_1, replace=True)["up_to_date"]
    with assert_refused("already has a frame for 2026-03-01.*--replace"):
        append_input(make(10, 21), store, day=DAY_1)
    assert get_total(store) == 30
    append_input(make(10, 21), store, day=DAY_1, replace=True)
    assert get_total(store) == 31
    append_input(make(10, 21), store, day=DAY_2, replace=True)
    assert get_total(store) == 62


@pytest.mark.parametrize("day", [None, DAY_1])
def test_frame_hash_ignores_order_partitions_and_types(store, day, monkeypatch):
    frame = make_frame(5, 10, 15)
    bigtx.ingest(frame, store, day=day, **PRICED)
    monkeypatch.setattr("bigtx.commands.inputs.ROWS_PER_GROUP", 1)
    monkeypatch.setattr(fingerprints, "FRAME_BYTES_PER_TASK", 200)
    for equal_frame in (
        frame[::-1],
        frame[["price", "item", "id"]],
        frame.astype({"price": float, "item": "category", "id": "int8"}),
        dd.from_pandas(frame, npartitions=3),
        dd.concat([dd.from_pandas(frame[:0]), dd.from_pandas(frame)]),
    ):
        assert append_input(equal_frame, store, day=day)["up_to_date"]
    assert get_total(store) == 30


def test_frames_with_other_rows_are_added(store):
    frame = make_frame(10, 20)
    for other_frame in (frame, make_frame(20, 10), pd.concat([frame] * 2), pd.concat([frame] * 3)):
        append_input(other_frame, store)
    assert get_total(store) == 210
    with assert_refused("--replace needs --day"):
        append_input(make_frame(10, 21), store, replace=True)


@pytest.mark.parametrize(
    "values",
    [
        [2**60, 2**60 + 1],
        [None, 0],
        [True, False],
        [b"\xff", b"\xfe"],
        [Decimal("1.5"), Decimal("2.5")],
        [datetime.date(2026, 3, 1), datetime.date(2026, 3, 2)],
        [datetime.datetime(2026, 3, 1, 1), datetime.datetime(2026, 3, 1, 2)],
        [["a", "b"], []],
        [{"a": 1}, {"a": 2}],
        [[{"a": 1}], [{"a": 2}]],
    ],
)
def test_frame_hash_covers_every_column_type(store, values):
    table = pa.Table.from_pandas(make_frame(10, 20))
    append_input(table.append_column("extra", [values]), store)
    append_input(table.append_column("extra", [values]).take([1, 0]), store)
    assert get_total(store) == 30
    append_input(table.append_column("extra", [values[::-1]]), store)
    assert get_total(store) == 60


def test_frame_hash_pairs_items_with_utilities(store):
    for utilities in ([10, 20], [20, 10]):
        bigtx.ingest(pa.table({"id": ["1"], "items": [["a", "b"]], "utilities": [utilities]}), store, append=True)
    assert read_store_contents(store) == {"1": {"a": 30, "b": 30}}


def test_expired_frame_is_not_appended_again(store):
    append_input(make_dask_frame(10, 20), store, day=DAY_1, keep_last=1)
    append_input(make_frame(1), store, day=DAY_2, keep_last=1)
    assert append_input(make_dask_frame(10, 20), store, day=DAY_1, keep_last=1)["up_to_date"]


def test_replace_removes_duplicate_frames_of_format_2(store):
    append_input(make_dask_frame(10, 20), store, day=DAY_1)
    append_input(make_dask_frame(10, 20), store, day=DAY_2)
    edit_manifest(store, remove_hashes)
    edit_manifest(store, lambda document: document["batches"][1].update(day=DAY_1, turn=DAY_1))
    with assert_refused("already has a frame"):
        append_input(make_dask_frame(10, 20), store, day=DAY_1)
    append_input(make_dask_frame(10, 20), store, day=DAY_1, replace=True)
    assert get_total(store) == 30


def rename_file(source):
    return source.rename(source.with_name("sales.1.csv"))


def move_by_copy(source):
    target = write_file(source.parent / "archive/old.csv", source.read_bytes())
    shift_mtime(target)
    source.unlink()
    return target


def compress_file(source, extension):
    """Compress or recompress a file as the command-line tools do, which keep its modification time."""
    target = source.with_name(f"sales.csv{extension}")
    with pa.input_stream(source) as reader, pa.output_stream(target, compression=CODECS[extension]) as writer:
        writer.write(reader.read())
    shutil.copystat(source, target)
    source.unlink()
    return target


COMPRESSORS = [partial(compress_file, extension=extension) for extension in CODECS]


@pytest.mark.parametrize("move", [rename_file, move_by_copy, *COMPRESSORS])
@pytest.mark.parametrize("sample_block_bytes", [4, 2**16])
def test_moved_file_counts_once(tmp_path, store, move, sample_block_bytes, monkeypatch):
    monkeypatch.setattr(fingerprints, "SAMPLE_BLOCK_BYTES", sample_block_bytes)
    path = write_sales(tmp_path / "in/sales.csv", 10, 20)
    append_input(tmp_path / "in", store)
    path = move(path)
    append_input(tmp_path / "in", store)
    assert get_total(store) == 30
    assert [file["path"] for file in bigtx.info(store)["inputs"]] == [str(path)]
    assert append_input(tmp_path / "in", store)["up_to_date"]
    path.rename(path.with_name(f"again-{path.name}"))
    append_input(tmp_path / "in", store)
    assert get_total(store) == 30


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize(("keep_last", "expected_totals"), [(None, [10, 30, 60, 100]), (1, [10, 20, 30, 40])])
def test_log_rotation_counts_each_day_once(tmp_path, store, replace, keep_last, expected_totals):
    """All files have the same size, and the third generation is deleted."""
    paths = [tmp_path / "in" / name for name in ("sales.2.csv", "sales.1.csv", "sales.csv")]
    totals = []
    for day, price in zip((DAY_1, DAY_2, DAY_3, DAY_4), (10, 20, 30, 40), strict=True):
        for target, source in itertools.pairwise(paths):
            if source.exists():
                source.replace(target)
        write_sales(paths[-1], price)
        append_input(tmp_path / "in", store, day=day, replace=replace, keep_last=keep_last)
        assert append_input(tmp_path / "in", store, day=day, replace=replace, keep_last=keep_last)["up_to_date"]
        totals.append(get_total(store))
    assert totals == expected_totals


@pytest.mark.parametrize("move", [rename_file, *COMPRESSORS])
@pytest.mark.parametrize("hashes", ["full", "sampled", "none"])
def test_file_that_grew_before_rotation_needs_replace(tmp_path, store, request, move, hashes):
    if hashes == "sampled":
        request.getfixturevalue("sampled_hashes")
    path = write_sales(tmp_path / "in/sales.csv", 10, 20)
    append_input(tmp_path / "in", store, day=DAY_1)
    if hashes == "none":
        edit_manifest(store, remove_hashes)
    rotated_path = move(write_sales(path, 10, 20, 5))
    with assert_refused(r"appears to be the appended file .*sales\.csv.*grown.*--replace"):
        append_input(rotated_path, store)
    assert get_total(store) == 30

    write_sales(path, 100, 200, 300, 400)
    append_input(tmp_path / "in", store, day=DAY_2, replace=True)
    assert get_total(store) == 1035
    assert bigtx.info(f"{store}@{DAY_1}")["total_utility"] == 35
    assert append_input(tmp_path / "in", store, day=DAY_2)["up_to_date"]


def test_grown_file_is_recognized_after_its_batch_expired(tmp_path, store):
    path = write_sales(tmp_path / "sales.csv", 10)
    append_input(path, store, day=DAY_1)
    append_input(write_sales(tmp_path / "other.csv", 1), store, day=DAY_2, keep_last=1)
    with assert_refused("appears to be the appended file"):
        append_input(rename_file(write_sales(path, 10, 20)), store)


def test_recompressed_file_counts_once(tmp_path, store):
    path = compress_file(write_sales(tmp_path / "sales.csv", 10, 20), ".gz")
    append_input(path, store)
    for extension in (".zst", ".bz2"):
        append_input(path := compress_file(path, extension), store)
        assert get_total(store) == 30
    path.unlink()
    append_input(write_sales(tmp_path / "plain.csv", 10, 20), store)
    assert get_total(store) == 30


def test_recompressed_large_file_needs_replace(tmp_path, store, monkeypatch):
    monkeypatch.setattr(fingerprints, "COMPRESSED_PREFIX_BYTES", 20)
    append_input(path := compress_file(write_sales(tmp_path / "sales.csv", 10, 20), ".gz"), store)
    path = compress_file(path, ".zst")
    with assert_refused("appears to be the appended file.*--replace"):
        append_input(path, store)
    append_input(path, store, replace=True)
    assert get_total(store) == 30


@pytest.mark.parametrize("move", COMPRESSORS)
def test_compressed_file_without_stored_hashes_counts_once(tmp_path, store, move):
    append_input(path := write_sales(tmp_path / "sales.csv", 10, 20), store)
    edit_manifest(store, remove_hashes)
    append_input(move(path), store)
    assert get_total(store) == 30


@pytest.mark.parametrize("has_sibling", [False, True])
def test_deleted_header_only_file_matches_no_later_file(tmp_path, store, has_sibling):
    header_only = write_sales(tmp_path / "in/header.csv")
    if has_sibling:
        write_sales(tmp_path / "in/sibling.csv", 0)
    append_input(tmp_path / "in", store)
    header_only.unlink()
    append_input(write_sales(tmp_path / "later.csv", 10), store)
    assert get_total(store) == 10


def test_equal_prefix_with_other_rows_is_new_data(tmp_path, store, sampled_hashes):
    append_input(path := write_sales(tmp_path / "a.csv", 10, 20), store)
    path.unlink()
    append_input(write_sales(tmp_path / "b.csv", 10, 21, 5), store)
    assert get_total(store) == 66


def test_extension_of_existing_file_is_new_data(tmp_path, store):
    append_input(write_sales(tmp_path / "shop-1.csv", 10), store)
    append_input(write_sales(tmp_path / "shop-2.csv", 10, 20), store)
    assert get_total(store) == 40


def test_corrupt_compressed_file_is_reported_by_the_reader(tmp_path, store):
    append_input(write_sales(tmp_path / "sales.csv", 10), store)
    with assert_refused(r"broken\.csv\.gz"):
        append_input(write_file(tmp_path / "broken.csv.gz", b"not gzip"), store)


def test_file_is_recognized_through_symbolic_link(tmp_path, store):
    write_sales(tmp_path / "real/a.csv", 5)
    (tmp_path / "link").symlink_to(tmp_path / "real")
    bigtx.ingest(tmp_path / "real", store, **PRICED)
    assert bigtx.ingest(tmp_path / "link", store, append=True)["up_to_date"]
    assert get_total(store) == 5


def test_urls_with_different_queries_are_different_files(tmp_path, store):
    url = f"memory://{tmp_path.name}/export.csv?day="
    for day in "12":
        filesystem.write_bytes(url + day, f"id,item,price\n1,x,{day}\n".encode())
    for day in "121":
        append_input(url + day, store)
    assert get_total(store) == 3


def test_rotated_file_is_recognized_without_its_successor(tmp_path, store):
    path = write_sales(tmp_path / "sales.csv", 10)
    append_input(path, store)
    rotated_path = rename_file(path)
    write_sales(path, 20)
    append_input(rotated_path, store)
    append_input(path, store)
    assert get_total(store) == 30


@pytest.mark.parametrize("touch_original", [False, True])
def test_copy_of_existing_file_is_new_data(tmp_path, store, touch_original):
    path = write_sales(tmp_path / "shop-1.csv", 10, 20)
    append_input(path, store)
    if touch_original:
        shift_mtime(path)
    append_input(shutil.copy2(path, tmp_path / "shop-2.csv"), store)
    assert get_total(store) == 60


def test_one_stored_file_matches_one_of_two_copies(tmp_path, store):
    path = write_sales(tmp_path / "in/sales.csv", 10, 20)
    append_input(path, store)
    shutil.copy2(rename_file(path), tmp_path / "in/copy.csv")
    append_input(tmp_path / "in", store)
    assert get_total(store) == 60


def test_equal_size_and_mtime_do_not_imply_rename(tmp_path, store):
    first, second = write_sales(tmp_path / "a.csv", 10), write_sales(tmp_path / "b.csv", 20)
    shutil.copystat(first, second)
    append_input(first, store)
    first.unlink()
    append_input(second, store)
    assert get_total(store) == 30


def test_equal_bytes_in_another_hive_partition_are_new_data(tmp_path, store):
    for shop in ("a", "b"):
        path = write_file(tmp_path / f"in/shop={shop}/part.parquet", make_frame(10).to_parquet())
        append_input(tmp_path / "in", store)
        path.unlink()
    assert get_total(store) == 20


def test_downloading_the_same_file_again_changes_nothing(tmp_path, store):
    append_input(path := write_sales(tmp_path / "sales.csv", 10, 20), store, day=DAY_1)
    shift_mtime(path)
    assert append_input(path, store, day=DAY_1)["added"]["entries"] == 0
    assert get_total(store) == 30


def test_replacing_renamed_file_removes_its_rows_and_rejects(tmp_path, store):
    path = write_sales(tmp_path / "in/sales.csv", 10, "bad")
    write_sales(tmp_path / "in/other.csv", 1, "worse")
    append_input(tmp_path / "in", store, skip_bad_rows=True)
    append_input(path := rename_file(path), store)
    summary = append_input(write_sales(path, 11), store, replace=True)
    assert get_total(store) == 12
    assert [json.loads(file.read_text())["text"] for file in Path(summary["rejects"][0]).iterdir()] == ["1,tea,worse"]


@pytest.mark.parametrize("move", [rename_file, *COMPRESSORS])
def test_large_file_is_recognized_by_samples_and_stamp(tmp_path, store, sampled_hashes, move):
    append_input(path := write_sales(tmp_path / "sales.csv", 10, 20), store)
    assert "content_hash" not in bigtx.info(store)["inputs"][0]
    append_input(move(path), store)
    assert get_total(store) == 30


def test_unconfirmed_move_of_large_file_needs_replace(tmp_path, store, sampled_hashes):
    append_input(path := write_sales(tmp_path / "sales.csv", 10, 20), store)
    path = move_by_copy(path)
    with assert_refused(r"old\.csv appears to be the appended file .*sales\.csv.*--replace"):
        append_input(path, store)
    append_input(path, store, replace=True)
    assert get_total(store) == 30


def test_difference_outside_the_samples_is_detected(tmp_path, store, monkeypatch):
    monkeypatch.setattr(fingerprints, "SAMPLE_BLOCK_BYTES", 2)
    append_input(path := write_sales(tmp_path / "a.csv", 10, 20), store)
    path.unlink()
    append_input(write_sales(tmp_path / "b.csv", 11, 20), store)
    assert len({file["sample_hash"] for file in bigtx.info(store)["inputs"]}) == 1
    assert get_total(store) == 61


def test_older_format_refuses_unconfirmed_move(tmp_path, store):
    append_input(path := write_sales(tmp_path / "sales.csv", 10, 20), store)
    edit_manifest(store, remove_hashes)
    shift_mtime(path := rename_file(path))
    with assert_refused("appears to be the appended file"):
        append_input(path, store)
    append_input(path, store, replace=True)
    assert get_total(store) == 30


def test_remote_file_is_recognized_after_move(tmp_path, store):
    source, target = (f"memory://{tmp_path.name}/{name}.csv" for name in ("incoming", "archived"))
    filesystem.write_bytes(source, b"id,item,price\n1,tea,30\n")
    append_input(source, store)
    filesystem.write_bytes(target, filesystem.read_bytes(source))
    filesystem.remove_path(source)
    append_input(target, store)
    assert get_total(store) == 30


def test_protocol_aliases_have_one_identity():
    assert InputFile("s3a://bucket/a.csv", 1, "").identity == InputFile("s3://bucket/a.csv", 1, "").identity


def test_retry_after_kill_counts_rotated_files_once(tmp_path, store):
    append_input(path := write_sales(tmp_path / "in/sales.csv", 10), store, day=DAY_1)
    rename_file(path)
    write_sales(path, 20)
    for step in itertools.count(step=2):
        copy = shutil.copytree(store, tmp_path / f"{step}/store")
        try:
            with kill_at_step(step):
                append_input(tmp_path / "in", copy, day=DAY_2)
            break
        except SimulatedKill:
            append_input(tmp_path / "in", copy, day=DAY_2)
        assert get_total(copy) == 30
    assert step > 4


@pytest.mark.parametrize("new_price", [10, 200])
@pytest.mark.parametrize("has_empty_sibling", [False, True])
def test_replace_is_refused_if_day_gets_no_rows(tmp_path, store, new_price, has_empty_sibling):
    path = write_sales(tmp_path / "in/current.csv", 10)
    append_input(tmp_path / "in", store, day=DAY_1, replace=True)
    shift_mtime(write_sales(path, new_price))
    if has_empty_sibling:
        write_sales(tmp_path / "in/header.csv")
    with assert_refused("current.csv was appended for 2026-03-01.*--day 2026-03-02 would get no rows"):
        append_input(tmp_path / "in", store, day=DAY_2, replace=True)
    assert get_total(store) == 10
    append_input(path, store, day=DAY_1, replace=True)
    assert get_total(store) == new_price


def test_replace_is_refused_although_another_file_filled_the_day(tmp_path, store):
    append_input(write_sales(tmp_path / "current.csv", 10), store, day=DAY_1)
    append_input(write_sales(tmp_path / "other.csv", 1), store, day=DAY_2)
    with assert_refused("would get no rows"):
        append_input(write_sales(tmp_path / "current.csv", 200), store, day=DAY_2, replace=True)


@pytest.mark.parametrize("kind", ["directory", "header", "zero bytes", "undated header"])
def test_empty_days_expire_nothing(tmp_path, store, kind):
    append_input(write_sales(tmp_path / "a.csv", 1), store, day=DAY_1, keep_last=2)
    append_input(write_sales(tmp_path / "b.csv", 10), store, day=DAY_2, keep_last=2)
    for day in (DAY_3, DAY_4):
        (directory := tmp_path / day).mkdir()
        if kind != "directory":
            write_file(directory / "a.csv", "" if kind == "zero bytes" else "id,item,price\n")
        append_input(directory, store, day=None if kind == "undated header" else day, keep_last=2)
    assert get_total(store) == 11
    append_input(write_sales(tmp_path / "c.csv", 100), store, day="2026-03-05", keep_last=2)
    assert get_total(store) == 110
    assert [batch.day for batch in read_latest_manifest(str(store)).expired] == [DAY_1]


def test_files_and_frames_are_recognized_on_a_cluster(tmp_path, store, cluster):
    path = write_sales(tmp_path / "sales.csv", 1, 2)
    append_input(path, store, scheduler=cluster.address)
    append_input(path := rename_file(path), store, scheduler=cluster.address)
    append_input(compress_file(write_sales(path, 1, 2, 4), ".zst"), store, replace=True, scheduler=cluster.address)
    for _ in range(2):
        append_input(make_dask_frame(10, 20), store, scheduler=cluster.address)
    assert get_total(store) == 37
