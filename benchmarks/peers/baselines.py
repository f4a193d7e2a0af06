"""Straightforward numba implementations of two algorithms that bigtx optimizes."""

import numba
import numpy as np


@numba.njit(nogil=True)
def run_plain_index_pass(offsets, items, labels, repulsion):
    """Run one CLOPE refinement pass that scans the whole posting list of every item. Exact for `repulsion` >= 2.

    offsets: int64 (rows + 1,). items: int32 (entries,). labels: int32 (rows,), updated in place.
    """
    capacity = labels.max() + 1 + len(labels)
    posting_starts = np.concatenate((np.zeros(1, np.int64), np.cumsum(np.bincount(items))))
    posting_ends = posting_starts[:-1].copy()
    posting_clusters = np.empty(len(items), np.int32)
    posting_counts = np.empty(len(items), np.int32)
    sizes = np.zeros(capacity)  # the paper's N, S and W of each cluster
    areas = np.zeros(capacity)
    widths = np.zeros(capacity, np.int64)
    powers = np.maximum(np.arange(2 * len(posting_starts)), 1) ** repulsion

    def update_cluster(row, cluster, delta):
        for item in items[offsets[row] : offsets[row + 1]]:
            posting = posting_ends[item] - 1
            while posting >= posting_starts[item] and posting_clusters[posting] != cluster:
                posting -= 1
            if posting < posting_starts[item]:
                posting = posting_ends[item]
                posting_clusters[posting] = cluster
                posting_counts[posting] = 0
                posting_ends[item] += 1
                widths[cluster] += 1
            posting_counts[posting] += delta
            if posting_counts[posting] == 0:
                last_posting = posting_ends[item] - 1
                posting_clusters[posting] = posting_clusters[last_posting]
                posting_counts[posting] = posting_counts[last_posting]
                posting_ends[item] = last_posting
                widths[cluster] -= 1
        sizes[cluster] += delta
        areas[cluster] += delta * (offsets[row + 1] - offsets[row])

    def compute_term(cluster, area_change, size_change, width_change):
        width = widths[cluster] + width_change
        return (areas[cluster] + area_change) * (sizes[cluster] + size_change) / powers[width]

    for row in range(len(labels)):
        update_cluster(row, labels[row], 1)
    overlaps = np.zeros(capacity, np.int32)
    candidates = np.empty(capacity + 1, np.int32)
    new_cluster = labels.max() + 1
    for row in range(len(labels)):
        current_cluster = labels[row]
        length = offsets[row + 1] - offsets[row]
        candidate_count = 0
        unique_item_count = 0  # that no other member of the current cluster has
        for item in items[offsets[row] : offsets[row + 1]]:
            for posting in range(posting_starts[item], posting_ends[item]):
                cluster = posting_clusters[posting]
                candidates[candidate_count] = cluster
                candidate_count += overlaps[cluster] == 0
                overlaps[cluster] += 1
                unique_item_count += cluster == current_cluster and posting_counts[posting] == 1
        gain = compute_term(current_cluster, 0, 0, 0) - compute_term(current_cluster, -length, -1, -unique_item_count)
        best_cluster, best_gain = current_cluster, gain + 1e-9 * abs(gain)
        if length / powers[length] > best_gain:
            best_cluster, best_gain = new_cluster, length / powers[length]
        for cluster in candidates[:candidate_count]:
            gain = compute_term(cluster, length, 1, length - overlaps[cluster]) - compute_term(cluster, 0, 0, 0)
            overlaps[cluster] = 0
            wins_tie = gain == best_gain and best_cluster != current_cluster and cluster < best_cluster
            if cluster != current_cluster and (gain > best_gain or wins_tie):
                best_cluster, best_gain = cluster, gain
        if best_cluster != current_cluster:
            update_cluster(row, current_cluster, -1)
            update_cluster(row, best_cluster, 1)
            labels[row] = best_cluster
            if best_cluster == new_cluster:
                new_cluster += 1


@numba.njit(nogil=True)
def merge_with_dense_matrix(offsets, items, utilities, min_affinity):
    """Cluster agglomeratively with a dense affinity matrix and cached nearest neighbors. Return the merge count.

    offsets: int64 (rows + 1,). items: int32 (entries,). utilities: int64 (entries,).
    """
    row_count = len(offsets) - 1
    first_entries = offsets[:-1].copy()  # each cluster is a linked list of entries
    next_entries = np.arange(1, len(items) + 1)
    next_entries[offsets[1:] - 1] = -1
    utilities = utilities.astype(np.float64)
    totals = np.array([utilities[offsets[row] : offsets[row + 1]].sum() for row in range(row_count)])
    affinities = np.zeros((row_count, row_count), np.float32)
    entry_by_item = np.full(items.max() + 1, -1)  # of the marked cluster

    def mark_items(cluster, is_marked):
        entry = first_entries[cluster]
        while entry >= 0:
            entry_by_item[items[entry]] = entry if is_marked else -1
            entry = next_entries[entry]

    def fill_affinities(cluster, start):
        mark_items(cluster, True)
        for other in range(start, row_count):
            affinity = 0.0
            entry = first_entries[other]
            while entry >= 0:
                marked_entry = entry_by_item[items[entry]]
                if marked_entry >= 0:
                    affinity += min(utilities[marked_entry] / totals[cluster], utilities[entry] / totals[other])
                entry = next_entries[entry]
            affinities[cluster, other] = affinities[other, cluster] = affinity
        affinities[cluster, cluster] = 0
        mark_items(cluster, False)

    for cluster in range(row_count):
        fill_affinities(cluster, cluster)
    neighbors = np.array([affinities[cluster].argmax() for cluster in range(row_count)])
    best_affinities = np.array([affinities[cluster, neighbors[cluster]] for cluster in range(row_count)])

    def update_neighbor(cluster):
        neighbors[cluster] = affinities[cluster].argmax()
        best_affinities[cluster] = affinities[cluster, neighbors[cluster]]

    for merge_count in range(row_count):
        target = best_affinities.argmax()
        while affinities[target, neighbors[target]] != best_affinities[target]:  # a merge has made the cache stale
            update_neighbor(target)
            target = best_affinities.argmax()
        if best_affinities[target] < min_affinity:
            return merge_count
        source = neighbors[target]
        mark_items(target, True)
        entry = first_entries[source]
        while entry >= 0:
            next_entry = next_entries[entry]
            if entry_by_item[items[entry]] >= 0:
                utilities[entry_by_item[items[entry]]] += utilities[entry]
            else:
                next_entries[entry] = first_entries[target]
                first_entries[target] = entry
            entry = next_entry
        totals[target] += totals[source]
        first_entries[source] = -1
        best_affinities[source] = 0
        affinities[source, :] = affinities[:, source] = 0
        fill_affinities(target, 0)
        update_neighbor(target)
    return row_count
