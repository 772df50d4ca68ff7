"""Calling a user's metric, sync or async, and reading its result."""

import asyncio
import inspect
import math
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import dspy
import numpy as np

from shotsmith.errors import InputError
from shotsmith.oracles.requests.threads import in_background


class Metric:
    """A user's `metric(example, prediction[, trace, ...])`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise InputError(f"The metric is {function!r}. Give a function of (example, prediction).")
        self.function = function
        target = function
        if isinstance(function, dspy.Module):
            self.function = function if hasattr(type(function), "forward") else function.acall
            target = inspect.getattr_static(function, "forward", None) or inspect.getattr_static(function, "aforward")
            target = target.__get__(function)
        parameters = inspect.signature(target).parameters.values()
        positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        if len(positional) < 2 and not any(p.kind is p.VAR_POSITIONAL for p in parameters):
            raise InputError("The metric takes too few arguments. Give a function of (example, prediction).")
        self._required = max(2, sum(p.default is p.empty for p in positional))
        self._takes_trace = len(positional) > 2 and (positional[2].name == "trace" or self._required > 2)
        self._takes_predictor = len(positional) > 3 and (positional[3].name == "pred_name" or self._required > 3)
        self._most = len(positional)

    def __call__(self, example: dspy.Example, prediction: Any, trace: list[Any] | None = None) -> Any:
        return self._call(example, prediction, *([trace] if self._takes_trace else []))

    def feedback(self, example: dspy.Example, prediction: Any, trace: list[Any], name: str, steps: list[Any]) -> Any:
        """The `feedback` in its result, or None. A metric in GEPA's form is asked about the predictor `name`."""
        arguments = [example, prediction, trace, name, steps][: self._most]
        result = self._call(*arguments) if self._takes_predictor else self(example, prediction)
        return result.get("feedback") if isinstance(result, dspy.Example | dict) else None

    def _call(self, *arguments: Any) -> Any:
        result = self.function(*arguments, *[None] * (self._required - len(arguments)))
        if not inspect.isawaitable(result):
            return result
        return in_background(lambda: asyncio.run(_awaited(result)), Future()).result()  # this thread may have a loop


def as_score(result: Any) -> float | None:
    """The number in a metric's result, or None if there is no finite one."""
    if isinstance(result, dspy.Example | dict):
        result = result.get("score")
    try:
        score = math.nan if isinstance(result, str) else float(result)
    except (TypeError, ValueError):
        return None
    return score if math.isfinite(score) else None


def filled(scores: np.ndarray) -> np.ndarray:
    """The scores, with each NaN (an unanswerable check) replaced so that no answer ranks below it.

    That is 0 where no score is negative. Otherwise it lies below the lowest by the scores' whole range, 0 included.
    Fill all the scores that will be compared in one call, so that they share the value.
    """
    scores = np.asarray(scores, dtype=float)
    lowest, highest = np.nanmin(scores, initial=0.0), np.nanmax(scores, initial=0.0)
    return np.where(np.isnan(scores), lowest - (highest - lowest) if lowest < 0 else 0.0, scores)


async def _awaited(result: Any) -> Any:
    return await result
