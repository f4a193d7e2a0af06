"""`bigtx demo`: generate a synthetic search log from the words in demo_topics.toml, and cluster it with `run`.

Each user has one topic, and each topic belongs to a theme. Each theme has a preferred device. Over the twelve weeks of
the log, a few topics grow and a few decline.
"""

import tomllib
from importlib.resources import files
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

from bigtx.commands.fit import fit_default_method
from bigtx.errors import InputError, redact_urls
from bigtx.execution.progress import logger
from bigtx.options.arguments import DemoArguments, RunArguments
from bigtx.query_log import draw_zipf_ranks
from bigtx.utils import filesystem
from bigtx.utils.arrays import compute_offsets, expand_row_indices
from bigtx.utils.parquet import write_parquet
from bigtx.utils.serialization import Json

USER_COUNT = 12_000
TRUTH_FILE = "truth.parquet"
# A query is from the user's topic, from its theme, from a sibling topic, popular with all, or a variant of the first.
QUERY_SOURCE_PROBABILITIES = (0.52, 0.14, 0.08, 0.14, 0.12)
DEVICE_PROBABILITIES = {"phone": 0.55, "desktop": 0.35, "tablet": 0.1}
THEME_DEVICE_PROBABILITY = 0.45
CLICK_PROBABILITY = 0.55
FIRST_DAY = np.datetime64("2025-09-29", "s")
DAY_COUNT = 84
ACTIVE_DAY_COUNT = 2  # of one user
SECONDS_PER_DAY = 86_400
TREND_EXPONENTS = {"christmas": 4.0, "skiing": 2.0, "camping": 0.5, "barbecue": 0.4}  # above 1, users arrive late


def run_demo(arguments: DemoArguments) -> Json:
    if not filesystem.is_local(str(arguments.output)):
        raise InputError(f"The demo's output must be a local directory, not {redact_urls(str(arguments.output))}.")
    log_directory = Path(arguments.output, "log")
    log_path = log_directory / "queries-000.tsv"
    truth_path = log_directory / TRUTH_FILE
    if not truth_path.exists() or "theme" not in pq.read_schema(truth_path).names:  # 0.1.0's log had no themes
        if set(filesystem.list_directory(str(log_directory))) - {log_path.name, TRUTH_FILE}:
            raise InputError(f"{log_directory} holds other files. Choose another path.")
        logger.info("Making a search log of %s users", f"{USER_COUNT:,}")
        write_demo_log(log_path, USER_COUNT)
    options: Json = arguments.to_dict() | {"id": "AnonID", "item": "Query", "by": "Device", "time": "QueryTime"}
    return fit_default_method(RunArguments(log_path, arguments.get_output_path(), **options))


def write_demo_log(path: Path, user_count: int) -> None:
    """Write the log as TSV to `path`, and each AnonID's topic and theme to `TRUTH_FILE` in the same directory."""
    words = tomllib.loads(files(__package__).joinpath("demo_topics.toml").read_text("utf-8"))
    theme_tables = words["themes"].values()
    theme_queries = np.array([table.pop("shared").split(", ") for table in theme_tables])
    topic_queries = np.array([queries.split(", ") for table in theme_tables for queries in table.values()])
    topic_names = np.array([name for table in theme_tables for name in table])
    theme_names = np.array(list(words["themes"]))
    popular_queries = np.array(words["favourites"].split(", "))
    query_suffixes = np.array(words["endings"].split(", "))
    device_names = np.array(list(DEVICE_PROBABILITIES))
    topics_per_theme = len(topic_names) // len(theme_names)
    rng = np.random.default_rng(0)

    # One element for each user.
    popularity = rng.lognormal(0, 0.45, len(topic_names))
    user_topics = rng.choice(len(topic_names), user_count, p=popularity / popularity.sum())
    user_themes = user_topics // topics_per_theme
    has_theme_device = rng.random(user_count) < THEME_DEVICE_PROBABILITY
    random_devices = rng.choice(len(device_names), user_count, p=list(DEVICE_PROBABILITIES.values()))
    user_devices = np.where(has_theme_device, user_themes % len(device_names), random_devices)
    exponents = [TREND_EXPONENTS.get(name, 1) for name in topic_names[user_topics]]
    arrival_days = (DAY_COUNT - ACTIVE_DAY_COUNT) * rng.power(exponents)
    query_counts = np.clip(rng.lognormal(2.3, 0.55, user_count), 1, 60).astype(int)
    user_ids = 7 * np.arange(1, user_count + 1)

    # One element for each row of the log.
    users = expand_row_indices(compute_offsets(query_counts))
    row_count = len(users)
    topics = user_topics[users]
    themes = user_themes[users]
    own_queries = topic_queries[topics, draw_zipf_ranks(rng, topic_queries.shape[1], row_count)]
    shared_queries = theme_queries[themes, draw_zipf_ranks(rng, theme_queries.shape[1], row_count)]
    sibling_topics = themes * topics_per_theme + rng.integers(0, topics_per_theme, row_count)
    queries_by_source = [
        own_queries,
        shared_queries,
        topic_queries[sibling_topics, draw_zipf_ranks(rng, topic_queries.shape[1], row_count)],
        popular_queries[draw_zipf_ranks(rng, len(popular_queries), row_count)],
        own_queries + " " + rng.choice(query_suffixes, row_count),
    ]
    is_clicked = rng.random(row_count) < CLICK_PROBABILITY
    sources = rng.choice(len(queries_by_source), row_count, p=QUERY_SOURCE_PROBABILITIES)
    days = arrival_days[users] + ACTIVE_DAY_COUNT * rng.random(row_count)
    log = {
        "AnonID": user_ids[users],
        "Query": np.choose(sources, queries_by_source),
        "QueryTime": FIRST_DAY + (SECONDS_PER_DAY * days).astype(int),
        "ItemRank": pa.array(1 + draw_zipf_ranks(rng, 10, row_count), mask=~is_clicked),
        "ClickURL": np.where(is_clicked, "http://www." + topic_names[topics] + ".example", ""),
        "Device": device_names[user_devices[users]],
    }

    path.parent.mkdir(parents=True, exist_ok=True)
    csv.write_csv(pa.table(log), path, csv.WriteOptions(delimiter="\t", quoting_style="none", quoting_header="none"))
    truth = {"AnonID": user_ids, "topic": topic_names[user_topics], "theme": theme_names[user_themes]}
    write_parquet(str(path.with_name(TRUTH_FILE)), pa.table(truth))
