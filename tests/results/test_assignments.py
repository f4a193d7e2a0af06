from collections import defaultdict

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import adjusted_rand_score

from bigtx.results.assignments import build_contingency_table, compute_class_scores, count_classes

pytestmark = pytest.mark.kernels


@given(st.lists(st.tuples(st.integers(-1, 4), st.integers(-1, 4), st.integers(0, 2**55))))
def test_contingency_table_matches_grouping(entries):
    rows, columns, weights = np.array(entries, np.int64).reshape(-1, 3).T
    cells = defaultdict(list)
    for row, column, weight in sorted(entries):
        if row >= 0 and column >= 0:
            cells[row, column].append(weight)

    for arguments, aggregate in [((), len), ((weights,), sum), ((weights, np.maximum), max)]:
        table = build_contingency_table(rows, columns, *arguments)
        assert list(zip(*table, strict=True)) == [(*cell, aggregate(values)) for cell, values in cells.items()]


@given(st.lists(st.tuples(st.integers(-1, 4), st.sampled_from("abc")), min_size=2))
def test_class_scores_match_definitions(pairs):
    labels = np.array([label for label, _ in pairs], np.int32)
    classes = [class_name for _, class_name in pairs]
    parts = [count_classes(labels[rows], pa.array(classes[rows])) for rows in (slice(1), slice(1, None))]
    scores = compute_class_scores(parts)

    labels_with_singletons = np.where(labels < 0, -1 - np.arange(len(pairs)), labels)
    table = pd.crosstab(labels, np.array(classes))
    class_sizes = table.sum().to_numpy()
    cells = table.drop(index=-1, errors="ignore").to_numpy()
    weighted_f = 2 * cells / (cells.sum(axis=1, keepdims=True) + class_sizes) * class_sizes / len(pairs)
    assert scores.adjusted_rand_index == pytest.approx(adjusted_rand_score(classes, labels_with_singletons))
    assert scores.purity == pytest.approx(cells.max(axis=1).sum() / len(pairs))
    assert scores.f_measure == pytest.approx(weighted_f[linear_sum_assignment(weighted_f, maximize=True)].sum())


def test_count_classes_ignores_missing_classes():
    table = count_classes(np.array([0, 0, 0, -1]), pa.chunked_array([["a", ""], [None, "a"]]))
    assert table.to_pydict() == {"cluster": [-1, 0], "class": ["a", "a"], "count": [1, 1]}
