"""python -m benchmarks --data DIRECTORY --work DIRECTORY [SUITE ...]"""

import argparse
from importlib import import_module
from pathlib import Path

from benchmarks.harness import DEFAULT_COLUMNS, Workspace

SUITES = (
    *("log", "scale", "workers", "quality", "segments", "clope", "startup"),
    *("utility", "attractors", "reading", "stores", "tables", "shapes", "features"),
)


def print_table(suite, workspace):
    """Run the module `suite`, and print each Markdown row as soon as it is measured."""
    columns = getattr(suite, "COLUMNS", DEFAULT_COLUMNS)
    print(f"\n## {suite.__doc__}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)
    for row in suite.run_suite(workspace):
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--data", type=Path, required=True, help="the directory of public data sets")
    parser.add_argument("--work", type=Path, required=True, help="a directory for generated data, which is kept")
    arguments = parser.parse_args()
    workspace = Workspace(arguments.data.resolve(), arguments.work.resolve())
    for name in arguments.suites or SUITES:
        print_table(import_module(f"benchmarks.suites.{name}"), workspace)
