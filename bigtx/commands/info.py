"""`bigtx info`: check that a store or a result is intact, and return its summary."""

import tempfile

from bigtx.cluster.base import parse_summary
from bigtx.commands.store_summary import (
    COUNT_KEYS,
    StoreFindings,
    build_store_findings,
    count_totals,
    estimate_merge_cost,
    sum_totals,
)
from bigtx.errors import InputError, redact_urls
from bigtx.execution.connect import open_executor
from bigtx.options.arguments import InfoArguments
from bigtx.options.output import ClusterOptions
from bigtx.results.directory import find_result_damage, make_damaged_error, read_summary
from bigtx.results.summary import Summary
from bigtx.store.batch import sum_left_out
from bigtx.store.manifest import Manifest, find_damaged_data, open_manifest
from bigtx.utils import filesystem
from bigtx.utils.serialization import Json, from_json, to_json

MAX_MERGE_COST = 200_000_000  # in entries; seconds on one machine
OPTIONAL_BATCH_KEYS = {"days", "rejects", "total_utility"}  # a subset of a store's batches may have none of these


def read_info(arguments: InfoArguments) -> Json:
    path = filesystem.make_absolute(arguments.path)
    manifest = open_manifest(path)
    if not manifest:
        return read_intact_result(path)
    if damage := find_damaged_data(manifest.root, manifest.stores):
        raise make_damaged_error(manifest.root, damage)
    return _summarize_store(manifest, is_day_selection=manifest.root != path)


def read_intact_result(path: str) -> Json:
    """Return the summary of the result at `path`, which is not a store. Raise InputError unless it is intact."""
    if summary := read_summary(path):
        if damage := find_result_damage(path, summary):
            raise make_damaged_error(path, damage)
        return summary
    if not filesystem.list_directory(path) and not filesystem.is_file(path):
        raise InputError(f"No such store or result: {redact_urls(path)}. Check the path.")
    raise InputError(f"{redact_urls(path)} is not a finished bigtx store or result.")


def _summarize_store(manifest: Manifest, is_day_selection: bool) -> Json:
    """Complete the committed summary. With `is_day_selection`, `manifest` has only some of the committed batches."""
    stores = manifest.stores
    summary = manifest.summary | {"partitions": sum(len(store.partitions) for store in stores)}
    if not manifest.batches:
        return summary
    summary["inputs"] = [record.file for batch in manifest.batches for record in batch.inputs]
    if is_day_selection:
        summary = {key: value for key, value in summary.items() if key not in OPTIONAL_BATCH_KEYS}
        summary |= to_json(build_store_findings(manifest.root, manifest.batches))
        summary |= to_json(sum_totals(stores))
        summary["left_out"] = sum_left_out(manifest.batches)
        if len(stores) > 1:
            summary |= dict.fromkeys(COUNT_KEYS)
    if summary["transactions"] is None and estimate_merge_cost(stores) <= MAX_MERGE_COST:
        with tempfile.TemporaryDirectory() as directory, open_executor(ClusterOptions(), [directory]) as executor:
            summary |= to_json(count_totals(executor, stores, manifest.reading, directory))
    return summary


def parse_output_summary(document: Json) -> Summary:
    """Parse the summary of a store or a result. A store without counts gets those of its last append."""
    if document["kind"] == "result":
        return parse_summary(document)
    if document["transactions"] is None:
        document = document | {"kind": "append", "total_utility": None} | document["added"]
    return from_json(Summary, document, findings=from_json(StoreFindings, document))
