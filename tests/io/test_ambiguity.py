import json
import re

import numpy as np
import pandas as pd
import pytest

import bigtx
from bigtx.io.ambiguity import format_preview
from tests.helpers import (
    assert_refused,
    ingest_transactions,
    write_file,
)
from tests.io.helpers import BASKETS, INPUTS, LONG, SHOP_COUNTS, WORDS, count_contents, parse_flags, to_csv, to_lines

ROWS = list(enumerate(BASKETS, 1))
SERIALIZED_BASKETS = {
    "movies": to_csv(
        [("movieId", "title", "genres"), *((n, f"Film {n}, The (19{n:02})", "|".join(b)) for n, b in ROWS)]
    ),
    "quoted cell": to_csv([("order", "items"), *((n, ", ".join(b)) for n, b in ROWS)]),
    "semicolons in a tsv": to_lines([("basket", "products"), *((n, ";".join(b)) for n, b in ROWS)], "\t"),
    "no header": to_lines(((n, ",".join(b)) for n, b in ROWS), ";"),
    "id first": to_lines((n, *b) for n, b in ROWS),
    "id first, with a header": to_lines(
        [("id", "item1", "item2", "item3", "item4", "item5"), *((n, *b) for n, b in ROWS)]
    ),
    "id and colon": "".join(f"{n}: {', '.join(b)}\n" for n, b in ROWS),
    "joined with +": to_lines([("order", "items"), *((n, " + ".join(b)) for n, b in ROWS)]),
    "arrows": to_lines(BASKETS, " -> "),
    "count first": to_lines((len(b), *b) for b in BASKETS),
    "date first": to_lines((f"2026-03-0{1 + n % 3}", *b) for n, b in ROWS),
    "a header for two": to_lines([("order", "items"), *((n, *b) for n, b in ROWS)]),
    "one heading": to_lines([["items"], *BASKETS]),
    "padded with 0": to_lines([*b, *[0] * (5 - len(b))] for b in BASKETS),
    "padded with nan": pd.DataFrame(BASKETS).to_csv(na_rep="nan", index=False),
    "pandas without an index": pd.DataFrame(BASKETS).to_csv(index=False),
    "printed arrays": pd.DataFrame({"items": map(np.array, BASKETS), "id": range(1, 41)}).to_csv(index=False),
    "printed sets": pd.DataFrame({"order": range(1, 41), "tags": list(map(set, BASKETS))}).to_csv(index=False),
    "printed lines": "".join(f"{b}\n" for b in BASKETS),
    "a printed series": pd.Series(BASKETS).to_csv(index=False),
    "printed without a header": pd.Series(BASKETS).to_csv(index=False, header=False),
    "arules": "items\n" + "".join("{" + ",".join(b) + "}\n" for b in BASKETS),
    "json in csv": to_csv([("order", "items"), *((n, json.dumps(b)) for n, b in ROWS)]),
    "spark lists": to_csv([("order", "items"), *((n, f"[{', '.join(b)}]") for n, b in ROWS)]),
    "flags beside an id": to_lines([("order", *WORDS), *((n, *(w in b for w in WORDS)) for n, b in ROWS)]),
    "ones and gaps": to_lines([WORDS, *(["1" if w in b else "" for w in WORDS] for b in BASKETS)], ";"),
    "commas in names": to_lines(BASKETS, ";").replace("whole milk", "whole, milk"),
}
UNCLEAR = "the layout is not clear"
# Each step is the refusal to expect, and the options that answer it. Without steps, a file is read with no options.
STEPS = {
    "movies": [(UNCLEAR, "--id movieId --item genres"), ("several items", "--split-items '|'")],
    "quoted cell": [(UNCLEAR, "--id order --item items"), ("several items", "--split-items ,")],
    "semicolons in a tsv": [(UNCLEAR, "--id basket --item products"), ("several items", "--split-items ';'")],
    "no header": [
        (UNCLEAR, "--id 1 --item 2"),
        ("looks like data", "--no-header"),
        ("several items", "--split-items ,"),
    ],
    "id first": [("look like a column", "--layout basket --id 1")],
    "id first, with a header": [
        ("like a header", "--layout basket --header"),
        ("like a column", "--layout basket --id 1"),
    ],
    "id and colon": [("an id and a colon", "--separator : --no-header --id 1 --item 2 --split-items ,")],
    "joined with +": [(UNCLEAR, "--id order --item items"), ("several items", "--split-items +")],
    "arrows": [("stands between its items", "--separator ' -> '")],
    "count first": [("look like a column", "--layout basket --drop 1")],
    "date first": [("look like a column", "--layout basket --drop 1")],
    "a header for two": [("like a header", "--layout basket --header"), ("like a column", "--layout basket --id 1")],
    "one heading": [("like a header", "--layout basket --header")],
    "padded with 0": [(UNCLEAR, "--layout basket"), ("pads its rows", "--missing 0")],
    "padded with nan": [
        (UNCLEAR, "--layout basket"),
        ("like a header", "--header"),
        ("pads its rows", "--missing nan"),
    ],
    "pandas without an index": [("like a header", "--layout basket --header")],
    "printed arrays": [(UNCLEAR, "--id id --item items")],
    "printed sets": [(UNCLEAR, "--id order --item tags")],
    "a printed series": [(UNCLEAR, "--item 1")],
    "printed without a header": [(UNCLEAR, "--no-header --item 1")],
    "json in csv": [(UNCLEAR, "--id order --item items")],
    "spark lists": [(UNCLEAR, "--id order --item items")],
}


def read_after_refusals(file, flags, steps):
    """Expect each refusal of `steps`, check that it names the options that answer it, and then add those to `flags`."""
    for evidence, answer in steps:
        with pytest.raises(bigtx.InputError) as caught:
            ingest_transactions(file, **parse_flags(flags))
        message = caught.value.format_for_command_line()
        assert evidence in message
        if evidence == UNCLEAR:  # the values are the user's to fill in
            assert set(re.findall(r"--[a-z-]+", answer)) <= set(re.findall(r"--[a-z-]+", message))
        else:
            assert answer in message
        flags += f" {answer}"
    return ingest_transactions(file, **parse_flags(flags))


@pytest.mark.parametrize("name", SERIALIZED_BASKETS)
def test_baskets_are_read_after_answering_each_refusal(tmp_path, name):
    transactions = read_after_refusals(
        write_file(tmp_path / "a.csv", SERIALIZED_BASKETS[name]), "", STEPS.get(name, [])
    )
    actual = {key: {item.replace(",", "") for item in items} for key, items in transactions.items()}
    assert actual == {str(number): set(basket) for number, basket in ROWS}


@pytest.mark.parametrize(
    ("name", "flags", "steps", "expected"),
    [
        ("order_pipe_items.csv", "", [(UNCLEAR, "--id order --item items --split-items '|'")], SHOP_COUNTS),
        ("order_pipe_items.csv", "--id order --item items", [("several items", "--split-items '|'")], SHOP_COUNTS),
        ("pandas_padded.csv", "", [("like a header", "--layout basket --header")], SHOP_COUNTS),
        ("quoted_baskets.csv", "", [(UNCLEAR, "--layout basket --split-items ,")], SHOP_COUNTS),
        ("quoted_baskets.csv", "--layout basket", [("several items", "--split-items ,")], SHOP_COUNTS),
        ("printed_lists.csv", "", [(UNCLEAR, "--id order --item items")], SHOP_COUNTS),
        ("printed_lists.csv", "--id order --item items --split-items ,", [], SHOP_COUNTS),
        ("one_hot.csv", "", [], (90, 15, 272)),
        ("member_date.csv", "--id member --id date --item item", [], SHOP_COUNTS),
        (
            "r_wide_na.csv",
            "",
            [(UNCLEAR, "--layout basket"), ("like a header", "--header"), ("pads its rows", "--missing NA")],
            SHOP_COUNTS,
        ),
        ("r_wide_na.csv", "--layout basket --header --drop 1 --missing NA", [], SHOP_COUNTS),
        ("table_split.csv", "--layout table --drop title --split-items '|'", [], (2, 3, 4)),
        ("ga_date_hour_minute.csv", "--id user --item page --time time --session-gap 30m", [], (2, 3, 3)),
        (
            "ua_second_table.csv",
            "--id 'Client ID' --item 'Search term'",
            [("second table", "--skip-bad-rows")],
            SHOP_COUNTS,
        ),
        (
            "ga4_export.csv",
            "--id 'Client ID' --item 'Search term' --quantity 'Event count' --skip-bad-rows",
            [("decimals or thousands", "--decimal .")],
            (*SHOP_COUNTS, 43_356),
        ),
        ("spmf_sequences.txt", "", [], (4, 7, 16)),
        ("double_colon.dat", "", [(UNCLEAR, "--no-header --id 1 --item 2")], (30, 9, 72)),
        ("double_colon.dat", "--separator :: --no-header --id 1 --item 2", [], (30, 9, 72)),
        ("bakery.csv", "", [(UNCLEAR, "--id Transaction --item Item")], SHOP_COUNTS),
        ("nested_events.jsonl", "--id user_id --item event_properties.query", [], (4, 9, 10)),
        ("ga4_items.jsonl", "--id user_pseudo_id --item items.item_id --price items.price", [], (6, 13, 19, 47.5)),
        ("spark_escapes.csv", "--id user --item query", [], (3, 5, 6)),
        ("currency.csv", "--id order --item item --quantity qty --price price", [], (2, 2, 3, 1210.5)),
    ],
)
def test_fixture_is_read_after_answering_each_refusal(name, flags, steps, expected):
    assert count_contents(read_after_refusals(INPUTS / name, flags, steps)) == expected


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (to_lines(b[:1] for b in BASKETS), {}, "not clear"),
        (to_lines(b[:1] for b in BASKETS), {"layout": "basket"}, "(?s)single items.*--separator"),
        (to_lines(([f"{w[:4]}:{len(w)}" for w in b] for b in BASKETS), " "), {}, "more than an item"),
        (SERIALIZED_BASKETS["movies"], {"layout": "basket"}, "columns, separated by ','|header|title"),
        (SERIALIZED_BASKETS["movies"], {"layout": "table", "id": 1, "drop": "title"}, "'genres' has several items"),
        (
            "a,b,age\n" + "1,0,31\n0,0,45\n0,1,52\n0,0,20\n0,0,22\n" * 3,
            {"layout": "onehot"},
            "'age' does not hold 0 and 1",
        ),
        ("id,item\n1,a\n", LONG | {"decimal": ","}, "--decimal is for prices"),
        ("id,item\n1,a\n", LONG | {"time_format": "iso"}, "--time-format needs --time"),
        ("id,item\n1,a\n", LONG | {"drop": "item"}, "--drop and --item name the same"),
        ("id,item\n1,a\n", LONG | {"bin": "id"}, "--bin belongs to"),
        ("a,b\n1,0\n0,1\n", {"split_items": "|"}, "--split-items belongs to"),
        ('{"id": 1, "item": "a"}\n', LONG | {"separator": ";"}, "--separator is for CSV|no column"),
        ('{"id": 1, "item": "a"}\n', LONG | {"quotes": False}, "--quotes is for CSV"),
        ("a,b\nb\n", {"layout": "basket", "drop": "x"}, "no column 'x'"),
        (
            'id,item,p\n1,a,1.5\n2,a,"2,5"\n',
            LONG | {"price": "p", "decimal": ".", "skip_bad_rows": True},
            "line 3.*decimal mark",
        ),
        (
            "id,item,at\n" + "1,a,13/04/2026\n1,a,14/04/2026\n1,a,04/13/2026\n",
            LONG | {"time": "at", "skip_bad_rows": True},
            "line 4.*time of the form",
        ),
        (
            "id,item\n" + "1,a\n" * 40_000 + '2,"27\\" screen"\n',
            LONG | {"skip_bad_rows": True},
            "line 40002.*--backslashes",
        ),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_ambiguous_input_and_unused_options_are_refused(tmp_path, content, options, message):
    with assert_refused(message):
        ingest_transactions(write_file(tmp_path / "a.txt", content), **options)


@pytest.mark.parametrize(
    "name", ["mushroom.csv", "epub_sessions.dat", "msweb_long.csv", "online_retail.csv.gz", "iris.csv"]
)
def test_public_files_with_columns_are_not_read_as_baskets(data, name):
    with assert_refused(r"(?s)layout is not clear.*The first rows.*--layout table"):
        ingest_transactions(data / name)


def test_log_without_options_is_not_read_as_baskets(log):
    with assert_refused(r"(?s)layout is not clear.*split at '\\t':\n +'AnonID' +'Query'.*--id COL --item COL"):
        ingest_transactions(log)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
def test_refusal_shows_the_parsed_rows(tmp_path, suffix):
    frame = pd.DataFrame({"user": ["u1", "u1", "u2"], "query": ["tea, green", "jam", "tea"]})
    serialized = {
        "csv": frame.to_csv(index=False),
        "parquet": frame.to_parquet(),
        "jsonl": frame.to_json(orient="records", lines=True),
    }
    with assert_refused("\n    'user'  'query'\n    'u1'    'tea, green'\n    'u1'    'jam'\n    'u2'    'tea'\n"):
        ingest_transactions(write_file(tmp_path / f"a.{suffix}", serialized[suffix]))


def test_refusal_of_a_wide_file_names_the_columns_beyond_the_preview(tmp_path):
    rows = [list("abcdefghijkl"), *([f"{name}{row}" for name in "abcdefghijkl"] for row in range(5))]
    with assert_refused("Its columns are 'a', .* 'l'"):
        ingest_transactions(write_file(tmp_path / "a.csv", to_lines(rows)))


def test_refusal_escapes_control_characters(tmp_path):
    file = write_file(tmp_path / "a.csv", 'user,query\n1,"\x1b[2J\u202e\nx"\n2,b\n')
    with pytest.raises(bigtx.InputError) as caught:
        ingest_transactions(file)
    assert r"'\x1b[2J\u202e\nx'" in caught.value.format_for_command_line()


def test_preview_truncates_cells_columns_and_rows():
    lines = format_preview([["x" * 1000, *"bcdefghijk"]] * 100).splitlines()
    assert lines[1:] == [f"    '{'x' * 29}…'  'b'  'c'  'd'  'e'  'f'  'g'  'h'  and 3 more"] * 5
