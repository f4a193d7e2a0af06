"""The saved mixture model, and how it labels new transactions."""

import math
from dataclasses import dataclass
from typing import Self, override

import numpy as np

from bigtx.cluster.base import Model, Prediction, TransactionBatch
from bigtx.cluster.mixture import parameters
from bigtx.cluster.mixture._kernels import NO_CLUSTER, OTHER_CLUSTERS, ItemClusterCounts
from bigtx.cluster.mixture._scoring_kernels import MixtureModel
from bigtx.cluster.mixture.calibration import Calibration, MixingProportions, build_assignment_columns
from bigtx.cluster.mixture.model import (
    DirichletPrior,
    Ranking,
    build_model,
    compute_min_score,
    compute_prior_normalizer,
    rank_clusters,
)
from bigtx.results.directory import CLUSTERS
from bigtx.results.migration import upgrade_mixture_postings
from bigtx.results.model import POSTINGS, ItemSettings, SavedModel
from bigtx.utils.arrays import to_numpy
from bigtx.utils.jit import Array
from bigtx.utils.serialization import make_inline_field

# For `cluster` and each `level_N`, the number that users see by cluster index. A last entry maps NO_CLUSTER to itself.
type PublicNumbers = dict[str, Array]


@dataclass(frozen=True, kw_only=True)
class MixtureSettings:
    """The field names are keys of model.json."""

    smoothing: float  # the prior's strength
    next_cluster: int  # the first number that no earlier result has used
    items: ItemSettings = make_inline_field()
    flattening: float
    always: bool  # whether every transaction with a known item gets a cluster
    totals: list[float]  # the weight of each cluster, in order of number
    calibration: Calibration
    next_groups: list[int]  # like `next_cluster`, for each level
    scores_include_sizes: bool | None = None  # with a log mixing proportion, and no correction for chance


@dataclass(frozen=True)
class MixturePredictor(Model[TransactionBatch]):
    """Assigns a transaction to the cluster under which its items have the highest likelihood."""

    model: MixtureModel
    item_counts: Array
    proportions: MixingProportions
    min_score: float  # that a transaction must exceed to get a cluster
    public_numbers: PublicNumbers
    settings: MixtureSettings

    @classmethod
    def load(cls, saved: SavedModel) -> Self:
        settings = saved.read_settings(MixtureSettings)
        cluster_table, postings = saved.read_table(CLUSTERS), upgrade_mixture_postings(saved.read_table(POSTINGS))
        item_counts = to_numpy(saved.read_item_column("count"), np.int32)
        sizes = to_numpy(cluster_table["size"])
        clusters = np.searchsorted(to_numpy(cluster_table["cluster"]), to_numpy(postings["cluster"])).astype(np.int32)
        member_counts = to_numpy(postings["weight"], np.int32)
        intercepts: Array | float = 0
        if settings.scores_include_sizes:
            intercepts = parameters.MIXING_PROPORTION_WEIGHT * np.log(sizes * len(sizes) / settings.items.transactions)
        lengths = np.bincount(to_numpy(postings["item"]), minlength=len(item_counts))
        counts = ItemClusterCounts(lengths, clusters, to_numpy(postings["mass"]), member_counts)
        normalizer = compute_prior_normalizer(item_counts, settings.flattening)
        prior = DirichletPrior(settings.smoothing, settings.flattening, normalizer, max(1, int(item_counts.sum())))
        min_score = compute_min_score(len(sizes), correct_for_chance=not settings.scores_include_sizes)
        return cls(
            model=build_model(counts, np.array(settings.totals), item_counts, prior, intercepts),
            item_counts=item_counts,
            proportions=MixingProportions.from_sizes(sizes, None if settings.always else settings.items.transactions),
            min_score=-math.inf if settings.always else min_score,
            public_numbers={
                name: np.append(to_numpy(cluster_table[name]), NO_CLUSTER).astype(np.int32)
                for name in ("cluster", *select_level_columns(cluster_table.column_names))
            },
            settings=settings,
        )

    @override
    def predict(self, batch: TransactionBatch) -> Prediction:
        ranking = self._rank_clusters(batch, parameters.POSTERIOR_CLUSTER_COUNT)
        posteriors = self._compute_posteriors(ranking, batch)
        columns = build_assignment_columns(self._select_labels(ranking), ranking, posteriors)
        return apply_public_numbers(columns, self.public_numbers)

    @override
    def predict_proba(self, batch: TransactionBatch, cluster_count: int) -> Array:
        ranking = self._rank_clusters(batch, parameters.POSTERIOR_CLUSTER_COUNT)
        posteriors = self._compute_posteriors(ranking, batch)[:, :OTHER_CLUSTERS]
        probabilities = np.zeros((len(ranking.clusters), cluster_count + 1), np.float32)  # the last is NO_CLUSTER
        np.put_along_axis(probabilities, self.public_numbers["cluster"][ranking.clusters], posteriors, axis=1)
        return probabilities[:, :-1]

    def predict_indices(self, batch: TransactionBatch) -> Array:
        """Return each transaction's cluster as its row in clusters.parquet, or NO_CLUSTER."""
        return self._select_labels(self._rank_clusters(batch, 1))

    def _rank_clusters(self, batch: TransactionBatch, rank_count: int) -> Ranking:
        return rank_clusters(self.model, batch.offsets, batch.items, rank_count, assign_all=self.settings.always)

    def _select_labels(self, ranking: Ranking) -> Array:
        return np.where(ranking.scores[:, 0] > self.min_score, ranking.clusters[:, 0], NO_CLUSTER)

    def _compute_posteriors(self, ranking: Ranking, batch: TransactionBatch) -> Array:
        return self.settings.calibration.compute_posteriors(ranking, np.diff(batch.offsets), self.proportions)


def select_level_columns(column_names: list[str]) -> list[str]:
    return [name for name in column_names if name.startswith("level_")]


def apply_public_numbers(columns: Prediction, public_numbers: PublicNumbers) -> Prediction:
    """Replace cluster indices with their numbers, and add a column for each level."""
    numbered_columns = {name: mapping[columns["cluster"]] for name, mapping in public_numbers.items()}
    return columns | numbered_columns | {"second_cluster": public_numbers["cluster"][columns["second_cluster"]]}
