"""Copies of users' LMs whose every call goes through a meter."""

import asyncio
import functools
from typing import Any, Protocol

import dspy
from dspy.clients.call_result import convenience_output
from dspy.clients.execution import prepare
from dspy.lm15 import Request, Response

from shotsmith.programs.adapter_wrapper import AdapterWrapper, Call


class Gatekeeper(Protocol):
    def wrap(self, lm: dspy.BaseLM) -> dspy.BaseLM: ...
    def answer(self, lm: Any, request: Request, rollout_id: Any, options: dict[str, Any]) -> Response: ...


class _Gated(dspy.BaseLM):
    """Mixed in above the LM's own class, so that its capabilities, and hence its prompts, stay the same."""

    meter: Gatekeeper

    def __call__(self, prompt: Any = None, *, cache: Any = None, rollout_id: Any = None, **options: Any) -> Any:
        if rollout_id is None:
            rollout_id = self.kwargs.get("rollout_id")
        if isinstance(prompt, Request):
            return self.meter.answer(self, prompt, rollout_id, options)
        call = prepare(self, prompt, options)
        replies = [
            self.meter.answer(self, candidate.request, [rollout_id, index] if index else rollout_id, {})
            for index, candidate in enumerate(call.candidates())
        ]
        if call.prompt is None:
            return replies[0]
        outputs = [convenience_output(reply, logprobs=call.request.config.logprobs is not None) for reply in replies]
        return [output if len(output) > 1 else output["text"] for output in outputs]

    async def acall(self, prompt: Any = None, **options: Any) -> Any:
        return await asyncio.to_thread(self, prompt, **options)

    def send(self, request: Request, **options: Any) -> Response:
        """One physical request."""
        if self.engine is None:
            return asyncio.run(super().acall(request, cache=False, **options))
        return super().__call__(request, cache=False, **options)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Gated":
        return self


@functools.cache
def _gated_class(lm_class: type) -> type:
    return type(lm_class.__name__, (_Gated, lm_class), {})


def metered_copy(lm: dspy.BaseLM, meter: Gatekeeper) -> dspy.BaseLM:
    copy = lm.copy()
    if not isinstance(copy, _Gated):
        copy.__class__ = _gated_class(lm.__class__)
    copy.meter, copy.num_retries = meter, 0
    return copy


class MeteringAdapter(AdapterWrapper):
    """Gates whichever LM a predictor is about to use, even one that a metric closes over."""

    def __init__(self, meter: Gatekeeper) -> None:
        super().__init__()
        self._gate = meter

    def rewrite(self, call: Call) -> Call:
        return call._replace(lm=self._gate.wrap(call.lm))
