"""The output of a command: a result or a store.

`build_output` is the life cycle that the commands share. It fingerprints the run, skips it if the output is up to
date, and otherwise claims a work directory, connects to the executor, builds the output and commits it.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import override

from bigtx.commands.inputs import Inputs
from bigtx.errors import DamagedError, InputError, RunError, StorageError, redact_urls
from bigtx.execution.checkpoint import WorkDirectory, claim_work_directory, ignore_cleanup_errors
from bigtx.execution.connect import open_executor
from bigtx.execution.context import Context
from bigtx.execution.progress import logger
from bigtx.io.discovery import find_input_files
from bigtx.io.schema import InputSchema
from bigtx.options.arguments import CommandArguments, InputOutputArguments, RunFingerprint
from bigtx.options.input import ReadOptions
from bigtx.options.output import ClusterOptions, OutputOptions
from bigtx.results.directory import (
    can_write_result,
    detect_replacement,
    find_result_damage,
    open_result,
    publish_result,
    read_summary,
)
from bigtx.results.summary import Findings, Summary
from bigtx.store.batch import get_directory_name
from bigtx.store.manifest import (
    Manifest,
    commit_manifest,
    find_damaged_data,
    generate_data_directory,
    is_store_directory,
    list_manifest_numbers,
    read_latest_manifest,
    remove_unreferenced_data,
)
from bigtx.store.store import Totals
from bigtx.utils import filesystem
from bigtx.utils.serialization import Json, to_json
from bigtx.version import FORMAT, VERSION
lazy from bigtx.report.page import write_report

EXECUTION_OPTIONS = {
    *ClusterOptions.get_fields(),
    *OutputOptions.get_fields(),
}  # these never change an output's content
RESULT_ARGUMENTS = ("result", "previous")  # these name existing results that the command reads


@dataclass(frozen=True)
class Output[Content](ABC):
    """The destination of a command. `Content` is what the command builds for `commit`."""

    path: str

    @abstractmethod
    def read_existing_summary(self) -> Json | None:
        """Return the summary of the output at `path`, if any. Raise InputError if `path` holds other data."""

    @abstractmethod
    def find_damage(self, summary: Json) -> str | None:
        """Describe a missing or truncated file of the existing output, if there is one."""

    @abstractmethod
    def commit(self, context: Context, content: Content, /) -> Json:
        """Publish `content` at `path`, and return its summary."""

    def clean_up(self) -> None:  # noqa: B027
        """Remove unreferenced files, whether or not the command succeeded."""

    def find_current_summary(self, fingerprint: RunFingerprint, options: OutputOptions, /) -> Json | None:
        """Return the summary of an intact output with this `fingerprint`, or None if the output must be built.

        Raise InputError if that would replace an output and `options` do not allow it.
        """
        summary = self.read_existing_summary()
        if summary is None or options.force:
            return None
        differences = [key for key, value in to_json(fingerprint).items() if summary.get(key) != value]
        damage = None if differences else self.find_damage(summary)
        if not differences and not damage:
            return summary
        if options.overwrite:
            return None
        if damage:
            raise DamagedError(f"{redact_urls(self.path)} is damaged: {damage}. Give `--overwrite` to build it again.")
        raise InputError(
            f"{redact_urls(self.path)} exists, and differs in its {' and '.join(differences)}. "
            "Give `--overwrite` to replace it, or choose another path."
        )

    def _make_foreign_path_error(self, kind: str) -> InputError:
        return InputError(
            f"{redact_urls(self.path)} exists and is not a bigtx {kind}, so it is never replaced. Choose another path."
        )


class ResultOutput(Output[Summary]):
    """A result, which is staged in `context.result_directory` and then swapped in."""

    @override
    def read_existing_summary(self) -> Json | None:
        if not can_write_result(self.path):
            raise self._make_foreign_path_error("result")
        return read_summary(self.path)

    @override
    def find_damage(self, summary: Json) -> str | None:
        return find_result_damage(self.path, summary)

    @override
    def commit(self, context: Context, summary: Summary) -> Json:
        with context.time_stage("report"):
            write_report(context.result_directory, summary)
        self.find_current_summary(
            context.fingerprint, OutputOptions.from_attributes(context.arguments)
        )  # raises if another run has committed since
        document: Json = to_json(summary)
        publish_result(context.result_directory, self.path, document, context.work_directory.check_claim)
        return document


@dataclass(frozen=True)
class StoreOutput(Output[Manifest]):
    """A store. Its data directories are written in their final location, and the next manifest commits them."""

    previous_manifest: Manifest | None
    new_directories: list[str] = field(default_factory=list)  # removed at the end unless a manifest refers to them
    grace_seconds: float = 0  # the seconds for which readers may still use the data that this commit drops
    is_new: bool = False  # whether `path` did not exist before

    @classmethod
    def from_path(cls, path: str, ignore_damage: bool = False) -> StoreOutput:
        """Read the newest manifest at `path`. With `ignore_damage`, a corrupt one counts as an empty store's."""
        try:
            previous = read_latest_manifest(path)
        except DamagedError:
            if not ignore_damage:
                raise
            previous = Manifest(path, InputSchema(ReadOptions()), {}, number=max(list_manifest_numbers(path)))
        return cls(path, previous, is_new=not previous and not filesystem.is_directory(path))

    @override
    def read_existing_summary(self) -> Json | None:
        if self.previous_manifest:
            return self.previous_manifest.summary
        if filesystem.is_file(self.path) or not is_store_directory(self.path):
            raise self._make_foreign_path_error("store")
        return None

    @override
    def find_damage(self, summary: Json) -> str | None:
        return find_damaged_data(self.path, self.previous_manifest.stores if self.previous_manifest else [])

    def allocate_data_directory(self) -> str:
        """Return the path of a new data directory of the store."""
        self.new_directories.append(generate_data_directory(self.path))
        return self.new_directories[-1]

    @override
    def commit(self, context: Context, manifest: Manifest, /) -> Json:
        with self.keep_data_on_failure():
            commit_manifest(manifest, self.previous_manifest, self.grace_seconds)
        return manifest.summary

    @contextmanager
    def keep_data_on_failure(self) -> Iterator[None]:
        """If the block fails on object storage, keep the new data: the write of its manifest may still succeed."""
        try:
            yield
        except StorageError, KeyboardInterrupt:
            if not filesystem.is_local(self.path):
                self.new_directories.clear()
            raise

    @override
    def clean_up(self) -> None:
        retired_names = self.previous_manifest.retired if self.previous_manifest else {}
        remove_unreferenced_data(self.path, [*map(get_directory_name, self.new_directories), *retired_names])
        if self.is_new:
            filesystem.remove_if_empty(self.path)


def build_output[Content](
    arguments: InputOutputArguments, inputs: Inputs, output: Output[Content], build: Callable[[Context], Content]
) -> Json:
    """Call `build` and commit what it returns, unless `output` is up to date. Return the output's summary."""
    result_paths = [
        filesystem.make_absolute(path) for name in RESULT_ARGUMENTS if (path := getattr(arguments, name, None))
    ]
    fingerprint = _compute_fingerprint(arguments, inputs, result_paths, output.path)
    if summary := output.find_current_summary(fingerprint, arguments):
        logger.info("%s is up to date", redact_urls(output.path))
        with ignore_cleanup_errors():
            WorkDirectory(output.path, _make_checkpoint_key(arguments, fingerprint)).remove_finished_run()
        return summary | {"up_to_date": True}
    try:
        with open_context(arguments, fingerprint, output.path, [*inputs.get_probe_paths(), *result_paths]) as context:
            with detect_replacement(result_paths):
                content = build(context)
            if inputs.manifest:
                _check_no_new_erasures(context, inputs.manifest)
            return output.commit(context, content)
    finally:
        with ignore_cleanup_errors():
            output.clean_up()


@contextmanager
def open_context(
    arguments: CommandArguments, fingerprint: RunFingerprint, output_path: str, input_paths: list[str]
) -> Iterator[Context]:
    """Claim the work directory of `output_path`, and connect to workers that can access it and `input_paths`."""
    with claim_work_directory(output_path, _make_checkpoint_key(arguments, fingerprint)) as work_directory:
        claim_path = f"{work_directory.root}/{work_directory.claim_name}"
        with open_executor(ClusterOptions.from_attributes(arguments), [*input_paths, claim_path]) as executor:
            context = Context(arguments, fingerprint, executor, work_directory)
            filesystem.make_directory(context.result_directory)
            yield context


def _make_checkpoint_key(arguments: CommandArguments, fingerprint: RunFingerprint) -> Json:
    """Runs with equal keys share checkpoints. A run with --force resumes only from another run with --force."""
    return {"fingerprint": to_json(fingerprint), "forced": OutputOptions.from_attributes(arguments).force}


def _compute_fingerprint(
    arguments: InputOutputArguments, inputs: Inputs, result_paths: list[str], output_path: str
) -> RunFingerprint:
    """Collect the options that affect the output, and the versions of all files and results that the command reads."""
    ignored_names = {*EXECUTION_OPTIONS, *RESULT_ARGUMENTS, "partition_size"}
    options = {name: value for name, value in arguments.to_dict().items() if name not in ignored_names}
    stamps = list(inputs.stamps)
    for name in arguments.get_path_options():
        if options.get(name):
            url = filesystem.make_absolute(options[name])
            stamps += [file.to_json() for file in find_input_files([url])]
            options[name] = redact_urls(url)
    for path in result_paths:
        finish_time = open_result(path)["finished"]
        # A result that is its own --previous would otherwise never be up to date.
        if filesystem.resolve_links(path) != filesystem.resolve_links(output_path):
            stamps.append({"path": redact_urls(path), "stamp": finish_time})
    return RunFingerprint(arguments.command, VERSION, stamps, to_json(options))


def _check_no_new_erasures(context: Context, input_manifest: Manifest) -> None:
    """Raise RunError if `forget` has committed to the input store since `input_manifest` was read."""
    manifest = read_latest_manifest(input_manifest.root)
    if manifest and manifest.erasures != input_manifest.erasures:
        context.work_directory.release_claim(keep_checkpoints=False)  # they contain the erased data
        raise RunError(
            f"Ids were forgotten from {redact_urls(manifest.root)} while it was being read. Run the command again."
        )


def build_summary(
    context: Context, kind: str, totals: Totals, findings: Findings, schema: InputSchema, *left_out: Mapping[str, int]
) -> Summary:
    """Return the summary of a command that is about to commit. The counts in `left_out` are added up by cause.

    `schema` must be the one that reading the input returned, which has `read_as` and `first_transaction`.
    """
    return Summary(
        kind=kind,
        format=FORMAT,
        totals=totals,
        findings=findings,
        person_column=schema.inferred.person,
        read_as=schema.description,
        first_transaction=schema.first_transaction,
        left_out=dict(sum(map(Counter, left_out), Counter[str]())),
        seconds=context.stage_seconds,  # not a copy, so that stages that end later are included
        finished=datetime.now(UTC).isoformat(),
        command_line=redact_urls(context.arguments.format_command_line(excluded_options=EXECUTION_OPTIONS)),
        fingerprint=context.fingerprint,
    )
