"""The kernels of grouping. An entry's key is `transaction << 32 | code`, so sorted keys give ascending item lists."""

from bigtx.utils.jit import Array, kernel, uint64


@kernel
def fill_entry_keys(offsets: Array, transactions: Array, codes: Array, keys: Array) -> None:
    """offsets: int64 (n_records + 1,)
    transactions: int32 (n_records,), the transaction of each record
    codes: int32 (n_entries,)
    keys: uint64 (n_entries,), output
    """
    for record in range(len(transactions)):
        for entry in range(offsets[record], offsets[record + 1]):
            keys[uint64(entry)] = uint64(transactions[record]) << uint64(32) | uint64(codes[uint64(entry)])


@kernel
def deduplicate_entries(keys: Array, utilities: Array, items: Array, duplicates: Array, ends: Array) -> int:
    """Keep the first entry of each run of equal keys, and return the number of runs.

    keys: uint64 (n_entries,), sorted
    utilities: int64 (n_entries,) or (0,); the sum of each run is written in place, at the run's index
    items: int32 (n_entries,), output: the code of each run
    duplicates: int32 (n_entries,), output: the codes of the other entries
    ends: int64 (n_transactions,), output: the end in `items` of each non-empty transaction
    """
    run_count = 0
    previous_key = ~uint64(0)
    for entry in range(len(keys)):
        key = keys[entry]
        is_new = key != previous_key
        code = key & uint64(2**32 - 1)
        duplicates[uint64(entry - run_count)] = code  # overwritten later unless it is a duplicate, which saves a branch
        run_count += is_new
        run = uint64(run_count - 1)
        items[run] = code
        ends[key >> uint64(32)] = run_count
        previous_key = key
        if len(utilities):
            utilities[run] = utilities[entry] + (0 if is_new else utilities[run])
    return run_count


@kernel
def mark_session_starts(users: Array, starts: Array, ends: Array, gap: int, is_first: Array) -> None:
    """Mark the records that start a session, among records that are sorted by user and start.

    users: int32 (n_records,)
    starts, ends: int64 (n_records,), in the unit of `gap`; `ends` becomes the running maximum within each session
    is_first: bool (n_records,), output
    """
    for record in range(len(users)):
        is_first[record] = record == 0 or users[record] != users[record - 1] or starts[record] - ends[record - 1] > gap
        if not is_first[record]:
            ends[record] = max(ends[record], ends[record - 1])
