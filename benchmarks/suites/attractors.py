"""k-Attractors"""

import sys
from itertools import product

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment
from sklearn.cluster import KMeans
from sklearn.datasets import make_blobs
from sklearn.metrics.cluster import contingency_matrix
from sklearn.preprocessing import minmax_scale

import bigtx
from benchmarks.datasets import get_blob_file
from benchmarks.harness import format_single_value, format_speedup, measure_process, warm_page_cache

CLASS_COUNTS = {"iris": 3, "wisconsin": 2, "vehicle": 4, "haberman": 2}
KMEANS_SCRIPT = """
import sys, pandas, sklearn.cluster, sklearn.preprocessing
rows = sklearn.preprocessing.minmax_scale(pandas.read_parquet(sys.argv[1]).to_numpy())
print(len(set(sklearn.cluster.KMeans(8, random_state=0).fit(rows).labels_[:9999])))
"""


def run_suite(workspace):
    yield from compare_f_measures(workspace)
    yield check_automatic_count()
    yield from measure_large_tables(workspace)


def compute_f_measure(classes, labels):
    """Return F weighted by class size, under the best one-to-one matching, as bigtx's summary defines it."""
    counts = contingency_matrix(classes, labels)
    class_sizes = counts.sum(axis=1, keepdims=True)
    weighted_scores = 2 * counts / (class_sizes + counts.sum(axis=0)) * class_sizes / counts.sum()
    return weighted_scores[linear_sum_assignment(weighted_scores, maximize=True)].sum()


def compare_f_measures(workspace):
    score_pairs = []
    for name, class_count in CLASS_COUNTS.items():
        frame = pd.read_csv(workspace.data_directory / f"{name}.csv", header=None, na_values="?")
        if name == "wisconsin":
            frame = frame.iloc[:, 1:]  # its first column is an id
        score = bigtx.KAttractors(clusters=class_count, label=frame.shape[1]).fit(frame).summary_["f_measure"]
        features, classes = frame.iloc[:, :-1], frame.iloc[:, -1]
        points = minmax_scale(features.fillna(features.mean()))
        kmeans_labels = [KMeans(class_count, random_state=seed).fit_predict(points) for seed in range(10)]
        kmeans_score = np.mean([compute_f_measure(classes, labels) for labels in kmeans_labels])
        score_pairs.append((score, kmeans_score))
        yield f"F on {name}, k given", f"{score:.3f}", f"KMeans {kmeans_score:.3f}", ""
    mean_score, mean_kmeans_score = np.mean(score_pairs, axis=0)
    yield "mean F", f"{mean_score:.4f}", f"KMeans {mean_kmeans_score:.4f}", ""


def check_automatic_count():
    is_exact = []
    for blob_count, column_count, trial in product(range(3, 11), (5, 10, 20), range(3)):
        seed = blob_count + 20 * column_count + 999 * trial
        points, _ = make_blobs(2000, column_count, centers=blob_count, random_state=seed)
        is_exact.append(bigtx.KAttractors().fit(points).n_clusters_ == blob_count)
    return format_single_value("automatic k on blobs", f"{sum(is_exact)} of {len(is_exact)} exact")


def measure_large_tables(workspace):
    file = get_blob_file(workspace, 5)
    attractors = workspace.run_command("attractors", file, "--clusters", 8, repeats=3, cached_files=[file])
    kmeans = measure_process(
        sys.executable, "-c", KMEANS_SCRIPT, file, repeats=3, setup=lambda: warm_page_cache([file])
    )
    assert attractors.output["clusters"] == int(kmeans.output)
    yield format_speedup("5 million rows of 10 columns, k given", attractors, "KMeans, which writes nothing,", kmeans)
    large = workspace.run_command("attractors", get_blob_file(workspace, 50), "--workers", 2, "--memory-limit", "1GB")
    assert large.output["clusters"] == 8
    yield format_single_value("50 million rows, 2 workers of 1 GB", large)
