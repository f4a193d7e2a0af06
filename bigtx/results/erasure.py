"""Erases transactions, items and values from a result, and applies the privacy threshold to what remains.

Tables are recognized by their columns, so a new one is covered once its columns are in the lists below. Each file is
replaced atomically and the result is valid at every moment, since no row number that another file uses ever changes.
Persons are recounted on the remaining transactions rather than subtracted, so a repeated call changes nothing.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigtx.execution.checkpoint import WorkDirectory
from bigtx.execution.executor import Executor
from bigtx.options.input import ReadOptions
from bigtx.results.assignments import count_labels, sum_sizes
from bigtx.results.catalogue import ITEM_COLUMNS, filter_combinations, is_list_type, read_catalogue
from bigtx.results.clusters import ClusterSizes, set_column
from bigtx.results.directory import (
    CLUSTERS,
    FILE_LIST,
    LEVELS,
    SUMMARY,
    FileList,
    list_result_files,
    make_damaged_error,
    read_file_list,
    remove_staging_directories,
)
from bigtx.results.examples import EXAMPLES
from bigtx.results.extracts import (
    BEFORE,
    CATALOGUE,
    CLUSTER_PERSONS,
    COMBINATIONS,
    EXTRACT_DIRECTORY,
    VALUES,
    read_optional_table,
)
from bigtx.results.holders import HOLDERS, commit_holders, read_holders, write_staged_holders
from bigtx.results.migration import has_implicit_file_list, read_extract
from bigtx.results.model import MEANINGS, POSTINGS, SETTINGS, SavedModel
from bigtx.results.privacy import (
    MIN_PERSONS,
    PersonCounter,
    derive_names,
    filter_list_columns,
    filter_profiles,
    join_profile_values,
    recount_clusters,
)
from bigtx.store.batch import REJECTS_FILE_NAME, filter_rejects
from bigtx.store.erasure import EXAMPLE_KEY, NO_TEXTS, RemainingData, SubjectData, find_subject_data, look_up_codes
from bigtx.store.subjects import IdSchema, SubjectMatcher, hash_conditions
from bigtx.utils import filesystem
from bigtx.utils.arrays import TEXT, combine_chunks, filter_offsets, flatten_lists, is_in, make_list_array, to_numpy
from bigtx.utils.jit import Array
from bigtx.utils.parquet import read_parquet, write_parquet
from bigtx.utils.serialization import Json

LARGE_ORDERS = "large_orders.parquet"
ID_LIST_COLUMNS = ("returned_by",)
MERGE_COLUMNS = ("first", "second")  # here an id names a cluster, so a placeholder replaces it
DICTIONARIES = ("model/items/", f"{HOLDERS}/items/")  # other tables refer to their rows, so an item becomes empty text
# In these tables an erased item is removed from its list. In all others, its row is removed.
DESCRIPTIONS = (CLUSTERS, LEVELS, MEANINGS, LARGE_ORDERS, EXAMPLES, BEFORE)
PERSONAL_SUMMARY_KEYS = (EXAMPLE_KEY, "top_large_orders")  # single transactions, without the ids to match them by
TEMPORARY_FILE = re.compile(r"\.(report\.html|summary\.json|\.bigtx)\.[0-9a-f]{16}")  # what a kill may leave behind
SESSION_ID = r"@\d+-\d\d-\d\dT\d\d:\d\d:\d\d$"


class Deletions(NamedTuple):
    ids: pa.Array = NO_TEXTS
    items: pa.Array = NO_TEXTS
    values: pa.Array = NO_TEXTS  # encoded as in a store's `by` column


class ResultEraser:
    """Erases subjects from one result. Call the public methods in the order of their definition."""

    def __init__(self, executor: Executor, work: WorkDirectory, summary: Json) -> None:
        self.executor = executor
        self.work = work
        self.root = work.output
        self.summary = summary
        if not has_implicit_file_list(summary) and not read_file_list(self.root):  # a table could be overlooked
            raise make_damaged_error(self.root, f"its hidden file {FILE_LIST}, which lists its tables, is missing")
        names = set(list_result_files(self.root)).intersection(filesystem.list_files(self.root))  # some may be deleted
        self.table_names = sorted(name for name in names if name.endswith(".parquet"))
        self.assignment_urls = self._list_urls("assignments/")
        self.holders = read_holders(self.root)
        self.id_urls = self._list_urls(f"{HOLDERS}/transactions/") or self.assignment_urls
        self.id_schema = self.holders.id_schema if self.holders else self._infer_id_schema()
        self.has_transactions = self.holders is not None
        self.has_persons = bool(self.holders and self.holders.store.has_persons)
        self.subject_data = SubjectData()
        self.remaining: RemainingData | None = None
        self.changed_row_counts = Counter[str]()  # by table
        self.rejected_row_count = 0

    def _list_urls(self, prefix: str) -> list[str]:
        return [f"{self.root}/{name}" for name in self.table_names if name.startswith(prefix)]

    def _infer_id_schema(self) -> IdSchema:
        """Without `holders/`, use the model's settings, or else the recorded options and the form of the ids."""
        if filesystem.is_file(f"{self.root}/{SETTINGS}"):
            return IdSchema.from_reading(SavedModel(self.root).read_schema())
        tables = (read_parquet(url, ["id"]) for url in self.assignment_urls)
        table = next(filter(len, tables), None)
        has_sessions = table is not None and pc.all(pc.match_substring_regex(table["id"], SESSION_ID)).as_py()
        return IdSchema(ReadOptions(id=self.summary["options"].get("id")).id_columns, has_sessions)

    def prepare_erasure(self, matcher: SubjectMatcher) -> None:
        """Find what the subjects hold, and write `holders/` without them to the work directory."""
        self.matcher = matcher
        if self.holders:
            store = remaining_store = self.holders.store
            self.subject_data = find_subject_data(self.executor, store, matcher)
            if len(self.subject_data.ids):
                remaining_store = write_staged_holders(self.executor, store, matcher, self.work.path)
            self.remaining = RemainingData(remaining_store, store, self.id_schema.has_sessions)
        elif not matcher.by_person:
            futures = self.executor.map(_match_assignments, self.assignment_urls, matcher=matcher)
            self.subject_data = SubjectData.merge_parts(self.executor.gather(futures))

    def _make_counter(self, remaining: RemainingData) -> PersonCounter:
        return PersonCounter(self.executor, remaining.transactions, remaining.has_sessions, self.work.path)

    def suppress_items(self, items: pa.Array, sources: Sequence[RemainingData]) -> None:
        """Remove from the catalogue those of `items` that reach the threshold in none of `sources`."""
        for remaining in sources:
            if len(items):
                codes = look_up_codes(self.executor, remaining.dictionary, items)
                known_codes = np.sort(codes[codes >= 0])
                person_counts = self._make_counter(remaining).count_by_item(known_codes).result()
                items = items.filter(~np.isin(codes, known_codes[person_counts >= MIN_PERSONS]))
        if not len(items):
            return
        catalogue = read_catalogue(self.root)
        names = list_result_files(self.root)
        if CATALOGUE not in names:  # it was derived on reading, and is now saved
            filesystem.make_directory(f"{self.root}/{EXTRACT_DIRECTORY}")
            listing = FileList(sorted({*names, FILE_LIST, CATALOGUE}))
            filesystem.write_json(f"{self.root}/{FILE_LIST}", msgspec.to_builtins(listing), durable=True)
        self._replace_tables({CATALOGUE: catalogue.filter(~is_in(catalogue["item"], items))})
        if BEFORE in names:  # the page shows its names without consulting the catalogue
            _edit_file(BEFORE, self.root, Deletions(items=items), self.work.path)

    def suppress_combinations(self, subject_items: pa.Array, remaining: RemainingData) -> None:
        """Recount the report's combinations that consist of `subject_items`. No other has lost a person."""
        table = read_optional_table(self.root, COMBINATIONS)
        if not table or not len(subject_items):
            return
        offsets, items = flatten_lists(table["items"])
        is_affected = ~_mark_rows(offsets, ~is_in(items, subject_items))
        if not is_affected.any():
            return
        codes = look_up_codes(self.executor, remaining.dictionary, items)
        is_known = ~_mark_rows(offsets, codes < 0)
        candidates = set_column(table, "codes", make_list_array(offsets, codes)).filter(is_affected & is_known)
        recounted = filter_combinations(self._make_counter(remaining), candidates).result().cast(table.schema)
        self._replace_tables({COMBINATIONS: pa.concat_tables([table.filter(~is_affected), recounted])})

    def rewrite_files(
        self, deletions: Deletions, has_recounts: bool, write_report: Callable[[str, Json], None]
    ) -> None:
        """Edit everything but `holders/transactions`. With `has_recounts`, the report's extracts may have changed."""
        remove_staging_directories(self.root)
        for name in filter(TEMPORARY_FILE.fullmatch, filesystem.list_directory(self.root)):
            filesystem.remove_path(f"{self.root}/{name}")
        self._filter_rejects()
        is_subject = self.matcher.is_subject
        if filesystem.is_file(settings_url := f"{self.root}/{SETTINGS}"):
            settings = hash_conditions(filesystem.read_json(settings_url), is_subject, self.id_schema)
            self._replace_json(settings_url, settings)
        summary = hash_conditions(self.summary, is_subject, self.id_schema if self.id_schema.key_columns else None)

        last_prefixes = (*DICTIONARIES, "assignments/")  # a rerun after a kill finds the subjects through these
        self._edit_tables([name for name in self.table_names if not name.startswith(last_prefixes)], deletions)
        has_subjects = bool(len(self.subject_data.ids) or len(deletions.ids))
        if has_subjects and self.assignment_urls:
            summary = summary | {"forgotten": summary["transactions"] - self._recount_clusters(deletions.ids)}
        if has_subjects or has_recounts or len(deletions.items) or summary != self.summary:
            summary = _edit_summary(summary, deletions.items) | _recount_large_orders(self.root, summary)
            write_report(self.root, summary)
            filesystem.sync_to_disk(f"{self.root}/report.html")
            self._replace_json(f"{self.root}/{SUMMARY}", summary)
        for prefix in last_prefixes:
            self._edit_tables([name for name in self.table_names if name.startswith(prefix)], deletions)
        filesystem.sync_to_disk(self.root, recursive=False)

    def _recount_clusters(self, deleted_ids: pa.Array) -> int:
        """Apply the threshold to clusters, values and trends, and return the number of remaining transactions."""
        futures = self.executor.map(_count_remaining, self.assignment_urls, deleted_ids=deleted_ids)
        sizes = sum_sizes(self.executor.gather(futures))
        if self.remaining and len(self.assignment_urls) == len(self.id_urls):
            cluster_persons = read_extract(self.root, CLUSTER_PERSONS)
            tables = recount_clusters(self._make_counter(self.remaining), self.root, cluster_persons)
        else:
            tables = _filter_profiles_by_bound(self.root, self.summary["transactions"], sizes[1:])
        self._replace_tables(tables)
        return int(sizes.sum())

    def _edit_tables(self, names: Sequence[str], deletions: Deletions) -> None:
        self.work.check_claim()
        if not any(map(len, deletions)):
            return
        names = [name for name in names if not name.startswith((POSTINGS, f"{HOLDERS}/transactions/"))]
        futures = self.executor.map(
            _edit_file, names, root=self.root, deletions=deletions, scratch_directory=self.work.path
        )
        for name, row_count in zip(names, self.executor.gather(futures), strict=True):
            self.changed_row_counts[name.rpartition("/")[0] or name] += row_count

    def _filter_rejects(self) -> None:
        staged = f"{self.work.path}/kept"
        self.rejected_row_count = filter_rejects(
            self.executor, self.root, staged, self.matcher.should_keep_rejected_row
        )
        if not self.rejected_row_count:
            return
        staged_names = filesystem.list_directory(filesystem.make_directory(f"{staged}/rejects"))
        for name in filter(REJECTS_FILE_NAME.fullmatch, filesystem.list_directory(f"{self.root}/rejects")):
            if name not in staged_names:  # it stays, empty, or the result would look damaged
                filesystem.write_bytes(f"{staged}/rejects/{name}")
            filesystem.publish_file(f"{staged}/rejects/{name}", f"{self.root}/rejects/{name}")

    def _replace_tables(self, tables: dict[str, pa.Table]) -> None:
        for name, table in tables.items():
            _replace_table(f"{self.root}/{name}", table, self.work.path)

    def _replace_json(self, url: str, document: Json) -> None:
        if document != filesystem.read_json(url):
            temporary_url = f"{self.work.path}/{filesystem.generate_token()}"
            filesystem.write_bytes(temporary_url, json.dumps(document, indent=1).encode(), durable=True)
            filesystem.publish_file(temporary_url, url)

    def commit_erasure(self) -> None:
        if self.remaining and len(self.subject_data.ids):
            commit_holders(self.remaining.transactions, self.root)


def _match_assignments(url: str, matcher: SubjectMatcher) -> SubjectData:
    ids = combine_chunks(read_parquet(url, ["id"])["id"])
    subjects = matcher.find_subjects(ids)
    return SubjectData(subjects.drop_null().unique(), ids.filter(subjects.is_valid()))


def _count_remaining(url: str, deleted_ids: pa.Array) -> Array:
    """Count the other transactions of one assignments file by cluster, starting with cluster -1."""
    table = read_parquet(url, ["id", "cluster"])
    return count_labels(to_numpy(table["cluster"])[~is_in(table["id"], deleted_ids)] + 1)


def _filter_profiles_by_bound(root: str, transaction_count: int, remaining_sizes: Array) -> dict[str, pa.Table]:
    """Without `holders/`, assume that every erased transaction of a cluster had each of the cluster's values."""
    sizes = ClusterSizes.read(root, transaction_count).all_sizes
    remaining_sizes = np.pad(remaining_sizes, (0, len(sizes)))
    value_counts = np.empty(0, np.int64)
    if values := read_optional_table(root, VALUES):
        clusters = to_numpy(values["cluster"])
        value_counts = to_numpy(values["transactions"]) - (sizes[clusters] - remaining_sizes[clusters])
    return filter_profiles(root, remaining_sizes, value_counts)


def _edit_summary(summary: Json, items: pa.Array) -> Json:
    """Return `summary` without single transactions, and without the rows, such as top itemsets, that name `items`."""
    erased_items = set(items.to_pylist())

    def is_kept(row: object) -> bool:
        cells = [row.get(column) for column in ITEM_COLUMNS] if isinstance(row, dict) else []
        return all(erased_items.isdisjoint(cell if isinstance(cell, list) else [cell]) for cell in cells)

    return {
        key: list(filter(is_kept, value)) if isinstance(value, list) else value
        for key, value in summary.items()
        if key not in PERSONAL_SUMMARY_KEYS
    }


def _recount_large_orders(root: str, summary: Json) -> Json:
    """Return the summary keys that change if a very large order was erased. They could be that order's own utility."""
    orders = read_optional_table(root, LARGE_ORDERS)
    if orders is None or len(orders) == summary["large_orders"]:
        return {}
    utility = pc.sum(orders["utility"], min_count=0).as_py()
    shared_utility = summary["shared_utility"] - max(0, summary["large_orders_utility"]) + max(0, utility)
    return {"large_orders": len(orders), "large_orders_utility": utility, "shared_utility": shared_utility}


def _edit_file(name: str, root: str, deletions: Deletions, scratch_directory: str) -> int:
    """Apply `deletions` to one file of a result, and return the number of rows that were changed or removed."""
    table, changed_row_count = edit_table(name, read_parquet(f"{root}/{name}"), deletions)
    if changed_row_count:
        _replace_table(f"{root}/{name}", table, scratch_directory)
    return changed_row_count


def _replace_table(url: str, table: pa.Table, scratch_directory: str) -> None:
    """Replace a file through `scratch_directory`, so that a kill leaves no temporary file in the result."""
    temporary_url = f"{scratch_directory}/{filesystem.generate_token()}"
    write_parquet(temporary_url, table)
    filesystem.sync_to_disk(temporary_url)
    filesystem.publish_file(temporary_url, url)


def edit_table(name: str, table: pa.Table, deletions: Deletions) -> tuple[pa.Table, int]:
    """Return the edited table, and the number of rows that were changed or removed."""
    text_columns = {
        field.name for field in table.schema if getattr(field.type, "value_type", field.type) in (TEXT, pa.string())
    }
    is_removed = np.zeros(len(table), bool)
    is_changed = np.zeros(len(table), bool)
    if "id" in text_columns:
        is_removed |= is_in(table["id"], deletions.ids)
    if text_columns.issuperset(("column", "value")):
        is_removed |= is_in(join_profile_values(table), deletions.values)
    if text_columns.issuperset(MERGE_COLUMNS):
        table, is_changed = _insert_placeholders(table, deletions.ids)
    for column in text_columns.intersection(ID_LIST_COLUMNS):
        is_erased, is_affected = _match_entries(table[column], deletions.ids)
        table = filter_list_columns(table, [column], ~is_erased)
        is_changed |= is_affected
    for column in text_columns.intersection(ITEM_COLUMNS):
        is_erased, is_affected = _match_entries(table[column], deletions.items)
        if name.startswith(DICTIONARIES):
            for blanked_column in text_columns.intersection((column, "name")):
                table = _set_column(table, blanked_column, pc.if_else(is_erased, "", table[blanked_column]))
        elif name not in DESCRIPTIONS:
            is_removed |= is_affected
        elif is_affected.any():
            table = _filter_item_lists(table, ~is_erased, is_affected)
        is_changed |= is_affected
    return table.filter(~is_removed), int(np.count_nonzero(is_removed | is_changed))


def _match_entries(column: pa.ChunkedArray, texts: pa.Array) -> tuple[Array, Array]:
    """Return a mask of the entries of a text or list `column` that are in `texts`, and a mask of their rows."""
    offsets, entries = flatten_lists(column) if is_list_type(column.type) else (np.arange(len(column) + 1), column)
    is_matched = is_in(entries, texts)
    return is_matched, _mark_rows(offsets, is_matched)


def _mark_rows(offsets: Array, entry_mask: Array) -> Array:
    """Mark the rows of a ragged array that have an entry in `entry_mask`."""
    return np.diff(filter_offsets(offsets, entry_mask)) > 0


def _set_column(table: pa.Table, name: str, values: pa.Array | pa.ChunkedArray) -> pa.Table:
    field = table.field(name)
    return table.set_column(table.column_names.index(name), field, values.cast(field.type))


def _insert_placeholders(table: pa.Table, ids: pa.Array) -> tuple[pa.Table, Array]:
    """Rename each cluster that is named after one of `ids` to the last merge that it is part of."""
    masks = {column: is_in(table[column], ids) for column in MERGE_COLUMNS}
    cells = sorted((row, column) for column, mask in masks.items() for row in np.flatnonzero(mask))
    placeholders = {table[column][row].as_py(): f"(forgotten: {column} of step {row + 1})" for row, column in cells}
    if placeholders:
        for column in MERGE_COLUMNS:
            names = [placeholders.get(name, name) for name in table[column].to_pylist()]
            table = _set_column(table, column, pa.array(names, TEXT))
    return table, np.logical_or(*masks.values())


def _filter_item_lists(table: pa.Table, entry_mask: Array, is_affected: Array) -> pa.Table:
    """Apply `entry_mask` to `items` and to each list that is parallel to it, and rename the affected rows."""
    offsets = flatten_lists(table["items"])[0]
    list_columns = {field.name for field in table.schema if is_list_type(field.type)}.difference(ID_LIST_COLUMNS)
    parallel_columns = [name for name in list_columns if np.array_equal(flatten_lists(table[name])[0], offsets)]
    table = filter_list_columns(table, parallel_columns, entry_mask)
    if "name" not in table.column_names:
        return table
    return _set_column(table, "name", pc.if_else(is_affected, derive_names(table), table["name"].cast(TEXT)))
