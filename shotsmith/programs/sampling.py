"""Making one run of a program a distinct, repeatable sample."""

import functools
import re
import zlib

import dspy

from shotsmith._dspy import model_info
from shotsmith.programs.adapter_wrapper import AdapterWrapper, Call

DEFAULT_TEMPERATURE = 0.5
_THINKING_TEMPERATURE = 1.0  # the only one that Claude takes while it thinks
_OPENAI_REASONING = re.compile(r"(^|[/:.])(o[1-9]|gpt-[5-9](\.\d+)?)(?!\.|\d|-chat)\b", re.IGNORECASE)
_TAG = "shotsmith.sample"


class Sampling(AdapterWrapper):
    """Under `dspy.context(adapter=Sampling(i))`, every model call belongs to sample `i` and is cached as such.

    Args:
        index: Which sample this is.
        temperature: Sent as given. By default a call keeps its own if that is above 0, and otherwise gets 0.5. A
            model that can reason keeps its provider's default, and gets 1 in place of 0.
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
        elif not (settled or own.get("temperature")):
            settings["temperature"] = _sampling_temperature(call.lm, own.get("temperature"))

        # A server that honours a fixed seed would give every sample the same reply.
        if own.get("seed") is not None:
            settings["seed"] = zlib.crc32(f"{own['seed']}/{self.index}".encode()) >> 1
        return call._replace(lm_kwargs=settings)


@functools.cache
def has_fixed_temperature(model: str) -> bool:
    """Whether the model rejects any temperature but its own, under its provider's name or a gateway's."""
    provider, _, name = model.partition("/")
    claude = re.search(r"claude-[a-z]+-\d(?:[-.]\d\b)?", model)
    listed = model_info("anthropic", claude[0].replace(".", "-")) if claude else model_info(provider, name)
    return bool(_OPENAI_REASONING.search(model)) or listed.get("supports_sampling_params") is False


def _sampling_temperature(lm: dspy.BaseLM, own: float | None) -> float | None:
    """None leaves it to the provider."""
    if has_fixed_temperature(lm.model):
        return None
    if lm.supports_reasoning:
        return None if own is None else _THINKING_TEMPERATURE
    return DEFAULT_TEMPERATURE
