"""Race as a DSPy optimizer."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from shotsmith.optimizers import uncertainty
from shotsmith.optimizers.arena import Arena, checks_within
from shotsmith.optimizers.base import BASELINE_ITEMS, Optimizer, Plan, require_whole
from shotsmith.optimizers.candidates import Candidate
from shotsmith.optimizers.job import Job
from shotsmith.optimizers.search.checks import Demos, Results, Trial
from shotsmith.optimizers.search.race import race
from shotsmith.oracles.budget import Cost

DEFAULT_CHECKS = 1000
MOST_CHECKS = 20_000  # past this, 1,000 validation rows have no more to tell
_POOL_SIZE = 1000
_LARGEST_K = 16
_PILOT_ITEMS = 2


class Race(Optimizer):
    """Races demo sets on the same rows, drops the losers early and breeds from the leaders.

    See `Optimizer` for the shared settings.

    Args:
        k: The exact number of demos, or None to search the size too.
        checks: How many checks to plan for, whatever the budget, which may then cut the run short. By default what
            the budget affords, or 1,000 with no budget.
        use_probabilities: Whether label probabilities count as evidence, where the model gives them.
    """

    default_k = 6
    validation_size = 1000

    def __init__(
        self,
        metric: Callable[..., Any],
        *,
        k: int | None = 6,
        checks: int | None = None,
        use_probabilities: bool = True,
        **shared: Any,
    ) -> None:
        super().__init__(metric, k=k, **shared)
        require_whole(1, checks=1 if checks is None else checks)
        self.checks, self.use_probabilities = checks, use_probabilities

    def _most_checks(self, affordable: float) -> int:
        """The checks to plan for, given how many the budget's limits afford."""
        return self.checks or (MOST_CHECKS if self.access.is_capped and affordable < math.inf else DEFAULT_CHECKS)

    def _whole_plan(self, job: Job) -> Plan:
        """Race's figure is for everything: traces, baselines and retrieval come out of it."""
        budget = self.access.budget_in_force()
        each = self._cost(job, Plan(1, 1)).expected if budget.bounds_tokens else Cost(calls=1)
        affordable = checks_within(budget, Cost(), {name: getattr(each, name) for name in Cost.__slots__})
        most = self._most_checks(affordable)
        return Plan(
            self.checks or int(min(most, affordable if self.access.is_capped else most)),
            most + self._closing_checks(job) + self._held_back(job),
        )

    def _demo_counts(self, job: Job) -> tuple[int, int]:
        return self._size, self.k or max(_LARGEST_K, len(job.labels))

    def _held_back(self, job: Job) -> int:
        """Checks needed after the race."""
        ranking = uncertainty.most_checks(self.retriever, self._retrieval_rows(job))
        return ranking + min(BASELINE_ITEMS, len(job.items)) if self.retriever else 0

    def _entrants(self, job: Job) -> tuple[list[Candidate], list[Demos]]:
        """Demos from elsewhere, and the sets of them that enter the first round."""
        return [], []

    def _search(self, arena: Arena, rng: np.random.Generator) -> Iterator[list[Demos]]:
        job, oracle = arena.job, arena.oracle
        given, starts = self._entrants(job)
        guess = self.checks or min(DEFAULT_CHECKS, arena.affordable(len(job.student.predictors())))
        arena.stock(self.k or 1, most=_POOL_SIZE, most_traced=int(guess // 12), given=given)
        # A few checks show what one costs, with its judge, its votes and its every predictor.
        pilot = starts[0] if starts else self._random_set(arena, rng)
        yield [pilot]
        if self.access.is_capped and not self.checks:
            arena([(pilot, item) for item in range(min(_PILOT_ITEMS, len(job.items)))])
        affordable = (lambda: math.inf) if self.checks else arena.affordable
        most = self._most_checks(affordable())
        arena.planned_for_budget = oracle.checks + affordable() < most
        oracle.expected_checks = int(min(most, oracle.checks + affordable()))
        arena.checks_left = lambda: max(0, min(most - oracle.checks, affordable()))
        held_back = min(self._held_back(job), oracle.expected_checks // 3)

        def remaining() -> int:
            return max(0, int(arena.checks_left()) - held_back)

        def check(trials: Sequence[Trial]) -> Results:
            results = arena(trials)
            return results if self.use_probabilities else results._replace(margins=np.full(len(trials), np.nan))

        for standing in race(
            check,
            pool=len(arena.candidates),
            items=len(job.items),
            k=self.k,
            remaining=remaining,
            rng=rng,
            baselines=list(arena.baselines.values()),
            starts=starts,
            pool_labels=arena.candidate_labels,
            item_labels=arena.item_labels,
            lengths=arena.lengths,
            max_length=arena.max_length,
        ):
            arena.settled = standing.settled
            yield standing.ranking
