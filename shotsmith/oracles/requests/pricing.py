"""What a request can cost at worst, and what it did cost."""

import json
import math
import re
import sys
from collections.abc import Mapping
from typing import Any

import dspy
from dspy.lm15 import LM15Error, Request, Response

from shotsmith._dspy import EFFORT_THINKING_BUDGETS, estimate_cost, model_info, rate, resolve
from shotsmith.errors import InputError
from shotsmith.models.local import LocalLM
from shotsmith.oracles.requests.budget import Cost

FLEX = "flex"
DEFAULT_MAX_TOKENS = 1024
REASONING_MAX_TOKENS = 16_000  # hidden reasoning counts against it, and DSPy refuses less for OpenAI's models
_FRAMING_TOKENS = 16  # role markers around each message
_IMAGE_TOKENS = 50_000  # above the dearest published tiling of one image
_TIER = re.compile(r"_above_(\d+)k_tokens")
_RATES = ("input_cost_per_token", "output_cost_per_token")
_WRITE, _READ = "cache_creation_input_token_cost", "cache_read_input_token_cost"


class Prices:
    """One model's prices: those stated in the budget or on the LM, else the ones in DSPy's or LiteLLM's table."""

    def __init__(self, lm: dspy.BaseLM, stated: Mapping[str, tuple[float, float]]) -> None:
        self.model = lm.model
        self._listed_as: tuple[str, str] | None = None
        self._at_list_price: set[tuple[Any, ...]] = set()
        self._entry: Mapping[str, Any]
        if lm.model in stated:
            self._entry = {name: price / 1e6 for name, price in zip(_RATES, stated[lm.model], strict=True)}
        elif isinstance(lm, LocalLM):
            self._entry = dict.fromkeys(_RATES, 0.0)
        elif all(name in lm.kwargs for name in _RATES):
            self._entry = {name: lm.kwargs[name] for name in _RATES}
        else:
            self._listed_as = _route(lm)
            self._entry = model_info(*self._listed_as)
            if not self._entry.keys() & {_RATES[0], "tiered_pricing"}:  # LiteLLM's users call register_model
                self._listed_as = None
                self._entry = getattr(sys.modules.get("litellm"), "model_cost", {}).get(lm.model, {})
        self._tiers, self._is_flex = _tiers(self._entry), lm.kwargs.get("service_tier") == FLEX
        self.known = all(name in self._tiers[0] for name in _RATES)
        wanted = REASONING_MAX_TOKENS if lm.supports_reasoning else DEFAULT_MAX_TOKENS
        self.context_length: int | None = self._entry.get("max_input_tokens")
        self.max_output_tokens: int | None = self._entry.get("max_output_tokens")
        self.max_tokens = min(wanted, self.max_output_tokens or wanted)

    def require(self) -> None:
        if not self.known:
            raise InputError(
                f"A dollar cap needs the price of {self.model}, which is not known. Give it in dollars a million "
                f"input and output tokens, as Budget(usd=..., prices={{{self.model!r}: (0.15, 0.60)}}) or "
                "--price 0.15,0.60; or cap the calls instead."
            )

    def plain(self, input_tokens: int, output_tokens: int, *, written: int = 0, read: int = 0) -> Cost:
        """One call at the list price for a prompt of this length, of which some may use the provider's cache."""
        rates = {name: price for tier in self._reached(input_tokens) for name, price in tier.items()}
        if self._is_flex:
            rates |= {name.removesuffix("_flex"): price for name, price in rates.items() if name.endswith("_flex")}
        given, made = (rates.get(name, 0.0) for name in _RATES)
        usd = (input_tokens - written - read) * given + output_tokens * made
        usd += written * rates.get(_WRITE, given) + read * rates.get(_READ, given)
        return Cost(1, input_tokens + output_tokens, usd)

    def worst(self, request: Request, content: dict[str, Any]) -> Cost:
        """A bound on one call. `content` is the request as JSON; no tokenizer makes more tokens than bytes."""
        input_tokens = _size({key: value for key, value in content.items() if key != "messages"}) + sum(
            _FRAMING_TOKENS + (_IMAGE_TOKENS if part["type"] == "image" else _size(part.get("text") or part))
            for message in content["messages"]
            for part in message["parts"]
        )
        config = request.config
        output_tokens = config.max_tokens or self.max_tokens
        if config.reasoning and "claude" in self.model:  # DSPy adds the thinking budget to Claude's max_tokens
            output_tokens += config.reasoning.thinking_budget or EFFORT_THINKING_BUDGETS.get(config.reasoning.effort, 0)
        tiers = self._reached(input_tokens)
        special = config.service_tier not in (None, FLEX) or bool(config.cache and config.cache.retention)
        usd = input_tokens * _dearest(tiers, (_RATES[0], _WRITE), special)
        usd += output_tokens * _dearest(tiers, (_RATES[1], "output_cost_per_reasoning_token"), special)
        return Cost(1, input_tokens + output_tokens, usd)

    def actual(self, request: Request, response: Response) -> Cost | None:
        """What the reply's usage comes to, or None if it states none."""
        usage = response.usage
        if not usage.input_tokens or usage.output_tokens is None:  # LiteLLM fills missing usage with zeros
            return None
        cost = self.plain(usage.input_tokens, usage.output_tokens)
        discounted = usage.cache_read_tokens or usage.cache_write_tokens or usage.reasoning_tokens
        unusual = discounted or usage.input_audio_tokens or usage.output_audio_tokens
        served_at = (response.provider_data or {}).get("service_tier")
        terms = (response.model, request.config.service_tier, served_at, len(self._reached(usage.input_tokens)))
        if self._listed_as is None or (terms in self._at_list_price and not unusual):
            return cost
        provider, model = self._listed_as
        # DSPy knows the rates for cached, reasoning and long-context tokens.
        usd, _ = estimate_cost(response, provider=provider, requested_model=model, request=request)
        if usd and not unusual and math.isclose(usd, cost.usd):
            self._at_list_price.add(terms)  # asking DSPy takes a tenth of a call's CPU
            return cost
        return Cost(1, cost.tokens, usd or cost.usd)

    def actual_in_batch(self, request: Request, response: Response) -> Cost | None:
        cost, usage = self.actual(request, response), response.usage
        if cost and usage.cache_read_tokens and f"{_READ}_batches" not in self._entry:  # the discounts do not stack
            cost = cost.at_least(self.plain(usage.input_tokens, usage.output_tokens))
        return cost and in_batch(cost)

    def _reached(self, input_tokens: int) -> list[dict[str, float]]:
        return [rates for start, rates in self._tiers.items() if not start or input_tokens > start]


def in_batch(cost: Cost) -> Cost:
    """Both providers charge half."""
    return Cost(cost.calls, cost.tokens, cost.usd / 2)


def _tiers(entry: Mapping[str, Any]) -> dict[int, dict[str, float]]:
    """The rates by the prompt length above which they hold, shortest first. The table has two ways to state them."""
    tiers: dict[int, dict[str, float]] = {0: {}}
    for listing in (entry, *(entry.get("tiered_pricing") or ())):
        for name in listing:
            if "cost" in name and (price := rate(listing, name)) is not None:
                start = int(above[1]) * 1000 if (above := _TIER.search(name)) else int(listing.get("range", [0])[0])
                tiers.setdefault(start, {})[_TIER.sub("", name)] = price
    return dict(sorted(tiers.items()))


def _dearest(tiers: list[dict[str, float]], names: tuple[str, ...], special: bool) -> float:
    """The highest of these rates, and if `special` of their forms for service tiers and long retention."""
    rates = (item for tier in tiers for item in tier.items())
    return max((price for name, price in rates if name in names or (special and name.startswith(names))), default=0.0)


def _route(lm: dspy.BaseLM) -> tuple[str, str]:
    try:
        route = resolve(lm)
    except LM15Error:
        provider, _, model = lm.model.partition("/")
        return provider, model
    return route.provider, route.model


def _size(value: Any) -> int:
    return len((value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)).encode())
