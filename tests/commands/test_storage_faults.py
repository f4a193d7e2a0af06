"""One storage call of a command fails. The command succeeds or gives a clear error, loses nothing, and can be rerun.

Each case fails a seeded sample of the calls. BIGTX_EVERY_FAULT=1 fails each in turn, which takes about half an hour.
"""

import os
import random
import shutil

import pyarrow.parquet as pq
import pytest

import bigtx
from bigtx.errors import BigtxError
from tests.datasets import generate_planted_baskets
from tests.faults import INJECTED_ERRNOS, TRANSIENT_ERRNOS, Fault, MemoryObjectStore, inject_fault
from tests.helpers import find_files_containing, read_store_contents, write_file

FORGOTTEN_ID = "aa-zelda77"
READ_OPTIONS = {"id": "id", "item": "item", "skip_bad_rows": True, "threads": 1}
RUN_OPTIONS = READ_OPTIONS | {"repulsion": 2, "clusters": 2}
COMMANDS = {
    "run": lambda root: bigtx.run([f"{root}/1.csv", f"{root}/2.csv"], f"{root}/result", overwrite=True, **RUN_OPTIONS),
    "append": lambda root: bigtx.ingest(f"{root}/2.csv", f"{root}/store", append=True, **READ_OPTIONS),
    "forget": lambda root: bigtx.forget([f"{root}/store", f"{root}/result"], ids=f"{root}/ids.txt", threads=1),
    "export-result": lambda root: bigtx.export(f"{root}/result", f"{root}/export.csv", overwrite=True, threads=1),
    "export-store": lambda root: bigtx.export(f"{root}/store", f"{root}/export.csv", overwrite=True, threads=1),
}
SAMPLED_CALL_COUNT = 2  # for each command, storage and errno


@pytest.fixture(scope="module")
def initial_directory(tmp_path_factory):
    """Three input files, a store of two of them, a result with a user's file in it, and an old export."""
    directory = tmp_path_factory.mktemp("faults")
    for day in range(3):
        baskets, _ = generate_planted_baskets(8, 2, day)
        lines = ["id,item", f"{FORGOTTEN_ID},own", f"{FORGOTTEN_ID},g0-{day}", f"{FORGOTTEN_ID},bad,row"]
        lines += [f"u{day}{index},{item}" for index, basket in enumerate(baskets) for item in basket]
        write_file(directory / f"{day}.csv", "\n".join(lines) + "\n")
    for day in (0, 1):
        bigtx.ingest(directory / f"{day}.csv", directory / "store", append=True, **READ_OPTIONS)
    bigtx.run(directory / "0.csv", directory / "result", **RUN_OPTIONS)
    write_file(directory / "ids.txt", FORGOTTEN_ID)
    write_file(directory / "export.csv", "old")
    write_file(directory / "result/model/notes.txt", "user data")
    return directory


def reset_storage(initial_directory, root):
    if root == "objects://b":
        paths = (path for path in initial_directory.rglob("*") if path.is_file())
        MemoryObjectStore.contents.clear()
        MemoryObjectStore.contents |= {f"b/{path.relative_to(initial_directory)}": path.read_bytes() for path in paths}
    else:
        shutil.rmtree(root, ignore_errors=True)
        shutil.copytree(initial_directory, root)


def read_state(root, local_directory):
    """Return the contents of the outputs in `root`. Objects are downloaded to `local_directory` first."""
    # `info` comes first, because it completes an interrupted swap.
    store_size, result_size = (bigtx.info(f"{root}/{name}")["transactions"] for name in ("store", "result"))
    if root != local_directory:
        shutil.rmtree(local_directory, ignore_errors=True)
        for key, content in MemoryObjectStore.contents.items():
            write_file(local_directory / key.removeprefix("b/"), content)
    result_path = local_directory / "result"
    tables = {
        str(path.relative_to(result_path)): pq.read_table(path).to_pylist()
        for path in sorted(result_path.rglob("*.parquet"))
        if ".bigtx-new" not in str(path)
    }
    return {
        "store": (store_size, read_store_contents(local_directory / "store")),
        "result": (result_size, repr(tables), (result_path / "model/notes.txt").read_text()),
        "export": sorted((local_directory / "export.csv").read_text().splitlines()),
        "other_assignments": [row for row in tables["assignments/part-00000.parquet"] if row["id"] != FORGOTTEN_ID],
    }


def generate_faults(call_count, seed):
    for error_number in INJECTED_ERRNOS:
        call_indices = range(call_count)
        if not os.environ.get("BIGTX_EVERY_FAULT"):
            call_indices = random.Random(f"{seed} {error_number}").sample(call_indices, SAMPLED_CALL_COUNT)
        for call_index in call_indices:
            yield Fault(call_index, error_number)


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("command_name", COMMANDS)
def test_command_survives_one_storage_fault(initial_directory, tmp_path, command_name, is_remote):
    command = COMMANDS[command_name]
    local_directory = tmp_path / "local"
    root = "objects://b" if is_remote else local_directory
    reset_storage(initial_directory, root)
    old_state = read_state(root, local_directory)
    with inject_fault(root, Fault()) as call_recorder:
        command(root)
    new_state = read_state(root, local_directory)
    assert new_state != old_state
    # `forget` rewrites a result one table at a time.
    atomic_keys = new_state.keys() - {"result"} if command_name == "forget" else new_state.keys()

    for fault in generate_faults(len(call_recorder.is_retryable_by_call), seed=command_name):
        reset_storage(initial_directory, root)
        try:
            with inject_fault(root, fault):
                command(root)
        except BigtxError as error:
            assert error.args[0].startswith("Cannot "), fault
            if fault.error_number in TRANSIENT_ERRNOS:
                assert not fault.is_retryable_by_call[fault.call_index], f"not retried: {fault}"
            state = read_state(root, local_directory)
            for key in atomic_keys:
                assert state[key] in (old_state[key], new_state[key]), fault
            command(root)
        assert read_state(root, local_directory) == new_state, fault
        if command_name == "forget":
            assert not find_files_containing(local_directory, FORGOTTEN_ID), fault
