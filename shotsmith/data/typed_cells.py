"""A file's cell as the type that a signature declares, so that a program and a metric get what they would in Python."""

import contextlib
from typing import Any

import dspy

from shotsmith._dspy import parse_value
from shotsmith.data.answer_types import answer_type
from shotsmith.data.readers import limits
from shotsmith.data.wording import shown
from shotsmith.errors import InputError
from shotsmith.programs.answers import whole_number
from shotsmith.programs.labels import alternatives, closed_set
from shotsmith.storage import nests_deeper


def typed_value(value: Any, annotation: Any, name: str, number: int) -> Any:
    """`value` is a cell's text, or a list or an object of a JSON or Parquet file."""
    if annotation in (None, Any, str, dspy.Reasoning):
        return value
    if value == "" and "" not in (closed_set(annotation) or ()):
        return None
    kind = answer_type(annotation)
    with contextlib.suppress(ValueError):  # `read_rows` names a label that does not fit, where the signature binds it
        value = kind.checked(value)
    if closed_set(annotation):
        return value
    try:
        parsed = _parsed(value, annotation)
    except (ValueError, RecursionError):
        if not isinstance(value, str) and kind.fits(kind.shown(value)):  # several accepted answers
            return value
        wanted = annotation.__name__ if isinstance(annotation, type) else annotation
        raise InputError(f"Row {number} has {name}={shown(str(value))}, which is no {wanted}. Mend the row.") from None
    if nests_deeper(parsed, limits.MAX_DEPTH):
        raise limits.too_deep(f"Row {number}, in {name},")
    return parsed


def _parsed(value: Any, annotation: Any) -> Any:
    """As in Python, an `int` may be written 1,000, or be a mean rating of 3.5."""
    is_number = all(each in (int, float, type(None)) for each in alternatives(annotation))
    if not (is_number and isinstance(value, str) and whole_number(value)):
        return parse_value(value, annotation)
    digits = value.replace(",", "")
    return parse_value(digits, annotation if float(digits).is_integer() else float)
