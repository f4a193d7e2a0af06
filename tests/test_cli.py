import json
import os
import re
import resource
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import bigtx
from bigtx.api import COMMANDS
from bigtx.cli import main
from tests.datasets import generate_planted_baskets
from tests.helpers import build_argv, list_hidden_files, read_store_contents, run_command, write_baskets, write_file
from tests.servers import wait_until

LOG_FLAGS = ("--id", "anonid", "--item", "2")
INGEST = ("ingest", "rows.csv", "--id", "id", "--item", "item", "-o", "store")
INGEST_JOB = '[[stage]]\ncommand = "ingest"\ninputs = "rows.csv"\noutput = "store"\nid = "id"\nitem = "item"\n'
INTERRUPT_IN_FINALIZER = """
import time
from bigtx.cli import configure_process
class Interrupted:
    def __del__(self):
        raise KeyboardInterrupt
configure_process()
try:
    Interrupted()
    for _ in range(1000):
        time.sleep(0.01)
except KeyboardInterrupt:
    print("stopped")
"""


@pytest.fixture
def ingest_inputs(tmp_path, monkeypatch):
    """A current directory with the inputs of `INGEST`, and buffered standard streams in child processes."""
    write_file(tmp_path / "rows.csv", "id,item\n1,insulin\n2,tea\n")
    write_file(tmp_path / "job.toml", INGEST_JOB)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)


def run_on_terminal(arguments, stream_name):
    """Run a command with one stream on a terminal and the other on a pipe. Return the output of each."""
    controller, terminal = os.openpty()
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, stream_name: terminal}
    with subprocess.Popen(build_argv(*arguments), text=True, env=os.environ | {"TERM": "xterm"}, **streams) as process:
        os.close(terminal)
        terminal_output = b""
        with open(controller, "rb", buffering=0) as reader, suppress(OSError):  # Linux ends it with EIO
            while chunk := reader.read(4096):
                terminal_output += chunk
        return terminal_output, "".join(filter(None, process.communicate()))


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_example_and_every_default(name, capsys):
    with pytest.raises(SystemExit):
        main([name, "--help"])
    help_text = capsys.readouterr().out
    option_entries = [" ".join(entry.split()) for entry in re.split(r"\n  (?=--)", help_text)[1:]]
    assert f"Example: bigtx {name}" in help_text
    assert [entry for entry in option_entries if "(default: " not in entry] == []


@pytest.mark.parametrize("arguments", [("-c", "import bigtx"), ("-m", "bigtx", "--help"), ("-m", "bigtx", "run", "-h")])
def test_startup_imports_no_slow_library(arguments):
    process = subprocess.run(
        [sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True, check=True
    )
    packages = set(re.findall(r"\| +(\w+)", process.stderr))
    assert "bigtx" in packages
    assert packages & {"numpy", "pyarrow", "dask", "distributed", "numba", "sklearn"} == set()


def test_json_is_alone_on_stdout_and_has_reproducible_command_line(log, tmp_path):
    output = tmp_path / "o ut"
    process = run_command("run", log, *LOG_FLAGS, "--separator", "tab", "--no-consolidate", "-o", output, "--json")
    summary = json.loads(process.stdout)
    stored_summary = json.loads((output / "summary.json").read_text())
    assert summary == {key: value for key, value in stored_summary.items() if key != "first_transaction"}
    assert "Reading" in process.stderr
    rerun_output = subprocess.check_output(f"{sys.executable} -m {summary['command_line']}", shell=True, text=True)
    assert "up to date" in rerun_output
    assert "most telling items" in rerun_output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run nothing.csv -o out", "No such file"),
        ("run in.csv --id id --item nope -o out", "Its columns are 'id', 'item'"),
        ("run empty.csv -o out", "empty"),
        ("run in.csv --id id --item item -o out", "leaves nothing"),
        ("run in.csv --repulsion high -o out", "--repulsion must be auto or a number"),
        ("run in.csv --workers 0 -o out", "--workers must be a whole number"),
        ("run in.csv --item a --item b -o out", "--item takes one value"),
        ("itemsets in.csv -o out", "--phi"),
        ("info in.csv", "not a finished"),
        ("assign . in.csv -o out", "not a finished result"),
        ("ingest in.csv -o in.csv", "must not be the input"),
        ("run https://ann:secret@[ -o out --layout nope", "--layout must be"),
        ("run nope://ann:secret@host/file -o out", "nope://host/file"),
    ],
)
def test_bad_input_exits_with_status_2(tmp_path, arguments, message):
    write_file(tmp_path / "in.csv", "id,item\n1,a\n2,b\n")
    write_file(tmp_path / "empty.csv", "")
    process = run_command(*arguments.split(), status=2, cwd=tmp_path)
    assert message in process.stderr
    assert "secret" not in process.stderr
    assert process.stdout == ""
    assert sorted(os.listdir(tmp_path)) == ["empty.csv", "in.csv"]


def test_undecodable_argument_is_bad_input(ingest_inputs):
    assert "surrogate" in run_command(*INGEST, "--exclude", os.fsdecode(b"caf\xe9"), status=2).stderr


def test_control_characters_in_items_are_escaped(tmp_path):
    baskets, _ = generate_planted_baskets(300, prefix="\x1b[31m\x9b\u202e")
    path = write_baskets(tmp_path / "in.dat", baskets)
    stdout = run_command("run", path, "--layout", "basket", "-o", tmp_path / "out").stdout
    assert r"\x1b[31m\x9b\u202e" in stdout
    assert stdout.replace("\n", "").isprintable()


def test_terminal_shows_progress_bars(log, tmp_path):
    terminal_output, _ = run_on_terminal(("ingest", log, *LOG_FLAGS, "-o", tmp_path / "out"), "stderr")
    assert b"Reading" in terminal_output
    assert b"%" in terminal_output


@pytest.mark.parametrize("stream_name", ["stdout", "stderr"])
def test_first_transaction_is_shown_on_terminal(ingest_inputs, stream_name):
    terminal_output, piped_output = run_on_terminal(INGEST, stream_name)
    assert b"insulin" in terminal_output
    assert "insulin" not in piped_output


@pytest.mark.parametrize("arguments", [INGEST, ("job", "job.toml")])
@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_first_transaction_is_absent_from_piped_output(ingest_inputs, arguments, flags):
    for process in (run_command(*arguments, *flags), run_command("info", "store", *flags)):
        assert "Read as text" in process.stdout
        assert "insulin" not in process.stdout + process.stderr


@pytest.mark.parametrize("arguments", [INGEST, (*INGEST, "--json"), ("--help",)])
@pytest.mark.parametrize("closes_stderr", [False, True])
def test_closed_pipe_is_not_an_error(ingest_inputs, arguments, closes_stderr):
    read_end, write_end = os.pipe()
    os.close(read_end)
    stderr = write_end if closes_stderr else subprocess.PIPE
    process = subprocess.run(build_argv(*arguments), stdout=write_end, stderr=stderr, text=True)
    os.close(write_end)
    assert process.returncode == 0
    assert "Broken" not in (process.stderr or "")


def test_full_disk_behind_stdout_is_an_error(ingest_inputs):
    with open("/dev/full", "w") as full_device:
        assert subprocess.run(build_argv(*INGEST), stdout=full_device, stderr=subprocess.DEVNULL).returncode == 1


def test_full_disk_leaves_store_unchanged(log, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))

    store = tmp_path / "store"
    bigtx.ingest(write_file(tmp_path / "a.tsv", "AnonID\tQuery\n1\ta\n"), store, id="anonid", item="2")
    process = run_command("ingest", log, "--append", "-o", store, status=1, preexec_fn=limit_file_size)
    assert "disk is full" in process.stderr
    assert read_store_contents(store) == {"1": {"a"}}
    assert list_hidden_files(tmp_path) == []
    assert len(os.listdir(store / "data")) == 1


@pytest.mark.parametrize(("flags", "expected_addresses"), [((), set()), (("--workers", 2), {"127.0.0.1"})])
def test_run_listens_only_on_loopback_and_cleans_up_on_ctrl_c(large_log, tmp_path, flags, expected_addresses):
    argv = build_argv("run", *large_log, *LOG_FLAGS, *flags, "-o", tmp_path / "out")
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True, start_new_session=True) as client:
        wait_until(
            lambda: any(tmp_path.glob(".out.work/run-*/*"))
        )  # the first scratch file, long before any checkpoint
        processes = [psutil.Process(client.pid), *psutil.Process(client.pid).children(recursive=True)]
        addresses = {connection.laddr.ip for process in processes for connection in process.net_connections()}
        os.killpg(client.pid, signal.SIGINT)
        stderr = client.stderr.read()
    assert addresses == expected_addresses
    assert client.returncode == 1
    assert "Interrupted" in stderr
    assert "Traceback" not in stderr
    assert os.listdir(tmp_path) == []
    _, remaining_processes = psutil.wait_procs(processes, timeout=10)
    assert {process.status() for process in remaining_processes} <= {psutil.STATUS_ZOMBIE}


def test_ctrl_c_within_finalizer_is_raised_again():
    process = subprocess.run([sys.executable, "-c", INTERRUPT_IN_FINALIZER], capture_output=True, text=True)
    assert process.stdout == "stopped\n"
    assert process.stderr == ""


def test_command_reads_nanosecond_times_and_scores_labels(tmp_path):
    """Both need libraries that are imported late: pandas for Arrow's nanoseconds, and SciPy for the scores."""
    times = pa.array([1, 2, 3], pa.timestamp("ns"))
    table = pa.table({"id": ["a", None, "b"], "item": ["x", None, "x"], "at": times, "kind": ["p", None, "p"]})
    pq.write_table(table, tmp_path / "in.parquet")
    flags = ("--id", "id", "--item", "item", "--time", "at", "--session-gap", "1h", "--label", "kind", "--json")
    summary = json.loads(run_command("clope", tmp_path / "in.parquet", *flags, "-o", tmp_path / "out").stdout)
    assert summary["left_out"] == {"rows_without_item": 1}
    assert summary["f_measure"] == 1
