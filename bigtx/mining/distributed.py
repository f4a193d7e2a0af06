"""Distributes EFIM over tasks, for high-utility, frequent and top-k itemsets.

Items are pruned and ranked by transaction-weighted utility, or by support. The search is then split by first item,
recursively, until each projected database fits in one task. A database's size is counted in cells, its integers.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, Self, cast

import numpy as np
import pyarrow as pa

from bigtx.execution.executor import Executor, Future
from bigtx.execution.shuffle import (
    ShuffleFile,
    ShuffleInput,
    get_shuffle_input,
    remove_shuffle_files,
    shuffle_partitions,
    write_shuffle_file,
)
from bigtx.mining import efim
from bigtx.mining._kernels import (
    ENTRIES,
    HEADER_SIZE,
    LOCAL_UTILITY,
    ROWS,
    SUBTREE_SUPPORT,
    SUBTREE_UTILITY,
    SUPPORT,
    TOTALS_SIZE,
    UTILITY,
)
from bigtx.mining.efim import LogBlock, MiningCriteria, Subtree
from bigtx.store.store import Store
from bigtx.store.vocabulary import Vocabulary, make_vocabulary
from bigtx.utils import filesystem
from bigtx.utils.arrays import (
    compute_offsets,
    sum_by_key,
    sum_positive_values,
    to_numpy,
    wrap_buffer,
)
from bigtx.utils.jit import Array

TASK_BYTES_PER_CELL = 32  # a cell takes 8, and the search keeps several projections beside it
MAX_TASK_GROWTH = 8  # how much larger a task may become, to avoid a projection
MAX_THREAD_MEMORY_FRACTION = 1 / 8  # that such a task may take
MAX_PROJECTIONS_PER_PASS = 2048  # the client receives the size of each from every chunk
PROJECTED_TASKS_PER_CHUNK = 2  # in one pass
MAX_SEED_LENGTH = 3  # itemsets up to this length are quick to rank, even in long transactions
TASKS_PER_THREAD = 8  # between checks of the limits
REDUCTION_FAN_IN = 4

type PartitionLoader = Callable[[], tuple[Array, Array, Array]]  # returns offsets, codes and utilities
type DatabaseLoader = Callable[[], list[Array]]


@dataclass(frozen=True)
class TransactionSource:
    loaders: Sequence[PartitionLoader | Future[PartitionLoader]]
    bucket_offsets: Array  # the first code of each bucket of items, and the number of items last
    load_supports: Callable[[int], Array]  # of one bucket's items
    entry_count: int

    @classmethod
    def from_store(cls, store: Store) -> Self:
        loaders = [partial(store.read_entries, partition) for partition in store.partitions]
        return cls(loaders, store.code_bounds, store.read_item_counts, store.entry_count)


class Ranking(NamedTuple):
    """The search numbers the promising items by rank: ascending by transaction-weighted utility, or by support."""

    vocabulary: Vocabulary
    ranks: Array  # of each item of `vocabulary`
    supports: Array  # by rank

    def get_codes(self) -> Array:
        """Return the store's code of each rank."""
        return self.vocabulary.list_codes()[np.argsort(self.ranks)]

    def load_transactions(self, load_partition: PartitionLoader) -> tuple[Array, Array, Array]:
        """Return a partition's offsets, ranks and utilities, without the items that have no rank."""
        offsets, codes, utilities = load_partition()
        offsets, items, is_kept = self.vocabulary.remap_entries(offsets, codes)
        return offsets, self.ranks.take(items), utilities.compress(is_kept)


class MiningResult(NamedTuple):
    blocks: list[LogBlock]
    criteria: MiningCriteria  # with the threshold that a top-k search has reached
    ranking: Future[Ranking]


def mine_itemsets(
    executor: Executor, source: TransactionSource, criteria: MiningCriteria, task_bytes: int, scratch_directory: str
) -> MiningResult:
    """Find all itemsets that match `criteria`, in tasks that each handle about `task_bytes`."""
    task_cells = task_bytes // TASK_BYTES_PER_CELL
    fits_in_task = 2 * source.entry_count <= task_cells
    if fits_in_task:
        source = replace(source, loaders=executor.map(_preload_partition, source.loaders))

    def run_search(criteria: MiningCriteria) -> MiningResult:
        ranking, criteria = _rank_items(executor, source, criteria, scratch_directory)
        miner = _Miner(executor, criteria, ranking, task_cells, scratch_directory)
        if fits_in_task:
            miner.search_subtrees([(executor.map(_load_database, source.loaders, ranking=ranking), Subtree())])
        else:
            futures = executor.map(_write_partition, source.loaders, ranking=ranking, directory=scratch_directory)
            files, cell_counts = zip(*executor.gather(futures, "Preparing"), strict=True)
            miner.search_prefix(_split_projection(get_shuffle_input(files), int(np.sum(cell_counts))), ())
        return MiningResult(miner.blocks, miner.criteria, ranking)

    if criteria.top and not criteria.by_support:  # the threshold from short itemsets prunes most long ones
        for length in range(max(2, criteria.min_length), min(MAX_SEED_LENGTH + 1, criteria.max_length)):
            min_utility = run_search(replace(criteria, max_length=length)).criteria.min_utility
            criteria = replace(criteria, min_utility=min_utility)
    return run_search(criteria)


def split_batches[T](elements: Sequence[T], sizes: Sequence[int], max_size: int) -> list[list[T]]:
    """Split `elements` into runs whose `sizes` sum to at most `max_size`. A larger element is a run by itself."""
    batches: list[list[T]] = []
    batch_size = math.inf
    for element, size in zip(elements, sizes, strict=True):
        if batch_size + size > max_size:
            batches.append([])
            batch_size = 0
        batches[-1].append(element)
        batch_size += size
    return batches


# Ranking the items


class _ItemStatistics(NamedTuple):
    """Of the items of one bucket."""

    supports: Array
    upper_bounds: Array  # the transaction-weighted utility, or the support
    utilities: Array


def _rank_items(
    executor: Executor, source: TransactionSource, criteria: MiningCriteria, directory: str
) -> tuple[Future[Ranking], MiningCriteria]:
    """Return the ranking, and `criteria` with any top-k threshold that single items give."""
    offsets = source.bucket_offsets
    sums_by_bucket: Sequence[ShuffleInput | None] = [None] * (len(offsets) - 1)
    if not criteria.by_support:
        futures = executor.map(_write_item_sums, source.loaders, bucket_offsets=offsets, directory=directory)
        sums_by_bucket = shuffle_partitions(executor.gather(futures, "Weighing the items"), executor)
    loaders = [
        partial(_load_item_statistics, partial(source.load_supports, bucket), sums, offsets[bucket])
        for bucket, sums in enumerate(sums_by_bucket)
    ]
    if criteria.top and criteria.min_length == 1:
        scores = executor.gather(executor.map(_score_top_items, loaders, criteria=criteria))
        criteria = criteria.raise_threshold(np.concatenate(scores))
    promising_items = executor.map(_select_promising_items, loaders, criteria=criteria)
    return executor.submit(_build_ranking, promising_items, offsets), criteria


def _write_item_sums(load_partition: PartitionLoader, bucket_offsets: Array, directory: str) -> ShuffleFile:
    offsets, codes, utilities = load_partition()
    transaction_utilities = sum_positive_values(offsets, utilities)
    if len(codes) and codes.max() - codes.min() < 4 * len(codes):  # dense enough to sum without sorting
        unique_codes, keys = np.arange(codes.min(), codes.max() + 1), (codes - codes.min()).astype(np.intp)
    else:
        unique_codes, keys = np.unique_inverse(codes)
    upper_bounds = sum_by_key(keys, np.repeat(transaction_utilities, np.diff(offsets)), len(unique_codes))
    sums = sum_by_key(keys, utilities, len(unique_codes))
    table = pa.table({"code": unique_codes.astype(np.int32), "bound": upper_bounds, "utility": sums})
    table = table.filter(upper_bounds + np.abs(sums) > 0)
    url = f"{directory}/sums-{filesystem.generate_token()}"
    return write_shuffle_file(url, table, np.searchsorted(to_numpy(table["code"]), bucket_offsets))


def _load_item_statistics(
    load_supports: Callable[[], Array], sums: ShuffleInput | None, first_code: int
) -> _ItemStatistics:
    supports = load_supports().astype(np.int64)
    if sums is None:
        return _ItemStatistics(supports, supports, supports)
    batch = sums.read_batch()
    rows = to_numpy(batch["code"]) - first_code
    upper_bounds, utilities = (sum_by_key(rows, to_numpy(batch[name]), len(supports)) for name in ("bound", "utility"))
    return _ItemStatistics(supports, upper_bounds, utilities)


def _score_top_items(load_statistics: Callable[[], _ItemStatistics], criteria: MiningCriteria) -> Array:
    supports, _, utilities = load_statistics()
    return criteria.select_top_scores(criteria.compute_scores(utilities, supports, 1)[supports >= criteria.min_support])


def _select_promising_items(
    load_statistics: Callable[[], _ItemStatistics], criteria: MiningCriteria
) -> tuple[Array, Array, Array]:
    """Return the rows in the bucket, the supports and the upper bounds of the items that can be in a match."""
    supports, upper_bounds, _ = load_statistics()
    rows = np.flatnonzero(criteria.match_thresholds(upper_bounds, supports, criteria.min_length))
    return rows, supports[rows], upper_bounds[rows]


def _build_ranking(promising_items: list[tuple[Array, Array, Array]], bucket_offsets: Array) -> Ranking:
    rows_by_bucket, supports, upper_bounds = zip(*promising_items, strict=True)
    codes = np.concatenate([rows + bucket_offsets[bucket] for bucket, rows in enumerate(rows_by_bucket)])
    order = np.argsort(np.concatenate(upper_bounds), kind="stable")
    return Ranking(make_vocabulary(codes, bucket_offsets[-1]), np.argsort(order), np.concatenate(supports)[order])


# Splitting the search


class _Chunk(NamedTuple):
    """Some rows of a projected database."""

    load_databases: DatabaseLoader
    cell_count: int


class _ItemRange(NamedTuple):
    """Consecutive items that extend a prefix, and share one projected database."""

    first_item: int
    end_item: int
    cell_count: int  # an upper bound


@dataclass
class _Miner:
    executor: Executor
    criteria: MiningCriteria
    ranking: Future[Ranking]
    task_cells: int
    directory: str
    blocks: list[LogBlock] = field(default_factory=list)

    def search_prefix(self, chunks: list[_Chunk], prefix: tuple[int, ...]) -> None:
        """Find every match that extends `prefix`, whose projected database is `chunks`."""
        database = _merge_chunks(chunks)
        if database.cell_count <= self.task_cells:
            return self.search_subtrees([(database.load_databases, Subtree(prefix))])
        thread_count = self.executor.thread_count
        chunk_cells = min(self.task_cells, database.cell_count // thread_count)
        batches = split_batches(chunks, [chunk.cell_count for chunk in chunks], chunk_cells)
        chunks = [_merge_chunks(batch) for batch in batches]
        totals = self._reduce_totals(chunks, self.criteria.max_length - len(prefix))
        block, item_ranges = self.executor.submit(
            _plan_search, totals, prefix, self.criteria, self.task_cells, thread_count, self.directory
        ).result()
        if self._is_cheaper_in_one_task(database.cell_count, item_ranges):
            return self.search_subtrees([(database.load_databases, Subtree(prefix))])
        self._add_blocks([block])
        pass_cells = PROJECTED_TASKS_PER_CHUNK * self.task_cells * len(chunks)
        min_cells = pass_cells // MAX_PROJECTIONS_PER_PASS
        sizes = [max(min(item_range.cell_count, database.cell_count), min_cells) for item_range in item_ranges]
        for ranges_of_pass in split_batches(item_ranges, sizes, pass_cells):
            self._search_item_ranges(chunks, prefix, ranges_of_pass[::-1], totals)

    def search_subtrees(self, jobs: Sequence[tuple[DatabaseLoader | list[Future[Array]], Subtree]]) -> None:
        """Search each subtree in its projected database, in several parts if threads would otherwise be idle."""
        part_count = max(1, self.executor.thread_count // max(1, len(jobs)))
        tasks = [
            (databases, subtree._replace(part=part, part_count=part_count))
            for databases, subtree in jobs
            for part in range(part_count)
        ]
        batch_size = TASKS_PER_THREAD * self.executor.thread_count
        for start in range(0, len(tasks), batch_size):
            futures = self.executor.map(
                _search_projection,
                *zip(*tasks[start : start + batch_size], strict=True),
                ranking=self.ranking,
                criteria=self.criteria,
                directory=self.directory,
            )
            title = f"Mining, {start / len(tasks):.0%} of this pass done" if start else "Mining"
            self._add_blocks([*blocks for blocks in self.executor.gather(futures, title)])

    def _search_item_ranges(
        self, chunks: list[_Chunk], prefix: tuple[int, ...], item_ranges: list[_ItemRange], totals: Future[Array]
    ) -> None:
        """Project `chunks` for each range, and search it. An item whose projection is too large joins the prefix."""
        extends_prefix = [item_range.cell_count > self.task_cells for item_range in item_ranges]
        futures = self.executor.map(
            _project_chunk,
            chunks,
            item_ranges=item_ranges,
            extends_prefix=extends_prefix,
            totals=totals,
            criteria=self.criteria,
            directory=self.directory,
        )
        files, cell_counts_by_chunk = zip(*self.executor.gather(futures, "Projecting"), strict=True)
        projections = shuffle_partitions(files, self.executor)
        cell_counts = np.sum(cell_counts_by_chunk, axis=0).tolist()
        jobs, large_projections = [], []
        for index, (first_item, end_item, _) in reversed(list(enumerate(item_ranges))):
            load_databases = partial(_read_databases, projections[index])
            if not extends_prefix[index]:
                jobs.append((load_databases, Subtree(prefix, first_item, end_item, len(prefix) + 2)))
            elif cell_counts[index] <= self.task_cells:
                jobs.append((load_databases, Subtree((*prefix, first_item))))
            else:
                large_projections.append((_split_projection(projections[index], cell_counts[index]), first_item))
        self.search_subtrees(jobs)
        for projected_chunks, item in large_projections:
            self.search_prefix(projected_chunks, (*prefix, item))
        remove_shuffle_files(projections)

    def _is_cheaper_in_one_task(self, cell_count: int, item_ranges: list[_ItemRange]) -> bool:
        """Projecting copies a long row once for each of its items, which is worth a larger task to avoid."""
        projected_cells = sum(item_range.cell_count for item_range in item_ranges)
        max_bytes = self.executor.memory_limit / self.executor.threads_per_worker * MAX_THREAD_MEMORY_FRACTION
        max_cells = min(MAX_TASK_GROWTH * self.task_cells, max_bytes / TASK_BYTES_PER_CELL)
        return cell_count <= min(projected_cells / MAX_TASK_GROWTH, max_cells)

    def _reduce_totals(self, chunks: list[_Chunk], max_added: int) -> Future[Array]:
        """Sum each item's totals in a tree. They stay with the workers, since there may be millions of items."""
        task_count = min(len(chunks), self.executor.thread_count)
        groups = [chunks[index::task_count] for index in range(task_count)]
        totals = self.executor.map(_compute_totals, groups, ranking=self.ranking, max_added=max_added)
        while len(totals) > 1:
            totals = self.executor.map(sum, itertools.batched(totals, REDUCTION_FAN_IN, strict=False))
        return totals[0]

    def _add_blocks(self, blocks: list[LogBlock]) -> None:
        self.blocks += blocks
        if self.criteria.top:
            scores = np.concatenate([np.empty(0, np.int64), *(block.top_scores for block in self.blocks)])
            self.criteria = self.criteria.raise_threshold(scores)
            kept_blocks = [block for block in self.blocks if len(self.criteria.select_top_scores(block.top_scores))]
            futures = self.executor.map(LogBlock.update_size, kept_blocks, criteria=self.criteria)
            self.blocks = self.executor.gather(futures)
        self.criteria.check_size(efim.sum_sizes([block.size for block in self.blocks]))


def _split_projection(projection: ShuffleInput, cell_count: int) -> list[_Chunk]:
    """Return a chunk for each file of `projection`, with its cells estimated from its bytes."""
    total_bytes = sum(end - start for _, start, end in projection.ranges)
    return [
        _Chunk(
            partial(_read_databases, replace(projection, ranges=[(url, start, end)])),
            cell_count * (end - start) // total_bytes,
        )
        for url, start, end in projection.ranges
    ]


def _merge_chunks(chunks: list[_Chunk]) -> _Chunk:
    return _Chunk(partial(_load_chunks, chunks), sum(chunk.cell_count for chunk in chunks))


# Tasks


def _preload_partition(load_partition: PartitionLoader) -> PartitionLoader:
    """Return a loader that keeps the partition in memory."""
    return partial(cast(Callable[..., tuple[Array, Array, Array]], tuple), load_partition())


def _load_database(load_partition: PartitionLoader, ranking: Ranking) -> Array:
    return efim.build_database(*ranking.load_transactions(load_partition))


def _load_chunks(chunks: list[_Chunk]) -> list[Array]:
    return [*chunk.load_databases() for chunk in chunks]


def _read_databases(projection: ShuffleInput) -> list[Array]:
    return [efim.unpack_database(wrap_buffer(packed.as_buffer())) for packed in projection.read_batch()["database"]]


def _write_databases(databases: Iterable[Array], directory: str) -> tuple[ShuffleFile, Array]:
    """Write each database as one partition of a shuffle file. Also return their cell counts."""
    cell_counts, packed = zip(*((len(database), efim.pack_database(database)) for database in databases), strict=True)
    buffers = [None, pa.py_buffer(compute_offsets(list(map(len, packed)))), pa.py_buffer(np.concatenate(packed))]
    table = pa.table({"database": pa.Array.from_buffers(pa.large_binary(), len(packed), buffers)})
    url = f"{directory}/database-{filesystem.generate_token()}"
    return write_shuffle_file(url, table, np.arange(len(packed) + 1)), np.array(cell_counts)


def _write_partition(load_partition: PartitionLoader, ranking: Ranking, directory: str) -> tuple[ShuffleFile, Array]:
    """Write a partition as one database, with equal rows merged."""
    item_count = len(ranking.ranks)
    databases = efim.project_databases(
        [_load_database(load_partition, ranking)],
        is_kept=np.ones(item_count, bool),
        item_groups=np.zeros(item_count, np.int64),
        extends_prefix=np.zeros(1, np.int64),
    )
    return _write_databases(databases, directory)


def _compute_totals(chunks: list[_Chunk], ranking: Ranking, max_added: int) -> Array:
    totals = np.zeros((len(ranking.ranks), TOTALS_SIZE), np.int64)
    for chunk in chunks:
        efim.add_totals(chunk.load_databases(), max_added, totals)
    return totals


def _plan_search(
    totals: Array, prefix: tuple[int, ...], criteria: MiningCriteria, task_cells: int, thread_count: int, directory: str
) -> tuple[LogBlock, list[_ItemRange]]:
    """Return the matches that are `prefix` plus one item, and the ranges of promising items, highest ranks first."""
    length = len(prefix) + 1
    is_match = criteria.match_thresholds(totals[:, UTILITY], totals[:, SUPPORT], length)
    is_match &= length >= criteria.min_length
    log = efim.build_log(prefix, np.flatnonzero(is_match), totals[is_match, UTILITY], totals[is_match, SUPPORT])
    is_promising = criteria.match_thresholds(totals[:, SUBTREE_UTILITY], totals[:, SUBTREE_SUPPORT], length + 1)
    items = np.flatnonzero(is_promising & (length < criteria.max_length))
    cell_counts = ((HEADER_SIZE + 2) * totals[items, ROWS] + 2 * totals[items, ENTRIES]).tolist()
    max_cells = min(task_cells, sum(cell_counts) // (4 * thread_count))  # several tasks a thread, as their work varies
    batches = split_batches(list(zip(items.tolist(), cell_counts, strict=True)), cell_counts, max_cells)
    item_ranges = [_ItemRange(batch[0][0], batch[-1][0] + 1, sum(size for _, size in batch)) for batch in batches]
    return efim.write_log_block(log, criteria, directory), item_ranges[::-1]


def _project_chunk(
    chunk: _Chunk,
    item_ranges: list[_ItemRange],
    extends_prefix: list[bool],
    totals: Array,
    criteria: MiningCriteria,
    directory: str,
) -> tuple[ShuffleFile, Array]:
    is_kept = criteria.match_thresholds(totals[:, LOCAL_UTILITY], totals[:, SUPPORT], 2)
    item_groups = np.full(len(totals), -1)
    for group, (first_item, end_item, _) in enumerate(item_ranges):
        item_groups[first_item:end_item] = group
    item_groups[~criteria.match_thresholds(totals[:, SUBTREE_UTILITY], totals[:, SUBTREE_SUPPORT], 2)] = -1
    databases = efim.project_databases(chunk.load_databases(), is_kept, item_groups, np.array(extends_prefix, np.int64))
    return _write_databases(databases, directory)


def _search_projection(
    databases: DatabaseLoader | list[Array],
    subtree: Subtree,
    ranking: Ranking,
    criteria: MiningCriteria,
    directory: str,
) -> list[LogBlock]:
    logs = efim.search_subtree(databases() if callable(databases) else databases, len(ranking.ranks), criteria, subtree)
    return [efim.write_log_block(log, criteria, directory) for log in logs]
