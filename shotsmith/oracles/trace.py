"""Seeing what a program does in a check, and keeping what it changes to that check."""

import copy
import dataclasses
from typing import Any

import dspy

from shotsmith._dspy import BaseCallback
from shotsmith.data.rows import Row

_NAME = "_shotsmith_name"
_IMMUTABLE = (str, int, float, bytes, type(None))


class Observer(BaseCallback):
    """Sees each module end, even inside a wrapper that swallows its errors or keeps a trace of its own."""

    def __init__(self, traced: bool) -> None:
        self.traced = traced
        self.errors: list[Exception] = []
        self.predictions: list[dspy.Prediction] = []

    def on_module_end(self, call_id: str, outputs: Any, exception: BaseException | None = None) -> None:
        if isinstance(exception, Exception):
            self.errors.append(exception)
        elif isinstance(outputs, dspy.Prediction):
            self.predictions.append(outputs)
            for _, inputs, prediction in (dspy.settings.trace or ()) if self.traced else ():
                if prediction is outputs:  # an agent goes on adding to the history that it passed in
                    inputs.update(_copied(inputs))


def name_predictors(program: dspy.Module) -> None:
    """Write each predictor's name on it, where its copies keep it. Only for our own copy of a program."""
    for name, predictor in program.named_predictors():
        setattr(predictor, _NAME, name)


def named_steps(trace: list[Any]) -> list[tuple[str, Any]]:
    return [(getattr(step[0], _NAME, ""), step) for step in trace]


def own_copy(row: Row) -> Row:
    """A row that a program or a metric may change. Its inputs are still the example's own values."""
    values = _copied({**row.example, **row.inputs})
    example = row.example.copy(**{name: values[name] for name in row.example if values[name] is not row.example[name]})
    return dataclasses.replace(row, example=example, inputs={name: values[name] for name in row.inputs})


def _copied(value: Any) -> Any:
    """A deep copy that shares whatever cannot be copied, such as a connection."""
    if isinstance(value, _IMMUTABLE):
        return value
    if type(value) is dict:
        return {key: _copied(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    try:
        return copy.deepcopy(value)
    except Exception:
        return value
