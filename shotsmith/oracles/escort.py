"""Keeping an adapter wrapper in force where the user's code leaves `dspy.context` behind."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import dspy
from dspy.utils.callback import BaseCallback

from shotsmith.programs.adapter_wrapper import AdapterWrapper
from shotsmith.programs.structure import all_predictors, sole_predictor


class Escort(BaseCallback):
    """Puts a wrapper of class `kind` back around a predictor's call, if that has lost it.

    A call loses it on a plain thread, which inherits no context, and under `dspy.context(adapter=...)`.
    """

    def __init__(self, kind: type[AdapterWrapper], make: Callable[[], AdapterWrapper]) -> None:
        self._kind, self._make = kind, make
        self._open: dict[str, ExitStack] = {}

    def join(self, program: dspy.Module) -> None:
        """Follow each predictor of our own copy of a program. A bare predictor has no code to lose the wrapper in."""
        if sole_predictor(program) is None:
            for predictor in all_predictors(program):
                predictor.callbacks = [*predictor.callbacks, self]

    def on_module_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        if isinstance(instance, dspy.Predict) and not any(isinstance(each, self._kind) for each in wrappers()):
            self._open[call_id] = stack = ExitStack()
            stack.enter_context(dspy.context(adapter=self._make()))

    def on_module_end(self, call_id: str, outputs: Any, exception: BaseException | None = None) -> None:
        if stack := self._open.pop(call_id, None):
            stack.close()


def wrappers() -> list[AdapterWrapper]:
    """Those in force here, outermost first."""
    found, adapter = [], dspy.settings.adapter
    while isinstance(adapter, AdapterWrapper):
        found.append(adapter)
        adapter = adapter.inner
    return found
