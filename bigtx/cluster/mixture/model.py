"""The mixture of multinomials: build it from item-by-cluster counts, and rank its clusters for transactions."""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from bigtx.cluster.mixture import parameters
from bigtx.cluster.mixture._kernels import NO_CLUSTER, ItemClusterCounts
from bigtx.cluster.mixture._scoring_kernels import (
    DENSE_ROW,
    FIRST_POSTING,
    FLOAT_ONE_BITS,
    FULL_SCAN_MAX_CLUSTERS,
    ITEM_COUNT,
    LOG_TABLE_SHIFT,
    LOWEST_SCORE,
    MAX_SCANNED_POSTINGS,
    NOT_FOUND,
    LookupTables,
    MixtureModel,
    Workspace,
    fill_dense_tables,
    fill_member_counts,
    fill_ranking,
)
from bigtx.utils.arrays import make_read_only
from bigtx.utils.jit import Array


@dataclass(frozen=True)
class DirichletPrior:
    """Item i gets the pseudo-weight `strength * (count_i + ½) ** (1 - flattening) / normalizer` in every cluster."""

    strength: float  # in units of weight
    flattening: float
    normalizer: float
    entry_count: int  # the sum of the item counts, at least 1


class Ranking(NamedTuple):
    clusters: Array  # int32 (transactions, ranks): the best first, padded with NO_CLUSTER
    scores: Array  # float32 (transactions, ranks): log-likelihood ratios against the background


def compute_prior_normalizer(item_counts: Array, flattening: float) -> float:
    distinct_counts, multiplicities = np.unique_counts(item_counts)
    return math.fsum(multiplicities * (distinct_counts + 0.5) ** (1 - flattening))


def compute_min_score(cluster_count: int, correct_for_chance: bool = True) -> float:
    """Return the score that a transaction must exceed to get a cluster."""
    cluster_count = max(cluster_count, 1)
    background_score = parameters.MIXING_PROPORTION_WEIGHT * math.log(parameters.BACKGROUND_SHARE * cluster_count)
    if not correct_for_chance:
        return background_score
    return max(background_score, math.log(cluster_count / parameters.CHANCE_MATCH_CLUSTER_COUNT))


def build_model(
    counts: ItemClusterCounts,
    cluster_weights: Array,
    item_counts: Array,
    prior: DirichletPrior,
    intercepts: Array | float = 0,
) -> MixtureModel:
    """Build the model from the `counts` of all items. `cluster_weights` also include the postings that were dropped."""
    cluster_weights = cluster_weights.astype(float)
    dense_items = _select_dense_items(counts.lengths, len(cluster_weights))
    item_table = np.full((len(counts.lengths) + 1, 3), NOT_FOUND, np.int32)
    item_table[0, FIRST_POSTING] = 0
    np.cumsum(counts.lengths, out=item_table[1:, FIRST_POSTING])
    item_table[:-1, ITEM_COUNT] = item_counts
    item_table[dense_items, DENSE_ROW] = np.arange(len(dense_items))
    average_weight = cluster_weights.sum() / max(1, np.count_nonzero(cluster_weights))
    model = MixtureModel(
        item_table=item_table,
        clusters=counts.clusters,
        weights=counts.weights,
        member_counts=counts.member_counts,
        dense_tables=np.zeros((2, len(dense_items), len(cluster_weights)), np.float32),
        cluster_weights=cluster_weights,
        log_prior_shares=np.log(prior.strength / (cluster_weights + prior.strength)).astype(np.float32),
        intercepts=np.where(cluster_weights > 0, intercepts, LOWEST_SCORE).astype(np.float32),
        prior_scale=prior.strength / prior.normalizer,
        prior_strength=prior.strength,
        prior_flattening=prior.flattening,
        background_weight=float(average_weight / prior.entry_count),
        background_log_prior_share=math.log(prior.strength / (average_weight + prior.strength)),
    )
    fill_dense_tables(_to_read_only(model), _build_lookup_tables(prior.flattening), dense_items, model.dense_tables)
    return model


def rank_clusters(
    model: MixtureModel,
    offsets: Array,
    items: Array,
    rank_count: int,
    *,
    excluded_slots: Array | None = None,
    row_mask: Array | None = None,
    assign_all: bool = False,
) -> Ranking:
    """Return the `rank_count` best clusters of each transaction, or of those that `row_mask` selects.

    For leave-one-out, `excluded_slots` has the responsibilities with which the transactions were counted into `model`.
    With `assign_all`, a transaction that shares no item with any cluster is ranked too.
    """
    row_count = len(offsets) - 1
    cluster_count = len(model.cluster_weights)
    if excluded_slots is None:
        excluded_slots = np.empty((row_count, 0, 2), np.int32)
    if row_mask is None:
        row_mask = np.ones(row_count, bool)
    ranking = Ranking(
        clusters=np.full((row_count, rank_count), NO_CLUSTER, np.int32),
        scores=np.full((row_count, rank_count), LOWEST_SCORE, np.float32),
    )
    workspace = Workspace(
        sums=np.zeros(cluster_count, np.float32),
        candidates=np.empty(cluster_count + 1, np.int32),
        inverse_priors=np.empty(np.diff(offsets).max(initial=0), np.float32),
    )
    fill_ranking(
        _to_read_only(model),
        _build_lookup_tables(model.prior_flattening),
        workspace,
        make_read_only(offsets),
        make_read_only(items),
        make_read_only(excluded_slots),
        make_read_only(row_mask),
        assign_all,
        *ranking,
    )
    return ranking


def get_member_counts(model: MixtureModel, items: Array, clusters: Array) -> Array:
    """Return, for each pair of `items` and `clusters`, how many members of the cluster have the item."""
    member_counts = np.empty(len(items), np.int64)
    fill_member_counts(_to_read_only(model), items.astype(np.int32), clusters.astype(np.int32), member_counts)
    return member_counts


def _select_dense_items(posting_counts: Array, cluster_count: int) -> Array:
    """Return the items that get a dense row, those with the longest posting lists first."""
    if cluster_count <= FULL_SCAN_MAX_CLUSTERS:
        max_sparse_length = cluster_count // parameters.DENSE_ROW_CLUSTER_RATIO
    else:
        max_sparse_length = MAX_SCANNED_POSTINGS
    items = np.flatnonzero(posting_counts > max_sparse_length)
    max_rows = parameters.MAX_DENSE_CELLS // max(cluster_count, 1)
    return items[np.argsort(-posting_counts[items], kind="stable")[:max_rows]]


@cache
def _build_lookup_tables(flattening: float) -> LookupTables:
    intervals = np.arange(2**30 >> LOG_TABLE_SHIFT, dtype=np.uint32)
    midpoints = FLOAT_ONE_BITS + ((intervals * 2 + 1) << (LOG_TABLE_SHIFT - 1))
    logarithms = np.log(midpoints.view(np.float32).astype(float)).astype(np.float32)
    return LookupTables(logarithms, (np.arange(2**12) + 0.5) ** (flattening - 1))


def _to_read_only(model: MixtureModel) -> MixtureModel:
    """Give every model the same numba type, so that each kernel is compiled once."""
    return MixtureModel._make(make_read_only(field) if isinstance(field, np.ndarray) else field for field in model)
