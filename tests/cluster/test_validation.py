import numpy as np
import pytest

from bigtx.cluster.clope.repulsion import score_labels
from bigtx.cluster.validation import SMOOTHING_STRENGTHS, Sample, permute_sample, split_data
from bigtx.execution.columns import write_column
from bigtx.execution.executor import SerialExecutor
from bigtx.store.shards import ShardedData
from tests.datasets import generate_skewed_transactions, make_shard

pytestmark = pytest.mark.kernels


def test_held_out_bits_match_their_definition(tmp_path):
    transactions = generate_skewed_transactions(900, 4)
    labels = np.arange(900, dtype=np.int32) % 8 - 1
    training_data, held_out_future = split_data(SerialExecutor(), ShardedData.from_shard(make_shard(transactions), 60))
    training_shard, held_out_set = training_data.shards[0].result(), held_out_future.result()
    observed = np.split(training_shard.items, training_shard.offsets[1:-1])
    overall = (np.bincount(training_shard.items, minlength=60) + 0.5) / (len(training_shard.items) + 30)
    expected_bits = []
    for row, item in zip(held_out_set.observed.rows, held_out_set.hidden_items, strict=True):
        assert {*observed[row], item} == transactions[row]
        assert item not in observed[row]
        members = np.flatnonzero(labels == labels[row]) if labels[row] >= 0 else [row]
        counts = np.bincount(np.concatenate([observed[member] for member in members]), minlength=60)
        weights = counts + SMOOTHING_STRENGTHS[:, None] * overall
        weights[:, observed[row]] = 0
        baseline = overall[item] / (1 - overall[observed[row]].sum())
        expected_bits.append(np.log2(weights[:, item] / weights.sum(axis=1) / baseline))

    scratch = str(tmp_path)
    score = score_labels(SerialExecutor(), training_data, held_out_set, write_column(labels, scratch), scratch)
    assert np.isclose(np.sum(expected_bits, axis=0), score.all_bits.sum()).any()


def test_permutation_preserves_lengths_and_item_counts():
    shard = make_shard(generate_skewed_transactions(500, 5))
    permuted = permute_sample(Sample(shard, np.ones(60, bool), np.zeros(60, int), np.arange(60)), 0).shard
    assert permuted.lengths.tolist() == shard.lengths.tolist()
    assert sorted(permuted.items) == sorted(shard.items)
    assert (permuted.items != shard.items).mean() > 0.5
    assert all((np.diff(items) > 0).all() for items in np.split(permuted.items, permuted.offsets[1:-1]))
