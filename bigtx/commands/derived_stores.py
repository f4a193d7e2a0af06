"""`bigtx cleanse` and `bigtx sample`: write a new store with a subset of the input's items or transactions."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from bigtx.cluster.cleansing import fit_cleansing, write_cleansed_store
from bigtx.commands.inputs import find_inputs, load_store
from bigtx.commands.outputs import StoreOutput, build_output, build_summary
from bigtx.commands.store_summary import StoreFindings
from bigtx.errors import InputError
from bigtx.execution.context import Context
from bigtx.options.arguments import CleanseArguments, SampleArguments
from bigtx.store.manifest import Manifest
from bigtx.store.rewrite import write_sample
from bigtx.store.store import Store
from bigtx.utils import filesystem
from bigtx.utils.serialization import Json, to_json


class _DerivedStore(NamedTuple):
    store: Store
    findings: StoreFindings
    left_out: dict[str, int]


def cleanse_store(arguments: CleanseArguments) -> Json:
    def derive_store(context: Context, source: Store, directory: str) -> _DerivedStore:
        fit = fit_cleansing(context.executor, source, arguments)
        store, empty_count = write_cleansed_store(context.executor, source, fit, directory)
        findings = StoreFindings(cleansing=replace(fit.findings, empty_transactions=empty_count))
        return _DerivedStore(store, findings, fit.left_out)

    return _build_derived_store(arguments, derive_store)


def sample_store(arguments: SampleArguments) -> Json:
    def derive_store(context: Context, source: Store, directory: str) -> _DerivedStore:
        size = arguments.size or max(1, round((arguments.fraction or 0) * source.transaction_count))
        if size > source.transaction_count:
            raise InputError(f"--size is {size:,}, but the input has only {source.transaction_count:,} transactions.")
        store = write_sample(context.executor, source, size, arguments.seed, directory, context.scratch_directory)
        return _DerivedStore(store, StoreFindings(), {})

    return _build_derived_store(arguments, derive_store)


def _build_derived_store(
    arguments: CleanseArguments | SampleArguments, derive_store: Callable[[Context, Store, str], _DerivedStore]
) -> Json:
    """Load the input, call `derive_store` with it and a new data directory of the output, and commit the store."""
    inputs = find_inputs(arguments)
    output = StoreOutput.from_path(filesystem.make_absolute(arguments.output), ignore_damage=arguments.may_overwrite)

    def build_manifest(context: Context) -> Manifest:
        loaded = load_store(context, inputs)
        with context.time_stage(arguments.command):
            store, findings, left_out = derive_store(context, loaded.dataset, output.allocate_data_directory())
        reject_files = filesystem.list_files(context.result_directory)
        filesystem.move_files(context.result_directory, store.directory, reject_files)
        summary = build_summary(
            context, "store", store.get_totals(), findings, loaded.schema, loaded.left_out, left_out
        )
        return Manifest(output.path, loaded.schema, to_json(summary), union=store)

    return build_output(arguments, inputs, output, build_manifest)
