"""Making one run of a program a distinct, repeatable sample."""

import zlib

import dspy
from dspy.clients.lm import _is_openai_reasoning_model

from shotsmith.programs.adapter_wrapper import AdapterWrapper, Call

DEFAULT_TEMPERATURE = 0.5
_TAG = "shotsmith.sample"


class Sampling(AdapterWrapper):
    """Under `dspy.context(adapter=Sampling(i))`, every model call belongs to sample `i` and is cached as such.

    Args:
        index: Which sample this is.
        temperature: Sent as given. By default a call keeps its own if that is above 0, or if its model is a reasoning
            model, and otherwise gets 0.5.
    """

    def __init__(self, index: int, temperature: float | None = None) -> None:
        super().__init__()
        self.index = index
        self.temperature = temperature

    def rewrite(self, call: Call) -> Call:
        own = {**call.lm.kwargs, **call.lm_kwargs}
        earlier = own.get("rollout_id")
        settings = {**call.lm_kwargs, "rollout_id": (_TAG, earlier, self.index)}

        # A nested Sampling has already settled the temperature, perhaps at an explicit 0.
        settled = isinstance(earlier, tuple) and earlier[:1] == (_TAG,)
        if self.temperature is not None:
            settings["temperature"] = self.temperature
        elif not (settled or own.get("temperature") or _is_reasoning_model(call.lm)):
            settings["temperature"] = DEFAULT_TEMPERATURE

        # A server that honours a fixed seed would give every sample the same reply.
        if own.get("seed") is not None:
            settings["seed"] = zlib.crc32(f"{own['seed']}/{self.index}".encode()) >> 1
        return call._replace(lm_kwargs=settings)


def _is_reasoning_model(lm: dspy.BaseLM) -> bool:
    return _is_openai_reasoning_model(lm.model) or lm.supports_reasoning
