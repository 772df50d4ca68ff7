"""Rows and demos compared and measured by their content."""

import json
import re
from collections.abc import Iterable
from typing import Any

from dspy.adapters.utils import serialize_for_json

_TOKEN = re.compile(r"[A-Za-z]{1,4}|\S")
_MEDIA = re.compile(r"media_type\W+[\w.+/-]+\W+data\W+[A-Za-z0-9+/=]+")  # as DSPy serialises an image or a sound
_MEDIA_TOKENS = 1000  # about what providers charge for an image, whatever the length of its encoding


def as_text(value: Any) -> str:
    plain = serialize_for_json(value)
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
