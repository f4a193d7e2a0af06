"""A given number of clusters, against the best of k-means on two SVDs and NMF"""

from collections.abc import Callable
from functools import partial
from itertools import combinations
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.decomposition import NMF, TruncatedSVD
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.metrics import adjusted_rand_score
from sklearn.preprocessing import normalize

import bigtx
from benchmarks.peers.held_out import DATASET_READERS, HeldOutSplit

COLUMNS = ("Data", "Clusters", "Score", "bigtx", "Best peer", "Ratio", "Agreement between runs")


class Case(NamedTuple):
    name: str
    ids: np.ndarray  # of each pair, numbered from 0
    items: np.ndarray
    cluster_count: int
    score_labels: Callable[[np.ndarray], float]


def run_suite(workspace):
    for metric, load_cases in {"held-out bits": load_basket_cases, "adjusted Rand index": load_text_cases}.items():
        ratios = []
        for case in load_cases(workspace.data_directory):
            labelings = [fit_bigtx(workspace, case, seed) for seed in range(3)]
            agreement = np.mean([adjusted_rand_score(*pair) for pair in combinations(labelings, 2)])
            score = np.mean([case.score_labels(labels) for labels in labelings])
            peer_score = max(map(case.score_labels, fit_peers(case)))
            ratios.append(score / peer_score)
            scores = f"{score:.3f}", f"{peer_score:.3f}", f"{ratios[-1]:.2f}", f"{agreement:.2f}"
            yield case.name, str(case.cluster_count), metric, *scores
        yield "geometric mean", "", metric, "", "", f"{geometric_mean(ratios):.2f}", ""


def load_basket_cases(data_directory):
    for name, read_pairs in DATASET_READERS.items():
        if name == "retail":  # the peers score about 0 on it
            continue
        split = HeldOutSplit(read_pairs(data_directory))
        for cluster_count in (10, 30):
            yield Case(name, split.ids, split.items, cluster_count, split.score_labels)


def load_text_cases(data_directory):
    for path in sorted((data_directory / "texts").glob("*.tsv")):
        table = pd.read_csv(path, sep="\t", keep_default_na=False, quoting=3).sample(frac=1, random_state=0)
        table = table[table.text.str.strip() != ""].reset_index()
        words = table.text.str.split().explode().reset_index().drop_duplicates()
        word_codes, _ = pd.factorize(words.text)
        score_labels = partial(adjusted_rand_score, table.label)
        yield Case(path.stem, words["index"].to_numpy(), word_codes, table.label.nunique(), score_labels)


def fit_bigtx(workspace, case, seed):
    """Return the labels in id order. Ids and items get `seed` as a prefix, so their hashes vary with it too."""
    prefix = f"{seed}:"
    frame = prefix + pd.DataFrame({"id": case.ids, "item": case.items}).astype(str)
    workspace.call_function(bigtx.run, frame, id="id", item="item", clusters=case.cluster_count, seed=seed)
    assignments = pd.read_parquet(workspace.output_directory / "assignments")
    return assignments.cluster.to_numpy()[np.argsort(assignments.id.str.removeprefix(prefix).astype(int))]


def fit_peers(case):
    """Yield the labels of NMF, and of k-means on two SVDs."""
    vectors = TfidfTransformer().fit_transform(sparse.csr_matrix((np.ones(len(case.ids)), (case.ids, case.items))))
    nmf = NMF(case.cluster_count, init="nndsvd", max_iter=100, tol=1e-3, random_state=0)
    yield nmf.fit_transform(vectors).argmax(axis=1)
    for dimension_count in (case.cluster_count, 100):
        reduced_vectors = TruncatedSVD(dimension_count, random_state=0).fit_transform(vectors)
        yield KMeans(case.cluster_count, n_init=3, random_state=0).fit_predict(normalize(reduced_vectors))
