import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import bigtx
from tests.datasets import generate_planted_baskets
from tests.helpers import read_assignments, run_command, write_baskets, write_file

KERNEL_SCRIPT = """
import numpy as np
from bigtx.utils._array_kernels import count_keys
counts = np.zeros(2, np.int32)
count_keys(np.array([1, 1, 0]), counts)
print(*counts, "cached" if count_keys.stats.cache_hits else "compiled")
"""
FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"


def run_kernel(directory, prelude=""):
    """Call one kernel in a new process, with its cache below `directory`, and return what it printed."""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(directory / "cache")}
    arguments = [sys.executable, "-B", "-c", prelude + KERNEL_SCRIPT]
    return subprocess.check_output(arguments, env=environment, cwd=directory, text=True).strip()


@pytest.mark.parametrize(("suffix", "kept_fraction"), [("nbi", 0), ("nbi", 0.5), ("nbc", 0), ("nbc", 0.5)])
def test_truncated_cache_file_is_rebuilt(tmp_path, suffix, kept_fraction):
    run_kernel(tmp_path)
    [file] = tmp_path.glob(f"cache/**/*.{suffix}")
    os.truncate(file, int(kept_fraction * file.stat().st_size))
    assert run_kernel(tmp_path) == "1 2 compiled"
    assert run_kernel(tmp_path) == "1 2 cached"


@pytest.mark.skipif(os.name == "nt", reason="needs resource limits")
def test_failed_cache_write_is_ignored(tmp_path):
    assert run_kernel(tmp_path, FULL_DISK) == "1 2 compiled"
    assert not list(tmp_path.glob("cache/**/*.nbc"))


def test_changed_intrinsic_invalidates_cache(tmp_path):
    shutil.copytree(Path(bigtx.__file__).parent, tmp_path / "bigtx", ignore=shutil.ignore_patterns("__pycache__"))
    run_kernel(tmp_path)
    assert run_kernel(tmp_path) == "1 2 cached"
    intrinsics = tmp_path / "bigtx/utils/intrinsics.py"
    write_file(intrinsics, intrinsics.read_text() + "# changed\n")
    assert run_kernel(tmp_path) == "1 2 compiled"


def test_kernels_give_same_result_without_compiler(tmp_path):
    file = write_baskets(tmp_path / "in.dat", generate_planted_baskets(80)[0])
    run_command(
        "run", file, "--layout", "basket", "-o", tmp_path / "plain", env=os.environ | {"NUMBA_DISABLE_JIT": "1"}
    )
    bigtx.run(file, tmp_path / "compiled", layout="basket")
    pd.testing.assert_frame_equal(
        read_assignments(tmp_path / "plain"), read_assignments(tmp_path / "compiled"), atol=1e-3
    )
