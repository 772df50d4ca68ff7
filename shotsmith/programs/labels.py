"""Closed sets of answers."""

import enum
from typing import Any, Literal, get_args, get_origin


def closed_set(annotation: Any) -> list[Any] | None:
    """The values that a `Literal`, `bool` or `Enum` field can take, or None for any other type."""
    if annotation is bool:
        return [True, False]
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    if isinstance(annotation, enum.EnumMeta):
        return list(annotation)
    return None


def label_text(value: Any) -> str:
    """A label as a prompt spells it."""
    return str(value.value if isinstance(value, enum.Enum) else value)
