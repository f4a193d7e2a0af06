"""The JSON data of the page's script. Only what is selected here reaches the page.

Tables are encoded by column, and a list column as its `lengths` and its `values`. An item is encoded as its row in the
catalogue, so a rare item, which has no row, cannot be shown. See results/catalogue.py and results/privacy.py.
"""

import math
import re
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigtx.errors import escape_unprintable
from bigtx.io.encoding import DAY_COLUMN
from bigtx.results.catalogue import (
    PublicCombinations,
    build_catalogue,
    collect_items,
    is_list_type,
    read_catalogue,
)
from bigtx.results.clusters import read_largest_clusters, set_column
from bigtx.results.description import Change, Description, Listing, Row
from bigtx.results.directory import LEVELS
from bigtx.results.extracts import LOPSIDED, MAX_REPORT_CLUSTERS, TRENDS, VALUES, read_optional_table
from bigtx.results.privacy import MIN_PERSONS, filter_descriptions, filter_item_clusters
from bigtx.results.summary import Summary
from bigtx.utils.arrays import (
    TEXT,
    combine_chunks,
    filter_offsets,
    flatten_lists,
    is_in,
    make_list_array,
    to_numpy,
)
from bigtx.utils.jit import Array
from bigtx.utils.serialization import Json

MAX_TEXT_LENGTH = 160
MAX_ROW_ITEMS = 30  # of a listed itemset or rule
NEIGHBOR_COUNT = 3  # of a cluster
DECIMALS = {"shares": 3, "lifts": 1, "share": 4, "lift": 2, "stability": 2, "utility_share": 5, "people": 1}
# Of clusters and levels. `name` is not among them, since it may hold a rare item.
PAGE_COLUMN = re.compile(r"cluster|level(_.*)?|group|size|items|shares|lifts|stability|utility(_share)?|withheld")


def truncate_text(text: str) -> str:
    """Return a text that is safe to lay out: not too long, and without control or bidirectional characters."""
    if len(text) <= MAX_TEXT_LENGTH and text.isprintable():
        return text
    prefix = escape_unprintable(re.sub(r"\s", " ", text[:MAX_TEXT_LENGTH]))
    return f"{prefix}…" if len(text) > MAX_TEXT_LENGTH else prefix


@dataclass(frozen=True)
class PageContent:
    summary: Summary
    description: Description
    catalogue: pa.Table
    combinations: PublicCombinations
    ranked_tables: dict[str, pa.Table]  # "clusters" and "groups", by descending size
    cluster_tables: dict[str, pa.Table]  # the other tables, which all have a column `cluster`

    @classmethod
    def from_directory(cls, directory: str, summary: Summary, description: Description) -> Self:
        tables = {}
        if summary.coverage and (clusters := read_largest_clusters(directory, MAX_REPORT_CLUSTERS)):
            tables["clusters"] = clusters
        if groups := read_optional_table(directory, LEVELS):
            tables["groups"] = groups.sort_by([("size", "descending")])
        if summary.totals.columns:  # the labels that describe a numeric table are not personal data
            catalogue = build_catalogue(collect_items(tables.values()))
        else:
            catalogue = read_catalogue(directory)
            if tables:
                catalogue = filter_item_clusters(directory, catalogue)
            public_items = combine_chunks(catalogue["item"])
            tables = {key: filter_descriptions(directory, table, public_items) for key, table in tables.items()}
        tables = {
            key: table.select(list(filter(PAGE_COLUMN.fullmatch, table.column_names))) for key, table in tables.items()
        }
        if tables and description.positions:
            neighbors = _find_neighbors(to_numpy(tables["clusters"]["cluster"]), np.array(description.positions))
            tables["clusters"] = tables["clusters"].append_column("near", neighbors)

        combinations = PublicCombinations.from_directory(directory)
        extract_names = {"values": VALUES, "trends": TRENDS, "lopsided": LOPSIDED}
        extracts = {key: read_optional_table(directory, name) for key, name in extract_names.items()}
        extracts["examples"] = combinations.examples
        cluster_tables = {key: table for key, table in extracts.items() if table}
        return cls(summary, description, catalogue, combinations, tables, cluster_tables)

    def to_json(self, fraction: float) -> Json:
        """Return this `fraction` of the content. Items that only serve the search are dropped first."""
        summary = self.summary
        max_clusters = math.floor(fraction * MAX_REPORT_CLUSTERS)
        tables = {key: table[:max_clusters] for key, table in self.ranked_tables.items()}
        clusters = np.append(to_numpy(tables["clusters"]["cluster"]), -1) if tables else np.empty(0)
        for key, table in self.cluster_tables.items():
            tables[key] = table.filter(np.isin(to_numpy(table["cluster"]), clusters))
        searchable_count = fraction**2 * len(self.catalogue) if tables else 0
        is_searchable = np.arange(len(self.catalogue)) < searchable_count
        catalogue = self.catalogue.filter(is_searchable | is_in(self.catalogue["item"], collect_items(tables.values())))
        items = combine_chunks(catalogue["item"])
        trends = self.cluster_tables.get("trends")
        return {key: _serialize_table(_encode_items(table, items)) for key, table in tables.items()} | {
            "items": _serialize_table(catalogue),
            "days": trends.schema.metadata[b"days"].decode().split() if trends else [],
            "profiled": [
                truncate_text(name) for name in summary.profiled or [] if name != DAY_COLUMN or self._has_values(name)
            ],
            "changes": list(map(_serialize_change, self.description.changes[:max_clusters])),
            "listings": [self._serialize_listing(listing, fraction) for listing in self.description.listings],
            "transactions": summary.totals.transactions,
            "clusterCount": summary.coverage.clusters if summary.coverage else 0,
            "numeric": bool(summary.totals.columns),
            "rankBy": self.description.rank_by or "size",
            "itemNote": self.description.item_note,
        }

    def _has_values(self, column: str) -> bool:
        values = self.cluster_tables.get("values")
        return values is not None and column in values["column"].unique().to_pylist()

    def _serialize_listing(self, listing: Listing, fraction: float) -> Json:
        """Withhold each row that has a rare item or is a rare combination. A row without a support counts as rare."""
        rows = listing.rows[: math.floor(fraction * len(listing.rows))]
        items = pa.array({item for row in rows for item in row.items}, TEXT)
        public_items = set(items.filter(is_in(items, combine_chunks(self.catalogue["item"]))).to_pylist())
        public_rows = []
        for row in rows:
            support = dict(zip(listing.columns, row.figures, strict=True)).get("support") or 0
            if public_items.issuperset(row.items) and self.combinations.is_public(row.items, support):
                public_rows.append(_serialize_row(row, listing.rules))
        counts = {"total": listing.total, "withheld": len(rows) - len(public_rows)}
        return {"columns": listing.columns, "table": listing.table, "rows": public_rows, **counts}


def _serialize_row(row: Row, is_rule: bool) -> Json:
    texts = list(map(truncate_text, row.names or row.items))
    consequent = f"→ {texts.pop()}" if is_rule else None
    return {
        "figures": row.figures,
        "items": texts[:MAX_ROW_ITEMS],
        "then": consequent,
        "length": len(row.items),
        "codes": list(map(truncate_text, row.items[:MAX_ROW_ITEMS])) if row.names else [],
    }


def _serialize_change(change: Change) -> Json:
    """New results save no name for a cluster of too few persons. For older ones, only the size is known."""
    is_public = (change.previous_size or 0) >= MIN_PERSONS
    return {
        "cluster": change.cluster,
        "kind": change.kind,
        "relation": change.relation,
        "other": change.other,
        "previous_size": change.previous_size,
        "previous_name": truncate_text(change.previous_name) if is_public else "",
    }


def _find_neighbors(clusters: Array, positions: Array) -> pa.Array:
    """Return a list of the nearest other `clusters` for each. `positions` is indexed by cluster."""
    points = positions[clusters]
    neighbors = []
    for index, point in enumerate(points):
        nearest_rows = np.argsort(((points - point) ** 2).sum(axis=1), kind="stable")[: NEIGHBOR_COUNT + 1]
        neighbors.append(clusters[nearest_rows[nearest_rows != index]][:NEIGHBOR_COUNT])
    return pa.array(neighbors)


def _encode_items(table: pa.Table, catalogue_items: pa.Array) -> pa.Table:
    """Replace a table's `items` by their indices in `catalogue_items`, and drop each row that has any other."""
    if "items" not in table.column_names:
        return table
    offsets, items = flatten_lists(table["items"])
    indices = pc.index_in(items.cast(TEXT), catalogue_items)
    is_complete = np.diff(filter_offsets(offsets, to_numpy(indices.is_null(), bool))) == 0
    return set_column(table, "items", make_list_array(offsets, indices)).filter(is_complete)


def _serialize_table(table: pa.Table) -> Json:
    return {name: _serialize_column(name, combine_chunks(table[name])) for name in table.column_names}


def _serialize_column(name: str, column: pa.Array) -> Any:
    if is_list_type(column.type):
        offsets, values = flatten_lists(column)
        return {"lengths": np.diff(offsets).tolist(), "values": _serialize_column(name, values)}
    values = column.to_numpy(zero_copy_only=False)  # a missing number becomes NaN, and that null in JSON
    if column.type in (TEXT, pa.string()):
        return list(map(truncate_text, values))
    return (values.round(DECIMALS[name]) if name in DECIMALS else values).tolist()
