"""Set-up that the tests of the mixture share."""

import numpy as np

from bigtx.cluster.mixture.em import EMSolver
from bigtx.execution.executor import CompletedFuture, SerialExecutor
from bigtx.store.shards import ShardedData
from tests.datasets import make_shard
from tests.helpers import read_assignments


def create_solver(transactions, shard_count=1, work_directory=""):
    shard = make_shard(transactions)
    shards = [CompletedFuture(shard.take_rows(rows)) for rows in np.array_split(np.arange(len(shard)), shard_count)]
    data = ShardedData(shards, CompletedFuture(np.bincount(shard.items)), len(shard), len(shard.items))
    return EMSolver.from_data(SerialExecutor(), data, str(work_directory))


def initialize_from_labels(solver, labels):
    return solver.initialize_state(lambda shard: np.array(labels)[shard.transactions.rows])


def read_ordered_assignments(result):
    """Read assignments whose ids are row numbers, in the order of the input."""
    return read_assignments(result).sort_index(key=lambda ids: ids.astype(int))
