"""A predictor that keeps the adapter and the model's settings under which it was tested, whatever is configured."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, Self

import dspy
import pydantic

from shotsmith.programs.adapter_wrapper import current_adapter, with_adapter
from shotsmith.programs.plan_parts import PlanPart, set_part
from shotsmith.programs.sampling import has_fixed_temperature
from shotsmith.programs.stored import Stored
from shotsmith.programs.structure import all_predictors

_GENERATION = {"temperature", "max_tokens", "reasoning_effort"}


class ModelSettings(Stored, frozen=True):
    """What shapes a model's reply, besides the prompt. It holds no address and no key."""

    model: str | None = None
    temperature: pydantic.NonNegativeFloat | None = None
    max_tokens: pydantic.PositiveInt | None = None
    reasoning_effort: str | None = None
    chat_template: bool = False

    @classmethod
    def of(cls, lm: Any) -> Self:
        settings = {name: lm.kwargs.get(name) for name in _GENERATION}
        settings["max_tokens"] = settings["max_tokens"] or lm.kwargs.get("max_completion_tokens")
        return cls.model_construct(model=lm.model, chat_template=getattr(lm, "chat_template", False), **settings)

    @property
    def generation(self) -> dict[str, Any]:
        """In DSPy's words. None leaves a setting to the provider."""
        return self.model_dump(include=_GENERATION)

    def lacking_in(self, lm: dspy.BaseLM) -> dict[str, Any]:
        """Those that `lm` leaves open. Another model gets only a temperature, and only if it is sure to take one."""
        if lm.model == self.model:
            wanted = self.generation
        else:
            thinks = lm.supports_reasoning or has_fixed_temperature(lm.model)
            wanted = {} if thinks else {"temperature": self.temperature or 0.0}
        own = ModelSettings.of(lm)
        return {name: value for name, value in wanted.items() if value is not None and getattr(own, name) is None}


class AsTestedPredict(PlanPart):
    adapter: dspy.Adapter | None
    model_settings: ModelSettings | None
    default_lm: dspy.BaseLM | None
    """It answers if no model is configured."""

    def forward(self, **kwargs: Any) -> dspy.Prediction:
        with self._as_tested(kwargs):
            return super().forward(**kwargs)

    async def aforward(self, **kwargs: Any) -> dspy.Prediction:
        with self._as_tested(kwargs):
            return await super().aforward(**kwargs)

    @contextlib.contextmanager
    def _as_tested(self, kwargs: dict[str, Any]) -> Iterator[None]:
        configured = dspy.settings.lm or self.default_lm
        lm, tested = kwargs.get("lm", self.lm) or configured, self.model_settings
        if tested and isinstance(lm, dspy.BaseLM):
            kwargs["config"] = tested.lacking_in(lm) | self.config | kwargs.get("config", {})
            if lm.model == tested.model and ModelSettings.of(lm).chat_template != tested.chat_template:
                wanted = f"LocalLM(chat_template={tested.chat_template})"
                warnings.warn(f"This program was tested on {wanted}, and may score less without it.", stacklevel=1)
        with dspy.context(lm=configured, adapter=with_adapter(self.adapter or current_adapter())):
            yield


def keep_as_tested(
    program: dspy.Module,
    adapter: dspy.Adapter | None,
    settings: ModelSettings | None = None,
    default_lm: dspy.BaseLM | None = None,
) -> dspy.Module:
    """Give these to every predictor, in place."""
    for predictor in all_predictors(program):
        set_part(predictor, AsTestedPredict, True)
        predictor.adapter, predictor.model_settings, predictor.default_lm = adapter, settings, default_lm
    return program


def adapter_of(program: dspy.Module) -> dspy.Adapter:
    """The adapter that writes this program's prompts."""
    own = (each.adapter for each in all_predictors(program) if isinstance(each, AsTestedPredict) and each.adapter)
    return next(own, current_adapter())
