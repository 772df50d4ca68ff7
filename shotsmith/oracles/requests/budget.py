"""Caps on spending, reserved before each request and settled after it."""

import math
import numbers
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from shotsmith.errors import InputError

DEFAULT_CALLS = 10_000
"""The cap on a job whose user set none."""

POLL_SECONDS = 0.2
"""How often a waiting request looks whether its run is over."""

_USD_DIGITS = 12  # sums are rounded, so that 25 calls at $0.01 come to $0.25 and no more
_settled = threading.Condition()  # one for all budgets, so that a request is reserved in several at once
_blocks: ContextVar[tuple[AbstractContextManager[Any], ...]] = ContextVar("blocks", default=())


@dataclass(frozen=True, slots=True)
class Cost:
    calls: int = 0
    tokens: int = 0
    usd: float = 0.0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.calls + other.calls, self.tokens + other.tokens, round(self.usd + other.usd, _USD_DIGITS))

    def __sub__(self, other: "Cost") -> "Cost":
        return self + other * -1

    def __mul__(self, times: int) -> "Cost":
        return Cost(self.calls * times, self.tokens * times, self.usd * times)

    def at_least(self, other: "Cost") -> "Cost":
        return Cost(max(self.calls, other.calls), max(self.tokens, other.tokens), max(self.usd, other.usd))


class BillingHistory:
    """What one server has billed. It can be more than a request shows: a flat fee, or a hidden system prompt."""

    def __init__(self) -> None:
        self.first_request = threading.Lock()
        self._dearest = self._surcharge = Cost()

    @property
    def seen_any(self) -> bool:
        return self._dearest.calls > 0

    def bound(self, worst: Cost) -> Cost:
        """A request's own worst case, raised by what this server is known to add."""
        return (worst + self._surcharge).at_least(self._dearest)

    def record(self, worst: Cost, actual: Cost) -> None:
        with _settled:
            if actual.tokens > worst.tokens or actual.usd > worst.usd:
                self._surcharge = self._surcharge.at_least(Cost(0, actual.tokens, actual.usd))
            self._dearest = self._dearest.at_least(actual)


class BudgetExhaustedError(BaseException):
    """The next request does not fit in `budget`. Not an `Exception`: programs and DSPy's optimizers swallow those."""

    def __init__(self, budget: "Budget | None" = None) -> None:
        self.budget = budget


class Budget:
    """Caps that are never passed. Give one to an optimizer, or put any DSPy code in `with Budget(...):`.

    A `with` block that meets a cap ends with a `ShotsmithError`. Runs and blocks that use one `Budget` share it.

    Args:
        calls: Requests sent, counting retries, adapter fallbacks, votes, teachers and judges.
        usd: Dollars.
        tokens: Input and output tokens together.
        seconds: Time spent inside runs and blocks.
        prices: Dollars for a million `(input, output)` tokens, by model name, where DSPy's table has none or the
            wrong one.
    """

    def __init__(
        self,
        calls: int | None = None,
        usd: float | None = None,
        tokens: int | None = None,
        seconds: float | None = None,
        *,
        prices: Mapping[str, tuple[float, float]] | None = None,
    ) -> None:
        self.calls, self.usd, self.tokens, self.seconds = calls, usd, tokens, seconds
        self.prices = dict(prices or {})
        for name, limit in self.limits.items():
            if not is_amount(limit):
                raise InputError(f"The cap on {name} is {limit!r}. Give a number of 0 or more, or None for no cap.")
        for model, price in self.prices.items():
            if not (isinstance(price, tuple | list) and len(price) == 2 and all(map(is_amount, price))):
                raise InputError(f"The price of {model} is {price!r}. Give (input, output) dollars a million tokens.")
        self.paid = Cost()
        """What the requests that have ended cost."""
        self._reserved = Cost()
        self._held: dict[str, Cost] = {}  # the lines of batches by key, which outlast a run that is interrupted
        self._all_held = Cost()
        self._billing: dict[tuple[str, ...], BillingHistory] = {}  # outlasts a run, to bound the next one's first call
        self._seconds_used = 0.0
        self._runs = 0
        self._running_since = 0.0

    def __enter__(self) -> "Budget":
        from shotsmith.oracles.requests.meter import metering  # which is built on this module

        block = metering(self)
        block.__enter__()
        _blocks.set((*_blocks.get(), block))  # not on the budget, which several threads may enter at once
        return self

    def __exit__(self, *error: Any) -> None:
        *outer, block = _blocks.get()
        _blocks.set(tuple(outer))
        block.__exit__(*error)

    @property
    def spent(self) -> Cost:
        """A request that has had no reply counts at its worst case."""
        with _settled:
            return self.paid + self._reserved + self._all_held

    @property
    def limits(self) -> dict[str, float]:
        caps = {"calls": self.calls, "usd": self.usd, "tokens": self.tokens, "seconds": self.seconds}
        return {name: cap for name, cap in caps.items() if cap is not None}

    @property
    def bounds_tokens(self) -> bool:
        """Whether a request's size matters, so that its reply needs a bound."""
        return self.usd is not None or self.tokens is not None

    def left(self) -> dict[str, float]:
        """What each cap still allows. An uncollected batch is left aside, so that a run plans again as it did."""
        with _settled:
            spent = self.paid + self._reserved
        return {n: self.seconds_left() if n == "seconds" else cap - getattr(spent, n) for n, cap in self.limits.items()}

    def seconds_left(self) -> float:
        if self.seconds is None:
            return math.inf
        with _settled:
            return self.seconds - self._seconds_used - (time.monotonic() - self._running_since if self._runs else 0.0)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Count the time inside against `seconds`. Where runs overlap, it counts once."""
        with _settled:
            if not self._runs:
                self._running_since = time.monotonic()
            self._runs += 1
        try:
            yield
        finally:
            with _settled:
                self._runs -= 1
                if not self._runs:
                    self._seconds_used += time.monotonic() - self._running_since

    def allows(self, total: Cost) -> bool:
        return (
            (self.calls is None or total.calls <= self.calls)
            and (self.tokens is None or total.tokens <= self.tokens)
            and (self.usd is None or total.usd <= round(self.usd, _USD_DIGITS))
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Budget":
        return self  # a copy would double the cap

    def __repr__(self) -> str:
        return f"Budget({', '.join(f'{name}={limit}' for name, limit in self.limits.items())})"


class InternalBudget(Budget):
    """One that the user did not set, so that no job plans to spend it."""

    waits = 0
    """For batches."""


class Budgets(tuple[Budget, ...]):
    """Those that a request counts against, outermost first, each once."""

    def plus(self, *more: Budget | None) -> "Budgets":
        return Budgets(dict.fromkeys(budget for budget in (*self, *more) if budget))

    @property
    def prices(self) -> dict[str, tuple[float, float]]:
        return {model: price for budget in self for model, price in budget.prices.items()}

    @property
    def bounds_tokens(self) -> bool:
        return any(budget.bounds_tokens for budget in self)

    def billing(self, endpoint: tuple[str, ...]) -> BillingHistory:
        keeper = next((budget for budget in self if budget.bounds_tokens), self[0])
        return keeper._billing.setdefault(endpoint, BillingHistory())

    def left(self) -> dict[str, float]:
        """What the tightest cap of each kind still allows."""
        each = [budget.left() for budget in self]
        return {name: max(0, min(left.get(name, math.inf) for left in each)) for left in each for name in left}

    def seconds_left(self) -> float:
        return min((budget.seconds_left() for budget in self), default=math.inf)

    def have_left(self, cost: Cost) -> bool:
        """Whether its tokens and dollars fit, once the requests in flight are left aside."""
        return all(budget.allows(budget.paid + Cost(0, cost.tokens, cost.usd)) for budget in self)

    def require_open(self) -> None:
        """Raise if no request at all may start any more."""
        for budget in self:
            if budget.calls == 0 or budget.seconds_left() <= 0:
                raise BudgetExhaustedError(budget)

    def reserve(self, bound: Callable[[], Cost]) -> Cost:
        """Set aside a request's worst case. `bound` gives it, and is asked again after each wait.

        One that does not fit waits for those in flight. They may cost less than was set aside; and if not, they have
        all been answered and counted by the time that the refusal ends the block.
        """
        with _settled:
            while True:
                self.require_open()
                worst = bound()
                full = next((budget for budget in self if not budget.allows(budget.spent + worst)), None)
                if full is None:
                    break
                if not full._reserved.calls:
                    raise BudgetExhaustedError(full)
                _settled.wait(POLL_SECONDS)
            for budget in self:
                budget._reserved += worst
        return worst

    def count_wait(self) -> None:
        for budget in self:
            if isinstance(budget, InternalBudget):
                budget.waits += 1

    def hold(self, key: str, worst: Cost) -> Budget | None:
        """Set aside the worst case of a batch's line until `release`, or give the budget in which it does not fit."""
        with _settled:
            new = [budget for budget in self if key not in budget._held]
            full = next((budget for budget in new if not budget.allows(budget.spent + worst)), None)
            for budget in () if full else new:
                budget._held[key], budget._all_held = worst, budget._all_held + worst
        return full

    def release(self, key: str, actual: Cost) -> None:
        with _settled:
            for budget in self:
                if worst := budget._held.pop(key, None):
                    budget._all_held = budget._all_held - worst if budget._held else Cost()
                    budget.paid += actual

    def settle(self, worst: Cost, actual: Cost) -> None:
        with _settled:
            for budget in self:
                budget._reserved = budget._reserved - worst if budget._reserved.calls > 1 else Cost()
                budget.paid += actual
            _settled.notify_all()


def is_amount(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf
