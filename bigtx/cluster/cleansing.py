"""Cleansing: drop the items that are too rare or too frequent to distinguish clusters.

A lognormal or exponential distribution is fitted to the item counts. An item is kept if its count is at least
`min_count` and within `sigmas` standard deviations of the mean.
"""

import math
from dataclasses import dataclass

import numpy as np

from bigtx.errors import InputError
from bigtx.execution.executor import Executor
from bigtx.options.methods import CleanseOptions
from bigtx.results.description import Description, Plot, Series, format_count
from bigtx.store.persons import filter_transaction_entries
from bigtx.store.store import Layout, Store, copy_schema, get_entries, replace_items
from bigtx.store.vocabulary import Vocabulary, select_items_by_count
from bigtx.utils.arrays import make_list_array
from bigtx.utils.jit import Array

BOUND_TOLERANCE = 1e-12  # relative; a count that lies exactly on a bound is kept despite rounding
MAX_LOG_BOUND = 700  # `exp` overflows a float64 just above this
HISTOGRAM_BIN_RATIO = 1.25  # between consecutive bin edges, which are thus evenly spaced on a log axis
MAX_CHART_BOUND_RATIO = 3  # a bound above this multiple of the greatest count is omitted from the chart


@dataclass(frozen=True)
class CleansingFindings:
    """The `cleansing` object of a summary. The field names are its JSON keys."""

    distribution: str
    items_fitted: int
    mean: float
    deviation: float
    lower_bound: float
    upper_bound: float
    items_kept: int
    items_too_rare: int
    items_too_frequent: int
    entries_kept: int
    entries_too_rare: int
    entries_too_frequent: int
    histogram: list[dict[str, int]]  # for each bin, the number of `items` with a count between `from` and `to`
    empty_transactions: int | None = None

    def describe(self, min_count: int) -> Description:
        count_range = f"from {math.ceil(max(self.lower_bound, min_count)):,} "
        if self.items_too_frequent:
            count_range += f"to {math.floor(min(self.upper_bound, self.histogram[-1]['to'])):,}"
        else:
            count_range += "upwards"
        sentence = (
            f"Cleansing ({self.distribution}, μ {self.mean:.4g}, σ {self.deviation:.4g}) kept the "
            f"{format_count(self.items_kept, 'item')} with counts {count_range}."
        )
        return Description(details=[sentence], detail_charts=[self._plot_histogram(min_count)])

    def _compute_density(self, counts: Array) -> Array:
        """Evaluate the fitted probability density at `counts`."""
        if self.distribution != "lognormal":
            return np.asarray(np.exp(-counts / self.mean) / self.mean)
        deviation = max(self.deviation, 0.05)  # the fitted deviation is 0 if all counts are equal
        gaussian = np.exp(-(((np.log(counts) - self.mean) / deviation) ** 2) / 2)
        return np.asarray(gaussian / (counts * deviation * math.sqrt(2 * math.pi)))

    def _plot_histogram(self, min_count: int) -> Plot:
        bin_starts, bin_ends, bin_items = (
            np.array([row[key] for row in self.histogram], float) for key in ("from", "to", "items")
        )
        bin_centers = np.sqrt(bin_starts * bin_ends)
        bin_heights = bin_items / (bin_ends - bin_starts + 1)
        y_min = 10.0 ** math.floor(math.log10(bin_heights.min()))
        y_max = 10.0 ** math.ceil(math.log10(bin_heights.max()) + 0.01)
        grid = np.geomspace(1, bin_ends[-1] + 1, 60)
        curve = self._compute_density(grid) * self.items_fitted
        series = [
            Series("counted", np.c_[bin_centers, bin_heights].tolist(), line=False, dot_size=3),
            Series("fitted", np.c_[grid, curve][(curve > y_min) & (curve < y_max)].tolist()),
        ]
        x_max = MAX_CHART_BOUND_RATIO * bin_ends[-1]
        bounds = {"lower cut": max(self.lower_bound, min_count - 0.5, 0.8), "upper cut": self.upper_bound}
        series += [
            Series(name, [(x, y_min), (x, y_max)], is_annotation=True) for name, x in bounds.items() if x <= x_max
        ]
        note = "CLOPE sees the items between the cuts, on log axes."
        if self.upper_bound > x_max:
            note += " The upper cut lies far beyond the data."
        return Plot("Item counts", note, series, "transactions that hold an item", "items per count", logarithmic=True)


@dataclass(frozen=True)
class CleansingFit:
    count_range: tuple[int, int]  # the least and the greatest count of a kept item
    findings: CleansingFindings

    @property
    def left_out(self) -> dict[str, int]:
        return {"items_too_rare": self.findings.items_too_rare, "items_too_frequent": self.findings.items_too_frequent}


def fit_cleansing(executor: Executor, store: Store, options: CleanseOptions) -> CleansingFit:
    """Fit the item counts of `store`. Only a histogram of each dictionary bucket reaches the client."""
    histograms = executor.gather(executor.map(_build_bucket_histogram, store.buckets, store=store))
    counts, inverse = np.unique_inverse(np.concatenate([counts for counts, _ in histograms]))
    frequencies = np.bincount(inverse, np.concatenate([frequencies for _, frequencies in histograms]))
    return fit_histogram(counts, frequencies.astype(int), options)


def _build_bucket_histogram(bucket: int, store: Store) -> tuple[Array, Array]:
    return np.unique_counts(store.read_item_counts(bucket))


def fit_histogram(counts: Array, frequencies: Array, options: CleanseOptions) -> CleansingFit:
    """Fit a histogram in which `frequencies[i]` items have the count `counts[i]`. `counts` is ascending."""
    is_fitted = counts >= options.min_count
    if not is_fitted.any():
        raise InputError(
            f"Cleansing leaves nothing: no item is in {options.min_count} or more transactions. "
            "Check the input options, or lower --min-count."
        )
    is_lognormal = options.distribution == "lognormal"
    values = np.log(counts) if is_lognormal else counts.astype(float)
    mean = float(np.average(values[is_fitted], weights=frequencies[is_fitted]))
    if is_lognormal:
        deviation = float(np.average((values[is_fitted] - mean) ** 2, weights=frequencies[is_fitted]) ** 0.5)
    else:
        deviation = mean

    max_distance = options.sigmas * deviation
    is_kept = is_fitted & (np.abs(values - mean) <= max_distance + BOUND_TOLERANCE * max(1, mean))
    if not is_kept.any():
        raise InputError(
            f"Cleansing leaves nothing: no count is within {options.sigmas:g} σ of the mean. Raise --sigmas."
        )
    bounds = [mean - max_distance, mean + max_distance]
    if is_lognormal:
        bounds = [float(np.exp(min(bound, MAX_LOG_BOUND))) for bound in bounds]

    count_range = (int(counts[is_kept][0]), int(counts[is_kept][-1]))
    is_rare = counts < count_range[0]
    is_frequent = counts > count_range[1]
    entry_counts = frequencies * counts
    findings = CleansingFindings(
        distribution=options.distribution,
        items_fitted=int(frequencies[is_fitted].sum()),
        mean=mean,
        deviation=deviation,
        lower_bound=bounds[0],
        upper_bound=bounds[1],
        items_kept=int(frequencies[is_kept].sum()),
        items_too_rare=int(frequencies[is_rare].sum()),
        items_too_frequent=int(frequencies[is_frequent].sum()),
        entries_kept=int(entry_counts[is_kept].sum()),
        entries_too_rare=int(entry_counts[is_rare].sum()),
        entries_too_frequent=int(entry_counts[is_frequent].sum()),
        histogram=_bin_histogram(counts, frequencies),
    )
    return CleansingFit(count_range, findings)


def _bin_histogram(counts: Array, frequencies: Array) -> list[dict[str, int]]:
    """Aggregate the histogram into geometric bins, and omit the empty ones."""
    exponents = np.arange(np.log(counts[-1] + 1) / np.log(HISTOGRAM_BIN_RATIO) + 2)
    edges = np.unique(np.ceil(HISTOGRAM_BIN_RATIO**exponents)).astype(int)
    totals = np.bincount(np.searchsorted(edges, counts, "right") - 1, frequencies)
    return [
        {"from": int(edges[index]), "to": int(edges[index + 1] - 1), "items": int(totals[index])}
        for index in np.flatnonzero(totals)
    ]


def write_cleansed_store(executor: Executor, store: Store, fit: CleansingFit, directory: str) -> tuple[Store, int]:
    """Write a copy of `store` with only the kept items. Return it and its number of empty transactions.

    Empty transactions are retained, so that every id still gets a row in a result.
    """
    vocabulary = select_items_by_count(executor, store, *fit.count_range)
    layout = Layout(directory, len(store.partitions), len(store.buckets))
    layout.make_directories()
    bucket_sizes = executor.gather(
        executor.map(_write_bucket, store.buckets, vocabulary=vocabulary, store=store, layout=layout)
    )
    partition_totals = executor.gather(
        executor.map(_write_partition, store.partitions, vocabulary=vocabulary, store=store, layout=layout), "Cleansing"
    )
    empty_count, utility = map(sum, zip(*partition_totals, strict=True))
    cleansed_store = Store(
        directory, store.partition_sizes, bucket_sizes, fit.findings.entries_kept, total_utility=utility
    )
    return copy_schema(store, cleansed_store), empty_count


def _write_bucket(bucket: int, vocabulary: Vocabulary, store: Store, layout: Layout) -> int:
    """Write the kept items of one dictionary bucket, and return their number."""
    table = vocabulary.read_bucket(store, bucket)
    layout.write_table("items", bucket, table)
    return len(table)


def _write_partition(partition: int, vocabulary: Vocabulary, store: Store, layout: Layout) -> tuple[int, int]:
    """Write the kept entries of one partition. Return its number of empty transactions and its total utility."""
    table = store.read_partition(partition)
    offsets, items, is_kept = vocabulary.remap_entries(*get_entries(table))
    utility = int(store.get_utilities(table)[is_kept].sum())
    if store.utility_scale is not None or store.has_persons:  # other columns than `items` have a value for each entry
        table = filter_transaction_entries(table, is_kept)
    layout.write_table("transactions", partition, replace_items(table, make_list_array(offsets, items)))
    return int(np.count_nonzero(np.diff(offsets) == 0)), utility
