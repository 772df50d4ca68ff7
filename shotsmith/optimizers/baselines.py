"""The methods that the benchmark measures our optimizers against."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shotsmith.optimizers.arena import Arena
from shotsmith.optimizers.base import Optimizer, Plan
from shotsmith.optimizers.job import Job
from shotsmith.optimizers.search import subsets
from shotsmith.optimizers.search.checks import Demos
from shotsmith.optimizers.search.halving import halving
from shotsmith.optimizers.search.mutation import mutation

_POOL_SIZE = 2000


class _Baseline(Optimizer):
    """Spends nothing on checking its result."""

    checks_baselines = False
    validation_size = 0

    def _traces(self) -> int:
        return self._size

    def _plan(self, job: Job) -> Plan:
        return self._bootstrap_plan(job, self._traces())

    def _search(self, arena: Arena, rng: np.random.Generator) -> Iterator[list[Demos]]:
        arena.stock(self._size, most=len(arena.job.pool) if self.retriever else _POOL_SIZE, most_traced=self._traces())
        yield from self._choose(arena, rng)

    def _choose(self, arena: Arena, rng: np.random.Generator) -> Iterator[list[Demos]]:
        raise NotImplementedError


class RandomSet(_Baseline):
    """One random set. With a `retriever`, it retrieves from all the rows: "similar" is KNN and "diverse" is MMR."""

    def _traces(self) -> int:
        return 20 * self._size if self.retriever else self._size

    def _choose(self, arena: Arena, rng: np.random.Generator) -> Iterator[list[Demos]]:
        yield [self._random_set(arena, rng)]

    def _retrieval_pool(self, arena: Arena, ranking: list[Demos]) -> list[int]:
        return list(range(len(arena.candidates)))

    def _retrieval_rows(self, job: Job) -> int:
        return len(job.pool)


class EmbeddingSubset(_Baseline):
    """A set chosen from embeddings alone, by "facility-location", "graph-cut" or "auto-cot"."""

    def __init__(self, metric: Callable[..., Any], *, rule: str, **shared: Any) -> None:
        super().__init__(metric, **shared)
        self.rule = rule

    def _traces(self) -> int:
        return 8 * self._size

    def _choose(self, arena: Arena, rng: np.random.Generator) -> Iterator[list[Demos]]:
        vectors = self._embed([candidate.row for candidate in arena.candidates])
        bounds: dict[str, Any] = {"lengths": arena.lengths, "max_length": arena.max_length}
        if self.rule == "auto-cot":
            yield [subsets.auto_cot(vectors, self._size, rng, **bounds)]
        else:
            choose = {"facility-location": subsets.facility_location, "graph-cut": subsets.graph_cut}[self.rule]
            yield [choose(vectors, self._size, **bounds)]


class PlainSearch(_Baseline):
    """Plain successive "halving" over random sets, or plain "mutation" of the best set, in `checks` checks."""

    validation_size = 1000

    def __init__(self, metric: Callable[..., Any], *, rule: str, checks: int, **shared: Any) -> None:
        super().__init__(metric, **shared)
        self.rule, self.checks = rule, checks

    def _traces(self) -> int:
        return self.checks // 12

    def _plan(self, job: Job) -> Plan:
        return Plan(self.checks, self.checks)

    def _choose(self, arena: Arena, rng: np.random.Generator) -> Iterator[list[Demos]]:
        # These searches know nothing of lengths, so they get only demos of which any k fit.
        short = [candidate for candidate in arena.candidates if candidate.tokens * self._size <= arena.max_length]
        arena.require_room(short, self._size)
        arena.candidates = short
        search = {"halving": halving, "mutation": mutation}[self.rule]
        checks = max(1, self.checks - arena.oracle.checks)
        yield from search(arena, pool=len(short), items=len(arena.items), k=self._size, checks=checks, rng=rng)
