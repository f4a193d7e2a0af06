from itertools import combinations

import numpy as np

from bigtx.cluster.attractors.initialization import Itemset, partition_itemsets

# Four connected components of ten itemsets, interleaved.
ITEMSETS = [
    Itemset((10 * component + first, 10 * component + second), 2)
    for first, second in combinations(range(5), 2)
    for component in range(4)
]


def test_partition_keeps_connected_itemsets_together():
    assert partition_itemsets(ITEMSETS, 4).tolist() == [0, 1, 2, 3] * 10


def test_partition_is_balanced():
    assert np.bincount(partition_itemsets(ITEMSETS, 7)).tolist() == [6, 6, 6, 6, 6, 5, 5]


def test_partition_with_more_parts_than_itemsets():
    assert partition_itemsets(ITEMSETS[:3], 20).tolist() == [0, 1, 2]
