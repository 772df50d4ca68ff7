"""Where a search meets the oracle: ids in, scores out."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from shotsmith.errors import InputError
from shotsmith.optimizers.candidates import ATTEMPTS_PER_TRACE, Candidate, Teacher, assemble
from shotsmith.optimizers.job import Job
from shotsmith.optimizers.search.checks import Demos, Results, Trial
from shotsmith.oracles.budget import Budget, Cost
from shotsmith.oracles.checks import Check, Outcome, Row, Variant
from shotsmith.oracles.oracle import Oracle
from shotsmith.programs.content import normalised
from shotsmith.programs.labels import label_text
from shotsmith.programs.probabilities import label_logprobs

NO_DEMOS: Demos = ()
CURRENT: Demos = (2**31,)
"""Stands for the demos that the program came with."""

_HEADROOM = 0.95  # of dollars and tokens: checks vary in size, and the last one must fit at its worst case


class _Result(NamedTuple):
    score: float
    margin: float
    answer: int
    answered: bool


class Arena:
    """Holds the candidates and items behind a search's ids, and every result so far. Calling it runs trials."""

    def __init__(self, job: Job, oracle: Oracle, *, pass_mark: float, max_demo_tokens: int | None) -> None:
        self.job, self.oracle, self.pass_mark = job, oracle, pass_mark
        self.max_length = max_demo_tokens or math.inf
        self.candidates: list[Candidate] = []
        self.items: list[Row] = list(job.items)
        self.student = oracle.admit(job.student)
        self.teacher = Teacher(job, oracle, pass_mark)
        self.baselines = {"no demos": NO_DEMOS}
        if any(self.student.demos[name] for name in job.signatures):
            self.baselines["the current demos"] = CURRENT
        self.other_baselines: dict[str, dict[int, float]] = {}
        """Scores by item of yardsticks that are no one set."""
        self.settled = False
        self.planned_for_budget = False
        self.checks_left: Callable[[], float] = lambda: math.inf
        """Set by a search that has planned for a number of checks, so that the closing ones stay within it."""
        self.details: dict[str, object] = {}
        self.retrieval_order: list[int] = []
        self.mine: Any = None
        """FEEDER's state, in its runs."""
        self._results: dict[Demos, dict[int, _Result]] = defaultdict(dict)
        self._last_batch = (Cost(), 0)

    def stock(self, k: int, *, most: int, most_traced: int, given: Sequence[Candidate] = ()) -> None:
        """Make up to `most` candidates from the pool, or `most_traced` where the teacher must complete them."""
        fitting = (c for row in self.job.pool if (c := Candidate.from_row(row, self.job)).tokens <= self.max_length)
        rows = [candidate for candidate, _ in zip(fitting, range(max(most, k)), strict=False)]
        self.require_room([*given, *rows], k)
        wanted = min(len(rows), max(most_traced, k))
        try:
            if not all(candidate.complete for candidate in rows):
                attempts = min(ATTEMPTS_PER_TRACE * wanted, max(k, self.affordable(1) / 3))
                self.teacher.gather(rows, wanted, attempts)
        finally:  # so that a run cut here still has candidates to return
            complete = [candidate for candidate in rows if candidate.complete]
            partial = sorted((c for c in rows if not c.complete), key=lambda candidate: candidate.tokens)
            self.candidates = [*given, *complete]
            while partial and not self.has_room(self.candidates, k):
                self.candidates.append(partial.pop(0))
        self.require_room(self.candidates, k)

    def require_room(self, candidates: Sequence[Candidate], k: int) -> None:
        if not self.has_room(candidates, k):
            raise InputError(f"No {k} of these rows fit in max_demo_tokens={self.max_length}. Raise it, or lower k.")

    def has_room(self, candidates: Sequence[Candidate], k: int) -> bool:
        return len(candidates) >= k and sum(sorted(c.tokens for c in candidates)[:k]) <= self.max_length

    @property
    def lengths(self) -> np.ndarray:
        return np.array([candidate.tokens for candidate in self.candidates])

    @property
    def candidate_labels(self) -> np.ndarray | None:
        return self._labels([candidate.values for candidate in self.candidates])

    @property
    def item_labels(self) -> np.ndarray | None:
        return self._labels([row.example for row in self.items])

    def _labels(self, records: list[object]) -> np.ndarray | None:
        ids = np.array([self.job.label_id(record) for record in records], dtype=int)
        # A record with no known label is a class of its own, not a wrap-around index.
        return np.where(ids < 0, len(self.job.labels), ids) if self.job.label_field else None

    def demos(self, ids: Demos) -> dict[str, list[dict[str, object]]]:
        if ids == CURRENT:
            return {name: [dict(demo.items()) for demo in self.student.demos[name]] for name in self.job.signatures}
        return assemble((self.candidates[index] for index in ids), self.job)

    def variant(self, ids: Demos) -> Variant:
        return self.student.using(self.demos(ids))

    def __call__(self, trials: Sequence[Trial]) -> Results:
        trials = [(tuple(map(int, demos)), int(item)) for demos, item in trials]
        wanted: dict[Demos, dict[int, None]] = defaultdict(dict)  # grouped by demos: they are the shared prefix
        for demos, item in trials:
            if item not in self._results[demos]:
                wanted[demos][item] = None
        new = [(demos, item) for demos, items in wanted.items() for item in items]
        variants = {demos: self.variant(demos) for demos in wanted}

        def record(index: int, outcome: Outcome) -> None:
            demos, item = new[index]
            self._results[demos][item] = self._read(outcome, self.items[item])

        if new:
            before = self.oracle.gate.asked
            self.oracle.run([Check(variants[demos], self.items[item]) for demos, item in new], record)
            self._last_batch = (self.oracle.gate.asked + before * -1, len(new))
        found = [self._results[demos][item] for demos, item in trials]
        return Results(*(np.array([r[field] for r in found], dtype=t) for field, t in enumerate((float, float, int))))

    def passes(self, trials: Sequence[Trial]) -> np.ndarray:
        scores = self(trials).scores
        answered = np.array([self._results[tuple(demos)][item].answered for demos, item in trials], dtype=bool)
        return (scores >= self.pass_mark) & answered

    def _read(self, outcome: Outcome, row: Row) -> _Result:
        job, margin = self.job, math.nan
        answer = job.label_id(outcome.prediction)
        if (
            answer >= 0
            and job.label_field
            and (logprobs := label_logprobs(outcome.prediction, job.label_field, job.labels))
        ):
            gold = logprobs.pop(normalised(label_text(row.example.get(job.label_field))), math.nan)
            margin = gold - max(logprobs.values(), default=math.nan)
        return _Result(outcome.score, margin, answer, not outcome.unanswerable)

    def scores(self, demos: Demos) -> dict[int, float]:
        """What these demos have scored so far, by validation item."""
        return {item: r.score for item, r in self._results.get(demos, {}).items() if item < len(self.job.items)}

    def best_so_far(self) -> list[Demos]:
        """The sets tried, best first, for a run cut before its search had a ranking."""
        tried = {d: list(s.values()) for d in self._results if d not in (NO_DEMOS, CURRENT) and (s := self.scores(d))}
        overall = np.mean([score for scores in tried.values() for score in scores] or [0])
        # Shrinking keeps one lucky answer from beating a set that was right many times.
        return sorted(tried, key=lambda demos: -(sum(tried[demos]) + 5 * overall) / (len(tried[demos]) + 5))

    def affordable(self, least_calls: float = 1) -> float:
        """How many more checks the budget's limits allow, counting cached checks as paid so that plans repeat."""
        asked, (batch, size) = self.oracle.gate.asked, self._last_batch
        done = max(self.oracle.checks, 1)
        each = {name: max(getattr(asked, name) / done, getattr(batch, name) / max(size, 1)) for name in Cost.__slots__}
        each["calls"] = max(each["calls"], least_calls)
        return checks_within(self.oracle.gate.budget, asked, each)


def checks_within(budget: Budget, spent: Cost, each: dict[str, float]) -> float:
    """How many checks, at this cost each, fit between `spent` and the budget's limits. Infinite if none binds."""
    room = [
        (limit * (1 if name == "calls" else _HEADROOM) - getattr(spent, name)) / each[name]
        for name, limit in budget.limits.items()
        if each.get(name)
    ]
    return max(0, math.floor(min(room))) if room else math.inf
