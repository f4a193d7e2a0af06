"""Renders report.html from a result's own files, without the values in its command that could identify a person."""

import re
import shlex
from functools import cache

import msgspec
from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from bigtx.errors import escape_unprintable
from bigtx.options.input import Condition
from bigtx.report.charts import render_chart
from bigtx.report.content import PageContent, truncate_text
from bigtx.results.description import BarChart
from bigtx.results.privacy import MIN_PERSONS, is_person_column_name
from bigtx.results.summary import Summary, describe_summary
from bigtx.utils import filesystem

MAX_DATA_BYTES = 4_500_000  # leaves the page under 5 MB, the smallest common limit of mail servers
MAX_COMMAND_LENGTH = 20_000
REDACTED = "…"


@cache
def _load_template() -> Template:
    environment = Environment(loader=PackageLoader("bigtx.report", "."), autoescape=True, undefined=StrictUndefined)
    return environment.get_template("page.html")


def write_report(directory: str, summary: Summary) -> None:
    description = describe_summary(summary, directory)
    stage_times = BarChart("Time of each stage", "In seconds.", list(summary.seconds), list(summary.seconds.values()))
    page = _load_template().render(
        summary=summary,
        description=description,
        escape_unprintable=escape_unprintable,
        command=escape_unprintable(_redact_command(summary)[:MAX_COMMAND_LENGTH]),
        source=truncate_text(_format_source_name(summary)),
        charts=list(map(render_chart, description.charts)),
        detail_charts=list(map(render_chart, [*description.detail_charts, stage_times])),
        data=_encode_content(PageContent.from_directory(directory, summary, description)),
        min_persons=MIN_PERSONS,
    )
    filesystem.write_bytes(f"{directory}/report.html", page.encode(errors="backslashreplace"))


def _encode_content(content: PageContent) -> str:
    """Return as much of `content` as fits in MAX_DATA_BYTES, as JSON that cannot end the script element around it."""
    fraction = 1.0
    while True:
        data = msgspec.json.encode(content.to_json(fraction)).replace(b"<", b"\\u003c")
        if len(data) <= MAX_DATA_BYTES:
            return data.decode()
        fraction *= max(0.5, 0.9 * MAX_DATA_BYTES / len(data))


def _format_source_name(summary: Summary) -> str:
    """The inputs list the data first, and then any earlier result and the files that options name."""
    first_input, *other_inputs = summary.fingerprint.inputs
    option_values = summary.fingerprint.options.values()
    other_files = [stamp for stamp in other_inputs if "identity" in stamp and stamp["path"] not in option_values]
    name = str(first_input["path"].rpartition("/")[2])
    return f"{name} and {len(other_files):,} more" if other_files and "identity" in first_input else name


def _redact_command(summary: Summary) -> str:
    """Return the command line without excluded items, and without what --where compares an id, item or person with."""
    words = iter(shlex.split(summary.command_line))
    public_words = []
    for word in words:
        flag, separator, value = word.partition("=")
        if flag in ("--where", "--exclude"):
            value = value if separator else next(words)
            public_words += [flag, _redact_condition(value, summary) if flag == "--where" else REDACTED]
        else:
            public_words.append(word)
    return shlex.join(public_words)


def _redact_condition(text: str, summary: Summary) -> str:
    """One option may name a column that another gives by number, so `read_as` is searched for names too."""
    column, operator, _ = Condition.from_expression(text)
    options = summary.fingerprint.options
    id_columns = options["id"] if isinstance(options.get("id"), list) else [options.get("id")]
    read_as = " ".join(re.findall(r"(?:ids|items) from ([^;]*)", summary.read_as or ""))
    private_columns = [*id_columns, options.get("item"), summary.person_column, *re.findall(r"'([^']*)'", read_as)]
    is_private = column.casefold() in {str(name).casefold() for name in private_columns}
    if is_private or column.isdecimal() or is_person_column_name(column):
        return f"{column}{operator}{REDACTED}"
    return text
