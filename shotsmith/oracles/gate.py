"""The one door to every model: cache first, then the budget, then the request, retried with patience."""

import dataclasses
import math
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import dspy
import tenacity
from dspy._vendor.lm15.serde import request_to_dict, response_from_dict, response_to_dict
from dspy.lm15 import Request, Response
from dspy.utils.exceptions import LMRateLimitError, LMServerError, LMTimeoutError

from shotsmith.errors import ShotsmithError
from shotsmith.oracles import faults
from shotsmith.oracles.budget import Budget, BudgetExhaustedError, Cost, Halt
from shotsmith.oracles.cache import ReplyCache, digest
from shotsmith.oracles.endpoint import Endpoint, identity
from shotsmith.oracles.gated_lm import GatingAdapter, gated_copy

_TIMEOUT = 120.0
_REASONING_TIMEOUT = 600.0
_HOPELESS_ATTEMPTS = 12  # one request that keeps failing while others pass


class Reply(NamedTuple):
    """What the cache holds for a request: the response or the verdict on its prompt, and what it cost."""

    response: Response | None
    verdict: str | None
    cost: Cost

    def dump(self) -> dict[str, Any]:
        # The provider's raw payload stays out: it can hold headers.
        response = self.response and response_to_dict(self.response)
        return {"response": response, "verdict": self.verdict, "tokens": self.cost.tokens, "usd": self.cost.usd}

    @classmethod
    def load(cls, record: Any) -> "Reply | None":
        try:
            response = None if record["verdict"] else response_from_dict(record["response"])
            return cls(response, record["verdict"], Cost(1, record["tokens"], record["usd"]))
        except (KeyError, TypeError, ValueError):
            return None


@dataclass
class Receipt:
    """What one check asked of the gate. It travels in `dspy.context`, to reach the program's own threads."""

    keys: list[str] = field(default_factory=list)
    halted: bool = False


class Gate:
    def __init__(self, budget: Budget, cache: ReplyCache, *, num_threads: int, patience: float) -> None:
        self.budget, self.cache = budget, cache
        self.sent = Cost()
        self.cached = 0
        self.failed = 0
        self.last_failure: ShotsmithError | None = None
        self.unpriced = False
        self.given_max_tokens: dict[str, int] = {}
        self.error: ShotsmithError | None = None
        self._asked: dict[str, Cost] = {}
        self._num_threads, self._patience = num_threads, patience
        self._stopped = threading.Event()
        self._lock = threading.RLock()
        self._endpoints: dict[tuple[str, ...], Endpoint] = {}
        self._copies: weakref.WeakKeyDictionary[dspy.BaseLM, dspy.BaseLM] = weakref.WeakKeyDictionary()
        self._flights: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

    @property
    def asked(self) -> Cost:
        """The cost of the distinct requests so far, cached or not. Faults and thread timing do not move it."""
        with self._lock:
            costs = list(self._asked.values())
        return Cost(len(costs), sum(cost.tokens for cost in costs), math.fsum(cost.usd for cost in costs))

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Send everything that DSPy modules ask inside through this gate."""
        lm = dspy.settings.lm
        gated = self.wrap(lm) if isinstance(lm, dspy.BaseLM) else lm
        with self.budget.running(), dspy.context(lm=gated, adapter=GatingAdapter(self), disable_history=True):
            yield

    def wrap(self, lm: dspy.BaseLM) -> dspy.BaseLM:
        if getattr(lm, "gate", None) is self:
            return lm
        with self._lock:
            if lm not in self._copies:
                self._copies[lm] = gated_copy(lm, self)
            return self._copies[lm]

    def stop(self, error: ShotsmithError | None = None) -> None:
        """Let no more requests out."""
        with self._lock:
            self.error = self.error or error
        self._stopped.set()

    def endpoint(self, lm: dspy.BaseLM, name: tuple[str, ...]) -> Endpoint:
        with self._lock:
            if name not in self._endpoints:
                self._endpoints[name] = Endpoint(lm, self.budget, self._num_threads)
            return self._endpoints[name]

    def recall(self, key: str) -> Reply | None:
        """The cached reply, counted as a hit."""
        reply = Reply.load(self.cache.get(key))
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
        if reply.verdict:
            raise faults.error_for(reply.verdict, lm.model)
        return reply.response

    def _recall_or_buy(self, lm: Any, request: Request, rollout_id: Any, options: dict[str, Any]) -> tuple[str, Reply]:
        name = identity(lm, options)
        endpoint = self.endpoint(lm, name)
        content = request_to_dict(request)
        keys = [digest(name, content, rollout_id)]
        if self.budget.bounds_tokens and request.config.max_tokens is None:
            limit = self.given_max_tokens[lm.model] = endpoint.tariff.max_tokens
            request = dataclasses.replace(request, config=dataclasses.replace(request.config, max_tokens=limit))
            keys.append(digest(keys[0], limit))
        with self._lock:
            flight = self._flights.setdefault(keys[0], threading.Lock())
        with flight:  # an identical request waits here, and then finds the reply
            for key in keys:
                if reply := self.recall(key):
                    return key, reply
            options = {"rollout_id": rollout_id, **self._timeout(lm), **options}
            reply = self._buy(lm, endpoint, request, endpoint.tariff.worst(request, content), options)
            # A reply that our own max_tokens did not touch also serves runs that set none.
            key = keys[0] if reply.response and reply.response.finish_reason != "length" else keys[-1]
            self.cache.put({key: reply.dump()})
        with self._lock:
            self._asked[key] = reply.cost
        return key, reply

    def _timeout(self, lm: Any) -> dict[str, float]:
        if not isinstance(lm.engine, str) or lm.kwargs.get("timeout") is not None:
            return {}
        return {"timeout": _REASONING_TIMEOUT if lm.supports_reasoning else _TIMEOUT}

    def _buy(self, lm: Any, endpoint: Endpoint, request: Request, worst: Cost, options: dict[str, Any]) -> Reply:
        if self.budget.bounds_tokens and not endpoint.has_answered:
            with endpoint.first_request:  # alone, to learn whether the server bills more than a request shows
                if not endpoint.has_answered:
                    return self._persist(lm, endpoint, request, worst, options)
        return self._persist(lm, endpoint, request, worst, options)

    def _persist(self, lm: Any, endpoint: Endpoint, request: Request, worst: Cost, options: dict[str, Any]) -> Reply:
        def wait(state: Any) -> float:
            return state.outcome.exception().retry_after or endpoint.throttle.back_off(state.attempt_number)

        def out_of_patience(state: Any) -> bool:
            hopeless = state.attempt_number >= _HOPELESS_ATTEMPTS and state.seconds_since_start > self._patience
            return hopeless or endpoint.throttle.seconds_failing() + state.upcoming_sleep > self._patience

        def sleep(seconds: float) -> None:
            self._stopped.wait(min(seconds, max(0.0, self.budget.seconds_left())))

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: faults.is_transient(error, lm)),
            wait=wait,
            stop=out_of_patience,
            sleep=sleep,
            reraise=True,
        )
        try:
            return retrying(self._attempt, lm, endpoint, request, worst, options)
        except Exception as error:
            explained = faults.explain(error, lm, options, self._patience)
        self.stop(explained)
        raise Halt  # outside the handler, so that no traceback carries the server's words

    def _attempt(self, lm: Any, endpoint: Endpoint, request: Request, worst: Cost, options: dict[str, Any]) -> Reply:
        with endpoint.throttle.place(self._check_stopped):
            cost = reserved = endpoint.bound(worst)
            self.budget.reserve(reserved)
            sent_at = time.monotonic()
            try:
                response = lm.send(request, **options)
                cost = endpoint.tariff.actual(request, response) or reserved
                if response.finish_reason == "error":
                    raise LMServerError("The reply ended in an error.", model=lm.model)
                endpoint.record(worst, cost)
                reply = Reply(response, None, cost)
            except Exception as error:
                verdict = faults.verdict_on_prompt(error)
                if verdict or not faults.may_be_billed(error):
                    cost = Cost(calls=1)
                if verdict is None:
                    self._note_failure(error, lm, endpoint, sent_at, options)
                    raise
                reply = Reply(None, verdict, cost)
            finally:
                self.budget.settle(reserved, cost)
                with self._lock:
                    self.sent += cost
                    self.unpriced |= not endpoint.tariff.known
            endpoint.throttle.succeeded()
            return reply

    def _note_failure(self, error: Exception, lm: Any, endpoint: Endpoint, sent_at: float, options: Any) -> None:
        overloaded = isinstance(error, LMRateLimitError | LMTimeoutError)
        endpoint.throttle.failed(sent_at, overloaded=overloaded, retry_after=getattr(error, "retry_after", None))
        with self._lock:
            self.failed += 1
            self.last_failure = faults.explain(error, lm, options, self._patience)

    def _check_stopped(self) -> None:
        if self._stopped.is_set():
            raise Halt
        if self.budget.seconds_left() <= 0:
            raise BudgetExhaustedError
