"""Files of every text format, from detection to transactions or an error."""

# ruff: noqa: E501 (the tables have one case on each line)

from decimal import Decimal

import pytest

import bigtx
from tests.helpers import assert_refused, ingest_transactions, run_command, write_file
from tests.io.helpers import INPUTS, LONG, PRICED, SIMPLE, parse_flags

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ('id\titem\n1\t"cheap flights\n1\ta\n2\tb\n2\t12" pizza\n', LONG, {"1": {'"cheap flights', "a"}, "2": {"b", '12" pizza'}}),
        ('id\titem\n1\t"exact phrase"\n', LONG, {"1": {'"exact phrase"'}}),
        ('id\titem\n1\t"exact phrase"\n', LONG | {"quotes": True}, {"1": {"exact phrase"}}),
        ('id,item\n1,"cheap\n2,12" pizza\n', LONG | {"quotes": False}, {"1": {'"cheap'}, "2": {'12" pizza'}}),
        ('"id"\t"item"\n1\t"a"\n1\t"b"\n2\t"c"\n', LONG, SIMPLE),
        ('"id"\t"item"\n"1"\t1\t"a"\n"2"\t1\t"b"\n"3"\t2\t"c"\n', LONG, SIMPLE),
        ('"id" "item"\n1 "a"\n1 "b"\n2 "c"\n', LONG, SIMPLE),
        ("id\titem\tx\ty\n1\ta\n1\tb\t3\t4\nid\titem\tx\ty\n2\tc\n", LONG, SIMPLE),
        ("id,item\n1,a\n1,b\n\ufeffid,item\n2,c", LONG, SIMPLE),
        ("id,item\n7,NA\n07,null\n007,nan\n", LONG, {"7": {"NA"}, "07": {"null"}, "007": {"nan"}}),
        ("Sales report, March\n\nID;Item\r\n1;a\r\n1; b \r\n;\r\n 2;c\r\n", LONG, SIMPLE),
        ("\ufeffid|item\r1|a\r1|b\r2|c\r", LONG, SIMPLE),
        ("sep=;\nid;item;;\n1;a;;\n1;b;;\n2;c;;\n", LONG, SIMPLE),
        ('id, item\n1, "a, b"\n', LONG, {"1": {"a, b"}}),
        ("id   item\n1    a\n 1   b\n2\tc\n", LONG, SIMPLE),
        (b"id,note,item\n1,caf\xe9,a\n1,,b\n2,,c\n", LONG, SIMPLE),
        (b"id,item\n1,caf\xe9\n", LONG | {"encoding": "cp1252"}, {"1": {"café"}}),
        ("id,item\n1,\u00a0A B\n1,b  c\n", LONG | {"lowercase": True, "split_items": " "}, {"1": {"a", "b", "c"}}),
        ("sep=;\na;b\nc\n", {"layout": "basket"}, SIMPLE),
        ("id,item,at\n1,a,46094.5\n", LONG | {"time": "at", "session_gap": 60, "time_format": "excel"}, {"1@2026-03-13T12:00:00": {"a"}}),
        ("a a b\n", {"layout": "basket"}, {"1": {"a", "b"}}),
        ("1 1 2:6:1 2 3\n", {}, {"1": {"1": 3, "2": 3}}),
        ("a,b,,\n,,,\nc,,,\n", {"layout": "basket"}, SIMPLE),
        ('"a, b",c\n"say ""hi"""\n', {"layout": "basket"}, {"1": {"a, b", "c"}, "2": {'say "hi"'}}),
        ("Survey\n,x,y\n0,a,?\n1,,\n2,b,NA\n", {"layout": "table"}, {"1": {"x=a"}, "2": set(), "3": {"x=b", "y=NA"}}),
        ("x,y\na,NA\n?,c\n", {"layout": "table", "missing": "NA"}, {"1": {"x=a"}, "2": {"x=?", "y=c"}}),
        ("id;item;price\n1;a;2,55\n1;a;1.000,5\n", PRICED, {"1": {"a": Decimal("1003.05")}}),
        ('id,item,price\n1,a,"1,234.5"\n1,b,0.30000000000000004\n1,c,1e-3\n', PRICED, {"1": {"a": Decimal("1234.5"), "b": Decimal("0.3"), "c": Decimal("0.001")}}),
        ('{"id": 1, "item": "a"}\n\n{"ID": "1", "item": "b"}\n{"id": 2.0, "item": "c"}\n', LONG, SIMPLE),
        ('["a", "b"]\n["c"]\n', {}, SIMPLE),
    ],
)  # fmt: skip
def test_dialects_are_detected(tmp_path, content, options, expected):
    assert ingest_transactions(write_file(tmp_path / "in.txt", content), **options) == expected


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("id,item\n1,NA\nNA,b\n1,a\n", LONG | {"missing": "NA"}, {"1": {"a"}}),
        ("id,item\n1,?\n", LONG, {"1": {"?"}}),
        ("day,first,second\nMon,a,b\nTue,c\n", {"layout": "basket", "drop": "day"}, {"1": {"a", "b"}, "2": {"c"}}),
        (
            "a,b,item\nx|y,z,1\nx,y|z,2\nx\\,|z,3\n,z,4\n",
            {"id": ["a", "b"], "item": "item"},
            {"x\\|y|z": {"1"}, "x|y\\|z": {"2"}, "x\\\\|\\|z": {"3"}},
        ),
        (
            "Query\nred shoes\nred hat\nred shoes\n",
            {"id": "Query", "item": "Query", "split_items": "space"},
            {"red shoes": {"red", "shoes"}, "red hat": {"red", "hat"}},
        ),
        ('id||item\n1||"a||b"\n1||c|d\n', LONG | {"separator": "||"}, {"1": {"a||b", "c|d"}}),
        ("id¦item\n1¦é\n", LONG | {"separator": "¦"}, {"1": {"é"}}),
        ('id,item\n1,"a\\"b\\\\"\n1,c\\\\d\n', LONG, {"1": {'a"b\\', "c\\\\d"}}),
        ('id,item\n1,"C:\\"\n1,"b"\n', LONG, {"1": {"C:\\", "b"}}),
        (
            'id;item;p\n1;a;"1.200,50 €"\n1;b;-€3,00\n1;c;(2,00)\n',
            LONG | {"price": "p"},
            {"1": {"a": 1200.5, "b": -3, "c": -2}},
        ),
        ("id,item\n1,(not set)\n2,[deleted]\n", LONG, {"1": {"(not set)"}, "2": {"[deleted]"}}),
        ("tea,jam\nyes,\nno,X\nno,\n", {"layout": "onehot"}, {"1": {"tea"}, "2": {"jam"}, "3": set()}),
        ("user,tea,jam\nann,2,0\nbo,0,1\n", {"layout": "onehot"}, {"ann": {"tea": 2}, "bo": {"jam": 1}}),
        ("# note\n@CONVERTED_FROM_TEXT\n@ITEM=1=tea\n1 2\n% more\n2 3\n", {}, {"1": {"tea", "2"}, "2": {"2", "3"}}),
        ("# note\n1 2\n2 3\n", {"layout": "basket"}, {"1": {"1", "2"}, "2": {"2", "3"}}),
        ("1 2|100\n2 3 4|200\n", {}, {"1": {"1", "2"}, "2": {"2", "3", "4"}}),
        ("1 2:5:5 -2\n1 2:3:5 -2\n", {}, {"1": {"1": 5, "2": -2}, "2": {"1": 5, "2": -2}}),
        ("1 2:3:1 2:1700000000\n", {}, {"1": {"1": 1, "2": 2}}),
        ("<0> 1 2 -1 <1> 3 -1 -2\n", {}, {"1": {"1", "2", "3"}}),
        ("#a #b\n#b\n#b #c #a\n", {"layout": "basket"}, {"1": {"#a", "#b"}, "2": {"#b"}, "3": {"#a", "#b", "#c"}}),
        (
            "@relation r\n@attribute a {x,'5%'} % note\n@attribute b {y}\n"
            "@data % here\nx,y % first\n'5%',y, {2}\n{1 y},{0.5}\n",
            {},
            {"1": {"a=x", "b=y"}, "2": {"a=5%", "b=y"}, "3": {"b=y"}},
        ),
        ("@relation r\n@attribute a {0,1}\n@attribute b {0,1}\n@data\n0,1\n1,1\n", {}, {"1": {"b"}, "2": {"a", "b"}}),
        (
            '{"u": {"id": 1}, "e": {"q": "a"}}\n{"u": {"id": 1}, "e": {}}\n{"u": {"ID": 2}, "e": {"q": "b"}}\n',
            {"id": "u.id", "item": "E.q"},
            {"1": {"a"}, "2": {"b"}},
        ),
    ],
)
def test_options_and_format_edge_cases(tmp_path, content, options, expected):
    assert ingest_transactions(write_file(tmp_path / "a.txt", content), **options) == expected


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.csv", "", LONG, "input is empty"),
        ("a.csv", "id,item\n", LONG, "input is empty"),
        ("a.csv", "id,item\n,a\n", LONG, "empty.*1 rows without id"),
        ("a.csv", "user,query\n1,a\n", LONG, "no column 'id'. Its columns are 'user', 'query'"),
        ("a.csv", "id,item\n1,a\n\n2,b,c\n", LONG, "a.csv, line 4: it has 3 cells.*--skip-bad-rows"),
        ("a.csv", 'id,item\n1,"a\nb"\n2\n', LONG, "line 4: it ends before the column 'item'"),
        ("a.csv", 'id,item\n1,"cheap\n2,b\n3,12" pizza\n', LONG | {"skip_bad_rows": True}, "line 2: a quote.*--no-quotes"),
        ("a.csv", 'id,item\n1,a\n2,"b\n3,c\n', LONG, "line 3: a quote.*never closes"),
        ("a.csv", b"id,item\n1,a\n2,caf\xe9\n", LONG, "line 3.*--encoding"),
        ("a.dat", b"a b\ncaf\xe9\n", {"layout": "basket"}, "line 2.*--encoding"),
        ("a.jsonl", b'["a"]\n["caf\xe9"]\n', {}, "line 2.*--encoding"),
        ("a.csv", "id,item\n".encode("utf-16"), LONG, "--encoding utf-16"),
        ("a.xlsx", "PK", {}, r"\.xlsx.*Save the sheet as CSV"),
        ("a.json", '[\n{"a": 1},\n{"a": 2}\n]', {}, "not JSON Lines|line 1"),
        ("a.csv", "s1,d7\ns1,d8\ns2,d7\n", {"id": 1, "item": 2}, "(?s)looks like data.*--no-header"),
        ("a.csv", "user,page\n1,a\n1,b\n2,a\n", {}, "(?s)not clear.*'1' +'a'.*--id COL --item COL"),
        ("a.csv", "id,item,price\n1,a,2\n1,b,two\n", PRICED, "line 3: the price 'two' is not a number"),
        ("a.csv", "id,item,price\n1,a,\n", PRICED, "line 2: the price is empty"),
        ("a.csv", "id;item;price\n1;a;1.234\n", PRICED, "line 2.*--decimal"),
        ("a.csv", "id,item,price\n1,a,4e18\n2,a,4e18\n", PRICED, "pass the limit"),
        ("a.txt", "1 2:3:1 2\n1 2:4:1 2\n", {}, "line 2: its total is 4, but its utilities add up to 3"),
        ("a.csv", "# Exported today\n" + "a,b\nb\n" * 30, {"layout": "basket"}, "(?s)looks like a title.*--skip-lines 1"),
        ("a.csv", "id,item,at\n1,a,46094.5\n", LONG | {"time": "at", "session_gap": 60}, "--time-format excel"),
        ("a.txt", "1 2:3:3\n", {"layout": "spmf"}, "line 1: it has 2 items but 1 utilities"),
        ("a.arff", "@attribute a {x}\n@data\nx\nx,y\n", {}, "line 4.*1 attributes"),
        ("a.parquet", "PAR1 and then nothing", {}, "a.parquet is damaged"),
    ],
)  # fmt: skip
def test_invalid_input_reports_its_cause(tmp_path, name, content, options, message):
    with assert_refused(message):
        ingest_transactions(write_file(tmp_path / name, content), **options)


def test_repeated_option_is_refused(capsys):
    with pytest.raises(SystemExit):
        parse_flags("--item a --item b")
    assert "--item takes one value" in capsys.readouterr().err


def test_command_and_summary_describe_the_schema(tmp_path):
    flags = ("--id", "order", "--item", "items", "--split-items", "|")
    process = run_command("clope", INPUTS / "order_pipe_items.csv", *flags, "-o", tmp_path / "out")
    description = "Read as text separated by commas: items from 'items'; ids from 'order'; cells split at '|'."
    assert f"{description}\n" in process.stdout
    assert description in process.stderr
    summary = bigtx.info(tmp_path / "out")
    assert (summary["read_as"], summary["first_transaction"]) == (description, "'honey', 'tea'")
    late = write_file(tmp_path / "late.csv", "id,item,n\n" + "1,a,1\n" * 30_000 + "2,b,2.5\n")
    assert bigtx.ingest(late, tmp_path / "s", where="id>1", price="n", **LONG)["first_transaction"] == "'b' (2.5)"
