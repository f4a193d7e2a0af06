"""Runs the examples of the README and the walks, as they stand."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["README.md", "docs/query-log.md", "docs/retail.md"])
def test_the_examples_run(page, tmp_path, request):
    if page == "docs/retail.md":
        (tmp_path / "online_retail.csv.gz").symlink_to(request.getfixturevalue("data") / "online_retail.csv.gz")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    text = (ROOT / page).read_text()
    for name, job in re.findall(r"```toml\n# (\S+\.toml)\n(.*?)```", text, re.DOTALL):
        (tmp_path / name).write_text(job)
    for kind, code in re.findall(r"```(console|python)\n(.*?)```", text, re.DOTALL):
        arguments = ["sh", "-ec", code.replace("$ ", "")] if kind == "console" else [sys.executable, "-c", code]
        done = subprocess.run(arguments, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, code + done.stderr
    assert len(list(tmp_path.glob("**/report.html"))) >= 3


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
