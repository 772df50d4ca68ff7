"""The methods that the benchmark measures our optimizers against."""

from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np

from shotsmith.benchmarks.baselines.halving import halving
from shotsmith.benchmarks.baselines.mutation import mutation
from shotsmith.optimizers import subsets
from shotsmith.optimizers.base import Optimizer
from shotsmith.optimizers.exemplar_pool import Arena
from shotsmith.optimizers.forecast import Plan, bootstrap_plan
from shotsmith.optimizers.problem import Job
from shotsmith.optimizers.run import Run
from shotsmith.optimizers.trials import Demos

_POOL_SIZE = 2000

Choose = Callable[[Arena, np.random.Generator], Iterator[list[Demos]]]


class _BaselineRun(Run):
    """Spends nothing on checking its result, and retrieves from all the rows."""

    def __init__(self, arena: Arena, k: int, traces: int, choose: Choose) -> None:
        super().__init__(arena, k)
        self._traces, self._choose = traces, choose

    def search(self) -> None:
        most = len(self.job.pool) if self.settings.retriever else _POOL_SIZE
        self.arena.stock(self.k, most=most, most_traced=self._traces)
        for ranking in self._choose(self.arena, self.rng):
            self.ranking = ranking

    def confirm(self) -> None:
        pass

    def baseline_scores(self) -> dict[str, dict[int, float]]:
        return {}

    def pool(self) -> list[int]:
        return list(range(len(self.arena.candidates)))


class _Baseline(Optimizer):
    validation_size = 0
    confirms = False

    def _traces(self) -> int:
        """How many rows are bootstrapped, where they must be."""
        raise NotImplementedError

    def _choose(self, arena: Arena, rng: np.random.Generator) -> Iterator[list[Demos]]:
        raise NotImplementedError

    def _start(self, arena: Arena) -> Run:
        return _BaselineRun(arena, self.k, self._traces(), self._choose)

    def _plan(self, job: Job) -> Plan:
        return bootstrap_plan(job, self._traces())

    def _retrieval_rows(self, job: Job) -> int:
        return len(job.pool)


class RandomSet(_Baseline):
    """One random set. With a `retriever`, it retrieves from all the rows: "similar" is KNN and "diverse" is MMR."""

    def _traces(self) -> int:
        return 20 * self.k if self.settings.retriever else self.k

    def _choose(self, arena: Arena, rng: np.random.Generator) -> Iterator[list[Demos]]:
        yield [arena.random_set(self.k, rng)]


class EmbeddingSubset(_Baseline):
    """A set chosen from embeddings alone."""

    def __init__(
        self, metric: Callable[..., Any], *, rule: Literal["facility-location", "graph-cut", "auto-cot"], **shared: Any
    ) -> None:
        super().__init__(metric, **shared)
        self.rule = rule

    def _traces(self) -> int:
        return 8 * self.k

    def _choose(self, arena: Arena, rng: np.random.Generator) -> Iterator[list[Demos]]:
        vectors = self.settings.embed([candidate.row for candidate in arena.candidates])
        bounds: dict[str, Any] = {"lengths": arena.lengths, "max_length": self.settings.max_length}
        if self.rule == "auto-cot":
            yield [subsets.auto_cot(vectors, self.k, rng, **bounds)]
        else:
            choose = {"facility-location": subsets.facility_location, "graph-cut": subsets.graph_cut}[self.rule]
            yield [choose(vectors, self.k, **bounds)]


class PlainSearch(_Baseline):
    """Plain successive halving over random sets, or plain mutation of the best set, in `checks` checks."""

    validation_size = 1000
    checks: int

    def __init__(
        self, metric: Callable[..., Any], *, rule: Literal["halving", "mutation"], checks: int, **shared: Any
    ) -> None:
        super().__init__(metric, **shared)
        self.rule, self.checks = rule, checks

    def _traces(self) -> int:
        return self.checks // 12

    def _plan(self, job: Job) -> Plan:
        return Plan(self.checks, self.checks)

    def _choose(self, arena: Arena, rng: np.random.Generator) -> Iterator[list[Demos]]:
        arena.keep_short(self.k)  # these searches know nothing of lengths
        search = {"halving": halving, "mutation": mutation}[self.rule]
        pool, items, checks = len(arena.candidates), len(arena.job.items), max(1, self.checks - arena.evaluator.checks)
        yield from search(arena, pool=pool, items=items, k=self.k, checks=checks, rng=rng)
