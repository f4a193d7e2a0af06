"""Matches clusters and groups with those of a previous result, so that a number lasts as long as its meaning.

A cluster keeps the number of a previous one if each is the other's majority, and enough of the number's original top
items are still among the cluster's. Otherwise it gets a number that has never been used.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigtx.cluster.mixture import parameters
from bigtx.cluster.mixture._kernels import NO_CLUSTER
from bigtx.cluster.mixture.prediction import MixtureSettings
from bigtx.cluster.mixture.responsibilities import find_majority_labels, map_labels
from bigtx.cluster.mixture.warm_start import PreviousResult
from bigtx.results.clusters import TOP_ITEM_COUNT
from bigtx.results.directory import CLUSTERS, LEVELS
from bigtx.results.model import MEANINGS, SavedModel
from bigtx.utils import filesystem
from bigtx.utils.arrays import TEXT
from bigtx.utils.jit import Array
from bigtx.utils.parquet import write_parquet

CLUSTER_LEVEL = 0  # in meanings.parquet, the level of the clusters themselves


@dataclass(frozen=True)
class ClusterChanges:
    """Lists of numbers, and of pairs of a previous and a present number. The field names are keys of the summary."""

    born: list[int]
    gone: list[int]
    changed: list[int]  # in size, or in most of the first top items
    split: list[tuple[int, int]] | None = None  # the second came from the first, which continues
    merged: list[tuple[int, int]] | None = None  # the first is gone, mostly into the second
    became: list[tuple[int, int]] | None = None  # the same members, with other top items


@dataclass(frozen=True)
class NumberedLevel:
    """The clusters of a result, or the groups of one of its levels. The lists are aligned."""

    numbers: list[int]
    sizes: list[int]
    top_items: list[list[str]]
    original_items: list[list[str]]  # the top items when the number was first used
    next_number: int  # the first that has never been used

    @classmethod
    def from_table(cls, table: pa.Table) -> Self:
        """Number the rows of a table with `size` and `items` from 0."""
        top_items = table["items"].to_pylist()
        original_items = [items[:TOP_ITEM_COUNT] for items in top_items]
        return cls(list(range(len(table))), table["size"].to_pylist(), top_items, original_items, len(table))


def match_levels(
    previous: PreviousResult, numbered_levels: list[NumberedLevel], levels: list[Array], labels: Array
) -> tuple[list[NumberedLevel], list[ClusterChanges]]:
    """Renumber each level, of which the last is the clusters. One that `previous` lacks is numbered from 0."""
    previous_levels = _read_numbered_levels(previous.saved)
    while len(previous_levels) < len(levels):
        previous_levels.insert(0, NumberedLevel([], [], [], [], 0))
    previous_groups = [
        np.searchsorted(level.numbers, group_numbers)
        for level, group_numbers in zip(previous_levels, previous.levels, strict=False)
    ]
    while len(previous_groups) < len(levels) - 1:
        previous_groups.append(np.full(previous.cluster_count, NO_CLUSTER))
    previous_groups.append(np.arange(previous.cluster_count))

    previous_labels = previous.labels.read_all()
    matched_levels, changes = [], []
    for index in range(-len(levels), 0):
        matched_level, level_changes = _match_clusters(
            previous_levels[index],
            numbered_levels[index],
            map_labels(previous_labels, previous_groups[index]),
            map_labels(labels, levels[index]),
        )
        matched_levels.append(matched_level)
        changes.append(level_changes)
    return matched_levels, changes


def _match_clusters(
    previous: NumberedLevel, current: NumberedLevel, previous_labels: Array, labels: Array
) -> tuple[NumberedLevel, ClusterChanges]:
    """Renumber `current`. `previous_labels` and `labels` give each transaction's index in `previous` and `current`."""
    sources, overlaps = (array.tolist() for array in find_majority_labels(labels, previous_labels, len(current.sizes)))
    successors = find_majority_labels(previous_labels, labels, len(previous.sizes))[0].tolist()
    numbers, original_items = [], []
    born, changed, split, became = [], [], [], []
    next_number = previous.next_number
    for index, source in enumerate(sources):
        is_successor = source != NO_CLUSTER and successors[source] == index
        if is_successor and _has_retained_items(previous.original_items[source], current.top_items[index]):
            numbers.append(previous.numbers[source])
            original_items.append(previous.original_items[source])
            if _has_changed(previous, source, current, index):
                changed.append(previous.numbers[source])
            continue
        numbers.append(next_number)
        original_items.append(current.original_items[index])
        born.append(next_number)
        if is_successor:
            became.append((previous.numbers[source], next_number))
        elif source != NO_CLUSTER and 2 * overlaps[index] > current.sizes[index]:
            split.append((previous.numbers[source], next_number))
        next_number += 1

    gone, merged = [], []
    for source in np.flatnonzero(~np.isin(previous.numbers, numbers)).tolist():
        gone.append(previous.numbers[source])
        successor = successors[source]
        if successor != NO_CLUSTER and sources[successor] != source:
            merged.append((previous.numbers[source], numbers[successor]))
    matched_level = NumberedLevel(numbers, current.sizes, current.top_items, original_items, next_number)
    return matched_level, ClusterChanges(born, gone, sorted(changed), split, merged, became)


def _has_retained_items(original_items: list[str], top_items: list[str]) -> bool:
    return len(set(original_items) & set(top_items)) >= parameters.MIN_RETAINED_ITEM_SHARE * len(original_items)


def _has_changed(previous: NumberedLevel, source: int, current: NumberedLevel, index: int) -> bool:
    previous_size = previous.sizes[source]
    if abs(current.sizes[index] - previous_size) > parameters.SIZE_CHANGE_RATIO * previous_size:
        return True
    previous_items = set(previous.top_items[source][: parameters.CHANGE_TOP_ITEM_COUNT])
    current_items = set(current.top_items[index][: parameters.CHANGE_TOP_ITEM_COUNT])
    return 2 * len(previous_items & current_items) < len(previous_items)


def _read_numbered_levels(saved: SavedModel) -> list[NumberedLevel]:
    """Read a result's levels, the coarsest first, and last its clusters."""
    settings = saved.read_settings(MixtureSettings)
    saved_items = {}
    if filesystem.is_file(f"{saved.directory}/{MEANINGS}"):
        saved_items = {(row["level"], row["number"]): row["items"] for row in saved.read_table(MEANINGS).to_pylist()}

    def parse_level(level: int, table: pa.Table, number_column: str, next_number: int) -> NumberedLevel:
        numbers, top_items = table[number_column].to_pylist(), table["items"].to_pylist()
        original_items = [
            saved_items.get((level, number), items) for number, items in zip(numbers, top_items, strict=True)
        ]
        next_number = max(next_number, max(numbers, default=-1) + 1)
        return NumberedLevel(numbers, table["size"].to_pylist(), top_items, original_items, next_number)

    levels = [
        parse_level(level, saved.read_table(LEVELS).filter(pc.field("level") == level), "group", next_group)
        for level, next_group in enumerate(settings.next_groups, 1)
    ]
    return [*levels, parse_level(CLUSTER_LEVEL, saved.read_table(CLUSTERS), "cluster", settings.next_cluster)]


def write_original_items(numbered_levels: list[NumberedLevel], directory: str) -> None:
    """Write meanings.parquet. The last of `numbered_levels` is the clusters."""
    level_numbers = [*range(1, len(numbered_levels)), CLUSTER_LEVEL]
    rows = [
        {"level": level_number, "number": number, "items": items}
        for level_number, level in zip(level_numbers, numbered_levels, strict=True)
        for number, items in zip(level.numbers, level.original_items, strict=True)
    ]
    schema = pa.schema({"level": pa.int32(), "number": pa.int32(), "items": pa.large_list(TEXT)})
    write_parquet(f"{directory}/{MEANINGS}", pa.Table.from_pylist(rows, schema))
