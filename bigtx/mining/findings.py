"""The summary and report sections of an itemset result."""

from dataclasses import dataclass

from bigtx.results import extracts
from bigtx.results.description import (
    ColumnKind,
    Description,
    Figure,
    Listing,
    Row,
    build_rows,
    format_count,
    format_number,
)
from bigtx.results.extracts import read_optional_table
from bigtx.results.migration import read_extract
from bigtx.results.summary import Findings, Summary
from bigtx.utils.serialization import make_inline_field

SUPPORT_NOTE = "Support is the number of transactions that hold all of the items."


@dataclass(frozen=True)
class Itemset:
    items: list[str]
    utility: int | float
    support: int
    cluster: int | None = None


@dataclass(frozen=True)
class Rule:
    antecedent: list[str]
    consequent: str
    support: int
    confidence: float
    lift: float


@dataclass(frozen=True)
class RuleFindings:
    min_confidence: float
    rules: int
    top_rules: list[Rule]

    def describe(self, directory: str) -> Description:
        verb = "holds" if self.rules == 1 else "hold"
        percent = format_number(100 * self.min_confidence)
        sentence = f"{format_count(self.rules, 'rule')} {verb} at least {percent}% of the time."
        figure = Figure(f"{self.rules:,}", "rule" if self.rules == 1 else "rules")
        top_rules = read_optional_table(directory, extracts.RULES)
        if not top_rules:
            return Description([sentence], figures=[figure])
        sentence += f" The strongest makes an item {top_rules['lift'][0].as_py():,.1f} times as likely as usual."
        note = (
            f"{SUPPORT_NOTE} Confidence is the share of the transactions with the items before the arrow that also "
            "have the one after it. Lift is how many times that share is the item's share of all transactions."
        )
        rows = [
            Row(
                (row["support"], row["confidence"], row["lift"]),
                [*row["antecedent"], row["consequent"]],
                [*row["antecedent_names"], row["consequent_name"]] if "consequent_name" in row else (),
            )
            for row in top_rules.to_pylist()
        ]
        columns: dict[str, ColumnKind] = {"support": "count", "confidence": "share", "lift": "times"}
        listing = Listing("Rules", note, columns, rows, "rules", self.rules, rules=True)
        return Description([sentence], figures=[figure], listings=[listing])


@dataclass(frozen=True)
class ItemsetFindings(Findings):
    itemsets: int
    itemsets_utility: int | float
    top_itemsets: list[Itemset]
    phi: float | None = None  # in the whole data; without it, itemsets are ranked by support
    phi_scaled: int | float | None = None  # in the data that was mined
    min_support: int | None = None  # a count, in the data that was mined
    rules: RuleFindings | None = make_inline_field(None)

    def describe(self, summary: Summary, directory: str) -> Description:
        figure = Figure(f"{self.itemsets:,}", "itemset" if self.itemsets == 1 else "itemsets")
        description = Description([self._format_thresholds(summary)], figures=[figure])
        if self.top_itemsets:
            has_value = self.phi is not None or summary.totals.total_utility is not None
            description += Description(listings=[self._build_listing(directory, has_value)])
        if not summary.coverage:
            explanation = "Every transaction was counted, and no itemset that meets the thresholds is missing."
            description += Description(verdict="Exact", caveats=[explanation])
        options = summary.fingerprint.options
        if options.get("top") and options.get("max_length") != 1 and self._has_only_single_items():
            description += Description(
                ["The best are all single items. Ask for a minimum length of 2 to rank combinations."]
            )
        return description + (self.rules.describe(directory) if self.rules else Description())

    def _has_only_single_items(self) -> bool:
        return bool(self.top_itemsets) and all(len(itemset.items) == 1 for itemset in self.top_itemsets)

    def _format_thresholds(self, summary: Summary) -> str:
        is_singular = self.itemsets == 1
        conditions = []
        if self.phi is not None and self.phi_scaled is not None:
            scaled = f" ({format_number(self.phi_scaled)} in the sample)" if self.phi_scaled != self.phi else ""
            within = " within a cluster" if summary.coverage else ""
            conditions.append(
                f"{'has' if is_singular else 'have'} a value of at least {format_number(self.phi)}{scaled}{within}"
            )
        if self.min_support:
            percent = 100 * self.min_support / summary.totals.transactions
            count = f"{format_count(self.min_support, 'transaction')} ({format_number(float(f'{percent:.2g}'))}%)"
            conditions.append(f"{'occurs' if is_singular else 'occur'} in at least {count}")
        subject = f"{format_count(self.itemsets, 'itemset')}{_format_lengths(summary)}"
        if summary.fingerprint.options.get("top") and self.itemsets > 1:
            subject = f"The {subject.replace('itemsets', f'{self._superlative} itemsets')}"
        return f"{subject} {' and '.join(conditions)}."

    @property
    def _superlative(self) -> str:
        return "most frequent" if self.phi is None else "most valuable"

    def _build_listing(self, directory: str, has_value: bool) -> Listing:
        table = read_extract(directory, extracts.ITEMSETS)
        columns: dict[str, ColumnKind] = {"value": "value", "support": "count"} if has_value else {"support": "count"}
        rows = build_rows(table, *(["utility", "support"] if has_value else ["support"]))
        note = f"{SUPPORT_NOTE} Value is what the items earn in those transactions." if has_value else SUPPORT_NOTE
        return Listing(f"{self._superlative.capitalize()} itemsets", note, columns, rows, "itemsets", self.itemsets)


def _format_lengths(summary: Summary) -> str:
    """Return the phrase for `min_length` and `max_length`, or nothing without them."""
    min_length = int(summary.fingerprint.options.get("min_length", 1))
    max_length = summary.fingerprint.options.get("max_length")
    if max_length is None:
        return f" of {min_length} or more items" if min_length > 1 else ""
    return f" of {f'{min_length} to ' if min_length < max_length else ''}{format_count(max_length, 'item')}"
