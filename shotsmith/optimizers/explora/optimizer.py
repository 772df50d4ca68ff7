"""EXPLORA as a DSPy optimizer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shotsmith.errors import require_whole
from shotsmith.models.encoder import DEFAULT_ENCODER
from shotsmith.optimizers.base import Optimizer
from shotsmith.optimizers.exemplar_pool import ExemplarPool
from shotsmith.optimizers.explora.search import draw_candidates, explora
from shotsmith.optimizers.forecast import Workload, bootstrapping
from shotsmith.optimizers.problem import Problem
from shotsmith.optimizers.scorer import Scorer
from shotsmith.optimizers.trials import Demos
from shotsmith.optimizers.uncertainty import ranking_checks
from shotsmith.programs.plan import Plan

_TRACES_PER_DEMO = 12


@dataclass(eq=False, repr=False, kw_only=True)
class Explora(Optimizer):
    """Static exemplar subset selection, by Purohit et al. (EMNLP 2024). See `Optimizer` for the shared settings.

    Args:
        validation_size: The paper's m, the rows that each subset is checked on.
        candidates: How many subsets are drawn.
        top: l, the size of the low-loss set U.
        others: l', the size of the high-loss set V.
        rounds: T. With `checks`, it stops before a round that could pass them.
        pool_size: The most rows that are embedded and clustered.
    """

    validation_size: int = 20
    candidates: int = 100
    top: int = 10
    others: int = 5
    rounds: int = 10
    pool_size: int = 1000

    def __post_init__(self) -> None:
        self.k = self.usual_k if self.k is None else self.k
        super().__post_init__()
        require_whole(1, validation_size=self.validation_size, candidates=self.candidates)
        require_whole(1, top=self.top, pool_size=self.pool_size)
        require_whole(0, others=self.others, rounds=self.rounds)

    def workload(self, problem: Problem) -> Workload:
        first, rows = self.top + self.others, len(problem.validation)
        # V often repeats subsets that were measured before, which costs nothing.
        subsets = (first + self.rounds * (1 + self.others // 4), first + self.rounds * (1 + self.others))
        expected, most = (min(count, self.candidates) * rows for count in subsets)
        whole = bootstrapping(problem, _TRACES_PER_DEMO * problem.k).plus(Workload(expected, most + 1))
        ceiling = max(self.checks or whole.most, whole.most - most + first * rows)
        ranking = ranking_checks(problem, self.top * problem.k)
        expected, most = (min(checks, ceiling) + ranking for checks in (whole.expected, whole.most))
        return whole._replace(expected=expected, most=most, sharing=rows)

    def search(self, problem: Problem, evaluate: Scorer, rng: np.random.Generator) -> Iterator[list[Plan]]:
        pool = ExemplarPool(problem, evaluate)
        return pool.ranked_plans(self._explora(pool, problem, evaluate, rng))

    def _explora(
        self, pool: ExemplarPool, problem: Problem, evaluate: Scorer, rng: np.random.Generator
    ) -> Iterator[list[Demos]]:
        if problem.embedder != DEFAULT_ENCODER:
            problem.embed(problem.validation[:1])  # first, so that a wrong one costs no calls
        if pool.fill(problem.k, most=self.pool_size, most_traced=_TRACES_PER_DEMO * problem.k):
            problem.stop_reason = "budget"
        if problem.embedder == DEFAULT_ENCODER and not self.batch:
            pool([((), 0)])  # One check shows if the model answers, before the encoder loads.
        vectors = problem.embed([each.row for each in pool.exemplars])
        drawn = draw_candidates(
            vectors, k=problem.k, count=self.candidates, rng=rng, lengths=pool.lengths, max_length=problem.max_length
        )
        subsets = list(dict.fromkeys(map(pool.covering, drawn)))
        similarity = vectors @ problem.embed(problem.validation).T
        fits = max(0, evaluate.planned_rounds() - 1)
        swaps = max(1, math.ceil(self.rounds / max(1, fits)))
        for best in explora(
            pool, subsets, similarity, top=self.top, others=self.others, rounds=self.rounds, fits=fits, rng=rng
        ):
            yield best
            if (swaps + self.others) * len(problem.validation) > evaluate.checks_left():
                return
