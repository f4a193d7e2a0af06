"""Finds a log's topics as an analyst would without bigtx: python -m benchmarks.peers.topics LOG_DIR

DuckDB makes the pairs of user and query. scikit-learn reduces their TF-IDF vectors to 100 dimensions, and runs mini-
batch k-means, with the true number of topics. Prints the total time and the adjusted Rand index, as JSON.
"""

import json
import sys
import time

import duckdb
import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.cluster import MiniBatchKMeans
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.metrics import adjusted_rand_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer


def main(log_directory):
    truth = pd.read_parquet(f"{log_directory}/truth.parquet")
    topic_count = int(truth.topic.nunique())
    start_time = time.perf_counter()
    duckdb.sql(f"""CREATE TABLE pairs AS SELECT DISTINCT AnonID, hash(Query) AS query
        FROM read_csv('{log_directory}/*.tsv', delim='\t', quote='', header=true, null_padding=true)""")
    pairs = duckdb.sql("FROM pairs WHERE query IN (SELECT query FROM pairs GROUP BY query HAVING count(*) > 1)").df()
    rows = np.searchsorted(truth.AnonID, pairs.AnonID)
    columns, queries = pd.factorize(pairs["query"])
    matrix = sparse.csr_matrix((np.ones(len(pairs), np.float32), (rows, columns)), (len(truth), len(queries)))
    pipeline = make_pipeline(
        TfidfTransformer(),
        TruncatedSVD(100, random_state=0),
        Normalizer(),
        MiniBatchKMeans(topic_count, batch_size=8192, random_state=0),
    )
    labels = pipeline.fit_predict(matrix)
    seconds = time.perf_counter() - start_time
    rand_index = adjusted_rand_score(truth.topic, labels)
    print(json.dumps({"seconds": seconds, "topic_count": topic_count, "adjusted_rand_index": rand_index}))


if __name__ == "__main__":
    main(sys.argv[1])
