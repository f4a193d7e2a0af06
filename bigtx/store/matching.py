"""Matches the inputs of an append with those that a store has read, so that no rows count twice.

A stored input is described by its record, `BatchInput.file`. Files are matched by path and stamp, then by content, and
then by path alone. The content match recognizes a file that was renamed, moved or compressed, also if it grew first.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import NamedTuple

from bigtx.errors import InputError
from bigtx.execution.executor import Executor, SerialExecutor
from bigtx.io.discovery import MissingInputError, find_input_files
from bigtx.io.file import COMPRESSIONS, InputFile, normalize_protocol
from bigtx.io.fingerprints import (
    HASH_KEYS,
    PREFIX_KEYS,
    HashRequest,
    build_file_records,
    compute_file_hashes,
    compute_prefix_hashes,
    measure_content_size,
)
from bigtx.options.output import AppendOptions
from bigtx.store.batch import Batch, BatchInput, drop_empty_prefixes
from bigtx.store.manifest import Manifest
from bigtx.store.migration import get_file_identity
from bigtx.utils import filesystem
from bigtx.utils.serialization import Json

MAX_DRIVER_PREFIXES = 64  # the driver reads this many prefixes in less time than it takes to start or reach a cluster
ROTATION_SUFFIX = re.compile(rf"(\.\d{{1,3}}|{'|'.join(map(re.escape, COMPRESSIONS))})(?=\.|$)")

type ExecutorFactory = Callable[[], Executor]  # called only if files must be hashed


class StoredInput(NamedTuple):
    batch: Batch
    input: BatchInput


@dataclass(frozen=True)
class Matches:
    """The stored inputs that the given ones correspond to. Keys and set elements are indexes of given inputs."""

    manifest: Manifest  # with the new paths of renamed files
    stored: dict[int, StoredInput]
    changed: set[int] = field(default_factory=set)  # their content differs, or cannot be shown to be equal
    renamed: set[int] = field(default_factory=set)  # equal content at a new path
    touched: set[int] = field(default_factory=set)  # equal content at the same path, with a new stamp
    duplicates: list[StoredInput] = field(default_factory=list)  # further frames of the same day, in an older store


class Similarity(IntEnum):
    DIFFERENT = 0
    OVERLAPPING = 1  # the file starts like the stored one, so it may hold all of its rows
    PROBABLY_EQUAL = 2
    EQUAL = 3


class _Candidate(NamedTuple):
    similarity: Similarity
    file_index: int
    record_index: int


def match_frame(manifest: Manifest, record: Json, options: AppendOptions) -> Matches:
    """Match a frame by its day, or without one by the hash of its rows."""

    def is_equal(frame: StoredInput) -> bool:
        return any(frame.input.file.get(key) == record[key] for key in ("content_hash", "stamp"))

    frames = [stored for stored in _list_inputs(manifest) if "size" not in stored.input.file]
    undated_frames = [frame for frame in frames if not frame.batch.day]
    same_day = [frame for frame in frames if options.day and frame.batch.day == options.day]
    same_day = [frame for frame in same_day if not frame.batch.expired_on] or same_day
    equal_frames = list(filter(is_equal, (same_day or undated_frames) if options.day else frames))
    if equal_frames and not (options.replace and len(same_day) > 1):
        return Matches(manifest, {0: equal_frames[-1]})
    if same_day:
        return Matches(manifest, {0: same_day[-1]}, changed={0}, duplicates=same_day[:-1])
    if options.replace and frames and not options.day:
        raise InputError(
            "--replace needs --day to identify the frame to replace, so nothing was changed. Give the day with which "
            "that frame was appended, or omit --replace to add these rows."
        )
    return Matches(manifest, {})


def match_files(manifest: Manifest, input_files: Sequence[InputFile], get_executor: ExecutorFactory) -> Matches:
    records = [stored.input.file for stored in _list_inputs(manifest)]
    new_records = [file.to_json() for file in input_files]
    by_path = _match_paths(records, new_records)
    matched = _select_unchanged(by_path, records, new_records)
    claimed = set(matched.values())
    changed, renamed, touched = set[int](), set[int](), set[int]()

    unclaimed = {index: record for index, record in enumerate(records) if index not in claimed and "size" in record}
    unmatched = {index: file for index, file in enumerate(input_files) if index not in matched}
    candidates = [
        *_match_stored_bytes(unclaimed, unmatched, get_executor),
        *_match_prefixes(unclaimed, unmatched, get_executor),
        *_match_unhashed(unclaimed, unmatched, get_executor),
    ]
    candidates.sort(
        key=lambda pair: (
            -pair.similarity,
            by_path.get(pair.file_index) != pair.record_index,
            -records[pair.record_index]["size"],
        )
    )
    for similarity, index, record_index in candidates:
        if index in matched or record_index in claimed:
            continue
        is_same_path = by_path.get(index) == record_index
        if not is_same_path and _is_still_at_path(records[record_index], get_executor):
            continue  # a copy, which is new data
        matched[index] = record_index
        claimed.add(record_index)
        if similarity is Similarity.EQUAL:
            (touched if is_same_path else renamed).add(index)
            records[record_index] = _move_record(records[record_index], new_records[index])
        else:
            changed.add(index)

    for index, record_index in by_path.items():
        if record_index in claimed:
            continue
        if index in matched:  # a renamed file has taken this record's path
            records[record_index] = records[record_index] | {"path_reused": True}
        else:
            matched[index] = record_index
            changed.add(index)

    manifest = _replace_records(manifest, records)
    stored = _list_inputs(manifest)
    return Matches(manifest, {index: stored[matched[index]] for index in matched}, changed, renamed, touched)


def add_missing_hashes(executor: Executor, manifest: Manifest, input_files: Sequence[InputFile]) -> Manifest:
    """Return `manifest` with hashes for each unchanged file among `input_files` whose record has none."""
    stored = _list_inputs(manifest)
    records = [batch_input.file for _, batch_input in stored]
    new_records = [file.to_json() for file in input_files]
    unhashed = {
        record_index: input_files[index]
        for index, record_index in _select_unchanged(_match_paths(records, new_records), records, new_records).items()
        if "sample_hash" not in records[record_index]
    }
    edited_names = set()
    for record_index, hashed in zip(unhashed, build_file_records(executor, list(unhashed.values())), strict=True):
        batch = stored[record_index].batch
        if "sample_hash" in hashed and batch.data:
            edited_names.add(batch.name)
        keys = (*HASH_KEYS, *PREFIX_KEYS) if batch.data else HASH_KEYS  # without data, the file may have had no rows
        records[record_index] = records[record_index] | {key: hashed[key] for key in keys if key in hashed}
    manifest = _replace_records(manifest, records)
    batches = [
        replace(batch, inputs=drop_empty_prefixes(executor, batch.inputs, batch.data))
        if batch.name in edited_names
        else batch
        for batch in manifest.batches
    ]
    return replace(manifest, batches=batches)


def _list_inputs(manifest: Manifest) -> list[StoredInput]:
    return [StoredInput(batch, batch_input) for batch in manifest.history for batch_input in batch.inputs]


def _replace_records(manifest: Manifest, records: Sequence[Json]) -> Manifest:
    """`records` are in the order of `_list_inputs`."""
    remaining = iter(records)
    history = [
        replace(batch, inputs=[replace(batch_input, file=next(remaining)) for batch_input in batch.inputs])
        for batch in manifest.history
    ]
    return manifest.replace_history(history)


def _move_record(record: Json, new_record: Json) -> Json:
    has_same_bytes = record["size"] == new_record["size"] and _get_codec(record) == _get_codec(new_record)
    keys = (*HASH_KEYS, *PREFIX_KEYS) if has_same_bytes else PREFIX_KEYS
    original_path = record.get("original_path", record["path"])
    return new_record | {key: record[key] for key in keys if key in record} | {"original_path": original_path}


def _get_codec(record: Json) -> str | None:
    return COMPRESSIONS.get(os.path.splitext(record["path"].lower())[1])


def _match_paths(records: Sequence[Json], new_records: Sequence[Json]) -> dict[int, int]:
    """Map the index of each given file to that of the latest record of its path, if there is one."""
    index_by_key = {
        key: index
        for index, record in enumerate(records)
        if "size" in record and not record.get("path_reused")
        for key in _iter_path_keys(record, include_bare_path="identity" not in record)
    }
    matched = {}
    for index, record in enumerate(new_records):
        if keys := [key for key in _iter_path_keys(record, include_bare_path=True) if key in index_by_key]:
            matched[index] = index_by_key[keys[0]]
    return matched


def _iter_path_keys(record: Json, include_bare_path: bool) -> Iterator[tuple[object, ...]]:
    yield "identity", get_file_identity(record)
    if filesystem.is_local(record["path"]):  # its directory may have moved behind a symbolic link
        yield "unchanged", record["path"], record["size"], record["stamp"]
    if include_bare_path:
        yield "path", record["path"]


def _select_unchanged(by_path: dict[int, int], records: Sequence[Json], new_records: Sequence[Json]) -> dict[int, int]:
    return {
        index: record_index
        for index, record_index in by_path.items()
        if all(records[record_index][key] == new_records[index][key] for key in ("size", "stamp"))
    }


def _match_stored_bytes(
    records: dict[int, Json], files: dict[int, InputFile], get_executor: ExecutorFactory
) -> Iterator[_Candidate]:
    """Compare files with the records of the same size, without decompressing either."""
    by_sample = defaultdict(list)
    for index, record in records.items():
        by_sample[record["size"], record.get("sample_hash")].append(index)
    sizes = {record["size"] for record in records.values()}
    fully_hashed_sizes = {record["size"] for record in records.values() if "content_hash" in record}
    requests = {
        index: HashRequest(file, file.size in fully_hashed_sizes) for index, file in files.items() if file.size in sizes
    }
    if not requests:
        return
    for index, hashes in zip(requests, compute_file_hashes(get_executor(), list(requests.values())), strict=True):
        file = files[index]
        for sample_hash in dict.fromkeys([hashes.get("sample_hash"), None]):
            for record_index in by_sample[file.size, sample_hash]:
                if similarity := _compare_content(records[record_index], file.to_json() | hashes):
                    yield _Candidate(similarity, index, record_index)


def _match_prefixes(
    records: dict[int, Json], files: dict[int, InputFile], get_executor: ExecutorFactory
) -> Iterator[_Candidate]:
    """Find the files whose decompressed content starts with that of a record.

    The prefix hashes select the pairs to compare, so the cost does not grow with the number of stored files.
    """
    by_prefix = defaultdict(list)
    for index, record in records.items():
        if "prefix_hash" in record:
            by_prefix[record["prefix_size"], record["prefix_hash"]].append(index)
    if not by_prefix or not files:
        return
    executor = get_executor() if len(files) > MAX_DRIVER_PREFIXES else SerialExecutor()
    all_prefixes = compute_prefix_hashes(executor, list(files.values()), sorted({size for size, _ in by_prefix}))

    requests = {}
    for (index, file), prefixes in zip(files.items(), all_prefixes, strict=True):
        for prefix in by_prefix.keys() & prefixes.hashes.items():
            for record_index in by_prefix[prefix]:
                record = records[record_index]
                if _get_codec(record):  # its other hashes are of compressed bytes, so only the prefix can be compared
                    is_equal = record.get("content_size") == prefixes.content_size == record["prefix_size"]
                    yield _Candidate(Similarity.EQUAL if is_equal else Similarity.OVERLAPPING, index, record_index)
                elif file.compression or file.size > record["size"]:
                    requests[index, record_index] = HashRequest(file, "content_hash" in record, record["size"])
    if not requests:
        return
    all_hashes = compute_file_hashes(get_executor(), list(requests.values()))
    for (index, record_index), hashes in sorted(zip(requests, all_hashes, strict=True)):
        if hashes and (similarity := _compare_content(records[record_index], files[index].to_json() | hashes)):
            yield _Candidate(Similarity.OVERLAPPING if hashes["is_longer"] else similarity, index, record_index)


def _match_unhashed(
    records: dict[int, Json], files: dict[int, InputFile], get_executor: ExecutorFactory
) -> Iterator[_Candidate]:
    """Match the records without hashes to files that were compressed or have grown, by size, stamp and name."""
    by_name, by_size = defaultdict(list), defaultdict(list)
    stamps_and_stems = set()
    for index, record in records.items():
        if "sample_hash" in record or not record["size"]:
            continue
        name = record["path"].rpartition("/")[2]
        by_name[os.path.splitext(name)[0] if _get_codec(record) else name].append(index)
        if not _get_codec(record):
            by_size[record["size"]].append(index)
            stamps_and_stems |= {record["stamp"], _get_stem(record)}

    compressed = {}
    for index, file in files.items():
        new_record = file.to_json()
        if file.compression and stamps_and_stems & {file.stamp, _get_stem(new_record)}:
            compressed[index] = file
        for record_index in by_name[_get_stem(new_record)]:
            record = records[record_index]
            is_rotated = record["path"].rpartition("/")[2] != new_record["path"].rpartition("/")[2]
            if is_rotated and (file.compression or _get_codec(record) or file.size > record["size"]):
                yield _Candidate(Similarity.OVERLAPPING, index, record_index)
    if not compressed:
        return
    executor = get_executor()
    content_sizes = executor.gather(executor.map(measure_content_size, compressed.values()))
    for (index, file), content_size in zip(compressed.items(), content_sizes, strict=True):
        for record_index in by_size[content_size]:
            if similarity := _compare_content(records[record_index], file.to_json()):
                yield _Candidate(similarity, index, record_index)


def _compare_content(record: Json, new_record: Json) -> Similarity:
    """Compare contents of equal size. Without full hashes, only the stamp, which a rename keeps, shows equality."""
    shared_keys = [key for key in HASH_KEYS if key in record and key in new_record]
    if any(record[key] != new_record[key] for key in shared_keys):
        return Similarity.DIFFERENT
    if "content_hash" in shared_keys or (record["stamp"] and record["stamp"] == new_record["stamp"]):
        return Similarity.EQUAL
    if "sample_hash" in record or (record["size"] and _get_stem(record) == _get_stem(new_record)):
        return Similarity.PROBABLY_EQUAL
    return Similarity.DIFFERENT


def _get_stem(record: Json) -> str:
    """Return a file's name without rotation suffixes: `sales.csv` for `sales.1.csv` or `sales.csv.1.gz`."""
    return ROTATION_SUFFIX.sub("", record["path"].rpartition("/")[2])


def _is_still_at_path(record: Json, get_executor: ExecutorFactory) -> bool:
    """Return whether the path of `record` still holds the recorded content."""
    path = get_file_identity(record)
    if not filesystem.is_local(path) and path != normalize_protocol(record["path"]):
        return True  # the URL had a query, which is not stored, so it cannot be looked up
    try:
        file = find_input_files([path])[0]
    except MissingInputError:
        return False
    if file.url != path or file.size != record["size"]:
        return False
    if file.stamp == record["stamp"]:
        return True
    if "sample_hash" not in record:
        return False
    [hashes] = compute_file_hashes(get_executor(), [HashRequest(file, "content_hash" in record)])
    return _compare_content(record, file.to_json() | hashes) is not Similarity.DIFFERENT
