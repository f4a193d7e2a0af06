import pytest
from sklearn.metrics import adjusted_rand_score

import bigtx
from tests.cluster.mixture.helpers import read_ordered_assignments
from tests.datasets import generate_planted_baskets, generate_themed_baskets
from tests.helpers import INVOICE_OPTIONS

pytestmark = pytest.mark.kernels


def test_levels_nest_and_match_themes(tmp_path):
    baskets, topics = generate_themed_baskets(6000, theme_count=10, topics_per_theme=5)
    summary = bigtx.run(baskets, tmp_path / "out")
    assigned = read_ordered_assignments(tmp_path / "out")
    assert summary["levels"] == [10]
    assert summary["stable_share"] > 0.95
    assert adjusted_rand_score(topics, assigned.cluster) == 1
    assert adjusted_rand_score(topics // 5, assigned.level_1) == 1

    result = bigtx.load(tmp_path / "out")
    clusters, levels = result.clusters.to_pandas(), result.table("levels").to_pandas()
    assert clusters.level_1.tolist() == assigned.groupby("cluster").level_1.max().tolist()
    assert levels["size"].tolist() == assigned.level_1.value_counts().sort_index().tolist()
    assert all(name.startswith("g") for name in levels.name)

    predicted = result.predict(baskets, details=True).to_pandas()
    assert predicted.level_1.tolist() == assigned.level_1.tolist()
    assert predicted.confidence.min() > 0.9
    assert (predicted.second_cluster.map(clusters.level_1) == predicted.level_1).all()


def test_independent_topics_have_no_levels(tmp_path):
    summary = bigtx.run(generate_planted_baskets(6000, 50)[0], tmp_path / "out")
    assert summary["clusters"] == 50
    assert summary["levels"] == []
    assert not (tmp_path / "out/levels.parquet").exists()


def test_retail_invoices_have_about_ten_top_groups(data, tmp_path):
    summary = bigtx.run(data / "online_retail.parquet", tmp_path / "out", **INVOICE_OPTIONS)
    assert 8 <= summary["levels"][0] <= 14
