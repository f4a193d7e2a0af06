import pandas as pd
import pytest
from sklearn.datasets import make_blobs

import bigtx
from tests.helpers import assert_refused, read_assignments, write_file

pytestmark = pytest.mark.kernels


def test_labels_do_not_depend_on_partitioning_or_format(tmp_path):
    table, _ = make_blobs(30_000, 4, centers=5, cluster_std=3, random_state=1)
    frame = pd.DataFrame(table.round(3), columns=list("abcd"))
    frame.to_parquet(tmp_path / "in.parquet", row_group_size=4000)
    frame.to_csv(tmp_path / "in.csv", sep=";", decimal=",", index=False)
    bigtx.attractors(tmp_path / "in.parquet", tmp_path / "out", clusters=5)
    bigtx.attractors(tmp_path / "in.csv", tmp_path / "partitioned", clusters=5, partition_size="300kB", workers=2)
    bigtx.assign(tmp_path / "out", tmp_path / "in.parquet", tmp_path / "assigned")
    expected = read_assignments(tmp_path / "out")
    assert read_assignments(tmp_path / "partitioned").equals(expected)
    assert read_assignments(tmp_path / "assigned").equals(expected)
    assert len(pd.read_parquet(tmp_path / "out/attractors.parquet").merge(frame)) == 5  # medoids are input rows
    assert set(pd.read_parquet(tmp_path / "out/itemsets").cluster) <= set(range(5))


@pytest.mark.parametrize(
    ("text", "requested_count", "expected_count"),
    [
        ("a,b\n1,2\n", None, 1),
        ("a,b\n" + "1,2\n" * 9, 3, 1),
        ("a,b\n" + "1,2\n5,2\n" * 9, 4, 2),
        ("a,b,c\n" + "1,,3\n2,,?\n" * 9, None, 2),
    ],
)
def test_degenerate_table_gives_a_result(tmp_path, text, requested_count, expected_count):
    path = write_file(tmp_path / "in.csv", text)
    summary = bigtx.attractors(path, tmp_path / "out", clusters=requested_count)
    assert summary["clusters"] == expected_count
    assert summary["outliers"] == 0
    assert summary.get("requested_clusters") == requested_count
    assert bigtx.assign(tmp_path / "out", path, tmp_path / "assigned")["clusters"] == expected_count


@pytest.mark.parametrize(
    ("text", "message"),
    [("a,kind\n1,x\n2,y\n", r"line 2.*'kind'.*--drop, --label"), ("a,b\n1,2\n3,inf\n", r"line 3.*'b' is infinite")],
)
def test_error_locates_a_cell_that_is_not_a_finite_number(tmp_path, text, message):
    with assert_refused(message):
        bigtx.attractors(write_file(tmp_path / "in.csv", text), tmp_path / "out")


def test_arff_with_sparse_and_dense_rows(tmp_path):
    header = "@relation r\n@attribute x numeric\n@attribute y real\n@attribute class {a,b}\n@data\n"
    path = write_file(tmp_path / "in.arff", header + "{1 0.5}\n9,9,b\n0.2,0,a\n{0 8,1 9,2 b}\n" * 5)
    assert bigtx.attractors(path, tmp_path / "out", label="class", clusters=2)["f_measure"] == pytest.approx(1)
