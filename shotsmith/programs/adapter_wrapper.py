"""A layer between every predictor and its adapter, in which a call's model, settings or demos can be changed."""

import copy
from typing import Any, NamedTuple

import dspy

from shotsmith._dspy import adapter_in_force


class Call(NamedTuple):
    """The arguments of `dspy.Adapter.__call__`."""

    lm: dspy.BaseLM
    lm_kwargs: dict[str, Any]
    signature: type[dspy.Signature]
    demos: list[Any]
    inputs: dict[str, Any]


class AdapterWrapper:
    """Wraps the adapter now in force. Install it with `dspy.context(adapter=...)`; wrappers nest."""

    def __init__(self) -> None:
        self.inner = adapter_in_force()

    def rewrite(self, call: Call) -> Call:
        raise NotImplementedError

    def __call__(self, *args: Any, **kwargs: Any) -> list[dict[str, Any]]:
        return self.inner(*self.rewrite(Call(*args, **kwargs)))

    async def acall(self, *args: Any, **kwargs: Any) -> list[dict[str, Any]]:
        return await self.inner.acall(*self.rewrite(Call(*args, **kwargs)))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "inner"), name)


def current_adapter() -> dspy.Adapter:
    """The adapter that writes prompts here, beneath any wrappers."""
    adapter = adapter_in_force()
    while isinstance(adapter, AdapterWrapper):
        adapter = adapter.inner
    return adapter


def with_adapter(adapter: dspy.Adapter, outer: Any = None) -> Any:
    """What to configure so that `adapter` writes prompts, beneath the wrappers that are now in force."""
    outer = outer or adapter_in_force()
    if not isinstance(outer, AdapterWrapper):
        return adapter
    wrapper = copy.copy(outer)
    wrapper.inner = with_adapter(adapter, outer.inner)
    return wrapper
