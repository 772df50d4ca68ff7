"""A demo as it is stored, and as a predictor holds it."""

import contextlib
import functools
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import dspy
import pydantic

from shotsmith._dspy import dumps, serialize_object
from shotsmith.programs.content import json_form, sets_in


def stored(demo: Any) -> dict[str, Any]:
    return {name: json_form(value) for name, value in demo.items()}


def loaded_row(values: dict[str, Any], inputs: Iterable[str], typed: Iterable[str]) -> dspy.Example:
    """A row from a file. The fields in `typed` held more than JSON data, such as a set, a date or a pydantic model."""
    row = dspy.Example(**values).with_inputs(*inputs)
    row._typed = list(typed)
    return row


def saved_values(row: Any, signatures: Sequence[Any]) -> dict[str, Any]:
    """A row's values. Those of a loaded row get back the types that the program and the metric expect."""
    values = dict(row.items())
    for name in values.keys() & getattr(row, "_typed", ()):
        if signature := next((each for each in signatures if name in each.fields), None):
            with contextlib.suppress(ValueError, TypeError):  # an image stays the text that stands for it
                values[name] = _type_adapter(signature, name).validate_python(values[name], by_name=True)
    return values


def typed_fields(rows: Iterable[dspy.Example]) -> list[str]:
    """The fields that need their types back after loading."""
    names: set[str] = set()
    for row in rows:
        names.update(getattr(row, "_typed", ()))
        names.update(name for name, form in stored(row).items() if repr(row[name]) != repr(form))
    return sorted(names)


def restored(demo: Any, signature: type[dspy.Signature]) -> dict[str, Any]:
    """The demo as a predictor holds it, whether it comes from a row, a trace or a file.

    It depends on the stored form alone, so a demo gives the same prompt before and after saving, under any adapter.
    """
    fields = signature.fields
    return {name: _typed(form, signature, name) if name in fields else form for name, form in stored(demo).items()}


def _typed(form: Any, signature: Any, name: str) -> Any:
    """The value in its field's type, if DSPy would write that just as it writes the form. Otherwise the form."""
    if signature.fields[name].annotation is str:
        return form
    try:
        value = _type_adapter(signature, name).validate_python(form, by_name=True)
        same = dumps(serialize_object(value)) == dumps(json_form(value)) == dumps(form)
    except (ValueError, TypeError):
        return form
    return value if same and next(sets_in(value, form), None) is None else form


@functools.lru_cache(maxsize=256)
def _type_adapter(signature: Any, name: str) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(signature.fields[name].annotation)


Demo = Annotated[dict[str, Any], pydantic.PlainSerializer(stored, when_used="json")]
