"""One value for each transaction, such as its cluster, in scratch files.

Unlike a future, such a column can be part of a checkpoint, and a task can read any range of its rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from bigtx.utils import filesystem
from bigtx.utils.arrays import compute_offsets
from bigtx.utils.jit import Array


@dataclass(frozen=True)
class StoredColumn:
    """Raw values in the order of the data, split into files at any rows."""

    urls: list[str]
    sizes: list[int]  # the number of rows in each file
    dtype: str

    def read_range(self, start: int, end: int) -> Array:
        itemsize = np.dtype(self.dtype).itemsize
        ranges = [
            (url, itemsize * max(start - file_start, 0), itemsize * (min(end, file_end) - file_start))
            for url, (file_start, file_end) in zip(
                self.urls, pairwise(compute_offsets(self.sizes).tolist()), strict=True
            )
            if max(start, file_start) < min(end, file_end)
        ]
        return np.frombuffer(b"".join(filesystem.read_buffers(ranges)), self.dtype).copy()

    def read_all(self) -> Array:
        return self.read_range(0, sum(self.sizes))

    def read_rows(self, rows: Array) -> Array:
        """Read the values of consecutive `rows`."""
        return self.read_range(int(rows[0]), int(rows[-1]) + 1)


def write_column(values: Array, directory: str) -> StoredColumn:
    """Write integers as int32, and other `values` with their own dtype."""
    values = values.astype("<i4") if values.dtype.kind in "iu" else values
    url = f"{directory}/column-{filesystem.generate_token()}"
    filesystem.write_bytes(url, values.tobytes())
    return StoredColumn([url], [len(values)], values.dtype.str)


def write_columns(values_by_name: dict[str, Array], directory: str) -> dict[str, StoredColumn]:
    return {name: write_column(values, directory) for name, values in values_by_name.items()}


def concatenate_columns(parts: Sequence[StoredColumn]) -> StoredColumn:
    return StoredColumn([*part.urls for part in parts], [*part.sizes for part in parts], parts[0].dtype)


def concatenate_named_columns(parts: Sequence[dict[str, StoredColumn]]) -> dict[str, StoredColumn]:
    return {name: concatenate_columns([part[name] for part in parts]) for name in parts[0]}
