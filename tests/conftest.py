import os
from pathlib import Path

import fsspec.config
import pytest
from hypothesis import HealthCheck, settings

import bigtx
from bigtx.query_log import write_log
from tests.helpers import skip_unless_ci
from tests.servers import Cluster

settings.register_profile(
    "bigtx", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("bigtx")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

PUBLIC_DATA = Path(os.environ.get("BIGTX_DATA") or Path(__file__).parents[2] / "shared" / "data")


@pytest.fixture(autouse=True)
def disable_retry_delays(monkeypatch):
    monkeypatch.setattr("bigtx.utils.retry.RETRY_DELAYS", (0, 0, 0))
    monkeypatch.setitem(fsspec.config.conf, "http", {"retry_wait": 0})


@pytest.fixture(scope="session")
def data():
    if not (PUBLIC_DATA / "retail.dat").exists():
        skip_unless_ci("the public data sets are absent; set BIGTX_DATA to their directory")
    return PUBLIC_DATA


@pytest.fixture(scope="session")
def log(tmp_path_factory):
    """A search log of 3,000 users and 10 topics."""
    return write_log(tmp_path_factory.mktemp("log"), 3000)[0]


@pytest.fixture(scope="session")
def large_log(tmp_path_factory):
    """A search log that is large enough for the distributed code paths."""
    return write_log(tmp_path_factory.mktemp("large-log"), 140_000)


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The result of `bigtx demo`, whose log is in `../log`."""
    directory = tmp_path_factory.mktemp("demo")
    bigtx.demo(directory)
    return directory / "result"


@pytest.fixture
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as running_cluster:
        running_cluster.add_workers(2)
        yield running_cluster
