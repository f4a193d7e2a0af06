"""The work directory beside an output. It holds checkpoints for resuming, and decides which of two runs may commit.

    .OUTPUT.work/claim-00000001             names the run that may commit
    .OUTPUT.work/run-FINGERPRINT-TOKEN/     that run's scratch files, and a STAGE.stage file for each checkpoint

There is no lock that a killed run could leave behind. Each run creates the next numbered claim, the newest claim wins,
and a run checks that it still has it before it changes the output.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from bigtx.errors import RunError, StorageError, TooLittleMemoryError, redact_urls
from bigtx.execution.progress import logger
from bigtx.utils import filesystem
from bigtx.utils.serialization import from_json, to_json

ROOT_WORK_DIRECTORY = ".bigtx.work"  # an output at the root of a bucket has no parent, so this lies within it
CLAIM_NAME = re.compile(r"claim-(\d{8})")
RUN_NAME = re.compile(r"run-[0-9a-f]+-[0-9a-f]+")
OWN_ENTRY_NAME = re.compile(rf"\.?{CLAIM_NAME.pattern}(\.[0-9a-f]{{16}})?|{RUN_NAME.pattern}")
CHECKPOINT_SUFFIX = ".stage"
RESUMABLE_ERRORS = (KeyboardInterrupt, RunError, TooLittleMemoryError, MemoryError)  # finished stages stay valid


@dataclass(frozen=True)
class _Checkpoint:
    """A finished stage. Scratch files are not synced, so their sizes must show that no power failure has cut one."""

    token: str
    parent_token: str  # of the preceding stage, which may order the rows differently if it runs again
    result: Any
    file_sizes: dict[str, int]  # of the files that `result` refers to, by their paths within the run's directory


class WorkDirectory:
    """One run's view of the work directory of `output`. Runs with an equal `fingerprint` share their checkpoints."""

    def __init__(self, output: str, fingerprint: dict[str, Any]) -> None:
        parent, _, name = output.rpartition("/")
        digest = hashlib.sha256(json.dumps(fingerprint, sort_keys=True).encode()).hexdigest()[:16]
        self.output = output
        self.root = f"{output}/{ROOT_WORK_DIRECTORY}" if parent.endswith(":/") else f"{parent}/.{name}.work"
        self._run_prefix = f"run-{digest}"
        self._run_name = f"{self._run_prefix}-{filesystem.generate_token()}"
        self.path = f"{self.root}/{self._run_name}"
        self.claim_name = ""
        self._last_checkpoint_token = ""
        self._earlier_entries: list[str] = []

    def acquire_claim(self) -> None:
        """Supersede any other run, and remove the files of those with another fingerprint."""
        filesystem.make_directory(self.root)
        self._earlier_entries = self._list_entries()
        claim_numbers = [int(match[1]) for match in map(CLAIM_NAME.fullmatch, self._earlier_entries) if match]
        self.claim_name = f"claim-{max(claim_numbers, default=0) + 1:08}"
        try:
            filesystem.write_bytes(f"{self.root}/{self.claim_name}", self._run_name.encode(), exclusive=True)
        except FileExistsError, FileNotFoundError:
            raise self._make_superseded_error() from None
        filesystem.make_directory(self.path)
        for name in filter(RUN_NAME.fullmatch, self._earlier_entries):
            if not self._has_same_fingerprint(name):
                filesystem.remove_path(f"{self.root}/{name}")

    def is_claimed(self) -> bool:
        claim_names = list(filter(CLAIM_NAME.fullmatch, self._list_entries()))
        if claim_names[-1:] == [self.claim_name]:
            with suppress(FileNotFoundError):
                return filesystem.read_bytes(f"{self.root}/{self.claim_name}").decode() == self._run_name
        return False

    def check_claim(self) -> None:
        """Raise RunError if a newer run has superseded this one."""
        if not self.is_claimed():
            raise self._make_superseded_error()

    def run_checkpointed[T](self, stage: str, result_type: type[T], compute: Callable[[], T]) -> T:
        """Return the result of `compute`, or the checkpoint that an interrupted run with this fingerprint saved."""
        for run_name in filter(self._has_same_fingerprint, self._earlier_entries):
            checkpoint = _read_checkpoint(f"{self.root}/{run_name}", stage + CHECKPOINT_SUFFIX)
            if checkpoint and checkpoint.parent_token == self._last_checkpoint_token:
                logger.info("Resuming: %s was already done", stage, extra={"resumed_stage": stage})
                self._last_checkpoint_token = checkpoint.token
                return from_json(result_type, checkpoint.result)
        parent_token = self._last_checkpoint_token
        result = compute()
        self.check_claim()
        document = to_json(result)
        file_sizes = _list_referenced_files(self.path, document)
        checkpoint = _Checkpoint(filesystem.generate_token(), parent_token, document, file_sizes)
        filesystem.write_json(f"{self.path}/{stage}{CHECKPOINT_SUFFIX}", to_json(checkpoint))
        self._last_checkpoint_token = checkpoint.token
        return result

    def release_claim(self, keep_checkpoints: bool) -> None:
        """Remove the scratch files. A superseded run leaves them all, because the newer run may use them."""
        if self.is_claimed():
            kept_runs = []
            if keep_checkpoints:
                run_names = [*filter(self._has_same_fingerprint, self._earlier_entries), self._run_name]
                kept_runs = [name for name in run_names if _prune_to_checkpoints(f"{self.root}/{name}")]
            for name in (*self._earlier_entries, self._run_name, self.claim_name):
                if name not in kept_runs:
                    filesystem.remove_path(f"{self.root}/{name}")
            if kept_runs:
                logger.warning(
                    "Finished stages are kept in %s, and the same command resumes there.", redact_urls(self.root)
                )
        elif not any(map(CLAIM_NAME.fullmatch, self._list_entries())):
            filesystem.remove_path(self.path)
        filesystem.remove_if_empty(self.root)

    def remove_finished_run(self) -> None:
        """Remove the files of a run with this fingerprint that was killed just after it committed."""
        entries = self._list_entries()
        if all(map(self._has_same_fingerprint, filter(RUN_NAME.fullmatch, entries))):
            for name in entries:
                filesystem.remove_path(f"{self.root}/{name}")
            filesystem.remove_if_empty(self.root)

    def _list_entries(self) -> list[str]:
        return list(filter(OWN_ENTRY_NAME.fullmatch, filesystem.list_directory(self.root)))

    def _has_same_fingerprint(self, run_name: str) -> bool:
        return run_name.startswith(self._run_prefix)

    def _make_superseded_error(self) -> RunError:
        return RunError(f"Another run is writing {redact_urls(self.output)}, so this one stopped. Nothing was lost.")


@contextmanager
def claim_work_directory(output: str, fingerprint: dict[str, Any]) -> Iterator[WorkDirectory]:
    """Yield the claimed work directory of `output`. Its checkpoints stay after one of `RESUMABLE_ERRORS`."""
    work_directory = WorkDirectory(output, fingerprint)
    keep_checkpoints = False
    try:
        work_directory.acquire_claim()
        try:
            yield work_directory
        except Exception as error:
            with suppress(StorageError):
                work_directory.check_claim()  # a newer run removes this one's files, and then any error may follow
            if isinstance(error, FileNotFoundError):
                message = f"A file went missing during the run: {redact_urls(str(error))}. Try again."
                raise StorageError(message) from error
            raise
    except RESUMABLE_ERRORS:
        keep_checkpoints = True
        raise
    finally:
        with ignore_cleanup_errors():
            work_directory.release_claim(keep_checkpoints)


@contextmanager
def ignore_cleanup_errors() -> Iterator[None]:
    """Log a storage failure in this block as a warning. It must neither undo a success nor hide another error."""
    try:
        yield
    except StorageError as error:
        logger.warning(
            "Some files that are no longer needed stay until the next run. %s", error.format_for_command_line()
        )


def _list_referenced_files(run_directory: str, document: Any) -> dict[str, int]:
    """Return the sizes of the files in `run_directory` that `document` names, itself or through a directory."""
    run_name = run_directory.rpartition("/")[2]
    referenced_names = set(re.findall(rf'{run_name}/([^/"]+)', json.dumps(document)))
    if not referenced_names:
        return {}
    sizes = filesystem.list_file_sizes(run_directory)
    return {path: size for path, size in sizes.items() if path.partition("/")[0] in referenced_names}


def _read_checkpoint(run_directory: str, name: str) -> _Checkpoint | None:
    """Return a checkpoint if it exists and its files are complete."""
    with suppress(FileNotFoundError, msgspec.MsgspecError):
        checkpoint = msgspec.json.decode(filesystem.read_bytes(f"{run_directory}/{name}"), type=_Checkpoint)
        expected_sizes = checkpoint.file_sizes.items()
        if not expected_sizes or expected_sizes <= filesystem.list_file_sizes(run_directory).items():
            return checkpoint
    return None


def _prune_to_checkpoints(run_directory: str) -> bool:
    """Return whether a run has any checkpoint. If it has, remove the files that none of them needs."""
    names = filesystem.list_directory(run_directory)
    needed_names = set()
    for name in names:
        if name.endswith(CHECKPOINT_SUFFIX) and (checkpoint := _read_checkpoint(run_directory, name)):
            needed_names |= {name, *(path.partition("/")[0] for path in checkpoint.file_sizes)}
    if not needed_names:
        return False
    for name in set(names) - needed_names:
        filesystem.remove_path(f"{run_directory}/{name}")
    return True
