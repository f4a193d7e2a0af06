"""Converts dataclasses to JSON and back, for summaries, checkpoints and saved settings. Field names are the keys."""

from dataclasses import MISSING, field, fields, is_dataclass
from typing import Any, cast, get_args, get_type_hints

import msgspec

Json = dict[str, Any]


def make_inline_field(default: Any = MISSING) -> Any:
    """Declare a dataclass field whose own keys are written beside those of its parent, rather than nested."""
    return field(default=default, metadata={"inline": True})


def to_json(value: Any) -> Any:
    """Return `value` as plain lists and dicts. A field that defaults to None is omitted while it is None."""
    if isinstance(value, dict):
        return {key: to_json(element) for key, element in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(element) for element in value]
    if not is_dataclass(value):
        return value.tolist() if hasattr(value, "tolist") else value
    document: Json = {}
    for declared_field in fields(value):
        field_value = getattr(value, declared_field.name)
        if field_value is None and declared_field.default is None:
            continue
        if declared_field.metadata.get("inline"):
            document |= to_json(field_value)
        else:
            document[declared_field.name] = to_json(field_value)
    return document


def from_json[T](value_type: type[T], document: Any, **field_values: Any) -> T:
    """Build a `value_type` from `document`, with `field_values` as they are. Unknown keys are ignored.

    An optional inline field is present if `document` has all of the keys that its type requires.
    """
    if not is_dataclass(value_type):
        return msgspec.convert(document, value_type)
    type_hints = get_type_hints(value_type)
    for declared_field in fields(value_type):
        name = declared_field.name
        if name in field_values:
            continue
        if declared_field.metadata.get("inline"):
            inline_type = next(iter(get_args(type_hints[name])), type_hints[name])  # X from `X | None`
            if declared_field.default is not None or _get_required_keys(inline_type) <= document.keys():
                field_values[name] = from_json(inline_type, document)
        elif name in document:
            field_values[name] = from_json(type_hints[name], document[name])
    return cast(T, value_type(**field_values))


def _get_required_keys(value_type: Any) -> set[str]:
    return {
        declared_field.name
        for declared_field in fields(value_type)
        if declared_field.default is MISSING
        and declared_field.default_factory is MISSING
        and not declared_field.metadata.get("inline")
    }
