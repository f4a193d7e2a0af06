"""Finds a bounded number of persons whose records contain each prefix of an item list, through an inverted index."""

from bigtx.utils.jit import Array, inline_kernel, kernel


@inline_kernel
def _contains_item(items: Array, start: int, end: int, item: int) -> bool:
    """Binary search in the sorted range `items[start:end]`."""
    while start < end:
        middle = (start + end) // 2
        if items[middle] == item:
            return True
        if items[middle] < item:
            start = middle + 1
        else:
            end = middle
    return False


@kernel
def find_prefix_records(
    list_offsets: Array,
    list_items: Array,
    record_offsets: Array,
    record_items: Array,
    posting_offsets: Array,
    posting_records: Array,
    person_codes: Array,
    matches: Array,
) -> None:
    """Fill `matches[entry]` with records of distinct persons that contain a list's items up to and including `entry`.

    list_offsets: int64 (n_lists + 1,). list_items: int64 (n_entries,).
    record_offsets: int64 (n_records + 1,). record_items: int32 (n_postings,), ascending in each record.
    posting_offsets: int64 (n_items + 1,). posting_records: int64 (n_postings,), the transpose of the records.
    person_codes: int32 (n_records,). matches: int64 (n_entries, limit), output, -1 on input.

    Only the postings of a prefix's rarest item are searched, and only until `limit` records are found.
    """
    for list_index in range(len(list_offsets) - 1):
        list_start = list_offsets[list_index]
        rarest_item = 0
        min_posting_count = len(posting_records) + 1
        for entry in range(list_start, list_offsets[list_index + 1]):
            item = list_items[entry]
            posting_count = posting_offsets[item + 1] - posting_offsets[item]
            if posting_count < min_posting_count:
                rarest_item = item
                min_posting_count = posting_count
            match_count = 0
            for posting in range(posting_offsets[rarest_item], posting_offsets[rarest_item + 1]):
                record = posting_records[posting]
                start, end = record_offsets[record], record_offsets[record + 1]
                is_match = True
                for index in range(match_count):
                    is_match &= person_codes[matches[entry, index]] != person_codes[record]
                for index in range(entry, list_start - 1, -1):
                    if not is_match:
                        break
                    is_match = _contains_item(record_items, start, end, list_items[index])
                if is_match:
                    matches[entry, match_count] = record
                    match_count += 1
                    if match_count == matches.shape[1]:
                        break
            if match_count == 0:
                break
