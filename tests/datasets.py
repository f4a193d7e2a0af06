"""Data generators that several test modules share."""

import numpy as np
import pandas as pd
from hypothesis import strategies as st

from bigtx.cluster.utility.model import UtilityMatrix
from bigtx.store.shards import Shard

SMALL_TRANSACTIONS = st.lists(st.frozensets(st.integers(0, 11), min_size=1, max_size=8), min_size=1, max_size=30)


@st.composite
def draw_clustered_transactions(draw):
    """Draw `SMALL_TRANSACTIONS` and a label from 0 to 5 for each."""
    transactions = draw(SMALL_TRANSACTIONS)
    return transactions, draw(st.lists(st.integers(0, 5), min_size=len(transactions), max_size=len(transactions)))


def generate_skewed_transactions(count, seed):
    """Return `count` transactions of up to 8 items, which are log-uniform from 1 to 59."""
    rng = np.random.default_rng(seed)
    return [frozenset((60 ** rng.random(rng.integers(1, 9))).astype(int).tolist()) for _ in range(count)]


def generate_utility_transactions(utilities):
    """Return a strategy for lists of {item: utility} with the items 0 to 6. `utilities` is a strategy."""
    return st.lists(st.dictionaries(st.integers(0, 6), utilities, max_size=4), min_size=1, max_size=20)


def build_utility_matrix(transactions):
    """Convert a list of {item: utility} to CSR arrays."""
    return UtilityMatrix(
        offsets=np.cumsum([0, *map(len, transactions)]),
        items=np.array([item for transaction in transactions for item in transaction], np.int32),
        utilities=np.array([utility for transaction in transactions for utility in transaction.values()], np.int64),
    )


def generate_themed_baskets(count, theme_count, topics_per_theme, seed=0):
    """Return baskets with four items of a topic and two of its theme, and their topics."""
    rng = np.random.default_rng(seed)
    topics = rng.integers(0, theme_count * topics_per_theme, count)
    topic_items = [[f"t{topic}-{item}" for item in rng.choice(10, 4, replace=False)] for topic in topics]
    themes = topics // topics_per_theme
    theme_items = [[f"g{theme}-{item}" for item in rng.choice(10, 2, replace=False)] for theme in themes]
    return [first + second for first, second in zip(topic_items, theme_items, strict=True)], topics


def generate_planted_baskets(count, groups=4, seed=0, prefix="g"):
    """Return `count` baskets, each with 5 of the 12 items of one random group, and their groups."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, groups, count)
    return [[f"{prefix}{group}-{item}" for item in rng.choice(12, 5, replace=False)] for group in labels], labels


def make_shard(transactions):
    """Convert collections of item codes to a `Shard` with random hash keys."""
    offsets = np.cumsum([0, *map(len, transactions)])
    items = np.array([item for transaction in transactions for item in sorted(transaction)], np.int32)
    keys = np.random.default_rng(0).integers(0, 2**64, len(transactions), np.uint64)
    return Shard(np.arange(len(transactions)), keys, offsets, items)


def convert_to_long_frame(baskets):
    """Return a row for each item of each basket: `user` is the basket's index, and `page` the item."""
    pairs = [(index, item) for index, basket in enumerate(baskets) for item in basket]
    return pd.DataFrame(pairs, columns=["user", "page"])
