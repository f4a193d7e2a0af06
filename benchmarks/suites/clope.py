"""CLOPE on retail.dat, uncleansed, at r = 2"""

from pathlib import Path

import numpy as np

import bigtx
from benchmarks.datasets import convert_to_csr, format_baskets, read_retail_baskets
from benchmarks.harness import Measurement, format_speedup, measure_call, measure_process
from benchmarks.peers.baselines import run_plain_index_pass
from bigtx.cluster.clope.index import allocate_index
from bigtx.cluster.clope.passes import PassHistory, run_sequential_pass
from bigtx.store.shards import Shard

WEKA_JAR = Path("/usr/share/java/weka.jar")  # Debian's package
REPULSION = 2.0


def run_suite(workspace):
    if WEKA_JAR.exists():
        yield from compare_with_weka(workspace)
    yield compare_with_plain_index(workspace)


def format_sparse_arff(baskets):
    attributes = "".join(f"@attribute i{item} {{0,1}}\n" for item in range(max(map(max, baskets)) + 1))
    instances = "".join("{" + ",".join(f"{item} 1" for item in basket) + "}\n" for basket in baskets)
    return f"@relation retail\n{attributes}@data\n{instances}"


def compare_with_weka(workspace):
    baskets = read_retail_baskets(workspace.data_directory, 10_000)
    arff_file = workspace.ensure_input("weka.arff", lambda path: path.write_text(format_sparse_arff(baskets)))
    text_file = workspace.ensure_input("weka.dat", lambda path: path.write_text(format_baskets(baskets)))
    weka = measure_process("java", "-cp", WEKA_JAR, "weka.clusterers.CLOPE", "-t", arff_file, "-R", REPULSION)
    assert "Clustered Instances" in weka.output
    total = measure_call(lambda: workspace.call_function(bigtx.clope, text_file, repulsion=REPULSION, sequential=True))
    clustering = Measurement(total.output["seconds"]["clope"])
    title = "first 10,000 baskets, sequential, to the end, file to result"
    yield format_speedup(title, total, "Weka (two passes)", weka)
    yield format_speedup("of that, the clustering alone", clustering, "the same", weka)


def compare_with_plain_index(workspace):
    offsets, items = convert_to_csr(read_retail_baskets(workspace.data_directory))
    row_count = len(offsets) - 1
    shard = Shard(np.arange(row_count), np.zeros(row_count, np.uint64), offsets, items)
    index = allocate_index(np.bincount(items), 3 * row_count)
    labels = np.full(row_count, -1, np.int32)
    history = run_sequential_pass(index, shard, labels, PassHistory.create_empty(row_count), REPULSION)
    plain_labels = labels.copy()
    run_plain_index_pass(offsets[:3], items[: offsets[2]], labels[:2].copy(), REPULSION)  # compiles it
    plain = measure_call(lambda: run_plain_index_pass(offsets, items, plain_labels, REPULSION), repeats=1)
    optimized = measure_call(lambda: run_sequential_pass(index, shard, labels, history, REPULSION), repeats=1)
    assert (labels == plain_labels).all()
    return format_speedup("one exact refinement pass, one thread", optimized, "a plain item index", plain)
