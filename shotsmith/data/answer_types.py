"""A row's answer beside the type that the signature gives it."""

import functools
from collections.abc import Mapping
from typing import Any, get_args, get_origin

import dspy
import pydantic

from shotsmith._dspy import parse_value
from shotsmith.programs.answers import whole_number
from shotsmith.programs.content import normalised
from shotsmith.programs.labels import alternatives, closed_set, label_text

_COLLECTIONS = (list, tuple, set, frozenset)


class AnswerType:
    """Get one from `answer_type`."""

    def __init__(self, annotation: Any) -> None:
        self._annotation = annotation
        self._options = closed_set(annotation) or []
        # Lower case comes first, so that where two labels differ only in case, each keeps its own spelling.
        self._spellings = {normalised(label_text(option)): option for option in self._options}
        self._spellings |= {label_text(option): option for option in self._options}
        # Any value can be shown as text, and DSPy's own types have ways of their own to be written.
        self._takes_anything = any(
            each in (str, Any) or (isinstance(each, type(dspy.Type)) and issubclass(each, dspy.Type))
            for each in alternatives(annotation)
        )

    def checked(self, value: Any) -> Any:
        """The value, with its labels spelled as the signature spells them. A `ValueError` says what does not fit.

        A metric may be given more or less than a reply holds: several accepted answers, or one item of a collection.
        """
        if self._options:
            return self._option(value)
        if not self._fault(value):
            return value
        if not (fault := self._fault(respelled := self._respelled(value))):
            return respelled
        if not self._fault([value]) or self._are_accepted_answers(value):
            return value
        raise ValueError(fault)

    def fits(self, value: Any) -> bool:
        """Whether a reply could hold this value, so that a demo may show it."""
        return not self._fault(self._respelled(value))

    def shown(self, value: Any) -> Any:
        """What a demo shows: the first of several accepted answers, or else the value."""
        collects = any((get_origin(each) or each) in (*_COLLECTIONS, Any) for each in alternatives(self._annotation))
        if not collects and (self._takes_anything or self._fault(value)) and self._are_accepted_answers(value):
            return min(value, key=str) if isinstance(value, set | frozenset) else value[0]
        return value

    def _are_accepted_answers(self, value: Any) -> bool:
        return isinstance(value, _COLLECTIONS) and bool(value) and not any(map(self._fault, value))

    def _option(self, value: Any) -> Any:
        for text in (label_text(value), normalised(label_text(value))):
            if text in self._spellings:
                return self._spellings[text]
        if value in self._options:  # 1.0 for 1, or 1 for True
            return self._options[self._options.index(value)]
        raise ValueError(f"the signature allows only {list(map(label_text, self._options))}")

    def _respelled(self, value: Any) -> Any:
        """The value with each label in it that differs from the signature's only in case or spacing mended."""
        if self._options:
            try:
                return self._option(value)
            except ValueError:
                return value
        for kind in alternatives(self._annotation):
            inner = [answer_type(each) for each in get_args(kind) if each is not ...]
            if isinstance(value, _COLLECTIONS) and len(inner) == 1:
                return type(value)(map(inner[0]._respelled, value))
            if isinstance(value, Mapping) and len(inner) == 2:
                return {inner[0]._respelled(key): inner[1]._respelled(item) for key, item in value.items()}
            if isinstance(value, Mapping) and (fields := getattr(kind, "model_fields", None)):
                known = {name: answer_type(field.annotation) for name, field in fields.items()}
                return {key: known[key]._respelled(item) if key in known else item for key, item in value.items()}
        return value

    def _fault(self, value: Any) -> str | None:
        if self._takes_anything:
            return None
        try:
            self._adapter.validate_python(value, by_name=True)
        except pydantic.ValidationError as error:
            faults = [each for each in error.errors() if not _is_a_number_written_otherwise(each)]
            if faults and not (isinstance(value, str) and self._parses(value)):
                place = ".".join(map(str, faults[0]["loc"]))
                return f"{f'its part {place}' if place else 'it'} does not fit the signature: {faults[0]['msg']}"
        return None

    def _parses(self, text: str) -> bool:
        try:
            parse_value(text, self._annotation)
        except ValueError:
            return False
        return True

    @functools.cached_property
    def _adapter(self) -> pydantic.TypeAdapter[Any]:
        return pydantic.TypeAdapter(self._annotation)


def answer_type(annotation: Any) -> AnswerType:
    # By identity, since some annotations cannot be hashed. The value keeps its annotation alive.
    if id(annotation) not in _KNOWN:
        _KNOWN[id(annotation)] = AnswerType(annotation)
    return _KNOWN[id(annotation)]


_KNOWN: dict[int, AnswerType] = {}


def _is_a_number_written_otherwise(error: Any) -> bool:
    """Such as "1,000" or a mean rating of 3.5 for an int, or 7 for a str. A metric can score against them."""
    kind, value = error["type"], error["input"]
    if kind in ("int_parsing", "float_parsing", "decimal_parsing"):
        return whole_number(str(value)) is not None
    return kind in ("int_from_float", "string_type") and isinstance(value, int | float)
