"""Generates a synthetic search log in the layout of AOL's, with a planted topic for each user.

A user's queries mix globally popular ones, those of the user's topic, a shared long tail, and unique strings. As in a
real log, a query repeats over several rows, a row without a click may lack its last two fields, and some queries
contain an unmatched quote. 650,000 users come to about 2 GB in ten files.

    python -m bigtx.query_log OUT --users 650000
"""

import argparse
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigtx.utils.jit import Array
from bigtx.utils.parquet import encode_parquet

HEADER = b"AnonID\tQuery\tQueryTime\tItemRank\tClickURL\n"
USERS_PER_FILE = 65_000
USERS_PER_TOPIC = 300
POPULAR_QUERY_COUNT = 200
QUERIES_PER_TOPIC = 400
TAIL_QUERY_COUNT = 3_000_000
QUERY_KIND_PROBABILITIES = (0.08, 0.40, 0.17, 0.35)  # popular, topic, tail, unique
START_TIME = 1_141_171_200  # 2006-03-01, in Unix time
DURATION_SECONDS = 92 * 86_400
SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvwyz" for vowel in "aeio"]
WORDS = pa.array([first + second for first in SYLLABLES for second in SYLLABLES])


def draw_zipf_ranks(rng: np.random.Generator, limit: int, size: int) -> Array:
    """Draw ranks below `limit` with probability roughly proportional to 1 / (rank + 1)."""
    return ((limit + 1.0) ** rng.random(size)).astype(np.int64) - 1


def _format_queries(codes: Array) -> pa.Array:
    """Map each code below 2**48 to a distinct phrase of four words. One in 997 starts with a quote."""
    hashes = (codes.astype(np.uint64) * np.uint64(0x9E3779B97F4B)) & np.uint64(2**48 - 1)
    words = [WORDS.take((hashes >> np.uint64(shift)) & np.uint64(4095)) for shift in (0, 12, 24, 36)]
    phrases = pc.binary_join_element_wise(*words, " ")
    return pc.if_else(codes % 997 == 996, pc.binary_join_element_wise('"', phrases, ""), phrases)


def _generate_lines(rng: np.random.Generator, user_ids: Array, topics: Array, file_index: int) -> pa.Array:
    """Return the lines of one file, sorted by user and time."""
    searches_per_user = np.clip(rng.lognormal(2.6, 1.25, len(user_ids)), 1, 5000).astype(np.int64)
    user_by_search = np.repeat(np.arange(len(user_ids)), searches_per_user)
    search_count = len(user_by_search)
    query_codes = np.choose(
        rng.choice(4, search_count, p=QUERY_KIND_PROBABILITIES),
        [  # the ranges of the four kinds do not overlap
            draw_zipf_ranks(rng, POPULAR_QUERY_COUNT, search_count),
            2**20 + topics[user_by_search] * QUERIES_PER_TOPIC + draw_zipf_ranks(rng, QUERIES_PER_TOPIC, search_count),
            2**36 + (TAIL_QUERY_COUNT * rng.random(search_count) ** 3).astype(np.int64),
            2**40 + file_index * 2**26 + np.arange(search_count),
        ],
    )
    search_by_row = np.repeat(np.arange(search_count), rng.geometric(0.53, search_count))
    times = START_TIME + rng.integers(0, DURATION_SECONDS, search_count)
    times = times[np.lexsort((times, user_by_search))]
    search_fields = pc.binary_join_element_wise(
        pa.array(user_ids[user_by_search]).cast(pa.string()),
        _format_queries(query_codes),
        pa.array(times, pa.timestamp("s")).cast(pa.string()),
        "\t",
    )
    return pc.binary_join_element_wise(search_fields.take(search_by_row), _generate_clicks(rng, len(search_by_row)), "")


def _generate_clicks(rng: np.random.Generator, row_count: int) -> pa.Array:
    """Return the end of each line: a rank and a URL, two empty fields, or no fields."""
    ranks = pa.array(1 + draw_zipf_ranks(rng, 10, row_count)).cast(pa.string())
    sites = WORDS.take(rng.integers(0, len(WORDS), row_count))
    clicks = pc.binary_join_element_wise("\t", ranks, "\thttp://www.", sites, ".example\n", "")
    draws = rng.random(row_count)
    return pc.if_else(draws < 0.53, clicks, pc.if_else(draws < 0.95, "\t\t\n", "\n"))


def write_log(directory: Path, user_count: int, seed: int = 0) -> list[Path]:
    """Write the log files and return their paths. Also write truth.parquet, which maps AnonID to topic."""
    rng = np.random.default_rng(seed)
    user_ids = np.arange(1, user_count + 1) * 7
    topics = (max(2, user_count // USERS_PER_TOPIC) * rng.random(user_count) ** 1.5).astype(np.int64)
    directory.mkdir(parents=True, exist_ok=True)
    paths = []
    for file_index, start in enumerate(range(0, user_count, USERS_PER_FILE)):
        users = slice(start, start + USERS_PER_FILE)
        lines = _generate_lines(rng, user_ids[users], topics[users], file_index)
        _, offset_buffer, data_buffer = lines.buffers()
        byte_count = int(np.frombuffer(offset_buffer, np.int32)[len(lines)])
        path = directory / f"queries-{file_index:03}.tsv"
        with path.open("wb") as file:
            file.write(HEADER)
            file.write(data_buffer[:byte_count])
        paths.append(path)
    encode_parquet(pa.table({"AnonID": user_ids, "topic": topics}), directory / "truth.parquet")
    return paths


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--users", type=int, default=650_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    write_log(arguments.directory, arguments.users, arguments.seed)
