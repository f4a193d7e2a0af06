"""The interface that every method implements: `Method` to fit, save and load, and `Model` to predict.

A subclass of `Method` with a `name` registers itself, wherever it is defined. The report, the terminal summary,
`assign`, `bigtx.load` and the estimators then work with its results.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from bigtx.errors import InputError
from bigtx.execution.columns import StoredColumn
from bigtx.execution.context import Context
from bigtx.execution.executor import Future
from bigtx.io.schema import CellKind
from bigtx.results.clusters import ClusterTables
from bigtx.results.model import ModelItems, SavedModel
from bigtx.results.summary import Findings, Summary
from bigtx.store.store import Dataset
from bigtx.utils.jit import Array
from bigtx.utils.serialization import Json, from_json

type Prediction = dict[str, Array]  # `cluster`, and any other columns of the assignments


class TransactionBatch(NamedTuple):
    """Transactions in CSR form, restricted to the items of a model."""

    offsets: Array  # int64 (rows + 1,)
    items: Array  # int32 (entries,), the model's item indices
    utilities: Array  # int64 (entries,)
    sales: Array  # int64 (rows,), the sum of each row's positive utilities, including those of unknown items


class Model[Batch](ABC):
    """A fitted model in memory. `Batch` is a `TransactionBatch`, or a float64 array of shape (columns, rows)."""

    @abstractmethod
    def predict(self, batch: Batch) -> Prediction:
        """Label `batch`. This must be thread-safe."""

    def predict_proba(self, batch: Batch, cluster_count: int) -> Array:
        """Return float32 membership probabilities of shape (rows, cluster_count). By default they are one-hot."""
        return np.asarray(self.predict(batch)["cluster"][:, None] == np.arange(cluster_count), np.float32)


@dataclass(frozen=True)
class MethodOutput:
    """What `Method.save` returns, from which the command writes the rest of the result."""

    findings: Findings
    columns: dict[str, StoredColumn] = field(default_factory=dict)  # of the assignments, `cluster` first
    settings: object = None  # a dataclass for model.json, if there is a model
    left_out: Mapping[str, int] = field(default_factory=dict)
    cluster_tables: Future[ClusterTables] | None = None  # required with `columns`
    scored_column: str = "cluster"  # the column to compare with the ground-truth labels
    items: ModelItems | None = None  # if given, the result also gets `items/` and examples
    has_utility_columns: bool = False  # whether `cluster_tables` already has `utility` and `utility_share`
    finalize_columns: Callable[[Prediction], Prediction] = (
        dict  # applied to each partition's columns before they are written
    )


class Method[D: Dataset, Options](ABC):
    """An instance is a completed fit whose data is still on the workers."""

    name: ClassVar[str]
    findings: ClassVar[type[Findings]]  # the method's part of the summary
    cells: ClassVar[CellKind] = "items"  # with "numbers", `D` is a numeric table rather than a store

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" in vars(cls):
            _METHODS[cls.name] = cls

    @classmethod
    @abstractmethod
    def fit(cls, context: Context, data: D, options: Options) -> Self: ...

    @abstractmethod
    def save(self, context: Context) -> MethodOutput:
        """Write the model and the method's own tables to `context.result_directory`."""

    @classmethod
    def load(cls, saved: SavedModel) -> Model[Any]:
        raise InputError(f"A result of {cls.name} holds no model. Give a result that has clusters.")


_METHODS: dict[str, type[Method[Any, Any]]] = {}
_BUILTIN_METHOD_MODULES = {
    "attractors": "bigtx.cluster.attractors.method",
    "clope": "bigtx.cluster.clope.method",
    "consolidation": "bigtx.cluster.mixture.method",
    "itemsets": "bigtx.mining.method",
    "utility": "bigtx.cluster.utility.method",
}


def get_method(name: str) -> type[Method[Any, Any]]:
    """Return the registered method `name`. A built-in one is imported on first use."""
    if name in _BUILTIN_METHOD_MODULES:
        import_module(_BUILTIN_METHOD_MODULES[name])
    if name not in _METHODS:
        raise InputError(f"The result was made by the method {name!r}. Import the module that defines it first.")
    return _METHODS[name]


def parse_summary(document: Json) -> Summary:
    """Convert the content of summary.json, with findings of the type that its method declares."""
    findings_type = get_method(document["method"]).findings if document.get("method") else Findings
    return from_json(Summary, document, findings=from_json(findings_type, document))
