"""The arguments of each command, the same whether they come from the command line, a job file or Python.

The order of a class's bases is the order of its option groups in --help and in the command line of a summary.
"""

import inspect
import os
import shlex
import textwrap
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Protocol

from bigtx.errors import InputError, format_as_keywords
from bigtx.options.base import Options, StrPath, format_flag
from bigtx.options.input import ReadOptions, TableOptions
from bigtx.options.methods import (
    AttractorOptions,
    CleanseOptions,
    ClopeOptions,
    ConsolidateOptions,
    ItemsetOptions,
    MinCountOptions,
    RunOptions,
    SeedOptions,
    UtilityOptions,
)
from bigtx.options.output import (
    AppendOptions,
    ClusterOptions,
    ExportOptions,
    ForgetOptions,
    JobOptions,
    NameOptions,
    OutputOptions,
    SampleOptions,
)
from bigtx.utils.serialization import Json

IN_MEMORY = "data in memory"  # shown in place of the path of a frame
POSITIONAL_HELP = {
    "inputs": "files, directories, globs or URLs, or a store",
    "result": "the directory of an earlier result",
    "path": "a store or a result",
    "paths": "stores and results; the last part of a path may be a pattern",
    "file": "the job file",
    "output": "the output path",
}


class ArrowFrame(Protocol):
    """A pandas, Polars or Arrow frame."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


class DaskFrame(Protocol):
    def to_delayed(self) -> Any: ...


type InputData = StrPath | Sequence[StrPath] | ArrowFrame | DaskFrame


@dataclass(frozen=True)
class RunFingerprint:
    """Everything that determines an output. An output whose summary has an equal fingerprint is up to date."""

    command: str
    version: str
    inputs: list[Json]  # the path of each input, with a stamp that changes when the input does
    options: Json


def get_paths(argument: object) -> list[str]:
    """Return the paths in `argument`, or an empty list if it is data in memory."""
    elements: Sequence[Any] = argument if isinstance(argument, list | tuple) else [argument]
    if all(isinstance(element, str | os.PathLike) for element in elements):
        return [os.fspath(element) for element in elements]
    return []


def document_parameters(docstring: str | None, options_type: type[Options]) -> str:
    """Return `docstring` with a numpydoc Parameters section for `options_type` after its first paragraph."""
    entries = {}
    if issubclass(options_type, CommandArguments):
        entries = {name: POSITIONAL_HELP[name] for name in options_type.get_positional_names()}
    if "inputs" in entries:
        entries["inputs"] += "; or a pandas, Polars, Arrow or Dask frame"
    for name, option_field in options_type.get_fields().items():
        entries[f"{name} : default {option_field.default!r}"] = option_field.metadata["help"]
    parameters = "\n".join(
        f"{name}\n{textwrap.indent(format_as_keywords(text), '    ')}" for name, text in entries.items()
    )
    summary, _, details = inspect.cleandoc(docstring or "").partition("\n\n")
    return f"{summary}\n\nParameters\n----------\n{parameters}\n\n{details}"


def _format_option(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [format_flag(name if value else f"no_{name}")]
    if isinstance(value, tuple):
        return [word for element in value for word in _format_option(name, element)]
    text = "tab" if value == "\t" else str(value)
    if text.startswith("-"):  # argparse would take it for a flag
        return [f"{format_flag(name)}={text}"]
    return [format_flag(name), text]


class CommandArguments(Options):
    """A command's positional arguments and options. Each command has a subclass, which inherits its option groups."""

    command: ClassVar[str]

    @classmethod
    def get_positional_names(cls) -> list[str]:
        return [member.name for member in fields(cls) if not member.kw_only]

    @classmethod
    def get_parameter_names(cls) -> list[str]:
        return [*cls.get_positional_names(), *cls.get_fields()]

    @classmethod
    def get_option_groups(cls) -> list[type[Options]]:
        """Return the inherited option groups, without those that another of them extends."""
        groups: list[type[Options]] = []
        for base in cls.__mro__:  # a subclass always precedes its bases
            is_extended = any(issubclass(group, base) for group in groups)
            if (
                base is not Options
                and issubclass(base, Options)
                and not (issubclass(base, CommandArguments) or is_extended)
            ):
                groups.append(base)
        return groups

    def get_output_path(self) -> str:
        """Return the path whose summary the command returns."""
        return get_paths(getattr(self, self.get_positional_names()[-1]))[0]

    def format_command_line(self, excluded_options: Collection[str] = ()) -> str:
        """Return the equivalent shell command, omitting the options named in `without`."""
        paths = {name: get_paths(getattr(self, name)) or [IN_MEMORY] for name in self.get_positional_names()}
        output_words = ["-o", *paths.pop("output")] if "output" in paths else []
        words = ["bigtx", self.command]
        for argument_paths in paths.values():
            words += argument_paths
        non_defaults = self.get_non_defaults()
        for group in self.get_option_groups():
            for name in group.get_fields():
                if name in non_defaults and name not in excluded_options:
                    words += _format_option(name, non_defaults[name])
        return shlex.join(words + output_words)


class InputOutputArguments(CommandArguments, OutputOptions, ClusterOptions, kw_only=False):
    inputs: InputData
    output: StrPath


class ResultArguments(CommandArguments, kw_only=False):
    result: StrPath


class RunArguments(RunOptions, NameOptions, SeedOptions, ReadOptions, InputOutputArguments):
    command = "run"


class DemoArguments(SeedOptions, OutputOptions, ClusterOptions, CommandArguments, kw_only=False):
    command = "demo"
    output: StrPath = "bigtx-demo"

    def get_output_path(self) -> str:
        return f"{self.output}/result"


class IngestArguments(AppendOptions, ReadOptions, InputOutputArguments):
    command = "ingest"

    def check_combination(self) -> None:
        if self.append and self.overwrite:
            raise InputError("Give --append or --overwrite, not both.")


class InfoArguments(CommandArguments, kw_only=False):
    command = "info"
    path: StrPath


class CleanseArguments(CleanseOptions, ReadOptions, InputOutputArguments):
    command = "cleanse"


class ClopeArguments(ClopeOptions, NameOptions, SeedOptions, ReadOptions, InputOutputArguments):
    command = "clope"


class ConsolidateArguments(
    ConsolidateOptions, MinCountOptions, NameOptions, SeedOptions, ReadOptions, InputOutputArguments, ResultArguments
):
    command = "consolidate"


class SampleArguments(SampleOptions, SeedOptions, ReadOptions, InputOutputArguments):
    command = "sample"


class UtilityArguments(UtilityOptions, NameOptions, SeedOptions, ReadOptions, InputOutputArguments):
    command = "utility"


class ItemsetsArguments(ItemsetOptions, NameOptions, ReadOptions, InputOutputArguments):
    command = "itemsets"

    def check_combination(self) -> None:
        if self.by or (self.time and not self.session_gap):
            flag = "--by" if self.by else "--time"
            raise InputError(f"{flag} describes clusters, and itemsets have none. Leave it out.")


class AttractorsArguments(AttractorOptions, SeedOptions, TableOptions, InputOutputArguments):
    command = "attractors"


class AssignArguments(NameOptions, ReadOptions, InputOutputArguments, ResultArguments):
    command = "assign"


class ForgetArguments(ForgetOptions, ClusterOptions, CommandArguments, kw_only=False):
    command = "forget"
    paths: StrPath | Sequence[StrPath]


class ExportArguments(ExportOptions, OutputOptions, ClusterOptions, CommandArguments, kw_only=False):
    command = "export"
    path: StrPath
    output: StrPath


class JobArguments(JobOptions, OutputOptions, ClusterOptions, CommandArguments, kw_only=False):
    command = "job"
    file: StrPath


STAGE_TYPES: dict[str, type[CommandArguments]] = {  # the commands that a job file may list
    stage_type.command: stage_type
    for stage_type in (
        RunArguments,
        IngestArguments,
        CleanseArguments,
        ClopeArguments,
        ConsolidateArguments,
        SampleArguments,
        UtilityArguments,
        ItemsetsArguments,
        AttractorsArguments,
        AssignArguments,
        ExportArguments,
    )
}
