from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bigtx.cluster.utility.model import AffinityModel, LiftModel, aggregate_by_cluster
from tests.datasets import build_utility_matrix, generate_utility_transactions
from tests.reference import compute_affinity, compute_lift_scores

pytestmark = pytest.mark.kernels

CLUSTER_COUNT = 3


def split_round_robin(transactions):
    """Return the clusters as counters and as postings."""
    counters = [sum(map(Counter, transactions[index::CLUSTER_COUNT]), Counter()) for index in range(CLUSTER_COUNT)]
    labels = np.arange(len(transactions)) % CLUSTER_COUNT
    return counters, aggregate_by_cluster(build_utility_matrix(transactions), labels)


def predict_labels(model, transactions):
    matrix = build_utility_matrix(transactions)
    return model.assign_rows(matrix, *matrix.sum_sales_and_returns())


def convert_to_sale(transaction):
    """Return what the transaction buys, or what it returns if that is more."""
    return +Counter(transaction) if sum(transaction.values()) >= 0 else -Counter(transaction)


@given(
    generate_utility_transactions(st.integers(1, 3)),
    generate_utility_transactions(st.integers(-3, 3)),
    st.sampled_from([0, 0.5]),
)
def test_affinity_model_predicts_the_cluster_of_maximum_affinity(sample, transactions, min_affinity):
    clusters, postings = split_round_robin(sample)
    labels = predict_labels(AffinityModel(postings, min_affinity), transactions)
    for sale, label in zip(map(convert_to_sale, transactions), labels, strict=True):
        affinities = [round(compute_affinity(sale, cluster), 10) if cluster and sale else 0 for cluster in clusters]
        has_cluster = max(affinities) > 0 and max(affinities) >= min_affinity
        assert label == (np.argmax(affinities) if has_cluster else -1)


@given(generate_utility_transactions(st.integers(1, 9)), generate_utility_transactions(st.integers(-9, 9)))
def test_lift_model_predicts_the_cluster_of_maximum_likelihood(sample, transactions):
    clusters, postings = split_round_robin(sample)
    labels = predict_labels(LiftModel.from_postings(postings, 7, CLUSTER_COUNT), transactions)
    for sale, label in zip(map(convert_to_sale, transactions), labels, strict=True):
        scores = compute_lift_scores(clusters, sale)
        if max(scores) == 0:
            assert label == -1
        else:
            assert label >= 0
            assert scores[label] == pytest.approx(max(scores), rel=1e-5)
