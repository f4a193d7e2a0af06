"""Slow, obvious twins of the kernels."""

import math
from collections import Counter
from fractions import Fraction
from itertools import combinations

import numpy as np


def compute_clope_value(members, r):
    entries, width = sum(map(len, members)), len(set().union(*members))
    return float(entries) * len(members) / float(width) ** r if members else 0.0


def choose_clope_cluster(clusters, transaction, own, r, sharing_only=False):
    """`clusters` are lists of transactions, without this one. None is a new cluster."""

    def compute_gain(members):
        return compute_clope_value([*members, transaction], r) - compute_clope_value(members, r)

    others = [index for index, members in enumerate(clusters) if members and index != own]
    others = [index for index in others if not sharing_only or transaction & set().union(*clusters[index])]
    best = max([*others, None], key=lambda index: compute_gain([] if index is None else clusters[index]))
    best_gain = compute_gain([] if best is None else clusters[best])
    return (
        own
        if own is not None and compute_gain(clusters[own]) + 1e-9 * abs(compute_gain(clusters[own])) >= best_gain
        else best
    )


def run_clope(transactions, r):
    labels, clusters, moved = [None] * len(transactions), [], True
    while moved:
        moved = False
        for row, transaction in enumerate(transactions):
            if labels[row] is not None:
                clusters[labels[row]].remove(transaction)
            choice = choose_clope_cluster(clusters, transaction, labels[row], r)
            if choice is None:
                choice = len(clusters)
                clusters.append([])
            clusters[choice].append(transaction)
            moved |= choice != labels[row]
            labels[row] = choice
    return labels


def group_members(transactions, labels, without=None):
    clusters = [[] for _ in range(max(labels) + 1)]
    for row, transaction in enumerate(transactions):
        if labels[row] >= 0 and row != without:
            clusters[labels[row]].append(transaction)
    return clusters


def compute_affinity(left, right):
    left_total, right_total = sum(left.values()), sum(right.values())
    common = left.keys() & right.keys()
    smaller_in_left = {item for item in common if Fraction(left[item], left_total) < Fraction(right[item], right_total)}
    left_sum = sum(left[item] for item in smaller_in_left)
    right_sum = sum(right[item] for item in common - smaller_in_left)
    return float(left_sum) / float(left_total) + float(right_sum) / float(right_total)


def merge_by_affinity(transactions, min_affinity):
    """Return (first id, second id, affinity) for each merge of agglomerative clustering."""
    clusters = {row: Counter(transaction) for row, transaction in enumerate(transactions) if transaction}
    merges = []
    while len(clusters) > 1:
        pairs = combinations(sorted(clusters), 2)
        first, second = max(pairs, key=lambda pair: compute_affinity(clusters[pair[0]], clusters[pair[1]]))
        affinity = compute_affinity(clusters[first], clusters[second])
        if affinity == 0 or affinity < min_affinity - 1e-12:
            break
        clusters[first] += clusters.pop(second)
        merges.append((first, second, affinity))
    return merges


def enumerate_itemsets(transactions, max_length=None):
    """{itemset: (utility, support)} for every itemset that occurs."""
    measures = {}
    for transaction in transactions:
        for length in range(1, min(len(transaction), max_length or 99) + 1):
            for items in map(frozenset, combinations(transaction, length)):
                utility, support = measures.get(items, (0, 0))
                measures[items] = utility + sum(transaction[item] for item in items), support + 1
    return measures


def compute_attractor_distances(rows, centers, hamming_weight, inner_weight):
    """Return an array of shape (rows, centers)."""
    row_bins, center_bins = np.minimum(rows * 6, 5).astype(int), np.minimum(centers * 6, 5).astype(int)
    hamming_distances = (row_bins[:, None] != center_bins[None]).sum(axis=2)
    return hamming_weight * hamming_distances + inner_weight * ((rows[:, None] - centers[None]) ** 2).sum(axis=2)


def derive_rules(transactions, itemsets, min_confidence):
    """{(antecedent, consequent): (support, confidence, lift)} for each item of these itemsets."""

    def count_support(items):
        return sum(items <= set(transaction) for transaction in transactions)

    pairs = [(items - {item}, item) for items in itemsets for item in items if len(items) > 1]
    confidences = {
        (antecedent, item): Fraction(count_support(antecedent | {item}), count_support(antecedent))
        for antecedent, item in pairs
    }
    return {
        (antecedent, item): (
            count_support(antecedent | {item}),
            confidence,
            confidence * len(transactions) / count_support({item}),
        )
        for (antecedent, item), confidence in confidences.items()
        if confidence >= min_confidence
    }


def compute_lift_scores(clusters, transaction):
    """Return the transaction's log-likelihood ratio between each cluster and one that has none of its items."""
    overall = sum(clusters, Counter())

    def score_item(cluster, item):
        lift = cluster[item] / cluster.total() / (overall[item] / overall.total()) if cluster[item] else 0
        return math.log((0.7 * lift + 0.3) / 0.3)

    total = sum(transaction.values())
    return [
        sum(utility / total * score_item(cluster, item) for item, utility in transaction.items())
        for cluster in clusters
    ]


def sum_mixture_weights(transactions, slots, excluded_row=None):
    """The M-step: {(item, cluster): weight}. `slots` has each transaction's pairs of a cluster and a weight."""
    weights = Counter()
    for row, transaction in enumerate(transactions):
        for cluster, weight in slots[row].tolist():
            if weight and row != excluded_row:
                weights.update({(item, cluster): weight for item in transaction})
    return weights


def compute_mixture_scores(transactions, slots, row, strength, flattening):
    """{cluster: the leave-one-out log-likelihood of the transaction at `row`, less that under the background}."""
    item_counts = Counter(item for transaction in transactions for item in transaction)
    flattened_counts = [(item_counts[item] + 0.5) ** (1 - flattening) for item in range(max(item_counts) + 1)]
    priors = {item: strength * flattened_counts[item] / sum(flattened_counts) for item in transactions[row]}
    all_weights = sum_mixture_weights(transactions, slots)
    other_weights = sum_mixture_weights(transactions, slots, row)
    clusters = {cluster for _, cluster in all_weights}
    cluster_weights = Counter()
    for (_, cluster), weight in other_weights.items():
        cluster_weights[cluster] += weight
    average_weight = all_weights.total() / max(1, len(clusters))

    def compute_log_likelihood(item_weights, total_weight):
        return sum(math.log((item_weights[item] + prior) / (total_weight + strength)) for item, prior in priors.items())

    background_weights = {item: item_counts[item] * average_weight / item_counts.total() for item in priors}
    background_score = compute_log_likelihood(background_weights, average_weight)
    scores = {}
    for cluster in clusters:
        item_weights = {item: other_weights[item, cluster] for item in priors}
        scores[cluster] = compute_log_likelihood(item_weights, cluster_weights[cluster]) - background_score
    return scores


def list_item_clusters(labels):
    """Return an item's (cluster, count) rows in `items/`, given the label of each transaction that holds it."""
    counts = Counter(label for label in labels if label >= 0)
    rows = []
    for cluster, count in sorted(counts.items(), key=lambda pair: (-pair[1], pair[0])):
        if count > 1 or 2 * sum(listed_count for _, listed_count in rows) < counts.total():
            rows.append((cluster, count))
    return rows or [(-1, len(labels))]
