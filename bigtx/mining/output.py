"""Writes itemsets and rules as Parquet, and selects the top rows for the summary and the report."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigtx.execution.executor import Executor, Future
from bigtx.mining.distributed import Ranking
from bigtx.mining.efim import Itemsets, MiningCriteria
from bigtx.store.store import Store
from bigtx.utils import filesystem
from bigtx.utils.arrays import TEXT, combine_chunks, take_rows, to_numpy
from bigtx.utils.jit import Array
from bigtx.utils.parquet import encode_parquet, write_parquet

SUMMARY_ROWS = 25
REPORT_ROWS = 500
SHORT_LENGTHS = range(1, 5)  # the report also gets the top rows of each, since long rows could displace them all
REPORT_ROWS_PER_SHORT_LENGTH = 100


class FileSummary(NamedTuple):
    row_count: int
    top_rows: pa.Table  # in order
    sort_keys: pa.RecordBatch  # of `top_rows`; the last two columns are each list's length and items
    utility: int = 0


def load_item_names(executor: Executor, ranking: Future[Ranking], store: Store) -> Future[pa.Array]:
    """Look up the text of each rank."""
    tables = executor.map(_load_bucket_names, store.buckets, ranking=ranking, store=store)
    return executor.submit(_sort_names_by_rank, tables, ranking)


def _load_bucket_names(bucket: int, ranking: Ranking, store: Store) -> pa.Table:
    return ranking.vocabulary.read_bucket(store, bucket, "item")


def _sort_names_by_rank(tables: list[pa.Table], ranking: Ranking) -> pa.Array:
    return combine_chunks(pa.concat_tables(tables)["item"].take(np.argsort(ranking.ranks)))


def build_name_lists(offsets: Array, items: Array, names: pa.Array) -> pa.Array:
    """Return lists of dictionary-encoded names. Parquet stores all of a dictionary, so a large one is pruned first."""
    if names.nbytes > len(items) // 8:
        is_used = np.zeros(len(names), bool)
        is_used[items] = True
        items = (np.cumsum(is_used, dtype=np.int32) - 1).take(items)
        names = names.filter(is_used)
    values = pa.DictionaryArray.from_arrays(items, names, safe=False)
    return pa.ListArray.from_arrays(offsets.astype(np.int32, copy=False), values)


def encode_item_lists(offsets: Array, items: Array) -> pa.Array:
    """Return each list of a ragged array with int64 `offsets` as bytes that compare and sort as the list does."""
    buffers = [None, pa.py_buffer(4 * offsets), pa.py_buffer(items.astype(">i4"))]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def write_itemsets(
    url: str,
    itemsets: Itemsets,
    names: pa.Array,
    store: Store,
    criteria: MiningCriteria,
    should_sort: bool,
    **extra_columns: Array,
) -> FileSummary:
    """Write one file of itemsets. `names` has the text of each item."""
    offsets, items, utilities, supports = itemsets
    columns = {
        "items": build_name_lists(offsets, items, names),
        "utility": store.to_input_unit(utilities),
        "support": supports,
    }
    keys = [-criteria.compute_scores(utilities, supports, np.diff(offsets)), *extra_columns.values()]
    summary = write_rows(url, pa.table(columns | extra_columns), keys, offsets, items, should_sort)
    total_utility = (int((utilities >> 32).sum()) << 32) + int((utilities & 0xFFFFFFFF).sum())  # may exceed 64 bits
    return summary._replace(utility=total_utility)


def write_rows(
    url: str, table: pa.Table, keys: Sequence[Array], offsets: Array, items: Array, should_sort: bool
) -> FileSummary:
    """Write `table`. Its order is ascending by `keys`, and then by the length and items of the ragged array."""
    rows = np.arange(len(table)) if should_sort else _select_candidates(keys[0], np.diff(offsets))
    offsets, items = take_rows(offsets.astype(np.int64), items, rows)
    key_columns = [*(key[rows] for key in keys), np.diff(offsets), encode_item_lists(offsets, items)]
    sort_keys = pa.record_batch(key_columns, names=list(map(str, range(len(key_columns)))))
    order = _sort_by_keys(sort_keys)
    sink = pa.BufferOutputStream()
    encode_parquet(
        table.take(order) if should_sort else table,
        sink,
        use_dictionary=[f"{table.column_names[0]}.list.element", "consequent"],
        compression=dict.fromkeys(table.column_names[1:], "snappy"),  # the lists are bit-packed already
        store_schema=False,  # without Arrow's own schema, readers see plain strings rather than dictionaries
        write_statistics=False,
        write_batch_size=2**16,
    )
    filesystem.write_bytes(url, sink.getvalue())
    top_indices = _select_top_indices(sort_keys, order)
    plain_types = {"items": pa.list_(TEXT), "antecedent": pa.list_(TEXT), "consequent": TEXT}
    schema = pa.schema({field.name: plain_types.get(field.name, field.type) for field in table.schema})
    return FileSummary(len(table), table.take(rows[top_indices]).cast(schema), sort_keys.take(top_indices))


def write_top_rows(summaries: Sequence[FileSummary], url: str) -> list[dict[str, Any]]:
    """Write the top rows of all files for the report, and return the first `SUMMARY_ROWS`."""
    sort_keys = pa.concat_batches([summary.sort_keys for summary in summaries])
    table = pa.concat_tables(summary.top_rows for summary in summaries)
    table = table.take(_select_top_indices(sort_keys, _sort_by_keys(sort_keys)))
    filesystem.make_directory(url.rpartition("/")[0])
    write_parquet(url, table)
    return list(table[:SUMMARY_ROWS].to_pylist())


def _sort_by_keys(sort_keys: pa.RecordBatch) -> Array:
    return to_numpy(pc.sort_indices(sort_keys, [(name, "ascending") for name in sort_keys.schema.names]), int)


def _select_top_indices(sort_keys: pa.RecordBatch, order: Array) -> Array:
    """Return the part of `order` that the report shows."""
    lengths = to_numpy(sort_keys.columns[-2])[order]
    short_ranks = [np.flatnonzero(lengths == length)[:REPORT_ROWS_PER_SHORT_LENGTH] for length in SHORT_LENGTHS]
    return np.asarray(order[np.unique(np.concatenate([np.arange(min(REPORT_ROWS, len(order))), *short_ranks]))])


def _select_candidates(first_key: Array, lengths: Array) -> Array:
    """Return the rows that the report can show, judging by `first_key` alone, which avoids sorting all rows."""

    def select_lowest(rows: Array, count: int) -> Array:
        keys = first_key[rows]
        return rows[keys <= np.partition(keys, count)[count]] if len(rows) > count else rows

    short_rows = [
        select_lowest(np.flatnonzero(lengths == length), REPORT_ROWS_PER_SHORT_LENGTH) for length in SHORT_LENGTHS
    ]
    return np.unique(np.concatenate([select_lowest(np.arange(len(first_key)), REPORT_ROWS), *short_rows]))
