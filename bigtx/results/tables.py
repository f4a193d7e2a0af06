"""Writes the tables that every clustering has, from one pass over the data.

A task for each partition writes its assignments, and computes the partial counts and samples for the other tables.
Each of those is then reduced by tasks of its own: see items.py, profiles.py and examples.py.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bigtx.execution.columns import StoredColumn
from bigtx.execution.executor import CompletedFuture, Executor, Future
from bigtx.execution.shuffle import ShuffleFile, get_shuffle_input, shuffle_partitions, write_shuffle_file
from bigtx.results.assignments import ClassScores, compute_class_scores, count_classes, count_labels, sum_sizes
from bigtx.results.catalogue import read_described_items, select_known_items
from bigtx.results.clusters import ClusterSizes, ClusterTables, ClusterUtilities, add_utilities, write_cluster_tables
from bigtx.results.examples import sample_candidates, select_examples, write_examples
from bigtx.results.extracts import LOPSIDED
from bigtx.results.items import ItemRanges, RequiredItems, build_pairs, shuffle_pairs, write_item_range
from bigtx.results.model import ModelItems
from bigtx.results.profiles import PartitionProfile, ProfileWriter
from bigtx.store.store import Dataset, Store, get_entries
from bigtx.store.vocabulary import Vocabulary
from bigtx.utils import filesystem
from bigtx.utils.arrays import (
    combine_chunks,
    flatten_lists,
    sum_rows,
    to_numpy,
)
from bigtx.utils.jit import Array
from bigtx.utils.parquet import write_parquet

PROGRESS_TITLE = "Writing the result"


@dataclass(frozen=True)
class AssignmentColumns:
    columns: dict[str, StoredColumn]
    transform: Callable[[dict[str, Array]], dict[str, Array]]  # applied to each partition before it is written
    scored_column: str  # the one to score against known classes


class AssignmentStatistics(NamedTuple):
    """What the summary needs from the tables."""

    sizes: Array
    scores: ClassScores | None
    unassigned_utility: int | float | None = None


@dataclass
class _PartitionCounts:
    sizes: Array
    class_counts: pa.Table | None = None
    utilities: ClusterUtilities | None = None
    profile: PartitionProfile | None = None
    pairs: ShuffleFile | None = None
    example_candidates: ShuffleFile | None = None


def write_numeric_tables(
    executor: Executor,
    data: Dataset,
    assignments: AssignmentColumns,
    cluster_tables: Future[ClusterTables],
    directory: str,
) -> AssignmentStatistics:
    """Write the clusters and the assignments, which is all that the result of a numeric table has."""
    executor.submit(write_cluster_tables, cluster_tables, None, directory).result()
    filesystem.make_directory(f"{directory}/assignments")
    futures = executor.map(
        _process_numeric_partition, data.partitions, data=data, assignments=assignments, directory=directory
    )
    return _merge_statistics(executor.gather(futures, PROGRESS_TITLE))


def _process_numeric_partition(
    partition: int, data: Dataset, assignments: AssignmentColumns, directory: str
) -> _PartitionCounts:
    return _write_assignment_file(partition, data, data.read_ids(partition), assignments, directory)[1]


def _write_assignment_file(
    partition: int, data: Dataset, table: pa.Table, assignments: AssignmentColumns, directory: str
) -> tuple[Array, _PartitionCounts]:
    """Return the partition's labels and their counts. `table` has its `id`, and any known class as `label`."""
    start, end = data.get_row_range(partition)
    columns = {name: column.read_range(start, end) for name, column in assignments.columns.items()}
    columns = assignments.transform(columns)
    write_parquet(f"{directory}/assignments/part-{partition:05}.parquet", pa.table({"id": table["id"], **columns}))
    counts = _PartitionCounts(count_labels(columns["cluster"]))
    if "label" in table.column_names:
        counts.class_counts = count_classes(columns[assignments.scored_column], table["label"])
    return columns["cluster"], counts


def _merge_statistics(parts: list[_PartitionCounts]) -> AssignmentStatistics:
    return AssignmentStatistics(
        sum_sizes([part.sizes for part in parts]), compute_class_scores([part.class_counts for part in parts])
    )


@dataclass(frozen=True)
class TableWriter:
    """Writes the tables of a store's clusters."""

    store: Store
    assignments: AssignmentColumns
    cluster_tables: Future[ClusterTables]
    item_names: Future[pa.Table] | None
    items: ModelItems | None  # without them, there are no `items/` and no examples
    has_utilities: bool  # whether the method has put them in `cluster_tables` itself
    profile_writer: ProfileWriter | None
    directory: str
    work_directory: str

    def write_tables(self, executor: Executor) -> tuple[AssignmentStatistics, Future[pa.Array], list[Future[pa.Table]]]:
        """Also return the items that the report's descriptions name, and the catalogue's rows for the model's items."""
        store = self.store
        filesystem.make_directory(f"{self.directory}/assignments")
        sizes = executor.submit(ClusterSizes.from_tables, self.cluster_tables, store.transaction_count)
        vocabulary = self.items.vocabulary if self.items else None
        ranges = executor.submit(ItemRanges.from_vocabulary, vocabulary, store) if vocabulary else None
        futures = executor.map(
            _process_store_partition,
            store.partitions,
            store=store,
            assignments=self.assignments,
            sizes=sizes,
            vocabulary=vocabulary,
            ranges=ranges,
            profile_writer=self.profile_writer,
            directory=self.directory,
            work_directory=self.work_directory,
        )
        parts = executor.gather(futures, PROGRESS_TITLE)
        statistics = _merge_statistics(parts)

        cluster_tables = self.cluster_tables
        if store.utility_scale is not None:
            utilities = ClusterUtilities.merge_parts([part.utilities for part in parts if part.utilities])
            write_parquet(f"{self.directory}/{LOPSIDED}", pa.table({"cluster": utilities.find_dominated_clusters()}))
            if not self.has_utilities:
                cluster_tables = executor.submit(add_utilities, cluster_tables, utilities.totals, store)
                statistics = statistics._replace(unassigned_utility=store.to_input_unit(int(utilities.totals[-1])))
        executor.submit(write_cluster_tables, cluster_tables, self.item_names, self.directory).result()

        described_items = executor.submit(read_described_items, self.directory)
        catalogue_parts = []
        if self.items and ranges:
            catalogue_parts.append(self._write_items(executor, parts, self.items, ranges, sizes, described_items))
        if self.profile_writer:
            profiles = [part.profile for part in parts if part.profile]
            self.profile_writer.write_tables(executor, profiles, sizes, self.directory)
        return statistics, described_items, catalogue_parts

    def _write_items(
        self,
        executor: Executor,
        parts: list[_PartitionCounts],
        items: ModelItems,
        ranges: Future[ItemRanges],
        sizes: Future[ClusterSizes],
        described_items: Future[pa.Array],
    ) -> Future[pa.Table]:
        """Start writing `items/` and the examples, and return their part of the catalogue."""
        filesystem.make_directory(f"{self.directory}/items")
        candidate_files = [part.example_candidates for part in parts if part.example_candidates]
        example_table = executor.submit(select_examples, get_shuffle_input(candidate_files))
        pair_inputs = shuffle_partitions([part.pairs for part in parts if part.pairs], executor)
        search_parts = executor.map(
            write_item_range,
            range(len(pair_inputs)),
            pair_inputs,
            ranges=ranges,
            store=self.store,
            vocabulary=items.vocabulary,
            model_directory=items.model_directory,
            sizes=sizes,
            required=executor.submit(_collect_required_items, described_items, example_table),
            directory=self.directory,
        )
        return executor.submit(
            _write_examples, search_parts, example_table, described_items, items.vocabulary, self.directory
        )


def _process_store_partition(
    partition: int,
    store: Store,
    assignments: AssignmentColumns,
    sizes: ClusterSizes,
    vocabulary: Vocabulary | None,
    ranges: ItemRanges | None,
    profile_writer: ProfileWriter | None,
    directory: str,
    work_directory: str,
) -> _PartitionCounts:
    table = store.read_partition(partition)
    labels, counts = _write_assignment_file(partition, store, table, assignments, directory)
    row_utilities = None
    if store.utility_scale is not None:
        offsets, utilities = flatten_lists(table["utilities"])
        row_utilities = sum_rows(offsets, to_numpy(utilities))
        counts.utilities = ClusterUtilities.from_transactions(labels, row_utilities, len(sizes.all_sizes))
    if profile_writer:
        counts.profile = profile_writer.count_partition(table, labels, sizes)
    if vocabulary and ranges:
        offsets, pairs = build_pairs(*get_entries(table), labels, vocabulary)
        ids = combine_chunks(table["id"])
        candidates = sample_candidates(ids, labels, offsets, pairs, row_utilities, sizes.reported_sizes)
        url = f"{work_directory}/examples-{filesystem.generate_token()}"
        counts.example_candidates = write_shuffle_file(url, candidates)
        counts.pairs = shuffle_pairs(pairs, ranges, work_directory)
    return counts


def _collect_required_items(described_items: pa.Array, example_table: pa.Table) -> RequiredItems:
    _, example_items = flatten_lists(example_table["items"])
    return RequiredItems(described_items, np.unique(to_numpy(example_items)))


def _write_examples(
    search_parts: list[pa.Table],
    example_table: pa.Table,
    described_items: pa.Array,
    vocabulary: Vocabulary,
    directory: str,
) -> pa.Table:
    """Write examples.parquet, and return the catalogue's rows for the model's items."""
    search_items = pa.concat_tables(search_parts)
    example_items = write_examples(example_table, search_items, directory)
    required_items = pa.concat_arrays([described_items, example_items])
    return select_known_items(search_items, required_items, ModelItems(CompletedFuture(vocabulary)))
