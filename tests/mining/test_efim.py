import tempfile
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bigtx.execution import shuffle
from bigtx.execution.executor import SerialExecutor
from bigtx.mining import distributed, efim
from bigtx.mining.distributed import TransactionSource, mine_itemsets
from bigtx.mining.efim import UNBOUNDED, MiningCriteria, decode_itemsets
from tests import reference

pytestmark = pytest.mark.kernels

WITH_UTILITIES = st.lists(st.dictionaries(st.integers(0, 8), st.integers(-6, 9), max_size=7), min_size=1, max_size=16)
WITH_UNIT_UTILITIES = st.lists(st.dictionaries(st.integers(0, 8), st.just(1), max_size=9), min_size=1, max_size=16)
ANY_LENGTH = (1, UNBOUNDED)
LENGTH_RANGES = st.sampled_from([ANY_LENGTH, ANY_LENGTH, (1, 1), (1, 2), (2, 3), (3, UNBOUNDED)])
TASK_BYTES = st.sampled_from([500, 2000, 2**40])
DTYPE_LIMITS = [sign * 2**bits - offset for bits in (7, 15, 31, 62) for sign in (1, -1) for offset in (0, 1)]


class ThreeThreadExecutor(SerialExecutor):
    thread_count = 3


def build_arrays(transactions):
    offsets = np.cumsum([0, *map(len, transactions)])
    items = np.array([*transaction for transaction in transactions], np.int32)
    return offsets, items, np.array([*transaction.values() for transaction in transactions], np.int64)


def mine_transactions(transactions, criteria, partition_count=1, task_bytes=2**40, executor=None, item_count=9):
    """Return {itemset: (utility, support)}."""
    loaders = [partial(build_arrays, transactions[index::partition_count]) for index in range(partition_count)]
    supports = np.bincount(build_arrays(transactions)[1], minlength=item_count)
    source = TransactionSource(
        loaders, np.array([0, 4, item_count]), np.split(supports, [4]).__getitem__, supports.sum()
    )
    with tempfile.TemporaryDirectory() as directory:
        result = mine_itemsets(executor or SerialExecutor(), source, criteria, task_bytes, directory)
        itemsets = decode_itemsets([block.read_log() for block in result.blocks], result.criteria)
    rank_lists = np.split(itemsets.items, itemsets.offsets[1:-1])[: len(itemsets.supports)]
    assert all((np.diff(ranks) > 0).all() for ranks in rank_lists)
    assert sum(block.size.itemset_count for block in result.blocks) == len(rank_lists)
    codes = result.ranking.result().get_codes()
    measures = {
        frozenset(codes[ranks].tolist()): (utility, support)
        for ranks, utility, support in zip(rank_lists, itemsets.utilities, itemsets.supports, strict=True)
    }
    assert len(measures) == len(rank_lists)
    return measures


def compute_expected(transactions, length_range=ANY_LENGTH, min_support=1, min_utility=-UNBOUNDED):
    min_length, max_length = length_range
    return {
        items: (utility, support)
        for items, (utility, support) in reference.enumerate_itemsets(transactions, max_length).items()
        if len(items) >= min_length and support >= min_support and utility >= min_utility
    }


def make_criteria(length_range=ANY_LENGTH, **fields):
    return MiningCriteria(10**6, min_length=length_range[0], max_length=length_range[1], **fields)


@settings(max_examples=150)
@given(WITH_UTILITIES, st.data(), LENGTH_RANGES, st.integers(1, 3), st.integers(1, 3), TASK_BYTES)
def test_high_utility_itemsets_match_reference(transactions, data, lengths, min_support, partition_count, task_bytes):
    utilities = [utility for utility, _ in compute_expected(transactions, lengths, min_support, 1).values()]
    min_utility = data.draw(st.sampled_from([1, *utilities]))
    criteria = make_criteria(lengths, min_utility=min_utility, min_support=min_support)
    actual = mine_transactions(transactions, criteria, partition_count, task_bytes, ThreeThreadExecutor())
    assert actual == compute_expected(transactions, lengths, min_support, min_utility)


@settings(max_examples=150)
@given(
    WITH_UNIT_UTILITIES | WITH_UTILITIES,
    LENGTH_RANGES,
    st.integers(1, 4),
    TASK_BYTES,
    st.sampled_from([SerialExecutor, ThreeThreadExecutor]),
)
def test_frequent_itemsets_match_reference(transactions, lengths, min_support, task_bytes, executor_type):
    has_unit_utilities = set(build_arrays(transactions)[2]) == {1}
    criteria = make_criteria(lengths, min_support=min_support, has_unit_utilities=has_unit_utilities)
    actual = mine_transactions(transactions, criteria, 2, task_bytes, executor_type())
    assert actual == compute_expected(transactions, lengths, min_support)


@settings(max_examples=100)
@given(WITH_UTILITIES, st.booleans(), st.integers(1, 12), LENGTH_RANGES, st.integers(1, 2), TASK_BYTES)
def test_top_k_matches_reference(transactions, by_utility, top, lengths, min_support, task_bytes):
    min_utility = 1 if by_utility else -UNBOUNDED
    candidates = compute_expected(transactions, lengths, min_support, min_utility)
    scores = {
        items: (utility,) if by_utility else (support, -len(items)) for items, (utility, support) in candidates.items()
    }
    top_scores = sorted(scores.values(), reverse=True)[:top]
    criteria = make_criteria(lengths, top=top, min_support=min_support, min_utility=min_utility)
    actual = mine_transactions(transactions, criteria, 2, task_bytes, ThreeThreadExecutor())
    assert actual == {items: measures for items, measures in candidates.items() if scores[items] >= top_scores[-1]}


@pytest.mark.parametrize(("task_cells", "is_projected"), [(4000, False), (600, True)])
def test_projections_of_long_rows_have_bounded_size(monkeypatch, task_cells, is_projected):
    rng = np.random.default_rng(0)
    rows = [{item: int(rng.integers(1, 9)) for item in rng.choice(90, 60, replace=False).tolist()} for _ in range(50)]
    write_databases = distributed._write_databases
    written_cells = []

    def record_cells(databases, directory):
        file, cell_counts = write_databases(databases, directory)
        written_cells.append(cell_counts.sum())
        return file, cell_counts

    monkeypatch.setattr(distributed, "_write_databases", record_cells)
    task_bytes = task_cells * distributed.TASK_BYTES_PER_CELL
    actual = mine_transactions(rows, make_criteria((1, 2), min_utility=250), task_bytes=task_bytes, item_count=90)
    assert actual
    assert actual == compute_expected(rows, (1, 2), min_utility=250)
    assert (len(written_cells) > 1) == is_projected
    assert max(written_cells) <= 2 * written_cells[0]


@given(st.lists(st.sampled_from([0, *DTYPE_LIMITS])))
def test_packed_database_round_trips(cells):
    assert efim.unpack_database(efim.pack_database(np.array(cells, np.int64))).tolist() == cells


def test_projections_pass_through_shuffle_relays(monkeypatch):
    monkeypatch.setattr(shuffle, "MAX_LOCAL_SLICES", 2)
    rows = [{item: 1 + item * row % 5 for item in range(9) if (row * 37) >> item & 1} for row in range(200)]
    assert mine_transactions(rows, make_criteria(min_support=3), 9, 3000) == compute_expected(rows, min_support=3)


def test_search_resumes_after_any_pause(monkeypatch):
    monkeypatch.setattr(efim, "BLOCK_RECORDS", 3)
    rows = [dict.fromkeys(range(9), 2), dict.fromkeys(range(0, 9, 2), 3)]
    assert mine_transactions(rows, make_criteria(min_utility=9)) == compute_expected(rows, min_utility=9)
    rows = [dict.fromkeys(items, 1) for items in (range(9), range(0, 9, 2), range(3, 9), [0, 1, 4, 7, 8])]
    assert mine_transactions(rows, make_criteria(has_unit_utilities=True)) == compute_expected(rows)
