"""One model at one address: how it is named in the cache, priced and paced."""

import os
import threading
from typing import Any

import dspy

from shotsmith.oracles.requests.budget import Bills, Budget
from shotsmith.oracles.requests.pricing import Prices
from shotsmith.oracles.requests.throttle import Throttle

_ADDRESS_SETTINGS = ("api_base", "base_url", "api_version", "custom_llm_provider")


def identity(lm: dspy.BaseLM, options: dict[str, Any] | None = None) -> tuple[str, ...]:
    """Everything outside a request that decides who answers it. Keys are left out: a new key is the same model."""
    if fingerprint := getattr(lm, "fingerprint", None):
        return lm.model, fingerprint
    if not isinstance(lm.engine, str):
        engine = lm.engine or lm.async_engine
        return lm.model, type(engine).__qualname__, repr(engine.dump_state()) if hasattr(engine, "dump_state") else ""
    settings = {**lm.kwargs, **(options or {})}
    address = [str(settings[name]).rstrip("/") for name in _ADDRESS_SETTINGS if settings.get(name)]
    if not (settings.get("api_base") or settings.get("base_url")):
        provider = lm.model.partition("/")[0].upper() if "/" in lm.model else "OPENAI"
        address.append(os.environ.get(f"{provider}_API_BASE") or os.environ.get(f"{provider}_BASE_URL") or "")
    return lm.model, lm.model_type, *address


class Endpoint:
    def __init__(self, lm: dspy.BaseLM, name: tuple[str, ...], budget: Budget, num_threads: int) -> None:
        self.prices = Prices(lm, budget.prices)
        if budget.usd is not None:
            self.prices.require()
        self.bills = budget.bills.setdefault(name, Bills())
        self.throttle = Throttle(num_threads)
        self.first_request = threading.Lock()
