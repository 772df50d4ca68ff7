"""Getting one reply from a model: each attempt is paced, reserved and settled, and failures are retried."""

import asyncio
import concurrent.futures
import itertools
import math
import re
import threading
import time
from dataclasses import replace
from typing import Any

import dspy
from dspy.lm15 import Response

from shotsmith import _dspy
from shotsmith.errors import ShotsmithError
from shotsmith.oracles.requests import provider_errors
from shotsmith.oracles.requests.budget import POLL_SECONDS, Budgets, Cost
from shotsmith.oracles.requests.failure import Failure
from shotsmith.oracles.requests.marks import Prefixes
from shotsmith.oracles.requests.outgoing import Outgoing
from shotsmith.oracles.requests.pricing import Prices
from shotsmith.oracles.requests.reply import Reply
from shotsmith.oracles.requests.scope import IN_ENGINE
from shotsmith.oracles.requests.threads import in_background
from shotsmith.oracles.requests.throttle import Throttle
from shotsmith.oracles.requests.truncation import reached

GRACE_SECONDS = 1.0
"""For replies in flight when a time cap is met."""

_LONG_TIMEOUT = 600.0
_FLEX_TIMEOUT = 900.0  # as in OpenAI's examples
_FLEX_PATIENCE = 15  # times the usual: the tier is short of capacity for minutes at a time, and a refusal is free
_HOPELESS_ATTEMPTS = 12  # one request that keeps failing while others pass
_UNREACHED_SHARE = 1 / 6  # of the patience, for a server that has never answered: most often the address is wrong
_AMPLE = 32  # a budget is ample for a request if this many fit in what is left
_USUAL_LIMIT = 4096  # the most tokens that nearly every model lets a request ask for
_SMALL_CONTEXT = 20_000
_LIMIT_TOO_HIGH = re.compile(r"max_\w*tokens\b.*(too large|exceed|at most|less than|>)", re.IGNORECASE)


class Endpoint:
    """What a run knows of one model at one address."""

    def __init__(self, prices: Prices, num_threads: int) -> None:
        self.prices, self.throttle = prices, Throttle(num_threads)
        self.max_tokens = prices.max_tokens
        """A limit that its replies have fitted in so far."""
        self.longest_reply = prices.max_output_tokens or math.inf

    def worst(self, outgoing: Outgoing) -> Cost:
        return self.prices.worst(outgoing.call.request, outgoing.content)


class Sender:
    """The defaults are those of a `with Budget` block, whose code has its own threads and may expect long replies."""

    def __init__(self, num_threads: int = 128, patience: float = 60.0, timeout: float = _LONG_TIMEOUT) -> None:
        self.failed = 0
        self.last_failure: ShotsmithError | None = None
        self.last_bound = Cost()
        self.unpriced = False
        """Whether a model of unknown price was sent a request."""
        self.prefixes = Prefixes()
        self._num_threads, self.patience, self._timeout = num_threads, patience, timeout
        self._endpoints: dict[Any, Endpoint] = {}
        self._lock = threading.Lock()

    @property
    def knows_prices(self) -> bool:
        """Of every model asked, whether or not the cache answered for it."""
        return all(endpoint.prices.known for endpoint in self._endpoints.copy().values())

    def endpoint(self, lm: dspy.BaseLM, name: tuple[str, ...], budgets: Budgets) -> Endpoint:
        """Under a dollar cap, it refuses a model of unknown price."""
        prices = budgets.prices
        key = name, *prices.get(lm.model, ())
        with self._lock:
            if key not in self._endpoints:
                self._endpoints[key] = Endpoint(Prices(lm, prices), self._num_threads)
        if any(budget.usd is not None for budget in budgets):
            self._endpoints[key].prices.require()
        return self._endpoints[key]

    def explain(self, error: Exception, outgoing: Outgoing) -> ShotsmithError:
        ours = error.__cause__ if isinstance(error.__cause__, ShotsmithError) else error  # DSPy wraps an engine's
        return provider_errors.explain(ours, outgoing.lm, outgoing.call.options, self._patience(error, outgoing))

    def _patience(self, error: Exception, outgoing: Outgoing) -> float:
        lacks_capacity = outgoing.is_flex and Failure.of(error).status == 429
        return self.patience * (_FLEX_PATIENCE if lacks_capacity else 1)

    def note_failure(self, error: Exception, outgoing: Outgoing) -> None:
        with self._lock:
            self.failed += 1
            self.last_failure = self.explain(error, outgoing)

    def send(self, outgoing: Outgoing) -> Reply:
        """Raises DSPy's error if no retry can help, and a `ModelError` if the patience runs out."""
        outgoing = self.prefixes.marked(outgoing)
        with self.prefixes.turn(outgoing):
            return self._within_caps(outgoing)

    def _within_caps(self, outgoing: Outgoing) -> Reply:
        endpoint = self.endpoint(outgoing.lm, outgoing.endpoint, outgoing.budgets)
        if not outgoing.budgets.bounds_tokens:
            return self._retrying(outgoing, endpoint, endpoint.worst(outgoing))
        billing = outgoing.budgets.billing(outgoing.endpoint)
        with billing.first_request:  # alone, to learn whether the server bills more than a request shows
            if not billing.seen_any:
                return self._bounded(outgoing, endpoint)
        return self._bounded(outgoing, endpoint)

    def _bounded(self, outgoing: Outgoing, endpoint: Endpoint) -> Reply:
        """The reply that the request would get as it stands, from attempts whose cost has a bound.

        Where it has no `max_tokens`, ours must not show: one that cuts the reply is raised, and one that the model
        has no room for is dropped, since the model then bounds the reply itself.
        """
        if outgoing.call.request.config.max_tokens is not None:
            return self._retrying(outgoing, endpoint, endpoint.worst(outgoing))
        limit = endpoint.max_tokens
        generous = int(max(limit, endpoint.longest_reply if endpoint.longest_reply < math.inf else _USUAL_LIMIT))
        if outgoing.budgets.have_left(endpoint.worst(outgoing.limited(generous)) * _AMPLE):
            limit = generous
        while limit < endpoint.longest_reply:
            limited = outgoing.limited(limit)
            worst = endpoint.worst(limited)
            try:
                reply = self._retrying(limited, endpoint, worst)
            except dspy.LMInvalidRequestError as error:
                too_long = provider_errors.reason_in_error(error) == provider_errors.TOO_LONG
                if not (too_long or _LIMIT_TOO_HIGH.search(str(error))):
                    raise
                reply = self._retrying(outgoing, endpoint, worst)
                if worst.tokens <= _SMALL_CONTEXT:
                    endpoint.longest_reply = endpoint.max_tokens = worst.tokens
                return reply
            if not reached(limit, reply.response):
                written = (reply.response and reply.response.usage.output_tokens) or 0
                endpoint.max_tokens = max(endpoint.max_tokens, written * 3 // 2)
                return reply
            limit *= 8 if outgoing.budgets.have_left(worst * 8) else 2
        return self._retrying(outgoing, endpoint, endpoint.worst(outgoing.limited(int(endpoint.longest_reply))))

    def _retrying(self, outgoing: Outgoing, endpoint: Endpoint, worst: Cost) -> Reply:
        began = time.monotonic()
        for attempts in itertools.count(1):
            with _dspy.stream_progress() as stream:
                try:
                    return self._attempt(outgoing, endpoint, worst)
                except Exception as error:
                    if stream.emitted or not provider_errors.is_transient(error, outgoing.lm):
                        raise
                    failure = error
            patience, stated = self._patience(failure, outgoing), provider_errors.stated_wait(failure) or 0.0
            if provider_errors.is_unreachable(failure) and not outgoing.budgets.billing(outgoing.endpoint).seen_any:
                patience *= _UNREACHED_SHARE
            own = time.monotonic() - began if attempts >= _HOPELESS_ATTEMPTS else 0.0
            # The coming wait is not added in: "Retry-After: 60" is common, and must fit a patience of 60.
            if max(own, endpoint.throttle.seconds_failing(), stated) > patience:
                break
            if not stated:  # the throttle keeps a stated wait
                time.sleep(max(0.0, min(endpoint.throttle.back_off(attempts), outgoing.budgets.seconds_left())))
        raise self.explain(failure, outgoing)

    def _attempt(self, outgoing: Outgoing, endpoint: Endpoint, worst: Cost) -> Reply:
        budgets, request, billing = outgoing.budgets, outgoing.call.request, outgoing.budgets.billing(outgoing.endpoint)

        def bound() -> Cost:
            outgoing.require_wanted()
            self.last_bound = own = billing.bound(worst)
            return own

        with endpoint.throttle.place(outgoing.require_wanted):
            cost = reserved = budgets.reserve(bound)
            self.unpriced |= not endpoint.prices.known
            sent_at = time.monotonic()
            try:
                with _dspy.handing_down(IN_ENGINE):
                    response = self._transmit(outgoing)
                billed = endpoint.prices.actual(request, response)
                cost = billed or cost
                billing.record(worst, billed or Cost(calls=1))
                reason = provider_errors.reason_in_reply(response, outgoing.lm, request)
            except Exception as error:
                about_the_prompt = provider_errors.reason_in_error(error)
                if about_the_prompt or not provider_errors.may_be_billed(error):
                    cost = endpoint.prices.plain(*Failure.of(error).billed_tokens)
                if about_the_prompt:
                    endpoint.throttle.succeeded()
                else:
                    overloaded, wait = provider_errors.is_overload(error), provider_errors.stated_wait(error)
                    endpoint.throttle.failed(sent_at, overloaded=overloaded, retry_after=wait)
                    self.note_failure(error, outgoing)
                raise
            finally:
                budgets.settle(reserved, cost)
            endpoint.throttle.succeeded()
            return Reply(response, reason, cost)

    def _transmit(self, outgoing: Outgoing) -> Response:
        """One request. Clients time only the wait for each byte, so the whole reply is timed from outside."""
        lm, call, caller = outgoing.lm, outgoing.call, outgoing.caller
        streamed, seconds = dspy.settings.send_stream is not None, math.inf
        if isinstance(lm.engine, str) and not streamed:
            timeout = {**lm.kwargs, **call.options}.get("timeout")
            usual = _LONG_TIMEOUT if lm.supports_reasoning else self._timeout
            timeout = timeout or (_FLEX_TIMEOUT if outgoing.is_flex else usual)
            call = replace(call, options={**call.options, "timeout": timeout})
            seconds = getattr(timeout, "read", timeout) or math.inf
            future = in_background(lambda: _dspy.send(lm, call), concurrent.futures.Future())
        elif caller and (streamed or lm.async_engine):
            future = asyncio.run_coroutine_threadsafe(_dspy.asend(lm, call), caller.loop)
        else:
            return _dspy.send(lm, call)
        deadline = time.monotonic() + min(seconds, outgoing.budgets.seconds_left() + GRACE_SECONDS)
        try:
            while not concurrent.futures.wait([future], POLL_SECONDS).done:
                if caller:
                    caller.require_waiting()
                if time.monotonic() > deadline:
                    outgoing.budgets.require_open()
                    raise dspy.LMTimeoutError(f"The reply was not complete after {seconds:g} s", model=lm.model)
            return future.result()
        except concurrent.futures.CancelledError:
            raise asyncio.CancelledError from None
        finally:
            future.cancel()
