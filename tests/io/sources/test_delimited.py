import gzip
import json

import pytest

import bigtx
from tests.helpers import LOG_OPTIONS, assert_refused, ingest_transactions, ingest_with_statistics, write_file
from tests.io.helpers import INPUTS, LONG, SHOP_COUNTS, SIMPLE, count_contents

pytestmark = pytest.mark.kernels


def test_skipped_lines_are_counted(tmp_path):
    file = write_file(tmp_path / "a.csv", "Title\nid,item\n1,a\n\n,b\n2,\nid,item\n1,b\n2,c\n")
    transactions, left_out = ingest_with_statistics(file, **LONG)
    assert transactions == SIMPLE
    assert sum(left_out.values()) == 5
    assert (
        left_out.items()
        >= {"title_lines": 1, "rows_without_id": 1, "rows_without_item": 1, "repeated_headers": 1}.items()
    )


@pytest.mark.parametrize("size", ["2kB", "128MB"])
def test_bad_rows_report_their_line_in_the_file(tmp_path, size):
    lines = ["id,item", *(f"{row},a" + (",extra" if row in (300, 900) else "") for row in range(2, 1000))]
    file, options = write_file(tmp_path / "a.csv", "\n".join(lines)), LONG | {"partition_size": size}
    with assert_refused("line 300"):
        ingest_transactions(file, **options)
    summary = bigtx.run(file, tmp_path / "out", skip_bad_rows=True, **options)
    rejects = [json.loads(line) for part in sorted((tmp_path / "out/rejects").iterdir()) for line in part.open()]
    assert [(reject["line"], reject["text"]) for reject in rejects] == [(300, "300,a,extra"), (900, "900,a,extra")]
    assert (summary["transactions"], summary["left_out"]["malformed_rows"]) == (996, 2)


def test_numeric_ids_followed_by_text_are_all_text(tmp_path):
    file = write_file(tmp_path / "a.csv", "id,item\n" + "".join(f"{n},a\n" for n in range(100_000)) + "C536379,a\n")
    transactions = ingest_transactions(file, partition_size="4MB", **LONG)
    assert len(transactions) == 100_001
    assert "C536379" in transactions


def test_truncated_gzip_file_commits_nothing(log, tmp_path):
    compressed = gzip.compress(log.read_bytes(), 1)
    with assert_refused(r"cut\.tsv\.gz is damaged or cut short"):
        bigtx.ingest(write_file(tmp_path / "cut.tsv.gz", compressed[:-2000]), tmp_path / "store", **LOG_OPTIONS)
    assert [path.name for path in tmp_path.iterdir()] == ["cut.tsv.gz"]


def test_late_comment_in_numeric_baskets_is_skipped(tmp_path):
    transactions, left_out = ingest_with_statistics(
        write_file(tmp_path / "a.txt", "1 2\n2 3 1\n3\n" * 9000 + "# the end\n")
    )
    assert count_contents(transactions)[:2] == (27_000, 3)
    assert left_out == {"comment_lines": 1}


def test_second_table_is_rejected_at_any_chunk_size(tmp_path):
    for size in range(260, 900, 48):
        transactions = ingest_transactions(
            INPUTS / "ua_second_table.csv", id=1, item=2, skip_bad_rows=True, partition_size=size * 4
        )
        assert count_contents(transactions) == SHOP_COUNTS
