import numpy as np

from bigtx.cluster.clope.replication import ReplicatedClustering
from bigtx.execution.executor import SerialExecutor
from bigtx.store.shards import ShardedData
from tests.datasets import make_shard


def build_clustering(transactions, labels, item_count=12):
    clustering = ReplicatedClustering(
        SerialExecutor(), ShardedData.from_shard(make_shard(transactions), item_count), "unused"
    )
    set_labels(clustering, labels)
    return clustering


def set_labels(clustering, labels):
    clustering.run_rounds(lambda state, shard: np.array(labels, np.int32))
