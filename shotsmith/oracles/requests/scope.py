"""Which meter a model call belongs to, and the one place where every call of every `dspy.LM` is intercepted."""

import asyncio
import itertools
import threading
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import dspy

from shotsmith import _dspy
from shotsmith.errors import BudgetError
from shotsmith.oracles.requests.budget import BudgetExhaustedError, Budgets
from shotsmith.oracles.requests.reply import Reply
from shotsmith.oracles.requests.threads import follow_threads, in_background

if TYPE_CHECKING:
    from shotsmith.oracles.requests.batches.round import Round
    from shotsmith.oracles.requests.meter import Meter


@dataclass
class RequestLog:
    """What one check has asked."""

    times_asked: defaultdict[str, Iterator[int]] = field(default_factory=lambda: defaultdict(itertools.count))
    replies: dict[str, Reply] = field(default_factory=dict)
    refusal: BudgetExhaustedError | None = None
    reused: bool = False
    """Whether other checks are about to send the same demos."""
    round: "Round | None" = None
    """Gathers its requests into batches."""
    place: int = 0
    """Among the round's checks."""
    may_start_again: bool = False
    """Whether it has run none of the user's code so far."""


@dataclass(frozen=True, eq=False)
class Scope:
    """It follows the code inside a block, to its tasks and its threads."""

    meter: "Meter | None" = None
    log: RequestLog | None = None
    plain_thread: bool = False

    @property
    def budgets(self) -> Budgets:
        return self.meter.budgets if self.meter else Budgets()

    def __reduce__(self) -> Any:
        return Scope, ()  # dspy.settings.save pickles it


OUTSIDE = Scope()
IN_ENGINE = Scope()
"""While a request is being sent. A custom engine may pass it on to another LM, where it is not counted again."""

open_meters: list["Meter"] = []


def current_scope(lm: dspy.BaseLM | None = None) -> Scope:
    """Where a thread does not show whose work it does, the innermost block that may have given it the work counts."""
    scope, thread = _dspy.inherited(), threading.get_ident()
    if scope is None or (scope.plain_thread and scope.meter.has_released(thread)):
        meters = (meter for meter in open_meters[::-1] if meter.may_use(thread, lm))
        return next((Scope(meter, plain_thread=True) for meter in meters), OUTSIDE)
    return scope


def _scope_for_a_task() -> Scope | None:
    """Work that is handed out while no block is open may yet be done for a later one."""
    scope = current_scope()
    return scope if scope.meter or open_meters else None


def _scope_for_a_thread() -> Scope | None:
    scope = _scope_for_a_task()
    return replace(scope, plain_thread=True) if scope and scope.meter else scope


@contextmanager
def _noting_refusals(scope: Scope) -> Iterator[None]:
    """The user's code may swallow a refusal, so each block and check that it ends is told of it here."""
    try:
        yield
    except BudgetExhaustedError as refusal:
        each, absorbed = scope, False
        while each.meter and refusal.budget in each.budgets:
            if each.log and each.meter.ends_quietly:
                each.log.refusal = refusal
            if not absorbed:
                each.meter.refusal = refusal
                each.meter.refused_a_thread |= scope.plain_thread
            absorbed |= each.meter.ends_quietly
            each = each.meter.outer
        if scope.plain_thread:  # anything but an Exception would kill the thread, and leave others waiting for it
            raise BudgetError("The request was not sent: the budget has run out, or its run has ended.") from None
        raise


def _execute(lm: dspy.BaseLM, call: _dspy.PreparedCall) -> _dspy.CallResult:
    scope = current_scope(lm)
    if scope.meter is None:
        return _dspy.execute(_dspy.without_retries(lm) if scope is IN_ENGINE else lm, call)
    with _noting_refusals(scope):
        return scope.meter.answer(lm, call, scope.log)


async def _aexecute(lm: dspy.BaseLM, call: _dspy.PreparedCall) -> _dspy.CallResult:
    scope = current_scope(lm)
    if (meter := scope.meter) is None:
        return await _dspy.aexecute(_dspy.without_retries(lm) if scope is IN_ENGINE else lm, call)
    caller = AsyncCaller(asyncio.get_running_loop(), Future())
    with _noting_refusals(scope):
        return await asyncio.wrap_future(
            in_background(lambda: meter.answer(lm, call, scope.log, caller), caller.result)
        )


@dataclass(frozen=True)
class AsyncCaller:
    """A task that awaits a call, while a thread waits for the budget in its place."""

    loop: asyncio.AbstractEventLoop
    result: Future[Any]

    def require_waiting(self) -> None:
        if self.result.cancelled() or self.loop.is_closed():
            raise asyncio.CancelledError


_installing = threading.Lock()


def install() -> None:
    """Done once, when the first block opens. Calls outside any block then pass straight through."""
    with _installing:
        if _dspy.intercept(_execute, _aexecute):
            follow_threads(_scope_for_a_thread, _scope_for_a_task)
