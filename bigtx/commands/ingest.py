"""The `ingest` command: reads files or a frame into a new store, or appends them to one."""

import glob
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple, override

from bigtx.commands.inputs import Inputs, find_inputs
from bigtx.commands.outputs import StoreOutput, build_output
from bigtx.commands.store_summary import summarize_batches
from bigtx.errors import DamagedError, InputError, redact_urls
from bigtx.execution.connect import open_executor
from bigtx.execution.context import Context
from bigtx.io.discovery import MissingInputError, find_input_files
from bigtx.io.file import InputFile
from bigtx.io.fingerprints import compute_frame_hash
from bigtx.io.planning import make_empty_input_error
from bigtx.io.schema import InputSchema
from bigtx.options.arguments import IngestArguments, RunFingerprint, get_paths
from bigtx.options.input import ReadOptions
from bigtx.options.output import ClusterOptions, OutputOptions
from bigtx.store.append import AppendPlan, apply_plan, plan_append
from bigtx.store.batch import BatchWriter, RetentionPeriod, list_stores
from bigtx.store.manifest import GRACE_PERIOD_SECONDS, Manifest, find_damaged_data
from bigtx.store.matching import match_files, match_frame
from bigtx.store.subjects import rehash_conditions
from bigtx.utils import filesystem
from bigtx.utils.serialization import Json


@dataclass(frozen=True)
class AppendOutput(StoreOutput):
    grace_seconds: float = GRACE_PERIOD_SECONDS
    plan: AppendPlan | None = None  # None for a frame, until it has been computed

    @override
    def find_current_summary(self, fingerprint: RunFingerprint, options: OutputOptions) -> Json | None:
        summary = self.read_existing_summary()
        if self.plan is None or self.plan.changes_data or self.plan.updates_records:
            return None
        if not options.force and (damage := find_damaged_data(self.path, list_stores(self.plan.matched_batches))):
            raise DamagedError(
                f"{redact_urls(self.path)} is damaged: {damage}. Append all files of that batch again, with `--force`."
            )
        return summary

    @override
    def commit(self, context: Context, manifest: Manifest) -> Json:
        if manifest is self.previous_manifest:
            return manifest.summary | {"up_to_date": True}
        return super().commit(context, manifest)


class PreparedAppend(NamedTuple):
    inputs: Inputs
    plan: AppendPlan


def ingest(arguments: IngestArguments) -> Json:
    output = StoreOutput.from_path(
        filesystem.make_absolute(arguments.output), arguments.may_overwrite and not arguments.append
    )
    if not arguments.append:
        source = _find_file_inputs(arguments)
        return build_output(arguments, source, output, partial(_build_store, arguments, source, output))
    output = AppendOutput(output.path, output.previous_manifest, is_new=output.is_new)
    if not get_paths(arguments.inputs):
        source, previous = _find_append_inputs(arguments, output.previous_manifest)
        return build_output(arguments, source, output, partial(_append_frame, arguments, source, previous, output))
    source, plan = prepare_append(arguments, output.previous_manifest)
    output = replace(output, plan=plan)
    return build_output(
        arguments, source, output, partial(_append_inputs, plan, source.files, None, source.schema, output)
    )


def prepare_append(arguments: IngestArguments, previous: Manifest | None) -> PreparedAppend:
    """Find the files of an append and plan it, without changing the store."""
    source, previous = _find_append_inputs(arguments, previous)
    with ExitStack() as stack:
        get_executor = cache(
            lambda: stack.enter_context(
                open_executor(ClusterOptions.from_attributes(arguments), source.get_probe_paths())
            )
        )
        matches = match_files(previous, source.files, get_executor)
    return PreparedAppend(source, plan_append(source.stamps, matches, arguments, arguments.force))


def _build_store(arguments: IngestArguments, source: Inputs, output: StoreOutput, context: Context) -> Manifest:
    input_files = source.materialize_files(context)
    frame_record = _build_frame_record(context, source, input_files) if source.frame else None
    writer = _create_writer(context, output)
    batch, reading = writer.read_inputs(
        input_files, frame_record, source.schema, RetentionPeriod.from_day(arguments.day)
    )
    if batch.data is None:
        raise make_empty_input_error(input_files, batch.left_out)
    return Manifest(output.path, reading, summarize_batches(context, [batch], reading), [batch])


def _append_frame(
    arguments: IngestArguments, source: Inputs, previous: Manifest, output: AppendOutput, context: Context
) -> Manifest:
    """The frame is computed once, into scratch files, and the plan depends on their hash."""
    scratch_files = source.materialize_files(context)
    record = _build_frame_record(context, source, scratch_files)
    plan = plan_append([record], match_frame(previous, record, arguments), arguments, arguments.force)
    if replace(output, plan=plan).find_current_summary(context.fingerprint, arguments):
        return previous
    return _append_inputs(plan, scratch_files, record, source.schema, output, context)


def _append_inputs(
    plan: AppendPlan,
    input_files: list[InputFile],
    frame_record: Json | None,
    reading: InputSchema,
    output: StoreOutput,
    context: Context,
) -> Manifest:
    manifest, added, reading = apply_plan(_create_writer(context, output), plan, input_files, frame_record, reading)
    summary = summarize_batches(context, manifest.batches, reading, added)
    return replace(manifest, summary=rehash_conditions(summary, plan.manifest.reading))


def _create_writer(context: Context, output: StoreOutput) -> BatchWriter:
    erasures = output.previous_manifest.erasures if output.previous_manifest else None
    return BatchWriter(
        output.path,
        erasures,
        context.executor,
        context.scratch_directory,
        output.allocate_data_directory,
        context.time_stage,
    )


def _build_frame_record(context: Context, source: Inputs, scratch_files: list[InputFile]) -> Json:
    with context.time_stage("ingest"):
        return source.stamps[0] | compute_frame_hash(context.executor, scratch_files)


def _find_file_inputs(arguments: IngestArguments, earlier_reading: InputSchema | None = None) -> Inputs:
    source = find_inputs(arguments, saved_schema=earlier_reading)
    if source.manifest:
        raise InputError("The input is a store already. ingest takes files.")
    return source


def _find_append_inputs(arguments: IngestArguments, previous: Manifest | None) -> tuple[Inputs, Manifest]:
    """Return the inputs, and `previous` or the manifest of an empty store. With --day, a directory may be empty."""
    if previous and not previous.batches:
        raise InputError(f"{redact_urls(previous.root)} was made from another store. Append to that one instead.")
    options = ReadOptions.from_attributes(arguments)
    earlier_reading = previous.reading if previous else None
    paths = get_paths(arguments.inputs)
    if not paths or not arguments.day:
        source = _find_file_inputs(arguments, earlier_reading)
    elif nonempty_paths := [path for path in paths if not is_empty_directory(filesystem.make_absolute(path))]:
        source = _find_file_inputs(replace(arguments, inputs=nonempty_paths), earlier_reading)
    else:
        source = Inputs(earlier_reading.override_options(options) if earlier_reading else InputSchema(options), [], [])
    if earlier_reading:
        earlier_reading.check_compatible_options(options)
    return source, previous or Manifest(filesystem.make_absolute(arguments.output), source.schema, {})


def is_empty_directory(path: str) -> bool:
    """Return whether `path` is a directory without files, or a pattern without matches in an existing directory."""
    parent, _, name = path.rpartition("/")
    return not has_files(path) and filesystem.is_directory(parent if glob.has_magic(name) else path)


def has_files(path: str) -> bool:
    try:
        return bool(find_input_files([path]))
    except MissingInputError:
        return False
    except InputError:
        return True  # the reader reports any other error
