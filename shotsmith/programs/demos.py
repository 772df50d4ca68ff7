"""A demo as stored."""

from typing import Annotated, Any

import pydantic
from dspy.adapters.utils import serialize_for_json


def stored(demo: Any) -> dict[str, Any]:
    """The JSON form that DSPy's adapters render, so that a loaded demo gives the same prompt as the original."""
    return {name: serialize_for_json(value) for name, value in demo.items()}


Demo = Annotated[dict[str, Any], pydantic.PlainSerializer(stored, when_used="json")]
