import numpy as np
import pandas as pd
import pytest

import bigtx
from tests.cluster.mixture.helpers import read_ordered_assignments

pytestmark = pytest.mark.kernels


def generate_noisy_baskets(count, group_count, seed):
    """Return short baskets, most of whose items come from a random group, and their true groups."""
    rng = np.random.default_rng(seed)
    groups = rng.integers(0, group_count, count)
    lengths = rng.integers(3, 12, count)
    item_groups = [
        np.where(rng.random(length) < 0.36, group, rng.integers(0, group_count, length))
        for group, length in zip(groups, lengths, strict=True)
    ]
    return [[f"{group}-{rng.integers(0, 30)}" for group in basket] for basket in item_groups], groups


def test_confidence_matches_accuracy(tmp_path):
    baskets, groups = generate_noisy_baskets(12_000, 10, seed=0)
    bigtx.run(baskets, tmp_path / "out", clusters=10)
    assigned = read_ordered_assignments(tmp_path / "out").assign(group=groups)
    majority_groups = assigned.groupby("cluster").group.agg(lambda values: values.mode()[0])
    is_correct = assigned.cluster.map(majority_groups) == assigned.group
    deciles = pd.qcut(assigned.confidence, 10)
    assert 0.65 < is_correct.mean() < 0.85
    assert (is_correct.groupby(deciles).mean() - assigned.confidence.groupby(deciles).mean()).abs().mean() < 0.05
