"""One compile, from its first check to its report and its program."""

import math
from typing import Any

import dspy
import numpy as np

from shotsmith.optimizers import uncertainty
from shotsmith.optimizers.arena import Arena
from shotsmith.optimizers.candidates import assemble
from shotsmith.optimizers.coverage import covering
from shotsmith.optimizers.report import Report
from shotsmith.optimizers.search.checks import Demos
from shotsmith.optimizers.verdict import judge
from shotsmith.oracles.checks import Check
from shotsmith.programs.adapter_wrapper import current_adapter
from shotsmith.programs.content import demo_tokens
from shotsmith.programs.exemplars import ExemplarSet
from shotsmith.programs.retrieval import EMBEDDING_METHODS, Retrieval

BASELINE_ITEMS = 20
KEPT_SETS = 10
"""The winner and its runners-up."""


class Run:
    """A subclass gives `search`. The budget can end `execute` at any check, and `conclude` makes do with the state."""

    redundancy = 0.3 / 0.7
    """For `retriever="diverse"`: maximal marginal relevance, weighed as in EXPLORA."""
    yields_to_baselines = True
    """Whether a baseline that scores higher than the best set is returned in its place."""

    def __init__(self, arena: Arena, k: int) -> None:
        self.arena, self.k = arena, k
        self.job, self.settings = arena.job, arena.job.settings
        self.rng = np.random.default_rng(self.settings.seed)
        self.ranking: list[Demos] = []
        """The sets, best first, as the search last had them."""
        self.stop_reason = "complete"
        self.details: dict[str, Any] = {}
        self._ranked_pool: list[int] = []

    def search(self) -> None:
        """Stock the arena, then search it, keeping `ranking` up to date."""
        raise NotImplementedError

    def fallback(self) -> list[Demos]:
        """The ranking of a run that the budget cut before its search had one."""
        rng = np.random.default_rng(self.settings.seed)
        return self.arena.best_so_far() or [covering(self.arena)(self.arena.random_set(self.k, rng))]

    def checks_left(self) -> float:
        """A search that plans for a number of checks keeps the closing ones within it."""
        return math.inf

    def execute(self) -> None:
        if self.settings.retriever in EMBEDDING_METHODS:
            self.settings.embed(self.job.pool[:1] or self.job.items[:1])  # so that a missing encoder costs no calls
        self.search()
        self.check_baselines()
        if self.settings.retriever:
            self.rank_pool()
            self._score_retrieval()

    def check_baselines(self) -> None:
        """See that the best set and each baseline share some rows."""
        arena = self.arena
        sets = (self.ranking[0], *arena.baselines.values())
        checked = {demos: arena.scores(demos) for demos in sets}
        items = sorted(range(len(self.job.items)), key=lambda item: -sum(item in checked[demos] for demos in sets))
        new = [(demos, item) for item in items[:BASELINE_ITEMS] for demos in sets if item not in checked[demos]]
        arena(new[: int(min(len(new), self.checks_left()))])

    def baseline_scores(self) -> dict[str, dict[int, float]]:
        """Each baseline's scores by item."""
        return {name: self.arena.scores(demos) for name, demos in self.arena.baselines.items()}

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

    def _score_retrieval(self) -> None:
        evaluator, static = self.arena.evaluator, self.arena.scores(self.ranking[0])
        if items := sorted(static)[: int(min(BASELINE_ITEMS, self.checks_left()))]:
            program = evaluator.admit(self._with_exemplars({}))
            outcomes = evaluator.outcomes([Check(program, self.job.items[item]) for item in items])
            self.details["retrieval_score"] = {
                "retrieved": float(np.mean([outcome.score for outcome in outcomes])),
                "static": float(np.mean([static[item] for item in items])),
                "rows": len(items),
            }

    def conclude(self, report: Report) -> None:
        """Settle the ranking, and fill in the report."""
        self.ranking = self.ranking or self.fallback()
        ahead = judge(report, self.arena.scores(self.ranking[0]), self.baseline_scores())
        if ahead and self._may_return(ahead):
            self.ranking = [self.arena.baselines[ahead], *self.ranking]
            report.verdict += f" The program keeps {ahead}, which scored higher."
        self._describe_result(report)
        report.stop_reason, report.details = self.stop_reason, self.details | self.arena.teacher.details
        report.account_for(self.arena.evaluator)

    def _may_return(self, baseline: str) -> bool:
        arena = self.arena
        if not self.yields_to_baselines or self.settings.retriever or arena.evaluator.exhausted:
            return False
        return baseline in arena.baselines and all(
            sum(map(demo_tokens, demos)) <= self.settings.max_length
            for demos in arena.demos(arena.baselines[baseline]).values()
        )

    def _describe_result(self, report: Report) -> None:
        best, job = self.ranking[0], self.job
        demos, scores = self.arena.demos(best), list(self.arena.scores(best).values())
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
