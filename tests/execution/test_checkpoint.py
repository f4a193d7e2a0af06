"""Commands that are interrupted, killed or superseded."""

import logging
import random
import signal
import subprocess
import sys

import bigtx
from tests.datasets import generate_planted_baskets
from tests.helpers import (
    LOG_OPTIONS,
    build_argv,
    list_hidden_files,
    read_assignments,
    read_store_contents,
    write_baskets,
    write_file,
)
from tests.servers import wait_until

LOG_FLAGS = ("--id", "AnonID", "--item", "Query")

KILL_SCRIPT = """
import itertools, os, sys
from bigtx.cli import main
steps, last_step = itertools.count(), int(sys.argv[1])
def exit_at_last_step(event, arguments):
    is_change = event in ("os.rename", "os.link", "os.remove", "os.rmdir")
    if is_change and sys.argv[2] in repr(arguments) and next(steps) == last_step:
        os._exit(9)
sys.addaudithook(exit_at_last_step)
main(sys.argv[3:])
print(next(steps))
"""


def run_with_action(arguments, directory, pattern, action):
    """Run a command, and call `action` once its work directory has a file that matches. Return status and log."""
    with subprocess.Popen(
        build_argv(*arguments), stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True
    ) as process:
        wait_until(lambda: any(directory.glob(f".out.work/{pattern}")) or process.poll() is not None)
        action(process)
        log_text = process.stderr.read()
    return process.returncode, log_text


def run_and_kill(step, watched_path, *arguments):
    """Exit as by SIGKILL before the `step`-th change below `watched_path`. Return the step count of a whole run."""
    process = subprocess.run(
        [sys.executable, "-c", KILL_SCRIPT, *map(str, (step, watched_path, *arguments))], capture_output=True, text=True
    )
    assert process.returncode in (0, 9), process.stderr
    return int(process.stdout.split()[-1]) if process.returncode == 0 else None


def test_run_resumes_after_interrupt_and_after_kill(large_log, large_assignments, tmp_path, caplog):
    arguments = ["run", *large_log, *LOG_FLAGS, "-o", tmp_path / "out"]
    status, log_text = run_with_action(
        [*arguments, "--workers", 2], tmp_path, "*/ingest.stage", lambda process: process.send_signal(signal.SIGINT)
    )
    assert status == 1
    assert "Interrupted" in log_text
    assert "Traceback" not in log_text
    run_with_action(arguments, tmp_path, "*/clope.stage", subprocess.Popen.kill)
    assert not (tmp_path / "out").exists()
    with caplog.at_level(logging.INFO, "bigtx"):
        bigtx.run(large_log, tmp_path / "out", **LOG_OPTIONS)
    assert {"ingest", "clope"} <= {getattr(record, "resumed_stage", None) for record in caplog.records}
    assert read_assignments(tmp_path / "out").equals(large_assignments)
    assert not list_hidden_files(tmp_path)


def test_older_of_two_overlapping_runs_fails_cleanly(large_log, log, tmp_path):
    status, log_text = run_with_action(
        ["run", *large_log, *LOG_FLAGS, "-o", tmp_path / "out"],
        tmp_path,
        "*/store",
        lambda process: bigtx.clope(log, tmp_path / "out", repulsion=1.1, **LOG_OPTIONS),
    )
    assert status == 1
    assert "Another run" in log_text
    assert "Traceback" not in log_text
    assert len(read_assignments(tmp_path / "out")) == 3000
    assert not list_hidden_files(tmp_path)


def test_append_is_atomic_when_client_is_killed(tmp_path):
    days = [write_file(tmp_path / f"{day}.csv", f"id,item\n1,{day}\n") for day in "ab"]

    def append_and_kill(step):
        store = tmp_path / str(step) / "store"
        bigtx.ingest(days[0], store, id="id", item="item")
        return store, run_and_kill(step, store.parent, "ingest", days[1], "--append", "-o", store)

    _, step_count = append_and_kill(-1)
    for step in sorted({*random.Random(0).sample(range(step_count), 3), *range(step_count - 6, step_count, 2)}):
        store, _ = append_and_kill(step)
        assert read_store_contents(store) in ({"1": {"a"}}, {"1": {"a", "b"}})
        bigtx.ingest(days[1], store, append=True)
        assert read_store_contents(store) == {"1": {"a", "b"}}
        assert not list_hidden_files(store.parent)


def test_overwrite_is_atomic_when_client_is_killed(tmp_path):
    old_file, new_file = (
        write_baskets(tmp_path / f"{count}.dat", generate_planted_baskets(count)[0]) for count in (30, 40)
    )

    def overwrite_and_kill(step):
        output = tmp_path / str(step) / "out"
        bigtx.clope(old_file, output, layout="basket", repulsion=2)
        arguments = ("clope", new_file, "--layout", "basket", "--repulsion", 2, "--overwrite", "-o", output)
        return output, run_and_kill(step, output.parent, *arguments)

    expected_output, step_count = overwrite_and_kill(-1)
    for step in range(step_count - 30, step_count, 8):
        output, _ = overwrite_and_kill(step)
        if (output / "summary.json").exists():
            transaction_count = bigtx.info(output)["transactions"]
            assert len(read_assignments(output)) == transaction_count
            assert f"{transaction_count} transactions" in (output / "report.html").read_text()
        bigtx.clope(new_file, output, layout="basket", repulsion=2, overwrite=True)
        assert read_assignments(output).equals(read_assignments(expected_output))
        assert not list_hidden_files(output.parent)
