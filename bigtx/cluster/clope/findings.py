"""CLOPE's part of a result's summary. Field names are JSON keys, except those declared `inline`."""

from dataclasses import dataclass

from bigtx.cluster.cleansing import CleansingFindings
from bigtx.cluster.validation import StructureTestResult
from bigtx.results.description import Description, format_count, plot_trials
from bigtx.results.summary import Findings, Summary
from bigtx.utils.serialization import make_inline_field

NAMING_NOTE = "Each is named by what is common in it and rare elsewhere."
TOO_SMALL_NOTE = "The data is too small to tune on or to score, so default settings were used."
SIMILARITY_NOTE = "Transactions are together if they have items in common."
UTILITY_IGNORED_NOTE = "Clusters follow which items were bought, not how many or at what price."


@dataclass(frozen=True)
class RepulsionTrial:
    repulsion: float
    clusters: int
    bits: float  # on the validation items, which select the repulsion, so the best is biased upwards


@dataclass(frozen=True)
class RepulsionSelection:
    repulsion: float
    repulsion_trials: list[RepulsionTrial] | None = None
    trial_share: float | None = None  # the fraction of the data in the trials' sample
    too_small_to_tune: bool | None = None
    structure_test: StructureTestResult | None = make_inline_field(None)


@dataclass(frozen=True)
class CleansingTrial:
    """CLOPE's scores with or without cleansing."""

    seconds: float
    clusters: int
    profit_on_raw_data: float
    profit_on_cleansed_data: float
    held_out_bits: float | None = None
    labelled: int | None = None
    purity: float | None = None
    adjusted_rand_index: float | None = None
    f_measure: float | None = None

    def format_sentence(self, name: str) -> str:
        bits = "" if self.held_out_bits is None else f", {self.held_out_bits:.2f} held-out bits"
        return (
            f"CLOPE {name.replace('_', ' ')}: {self.seconds:.2f} s, {format_count(self.clusters, 'cluster')}, profit "
            f"{self.profit_on_raw_data:.4g} on the raw data and "
            f"{self.profit_on_cleansed_data:.4g} on the cleansed{bits}."
        )


@dataclass(frozen=True)
class ClopeFindings(Findings):
    profit: float
    clope_clusters: int
    repulsion_selection: RepulsionSelection = make_inline_field()
    cleansing: CleansingFindings | None = None
    cleansing_comparison: dict[str, CleansingTrial] | None = None
    clope_share: float | None = None  # the fraction of the data, if CLOPE clustered only a sample

    def describe(self, summary: Summary, directory: str) -> Description:
        selection = self.repulsion_selection
        description = selection.structure_test.describe() if selection.structure_test else Description()
        if selection.too_small_to_tune:
            description += Description(verdict="Too small to tell", is_warning=True, caveats=[TOO_SMALL_NOTE])
        description += Description([SIMILARITY_NOTE if summary.totals.total_utility is None else UTILITY_IGNORED_NOTE])
        if self.cleansing:
            description += self.cleansing.describe(summary.fingerprint.options["min_count"])

        trials = selection.repulsion_trials or []
        sentence = f"CLOPE at repulsion {selection.repulsion:g}"
        if trials:
            sentence += f", the best of {len(trials)} tried,"
        sentence += f" made {format_count(self.clope_clusters, 'cluster')}, with a profit of {self.profit:.5g}"
        if self.clope_share:
            sentence += f", on a sample of {self.clope_share:.2%}"
        comparison = [trial.format_sentence(name) for name, trial in (self.cleansing_comparison or {}).items()]
        points = [(trial.repulsion, round(trial.bits, 4)) for trial in trials]
        note = "How well CLOPE alone predicts hidden items."
        charts = plot_trials("Quality against repulsion", note, points, selection.repulsion, "repulsion", "bits")
        return description + Description(
            details=[f"{sentence}.", *comparison], detail_charts=charts, naming=NAMING_NOTE
        )
