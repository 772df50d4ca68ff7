"""Race as a DSPy optimizer."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shotsmith.data.rows import Row
from shotsmith.optimizers.arena import Arena, checks_within
from shotsmith.optimizers.base import Optimizer
from shotsmith.optimizers.candidates import Candidate
from shotsmith.optimizers.coverage import covering
from shotsmith.optimizers.forecast import Plan, bootstrap_plan
from shotsmith.optimizers.job import Job
from shotsmith.optimizers.run import Run
from shotsmith.optimizers.search.checks import Demos, Results, Trial
from shotsmith.optimizers.search.race import MOST_CHECKS_AN_ITEM, race
from shotsmith.optimizers.settings import require_whole_or_none
from shotsmith.oracles.requests.budget import Cost

DEFAULT_CHECKS = 1000
MOST_CHECKS = 20_000  # past this, 1,000 validation rows have no more to tell
_POOL_SIZE = 1000
_LARGEST_K = 16
_PILOT_ITEMS = 2
_CHECKS_A_TRACE = 12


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
        require_whole_or_none(1, checks=checks)
        self.checks, self.use_probabilities = checks, use_probabilities

    def _start(self, arena: Arena) -> Run:
        return RaceRun(arena, self.k, self.checks, self.use_probabilities, self._retrieval_checks(arena.job))

    def _split(self, job: Job, train: list[Row], validation: list[Row] | None) -> None:
        job.split(train, validation, k=self.settings.k or 1, most_items=self.validation_size)

    def _whole_plan(self, job: Job) -> Plan:
        """Race's figure is for everything: traces, baselines and retrieval come out of it."""
        affordable, budget = math.inf, self.access.budget
        if budget and self.access.is_capped:
            each = self._cost(job, Plan(1, 1)).expected
            affordable = checks_within(budget.limits, Cost(), {name: getattr(each, name) for name in Cost.__slots__})
        most = self.checks or _most_checks(affordable)
        closing = self._baseline_checks(job) + self._retrieval_checks(job)
        traces = bootstrap_plan(job, min(most, DEFAULT_CHECKS) // _CHECKS_A_TRACE)
        useful = MOST_CHECKS_AN_ITEM * max(len(job.items), 10) + traces.expected + closing
        expected = min(most, useful, math.inf if self.checks else affordable)
        return Plan(int(expected), most + closing + bootstrap_plan(job, self.k).most)

    def _demo_counts(self, job: Job) -> tuple[int, int]:
        return self.k, self.settings.k or max(_LARGEST_K, len(job.labels))


def _most_checks(affordable: float) -> int:
    """The checks to plan for, where a budget affords this many. Infinity means that it sets no number."""
    return MOST_CHECKS if affordable < math.inf else DEFAULT_CHECKS


class RaceRun(Run):
    """Plans for `checks`, or for what the budget affords, and keeps `held_back` of them for after the race."""

    def __init__(self, arena: Arena, k: int, checks: int | None, use_probabilities: bool, held_back: int) -> None:
        super().__init__(arena, k)
        self._checks, self._use_probabilities, self._held_back = checks, use_probabilities, held_back
        self._follows_budget = self.settings.access.is_capped and not checks

    def entrants(self) -> tuple[list[Candidate], list[Demos]]:
        """Demos from elsewhere, and the sets of them that enter the first round."""
        return [], []

    def _affordable(self) -> float:
        return math.inf if self._checks else self.arena.affordable()

    def _planned(self) -> int:
        return self._checks or (_most_checks(self._affordable()) if self._follows_budget else DEFAULT_CHECKS)

    def checks_left(self) -> float:
        return max(0, min(self._planned() - self.arena.evaluator.checks, self._affordable()))

    def search(self) -> None:
        arena, job, evaluator = self.arena, self.job, self.arena.evaluator
        given, starts = self.entrants()
        guess = self._checks or min(DEFAULT_CHECKS, arena.affordable(len(job.student.predictors())))
        arena.stock(self.settings.k or 1, most=_POOL_SIZE, most_traced=int(guess // _CHECKS_A_TRACE), given=given)
        cover = covering(arena, exempt=starts)

        self.ranking = [starts[0] if starts else cover(arena.random_set(self.k, self.rng))]
        if self._follows_budget:
            # A few checks show what one costs, with its judge, its votes and its every predictor.
            arena([(self.ranking[0], item) for item in range(min(_PILOT_ITEMS, len(job.items)))])
        unsettled = "budget" if evaluator.checks + self._affordable() < self._planned() else "complete"
        evaluator.expected_checks = evaluator.checks + int(self.checks_left())
        held_back = min(self._held_back, evaluator.expected_checks // 3)

        def check(trials: Sequence[Trial]) -> Results:
            results = arena([(cover(demos), item) for demos, item in trials])
            return results if self._use_probabilities else results._replace(margins=np.full(len(trials), np.nan))

        for standing in race(
            check,
            pool=len(arena.candidates),
            items=len(job.items),
            k=self.settings.k,
            remaining=lambda: max(0, int(self.checks_left()) - held_back),
            rng=self.rng,
            baselines=list(arena.baselines.values()),
            starts=starts,
            pool_labels=arena.candidate_labels,
            item_labels=arena.item_labels,
            lengths=arena.lengths,
            max_length=self.settings.max_length,
        ):
            self.ranking = list(dict.fromkeys(map(cover, standing.ranking)))
            self.stop_reason = "settled" if standing.settled else unsettled
