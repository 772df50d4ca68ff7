"""Race as a DSPy optimizer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from shotsmith.optimizers.base import MOST_CHECKS, Optimizer
from shotsmith.optimizers.exemplar_pool import KEPT_SETS, ExemplarPool
from shotsmith.optimizers.forecast import Workload, bootstrapping
from shotsmith.optimizers.problem import Problem
from shotsmith.optimizers.race.priors import PRIORS, Priors
from shotsmith.optimizers.race.search import MOST_CHECKS_AN_ITEM, race
from shotsmith.optimizers.scorer import Scorer
from shotsmith.optimizers.trials import Demos, Scores, Trial
from shotsmith.optimizers.uncertainty import ranking_checks
from shotsmith.programs.plan import Plan

DEFAULT_CHECKS = 1000
_POOL_SIZE = 1000
_LARGEST_K = 16
_PILOT_ITEMS = 2
_CHECKS_A_SET = 6  # on average
_CHECKS_A_TRACE, _SEARCH_CHECKS_A_TRACE = 12, 8  # of the whole run's checks, and of its search's
_ENOUGH = {False: 200, True: 80}  # checks for a race, by whether there are labels: with fewer it gains under 3 points


@dataclass(eq=False, repr=False, kw_only=True)
class Race(Optimizer):
    """Races demo sets on the same rows, drops the losers early and breeds from the leaders.

    See `Optimizer` for the shared settings. It plans for `checks`, else for what the budget affords, else for 1,000.

    Args:
        k: The exact number of demos, or None to search the size too.
        use_probabilities: Whether label probabilities count as evidence, where the model gives them.
    """

    k: int | None = 6
    use_probabilities: bool = True

    default_checks = DEFAULT_CHECKS
    usual_k = 6
    validation_size = 1000

    def workload(self, problem: Problem) -> Workload:
        most = self.checks or (MOST_CHECKS if self.access.is_capped else DEFAULT_CHECKS)
        traces = bootstrapping(problem, min(most, DEFAULT_CHECKS) // _CHECKS_A_TRACE)
        useful = MOST_CHECKS_AN_ITEM * max(len(problem.validation), 10) + traces.expected
        ranking = self._ranking_checks(problem)
        upper = most + ranking + bootstrapping(problem, problem.k).most
        return Workload(min(most, useful) + ranking, upper, problem.k, self._largest_k(problem), _CHECKS_A_SET)

    def search(self, problem: Problem, evaluate: Scorer, rng: np.random.Generator) -> Iterator[list[Plan]]:
        pool = ExemplarPool(problem, evaluate)
        self._fill(pool, problem, evaluate)
        return pool.ranked_plans(self._race(pool, problem, evaluate, rng))

    def _notes(self, problem: Problem) -> tuple[str, ...]:
        traces = bootstrapping(problem, int(min(problem.search_checks, DEFAULT_CHECKS)) // _SEARCH_CHECKS_A_TRACE)
        checks, needed = max(0, int(problem.search_checks) - traces.expected), _ENOUGH[bool(problem.labels)]
        if checks >= needed:
            return ()
        return (
            f"The budget is too small to tell sets of demos apart. It leaves about {checks:,} checks to compare them, "
            f"and that takes {needed} or more, so expect little gain over a random set. "
            f"A budget of {2 * needed} checks would do.",
        )

    def _fill(self, pool: ExemplarPool, problem: Problem, evaluate: Scorer) -> None:
        affordable = evaluate.affordable(len(problem.student.predictors())) if evaluate.follows_budget else np.inf
        traces = int((self.checks or min(DEFAULT_CHECKS, affordable)) // _CHECKS_A_TRACE)
        with evaluate.until_exhausted():
            pool.fill(self.k or 1, most=_POOL_SIZE, most_traced=traces)

    def _race(
        self,
        pool: ExemplarPool,
        problem: Problem,
        evaluate: Scorer,
        rng: np.random.Generator,
        starts: Sequence[Demos] = (),
        held_back: int = 0,
        priors: Priors = PRIORS,
    ) -> Iterator[list[Demos]]:
        """`held_back` checks, and a round for them, are left for what the caller does next."""
        first = starts[0] if starts else pool.covering(pool.random_set(rng))
        yield [first]
        if evaluate.exhausted:
            return
        if evaluate.follows_budget and not self.batch:
            # A few checks show what one costs, with its judge, its votes and its every predictor.
            pool([(first, item) for item in range(min(_PILOT_ITEMS, len(problem.validation)))])
        unsettled = "budget" if evaluate.follows_budget and evaluate.affordable() < MOST_CHECKS else "complete"
        rounds = evaluate.planned_rounds(later_rounds=1 if held_back else 0)
        held_back += min(self._ranking_checks(problem), evaluate.planned_checks() // 3)

        def without_margins(trials: Sequence[Trial]) -> Scores:
            return pool(trials)._replace(margins=np.full(len(trials), np.nan))

        for standing in race(
            pool if self.use_probabilities else without_margins,
            pool=len(pool),
            items=len(problem.validation),
            k=self.k,
            remaining=lambda: max(0, int(evaluate.checks_left()) - held_back),
            rng=rng,
            starts=starts,
            pool_labels=pool.labels,
            item_labels=problem.label_ids([row.example for row in problem.validation]),
            lengths=pool.lengths,
            max_length=problem.max_length,
            most_rounds=max(1, rounds),
            priors=priors,
        ):
            problem.stop_reason = "settled" if standing.settled else unsettled
            yield standing.ranking

    def _largest_k(self, problem: Problem) -> int:
        return self.k or max(_LARGEST_K, len(problem.labels))

    def _ranking_checks(self, problem: Problem) -> int:
        return ranking_checks(problem, KEPT_SETS * self._largest_k(problem))
