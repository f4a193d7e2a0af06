"""Every Parquet file that bigtx writes has page checksums, and bigtx verifies them when it reads the file."""

import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import bigtx
from bigtx.errors import DamagedError
from bigtx.utils.parquet import read_parquet, write_parquet
from tests.datasets import generate_planted_baskets
from tests.helpers import write_file


def corrupt_first_column(path):
    """Return the file's bytes with one bit flipped in the last page of its first column chunk."""
    chunk, content = pq.read_metadata(path).row_group(0).column(0), bytearray(path.read_bytes())
    content[(chunk.dictionary_page_offset or chunk.data_page_offset) + chunk.total_compressed_size - 1] ^= 1
    return content


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("checksums")
    rows = (
        f"{index},{item},{index % 2}\n"
        for index, basket in enumerate(generate_planted_baskets(80, 2)[0])
        for item in basket
    )
    path = write_file(directory / "rows.csv", "id,item,region\n" + "".join(rows))
    bigtx.ingest(path, directory / "store", id="id", item="item", by="region")
    bigtx.clope(directory / "store", directory / "result", repulsion=1.5)
    bigtx.itemsets(directory / "store", directory / "itemsets", top=5)
    bigtx.export(directory / "result", directory / "export.parquet")
    return directory


def test_all_parquet_outputs_have_checksums(output_directory):
    paths = [path for path in output_directory.rglob("*.parquet") if pq.read_metadata(path).num_rows]
    assert {"transactions", "items", "itemsets", "assignments", "model"} <= {path.parent.name for path in paths}
    for path in paths:
        with pytest.raises(OSError, match="checksum"):
            pq.ParquetFile(pa.BufferReader(corrupt_first_column(path)), page_checksum_verification=True).read()


def test_changed_item_raises_error_with_file_name(tmp_path):
    path = tmp_path / "items.parquet"
    write_parquet(str(path), pa.table({"item": ["tea"]}), compression="none")
    path.write_bytes(path.read_bytes().replace(b"tea", b"sea"))
    with pytest.raises(DamagedError, match=r"items\.parquet"):
        read_parquet(str(path))


def test_predict_rejects_corrupt_model(output_directory, tmp_path):
    result = shutil.copytree(output_directory / "result", tmp_path / "result")
    [path] = (result / "model/items").iterdir()
    path.write_bytes(corrupt_first_column(path))
    with pytest.raises(DamagedError, match=path.name):
        bigtx.load(result).predict([["g0-1"]])
