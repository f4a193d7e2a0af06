"""Default `run` against the best of six k-means pipelines, scored on items that neither has seen"""

from functools import partial
from statistics import geometric_mean

from sklearn.cluster import KMeans
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.preprocessing import normalize

from benchmarks.harness import measure_call
from benchmarks.peers.held_out import DATASET_READERS, HeldOutSplit

COLUMNS = ("Data", "Clusters", "Bits", "k-means bits", "Ratio", "Time", "Six k-means fits", "Speed")


def run_suite(workspace):
    ratios = []
    for name, read_pairs in DATASET_READERS.items():
        split = HeldOutSplit(read_pairs(workspace.data_directory))
        training_file = workspace.clear_directory("train").with_suffix(".csv")
        split.write_training_pairs(training_file)
        run = workspace.run_command("run", training_file, "--id", "id", "--item", "item")
        bits = split.score_labels(workspace.read_labels().to_numpy())
        kmeans_fits = [
            measure_call(partial(fit_kmeans, split.training_matrix, cluster_count, use_svd), repeats=1)
            for use_svd in (False, True)
            for cluster_count in (20, 100, 400)
        ]
        kmeans_bits = max(split.score_labels(fit.output) for fit in kmeans_fits)
        kmeans_seconds = sum(fit.seconds for fit in kmeans_fits)
        ratios.append(bits / kmeans_bits)
        scores = f"{bits:.3f}", f"{kmeans_bits:.3f}", f"{ratios[-1]:.2f}"
        times = f"{run.seconds:.1f} s", f"{kmeans_seconds:.1f} s", f"{kmeans_seconds / run.seconds:.1f}×"
        yield name, f"{run.output['clusters']:,}", *scores, *times
    yield "geometric mean", "", "", "", f"{geometric_mean(ratios):.2f}", "", "", ""


def fit_kmeans(matrix, cluster_count, use_svd):
    """Return the labels of k-means on TF-IDF vectors, or on 100 dimensions of them."""
    vectors = TfidfTransformer().fit_transform(matrix)
    if use_svd:
        vectors = normalize(TruncatedSVD(100, random_state=0).fit_transform(vectors))
    return KMeans(cluster_count, n_init=1, max_iter=50, random_state=0).fit_predict(vectors)
