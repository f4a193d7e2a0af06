"""Find groups in transaction data too large for memory."""

from bigtx.api import (
    assign,
    attractors,
    cleanse,
    clope,
    consolidate,
    demo,
    export,
    forget,
    info,
    ingest,
    itemsets,
    job,
    run,
    sample,
    utility,
)
from bigtx.errors import InputError, RunError
from bigtx.version import VERSION as __version__
lazy from bigtx.estimators import CLOPE, Cleanser, KAttractors, UtilityClustering
lazy from bigtx.loading import Result, load

__all__ = [
    "CLOPE", "Cleanser", "InputError", "KAttractors", "Result", "RunError", "UtilityClustering", "__version__",
    "assign", "attractors", "cleanse", "clope", "consolidate", "demo", "export", "forget", "info", "ingest",
    "itemsets", "job", "load", "run", "sample", "utility",
]  # fmt: skip


def __dir__() -> list[str]:
    return __all__
