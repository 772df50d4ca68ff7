"""Caps on spending, reserved before each request and settled after it."""

import math
import numbers
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from shotsmith.errors import InputError

DEFAULT_CALLS = 10_000
"""The cap on a job whose user set none."""

POLL_SECONDS = 0.2
"""How often a waiting request looks whether its run is over."""

_USD_DIGITS = 12  # sums are rounded, so that 25 calls at $0.01 come to $0.25 and no more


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


class Bills:
    """What one server has billed. It can be more than a request shows: a flat fee, or a hidden system prompt."""

    def __init__(self) -> None:
        self._dearest = self._surcharge = Cost()
        self._lock = threading.Lock()

    @property
    def seen_any(self) -> bool:
        return self._dearest.calls > 0

    def bound(self, worst: Cost) -> Cost:
        """A request's own worst case, raised by what this server is known to add."""
        return (worst + self._surcharge).at_least(self._dearest)

    def record(self, worst: Cost, actual: Cost) -> None:
        with self._lock:
            if actual.tokens > worst.tokens or actual.usd > worst.usd:
                self._surcharge = self._surcharge.at_least(Cost(0, actual.tokens, actual.usd))
            self._dearest = self._dearest.at_least(actual)


class Halt(BaseException):
    """Unwinds a run. Not an `Exception`, because programs and DSPy's optimizers swallow those."""


class BudgetExhaustedError(Halt):
    """The next request does not fit in the budget."""


class Budget:
    """Caps that a run never passes. Give one `Budget` to several runs and they share it.

    Args:
        calls: Requests sent, counting retries, adapter fallbacks, votes, teachers and judges.
        usd: Dollars.
        tokens: Input and output tokens together.
        seconds: Time spent inside runs.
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
        self._paid = Cost()
        self.kept_back: dict[str, float] = {}
        self.bills: dict[tuple[str, ...], Bills] = {}
        """By endpoint. They outlast a run, so that the next one's first request is bounded too."""
        self._reserved: list[Cost] = []
        self._settled = threading.Condition()
        self._seconds_used = 0.0
        self._runs = 0
        self._running_since = 0.0

    @property
    def spent(self) -> Cost:
        """A request that has had no reply counts at its worst case."""
        with self._settled:
            return sum(self._reserved, self._paid)

    @property
    def limits(self) -> dict[str, float]:
        caps = {"calls": self.calls, "usd": self.usd, "tokens": self.tokens, "seconds": self.seconds}
        return {name: cap for name, cap in caps.items() if cap is not None}

    @property
    def bounds_tokens(self) -> bool:
        """Whether a request's size matters, so that its reply needs a `max_tokens`."""
        return self.usd is not None or self.tokens is not None

    def uncapped(self) -> "Budget":
        """No caps, and the same prices."""
        return Budget(prices=self.prices)

    def left(self) -> dict[str, float]:
        """What each cap still allows."""
        spent = self.spent
        return {n: self.seconds_left() if n == "seconds" else cap - getattr(spent, n) for n, cap in self.limits.items()}

    def seconds_left(self) -> float:
        if self.seconds is None:
            return math.inf
        with self._settled:
            used = self._seconds_used + (time.monotonic() - self._running_since if self._runs else 0.0)
            return self.seconds - self.kept_back.get("seconds", 0) - used

    @contextmanager
    def running(self) -> Iterator[None]:
        """Count the time inside against `seconds`. Where runs overlap, it counts once."""
        with self._settled:
            if not self._runs:
                self._running_since = time.monotonic()
            self._runs += 1
        try:
            yield
        finally:
            with self._settled:
                self._runs -= 1
                if not self._runs:
                    self._seconds_used += time.monotonic() - self._running_since

    def reserve(self, bound: Callable[[], Cost]) -> Cost:
        """Set aside a request's worst case, waiting for those in flight if their change could make it fit.

        `bound` gives that worst case. It is asked again after each wait, and may raise to call the request off.
        """
        with self._settled:
            while self._fits(self._paid + (worst := bound()) + Cost(calls=len(self._reserved))):
                if not self.bounds_tokens or self._fits(self.spent + worst):
                    self._reserved.append(worst)
                    return worst
                self._settled.wait(POLL_SECONDS)
        raise BudgetExhaustedError

    def settle(self, worst: Cost, actual: Cost) -> None:
        with self._settled:
            self._reserved.remove(worst)
            self._paid += actual
            self._settled.notify_all()

    def _fits(self, total: Cost) -> bool:
        total += Cost(*(self.kept_back.get(name, 0) for name in Cost.__slots__))  # type: ignore[arg-type]
        return (
            (self.calls is None or total.calls <= self.calls)
            and (self.tokens is None or total.tokens <= self.tokens)
            and (self.usd is None or total.usd <= round(self.usd, _USD_DIGITS))
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Budget":
        return self  # a copy would be a second purse

    def __repr__(self) -> str:
        return f"Budget({', '.join(f'{name}={limit}' for name, limit in self.limits.items())})"


def is_amount(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf
