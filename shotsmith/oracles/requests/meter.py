"""A meter puts each request of a block through the cache, and hands the rest to the sender with the open budgets."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import dspy
from dspy.lm15 import Message, Response, Usage

from shotsmith import _dspy
from shotsmith.errors import BudgetError, ShotsmithError
from shotsmith.oracles.requests import provider_errors
from shotsmith.oracles.requests.budget import Budget, BudgetExhaustedError, Cost, InternalBudget
from shotsmith.oracles.requests.cache import ReplyCache, as_json, digest
from shotsmith.oracles.requests.endpoint import identity, without_keys
from shotsmith.oracles.requests.outgoing import Outgoing
from shotsmith.oracles.requests.reply import Reply
from shotsmith.oracles.requests.scope import AsyncCaller, RequestLog, Scope, current_scope, install, open_meters
from shotsmith.oracles.requests.sender import Sender
from shotsmith.oracles.requests.threads import queue_workers


@dataclass(frozen=True)
class Route:
    """How requests are answered. A block keeps that of the block around it, and a run has its own."""

    sender: Sender
    cache: ReplyCache | None = None
    """None leaves caching to DSPy, as each LM asks for it, and leaves errors about one request to the caller."""
    dry_run: Callable[[dspy.BaseLM, _dspy.PreparedCall], str] | None = None
    """Makes up the text of each reply. Then nothing is sent."""
    goes_on_after: Callable[[ShotsmithError], bool] | None = None
    """Whether the run goes on without a request that failed for good. A run that scores never does."""


class Meter:
    """Open one with `metering`."""

    def __init__(self, outer: Scope, budgets: tuple[Budget | None, ...], route: Route | None, quiet: bool) -> None:
        inherited = outer.meter and outer.meter.route
        self.route: Route = inherited if inherited and (inherited.dry_run or not route) else route or Route(Sender())
        self.outer, self.ends_quietly = outer, quiet
        self.total = InternalBudget()
        """It counts the block's requests, and its cap goes to 0 to stop them."""
        self.budgets = outer.budgets.plus(*budgets, self.total)
        self.error: ShotsmithError | None = None
        self.refusal: BudgetExhaustedError | None = None
        self.refused_a_thread = False
        self._connections: set[int] = set()
        self._other_threads = {threading.main_thread().ident, threading.get_ident()}
        self._queue_workers = queue_workers()
        self._ended = False

    def answer(
        self, lm: dspy.BaseLM, call: _dspy.PreparedCall, log: RequestLog | None, caller: AsyncCaller | None = None
    ) -> _dspy.CallResult:
        """The result of one call of an LM: a request for each of its `n` completions."""
        self.expect(lm)
        cache, dry_run = self.route.cache, self.route.dry_run
        if dry_run:
            made_up = Response(None, lm.model, Message.assistant(dry_run(lm, call)), "stop", Usage())
            if log is None:  # the thread may be the application's own, which must not act on a made-up reply
                raise BudgetExhaustedError(self.total)
            return _dspy.result_of(lm, call, [made_up] * call.n)
        if cache is None and (result := _dspy.cached_result(lm, call)):
            return result
        name, responses, usd, paid = identity(lm, call.options), [], 0.0, False
        reused = log.reused if log else None
        try:
            prices = self.route.sender.endpoint(lm, name, self.budgets).prices
            for index, single in enumerate(call.candidates()):
                outgoing = Outgoing(lm, single, as_json(single.request), name, self.budgets, caller, reused)
                sample = [call.rollout_id, index] if index else call.rollout_id
                reply, sent = self._cached(outgoing, sample, cache, log) if cache else (self._send(outgoing), True)
                if cache and reply.unanswerable:
                    raise provider_errors.error_for(reply.unanswerable, lm.model)
                responses.append(reply.response)
                usd, paid = usd + reply.cost.usd, paid or sent
        except ShotsmithError as error:
            self.stop(error)
            raise BudgetExhaustedError(self.total) from None
        result = _dspy.result_of(lm, call, responses, usd if prices.known else None)
        result.cache_hit = not paid
        if cache is None:
            _dspy.cache_result(lm, call, result)
        return result

    def _cached(
        self, outgoing: Outgoing, sample: object, cache: ReplyCache, log: RequestLog | None
    ) -> tuple[Reply, bool]:
        """The reply, and whether it had to be sent."""
        key = digest(outgoing.endpoint, without_keys(outgoing.content), sample)
        if log and (repeat := next(log.times_asked[key])):
            key = digest(key, "repeat", repeat)  # a check that asks again wants a new sample
        if log and log.round and not cache.has(key, outgoing.call.request):
            log.round.wait_for(key, outgoing, log)
        with cache.lock_for(key):
            found = cache.get(key, outgoing.call.request)
            reply = found or self._send(outgoing, key, log)
            if not found:
                if reply.response and not reply.unanswerable:
                    provider_errors.require_room_to_think(reply.response, outgoing.lm, outgoing.call.request)
                cache.put(key, reply)
        if log:
            log.replies[key] = reply
        return reply, not found

    def _send(self, outgoing: Outgoing, key: str = "", log: RequestLog | None = None) -> Reply:
        sender = self.route.sender
        try:
            return (log.round.take(key) if log and log.round else None) or sender.send(outgoing)
        except Exception as error:
            is_about_the_account = provider_errors.is_about_the_account(error)
            if self.route.cache is None and not (isinstance(error, ShotsmithError) or is_about_the_account):
                raise
            if reason := provider_errors.reason_in_error(error):
                return Reply(None, reason, Cost(calls=1))
            explained = sender.explain(error, outgoing)
            if self.route.goes_on_after and not is_about_the_account and self.route.goes_on_after(explained):
                return Reply(None, provider_errors.FAILED, Cost(calls=1))
        raise explained  # outside the handler, so that no traceback carries the server's words

    def stop(self, error: ShotsmithError | None = None) -> None:
        """Let no more requests out. The block ends with the first error given."""
        self.error = self.error or error
        self.total.calls = 0

    def expect(self, lm: dspy.BaseLM) -> None:
        """Note that the block uses this LM."""
        self._connections.add(_dspy.connection_id(lm))

    def may_use(self, thread: int, lm: dspy.BaseLM | None) -> bool:
        """Whether a thread that is older than the block may be making this call for it."""
        if thread in self._other_threads:
            return False
        return thread in self._queue_workers or (lm is not None and _dspy.connection_id(lm) in self._connections)

    def has_released(self, thread: int) -> bool:
        """Whether a thread that the block started had done its work by the end, and was waiting for more."""
        return self._ended and thread in self._queue_workers

    def end(self) -> None:
        self._queue_workers, self._ended = queue_workers(), True


@contextmanager
def metering(*budgets: Budget | None, route: Route | None = None, quiet: bool = False) -> Iterator[Meter]:
    """Count every request made inside against these budgets, and against those already open.

    Meeting a cap ends the block: with a `BudgetError`, or if `quiet` by setting the meter's `refusal`.
    """
    install()
    outer = current_scope()
    meter = Meter(outer, budgets, route, quiet)
    if route is None and isinstance(dspy.settings.lm, dspy.BaseLM):
        meter.expect(dspy.settings.lm)
    with ExitStack() as stack:
        for budget in meter.budgets:
            stack.enter_context(budget.running())
        stack.enter_context(_dspy.handing_down(Scope(meter, None if route else outer.log)))
        open_meters.append(meter)
        stack.callback(open_meters.remove, meter)
        stack.callback(meter.end)
        try:
            yield meter
        except BaseException as error:
            meter.stop()
            if isinstance(error, BudgetExhaustedError):
                meter.refusal = error
            elif quiet or not meter.refusal or isinstance(error, KeyboardInterrupt | SystemExit):
                raise
    if quiet or meter.refusal:  # otherwise, work that the block left running goes on under its budgets
        meter.stop()
    if meter.error:
        raise meter.error from None
    if meter.refusal and not quiet:
        if meter.refusal.budget in outer.budgets and not outer.plain_thread:
            raise meter.refusal
        met = meter.refusal.budget
        raise BudgetError(
            f"{met!r} ran out after {meter.total.spent.calls:,} calls in this block. Raise the cap, or ask for less."
        ) from None
