"""Race as a DSPy optimizer."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shotsmith.data.rows import Row
from shotsmith.optimizers.base import MOST_CHECKS, Optimizer
from shotsmith.optimizers.bootstrap import Candidate
from shotsmith.optimizers.exemplar_pool import Arena
from shotsmith.optimizers.forecast import Plan, bootstrap_plan
from shotsmith.optimizers.problem import Job
from shotsmith.optimizers.race.search import MOST_CHECKS_AN_ITEM, race
from shotsmith.optimizers.run import Run
from shotsmith.optimizers.settings import require_whole_or_none
from shotsmith.optimizers.trials import Demos, Scores, Trial

DEFAULT_CHECKS = 1000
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
    default_checks = DEFAULT_CHECKS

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
        return RaceRun(arena, self.k, self.use_probabilities, self._retrieval_checks(arena.job))

    def _split(self, job: Job, train: list[Row], validation: list[Row] | None, checks: float) -> None:
        job.split(train, validation, k=self.settings.k or 1, most_items=self.validation_size, checks=checks)

    def _plan(self, job: Job) -> Plan:
        limit = int(self._limit(job))
        traces = bootstrap_plan(job, min(limit, DEFAULT_CHECKS) // _CHECKS_A_TRACE)
        useful = MOST_CHECKS_AN_ITEM * max(len(job.items), 10) + traces.expected
        most = MOST_CHECKS if self._follows_budget else limit
        return Plan(min(useful, limit), most + bootstrap_plan(job, self.k).most)

    def _demo_counts(self, job: Job) -> tuple[int, int]:
        return self.k, self.settings.k or max(_LARGEST_K, len(job.labels))


class RaceRun(Run):
    """Keeps `held_back` of the search's checks for after the race."""

    def __init__(self, arena: Arena, k: int, use_probabilities: bool, held_back: int) -> None:
        super().__init__(arena, k)
        self._use_probabilities, self._held_back = use_probabilities, held_back

    def entrants(self) -> tuple[list[Candidate], list[Demos]]:
        """Demos from elsewhere, and the sets of them that enter the first round."""
        return [], []

    def search(self) -> None:
        arena, job, evaluator = self.arena, self.job, self.arena.evaluator
        given, starts = self.entrants()
        guess = (
            min(DEFAULT_CHECKS, arena.affordable(len(job.student.predictors()))) if self.follows_budget else self.limit
        )
        arena.stock(self.settings.k or 1, most=_POOL_SIZE, most_traced=int(guess // _CHECKS_A_TRACE), given=given)

        self.ranking = [starts[0] if starts else arena.covering(arena.random_set(self.k, self.rng))]
        if self.follows_budget:
            # A few checks show what one costs, with its judge, its votes and its every predictor.
            arena([(self.ranking[0], item) for item in range(min(_PILOT_ITEMS, len(job.items)))])
        unsettled = "budget" if self.follows_budget and arena.affordable() < self.limit else "complete"
        evaluator.expected_checks = evaluator.checks + int(self.checks_left()) + self.reserve
        held_back = min(self._held_back, evaluator.expected_checks // 3)

        def check(trials: Sequence[Trial]) -> Scores:
            results = arena(trials)
            return results if self._use_probabilities else results._replace(margins=np.full(len(trials), np.nan))

        for standing in race(
            check,
            pool=len(arena.candidates),
            items=len(job.items),
            k=self.settings.k,
            remaining=lambda: max(0, int(self.checks_left()) - held_back),
            rng=self.rng,
            starts=starts,
            pool_labels=arena.candidate_labels,
            item_labels=arena.item_labels,
            lengths=arena.lengths,
            max_length=self.settings.max_length,
        ):
            self.ranking = standing.ranking
            self.stop_reason = "settled" if standing.settled else unsettled
