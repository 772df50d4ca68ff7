"""EXPLORA as a DSPy optimizer."""

from collections.abc import Callable
from typing import Any

from shotsmith.models.encoder import DEFAULT_ENCODER
from shotsmith.optimizers.base import Optimizer
from shotsmith.optimizers.exemplar_pool import NO_DEMOS, Arena
from shotsmith.optimizers.explora.search import draw_candidates, explora
from shotsmith.optimizers.forecast import Plan, bootstrap_plan
from shotsmith.optimizers.problem import Job
from shotsmith.optimizers.run import Run
from shotsmith.optimizers.settings import require_whole, require_whole_or_none

_TRACES_PER_DEMO = 12


class Explora(Optimizer):
    """Static exemplar subset selection, by Purohit et al. (EMNLP 2024). See `Optimizer` for the shared settings.

    Args:
        validation_size: The paper's m, the rows that each subset is checked on.
        candidates: How many subsets are drawn.
        top: l, the size of the low-loss set U.
        others: l', the size of the high-loss set V.
        rounds: T.
        checks: Stop before a round that could take the run past this many checks, its confirmation included.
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
        require_whole(0, others=others, rounds=rounds)
        require_whole_or_none(1, checks=checks)
        self.validation_size, self.candidates, self.pool_size = validation_size, candidates, pool_size
        self.top, self.others, self.rounds, self.checks = top, others, rounds, checks

    def _plan(self, job: Job) -> Plan:
        first = self.top + self.others
        # V often repeats subsets that were measured before, which costs nothing.
        subsets = (first + self.rounds * (1 + self.others // 4), first + self.rounds * (1 + self.others))
        traces = bootstrap_plan(job, _TRACES_PER_DEMO * self.k)
        planned = [min(n, self.candidates) * len(job.items) + t for n, t in zip(subsets, traces, strict=True)]
        ceiling = max(self.checks, first * len(job.items) + traces.most) if self.checks else planned[1]
        return Plan(*(min(checks, ceiling) for checks in planned))

    def _retrieval_rows(self, job: Job) -> int:
        return min(len(job.pool), self.top * self.k)

    def _start(self, arena: Arena) -> Run:
        return _ExploraRun(arena, self)


class _ExploraRun(Run):
    def __init__(self, arena: Arena, own: Explora) -> None:
        super().__init__(arena, own.k)
        self._own = own

    def search(self) -> None:
        arena, own, settings, rng = self.arena, self._own, self.settings, self.rng
        if own_embedder := settings.embedder != DEFAULT_ENCODER:
            settings.embed(self.job.items[:1])  # first, so that a wrong one costs no calls
        if arena.stock(self.k, most=own.pool_size, most_traced=_TRACES_PER_DEMO * self.k):
            self.stop_reason = "budget"
        # Our encoder takes seconds to load. One check shows first whether the model answers.
        if not own_embedder:
            arena([(NO_DEMOS, 0)])
        item_vectors = settings.embed(self.job.items)
        vectors = settings.embed([candidate.row for candidate in arena.candidates])
        drawn = draw_candidates(
            vectors, k=self.k, count=own.candidates, rng=rng, lengths=arena.lengths, max_length=settings.max_length
        )
        subsets = list(dict.fromkeys(map(arena.covering, drawn)))
        similarity = vectors @ item_vectors.T
        for best in explora(arena, subsets, similarity, top=own.top, others=own.others, rounds=own.rounds, rng=rng):
            self.ranking = best
            if (1 + own.others) * len(self.job.items) > self.checks_left():
                return
