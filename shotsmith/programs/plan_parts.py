"""Giving a predictor what a static plan cannot: retrieval, or a head. Each is a class mixed in beneath its own."""

import functools
from typing import Any

import dspy


class PlanPart(dspy.Predict):
    plain_class: type[dspy.Predict] = dspy.Predict
    """What the predictor is without any part."""


def set_part(predictor: dspy.Predict, part: type[PlanPart], present: bool) -> None:
    """Add a part to a predictor's class or take it out, in place."""
    parts = {each for each in PlanPart.__subclasses__() if isinstance(predictor, each)} - {part}
    # By name, which puts a head before retrieval: one that needs no reply then retrieves nothing.
    ordered: Any = sorted(parts | {part} if present else parts, key=lambda each: each.__name__)
    plain_class: Any = getattr(predictor, "plain_class", type(predictor))
    predictor.__class__ = _composed(plain_class, *ordered)


@functools.cache
def _composed(plain_class: type[dspy.Predict], *parts: type[PlanPart]) -> type:
    # Beneath the user's subclass, so that the parts see the inputs that its `forward` passes on.
    bases = parts if parts and plain_class is dspy.Predict else (plain_class, *parts)
    metaclass: Any = type(plain_class)
    return bases[0] if len(bases) == 1 else metaclass(plain_class.__name__, bases, {"plain_class": plain_class})
