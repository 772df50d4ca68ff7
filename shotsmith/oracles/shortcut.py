"""Finding a bare predictor's cached reply without rendering its prompt."""

import functools
import inspect
from typing import Any, Literal, get_origin

import dspy
from dspy.lm15 import Response

from shotsmith._dspy import adapter_in_force, asked_signature, generation_options, parse_response
from shotsmith.oracles.requests.cache import digest
from shotsmith.oracles.requests.endpoint import identity
from shotsmith.programs.plain_adapter import PlainAdapter
from shotsmith.programs.structure import sole_predictor

_STATELESS_ADAPTERS = (dspy.XMLAdapter, dspy.ChatAdapter, dspy.JSONAdapter, PlainAdapter)
_MOST_PARSED = 1000
_PLAIN_TYPES = (str, int, float, bool, dspy.Reasoning)


class Shortcut:
    """Names a check by the state that its prompt follows from. The cache maps that name to the request's key."""

    def __init__(self, predictor: dspy.Predict, lm: dspy.BaseLM, adapter: dspy.Adapter) -> None:
        self._adapter, self._signature, config = adapter, predictor.signature, predictor.config
        self._asked_signature = asked_signature(adapter, lm, dict(config), predictor.signature, {})
        self._parsed: dict[str | None, list[dict[str, Any]]] = {}
        self.state = digest(
            [dspy.__version__, _source_of(adapter.__class__), repr(vars(adapter))],
            [identity(lm, config), repr(generation_options(lm, config)), getattr(lm, "use_developer_role", False)],
            [lm.supports_response_schema, sorted(lm.supported_params), list(self._asked_signature.fields)],
            [predictor.signature.instructions, repr(predictor.signature.fields)],
        )

    @classmethod
    def of(cls, program: dspy.Module, lm: Any) -> "Shortcut | None":
        """None unless everything that shapes the prompt is in plain sight."""
        predictor, adapter = sole_predictor(program), adapter_in_force()
        if predictor is None or predictor.fields or type(adapter) not in _STATELESS_ADAPTERS:
            return None
        lm = predictor.lm or lm
        types = [field.annotation for field in predictor.signature.fields.values()]
        if (
            not all(kind in _PLAIN_TYPES or get_origin(kind) is Literal for kind in types)
            or {"n", "num_generations", "rollout_id"} & {*predictor.config, *lm.kwargs}
            or lm.supports_decision_requests
        ):
            return None
        return cls(predictor, lm, adapter)

    def parse(self, response: Response) -> dspy.Prediction:
        # A classifier gives the same few replies over and over.
        completions = self._parsed.get(text := None if response.logprobs else repr(response.message))
        if completions is None:
            completions = parse_response(self._adapter, self._asked_signature, self._signature, response)
            if text and len(self._parsed) < _MOST_PARSED:
                self._parsed[text] = completions
        return dspy.Prediction.from_completions(completions, signature=self._signature)


@functools.cache
def _source_of(adapter_class: type) -> str:
    return digest(inspect.getsource(inspect.getmodule(adapter_class) or adapter_class))
