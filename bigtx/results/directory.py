"""A result's directory: which files are bigtx's, how it is opened, and how it is replaced atomically.

Files that are not in the result's file list are the user's, and are neither read nor removed.

A new result is first staged in a hidden directory within the old one. Removing the old summary then commits the swap:
the files are moved one by one, and the new summary comes last. So a mixed result never has a summary, and if the
process dies halfway, the next one to open the result finishes the swap. Several may do so at once.
"""

import fnmatch
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

import msgspec

from bigtx.errors import DamagedError, InputError, RunError, StorageError, redact_urls
from bigtx.execution.checkpoint import ROOT_WORK_DIRECTORY
from bigtx.execution.progress import logger
from bigtx.options.output import TABLE_NAMES
from bigtx.results.migration import has_implicit_file_list, infer_file_list, upgrade_summary
from bigtx.store.manifest import check_format
from bigtx.utils import filesystem
from bigtx.utils.serialization import Json

SUMMARY = "summary.json"
CLUSTERS = "clusters.parquet"
LEVELS = "levels.parquet"
FILE_LIST = ".bigtx"  # it outlives the summary, so it also marks a result that is being replaced
STAGING_DIRECTORY = re.compile(r"\.bigtx-new-[0-9a-f]{16}")


class FileList(msgspec.Struct):
    written_by_bigtx: list[str]


def read_file_list(directory: str) -> list[str] | None:
    """Return the saved list, or None if it is missing or invalid. Paths that lead out of `directory` are dropped."""
    with suppress(FileNotFoundError, msgspec.MsgspecError):
        file_list = msgspec.json.decode(filesystem.read_bytes(f"{directory}/{FILE_LIST}"), type=FileList)
        return [name for name in file_list.written_by_bigtx if ".." not in re.split(r"[/\\]", name)]
    return None


def list_result_files(directory: str) -> list[str]:
    """Return the relative paths of all files that bigtx wrote, except the summary."""
    return read_file_list(directory) or infer_file_list(directory)


def list_table_urls(directory: str, table: str) -> list[str]:
    """Return the files of a `table` such as "assignments" or "clusters". The list is empty if there is none."""
    names = list_result_files(directory)
    return [f"{directory}/{name}" for name in names if name == f"{table}.parquet" or name.startswith(f"{table}/")]


def is_result_directory(directory: str) -> bool:
    """Return whether `directory` holds a result, finished or not."""
    names = filesystem.list_directory(directory)
    return FILE_LIST in names or any(map(STAGING_DIRECTORY.fullmatch, names)) or bool(read_summary(directory))


def can_write_result(path: str) -> bool:
    """Return whether `path` is a result, an empty directory or absent."""
    if filesystem.is_file(path):
        return False
    return set(filesystem.list_directory(path)) <= {ROOT_WORK_DIRECTORY} or is_result_directory(path)


def read_summary(directory: str) -> Json | None:
    """Return the summary of a finished result, or None. A committed swap is finished first."""
    names = filesystem.list_directory(directory)
    if SUMMARY not in names and not (any(map(STAGING_DIRECTORY.fullmatch, names)) and finish_swap(directory)):
        return None
    try:
        summary = filesystem.read_json(f"{directory}/{SUMMARY}")
    except FileNotFoundError:  # a swap has just begun
        return read_summary(directory) if finish_swap(directory) else None
    except ValueError:
        return None
    if not isinstance(summary, dict) or summary.get("kind") != "result" or "format" not in summary:
        return None
    check_format(summary, directory)
    return upgrade_summary(summary)


def _require_summary(directory: str) -> Json:
    summary = read_summary(directory)
    if summary is None:
        raise InputError(f"{redact_urls(directory)} is not a finished result: it has no {SUMMARY} from bigtx.")
    return summary


def open_result(directory: str) -> Json:
    """Return the summary. Raise an error unless the result is finished and the files of its model are intact."""
    summary = _require_summary(directory)
    model_files = [name for name in list_result_files(directory) if name.startswith("model/") or name == CLUSTERS]
    if damage := filesystem.find_damaged_file(directory, model_files):
        raise make_damaged_error(directory, damage)
    return summary


def find_result_damage(directory: str, summary: Json) -> str | None:
    """Describe the first of a result's files that is missing or truncated, if any is."""
    names = read_file_list(directory)
    if not names:
        names = sorted({f"{_get_default_table(summary)}/part-00000.parquet", *infer_file_list(directory)})
    return filesystem.find_damaged_file(directory, names)


def make_damaged_error(directory: str, damage: str) -> DamagedError:
    return DamagedError(
        f"{redact_urls(directory)} is damaged: {damage}. "
        "Restore it, or run the command that made it again with `--overwrite`."
    )


def resolve_table(directory: str, table: str | None = None) -> tuple[str, list[str]]:
    """Return the name and the URLs of a `table`, which by default is the assignments, or else the itemsets."""
    default_table = _get_default_table(_require_summary(directory))
    table = table or default_table
    if urls := list_table_urls(directory, table):
        return table, urls
    if table == default_table:
        raise make_damaged_error(directory, f"its {table} are missing")
    available_tables = ", ".join(name for name in TABLE_NAMES if list_table_urls(directory, name))
    raise InputError(f"{redact_urls(directory)} has no table {table!r}. It has: {available_tables}.")


def _get_default_table(summary: Json) -> str:
    return "itemsets" if summary["command"] == "itemsets" else "assignments"


def find_previous_result(pattern: str, output_directory: str) -> str | None:
    """Return the last finished result, in name order, that matches `pattern`. A job's first run has none.

    If `output_directory` matches too, only the names before it count.
    """
    candidates = [pattern]
    if glob.has_magic(pattern):
        parent, _, name_pattern = pattern.rpartition("/")
        candidates = [f"{parent}/{name}" for name in fnmatch.filter(filesystem.list_directory(parent), name_pattern)]
        if fnmatch.fnmatch(output_directory, pattern):
            candidates = [candidate for candidate in candidates if candidate < output_directory]
    for candidate in reversed(candidates):
        if read_summary(candidate):
            return candidate
    logger.warning("No previous result at %s, so clusters are numbered afresh.", redact_urls(pattern))
    return None


@contextmanager
def detect_replacement(directories: list[str]) -> Iterator[None]:
    """Raise RunError if one of these results is replaced during the block, which may then have read parts of both."""
    summaries = {directory: read_summary(directory) for directory in directories}
    try:
        yield
    finally:
        for directory, summary in summaries.items():
            if read_summary(directory) != summary:
                raise RunError(f"{redact_urls(directory)} was replaced while it was being read. Run the command again.")


def publish_result(build_directory: str, directory: str, summary: Json, check_claim: Callable[[], None]) -> None:
    """Make `build_directory` the result at `directory`. `check_claim` raises an error if another run has taken over."""
    check_claim()
    finish_swap(directory)
    remove_staging_directories(directory)
    names = sorted({FILE_LIST, *filesystem.list_files(build_directory)})
    filesystem.write_json(f"{build_directory}/{FILE_LIST}", msgspec.to_builtins(FileList(names)))
    is_new = not filesystem.is_directory(directory)
    _check_swap_is_safe(directory, names)

    staging_directory = f"{directory}/.bigtx-new-{filesystem.generate_token()}"
    try:
        filesystem.move_files(build_directory, staging_directory, names)
        filesystem.sync_to_disk(staging_directory)
        check_claim()
        filesystem.write_json(f"{staging_directory}/{SUMMARY}", summary, durable=True)
        _sync_directories(staging_directory, directory, f"{directory}/..")
        check_claim()
    except BaseException:
        with suppress(StorageError):
            _remove_staging_directory(staging_directory)
        if is_new:
            filesystem.remove_if_empty(directory)
        raise
    filesystem.remove_path(f"{directory}/{SUMMARY}")  # the commit
    _swap_files(staging_directory, directory)


def finish_swap(directory: str) -> bool:
    """Finish a swap that has been committed, and return whether there was one."""
    names = filesystem.list_directory(directory)
    if SUMMARY in names:
        return False
    for name in filter(STAGING_DIRECTORY.fullmatch, names):
        if filesystem.is_file(f"{directory}/{name}/{SUMMARY}") and not filesystem.is_file(f"{directory}/{SUMMARY}"):
            logger.info("Putting the new result in place at %s", redact_urls(directory))
            _swap_files(f"{directory}/{name}", directory)
            return True
    return False


def remove_staging_directories(directory: str) -> None:
    """Remove what runs staged and never committed. Only the run that has claimed the result may call this."""
    for name in filter(STAGING_DIRECTORY.fullmatch, filesystem.list_directory(directory)):
        _remove_staging_directory(f"{directory}/{name}")


def _remove_staging_directory(staging_directory: str) -> None:
    filesystem.remove_path(f"{staging_directory}/{SUMMARY}")  # first, since it marks the other files as complete
    filesystem.remove_path(staging_directory)


def _swap_files(staging_directory: str, directory: str) -> None:
    _sync_directories(directory)
    new_names = read_file_list(staging_directory)
    if new_names:  # otherwise the list has been moved already, after the stale files were removed
        _remove_files(directory, sorted(set(list_result_files(directory)) - set(new_names)))
    try:
        staged_names = [name for name in filesystem.list_files(staging_directory) if name != SUMMARY]
        filesystem.move_files(staging_directory, directory, staged_names)
        if filesystem.is_local(directory):
            parents = _list_parent_directories(directory, new_names or list_result_files(directory))
            _sync_directories(*filter(filesystem.is_directory, parents))
        filesystem.move_files(staging_directory, directory, [SUMMARY])
    except FileNotFoundError:
        if not filesystem.is_file(f"{directory}/{SUMMARY}"):  # otherwise another process has finished first
            raise
    _sync_directories(directory)
    _remove_staging_directory(staging_directory)


def _remove_files(directory: str, names: list[str]) -> None:
    """Remove the files, and the subdirectories that this leaves empty."""
    if not names:
        return
    filesystem.remove_files([f"{directory}/{name}" for name in names])
    for name in sorted(_list_siblings(directory, names) & set(names)):  # S3 may silently keep part of a batch
        filesystem.remove_path(f"{directory}/{name}")
    for subdirectory in reversed(_list_parent_directories(directory, names)[1:]):
        filesystem.remove_if_empty(subdirectory)


def _check_swap_is_safe(directory: str, new_names: list[str]) -> None:
    """Raise an error, while the old result is intact, if the swap would overwrite a user's file or could not finish."""
    saved_names = read_file_list(directory)
    old_names = set(saved_names or infer_file_list(directory))
    existing_names = _list_siblings(directory, new_names)
    conflicts = [
        name
        for name in sorted(existing_names.difference(new_names))
        if any(new_name.startswith(f"{name}/") for new_name in new_names)
        and not filesystem.is_directory(f"{directory}/{name}")
    ]
    if saved_names or _can_infer_file_list(directory):  # a result that has lost its list cannot tell its own files
        conflicts += sorted(existing_names.intersection(new_names) - old_names)
    if conflicts:
        raise InputError(
            f"{redact_urls(directory)}/{conflicts[0]} was not written by bigtx, so it is never replaced. "
            "Move it, or choose another path."
        )
    if filesystem.is_local(directory):
        for parent in _list_parent_directories(directory, [*new_names, *old_names]):
            if not os.access(parent, os.W_OK | os.X_OK) and filesystem.is_directory(parent):
                raise StorageError(f"Cannot write in {parent}, so the old result stays. Check the permissions.")


def _can_infer_file_list(directory: str) -> bool:
    with suppress(FileNotFoundError, ValueError):
        return has_implicit_file_list(filesystem.read_json(f"{directory}/{SUMMARY}"))
    return False


def _list_parent_directories(directory: str, names: Iterable[str]) -> list[str]:
    """Return `directory` and each subdirectory on the path of one of `names`, parents first."""
    subdirectories = {name[: slash.start()] for name in names for slash in re.finditer("/", name)}
    return [directory, *(f"{directory}/{name}" for name in sorted(subdirectories))]


def _list_siblings(directory: str, names: list[str]) -> set[str]:
    """Return the relative paths of all entries in the parent directories of `names`."""
    return {
        f"{parent}/{name}".removeprefix(f"{directory}/")
        for parent in _list_parent_directories(directory, names)
        for name in filesystem.list_directory(parent)
    }


def _sync_directories(*directories: str) -> None:
    for directory in directories:
        filesystem.sync_to_disk(directory, recursive=False)
