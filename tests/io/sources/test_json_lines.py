from tests.helpers import ingest_transactions, write_file


def test_named_key_is_found_beyond_the_head(tmp_path):
    views = '{"user": "a", "type": "view"}\n' * 5000
    write_file(tmp_path / "1.jsonl", views + '{"user": "a", "order": {"lines": [{"sku": "x"}, {"sku": "y"}]}}\n')
    write_file(tmp_path / "2.jsonl", views)
    assert ingest_transactions(tmp_path, id="user", item="order.lines.sku") == {"a": {"x", "y"}}
