"""`bigtx export`: write a store, or a table of a result, as one Parquet, CSV or SPMF file.

One task streams the partitions into a scratch file, which is then published at the output path.
"""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

from bigtx.commands.info import read_intact_result
from bigtx.commands.outputs import open_context
from bigtx.errors import InputError, redact_urls
from bigtx.execution.context import Context
from bigtx.execution.executor import Future
from bigtx.options.arguments import ExportArguments, RunFingerprint
from bigtx.results.catalogue import read_catalogue
from bigtx.results.directory import CLUSTERS, LEVELS, detect_replacement, list_result_files, open_result, resolve_table
from bigtx.results.export import (
    build_spmf_header,
    convert_utilities_to_decimals,
    explode_transactions,
    has_integer_items,
    read_numbered_partition,
    write_csv,
    write_lines,
    write_spmf,
)
from bigtx.results.privacy import filter_descriptions
from bigtx.store.encoding import DecodedPartition, decode_partitions
from bigtx.store.manifest import Manifest, open_manifest
from bigtx.store.merge import open_store
from bigtx.store.store import Store
from bigtx.utils import filesystem
from bigtx.utils.arrays import TEXT, combine_chunks
from bigtx.utils.parquet import open_parquet_writer, read_parquet
from bigtx.utils.serialization import Json
from bigtx.version import VERSION

FORMAT_BY_EXTENSION = {"parquet": "parquet", "pq": "parquet", "csv": "csv", "spmf": "spmf", "txt": "spmf"}


def export_file(arguments: ExportArguments) -> Json:
    source_path = filesystem.make_absolute(arguments.path)
    output_path = filesystem.make_absolute(arguments.output)
    file_format = FORMAT_BY_EXTENSION.get(output_path.rpartition(".")[2].lower())
    if file_format is None:
        raise InputError(f"The output's name must end with .parquet, .csv or .spmf: {redact_urls(output_path)}.")
    manifest = open_manifest(source_path)
    if manifest:
        source_path = manifest.root
        if arguments.table:
            raise InputError("--table is for results. A store has only its transactions.")
    else:
        read_intact_result(source_path)
        table_name, part_urls = resolve_table(source_path, arguments.table)
        if file_format == "spmf" and table_name != "itemsets":
            raise InputError(f"SPMF has no place for {table_name}. Export them as .parquet or .csv.")
    _validate_output_path(output_path, source_path, arguments.may_overwrite)

    with open_context(
        arguments, RunFingerprint(arguments.command, VERSION, [], {}), output_path, [source_path]
    ) as context:
        url = f"{context.scratch_directory}/export"
        with detect_replacement([source_path]):
            if manifest:
                future = _submit_store_export(context, manifest, url, file_format)
            else:
                future = context.executor.submit(_export_table, source_path, table_name, part_urls, url, file_format)
            [row_count] = context.executor.gather([future], "Exporting")
        context.work_directory.check_claim()
        filesystem.publish_file(url, output_path)
    return {"kind": "export", "rows": row_count, "output": redact_urls(output_path)}


def _validate_output_path(output_path: str, source_path: str, may_replace: bool) -> None:
    if filesystem.list_directory(output_path):
        raise InputError(f"{redact_urls(output_path)} is a directory. The output must be a file.")
    if filesystem.is_file(output_path) and not may_replace:
        raise InputError(
            f"{redact_urls(output_path)} exists. Give `--overwrite` to replace it, or choose another path."
        )
    resolved_path = filesystem.resolve_links(output_path)
    relative_path = resolved_path.removeprefix(f"{filesystem.resolve_links(source_path)}/")
    if relative_path != resolved_path and (
        relative_path.startswith("data/") or relative_path in list_result_files(source_path)
    ):
        raise InputError(
            f"{redact_urls(output_path)} would replace a part of {redact_urls(source_path)}. Choose another path."
        )


def _submit_store_export(context: Context, manifest: Manifest, url: str, file_format: str) -> Future[int]:
    executor = context.executor
    store, _ = open_store(executor, manifest, context.scratch_directory)
    if file_format == "spmf" and not all(executor.gather(executor.map(has_integer_items, store.buckets, store=store))):
        return executor.submit(_export_item_codes, store, url)
    return executor.submit(
        _export_transactions, decode_partitions(executor, store, context.scratch_directory), url, file_format
    )


def _export_transactions(partitions: list[DecodedPartition], url: str, file_format: str) -> int:
    tables: Iterator[pa.Table] = (
        convert_utilities_to_decimals(partition.read_table(), partition.scale) for partition in partitions
    )
    if file_format == "csv":
        tables = map(explode_transactions, tables)
    with filesystem.open_output_stream(url) as file:
        return _write_tables(file, tables, file_format)


def _export_item_codes(store: Store, url: str) -> int:
    """Write a store whose items are not integers as SPMF: a header that numbers the items, then the transactions."""
    with filesystem.open_output_stream(url) as file:
        for bucket in store.buckets:
            write_lines(file, build_spmf_header(store, bucket)[0])
        return _write_tables(
            file, (read_numbered_partition(store, partition) for partition in store.partitions), "spmf"
        )


def _export_table(result_path: str, table_name: str, part_urls: list[str], url: str, file_format: str) -> int:
    tables: Iterator[pa.Table] = map(read_parquet, part_urls)
    if file_format == "csv" and table_name == "assignments":
        tables = _add_name_columns(tables, result_path)
    with filesystem.open_output_stream(url) as file:
        return _write_tables(file, tables, file_format)


def _add_name_columns(assignment_tables: Iterable[pa.Table], result_path: str) -> Iterator[pa.Table]:
    """Order the columns for a CRM: the id, each cluster or group number followed by its name, and then the rest."""
    name_tables = {("cluster", "name"): _read_public_names(result_path, CLUSTERS, "cluster")}
    if filesystem.is_file(f"{result_path}/{LEVELS}"):
        groups = _read_public_names(result_path, LEVELS, "group")
        for level in groups["level"].unique().to_pylist():
            name_tables[f"level_{level}", f"level_{level}_name"] = groups.filter(pc.equal(groups["level"], level))
    for table in assignment_tables:
        columns = {"id": table["id"]}
        for (number_column, name_column), names in name_tables.items():
            columns[number_column] = table[number_column]
            columns[name_column] = names["name"].take(pc.index_in(table[number_column], names["number"]))
        yield pa.table(columns | dict(zip(table.column_names, table.columns, strict=True)))


def _read_public_names(result_path: str, file_name: str, number_column: str) -> pa.Table:
    """Read the `number`, any `level`, and the `name` that the report shows, such as "Cluster 7" if it is suppressed."""
    table = read_parquet(f"{result_path}/{file_name}")
    if not open_result(result_path).get("columns"):  # the cluster names of a numeric table contain no items
        table = filter_descriptions(result_path, table, combine_chunks(read_catalogue(result_path)["item"]))
    rows = zip(table[number_column].to_pylist(), table["name"].to_pylist(), strict=True)
    names = [name or f"{number_column.capitalize()} {number}" for number, name in rows]
    columns = {"number": table[number_column], "name": pa.array(names, TEXT)}
    if "level" in table.column_names:
        columns["level"] = table["level"]
    return pa.table(columns)


def _write_tables(file: IO[bytes], tables: Iterator[pa.Table], file_format: str) -> int:
    """Write `tables` to `file` one at a time, and return the number of rows."""
    if file_format != "parquet":
        write_table = write_csv if file_format == "csv" else write_spmf
        return sum(write_table(file, table, index == 0) for index, table in enumerate(tables))
    first_table = next(tables)
    row_count = 0
    with open_parquet_writer(file, first_table.schema) as writer:
        for table in chain([first_table], tables):
            writer.write_table(table)
            row_count += len(table)
    return row_count
