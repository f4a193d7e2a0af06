"""Distributed dictionary encoding and decoding: joins of partitions with buckets, so no process holds the dictionary.

Both are a round trip of two shuffles. Each partition sends its distinct items, or codes, to their buckets. Each bucket
replies to every partition with the codes, or strings, in the order of the request.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from bigtx.errors import InputError
from bigtx.execution.executor import Executor
from bigtx.execution.shuffle import (
    ShuffleFile,
    ShuffleInput,
    get_shuffle_input,
    remove_shuffle_files,
    shuffle_partitions,
    write_shuffle_file,
)
from bigtx.store.store import Layout, Store, get_entries, replace_items
from bigtx.utils import filesystem
from bigtx.utils.arrays import (
    combine_chunks,
    compute_offsets,
    encode_integers,
    flatten_lists,
    get_string_buffers,
    make_list_array,
    sum_by_key,
    take_strings,
    to_numpy,
)
from bigtx.utils.jit import Array

# Takes a bucket's index and its requests. Returns the bucket's items, and the row among them of each request.
type BucketEncoder = Callable[[int, pa.RecordBatch], tuple[pa.Array, Array]]

MAX_ITEMS = 2**31 - 1  # codes are int32


class PartitionStatistics(NamedTuple):
    transaction_count: int
    entry_count: int
    total_utility: int
    absolute_utility: float

    @classmethod
    def from_table(cls, transactions: pa.Table) -> Self:
        utilities = np.empty(0, np.int64)
        if "utilities" in transactions.column_names:
            utilities = to_numpy(flatten_lists(transactions["utilities"])[1])
        entry_count = len(combine_chunks(transactions["items"]).flatten())
        return cls(len(transactions), entry_count, int(utilities.sum()), float(np.abs(utilities).sum(dtype=float)))


class StagedPartition(NamedTuple):
    """A partition in scratch files, whose codes are rows of its own dictionary."""

    tables: dict[str, ShuffleFile]  # `transactions`, and `shared` if it has any
    dictionary: ShuffleFile  # partitioned by bucket, with a `count` for each item
    statistics: PartitionStatistics


def stage_partition(
    transactions: pa.Table, shared: pa.Table | None, dictionary: pa.Table, bucket_offsets: Array, scratch_directory: str
) -> StagedPartition:
    prefix = f"{scratch_directory}/staged-{filesystem.generate_token()}"
    tables = {"transactions": write_shuffle_file(f"{prefix}-transactions", transactions)}
    if shared is not None:
        tables["shared"] = write_shuffle_file(f"{prefix}-shared", shared)
    dictionary_file = write_shuffle_file(f"{prefix}-dictionary", dictionary, bucket_offsets)
    return StagedPartition(tables, dictionary_file, PartitionStatistics.from_table(transactions))


def write_store(
    executor: Executor,
    partitions: Sequence[StagedPartition],
    encode_bucket: BucketEncoder,
    layout: Layout,
    scratch_directory: str,
) -> Store:
    """Merge the partitions' dictionaries, and write the store with global codes. The caller sets its schema."""
    layout.make_directories()
    if any("shared" in partition.tables for partition in partitions):
        filesystem.make_directory(f"{layout.directory}/shared")

    requests = shuffle_partitions([partition.dictionary for partition in partitions], executor)
    buckets = executor.map(
        _write_bucket,
        range(len(requests)),
        requests,
        encode_bucket=encode_bucket,
        layout=layout,
        scratch_directory=scratch_directory,
    )
    bucket_sizes, text_bytes, reply_files = zip(*executor.gather(buckets, "Counting items"), strict=True)
    store = make_store(layout, [partition.statistics for partition in partitions], list(bucket_sizes), sum(text_bytes))

    replies = shuffle_partitions(reply_files, executor)
    code_bounds = executor.submit(compute_offsets, store.bucket_sizes)  # as a future, it is sent once to each worker
    tables = [{name: get_shuffle_input([file]) for name, file in partition.tables.items()} for partition in partitions]
    writes = executor.map(_write_partition, store.partitions, tables, replies, code_bounds=code_bounds, layout=layout)
    executor.gather(writes, "Writing")
    remove_shuffle_files([*requests, *replies, *[*partition.tables.values() for partition in partitions]])
    return store


def make_store(
    layout: Layout, statistics: Sequence[PartitionStatistics], bucket_sizes: list[int], text_bytes: int
) -> Store:
    check_item_count(sum(bucket_sizes))
    return Store(
        layout.directory,
        [partition.transaction_count for partition in statistics],
        bucket_sizes,
        entry_count=sum(partition.entry_count for partition in statistics),
        total_utility=sum(partition.total_utility for partition in statistics),
        absolute_utility=sum(partition.absolute_utility for partition in statistics),
        text_bytes=text_bytes,
        sort_key=layout.sort_key,
        is_temporary=layout.is_temporary,
    )


def check_item_count(item_count: int) -> None:
    if item_count > MAX_ITEMS:
        raise InputError(f"The input has {item_count:,} distinct items, and the limit is {MAX_ITEMS:,}. Check --item.")


def read_codes(replies: ShuffleInput, code_bounds: Array) -> Array:
    """Read the rows that the buckets replied with, as global codes."""
    batch, offsets = replies.read_with_offsets()
    return np.asarray(batch["code"].to_numpy() + np.repeat(code_bounds[:-1].astype(np.int32), np.diff(offsets)))


def _write_bucket(
    bucket: int, requests: ShuffleInput, encode_bucket: BucketEncoder, layout: Layout, scratch_directory: str
) -> tuple[int, int, ShuffleFile]:
    """Return the bucket's item count, the decoded size of its entries in bytes, and its replies."""
    batch, offsets = requests.read_with_offsets()
    items, rows = encode_bucket(bucket, batch)
    counts = sum_by_key(rows, batch["count"].to_numpy(), len(items))
    layout.write_table("items", bucket, pa.table({"item": items, "count": counts}))
    url = f"{scratch_directory}/codes-{filesystem.generate_token()}"
    replies = write_shuffle_file(url, pa.table({"code": rows}), offsets)
    return len(items), int(np.diff(get_string_buffers(items).offsets) @ counts), replies


def _write_partition(
    partition: int, tables: dict[str, ShuffleInput], replies: ShuffleInput, code_bounds: Array, layout: Layout
) -> None:
    codes = read_codes(replies, code_bounds)
    for name, staged_table in tables.items():
        table = pa.table(staged_table.read_batch())
        offsets, local_codes = flatten_lists(table["items"])
        layout.write_table(
            name, partition, replace_items(table, make_list_array(offsets, codes.take(local_codes.to_numpy())))
        )


# Decoding


@dataclass(frozen=True)
class DecodedPartition:
    """A partition whose item strings are ready in shuffle files, for a task to read."""

    layout: Layout
    partition: int
    columns: list[str]
    replies: ShuffleInput
    scale: int | None

    def read_table(self) -> pa.Table:
        transactions = self.layout.read_table("transactions", self.partition, self.columns)
        offsets, codes = get_entries(transactions)
        items = take_strings(self.replies.read_batch()["item"], encode_integers(codes)[1])
        return replace_items(transactions, make_list_array(offsets, items))


def decode_partitions(executor: Executor, store: Store, scratch_directory: str) -> list[DecodedPartition]:
    """Look up the item strings of each partition. The decoded tables have no `persons`."""
    request_files = executor.map(_request_strings, store.partitions, store=store, scratch_directory=scratch_directory)
    requests = shuffle_partitions(executor.gather(request_files), executor)
    reply_files = executor.map(
        _look_up_strings, store.buckets, requests, store=store, scratch_directory=scratch_directory
    )
    replies = shuffle_partitions(executor.gather(reply_files, "Naming items"), executor)
    columns = [name for name in store.data_columns if name != "persons"]
    return [
        DecodedPartition(store.layout, partition, columns, replies[partition], store.utility_scale)
        for partition in store.partitions
    ]


def _request_strings(partition: int, store: Store, scratch_directory: str) -> ShuffleFile:
    codes = encode_integers(get_entries(store.read_partition(partition, "items"))[1])[0].astype(np.int32)
    url = f"{scratch_directory}/requests-{filesystem.generate_token()}"
    return write_shuffle_file(url, pa.table({"code": codes}), np.searchsorted(codes, store.code_bounds))


def _look_up_strings(bucket: int, requests: ShuffleInput, store: Store, scratch_directory: str) -> ShuffleFile:
    batch, offsets = requests.read_with_offsets()
    items = store.read_bucket(bucket, "item").take(to_numpy(batch["code"]) - store.code_bounds[bucket])
    return write_shuffle_file(f"{scratch_directory}/replies-{filesystem.generate_token()}", items, offsets)
