"""`bigtx.load`: a result directory as a Python object."""

from collections.abc import Iterable
from functools import cached_property
from html import escape
from typing import Any, Literal, overload

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigtx.cluster.base import parse_summary
from bigtx.cluster.prediction import Predictor
from bigtx.errors import InputError, escape_unprintable, redact_urls
from bigtx.io.frames import to_text_array
from bigtx.options.base import StrPath
from bigtx.results.directory import open_result, resolve_table
from bigtx.results.model import SETTINGS
from bigtx.results.summary import describe_summary
from bigtx.utils import filesystem
from bigtx.utils.arrays import combine_chunks, to_numpy
from bigtx.utils.jit import Array
from bigtx.utils.parquet import read_parquet

MAX_NOTEBOOK_CLUSTERS = 10


def load(path: StrPath) -> Result:
    """Open a result.

    Parameters
    ----------
    path
        the directory that a command wrote

    Returns
    -------
    Result
        Its summary and tables, and its model, which is copied into memory.

    Examples
    --------
    >>> topics = bigtx.load("topics")
    >>> topics.clusters.to_pandas()
    >>> topics.clusters_of([17850, 13047])
    >>> topics.predict([["tea", "milk"]])
    """
    return Result(filesystem.make_absolute(path))


class Result:
    """A finished result. `summary` is a dict, and the tables are Arrow tables that are read on first use."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.summary = open_result(directory)
        self._predictor = Predictor.from_result(directory) if filesystem.is_file(f"{directory}/{SETTINGS}") else None

    @cached_property
    def clusters(self) -> pa.Table:
        return self.table("clusters")

    @cached_property
    def assignments(self) -> pa.Table:
        return self.table("assignments")

    def table(self, name: str) -> pa.Table:
        """Read any of the result's tables, such as "levels", "items", "profiles" or "rules"."""
        return pa.concat_tables(map(read_parquet, self._list_files(name)))

    def _list_files(self, name: str) -> list[str]:
        if open_result(self.directory)["finished"] != self.summary["finished"]:
            raise InputError(f"{redact_urls(self.directory)} has been replaced since it was loaded. Load it again.")
        return resolve_table(self.directory, name)[1]

    def clusters_of(self, ids: Iterable[Any]) -> Array:
        """Return the cluster of each id, or -1 where it has none or is not in the result.

        `ids` may be strings or numbers, in a list, an array or a column. One file is read at a time.
        """
        requested_ids = to_text_array([ids] if isinstance(ids, str | int) else ids)
        labels = np.full(len(requested_ids), -1, np.int64)
        for url in self._list_files("assignments"):
            table = read_parquet(url, ["id", "cluster"])
            table = table.filter(pc.is_in(table["id"], requested_ids))
            rows = to_numpy(pc.index_in(requested_ids, combine_chunks(table["id"])).fill_null(-1))
            is_found = rows >= 0
            labels[is_found] = to_numpy(table["cluster"])[rows[is_found]]
        return labels

    @overload
    def predict(self, baskets: Any, details: Literal[False] = False) -> Array: ...
    @overload
    def predict(self, baskets: Any, details: Literal[True]) -> pa.Table: ...
    def predict(self, baskets: Any, details: bool = False) -> Array | pa.Table:
        """Return the cluster of each transaction, or -1. This runs in memory, and is thread-safe.

        Parameters
        ----------
        baskets
            lists of items, or a frame or a matrix like the training data
        details
            return a table with the columns of the assignments instead

        Returns
        -------
        array or pyarrow.Table
            In row order, or sorted by id if rows share an id.
        """
        predictor = self._predictor or Predictor.from_result(self.directory)  # raises if the result has no model
        columns = predictor.predict(baskets)
        return pa.table(columns) if details else columns["cluster"].astype(np.int64)

    def _describe_result(self) -> list[str]:
        description = describe_summary(parse_summary(self.summary), self.directory)
        return [escape_unprintable(sentence) for sentence in description.sentences + description.caveats]

    def __repr__(self) -> str:
        heading = f"<bigtx result in {escape_unprintable(redact_urls(self.directory))}>"
        return "\n".join([heading, *self._describe_result()])

    def _repr_html_(self) -> str:
        list_items = "".join(f"<li>{escape(sentence)}</li>" for sentence in self._describe_result())
        if not parse_summary(self.summary).coverage:
            return f"<ul>{list_items}</ul>"
        largest_clusters = self.clusters.sort_by([("size", "descending")])[:MAX_NOTEBOOK_CLUSTERS]
        rows = "".join(
            f"<tr><td>{row['cluster']}</td><td>{row['size']:,}</td>"
            f"<td>{escape(escape_unprintable(row['name']))}</td></tr>"
            for row in largest_clusters.to_pylist()
        )
        header = "<tr><th>cluster</th><th>size</th><th>name</th></tr>"
        # Without these classes, MathJax would parse the dollar signs in items as formulas.
        return f'<ul>{list_items}</ul><table class="tex2jax_ignore mathjax_ignore">{header}{rows}</table>'
