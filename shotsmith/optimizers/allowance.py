"""How a run's checks are shared between its search and the confirmation of its winner."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from shotsmith.optimizers.confirmation import MOST_SHARE
from shotsmith.oracles.requests.budget import Cost

_HEADROOM = 0.95  # of dollars and tokens: checks vary in size, and the last one must fit at its worst case


@dataclass(frozen=True)
class Allowance:
    limit: float = math.inf
    """The checks that the whole run plans for."""
    follows_budget: bool = False
    """Whether it plans for fewer when checks prove dearer, where another run would be cut short."""
    reserve: int = 0
    """The checks kept for the confirmation."""
    share: float = 0.0
    """The same, as a share of each cap."""
    rounds: float = math.inf
    """How many times the search may wait for a batch."""

    def for_search(self, done: int, affordable: float) -> float:
        left = self.limit - self.reserve - done
        if self.follows_budget and (total := done + affordable) < math.inf:
            left = min(
                left, affordable - max(math.ceil(self.share * total), min(self.reserve, int(MOST_SHARE * total)))
            )
        return max(0, left)

    def for_confirmation(self, done: int, affordable: float) -> float:
        return min(max(self.reserve, self.limit - done), affordable if self.follows_budget else math.inf)


def checks_within(limits: Mapping[str, float], spent: Cost, each: Mapping[str, float]) -> float:
    """How many checks, at this cost each, fit between `spent` and the limits. Infinite if none binds."""
    room = [
        (limit * (1 if name == "calls" else _HEADROOM) - getattr(spent, name)) / each[name]
        for name, limit in limits.items()
        if each.get(name)
    ]
    return max(0, math.floor(min(room))) if room else math.inf
