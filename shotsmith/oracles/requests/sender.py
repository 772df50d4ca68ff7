"""Buying one reply: each attempt is paced, reserved and settled, and failures are retried with patience."""

import threading
import time
from typing import Any, NamedTuple

import tenacity
from dspy.lm15 import Request

from shotsmith.errors import ShotsmithError
from shotsmith.oracles.requests import provider_errors
from shotsmith.oracles.requests.budget import Budget, BudgetExhaustedError, Cost, Halt
from shotsmith.oracles.requests.endpoint import Endpoint
from shotsmith.oracles.requests.reply import Reply

_HOPELESS_ATTEMPTS = 12  # one request that keeps failing while others pass
_UNREACHED_SHARE = 1 / 6  # of the patience, for a server that has never answered: most often the address is wrong


class Order(NamedTuple):
    lm: Any
    endpoint: Endpoint
    request: Request
    worst: Cost
    options: dict[str, Any]


class Sender:
    """Sends one run's requests, and keeps its accounts."""

    def __init__(self, budget: Budget, patience: float) -> None:
        self.failed = 0
        self.last_failure: ShotsmithError | None = None
        self.last_bound = Cost()
        self.unpriced = False
        self.stopped = threading.Event()
        self._budget, self._patience = budget, patience
        self._settled = Cost()
        self._in_flight: list[Cost] = []
        self._lock = threading.Lock()

    @property
    def sent(self) -> Cost:
        """A request counts as a call once it leaves. One that the run ends without counts at its worst case."""
        with self._lock:
            if self.stopped.is_set():
                return sum(self._in_flight, self._settled)
            return self._settled + Cost(calls=len(self._in_flight))

    def buy(self, order: Order) -> Reply:
        """Raises a `ShotsmithError` for a fault that lasts, and `Halt` if the run or the budget is over."""
        bills = order.endpoint.bills
        if self._budget.bounds_tokens and not bills.seen_any:
            with order.endpoint.first_request:  # alone, to learn whether the server bills more than a request shows
                if not bills.seen_any:
                    return self._persist(order)
        return self._persist(order)

    def _persist(self, order: Order) -> Reply:
        throttle = order.endpoint.throttle

        def wait(state: Any) -> float:
            return provider_errors.stated_wait(state.outcome.exception()) or throttle.back_off(state.attempt_number)

        def out_of_patience(state: Any) -> bool:
            error, patience = state.outcome.exception(), self._patience
            if provider_errors.is_unreachable(error) and not order.endpoint.bills.seen_any:
                patience *= _UNREACHED_SHARE
            own = state.seconds_since_start if state.attempt_number >= _HOPELESS_ATTEMPTS else 0.0
            # The coming wait is not added in: "Retry-After: 60" is common, and must fit a patience of 60.
            return max(own, throttle.seconds_failing(), provider_errors.stated_wait(error) or 0.0) > patience

        def sleep(seconds: float) -> None:
            self.stopped.wait(min(seconds, max(0.0, self._budget.seconds_left())))

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: provider_errors.is_transient(error, order.lm)),
            wait=wait,
            stop=out_of_patience,
            sleep=sleep,
            reraise=True,
        )
        try:
            return retrying(self._attempt, order)
        except Exception as error:
            explained = provider_errors.explain(error, order.lm, order.options, self._patience)
        raise explained  # outside the handler, so that no traceback carries the server's words

    def _attempt(self, order: Order) -> Reply:
        lm, endpoint, request, worst, options = order

        def bound() -> Cost:
            self._check_stopped()
            self.last_bound = own = endpoint.bills.bound(worst)
            return own

        with endpoint.throttle.place(self._check_stopped):
            cost = reserved = self._budget.reserve(bound)
            with self._lock:
                self._in_flight.append(reserved)
                self.unpriced |= not endpoint.prices.known
            sent_at = time.monotonic()
            try:
                response = lm.send(request, **options)
                if billed := endpoint.prices.actual(request, response):
                    cost = billed
                endpoint.bills.record(worst, billed or Cost(calls=1))
                reason = provider_errors.reason_in_reply(response, lm, request)
            except Exception as error:
                response, reason = None, provider_errors.reason_in_error(error)
                if reason or not provider_errors.may_be_billed(error):
                    cost = Cost(calls=1)
                if reason is None:
                    self._note_failure(error, order, sent_at)
                    raise
            finally:
                with self._lock:
                    self._in_flight.remove(reserved)
                    self._settled += cost
                self._budget.settle(reserved, cost)
            endpoint.throttle.succeeded()
            return Reply(response, reason, cost)

    def _note_failure(self, error: Exception, order: Order, sent_at: float) -> None:
        retry_after = provider_errors.stated_wait(error)
        order.endpoint.throttle.failed(sent_at, overloaded=provider_errors.is_overload(error), retry_after=retry_after)
        with self._lock:
            self.failed += 1
            self.last_failure = provider_errors.explain(error, order.lm, order.options, self._patience)

    def _check_stopped(self) -> None:
        if self.stopped.is_set():
            raise Halt
        if self._budget.seconds_left() <= 0:
            raise BudgetExhaustedError
