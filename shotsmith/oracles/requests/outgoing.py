"""A request on its way to a model."""

from dataclasses import dataclass, replace
from typing import Any

import dspy
from dspy.lm15 import Request

from shotsmith import _dspy
from shotsmith.oracles.requests.budget import Budgets
from shotsmith.oracles.requests.pricing import FLEX
from shotsmith.oracles.requests.scope import AsyncCaller


@dataclass(frozen=True)
class Outgoing:
    """One request, and what its sending depends on."""

    lm: dspy.BaseLM
    call: _dspy.PreparedCall
    content: dict[str, Any]
    """The request as JSON, before any limit or mark of ours."""
    endpoint: tuple[str, ...]
    budgets: Budgets
    caller: AsyncCaller | None
    reused: bool | None = None
    """Whether other checks are about to send the same demos. None outside a check."""

    @property
    def is_flex(self) -> bool:
        return self.call.request.config.service_tier == FLEX

    def sending(self, request: Request) -> "Outgoing":
        return replace(self, call=replace(self.call, request=request))

    def limited(self, max_tokens: int) -> "Outgoing":
        request = self.call.request
        return self.sending(replace(request, config=replace(request.config, max_tokens=max_tokens)))

    def require_wanted(self) -> None:
        self.budgets.require_open()
        if self.caller:
            self.caller.require_waiting()
