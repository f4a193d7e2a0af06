import itertools
import logging

import pytest
from sklearn.datasets import make_blobs

import bigtx
from bigtx.execution import progress
from tests.datasets import generate_planted_baskets
from tests.helpers import run_command, write_file


@pytest.fixture
def get_messages(caplog, monkeypatch):
    """The messages so far, with a clock that gains a minute whenever it is read."""
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": itertools.count(0, 60).__next__}))
    caplog.set_level(logging.INFO, "bigtx")
    return lambda: caplog.messages


def test_log_reports_scaled_progress_of_outermost_block(get_messages):
    progress.report_progress(0.5)
    with progress.track_progress("Sorting"):
        progress.report_progress(0.1)
        with progress.scale_progress(0.2, 0.6):
            progress.report_progress(0.5)
            with progress.track_steps("Inner", 2) as show:
                show(2)
        progress.report_progress(0.3)
    assert get_messages() == ["Sorting", "Sorting: 10%", "Sorting: 40%", "Sorting: 60%"]


def test_log_interval_grows_with_duration(get_messages):
    with progress.track_steps("Reading", 10_000) as show:
        for done in range(10_000):
            show(done)
    assert 10 < len(get_messages()) < 30
    assert len(set(get_messages())) == len(get_messages())


def test_consolidation_reports_increasing_progress(get_messages, tmp_path):
    bigtx.run(generate_planted_baskets(600)[0], tmp_path / "out")
    percentages = [int(message[-3:-1]) for message in get_messages() if message.startswith("Consolidating: ")]
    assert get_messages().count("Consolidating") == 1
    assert len(percentages) > 3
    assert percentages == sorted(set(percentages))


def test_repeated_title_is_logged_once(tmp_path):
    rows = "".join(f"{a},{b}\n" for a, b in make_blobs(300, 2, random_state=0)[0])
    log_text = run_command("attractors", write_file(tmp_path / "in.csv", "a,b\n" + rows), "-o", tmp_path / "out").stderr
    assert log_text.count("Assigning\n") == 1
