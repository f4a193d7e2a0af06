"""`forget` removes exactly what only the subjects held, wherever it is, and it does not come back."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import bigtx
from bigtx.commands import fit, forget
from tests.datasets import generate_planted_baskets
from tests.helpers import (
    SimulatedKill,
    assert_refused,
    find_files_containing,
    kill_at_step,
    list_hidden_files,
    read_assignments,
    read_store_contents,
    run_command,
    write_file,
)

LONG = {"id": "user", "item": "item"}
CLOPE = {"repulsion": 1.5}
PRICED = {"id": "id", "item": "item", "price": "price"}
PERSON = "aa-zelda77"  # it sorts first, so it names a cluster in merges.parquet
SECRET = "her-own-street"
FIXTURES = Path(__file__).parents[1] / "fixtures"


def write_rows(path, rows, header="user,item"):
    return write_file(path, "\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n")


def make_background_rows(*extra_cells):
    return [
        (f"u{index}", item, *extra_cells)
        for index, basket in enumerate(generate_planted_baskets(40, 2)[0])
        for item in basket
    ]


def forget_subjects(directory, paths, *subjects, option="ids"):
    subjects_file = write_file(directory / "subjects.txt", "\n".join(subjects))
    return bigtx.forget([directory / path for path in paths], **{option: subjects_file})


def read_model_items(result):
    return set(pq.read_table(result / "model/items")["item"].to_pylist()) - {""}


def read_report(result):
    return (result / "report.html").read_text()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A store of three days, of which one has expired, with a sample and results of it."""
    directory = tmp_path_factory.mktemp("forget")
    for day in range(3):
        subject_rows = (
            f"{PERSON},{SECRET},500\n{PERSON},g0-1,1\n{PERSON},g0-2,1\n{PERSON},g0-3,1\n{PERSON},x,oops\nu1,y,oops\n"
        )
        baskets = enumerate(generate_planted_baskets(8, 2, seed=day)[0])
        others = "".join(f"u{day}{number},{item},1\n" for number, basket in baskets for item in basket)
        files = [
            write_file(directory / f"{day}a.csv", f"id,item,price\n{subject_rows}"),
            write_file(directory / f"{day}b.csv", f"id,item,price\n{PERSON},g0-4,1\n{others}"),
        ]
        bigtx.ingest(files, directory / "store", append=True, keep_last=2, skip_bad_rows=True, **PRICED)
    bigtx.clope(directory / "store", directory / "out/clope", repulsion=1.5)
    bigtx.utility(
        directory / "store", directory / "out/utility", min_affinity=0, min_utility_ratio=0, phi=20, max_length=2
    )
    bigtx.itemsets(directory / "store", directory / "out/itemsets", top=5)
    bigtx.itemsets(directory / "store", directory / "out/rules", min_support=1, min_confidence=0.9, max_length=2)
    bigtx.clope(files, directory / "out/from-files", repulsion=1.5, skip_bad_rows=True, **PRICED)
    bigtx.sample(directory / "store", directory / "sample", fraction=1)
    write_file(directory / "ids.txt", f"\ufeff{PERSON}\r\n\r\nnobody\r\n")
    return directory


@pytest.fixture
def directory(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def test_the_id_and_its_own_items_are_in_no_file(directory, original):
    before, clusters = read_store_contents(directory / "store"), read_assignments(directory / "out/clope")
    write_file(directory / ".store.work/run-0123-4567/records", PERSON)
    assert len(find_files_containing(directory, PERSON)) > 15
    assert len(find_files_containing(directory, SECRET)) > 10
    paths = (directory / "store", directory / "sample", directory / "out/*")
    summary = bigtx.forget(paths, ids=directory / "ids.txt")
    assert find_files_containing(directory, PERSON) == find_files_containing(directory, SECRET) == []
    removed = summary["removed"][0]
    assert (summary["not_found"], removed["ids"], removed["items"], removed["rejected_rows"]) == (1, 1, 1, 2)
    del before[PERSON]
    assert read_store_contents(directory / "store") == read_store_contents(directory / "sample") == before
    assert read_assignments(directory / "out/clope").equals(clusters.drop(PERSON))
    assert len(find_files_containing(directory, "u1,y,oops")) == 3
    assert bigtx.info(directory / "store")["transactions"] == 16
    assert bigtx.info(directory / "out/clope")["forgotten"] == 1
    assert bigtx.ingest(original / "[12]?.csv", directory / "store", append=True)["up_to_date"]


def test_a_model_predicts_as_before_without_the_forgotten_item(directory, original):
    output = run_command("forget", directory / "out/clope", "--ids", directory / "ids.txt").stdout
    assert "out/clope: 1 id" in output
    assert "1 of the 2 ids" in output
    assert not find_files_containing(directory / "out/clope", SECRET)
    known_items = set(pq.read_table(directory / "out/clope/model/items")["item"].to_pylist()) - {""}
    baskets = [[item] for item in known_items]
    assert len(known_items) > 15
    assert (
        bigtx.load(directory / "out/clope").predict(baskets) == bigtx.load(original / "out/clope").predict(baskets)
    ).all()


def test_a_kill_at_any_step_loses_no_one_else_and_a_rerun_finishes(original, tmp_path):
    others = {name: items for name, items in read_store_contents(original / "store").items() if name != PERSON}
    for step in itertools.count(0, 5):
        directory = tmp_path / str(step)
        paths = [shutil.copytree(original / name, directory / name) for name in ("store", "out/clope")]
        try:
            with kill_at_step(step):
                bigtx.forget(paths, ids=original / "ids.txt")
            break
        except SimulatedKill:
            assert others.items() <= read_store_contents(paths[0]).items()
            assert set(read_assignments(paths[1]).index) >= set(others)
        bigtx.forget(paths, ids=original / "ids.txt")
        assert read_store_contents(paths[0]) == others
        assert find_files_containing(directory, PERSON) == find_files_containing(directory, SECRET) == []
    assert step > 30


def test_a_user_is_forgotten_with_all_sessions(tmp_path):
    lines = (
        f"{user},{item},2026-03-0{day}\n" for day in (1, 2) for user, item in (("a@b", SECRET), ("c", "x"), ("c", "y"))
    )
    options = {"id": "id", "item": "item", "time": "time", "session_gap": "1h"}
    bigtx.ingest(write_file(tmp_path / "a.csv", "id,item,time\n" + "".join(lines)), tmp_path / "store", **options)
    bigtx.clope(tmp_path / "store", tmp_path / "clope", repulsion=1.5)
    bigtx.assign(tmp_path / "clope", tmp_path / "store", tmp_path / "assigned")
    bigtx.forget(
        [tmp_path / name for name in ("store", "clope", "assigned")], ids=write_file(tmp_path / "ids.txt", "a@b")
    )
    assert find_files_containing(tmp_path, "a@b") == find_files_containing(tmp_path, SECRET) == []
    assert len(read_store_contents(tmp_path / "store")) == 2


def test_outputs_of_format_1(tmp_path):
    directory = shutil.copytree(FIXTURES / "format-1", tmp_path / "copy")
    before = read_store_contents(directory / "store")
    name = max(before, key=len)
    paths = [directory / name for name in ("store", "run", "utility")]
    assert bigtx.forget(paths, ids=write_file(tmp_path / "ids.txt", name))["not_found"] == 0
    assert read_store_contents(paths[0]) == {key: items for key, items in before.items() if key != name}
    assert [file for path in paths for file in find_files_containing(path, f"'{name}'")] == []


def test_wrong_arguments_change_nothing(directory):
    with assert_refused("typo is not a finished bigtx store or result. Nothing was changed"):
        bigtx.forget([directory / "store", directory / "typo"], ids=directory / "ids.txt")
    with assert_refused("names no id"):
        bigtx.forget(directory / "store", ids=write_file(directory / "empty.txt", "\n"))
    with assert_refused("--ids FILE"):
        bigtx.forget(directory / "store")
    assert PERSON in read_store_contents(directory / "store")


def make_session_log(seed, day):
    """Users with several sessions and rare items. `user0` has the most sessions, and is in every cluster."""
    rng = np.random.default_rng(seed)
    rows = [
        (f"user{user}", item, f"topic-{user // 3}", f"2026-03-{day:02} {hour:02}:00")
        for user in range(60)
        for hour in range(20 if user == 0 else 3)
        for item in (*(f"g{(user + hour) % 3}-{n}" for n in rng.choice(8, 3)), f"own-{user}.", f"pair-{user // 2}.")
    ]
    return pd.DataFrame(rows, columns=["user", "item", "group", "at"])


@pytest.mark.parametrize("paths", [["store", "result"], ["result"]])
def test_only_the_items_and_values_without_another_holder_are_erased(tmp_path, paths):
    options = LONG | {"time": "at", "session_gap": "30m", "by": "group", "append": True, "partition_size": "8KB"}
    log = make_session_log(0, 1)
    bigtx.ingest(log, tmp_path / "store", day="2026-03-01", **options)
    bigtx.run(tmp_path / "store", result := tmp_path / "result", clusters=3, repulsion=2, partition_size="8KB")
    bigtx.ingest(make_session_log(1, 2), tmp_path / "store", day="2026-03-02", **options)
    items, profiles = read_model_items(result), pd.read_parquet(result / "profiles.parquet")
    assert {"own-0.", "pair-0.", "pair-1."} <= items
    for subjects in (["user0", "user2", "user3", "user9"], ["user1"]):  # the second has the last holder of two texts
        forget_subjects(tmp_path, paths, *subjects)
        log = log[~log.user.isin(subjects)]
        assert read_model_items(result) == items & set(log["item"])
        expected_profiles = profiles[(profiles.column == "day") | profiles.value.isin(log.group)]
        assert pd.read_parquet(result / "profiles.parquet").equals(expected_profiles.reset_index(drop=True))
    for text in ("user0@", "own-0.", "pair-0.", "pair-1.", "topic-0"):
        assert [file for path in paths for file in find_files_containing(tmp_path / path, text)] == []


def test_an_item_stays_if_someone_else_holds_it_in_a_later_append(tmp_path):
    bigtx.ingest(write_rows(tmp_path / "1.csv", [*make_background_rows(), ("ann", "rare")]), tmp_path / "store", **LONG)
    bigtx.clope(tmp_path / "store", tmp_path / "result", **CLOPE)
    bigtx.ingest(write_rows(tmp_path / "2.csv", [("bob", "rare")]), tmp_path / "store", append=True)
    forget_subjects(tmp_path, ["store", "result"], "ann")
    assert "rare" in read_model_items(tmp_path / "result")
    forget_subjects(tmp_path, ["store", "result"], "bob")
    assert "rare" not in read_model_items(tmp_path / "result")


def test_a_profile_value_that_equals_an_id_stays(tmp_path):
    rows = [*make_background_rows(7), (7, "g0-1", 3)]
    bigtx.clope(write_rows(tmp_path / "in.csv", rows, "user,item,shop"), tmp_path / "out", by="shop", **LONG, **CLOPE)
    forget_subjects(tmp_path, ["out"], "7")
    assert set(pd.read_parquet(tmp_path / "out/profiles.parquet").value) == {"7"}


def test_a_result_keeps_no_text_of_items_outside_its_model(tmp_path):
    input_file = write_rows(tmp_path / "in.csv", [*make_background_rows(), ("u30", "typed-once")])
    bigtx.run(input_file, tmp_path / "result", clusters=2, repulsion=2, **LONG)
    assert find_files_containing(tmp_path / "result/holders", "typed-once") == []


def test_the_report_threshold_applies_to_the_remaining_persons(tmp_path):
    rows = make_background_rows("common-town")
    for index in range(6):
        rows += [(f"p{index}", item, "small-town") for item in ("g0-1", "g0-2", "g0-3", "g0-4", "rare-item")]
    input_file = write_rows(tmp_path / "in.csv", rows, "user,item,town")
    bigtx.clope(input_file, result := tmp_path / "result", by="town", **LONG, **CLOPE)
    forget_subjects(tmp_path, ["result"], "p0")
    assert [text in read_report(result) for text in ("rare-item", "small-town")] == [True, True]
    forget_subjects(tmp_path, ["result"], "p1")
    assert [text in read_report(result) for text in ("rare-item", "small-town", "g0-1")] == [False, False, True]
    assert "rare-item" in read_model_items(result)


def test_the_report_of_itemsets_is_recounted_in_its_store(tmp_path):
    rows = [(f"p{index}", "rare-item") for index in range(5)] + [(f"u{index}", "common-item") for index in range(9)]
    bigtx.ingest(write_rows(tmp_path / "in.csv", rows), tmp_path / "store", **LONG)
    bigtx.itemsets(tmp_path / "store", result := tmp_path / "result", top=5)
    assert "rare-item" in read_report(result)
    forget_subjects(tmp_path, ["store", "result"], "p0", "p1", "p2", "p3", "u0")
    assert [text in read_report(result) for text in ("rare-item", "common-item")] == [False, True]


def test_a_combination_of_common_items_is_recounted(tmp_path):
    rows = [(f"p{index}", item) for index in range(5) for item in ("tea", "jam")]
    rows += [(f"{item}{index}", item) for index in range(5) for item in ("tea", "jam")]
    bigtx.ingest(write_rows(tmp_path / "in.csv", rows), tmp_path / "store", **LONG)
    bigtx.itemsets(tmp_path / "store", result := tmp_path / "result", top=1, min_length=2)
    assert '"items":["' in read_report(result)
    forget_subjects(tmp_path, ["store", "result"], "p0")
    assert '"items":["' not in read_report(result)


@pytest.mark.parametrize("version", ["format-1", "format-2"])
def test_an_old_result_loses_only_what_its_store_shows_to_be_the_subjects(tmp_path, version):
    shutil.copytree(FIXTURES / version, tmp_path, dirs_exist_ok=True)
    baskets, items = read_store_contents(tmp_path / "store"), read_model_items(tmp_path / "run")
    item = min(items)
    subjects = [user for user, basket in baskets.items() if item in basket]
    summary = forget_subjects(tmp_path, ["run"], *subjects)
    assert summary["removed"][0]["needs_store"]
    assert read_model_items(tmp_path / "run") == items
    assert set(read_assignments(tmp_path / "run").index).isdisjoint(subjects)
    summary = forget_subjects(tmp_path, ["run", "store"], *subjects)
    assert "needs_store" not in summary["removed"][0]
    remaining_items = {item for user, basket in baskets.items() if user not in subjects for item in basket}
    assert read_model_items(tmp_path / "run") == items & remaining_items
    assert find_files_containing(tmp_path / "run", f'"{item}"') == []
    bigtx.run(tmp_path / "store", tmp_path / "run", overwrite=True, repulsion=2)


def test_a_pattern_reaches_the_files_of_killed_runs(tmp_path):
    write_file(tmp_path / "topics/.2026-03-01.work/run-0123-4567/records", "zelda")
    write_file(tmp_path / "topics/2026-03-02/.bigtx-new-0123456789abcdef/assignments/part", "zelda")
    write_file(tmp_path / "topics/store/data/1-0123456789abcdef/transactions/part", "zelda")
    unrelated_file = write_file(tmp_path / ".other.work/run-0123-4567/records", "someone")
    summary = forget_subjects(tmp_path, ["topics/*"], "zelda")
    assert [removed["kind"] for removed in summary["removed"]] == ["unfinished"] * 3
    assert list((tmp_path / "topics").iterdir()) == []
    assert unrelated_file.exists()


@pytest.mark.parametrize("paths", [["store"], ["store", "topics/*"]])
def test_a_run_that_read_the_store_before_the_request_commits_nothing(tmp_path, monkeypatch, paths):
    input_file = write_rows(tmp_path / "in.csv", [*make_background_rows(), ("zelda", "g0-1")])
    bigtx.ingest(input_file, tmp_path / "store", **LONG)
    write_result = fit.write_result

    def write_and_forget(*arguments):
        summary = write_result(*arguments)
        forget_subjects(tmp_path, paths, "zelda")
        return summary

    monkeypatch.setattr(fit, "write_result", write_and_forget)
    with pytest.raises(bigtx.RunError):
        bigtx.clope(tmp_path / "store", tmp_path / "topics/new", **CLOPE)
    assert find_files_containing(tmp_path, "zelda") == []


def test_a_run_that_starts_during_the_request_is_noticed(tmp_path, monkeypatch):
    input_file = write_rows(tmp_path / "in.csv", [*make_background_rows(), ("zelda", "g0-1")])
    bigtx.ingest(input_file, tmp_path / "store", **LONG)
    bigtx.clope(tmp_path / "store", tmp_path / "topics/1", **CLOPE)
    with monkeypatch.context() as patch:
        patch.setattr(
            forget, "_edit_result", lambda *_: bigtx.clope(tmp_path / "store", tmp_path / "topics/2", **CLOPE)
        )
        with pytest.raises(bigtx.RunError, match="topics/2"):
            forget_subjects(tmp_path, ["store", "topics/*"], "zelda")
    forget_subjects(tmp_path, ["store", "topics/*"], "zelda")
    assert find_files_containing(tmp_path, "zelda") == []
    assert list_hidden_files(tmp_path / "topics") == []


@pytest.mark.parametrize("subject", ["zelda", "990077"])
def test_a_saved_condition_is_hashed_and_still_applies(tmp_path, subject):
    options = LONG | {"where": [f"user!={subject}", "item!=g1-1"]}
    input_file = write_rows(tmp_path / "1.csv", [*make_background_rows(), (subject, "g0-1")])
    bigtx.ingest(input_file, tmp_path / "store", **options)
    bigtx.clope(tmp_path / "store", tmp_path / "out/of-store", **CLOPE)
    bigtx.itemsets(tmp_path / "store", tmp_path / "out/itemsets", top=3)
    bigtx.clope(input_file, tmp_path / "out/of-file", **options, **CLOPE)
    forget_subjects(tmp_path, ["store", "out/*"], subject)
    assert find_files_containing(tmp_path, subject) == []
    for number, given_options in ((2, {}), (3, options)):
        later_file = write_rows(tmp_path / f"{number}.csv", [(subject, "g0-1"), (f"new{number}", "g0-1")])
        bigtx.ingest(later_file, tmp_path / "store", append=True, **given_options)
    bigtx.assign(tmp_path / "out/of-file", later_file, tmp_path / "assigned")
    assert list(read_assignments(tmp_path / "assigned").index) == ["new3"]
    assert {"new2", "new3"} <= read_store_contents(tmp_path / "store").keys()
    assert find_files_containing(tmp_path, subject) == []


@pytest.mark.parametrize("key_columns", [["u", "n"], ["n", "u"]])
def test_one_part_of_a_composite_id_is_matched(tmp_path, key_columns):
    rows = [*make_background_rows(1), ("zel|da", "secret", 1), ("zel|da", "secret", 2), ("zel", "g0-1", 1)]
    input_file, options = write_rows(tmp_path / "in.csv", rows, "u,item,n"), {"id": key_columns, "item": "item"}
    bigtx.ingest(input_file, tmp_path / "store", **options)
    bigtx.clope(tmp_path / "store", tmp_path / "result", **CLOPE)
    assert forget_subjects(tmp_path, ["store", "result"], "zel|da")["not_found"] == 0
    bigtx.ingest(input_file, tmp_path / "store", force=True, **options)
    assert find_files_containing(tmp_path, "secret") == []
    assert len(read_store_contents(tmp_path / "store")) == len(read_assignments(tmp_path / "result")) == 41


def test_other_parts_of_a_composite_id_are_not_taken_for_the_person(tmp_path):
    rows = [(1, 2, "tea"), (2, 1, "jam"), (2, 3, "egg")]
    for name, column in (("named", "customer"), ("unnamed", "c")):
        input_file = write_rows(tmp_path / f"{name}.csv", rows, f"{column},n,item")
        bigtx.ingest(input_file, tmp_path / name, id=[column, "n"], item="item")
    forget_subjects(tmp_path, ["named"], "1", "3")
    assert sorted(read_store_contents(tmp_path / "named")) == ["2|1", "2|3"]
    with assert_refused("occur in both 'c' and 'n'"):
        forget_subjects(tmp_path, ["unnamed"], "1")
    forget_subjects(tmp_path, ["unnamed"], "1|2")
    assert sorted(read_store_contents(tmp_path / "unnamed")) == ["2|1", "2|3"]


DAY_1, DAY_2, DAY_3 = ({"day": f"2026-03-0{day}"} for day in (1, 2, 3))


@pytest.mark.parametrize(
    ("first_options", "file_name", "options"),
    [
        (DAY_2, "first.csv", {"append": True, "replace": True}),
        (DAY_2, "first.csv", {"append": True, "force": True}),
        (DAY_2, "late.csv", {"append": True} | DAY_2),
        (DAY_2, "backfill.csv", {"append": True} | DAY_1),
        (DAY_2, "first.csv", {"force": True}),
        ({}, "first.csv", {"append": True, "replace": True}),
        ({}, "first.csv", {"overwrite": True}),
    ],
)
def test_a_forgotten_id_stays_out_of_earlier_files_and_days(tmp_path, first_options, file_name, options):
    store, rows = tmp_path / "store", [("zelda@x.org", "secret"), ("zelda@x.org", "bad", "row"), ("bob", "tea")]
    reading = LONG | {"skip_bad_rows": True}
    bigtx.ingest(write_rows(tmp_path / "first.csv", rows), store, append=True, **reading, **first_options)
    forget_subjects(tmp_path, ["store"], "zelda@x.org")
    forget_subjects(tmp_path, ["store"], "someone else")
    summary = bigtx.ingest(write_rows(tmp_path / file_name, [*rows, ("cy", "jam")]), store, **reading, **options)
    assert read_store_contents(store) == {"bob": {"tea"}, "cy": {"jam"}}
    assert summary["left_out"]["entries_forgotten"] == 1
    assert find_files_containing(store, "zelda") == find_files_containing(store, "secret") == []
    new_file = write_rows(tmp_path / "new.csv", [("zelda@x.org", "egg")])
    bigtx.ingest(new_file, store, append=True, **(DAY_3 if first_options else {}))
    assert read_store_contents(store)["zelda@x.org"] == {"egg"}


def test_a_forgotten_id_stays_out_of_a_replaced_frame(tmp_path):
    frame = pd.DataFrame({"user": ["zelda", "bob"], "item": ["secret", "tea"]})
    bigtx.ingest(frame, tmp_path / "store", append=True, **LONG, **DAY_1)
    forget_subjects(tmp_path, ["store"], "zelda")
    bigtx.ingest(frame.replace("tea", "jam"), tmp_path / "store", append=True, replace=True, **DAY_1)
    assert read_store_contents(tmp_path / "store") == {"bob": {"jam"}}


def test_two_stores_hash_an_id_differently(tmp_path):
    input_file, digests = write_rows(tmp_path / "in.csv", [("zelda", "tea"), ("bob", "tea")]), set()
    for name in ("a", "b"):
        bigtx.ingest(input_file, tmp_path / name, **LONG)
        forget_subjects(tmp_path, [name], "zelda")
        manifest = json.loads((tmp_path / name / "manifests/00000002.json").read_text())
        digests.update(manifest["erasures"]["requests"][0]["digests"])
    assert len(digests) == 2


@pytest.mark.parametrize("paths", [["store", "result"], ["result"]])
def test_persons_are_removed_from_shared_transactions(tmp_path, paths):
    rows = [(user, item, f"of-{user}") for user, item in make_background_rows()]
    rows += [("own-query", "secret-1", "zelda"), ("u0", "secret-2", "zelda"), ("u1", "g0-1", "zelda")]
    input_file = write_rows(tmp_path / "in.csv", rows, "query,item,who")
    options = {"id": "query", "item": "item", "person": "who"}
    bigtx.ingest(input_file, store := tmp_path / "store", **options)
    bigtx.clope(store, result := tmp_path / "result", **CLOPE)
    assert forget_subjects(tmp_path, paths, "zelda")["not_found"] == 1
    assert forget_subjects(tmp_path, paths, "zelda", option="persons")["not_found"] == 0
    expected = pd.DataFrame(make_background_rows()).groupby(0)[1].agg(set).to_dict()
    assert set(read_assignments(result).index) == expected.keys()
    assert read_model_items(result) == set().union(*expected.values())
    if "store" in paths:
        assert read_store_contents(store) == expected
        bigtx.ingest(input_file, store, force=True, **options)
        assert read_store_contents(store) == expected
    for text in ("zelda", "secret-", "own-query"):
        assert [file for path in paths for file in find_files_containing(tmp_path / path, text)] == []


def test_persons_are_ids_where_the_id_is_the_person(tmp_path):
    bigtx.ingest(write_rows(tmp_path / "in.csv", [("zelda", "tea"), ("bob", "tea")]), tmp_path / "store", **LONG)
    forget_subjects(tmp_path, ["store"], "zelda", option="persons")
    assert read_store_contents(tmp_path / "store") == {"bob": {"tea"}}


def test_persons_need_a_column_of_persons(tmp_path):
    input_file = write_rows(tmp_path / "in.csv", [(1, "tea")], "invoice,item")
    bigtx.ingest(input_file, tmp_path / "store", id="invoice", item="item")
    with assert_refused("records no column of persons"):
        forget_subjects(tmp_path, ["store"], "1", option="persons")
    with assert_refused("not both"):
        bigtx.forget(tmp_path / "store", ids=tmp_path / "subjects.txt", persons=tmp_path / "subjects.txt")
    assert read_store_contents(tmp_path / "store") == {"1": {"tea"}}


def test_large_order_leaves_the_summary_with_its_person(tmp_path):
    rows = [(f"u{index}", "tea", 10) for index in range(50)] + [("zelda", "tea", 876_543)]
    input_file = write_rows(tmp_path / "in.csv", rows, "id,item,price")
    summary = bigtx.utility(input_file, result := tmp_path / "result", **PRICED)
    assert summary["large_orders_utility"] == 876_543
    saved_summary = json.loads((result / "summary.json").read_text())
    saved_summary["top_large_orders"] = [{"utility": 876_543, "returned": 0, "length": 1, "items": ["tea"]}]  # format 2
    write_file(result / "summary.json", json.dumps(saved_summary))
    for _ in range(2):
        forget_subjects(tmp_path, ["result"], "zelda")
        summary = bigtx.info(result)
        assert (summary["large_orders"], summary["large_orders_utility"], summary["shared_utility"]) == (0, 0, 500)
        assert "top_large_orders" not in summary
        assert "876,543" not in read_report(result)
