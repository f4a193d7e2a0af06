"""Writes examples.parquet: a few transactions of each of the largest clusters, sampled by a hash of their ids."""

import numpy as np
import pyarrow as pa

from bigtx.execution.shuffle import ShuffleInput
from bigtx.results.clusters import select_top_by_group
from bigtx.utils.arrays import (
    combine_chunks,
    expand_row_indices,
    filter_entries,
    flatten_lists,
    make_list_array,
    take_rows,
    to_numpy,
)
from bigtx.utils.hashing import draw_uniform, hash_strings
from bigtx.utils.jit import Array
from bigtx.utils.parquet import write_parquet

EXAMPLES = "examples.parquet"
EXAMPLES_PER_CLUSTER = 3
MAX_EXAMPLE_ITEMS = 10
EXPECTED_CANDIDATES = 16  # of a cluster, in all partitions together; the probability of none is 1 in 9 million
SALT = 4001


def sample_candidates(
    ids: pa.Array, labels: Array, offsets: Array, pairs: Array, net_utilities: Array | None, shown_sizes: Array
) -> pa.Table:
    """Sample from a partition, whose known items are the high bits of `pairs`. Skip clusters whose shown size is 0.

    A candidate scores higher if its length is easy to read, and higher still if its net utility is positive.
    """
    sizes = shown_sizes[labels]
    draws = draw_uniform(hash_strings(ids), SALT)
    rows = np.flatnonzero((sizes > 0) & (draws * sizes < EXPECTED_CANDIDATES))
    offsets, pairs = take_rows(offsets, pairs, rows)
    lengths = np.diff(offsets)
    scores = draws[rows] + np.where((lengths > 2) & (lengths <= MAX_EXAMPLE_ITEMS), 1, 0)
    if net_utilities is not None:
        scores += np.where(net_utilities[rows] > 0, 2, 0)
    positions = np.arange(len(pairs)) - offsets[expand_row_indices(offsets)]
    offsets, pairs = filter_entries(offsets, pairs, positions < MAX_EXAMPLE_ITEMS)
    items = make_list_array(offsets, (pairs >> 32).astype(np.int32))
    return pa.table({"cluster": labels[rows], "id": ids.take(rows), "length": lengths, "score": scores, "items": items})


def select_examples(candidates: ShuffleInput) -> pa.Table:
    """Return the best candidates of each cluster. Their items are still vocabulary indices."""
    table = pa.table(candidates.read_batch())
    clusters, groups = np.unique(to_numpy(table["cluster"]), return_inverse=True)
    best_rows = select_top_by_group(groups, to_numpy(table["score"]), len(clusters), EXAMPLES_PER_CLUSTER)[1]
    return table.take(best_rows).drop_columns("score").sort_by([("cluster", "ascending"), ("id", "ascending")])


def write_examples(examples: pa.Table, known_items: pa.Table, directory: str) -> pa.Array:
    """Write the table, and return the items in it. `known_items` has the `item` of each `number`, in that order."""
    offsets, indices = flatten_lists(examples["items"])
    rows = np.searchsorted(to_numpy(known_items["number"]), to_numpy(indices))
    items = combine_chunks(known_items["item"]).take(rows)
    table = examples.drop_columns("items").append_column("items", make_list_array(offsets, items))
    write_parquet(f"{directory}/{EXAMPLES}", table)
    return items
