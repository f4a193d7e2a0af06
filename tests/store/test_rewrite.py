import numpy as np
import pytest

import bigtx
from bigtx.store.manifest import open_manifest
from tests.helpers import LOG_OPTIONS, ingest_transactions, read_store_contents, write_file

pytestmark = pytest.mark.kernels


def test_sample_is_exact_seeded_and_independent_of_partitioning(log, tmp_path):
    def draw_sample(name, **options):
        assert bigtx.sample(log, tmp_path / name, **LOG_OPTIONS, **options)["sampled_from"] == 3000
        return read_store_contents(tmp_path / name)

    transactions = ingest_transactions(log, **LOG_OPTIONS)
    sample = draw_sample("default", size=300)
    assert len(sample) == 300
    assert sample == {user: transactions[user] for user in sample}
    assert 0.4 < np.mean([int(user) > 10_500 for user in sample]) < 0.6
    assert draw_sample("partitioned", fraction=0.1, partition_size="1MB") == sample
    reseeded_sample = draw_sample("reseeded", size=300, seed=1)
    assert len(reseeded_sample) == 300
    assert 10 < len(sample.keys() & reseeded_sample.keys()) < 60


def test_profile_values_survive_appending_cleansing_and_sampling(tmp_path):
    first_path = write_file(tmp_path / "a.csv", "id,item,land\n1,a,NO\n1,b,DE\n1,a,NO\n2,a,\n3,c,SE\n")
    bigtx.ingest(first_path, tmp_path / "store", id="id", item="item", by="land")
    bigtx.ingest(write_file(tmp_path / "b.csv", "id,item,land\n1,a,AT\n3,a,SE\n"), tmp_path / "store", append=True)
    bigtx.cleanse(tmp_path / "store", tmp_path / "cleansed")
    bigtx.sample(tmp_path / "cleansed", tmp_path / "sample", size=3)
    store = open_manifest(str(tmp_path / "sample")).data
    values_by_id = {row["id"]: row["by"] for row in store.read_partition(0, "id", "by").to_pylist()}
    assert values_by_id == {"1": ["land\x1fAT", "land\x1fDE", "land\x1fNO"], "2": [], "3": ["land\x1fSE"]}
    assert store.profile_columns == ["land"]
