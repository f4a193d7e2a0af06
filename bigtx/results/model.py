"""The `model/` directory of a result: settings as JSON, and items and postings as Parquet.

An item's index in the model is its row number across the files of `model/items`.
"""

import json
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from bigtx.execution.executor import Executor, Future
from bigtx.io.schema import InputSchema
from bigtx.results.assignments import build_contingency_table
from bigtx.results.directory import CLUSTERS, SUMMARY
from bigtx.results.migration import upgrade_settings
from bigtx.store.store import Store
from bigtx.store.vocabulary import Vocabulary, select_vocabulary
from bigtx.utils import filesystem
from bigtx.utils.arrays import combine_chunks, to_numpy
from bigtx.utils.hashing import StringLookup, assign_buckets, hash_strings
from bigtx.utils.jit import Array
from bigtx.utils.parquet import decode_parquet, write_parquet
from bigtx.utils.serialization import Json, from_json

SETTINGS = "model/model.json"
POSTINGS = "model/postings.parquet"
MEANINGS = "model/meanings.parquet"


class Postings(NamedTuple):
    """A sparse item-by-cluster matrix in coordinate format, sorted by item."""

    items: Array  # int32
    clusters: Array  # int32
    weights: Array  # counts of transactions, or utilities

    @classmethod
    def from_entries(cls, items: Array, clusters: Array, weights: Array, reduction: np.ufunc = np.add) -> Self:
        """Reduce the non-negative integer `weights` by item and cluster. Entries of cluster -1 are ignored."""
        items, clusters, weights = build_contingency_table(items, clusters, weights, reduction)
        return cls(items.astype(np.int32), clusters.astype(np.int32), weights)

    def select_rows(self, selection: Array | slice) -> Postings:
        return Postings(*(column[selection] for column in self))


@dataclass(frozen=True)
class ItemSettings:
    """The keys of model.json that every model of transactions has."""

    item_files: list[int]  # the number of items in each file
    transactions: int  # that the model was fitted on


@dataclass(frozen=True)
class ModelItems:
    """The items of a store that a model knows."""

    vocabulary: Future[Vocabulary]
    model_directory: str | None = None  # a result whose model has exactly these, which is less to read than the store


@dataclass(frozen=True)
class SavedModel:
    """The files of a result that prediction needs."""

    directory: str
    contents: dict[str, bytes] | None = None  # by relative path; if set, the directory is not read

    def read_bytes(self, name: str) -> bytes:
        return filesystem.read_bytes(f"{self.directory}/{name}") if self.contents is None else self.contents[name]

    def read_table(self, name: str, *columns: str) -> pa.Table:
        return decode_parquet(f"{self.directory}/{name}", pa.BufferReader(self.read_bytes(name)), list(columns) or None)

    @cached_property
    def document(self) -> Json:
        return upgrade_settings(json.loads(self.read_bytes(SETTINGS)), self.read_table)

    def read_settings[T](self, settings_type: type[T]) -> T:
        return from_json(settings_type, self.document)

    def read_schema(self) -> InputSchema:
        return InputSchema.from_json(self.document)

    def read_item_column(self, column: str, file_indices: range | None = None) -> pa.Array:
        """Read `item` or `count` from some of the files of `model/items`, by default from all."""
        file_indices = file_indices or range(len(self.read_settings(ItemSettings).item_files))
        tables = [self.read_table(get_item_file_name(index), column) for index in file_indices]
        return combine_chunks(pa.concat_tables(tables)[column])

    def read_postings(self) -> Postings:
        return Postings(*map(to_numpy, self.read_table(POSTINGS, "item", "cluster", "weight").columns))

    def read_cluster_sizes(self) -> Array:
        """Return an array indexed by cluster number, with 0 for an unused number."""
        clusters, sizes = map(to_numpy, self.read_table(CLUSTERS, "cluster", "size").columns)
        sizes_by_number = np.zeros(clusters.max(initial=-1) + 1, sizes.dtype)
        sizes_by_number[clusters] = sizes
        return sizes_by_number

    def load_into_memory(self) -> Self:
        model_names = [f"model/{name}" for name in filesystem.list_files(f"{self.directory}/model")]
        return replace(self, contents={name: self.read_bytes(name) for name in (SUMMARY, CLUSTERS, *model_names)})

    def write_files(self, directory: str) -> None:
        """Write the files of a model that is in memory."""
        for name, content in (self.contents or {}).items():
            filesystem.make_directory(f"{directory}/{name}".rpartition("/")[0])
            filesystem.write_bytes(f"{directory}/{name}", content)


def get_item_file_name(index: int) -> str:
    return f"model/items/part-{index:05}.parquet"


def write_items(executor: Executor, store: Store, vocabulary: Future[Vocabulary], directory: str) -> ItemSettings:
    """Save `vocabulary` as the model's items, with the same indices, in one file for each bucket of the store."""
    filesystem.make_directory(f"{directory}/model/items")
    sizes = executor.map(_write_item_file, store.buckets, vocabulary=vocabulary, store=store, directory=directory)
    return ItemSettings(executor.gather(sizes), store.transaction_count)


def _write_item_file(bucket: int, vocabulary: Vocabulary, store: Store, directory: str) -> int:
    table = vocabulary.read_bucket(store, bucket)
    write_parquet(f"{directory}/{get_item_file_name(bucket)}", table)
    return len(table)


def write_postings(directory: str, postings: Postings) -> None:
    write_parquet(f"{directory}/{POSTINGS}", pa.table(postings, names=["item", "cluster", "weight"]))


def find_known_items(executor: Executor, store: Store, saved: SavedModel) -> Future[Vocabulary]:
    """Return the vocabulary of the store's items that the model knows. Its values are their indices in the model."""
    file_sizes = saved.read_settings(ItemSettings).item_files
    return select_vocabulary(
        executor, store.code_bounds, partial(_match_bucket, store=store, saved=saved, file_sizes=file_sizes)
    )


def _match_bucket(bucket: int, store: Store, saved: SavedModel, file_sizes: list[int]) -> tuple[Array, Array]:
    """Return the rows of the store's `bucket` that the model knows, and their indices in the model.

    Both dictionaries are partitioned by ranges of the same hash, so only a few of the model's files can match.
    """
    items = combine_chunks(store.read_bucket(bucket, "item")["item"])
    if not len(items):
        return np.empty(0, np.int32), np.empty(0, np.int32)
    first_file, last_file = assign_buckets(hash_strings(items.take([0, len(items) - 1])), len(file_sizes)).tolist()
    model_items = saved.read_item_column("item", range(first_file, last_file + 1))
    indices = StringLookup.from_dictionary(model_items).find_rows(items)
    rows = np.flatnonzero(indices >= 0).astype(np.int32)
    return rows, (indices[rows] + sum(file_sizes[:first_file])).astype(np.int32)
