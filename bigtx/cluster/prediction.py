"""Applies a saved model: to a store or a numeric table on the workers, or to data in memory with `Predictor`."""

import json
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from bigtx.cluster.base import Method, Model, Prediction, TransactionBatch, get_method
from bigtx.cluster.validation import compute_log_lifts
from bigtx.errors import InputError, redact_urls
from bigtx.execution.columns import StoredColumn, concatenate_named_columns, write_columns
from bigtx.execution.context import Context
from bigtx.execution.executor import Future
from bigtx.io.frames import convert_to_frame, is_empty_batch
from bigtx.io.lookup_tables import PriceTable, read_exclusions, read_prices
from bigtx.io.schema import CellKind, InputSchema
from bigtx.results.directory import SUMMARY, open_result
from bigtx.results.migration import upgrade_summary
from bigtx.results.model import SETTINGS, Postings, SavedModel
from bigtx.store.in_memory import read_numbers, read_transactions
from bigtx.store.matrix import Matrix, MatrixPartition
from bigtx.store.store import Store, get_entries
from bigtx.store.vocabulary import Vocabulary
from bigtx.utils import filesystem
from bigtx.utils.arrays import (
    TEXT,
    filter_entries,
    flatten_lists,
    pack_keys,
    sum_positive_values,
    to_numpy,
)
from bigtx.utils.hashing import StringLookup, draw_uniform
from bigtx.utils.jit import Array, uint64


def open_model(directory: str) -> tuple[type[Method[Any, Any]], SavedModel]:
    """Return the method that made the result in `directory`, and its saved model."""
    name = open_result(directory).get("method")
    if not name or not filesystem.is_file(f"{directory}/{SETTINGS}"):
        raise InputError(
            f"{redact_urls(directory)} holds no model. Give a result of run, clope, consolidate, utility or attractors."
        )
    return get_method(name), SavedModel(directory)


def load_input_schema(saved: SavedModel, cells: CellKind) -> InputSchema:
    """Return the schema for new data, which is that of the training data.

    Excluded items are unknown to the model anyway, so the exclusion file is needed only for a transaction's utility.
    """
    schema = replace(saved.read_schema().remove_period(), cell_kind=cells)
    if cells == "utilities":
        return schema
    return replace(schema, options=replace(schema.options, exclude_from=None))


def label_store(
    context: Context, store: Store, known_items: Future[Vocabulary], model: Future[Model[TransactionBatch]]
) -> dict[str, StoredColumn]:
    """Return the columns of the assignments. The values of `known_items` are the model's item indices."""
    futures = context.executor.map(
        _label_partition,
        store.partitions,
        store=store,
        known_items=known_items,
        model=model,
        work_directory=context.scratch_directory,
    )
    return concatenate_named_columns(context.executor.gather(futures, "Assigning"))


def _label_partition(
    partition: int, store: Store, known_items: Vocabulary, model: Model[TransactionBatch], work_directory: str
) -> dict[str, StoredColumn]:
    offsets, codes, utilities = store.read_entries(partition)
    _, known_codes, is_known = known_items.remap_entries(offsets, codes)
    batch = _build_batch(offsets, known_items.values[known_codes], utilities, is_known)
    return write_columns(model.predict(batch), work_directory)


def _build_batch(offsets: Array, items: Array, utilities: Array, is_known: Array) -> TransactionBatch:
    """Keep the entries where `is_known` is true. `items` has the model's item index for only those."""
    known_offsets, known_utilities = filter_entries(offsets, utilities, is_known)
    sales = sum_positive_values(offsets, utilities)
    return TransactionBatch(known_offsets, items.astype(np.int32), known_utilities, sales)


def label_matrix(context: Context, matrix: Matrix, model: Future[Model[Array]]) -> dict[str, StoredColumn]:
    futures = context.executor.map(_label_part, matrix.parts, model=model, work_directory=context.scratch_directory)
    return concatenate_named_columns(context.executor.gather(futures, "Assigning"))


def _label_part(part: MatrixPartition, model: Model[Array], work_directory: str) -> dict[str, StoredColumn]:
    return write_columns(predict_blocks(model, part.read_blocks()), work_directory)


def predict_blocks(model: Model[Array], blocks: list[Array]) -> Prediction:
    """Return the concatenated predictions for `blocks`, each of shape (columns, rows)."""
    predictions = [model.predict(block) for block in blocks]
    return {name: np.concatenate([prediction[name] for prediction in predictions]) for name in predictions[0]}


@dataclass(frozen=True)
class _LoadedModel:
    """A model, and what converts data to its batches."""

    model: Model[Any]
    schema: InputSchema
    item_lookup: StringLookup | None  # None for a numeric model
    prices: PriceTable | None
    excluded_items: pa.Array | None

    @classmethod
    def load(cls, method: type[Method[Any, Any]], saved: SavedModel) -> Self:
        schema = load_input_schema(saved, method.cells)
        if method.cells != "utilities":
            schema = replace(schema, options=replace(schema.options, prices=None))
        item_lookup = (
            None if method.cells == "numbers" else StringLookup.from_dictionary(saved.read_item_column("item"))
        )
        prices = read_prices(schema.options) if schema.options.prices else None
        excluded_items = read_exclusions(schema.options)
        return cls(method.load(saved), schema, item_lookup, prices, excluded_items)

    def read_batch(self, data: Any) -> tuple[Any, pa.ChunkedArray | None]:
        """Convert `data` as the training data was converted. Return the batch, and its ids if it has any."""
        if isinstance(data, Iterator):
            data = list(data)
        if is_empty_batch(data):
            return self._create_empty_batch(data)
        frame = convert_to_frame(data, self.schema.cell_kind, self.schema.get_expected_shape(), self.schema.options)
        schema = self.schema.apply_frame_shape(frame.shape, later=True)
        if not len(frame.table):  # the length of an Arrow stream is known only after the conversion
            return self._create_empty_batch(frame.table)
        if self.item_lookup is None:
            return read_numbers(frame.table, schema), None
        (table, dictionary, *_), has_ids = read_transactions(frame.table, schema, self.prices, self.excluded_items)
        offsets, codes = get_entries(table)
        items = self.item_lookup.find_rows(dictionary["item"])[codes]
        if "utilities" in table.column_names:
            utilities = to_numpy(flatten_lists(table["utilities"])[1])
        else:
            utilities = np.ones(len(codes), np.int64)
        is_known = items >= 0
        return _build_batch(offsets, items[is_known], utilities, is_known), table["id"] if has_ids else None

    def _create_empty_batch(self, data: Any) -> tuple[Any, pa.ChunkedArray | None]:
        if self.item_lookup is None:
            return np.empty((len(self.schema.columns or ()), 0)), None
        has_ids = self.schema.inferred.keys and hasattr(data, "columns")  # only a frame has the id columns
        no_values = np.empty(0, np.int64)
        batch = _build_batch(np.zeros(1, np.int64), no_values, no_values, np.empty(0, bool))
        return batch, pa.chunked_array([], TEXT) if has_ids else None


class Predictor:
    """Labels data in memory, without an executor. It is thread-safe, and decodes the model on first use.

    It copies the model's files into memory, so it outlives the result directory, and it pickles as those files.
    """

    def __init__(self, saved: SavedModel) -> None:
        self.saved = saved if saved.contents else saved.load_into_memory()
        self._loaded_model: _LoadedModel | None = None
        self._lock = threading.Lock()

    @classmethod
    def from_result(cls, directory: str) -> Self:
        _, saved = open_model(directory)
        return cls(saved)

    def __reduce__(self) -> tuple[Any, ...]:
        return Predictor, (self.saved,)

    @property
    def method(self) -> type[Method[Any, Any]]:
        return get_method(upgrade_summary(json.loads(self.saved.read_bytes(SUMMARY)))["method"])

    def predict(self, data: Any) -> Prediction:
        """Return the columns of the assignments: in row order, or sorted by id if rows share an id."""
        loaded = self._load_model()
        batch, ids = loaded.read_batch(data)
        prediction = loaded.model.predict(batch)
        return prediction if ids is None else {"id": ids} | prediction

    def predict_proba(self, data: Any, cluster_count: int) -> Array:
        loaded = self._load_model()
        batch, _ = loaded.read_batch(data)
        return loaded.model.predict_proba(batch, cluster_count)

    def score(self, data: Any) -> float:
        """Return the held-out bits of `data` under a model of item counts.

        One item is held out of each transaction that has at least two, and the others decide its cluster. The score is
        the mean log2 lift of the held-out items in those clusters, at the best smoothing strength.
        """
        loaded = self._load_model()
        batch, _ = loaded.read_batch(data)
        lengths = np.diff(batch.offsets)
        rows = np.flatnonzero(lengths > 1)
        if not len(rows):
            return 0.0
        held_out_entries = batch.offsets[rows] + (draw_uniform(rows.astype(uint64), 0) * lengths[rows]).astype(int)
        is_observed = np.ones(len(batch.items), bool)
        is_observed[held_out_entries] = False
        offsets, items = filter_entries(batch.offsets, batch.items, is_observed)
        observed_batch = TransactionBatch(offsets, items, batch.utilities[is_observed], batch.sales)
        clusters = loaded.model.predict(observed_batch)["cluster"][rows]

        held_out_items = batch.items[held_out_entries]
        postings = self.saved.read_postings()
        item_counts = to_numpy(self.saved.read_item_column("count"))
        counts_in_cluster = _look_up_weights(postings, held_out_items, clusters)
        cluster_totals = np.append(np.bincount(postings.clusters, postings.weights), 0)  # the last is for cluster -1
        scaled_counts = counts_in_cluster * item_counts.sum() / item_counts[held_out_items]
        return float(compute_log_lifts(scaled_counts, cluster_totals[clusters]).mean(axis=1).max())

    def _load_model(self) -> _LoadedModel:
        with self._lock:
            if self._loaded_model is None:
                self._loaded_model = _LoadedModel.load(self.method, self.saved)
            return self._loaded_model


def _look_up_weights(postings: Postings, items: Array, clusters: Array) -> Array:
    """Return the weight of each pair of `items` and `clusters`, or 0 where `postings` has none."""
    posting_keys = pack_keys(postings.items, postings.clusters)
    keys = pack_keys(items, clusters)  # -1 for cluster -1
    indices = np.searchsorted(posting_keys, keys)
    is_found = np.append(posting_keys, -2)[indices] == keys  # the sentinel matches no key
    return np.where(is_found, np.append(postings.weights, 0)[indices], 0)
