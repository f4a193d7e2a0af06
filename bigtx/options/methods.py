"""Options of the cleansing, clustering and mining methods."""

from decimal import Decimal
from typing import Any

from bigtx.errors import InputError
from bigtx.options.base import (
    OptionalPath,
    Options,
    Parsed,
    format_flag,
    make_auto_parser,
    make_choice_parser,
    make_float_parser,
    option,
    parse_bool,
    parse_fraction,
    parse_non_negative_float,
    parse_non_negative_int,
    parse_path,
    parse_positive_float,
    parse_positive_fraction,
    parse_positive_int,
)

type OptionalDecimal = Parsed[float | str | Decimal | None, str | None]


def _parse_decimal(value: Any) -> str:
    """Parse a positive number into exact decimal text, so that no rounding moves a threshold."""
    parse_positive_float(value)
    return f"{Decimal(str(value).strip()).normalize():f}"


def _parse_support(value: Any) -> str:
    expected = "a share below 1, such as 0.01, or a whole number of transactions"
    try:
        support = _parse_decimal(value)
    except ValueError:
        raise ValueError(expected) from None
    if Decimal(support) >= 1 and not support.isdecimal():
        raise ValueError(expected)
    return support


class SeedOptions(Options):
    """Randomness"""

    seed: int = option(0, parse_non_negative_int, "seed of every random choice", "N")


class MinCountOptions(Options):
    """Cleansing"""

    min_count: int = option(2, parse_positive_int, "drop items that occur in fewer transactions", "N")


class CleanseOptions(MinCountOptions):
    """Cleansing"""

    distribution: str = option(
        "lognormal",
        make_choice_parser("lognormal", "exponential"),
        "lognormal or exponential: the distribution of the item counts",
        "NAME",
    )
    sigmas: float = option(
        5.0, parse_positive_float, "keep counts within this many standard deviations of the mean", "S"
    )


class ClopeOptions(Options):
    """CLOPE"""

    repulsion: float | str = option(
        "auto",
        make_auto_parser(make_float_parser(allow_zero=False, maximum=30)),
        "higher gives more, tighter clusters; auto tries several",
        "R",
    )
    sequential: bool = option(False, parse_bool, "the textbook algorithm, in order of id, in one task")


class CleansedClopeOptions(ClopeOptions, CleanseOptions):
    """Cleansing and CLOPE"""

    cleanse: bool = option(True, parse_bool, "drop the rarest and the most frequent items before CLOPE")
    compare_cleansing: bool = option(
        False, parse_bool, "also run CLOPE without cleansing, and score both on the same data"
    )

    def check_combination(self) -> None:
        if self.compare_cleansing and not self.cleanse:
            raise InputError("`--compare-cleansing` does not go with `--no-cleanse`.")


class ConsolidateOptions(Options):
    """Consolidation"""

    clusters: int | None = option(
        None, parse_positive_int, "exactly this many clusters (default: best held-out score)", "K"
    )
    max_clusters: int | None = option(None, parse_positive_int, "at most this many clusters (default: no limit)", "K")

    def check_combination(self) -> None:
        if self.clusters and self.max_clusters:
            raise InputError("Give --clusters or --max-clusters, not both.")

    def get_target_count(self, best_count: int) -> int:
        """Return the target number of clusters, where `best_count` is the number with the best held-out score."""
        return self.clusters or min(best_count, self.max_clusters or best_count)


class RunOptions(ConsolidateOptions, CleansedClopeOptions):
    """Clustering"""

    consolidate: bool = option(True, parse_bool, "turn CLOPE's clusters into a readable set")
    previous: OptionalPath = option(
        None,
        parse_path,
        "update this result's clusters; of a pattern such as 'topics/*', the last (default: none)",
        "RESULT",
    )

    def check_combination(self) -> None:
        for name in ("previous", *ConsolidateOptions.get_fields()):
            if getattr(self, name) and not self.consolidate:
                raise InputError(f"{format_flag(name)} does not go with `--no-consolidate`.")


class MiningOptions(Options):
    """Itemsets"""

    phi: OptionalDecimal = option(
        None, _parse_decimal, "minimum utility of an itemset, in the whole data (default: none)", "PHI"
    )
    max_length: int | None = option(
        None, parse_positive_int, "maximum number of items in an itemset (default: no limit)", "N"
    )
    max_itemsets: int = option(
        10_000_000, parse_positive_int, "reject a threshold that gives more itemsets than this", "N"
    )


class ItemsetOptions(MiningOptions):
    """Itemsets (give --min-support, --phi or --top)"""

    min_support: OptionalDecimal = option(
        None,
        _parse_support,
        "minimum support of an itemset: a share below 1, else a count of transactions (default: none)",
        "S",
    )
    top: int | None = option(
        None,
        parse_positive_int,
        "the K most valuable itemsets, or without prices the most frequent, with ties (default: none)",
        "K",
    )
    min_length: int = option(
        1, parse_positive_int, "minimum number of items in an itemset; 2 excludes single items", "N"
    )
    min_confidence: float | None = option(
        None, parse_fraction, "also write the rules with at least this confidence, from 0 to 1 (default: no rules)", "C"
    )

    def check_combination(self) -> None:
        if self.phi and self.top:
            raise InputError("Give either --phi, the least value, or --top, how many itemsets you want.")
        if not (self.phi or self.top or self.min_support):
            raise InputError(
                "Say which itemsets you want: --min-support for the frequent ones, such as `--min-support 0.01`, "
                "--phi for those of at least some value, or --top for the best few."
            )
        if self.top and self.top > self.max_itemsets:
            raise InputError(f"--top is above --max-itemsets, which is {self.max_itemsets:,}.")
        if self.max_length and self.min_length > self.max_length:
            raise InputError("--min-length is above --max-length.")
        if self.max_length == 1 and self.min_confidence is not None:
            raise InputError("A rule needs two items, so --min-confidence needs a --max-length of at least 2.")


class UtilityOptions(MiningOptions):
    """Utility clustering"""

    min_affinity: float | str = option(
        "auto",
        make_auto_parser(parse_fraction),
        "use the paper's form, and merge while a pair is at least this similar",
        "A",
    )
    min_utility_ratio: float | str = option(
        "auto",
        make_auto_parser(parse_fraction),
        "use the paper's form, and keep clusters with this share of the best one's value",
        "U",
    )
    clusters: int | None = option(
        None, parse_positive_int, "the number of clusters (default: up to 30, as the data suggests)", "K"
    )
    sample: int | None = option(
        None, parse_positive_int, "fit on this many transactions, and assign the others (default: 2,000 to 50,000)", "N"
    )
    phi_scaling: str = option(
        "sample",
        make_choice_parser("sample", "kept"),
        "scale --phi by the sample's size, or by that of the kept clusters",
        "BY",
    )

    def check_combination(self) -> None:
        if not self.phi and (self.max_length or self.phi_scaling != "sample"):
            raise InputError("--max-length and --phi-scaling apply to the clusters' itemsets, so they need --phi.")

    @property
    def has_thresholds(self) -> bool:
        """Whether a threshold selects the paper's agglomerative algorithm."""
        return (self.min_affinity, self.min_utility_ratio) != ("auto", "auto")


class AttractorOptions(Options):
    """k-Attractors"""

    clusters: int | None = option(None, parse_positive_int, "the number of clusters (default: best separation)", "K")
    support: float = option(0.02, parse_positive_fraction, "share of the rows that makes an itemset frequent", "S")
    hamming_weight: float = option(0.03, parse_non_negative_float, "h: the cost of each column whose bin differs", "H")
    inner_weight: float = option(1.0, parse_non_negative_float, "i: the weight of the squared distance", "I")
    similarity_ratio: float = option(0.8, parse_fraction, "r: drop an attractor that shares more of its items", "R")
    outlier_factor: float = option(
        6.0, parse_positive_float, "d: an outlier scores this many times its cluster's mean", "D"
    )

    def check_combination(self) -> None:
        if not self.hamming_weight and not self.inner_weight:
            raise InputError("--hamming-weight and --inner-weight cannot both be 0.")
