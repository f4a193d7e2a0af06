"""What utility clustering stores in the summary, and its description in reports. Field names are JSON keys."""

from dataclasses import dataclass

from bigtx.mining.findings import ItemsetFindings
from bigtx.results.description import BarChart, Description, Figure, format_count, format_money, format_percent
from bigtx.results.summary import Findings, Shortfall, Summary
from bigtx.utils.serialization import make_inline_field


@dataclass(frozen=True)
class Capture:
    """True and false positives as fractions of `itemsets_in_data`, or None if that is 0."""

    itemsets_in_data: int
    capture: float | None
    inaccurate: float | None
    sample_capture: float | None
    sample_inaccurate: float | None

    def build_description(self) -> Description:
        if not self.itemsets_in_data:
            return Description()
        sentence = (
            f"The clusters capture {self.capture:.0%} of the data's {format_count(self.itemsets_in_data, 'itemset')}, "
            f"and add {self.inaccurate:.0%} that are not in it. The sample, unclustered, "
            f"captures {self.sample_capture:.0%} and adds {self.sample_inaccurate:.0%}."
        )
        labels = ["clusters: found", "sample: found", "clusters: false", "sample: false"]
        rates = [self.capture, self.sample_capture, self.inaccurate, self.sample_inaccurate]
        percentages = [100 * (rate or 0) for rate in rates]
        chart = BarChart("Capture", "In percent of the whole data's itemsets.", labels, percentages)
        return Description(details=[sentence], detail_charts=[chart])


@dataclass(frozen=True)
class UtilityBreakdown:
    """Net utilities. Those of the clusters, the large orders and the other transactions sum to the total."""

    large_orders: int
    clusters_utility: int | float
    large_orders_utility: int | float
    other_utility: int | float
    shared_utility: int | float  # the denominator of shares: the total without its negative parts

    def build_description(self, noun: str) -> Description:
        """`noun` is the report's word for a large transaction."""
        description = self._describe_large_orders(noun) if self.large_orders else Description()
        if self.other_utility > 0:
            sentence = f"Transactions that fit no cluster have a value of {self._format_utility(self.other_utility)}."
            description += Description([sentence])
        deficit = self.shared_utility - self.clusters_utility - self.large_orders_utility - self.other_utility
        if self.shared_utility > 0 and deficit > 1e-9 * self.shared_utility:
            sentence = (
                f"Returns and charges of {format_money(deficit)} have no sales to count against, "
                f"so shares are of the {format_money(self.shared_utility)} before them."
            )
            description += Description(caveats=[sentence])
        return description

    def _format_utility(self, utility: float) -> str:
        if utility > 0:
            return f"{format_money(utility)} ({format_percent(utility / self.shared_utility)} of all)"
        return format_money(utility)

    def _describe_large_orders(self, noun: str) -> Description:
        """Give no utility and no items, because the orders may all be one person's."""
        verb, pronoun = ("stands", "it") if self.large_orders == 1 else ("stand", "them")
        sentence = (
            f"{format_count(self.large_orders, f'very large {noun}')} {verb} apart from the clusters. "
            f"The result's large_orders.parquet lists {pronoun}."
        )
        return Description([sentence])


@dataclass(frozen=True)
class UtilityFindings(Findings):
    min_affinity: float | None  # None unless the clustering was agglomerative
    min_utility_ratio: float
    utility_share: float
    sample_size: int
    split: UtilityBreakdown | None = make_inline_field(None)
    shortfall: Shortfall | None = make_inline_field(None)
    mined: ItemsetFindings | None = make_inline_field(None)
    captured: Capture | None = make_inline_field(None)

    def describe(self, summary: Summary, directory: str) -> Description:
        has_prices = summary.totals.total_utility is not None
        sentences = [
            self._describe_coverage(summary),
            "Transactions are together if they spend their value on the same items.",
        ]
        if not has_prices:
            sentences.append("The input has no prices, so every item has a value of 1.")
        description = Description(
            sentences,
            [self._describe_algorithm()],
            [Figure(format_percent(self.utility_share), "of the value is in clusters")],
            naming="Each is named by the items on which it spends much, and more than other clusters do.",
            item_note="Share is an item's part of the cluster's value. Lift is how many times its usual part that is.",
            rank_by="utility",
            caveats=[
                "Sizes and values are exact. The clusters are not tested against chance, so judge them by their items."
            ],
        )
        if self.split:
            description += self.split.build_description("order" if has_prices else "transaction")
        if self.shortfall:
            description += self.shortfall.describe()
        if self.mined:
            description += self.mined.describe(summary, directory)
        if self.captured:
            description += self.captured.build_description()
        return description

    def _describe_coverage(self, summary: Summary) -> str:
        if summary.coverage and not summary.coverage.clusters:
            return "No cluster was found, because too few transactions spend on the same items."
        amount = f": {format_money(self.split.clusters_utility)}, net of any returns" if self.split else ""
        return f"The clusters carry {format_percent(self.utility_share)} of the value{amount}."

    def _describe_algorithm(self) -> str:
        sample = format_count(self.sample_size, "transaction")
        if self.min_affinity is None:
            return f"The clusters were fitted on {sample}. Each transaction is in the cluster that spends most like it."
        return (
            f"{sample} were merged down to an affinity of {self.min_affinity:.3g}, "
            f"and clusters with at least {self.min_utility_ratio:.3g} of the best one's value were kept."
        )
