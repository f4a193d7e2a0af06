import logging
import os
import re
import subprocess
import sys
from urllib.request import urlopen

import psutil

from bigtx.execution.connect import open_executor
from bigtx.options.output import ClusterOptions
from tests.helpers import write_file
from tests.servers import LOOPBACK, wait_until

UNGUARDED_SCRIPT = """
import sys
from bigtx.options.output import ClusterOptions
from bigtx.execution.connect import open_executor
with open_executor(ClusterOptions(workers=1), []) as executor:
    print(executor.submit(abs, -7).result(), flush=True)
    sys.stdin.read()
"""


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_cluster_has_nannies_and_dashboard_on_loopback(caplog):
    earlier_processes = set(psutil.Process().children(recursive=True))
    with caplog.at_level(logging.INFO, "bigtx"), open_executor(ClusterOptions(workers=1), []) as executor:
        processes = set(psutil.Process().children(recursive=True)) - earlier_processes
        sockets = [socket for process in processes for socket in process.net_connections()]
        assert {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN} == {LOOPBACK}
        [worker] = executor.client.scheduler_info()["workers"].values()
        assert worker["nanny"]
        assert executor.submit(os.getenv, "MALLOC_TRIM_THRESHOLD_").result() == str(2**26)
        with urlopen(re.search(r"http://127\.0\.0\.1:\d+/status", caplog.text)[0]) as response:
            assert b"bokeh" in response.read()


def test_unguarded_script_ignores_current_directory_and_leaves_no_process(tmp_path):
    script = write_file(tmp_path / "scripts/unguarded.py", UNGUARDED_SCRIPT)
    for module in ("json", "distributed", "numpy", "signal"):
        write_file(tmp_path / f"{module}.py", "raise SystemExit('imported from the current directory')")
    with psutil.Popen([sys.executable, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=tmp_path) as caller:
        assert caller.stdout.readline().strip() == b"7"
        processes = caller.children(recursive=True)
        caller.kill()
    assert processes
    wait_until(lambda: not any(map(is_alive, processes)))
