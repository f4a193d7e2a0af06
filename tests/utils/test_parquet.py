from unittest.mock import patch

import pyarrow as pa
import pytest

from bigtx.utils import parquet
from bigtx.utils.parquet import read_parquet, write_parquet


@pytest.mark.parametrize("tail_bytes", [64, 3000, 10**6])
@pytest.mark.parametrize(
    ("columns", "select_groups"), [(None, range), (["by", "id"], range), (["id"], lambda count: range(2, count - 3))]
)
def test_partial_remote_read_equals_local_read(tmp_path, tail_bytes, columns, select_groups):
    rows = range(900)
    table = pa.table({"id": list(map(str, rows)), "idle": rows, "by": [[str(row % 7)] for row in rows]})
    urls = [str(tmp_path / "a.parquet"), f"memory://{tmp_path.name}/a.parquet"]
    for url in urls:
        write_parquet(url, table, row_group_size=100)
    with patch.object(parquet, "TAIL_BYTES", tail_bytes):
        local, remote = (read_parquet(url, columns, select_groups) for url in urls)
    assert remote == local
    assert len(local) == 100 * len(select_groups(9))
