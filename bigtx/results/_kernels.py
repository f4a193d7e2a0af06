"""Kernels for a result's tables: top-k selection by group, and item-by-cluster counting by one sort.

A *pair* is the int64 `item << 32 | (label + 1)`, where `item` is an index into a vocabulary. Sorted pairs have each
item's entries together: first those without a cluster, and then cluster by cluster.
"""

import numpy as np

from bigtx.utils.intrinsics import count_set_bits
from bigtx.utils.jit import Array, inline_kernel, kernel, uint64

LOW_32_BITS = 2**32 - 1


@kernel
def fill_top_indices(groups: Array, scores: Array, top_indices: Array) -> None:
    """Find each group's highest scores, by insertion into a short sorted row. The lower index wins a tie.

    groups: int32 (n,)
    scores: float64 (n,)
    top_indices: int64 (n_groups, k), initially -1; receives indices into `scores`, by descending score
    """
    for index in range(len(groups)):
        row = top_indices[groups[index]]
        rank = len(row)
        while rank and (row[rank - 1] < 0 or scores[row[rank - 1]] < scores[index]):
            if rank < len(row):
                row[rank] = row[rank - 1]
            rank -= 1
        if rank < len(row):
            row[rank] = index


@kernel
def fill_pairs(
    offsets: Array, codes: Array, labels: Array, bits: Array, ranks: Array, pair_offsets: Array, pairs: Array
) -> None:
    """Write a pair for each entry whose item is in the vocabulary. Every entry is written, which avoids a branch.

    offsets: int64 (n_rows + 1,), and codes: int32 (n_entries,); a partition's items
    labels: int32 (n_rows,)
    bits: uint64 (n_words,), and ranks: int32 (n_words + 1,); the vocabulary
    pair_offsets: int64 (n_rows + 1,), initially 0; output
    pairs: int64 (n_entries + 1,); output
    """
    pair_count = 0
    for row in range(len(labels)):
        for entry in range(offsets[row], offsets[row + 1]):
            code = uint64(codes[uint64(entry)])
            word = code >> uint64(6)
            lower_bits = bits[word] << (~code & uint64(63))  # the item's own bit is now the highest
            item = np.int64(ranks[word]) + count_set_bits(lower_bits) - 1
            pairs[uint64(pair_count)] = item << 32 | (labels[row] + 1)
            pair_count += lower_bits >> uint64(63) != 0
        pair_offsets[row + 1] = pair_count


@inline_kernel
def _sort_range(keys: Array, start: int, end: int) -> None:
    """Shell sort of `keys[start:end]`, int64, which allocates nothing."""
    gap = end - start
    while gap > 1:
        gap = (gap + 1) // 3 if gap > 4 else 1
        for index in range(start + gap, end):
            key = keys[index]
            while index - gap >= start and keys[index - gap] > key:
                keys[index] = keys[index - gap]
                index -= gap
            keys[index] = key


@kernel
def fill_item_rows(pairs: Array, items: Array, packed_counts: Array) -> int:
    """Compute the rows of the table that items.py describes, and return their number.

    pairs: int64 (n_pairs,), sorted
    items: int32 (n_pairs,); receives each row's item
    packed_counts: int64 (n_pairs,); receives each row's `-count << 32 | (label + 1)`, which sorts by descending count
    """
    row_count = 0
    start = 0
    while start < len(pairs):
        item = pairs[start] >> 32
        first_row = row_count
        assigned_count = 0  # of the item's transactions, those with a cluster
        listed_count = 0  # and of those, the ones whose cluster has a row

        end = start
        while end < len(pairs) and pairs[end] >> 32 == item:
            run_start = end
            while end < len(pairs) and pairs[end] == pairs[run_start]:
                end += 1
            count = end - run_start
            if pairs[run_start] & LOW_32_BITS:
                assigned_count += count
                if count > 1:
                    items[row_count] = item
                    packed_counts[row_count] = -count << 32 | pairs[run_start] & LOW_32_BITS
                    row_count += 1
                    listed_count += count
        _sort_range(packed_counts, first_row, row_count)

        index = end - assigned_count
        while 2 * listed_count < assigned_count:
            pair = pairs[index]
            if (index == start or pairs[index - 1] != pair) and (index + 1 == end or pairs[index + 1] != pair):
                items[row_count] = item
                packed_counts[row_count] = -1 << 32 | pair & LOW_32_BITS
                row_count += 1
                listed_count += 1
            index += 1

        if not assigned_count:
            items[row_count] = item
            packed_counts[row_count] = (start - end) << 32
            row_count += 1
        start = end
    return row_count
