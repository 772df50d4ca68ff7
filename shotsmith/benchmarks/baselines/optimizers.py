"""The baselines that choose their demos with no check, as optimizers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from shotsmith.optimizers import subsets
from shotsmith.optimizers.base import Optimizer
from shotsmith.optimizers.exemplar_pool import ExemplarPool
from shotsmith.optimizers.forecast import Workload, bootstrapping
from shotsmith.optimizers.problem import Problem
from shotsmith.optimizers.scorer import Scorer
from shotsmith.optimizers.trials import Demos
from shotsmith.optimizers.uncertainty import ranking_checks
from shotsmith.programs.plan import Plan

_POOL_SIZE = 2000


class RandomSet(Optimizer):
    """One random set. With a `retriever`, it retrieves from all the rows: "similar" is KNN and "diverse" is MMR.

    Like the methods that it stands for, neither it nor a subclass spends anything on checking its result.
    """

    confirms = False

    def workload(self, problem: Problem) -> Workload:
        ranking = ranking_checks(problem, len(problem.train))
        return bootstrapping(problem, self._traces(problem.k)).plus(Workload(ranking, ranking))

    def search(self, problem: Problem, evaluate: Scorer, rng: np.random.Generator) -> Iterator[list[Plan]]:
        pool, most = ExemplarPool(problem, evaluate), len(problem.train) if self.retriever else _POOL_SIZE
        with evaluate.until_exhausted():
            pool.fill(problem.k, most=most, most_traced=self._traces(problem.k))
        return pool.ranked_plans(self._choose(pool, problem, evaluate, rng), among=range(len(pool)))

    def _traces(self, k: int) -> int:
        """How many rows are bootstrapped, where they must be."""
        return 20 * k if self.retriever else k

    def _choose(
        self, pool: ExemplarPool, problem: Problem, evaluate: Scorer, rng: np.random.Generator
    ) -> Iterator[list[Demos]]:
        yield [pool.random_set(rng)]


@dataclass(eq=False, repr=False, kw_only=True)
class EmbeddingSubset(RandomSet):
    """A set chosen from embeddings alone."""

    rule: Literal["facility-location", "graph-cut", "auto-cot"]

    def _traces(self, k: int) -> int:
        return 8 * k

    def _choose(
        self, pool: ExemplarPool, problem: Problem, evaluate: Scorer, rng: np.random.Generator
    ) -> Iterator[list[Demos]]:
        vectors = problem.embed([each.row for each in pool.exemplars])
        bounds: dict[str, Any] = {"lengths": pool.lengths, "max_length": problem.max_length}
        if self.rule == "auto-cot":
            yield [subsets.auto_cot(vectors, problem.k, rng, **bounds)]
        else:
            choose = {"facility-location": subsets.facility_location, "graph-cut": subsets.graph_cut}[self.rule]
            yield [choose(vectors, problem.k, **bounds)]
