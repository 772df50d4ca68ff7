"""EXPLORA as a DSPy optimizer."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shotsmith.optimizers.arena import Arena
from shotsmith.optimizers.base import Optimizer, Plan, require_whole
from shotsmith.optimizers.job import Job
from shotsmith.optimizers.search.checks import Demos
from shotsmith.optimizers.search.explora import draw_candidates, explora

_TRACES_PER_DEMO = 12


class Explora(Optimizer):
    """Static exemplar subset selection, by Purohit et al. (EMNLP 2024). See `Optimizer` for the shared settings.

    Args:
        validation_size: The paper's m, the rows that each subset is checked on.
        candidates: How many subsets are drawn.
        top: l, the size of the low-loss set U.
        others: l', the size of the high-loss set V.
        rounds: T.
        checks: Stop before a round that could pass this many checks.
        pool_size: The most rows that are embedded and clustered.
    """

    def __init__(
        self,
        metric: Callable[..., Any],
        *,
        validation_size: int = 20,
        candidates: int = 100,
        top: int = 10,
        others: int = 5,
        rounds: int = 10,
        checks: int | None = None,
        pool_size: int = 1000,
        **shared: Any,
    ) -> None:
        super().__init__(metric, **shared)
        require_whole(1, validation_size=validation_size, candidates=candidates, top=top, pool_size=pool_size)
        require_whole(0, others=others, rounds=rounds, checks=checks or 0)
        self.k = self._size
        self.validation_size, self.candidates, self.pool_size = validation_size, candidates, pool_size
        self.top, self.others, self.rounds, self.checks = top, others, rounds, checks

    def _plan(self, job: Job) -> Plan:
        first = self.top + self.others
        # V often repeats subsets that were measured before, which costs nothing.
        subsets = (first + self.rounds * (1 + self.others // 4), first + self.rounds * (1 + self.others))
        traces = self._bootstrap_plan(job, _TRACES_PER_DEMO * self._size)
        planned = [min(n, self.candidates) * len(job.items) + t for n, t in zip(subsets, traces, strict=True)]
        ceiling = max(self.checks, first * len(job.items) + traces.most) if self.checks else planned[1]
        return Plan(*(min(checks, ceiling) for checks in planned))

    def _search(self, arena: Arena, rng: np.random.Generator) -> Iterator[list[Demos]]:
        item_vectors = self._embed(arena.items)  # first, so that a missing encoder costs no calls
        arena.stock(self._size, most=self.pool_size, most_traced=_TRACES_PER_DEMO * self._size)
        vectors = self._embed([candidate.row for candidate in arena.candidates])
        subsets = draw_candidates(
            vectors, k=self._size, count=self.candidates, rng=rng, lengths=arena.lengths, max_length=arena.max_length
        )
        similarity = vectors @ item_vectors.T
        for best in explora(arena, subsets, similarity, top=self.top, others=self.others, rounds=self.rounds, rng=rng):
            yield best
            if self.checks and arena.oracle.checks + (1 + self.others) * len(arena.items) > self.checks:
                return
