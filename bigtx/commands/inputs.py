"""The input of a command: files, a store or a frame.

`find_inputs` resolves and validates it before any worker starts. `load_store` and `load_matrix` then read it into the
dataset that a method takes.
"""

import hashlib
from collections import Counter
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from bigtx.errors import InputError, redact_urls
from bigtx.execution.context import Context
from bigtx.execution.executor import Future
from bigtx.io.discovery import find_input_files
from bigtx.io.file import InputFile
from bigtx.io.frames import DaskFrame, Frame, convert_dask_collection, convert_to_frame, is_from_package
from bigtx.io.lookup_tables import read_exclusions, read_names
from bigtx.io.rows import quote_value
from bigtx.io.schema import CellKind, InputSchema
from bigtx.options.arguments import IN_MEMORY, InputOutputArguments, get_paths
from bigtx.options.base import format_flag
from bigtx.options.input import ReadOptions
from bigtx.options.output import NameOptions
from bigtx.results.directory import is_result_directory
from bigtx.store.build import build_temporary_store
from bigtx.store.manifest import Manifest, open_manifest
from bigtx.store.matrix import Matrix, read_matrix
from bigtx.store.merge import open_store
from bigtx.store.rewrite import exclude_items
from bigtx.store.store import Dataset, Store
from bigtx.utils import filesystem
from bigtx.utils.arrays import is_in
from bigtx.utils.parquet import write_parquet
from bigtx.utils.serialization import Json

ROWS_PER_GROUP = 250_000  # of a frame's scratch file, which is split into tasks by row group
MAX_PROBE_PATHS = 20
STORE_READ_OPTIONS = {"partition_size", "exclude", "exclude_from"}  # the only ones that apply to a store


@dataclass(frozen=True)
class Inputs:
    """A resolved input: a list of files, a store's manifest or a frame."""

    schema: InputSchema
    stamps: list[Json]  # each input's path and version, for the run's fingerprint
    files: list[InputFile]
    manifest: Manifest | None = None
    frame: Frame | DaskFrame | None = None

    def get_probe_paths(self) -> list[str]:
        """Return a few paths with which to check that a worker can access the input."""
        if self.manifest:
            return [store.directory for store in self.manifest.stores[:1]]
        step = len(self.files) // MAX_PROBE_PATHS + 1
        return [file.url for file in self.files[::step]]

    def materialize_files(self, context: Context) -> list[InputFile]:
        """Return the input files. A frame is written to Parquet files in the scratch directory first."""
        if self.frame is None:
            return self.files
        directory = filesystem.make_directory(f"{context.scratch_directory}/frame")
        if isinstance(self.frame, Frame):
            write_parquet(f"{directory}/all.parquet", self.frame.table, row_group_size=ROWS_PER_GROUP)
        else:
            urls = [f"{directory}/part-{index:08}.parquet" for index in range(len(self.frame.partitions))]
            self.frame.write(urls, context.executor.client)
        files = find_input_files([directory])
        if len(files) == 1:
            return [replace(files[0], name=f"the {IN_MEMORY}")]
        return [replace(file, name=f"partition {index} of the {IN_MEMORY}") for index, file in enumerate(files)]


@dataclass(frozen=True)
class LoadedInput[D: Dataset]:
    dataset: D
    schema: InputSchema  # including what was inferred from the data
    left_out: dict[str, int]  # counts by cause, for the summary
    item_names: Future[pa.Table] | None = None  # from --names


def find_inputs(
    arguments: InputOutputArguments, cells: CellKind = "items", saved_schema: InputSchema | None = None
) -> Inputs:
    """Resolve `arguments.inputs`. Given the schema of a model or of a store, the input is parsed with that schema."""
    options = ReadOptions.from_attributes(arguments)
    schema = replace(saved_schema.override_options(options) if saved_schema else InputSchema(options), cell_kind=cells)
    if cells == "numbers":
        schema = _set_layout(schema, "table")
    paths = [filesystem.make_absolute(path) for path in get_paths(arguments.inputs)]
    if not paths:
        return _convert_frame(arguments.inputs, schema, has_saved_schema=saved_schema is not None)

    output_path = filesystem.make_absolute(arguments.output)
    manifest = _find_input_store(paths, options)
    all_files = [] if manifest else find_input_files(paths)
    files = [file for file in all_files if not file.url.startswith(f"{output_path}/")]
    if output_path in paths or (manifest and manifest.root == output_path) or (all_files and not files):
        raise InputError(
            f"The output must not be the input, or a directory that contains it: {redact_urls(output_path)}. "
            "Choose another path."
        )
    if manifest:
        summary = manifest.summary
        schema = replace(
            manifest.reading, description=summary.get("read_as"), first_transaction=summary.get("first_transaction")
        )
        return Inputs(schema, [manifest.describe_input()], [], manifest)
    return Inputs(schema, [file.to_json() for file in files], files)


def _set_layout(schema: InputSchema, layout: str) -> InputSchema:
    return replace(schema, options=replace(schema.options, layout=layout))


def _convert_frame(data: object, schema: InputSchema, has_saved_schema: bool) -> Inputs:
    expected_shape = schema.get_expected_shape() if has_saved_schema else None
    frame: Frame | DaskFrame
    if is_from_package(data, "dask"):
        frame = convert_dask_collection(data, schema.cell_kind, expected_shape, schema.options)
        stamp = filesystem.generate_token()  # never up to date, because its sources may have changed
    else:
        frame = convert_to_frame(data, schema.cell_kind, expected_shape, schema.options)
        if not len(frame.table):
            raise InputError("The data is empty.")
        if frame.is_onehot:
            schema = _set_layout(schema, "onehot")
        stamp = _hash_table(frame.table)
    stamps = [{"path": IN_MEMORY, "stamp": stamp}]
    return Inputs(schema.apply_frame_shape(frame.shape, has_saved_schema), stamps, [], frame=frame)


def _hash_table(table: pa.Table) -> str:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return hashlib.sha256(sink.getvalue()).hexdigest()[:32]


def _find_input_store(paths: list[str], options: ReadOptions) -> Manifest | None:
    """Return the manifest of the store that `paths` names, or None if they name input files."""
    directories = [path for path in paths if not filesystem.is_file(path)]
    for directory in directories:
        if is_result_directory(directory):
            raise InputError(f"{redact_urls(directory)} is a result. This command takes input files or a store.")
    manifests = [manifest for manifest in map(open_manifest, directories) if manifest]
    if not manifests:
        return None
    if len(paths) > 1:
        raise InputError("Give either one store or input files. To add files to a store, use ingest with `--append`.")
    if inapplicable_options := sorted(options.get_non_defaults().keys() - STORE_READ_OPTIONS):
        flags = ", ".join(map(format_flag, inapplicable_options))
        raise InputError(f"The input is a store, which has been read already. Leave out: {flags}.")
    return manifests[0]


def load_matrix(context: Context, inputs: Inputs, for_prediction: bool = False) -> LoadedInput[Matrix]:
    """Read a numeric table. With `for_prediction`, the label column may be absent."""
    if inputs.manifest:
        raise InputError("A store holds transactions. This method takes a numeric table: give its files.")
    schema = replace(inputs.schema, is_for_prediction=for_prediction)
    with context.time_stage("read"):
        matrix, left_out, schema = read_matrix(
            context.executor,
            inputs.materialize_files(context),
            schema,
            context.result_directory,
            context.scratch_directory,
        )
    return LoadedInput(matrix, schema, left_out)


def load_store(context: Context, inputs: Inputs, for_prediction: bool = False) -> LoadedInput[Store]:
    """Open the input store, or ingest a temporary one. With `for_prediction`, the label column may be absent."""
    executor = context.executor
    names_path = NameOptions.from_attributes(context.arguments).names
    if not names_path:
        return _open_or_ingest(context, inputs, for_prediction)

    # The names are read first, so that a malformed file is refused before the ingest.
    names_url = filesystem.make_absolute(names_path)
    item_names = executor.submit(read_names, names_url, inputs.schema.options)
    duplicate_count, example_item = executor.submit(_summarize_names, item_names).result()
    loaded = _open_or_ingest(context, inputs, for_prediction)
    store = loaded.dataset
    # One bucket at a time, because the first nearly always has a match.
    if not any(executor.submit(_has_named_item, store, bucket, item_names).result() for bucket in store.buckets):
        raise InputError(
            f"{redact_urls(names_url)} names no item of the data: its items are such as {quote_value(example_item)}. "
            "Its first column must have the items exactly as they are in the data, and its second their names."
        )
    return replace(loaded, left_out=loaded.left_out | {"second_names": duplicate_count}, item_names=item_names)


def _summarize_names(item_names: pa.Table) -> tuple[int, str]:
    """Return the number of names that were dropped because their item already had one, and an example item."""
    return pc.sum(item_names["others"]).as_py(), item_names["item"][-1].as_py()


def _has_named_item(store: Store, bucket: int, item_names: pa.Table) -> bool:
    return bool(is_in(store.read_bucket(bucket, "item")["item"], item_names["item"]).any())


@dataclass(frozen=True)
class _IngestCheckpoint:
    store: Store
    left_out: dict[str, int]
    schema: Json
    first_transaction: str | None


def _open_or_ingest(context: Context, inputs: Inputs, for_prediction: bool) -> LoadedInput[Store]:
    scratch_directory = context.scratch_directory
    if inputs.manifest:
        store, left_out = open_store(context.executor, inputs.manifest, scratch_directory, context.partition_size)
        return _exclude_items(context, LoadedInput(store, inputs.schema, left_out))

    def ingest_files() -> _IngestCheckpoint:
        schema = replace(inputs.schema, is_for_prediction=for_prediction)
        store, left_out, schema = build_temporary_store(
            context.executor, inputs.materialize_files(context), schema, f"{scratch_directory}/store", scratch_directory
        )
        return _IngestCheckpoint(store, left_out, schema.to_json(), schema.first_transaction)

    checkpoint = context.run_checkpointed("ingest", _IngestCheckpoint, ingest_files)
    # Copied and not moved, because a resumed run needs them again.
    rejects_directory = f"{checkpoint.store.directory}/rejects"
    for name in filesystem.list_directory(rejects_directory):
        target_directory = filesystem.make_directory(f"{context.result_directory}/rejects")
        filesystem.write_bytes(f"{target_directory}/{name}", filesystem.read_bytes(f"{rejects_directory}/{name}"))
    schema = replace(InputSchema.from_json(checkpoint.schema), first_transaction=checkpoint.first_transaction)
    return LoadedInput(checkpoint.store, schema, checkpoint.left_out)


def _exclude_items(context: Context, loaded: LoadedInput[Store]) -> LoadedInput[Store]:
    """Apply --exclude and --exclude-from to an input store, by writing a filtered copy to the scratch directory."""
    options = ReadOptions.from_attributes(context.arguments)
    store_options = loaded.schema.options
    excluded_items = read_exclusions(replace(options, lowercase=store_options.lowercase))
    if excluded_items is None:
        return loaded
    directory = f"{context.scratch_directory}/filtered-{filesystem.generate_token()}"
    with context.time_stage("exclude"):
        store = exclude_items(context.executor, loaded.dataset, excluded_items, directory, context.scratch_directory)
    if not store.entry_count:
        raise InputError("--exclude and --exclude-from leave no item of the store.")
    merged_options = replace(
        store_options,
        exclude=(*store_options.exclude, *options.exclude),
        exclude_from=options.exclude_from or store_options.exclude_from,
    )
    left_out = Counter(loaded.left_out) + Counter(entries_excluded=loaded.dataset.entry_count - store.entry_count)
    return LoadedInput(store, replace(loaded.schema, options=merged_options, first_transaction=None), dict(left_out))
