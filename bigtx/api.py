"""One function for each command. The command line and job files call the same functions.

The implementations are imported lazily, so that `import bigtx` and `bigtx --help` load neither NumPy, Arrow nor Dask.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, cast

from bigtx.errors import reject_surrogates
from bigtx.options.arguments import (
    AssignArguments,
    AttractorsArguments,
    CleanseArguments,
    ClopeArguments,
    CommandArguments,
    ConsolidateArguments,
    DemoArguments,
    ExportArguments,
    ForgetArguments,
    InfoArguments,
    IngestArguments,
    ItemsetsArguments,
    JobArguments,
    RunArguments,
    SampleArguments,
    UtilityArguments,
    document_parameters,
)
from bigtx.options.base import reject_unknown_names
from bigtx.utils.serialization import Json
lazy from bigtx.commands.assign import assign_clusters
lazy from bigtx.commands.demo import run_demo
lazy from bigtx.commands.derived_stores import cleanse_store, sample_store
lazy from bigtx.commands.export import export_file
lazy from bigtx.commands.fit import consolidate_result, fit_clope, fit_command_method, fit_default_method
lazy from bigtx.commands.forget import forget as run_forget
lazy from bigtx.commands.info import read_info
lazy from bigtx.commands.ingest import ingest as run_ingest
lazy from bigtx.jobs import run_job


@dataclass(frozen=True)
class Command:
    arguments_type: type[CommandArguments]
    function: Callable[[Any], Json]  # takes an instance of arguments_type
    description: str
    example: str  # a command line, without the leading "bigtx"


COMMANDS: dict[str, Command] = {}


@reject_surrogates()
def run_command(arguments: CommandArguments) -> Json:
    return COMMANDS[arguments.command].function(arguments)


def _register_command[**Parameters, Arguments: CommandArguments](
    constructor: Callable[Parameters, Arguments], example: str
) -> Callable[[Callable[[Arguments], Json]], Callable[Parameters, Json]]:
    """Add a function of `Arguments` to `COMMANDS`, and replace it by one with the parameters of that class."""
    arguments_type = cast(type[CommandArguments], constructor)

    def register_function(function: Callable[[Arguments], Json]) -> Callable[Parameters, Json]:
        name = arguments_type.command
        COMMANDS[name] = Command(arguments_type, function, (function.__doc__ or "").partition("\n")[0], example)

        @wraps(function)
        def call_function(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Json:
            reject_unknown_names(kwargs, arguments_type.get_parameter_names(), f"option of {name}")
            return run_command(constructor(*args, **kwargs))

        call_function.__doc__ = document_parameters(function.__doc__, arguments_type)
        vars(call_function)["__signature__"] = inspect.signature(constructor).replace(return_annotation=Json)
        return call_function

    return register_function


@_register_command(RunArguments, example="run logs/*.tsv --id AnonID --item Query -o topics")
def run(arguments: RunArguments) -> Json:
    """Run the whole pipeline: find the clusters in the input, describe them, and write a report.

    Returns
    -------
    dict
        The result's summary, with keys such as `clusters` and `held_out_bits`.

    Examples
    --------
    >>> bigtx.run("logs/*.tsv", "topics", id="AnonID", item="Query")["clusters"]
    """
    return fit_default_method(arguments)


@_register_command(DemoArguments, example="demo")
def demo(arguments: DemoArguments) -> Json:
    """Generate a small search log, and run the whole pipeline on it.

    Returns
    -------
    dict
        The summary of that run.

    Examples
    --------
    >>> bigtx.demo("bigtx-demo")
    """
    return run_demo(arguments)


@_register_command(
    IngestArguments, example="ingest sales.csv --id Invoice --item Product --quantity Qty --price Price -o sales"
)
def ingest(arguments: IngestArguments) -> Json:
    """Read files into a store, or append them to one.

    Returns
    -------
    dict
        The store's summary, with `transactions`, `items` and `entries`. An append also says what it `added`. It
        leaves those three None if the store is too large to count at once; `info` counts it.

    Examples
    --------
    >>> bigtx.ingest("sales.csv", "sales", id="Invoice", item="Product", quantity="Qty", price="Price")
    """
    return run_ingest(arguments)


@_register_command(InfoArguments, example="info topics")
def info(arguments: InfoArguments) -> Json:
    """Show what a store or a result holds.

    Returns
    -------
    dict
        Its summary.

    Examples
    --------
    >>> bigtx.info("topics")["transactions"]
    """
    return read_info(arguments)


@_register_command(CleanseArguments, example="cleanse queries --sigmas 3 -o cleansed")
def cleanse(arguments: CleanseArguments) -> Json:
    """Write a store without the rarest and the most frequent items.

    Returns
    -------
    dict
        The new store's summary, with the fit under `cleansing`.

    Examples
    --------
    >>> bigtx.cleanse("queries", "cleansed", sigmas=3)
    """
    return cleanse_store(arguments)


@_register_command(
    ClopeArguments, example="clope mushroom.csv --layout table --no-header --label 1 --repulsion 3.1 -o kinds"
)
def clope(arguments: ClopeArguments) -> Json:
    """Cluster with CLOPE alone.

    Returns
    -------
    dict
        The result's summary, with `clusters`, `repulsion` and `profit`.

    Examples
    --------
    >>> bigtx.clope("mushroom.csv", "kinds", layout="table", header=False, label=1, repulsion=3.1)
    """
    return fit_clope(arguments)


@_register_command(ConsolidateArguments, example="consolidate rough queries --max-clusters 50 -o topics")
def consolidate(arguments: ConsolidateArguments) -> Json:
    """Turn CLOPE's clusters into a readable set.

    Returns
    -------
    dict
        The result's summary, like that of `run`.

    Examples
    --------
    >>> bigtx.consolidate("rough", "queries", "topics", max_clusters=50)
    """
    return consolidate_result(arguments)


@_register_command(SampleArguments, example="sample sales --fraction 0.1 -o tenth")
def sample(arguments: SampleArguments) -> Json:
    """Write a uniform sample as a store that records the size of its source.

    Returns
    -------
    dict
        The new store's summary, with `transactions` and `sampled_from`.

    Examples
    --------
    >>> bigtx.sample("sales", "tenth", fraction=0.1)
    """
    return sample_store(arguments)


@_register_command(
    UtilityArguments, example="utility sales.csv --id Invoice --item Product --quantity Qty --price Price -o groups"
)
def utility(arguments: UtilityArguments) -> Json:
    """Cluster transactions by utility, to find the groups that account for the most value.

    Returns
    -------
    dict
        The result's summary, with `clusters` and `utility_share`.

    Examples
    --------
    >>> bigtx.utility("sales.csv", "groups", id="Invoice", item="Product", quantity="Qty", price="Price")
    """
    return fit_command_method(arguments)


@_register_command(ItemsetsArguments, example="itemsets sales --top 100 --max-length 3 -o best")
def itemsets(arguments: ItemsetsArguments) -> Json:
    """Find frequent itemsets and their rules, or high-utility itemsets, exactly.

    Returns
    -------
    dict
        The result's summary, with the count of `itemsets` and the `top_itemsets`.

    Examples
    --------
    >>> bigtx.itemsets("sales", "best", top=100, max_length=3)["top_itemsets"]
    """
    return fit_command_method(arguments)


@_register_command(AttractorsArguments, example="attractors iris.csv --no-header --label 5 --clusters 3 -o species")
def attractors(arguments: AttractorsArguments) -> Json:
    """Cluster a numeric table with k-Attractors, and flag its outliers.

    Returns
    -------
    dict
        The result's summary, with `clusters` and `outliers`.

    Examples
    --------
    >>> bigtx.attractors("iris.csv", "species", header=False, label=5, clusters=3)
    """
    return fit_command_method(arguments)


@_register_command(AssignArguments, example="assign topics today.tsv -o today")
def assign(arguments: AssignArguments) -> Json:
    """Label new data with a saved model. Without input options, files are read as the model's input was.

    Returns
    -------
    dict
        The new result's summary, with `clusters` and `unassigned`.

    Examples
    --------
    >>> bigtx.assign("topics", "today.tsv", "today")
    """
    return assign_clusters(arguments)


@_register_command(ExportArguments, example="export topics -o topics.csv")
def export(arguments: ExportArguments) -> Json:
    """Write a store, or a table of a result, as one .parquet, .csv or .spmf file.

    Returns
    -------
    dict
        The number of `rows` that were written, and the `output`.

    Examples
    --------
    >>> bigtx.export("topics", "topics.csv")
    >>> bigtx.export("topics", "profiles.csv", table="profiles")
    """
    return export_file(arguments)


@_register_command(ForgetArguments, example="forget queries topics/* --ids requests.txt")
def forget(arguments: ForgetArguments) -> Json:
    """Erase ids or persons from stores and results, with the items that only they held.

    Returns
    -------
    dict
        The number of `ids`, how many were `not_found` anywhere, and what was `removed` from each path.

    Examples
    --------
    >>> bigtx.forget(["queries", "topics/*"], ids="requests.txt")
    """
    return run_forget(arguments)


@_register_command(JobArguments, example="job daily-log.toml --date 2026-03-31")
def job(arguments: JobArguments) -> Json:
    """Run the stages that a TOML file lists, for one day or a range of days.

    Returns
    -------
    dict
        The `date`, and the date, command line and summary of each of the `stages`.

    Examples
    --------
    >>> bigtx.job("daily-log.toml", date="2026-03-31")
    """
    return run_job(arguments, run_command)
