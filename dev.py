"""Sets up .venv if need be, and runs something in it. It needs only Python.

python3 dev.py demo          bigtx demo
python3 dev.py test [ARGS]   the tests
python3 dev.py TOOL [ARGS]   bigtx, ruff, mypy or anything else that is installed there
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
TOOLS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
SHORTCUTS = {"demo": ["bigtx", "demo"], "test": ["pytest", "-n", "2", "--dist", "worksteal"]}


def install(extra: str) -> None:
    stamp, expected = ENVIRONMENT / f"installed{extra}", (ROOT / "pyproject.toml").read_bytes()
    if stamp.exists() and stamp.read_bytes() == expected:
        return
    print(f"Installing bigtx into {ENVIRONMENT}", file=sys.stderr)
    venv.create(ENVIRONMENT, with_pip=True)
    subprocess.run([TOOLS / "python", "-m", "pip", "install", "--quiet", "--editable", f"{ROOT}{extra}"], check=True)
    stamp.write_bytes(expected)


if __name__ == "__main__":
    if sys.version_info < (3, 15):  # noqa: UP036
        sys.exit("bigtx needs Python 3.15 or later.")
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    tool, *arguments = SHORTCUTS.get(sys.argv[1], sys.argv[1:2]) + sys.argv[2:]
    install("" if tool == "bigtx" else "[test]")
    sys.exit(subprocess.run([TOOLS / tool, *arguments]).returncode)
