import pytest

from tests.helpers import assert_refused, ingest_transactions, write_file
from tests.io.helpers import LONG


@pytest.mark.parametrize(
    "times",
    [
        ["2026-03-13 10:00:00", "2026-03-13 10:30:00", "2026-03-13 11:00:01"],
        ["2026-03-13T12:00:00+02:00", "2026-03-13T10:30:00Z", "2026-03-13 11:00:01"],
        ["13/03/2026 10:00:00", "13/03/2026 10:30:00", "13/03/2026 11:00:01"],
        ["3/13/2026 10:00:00 AM", "3/13/2026 10:30:00 AM", "3/13/2026 11:00:01 AM"],
        [1773396000, 1773397800, 1773399601],
        [1773396000000, 1773397800000, 1773399601000],
    ],
)
def test_sessions_in_each_time_format(tmp_path, times):
    file = write_file(
        tmp_path / "a.csv", f"id,item,at\nu,c,{times[2]}\nu,a,{times[0]}\nv,a,{times[1]}\nu,b,{times[1]}\n"
    )
    expected = {"u@2026-03-13T10:00:00": {"a", "b"}, "u@2026-03-13T11:00:01": {"c"}, "v@2026-03-13T10:30:00": {"a"}}
    assert ingest_transactions(file, time="at", session_gap="30m", **LONG) == expected


def test_ambiguous_day_and_month_is_refused(tmp_path):
    file, options = (
        write_file(tmp_path / "a.csv", "id,item,at\nu,a,01/02/2026 10:00\n"),
        LONG | {"time": "at", "session_gap": 60},
    )
    with assert_refused(r"ambiguous.*--time-format"):
        ingest_transactions(file, **options)
    assert ingest_transactions(file, time_format="%d/%m/%Y %H:%M", **options) == {"u@2026-02-01T10:00:00": {"a"}}
