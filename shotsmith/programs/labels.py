"""Closed sets of answers."""

import enum
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

NULL = "null"
"""How a prompt spells the answer None."""


def alternatives(annotation: Any) -> list[Any]:
    """The members of a union, or else the type itself."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return alternatives(arguments[0])
    if origin in (Union, UnionType):
        return [each for member in arguments for each in alternatives(member)]
    return [annotation]


def closed_set(annotation: Any) -> list[Any] | None:
    """The values of a `Literal`, `bool` or `Enum` field or a union of them, which may hold None. Else None."""
    parts = [_values(each) for each in alternatives(annotation)]
    return [value for part in parts for value in part] if all(parts) else None


def allows_none(annotation: Any) -> bool:
    return any(value is None for each in alternatives(annotation) for value in _values(each))


def label_text(value: Any) -> str:
    """A label as a prompt spells it."""
    return NULL if value is None else str(value.value if isinstance(value, enum.Enum) else value)


def _values(annotation: Any) -> list[Any]:
    if annotation is bool:
        return [True, False]
    if annotation is NoneType:
        return [None]
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return list(annotation) if isinstance(annotation, enum.EnumMeta) else []
