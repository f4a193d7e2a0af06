"""The threshold rule of statistical disclosure control: a report shows only what MIN_PERSONS distinct persons share.

`PersonCounter` counts the persons behind items, combinations, clusters and values. This module applies the rule to
clusters and their profiles, and catalogue.py to items and combinations. Writing a result and `forget` share both.

`shown/cluster_persons.parquet` has each `cluster` and its `persons`. A result of `assign`, whose descriptions come from
its model's data, also has `fitted_persons`.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigtx.execution.executor import Executor, Future
from bigtx.io.encoding import BY_SEPARATOR
from bigtx.results._privacy_kernels import find_prefix_records
from bigtx.results.clusters import build_cluster_names, set_column
from bigtx.results.directory import CLUSTERS
from bigtx.results.extracts import CLUSTER_PERSONS, TRENDS, VALUES, read_optional_table
from bigtx.results.migration import read_extract
from bigtx.store.persons import RecordMatcher, count_persons
from bigtx.store.store import Store, get_entries
from bigtx.store.vocabulary import make_vocabulary
from bigtx.utils.arrays import (
    TEXT,
    combine_chunks,
    expand_row_indices,
    filter_offsets,
    flatten_lists,
    is_in,
    make_list_array,
    pack_keys,
    sort_by_key,
    to_numpy,
)
from bigtx.utils.hashing import encode_strings
from bigtx.utils.jit import Array
from bigtx.utils.parquet import read_parquet, write_parquet

MIN_PERSONS = 5  # statistics offices commonly suppress smaller cells
MIN_ID_COLUMN_VALUES = 50  # a column with this many values, most of them rare, is treated as a column of ids
PERSON_COLUMN_NAME = re.compile(
    r"(^|[\W_])(id|ip|uid|uuid|guid)$"
    r"|(account|anon|buyer|card|client|cookie|customer|e-?mail|member|patient|person|phone|session|user|visitor)"
    r"[\W_]?(address|code|id|key|name|no|nr|number)?$"
    r"|(device|pseudo|cust)[\W_]?id$|(first|last|full|sur)[\W_]?name$",
    re.IGNORECASE,
)
ITEM_LIST_COLUMNS = ("items", "names", "shares", "lifts")


def is_person_column_name(column: str) -> bool:
    """Return whether `column` is named like a column that identifies persons, such as CustomerID or email."""
    return bool(PERSON_COLUMN_NAME.search(column.strip()))


def is_person_column(column: str, value_counts: Array) -> bool:
    """Return whether the values of `column` are likely to identify persons, given how many ids have each value.

    A customer with many invoices has a high count, so the threshold on single values does not suffice.
    """
    is_mostly_rare = len(value_counts) >= MIN_ID_COLUMN_VALUES and np.median(value_counts) < MIN_PERSONS
    return is_person_column_name(column) or bool(is_mostly_rare)


@dataclass(frozen=True)
class PersonCounter:
    """Counts distinct persons in a store. Each method is one pass over its partitions."""

    executor: Executor
    store: Store
    has_sessions: bool
    scratch_directory: str

    @property
    def ids_are_persons(self) -> bool:
        """If so, a count of transactions is already a count of persons."""
        return not (self.has_sessions or self.store.has_persons)

    def count_by_item(self, codes: Future[Array] | Array) -> Future[Array]:
        """Count, for each of the ascending item `codes`, the persons whose own rows have that item."""
        code_count = self.executor.submit(len, codes).result()
        return self._count_by_key(_match_items, code_count, codes=codes, item_count=self.store.item_count)

    def count_by_prefix(self, code_lists: Future[pa.Array] | pa.Array) -> Future[Array]:
        """Count, for each entry of `code_lists`, the persons who have its list's items up to it in one transaction.

        A count of MIN_PERSONS or more is a lower bound.
        """
        entry_count = self.executor.submit(_count_entries, code_lists).result()
        return self._count_by_key(_match_prefixes, entry_count, code_lists=code_lists, item_count=self.store.item_count)

    def count_by_cluster(self, directory: str, cluster_count: int, value_count: int) -> tuple[Array, Array]:
        """Count the persons of each cluster, and of each row of `shown/values.parquet`, of the result in `directory`.

        The result must have an assignments file for each partition of the store, with all of its ids.
        """
        counts = self._count_by_key(
            _match_clusters_and_values,
            cluster_count + value_count,
            source=self.store,
            directory=directory,
            cluster_count=cluster_count,
        ).result()
        return counts[:cluster_count], counts[cluster_count:]

    def _count_by_key(self, match: RecordMatcher, key_count: int, **shared: Any) -> Future[Array]:
        if not key_count:
            return self.executor.submit(np.zeros, 0, np.int64)
        return count_persons(
            self.executor,
            self.store,
            match,
            key_count,
            sessions=self.has_sessions,
            scratch_directory=self.scratch_directory,
            **shared,
        )


def _count_entries(lists: pa.Array) -> int:
    return len(lists.flatten())


def _match_items(records: pa.Table, partition_index: int, codes: Array, item_count: int) -> tuple[Array, Array]:
    offsets, item_indices, _ = make_vocabulary(codes, item_count).remap_entries(*get_entries(records))
    return expand_row_indices(offsets), item_indices


def _match_prefixes(
    records: pa.Table, partition_index: int, code_lists: pa.Array, item_count: int
) -> tuple[Array, Array]:
    """Pair each prefix, keyed by its last entry, with records of at most MIN_PERSONS persons that contain it."""
    list_offsets, list_codes = flatten_lists(code_lists)
    codes, list_items = np.unique(to_numpy(list_codes, np.int64), return_inverse=True)
    record_offsets, record_items, _ = make_vocabulary(codes, item_count).remap_entries(*get_entries(records))
    order, posting_offsets = sort_by_key(record_items, len(codes))
    matches = np.full((len(list_items), MIN_PERSONS), -1, np.int64)
    find_prefix_records(
        np.array(list_offsets, np.int64),
        list_items,
        record_offsets,
        record_items,
        posting_offsets,
        expand_row_indices(record_offsets)[order],
        encode_strings(combine_chunks(records["person"])).codes,
        matches,
    )
    return matches[matches >= 0], np.nonzero(matches >= 0)[0]


def _match_clusters_and_values(
    records: pa.Table, partition_index: int, source: Store, directory: str, cluster_count: int
) -> tuple[Array, Array]:
    """Pair each record with its cluster, and with `cluster_count` plus the row of each of its (cluster, value)."""
    assignments = read_parquet(f"{directory}/assignments/part-{partition_index:05}.parquet", ["id", "cluster"])
    ids = source.read_partition(partition_index, "id")["id"]
    if not ids.equals(assignments["id"]):  # `forget` edits the assignments last
        assignments = assignments.take(pc.index_in(ids, assignments["id"]))
    clusters = to_numpy(assignments["cluster"], np.int64)[to_numpy(records["row"])]
    clustered_records = np.flatnonzero(clusters >= 0)
    value_table = read_optional_table(directory, VALUES)
    if not value_table:
        return clustered_records, clusters[clustered_records]

    table_values = join_profile_values(value_table)
    table_cells = pack_keys(to_numpy(value_table["cluster"]), _find_indices(table_values, table_values))
    offsets, values = flatten_lists(records["by"])
    value_records = expand_row_indices(offsets)
    cells = pack_keys(clusters[value_records], _find_indices(values, table_values))
    table_rows = _find_indices(pa.array(cells), pa.array(table_cells))
    return (
        np.concatenate([clustered_records, value_records[table_rows >= 0]]),
        np.concatenate([clusters[clustered_records], cluster_count + table_rows[table_rows >= 0]]),
    )


def _find_indices(values: pa.Array, candidates: pa.Array) -> Array:
    """Return the index of each value's first occurrence in `candidates`, or -1."""
    return to_numpy(pc.index_in(values, candidates).fill_null(-1), np.int64)


def join_profile_values(profiles: pa.Table) -> pa.Array:
    """Return the `column` and `value` of each row, encoded as in a store's `by` column."""
    columns = (profiles[name].cast(TEXT) for name in ("column", "value"))
    return combine_chunks(pc.binary_join_element_wise(*columns, pa.scalar(BY_SEPARATOR, TEXT)))


def write_cluster_persons(counter: PersonCounter, directory: str, model_directory: str | None) -> None:
    """Write the table after the assignments and profiles, and apply the threshold to the report's values and trends.

    `model_directory` is the result whose model labelled the data, if that is another.
    """
    cluster_persons = read_parquet(f"{directory}/{CLUSTERS}", ["cluster", "size"]).rename_columns({"size": "persons"})
    if model_directory:
        fitted = read_extract(model_directory, CLUSTER_PERSONS)
        fitted_persons = fitted["persons"].take(pc.index_in(cluster_persons["cluster"], fitted["cluster"]))
        cluster_persons = cluster_persons.append_column("fitted_persons", fitted_persons)
    tables = {CLUSTER_PERSONS: cluster_persons}
    if not counter.ids_are_persons:
        tables = recount_clusters(counter, directory, cluster_persons)
    for name, table in tables.items():
        write_parquet(f"{directory}/{name}", table)


def recount_clusters(counter: PersonCounter, directory: str, cluster_persons: pa.Table) -> dict[str, pa.Table]:
    """Return the new extracts by name: `cluster_persons`, and the values and trends that reach the threshold."""
    clusters = to_numpy(cluster_persons["cluster"])
    value_count = len(read_optional_table(directory, VALUES) or ())
    cluster_counts, value_counts = counter.count_by_cluster(directory, int(clusters.max(initial=-1)) + 1, value_count)
    tables = filter_profiles(directory, cluster_counts, value_counts)
    return tables | {CLUSTER_PERSONS: set_column(cluster_persons, "persons", pa.array(cluster_counts[clusters]))}


def filter_profiles(directory: str, cluster_counts: Array, value_counts: Array) -> dict[str, pa.Table]:
    """Return the report's values and trends by name, without the rows whose person count is below the threshold."""
    tables = {}
    if values := read_optional_table(directory, VALUES):
        tables[VALUES] = values.filter(value_counts >= MIN_PERSONS)
    if trends := read_optional_table(directory, TRENDS):
        public_clusters = np.append(np.flatnonzero(cluster_counts >= MIN_PERSONS), -1)  # -1 is the overall trend
        tables[TRENDS] = trends.filter(np.isin(to_numpy(trends["cluster"]), public_clusters))
    return tables


def _find_small_clusters(cluster_persons: pa.Table, column: str) -> Array:
    return np.asarray(to_numpy(cluster_persons["cluster"])[to_numpy(cluster_persons[column]) < MIN_PERSONS])


def _mark_withheld(directory: str, table: pa.Table) -> Array:
    """Mark the rows of a result's clusters or levels whose description would be the baskets of a few persons.

    A group is withheld if all of its clusters are, because they could have the same persons.
    """
    cluster_persons = read_extract(directory, CLUSTER_PERSONS)
    column = "fitted_persons" if "fitted_persons" in cluster_persons.column_names else "persons"
    small_clusters = _find_small_clusters(cluster_persons, column)
    if "group" not in table.column_names:
        return np.isin(to_numpy(table["cluster"]), small_clusters)
    clusters = read_parquet(f"{directory}/{CLUSTERS}")
    public_clusters = clusters.filter(~np.isin(to_numpy(clusters["cluster"]), small_clusters))
    levels = to_numpy(table["level"])
    groups = to_numpy(table["group"])
    is_withheld = np.zeros(len(table), bool)
    for level in np.unique(levels).tolist():
        is_withheld |= (levels == level) & ~np.isin(groups, to_numpy(public_clusters[f"level_{level}"]))
    return is_withheld


def filter_descriptions(directory: str, table: pa.Table, public_items: pa.Array) -> pa.Table:
    """Return a result's clusters or levels with only `public_items` in their lists, and none in `withheld` rows.

    A `name` that was derived from the first items is derived again. It is empty if no item is left.
    """
    is_withheld = _mark_withheld(directory, table)
    offsets, items = flatten_lists(table["items"])
    names = combine_chunks(table["name"]).cast(TEXT)
    is_derived = pc.equal(names, derive_names(table))
    is_public = is_in(items, public_items) & ~is_withheld[expand_row_indices(offsets)]
    table = filter_list_columns(table, ITEM_LIST_COLUMNS, is_public)
    table = set_column(table, "name", pc.if_else(is_derived, derive_names(table), names))
    return table.append_column("withheld", [is_withheld])


def filter_item_clusters(directory: str, catalogue: pa.Table) -> pa.Table:
    """Remove small clusters from the catalogue's list of each item's clusters, which would reveal their baskets."""
    small_clusters = _find_small_clusters(read_extract(directory, CLUSTER_PERSONS), "persons")
    clusters = to_numpy(flatten_lists(catalogue["clusters"])[1])
    return filter_list_columns(catalogue, ("clusters", "counts"), ~np.isin(clusters, small_clusters))


def derive_names(table: pa.Table) -> pa.Array:
    """Return the default name of each cluster or group, from its items' `names` if there are any."""
    return build_cluster_names(table["names" if "names" in table.column_names else "items"])


def filter_list_columns(table: pa.Table, columns: Collection[str], mask: Array) -> pa.Table:
    """Keep the entries in `mask` of those parallel list `columns` that `table` has. Their types do not change."""
    for index, field in enumerate(table.schema):
        if field.name in columns:
            offsets, values = flatten_lists(table[field.name])
            lists = make_list_array(filter_offsets(offsets, mask), values.filter(mask))
            table = table.set_column(index, field, lists.cast(field.type))
    return table
