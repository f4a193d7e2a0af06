"""Replicates a clustering across workers by replaying a journal of moves.

Each worker process has one replica of the index and the labels. Each round of moves is an immutable journal entry, and
a task is given the journal whose state it needs. The replica applies or undoes entries until it matches. So only moves
are transferred, a new worker catches up by itself, a task may run twice, and truncating the journal is a rollback.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import pyarrow as pa

from bigtx.cluster.clope._index_kernels import NEW_CLUSTER, NONE, InvertedIndex
from bigtx.cluster.clope.index import (
    INITIAL_CLUSTER_CAPACITY,
    ClusteringState,
    MoveBatch,
    allocate_index,
    apply_moves,
    ensure_capacity,
)
from bigtx.execution.columns import StoredColumn, write_column
from bigtx.execution.executor import Executor, Future, register_cleanup
from bigtx.store.shards import FULL_RANGE, HashRange, Shard, ShardedData
from bigtx.utils import filesystem
from bigtx.utils.arrays import flatten_lists, make_list_array, to_numpy
from bigtx.utils.jit import Array

type Assigner = Callable[[ClusteringState, Shard], Array]  # returns the next cluster of each transaction of the shard

MOVES_SCHEMA = pa.schema(
    {"row": pa.int64(), "key": pa.uint64(), "items": pa.large_list(pa.int32()), "from": pa.int32(), "to": pa.int32()}
)


class ReplicatedClustering:
    """The driver's handle on a clustering of `data`, in which all transactions start unassigned."""

    def __init__(self, executor: Executor, data: ShardedData, scratch: str) -> None:
        self.executor = executor
        self.data = data
        self.journal: tuple[JournalEntry, ...] = ()  # assign an earlier value to roll back
        self.replica = executor.submit(
            _get_replica,
            data.item_counts,
            filesystem.generate_token(),
            data.transaction_count,
            executor.threads_per_worker,
        )
        self._scratch = scratch
        self._journal_directory = None if executor.is_synchronous else filesystem.make_directory(f"{scratch}/journal")

    def run_rounds(
        self, assign: Assigner, bounds: Sequence[float] = FULL_RANGE, salt: int = 0, title: str | None = None
    ) -> int:
        """Run one round for each hash range between consecutive `bounds`, and return the number of moves.

        In a round, the transactions in the range are assigned against a frozen state, and then all moves are applied.
        All rounds are submitted at once, each depending on the previous one, so that none waits for the client.
        """
        move_counts: list[Future[int]] = []
        previous_round: list[Future[int]] = []
        for hash_range in pairwise(bounds):
            previous_round = self._submit_round(self.data.shards, assign, hash_range, salt, previous_round)
            move_counts += previous_round
        return sum(self.executor.gather(move_counts, title))

    def run_single_task_round(self, shard: Future[Shard], assign: Assigner, title: str | None = None) -> None:
        """Run one round in which `assign` gets all transactions of `shard`, in their order."""
        self.executor.gather(self._submit_round([shard], assign, FULL_RANGE, 0, []), title)

    def _submit_round(
        self,
        shards: list[Future[Shard]],
        assign: Assigner,
        hash_range: HashRange,
        salt: int,
        dependencies: list[Future[int]],
    ) -> list[Future[int]]:
        entry = JournalEntry(self._journal_directory, len(shards))
        move_counts = self.executor.map(
            _run_round,
            shards,
            range(len(shards)),
            replica=self.replica,
            journal=self.journal,
            entry=entry,
            assign=assign,
            hash_range=hash_range,
            salt=salt,
            dependencies=dependencies,
        )
        self.journal += (entry,)
        return move_counts

    def relabel_clusters(self, mapping: dict[int, int]) -> None:
        """Move all members of each key of `mapping` to its value."""
        pairs = np.array(list(mapping.items()), np.int32).reshape(-1, 2)
        self.run_rounds(partial(_map_labels, pairs=pairs))

    def load_labels(self, labels: StoredColumn) -> None:
        self.run_rounds(partial(_read_labels, labels=labels))

    def save_labels(self) -> StoredColumn:
        return self.submit(_write_labels, self._scratch).result()

    def submit[T](self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        """Submit `function(state, *arguments)` for the current state, which `function` must not modify."""
        return self.executor.submit(_call_with_state, self.replica, self.journal, function, *arguments)

    def map_parts[T](self, function: Callable[[ClusteringState, int, int], T]) -> list[Future[T]]:
        """Submit `function(state, part, part_count)` for as many parts as can run concurrently."""
        part_count = min(len(self.data.shards), self.executor.thread_count)
        calls = [(self.replica, self.journal, function, part, part_count) for part in range(part_count)]
        return self.executor.map(_call_with_state, *zip(*calls, strict=True))


# Tasks


def _run_round(
    shard: Shard,
    part: int,
    replica: Replica,
    journal: tuple[JournalEntry, ...],
    entry: JournalEntry,
    assign: Assigner,
    hash_range: HashRange,
    salt: int,
    dependencies: list[int],
) -> int:
    """Assign the transactions in `hash_range`, write their moves as `part` of `entry`, and return their number.

    `dependencies` only delays the task until the last entry of `journal` is complete.
    """
    shard = shard.select_hash_range(hash_range, salt)
    with replica.open_state(journal) as state:
        sources = state.labels[shard.rows]
        targets = assign(state, shard)
    moved_rows = np.flatnonzero(sources != targets)
    moved_rows = moved_rows[np.argsort(targets[moved_rows])]  # `apply_moves` is fastest in target order
    entry.write_part(part, Moves(shard.take_rows(moved_rows), sources[moved_rows], targets[moved_rows]))
    return len(moved_rows)


def _call_with_state[T](
    replica: Replica, journal: tuple[JournalEntry, ...], function: Callable[..., T], *arguments: Any
) -> T:
    with replica.open_state(journal) as state:
        return function(state, *arguments)


def _map_labels(state: ClusteringState, shard: Shard, pairs: Array) -> Array:
    mapping = np.append(np.arange(len(state.inverted_index.cluster_stats)), NONE).astype(np.int32)
    mapping[pairs[:, 0]] = pairs[:, 1]
    return np.asarray(mapping[state.labels[shard.rows]])


def _read_labels(state: ClusteringState, shard: Shard, labels: StoredColumn) -> Array:
    return labels.read_rows(shard.rows)


def _write_labels(state: ClusteringState, scratch: str) -> StoredColumn:
    return write_column(state.labels, scratch)


# The journal


class Moves(NamedTuple):
    """Transactions, with the clusters that they leave and join."""

    shard: Shard
    sources: Array
    targets: Array


@dataclass(frozen=True)
class JournalEntry:
    """The moves of one round: a file for each shard, or a list in memory if `directory` is None."""

    directory: str | None
    part_count: int
    name: str = field(default_factory=filesystem.generate_token)
    in_memory_parts: list[Moves] = field(default_factory=list, compare=False)

    def write_part(self, part: int, moves: Moves) -> None:
        if self.directory is None:
            self.in_memory_parts.append(moves)
            return
        shard, sources, targets = moves
        columns = [shard.rows, shard.keys, make_list_array(shard.offsets, shard.items), sources, targets]
        filesystem.write_bytes(
            f"{self.directory}/{self.name}-{part}", pa.record_batch(columns, schema=MOVES_SCHEMA).serialize()
        )

    def read_parts(self) -> list[Moves]:
        if self.directory is None:
            return self.in_memory_parts
        return [_read_moves(f"{self.directory}/{self.name}-{part}") for part in range(self.part_count)]


def _read_moves(url: str) -> Moves:
    batch = pa.ipc.read_record_batch(filesystem.read_bytes(url), MOVES_SCHEMA)
    offsets, items = flatten_lists(batch["items"])
    shard = Shard(to_numpy(batch["row"]), to_numpy(batch["key"]), offsets, to_numpy(items))
    return Moves(shard, to_numpy(batch["from"]), to_numpy(batch["to"]))


# Replicas


class Replica:
    """The index and the labels in one process. It replays with `thread_count` threads, since its tasks wait anyway."""

    def __init__(self, item_counts: Array, name: str, transaction_count: int, thread_count: int) -> None:
        self._item_counts = item_counts
        self._name = name
        self._thread_count = thread_count
        self._labels = np.full(transaction_count, NONE, np.int32)
        capacity = min(transaction_count, INITIAL_CLUSTER_CAPACITY + transaction_count // 16)
        self._index = allocate_index(item_counts, capacity)
        self._cluster_count = 0
        self._applied_entries: list[JournalEntry] = []
        self._previous_cluster_counts: list[int] = []  # before each applied entry
        self._reader_count = 0
        self._condition = threading.Condition()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the state, which the receiving worker rebuilds from the journal."""
        return _unpickle_replica, (self._item_counts, self._name, len(self._labels), self._thread_count)

    @contextmanager
    def open_state(self, journal: Sequence[JournalEntry]) -> Iterator[ClusteringState]:
        """Yield the state after `journal`. Threads share the state, so it changes only while it has no readers."""
        with self._condition:
            self._condition.wait_for(lambda: not self._reader_count or self._applied_entries[-1:] == [*journal[-1:]])
            while not self._is_prefix_of(journal):
                self._undo_last_entry()
            for entry in journal[len(self._applied_entries) :]:
                self._apply_entry(entry)
            self._reader_count += 1
        try:
            yield ClusteringState(self._get_index_view(), self._labels, self._item_counts)
        finally:
            with self._condition:
                self._reader_count -= 1
                self._condition.notify_all()

    def _is_prefix_of(self, journal: Sequence[JournalEntry]) -> bool:
        """An entry determines all entries before it, so only the last applied one is compared."""
        count = len(self._applied_entries)
        return count == 0 or (count <= len(journal) and self._applied_entries[-1] == journal[count - 1])

    def _apply_entry(self, entry: JournalEntry) -> None:
        """Apply one round. New clusters are numbered in the key order of their first members."""
        parts = entry.read_parts()
        previous_count = self._cluster_count
        targets = np.concatenate([moves.targets for moves in parts])
        new_rows = np.flatnonzero(targets == NEW_CLUSTER)
        new_keys = np.concatenate([moves.shard.keys for moves in parts])[new_rows]
        targets[new_rows[np.argsort(new_keys, kind="stable")]] = previous_count + np.arange(len(new_rows))
        self._cluster_count = max(previous_count, int(targets.max(initial=NONE)) + 1)
        self._index = ensure_capacity(self._index, self._item_counts, self._cluster_count)
        part_targets = np.split(targets, np.cumsum([len(moves.shard) for moves in parts])[:-1])
        self._apply_moves([moves._replace(targets=labels) for moves, labels in zip(parts, part_targets, strict=True)])
        self._applied_entries.append(entry)
        self._previous_cluster_counts.append(previous_count)

    def _undo_last_entry(self) -> None:
        parts = self._applied_entries[-1].read_parts()
        self._apply_moves([Moves(shard, self._labels[shard.rows], sources) for shard, sources, _ in parts])
        self._applied_entries.pop()
        self._cluster_count = self._previous_cluster_counts.pop()

    def _apply_moves(self, parts: list[Moves]) -> None:
        batches = [MoveBatch(shard.offsets, shard.items, sources, targets) for shard, sources, targets in parts]
        apply_moves(self._get_index_view(), batches, self._thread_count)
        for shard, _, targets in parts:
            self._labels[shard.rows] = targets

    def _get_index_view(self) -> InvertedIndex:
        """Return the index with `cluster_stats` limited to the clusters created so far."""
        return self._index._replace(cluster_stats=self._index.cluster_stats[: self._cluster_count])


_replicas_by_name: WeakValueDictionary[str, Replica] = WeakValueDictionary()
_replicas_lock = threading.Lock()
# Dask drops idle copies of a result, and a new replica would replay the whole journal. These references prevent that.
_replica_cache: deque[Replica] = deque(maxlen=2)
register_cleanup(_replica_cache.clear)


def _get_replica(item_counts: Array, name: str, transaction_count: int, thread_count: int) -> Replica:
    """Return this process's only replica called `name`, creating it if necessary."""
    with _replicas_lock:
        replica = _replicas_by_name.get(name)
        if replica is None:
            replica = _replicas_by_name[name] = Replica(item_counts, name, transaction_count, thread_count)
        return replica


def _unpickle_replica(item_counts: Array, name: str, transaction_count: int, thread_count: int) -> Replica:
    replica = _get_replica(item_counts, name, transaction_count, thread_count)
    if replica not in _replica_cache:
        _replica_cache.append(replica)
    return replica
