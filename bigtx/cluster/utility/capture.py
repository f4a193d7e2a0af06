"""Mines each cluster's high-utility itemsets at the scaled threshold φ′, and compares them with the whole data's."""

from dataclasses import replace
from fractions import Fraction
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigtx.cluster.utility.findings import Capture
from bigtx.cluster.utility.model import UtilityMatrix, sum_by_label
from bigtx.cluster.utility.sample import SampleFit
from bigtx.errors import InputError
from bigtx.execution.context import Context
from bigtx.execution.executor import Future, SerialExecutor
from bigtx.mining.distributed import Ranking, TransactionSource, mine_itemsets
from bigtx.mining.efim import (
    UNBOUNDED,
    Itemsets,
    LogBlock,
    MiningCriteria,
    ResultSize,
    SearchLimitError,
    decode_itemsets,
)
from bigtx.mining.findings import ItemsetFindings
from bigtx.mining.method import build_criteria, build_itemset_findings, mine_store
from bigtx.mining.output import FileSummary, encode_item_lists, write_itemsets
from bigtx.options.methods import UtilityOptions
from bigtx.store.store import Store
from bigtx.store.vocabulary import make_vocabulary
from bigtx.utils import filesystem
from bigtx.utils.arrays import combine_chunks, compute_offsets, expand_row_indices, pack_keys
from bigtx.utils.jit import Array


class ClusterItemsets(NamedTuple):
    itemsets: Itemsets
    clusters: Array  # of each itemset


def mine_clusters(
    context: Context,
    store: Store,
    options: UtilityOptions,
    sample_fit: Future[SampleFit],
    label_mapping: Array,
    sample_size: int,
) -> tuple[ItemsetFindings, Capture | None]:
    """Write each cluster's itemsets. The capture is None if `store` is itself a sample, and so lacks the whole data."""
    executor = context.executor
    total_rows = store.source_size or store.transaction_count
    sample_fraction = Fraction(sample_size, total_rows)
    phi = Fraction(options.phi or 0)
    phi_scale = sample_fraction
    if options.phi_scaling == "kept":
        phi_scale = Fraction(executor.submit(_count_clustered_sales, sample_fit).result(), total_rows)
    criteria = build_criteria(options, store, phi_scale)
    directory = filesystem.make_directory(f"{context.result_directory}/itemsets")
    try:
        cluster_itemsets = executor.submit(_mine_sample_clusters, sample_fit, criteria)
        write_future = executor.submit(_write_itemsets, cluster_itemsets, store, criteria, label_mapping, directory)
        findings = build_itemset_findings(
            executor.gather([write_future], "Mining the clusters"), store, context.result_directory
        )
        findings = replace(findings, phi=float(phi), phi_scaled=float(phi * phi_scale))
        if store.source_size:
            return findings, None
        sample_itemsets = executor.submit(_mine_sample, sample_fit, build_criteria(options, store, sample_fraction))
        result = mine_store(context, store, build_criteria(options, store, Fraction(1)))
        data_itemsets = executor.submit(_load_itemsets, result.blocks, result.criteria, result.ranking)
        return findings, executor.submit(_compute_capture, cluster_itemsets, sample_itemsets, data_itemsets).result()
    except SearchLimitError as error:
        raise InputError(
            f"{error.args[0]}, so nothing was written. Leave out --phi to get the clusters, "
            "and mine with the itemsets command, which can narrow the search by support."
        ) from None


def _count_clustered_sales(sample_fit: SampleFit) -> int:
    return int(np.count_nonzero(sample_fit.labels[sample_fit.sample.sum_sales() > 0] >= 0))


def _load_itemsets(blocks: list[LogBlock], criteria: MiningCriteria, ranking: Ranking) -> Itemsets:
    """Read the miner's output, and map its item ranks back to item codes."""
    itemsets = decode_itemsets([block.read_log() for block in blocks], criteria)
    return itemsets._replace(items=ranking.get_codes()[itemsets.items])


def _mine_in_memory(matrix: UtilityMatrix, criteria: MiningCriteria) -> Itemsets:
    codes, items, counts = np.unique(matrix.items, return_inverse=True, return_counts=True)
    source = TransactionSource(
        [lambda: matrix._replace(items=items)], np.array([0, len(codes)]), lambda _: counts, len(items)
    )
    with TemporaryDirectory() as work_directory:
        result = mine_itemsets(SerialExecutor(), source, criteria, UNBOUNDED, work_directory)
        itemsets = _load_itemsets(result.blocks, result.criteria, result.ranking.result())
    return itemsets._replace(items=codes[itemsets.items])


def _mine_sample(sample_fit: SampleFit, criteria: MiningCriteria) -> Itemsets:
    return _mine_in_memory(sample_fit.sample, criteria)


def _mine_sample_clusters(sample_fit: SampleFit, criteria: MiningCriteria) -> ClusterItemsets:
    sample, labels = sample_fit.sample, sample_fit.labels
    cluster_sales = sum_by_label(labels, sample.sum_sales(), labels.max() + 1)[:-1]
    clusters = np.flatnonzero(cluster_sales >= criteria.min_utility)
    parts = [decode_itemsets([], criteria)]  # an empty part, so that there is always one to concatenate
    for cluster in clusters:
        parts.append(_mine_in_memory(sample.take_rows(np.flatnonzero(labels == cluster)), criteria))
        criteria.check_size(
            ResultSize(sum(len(part.utilities) for part in parts), sum(len(part.items) for part in parts))
        )
    itemsets = Itemsets(
        offsets=compute_offsets(np.concatenate([np.diff(part.offsets) for part in parts])),
        items=np.concatenate([part.items for part in parts]),
        utilities=np.concatenate([part.utilities for part in parts]),
        supports=np.concatenate([part.supports for part in parts]),
    )
    return ClusterItemsets(itemsets, np.repeat(clusters, [len(part.utilities) for part in parts[1:]]))


def _write_itemsets(
    cluster_itemsets: ClusterItemsets, store: Store, criteria: MiningCriteria, label_mapping: Array, directory: str
) -> FileSummary:
    itemsets, clusters = cluster_itemsets
    codes, items = np.unique(itemsets.items, return_inverse=True)
    names = combine_chunks(make_vocabulary(codes, store.item_count).read_texts(store))
    itemsets = itemsets._replace(items=items.astype(np.int32))
    url = f"{directory}/part-00000.parquet"
    return write_itemsets(url, itemsets, names, store, criteria, True, cluster=label_mapping[clusters])


def _compute_capture(cluster_itemsets: ClusterItemsets, sample_itemsets: Itemsets, data_itemsets: Itemsets) -> Capture:
    expected = _encode_distinct_itemsets(data_itemsets)
    if not len(expected):
        return Capture(0, None, None, None, None)

    def compute_rates(itemsets: Itemsets) -> tuple[float, float]:
        actual = _encode_distinct_itemsets(itemsets)
        true_positives = pc.sum(pc.is_in(actual, expected), min_count=0).as_py()
        return true_positives / len(expected), (len(actual) - true_positives) / len(expected)

    return Capture(len(expected), *compute_rates(cluster_itemsets.itemsets), *compute_rates(sample_itemsets))


def _encode_distinct_itemsets(itemsets: Itemsets) -> pa.Array:
    """Return each distinct itemset as the bytes of its sorted int32 codes."""
    codes = np.sort(pack_keys(expand_row_indices(itemsets.offsets), itemsets.items)).astype(np.int32)
    return encode_item_lists(itemsets.offsets.astype(np.int64), codes).unique()
