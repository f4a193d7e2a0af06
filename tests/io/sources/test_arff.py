from tests.helpers import ingest_transactions, write_file


def test_sparse_rows_omit_default_values(tmp_path):
    head = "% note\n@RELATION r\n@attribute 'whole milk' {f,t}\n@attribute jam {f,t}\n@DATA\n"
    assert ingest_transactions(write_file(tmp_path / "a.arff", head + "{0 t}\n% more\n{1 't'}\n{}\n")) == {
        "1": {"whole milk=t"},
        "2": {"jam=t"},
        "3": set(),
    }
