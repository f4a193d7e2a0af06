"""The state of one running command, which drivers and methods receive."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from bigtx.execution.checkpoint import WorkDirectory
from bigtx.execution.executor import Executor
from bigtx.execution.progress import logger
from bigtx.options.arguments import CommandArguments, RunFingerprint
from bigtx.options.input import ReadOptions
from bigtx.options.methods import SeedOptions


@dataclass(frozen=True)
class Context:
    arguments: CommandArguments
    fingerprint: RunFingerprint
    executor: Executor
    work_directory: WorkDirectory
    stage_seconds: dict[str, float] = field(default_factory=dict)

    @property
    def seed(self) -> int:
        return SeedOptions.from_attributes(self.arguments).seed

    @property
    def partition_size(self) -> int:
        """The number of input bytes for one task."""
        return ReadOptions.from_attributes(self.arguments).partition_size

    @property
    def scratch_directory(self) -> str:
        """A directory that every worker can access, and that is removed when the command ends."""
        return self.work_directory.path

    @property
    def result_directory(self) -> str:
        """The staging directory of the result, which is published at the output path once it is complete."""
        return f"{self.scratch_directory}/result"

    @contextmanager
    def time_stage(self, name: str) -> Iterator[None]:
        """Add the duration of the block to `stage_seconds[name]`, which becomes the summary's `seconds`."""
        logger.debug("Starting the stage %r", name, extra={"stage": name})
        self.executor.refresh_resources()
        start = time.perf_counter()
        yield
        self.stage_seconds[name] = round(self.stage_seconds.get(name, 0) + time.perf_counter() - start, 3)

    def run_checkpointed[T](self, name: str, result_type: type[T], compute: Callable[[], T]) -> T:
        """Return `compute()`, or the checkpoint of stage `name` that an interrupted, identical run has saved."""
        with self.time_stage(name):
            return self.work_directory.run_checkpointed(name, result_type, compute)
