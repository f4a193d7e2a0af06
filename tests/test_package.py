"""The `bigtx` namespace: functions on frames, documentation, type annotations and side effects."""

import inspect
import subprocess
import sys
from pathlib import Path

import dask.dataframe as dd
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import bigtx
from bigtx.api import COMMANDS
from tests.datasets import convert_to_long_frame, generate_planted_baskets
from tests.helpers import read_assignments, read_store_contents, write_file

BASKETS, _ = generate_planted_baskets(240)
LONG_FRAME = convert_to_long_frame(BASKETS)
LONG_OPTIONS = {"id": "user", "item": "page"}
INVALID_TEXT = "caf\ud800"


@pytest.fixture(scope="module")
def csv_result(tmp_path_factory):
    directory = tmp_path_factory.mktemp("result")
    LONG_FRAME.to_csv(directory / "in.csv", index=False)
    bigtx.run(directory / "in.csv", directory / "out", lowercase=True, **LONG_OPTIONS)
    return directory / "out"


@pytest.mark.parametrize(
    "frame", [LONG_FRAME, pl.from_pandas(LONG_FRAME), pa.table(LONG_FRAME), dd.from_pandas(LONG_FRAME, 3)], ids=type
)
def test_frame_gives_same_result_as_file(frame, csv_result, tmp_path):
    expected = read_assignments(csv_result)
    bigtx.run(frame, tmp_path / "out", **LONG_OPTIONS)
    assert read_assignments(tmp_path / "out").equals(expected)
    bigtx.assign(csv_result, frame, tmp_path / "assigned")
    assert read_assignments(tmp_path / "assigned").cluster.equals(expected.cluster)


def test_frame_is_fingerprinted_by_content(tmp_path):
    store = tmp_path / "store"
    bigtx.ingest(LONG_FRAME[:5], store, **LONG_OPTIONS)
    assert bigtx.ingest(LONG_FRAME[:5].copy(), store, **LONG_OPTIONS)["up_to_date"]
    with pytest.raises(bigtx.InputError, match="differs in its inputs"):
        bigtx.ingest(LONG_FRAME[5:10], store, **LONG_OPTIONS)
    bigtx.ingest(LONG_FRAME[5:10], store, append=True)
    assert bigtx.ingest(LONG_FRAME[5:10], store, append=True)["up_to_date"]
    assert read_store_contents(store) == {"0": set(BASKETS[0]), "1": set(BASKETS[1])}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"min_count": 0}, "^min_count must be a whole number"),
        ({"max_clusters": 3, "consolidate": False}, "^max_clusters does not go with consolidate=False"),
        ({"id": "user", "item": "a --b"}, "no column 'a --b'"),
        ({}, "id='COL', item='COL'"),
    ],
)
def test_errors_show_options_as_keywords(keywords, message, tmp_path):
    with pytest.raises(bigtx.InputError, match=message):
        bigtx.run(LONG_FRAME, tmp_path / "out", **keywords)


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ([[1, INVALID_TEXT]], {}),
        (pd.DataFrame({"u": [1], "i": [INVALID_TEXT]}, dtype=object), {}),
        (BASKETS, {"exclude": INVALID_TEXT}),
    ],
    ids=["lists", "frame", "option"],
)
def test_lone_surrogate_raises_input_error(data, options, tmp_path):
    with pytest.raises(bigtx.InputError, match=r"caf\\ud800.*lone surrogate"):
        bigtx.ingest(data, tmp_path / "output", **options)


def test_dir_lists_commands_and_estimators():
    assert {"CLOPE", "Cleanser", "KAttractors", "UtilityClustering", "load", *COMMANDS} <= set(dir(bigtx))


@pytest.mark.parametrize("name", sorted(set(bigtx.__all__) - {"InputError", "RunError", "Result", "__version__"}))
def test_docstring_has_example_and_all_parameters(name):
    member = getattr(bigtx, name)
    docstring = inspect.getdoc(member)
    assert ">>> " in docstring
    assert [parameter for parameter in inspect.signature(member).parameters if parameter not in docstring] == []


TYPED_SCRIPT = """
from pathlib import Path
import bigtx
bigtx.run([Path("a")], "b", min_count=3, memory_limit="4GB", id=1, drop=["x"], previous=Path("c"))
bigtx.consolidate(result="r", inputs="a", output="b")
bigtx.CLOPE(max_clusters=10, session_gap="30m")
bigtx.run("a", "b", min_cuont=3)  # error
bigtx.run("a", "b", min_count="three")  # error
bigtx.CLOPE(repulson=2)  # error
bigtx.KAttractors(clusters="three")  # error
bigtx.rnu  # error
"""


def test_mypy_checks_keywords(tmp_path):
    argv = [sys.executable, "-m", "mypy", "--follow-imports=silent", write_file(tmp_path / "use.py", TYPED_SCRIPT)]
    output = subprocess.run(argv, cwd=Path(__file__).parents[1], capture_output=True, text=True).stdout
    error_lines = {int(line.split(":")[1]) for line in output.splitlines() if ": error:" in line}
    expected = {number for number, line in enumerate(TYPED_SCRIPT.splitlines(), 1) if "# error" in line}
    assert error_lines == expected, output


GLOBAL_STATE_SCRIPT = """
import copy, gc, logging, os, sys
from concurrent.futures import ThreadPoolExecutor
import dask, distributed, numba, pandas, sklearn.base
from numba.experimental import jitclass

def get_global_state():
    logger = logging.getLogger("distributed")
    return (copy.deepcopy(dask.config.config), dict(os.environ), list(sys.meta_path), gc.get_threshold(),
            numba.config.CACHE_DIR, logger.level, logging.root.manager.disable, len(logging.root.handlers))

initial_state = get_global_state()
import bigtx
with ThreadPoolExecutor(3) as pool:
    list(pool.map(lambda workers: bigtx.CLOPE(workers=workers).fit([["a", "b"], ["c"]] * 9), [None, None, 1]))
changes = [(old, new) for old, new in zip(initial_state, get_global_state()) if old != new]
assert not changes, changes

@jitclass([("value", numba.int64)])
class UserClass:
    def __init__(self):
        self.value = 1
assert UserClass().value == 1
"""


def test_global_state_is_unchanged():
    subprocess.run([sys.executable, "-c", GLOBAL_STATE_SCRIPT], check=True)


def test_thread_executor_does_not_import_distributed():
    code = "import sys, bigtx; bigtx.CLOPE().fit([['a', 'b']] * 9); assert 'distributed' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
