import logging
from contextlib import contextmanager

import pytest

import bigtx
from tests.helpers import LOG_OPTIONS, read_assignments


@pytest.fixture(scope="session")
def large_store(large_log, tmp_path_factory):
    store = tmp_path_factory.mktemp("large-store") / "store"
    bigtx.ingest(large_log, store, **LOG_OPTIONS)
    return store


@pytest.fixture(scope="session")
def large_assignments(large_store, tmp_path_factory):
    """The assignments of an undisturbed run on one thread."""
    output = tmp_path_factory.mktemp("large-result") / "out"
    bigtx.run(large_store, output, threads=1)
    return read_assignments(output)


@pytest.fixture
def on_events(caplog):
    """A context manager that runs each action once, when the stage with its key starts or the cluster is "stalled"."""

    @contextmanager
    def run_actions(actions):
        pending_actions = dict(actions)

        class EventHandler(logging.Handler):
            def emit(self, record):
                event = "stalled" if hasattr(record, "stalled") else getattr(record, "stage", None)
                if event in pending_actions:
                    pending_actions.pop(event)()

        handler = EventHandler()
        logging.getLogger("bigtx").addHandler(handler)
        try:
            with caplog.at_level(logging.DEBUG, "bigtx"):
                yield
        finally:
            logging.getLogger("bigtx").removeHandler(handler)
        assert not pending_actions

    return run_actions
