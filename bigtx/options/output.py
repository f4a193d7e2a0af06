"""Options that say where a command runs, and what it writes."""

from bigtx.errors import InputError
from bigtx.options.base import (
    OptionalDate,
    OptionalPath,
    OptionalQuantity,
    Options,
    Quantity,
    make_choice_parser,
    option,
    parse_bool,
    parse_date,
    parse_duration,
    parse_path,
    parse_positive_fraction,
    parse_positive_int,
    parse_size,
    parse_text,
)

TABLE_NAMES = (
    "assignments",
    "clusters",
    "levels",
    "items",
    "profiles",
    "examples",
    "itemsets",
    "rules",
    "large_orders",
    "merges",
    "attractors",
)


class OutputOptions(Options):
    """Output"""

    overwrite: bool = option(False, parse_bool, "replace an output that was made from other inputs or options")
    force: bool = option(False, parse_bool, "build the output again even if it is up to date")

    @property
    def may_overwrite(self) -> bool:
        return self.overwrite or self.force


class ClusterOptions(Options):
    """Execution"""

    scheduler: str | None = option(
        None,
        parse_text,
        "address of a Dask scheduler (default: Dask's own setting, else threads of this process)",
        "ADDRESS",
    )
    workers: int | None = option(
        None, parse_positive_int, "start this many local worker processes (default: none)", "N"
    )
    threads: int | None = option(
        None, parse_positive_int, "threads of each local worker (default: divide the cores evenly)", "N"
    )
    memory_limit: OptionalQuantity = option(
        None,
        parse_size,
        "memory of each local worker, or of the threads (default: divide the machine's evenly)",
        "SIZE",
    )
    timeout: Quantity = option(
        "30s", parse_duration, "how long to wait for a scheduler, or for a usable worker", "TIME"
    )

    def check_combination(self) -> None:
        if self.scheduler and (self.workers or self.threads or self.memory_limit):
            raise InputError(
                "--workers, --threads and --memory-limit size a local cluster, so they do not go with --scheduler. "
                "Set them where you start the workers."
            )


class NameOptions(Options):
    """Names"""

    names: OptionalPath = option(
        None, parse_path, "file of items and the names to show for them (default: none)", "FILE"
    )


class ExportOptions(Options):
    """What to export"""

    table: str | None = option(
        None,
        make_choice_parser(*TABLE_NAMES),
        f"which table of a result: {', '.join(TABLE_NAMES)} (default: its assignments, or else its itemsets)",
        "NAME",
    )


class AppendOptions(Options):
    """Appending"""

    append: bool = option(False, parse_bool, "add to the store; files that it already has are skipped")
    day: OptionalDate = option(None, parse_date, "the day that the new files belong to (default: none)", "DATE")
    replace: bool = option(False, parse_bool, "read a file again if it has changed, replacing its old rows")
    keep_last: int | None = option(
        None,
        parse_positive_int,
        "keep only the last N days that have rows; an append without a day counts as one (default: keep all)",
        "N",
    )

    def check_combination(self) -> None:
        if (self.replace or self.keep_last) and not self.append:
            raise InputError("--replace and --keep-last need `--append`.")


class ForgetOptions(Options):
    """Forgetting"""

    ids: OptionalPath = option(None, parse_path, "file of the ids to erase, one per line (default: none)", "FILE")
    persons: OptionalPath = option(
        None, parse_path, "the same, for values of the --person column (default: none)", "FILE"
    )

    def check_combination(self) -> None:
        if self.ids is None and self.persons is None:
            raise InputError("Name whom to forget with `--ids FILE` or `--persons FILE`, with one on each line.")
        if self.ids is not None and self.persons is not None:
            raise InputError("Give --ids or --persons, not both.")


class SampleOptions(Options):
    """Sampling (give --size or --fraction)"""

    size: int | None = option(None, parse_positive_int, "this many transactions (default: none)", "N")
    fraction: float | None = option(
        None, parse_positive_fraction, "this fraction of the transactions (default: none)", "F"
    )

    def check_combination(self) -> None:
        if (self.size is None) == (self.fraction is None):
            raise InputError("Give either --size or --fraction.")


class JobOptions(Options):
    """Job"""

    date: OptionalDate = option(None, parse_date, "the day that {date} stands for (default: today, in UTC)", "DAY")
    until: OptionalDate = option(
        None, parse_date, "backfill: run for each day from --date to this one (default: one day)", "DAY"
    )
    replace: bool = option(False, parse_bool, "make each append read changed files again")
    dry_run: bool = option(False, parse_bool, "validate the file and show the plan, without running it")

    def check_combination(self) -> None:
        if self.until and not (self.date and self.date <= self.until):
            raise InputError("--until needs a --date to start from, which must not be later.")
