import pytest

import bigtx
from bigtx import InputError
from tests.helpers import list_hidden_files, write_file
from tests.results.helpers import write_baskets_with_common_item

OPTIONS = {"layout": "basket", "repulsion": 2}


@pytest.fixture
def input_path(tmp_path):
    return write_baskets_with_common_item(tmp_path / "in.dat")


def test_existing_result_is_reused_refused_or_replaced(input_path, tmp_path):
    result = tmp_path / "out"
    first_summary = bigtx.run(input_path, result, **OPTIONS)
    assert bigtx.run(input_path, result, threads=1, **OPTIONS) == bigtx.info(result) | {"up_to_date": True}

    with pytest.raises(InputError, match=r"differs in its options.*overwrite=True"):
        bigtx.run(input_path, result, seed=1, **OPTIONS)
    with pytest.raises(InputError, match="leaves nothing"):
        bigtx.run(input_path, result, min_count=10**6, overwrite=True, **OPTIONS)
    assert bigtx.info(result)["finished"] == first_summary["finished"]

    write_file(result / "notes.txt", "mine")
    bigtx.itemsets(input_path, result, layout="basket", top=3, overwrite=True)
    names = {path.name for path in result.iterdir()}
    assert names == {".bigtx", "itemsets", "notes.txt", "report.html", "shown", "summary.json"}
    assert not list_hidden_files(tmp_path)


@pytest.mark.parametrize("command", [bigtx.run, bigtx.ingest])
@pytest.mark.parametrize("name", ["summary.json", "data/precious.csv", "model/weights"])
def test_user_directory_is_never_replaced(input_path, tmp_path, command, name):
    user_file = write_file(tmp_path / "mine" / name, "{}")
    for output in (tmp_path / "mine", user_file):
        with pytest.raises(InputError, match="never replaced"):
            command(input_path, output, layout="basket", overwrite=True)
    assert user_file.read_text() == "{}"
