import bigtx
from tests.helpers import assert_refused, write_file


def test_oversized_sample_error_names_the_maximum(tmp_path):
    path = write_file(tmp_path / "in.dat", "a\n" * 200_000)
    with assert_refused("--sample 150000 or less"):
        bigtx.utility(path, tmp_path / "out", sample=200_000, min_affinity=0.5)


def test_cluster_count_above_the_em_limit_is_refused(tmp_path):
    with assert_refused("--clusters is limited to 1,000.*--min-affinity 0"):
        bigtx.utility([["a", "b"]] * 9, tmp_path / "out", clusters=1001)
