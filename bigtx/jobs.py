"""Job files: TOML lists of commands, run in order for one day or a range of days.

Every command skips finished work, so a rerun is safe. A rerun for an earlier day sees no later data, does not stop
between an append and the stages that depend on it, and does not overwrite an output that several days share. A hidden
file beside such an output records its day.
"""

import os
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
from typing import Any

from bigtx.commands.ingest import has_files, is_empty_directory, prepare_append
from bigtx.errors import InputError, redact_urls
from bigtx.execution.progress import logger
from bigtx.options.arguments import (
    STAGE_TYPES,
    CommandArguments,
    IngestArguments,
    JobArguments,
    RunArguments,
    get_paths,
)
from bigtx.options.base import reject_unknown_names
from bigtx.options.output import ClusterOptions, OutputOptions
from bigtx.results.directory import find_previous_result, read_summary
from bigtx.store.manifest import read_latest_manifest
from bigtx.utils import filesystem
from bigtx.utils.serialization import Json

PLACEHOLDER_PATTERN = re.compile(r"\{(?P<name>\w*)(?::(?P<format>[^}]*))?\}")
# Offsets at which a path with a partial date repeats. After 28 years the weekday, day and month are all equal.
REPEAT_OFFSETS = (timedelta(-1), timedelta(1), timedelta(28 * 365 + 7))

type CommandRunner = Callable[[CommandArguments], Json]


def run_job(job: JobArguments, run_command: CommandRunner) -> Json:
    job_file = JobFile(job)
    days = _list_days(job)
    stages_by_day = {day: job_file.build_stages(day) for day in days}  # validates every day before any work starts
    days_without_input = []
    if job.until and not job.dry_run:
        days_without_input = [day for day in days if not _has_input(stages_by_day[day][0])]
    if days_without_input == days:
        raise InputError(f"No day from {days[0]} to {job.until} has the input of the first stage. Check its path.")

    records: list[Json] = []
    for day, stages in stages_by_day.items():
        if day in days_without_input:
            logger.warning("%s has no input, so it is skipped.", day)
        else:
            records += _run_stages(stages, str(day), _find_shared_outputs(job_file, day), run_command, job.dry_run)

    summary: Json = {"kind": "job", "date": str(days[0])}
    if job.until:
        summary |= {"until": job.until, "days_without_input": list(map(str, days_without_input))}
    return summary | {
        "dry_run": job.dry_run,
        "stages": [record for record in records if "later_date" not in record],
        "skipped_stages": [record for record in records if "later_date" in record],
    }


def _list_days(job: JobArguments) -> list[date]:
    first_day = date.fromisoformat(job.date) if job.date else datetime.now(UTC).date()
    last_day = date.fromisoformat(job.until) if job.until else first_day
    return [first_day + timedelta(offset) for offset in range((last_day - first_day).days + 1)]


def _run_stages(
    stages: Sequence[CommandArguments], day: str, shared_outputs: set[str], run_command: CommandRunner, dry_run: bool
) -> Iterator[Json]:
    """Run the stages of one day, and yield the summary's record of each."""
    appended_days: dict[str, str] = {}  # by the path of each store that an earlier stage appended to
    for index, stage in enumerate(stages):
        output = stage.get_output_path()
        if isinstance(stage, RunArguments) and stage.previous:
            stage = replace(stage, previous=find_previous_result(stage.previous, output))
        if isinstance(stage, IngestArguments) and stage.append:
            appended_days[output] = stage.day or day
            if not dry_run:
                _check_append(stage, stages[index + 1 :])
        stage, is_store_empty = _pin_store_to_day(stage, day, appended_days)
        if is_store_empty and not dry_run:
            logger.warning("The store has no transactions on %s, so the remaining stages have nothing to do.", day)
            return

        record: Json = {
            "date": day,
            "command_line": redact_urls(stage.format_command_line()),
            "output": redact_urls(output),
        }
        later_date = _find_later_date(output, day, appended_days) if output in shared_outputs else None
        if later_date:
            logger.warning("%s holds the data of %s, so it is not written for %s.", record["output"], later_date, day)
            record["later_date"] = later_date
        elif not dry_run:
            logger.info("Running %s for %s", stage.command, day)
            record["summary"] = run_command(stage)
            if output in shared_outputs:
                _write_output_date(output, day)
        yield record


# Parsing


class JobFile:
    """The stages of a job file, as templates of the day. Options in `job` take precedence over the file's."""

    def __init__(self, job: JobArguments) -> None:
        self._url = filesystem.make_absolute(job.file)
        self._replace = job.replace
        if not filesystem.is_file(self._url):
            raise InputError(f"No such file: {redact_urls(self._url)}. Check the path.")
        with _prefix_errors(redact_urls(self._url)):
            cluster_table, stage_tables = _parse_tables(filesystem.read_bytes(self._url))
        overrides = (
            ClusterOptions.from_attributes(job).get_non_defaults()
            | OutputOptions.from_attributes(job).get_non_defaults()
        )
        if overrides.keys() & {"scheduler", "workers", "threads", "memory_limit"}:  # these replace the whole cluster
            cluster_table = {key: value for key, value in cluster_table.items() if key == "timeout"}
        self._stage_tables = [cluster_table | table | overrides for table in stage_tables]

    def build_stages(self, day: date) -> list[CommandArguments]:
        stages = []
        for number, table in enumerate(self._stage_tables, start=1):
            with _prefix_errors(f"{redact_urls(self._url)}, stage {number}"):
                stages.append(self._build_stage(dict(table), day))
        if self._replace and not any(map(_is_append, stages)):
            raise InputError(f"{redact_urls(self._url)}: no stage appends to a store, so --replace has nothing to do.")
        return stages

    def _build_stage(self, table: Json, day: date) -> CommandArguments:
        command = str(table.pop("command", ""))
        if not command:
            raise InputError(f"it needs a command: {', '.join(STAGE_TYPES)}.")
        reject_unknown_names([command], list(STAGE_TYPES), "command")
        stage_type = STAGE_TYPES[command]
        reject_unknown_names(table, stage_type.get_parameter_names(), f"key of {command}")
        for key in stage_type.get_positional_names():
            if key not in table:
                raise InputError(f"{command} needs the key {key!r}.")

        for key in stage_type.get_positional_names() + stage_type.get_path_options():
            if key == "inputs" and get_paths(table[key]):
                table[key] = [self._resolve_path(path, day) for path in get_paths(table[key])]
            elif isinstance(table.get(key), str):
                table[key] = self._resolve_path(table[key], day)
            elif key in table:
                raise InputError(f"{key!r} must be a path in quotes.")
        if "day" in table or table.get("append"):
            table["day"] = _expand_placeholders(str(table.get("day", day)), day)
        if table.get("append"):
            for key in OutputOptions.get_fields():  # --overwrite and --force must never replace a growing store
                table.pop(key, None)
            if self._replace:
                table["replace"] = True
        return stage_type(**table)

    def _resolve_path(self, template: str, day: date) -> str:
        """A relative path starts at the job file's directory, so that a scheduler can run the job from anywhere."""
        path = _expand_placeholders(template, day)
        if not ("://" in path or path.startswith("~") or os.path.isabs(path)):
            path = f"{self._url.rpartition('/')[0]}/{path}"
        return filesystem.make_absolute(path)


@contextmanager
def _prefix_errors(location: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{location}: {error.args[0]}") from None  # str(error) would rewrite flags as keywords
    except ValueError as error:  # invalid TOML or UTF-8
        raise InputError(f"{location}: {error}") from None


def _parse_tables(content: bytes) -> tuple[Json, list[Json]]:
    """Return the [cluster] table and the [[stage]] tables."""
    document = tomllib.loads(content.decode("utf-8-sig"))
    reject_unknown_names(document, ["cluster", "stage"], "section")
    cluster_table = document.get("cluster", {})
    stage_tables = document.get("stage", [])
    has_stages = isinstance(stage_tables, list) and len(stage_tables) > 0
    if not has_stages or not all(isinstance(table, dict) for table in [cluster_table, *stage_tables]):
        raise InputError("it needs one [[stage]] table for each command, and may have one [cluster] table.")
    cluster_table = _normalize_keys(cluster_table)
    reject_unknown_names(cluster_table, list(ClusterOptions.get_fields()), "option of [cluster]")
    return cluster_table, list(map(_normalize_keys, stage_tables))


def _normalize_keys(table: Json) -> Json:
    """Convert keys that are spelled as flags, such as min-count or no-header = true, to Python keywords."""
    values = {}
    negations = {}
    for key, value in table.items():
        keyword = key.replace("-", "_")
        if keyword.startswith("no_") and isinstance(value, bool):
            negations[keyword.removeprefix("no_")] = not value
        else:
            values[keyword] = value
    return values | negations


def _expand_placeholders(template: str, day: date) -> str:
    days = {"date": day, "yesterday": day - timedelta(1)}

    def format_day(match: re.Match[str]) -> str:
        reject_unknown_names([match["name"]], list(days), "placeholder")
        return days[match["name"]].strftime(match["format"] or "%Y-%m-%d")

    return PLACEHOLDER_PATTERN.sub(format_day, template)


# Reruns for earlier days


def _is_append(stage: CommandArguments) -> bool:
    return isinstance(stage, IngestArguments) and stage.append


def _get_input_paths(stage: CommandArguments) -> list[str]:
    return [path for name in ("inputs", "path", "result") for path in get_paths(getattr(stage, name, []))]


def _has_input(stage: CommandArguments) -> bool:
    """For an append, an empty directory counts as input, because it records an empty day."""
    return any(has_files(path) or (_is_append(stage) and is_empty_directory(path)) for path in _get_input_paths(stage))


def _has_output(path: str) -> bool:
    return filesystem.is_file(path) or bool(read_summary(path) or read_latest_manifest(path))


def _pin_store_to_day(
    stage: CommandArguments, day: str, appended_days: Mapping[str, str]
) -> tuple[CommandArguments, bool]:
    """If `stage` reads a store that has days, make it read STORE@DAY.

    Also return whether this job appended to that store, and the store has never had a row up to that day.
    """
    name = "inputs" if hasattr(stage, "inputs") else "path"
    path, *other_paths = get_paths(getattr(stage, name))
    if other_paths or filesystem.is_file(path):
        return stage, False
    manifest = read_latest_manifest(path)
    if not manifest or not manifest.days:
        return stage, False
    last_day = appended_days.get(path, day)
    snapshot = manifest.truncate_after(last_day)
    changes: dict[str, Any] = {name: f"{path}@{last_day}"}
    return replace(stage, **changes), path in appended_days and not snapshot.stores and not snapshot.missing_batches


def _check_append(append: IngestArguments, later_stages: Sequence[CommandArguments]) -> None:
    """Raise InputError if a stage that depends on the store could not write the right output after `append`."""
    store = append.get_output_path()
    affected_paths = {store}
    blocked_outputs = []
    for stage in later_stages:
        if affected_paths.intersection(_get_input_paths(stage)):
            output = stage.get_output_path()
            affected_paths.add(output)
            if not OutputOptions.from_attributes(stage).may_overwrite and _has_output(output):
                blocked_outputs.append(output)
    if affected_paths == {store}:
        return
    plan = prepare_append(append, read_latest_manifest(store)).plan
    if plan.precedes_undated_batches:
        raise InputError(
            f"The files of {append.day} are in {redact_urls(store)} without a day, and later ones follow them, so the "
            "store cannot be read as it was then. Nothing was changed. To get days, backfill a new store with --until."
        )
    if plan.changes_data and blocked_outputs:
        raise InputError(
            f"Appending for {append.day} would change {redact_urls(store)}, but {redact_urls(blocked_outputs[0])} "
            "exists already. Nothing was changed. Give `--overwrite` to append and build it again."
        )


def _find_shared_outputs(job_file: JobFile, day: date) -> set[str]:
    """Return the outputs whose content depends on the day while their path does not.

    An intermediate output is excluded if a dated output or an append depends on it, since every day must rebuild it.
    """
    stages = job_file.build_stages(day)
    other_plans = [job_file.build_stages(day + offset) for offset in REPEAT_OFFSETS]
    shared_outputs: set[str] = set()
    required_paths: set[str] = set()
    for index, stage in reversed(list(enumerate(stages))):
        output = stage.get_output_path()
        colliding_plans = [plan for plan in other_plans if plan[index].get_output_path() == output]
        is_shared = any(plan[: index + 1] != stages[: index + 1] for plan in colliding_plans)
        if is_shared and output not in required_paths and not _is_append(stage):
            shared_outputs.add(output)
        if output not in shared_outputs or len(colliding_plans) < len(other_plans):
            required_paths.update(_get_input_paths(stage))
    return shared_outputs


def _find_later_date(output: str, day: str, appended_days: Mapping[str, str]) -> str | None:
    """Return the date after `day` whose data `output` holds, if any.

    An output of version 0.2.0 has no recorded date. It is assumed to be as new as the stores in `appended_days`.
    """
    if not _has_output(output):
        return None
    if recorded_date := _read_output_date(output):
        return recorded_date if recorded_date > day else None
    for store, appended_day in appended_days.items():
        manifest = read_latest_manifest(store)
        if manifest and manifest.days and manifest.days[-1] > appended_day:
            return manifest.days[-1]
    return None


def _get_date_path(output: str) -> str:
    parent, _, name = output.rpartition("/")
    return f"{output}/.bigtx.date" if parent.endswith(":/") else f"{parent}/.{name}.date"  # a bucket has no parent


def _read_output_date(output: str) -> str | None:
    path = _get_date_path(output)
    try:
        return date.fromisoformat(filesystem.read_bytes(path).decode().strip()).isoformat()
    except FileNotFoundError:
        return None
    except ValueError:
        raise InputError(f"{redact_urls(path)} must contain a date such as 2026-03-31. Correct or remove it.") from None


def _write_output_date(output: str, day: str) -> None:
    if _read_output_date(output) != day:
        filesystem.write_bytes(_get_date_path(output), day.encode(), durable=True)
