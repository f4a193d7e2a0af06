"""Appends to a store.

`plan_append` selects the new and changed inputs, assigns each to a retention period, and expires the periods beyond
`keep_last`. `apply_plan` then writes the batches. Neither commits.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from bigtx.errors import InputError
from bigtx.io.file import InputFile
from bigtx.io.schema import InputSchema
from bigtx.options.output import AppendOptions
from bigtx.store.batch import Batch, BatchInput, BatchWriter, RetentionPeriod, list_stores
from bigtx.store.manifest import Manifest
from bigtx.store.matching import Matches, StoredInput, add_missing_hashes
from bigtx.store.merge import check_mergeable
from bigtx.store.migration import find_files_to_reread, upgrade_batch
from bigtx.utils.serialization import Json


@dataclass(frozen=True)
class AppendPlan:
    manifest: Manifest  # before the append, with the new paths of renamed files; without batches if the store is new
    options: AppendOptions
    reads: dict[RetentionPeriod, list[int]]  # the indexes of the inputs that each period gains, as one batch
    replaced: dict[str, list[BatchInput]]  # the inputs that each batch loses, by its name
    periods: list[RetentionPeriod]  # oldest first, including a new one and those that expire
    retained_periods: list[RetentionPeriod]  # assuming that each input to be read has rows
    matched_batches: list[Batch]  # those that already have any of the inputs
    updates_records: bool  # whether the manifest must record a file's new path or stamp
    precedes_undated_batches: bool  # whether all inputs are in undated batches, and later batches follow those
    ambiguity_error: InputError | None  # to raise if the new inputs of --day turn out to have no rows

    @property
    def changes_data(self) -> bool:
        """Whether any batch is added, replaced or expired."""
        return bool(self.reads) or any(batch.period not in self.retained_periods for batch in self.manifest.batches)


class AppendResult(NamedTuple):
    manifest: Manifest  # still with the previous summary
    added_batches: list[Batch]
    reading: InputSchema  # of the inputs that were read


def plan_append(records: Sequence[Json], matches: Matches, options: AppendOptions, force: bool = False) -> AppendPlan:
    """Plan an append of the inputs with these `records`. Raise InputError if rows would be lost or counted twice.

    With `force`, each input that is in a live batch is read again, whether or not it has changed.
    """
    manifest, stored = matches.manifest, matches.stored
    if matches.changed and not (options.replace or force):
        index = min(matches.changed)
        raise _create_changed_error(records[index], stored[index])

    live_names = {batch.name for batch in manifest.batches}
    replaced = {index: stored[index] for index in matches.changed}
    if force:
        replaced |= {index: match for index, match in stored.items() if match.batch.name in live_names}
    new_period = RetentionPeriod.from_day(options.day)
    assignments = {index: new_period for index in range(len(records)) if index not in stored}
    for index, match in replaced.items():
        assignments[index] = match.batch.period if match.batch.name in live_names else new_period

    is_new_day = options.day is not None and all(batch.period != new_period for batch in manifest.history)
    adds_empty_day = is_new_day and (not records or bool(matches.renamed))
    live_periods = list(dict.fromkeys(batch.period for batch in manifest.batches))
    while True:
        periods = live_periods
        if adds_empty_day or new_period in assignments.values():
            periods = _insert_period(live_periods, new_period)
        retained = _select_retained(periods, manifest.batches, options.keep_last, assignments.values())
        expiring = [index for index, period in assignments.items() if period not in retained and period != new_period]
        if not expiring:
            break
        assignments |= dict.fromkeys(expiring, new_period)  # their rows are new, so they must not expire unread
    if late_indexes := [index for index, period in assignments.items() if period not in retained]:
        raise InputError(
            f"{records[late_indexes[0]]['path']} belongs to {options.day}, which is older than the {options.keep_last} "
            "days that the store keeps, so nothing was changed. Raise --keep-last, or leave the file out."
        )

    matched_periods = {match.batch.period for match in stored.values()}
    rewritten = [index for index in sorted(matches.changed | matches.touched) if assignments.get(index) != new_period]
    ambiguity_error = None
    if options.day and rewritten and new_period not in matched_periods:
        ambiguity_error = _create_ambiguity_error(records[rewritten[0]], stored[rewritten[0]], options.day)
        if new_period not in assignments.values():
            raise ambiguity_error

    reads: dict[RetentionPeriod, list[int]] = {new_period: []} if adds_empty_day and new_period in retained else {}
    for index in sorted(assignments):
        reads.setdefault(assignments[index], []).append(index)
    replaced_by_batch = defaultdict(list)
    for batch, batch_input in [*replaced.values(), *matches.duplicates]:
        replaced_by_batch[batch.name].append(batch_input)
    is_undated_retry = bool(stored) and not assignments and not any(period.day for period in matched_periods)
    return AppendPlan(
        manifest,
        options,
        reads,
        dict(replaced_by_batch),
        periods,
        retained,
        matched_batches=list({match.batch.name: match.batch for match in stored.values()}.values()),
        updates_records=bool(matches.renamed or matches.touched),
        precedes_undated_batches=is_undated_retry and live_periods[-1] not in matched_periods,
        ambiguity_error=ambiguity_error,
    )


def apply_plan(
    writer: BatchWriter, plan: AppendPlan, input_files: list[InputFile], frame_record: Json | None, reading: InputSchema
) -> AppendResult:
    """Write the batches of `plan`. With `frame_record`, `input_files` are the scratch files of the planned frame."""
    previous = plan.manifest
    reads = {
        period: input_files if frame_record else [input_files[index] for index in indexes]
        for period, indexes in plan.reads.items()
    }
    retained = plan.retained_periods
    expiring = previous.batches
    kept: list[Batch] = []
    added: list[Batch] = []
    # Inputs without rows expire nothing, which only reading them shows. So a second iteration may retain more batches.
    while (pending := _sort_retained(expiring, retained)) or reads:
        expiring = [batch for batch in expiring if batch.period not in retained]
        for batch in pending:
            replaced = plan.replaced.get(batch.name)
            if not replaced:
                kept.append(
                    upgrade_batch(writer.executor, previous, batch, writer.generate_directory, writer.scratch_directory)
                )
            elif other_files := find_files_to_reread(batch, replaced, input_files):
                reads.setdefault(batch.period, []).extend(other_files)
            elif any(batch_input not in replaced for batch_input in batch.inputs):
                kept.append(writer.remove_inputs(batch, replaced, previous.reading.options.session_gap))
        for period, files in reads.items():
            first_id = max((batch.next_id for batch in [*previous.expired, *expiring, *kept, *added]), default=1)
            batch, reading = writer.read_inputs(files, frame_record, reading, period, first_id)
            added.append(batch)
        reads = {}
        retained = _select_retained(plan.periods, [*expiring, *kept, *added], plan.options.keep_last)
    if plan.ambiguity_error and not any(batch.data for batch in added if batch.day == plan.options.day):
        raise plan.ambiguity_error

    all_batches = [*expiring, *kept, *added]
    batches = _sort_retained(all_batches, retained)
    writer.executor.submit(check_mergeable, list_stores(batches)).result()
    last_day = max((period.day for period in retained if period.day), default=None)
    expired = [
        replace(batch, name=batch.name if batch.data else "", data=None, expired_on=last_day)
        for batch in all_batches
        if batch.period not in retained
    ]
    saved_reading = (
        previous.reading.merge_inferred_format(reading) if previous.stores else reading
    )  # the first data decides it
    manifest = Manifest(previous.root, saved_reading, previous.summary, batches, expired=[*previous.expired, *expired])
    if not frame_record:
        manifest = add_missing_hashes(writer.executor, manifest, input_files)
    return AppendResult(manifest, added, reading)


def _insert_period(periods: list[RetentionPeriod], new_period: RetentionPeriod) -> list[RetentionPeriod]:
    """Return `periods` with `new_period`, which precedes any later day and otherwise comes last."""
    if new_period in periods:
        return periods
    for index, period in enumerate(periods):
        if new_period.day and period.day and period.day > new_period.day:
            return [*periods[:index], new_period, *periods[index:]]
    return [*periods, new_period]


def _select_retained(
    periods: list[RetentionPeriod],
    batches: Iterable[Batch],
    keep_last: int | None,
    unread_periods: Iterable[RetentionPeriod] = (),
) -> list[RetentionPeriod]:
    """Return the longest suffix of `periods` in which at most `keep_last` have rows in `batches` or are yet unread."""
    nonempty_periods = {batch.period for batch in batches if batch.data}.union(unread_periods)
    indexes = [index for index, period in enumerate(periods) if period in nonempty_periods]
    if keep_last is None or len(indexes) <= keep_last:
        return periods
    return periods[indexes[-keep_last - 1] + 1 :]


def _sort_retained(batches: Iterable[Batch], retained_periods: list[RetentionPeriod]) -> list[Batch]:
    """Return the batches of `retained_periods`, oldest first."""
    ranks = {period: rank for rank, period in enumerate(retained_periods)}
    return sorted((batch for batch in batches if batch.period in ranks), key=lambda batch: ranks[batch.period])


def _create_changed_error(record: Json, stored: StoredInput) -> InputError:
    if "size" not in record:
        return InputError(
            f"The store already has a frame for {stored.batch.day}, and these rows do not match it. Give `--replace` "
            "to replace it. To add to it, give all rows of that day in one frame."
        )
    stored_record = stored.input.file
    if stored_record["path"] == record["path"] or stored_record.get("identity") == record["identity"]:
        return InputError(
            f"{record['path']} has changed since it was appended. Give `--replace` to read it again in place of its "
            "old rows. If it holds new data, give it a new name."
        )
    if stored_record["size"] == record["size"]:
        difference = "its modification time or ETag differs, and the store has no full hash to confirm that"
    else:
        difference = "it has since grown or been compressed differently"
    remedy = f"restore {stored_record['path']} for this append" if "sample_hash" in stored_record else "rename it"
    return InputError(
        f"{record['path']} appears to be the appended file {stored_record['path']}, but {difference}. Give `--replace` "
        f"to read it in place of those rows. If it is other data, {remedy}."
    )


def _create_ambiguity_error(record: Json, stored: StoredInput, day: str) -> InputError:
    stored_day = f"for {stored.batch.day}" if stored.batch.day else "without a day"
    return InputError(
        f"{record['path']} was appended {stored_day} and has been rewritten since, so `--day {day}` would get no rows. "
        f"Nothing was changed. If it holds the rows of {day}, give each day's file its own name. If it is a "
        "correction, give `--replace` and omit --day."
    )
