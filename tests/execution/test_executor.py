import operator
from contextlib import closing

import pytest

from bigtx.execution.connect import open_executor
from bigtx.execution.executor import CompletedFuture, SerialExecutor, ThreadExecutor
from bigtx.options.output import ClusterOptions


@pytest.fixture(scope="module", params=["serial", "threads", "dask"])
def executor(request):
    if request.param == "dask":
        context = open_executor(ClusterOptions(workers=1), [])
    else:
        context = closing(SerialExecutor() if request.param == "serial" else ThreadExecutor(2, None))
    with context as opened_executor:
        yield opened_executor


def test_futures_in_arguments_arrive_as_results(executor):
    one = executor.submit(int, "1")
    future = executor.submit(lambda *args, **kwargs: (args, kwargs), one, [(one, 2)], key={"a": CompletedFuture(3)})
    assert future.result() == ((1, [(1, 2)]), {"key": {"a": 3}})


def test_map_zips_iterables_and_shares_keywords(executor):
    squares = executor.map(operator.mul, range(4), range(4))
    futures = executor.map(lambda value, offset: value + offset, squares, offset=executor.submit(int, "10"))
    assert executor.gather(futures) == [10, 11, 14, 19]


def test_map_of_nothing_is_empty(executor):
    assert executor.gather(executor.map(int, [])) == []


def test_error_of_dependency_reaches_driver(executor):
    with pytest.raises(ZeroDivisionError):
        executor.submit(abs, executor.submit(operator.truediv, 1, 0)).result()
