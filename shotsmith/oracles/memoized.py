"""An adapter that does not repeat its work for each check. For labels, DSPy builds a schema every time."""

import copy
import functools
from typing import Any, Literal, get_origin

import dspy

_MOST_PARSED = 1000


def memoized(adapter: dspy.Adapter, signature: Any) -> dspy.Adapter:
    """A copy of a stateless adapter that writes its instructions, and parses each reply, once."""
    has_labels = any(get_origin(field.annotation) is Literal for field in signature.fields.values())
    if not (has_labels and isinstance(adapter, dspy.ChatAdapter)) or adapter.callbacks or dspy.settings.callbacks:
        return adapter  # a callback must see every parse
    twin, parse = copy.copy(adapter), functools.lru_cache(_MOST_PARSED)(adapter.parse)
    twin.format_system_message = functools.lru_cache(1)(adapter.format_system_message)
    twin.user_message_output_requirements = functools.lru_cache(1)(adapter.user_message_output_requirements)
    twin.parse = lambda signature, completion: dict(parse(signature, completion))
    return twin
