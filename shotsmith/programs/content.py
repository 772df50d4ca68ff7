"""Rows and demos compared and measured by their content."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from typing import Any

_TOKEN = re.compile(r"[A-Za-z]{1,4}|\S")
_MEDIA = re.compile(r"media_type\W+[\w.+/-]+\W+data\W+[A-Za-z0-9+/=]+")  # as DSPy serialises an image or a sound
_MEDIA_TOKENS = 1000  # about what providers charge for an image, whatever the length of its encoding


def json_form(value: Any) -> Any:
    """The JSON data that DSPy's adapters render, but with sets in order: Python's own varies between processes."""
    from shotsmith._dspy import serialize_for_json  # here, so that reading a file of text does not load DSPy

    form = serialize_for_json(value)
    for unordered in sets_in(value, form):
        unordered.sort(key=lambda item: (0, item) if isinstance(item, int | float) else (1, json.dumps(item)))
    return form


def sets_in(value: Any, form: Any) -> Iterator[list[Any]]:
    """The lists in a value's JSON form that stand for sets, the innermost first."""
    if not isinstance(form, list | dict):
        return
    if getattr(value, "__pydantic_root_model__", False):
        pairs: Iterable[tuple[Any, Any]] = [(value.root, form)]
    elif isinstance(value, Mapping) and isinstance(form, dict):
        pairs = zip(value.values(), form.values(), strict=False)
    elif isinstance(form, dict):
        pairs = ((getattr(value, name, None), part) for name, part in form.items())
    else:
        pairs = zip(value, form, strict=False) if isinstance(value, Collection) else ()
    for pair in pairs:
        yield from sets_in(*pair)
    if isinstance(value, Set) and isinstance(form, list):
        yield form


def as_text(value: Any) -> str:
    plain = value if type(value) is str else json_form(value)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False, sort_keys=True)


def normalised(value: Any) -> str:
    return " ".join(as_text(value).split()).casefold()


def content_key(values: Any, fields: Iterable[str]) -> str:
    """Equal for two rows that ask the same question, whatever their spacing and letter case."""
    return "\x1f".join(normalised(values.get(name)) for name in sorted(fields))


def text_of(values: Any, fields: Iterable[str]) -> str:
    """What an encoder reads."""
    return "\n".join(as_text(values.get(name)) for name in fields if values.get(name) is not None)


def rough_tokens(text: str) -> int:
    """A token count with no tokenizer. It runs a little high on prose, and counts every digit and symbol."""
    text, media = _MEDIA.subn("", text)
    return len(_TOKEN.findall(text)) + media * _MEDIA_TOKENS


def demo_tokens(demo: Any) -> int:
    """A demo's size in a prompt, with its fields' names."""
    return sum(rough_tokens(f"{name}: {as_text(value)}") + 1 for name, value in demo.items())
