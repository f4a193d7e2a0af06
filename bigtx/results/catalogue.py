"""The allowlists of a report: the items that it may name, and the combinations in which it may name them.

`shown/items.parquet`, the catalogue, has each `item` that reaches the privacy threshold and is either described or
among the most frequent, with its `transactions`, its main `clusters` and their `counts`. Any other counts as rare.

Common items can together identify one person, so `shown/combinations.parquet` lists each set of two or more that may
be shown. An itemset or a rule is listed whole or not at all. An example is cut to its longest prefix that is shared.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigtx.execution.executor import Executor, Future
from bigtx.results.clusters import read_largest_clusters
from bigtx.results.directory import CLUSTERS, LEVELS, list_table_urls
from bigtx.results.examples import EXAMPLES
from bigtx.results.extracts import CATALOGUE, COMBINATIONS, ITEMSETS, MAX_REPORT_CLUSTERS, RULES, read_optional_table
from bigtx.results.items import SEARCH_ITEM_COUNT, compute_top_cutoff
from bigtx.results.model import ModelItems
from bigtx.results.privacy import MIN_PERSONS, PersonCounter, filter_list_columns
from bigtx.store.store import Store
from bigtx.utils import filesystem
from bigtx.utils.arrays import TEXT, combine_chunks, concatenate_unique, flatten_lists, is_in, make_list_array, to_numpy
from bigtx.utils.jit import Array
from bigtx.utils.parquet import read_parquet, write_parquet
from bigtx.utils.serialization import Json

ITEM_COLUMNS = ("item", "items", "antecedent", "consequent")  # in any table of a result
CATALOGUE_COLUMNS = ["item", "transactions", "clusters", "counts"]
COMBINATION_SCHEMA = pa.schema(
    {
        "source": TEXT,  # "itemset" (also for a rule) or "example"
        "cluster": pa.int64(),  # of an example, or -1
        "id": TEXT,  # of an example, so that `forget` removes the row
        "items": pa.large_list(TEXT),
        "codes": pa.large_list(pa.int64()),  # of the items in the input store
    }
)


def is_list_type(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_list(data_type) or pa.types.is_large_list(data_type))


def collect_items(tables: Iterable[pa.Table | None]) -> pa.Array:
    """Return the distinct items in the ITEM_COLUMNS of `tables`."""
    columns = (
        combine_chunks(table[name]) for table in tables if table for name in ITEM_COLUMNS if name in table.column_names
    )
    return concatenate_unique(
        [(column.flatten() if is_list_type(column.type) else column).cast(TEXT) for column in columns]
    )


def read_described_items(directory: str) -> pa.Array:
    """Return the items that describe the report's clusters, or that are in its itemsets and rules."""
    tables = [read_optional_table(directory, name) for name in (LEVELS, ITEMSETS, RULES)]
    if filesystem.is_file(f"{directory}/{CLUSTERS}"):
        tables.insert(0, read_largest_clusters(directory, MAX_REPORT_CLUSTERS))
    return collect_items(tables)


def select_known_items(known_items: pa.Table, required_items: pa.Array, items: ModelItems) -> pa.Table:
    """Return the required and the most frequent of the rows that writing `items/` has given, each with its `code`."""
    counts = to_numpy(known_items["transactions"])
    is_frequent = counts > compute_top_cutoff(counts, SEARCH_ITEM_COUNT)
    selected = known_items.filter(is_frequent | is_in(known_items["item"], required_items))
    codes = items.vocabulary.result().find_codes(to_numpy(selected["number"]))
    return selected.select(CATALOGUE_COLUMNS).append_column("code", [codes])


def build_catalogue(items: pa.Array, transaction_counts: Array | None = None) -> pa.Table:
    """Return catalogue rows that list no clusters. Labels that are not items have no `transaction_counts`."""
    counts = np.zeros(len(items)) if transaction_counts is None else transaction_counts
    offsets = np.zeros(len(items) + 1, np.int64)
    empty_lists = [make_list_array(offsets, np.empty(0, dtype)) for dtype in (np.int32, np.int64)]
    return pa.table([items, counts.astype(np.int64), *empty_lists], names=CATALOGUE_COLUMNS)


def write_allowlists(
    counter: PersonCounter,
    described_items: Future[pa.Array],
    known_items: list[Future[pa.Table]],
    model_directory: str | None,
    directory: str,
) -> None:
    """Write the catalogue, of the `known_items` and any other `described_items`, and then the combinations.

    `model_directory` is the result whose clusters these are, if that is another. Its catalogue is allowed too.
    """
    executor = counter.executor
    candidates = _add_missing_items(executor, counter.store, described_items, known_items)
    person_counts = None if counter.ids_are_persons else counter.count_by_item(executor.submit(_get_codes, candidates))
    public_items = executor.submit(
        _write_catalogue, candidates, person_counts, described_items, model_directory, directory
    )
    combinations = executor.submit(_collect_combinations, directory, public_items)
    # If ids are persons, the support of an itemset is already its person count.
    if not counter.ids_are_persons or executor.submit(_has_examples, combinations).result():
        combinations = filter_combinations(counter, combinations)
    executor.submit(write_parquet, f"{directory}/{COMBINATIONS}", combinations).result()


def _add_missing_items(
    executor: Executor, store: Store, described_items: Future[pa.Array], known_items: list[Future[pa.Table]]
) -> Future[pa.Table]:
    """Add the described items that the model does not know to `known_items`, and sort all by `code`."""
    missing_items = executor.submit(_find_missing_items, described_items, known_items)
    if executor.submit(len, missing_items).result():
        known_items = known_items + executor.map(_look_up_items, store.buckets, store=store, items=missing_items)
    return executor.submit(_merge_item_tables, known_items)


def _find_missing_items(described_items: pa.Array, known_items: list[pa.Table]) -> pa.Array:
    return described_items.filter(~is_in(described_items, collect_items(known_items)))


def _look_up_items(bucket: int, store: Store, items: pa.Array) -> pa.Table:
    dictionary = store.read_bucket(bucket)
    rows = np.flatnonzero(is_in(dictionary["item"], items))
    table = build_catalogue(combine_chunks(dictionary["item"]).take(rows), to_numpy(dictionary["count"])[rows])
    return table.append_column("code", [rows + store.code_bounds[bucket]])


def _merge_item_tables(tables: list[pa.Table]) -> pa.Table:
    empty_table = build_catalogue(pa.array([], TEXT)).append_column("code", [np.empty(0, np.int64)])
    return pa.concat_tables([empty_table, *tables]).sort_by("code")


def _get_codes(table: pa.Table) -> Array:
    return to_numpy(table["code"])


def _write_catalogue(
    candidates: pa.Table,
    person_counts: Array | None,
    described_items: pa.Array,
    model_directory: str | None,
    directory: str,
) -> pa.Table:
    """Write the catalogue, and return the `candidates` that are in it.

    A described text that is no item of the data is a label of the method's own, unless it comes from another model.
    """
    if person_counts is None:
        person_counts = to_numpy(candidates["transactions"])
    is_public = person_counts >= MIN_PERSONS
    labels = _find_missing_items(described_items, [candidates])
    if model_directory:
        model_items = combine_chunks(read_catalogue(model_directory)["item"])
        labels = labels.filter(is_in(labels, model_items))
        is_public |= is_in(candidates["item"], model_items)
    public_items = candidates.filter(is_public)
    catalogue = pa.concat_tables([public_items.select(CATALOGUE_COLUMNS), build_catalogue(labels)])
    write_parquet(f"{directory}/{CATALOGUE}", catalogue.sort_by([("transactions", "descending")]))
    return public_items.select(["item", "transactions", "code"])


def read_catalogue(directory: str) -> pa.Table:
    """Read a result's catalogue, whose most frequent items come first."""
    catalogue = read_optional_table(directory, CATALOGUE)
    return _derive_format_1_catalogue(directory) if catalogue is None else catalogue


def _derive_format_1_catalogue(directory: str) -> pa.Table:
    described_items = read_described_items(directory)
    tables = []
    for table in map(read_parquet, list_table_urls(directory, "model/items")):
        tables.append(table.filter(is_in(table["item"], described_items) & (to_numpy(table["count"]) >= MIN_PERSONS)))
    for table in map(read_parquet, list_table_urls(directory, "itemsets")):
        tables.append(pa.table({"item": collect_items([table.filter(to_numpy(table["support"]) >= MIN_PERSONS)])}))
    return build_catalogue(collect_items(tables))


class _Combination(NamedTuple):
    """The first columns of COMBINATION_SCHEMA."""

    source: str
    cluster: int
    id: str
    items: list[str]


def _collect_combinations(directory: str, public_items: pa.Table) -> pa.Table:
    """Return the itemsets and rules whose items are all public, and the examples without their rare items."""
    itemsets, rules, examples = (read_optional_table(directory, name) for name in (ITEMSETS, RULES, EXAMPLES))
    public_items = public_items.filter(is_in(public_items["item"], collect_items([itemsets, rules, examples])))
    items = public_items["item"].to_pylist()
    codes = dict(zip(items, public_items["code"].to_pylist(), strict=True))
    combinations = [
        _Combination("itemset", -1, "", itemset)
        for itemset in _iter_itemsets(itemsets, rules)
        if all(item in codes for item in itemset)
    ]
    if examples:
        frequencies = dict(zip(items, public_items["transactions"].to_pylist(), strict=True))
        combinations += _iter_examples(examples, read_largest_clusters(directory, MAX_REPORT_CLUSTERS), frequencies)
    rows = [row._asdict() | {"codes": [codes[item] for item in row.items]} for row in combinations if row.items[1:]]
    return pa.Table.from_pylist(rows, COMBINATION_SCHEMA)


def _iter_itemsets(*tables: pa.Table | None) -> Iterator[list[str]]:
    rows: list[Json] = [row for table in tables if table for row in table.to_pylist()]
    for row in rows:
        if row["support"] >= MIN_PERSONS:
            yield row["items"] if "items" in row else [*row["antecedent"], row["consequent"]]


def _iter_examples(examples: pa.Table, clusters: pa.Table, frequencies: dict[str, int]) -> Iterator[_Combination]:
    """Order each example's items so that long prefixes are shared: its cluster's top items, then the most frequent."""
    top_items = dict(zip(clusters["cluster"].to_pylist(), clusters["items"].to_pylist(), strict=True))
    for row in examples.select(["cluster", "id", "items"]).to_pylist():
        items = {item for item in row["items"] if item in frequencies}
        leading_items = [item for item in top_items[row["cluster"]] if item in items]
        other_items = sorted(items.difference(leading_items), key=lambda item: (-frequencies[item], item))
        yield _Combination("example", row["cluster"], row["id"], leading_items + other_items)


def _has_examples(combinations: pa.Table) -> bool:
    return bool(pc.any(pc.equal(combinations["source"], "example")).as_py())


def filter_combinations(counter: PersonCounter, combinations: Future[pa.Table] | pa.Table) -> Future[pa.Table]:
    """Return the rows of COMBINATION_SCHEMA, or their prefixes, that reach the threshold in the counter's store."""
    person_counts = counter.count_by_prefix(counter.executor.submit(_get_code_lists, combinations))
    return counter.executor.submit(_truncate_combinations, combinations, person_counts)


def _get_code_lists(combinations: pa.Table) -> pa.Array:
    return combine_chunks(combinations["codes"])


def _truncate_combinations(combinations: pa.Table, person_counts: Array) -> pa.Table:
    """`person_counts` never rises along a list, so the entries that reach the threshold form a prefix."""
    truncated = filter_list_columns(combinations, ("items", "codes"), person_counts >= MIN_PERSONS)
    lengths = np.diff(flatten_lists(truncated["codes"])[0])
    is_complete = lengths == np.diff(flatten_lists(combinations["codes"])[0])
    is_example = to_numpy(pc.equal(combinations["source"], "example"), bool)
    return truncated.filter((lengths > 1) & (is_example | is_complete))


@dataclass(frozen=True)
class PublicCombinations:
    """What the report of a result may show of the combinations in its tables."""

    item_sets: set[frozenset[str]] | None  # None if the result has no such table, so that only the support is known
    examples: pa.Table  # `cluster` and `items`, without duplicates

    @classmethod
    def from_directory(cls, directory: str) -> Self:
        table = read_optional_table(directory, COMBINATIONS)
        rows = table.select(["source", "cluster", "items"]).to_pylist() if table else []
        examples = {(row["cluster"], frozenset(row["items"])): row for row in rows if row["source"] == "example"}
        example_schema = pa.schema(map(COMBINATION_SCHEMA.field, ("cluster", "items")))
        item_sets = None if table is None else {frozenset(row["items"]) for row in rows}
        return cls(item_sets, pa.Table.from_pylist(list(examples.values()), example_schema))

    def is_public(self, items: Sequence[str], support: float) -> bool:
        """Return whether an itemset or a rule, whose `items` are all in the catalogue, may be shown."""
        if support < MIN_PERSONS:
            return False
        return len(items) == 1 or self.item_sets is None or frozenset(items) in self.item_sets
