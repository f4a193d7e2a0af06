"""Expands paths, directories and globs into a list of input files.

fsspec's `glob` and `find` are not used, because they silently skip a directory that they fail to read.
"""

import fnmatch
import glob
import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from email.utils import mktime_tz, parsedate_tz
from itertools import chain
from typing import Any

from bigtx.errors import InputError, redact_urls
from bigtx.io.file import InputFile, get_version_stamp, translate_input_errors
from bigtx.utils.filesystem import generate_token, get_filesystem, is_local
from bigtx.utils.remote_filesystem import get_info, is_object_store
from bigtx.utils.retry import call_with_retries

type Entry = dict[str, Any]  # as fsspec's `info` returns it

MAX_CONCURRENT_LISTINGS = 16
# What Spark and Hadoop write beside their output. A shell's * matches these too, so they are skipped even if named.
JOB_ARTIFACT = re.compile(r"/(_temporary(/|$)|(_SUCCESS|_metadata|_common_metadata|_(started|committed)_\d+)$)")
TABLE_FORMAT_MARKERS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi", ".hoodie_partition_metadata": "Hudi"}
TABLE_EXPORT_COMMANDS = {
    "Delta Lake": "polars.scan_delta(TABLE).sink_parquet('rows.parquet')",
    "Iceberg": "polars.scan_iceberg(TABLE).sink_parquet('rows.parquet')",
    "Hudi": "spark.read.format('hudi').load(TABLE).write.parquet('rows')",
}
MAX_PROBED_TABLES = 8


class MissingInputError(InputError):
    """An input path does not exist, or contains no files."""


def find_input_files(patterns: Sequence[str]) -> list[InputFile]:
    """List each file once, in natural order: part.2 comes before part.10."""
    matches = [file for pattern in patterns for file in _expand_pattern(pattern)]
    if patterns and not matches:
        raise InputError(
            f"{redact_urls(patterns[0])} holds only what an unfinished job left. Let the job finish first."
        )
    files_by_identity: dict[str, InputFile] = {}
    for file in sorted(matches, key=_get_natural_sort_key):
        files_by_identity.setdefault(file.identity, file)
    is_single_named_file = [file.url for file in matches] == list(patterns[:1])
    if not is_single_named_file:
        _reject_lakehouse_tables(files_by_identity.values())
    return list(files_by_identity.values())


def _get_natural_sort_key(file: InputFile) -> tuple[list[str | int], str]:
    parts = re.split(r"([0-9]{1,200})", file.url)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], file.url


def _expand_pattern(url: str) -> list[InputFile]:
    if JOB_ARTIFACT.search(url):
        return []
    filesystem, path = get_filesystem(url)
    filesystem.invalidate_cache()
    walker = _DirectoryWalker(filesystem, url)
    root = path
    matches = []
    with suppress(FileNotFoundError), translate_input_errors(url):
        matches = [call_with_retries("read", url, lambda: get_info(filesystem, path))]
    if url.startswith(("http://", "https://")):
        if matches:
            return [_probe_http_file(filesystem, url, matches[0])]
        with suppress(FileNotFoundError), translate_input_errors(url):
            links = filesystem.glob(path) if "*" in path else []  # from the server's index page
            if links:
                return [file for link in links for file in _expand_pattern(link)]
    elif not matches and glob.has_magic(path):
        root = re.split(r"(?:^|/)[^/]*[*?[]", path)[0]
        matches = walker.match_glob(root or "/", path.removeprefix(root).strip("/").split("/"))
    if not matches:
        raise MissingInputError(f"No such file: {redact_urls(url)}. Check the path.")
    entries = walker.collect_files(matches)
    if not entries:
        raise MissingInputError(f"The directory {redact_urls(url)} holds no files.")
    root_depth = root.count("/") + 1
    return [
        InputFile(
            _restore_url(entry["name"], url, path),
            entry["size"],
            get_version_stamp(entry),
            tuple(entry["name"].split("/")[root_depth:-1]),
        )
        for entry in entries
    ]


def _restore_url(listed_path: str, given_url: str, given_path: str) -> str:
    """Return the URL of `listed_path`, with the protocol, host and account that `given_url` adds to `given_path`."""
    if listed_path == given_path:
        return given_url
    if given_url.endswith(given_path):
        return given_url.removesuffix(given_path) + listed_path
    given_key = given_path.partition("/")[2]  # Azure's path is container/key, and its URL container@account/key
    if "@" in given_url and given_url.endswith(given_key):
        return f"{given_url.removesuffix(given_key).removesuffix('/')}/{listed_path.partition('/')[2]}"
    return f"{given_url.partition('://')[0]}://{listed_path}"


@dataclass(frozen=True)
class _DirectoryWalker:
    filesystem: Any
    url: str
    # Of directories below a repeated slash, which `ls` cannot list because it strips leading and trailing slashes.
    recorded_listings: dict[str, list[Entry]] = field(default_factory=dict)

    def match_glob(self, root: str, segments: list[str]) -> list[Entry]:
        """Return what the path `segments` of a glob match below `root`. No wildcard matches a hidden name."""
        matches: list[Entry] = [{"name": root, "type": "directory"}]
        for index, segment in enumerate(segments):
            directories = list(filter(_is_directory, matches))
            if segment != "**":
                entries = self.list_directories(directories)
                matches = [self._follow_link(entry) for entry in entries if _match_name(_get_name(entry), segment)]
            elif index == len(segments) - 1:
                matches = directories
            else:
                matches = [*directories, *filter(_is_directory, self._walk_directories(directories))]
        return matches

    def collect_files(self, matches: list[Entry]) -> list[Entry]:
        """Return the files among `matches`, and those at any depth below its directories."""
        matches = list(map(self._follow_link, matches))
        descendants = self._walk_directories(list(filter(_is_directory, matches)))
        files = [entry for entry in chain(matches, descendants) if not _is_directory(entry)]
        for entry in files:
            if entry["type"] != "file":
                raise InputError(
                    f"{entry['name']} is a pipe or a device, which workers cannot share. Save it to a file first."
                )
        return files

    def list_directories(self, directories: list[Entry]) -> list[Entry]:
        paths = [directory["name"] for directory in directories]
        if is_local(self.url) or len(paths) < 2:
            return list(chain.from_iterable(map(self.list_directory, paths)))
        with ThreadPoolExecutor(MAX_CONCURRENT_LISTINGS) as pool:
            return list(chain.from_iterable(pool.map(self.list_directory, paths)))

    def list_directory(self, directory: str) -> list[Entry]:
        if directory in self.recorded_listings:
            return self.recorded_listings[directory]
        url = directory if is_local(self.url) else self.url
        with suppress(FileNotFoundError), translate_input_errors(url):
            entries = call_with_retries("read", url, lambda: self.filesystem.ls(directory, detail=True))
            has_repeated_slash = any(_is_directory(entry) and entry["name"] == f"{directory}/" for entry in entries)
            if has_repeated_slash and is_object_store(self.filesystem):
                more_entries = call_with_retries("read", url, lambda: self._list_after_repeated_slashes(directory))
                entries = [*entries, *more_entries]
            entries = [entry | {"name": entry["name"].rstrip("/")} for entry in entries]
            return [entry for entry in entries if entry["name"] != directory.rstrip("/")]
        return []

    def _list_after_repeated_slashes(self, directory: str) -> list[Entry]:
        """Return the entries of `directory//` from a flat listing, and record those of all its subdirectories."""
        listings: dict[str, dict[tuple[str, str], Entry]] = {}
        for key, info in self.filesystem.find(directory, detail=True).items():
            if not key.startswith(f"{directory}//"):
                continue
            parent = directory
            for segment in re.findall(r"/+[^/]+", key.removeprefix(directory)):
                name = parent + segment
                entry = info if name == key else {"name": name, "type": "directory", "size": 0}
                listings.setdefault(parent, {})[name, entry["type"]] = entry
                parent = name
        self.filesystem.invalidate_cache()  # s3fs's `find` caches listings that lack such keys
        entries = list(listings.pop(directory, {}).values())
        self.recorded_listings.update({name: list(listing.values()) for name, listing in listings.items()})
        return entries

    def _walk_directories(self, directories: list[Entry]) -> Iterator[Entry]:
        """Yield all descendants that are not hidden, breadth first."""
        while directories:
            entries = self.list_directories(directories)
            children = [self._follow_link(entry) for entry in entries if not _is_hidden(_get_name(entry))]
            yield from children
            directories = list(filter(_is_directory, children))

    def _follow_link(self, entry: Entry) -> Entry:
        if not entry.get("islink"):
            return entry
        path = entry["name"]
        try:
            with translate_input_errors(path):
                return dict(self.filesystem.info(os.path.realpath(path)), name=path)
        except FileNotFoundError:
            raise InputError(f"{path} is a link to a file that does not exist. Repair or remove it.") from None


def _is_directory(entry: Entry) -> bool:
    return bool(entry["type"] == "directory")


def _get_name(entry: Entry) -> str:
    return str(entry["name"].rpartition("/")[2])


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "_"))  # such as .DS_Store and _SUCCESS


def _match_name(name: str, pattern: str) -> bool:
    if _is_hidden(name) and not _is_hidden(pattern):
        return False
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def _probe_http_file(filesystem: Any, url: str, info: Entry) -> InputFile:
    """Find out whether the server identifies the file's version, and whether it supports range requests."""
    if info["size"] is None:
        raise InputError(
            f"The server does not say how long {redact_urls(url)} is, so a truncated download could not be detected. "
            "Download it first."
        )
    stamp = get_version_stamp(info)
    # Last-Modified has a resolution of one second, so it does not identify a version that has just been written.
    modified = parsedate_tz(info.get("Last-Modified", ""))
    if "ETag" not in info and (not modified or mktime_tz(modified) > time.time() - 2):
        stamp += f" #{generate_token()}"
    file = InputFile(url, info["size"], stamp, supports_ranges=False)
    if file.size < 3 or not info.get("partial", True):
        return file
    with translate_input_errors(url), filesystem.open(url, "rb", size=file.size, cache_type="none") as stream:
        stream.seek(1)
        with suppress(ValueError):  # the server has sent the whole file instead
            return replace(file, supports_ranges=len(stream.read(1)) == 1)
    return file


def _reject_lakehouse_tables(files: Iterable[InputFile]) -> None:
    """Their directories also hold deleted and replaced rows, which only the table's log identifies."""
    directories = {
        file.url.rpartition("/")[0] for file in files if ".parquet" in file.url and not file.url.startswith("http")
    }
    unpartitioned = sorted({re.sub(r"(/[^/]*=[^/]*)+$", "", directory) for directory in directories})
    candidates = []
    for directory in unpartitioned[:: len(unpartitioned) // MAX_PROBED_TABLES + 1]:
        candidates.append(directory)
        # Iceberg keeps its files under `data`, and Delta Lake may keep them under two random characters.
        if match := re.fullmatch(r"(.*[^/])/(data(/.*)?|\w\w)", directory):
            candidates.append(match[1])
    for directory in dict.fromkeys(candidates):
        if table_format := _detect_table_format(directory):
            raise InputError(
                f"{redact_urls(directory)} is a table of {table_format}, whose files also hold old and deleted rows. "
                "Write its current rows to Parquet and give that instead, for example with: "
                f"{TABLE_EXPORT_COMMANDS[table_format]}"
            )


def _detect_table_format(directory: str) -> str | None:
    """A denied permission is ignored, since `directory` may be above the input."""
    filesystem, path = get_filesystem(directory)
    for marker, table_format in TABLE_FORMAT_MARKERS.items():
        with suppress(FileNotFoundError, InputError), translate_input_errors(directory):
            filesystem.info(f"{path}/{marker}")
            return table_format
    with suppress(InputError):
        entries = _DirectoryWalker(filesystem, directory).list_directory(f"{path}/metadata")
        if any(".metadata.json" in entry["name"] for entry in entries):
            return "Iceberg"
    return None
