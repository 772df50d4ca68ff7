"""A predictor that marks its static demos for the provider's prompt cache."""

import functools
import time
from typing import Any

import dspy
from dspy.lm15 import Request

from shotsmith import _dspy
from shotsmith.programs.adapter_wrapper import current_adapter
from shotsmith.programs.content import demo_tokens, rough_tokens
from shotsmith.programs.plain_adapter import PlainAdapter
from shotsmith.programs.plan_parts import PlanPart, set_part
from shotsmith.programs.prompt_cache import LEAST_TOKENS, Marker, PromptCache
from shotsmith.programs.retrieval import retrieval_of

_MARKER = "_shotsmith_marker"
_FRAMING_TOKENS = 100  # an adapter's own words


class MarkingPredict(PlanPart):
    """It sends a plain predictor's prompt and saves a plain predictor's state."""

    _last_call: float | None = None

    def forward(self, **kwargs: Any) -> dspy.Prediction:
        return super().forward(**self._marking(kwargs))

    async def aforward(self, **kwargs: Any) -> dspy.Prediction:
        return await super().aforward(**self._marking(kwargs))

    def _marking(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        lm = kwargs.get("lm", self.lm) or dspy.settings.lm
        if (cache := PromptCache.of(lm)) is None or kwargs.keys() & {"demos", "signature"}:
            return kwargs
        # The first call is marked on trust: a write that is never read wastes less than a read saves.
        last, self._last_call = self._last_call, time.time()
        marker = marker_for(self, cache, reused=last is None or self._last_call - last < cache.lifetime)

        def marked(request: Request, options: dict[str, Any]) -> Request:
            # A meter marks a request only as it leaves, so that marks are no part of a cache key.
            if getattr(_dspy.inherited(), "meter", None) or not _dspy.native_client(lm, request, options):
                return request
            return marker.mark(request, reused=marker.reused)

        proxy = _dspy.rewriting_requests(lm, marked)
        setattr(proxy, _MARKER, marker)
        return kwargs | {"lm": proxy}


def marker_for(predictor: dspy.Predict, cache: PromptCache, *, reused: bool) -> Marker:
    retrieval, adapter = retrieval_of(predictor), current_adapter()
    static = [] if retrieval and not retrieval.after_static else predictor.demos
    start = functools.partial(adapter.start, predictor.signature, static) if isinstance(adapter, PlainAdapter) else None
    return Marker(cache, len(static), len(static) + (retrieval.k if retrieval else 0), start, reused)


def marker_of(lm: dspy.BaseLM) -> Marker | None:
    """If a marking predictor is calling this LM."""
    return vars(lm).get(_MARKER)


def mark_for(predictor: dspy.Predict, lm: dspy.BaseLM | None) -> None:
    """In place, whatever demos it is given later."""
    set_part(predictor, MarkingPredict, PromptCache.of(lm) is not None)


def mark_long_prompts(program: dspy.Module) -> None:
    """In place. A predictor whose prompt no provider would cache keeps its class."""
    for predictor in program.predictors():
        tokens = _FRAMING_TOKENS + rough_tokens(predictor.signature.instructions)
        is_long = tokens + sum(map(demo_tokens, predictor.demos)) >= LEAST_TOKENS
        set_part(predictor, MarkingPredict, is_long or retrieval_of(predictor) is not None)
