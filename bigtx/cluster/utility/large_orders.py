"""Large orders: outliers by utility, which join no cluster. Each large return is matched to the order it cancels."""

from collections import Counter, defaultdict
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bigtx.cluster.utility.model import UtilityMatrix
from bigtx.execution.executor import Executor, Future
from bigtx.results.clusters import TOP_ITEM_COUNT
from bigtx.store.store import Store
from bigtx.utils.arrays import TEXT, combine_chunks, compute_offsets, make_list_array
from bigtx.utils.jit import Array
from bigtx.utils.parquet import write_parquet

MIN_OVERLAPS = (0.999, 0.5)  # the fraction of a return that an order must cover; exact cancellations match first


class LargeTransaction(NamedTuple):
    id: str
    row: int  # in the store
    nearest_cluster: int  # or -1
    utility: int  # net, so negative for a return
    item_utilities: dict[int, int]  # by item code: what it buys, or for a return what it returns


class MatchedOrder(NamedTuple):
    sale: LargeTransaction
    returns: list[LargeTransaction]

    @property
    def utility(self) -> int:
        return self.sale.utility + sum(transaction.utility for transaction in self.returns)

    def get_top_items(self) -> list[int]:
        return [code for code, _ in Counter(self.sale.item_utilities).most_common(TOP_ITEM_COUNT)]


class Matching(NamedTuple):
    orders: list[MatchedOrder]  # by descending utility
    unmatched_returns: list[LargeTransaction]  # these join their nearest clusters


class MatchingSummary(NamedTuple):
    """The part of a `Matching` that the driver fetches. The arrays are int64 (unmatched returns,)."""

    order_count: int
    order_utility: int
    return_rows: Array
    return_labels: Array
    return_utilities: Array


def extract_large_transactions(
    store: Store, partition: int, matrix: UtilityMatrix, rows: Array, nearest_clusters: Array
) -> list[LargeTransaction]:
    """Return `rows` of a partition. `matrix` and `nearest_clusters` cover the whole partition."""
    if not len(rows):
        return []
    ids = store.read_partition(partition, "id")["id"].take(rows).to_pylist()
    matrix = matrix.take_rows(rows)
    net_utilities = matrix.sum_rows()
    offsets, items, utilities = matrix.convert_returns_to_sales(net_utilities < 0)
    item_utilities = [
        dict(zip(items[start:end].tolist(), utilities[start:end].tolist(), strict=True))
        for start, end in pairwise(offsets)
    ]
    store_rows = rows + store.row_bounds[partition]
    columns = (ids, store_rows.tolist(), nearest_clusters[rows].tolist(), net_utilities.tolist(), item_utilities)
    return [LargeTransaction(*fields) for fields in zip(*columns, strict=True)]


def match_returns(transactions: list[LargeTransaction]) -> Matching:
    """Greedily match each return to the order with the largest overlap in utility, the smallest order on a tie."""
    transactions = sorted(transactions, key=lambda transaction: (transaction.utility, transaction.id))
    orders = [MatchedOrder(transaction, []) for transaction in transactions if transaction.utility >= 0]
    unmatched = [transaction for transaction in transactions if transaction.utility < 0]
    unreturned: dict[int, dict[int, int]] = defaultdict(dict)  # utility by item code and order index
    for index, order in enumerate(orders):
        for code, utility in order.sale.item_utilities.items():
            unreturned[code][index] = utility
    for min_overlap in MIN_OVERLAPS:
        pending, unmatched = unmatched, []
        for transaction in pending:
            overlaps = Counter[int]()
            for code, utility in transaction.item_utilities.items():
                overlaps.update({index: min(utility, remainder) for index, remainder in unreturned[code].items()})
            best_index = max(sorted(overlaps), key=overlaps.__getitem__, default=-1)
            if overlaps[best_index] <= min_overlap * sum(transaction.item_utilities.values()):
                unmatched.append(transaction)
                continue
            orders[best_index].returns.append(transaction)
            for code, utility in transaction.item_utilities.items():
                unreturned[code][best_index] = max(0, unreturned[code].get(best_index, 0) - utility)
    orders.sort(key=lambda order: (-order.utility, -order.sale.utility, order.sale.id))
    return Matching(orders, unmatched)


def summarize_matching(matching: Matching) -> MatchingSummary:
    orders, returns = matching
    return MatchingSummary(
        order_count=len(orders),
        order_utility=sum(order.utility for order in orders),
        return_rows=np.array([transaction.row for transaction in returns], np.int64),
        return_labels=np.array([transaction.nearest_cluster for transaction in returns], np.int64),
        return_utilities=np.array([transaction.utility for transaction in returns], np.int64),
    )


def write_large_orders(executor: Executor, store: Store, matching: Future[Matching], directory: str) -> None:
    """Write large_orders.parquet. Each row is one person's, so neither the summary nor the report repeats it."""
    item_tables = executor.map(_read_top_items, store.buckets, store=store, matching=matching)
    executor.submit(_write_order_table, matching, item_tables, store, directory).result()


def _concatenate_top_items(orders: list[MatchedOrder]) -> Array:
    return np.array([code for order in orders for code in order.get_top_items()], np.int64)


def _read_top_items(bucket: int, store: Store, matching: Matching) -> pa.Table:
    codes = np.unique(_concatenate_top_items(matching.orders))
    start, end = store.code_bounds[bucket : bucket + 2]
    return store.read_bucket(bucket, "item").take(codes[(codes >= start) & (codes < end)] - start)


def _write_order_table(matching: Matching, item_tables: list[pa.Table], store: Store, directory: str) -> None:
    orders = matching.orders
    items = pa.concat_tables(item_tables).take(np.unique(_concatenate_top_items(orders), return_inverse=True)[1])
    offsets = compute_offsets([len(order.get_top_items()) for order in orders])
    net_utilities = np.array([order.utility for order in orders], np.int64)
    sale_utilities = np.array([order.sale.utility for order in orders], np.int64)
    return_ids = [[transaction.id for transaction in order.returns] for order in orders]
    table = pa.table(
        {
            "id": pa.array([order.sale.id for order in orders], TEXT),
            "utility": store.to_input_unit(net_utilities),
            "returned": store.to_input_unit(sale_utilities - net_utilities),
            "returned_by": pa.array(return_ids, pa.large_list(TEXT)),
            "length": pa.array([len(order.sale.item_utilities) for order in orders], pa.int64()),
            "items": make_list_array(offsets, combine_chunks(items["item"])),
        }
    )
    write_parquet(f"{directory}/large_orders.parquet", table)
