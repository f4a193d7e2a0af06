import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bigtx
from bigtx.results.clusters import select_top_by_group
from tests.datasets import generate_planted_baskets
from tests.helpers import assert_refused, run_command, write_file
from tests.results.helpers import read_table, write_baskets_with_common_item, write_sales


@pytest.mark.kernels
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 5))))
def test_select_top_by_group_matches_sorting(pairs):
    groups, scores = np.array(pairs, int).reshape(-1, 2).T.copy()
    expected = []
    for group in range(4):
        expected += sorted(np.flatnonzero(groups == group), key=lambda index: -scores[index])[:3]
    _, indices = select_top_by_group(groups, scores, 4, 3)
    assert indices.tolist() == expected


@pytest.mark.kernels
def test_top_items_exclude_item_common_to_all_clusters(tmp_path):
    path = write_baskets_with_common_item(tmp_path / "in.dat")
    bigtx.run(path, tmp_path / "out", layout="basket", cleanse=False)

    clusters = read_table(tmp_path / "out", "clusters")
    assert [len({item[:2] for item in items}) for items in clusters["items"]] == [1, 1, 1, 1]
    lines = path.read_text().splitlines()
    for example in read_table(tmp_path / "out", "examples").itertuples():
        assert set(example.items) == set(lines[int(example.id) - 1].split())


def test_names_are_added_to_tables_and_inherited_by_assign(tmp_path):
    path = tmp_path / "in.csv"
    write_sales(path)
    expected = {f"g{group}-{item}": f"Kind {group} no. {item}" for group in range(3) for item in range(12)}
    lines = "".join(f"{item},{name}\n" for item, name in expected.items())
    names = write_file(tmp_path / "names.csv", "code,title\ng0-0,a stray name\n" + lines * 2)

    stdout = run_command("run", path, "--id", "id", "--item", "item", "--names", names, "-o", tmp_path / "out").stdout
    assert "Kind 0 no. " in stdout
    assert "stray" not in stdout

    bigtx.assign(tmp_path / "out", path, tmp_path / "assigned")
    for result in (tmp_path / "out", tmp_path / "assigned"):
        items = read_table(result, "items")
        assert items.name.tolist() == [expected.get(item, item) for item in items["item"]]
        for cluster in read_table(result, "clusters").itertuples():
            assert list(cluster.names) == [expected.get(item, item) for item in cluster.items]
            assert cluster.name == ", ".join(cluster.names[:3])

    bigtx.itemsets(path, tmp_path / "mined", id="id", item="item", min_support=9, min_confidence=0.3, names=names)
    rules = read_table(tmp_path / "mined", "rules")
    assert len(rules) > 0
    assert rules.consequent_name.tolist() == [expected.get(item, item) for item in rules.consequent]


@pytest.mark.parametrize(
    ("content", "message"),
    [("tea,g0-1\n", "names no item of the data"), ("a,b,c\n1,2,3\n", "must have two columns"), ("", "empty|no ")],
)
def test_invalid_names_file_is_refused(tmp_path, content, message):
    with assert_refused(message):
        bigtx.run(generate_planted_baskets(50)[0], tmp_path / "out", names=write_file(tmp_path / "names.csv", content))
