"""An output's value as a reader of the reply needs to know it: its lists and objects, and the labels inside them."""

from typing import Any, get_args, get_origin

import dspy
import pydantic
from typing_extensions import get_type_hints, is_typeddict

from shotsmith.programs.labels import alternatives, closed_set, label_text


def placeholder(name: str, annotation: Any, labels: dict[str, list[str]], around: tuple[Any, ...] = ()) -> Any:
    """A value of this type with `{name}` or `{name.key}` for each part. The parts' labels are added to `labels`."""
    kind, *_ = alternatives(annotation)
    if values := closed_set(annotation):
        labels[name] = [label_text(value) for value in values]
    elif get_origin(kind) in (list, set, frozenset) and get_args(kind):
        return [placeholder(name, get_args(kind)[0], labels, around), "..."]
    elif kind not in around and (keys := _keys(kind)):  # a type may hold itself
        return {key: placeholder(f"{name}.{key}", part, labels, (*around, kind)) for key, part in keys.items()}
    return f"{{{name}}}"


def _keys(kind: Any) -> dict[str, Any]:
    if is_typeddict(kind):
        return get_type_hints(kind)
    if isinstance(kind, type) and issubclass(kind, pydantic.BaseModel) and not issubclass(kind, dspy.Type):
        return {key: field.annotation for key, field in kind.model_fields.items()}
    return {}
