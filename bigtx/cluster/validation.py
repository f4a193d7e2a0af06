"""Validation without labels: samples, the held-out score and the permutation test.

The held-out score hides one item of some transactions. An item scores the log2 lift, in bits, of its probability under
its transaction's cluster over its probability under the overall item counts. The permutation test repeats a fit on a
swap-randomized sample, which has the same transaction lengths and item counts but no cluster structure.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from bigtx.execution.executor import Executor, Future, SerialExecutor
from bigtx.results.description import Description
from bigtx.store.shards import Shard, ShardedData, concatenate_shards
from bigtx.utils.arrays import expand_row_indices
from bigtx.utils.hashing import draw_uniform
from bigtx.utils.jit import Array

HELD_OUT_ROW_SALT = 1001
HELD_OUT_ITEM_SALT = 1002
TEST_SET_SALT = 1003
SAMPLE_SALT = 1004

SAMPLE_FRACTION = 1 / 12  # a fixed sample size would lose sparse topics as the data grows
MIN_SAMPLE_ENTRIES = 200_000  # enough to distinguish scores
MAX_SAMPLE_ENTRIES = 20_000_000  # the most that one task can hold

MIN_HELD_OUT_ITEMS = 60  # with fewer, the score is only noise
MAX_HELD_OUT_ITEMS = 30_000  # more would hardly reduce the noise
TEST_FRACTION = 1 / 3  # of the held-out items; a score on the items that selected the model would be biased upwards
TIE_STANDARD_ERRORS = 0.5  # two scores within this distance count as equal
SMOOTHING_STRENGTHS = 2.0 ** np.arange(20)  # pseudo-counts of the overall distribution; each score uses its best

PERMUTATION_TEST_ENTRIES = 300_000  # can be fixed, since permuted data has no sparse topics to lose
SWAP_ROUNDS = 6  # swaps proposed for each entry, so that few stay in their transaction
# A score is significant above `ratio * null score + SIGNIFICANCE_STANDARD_ERRORS * error + SIGNIFICANCE_MARGIN_BITS`.
SAME_SIZE_RATIO = 1.25  # if both fits had the same amount of data
LARGER_DATA_RATIO = 2  # if the real fit had more
SIGNIFICANCE_STANDARD_ERRORS = 3
SIGNIFICANCE_MARGIN_BITS = 0.005
CLEAR_STRUCTURE_BITS = 0.15  # above the null score, a lift of about 10%; less can be significant but is of little use
STRUCTURE_WORDING = {
    "weak": ("Weak structure", "The data has only weak structure, so take its clusters as tendencies. "),
    "clear": ("Clear structure", "The data has clear structure, which shuffled data lacks. "),
}


# Samples


@dataclass(frozen=True)
class Sample:
    """A sample that fits in one task. Its items are renumbered from 0, and index the three arrays."""

    shard: Shard
    is_usable: Array  # whether cleansing keeps the item
    item_columns: Array  # the table column of the item; all 0 unless the data is a table
    original_items: Array  # the item's number in the full data

    def __sizeof__(self) -> int:
        return self.shard.__sizeof__()

    def to_data(self) -> ShardedData:
        return ShardedData.from_shard(self.shard, len(self.is_usable))

    def to_cleansed_data(self) -> ShardedData:
        """Return the transactions with only their usable items."""
        return ShardedData.from_shard(self.shard.filter_items(self.is_usable), len(self.is_usable))


def compute_sample_fraction(data: ShardedData) -> float:
    entry_count = np.clip(data.entry_count * SAMPLE_FRACTION, MIN_SAMPLE_ENTRIES, MAX_SAMPLE_ENTRIES)
    return float(min(1, entry_count / max(1, data.entry_count)))


def draw_sample(
    executor: Executor, data: ShardedData, is_usable: Future[Array], item_columns: Future[Array], fraction: float
) -> Future[Sample]:
    """Sample `fraction` of the transactions by the hash of their keys."""
    shards = executor.map(Shard.select_hash_range, data.shards, hash_range=(0, fraction), salt=SAMPLE_SALT)
    return executor.submit(_build_sample, shards, data.item_counts, is_usable, item_columns)


def _build_sample(shards: list[Shard], item_counts: Array, is_usable: Array, item_columns: Array) -> Sample:
    """Concatenate `shards`. Drop the items that occur once in the sample, unless the full data has such items too."""
    shard = concatenate_shards(shards).sort_by_key()
    is_kept = np.bincount(shard.items, minlength=len(item_counts)) >= item_counts.min(initial=2)
    return Sample(shard.renumber_items(is_kept), is_usable[is_kept], item_columns[is_kept], np.flatnonzero(is_kept))


# The held-out score


class HeldOutSet(NamedTuple):
    """Transactions that have one item hidden, in key order."""

    observed: Shard  # their remaining items
    hidden_items: Array

    @property
    def is_test(self) -> Array:
        """For each transaction, whether it is in the test set rather than the validation set."""
        return draw_uniform(self.observed.keys, TEST_SET_SALT) < TEST_FRACTION


@dataclass(frozen=True)
class HeldOutScore:
    cluster_count: int
    validation_bits: Array  # of each hidden item that is used for model selection
    test_bits: Array  # of each hidden item that is reserved for the reported score

    @property
    def all_bits(self) -> Array:
        return np.concatenate([self.validation_bits, self.test_bits])


def split_data(executor: Executor, data: ShardedData) -> tuple[ShardedData, Future[HeldOutSet]] | None:
    """Hide one item of some transactions. Return the training data and the held-out set, or None if that is too small.

    The fraction of transactions grows with their mean length, since a long one is less affected by a missing item.
    """
    eligible_count = max(1, sum(executor.gather(executor.map(_count_eligible_rows, data.shards))))
    fraction = min(np.clip(0.05 * data.entry_count / eligible_count, 0.2, 0.6), MAX_HELD_OUT_ITEMS / eligible_count)
    parts = executor.map(_extract_held_out_set, data.shards, fraction=fraction)
    held_out_set = executor.submit(_concatenate_held_out_sets, parts)
    if not executor.submit(_is_large_enough, held_out_set).result():
        return None
    item_counts = executor.submit(_subtract_hidden_items, data.item_counts, held_out_set)
    shards = executor.map(_remove_hidden_items, data.shards, fraction=fraction)
    return replace(data, shards=shards, item_counts=item_counts), held_out_set


def split_sample(sample: Sample) -> tuple[Sample, HeldOutSet] | None:
    """Apply `split_data` to a sample, within the calling task."""
    split = split_data(SerialExecutor(), sample.to_data())
    if split is None:
        return None
    training_data, held_out_set = split
    return replace(sample, shard=training_data.shards[0].result()), held_out_set.result()


def _count_eligible_rows(shard: Shard) -> int:
    return int(np.count_nonzero(shard.lengths > 1))


def _select_hidden_entries(shard: Shard, fraction: float) -> tuple[Array, Array]:
    """Return the rows that hide an item, and the index of that item in `shard.items`."""
    rows = np.flatnonzero((shard.lengths > 1) & (draw_uniform(shard.keys, HELD_OUT_ROW_SALT) < fraction))
    positions = (draw_uniform(shard.keys[rows], HELD_OUT_ITEM_SALT) * shard.lengths[rows]).astype(np.int64)
    return rows, shard.offsets[rows] + positions


def _remove_hidden_items(shard: Shard, fraction: float) -> Shard:
    rows, entries = _select_hidden_entries(shard, fraction)
    offsets = shard.offsets - np.searchsorted(rows, np.arange(len(shard.offsets)))
    return replace(shard, offsets=offsets, items=np.delete(shard.items, entries))


def _extract_held_out_set(shard: Shard, fraction: float) -> HeldOutSet:
    rows, entries = _select_hidden_entries(shard, fraction)
    return HeldOutSet(_remove_hidden_items(shard.take_rows(rows), fraction), shard.items[entries])


def _concatenate_held_out_sets(parts: list[HeldOutSet]) -> HeldOutSet:
    observed = concatenate_shards([part.observed for part in parts])
    hidden_items = np.concatenate([part.hidden_items for part in parts])
    order = np.argsort(observed.keys, kind="stable")
    return HeldOutSet(observed.take_rows(order), hidden_items[order])


def _is_large_enough(held_out_set: HeldOutSet) -> bool:
    size = len(held_out_set.hidden_items)
    return size >= MIN_HELD_OUT_ITEMS and 0 < int(held_out_set.is_test.sum()) < size


def _subtract_hidden_items(item_counts: Array, held_out_set: HeldOutSet) -> Array:
    return item_counts - np.bincount(held_out_set.hidden_items, minlength=len(item_counts))


def compute_held_out_bits(
    held_out_set: HeldOutSet,
    labels: Array,
    item_counts: Array,
    cluster_entry_counts: Array,
    count_pairs: Callable[[Array, Array], Array],
) -> tuple[Array, Array]:
    """Score a hard clustering of the training data. Return the bits of the validation items and of the test items.

    `labels` has the cluster of every training transaction, or -1. `count_pairs(items, clusters)` returns the count of
    `items[i]` in `clusters[i]`. The smoothing strength is selected on the validation items.
    """
    observed, hidden_items = held_out_set
    entry_rows = expand_row_indices(observed.offsets)
    clusters = labels[observed.rows]
    smoothed_total = int(item_counts.sum()) + len(item_counts) / 2
    # A hidden item differs from the observed items of its transaction, so both distributions exclude those.
    observed_counts = np.bincount(entry_rows, count_pairs(observed.items, clusters[entry_rows]))
    remaining_counts = np.append(cluster_entry_counts, 0)[clusters] - observed_counts
    remaining_probabilities = 1 - np.bincount(entry_rows, item_counts[observed.items] + 0.5) / smoothed_total
    hidden_probabilities = (item_counts[hidden_items] + 0.5) / smoothed_total
    bits = compute_log_lifts(
        count_pairs(hidden_items, clusters) / hidden_probabilities, remaining_counts / remaining_probabilities
    )
    is_test = held_out_set.is_test
    best_bits = bits[np.argmax(bits @ ~is_test)]
    return best_bits[~is_test], best_bits[is_test]


def compute_log_lifts(scaled_counts: Array, entry_counts: Array) -> Array:
    """Return log2 lifts, with a row for each of `SMOOTHING_STRENGTHS` and a column for each item.

    `scaled_counts` is each item's count in its cluster divided by its overall probability, and `entry_counts` is that
    cluster's total count.
    """
    strengths = SMOOTHING_STRENGTHS[:, None]
    return np.asarray(np.log2((scaled_counts + strengths) / (entry_counts + strengths)))


def compute_standard_error(values: Array) -> float:
    return float(values.std() / len(values) ** 0.5)


def is_significantly_worse(score: HeldOutScore, other: HeldOutScore, standard_errors: float) -> bool:
    """Return whether `score` is more than `standard_errors` below `other`, in a paired test on the validation items."""
    differences = other.validation_bits - score.validation_bits
    return bool(differences.mean() > standard_errors * compute_standard_error(differences))


def select_best_score(scores: Sequence[HeldOutScore]) -> int:
    """Return the index of the score with the fewest clusters among those within `TIE_STANDARD_ERRORS` of the best."""
    best = max(scores, key=lambda score: score.validation_bits.mean())
    ties = [index for index, score in enumerate(scores) if not is_significantly_worse(score, best, TIE_STANDARD_ERRORS)]
    return min(ties, key=lambda index: (scores[index].cluster_count, -scores[index].validation_bits.mean()))


# The permutation test

type SampleScorer = Callable[[Sample], Array | None]  # fits a sample; returns held-out bits, or None if it is too small


@dataclass(frozen=True)
class StructureTestResult:
    """The held-out score and the outcome of the permutation test. The field names are keys of the summary."""

    held_out_bits: float
    held_out_error: float
    shuffled_bits: float | None = None
    structure_found: bool | None = None
    structure: Literal["none", "weak", "clear"] | None = None

    def describe(self) -> Description:
        null_clause = "" if self.shuffled_bits is None else f"; shuffled data scores {self.shuffled_bits:z.2f}"
        details = [f"Held-out items gain {self.held_out_bits:z.2f} ± {self.held_out_error:.2f} bits{null_clause}."]
        if self.structure_found is False:
            sentence = "No structure was found: clusters of shuffled data do as well. Do not read meaning into these."
            return Description(details=details, verdict="No structure", is_warning=True, caveats=[sentence])
        headline, sentence = STRUCTURE_WORDING.get(self.structure or "", ("", ""))
        decimals = 2 if self.held_out_bits < 3 else 0
        lift = f"{2**self.held_out_bits:.{decimals}f}"
        sentence += f"Knowing a transaction's cluster makes one of its items, if hidden, {lift} times as likely."
        return Description(details=details, verdict=headline, is_warning=self.structure == "weak", caveats=[sentence])


class PermutationTest:
    """Compares a held-out score with the null score, which `score_sample` reaches on a permuted `sample`.

    The constructor submits the null fit, so that it runs concurrently with the real one.
    """

    def __init__(self, executor: Executor, sample: Future[Sample], score_sample: SampleScorer, seed: int) -> None:
        self._executor = executor
        self._sample = sample
        self._score_sample = score_sample
        self._null_bits = executor.submit(_score_permuted_sample, sample, score_sample, seed)

    def evaluate_structure(
        self, test_bits: Array, observed_bits: Array, is_same_size: bool, is_table: bool
    ) -> StructureTestResult:
        """Report the mean of `test_bits`, and test `observed_bits` against the null score.

        `observed_bits` come from a fit like `score_sample`'s: on the sample if `is_same_size`, and else on more data.
        """
        mean_bits = float(test_bits.mean())
        standard_error = compute_standard_error(test_bits)
        null_bits = self._null_bits.result()
        if null_bits is None:
            return StructureTestResult(mean_bits, standard_error)
        structure: Literal["none", "weak", "clear"]
        if not self._has_structure(observed_bits, null_bits, is_same_size, is_table):
            structure = "none"
        elif observed_bits.mean() - max(0, null_bits.mean()) >= CLEAR_STRUCTURE_BITS:
            structure = "clear"
        else:
            structure = "weak"
        return StructureTestResult(mean_bits, standard_error, float(null_bits.mean()), structure != "none", structure)

    def _has_structure(self, observed_bits: Array, null_bits: Array, is_same_size: bool, is_table: bool) -> bool:
        if is_same_size:
            return _is_significant(observed_bits, null_bits, SAME_SIZE_RATIO)
        # The null score of a table grows with its size, so only a fit of the same size is comparable.
        if not is_table and _is_significant(observed_bits, null_bits, LARGER_DATA_RATIO):
            return True
        sample_bits = self._executor.submit(self._score_sample, self._sample).result()
        return sample_bits is not None and _is_significant(sample_bits, null_bits, SAME_SIZE_RATIO)


def _is_significant(observed_bits: Array, null_bits: Array, ratio: float) -> bool:
    standard_error = (compute_standard_error(observed_bits) ** 2 + compute_standard_error(null_bits) ** 2) ** 0.5
    excess_bits = observed_bits.mean() - ratio * max(0, null_bits.mean())
    return bool(excess_bits > SIGNIFICANCE_STANDARD_ERRORS * standard_error + SIGNIFICANCE_MARGIN_BITS)


def _score_permuted_sample(sample: Sample, score_sample: SampleScorer, seed: int) -> Array | None:
    return score_sample(permute_sample(sample, seed))


def permute_sample(sample: Sample, seed: int) -> Sample:
    """Swap items of the same column between transactions, preserving every transaction length and item count."""
    rng = np.random.default_rng(seed)
    columns = sample.item_columns
    items = sample.shard.items.astype(np.int64)
    row_bases = expand_row_indices(sample.shard.offsets) * len(
        columns
    )  # `row_bases + items` identifies a (row, item) pair
    for _ in range(SWAP_ROUNDS):
        order = rng.permutation(len(items))
        if columns.any():
            order = order[np.argsort(columns[items[order]], kind="stable")]
        left, right = order[: len(order) // 2 * 2].reshape(-1, 2).T
        proposed_pairs = np.concatenate([row_bases[left] + items[right], row_bases[right] + items[left]])
        # A swap must not repeat an item within a transaction, alone or together with another swap.
        is_duplicate = _mark_duplicates(np.concatenate([proposed_pairs, row_bases + items]))[: len(proposed_pairs)]
        is_allowed = ~is_duplicate.reshape(2, -1).any(axis=0) & (columns[items[left]] == columns[items[right]])
        left, right = left[is_allowed], right[is_allowed]
        items[left], items[right] = items[right], items[left]
    sorted_items = (np.sort(row_bases + items) - row_bases).astype(np.int32)
    return replace(sample, shard=replace(sample.shard, items=sorted_items))


def _mark_duplicates(values: Array) -> Array:
    """Return a mask of the elements whose value occurs more than once."""
    order = np.argsort(values)
    ties = np.flatnonzero(np.diff(values[order]) == 0)
    is_duplicate = np.zeros(len(values), bool)
    is_duplicate[order[ties]] = True
    is_duplicate[order[ties + 1]] = True
    return is_duplicate
