"""Counts the support of each antecedent, which is an itemset without one of its items.

The antecedents are the paths of a trie, rarest item first. `nodes` is int32 (n_nodes, NODE_SIZE), and node i < n_items
is the single item i. Transactions pass through it 64 at a time, as one bitset for each item, and a subtree is skipped
once its bitset is empty.
"""

from bigtx.utils.intrinsics import count_set_bits
from bigtx.utils.jit import Array, inline_kernel, kernel, uint64

PARENT, ITEM, CHILD, SIBLING, NODE_SIZE = range(5)  # 0 means no CHILD or SIBLING, since a single item is never one
WORD_BITS = 64


@inline_kernel
def _get_or_add_child(nodes: Array, hash_table: Array, node_count: int, parent: int, item: int) -> int:
    """Return the child of `parent` for `item`. If there is none, create it at index `node_count`."""
    mask = uint64(len(hash_table) - 1)
    slot = ((uint64(parent) << uint64(32) | uint64(item)) * uint64(0x9E3779B97F4A7C15) >> uint64(32)) & mask
    while hash_table[slot]:
        node = hash_table[slot]
        if nodes[uint64(node), PARENT] == parent and nodes[uint64(node), ITEM] == item:
            return int(node)
        slot = (slot + uint64(1)) & mask
    nodes[node_count, PARENT] = parent
    nodes[node_count, ITEM] = item
    nodes[node_count, SIBLING] = nodes[parent, CHILD]
    hash_table[slot] = nodes[parent, CHILD] = node_count
    return node_count


@kernel
def build_trie(
    offsets: Array, items: Array, node_count: int, nodes: Array, hash_table: Array, antecedent_nodes: Array
) -> int:
    """Insert every antecedent after the first `node_count` nodes. Return the new count, or 0 if `nodes` is too small.

    offsets: int64 (n_itemsets + 1,). items: int32 (n_entries,). hash_table: int32 (2 * n_nodes,), all 0.
    antecedent_nodes: int32 (n_entries,), output, the node of each entry's itemset without that entry.
    """
    for itemset in range(len(offsets) - 1):
        start, end = offsets[itemset], offsets[itemset + 1]
        if node_count + (end - start) ** 2 > len(nodes):
            return 0
        prefix_node = -1  # of the items before the omitted one
        for omitted in range(start, end):
            node = prefix_node
            for entry in range(omitted + 1, end):
                item = items[entry]
                node = item if node < 0 else _get_or_add_child(nodes, hash_table, node_count, node, item)
                node_count += node == node_count
            antecedent_nodes[omitted] = node
            if prefix_node < 0:
                prefix_node = items[omitted]
            elif omitted + 1 < end:
                prefix_node = _get_or_add_child(nodes, hash_table, node_count, prefix_node, items[omitted])
                node_count += prefix_node == node_count
    return node_count


@inline_kernel
def _count_subtree(nodes: Array, root: int, item_bitsets: Array, path_bitsets: Array, supports: Array) -> None:
    """Count one word of transactions below the single item `root`. `path_bitsets` has those that remain, by depth."""
    parent, node = root, nodes[root, CHILD]
    depth = 0
    path_bitsets[0] = item_bitsets[root]
    while node > 0 or depth > 0:
        if node == 0:
            parent, node = nodes[parent, PARENT], nodes[parent, SIBLING]
            depth -= 1
            continue
        bitset = path_bitsets[uint64(depth)] & item_bitsets[uint64(nodes[uint64(node), ITEM])]
        if bitset:
            supports[uint64(node)] += count_set_bits(bitset)
            parent, node = node, nodes[uint64(node), CHILD]
            depth += 1
            path_bitsets[uint64(depth)] = bitset
        else:
            node = nodes[uint64(node), SIBLING]


@kernel
def count_supports(
    offsets: Array, items: Array, nodes: Array, item_bitsets: Array, path_bitsets: Array, supports: Array
) -> None:
    """Add the transactions to `supports`, int64 (n_nodes,), for each node below the single items.

    offsets: int64 (n_transactions + 1,). items: int64 (n_entries,). item_bitsets: uint64 (n_items,), all 0.
    path_bitsets: uint64 (max_length + 1,), scratch.
    """
    for start in range(0, len(offsets) - 1, WORD_BITS):
        end = min(start + WORD_BITS, len(offsets) - 1)
        for row in range(start, end):
            for entry in range(offsets[row], offsets[row + 1]):
                item_bitsets[uint64(items[entry])] |= uint64(1) << uint64(row - start)
        for row in range(start, end):
            for entry in range(offsets[row], offsets[row + 1]):
                if item_bitsets[uint64(items[entry])] >> uint64(row - start) == 1:  # once, at the item's last row
                    _count_subtree(nodes, items[entry], item_bitsets, path_bitsets, supports)
        for entry in range(offsets[start], offsets[end]):
            item_bitsets[uint64(items[entry])] = 0
