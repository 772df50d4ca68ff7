"""One compile, from its first check to its report and its program."""

import dataclasses
import math
from typing import Any

import dspy
import numpy as np

from shotsmith.optimizers import uncertainty
from shotsmith.optimizers.bootstrap import assemble
from shotsmith.optimizers.confirmation import MOST_SHARE, REUSED_ROWS, confirm
from shotsmith.optimizers.exemplar_pool import RETRIEVED, Arena
from shotsmith.optimizers.report import Report
from shotsmith.optimizers.trials import Demos
from shotsmith.optimizers.verdict import judge
from shotsmith.programs.adapter_wrapper import current_adapter
from shotsmith.programs.exemplars import ExemplarSet
from shotsmith.programs.retrieval import EMBEDDING_METHODS, Retrieval

KEPT_SETS = 10
"""The winner and its runners-up."""


class Run:
    """A subclass gives `search`. The budget can end `execute` at any check, and `conclude` makes do with the state."""

    redundancy = 0.3 / 0.7
    """For `retriever="diverse"`: maximal marginal relevance, weighed as in EXPLORA."""
    limit: float = math.inf
    """The checks that the whole run plans for."""
    follows_budget = False
    reserve = 0
    """The checks kept for the confirmation."""
    share = 0.0
    """The same, as a share of the budget."""

    def __init__(self, arena: Arena, k: int) -> None:
        self.arena, self.k = arena, k
        self.job, self.settings = arena.job, arena.job.settings
        self.rng = np.random.default_rng(self.settings.seed)
        self.ranking: list[Demos] = []
        """The sets, best first, as the search last had them."""
        self.stop_reason = "complete"
        self.details: dict[str, Any] = {}
        self._ranked_pool: list[int] = []
        self._rows: list[int] = []
        self._chosen_among: int | None = None

    def search(self) -> None:
        """Stock the arena, then search it, keeping `ranking` up to date."""
        raise NotImplementedError

    def fallback(self) -> list[Demos]:
        """The ranking of a run that the budget cut before its search had one."""
        rng = np.random.default_rng(self.settings.seed)
        return self.arena.best_so_far() or [self.arena.covering(self.arena.random_set(self.k, rng))]

    def checks_left(self) -> float:
        """What the search may still plan for."""
        done = self.arena.evaluator.checks
        left = self.limit - self.reserve - done
        if self.follows_budget and (total := done + self.arena.affordable()) < math.inf:
            kept = max(math.ceil(self.share * total), min(self.reserve, int(MOST_SHARE * total)))
            left = min(left, total - kept - done)
        return max(0, left)

    def execute(self) -> None:
        if self.settings.retriever in EMBEDDING_METHODS:
            self.settings.embed(self.job.pool[:1] or self.job.items[:1])  # so that a missing encoder costs no calls
        with self.arena.evaluator.keeping_back(self.share):
            self.search()
            self.rank_pool()
        self.ranking = self.ranking or self.fallback()
        self.confirm()

    @property
    def winner(self) -> Demos:
        return RETRIEVED if self.settings.retriever else self.ranking[0]

    def baselines(self) -> dict[str, Demos]:
        """What the user had comes first."""
        return self.arena.baselines | ({"the static demos": self.ranking[0]} if self.settings.retriever else {})

    def confirm(self) -> None:
        arena, job = self.arena, self.job
        if self.settings.retriever:
            arena.variants[RETRIEVED] = arena.evaluator.admit(self._with_exemplars({}))
        self._rows = [len(job.items) + len(job.pool) + row for row in range(len(job.set_aside))]
        if not self._rows:
            seen = arena.scores(self.winner)
            self._rows = sorted(range(len(job.items)), key=lambda item: item not in seen)[:REUSED_ROWS]
            self._chosen_among = max(1, arena.sets_tried) if seen else 1

        def score(sets: Any, rows: Any) -> np.ndarray:
            return arena([(demos, row) for demos in sets for row in rows]).scores.reshape(len(sets), len(rows))

        checks = max(self.reserve, self.limit - arena.evaluator.checks)
        checks = min(checks, arena.affordable()) if self.follows_budget else checks
        confirm(score, self.winner, list(self.baselines().values()), self._rows, checks)

    def baseline_scores(self) -> dict[str, dict[int, float]]:
        """Each baseline's scores by item."""
        return {name: self.arena.scores(demos) for name, demos in self.baselines().items()}

    def pool(self) -> list[int]:
        """The candidates that a retriever picks from."""
        return list(dict.fromkeys(index for demos in self.ranking for index in demos))

    def rank_pool(self) -> None:
        if self.settings.retriever in uncertainty.METHODS:
            self._ranked_pool = uncertainty.ranked(self.arena, self.pool())

    @property
    def retrieval_order(self) -> list[int]:
        return self._ranked_pool or self.pool()

    def retrieval(self) -> dict[str, Retrieval]:
        settings = self.settings
        if settings.retriever is None:
            return {}
        pools = assemble((self.arena.candidates[index] for index in self.retrieval_order), self.job)
        return {
            name: Retrieval(
                method=settings.retriever,
                k=len(self.ranking[0]),
                inputs=list(self.job.signatures[name].input_fields),
                embedder=settings.embedder,
                redundancy=self.redundancy,
                max_demo_tokens=settings.max_demo_tokens,
                seed=settings.seed,
                pool=pool,
            )
            for name, pool in pools.items()
            if pool
        }

    def conclude(self, report: Report) -> None:
        """Settle the ranking, and fill in the report."""
        self.ranking = self.ranking or self.fallback()
        scores = {row: score for row, score in self.arena.scores(self.winner).items() if row in self._rows}
        baselines = self.baseline_scores()
        if baselines and (kept := judge(report, scores, baselines, self._chosen_among)):
            self.ranking = [self.baselines()[kept], *self.ranking]
            self.settings = dataclasses.replace(self.settings, retriever=None)
        self._describe_result(report)
        report.stop_reason, report.details = self.stop_reason, self.details | self.arena.teacher.details
        report.account_for(self.arena.evaluator)

    def _describe_result(self, report: Report) -> None:
        best, job = self.ranking[0], self.job
        demos, scores = self.arena.demos(best), list(self.arena.scores(self.winner).values())
        report.demos = max(map(len, demos.values()))
        report.score, report.items = float(np.mean(scores)) if scores else None, len(scores)
        if covered := {job.label_id(demo) for each in demos.values() for demo in each} - {-1}:
            report.labels_left_out = [text for index, text in enumerate(job.labels.values()) if index not in covered]
        chosen = [] if best in self.arena.baselines.values() else [self.arena.candidates[index] for index in best]
        if untaught := sum(not candidate.complete for candidate in chosen):
            report.notes.append(
                f"{untaught} of the {len(chosen)} chosen rows have no correct run to learn from, so their demos lack "
                "the fields that only a run can fill. A stronger teacher= or a larger budget would help."
            )

    def program(self, origin: dict[str, Any]) -> dspy.Module:
        """The result: a copy of the student with the best set."""
        return self._with_exemplars(origin)

    def _with_exemplars(self, origin: dict[str, Any]) -> dspy.Module:
        best, *runners_up = map(self.arena.demos, self.ranking[:KEPT_SETS])
        adapter = type(current_adapter()).__name__
        exemplars = ExemplarSet(
            demos=best, runners_up=runners_up, adapter=adapter, origin=origin, retrieval=self.retrieval()
        )
        return exemplars.apply(self.job.student, cache_dir=self.settings.access.cache_dir)
