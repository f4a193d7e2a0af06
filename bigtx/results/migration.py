"""Upgrades what results of formats 1 and 2 hold as it is read, so that other code sees only the present format.

Nothing here changes a file.
"""

import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from bigtx.store.migration import upgrade_schema_document
from bigtx.utils import filesystem
from bigtx.utils.arrays import to_numpy
from bigtx.utils.parquet import read_parquet
from bigtx.utils.serialization import Json

FORMAT_1_FILE = re.compile(
    r"(assignments|itemsets|model/items)/part-\d{5,}\.parquet|rejects/part-\d{5,}\.jsonl|report\.html|\.bigtx"
    r"|(attractors|clusters|examples|merges|model/postings)\.parquet|model/model\.json"
)


def has_implicit_file_list(summary: Json) -> bool:
    """Return whether `infer_file_list` is exact for a result. In format 1, the file that now has the list is empty."""
    return summary.get("format") == 1


def infer_file_list(directory: str) -> list[str]:
    """Return the files of a result that have a name of format 1, except the summary."""
    return list(filter(FORMAT_1_FILE.fullmatch, filesystem.list_files(directory)))


def upgrade_summary(summary: Json) -> Json:
    """Add the `method`, which format 1 did not record."""
    if summary["format"] > 1 or summary["command"] == "assign":
        return summary
    method = summary["command"]
    if method in ("run", "consolidate"):
        method = "consolidation" if summary["options"].get("consolidate", True) else "clope"
    return summary | {"method": method}


def upgrade_settings(settings: Json, read_table: Callable[[str], pa.Table]) -> Json:
    """Upgrade model.json. `read_table` reads a stored table of the same result."""
    if "kind" not in settings:  # only format 1 has this key
        return settings
    settings = upgrade_schema_document(settings)
    if settings["kind"] == "consolidated":
        return _upgrade_mixture_settings(settings, read_table)
    if settings["kind"] == "attractors":
        return settings | {"view": settings["view"] | {"outlier_labels": []}}
    return {"transactions": 0} | settings


def _upgrade_mixture_settings(settings: Json, read_table: Callable[[str], pa.Table]) -> Json:
    """Format 1 fitted hard labels, without flattening, calibration or levels."""
    clusters = to_numpy(read_table("clusters.parquet")["cluster"])
    postings = read_table("model/postings.parquet")
    cluster_indices = np.searchsorted(clusters, to_numpy(postings["cluster"]))
    return settings | {
        "flattening": 0.0,
        "always": False,
        "totals": np.bincount(cluster_indices, to_numpy(postings["weight"]), len(clusters)).tolist(),
        "calibration": {},
        "next_groups": [],
        "scores_include_sizes": True,
    }


def upgrade_mixture_postings(postings: pa.Table) -> pa.Table:
    """Add the expected count, `mass`, which for the hard labels of format 1 is the count."""
    if "mass" in postings.column_names:
        return postings
    return postings.append_column("mass", [to_numpy(postings["weight"], np.float32)])


def read_extract(directory: str, name: str) -> pa.Table:
    """Read one of the tables in `_EXTRACT_BUILDERS`, or build it for a result of a format that did not have it."""
    if filesystem.is_file(f"{directory}/{name}"):
        return read_parquet(f"{directory}/{name}")
    return _EXTRACT_BUILDERS[name](directory)


def _build_best_itemsets(directory: str) -> pa.Table:
    return pa.Table.from_pylist(filesystem.read_json(f"{directory}/summary.json")["top_itemsets"])


def _build_previous_clusters(directory: str) -> pa.Table:
    return pa.table({"cluster": [], "size": [], "name": []})


def _build_cluster_persons(directory: str) -> pa.Table:
    return read_parquet(f"{directory}/clusters.parquet", ["cluster", "size"]).rename_columns({"size": "persons"})


_EXTRACT_BUILDERS = {
    "shown/itemsets.parquet": _build_best_itemsets,  # since format 2
    "shown/before.parquet": _build_previous_clusters,  # since format 2
    "shown/cluster_persons.parquet": _build_cluster_persons,  # since format 3
}
