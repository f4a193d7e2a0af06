"""The small tables in a result's `shown/` directory. The report is made from these, and never reads a large table."""

import pyarrow as pa

from bigtx.utils import filesystem
from bigtx.utils.parquet import read_parquet

EXTRACT_DIRECTORY = "shown"
CATALOGUE = f"{EXTRACT_DIRECTORY}/items.parquet"  # see catalogue.py
COMBINATIONS = f"{EXTRACT_DIRECTORY}/combinations.parquet"  # likewise
CLUSTER_PERSONS = f"{EXTRACT_DIRECTORY}/cluster_persons.parquet"  # see privacy.py
VALUES = f"{EXTRACT_DIRECTORY}/values.parquet"  # the main values of --by in each cluster
TRENDS = f"{EXTRACT_DIRECTORY}/trends.parquet"
LOPSIDED = f"{EXTRACT_DIRECTORY}/lopsided.parquet"  # the clusters whose utility is mostly that of one transaction
BEFORE = f"{EXTRACT_DIRECTORY}/before.parquet"  # the clusters of the previous result that have changed or gone
ITEMSETS = f"{EXTRACT_DIRECTORY}/itemsets.parquet"  # the top rows
RULES = f"{EXTRACT_DIRECTORY}/rules.parquet"  # likewise

MAX_REPORT_CLUSTERS = 5000  # about as many as fit in the page's size limit, with their items and examples


def read_optional_table(directory: str, name: str) -> pa.Table | None:
    url = f"{directory}/{name}"
    return read_parquet(url) if filesystem.is_file(url) else None
