import pytest

import bigtx
from tests.helpers import run_command
from tests.results.helpers import SALES_OPTIONS, read_table, write_sales


@pytest.fixture(scope="module")
def demo_stdout(demo):
    return run_command("info", demo).stdout


@pytest.mark.parametrize("text", ["clusters cover", "clear structure", "ski resorts"])
def test_findings_precede_method_section(demo_stdout, text):
    findings, _ = demo_stdout.split("Method:")
    assert text in findings


@pytest.mark.parametrize("term", ["bits", "lognormal", "repulsion", "profit", "CLOPE"])
def test_technical_terms_are_only_in_method_section(demo_stdout, term):
    findings, method = demo_stdout.split("Method:")
    assert term in method
    assert term not in findings


def test_method_section_has_no_negative_zero(demo_stdout):
    _, method = demo_stdout.split("Method:")
    assert "-0.00" not in method


def test_priced_result_shows_utilities_and_their_caveat(tmp_path):
    write_sales(tmp_path / "in.csv")
    bigtx.run(tmp_path / "in.csv", tmp_path / "out", **SALES_OPTIONS)
    stdout = run_command("info", tmp_path / "out").stdout
    first_cluster = read_table(tmp_path / "out", "clusters").iloc[0]
    assert "which items were bought, not how many" in stdout
    assert "upwards" in stdout
    assert f"{first_cluster.utility:,.2f}  {first_cluster.utility_share:.1%}" in stdout
