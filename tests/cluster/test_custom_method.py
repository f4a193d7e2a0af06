"""A third-party method gets the report, the terminal summary, `assign` and an estimator."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pytest

import bigtx
from bigtx.cli import main
from bigtx.cluster.base import Method, MethodOutput, Model
from bigtx.commands.fit import fit_method
from bigtx.estimators import Clusterer, EstimatorOptions, declare_parameters
from bigtx.execution.columns import write_column
from bigtx.options.arguments import InputOutputArguments
from bigtx.options.base import Options, make_int_parser, option
from bigtx.options.input import ReadOptions
from bigtx.results import clusters, model
from bigtx.results.description import BarChart, Description
from bigtx.results.summary import Findings
from bigtx.store.store import get_entries
from bigtx.store.vocabulary import select_items_by_count
from bigtx.utils.arrays import TEXT
from bigtx.utils.serialization import make_inline_field
from tests.helpers import read_assignments, run_command, write_baskets

BASKETS = [["a"], ["a", "b", "c"], ["b"], ["a", "b", "c", "d"], ["c", "d"]]


class LengthOptions(Options):
    min_length: int = option(3, make_int_parser(), "the length from which a basket is long")


class LengthArguments(LengthOptions, ReadOptions, InputOutputArguments):
    command = "length"


@dataclass(frozen=True)
class LengthFindings(Findings):
    longest: int

    def describe(self, summary, directory):
        return Description(
            [f"The longest basket has {self.longest} items."], charts=[BarChart("Tallest", "", ["x"], [1])]
        )


@dataclass(frozen=True)
class LengthModel(Model):
    min_length: int
    items: model.ItemSettings = make_inline_field()

    def predict(self, batch):
        return {"cluster": (np.diff(batch.offsets) >= self.min_length).astype(np.int32)}


@dataclass(frozen=True)
class LengthMethod(Method):
    name = "length"
    findings = LengthFindings

    store: object
    lengths: np.ndarray
    min_length: int

    @classmethod
    def fit(cls, context, data, options):
        lengths = [np.diff(get_entries(data.read_partition(partition))[0]) for partition in data.partitions]
        return cls(data, np.concatenate(lengths), options.min_length)

    def save(self, context):
        labels = (self.lengths >= self.min_length).astype(int)
        items = model.write_items(
            context.executor,
            self.store,
            select_items_by_count(context.executor, self.store, 1),
            context.result_directory,
        )
        names = pa.array([["short"], ["long"]], pa.large_list(TEXT))
        tables = context.executor.submit(
            clusters.ClusterTables.from_sizes, np.bincount(labels, minlength=2), {"items": names}
        )
        columns = {"cluster": write_column(labels, context.scratch_directory)}
        return MethodOutput(
            LengthFindings(self.lengths.max()), columns, LengthModel(self.min_length, items), cluster_tables=tables
        )

    @classmethod
    def load(cls, saved):
        return saved.read_settings(LengthModel)


class LengthParameters(EstimatorOptions, LengthOptions):
    pass


class LengthEstimator(Clusterer):
    @declare_parameters(LengthParameters)
    def __init__(self): ...

    def _make_result(self, data, output):
        arguments = LengthArguments(data, output, min_length=self.min_length)
        fit_method(arguments, LengthMethod, arguments)


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    directory = tmp_path_factory.mktemp("length")
    arguments = LengthArguments(write_baskets(directory / "in.dat", BASKETS), directory / "result", layout="basket")
    assert fit_method(arguments, LengthMethod, arguments)["longest"] == 4
    return directory / "result"


def test_report_shows_findings(result):
    page = (result / "report.html").read_text()
    assert "The longest basket has 4 items." in page
    assert "Tallest" in page


def test_terminal_summary_shows_findings(result, capsys, monkeypatch):
    monkeypatch.setattr("bigtx.cli.configure_process", lambda: None)
    main(["info", str(result)])
    assert "The longest basket has 4 items." in capsys.readouterr().out


def test_assign_uses_model(result, tmp_path):
    bigtx.assign(result, write_baskets(tmp_path / "new.dat", ["abc", "ab"]), tmp_path / "new")
    assert read_assignments(tmp_path / "new").cluster.tolist() == [1, 0]


def test_loaded_result_predicts(result):
    assert bigtx.load(result).predict([["a", "b", "d"], ["d"]]).tolist() == [1, 0]


def test_estimator_fits_and_predicts():
    estimator = LengthEstimator(min_length=2).fit(BASKETS)
    assert estimator.labels_.tolist() == [0, 1, 0, 1, 1]
    assert estimator.predict(BASKETS).tolist() == [0, 1, 0, 1, 1]


def test_unregistered_method_is_reported(result):
    assert "Import the module that defines it" in run_command("info", result, status=2).stderr


def test_result_without_model_cannot_predict(tmp_path):
    bigtx.itemsets(BASKETS, tmp_path / "itemsets", top=1)
    with pytest.raises(bigtx.InputError, match="holds no model"):
        bigtx.load(tmp_path / "itemsets").predict(BASKETS)
