from contextlib import closing
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from bigtx.execution.executor import CompletedFuture, SerialExecutor, ThreadExecutor
from bigtx.store.shards import BOT_MIN_LENGTH, MIN_TRUNCATED_LENGTH, SINGLE_SHARD_ENTRIES, ShardedData, truncate_bots
from bigtx.store.vocabulary import make_vocabulary
from tests.datasets import make_shard


def list_transactions(shard):
    return [shard.items[start:end].tolist() for start, end in pairwise(shard.offsets)]


def truncate_transactions(transactions, min_count):
    """Return the remaining transactions with their original items, the item counts and the number of bots."""
    data = ShardedData.from_shard(make_shard(transactions))
    item_count = len(data.item_counts.result())
    vocabulary = CompletedFuture(make_vocabulary(np.arange(item_count), item_count))
    vocabulary, data, bot_count = truncate_bots(SerialExecutor(), vocabulary, data, min_count)
    shard = data.shards[0].result()
    decoded = replace(shard, items=vocabulary.result().values[shard.items])
    return list_transactions(decoded), data.item_counts.result().tolist(), bot_count


def test_hash_ranges_partition_a_shard():
    shard = make_shard([[row] for row in range(1000)])
    parts = [shard.select_hash_range(hash_range, salt=7) for hash_range in pairwise([0, 0.1, 0.5, 1])]
    assert sorted([*part.rows for part in parts]) == list(range(1000))
    assert [len(part) for part in parts] == pytest.approx([100, 400, 500], abs=50)


def test_bot_is_truncated_and_its_rare_items_are_dropped():
    bot = list(range(BOT_MIN_LENGTH + 1))
    last_item = MIN_TRUNCATED_LENGTH - 1
    transactions, item_counts, bot_count = truncate_transactions([[3, 500], [last_item, 500], [3, 900], bot], 2)
    assert transactions == [[3, 500], [last_item, 500], [3], [3, last_item]]
    assert item_counts == [3, 2, 2]
    assert bot_count == 1


def test_nothing_is_truncated_if_all_transactions_are_long():
    documents = [list(range(BOT_MIN_LENGTH + 1))] * 3
    transactions, _, bot_count = truncate_transactions(documents, 2)
    assert transactions == documents
    assert bot_count == 0


@pytest.mark.parametrize(
    ("entry_count", "expected_type"),
    [(SINGLE_SHARD_ENTRIES, SerialExecutor), (SINGLE_SHARD_ENTRIES + 1, ThreadExecutor)],
)
def test_driver_runs_in_a_single_task_only_on_small_data(entry_count, expected_type):
    def filter_shard(executor, data, item_mask):
        return type(executor), list_transactions(data.filter_items(executor, item_mask).shards[0].result())

    data = replace(ShardedData.from_shard(make_shard([[0, 1], [1, 2]])), entry_count=entry_count)
    with closing(ThreadExecutor(1, None)) as executor:
        item_mask = executor.submit(np.array, [True, False, True])
        executor_type, transactions = data.run_driver(executor, filter_shard, item_mask)
    assert executor_type is expected_type
    assert transactions == [[0], [2]]
