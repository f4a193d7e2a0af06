"""Start-up"""

import subprocess
import sys

import bigtx
from benchmarks.harness import format_single_value, format_time_ratio, measure_call, measure_process


def run_python(*arguments):
    """Unlike `measure_process`, this does not poll, which matters for a short process."""
    subprocess.run([sys.executable, *arguments], capture_output=True, check=True)


def run_suite(workspace):
    run_arguments = ("-m", "bigtx", "run", workspace.data_directory / "groceries.csv", "-o")
    run_python("-m", "compileall", "-q", bigtx.__path__[0])
    imports = measure_call(lambda: run_python("-c", "import distributed, numba, pyarrow"), repeats=5)
    small_run = measure_call(lambda: run_python(*run_arguments, workspace.clear_directory()), repeats=5)
    yield format_time_ratio("`run` on groceries.csv", small_run, "importing distributed, numba and pyarrow", imports)
    help_command = measure_call(lambda: run_python("-m", "bigtx", "--help"), repeats=5)
    yield format_time_ratio("`bigtx --help`", help_command, "that import", imports)
    empty_cache = f"NUMBA_CACHE_DIR={workspace.clear_directory('kernels')}"
    first_run = measure_process("env", empty_cache, sys.executable, *run_arguments, workspace.clear_directory())
    yield format_single_value("the first `run` after installing, which compiles", first_run)
