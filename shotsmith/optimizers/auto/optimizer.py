"""Auto as a DSPy optimizer."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from shotsmith.data.rows import Row
from shotsmith.errors import InputError
from shotsmith.optimizers.auto.findings import Findings
from shotsmith.optimizers.auto.headed_plans import HeadedPlans
from shotsmith.optimizers.auto.heads import Reply
from shotsmith.optimizers.auto.prompts import MANY, Candidate, candidates
from shotsmith.optimizers.auto.search import Prompt, Standing, search
from shotsmith.optimizers.exemplar_pool import ExemplarPool
from shotsmith.optimizers.forecast import Workload
from shotsmith.optimizers.problem import Problem
from shotsmith.optimizers.race.optimizer import Race
from shotsmith.optimizers.scorer import Scorer
from shotsmith.optimizers.trials import Demos
from shotsmith.programs.plan import Plan

_WORTH_A_RACE = 60  # checks
_CHOOSING = (200, 400)  # checks: a head still gains from each of the first, and little past the second
_CHOOSING_SHARE = 0.4  # of the checks, where a race may follow
_PLAYOFF_ROWS = 40


@dataclass(eq=False, repr=False, kw_only=True)
class Auto(Race):
    """Finds the best plan of any kind for the budget: a prompt, and for a closed set of labels a head on its replies.

    It chooses among no demos, static sets, many demos, retrieval and a mix, each with its best head, and races static
    sets with the checks that are left where that still pays. See `Optimizer` for the shared settings.

    Args:
        k: The exact number of demos. By default it is chosen too.
        static: Keep to what plain DSPy loads: no retrieval and no head.
        use_probabilities: Whether to ask for label probabilities, and read them, where the model has them.
    """

    k: int | None = None
    static: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.static and self.retriever:
            raise InputError(
                "static=True keeps to what plain DSPy loads, which cannot retrieve. Leave one of them out."
            )

    def workload(self, problem: Problem) -> Workload:
        racing = super().workload(problem)
        if self.static:
            return racing
        expected = min(racing.expected, _CHOOSING[1]) if problem.labels else racing.expected
        return racing._replace(expected=expected, most_demos=max(racing.most_demos, self.k or MANY * problem.k))

    def search(self, problem: Problem, evaluate: Scorer, rng: np.random.Generator) -> Iterator[list[Plan]]:
        rows, pool = problem.train + problem.validation, ExemplarPool(problem, evaluate)
        if not self.static:
            problem.embed(rows[:1])  # first, so that a missing encoder costs no calls
        headed = HeadedPlans.of(problem, rows, self.metric, self.access)
        findings = Findings(problem, self.access, headed.heads if headed else None)
        self._fill(pool, problem, evaluate)
        first = pool.covering(pool.random_set(np.random.default_rng(self.seed)))
        ranking, starts, race_pays = [pool.plan(first)], list[Demos](), self.static
        yield ranking
        if evaluate.exhausted:
            return
        if headed and self.use_probabilities:
            evaluate.ask_for_logprobs(headed.name, headed.lm, ranking[0], problem.validation[0], self.metric)

        if not self.static:
            prompts = list(candidates(problem, evaluate, pool, rng, exact_size=self.k is not None))
            for standing in self._choose(prompts, rows, problem, evaluate, findings, headed, rng):
                ranking, starts = self._plans(standing, prompts, evaluate, headed)
                findings.chose(standing, [each.plan for each in prompts])
                race_pays = standing.race_pays and not self.retriever
                yield ranking
        if not self.static and not (race_pays and evaluate.checks_left() >= _WORTH_A_RACE):
            spent = evaluate.checks_left() < _WORTH_A_RACE
            problem.stop_reason = "settled" if not spent else "budget" if evaluate.follows_budget else "complete"
            return

        playoff = 0 if self.static else min(_PLAYOFF_ROWS, int(evaluate.checks_left()) // 4)
        for raced in pool.ranked_plans(self._race(pool, problem, evaluate, rng, starts, playoff)):
            if self.static:
                findings.raced(raced[0], evaluate.scores(raced[0], rows), won=True)
                yield raced
        if not self.static:
            won = _wins_playoff(raced[0], ranking[0], rows, evaluate, playoff)
            findings.raced(raced[0], evaluate.scores(raced[0], rows), won=won)
            yield raced if won else [ranking[0], *raced]

    def _choose(
        self,
        prompts: list[Candidate],
        rows: list[Row],
        problem: Problem,
        evaluate: Scorer,
        findings: Findings,
        headed: HeadedPlans | None,
        rng: np.random.Generator,
    ) -> Iterator[Standing]:
        """The pure search among kinds of prompt, whose items number `rows`."""

        def check(trials: list[tuple[int, int]]) -> list[Reply | None]:
            checks = [(prompts[prompt].plan, rows[row]) for prompt, row in trials]
            scores, _, answers = evaluate(checks)
            logprobs = [evaluate.logprobs(*each) if self.use_probabilities else None for each in checks]
            return list(map(Reply, scores.tolist(), [None if label < 0 else label for label in answers], logprobs))

        left = evaluate.checks_left()
        least, most = _CHOOSING if headed else (2 * _WORTH_A_RACE, left)
        checks = int(min(left, most, max(least, _CHOOSING_SHARE * left)))
        places = {row.key: place for place, row in enumerate(rows)}
        listed = [
            Prompt(each.kind, findings.cost(each.plan).tokens, [places[row.key] for row in each.rows])
            for each in prompts
        ]
        items = range(len(problem.train) if problem.valset_given else 0, len(rows))
        return search(listed, items, check, checks, headed.heads if headed else None, rng)

    @staticmethod
    def _plans(
        standing: Standing, prompts: list[Candidate], evaluate: Scorer, headed: HeadedPlans | None
    ) -> tuple[list[Plan], list[Demos]]:
        """The first choice with its head, then the static sets by their own scores, and those sets' ids."""
        plain = sorted((c for c in standing.ranked if c.head == "none"), key=lambda c: (-c.rows, -c.score))
        static = [prompts[c.prompt] for c in plain if c.prompt is not None and prompts[c.prompt].kind == "static"]
        best = standing.ranked[0]
        kind, plan = prompts[best.prompt][:2] if best.prompt is not None else ("retrieved", prompts[0].plan.static())
        if kind == "retrieved" and static:  # plain DSPy would fall back on these
            plan = plan.replace(demos=static[0].plan.demos)
        if headed:
            replies = standing.replies[best.prompt] if best.prompt is not None else headed.without_replies()
            plan, scores = headed.fitted(plan, best.head, replies)
            evaluate.assume(plan, scores)
        return [plan, *(each.plan for each in static)], [each.ids for each in static if each.ids]


def _wins_playoff(raced: Plan, chosen: Plan, rows: list[Row], evaluate: Scorer, checks: int) -> bool:
    """On rows that the earlier choice has had. A tie goes to the race's set, which is static."""
    theirs = evaluate.scores(chosen, rows)
    shared = [row for row in rows if row.key in theirs][:checks]
    return fmean(evaluate([(raced, row) for row in shared]).scores) >= fmean(theirs[row.key] for row in shared)
