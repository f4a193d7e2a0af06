"""Erases data subjects, which are ids or persons, from stores and results.

An item or a value is erased if the subjects held it in one of the paths, and nobody else holds it in any of them.
The data that shows what they held goes last, so that the same call finishes the work after a kill: all stores and
`holders/` directories are written first, then the results' tables are edited, and only then is that data committed.
"""

import fnmatch
import glob
import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from bigtx.cluster.base import parse_summary
from bigtx.commands.outputs import StoreOutput
from bigtx.commands.store_summary import build_store_findings
from bigtx.errors import InputError, RunError, redact_urls
from bigtx.execution.checkpoint import WorkDirectory, claim_work_directory, ignore_cleanup_errors
from bigtx.execution.connect import open_executor
from bigtx.execution.executor import Executor
from bigtx.io.schema import InputSchema
from bigtx.options.arguments import ForgetArguments, get_paths
from bigtx.options.output import ClusterOptions
from bigtx.report.page import write_report
from bigtx.results.description import format_count
from bigtx.results.directory import FILE_LIST, STAGING_DIRECTORY, read_summary, remove_staging_directories
from bigtx.results.erasure import Deletions, ResultEraser
from bigtx.store.erasure import (
    EXAMPLE_KEY,
    RemainingData,
    SubjectData,
    commit_and_purge,
    erase_store,
    list_unreferenced_data,
    look_up_codes,
)
from bigtx.store.erasure_log import ErasureLog
from bigtx.store.manifest import Manifest, is_store_directory, read_latest_manifest
from bigtx.store.merge import merge_stores
from bigtx.store.store import Totals, get_session_users
from bigtx.store.subjects import IdSchema, SubjectMatcher, extract_key_part, hash_conditions
from bigtx.utils import filesystem
from bigtx.utils.arrays import TEXT, concatenate_unique, is_in
from bigtx.utils.parquet import read_parquet
from bigtx.utils.serialization import Json, from_json, to_json
from bigtx.version import FORMAT, VERSION

WORK_DIRECTORY_NAME = re.compile(r"^\.(.+)\.work$", re.DOTALL)  # the group is the name of its output

type Target = StoreEraser | ResultEraser


@dataclass(frozen=True)
class Removal:
    """What was erased from one store or result. Field names are summary keys."""

    path: str
    kind: str  # "store", "result", or "unfinished" for the files of a run that was killed or has now been stopped
    ids: int = 0
    items: int = 0
    rejected_rows: int = 0
    rows: dict[str, int] | None = None  # that were changed or removed, for each table of a result
    needs_store: bool | None = None  # True if no path showed which of the result's items the subjects held


class StoreEraser:
    """Erases subjects from one store. `forget` uses it like a `ResultEraser`, but edits no tables."""

    has_transactions = True

    def __init__(self, executor: Executor, work: WorkDirectory, output: StoreOutput, stored: Manifest) -> None:
        self.executor = executor
        self.work = work
        self.output = output
        self.stored = stored
        self.id_schema = IdSchema.from_reading(stored.reading)
        self.has_persons = any(store.has_persons for store in stored.stores)
        self.id_urls = [url for store in stored.stores for url in store.layout.list_urls()[: len(store.partitions)]]

    def prepare_erasure(self, matcher: SubjectMatcher) -> None:
        """Write the store's data without the subjects, and build the manifest that is to be committed."""
        self.manifest, self.subject_data, self.rejected_row_count = erase_store(
            self.executor, self.stored, matcher, self.output.allocate_data_directory, self.work.path
        )
        summary = hash_conditions(self.stored.summary, matcher.is_subject, self.id_schema)
        summary = summary | {"format": FORMAT, "version": VERSION}
        self.dropped_item_count = len(self.subject_data.items)
        if len(self.subject_data.ids):
            if self.remaining:
                codes = look_up_codes(self.executor, self.remaining.dictionary, self.subject_data.items)
                self.dropped_item_count = int(np.count_nonzero(codes < 0))
            summary.pop(EXAMPLE_KEY, None)
            summary |= to_json(self.remaining.transactions.get_totals() if self.remaining else Totals(0, 0, 0))
        if self.manifest.batches:
            summary |= to_json(build_store_findings(self.manifest.root, self.manifest.batches))
        reading = InputSchema.from_json(
            hash_conditions(self.stored.reading.to_json(), matcher.is_subject, self.id_schema)
        )
        history = [*self.stored.expired, *self.stored.batches]
        erasures = (self.stored.erasures or ErasureLog()).add_request(
            matcher,
            {batch.turn: batch.day for batch in history},
            [stored_input.file for batch in history for stored_input in batch.inputs],
        )
        self.manifest = replace(self.manifest, reading=reading, summary=summary, erasures=erasures)

    @cached_property
    def remaining(self) -> RemainingData | None:
        stores = self.manifest.stores
        options = self.stored.reading.options
        if len(stores) > 1:
            stores = [
                merge_stores(self.executor, stores, options.partition_size, options.session_gap, self.work.path)[0]
            ]
        return RemainingData(stores[0], stores[0], self.id_schema.has_sessions) if stores else None

    def commit_erasure(self) -> None:
        with self.output.keep_data_on_failure():
            commit_and_purge(self.manifest, self.stored)


def forget(arguments: ForgetArguments) -> Json:
    subjects = _read_subjects(arguments)
    roots = _find_roots(get_paths(arguments.paths))
    with ExitStack() as stack:
        # A claim stops any run that is writing the path, and its release removes that run's work directory.
        claims = [
            stack.enter_context(claim_work_directory(root, {"call": filesystem.generate_token()})) for root in roots
        ]
        claim_urls = [f"{work.root}/{work.claim_name}" for work in claims]
        executor = stack.enter_context(open_executor(ClusterOptions.from_attributes(arguments), claim_urls))
        opened_targets = [_open_target(executor, work, stack) for work in claims]
        targets = [target for target in opened_targets if target]
        matchers = _build_matchers(executor, targets, subjects, by_person=bool(arguments.persons))
        for target, matcher in zip(targets, matchers, strict=True):
            target.prepare_erasure(matcher)

        subject_data = SubjectData.merge_parts([target.subject_data for target in targets])
        exclusive_data = subject_data
        for target in targets:
            if not exclusive_data.is_empty and target.remaining:
                exclusive_data = target.remaining.remove_held(executor, exclusive_data)
        for target in targets:
            if isinstance(target, ResultEraser):
                _edit_result(executor, target, targets, subject_data, exclusive_data)

        for work, opened_target in zip(claims, opened_targets, strict=True):
            work.check_claim()
            if opened_target is None:
                _remove_unfinished_output(work.output)
        if new_roots := sorted(set(_find_roots(get_paths(arguments.paths))) - set(roots)):
            raise RunError(f"A run began to write {redact_urls(new_roots[0])} during this one. Run the command again.")
        for target in targets:
            target.commit_erasure()
    removals = [
        _describe_removal(target, targets) if target else Removal(redact_urls(root), "unfinished")
        for root, target in zip(roots, opened_targets, strict=True)
    ]
    missing_count = len(subjects) - len(subject_data.subjects)
    return {"kind": "forget", "ids": len(subjects), "not_found": missing_count, "removed": to_json(removals)}


def format_removals(summary: Json) -> list[str]:
    """Return the lines that the terminal shows for a summary of `forget`."""
    lines = []
    for removal in from_json(list[Removal], summary["removed"]):
        if removal.kind == "unfinished":
            lines.append(f"Removed the files of an unfinished run for {removal.path}.")
            continue
        counts = {"id": removal.ids, "item": removal.items, "rejected row": removal.rejected_rows}
        count_list = ", ".join(format_count(count, noun) for noun, count in counts.items())
        table_sentence = f" That changed {', '.join(removal.rows)}." if removal.rows else ""
        lines.append(f"Removed from {removal.path}: {count_list}.{table_sentence}")
        if removal.needs_store:
            lines.append(
                f"{removal.path} does not record who held its items, so none was erased. Ingest its input into a "
                "store and run this command on both, or delete the result."
            )
    if summary["not_found"]:
        lines.append(f"No transaction had {summary['not_found']:,} of the {format_count(summary['ids'], 'id')}.")
    return lines


def _read_subjects(arguments: ForgetArguments) -> pa.Array:
    """Read the file that has an id or a person on each line."""
    url = filesystem.make_absolute(arguments.persons or arguments.ids or "")
    if not filesystem.is_file(url):
        raise InputError(f"No such file: {redact_urls(url)}. Check {'--persons' if arguments.persons else '--ids'}.")
    try:
        lines = re.split(r"[\r\n]+", filesystem.read_bytes(url).decode("utf-8-sig"))
    except UnicodeError:
        raise InputError(f"{redact_urls(url)} is not UTF-8 text. Save it as that, with one id on each line.") from None
    subjects = sorted({line.strip() for line in lines} - {""})
    if not subjects:
        raise InputError(f"{redact_urls(url)} names no id. Give one on each line.")
    return pa.array(subjects, TEXT)


def _find_roots(paths: list[str]) -> list[str]:
    """Return each output that `paths` name, finished or not, once. The last part of a path may be a pattern."""
    roots: dict[str, str] = {}
    for path in map(filesystem.make_absolute, paths):
        parent, _, pattern = path.rpartition("/")
        matches = [path]
        if glob.has_magic(pattern) and not filesystem.list_directory(path):
            names = {WORK_DIRECTORY_NAME.sub(r"\1", name) for name in filesystem.list_directory(parent)}
            visible_names = sorted(name for name in fnmatch.filter(names, pattern) if not name.startswith("."))
            matches = [f"{parent}/{name}" for name in visible_names] or matches
        for root in matches:
            if filesystem.is_file(root) or not _is_output(root):
                raise InputError(f"{redact_urls(root)} is not a finished bigtx store or result. Nothing was changed.")
            roots.setdefault(filesystem.resolve_links(root), root)
    if not roots:
        raise InputError("Name the stores and results to erase the ids from.")
    return list(roots.values())


def _is_output(root: str) -> bool:
    if read_latest_manifest(root) or read_summary(root):
        return True
    names = filesystem.list_directory(root)
    if names and not is_store_directory(root):  # a result that has lost its summary is damaged, not unfinished
        return any(map(STAGING_DIRECTORY.fullmatch, names)) and FILE_LIST not in names
    return bool(names or filesystem.list_directory(WorkDirectory(root, {}).root))


def _open_target(executor: Executor, work: WorkDirectory, stack: ExitStack) -> Target | None:
    """Return None if the output is unfinished."""
    output = StoreOutput.from_path(work.output)
    if output.previous_manifest:
        stack.callback(ignore_cleanup_errors()(output.clean_up))
        return StoreEraser(executor, work, output, output.previous_manifest)
    summary = read_summary(work.output)
    return ResultEraser(executor, work, summary) if summary else None


def _remove_unfinished_output(root: str) -> None:
    remove_staging_directories(root)
    for url in list_unreferenced_data(root, set()):
        filesystem.remove_path(url)
    for directory in (f"{root}/data", f"{root}/manifests", root):
        filesystem.remove_if_empty(directory)


def _build_matchers(
    executor: Executor, targets: Sequence[Target], subjects: pa.Array, by_person: bool
) -> list[SubjectMatcher]:
    """Return a matcher for each target. Raise InputError if the subjects cannot be told from other people."""
    if by_person:
        _require_person_columns(targets)
    key_indices = {}
    for columns in {target.id_schema.key_columns for target in targets if len(target.id_schema.key_columns) > 1}:
        similar_targets = [target for target in targets if target.id_schema.key_columns == columns]
        key_indices[columns] = _choose_key_index(executor, similar_targets, subjects)
    has_persons = any(target.has_persons for target in targets)
    return [
        SubjectMatcher(
            subjects,
            target.id_schema.has_sessions,
            key_indices.get(target.id_schema.key_columns),
            by_person=by_person and (target.has_persons if target.has_transactions else has_persons),
        )
        for target in targets
    ]


def _require_person_columns(targets: Sequence[Target]) -> None:
    """A result without `holders/` relies on the other paths to map persons to its ids and items."""
    sources = [target for target in targets if target.has_transactions]
    for target in sources or targets:
        schema = target.id_schema
        is_part_of_id = (schema.person_column or "").casefold() in map(str.casefold, schema.key_columns)
        if not (target.has_persons or is_part_of_id or (target.has_transactions and not target.id_urls)):
            raise InputError(
                f"{redact_urls(target.work.output)} records no column of persons, so --persons cannot match it. Use "
                "`--ids FILE`, or ingest its input with `--person COL` and name that store. Nothing was changed."
            )


def _choose_key_index(executor: Executor, targets: Sequence[Target], subjects: pa.Array) -> int | None:
    """Return the part of a composite id that names the subjects: the person column, or the only one they occur in."""
    columns = targets[0].id_schema.key_columns
    person_columns = {(target.id_schema.person_column or "").casefold() for target in targets}
    for index, column in enumerate(columns):
        if column.casefold() in person_columns:
            return index
    futures = [
        executor.submit(_find_key_indices, url, target.id_schema.has_sessions, len(columns), subjects)
        for target in targets
        for url in target.id_urls
    ]
    indices = sorted(set[int]().union(*executor.gather(futures)))
    if len(indices) > 1:
        raise InputError(
            f"The ids of {redact_urls(targets[0].work.output)} have several parts, and the given ones occur in both "
            f"{columns[indices[0]]!r} and {columns[indices[1]]!r}, so they may be other people's. Give whole ids, "
            "with | between the parts. Nothing was changed."
        )
    return indices[0] if indices else None


def _find_key_indices(url: str, has_sessions: bool, part_count: int, subjects: pa.Array) -> set[int]:
    ids = read_parquet(url, ["id"])["id"]
    keys = get_session_users(ids) if has_sessions else ids
    return {index for index in range(part_count) if is_in(extract_key_part(keys, index), subjects).any()}


def _edit_result(
    executor: Executor,
    result: ResultEraser,
    targets: Sequence[Target],
    subject_data: SubjectData,
    exclusive_data: SubjectData,
) -> None:
    """`subject_data` is what the subjects hold in any of `targets`, and `exclusive_data` what nobody else does."""
    ids = result.subject_data.ids
    if result.matcher.by_person:  # a transaction stays if other persons have rows in it
        ids = (result.remaining.remove_held(executor, SubjectData(ids=ids)) if result.remaining else exclusive_data).ids
    # The descriptions of `assign` come from the model's data, so its own transactions do not decide what they may name.
    is_self_contained = result.remaining is not None and result.summary["command"] != "assign"
    subject_items = (result.subject_data if is_self_contained else subject_data).items
    if len(subject_items):
        sources = [result] if is_self_contained else targets
        result.suppress_items(subject_items, [source.remaining for source in sources if source.remaining])
    for source in _select_input_sources(result, targets):
        if len(source.subject_data.items) and source.remaining:
            result.suppress_combinations(source.subject_data.items, source.remaining)
    deletions = Deletions(ids, exclusive_data.items, exclusive_data.values)
    result.rewrite_files(deletions, has_recounts=len(subject_items) > 0, write_report=_rewrite_report)


def _rewrite_report(root: str, summary: Json) -> None:
    write_report(root, parse_summary(summary))


def _select_input_sources(result: ResultEraser, targets: Sequence[Target]) -> list[Target]:
    """Return the result itself if it has `holders/`, else the store that it was made from, else all stores."""
    if result.has_transactions:
        return [result]
    input_paths = {stamp["path"] for stamp in result.summary["inputs"]}
    stores: list[Target] = [target for target in targets if isinstance(target, StoreEraser)]
    return [store for store in stores if redact_urls(store.work.output) in input_paths] or stores


def _describe_removal(target: Target, targets: Sequence[Target]) -> Removal:
    path = redact_urls(target.work.output)
    data = target.subject_data
    if isinstance(target, StoreEraser):
        return Removal(path, "store", len(data.subjects), target.dropped_item_count, target.rejected_row_count)
    sources = [source for source in targets if source.has_transactions]
    covered_subjects = concatenate_unique([source.subject_data.subjects for source in sources])
    is_covered = is_in(data.subjects, covered_subjects).all() if target.assignment_urls else bool(sources)
    row_counts = {table: count for table, count in target.changed_row_counts.items() if count}
    item_count = row_counts.get("holders/items") or row_counts.get("model/items", 0)
    needs_store = None if is_covered or target.summary["command"] == "attractors" else True
    return Removal(path, "result", len(data.subjects), item_count, target.rejected_row_count, row_counts, needs_store)
