"""The `holders/` directory of a result: who holds each item and value, so that `forget` needs no other data.

It can be read as a store, with the partitions of `assignments/`. It has no utilities or labels, and only the items that
the result's other tables name, so a transaction may be empty.
"""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigtx.execution.executor import Executor, Future
from bigtx.results.catalogue import ITEM_COLUMNS, collect_items
from bigtx.results.directory import CLUSTERS, LEVELS
from bigtx.results.examples import EXAMPLES
from bigtx.results.model import get_item_file_name
from bigtx.store.erasure import remove_subjects
from bigtx.store.persons import filter_transaction_entries
from bigtx.store.rewrite import PartitionTables
from bigtx.store.store import Store, get_entries, replace_items
from bigtx.store.subjects import IdSchema, SubjectMatcher
from bigtx.store.vocabulary import Vocabulary, make_vocabulary
from bigtx.utils import filesystem
from bigtx.utils.arrays import concatenate_unique, flatten_lists, is_in, make_list_array
from bigtx.utils.jit import Array
from bigtx.utils.parquet import read_parquet, write_parquet
from bigtx.utils.serialization import from_json, to_json

HOLDERS = "holders"
METADATA = f"{HOLDERS}/holders.json"
PERSON_FIELDS = ("person", "indices", "by")
SKIPPED_TABLES = ("assignments/", "items/", "model/items/", "model/postings", "shown/", HOLDERS)  # no further items
VOCABULARY_TABLES = (CLUSTERS, LEVELS, EXAMPLES)  # the data's items in these are all in the model's vocabulary


@dataclass(frozen=True)
class Holders:
    store: Store  # only `bucket_sizes` is exact; the other sizes are those of the input
    id_schema: IdSchema


def write_holders(
    executor: Executor, store: Store, id_schema: IdSchema, vocabulary: Future[Vocabulary] | None, directory: str
) -> None:
    """Write `holders/` in `directory`, after the result's other tables. `vocabulary` has the items of the model."""
    target = replace(
        store,
        directory=f"{directory}/{HOLDERS}",
        utility_scale=None,
        has_labels=False,
        sort_key=None,
        has_file_column=False,
        is_temporary=False,
    )
    target.layout.make_directories()
    names = [name for name in filesystem.list_files(directory) if not name.startswith(SKIPPED_TABLES)]
    table_names = [name for name in names if name.endswith(".parquet")]
    table_items = dict(zip(table_names, executor.map(_read_items, table_names, directory=directory), strict=True))
    extra_items = executor.submit(_find_extra_items, table_items, has_vocabulary=vocabulary is not None)
    bucket_codes = executor.map(
        _write_bucket, store.buckets, store=store, vocabulary=vocabulary, extra_items=extra_items, directory=directory
    )
    named_items = executor.submit(_merge_codes, bucket_codes, store.item_count)
    executor.gather(executor.map(_write_partition, store.partitions, source=store, target=target, items=named_items))
    target = replace(target, directory=HOLDERS, bucket_sizes=executor.gather(executor.map(len, bucket_codes)))
    filesystem.write_json(f"{directory}/{METADATA}", {"store": target.to_document(), "id_schema": to_json(id_schema)})


def read_holders(directory: str) -> Holders | None:
    """Return None for a result that has no `holders/`."""
    if not filesystem.is_file(f"{directory}/{METADATA}"):
        return None
    metadata = filesystem.read_json(f"{directory}/{METADATA}")
    store = replace(Store.from_document(metadata["store"]), directory=f"{directory}/{HOLDERS}")
    return Holders(store, from_json(IdSchema, metadata["id_schema"]))


def _read_items(table_name: str, directory: str) -> pa.Array:
    return collect_items([read_parquet(f"{directory}/{table_name}", list(ITEM_COLUMNS))])


def _find_extra_items(table_items: dict[str, pa.Array], has_vocabulary: bool) -> pa.Array:
    """Return the items of these tables, by name, that may be outside the vocabulary."""
    items = concatenate_unique(list(table_items.values()))
    if not has_vocabulary:
        return items
    model_items = concatenate_unique([table_items[name] for name in VOCABULARY_TABLES if name in table_items])
    return items.filter(~is_in(items, model_items))


def _write_bucket(
    bucket: int, store: Store, vocabulary: Vocabulary | None, extra_items: pa.Array, directory: str
) -> Array:
    """Write one bucket of the dictionary, and return its items' codes in `store`. Most often it is the model's file."""
    start = store.code_bounds[bucket]
    codes = np.empty(0, np.int64)
    if vocabulary is not None:
        codes = start + np.flatnonzero(vocabulary.get_bucket_mask(store, bucket))
    model_url = f"{directory}/{get_item_file_name(bucket)}"
    url = f"{directory}/{HOLDERS}/items/part-{bucket:05}.parquet"
    if vocabulary is not None and not len(extra_items) and filesystem.is_file(model_url):
        filesystem.write_bytes(url, filesystem.read_buffer(model_url))
        return codes
    dictionary = store.read_bucket(bucket, "item")
    if len(extra_items):
        codes = np.union1d(codes, start + np.flatnonzero(is_in(dictionary["item"], extra_items)))
    write_parquet(url, dictionary.take(codes - start))
    return codes


def _merge_codes(bucket_codes: list[Array], item_count: int) -> Vocabulary:
    return make_vocabulary(np.concatenate(bucket_codes), item_count)


def _write_partition(partition_index: int, source: Store, target: Store, items: Vocabulary) -> None:
    table = source.read_partition(partition_index, *target.data_columns)
    offsets, item_indices, is_named = items.remap_entries(*get_entries(table))
    if target.has_persons:
        part_offsets, parts = flatten_lists(table["persons"])
        names = [name for name in PERSON_FIELDS if name in parts.type.names]
        parts = pa.StructArray.from_arrays([pc.struct_field(parts, name) for name in names], names)
        table = table.drop_columns("persons").append_column("persons", make_list_array(part_offsets, parts))
        table = filter_transaction_entries(table, is_named)
    _write_transactions(target, partition_index, replace_items(table, make_list_array(offsets, item_indices)))


def _write_transactions(store: Store, partition_index: int, table: pa.Table) -> None:
    """Every clustering writes this table, so it is not compressed, which would take longer than all the rest."""
    write_parquet(f"{store.directory}/transactions/part-{partition_index:05}.parquet", table, compression="none")


def write_staged_holders(executor: Executor, store: Store, matcher: SubjectMatcher, scratch_directory: str) -> Store:
    """Write the partitions of `holders/` without the subjects to `scratch_directory`. Item codes do not change."""
    staged = replace(store, directory=f"{scratch_directory}/{HOLDERS}")
    staged.layout.make_directories()
    executor.gather(
        executor.map(_write_staged_partition, store.partitions, source=store, target=staged, matcher=matcher)
    )
    return staged


def _write_staged_partition(partition_index: int, source: Store, target: Store, matcher: SubjectMatcher) -> None:
    part = remove_subjects(matcher, None, PartitionTables(source.read_partition(partition_index)))
    _write_transactions(target, partition_index, part.transactions)


def commit_holders(staged: Store, directory: str) -> None:
    filesystem.sync_to_disk(staged.directory)
    for name in filesystem.list_files(staged.directory):
        filesystem.publish_file(f"{staged.directory}/{name}", f"{directory}/{HOLDERS}/{name}")
