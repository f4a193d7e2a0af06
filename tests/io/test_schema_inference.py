import numpy as np
import pandas as pd

import bigtx
from tests.datasets import generate_planted_baskets
from tests.helpers import assert_refused, ingest_transactions, read_assignments, read_store_contents, write_file
from tests.io.helpers import LONG, count_contents, to_lines


def test_bins_are_inferred_once_and_reused(tmp_path):
    table = pd.DataFrame({"kind": ["a", "b"] * 150, "spent": np.random.default_rng(0).lognormal(3, 1, 300).round(2)})
    table.loc[0, "spent"] = None
    table.to_csv(tmp_path / "a.csv", index=False)
    table[::-1].to_parquet(tmp_path / "b.parquet", index=False, row_group_size=50)
    transactions = ingest_transactions(tmp_path / "a.csv", layout="table")
    sizes = pd.Series([item for items in transactions.values() for item in items if "spent" in item]).value_counts()
    assert len(sizes) == 5
    assert sizes.min() > 40
    assert transactions["1"] == {"kind=a"}
    assert ingest_transactions(tmp_path / "b.parquet", layout="table", partition_size="2kB") == {
        str(301 - int(n)): transactions[n] for n in transactions
    }
    bigtx.ingest(tmp_path / "a.csv", tmp_path / "s", layout="table")
    bigtx.ingest(write_file(tmp_path / "c.csv", "kind,spent\na,9999.5\n"), tmp_path / "s", append=True)
    assert read_store_contents(tmp_path / "s")["301"] == {
        "kind=a",
        *(name for name in sizes.index if name.endswith("or more")),
    }
    assert count_contents(ingest_transactions(tmp_path / "a.csv", layout="table", as_is="spent"))[1] > 250
    file = write_file(tmp_path / "d.csv", "kind,income\n" + to_lines(("a", 20_000 + 37 * n) for n in range(100)))
    with assert_refused("--bin income"):
        ingest_transactions(file, layout="table")
    assert count_contents(ingest_transactions(file, layout="table", bin="income")) == (100, 6, 200)


def test_date_order_and_decimal_mark_apply_to_all_files(tmp_path):
    options = LONG | {"time": "at", "session_gap": 60, "price": "p"}
    april = write_file(tmp_path / "in/1.csv", "id;item;at;p\nu;a;01/04/2026;1.250\n")
    march = write_file(tmp_path / "in/2.csv", "id;item;at;p\nv;a;31/03/2026;2,5\n")
    expected = {"u@2026-04-01T00:00:00": {"a": 1250}, "v@2026-03-31T00:00:00": {"a": 2.5}}
    assert ingest_transactions(tmp_path / "in", **options) == expected
    bigtx.ingest(march, tmp_path / "s", **options)
    bigtx.ingest(april, tmp_path / "s", append=True)
    assert read_store_contents(tmp_path / "s") == expected
    with assert_refused("the other way round"):
        bigtx.ingest(write_file(tmp_path / "3.csv", "id;item;at;p\nu;a;04/13/2026;1\n"), tmp_path / "s", append=True)
    late = write_file(tmp_path / "late.csv", "id,item,at\n" + "u,a,01/04/2026\n" * 50_000 + "v,a,13/04/2026\n" * 100)
    assert set(ingest_transactions(late, **LONG, time="at", session_gap=60)) == {
        "u@2026-04-01T00:00:00",
        "v@2026-04-13T00:00:00",
    }


def test_later_data_may_change_dialect_and_omit_descriptive_columns(tmp_path):
    rows = [
        (n, item, "UK", "2026-03-01", "x")
        for n, basket in enumerate(generate_planted_baskets(60)[0])
        for item in basket
    ]
    file = write_file(tmp_path / "a.csv", to_lines([("id", "item", "land", "at", "kind"), *rows]))
    bigtx.run(file, tmp_path / "model", by="land", time="at", label="kind", **LONG)
    new = write_file(
        tmp_path / "b.csv", to_lines([("item", "id"), *(row[1::-1] for row in rows)], ";").encode("utf-16")
    )
    bigtx.assign(tmp_path / "model", new, tmp_path / "new", encoding="utf-16")
    expected = read_assignments(tmp_path / "model").cluster
    assert read_assignments(tmp_path / "new").cluster.equals(expected)
    frame = pd.DataFrame([row[:2] for row in rows], columns=["id", "item"])
    assert bigtx.load(tmp_path / "model").predict(frame).tolist() == [expected[str(n)] for n in range(60)]
    with assert_refused("no column 'shop'"):
        bigtx.assign(tmp_path / "model", file, tmp_path / "other", by="shop")
    with assert_refused("would replace the model"):
        bigtx.assign(tmp_path / "model", file, tmp_path / "model", overwrite=True)
