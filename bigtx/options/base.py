"""The base class of option groups, and the parsers of option values.

A parser takes command-line text or a Python value (NumPy scalars included) and returns the normalized value. For an
invalid one it raises ValueError with a description of the valid values, which completes "--option must be ...".
"""

import datetime
import difflib
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from typing import TYPE_CHECKING, Any, Self, cast, dataclass_transform

from bigtx.errors import InputError

MAX_EXACT_INTEGER = 2**53  # integers are parsed as floats, so that 1e6 is accepted
BYTES_PER_UNIT = {
    "": 1, "b": 1,
    "k": 10**3, "kb": 10**3, "kib": 2**10,
    "m": 10**6, "mb": 10**6, "mib": 2**20,
    "g": 10**9, "gb": 10**9, "gib": 2**30,
    "t": 10**12, "tb": 10**12, "tib": 2**40,
}  # fmt: skip
SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


class Parsed[Input, Value]:
    """Tells type checkers that a field accepts an `Input` and then holds a `Value`. It is never instantiated."""

    if TYPE_CHECKING:

        def __get__(self, instance: object, owner: object) -> Value: ...
        def __set__(self, instance: object, value: Input) -> None: ...


type Parser = Callable[[Any], Any]
type StrPath = str | os.PathLike[str]
type OneOrMany = str | int | list[str] | list[int] | tuple[str | int, ...]
type OptionalPath = Parsed[StrPath | None, str | None]
type OptionalDate = Parsed[datetime.date | str | None, str | None]
type Quantity = Parsed[int | str, int]  # bytes or seconds, or text with a unit such as "4GB" or "30m"
type OptionalQuantity = Parsed[int | str | None, int | None]
type Repeated = Parsed[OneOrMany, tuple[str, ...]]
type OptionalRepeated = Parsed[OneOrMany | None, tuple[str, ...] | None]


def option(default: Any, parse: Parser, help: str, metavar: str | None = None) -> Any:
    """Declare a field of an `Options` class. If `default` is None, `help` must end with what that means."""
    return field(default=default, metadata={"parse": parse, "help": help, "metavar": metavar})


@dataclass_transform(kw_only_default=True)
class Options:
    """A group of options, parsed and validated on construction. A subclass's docstring is its title in --help."""

    def __init_subclass__(cls, kw_only: bool = True) -> None:
        """Make each subclass a frozen dataclass. With `kw_only=False`, its own fields are positional."""
        dataclass(frozen=True, kw_only=kw_only)(cls)

    def __post_init__(self) -> None:
        for name, option_field in self.get_fields().items():
            value = getattr(self, name)
            try:
                object.__setattr__(self, name, _parse_value(option_field, value))
            except ValueError as error:
                raise InputError(f"{format_flag(name)} must be {error}, not {value!r}.") from None
        for group in type(self).__mro__:
            if check_combination := vars(group).get("check_combination"):
                check_combination(self)

    def check_combination(self) -> None:
        """Raise InputError for an invalid combination. Every base class's version runs, without a call of super()."""

    @classmethod
    def get_fields(cls) -> dict[str, Field[Any]]:
        """Return the fields that were declared with `option`, by name."""
        return {member.name: member for member in fields(cast(Any, cls)) if "parse" in member.metadata}

    @classmethod
    def get_path_options(cls) -> list[str]:
        return [name for name, member in cls.get_fields().items() if member.metadata["parse"] is parse_path]

    @classmethod
    def from_attributes(cls, source: object) -> Self:
        """Build this group from the attributes of `source`, with defaults for those that it lacks."""
        return cls(**{name: getattr(source, name) for name in cls.get_fields() if hasattr(source, name)})

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.get_fields()}

    def get_non_defaults(self) -> dict[str, Any]:
        """Return the options that differ from their defaults."""
        defaults = {name: _parse_value(member, member.default) for name, member in self.get_fields().items()}
        return {name: value for name, value in self.to_dict().items() if value != defaults[name]}


def _parse_value(option_field: Field[Any], value: Any) -> Any:
    if value is None and option_field.default is None:
        return None
    return option_field.metadata["parse"](value)


def format_flag(name: str) -> str:
    """Return --min-count for min_count."""
    return "--" + name.replace("_", "-")


def reject_unknown_names(names: Iterable[str], valid_names: Sequence[str], kind: str) -> None:
    """Raise InputError for the first name that is not in `valid_names`, and suggest the closest match."""
    for name in names:
        if name not in valid_names:
            matches = difflib.get_close_matches(name, valid_names, n=1)
            hint = f"Did you mean {matches[0]!r}?" if matches else f"Valid names: {', '.join(valid_names)}."
            raise InputError(f"{name!r} is not a valid {kind}. {hint}")


def parse_bool(value: Any) -> bool:
    if value not in (True, False):
        raise ValueError("true or false")
    return bool(value)


def parse_text(value: Any) -> str:
    if isinstance(value, bool | list | tuple | dict) or value in (None, ""):
        raise ValueError("some text")
    return str(value)


def parse_path(value: Any) -> str:
    """Like `parse_text`, but marks the option for `Options.get_path_options`."""
    return parse_text(value)


def parse_texts(value: Any) -> tuple[str, ...]:
    """Parse an option that may be repeated."""
    return tuple(map(str, value if isinstance(value, list | tuple) else [value]))


def parse_text_or_texts(value: Any) -> str | tuple[str, ...]:
    """Parse an option that may be repeated, but that stays a plain string if it has one value."""
    values = tuple(map(parse_text, value if isinstance(value, list | tuple) and value else [value]))
    return values if len(values) > 1 else values[0]


def parse_date(value: Any) -> str:
    try:
        return datetime.date.fromisoformat(str(value)).isoformat()
    except ValueError:
        raise ValueError("a day such as 2026-03-31") from None


def parse_size(value: Any) -> int:
    return _parse_quantity(value, BYTES_PER_UNIT, "a size such as 750MB or 4GiB")


def parse_duration(value: Any) -> int:
    return _parse_quantity(value, SECONDS_PER_UNIT, "a duration such as 90s, 30m or 2h")


def _parse_quantity(value: Any, units: Mapping[str, int], expected: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([a-z]*)", str(value).strip().lower())
    if not match or match[2] not in units:
        raise ValueError(expected)
    quantity = float(match[1]) * units[match[2]]
    if quantity < 1:
        raise ValueError(expected)
    return round(quantity)


def make_choice_parser(*choices: str) -> Parser:
    def parse_choice(value: Any) -> str:
        choice = str(value).lower()
        if choice not in choices:
            raise ValueError(" or ".join(choices))
        return choice

    return parse_choice


def make_float_parser(*, allow_zero: bool, maximum: float = math.inf) -> Parser:
    expected = "a number of at least 0" if allow_zero else "a number above 0"
    if maximum < math.inf:
        expected += f" and at most {maximum:g}"

    def parse_float(value: Any) -> float:
        number = _to_float(value)
        if not (math.isfinite(number) and 0 <= number <= maximum) or (number == 0 and not allow_zero):
            raise ValueError(expected)
        return number

    return parse_float


def make_int_parser(minimum: int = 1) -> Parser:
    def parse_int(value: Any) -> int:
        number = _to_float(value)
        if not (number.is_integer() and minimum <= number <= MAX_EXACT_INTEGER):
            raise ValueError(f"a whole number of at least {minimum}")
        return int(number)

    return parse_int


def _to_float(value: Any) -> float:
    """Return NaN for a bool, and for anything that is not a number."""
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except TypeError, ValueError:
        return math.nan


def make_auto_parser(parse: Parser) -> Parser:
    def parse_or_auto(value: Any) -> Any:
        try:
            return "auto" if str(value).lower() == "auto" else parse(value)
        except ValueError as error:
            raise ValueError(f"auto or {error}") from None

    return parse_or_auto


parse_positive_int = make_int_parser(minimum=1)
parse_non_negative_int = make_int_parser(minimum=0)
parse_positive_float = make_float_parser(allow_zero=False)
parse_non_negative_float = make_float_parser(allow_zero=True)
parse_fraction = make_float_parser(allow_zero=True, maximum=1)
parse_positive_fraction = make_float_parser(allow_zero=False, maximum=1)
