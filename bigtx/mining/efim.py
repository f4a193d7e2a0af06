"""EFIM on one projected database in memory: the criteria, the search loop and its log. `_kernels.py` has the layouts.

The search writes a compact log, which is decoded into itemsets only once their number is known to be within the limit.
A record has a length and an item: it sets that position of the path, and stands for the path up to there. A record
without support only leads to others. One whose path has n optional items stands for 2**n itemsets. A log starts from
the empty path, so logs can be concatenated.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from bigtx.errors import InputError
from bigtx.mining import _kernels
from bigtx.mining._kernels import (
    ARENA_TOP,
    DEPTH,
    OCCURRENCE_SIZE,
    RECORD_LENGTH,
    RECORD_SIZE,
    RECORD_SUPPORT,
    RECORD_UTILITY,
    SearchScope,
    SearchState,
)
from bigtx.utils import filesystem
from bigtx.utils.arrays import compute_offsets, make_read_only
from bigtx.utils.jit import Array

UNBOUNDED = 2**60  # above every length, item and utility, yet safe to add to
SUPPORT_SCORE_UNIT = 2**24  # a score by support is support * this - length, so the shorter itemset wins a tie

# Limits, relative to `max_itemsets`.
MAX_MEAN_LENGTH = 30
MAX_STEPS_PER_ITEMSET = 200  # this and the next are several times what terminating searches take on public data
MAX_STEPS_PER_ENTRY = 2000
MAX_RULE_LENGTH = 1000
MAX_RULE_ITEMS_PER_ITEMSET = 600  # an itemset's rules hold the square of its length in items
# Only long transactions lead the search this deep, with memory quadratic in their length. This allows 1,300 items.
DEEP_SEARCH_DEPTH = 32
MAX_DEEP_SEARCH_CELLS = 10_000_000

BLOCK_RECORDS = 100_000  # this and the next bound a log, so that it is decoded within the processor's cache
BLOCK_ITEMS = 500_000
STEPS_BETWEEN_CHECKS = 10**8  # a fraction of a second
MIN_ITEMS_FOR_ROOT_SPLIT = 200  # with fewer, a few first items hold all the work, so parts split one level deeper
ARENA_FACTOR = 8  # times the database: enough for the root's projections, and usually for all


class SearchLimitError(InputError):
    """A search exceeded a limit. The message gives the cause, and the caller adds the advice."""


class Itemsets(NamedTuple):
    offsets: Array
    items: Array  # ascending within each itemset
    utilities: Array
    supports: Array


class ResultSize(NamedTuple):
    itemset_count: int = 0
    item_count: int = 0
    max_length: int = 0


def sum_sizes(sizes: Sequence[ResultSize]) -> ResultSize:
    itemset_counts, item_counts, max_lengths = zip(ResultSize(), *sizes, strict=True)
    return ResultSize(sum(itemset_counts), sum(item_counts), max(max_lengths))


@dataclass(frozen=True)
class MiningCriteria:
    """Which itemsets match, and the limits at which a search fails."""

    max_itemsets: int
    min_utility: int = -UNBOUNDED  # without one, itemsets are ranked by support
    min_support: int = 1
    tied_length: int = UNBOUNDED  # longer itemsets need a support above `min_support`
    min_length: int = 1
    max_length: int = UNBOUNDED
    top: int | None = None  # k: raise the threshold to the k-th itemset's score
    keep_ties: bool = True  # otherwise raise it just above that score
    has_unit_utilities: bool = False  # whether every entry has a utility of 1
    needs_rules: bool = False

    @property
    def by_support(self) -> bool:
        return self.min_utility == -UNBOUNDED

    @property
    def is_downward_closed(self) -> bool:
        """Whether every subset of a match is a match too, so that every step of the search yields one."""
        return self.by_support and not self.top and self.min_length == 1

    @property
    def min_score(self) -> int:
        if self.by_support:
            return self.min_support * SUPPORT_SCORE_UNIT - min(self.tied_length, SUPPORT_SCORE_UNIT - 1)
        return self.min_utility

    def match_thresholds(self, utilities: Array, supports: Array, length: int) -> Array:
        """Return a mask of the itemsets of this `length` that meet both thresholds."""
        min_support = self.min_support + 1 if length > self.tied_length else self.min_support
        return np.asarray((utilities >= self.min_utility) & (supports >= min_support))

    def compute_scores(self, utilities: Array, supports: Array, lengths: Array | int) -> Array:
        return np.asarray(supports * np.int64(SUPPORT_SCORE_UNIT) - lengths if self.by_support else utilities)

    def select_top_scores(self, scores: Array) -> Array:
        """Return the `top` highest of the matching scores, or none without a `top`."""
        if not self.top:
            return scores[:0]
        scores = scores[scores >= self.min_score]
        return np.partition(scores, -self.top)[-self.top :] if len(scores) > self.top else scores

    def raise_threshold(self, scores: Array) -> Self:
        """Return the criteria once itemsets with these `scores` are known to exist."""
        top_scores = self.select_top_scores(scores)
        if len(top_scores) != self.top:
            return self
        min_score = int(top_scores.min()) if self.keep_ties else int(top_scores.min()) + 1
        if self.by_support:
            negated_support, tied_length = divmod(-min_score, SUPPORT_SCORE_UNIT)
            return replace(self, min_support=-negated_support, tied_length=tied_length)
        return replace(self, min_utility=min_score)

    def check_size(self, size: ResultSize) -> None:
        max_items = MAX_MEAN_LENGTH * self.max_itemsets
        if size.itemset_count > self.max_itemsets:
            raise SearchLimitError(f"There are more than the limit of {self.max_itemsets:,} such itemsets")
        if size.item_count > max_items:
            raise SearchLimitError(f"These itemsets hold more than the limit of {max_items:,} items")
        has_too_many_rule_items = size.item_count * size.max_length > MAX_RULE_ITEMS_PER_ITEMSET * self.max_itemsets
        if self.needs_rules and (size.max_length > MAX_RULE_LENGTH or has_too_many_rule_items):
            raise SearchLimitError(f"Itemsets of up to {size.max_length:,} items are too long to make rules of")

    def check_steps(self, step_count: int, entry_count: int) -> None:
        max_steps = MAX_STEPS_PER_ITEMSET * self.max_itemsets + MAX_STEPS_PER_ENTRY * entry_count
        if step_count > max_steps and not self.is_downward_closed:
            raise SearchLimitError(f"The search for these itemsets takes more than the limit of {max_steps:,} steps")


class Subtree(NamedTuple):
    """The itemsets that extend `prefix` by an item in `range(first_item, end_item)`, or one part of them."""

    prefix: tuple[int, ...] = ()
    first_item: int = 0
    end_item: int = UNBOUNDED
    min_length: int = 1
    part: int = 0
    part_count: int = 1


def search_subtree(
    databases: Sequence[Array], item_count: int, criteria: MiningCriteria, subtree: Subtree
) -> Iterator[Array]:
    """Yield logs of the matches in `subtree`. Together, `databases` are the projected database of its prefix."""
    cell_count = sum(map(len, databases))
    if not cell_count:
        return
    arena = _allocate_arena(databases, ARENA_FACTOR * cell_count + _kernels.BRANCH_SIZE * item_count)
    del databases
    scope = _build_scope(item_count, criteria, subtree)
    state = _allocate_state(item_count, cell_count, subtree.prefix)
    counters, frames = state.counters, state.frames
    top_scores = np.empty(0, np.int64)
    size = ResultSize()
    record_count = 0
    status, rows_end = _kernels.PAUSED, cell_count
    while status != _kernels.DONE:
        counters[_kernels.MIN_UTILITY : DEPTH] = criteria.min_utility, criteria.min_support, criteria.tied_length
        max_records = min(BLOCK_RECORDS, record_count + max(criteria.top, 100)) if criteria.top else BLOCK_RECORDS
        max_steps = int(counters[_kernels.STEPS]) + STEPS_BETWEEN_CHECKS
        status = _kernels.run_search(arena, state, scope, rows_end, max_records, BLOCK_ITEMS, max_steps)
        rows_end = 0

        depth = counters[DEPTH]
        if status == _kernels.ARENA_FULL:
            arena = _allocate_arena([arena[: frames[depth, ARENA_TOP]]], len(arena))
        if (
            depth > DEEP_SEARCH_DEPTH
            and frames[depth, ARENA_TOP] - frames[DEEP_SEARCH_DEPTH, ARENA_TOP] > MAX_DEEP_SEARCH_CELLS
        ):
            raise SearchLimitError("The search for these itemsets needs too much memory for the longest transactions")
        criteria.check_steps(int(counters[_kernels.STEPS]), cell_count // 2)

        log = state.log[: counters[_kernels.RECORD_COUNT]]
        if criteria.top:
            top_scores = criteria.select_top_scores(np.append(top_scores, _score_log(log[record_count:], criteria)))
            raised_criteria = criteria.raise_threshold(top_scores)
            if raised_criteria != criteria:
                criteria = raised_criteria
                size = ResultSize()  # most of what was counted may no longer match
        record_count = len(log)
        if record_count >= BLOCK_RECORDS or counters[_kernels.DECODED_ITEMS] >= BLOCK_ITEMS or status == _kernels.DONE:
            is_selected = _select_records(log, criteria)
            if is_selected.any():
                size = sum_sizes([size, _measure_log(log, is_selected)])
                criteria.check_size(size)
                yield log.copy()
            counters[[_kernels.RECORD_COUNT, _kernels.DECODED_ITEMS, _kernels.LOGGED_DEPTH]] = record_count = 0


def _build_scope(item_count: int, criteria: MiningCriteria, subtree: Subtree) -> SearchScope:
    root_depth = len(subtree.prefix)
    splits_deeper = item_count < MIN_ITEMS_FOR_ROOT_SPLIT and subtree.part_count > 1
    return SearchScope(
        root_depth,
        subtree.first_item,
        subtree.end_item,
        min_length=max(criteria.min_length, subtree.min_length),
        max_length=criteria.max_length,
        allows_optional=criteria.is_downward_closed
        and criteria.has_unit_utilities
        and criteria.max_length == UNBOUNDED,
        split_depth=root_depth + 2 if splits_deeper else root_depth + 1,
        part=subtree.part,
        part_count=subtree.part_count,
    )


def _allocate_state(item_count: int, cell_count: int, prefix: tuple[int, ...]) -> SearchState:
    state = SearchState(
        counters=np.zeros(_kernels.COUNTERS_SIZE, np.int64),
        frames=np.zeros((item_count + 2, _kernels.FRAME_SIZE), np.int64),
        totals=np.zeros((item_count, _kernels.TOTALS_SIZE), np.int64),
        touched_items=np.empty(item_count + 1, np.int64),
        hash_table=np.empty(cell_count + 8, np.int64),
        log=np.empty((BLOCK_RECORDS + 3 * item_count + 2, RECORD_SIZE), np.int64),
    )
    state.counters[DEPTH] = len(prefix)
    state.frames[1 : len(prefix) + 1, _kernels.PATH_ITEM] = prefix
    return state


# Databases


def build_database(offsets: Array, items: Array, utilities: Array) -> Array:
    database = np.empty(_kernels.HEADER_SIZE * np.count_nonzero(np.diff(offsets)) + 2 * len(items), np.int64)
    offsets, items, utilities = (
        make_read_only(array.astype(np.int64, copy=False)) for array in (offsets, items, utilities)
    )
    item_cursors = compute_offsets(np.bincount(items))
    _kernels.write_database(offsets, items, utilities, item_cursors, np.empty((len(items), 2), np.int64), database)
    return database


def _allocate_arena(databases: Sequence[Array], free_cells: int) -> Array:
    """Concatenate `databases`, followed by `free_cells`. Memory that is never written costs nothing."""
    rows_end = sum(map(len, databases))
    arena = np.empty(rows_end + free_cells, np.int64)
    np.concatenate(databases, out=arena[:rows_end])
    return arena


def add_totals(databases: Sequence[Array], max_added: int, totals: Array) -> None:
    """Add `databases` to each item's `totals`, for a prefix that may gain `max_added` items."""
    rows_end = sum(map(len, databases))
    touched_items = np.empty(len(totals) + 1, np.int64)
    _kernels.accumulate_totals(_allocate_arena(databases, rows_end), rows_end, max_added, totals, touched_items)


def project_databases(
    databases: Sequence[Array], is_kept: Array, item_groups: Array, extends_prefix: Array
) -> Iterator[Array]:
    """Yield each group's projected database, with the kept items alone. Each array is overwritten by the next.

    `item_groups` has each item's group or -1. Where `extends_prefix` is 1, the group's one item joins the prefix.
    """
    rows_end = sum(map(len, databases))
    arena = _allocate_arena(databases, OCCURRENCE_SIZE * rows_end // 2 + rows_end + _kernels.HEADER_SIZE + 2)
    group_sizes = np.zeros(len(extends_prefix), np.int64)
    _kernels.distribute_occurrences(arena, rows_end, item_groups, extends_prefix, group_sizes, False)
    group_offsets = rows_end + compute_offsets(group_sizes)
    _kernels.distribute_occurrences(arena, rows_end, item_groups, extends_prefix, group_offsets[:-1].copy(), True)
    totals = np.zeros((len(is_kept), _kernels.TOTALS_SIZE), np.int64)
    totals[:, _kernels.IS_KEPT] = is_kept
    hash_table = np.empty(4 * group_sizes.max() // OCCURRENCE_SIZE + 8, np.int64)
    output_start = int(group_offsets[-1])
    for start, end in pairwise(group_offsets.tolist()):
        yield arena[output_start : _kernels.project_and_merge(arena, start, end, 1, totals, hash_table, output_start)]


def pack_database(database: Array) -> Array:
    """Return `database` as bytes: an 8-byte header, and the cells in the narrowest dtype that holds them all."""
    itemsize = np.min_scalar_type(min(database.min(initial=0), -1 - database.max(initial=0))).itemsize
    padding = -itemsize * len(database) % 8  # so that the next database stays aligned
    packed = np.zeros(8 + itemsize * len(database) + padding, np.uint8)
    packed[:2] = itemsize, padding
    unpack_database(packed)[:] = database
    return packed


def unpack_database(packed: Array) -> Array:
    """Return a view of the cells, still in their narrow dtype."""
    itemsize, padding = packed[:2].tolist()
    return packed[8 : len(packed) - padding].view(f"<i{itemsize}")


# Logs


@dataclass(frozen=True)
class LogBlock:
    """A log in a scratch file."""

    url: str
    size: ResultSize
    top_scores: Array  # empty without a `top`

    def read_log(self) -> Array:
        return np.frombuffer(filesystem.read_buffer(self.url), np.int64).reshape(-1, RECORD_SIZE)

    def update_size(self, criteria: MiningCriteria) -> Self:
        """Return the block with its size under a raised threshold."""
        log = self.read_log()
        return replace(self, size=_measure_log(log, _select_records(log, criteria)))


def write_log_block(log: Array, criteria: MiningCriteria, scratch_directory: str) -> LogBlock:
    url = f"{scratch_directory}/itemsets-{filesystem.generate_token()}"
    filesystem.write_bytes(url, log.ravel().view(np.uint8).data)
    top_scores = criteria.select_top_scores(_score_log(log, criteria)) if criteria.top else np.empty(0, np.int64)
    return LogBlock(url, _measure_log(log, _select_records(log, criteria)), top_scores)


def build_log(prefix: Sequence[int], items: Array, utilities: Array, supports: Array) -> Array:
    """Return the log of `prefix` plus each of `items`."""
    log = np.zeros((len(prefix) + len(items), RECORD_SIZE), np.int64)
    log[:, RECORD_LENGTH] = np.minimum(np.arange(len(log)), len(prefix)) + 1
    log[:, _kernels.RECORD_ITEM] = np.append(prefix, items)
    log[len(prefix) :, RECORD_UTILITY] = utilities
    log[len(prefix) :, RECORD_SUPPORT] = supports
    return log


def decode_itemsets(logs: Sequence[Array], criteria: MiningCriteria) -> Itemsets:
    """Return the itemsets of `logs` that match `criteria`."""
    log = np.concatenate([np.empty((0, RECORD_SIZE), np.int64), *logs])
    is_selected = _select_records(log, criteria)
    size = _measure_log(log, is_selected)
    offsets = np.empty(size.itemset_count + 1, np.int32)
    items = np.empty(size.item_count + 1, np.int32)
    utilities, supports = np.empty((2, size.itemset_count), np.int64)
    scratch = np.empty((4, log[:, RECORD_LENGTH].max(initial=0) + 1), np.int64)
    _kernels.decode_log(log, is_selected, scratch, offsets, items, utilities, supports)
    return Itemsets(offsets, items[:-1], utilities, supports)


def _score_records(log: Array, criteria: MiningCriteria) -> Array:
    return criteria.compute_scores(log[:, RECORD_UTILITY], log[:, RECORD_SUPPORT], log[:, RECORD_LENGTH])


def _score_log(log: Array, criteria: MiningCriteria) -> Array:
    """Return the scores of the records that are itemsets."""
    return _score_records(log[log[:, RECORD_SUPPORT] > 0], criteria)


def _select_records(log: Array, criteria: MiningCriteria) -> Array:
    """Return a mask of the matches. A top-k threshold may have risen since they were logged."""
    is_selected: Array = log[:, RECORD_SUPPORT] > 0
    if criteria.top:
        is_selected &= _score_records(log, criteria) >= criteria.min_score
    return is_selected


def _measure_log(log: Array, is_selected: Array) -> ResultSize:
    lengths = log[:, RECORD_LENGTH] * is_selected
    optional_counts = log[:, _kernels.RECORD_OPTIONAL_COUNT].copy()
    itemset_counts = is_selected.astype(np.int64) << optional_counts
    item_count = ((2 * lengths - optional_counts) * itemset_counts).sum() // 2  # an optional item is in half of them
    return ResultSize(int(itemset_counts.sum()), int(item_count), int(lengths.max(initial=0)))
