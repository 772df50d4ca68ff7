"""Where a pure search meets plans: ids in, scores out."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from shotsmith.data.rows import Row
from shotsmith.errors import InputError
from shotsmith.optimizers import uncertainty
from shotsmith.optimizers.bootstrap import ATTEMPTS_PER_DEMO, ATTEMPTS_PER_TRACE, Exemplar, Teacher
from shotsmith.optimizers.problem import Problem
from shotsmith.optimizers.scorer import Scorer
from shotsmith.optimizers.subsets import MANY_LABELS, cover_labels, grow
from shotsmith.optimizers.trials import Demos, Scores, Trial
from shotsmith.programs.content import content_key
from shotsmith.programs.plan import Plan
from shotsmith.programs.retrieval import EMBEDDING_METHODS, Method, Retrieval

KEPT_SETS = 10
"""The winner and its runners-up."""

_REDUNDANCY = 0.3 / 0.7  # for "diverse": maximal marginal relevance, weighed as in EXPLORA


class ExemplarPool:
    """The exemplars behind a search's ids. Calling it scores trials, whose items number the validation rows."""

    def __init__(self, problem: Problem, evaluate: Scorer, exemplars: Sequence[Exemplar] = ()) -> None:
        self._problem, self._evaluate = problem, evaluate
        self.exemplars = list(exemplars)
        self.teacher = Teacher(problem, evaluate)
        self._tried: dict[Demos, None] = {}
        if problem.retriever in EMBEDDING_METHODS:
            problem.embed(problem.train[:1] or problem.validation[:1])  # so that a missing encoder costs no calls

    def __len__(self) -> int:
        return len(self.exemplars)

    def __getitem__(self, index: int) -> Exemplar:
        return self.exemplars[index]

    def __call__(self, trials: Sequence[Trial]) -> Scores:
        self._tried |= dict.fromkeys(demos for demos, _ in trials)
        return self._evaluate(self.checks(trials, self._problem.validation))

    def checks(self, trials: Sequence[Trial], rows: Sequence[Row]) -> list[tuple[Plan, Row]]:
        plans = {demos: self.plan(demos) for demos in dict.fromkeys(demos for demos, _ in trials)}
        return [(plans[demos], rows[item]) for demos, item in trials]

    def plan(self, ids: Iterable[int]) -> Plan:
        """The static plan with these exemplars, in this order."""
        chosen, blank = [self[index].demos for index in ids], self._problem.blank
        return blank.replace(demos={name: [each[name] for each in chosen if name in each] for name in blank.demos})

    def retrieval(self, ids: Iterable[int], method: Method, k: int, **settings: Any) -> dict[str, Retrieval]:
        """For a plan that picks `k` of these exemplars for each query."""
        problem = self._problem
        bound = None if problem.max_length == math.inf else problem.max_length
        settings |= {"embedder": problem.embedder, "max_demo_tokens": bound, "seed": problem.seed}
        return {
            name: Retrieval(method=method, k=k, inputs=[*problem.signatures[name].input_fields], pool=demos, **settings)
            for name, demos in self.plan(ids).demos.items()
            if demos
        }

    def ranked_plans(
        self, rankings: Iterable[list[Demos]], among: Sequence[int] | None = None, redundancy: float = _REDUNDANCY
    ) -> Iterator[list[Plan]]:
        """A search's rankings as plans. There is at least one, wherever the budget ends.

        Given a retriever, the first plan retrieves from `among`, or by default from the members of the ranked sets.
        """
        problem, ranking = self._problem, list[Demos]()

        def members() -> list[int]:
            return list(dict.fromkeys(index for ids in ranking for index in ids) if among is None else among)

        def plans(pool: list[int]) -> list[Plan]:
            best, *others = map(self.plan, ranking[:KEPT_SETS])
            method, k = problem.retriever, len(ranking[0])
            return [
                best.replace(retrieval=self.retrieval(pool, method, k, redundancy=redundancy) if method else {}),
                *others,
            ]

        with self._evaluate.until_exhausted():
            for ranking in rankings:  # noqa: B007 (the two functions above read it)
                yield plans(members())
        if not ranking:
            ranking = self._best_tried() or [self.covering(self.random_set(np.random.default_rng(problem.seed)))]
            yield plans(members())
        if untaught := sum(not self[index].complete for index in ranking[0]):
            problem.notes.append(
                f"{untaught} of the {len(ranking[0])} chosen rows have no correct run to learn from, so their demos "
                "lack the fields that only a run can fill. A stronger teacher= or a larger budget would help."
            )
        if problem.retriever in uncertainty.METHODS and not self._evaluate.exhausted:
            yield plans(uncertainty.ranked(problem, self._evaluate, {index: self[index].row for index in members()}))

    def _best_tried(self) -> list[Demos]:
        """For a search that was cut before it had a ranking."""
        scored = ((ids, self._evaluate.scores(self.plan(ids), self._problem.validation)) for ids in self._tried)
        tried = {ids: list(scores.values()) for ids, scores in scored if ids and scores}
        overall = np.mean([score for scores in tried.values() for score in scores] or [0])
        # Shrinking keeps one lucky answer from beating a set that was right many times.
        return sorted(tried, key=lambda ids: -(sum(tried[ids]) + 5 * overall) / (len(tried[ids]) + 5))

    def fill(self, k: int, *, most: int, most_traced: int) -> bool:
        """Add up to `most` exemplars from the training rows, or `most_traced` if they need a teacher.

        The teacher gets a third of the budget. Returns whether that left it short of the traces wanted.
        """
        problem, given = self._problem, self.exemplars
        asked = {content_key(each.values, problem.validation[0].inputs) for each in given}
        fresh = (Exemplar.of(row, problem.signatures) for row in problem.train if row.key not in asked)
        rows = list(islice((each for each in fresh if each.tokens <= problem.max_length), max(most, k)))
        self.require_room([*given, *rows], k)
        wanted, share = min(len(rows), max(most_traced, k)), max(k, self._evaluate.affordable() / 3)
        try:
            if not all(each.complete for each in rows):
                self.teacher.gather(rows, wanted, min(ATTEMPTS_PER_TRACE * wanted, share))
                self.teacher.gather(rows, k, min(ATTEMPTS_PER_DEMO * k, share))
        finally:  # so that a run cut here still has exemplars to return
            complete = [each for each in rows if each.complete]
            partial = sorted((e for e in rows if not e.complete), key=lambda e: (-len(e.demos), e.tokens))
            self.exemplars = [*given, *complete]
            while partial and not self.has_room(self.exemplars, k):
                self.exemplars.append(partial.pop(0))
        self.require_room(self.exemplars, k)
        return len(complete) < wanted and self.teacher.attempts + 1 > share

    def has_room(self, exemplars: Sequence[Exemplar], k: int) -> bool:
        return len(exemplars) >= k and sum(sorted(each.tokens for each in exemplars)[:k]) <= self._problem.max_length

    def require_room(self, exemplars: Sequence[Exemplar], k: int) -> None:
        if self.has_room(exemplars, k):
            return
        if (bound := self._problem.max_length) == math.inf:
            raise InputError(f"k={k} is larger than the pool of {len(exemplars)} demos. Lower k, or add rows.")
        raise InputError(f"No {k} of these demos fit in max_demo_tokens={bound}. Raise it, or lower k.")

    def random_set(self, rng: np.random.Generator, k: int | None = None) -> Demos:
        """`k` random exemplars, or as many as fit."""
        lengths, bound = self.lengths, self._problem.max_length
        size = int((np.sort(lengths)[: k or self._problem.k].cumsum() <= bound).sum())
        return grow(len(self), size, lambda _, allowed: rng.choice(allowed), lengths, bound)

    def covering(self, ids: Demos) -> Demos:
        """Where labels are many, the nearest set that repeats none while another has no demo."""
        labels = self.labels if len(self._problem.labels) > MANY_LABELS else None
        return ids if labels is None else cover_labels(ids, labels, self.lengths, self._problem.max_length)

    @property
    def lengths(self) -> np.ndarray:
        return np.array([each.tokens for each in self.exemplars])

    @property
    def labels(self) -> np.ndarray | None:
        return self._problem.label_ids([each.values for each in self.exemplars])
