"""Which column says who a row belongs to, and how its cells are read."""

import pandas as pd
import pytest

import bigtx
from bigtx.store.manifest import open_manifest
from bigtx.store.persons import split_by_person
from tests.helpers import assert_refused, read_store_contents, write_file

OPTIONS = {"id": "order", "item": "product"}


def read_persons(store_path):
    """Return the pairs of an id and a person, of all batches."""
    stores = open_manifest(str(store_path)).stores
    tables = (split_by_person(store.read_partition(index))[0] for store in stores for index in store.partitions)
    return {(record["id"], record["person"]) for table in tables for record in table.to_pylist()}


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (["CustomerID"], "CustomerID"),
        (["AnonID"], "AnonID"),
        (["Member_number"], "Member_number"),
        (["Customer Name", "Customer ID"], "Customer ID"),
        (["user_id", "user_pseudo_id"], "user_pseudo_id"),
        (["ip", "email"], "email"),
        (["session_id", "store_id", "customer_type", "user_agent", "zip"], None),
    ],
)
def test_person_column_is_inferred_from_its_name(tmp_path, columns, expected):
    frame = pd.DataFrame({"order": [1, 1, 2], "product": ["a", "b", "a"]} | dict.fromkeys(columns, "x"))
    summary = bigtx.ingest(frame, tmp_path / "store", **OPTIONS)
    assert summary.get("person_column") == expected
    assert (f"persons from {expected!r}" in summary["read_as"]) == bool(expected)


def test_part_of_a_composite_id_is_the_person(tmp_path):
    path = write_file(tmp_path / "a.csv", "member_id,date,product\n7,mon,a\n7,tue,b\n")
    bigtx.ingest(path, tmp_path / "store", id=["member_id", "date"], item="product")
    assert read_persons(tmp_path / "store") == {("7|mon", "7"), ("7|tue", "7")}


def test_rows_without_a_person_are_kept(tmp_path):
    path = write_file(tmp_path / "a.csv", "order,product,customer\n1,a,ann\n2,b\n3,c,\n4,d,NA\n")
    bigtx.ingest(path, tmp_path / "store", missing="NA", **OPTIONS)
    assert read_persons(tmp_path / "store") == {("1", "ann"), ("2", ""), ("3", ""), ("4", "")}


def test_field_of_a_json_object_is_inferred(tmp_path):
    lines = (
        '{"order":1,"product":"a","user":{"id":7}}\n'
        '{"order":2,"product":"a","user":{"id":"x"}}\n'
        '{"order":3,"product":"b"}\n'
    )
    bigtx.ingest(write_file(tmp_path / "a.jsonl", lines), tmp_path / "store", **OPTIONS)
    assert read_persons(tmp_path / "store") == {("1", "7"), ("2", "x"), ("3", "")}


@pytest.mark.parametrize("options", [{}, {"person": "customer"}])
def test_person_column_of_a_table_stays_an_item(tmp_path, options):
    path = write_file(tmp_path / "a.csv", "customer,colour\nann,red\nbob,blue\n")
    bigtx.ingest(path, tmp_path / "store", layout="table", **options)
    assert read_store_contents(tmp_path / "store") == {
        "1": {"customer=ann", "colour=red"},
        "2": {"customer=bob", "colour=blue"},
    }
    assert read_persons(tmp_path / "store") == {("1", "ann"), ("2", "bob")}


def test_one_hot_item_is_not_inferred(tmp_path):
    path = write_file(tmp_path / "a.csv", "email,tea\n1,0\n0,1\n1,1\n")
    assert "person_column" not in bigtx.ingest(path, tmp_path / "store", layout="onehot")


def test_append_without_the_inferred_column_has_rows_without_a_person(tmp_path):
    bigtx.ingest(write_file(tmp_path / "a.csv", "order,product,user\n1,a,ann\n"), tmp_path / "store", **OPTIONS)
    bigtx.ingest(write_file(tmp_path / "b.csv", "order,product\n2,a\n"), tmp_path / "store", append=True)
    assert read_persons(tmp_path / "store") == {("1", "ann"), ("2", "")}


@pytest.mark.parametrize("options", [{}, OPTIONS])
def test_append_infers_no_column_for_a_store_without_one(tmp_path, options):
    first, second = (write_file(tmp_path / f"{key}.csv", f"order,product,user\n{key},a,ann\n") for key in (1, 2))
    bigtx.ingest(first, tmp_path / "store", person="none", **OPTIONS)
    assert "person_column" not in bigtx.ingest(second, tmp_path / "store", append=True, **options)


def test_append_may_name_the_inferred_column_but_no_other(tmp_path):
    first, second = (
        write_file(tmp_path / f"{key}.csv", f"order,product,user,clerk\n{key},a,ann,bob\n") for key in (1, 2)
    )
    bigtx.ingest(first, tmp_path / "store", **OPTIONS)
    with assert_refused("The store was read with --person"):
        bigtx.ingest(second, tmp_path / "store", append=True, person="clerk")
    bigtx.ingest(second, tmp_path / "store", append=True, person="User")
    assert read_persons(tmp_path / "store") == {("1", "ann"), ("2", "ann")}


def test_unknown_person_column_is_refused(tmp_path):
    with assert_refused("has no column 'who'"):
        bigtx.ingest(
            write_file(tmp_path / "a.csv", "order,product\n1,a\n"), tmp_path / "store", person="who", **OPTIONS
        )
