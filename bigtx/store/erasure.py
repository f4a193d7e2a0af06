"""Finds what the data subjects hold in a store, rewrites it without them, and finds what the others still hold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigtx.execution.executor import Executor
from bigtx.store.batch import filter_rejects, get_data_directory, get_directory_name, write_distinct_values
from bigtx.store.manifest import DATA_DIRECTORY_NAME, Manifest, commit_manifest, mark_superseded
from bigtx.store.migration import upgrade_batch
from bigtx.store.persons import split_by_person
from bigtx.store.rewrite import PartitionTables, edit_batch, remove_persons
from bigtx.store.store import Layout, Store, get_entries
from bigtx.store.subjects import SubjectMatcher
from bigtx.utils import filesystem
from bigtx.utils.arrays import TEXT, combine_chunks, concatenate_unique, flatten_lists, is_in
from bigtx.utils.hashing import StringLookup
from bigtx.utils.jit import Array
from bigtx.utils.local_filesystem import TEMPORARY_NAME

NO_TEXTS = pa.array([], TEXT)
EXAMPLE_KEY = "first_transaction"  # of a summary; it shows someone's items without their id


class SubjectData(NamedTuple):
    """The distinct texts in the subjects' own rows."""

    subjects: pa.Array = NO_TEXTS  # those that were found
    ids: pa.Array = NO_TEXTS
    items: pa.Array = NO_TEXTS
    values: pa.Array = NO_TEXTS  # of the `by` column

    @property
    def is_empty(self) -> bool:
        return not (len(self.ids) or len(self.items) or len(self.values))

    @classmethod
    def merge_parts(cls, parts: Sequence[Self]) -> Self:
        return cls(*(concatenate_unique(list(arrays)) for arrays in zip(cls(), *parts, strict=True)))


class ErasedStore(NamedTuple):
    """A store without the subjects, which is written but not committed."""

    manifest: Manifest
    subject_data: SubjectData
    rejected_row_count: int


@dataclass(frozen=True)
class RemainingData:
    """The transactions of everyone else."""

    transactions: Store
    dictionary: Store  # whose codes the transactions use
    has_sessions: bool

    def remove_held(self, executor: Executor, candidates: SubjectData) -> SubjectData:
        """Return `candidates` without the ids, items and values that a remaining transaction holds."""
        if candidates.is_empty:
            return candidates
        store = self.transactions
        item_codes = look_up_codes(executor, self.dictionary, candidates.items)
        futures = executor.map(_find_held, store.partitions, store=store, candidates=candidates, item_codes=item_codes)
        held = SubjectData.merge_parts(executor.gather(futures))
        return SubjectData(
            *(texts.filter(~is_in(texts, held_texts)) for texts, held_texts in zip(candidates, held, strict=True))
        )


def look_up_codes(executor: Executor, store: Store, items: pa.Array) -> Array:
    """Return the code of each of `items` in the store's dictionary, or -1."""
    codes = np.full(len(items), -1, np.int64)
    futures = executor.map(_look_up_bucket_rows, store.buckets, layout=store.layout, items=items)
    for first_code, (indices, rows) in zip(store.code_bounds, executor.gather(futures), strict=False):
        codes[indices] = first_code + rows
    return codes


def _look_up_bucket_rows(bucket: int, layout: Layout, items: pa.Array) -> tuple[Array, Array]:
    rows = StringLookup.from_dictionary(layout.read_table("items", bucket, ["item"])["item"]).find_rows(items)
    return np.flatnonzero(rows >= 0), rows[rows >= 0]


def _find_held(partition_index: int, store: Store, candidates: SubjectData, item_codes: Array) -> SubjectData:
    table = store.read_partition(partition_index)
    return SubjectData(
        ids=candidates.ids.filter(is_in(candidates.ids, combine_chunks(table["id"]))),
        items=candidates.items.filter(np.isin(item_codes, get_entries(table)[1])),
        values=candidates.values.filter(is_in(candidates.values, _get_distinct_values(table))),
    )


def _get_distinct_values(table: pa.Table) -> pa.Array:
    return flatten_lists(table["by"])[1].unique().cast(TEXT) if "by" in table.column_names else NO_TEXTS


def find_subject_data(executor: Executor, store: Store, matcher: SubjectMatcher) -> SubjectData:
    partitions = executor.gather(executor.map(_find_subject_rows, store.partitions, store=store, matcher=matcher))
    codes = np.unique(np.concatenate([codes for _, codes in partitions]))
    bucket_codes = np.split(codes, np.searchsorted(codes, store.code_bounds[1:-1]))
    bucket_rows = [codes - first for codes, first in zip(bucket_codes, store.code_bounds, strict=False)]
    items = executor.gather(executor.map(_read_items, store.buckets, bucket_rows, layout=store.layout))
    return SubjectData.merge_parts([data for data, _ in partitions])._replace(items=concatenate_unique(items))


def _find_subject_rows(partition_index: int, store: Store, matcher: SubjectMatcher) -> tuple[SubjectData, Array]:
    """Return what the subjects have in one partition, with their items as codes."""
    if matcher.by_person:
        records = split_by_person(store.read_partition(partition_index, *store.data_columns))[0]
        records = records.filter(is_in(records["person"], matcher.subjects))
        subjects = combine_chunks(records["person"])
    else:
        mask = matcher.match_ids(store.read_partition(partition_index, "id")["id"])
        if not mask.any():
            return SubjectData(), np.empty(0, np.int32)
        records = store.read_partition(partition_index).filter(mask)
        subjects = matcher.find_subjects(records["id"])
    data = SubjectData(subjects.unique(), combine_chunks(records["id"]).unique(), values=_get_distinct_values(records))
    return data, np.unique(get_entries(records)[1])


def _read_items(bucket: int, rows: Array, layout: Layout) -> pa.Array:
    if not len(rows):
        return NO_TEXTS
    items = combine_chunks(layout.read_table("items", bucket, ["item"])["item"]).take(rows)
    return items.filter(pc.not_equal(items, ""))  # in a result's dictionary, an erased item is empty


def remove_subjects(matcher: SubjectMatcher, session_gap: int | None, part: PartitionTables) -> PartitionTables:
    if matcher.by_person:
        return remove_persons(matcher.subjects, session_gap, part)
    return PartitionTables(
        *(None if table is None else table.filter(~matcher.match_ids(table["id"])) for table in part)
    )


def erase_store(
    executor: Executor,
    stored: Manifest,
    matcher: SubjectMatcher,
    create_directory: Callable[[], str],
    scratch_directory: str,
) -> ErasedStore:
    """Rewrite each batch that names a subject, or the store's data if it has no batches."""
    subject_data: list[SubjectData] = []
    rejected_row_count = 0
    edit = partial(remove_subjects, matcher, stored.reading.options.session_gap)

    def rewrite_data(name: str, store: Store | None) -> tuple[str, Store | None]:
        nonlocal rejected_row_count
        source = get_data_directory(stored.root, name)
        subject_data.append(find_subject_data(executor, store, matcher) if store else SubjectData())
        if not len(subject_data[-1].ids) and not filter_rejects(
            executor, source, None, matcher.should_keep_rejected_row
        ):
            return name, store
        directory = create_directory()
        rejected_row_count += filter_rejects(executor, source, directory, matcher.should_keep_rejected_row)
        if store:
            store = edit_batch(executor, store, edit, directory, scratch_directory)
            write_distinct_values(executor, store)
        return get_directory_name(directory), store

    batches = []
    for batch in (
        upgrade_batch(executor, stored, batch, create_directory, scratch_directory) for batch in stored.batches
    ):
        name, store = rewrite_data(batch.name, batch.data)
        batches.append(replace(batch, name=name, data=store if store and store.entry_count else None))
    data = None if batches else rewrite_data(get_directory_name(stored.data.directory), stored.data)[1]
    return ErasedStore(
        replace(stored, batches=batches, union=data), SubjectData.merge_parts(subject_data), rejected_row_count
    )


def commit_and_purge(erased: Manifest, previous: Manifest) -> None:
    """Commit, and then remove all else at once: old data, what killed calls left, and the old manifests' summaries.

    Only what was there before the commit goes. A writer that made any of it can no longer commit.
    """
    obsolete_urls = list_unreferenced_data(erased.root, erased.list_directory_names())
    commit_manifest(erased, previous, grace=0)
    mark_superseded(erased.root, range(1, previous.number + 1))
    for url in obsolete_urls:
        filesystem.remove_path(url)


def list_unreferenced_data(root: str, referenced_names: set[str]) -> list[str]:
    """List a store's temporary manifests, and its data directories other than `referenced_names`."""
    data_names = (
        set(filter(DATA_DIRECTORY_NAME.fullmatch, filesystem.list_directory(f"{root}/data"))) - referenced_names
    )
    manifest_names = filter(TEMPORARY_NAME.fullmatch, filesystem.list_directory(f"{root}/manifests"))
    return [
        *(get_data_directory(root, name) for name in data_names),
        *(f"{root}/manifests/{name}" for name in manifest_names),
    ]
