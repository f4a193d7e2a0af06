"""Writes profiles.parquet, which describes the clusters by the columns of --by and by day, and its report extracts.

A *key* is a column's name with one of its values, and a *cell* is a cluster with a key. Each partition counts its own
cells, and shuffles them to tasks that each reduce one range of clusters.

For trends, a cell also has a weight. Each person has the same total weight, spread over their days, so that a bot that
is always active counts no more than anyone else.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigtx.execution.executor import Executor, Future
from bigtx.execution.shuffle import (
    ShuffleFile,
    ShuffleInput,
    get_shuffle_input,
    read_shuffle_file,
    shuffle_partitions,
    write_shuffle_file,
)
from bigtx.io.encoding import BY_SEPARATOR, DAY_COLUMN
from bigtx.results.clusters import ClusterSizes, select_top_by_group
from bigtx.results.extracts import TRENDS, VALUES
from bigtx.results.privacy import MIN_PERSONS, is_person_column
from bigtx.store.store import Store, get_session_users
from bigtx.utils import filesystem
from bigtx.utils.arrays import (
    combine_chunks,
    encode_integers,
    expand_row_indices,
    flatten_lists,
    make_list_array,
    sum_by_key,
    to_numpy,
)
from bigtx.utils.jit import Array
from bigtx.utils.parquet import open_parquet_writer, write_parquet

PROFILES = "profiles.parquet"
PERSON_WEIGHT = 2**24  # an integer, so that sums do not depend on their order
PARTITIONS_PER_TASK = 4  # cells are far fewer than entries, so a task can reduce those of several partitions
TOP_VALUES_BY_COUNT = 5  # that the report shows for each cluster and column
TOP_VALUES_BY_LIFT = 3
PERIOD_LENGTHS = (1, 7, 28, 91, 364)  # in days; whole weeks, so that every period has the same weekdays
MAX_PERIOD_COUNT = 62
TRIMMED_SHARE = 0.001  # of the weight at either end, so that a few wrong dates do not stretch a trend over decades
FIRST_MONDAY = 4  # in days since 1970


class PartitionProfile(NamedTuple):
    cells: ShuffleFile
    key_totals: ShuffleFile


class _KeyStatistics(NamedTuple):
    """Totals over all partitions. The arrays are aligned with `keys`, except the last two."""

    keys: pa.Array  # sorted, and encoded as in a store's column `by`
    columns: pa.Array
    values: pa.Array
    shares: Array  # of all transactions
    is_public: Array  # whether the report may list the value
    periods: Array  # -1 unless the key is a day
    period_starts: list[str]
    period_weights: Array


class _ClusterRangeProfile(NamedTuple):
    rows: ShuffleFile  # of profiles.parquet
    top_values: pa.Table
    trends: pa.Table


@dataclass(frozen=True)
class ProfileWriter:
    store: Store
    has_sessions: bool
    has_time: bool  # whether the column DAY_COLUMN comes from --time
    work_directory: str

    def count_partition(self, table: pa.Table, labels: Array, sizes: ClusterSizes) -> PartitionProfile:
        offsets, entries = flatten_lists(table["by"])
        rows = expand_row_indices(offsets)
        encoded_entries = entries.dictionary_encode()
        keys = encoded_entries.dictionary
        codes = to_numpy(encoded_entries.indices, np.int64)

        persons = rows
        if self.has_sessions:  # a user's sessions are all in one partition
            persons = to_numpy(get_session_users(table["id"]).dictionary_encode().indices, np.int64)[rows]
        is_day = to_numpy(pc.starts_with(keys, DAY_COLUMN + BY_SEPARATOR), bool)[codes] & self.has_time
        day_counts = np.maximum(np.bincount(persons, is_day), 1).astype(np.int64)
        weights = np.where(is_day, (PERSON_WEIGHT // day_counts)[persons], 0)
        person_codes = _encode_cells(persons, codes, len(keys))[1] if self.has_sessions else codes
        key_totals = {
            "key": keys,
            "transactions": np.bincount(codes, minlength=len(keys)),
            "weight": sum_by_key(codes, weights, len(keys)),
            "persons": np.bincount(person_codes, minlength=len(keys)),
        }

        entry_labels = labels[rows]
        is_assigned = entry_labels >= 0
        clusters, cell_codes, cell_indices = _encode_cells(entry_labels[is_assigned], codes[is_assigned], len(keys))
        cells = {
            "cluster": clusters,
            "key": keys.take(cell_codes),
            "transactions": np.bincount(cell_indices),
            "weight": sum_by_key(cell_indices, weights[is_assigned], len(clusters)),
        }
        task_count = math.ceil(len(self.store.partitions) / PARTITIONS_PER_TASK)
        task_offsets = np.searchsorted(clusters, np.linspace(0, len(sizes.all_sizes), task_count + 1))
        return PartitionProfile(
            write_shuffle_file(self._generate_url(), pa.table(cells), task_offsets),
            write_shuffle_file(self._generate_url(), pa.table(key_totals)),
        )

    def write_tables(
        self, executor: Executor, parts: list[PartitionProfile], sizes: Future[ClusterSizes], directory: str
    ) -> None:
        statistics = executor.submit(self._reduce_keys, get_shuffle_input([part.key_totals for part in parts]))
        cell_inputs = shuffle_partitions([part.cells for part in parts], executor)
        profiles = executor.map(self._reduce_cells, cell_inputs, statistics=statistics, sizes=sizes)
        executor.submit(self._write_files, profiles, statistics, directory).result()

    def _generate_url(self) -> str:
        return f"{self.work_directory}/profiles-{filesystem.generate_token()}"

    def _reduce_keys(self, key_input: ShuffleInput) -> _KeyStatistics:
        table = key_input.read_batch()
        keys = table["key"].unique().sort()
        codes = to_numpy(pc.index_in(table["key"], keys))
        counts, weights, person_counts = (
            sum_by_key(codes, to_numpy(table[name]), len(keys)) for name in ("transactions", "weight", "persons")
        )
        key_parts = pc.split_pattern(keys, BY_SEPARATOR, max_splits=1)
        columns = pc.list_element(key_parts, 0)
        values = pc.list_element(key_parts, 1)

        is_day = to_numpy(pc.equal(columns, DAY_COLUMN), bool) & self.has_time
        is_public = (person_counts >= MIN_PERSONS) & ~is_day
        for column in self.store.profile_columns:
            is_in_column = to_numpy(pc.equal(columns, column), bool)
            if is_person_column(column, person_counts[is_in_column]):
                is_public[is_in_column] = False

        days = pc.strptime(values, "%Y-%m-%d", "s", error_is_null=True).cast(pa.date32()).cast(pa.int32())
        day_rows = np.flatnonzero(is_day & to_numpy(days.is_valid(), bool))
        periods = np.full(len(keys), -1)
        periods[day_rows], period_starts = _assign_periods(to_numpy(days.take(day_rows)), weights[day_rows])
        period_weights = sum_by_key(periods, weights, len(period_starts) + 1)[:-1]
        shares = counts / self.store.transaction_count
        return _KeyStatistics(keys, columns, values, shares, is_public, periods, period_starts, period_weights)

    def _reduce_cells(
        self, cell_input: ShuffleInput, statistics: _KeyStatistics, sizes: ClusterSizes
    ) -> _ClusterRangeProfile:
        table = cell_input.read_batch()
        codes = to_numpy(pc.index_in(table["key"], statistics.keys))
        clusters, codes, cell_indices = _encode_cells(to_numpy(table["cluster"]), codes, len(statistics.keys))
        counts = sum_by_key(cell_indices, to_numpy(table["transactions"]), len(clusters))
        weights = sum_by_key(cell_indices, to_numpy(table["weight"]), len(clusters))
        shares = counts / sizes.all_sizes[clusters]
        rows = pa.table(
            {
                "cluster": clusters.astype(np.int32),
                "column": statistics.columns.take(codes),
                "value": statistics.values.take(codes),
                "transactions": counts,
                "share": shares,
                "lift": shares / statistics.shares[codes],
            }
        )
        is_reported = sizes.reported_sizes[clusters] >= MIN_PERSONS
        public_rows = rows.filter(is_reported & statistics.is_public[codes] & (counts >= MIN_PERSONS))
        periods = statistics.periods[codes]
        in_trend = is_reported & (periods >= 0)
        trends = _build_trends(clusters[in_trend], periods[in_trend], weights[in_trend], len(statistics.period_starts))
        rows_file = write_shuffle_file(self._generate_url(), rows)
        return _ClusterRangeProfile(rows_file, _select_top_values(public_rows), trends)

    def _write_files(self, profiles: list[_ClusterRangeProfile], statistics: _KeyStatistics, directory: str) -> None:
        """Only one range of profiles.parquet is in memory at a time."""
        url = self._generate_url()
        with filesystem.open_output_stream(url) as file, open_parquet_writer(file, profiles[0].rows.schema) as writer:
            for profile in profiles:
                writer.write_table(read_shuffle_file(profile.rows))
        filesystem.publish_file(url, f"{directory}/{PROFILES}")
        write_parquet(f"{directory}/{VALUES}", pa.concat_tables(profile.top_values for profile in profiles))

        period_count = len(statistics.period_starts)
        if period_count > 1:
            overall_trend = _build_trends(
                np.full(period_count, -1), np.arange(period_count), statistics.period_weights, period_count
            )
            trends = pa.concat_tables([overall_trend, *(profile.trends for profile in profiles)])
            metadata = {"days": " ".join(statistics.period_starts)}
            write_parquet(f"{directory}/{TRENDS}", trends.replace_schema_metadata(metadata))


def _encode_cells(clusters: Array, codes: Array, key_count: int) -> tuple[Array, Array, Array]:
    """Return the clusters and the key codes of the unique cells, sorted, and the index of each input's cell."""
    key_count = max(1, key_count)
    cells, cell_indices = encode_integers(clusters.astype(np.int64) * key_count + codes)
    return cells // key_count, cells % key_count, cell_indices


def _assign_periods(days: Array, weights: Array) -> tuple[Array, list[str]]:
    """Return the period of each of the ascending `days`, or -1 for a trimmed one, and each period's first date."""
    if not len(days):
        return days, []
    trimmed_bounds = np.array([TRIMMED_SHARE, 1 - TRIMMED_SHARE]) * weights.sum()
    first_day, last_day = days[np.searchsorted(np.cumsum(weights), trimmed_bounds)].tolist()
    length = _choose_period_length(last_day - first_day)
    starts = np.arange(first_day - (first_day - FIRST_MONDAY) % min(length, 7), last_day + 1, length)
    periods = (days - starts[0]) // length
    periods[(periods < 0) | (periods >= len(starts))] = -1
    return periods, starts.astype("M8[D]").astype(str).tolist()


def _choose_period_length(day_span: int) -> int:
    for length in PERIOD_LENGTHS:
        if day_span < length * (MAX_PERIOD_COUNT - 1):
            return length
    return PERIOD_LENGTHS[-1] * math.ceil(day_span / PERIOD_LENGTHS[-1] / (MAX_PERIOD_COUNT - 1))


def _select_top_values(rows: pa.Table) -> pa.Table:
    """For each cluster and column, keep the top rows by count, and those by count times log lift."""
    columns = combine_chunks(rows["column"]).dictionary_encode()
    clusters, _, groups = _encode_cells(to_numpy(rows["cluster"]), to_numpy(columns.indices), len(columns.dictionary))
    counts = to_numpy(rows["transactions"])
    lift_scores = counts * np.log(to_numpy(rows["lift"]))
    _, top_by_count = select_top_by_group(groups, counts, len(clusters), TOP_VALUES_BY_COUNT)
    _, top_by_lift = select_top_by_group(groups, lift_scores, len(clusters), TOP_VALUES_BY_LIFT)
    top_rows = rows.take(np.union1d(top_by_count, top_by_lift))
    return top_rows.sort_by([("cluster", "ascending"), ("transactions", "descending")])


def _build_trends(clusters: Array, periods: Array, weights: Array, period_count: int) -> pa.Table:
    """Return each `cluster` with a list of its `people` in each period."""
    unique_clusters, rows = np.unique_inverse(clusters)
    offsets = np.arange(len(unique_clusters) + 1) * period_count
    persons = sum_by_key(rows * period_count + periods, weights, offsets[-1]) / PERSON_WEIGHT
    return pa.table({"cluster": unique_clusters.astype(np.int32), "people": make_list_array(offsets, persons)})
