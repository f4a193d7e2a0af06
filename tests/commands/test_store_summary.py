from datetime import date, timedelta

import pytest

from bigtx.commands.store_summary import StoreFindings


@pytest.mark.parametrize(
    ("day_offsets", "expected"),
    [
        ([0, 1, 2], "It holds 3 days: 2026-01-01, 2026-01-02, 2026-01-03."),
        ([*range(31), 32, 34, 35], "It holds 34 days: 2026-01-01 to 2026-01-31, 2026-02-02, 2026-02-04 to 2026-02-05."),
    ],
)
def test_many_days_are_described_as_ranges(day_offsets, expected):
    days = [str(date(2026, 1, 1) + timedelta(offset)) for offset in day_offsets]
    assert StoreFindings(days=days).describe(None, "store").sentences == [expected]
