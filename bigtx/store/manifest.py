"""The manifest log. A store is immutable data directories, and numbered manifests that list them.

The manifest with the highest number is the store's state. Creating the next one, exclusively, is the commit.
"""

import hashlib
import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Self

import msgspec

from bigtx.errors import DamagedError, InputError, RunError, redact_urls
from bigtx.execution.checkpoint import ROOT_WORK_DIRECTORY, ignore_cleanup_errors
from bigtx.io.schema import InputSchema
from bigtx.store.batch import Batch, get_data_directory, get_directory_name, list_stores
from bigtx.store.erasure_log import ErasureLog
from bigtx.store.migration import upgrade_manifest
from bigtx.store.store import Store
from bigtx.utils import filesystem
from bigtx.utils.serialization import Json
from bigtx.version import FORMAT, VERSION

MANIFEST_NAME = re.compile(r"(?P<number>\d{8})\.json")
DATA_DIRECTORY_NAME = re.compile(r"(?P<start_time>\d+)-[0-9a-f]{16}")
DATED_PATH = re.compile(r"(?P<root>.+?)/?@(?P<day>\d{4}-\d\d-\d\d)")
GRACE_PERIOD_SECONDS = 24 * 3600  # for this long, data that no manifest lists may still have a writer or a reader


@dataclass(frozen=True)
class Manifest:
    root: str
    reading: InputSchema
    summary: Json
    batches: list[Batch] = field(default_factory=list)  # oldest first
    union: Store | None = None  # all transactions, in a store that is not the merge of its batches
    expired: list[Batch] = field(default_factory=list)  # without data; their inputs are not appended again
    missing_batches: list[Batch] = field(
        default_factory=list
    )  # after `as_of`: the expired batches that were live on that day
    retired: dict[str, float] = field(default_factory=dict)  # dropped directories, and the end of their grace period
    number: int = 0
    format: int = FORMAT  # in which the data was written
    erasures: ErasureLog | None = None  # a commit without one keeps that of the previous manifest

    @property
    def stores(self) -> list[Store]:
        """The stores whose merge has all transactions."""
        return [self.union] if self.union else list_stores(self.batches)

    @property
    def data(self) -> Store:
        """The transactions of a store that needs no merge. `merge.open_store` accepts any store."""
        [store] = self.stores
        return store

    @property
    def days(self) -> list[str]:
        return sorted({batch.day for batch in self.batches if batch.day})

    @property
    def history(self) -> list[Batch]:
        return [*self.expired, *self.batches]

    def replace_history(self, history: Sequence[Batch]) -> Self:
        """Return the manifest with an edited copy of each batch of `self.history`."""
        expired_count = len(self.expired)
        return replace(self, expired=list(history[:expired_count]), batches=list(history[expired_count:]))

    def list_directory_names(self) -> set[str]:
        """Return the names of the data directories that the manifest refers to."""
        names = {batch.name for batch in self.batches}
        if self.union:
            names.add(get_directory_name(self.union.directory))
        return names

    def describe_input(self) -> Json:
        """Return the path, and a stamp that changes with the data. Expiry does not change an earlier day's stamp."""
        names = [get_directory_name(store.directory) for store in self.stores] + [
            batch.name for batch in self.missing_batches
        ]
        stamp = names[0] if len(names) == 1 else hashlib.sha256(" ".join(sorted(names)).encode()).hexdigest()[:32]
        return {"path": redact_urls(self.root), "stamp": stamp}

    def truncate_after(self, day: str) -> Self:
        """Return the manifest without the batches of later days."""
        if not self.days:
            raise InputError(f"The batches of {redact_urls(self.root)} have no days, so it cannot be read as of {day}.")
        batches = list(takewhile(lambda batch: (batch.day or "") <= day, self.batches))
        missing = [
            batch for batch in self.expired if batch.name and (batch.day or "") <= day < (batch.expired_on or "")
        ]
        return replace(self, batches=batches, missing_batches=missing)


def open_manifest(path: str) -> Manifest | None:
    """Return the manifest of the store at `path`, for reading. `STORE@2026-03-31` is that store up to that day."""
    if manifest := read_latest_manifest(path):
        return manifest
    dated_path = DATED_PATH.fullmatch(path)
    if dated_path and (manifest := read_latest_manifest(dated_path["root"])):
        return manifest.truncate_after(dated_path["day"])
    return None


def read_latest_manifest(root: str) -> Manifest | None:
    """Return the last commit of the store in the directory `root`, or None if there is none."""
    superseded_number = 0
    while (number := max(list_manifest_numbers(root), default=0)) > superseded_number:
        if manifest := _read_manifest(root, number):
            return manifest
        superseded_number = number  # by a commit since the listing
    if superseded_number:
        raise _create_damaged_error(root, superseded_number)
    return None


def list_manifest_numbers(root: str) -> list[int]:
    matches = map(MANIFEST_NAME.fullmatch, filesystem.list_directory(f"{root}/manifests"))
    return [int(match["number"]) for match in matches if match]


def check_format(document: Json, url: str) -> None:
    if document["format"] > FORMAT:
        raise InputError(
            f"{redact_urls(url)} was written by bigtx {document['version']} in format {document['format']}, and this "
            f"version ({VERSION}) reads formats up to {FORMAT}. Upgrade bigtx."
        )


def _read_manifest(root: str, number: int) -> Manifest | None:
    """Return None if the manifest has been superseded."""
    try:
        document = msgspec.json.decode(filesystem.read_bytes(_get_manifest_url(root, number)))
        check_format(document, root)
        if document.get("superseded"):
            return None
        document = upgrade_manifest(document)
        batches = [_decode_batch(batch, root) for batch in document["batches"]]
        expired = [_decode_batch(batch, root) for batch in document["expired"]]
        union = _decode_store(document["data"], root) if not batches or document.get("is_merged") else None
        erasures = msgspec.convert(document.get("erasures"), ErasureLog | None)
    except msgspec.MsgspecError, KeyError, TypeError:
        raise _create_damaged_error(root, number) from None
    return Manifest(
        root,
        InputSchema.from_json(document),
        document["summary"],
        batches,
        union,
        expired,
        retired=document["retired"],
        number=number,
        format=document["format"],
        erasures=erasures,
    )


def _decode_batch(document: Json, root: str) -> Batch:
    store = None if document["data"] is None else _decode_store(document["data"], root)
    return replace(msgspec.convert(document | {"data": None}, Batch), data=store)


def _decode_store(document: Json, root: str) -> Store:
    store = Store.from_document(document)
    return replace(store, directory=get_data_directory(root, get_directory_name(store.directory)))


def _encode_batch(batch: Batch) -> Json:
    document: Json = msgspec.to_builtins(replace(batch, data=None))
    return document | {"data": _encode_store(batch.data) if batch.data else None}


def _encode_store(store: Store) -> Json:
    """The directory is saved relative to the root, so that a store can be moved."""
    return replace(store, directory=f"data/{get_directory_name(store.directory)}").to_document()


def _get_manifest_url(root: str, number: int) -> str:
    return f"{root}/manifests/{number:08}.json"


def _create_damaged_error(root: str, number: int) -> DamagedError:
    url = redact_urls(_get_manifest_url(root, number))
    return DamagedError(f"{url} is damaged. Restore it, or ingest again with `--overwrite`.")


def find_damaged_data(root: str, stores: Iterable[Store]) -> str | None:
    """Describe the first file of `stores` that is missing or truncated, if there is one."""
    names = [url.removeprefix(f"{root}/") for store in stores for url in store.layout.list_urls()]
    return filesystem.find_damaged_file(root, names)


def is_store_directory(root: str) -> bool:
    """Return whether `root` holds nothing but the files of a store, finished or not."""
    patterns = {"manifests": MANIFEST_NAME, "data": DATA_DIRECTORY_NAME}
    for name in set(filesystem.list_directory(root)) - {ROOT_WORK_DIRECTORY}:
        if name not in patterns or filesystem.is_file(f"{root}/{name}"):
            return False
        if not all(map(patterns[name].search, filesystem.list_directory(f"{root}/{name}"))):
            return False
    return True


def generate_data_directory(root: str) -> str:
    """Return a unique path for new data. Its name has the start time, from which the grace period counts."""
    return get_data_directory(root, f"{int(time.time())}-{filesystem.generate_token()}")


def commit_manifest(manifest: Manifest, previous: Manifest | None, grace: float = GRACE_PERIOD_SECONDS) -> None:
    """Sync the new data to disk, and create the successor of `previous`. Raise RunError if another writer was first.

    The data that `manifest` drops is kept for readers until the next commit, and for at least `grace` seconds.
    """
    root = manifest.root
    previous = previous or Manifest(root, manifest.reading, {})
    number = previous.number + 1
    now = time.time()
    retired = {name: deadline for name, deadline in previous.retired.items() if deadline > now}
    retired |= dict.fromkeys(previous.list_directory_names() - manifest.list_directory_names(), now + grace)
    document = {
        "format": FORMAT,
        "version": VERSION,
        "number": number,
        "token": filesystem.generate_token(),  # so that a retried request recognizes its own file
        "data": _encode_store(manifest.data) if len(manifest.stores) == 1 else None,
        "batches": list(map(_encode_batch, manifest.batches)),
        "expired": list(map(_encode_batch, manifest.expired)),
        "retired": retired,
        "erasures": manifest.erasures or previous.erasures,
        **manifest.reading.to_json(),
        "summary": manifest.summary,
    }
    content = msgspec.json.format(msgspec.json.encode(document), indent=1)

    filesystem.make_directory(f"{root}/manifests")
    for name in manifest.list_directory_names() - previous.list_directory_names():
        filesystem.sync_to_disk(filesystem.make_directory(get_data_directory(root, name)))
    for directory in (filesystem.make_directory(f"{root}/data"), root, f"{root}/.."):
        filesystem.sync_to_disk(directory, recursive=False)
    try:
        filesystem.write_bytes(_get_manifest_url(root, number), content, exclusive=True, durable=True)
    except FileExistsError:
        raise RunError(
            f"Another run changed {redact_urls(root)} first. Nothing was lost; run this one again."
        ) from None
    filesystem.sync_to_disk(f"{root}/manifests", recursive=False)
    if number > 2:
        with ignore_cleanup_errors():
            mark_superseded(root, [number - 2])


def mark_superseded(root: str, numbers: Iterable[int]) -> None:
    """Replace old manifests by tombstones. They are never removed, so a slow writer always finds its number taken."""
    tombstone = {"format": FORMAT, "version": VERSION, "superseded": True}
    for number in numbers:
        filesystem.write_json(_get_manifest_url(root, number), tombstone)


def remove_unreferenced_data(root: str, finished_names: Iterable[str]) -> None:
    """Remove each unlisted data directory that is in `finished_names` or older than the grace period."""
    manifest = read_latest_manifest(root)
    referenced_names = {*manifest.list_directory_names(), *manifest.retired} if manifest else set()
    finished = set(finished_names)
    for name in filesystem.list_directory(f"{root}/data"):
        match = DATA_DIRECTORY_NAME.fullmatch(name)
        if not match or name in referenced_names:
            continue
        if name in finished or int(match["start_time"]) < time.time() - GRACE_PERIOD_SECONDS:
            filesystem.remove_path(get_data_directory(root, name))
    filesystem.remove_if_empty(f"{root}/data")
    filesystem.remove_if_empty(f"{root}/manifests")
