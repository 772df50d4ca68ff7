"""Where a search meets the evaluator: ids in, scores out."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from shotsmith.data.rows import Row
from shotsmith.errors import InputError
from shotsmith.optimizers.bootstrap import ATTEMPTS_PER_DEMO, ATTEMPTS_PER_TRACE, Candidate, Teacher, assemble
from shotsmith.optimizers.problem import Job
from shotsmith.optimizers.subsets import MANY_LABELS, cover_labels, grow
from shotsmith.optimizers.trials import Demos, Scores, Trial
from shotsmith.oracles.checks import Check, Outcome
from shotsmith.oracles.evaluator import Evaluator
from shotsmith.oracles.metric import filled
from shotsmith.oracles.requests.budget import Cost
from shotsmith.programs.content import content_key, normalised
from shotsmith.programs.labels import label_text

NO_DEMOS: Demos = ()
CURRENT: Demos = (2**31,)
"""Stands for the demos that the program came with."""
RETRIEVED: Demos = (2**31 + 1,)
RANDOM: Demos = (2**31 + 2,)

_TIE_BREAK = 1e-9  # puts no answer below an answer that scores 0
_HEADROOM = 0.95  # of dollars and tokens: checks vary in size, and the last one must fit at its worst case


class _Result(NamedTuple):
    score: float
    margin: float
    answer: int
    passed: bool


class Arena:
    """Holds the candidates and items behind a search's ids, and every result so far. Calling it runs trials.

    Item ids number the validation rows and then the pool's, which only FEEDER asks.
    """

    def __init__(self, job: Job, evaluator: Evaluator) -> None:
        self.job, self.evaluator = job, evaluator
        self.candidates: list[Candidate] = []
        self.teacher = Teacher(job, evaluator)
        self.baselines = ({"the current demos": CURRENT} if job.has_demos else {}) | {"no demos": NO_DEMOS}
        self.variants: dict[Demos, Any] = {}
        self._student = evaluator.admit(job.student)
        self._items = job.items + job.pool + job.set_aside
        self._max_length = job.settings.max_length
        self._results: dict[Demos, dict[int, _Result]] = defaultdict(dict)
        self._last_batch = (Cost(), 0)

    def stock(self, k: int, *, most: int, most_traced: int, given: Sequence[Candidate] = ()) -> bool:
        """After those `given`, make up to `most` candidates from the pool, or `most_traced` if they need a teacher.

        The teacher gets a third of the budget. Returns whether that left it short of the traces wanted.
        """
        asked = {content_key(candidate.values, self._items[0].inputs) for candidate in given}
        fresh = (Candidate.from_row(row, self.job) for row in self.job.pool if row.key not in asked)
        rows = list(islice((candidate for candidate in fresh if candidate.tokens <= self._max_length), max(most, k)))
        self.require_room([*given, *rows], k)
        wanted, share = min(len(rows), max(most_traced, k)), max(k, self.affordable() / 3)
        try:
            if not all(candidate.complete for candidate in rows):
                self.teacher.gather(rows, wanted, min(ATTEMPTS_PER_TRACE * wanted, share))
                self.teacher.gather(rows, k, min(ATTEMPTS_PER_DEMO * k, share))
        finally:  # so that a run cut here still has candidates to return
            complete = [candidate for candidate in rows if candidate.complete]
            partial = sorted((c for c in rows if not c.complete), key=lambda c: (-len(c.demos), c.tokens))
            self.candidates = [*given, *complete]
            while partial and not self.has_room(self.candidates, k):
                self.candidates.append(partial.pop(0))
        self.require_room(self.candidates, k)
        return len(complete) < wanted and self.teacher.attempts + 1 > share

    def stock_whole_pool(self) -> None:
        """Make every row of the pool a candidate, under its own id. Completing them is left to the caller."""
        self.candidates = [Candidate.from_row(row, self.job) for row in self.job.pool]

    def keep_short(self, k: int) -> None:
        """Keep only candidates of which any `k` fit together. Call it before the first trial: it renumbers them."""
        short = [candidate for candidate in self.candidates if candidate.tokens * k <= self._max_length]
        self.require_room(short, k)
        self.candidates = short

    def random_set(self, k: int, rng: np.random.Generator, among: Sequence[int] | None = None) -> Demos:
        """`k` random candidates, or as many as fit."""
        ids = np.arange(len(self.candidates)) if among is None else np.array(among)
        lengths = self.lengths[ids]
        size = int((np.sort(lengths)[:k].cumsum() <= self._max_length).sum())
        chosen = grow(len(ids), size, lambda _, allowed: rng.choice(allowed), lengths, self._max_length)
        return tuple(ids[list(chosen)].tolist())

    def require_room(self, candidates: Sequence[Candidate], k: int) -> None:
        if self.has_room(candidates, k):
            return
        if self._max_length == math.inf:
            raise InputError(f"k={k} is larger than the pool of {len(candidates)} demos. Lower k, or add rows.")
        raise InputError(f"No {k} of these demos fit in max_demo_tokens={self._max_length}. Raise it, or lower k.")

    def has_room(self, candidates: Sequence[Candidate], k: int) -> bool:
        return len(candidates) >= k and sum(sorted(c.tokens for c in candidates)[:k]) <= self._max_length

    @property
    def lengths(self) -> np.ndarray:
        return np.array([candidate.tokens for candidate in self.candidates])

    @property
    def candidate_labels(self) -> np.ndarray | None:
        return self._labels([candidate.values for candidate in self.candidates])

    @property
    def item_labels(self) -> np.ndarray | None:
        return self._labels([row.example for row in self.job.items])

    def _labels(self, records: list[Any]) -> np.ndarray | None:
        ids = np.array([self.job.label_id(record) for record in records], dtype=int)
        # A record with no known label is a class of its own, not a wrap-around index.
        return np.where(ids < 0, len(self.job.labels), ids) if self.job.label_field else None

    def demos(self, ids: Demos) -> dict[str, list[dict[str, Any]]]:
        if ids == CURRENT:
            return {name: [dict(demo.items()) for demo in self._student.demos[name]] for name in self.job.signatures}
        return assemble((self.candidates[index] for index in ids), self.job)

    def __call__(self, trials: Sequence[Trial]) -> Scores:
        trials = [(tuple(map(int, demos)), int(item)) for demos, item in trials]
        wanted: dict[Demos, dict[int, None]] = defaultdict(dict)  # grouped by demos: they are the shared prefix
        for demos, item in trials:
            if item not in self._results[demos]:
                wanted[demos][item] = None
        new = [(demos, item) for demos, items in wanted.items() for item in items]
        variants = {demos: self.variants.get(demos) or self._student.using(self.demos(demos)) for demos in wanted}

        def record(index: int, outcome: Outcome) -> None:
            demos, item = new[index]
            self._results[demos][item] = self._read(outcome, self._items[item])

        if new:
            before = self.evaluator.asked
            self.evaluator.run([Check(variants[demos], self._items[item]) for demos, item in new], record)
            self._last_batch = (self.evaluator.asked - before, len(new))
        found = [self._results[demos][item] for demos, item in trials]
        return Scores(
            scores=self._filled([result.score for result in found]),
            margins=np.array([result.margin for result in found], dtype=float),
            answers=np.array([result.answer for result in found], dtype=int),
        )

    def _filled(self, scores: list[float]) -> np.ndarray:
        seen = [result.score for by_item in self._results.values() for result in by_item.values()]
        return filled(np.array([*scores, *seen]))[: len(scores)] - _TIE_BREAK * np.isnan(scores)

    def covering(self, demos: Demos) -> Demos:
        labels = self.candidate_labels
        if labels is None or len(self.job.labels) <= MANY_LABELS:
            return demos
        return cover_labels(demos, labels, self.lengths, self._max_length)

    def passed(self, trials: Sequence[Trial]) -> np.ndarray:
        """Whether each trial has been made and reached the metric's threshold."""
        found = (self._results[tuple(demos)].get(item) for demos, item in trials)
        return np.array([bool(result and result.passed) for result in found], dtype=bool)

    def _read(self, outcome: Outcome, row: Row) -> _Result:
        job, margin = self.job, math.nan
        if logprobs := job.label_logprobs(outcome.prediction):
            gold = logprobs.pop(normalised(label_text(row.example.get(job.label_field))), math.nan)
            margin = gold - max(logprobs.values(), default=math.nan)
        return _Result(
            math.nan if outcome.unanswerable else outcome.score,
            margin,
            job.label_id(outcome.prediction),
            job.passes(outcome),
        )

    def scores(self, demos: Demos) -> dict[int, float]:
        """What these demos have scored so far, by validation item."""
        mined = range(len(self.job.items), len(self.job.items) + len(self.job.pool))
        own = {item: r.score for item, r in self._results.get(demos, {}).items() if item not in mined}
        return dict(zip(own, self._filled(list(own.values())).tolist(), strict=True))

    @property
    def sets_tried(self) -> int:
        return len(self._results)

    def best_so_far(self) -> list[Demos]:
        """The sets tried, best first, for a run cut before its search had a ranking."""
        tried = {d: list(s.values()) for d in self._results if d and d[0] < CURRENT[0] and (s := self.scores(d))}
        overall = np.mean([score for scores in tried.values() for score in scores] or [0])
        # Shrinking keeps one lucky answer from beating a set that was right many times.
        return sorted(tried, key=lambda demos: -(sum(tried[demos]) + 5 * overall) / (len(tried[demos]) + 5))

    def affordable(self, least_calls: float = 1) -> float:
        """How many more checks the budget's limits allow, counting cached checks as paid so that plans repeat."""
        asked, (batch, size) = self.evaluator.asked, self._last_batch
        done = max(self.evaluator.checks, 1)
        each = {name: max(getattr(asked, name) / done, getattr(batch, name) / max(size, 1)) for name in Cost.__slots__}
        each["calls"] = max(each["calls"], least_calls)
        return checks_within(self.evaluator.room, asked, each)


def checks_within(limits: dict[str, float], spent: Cost, each: dict[str, float]) -> float:
    """How many checks, at this cost each, fit between `spent` and the budget's limits. Infinite if none binds."""
    room = [
        (limit * (1 if name == "calls" else _HEADROOM) - getattr(spent, name)) / each[name]
        for name, limit in limits.items()
        if each.get(name)
    ]
    return max(0, math.floor(min(room))) if room else math.inf
