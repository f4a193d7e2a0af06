"""A store: dictionary-encoded transactions in partitions, and the item dictionary in buckets.

| Table          | Column         | Content                                                                          |
|----------------|----------------|----------------------------------------------------------------------------------|
| `items`        | `item`         | sorted by hash, so that a code, its row index, does not depend on partitioning   |
|                | `count`        | the number of transactions with the item                                         |
| `transactions` | `id`, `items`  | `items` is a list of ascending codes; all further columns are optional           |
|                | `utilities`    | an integer for each entry                                                        |
|                | `label`, `by`  | the known class, and the distinct profile values with their column names         |
|                | `persons`      | see persons.py                                                                   |
|                | `start`, `end` | of a session in a batch, so that it can merge with one of a later batch          |
|                | `file`         | the input file's index in a batch of several, so that one file can be replaced   |
| `shared`       | as above       | a row for each file of a transaction whose `file` is `MULTIPLE_FILES`            |

A persistent store is Parquet. If its rows are sorted by a hash, then its files, and the row groups of each file, cover
equal ranges of that hash, so a reader finds any range without an index. A temporary store serves one command, and has
an Arrow IPC file for each column, which needs no encoding or decoding.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import pairwise
from typing import Any, Literal, Self, override

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigtx.utils import filesystem
from bigtx.utils.arrays import combine_chunks, compute_offsets, flatten_lists, to_numpy
from bigtx.utils.hashing import assign_buckets, find_bucket_bounds, hash_strings
from bigtx.utils.jit import Array
from bigtx.utils.parquet import open_parquet_writer, read_parquet
from bigtx.utils.serialization import Json

type SortKey = Literal["id", "user"] | None  # whose hash sorts the rows; sessions are sorted by their user

MULTIPLE_FILES = -1
GROUP_VALUES = 24_000  # the minimum of a row group; a smaller one costs more to open than to read
MAX_ROW_GROUPS = 32  # of a file; a merge reads as many ranges of a file as it has batches, and so takes this many
DICTIONARY_ENCODED_COLUMNS = ["label", "file", "by.list.element"]
COLUMN_ENCODINGS = {
    "id": "DELTA_LENGTH_BYTE_ARRAY",
    "item": "DELTA_LENGTH_BYTE_ARRAY",
    "items.list.element": "DELTA_BINARY_PACKED",
    "count": "DELTA_BINARY_PACKED",
}
DOCUMENT_KEYS = {  # of the fields of `Store` whose key in a manifest is not their name
    "directory": "folder",
    "entry_count": "entries",
    "utility_scale": "scale",
    "has_labels": "labelled",
    "total_utility": "utility",
    "profile_columns": "profiled",
    "absolute_utility": "magnitude",
    "sort_key": "order",
    "has_file_column": "traced",
    "is_temporary": "raw",
}


@dataclass(frozen=True)
class Layout:
    """Reads and writes a store's files. Unlike a `Store`, it has a constant size, so it is cheap to send to a task."""

    directory: str
    partition_count: int
    bucket_count: int
    sort_key: SortKey = None
    is_temporary: bool = False

    def make_directories(self) -> None:
        for table_name in ("transactions", "items"):
            filesystem.make_directory(f"{self.directory}/{table_name}")

    def list_urls(self) -> list[str]:
        """Return the files of a persistent store's transactions and items."""
        return [
            self._get_url(table_name, index)
            for table_name in ("transactions", "items")
            for index in range(self._count_files(table_name))
        ]

    def read_table(self, table_name: str, index: int, columns: Sequence[str]) -> pa.Table:
        """Read one partition of `transactions` or `shared`, or one bucket of `items`."""
        if not self.is_temporary:
            return read_parquet(self._get_url(table_name, index), list(columns))
        buffers = filesystem.read_buffers([(self._get_url(table_name, index, name), 0, None) for name in columns])
        return pa.table([pa.ipc.open_stream(buffer).read_all()[0] for buffer in buffers], names=list(columns))

    def read_hash_range(
        self, table_name: str, columns: Sequence[str], range_index: int, range_count: int
    ) -> list[pa.Table]:
        """Read the rows in one of `range_count` equal hash ranges. `columns` must include the hashed column."""
        file_count = self._count_files(table_name)
        if not self._is_sorted(table_name):
            tables = (self.read_table(table_name, index, columns) for index in range(file_count))
            return [
                table.filter(assign_buckets(self._hash_rows(table_name, table), range_count) == range_index)
                for table in tables
            ]
        start_prefix, end_prefix = (-(-index * 2**32 // range_count) for index in (range_index, range_index + 1))
        extreme_hashes = np.array([start_prefix, end_prefix - 1], np.uint64) << np.uint64(32)
        first_file, last_file = assign_buckets(extreme_hashes, file_count).tolist()
        slices = []
        for index in range(first_file, last_file + 1):
            select_groups = partial(_select_row_groups, extreme_hashes, index, file_count)
            table = read_parquet(self._get_url(table_name, index), list(columns), select_groups)
            start, end = find_bucket_bounds(self._hash_rows(table_name, table), range_count, range_index, 1)
            slices.append(table[start:end])
        return slices

    def write_table(self, table_name: str, index: int, table: pa.Table) -> None:
        if self.is_temporary:
            self._write_arrow_columns(table_name, index, table)
        else:
            self._write_parquet(table_name, index, table)

    def _write_arrow_columns(self, table_name: str, index: int, table: pa.Table) -> None:
        for name in table.column_names:
            batch = pa.record_batch({name: combine_chunks(table[name])})
            with (
                filesystem.open_atomic_file(self._get_url(table_name, index, name)) as file,
                pa.ipc.new_stream(file, batch.schema) as stream,
            ):
                stream.write_batch(batch)

    def _write_parquet(self, table_name: str, index: int, table: pa.Table) -> None:
        sink = pa.BufferOutputStream()
        with open_parquet_writer(
            sink,
            table.schema,
            use_dictionary=DICTIONARY_ENCODED_COLUMNS,
            column_encoding=COLUMN_ENCODINGS,
            compression="zstd",
            write_statistics=False,
            write_batch_size=GROUP_VALUES,
        ) as writer:
            for start, end in pairwise(self._split_row_groups(table_name, index, table)):
                writer.write_table(table[start:end], max(1, end - start))
        url = self._get_url(table_name, index)
        filesystem.write_bytes(url, sink.getvalue())
        filesystem.drop_page_cache(url, 0, 0)  # starts the writeback, so that the commit waits less

    def _split_row_groups(self, table_name: str, index: int, table: pa.Table) -> list[int]:
        """Return the bounds of a file's row groups. Their number is a power of two, so that few ranges split one."""
        value_count = len(table) if table_name == "items" else len(combine_chunks(table["items"]).flatten())
        if value_count < 2 * GROUP_VALUES or not self._is_sorted(table_name):
            return [0, len(table)]
        group_count = min(MAX_ROW_GROUPS, 2 ** ((value_count // GROUP_VALUES).bit_length() - 1))
        total_count = self._count_files(table_name) * group_count
        hashes = self._hash_rows(table_name, table)
        return list(find_bucket_bounds(hashes, total_count, index * group_count, group_count))

    def _is_sorted(self, table_name: str) -> bool:
        return table_name == "items" or self.sort_key is not None

    def _count_files(self, table_name: str) -> int:
        return self.bucket_count if table_name == "items" else self.partition_count

    def _hash_rows(self, table_name: str, table: pa.Table) -> Array:
        if table_name == "items":
            return hash_strings(table["item"])
        return hash_strings(get_session_users(table["id"]) if self.sort_key == "user" else table["id"])

    def _get_url(self, table_name: str, index: int, extension: str = "parquet") -> str:
        return f"{self.directory}/{table_name}/part-{index:05}.{extension}"


def _select_row_groups(extreme_hashes: Array, file_index: int, file_count: int, group_count: int) -> range:
    """Return the row groups of one file that overlap the closed interval between two hashes."""
    first, last = (assign_buckets(extreme_hashes, file_count * group_count) - file_index * group_count).tolist()
    return range(max(first, 0), min(last + 1, group_count))


@dataclass(frozen=True)
class Totals:
    """The size of a data set. The field names are keys of the summary."""

    transactions: int
    items: int | None = None
    entries: int | None = None
    sampled_from: int | None = None
    total_utility: int | float | None = None
    columns: list[str] | None = None  # of a numeric table


class Dataset(ABC):
    """Partitioned rows: what writing a result needs of a store or a numeric table."""

    @property
    @abstractmethod
    def row_bounds(self) -> Array:
        """The first row of each partition, followed by the row count."""

    @property
    def partitions(self) -> range:
        return range(len(self.row_bounds) - 1)

    @property
    def transaction_count(self) -> int:
        return int(self.row_bounds[-1])

    def get_row_range(self, partition: int) -> tuple[int, int]:
        start, end = self.row_bounds[partition : partition + 2].tolist()
        return start, end

    @abstractmethod
    def read_ids(self, partition: int) -> pa.Table:
        """Read a partition's `id`, and its `label` if the data has one."""

    @abstractmethod
    def get_totals(self) -> Totals: ...


@dataclass(frozen=True)
class Store(Dataset):
    directory: str
    partition_sizes: list[int]
    bucket_sizes: list[int]
    entry_count: int
    utility_scale: int | None = None  # the decimal places of the integer utilities; None without utilities
    has_labels: bool = False
    total_utility: int = 0
    columns: list[str] | None = None  # of a categorical table, whose items are column=value
    source_size: int | None = None  # the transaction count of the data that this is a sample of
    profile_columns: list[str] = field(default_factory=list)  # the names that prefix the values in `by`
    absolute_utility: float = 0  # the sum of the absolute utilities, which must not overflow
    text_bytes: int = 0  # of all entries, if they were decoded
    sort_key: SortKey = None
    has_file_column: bool = False
    is_temporary: bool = False
    has_persons: bool = False

    @classmethod
    def from_document(cls, document: Json) -> Self:
        """Raise msgspec.ValidationError if a required key is missing or has the wrong type."""
        keys = {declared.name: DOCUMENT_KEYS.get(declared.name, declared.name) for declared in fields(cls)}
        return msgspec.convert({name: document[key] for name, key in keys.items() if key in document}, cls)

    def to_document(self) -> Json:
        return {
            DOCUMENT_KEYS.get(declared.name, declared.name): getattr(self, declared.name) for declared in fields(self)
        }

    @property
    def item_count(self) -> int:
        return sum(self.bucket_sizes)

    @property
    def buckets(self) -> range:
        return range(len(self.bucket_sizes))

    @property
    @override
    def row_bounds(self) -> Array:
        return compute_offsets(self.partition_sizes)

    @property
    def code_bounds(self) -> Array:
        return compute_offsets(self.bucket_sizes)

    @property
    def layout(self) -> Layout:
        return Layout(
            self.directory, len(self.partition_sizes), len(self.bucket_sizes), self.sort_key, self.is_temporary
        )

    @property
    def data_columns(self) -> list[str]:
        """The columns of a partition, without those that only appends need."""
        optional_columns = {
            "utilities": self.utility_scale is not None,
            "label": self.has_labels,
            "by": bool(self.profile_columns),
            "persons": self.has_persons,
        }
        return ["id", "items", *(name for name, is_present in optional_columns.items() if is_present)]

    @property
    def batch_columns(self) -> list[str]:
        columns = self.data_columns
        if self.sort_key == "user":
            columns += ["start", "end"]
        if self.has_file_column:
            columns.append("file")
        return columns

    @override
    def get_totals(self) -> Totals:
        utility = None if self.utility_scale is None else self.to_input_unit(self.total_utility)
        return Totals(self.transaction_count, self.item_count, self.entry_count, self.source_size, utility)

    @override
    def read_ids(self, partition: int) -> pa.Table:
        columns = ["id", "label"] if self.has_labels else ["id"]
        return self.read_partition(partition, *columns)

    def read_partition(self, partition: int, *columns: str) -> pa.Table:
        return self.layout.read_table("transactions", partition, columns or self.data_columns)

    def read_bucket(self, bucket: int, *columns: str) -> pa.Table:
        return self.layout.read_table("items", bucket, columns or ("item", "count"))

    def read_item_counts(self, bucket: int) -> Array:
        return to_numpy(self.read_bucket(bucket, "count")["count"])

    def read_entries(self, partition: int) -> tuple[Array, Array, Array]:
        """Read a partition's offsets, codes and utilities."""
        columns = ["items"] if self.utility_scale is None else ["items", "utilities"]
        table = self.read_partition(partition, *columns)
        return *get_entries(table), self.get_utilities(table)

    def get_utilities(self, transactions: pa.Table) -> Array:
        """Return the utility of each entry, which is 1 if the store has no utilities."""
        if self.utility_scale is None:
            return np.ones(len(get_entries(transactions)[1]), np.int64)
        return to_numpy(flatten_lists(transactions["utilities"])[1])

    def to_input_unit(self, utility: Any) -> Any:
        """Convert a stored integer, or an array of them, to the unit of the input."""
        return utility / 10**self.utility_scale if self.utility_scale else utility


def copy_schema(source: Store, target: Store) -> Store:
    """Return `target`, which was derived from `source`, with the fields that describe the content of its columns."""
    return replace(
        target,
        utility_scale=source.utility_scale,
        has_labels=source.has_labels,
        columns=source.columns,
        source_size=source.source_size,
        profile_columns=source.profile_columns,
        has_persons=source.has_persons,
    )


def get_entries(transactions: pa.Table | pa.RecordBatch) -> tuple[Array, Array]:
    """Return the offsets and the codes of the `items` column."""
    offsets, codes = flatten_lists(transactions["items"])
    return offsets, to_numpy(codes)


def replace_items(transactions: pa.Table, items: pa.Array) -> pa.Table:
    return transactions.set_column(transactions.schema.get_field_index("items"), "items", items)


def get_session_users(session_ids: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return the user of each session, whose id is `user@start_time`."""
    return pc.list_element(pc.split_pattern(combine_chunks(session_ids), "@", max_splits=1, reverse=True), 0)


def sort_id_indices(ids: pa.ChunkedArray) -> Array:
    """Return the argsort of `ids`: numeric if all are digits, and otherwise as text."""
    digits = pc.utf8_ltrim(ids, "0") if pc.all(pc.ascii_is_decimal(ids)).as_py() else pa.repeat("", len(ids))
    keys = pa.table({"length": pc.binary_length(digits), "digits": digits, "id": ids})
    return to_numpy(pc.sort_indices(keys, [(name, "ascending") for name in keys.column_names]), int)


def read_id_order(store: Store) -> Array:
    """Return the store's rows in order of id, for the algorithms that are defined one transaction at a time."""
    return sort_id_indices(
        pa.concat_tables(store.read_partition(partition, "id") for partition in store.partitions)["id"]
    )
