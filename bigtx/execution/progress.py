"""Reports the progress of long work: as a bar on a terminal, and as a line every few seconds in a log.

A driver opens `track_progress(title)` and calls `report_progress(fraction)` from anywhere inside it.
`scale_progress(start, end)` gives a part of the work its own scale from 0 to 1. Both do nothing where no work is
tracked, as in a task on a worker.
"""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

lazy from rich.console import Console
lazy from rich.progress import Progress, TimeElapsedColumn

logger = logging.getLogger("bigtx")
MIN_LOG_INTERVAL = 2  # seconds; the interval then grows, so that hours of work take one page of a log
TITLE_ATTRIBUTE = "is_title"  # marks the log records that start a piece of work

type ProgressCallback = Callable[[float], None]
_current_callback: ContextVar[ProgressCallback | None] = ContextVar("progress", default=None)


@contextmanager
def track_progress(title: str) -> Iterator[None]:
    """Show the work in this block under `title`. A nested block shows nothing of its own."""
    if _current_callback.get():
        with _current_callback.set(lambda fraction: None):
            yield
        return
    is_interactive = logger.isEnabledFor(logging.INFO) and sys.stderr.isatty()
    with _draw_bar(title) if is_interactive else _log_percentages(title) as show:
        max_fraction = 0.0

        def show_max_fraction(fraction: float) -> None:
            nonlocal max_fraction
            max_fraction = min(1.0, max(max_fraction, fraction))
            show(max_fraction)

        with _current_callback.set(show_max_fraction):
            yield


def report_progress(fraction: float) -> None:
    """Report that `fraction` of the tracked work, or of the enclosing `scale_progress` block, is done."""
    if callback := _current_callback.get():
        callback(fraction)


@contextmanager
def scale_progress(start: float, end: float) -> Iterator[None]:
    """Count the work in this block as the part from `start` to `end` of the enclosing work."""
    outer_callback = _current_callback.get()
    if outer_callback is None:
        yield
        return
    with _current_callback.set(lambda fraction: outer_callback(start + (end - start) * min(1, fraction))):
        yield
    outer_callback(end)


@contextmanager
def track_steps(title: str | None, step_count: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the number of finished steps. Without a `title`, nothing is shown."""
    if title is None:
        yield lambda finished_count: None
        return
    with track_progress(title):
        yield lambda finished_count: report_progress(finished_count / max(1, step_count))


@contextmanager
def _log_percentages(title: str) -> Iterator[ProgressCallback]:
    logger.info("%s", title, extra={TITLE_ATTRIBUTE: True})
    start_time = logged_time = time.monotonic()
    logged_percent = 0

    def log_percentage(fraction: float) -> None:
        nonlocal logged_time, logged_percent
        now = time.monotonic()
        percent = int(100 * fraction)
        interval = max(MIN_LOG_INTERVAL, (logged_time - start_time) / 4)
        if logged_percent < percent < 100 and now - logged_time >= interval:
            logged_time, logged_percent = now, percent
            logger.info("%s: %d%%", title, percent)

    yield log_percentage


@contextmanager
def _draw_bar(title: str) -> Iterator[ProgressCallback]:
    columns = *Progress.get_default_columns()[:-1], TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task_id = progress.add_task(title, total=1)
        yield lambda fraction: progress.update(task_id, completed=fraction)
