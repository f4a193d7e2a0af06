"""The exceptions that get a message instead of a traceback, and functions that make text safe to print.

Messages and help texts are written once, with options as flags: --min-count for an option itself, and `--decimal ,`
in backticks for something to type. Python callers see these as min_count and decimal=','.
"""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager

OPTION_PATTERN = re.compile(
    r"""
    `(?P<usage>--[a-z][^`\n]*)`
    | (?<![^\s(\[=])(?:'[^'\n]*'|"[^"\n]*")  # a quoted value, matched so that flags within it stay as they are
    | (?<![^\s(])--(?P<name>[a-z][a-z-]*)
    """,
    re.VERBOSE,
)
FLAG_PATTERN = re.compile(r"--[a-z][a-z-]*")
UNQUOTED_VALUE_PATTERN = re.compile(r"\d+(\.\d+)?|[A-Z]")  # a number, or a metavariable such as N
# In an Azure URL, the part before the @ is a container, not a user.
USER_INFO_PATTERN = re.compile(r"""(?P<container>\b(?:abfss?|wasbs?|az)://[^\s/:@'"]*@)|://[^\s/'"]*@""")
QUERY_PATTERN = re.compile(r"""(://[^\s?'"]*)\?[^\s'"]*=[^\s'"]*""")


class BigtxError(Exception):
    """Base class. `str(error)` names options as Python keywords."""

    def __str__(self) -> str:
        return format_as_keywords(super().__str__())

    def format_for_command_line(self) -> str:
        """Return the message with its options named as flags."""
        return format_as_flags(super().__str__())


class InputError(BigtxError, ValueError):
    """Invalid input or usage. The message gives the cause and the remedy."""


class RunError(BigtxError, RuntimeError):
    """A failure with valid input, caused by the cluster, the storage or a concurrent run."""


class DamagedError(InputError):
    """A file of a store or of a result is missing, truncated or corrupt."""


class TooLittleMemoryError(InputError):
    """The workers have too little memory for the data. Checkpoints remain valid for a rerun with more."""


class StorageError(RunError):
    """A disk or an object store has failed."""

    is_transient = False  # whether a retry may succeed


@contextmanager
def reject_surrogates() -> Iterator[None]:
    """Turn the failure to encode a lone surrogate as UTF-8 into an InputError. Also usable as a decorator."""
    try:
        yield
    except UnicodeEncodeError as error:
        if error.encoding != "utf-8":
            raise
        excerpt = error.object[max(0, error.start - 40) : error.end + 40]
        raise InputError(
            f"The text {excerpt!r} contains the lone surrogate {error.object[error.start]!r}, which is not valid "
            "Unicode. Decode its source with the right encoding, or replace the character."
        ) from None


def format_as_flags(text: str) -> str:
    """Return a message or a help text as the command line shows it."""
    return OPTION_PATTERN.sub(lambda match: match["usage"] or match[0], text)


def format_as_keywords(text: str) -> str:
    """Return a message or a help text with its flags spelled as Python keywords."""
    return OPTION_PATTERN.sub(_convert_flags, text)


def _convert_flags(match: re.Match[str]) -> str:
    if match["name"]:
        return match["name"].replace("-", "_")
    if not match["usage"]:
        return match[0]
    try:
        words = shlex.split(match["usage"])
    except ValueError:  # the backticks are part of a user's text
        return match[0]
    values_by_name: dict[str, list[str]] = {}
    for word in words:
        if FLAG_PATTERN.fullmatch(word) or not values_by_name:
            values = values_by_name.setdefault(word.removeprefix("--").replace("-", "_"), [])
        else:
            values.append(word if UNQUOTED_VALUE_PATTERN.fullmatch(word) else repr(word))
    return ", ".join(_format_keyword(name, values) for name, values in values_by_name.items())


def _format_keyword(name: str, values: list[str]) -> str:
    if not values:
        return f"{name.removeprefix('no_')}=False" if name.startswith("no_") else f"{name}=True"
    return f"{name}={values[0]}" if len(values) == 1 else f"{name}=[{', '.join(values)}]"


def redact_urls(text: str) -> str:
    """Remove passwords and signatures from any URL in the text."""
    without_user_info = USER_INFO_PATTERN.sub(lambda match: match["container"] or "://", text)
    return QUERY_PATTERN.sub(r"\1", without_user_info)


def escape_unprintable(text: str) -> str:
    """Escape control and format characters, which a terminal would interpret."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
