import datetime
import re

import numpy as np
import pytest

from bigtx.options.arguments import IngestArguments, RunArguments
from tests.helpers import assert_refused


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("min_count", "1e3", 1000),
        ("min_count", np.int64(3), 3),
        ("sigmas", np.float32(2.5), 2.5),
        ("repulsion", "AUTO", "auto"),
        ("repulsion", "3.1", 3.1),
        ("memory_limit", "1.5 GiB", 3 * 2**29),
        ("memory_limit", "750MB", 750_000_000),
        ("timeout", "2h", 7200),
        ("id", [1], "1"),
        ("id", ["user", 2], ("user", "2")),
        ("drop", "a", ("a",)),
        ("separator", "tab", "\t"),
    ],
)
def test_value_is_normalized(name, value, expected):
    parsed_value = getattr(RunArguments("in", "out", **{name: value}), name)
    assert parsed_value == expected
    assert type(parsed_value) is type(expected)


def test_date_is_normalized():
    assert IngestArguments("in", "out", day=datetime.date(2026, 3, 31)).day == "2026-03-31"


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"min_count": True}, "--min-count must be a whole number of at least 1, not True."),
        ({"min_count": None}, "--min-count must be a whole number of at least 1, not None."),
        ({"sigmas": "inf"}, "--sigmas must be a number above 0, not 'inf'."),
        ({"repulsion": 0}, "--repulsion must be auto or a number above 0 and at most 30, not 0."),
        ({"timeout": "0s"}, "--timeout must be a duration such as 90s, 30m or 2h, not '0s'."),
        ({"encoding": "base64"}, "--encoding must be the name of an encoding"),
    ],
)
def test_invalid_value_is_rejected(keywords, message):
    with assert_refused(re.escape(message)):
        RunArguments("in", "out", **keywords)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"clusters": 2, "max_clusters": 3}, "--clusters or --max-clusters"),
        ({"compare_cleansing": True, "cleanse": False}, "--compare-cleansing does not go with"),
        ({"price": "a", "prices": "b"}, "--price or --prices"),
    ],
)
def test_every_inherited_group_is_validated(keywords, message):
    with assert_refused(message):
        RunArguments("in", "out", **keywords)
