"""Turns scores into posterior probabilities by temperature scaling, which is fitted on the validation set."""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, Self

import numpy as np

from bigtx.cluster.mixture import parameters
from bigtx.cluster.mixture._kernels import OTHER_CLUSTERS, compute_agreement, fill_posteriors
from bigtx.cluster.mixture._scoring_kernels import MixtureModel
from bigtx.cluster.mixture.model import Ranking, rank_clusters
from bigtx.store.shards import Shard
from bigtx.utils.arrays import expand_row_indices
from bigtx.utils.jit import Array


class MixingProportions(NamedTuple):
    """The shares of the transactions, which sum to 1."""

    clusters: Array  # float64 (clusters,)
    background: float

    @classmethod
    def from_sizes(cls, sizes: Array, transaction_count: int | None) -> Self:
        """Without `transaction_count`, the background is empty."""
        total = max(1, transaction_count or int(sizes.sum()))
        return cls(sizes / total, float(1 - sizes.sum() / total))


@dataclass(frozen=True)
class Calibration:
    """Scores are divided by `heat * length ** power`. The field names are keys of model.json."""

    heat: float = 1.0  # the temperature
    power: float = 0.0

    def compute_posteriors(self, ranking: Ranking, lengths: Array, proportions: MixingProportions) -> Array:
        """Return float32 (transactions, ranks + 2): each ranked cluster, all other clusters, and the background."""
        posteriors = np.empty((len(lengths), ranking.clusters.shape[1] + 2), np.float32)
        temperatures = self.heat * np.maximum(lengths, 1.0) ** self.power
        fill_posteriors(*ranking, temperatures, *proportions, posteriors)
        return posteriors


def fit_calibration(transactions: Shard, model: MixtureModel, proportions: MixingProportions) -> Calibration:
    """Split held-out `transactions` in half, and search the grid for the calibration at which the halves agree best.

    The halves are independent evidence of the same cluster. Overconfident posteriors lose whenever they disagree.
    """
    transactions = transactions.take_rows(np.arange(min(len(transactions), parameters.MAX_CALIBRATION_TRANSACTIONS)))
    positions = np.arange(len(transactions.items)) - transactions.offsets[expand_row_indices(transactions.offsets)]
    first_half, second_half = (
        transactions.filter_entries(positions % 2 == 1),
        transactions.filter_entries(positions % 2 == 0),
    )
    first_ranking, second_ranking = (
        rank_clusters(model, half.offsets, half.items, parameters.POSTERIOR_CLUSTER_COUNT)
        for half in (first_half, second_half)
    )

    def score_calibration(calibration: Calibration) -> float:
        return compute_agreement(
            first_ranking.clusters,
            calibration.compute_posteriors(first_ranking, first_half.lengths, proportions),
            second_ranking.clusters,
            calibration.compute_posteriors(second_ranking, second_half.lengths, proportions),
            *proportions,
            parameters.AGREEMENT_FLOOR,
        )

    grid = product(parameters.CALIBRATION_LENGTH_EXPONENTS, parameters.CALIBRATION_TEMPERATURES)
    return max((Calibration(float(temperature), exponent) for exponent, temperature in grid), key=score_calibration)


def build_assignment_columns(labels: Array, ranking: Ranking, posteriors: Array) -> dict[str, Array]:
    """Return `cluster`, `confidence` and `second_cluster`. A label need not be the best cluster of `ranking`."""
    confidences = posteriors[:, 0].copy()
    second_clusters = ranking.clusters[:, 1].copy()
    rows = np.flatnonzero(ranking.clusters[:, 0] != labels)
    is_label = ranking.clusters[rows] == labels[rows, None]
    confidences[rows] = np.where(is_label, posteriors[rows, :OTHER_CLUSTERS], 0).sum(axis=1)
    second_clusters[rows] = ranking.clusters[rows, 0]
    return {"cluster": labels, "confidence": confidences, "second_cluster": second_clusters}
