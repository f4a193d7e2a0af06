import shlex

from bigtx.cli import build_parser
from bigtx.options.arguments import RunArguments


def test_command_line_parses_to_equal_arguments():
    options = {"id": ["user", "day"], "separator": "\t", "header": False, "missing": "-x", "memory_limit": "4GB"}
    arguments = RunArguments(["a b.csv", "c.csv"], "out", **options)
    keywords = vars(build_parser().parse_args(shlex.split(arguments.format_command_line())[1:]))
    assert keywords.pop("command") == "run"
    assert RunArguments(**keywords) == arguments
