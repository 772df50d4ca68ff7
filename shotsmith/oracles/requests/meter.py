"""The one door to every model: cache first, then the budget, then the request, retried with patience."""

import dataclasses
import math
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import dspy
from dspy._vendor.lm15.serde import request_to_dict
from dspy.lm15 import Request, Response

from shotsmith.errors import ShotsmithError
from shotsmith.oracles.requests import provider_errors
from shotsmith.oracles.requests.budget import Budget, Cost, Halt
from shotsmith.oracles.requests.cache import ReplyCache, digest
from shotsmith.oracles.requests.endpoint import Endpoint, identity
from shotsmith.oracles.requests.metered_lm import MeteringAdapter, metered_copy
from shotsmith.oracles.requests.reply import Reply
from shotsmith.oracles.requests.sender import Order, Sender

_TIMEOUT = 120.0
_REASONING_TIMEOUT = 600.0


@dataclass
class Receipt:
    """What one check asked of the meter. It travels in `dspy.context`, to reach the program's own threads."""

    keys: list[str] = field(default_factory=list)
    halted: bool = False


class Meter:
    def __init__(self, budget: Budget, cache: ReplyCache, *, num_threads: int, patience: float) -> None:
        self.budget, self.cache = budget, cache
        self.sender = Sender(budget, patience)
        self.cached = 0
        self.given_max_tokens: dict[str, int] = {}
        self.error: ShotsmithError | None = None
        self._asked: dict[str, Cost] = {}
        self._num_threads = num_threads
        self._lock = threading.RLock()
        self._endpoints: dict[tuple[str, ...], Endpoint] = {}
        self._copies: weakref.WeakKeyDictionary[dspy.BaseLM, dspy.BaseLM] = weakref.WeakKeyDictionary()
        self._flights: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

    @property
    def sent(self) -> Cost:
        return self.sender.sent

    @property
    def failed(self) -> int:
        return self.sender.failed

    @property
    def unpriced(self) -> bool:
        return self.sender.unpriced

    @property
    def knows_prices(self) -> bool:
        """Of every model asked, whether or not the cache answered for it."""
        return all(endpoint.prices.known for endpoint in self._endpoints.values())

    @property
    def asked(self) -> Cost:
        """The cost of the distinct requests so far, cached or not. Faults and thread timing do not move it."""
        with self._lock:
            costs = list(self._asked.values())
        return Cost(len(costs), sum(cost.tokens for cost in costs), math.fsum(cost.usd for cost in costs))

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Send everything that DSPy modules ask inside through this meter."""
        lm = dspy.settings.lm
        gated = self.wrap(lm) if isinstance(lm, dspy.BaseLM) else lm
        with self.budget.running(), dspy.context(lm=gated, adapter=MeteringAdapter(self), disable_history=True):
            yield

    def wrap(self, lm: dspy.BaseLM) -> dspy.BaseLM:
        if getattr(lm, "meter", None) is self:
            return lm
        with self._lock:
            if lm not in self._copies:
                self._copies[lm] = metered_copy(lm, self)
            return self._copies[lm]

    def stop(self, error: ShotsmithError | None = None) -> None:
        """Let no more requests out."""
        with self._lock:
            self.error = self.error or error
        self.sender.stopped.set()

    def endpoint(self, lm: dspy.BaseLM, name: tuple[str, ...]) -> Endpoint:
        with self._lock:
            if name not in self._endpoints:
                self._endpoints[name] = Endpoint(lm, name, self.budget, self._num_threads)
            return self._endpoints[name]

    def recall(self, key: str, request: Request | None = None) -> Reply | None:
        """The cached reply, counted as a hit."""
        reply = Reply.load(self.cache.get(key), request)
        if reply:
            with self._lock:
                self.cached += 1
                self._asked[key] = reply.cost
        return reply

    def answer(self, lm: Any, request: Request, rollout_id: Any, options: dict[str, Any]) -> Response:
        receipt = dspy.settings.get("shotsmith_receipt") or Receipt()
        try:
            key, reply = self._recall_or_buy(lm, request, rollout_id, options)
        except ShotsmithError as error:
            self.stop(error)
            receipt.halted = True
            raise Halt from None
        except Halt:
            receipt.halted = True
            raise
        receipt.keys.append(key)
        if reply.unanswerable:
            raise provider_errors.error_for(reply.unanswerable, lm.model)
        return reply.response

    def _recall_or_buy(self, lm: Any, request: Request, rollout_id: Any, options: dict[str, Any]) -> tuple[str, Reply]:
        name = identity(lm, options)
        endpoint = self.endpoint(lm, name)
        content = request_to_dict(request)
        keys = [digest(name, content, rollout_id)]
        if self.budget.bounds_tokens and request.config.max_tokens is None:
            limit = self.given_max_tokens[lm.model] = endpoint.prices.max_tokens
            request = dataclasses.replace(request, config=dataclasses.replace(request.config, max_tokens=limit))
            keys.append(digest(keys[0], limit))
        with self._lock:
            flight = self._flights.setdefault(keys[0], threading.Lock())
        with flight:  # an identical request waits here, and then finds the reply
            for key in keys:
                if reply := self.recall(key, request):
                    return key, reply
            options = {"rollout_id": rollout_id, **self._timeout(lm), **options}
            reply = self.sender.buy(Order(lm, endpoint, request, endpoint.prices.worst(request, content), options))
            # A reply that our own max_tokens did not touch also serves runs that set none.
            key = keys[0] if reply.response and reply.response.finish_reason != "length" else keys[-1]
            if reply.storable:
                self.cache.put({key: reply.dump()})
        with self._lock:
            self._asked[key] = reply.cost
        return key, reply

    def _timeout(self, lm: Any) -> dict[str, float]:
        if not isinstance(lm.engine, str) or lm.kwargs.get("timeout") is not None:
            return {}
        return {"timeout": _REASONING_TIMEOUT if lm.supports_reasoning else _TIMEOUT}
