"""The kernels of EFIM: projected databases, the depth-first search, and its log. Every array is int64 unless noted.

A *database* is a sequence of rows in one flat array. A row has a header (WEIGHT, PREFIX_UTILITY, LENGTH) and then an
item and a utility for each entry, in ascending order of item. Its weight is the number of transactions that were merged
into it. A row holds no absolute position, so databases can be concatenated.

An *occurrence* is EFIM's pseudo-projection of a row: the row's position, the position of its first remaining entry, and
the utility of the prefix. The *arena* holds a database and, above it, the projections of the current search path.

The search has an explicit stack, so that it can pause and resume. The node at depth d is the itemset of the path's
first d items. Visiting it reports that itemset plus each later item, and creates a branch for each item whose subtree
can hold a match. Upper bounds count only positive utilities, so negative ones are handled exactly.

An item in every transaction of a node (a perfect extension) changes no support below it. Where only supports matter, it
joins the path as *optional* and leaves the search, and each record below stands for the itemsets with and without it.
"""

from typing import NamedTuple

from bigtx.utils.intrinsics import prefetch_row
from bigtx.utils.jit import Array, inline_kernel, kernel, uint64

# The columns of each structure. The last name is its width.
WEIGHT, PREFIX_UTILITY, LENGTH, HEADER_SIZE = range(4)
LOCAL_UTILITY, UTILITY, SUPPORT, IS_KEPT, SUBTREE_UTILITY, ROWS, ENTRIES, SUBTREE_SUPPORT, TOTALS_SIZE = range(9)
MIN_UTILITY, MIN_SUPPORT, TIED_LENGTH, DEPTH, LOGGED_DEPTH, RECORD_COUNT, DECODED_ITEMS, STEPS, COUNTERS_SIZE = range(9)
NEXT_BRANCH, END_BRANCH, ARENA_TOP, PATH_HASH, OPTIONAL_COUNT, PATH_ITEM, FRAME_SIZE = range(7)
BRANCH_ITEM, BRANCH_START, BRANCH_END, BRANCH_UTILITY_BOUND, BRANCH_SUPPORT_BOUND = range(5)
BRANCH_SUPPORT, BRANCH_ENTRIES, BRANCH_SIZE = range(5, 8)
RECORD_LENGTH, RECORD_ITEM, RECORD_OPTIONAL_COUNT, RECORD_UTILITY, RECORD_SUPPORT, RECORD_SIZE = range(6)
OCCURRENCE_SIZE = 3

DONE, PAUSED, ARENA_FULL = range(3)
PREFETCH_CELLS = 8 * OCCURRENCE_SIZE  # rows are far apart in a large database
MAX_ITEMSETS_PER_VISIT = 2**16  # that optional items may produce, so that a decoded log stays small


class SearchScope(NamedTuple):
    root_depth: int  # the length of the prefix
    first_item: int  # the range of items that may follow the prefix
    end_item: int
    min_length: int
    max_length: int
    allows_optional: bool
    split_depth: int  # nodes at this depth are distributed over the parts; part 0 reports those above
    part: int
    part_count: int


class SearchState(NamedTuple):
    counters: Array  # (COUNTERS_SIZE,); LOGGED_DEPTH is how much of the path the log has
    frames: Array  # (n_items + 2, FRAME_SIZE), the stack, by depth
    totals: Array  # (n_items, TOTALS_SIZE); all 0 between visits
    touched_items: Array  # (n_items + 1,), the items whose totals are not 0
    hash_table: Array  # (n_cells + 8,), for merging equal rows
    log: Array  # (max_records, RECORD_SIZE)


@inline_kernel
def _get_row_end(arena: Array, row: int) -> int:
    return int(row + HEADER_SIZE + 2 * arena[uint64(row + LENGTH)])


@kernel
def write_database(
    offsets: Array, items: Array, utilities: Array, item_cursors: Array, entries_by_item: Array, database: Array
) -> None:
    """Write the non-empty transactions as rows. Transposing them twice sorts every row in linear time.

    offsets: (n_transactions + 1,). items, utilities: (n_entries,). item_cursors: (n_items + 1,), each item's offset in
    `entries_by_item`, overwritten. entries_by_item: (n_entries, 2), scratch. database: (n_cells,), output.
    """
    row = 0
    for transaction in range(len(offsets) - 1):
        start, end = offsets[transaction], offsets[transaction + 1]
        if start < end:
            database[row + WEIGHT] = 1
            database[row + PREFIX_UTILITY] = database[row + LENGTH] = 0
            for entry in range(start, end):
                position = uint64(item_cursors[uint64(items[uint64(entry)])])
                entries_by_item[position, 0] = row
                entries_by_item[position, 1] = utilities[uint64(entry)]
                item_cursors[uint64(items[uint64(entry)])] += 1
            row += HEADER_SIZE + 2 * (end - start)
    item = 0
    for index in range(len(entries_by_item)):
        while item_cursors[item] == index:
            item += 1
        row_end = uint64(_get_row_end(database, entries_by_item[index, 0]))
        database[row_end] = item
        database[row_end + uint64(1)] = entries_by_item[index, 1]
        database[uint64(entries_by_item[index, 0] + LENGTH)] += 1


@kernel
def distribute_occurrences(
    arena: Array, rows_end: int, item_groups: Array, extends_prefix: Array, cursors: Array, should_write: bool
) -> None:
    """Give each group of items an occurrence at each row's first item of that group, and advance the group's cursor.

    item_groups: (n_items,), ascending, or -1 for none. extends_prefix: (n_groups,), 1 where the group's one item joins
    the prefix. cursors: (n_groups,), positions in `arena`. Without `should_write`, they only measure each group's size.
    """
    row = 0
    while row < rows_end:
        previous_group = -1
        row_end = _get_row_end(arena, row)
        for entry in range(row + HEADER_SIZE, row_end, 2):
            group = item_groups[uint64(arena[uint64(entry)])]
            if group > previous_group:
                previous_group = group
                occurrence = cursors[group]
                cursors[group] += OCCURRENCE_SIZE
                if should_write:
                    arena[occurrence] = row
                    arena[occurrence + 1] = entry + 2 * extends_prefix[group]
                    arena[occurrence + 2] = arena[row + PREFIX_UTILITY] + arena[entry + 1] * extends_prefix[group]
        row = row_end


@inline_kernel
def _write_row_occurrences(arena: Array, rows_end: int) -> int:
    """Write an occurrence of each whole row from `rows_end`, and return where those end."""
    row = 0
    occurrence = rows_end
    while row < rows_end:
        arena[occurrence] = row
        arena[occurrence + 1] = row + HEADER_SIZE
        arena[occurrence + 2] = arena[row + PREFIX_UTILITY]
        occurrence += OCCURRENCE_SIZE
        row = _get_row_end(arena, row)
    return occurrence


@inline_kernel
def _compute_remaining_bound(positive_sum: int, max_utility: int, entry_count: int, max_added: int) -> int:
    """Return an upper bound on the utility of `max_added` of `entry_count` entries."""
    if max_added < entry_count and max_utility < positive_sum // max(max_added, 1):
        return max_utility * max_added
    return positive_sum


@inline_kernel
def _accumulate_local_utilities(
    arena: Array, start: int, end: int, max_added: int, totals: Array, touched_items: Array
) -> tuple[int, int]:
    """Add the occurrences from `start` to `end` to each item's UTILITY, SUPPORT and upper bound LOCAL_UTILITY.

    `max_added` is how many items the prefix may still gain. Return the numbers of touched items and of entries.
    """
    touched_count = entry_count = 0
    for occurrence in range(start, end, OCCURRENCE_SIZE):
        row = arena[uint64(occurrence)]
        first_entry = arena[uint64(occurrence + 1)]
        prefix_utility = arena[uint64(occurrence + 2)]
        row_end = _get_row_end(arena, row)
        weight = arena[uint64(row + WEIGHT)]
        length = (row_end - first_entry) >> 1
        positive_sum = max_utility = 0
        for entry in range(first_entry, row_end, 2):
            positive_sum += max(arena[uint64(entry + 1)], 0)
            max_utility = max(max_utility, arena[uint64(entry + 1)])
        bound = max(0, prefix_utility + _compute_remaining_bound(positive_sum, max_utility, length, max_added))
        for entry in range(first_entry, row_end, 2):
            item = uint64(arena[uint64(entry)])
            touched_items[uint64(touched_count)] = item
            touched_count += totals[item, SUPPORT] == 0
            totals[item, LOCAL_UTILITY] += bound
            totals[item, UTILITY] += prefix_utility + arena[uint64(entry + 1)]
            totals[item, SUPPORT] += weight
        entry_count += length
    return touched_count, entry_count


@kernel
def project_and_merge(
    arena: Array, start: int, end: int, min_length: int, totals: Array, hash_table: Array, new_row: int
) -> int:
    """Write the occurrences from `start` to `end` as rows of the kept items from `new_row`, and merge equal rows.

    totals: (n_items, TOTALS_SIZE), of which IS_KEPT is read. hash_table: (4 * n_occurrences + 8,) or longer, scratch.
    Return where the new rows end.
    """
    mask = 1
    while mask * OCCURRENCE_SIZE < 2 * (end - start):
        mask = 2 * mask + 1
    for index in range(mask + 1):
        hash_table[index] = -1
    for occurrence in range(start, end, OCCURRENCE_SIZE):
        prefetch_row(arena, arena[uint64(min(occurrence + PREFETCH_CELLS, end - OCCURRENCE_SIZE) + 1)])
        row = arena[uint64(occurrence)]
        new_row_end = new_row + HEADER_SIZE
        row_hash = uint64(0)
        for entry in range(arena[uint64(occurrence + 1)], _get_row_end(arena, row), 2):
            item = arena[uint64(entry)]
            is_kept = totals[uint64(item), IS_KEPT]
            arena[uint64(new_row_end)], arena[uint64(new_row_end + 1)] = item, arena[uint64(entry + 1)]
            item_hash = uint64(item + 1) * uint64(0x9E3779B97F4A7C15)
            row_hash += (item_hash ^ (item_hash >> uint64(29))) * uint64(is_kept)
            new_row_end += 2 * is_kept
        length = (new_row_end - new_row - HEADER_SIZE) >> 1
        if length < min_length:
            continue
        slot = (row_hash * uint64(0xBF58476D1CE4E5B9) >> uint64(32)) & uint64(mask)
        while hash_table[slot] >= 0 and not _has_same_items(arena, hash_table[slot], new_row, length):
            slot = (slot + uint64(1)) & uint64(mask)
        equal_row = hash_table[slot]
        if equal_row < 0:
            arena[new_row + WEIGHT] = arena[row + WEIGHT]
            arena[new_row + PREFIX_UTILITY] = arena[occurrence + 2]
            arena[new_row + LENGTH] = length
            hash_table[slot] = new_row
            new_row = new_row_end
        else:
            arena[uint64(equal_row + WEIGHT)] += arena[uint64(row + WEIGHT)]
            arena[uint64(equal_row + PREFIX_UTILITY)] += arena[uint64(occurrence + 2)]
            for offset in range(HEADER_SIZE + 1, HEADER_SIZE + 2 * length, 2):
                arena[uint64(equal_row + offset)] += arena[uint64(new_row + offset)]
    return new_row


@inline_kernel
def _has_same_items(arena: Array, row: int, new_row: int, length: int) -> bool:
    if arena[uint64(row + LENGTH)] != length:
        return False
    differences = 0
    for offset in range(HEADER_SIZE, HEADER_SIZE + 2 * length, 2):
        differences |= arena[uint64(row + offset)] ^ arena[uint64(new_row + offset)]
    return differences == 0


@inline_kernel
def _accumulate_subtree_utilities(arena: Array, row: int, rows_end: int, max_added: int, totals: Array) -> None:
    """Add rows to each item's SUBTREE_UTILITY and SUBTREE_SUPPORT bounds, and its projection's ROWS and ENTRIES."""
    while row < rows_end:
        row_end = _get_row_end(arena, row)
        prefix_utility = arena[uint64(row + PREFIX_UTILITY)]
        weight = arena[uint64(row + WEIGHT)]
        positive_sum = max_utility = max(arena[uint64(row_end - 1)], 0)
        for later_count in range(1, arena[uint64(row + LENGTH)]):
            entry = row_end - 2 * later_count - 2
            item, utility = uint64(arena[uint64(entry)]), arena[uint64(entry + 1)]
            remaining_bound = _compute_remaining_bound(positive_sum, max_utility, later_count, max_added - 1)
            totals[item, SUBTREE_UTILITY] += max(0, prefix_utility + utility + remaining_bound)
            totals[item, SUBTREE_SUPPORT] += weight
            totals[item, ROWS] += 1
            totals[item, ENTRIES] += later_count
            positive_sum += max(utility, 0)
            max_utility = max(max_utility, utility)
        row = row_end


@kernel
def accumulate_totals(arena: Array, rows_end: int, max_added: int, totals: Array, touched_items: Array) -> None:
    """Add a database to `totals`, (n_items, TOTALS_SIZE). touched_items: (n_items + 1,), scratch."""
    occurrences_end = _write_row_occurrences(arena, rows_end)
    _accumulate_local_utilities(arena, rows_end, occurrences_end, max_added, totals, touched_items)
    _accumulate_subtree_utilities(arena, 0, rows_end, max_added, totals)


@inline_kernel
def _meets_thresholds(counters: Array, utility: int, support: int, length: int) -> bool:
    min_support = counters[MIN_SUPPORT] + (length > counters[TIED_LENGTH])
    return bool(support >= min_support and utility >= counters[MIN_UTILITY])


@inline_kernel
def _write_record(log: Array, index: int, length: int, item: int, optional_count: int) -> None:
    log[uint64(index), RECORD_LENGTH] = length
    log[uint64(index), RECORD_ITEM] = item
    log[uint64(index), RECORD_OPTIONAL_COUNT] = optional_count
    log[uint64(index), RECORD_UTILITY] = log[uint64(index), RECORD_SUPPORT] = 0


@inline_kernel
def _log_itemset(state: SearchState, depth: int, item: int) -> None:
    """Log the path plus `item`, after a record without support for each item of the path that the log lacks."""
    counters, log, frames = state.counters, state.log, state.frames
    index = counters[RECORD_COUNT]
    for length in range(counters[LOGGED_DEPTH] + 1, depth + 1):
        _write_record(log, index, length, frames[uint64(length), PATH_ITEM], frames[uint64(length), OPTIONAL_COUNT])
        index += 1
    optional_count = frames[uint64(depth), OPTIONAL_COUNT]
    _write_record(log, index, depth + 1, item, optional_count)
    log[uint64(index), RECORD_UTILITY] = state.totals[uint64(item), UTILITY]
    log[uint64(index), RECORD_SUPPORT] = state.totals[uint64(item), SUPPORT]
    counters[RECORD_COUNT] = index + 1
    counters[LOGGED_DEPTH] = depth
    counters[DECODED_ITEMS] += (depth + 1) << optional_count


@inline_kernel
def _push_frame(state: SearchState, depth: int, item: int, is_optional: bool) -> None:
    """Add `item` to the path, with a frame that has no branches yet."""
    frames = state.frames
    parent, child = uint64(depth), uint64(depth + 1)
    frames[child, NEXT_BRANCH] = frames[child, END_BRANCH] = 0
    frames[child, ARENA_TOP] = frames[parent, ARENA_TOP]
    frames[child, OPTIONAL_COUNT] = frames[parent, OPTIONAL_COUNT] + is_optional
    frames[child, PATH_ITEM] = item
    frames[child, PATH_HASH] = (frames[parent, PATH_HASH] * 31 + item) % 1_000_003
    state.counters[LOGGED_DEPTH] = min(state.counters[LOGGED_DEPTH], depth)
    state.counters[DEPTH] = depth + 1


@inline_kernel
def _is_in_scope(scope: SearchScope, depth: int, item: int) -> bool:
    return depth > scope.root_depth or scope.first_item <= item < scope.end_item


@inline_kernel
def _create_branches(
    arena: Array, state: SearchState, scope: SearchScope, depth: int, start: int, end: int, touched_count: int
) -> None:
    """Project the occurrences from `start` to `end`, and give each promising item a branch with its own occurrences."""
    frames, totals = state.frames, state.totals
    rows_start = frames[uint64(depth), ARENA_TOP]
    rows_end = project_and_merge(arena, start, end, 2, totals, state.hash_table, rows_start)
    _accumulate_subtree_utilities(arena, rows_start, rows_end, scope.max_length - depth, totals)
    branch = rows_end
    top = rows_end + BRANCH_SIZE * touched_count
    for index in range(touched_count):
        item = uint64(state.touched_items[index])
        utility_bound, support_bound = totals[item, SUBTREE_UTILITY], totals[item, SUBTREE_SUPPORT]
        is_promising = _meets_thresholds(state.counters, utility_bound, support_bound, depth + 2)
        totals[item, IS_KEPT] = is_promising and _is_in_scope(scope, depth, state.touched_items[index])
        if totals[item, IS_KEPT]:
            occurrences_end = top + OCCURRENCE_SIZE * totals[item, ROWS]
            arena[branch + BRANCH_ITEM] = item
            arena[branch + BRANCH_START] = totals[item, ROWS] = top  # ROWS is now the item's cursor
            arena[branch + BRANCH_END] = top = occurrences_end
            arena[branch + BRANCH_UTILITY_BOUND] = utility_bound
            arena[branch + BRANCH_SUPPORT_BOUND] = support_bound
            arena[branch + BRANCH_SUPPORT] = totals[item, SUPPORT]
            arena[branch + BRANCH_ENTRIES] = totals[item, ENTRIES]
            branch += BRANCH_SIZE
    row = rows_start if branch > rows_end else rows_end
    while row < rows_end:
        row_end = _get_row_end(arena, row)
        for entry in range(row + HEADER_SIZE, row_end - 2, 2):
            item = uint64(arena[uint64(entry)])
            if totals[item, IS_KEPT]:
                occurrence = uint64(totals[item, ROWS])
                arena[occurrence] = row
                arena[occurrence + uint64(1)] = entry + 2
                arena[occurrence + uint64(2)] = arena[uint64(row + PREFIX_UTILITY)] + arena[uint64(entry + 1)]
                totals[item, ROWS] += OCCURRENCE_SIZE
        row = row_end
    frames[uint64(depth), NEXT_BRANCH] = rows_end
    frames[uint64(depth), END_BRANCH] = branch
    frames[uint64(depth), ARENA_TOP] = top


@inline_kernel
def _visit_node(arena: Array, state: SearchState, scope: SearchScope, start: int, end: int, support: int) -> None:
    """Log each match that is the path plus one item, and create the branches for longer ones."""
    counters, totals, touched_items = state.counters, state.totals, state.touched_items
    depth = counters[DEPTH]
    max_added = scope.max_length - depth
    touched_count, entry_count = _accumulate_local_utilities(arena, start, end, max_added, totals, touched_items)
    counters[STEPS] += entry_count + 8
    if depth == scope.root_depth:  # the highest ranks go first, which raises a top-k threshold soonest
        touched_count = 0
        for rank in range(len(totals) - 1, -1, -1):
            touched_items[touched_count] = rank
            touched_count += totals[rank, SUPPORT] > 0
    if scope.allows_optional and depth >= scope.split_depth:
        for index in range(touched_count):
            item = touched_items[index]
            itemset_count = touched_count << state.frames[uint64(depth), OPTIONAL_COUNT]
            if totals[uint64(item), SUPPORT] == support and itemset_count < MAX_ITEMSETS_PER_VISIT:
                _log_itemset(state, depth, item)
                _push_frame(state, depth, item, True)
                totals[uint64(item), SUPPORT] = 0
                depth += 1
    should_log = depth + 1 >= scope.min_length and (depth >= scope.split_depth or scope.part == 0)
    kept_count = 0
    for index in range(touched_count):
        item = touched_items[index]
        item_support = totals[uint64(item), SUPPORT]
        is_kept = _meets_thresholds(counters, totals[uint64(item), LOCAL_UTILITY], item_support, depth + 2)
        totals[uint64(item), IS_KEPT] = is_kept
        kept_count += is_kept
        is_match = _meets_thresholds(counters, totals[uint64(item), UTILITY], item_support, depth + 1)
        if is_match and should_log and _is_in_scope(scope, depth, item):
            _log_itemset(state, depth, item)
    if kept_count > 1 and depth + 2 <= scope.max_length:
        _create_branches(arena, state, scope, depth, start, end, touched_count)
    for index in range(touched_count):
        for column in range(TOTALS_SIZE):
            totals[uint64(touched_items[index]), column] = 0


@kernel
def run_search(
    arena: Array,
    state: SearchState,
    scope: SearchScope,
    rows_end: int,
    max_records: int,
    max_decoded_items: int,
    max_steps: int,
) -> int:
    """Search until DONE, ARENA_FULL, or PAUSED at one of the three limits.

    arena: (n_cells,), starting with the database. `rows_end` is the database's length in the first call, and then 0.
    """
    counters, frames = state.counters, state.frames
    while counters[DEPTH] >= scope.root_depth:
        depth = counters[DEPTH]
        branch = frames[depth, NEXT_BRANCH]
        if rows_end:
            start, end = rows_end, _write_row_occurrences(arena, rows_end)
            frames[depth, ARENA_TOP] = end
            support = rows_end = 0
        elif branch == frames[depth, END_BRANCH]:
            counters[DEPTH] -= 1
            continue
        elif (
            counters[RECORD_COUNT] >= max_records
            or counters[DECODED_ITEMS] >= max_decoded_items
            or counters[STEPS] >= max_steps
        ):
            return PAUSED
        else:
            start, end = arena[branch + BRANCH_START], arena[branch + BRANCH_END]
            support = arena[branch + BRANCH_SUPPORT]
            entry_count = arena[branch + BRANCH_ENTRIES]
            branch_cells = BRANCH_SIZE * min(entry_count, len(state.totals))
            required_cells = end - start + (2 + OCCURRENCE_SIZE) * entry_count + branch_cells + 8
            if frames[depth, ARENA_TOP] + required_cells > len(arena):
                return ARENA_FULL
            frames[depth, NEXT_BRANCH] += BRANCH_SIZE
            utility_bound, support_bound = arena[branch + BRANCH_UTILITY_BOUND], arena[branch + BRANCH_SUPPORT_BOUND]
            if not _meets_thresholds(counters, utility_bound, support_bound, depth + 2):  # top-k may have raised them
                continue
            _push_frame(state, depth, arena[branch + BRANCH_ITEM], False)
            if depth + 1 == scope.split_depth and frames[depth + 1, PATH_HASH] % scope.part_count != scope.part:
                continue
        _visit_node(arena, state, scope, start, end, support)
    return DONE


@kernel
def decode_log(
    log: Array, is_selected: Array, scratch: Array, offsets: Array, items: Array, utilities: Array, supports: Array
) -> None:
    """Write the itemsets of the selected records, each in ascending order of item.

    log: (n_records, RECORD_SIZE). is_selected: bool (n_records,). scratch: (4, max_length + 1).
    Outputs: offsets, int32 (n_itemsets + 1,); items, int32 (n_items + 1,); utilities and supports, (n_itemsets,).
    """
    path, optional_counts, sorted_items, optional_bits = scratch[0], scratch[1], scratch[2], scratch[3]
    item_count = itemset_count = optional_counts[0] = offsets[0] = 0
    for record in range(len(log)):
        length, support = log[record, RECORD_LENGTH], log[record, RECORD_SUPPORT]
        path[uint64(length)] = log[record, RECORD_ITEM]
        optional_counts[uint64(length)] = optional_count = log[record, RECORD_OPTIONAL_COUNT]
        if not is_selected[record]:
            continue
        if not optional_count:
            for depth in range(length):
                items[uint64(item_count + depth)] = path[uint64(depth + 1)]
            item_count += length
            offsets[uint64(itemset_count + 1)] = item_count
            utilities[uint64(itemset_count)] = log[record, RECORD_UTILITY]
            supports[uint64(itemset_count)] = support
            itemset_count += 1
            continue
        for depth in range(length):  # an insertion sort, in which each optional item has its own bit
            item = path[uint64(depth + 1)]
            index = uint64(depth)
            while index and sorted_items[index - uint64(1)] > item:
                sorted_items[index] = sorted_items[index - uint64(1)]
                optional_bits[index] = optional_bits[index - uint64(1)]
                index -= uint64(1)
            sorted_items[index] = item
            earlier_count = optional_counts[uint64(depth)]
            optional_bits[index] = (optional_counts[uint64(depth + 1)] - earlier_count) << earlier_count
        for omitted_bits in range(1 << optional_count):
            start = item_count
            for depth in range(length):
                items[uint64(item_count)] = sorted_items[depth]
                item_count += optional_bits[depth] & omitted_bits == 0
            offsets[uint64(itemset_count + 1)] = item_count
            utilities[uint64(itemset_count)] = support * (item_count - start)
            supports[uint64(itemset_count)] = support
            itemset_count += 1
