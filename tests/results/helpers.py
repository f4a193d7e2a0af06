import numpy as np
import pandas as pd

import bigtx
from tests.datasets import generate_planted_baskets
from tests.helpers import write_baskets

SALES_OPTIONS = {"id": "id", "item": "item", "price": "price", "by": "town", "time": "at"}


def write_sales(path, seed=0, count=600):
    """Write baskets of four groups, with a price, a town and a time in each row, and return the rows."""
    rng = np.random.default_rng(seed)
    baskets, _ = generate_planted_baskets(count, seed=seed)
    entries = [(f"c{index}", item) for index, basket in enumerate(baskets) for item in basket]
    rows = pd.DataFrame(entries, columns=["id", "item"])
    rows["value"] = rows["price"] = rng.integers(-100, 900, len(rows)) / 100
    rows["town"] = rng.choice(["Ayr", "Bath", "Cork", None], len(rows))
    rows["day"] = rng.choice(["2026-03-01", "2026-03-02", "2026-03-09"], len(rows))
    rows.assign(at=rows.day + " 10:00").to_csv(path, index=False)
    return rows


def write_baskets_with_common_item(path):
    baskets, _ = generate_planted_baskets(400)
    return write_baskets(path, [["favourite", *basket] for basket in baskets])


def read_table(result, name):
    return bigtx.load(result).table(name).to_pandas()


def assert_same_rows(actual, expected, keys):
    """Compare the columns that `expected` has, in the order of `keys`."""
    actual = actual[expected.columns].sort_values(keys).reset_index(drop=True)
    expected = expected.sort_values(keys).reset_index(drop=True)
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, rtol=1e-9)
