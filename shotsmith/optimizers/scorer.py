"""The `evaluate` that a search is given: plans and rows in, scores out."""

import contextlib
import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import dspy
import numpy as np

from shotsmith.data.rows import Row
from shotsmith.errors import ModelError
from shotsmith.optimizers.allowance import Allowance, checks_within
from shotsmith.optimizers.problem import Problem
from shotsmith.optimizers.trials import Scores
from shotsmith.oracles.checks import Check, Outcome, Variant
from shotsmith.oracles.evaluator import Evaluator
from shotsmith.oracles.metric import filled
from shotsmith.oracles.requests.budget import BudgetExhaustedError, Cost
from shotsmith.programs.plan import Plan
from shotsmith.programs.probabilities import label_logprobs, logprob_settings
from shotsmith.programs.structure import with_lm

_TIE_BREAK = 1e-9  # puts no answer below an answer that scores 0
_BATCH_ROUNDS = 3  # a fourth gains little, and takes the wait that lets the confirmation stop early


class Result(NamedTuple):
    """What is kept of one check."""

    score: float
    """NaN if the check was unanswerable."""
    answer: int
    """The id of the label chosen, or -1."""
    logprobs: np.ndarray | None
    """Every label's, by id, where the model gave them."""
    margin: float
    unanswerable: str | None = None


class Scorer:
    """Runs each check once, keeps its result, and knows how many more the run can pay for."""

    def __init__(self, problem: Problem, evaluator: Evaluator, allowance: Allowance) -> None:
        self._problem, self._evaluator, self._allowance = problem, evaluator, allowance
        self.access = dataclasses.replace(evaluator.access, budget=evaluator.budget)
        """With the budget that is in force."""
        self._teacher = evaluator.admit(problem.teacher or problem.student, own_models=problem.teacher is not None)
        self._variants: dict[Plan, Variant] = {}
        self._settings: dict[str, dict[str, Any]] = {}
        self._variant(problem.blank)  # a model of unknown price is refused before the teacher is paid
        self._results: dict[Plan, dict[str, Result]] = {}
        self._extremes = (0.0, 0.0)
        self._last_batch = (Cost(), 0)
        self._beside = Cost()
        self.rounds_left = allowance.rounds
        """Infinite unless checks go by batch. A round counts even if it is cached, so that a rerun plans the same."""
        self._held_back = 0

    def __call__(self, checks: Sequence[tuple[Plan, Row]]) -> Scores:
        """Raises `BudgetExhaustedError` if the budget ends first. What was scored by then is kept."""
        by_plan = {id(plan): self._results.setdefault(plan, {}) for plan in _plans(checks)}
        wanted: dict[int, dict[str, tuple[Plan, Row]]] = defaultdict(dict)  # by plan, since that is the shared prefix
        for plan, row in checks:
            if row.key not in by_plan[id(plan)]:
                wanted[id(by_plan[id(plan)])][row.key] = (plan, row)
        if new := [check for group in wanted.values() for check in group.values()]:
            variants = {id(plan): self._variant(plan) for plan in _plans(new)}

            def record(index: int, outcome: Outcome) -> None:
                plan, row = new[index]
                by_plan[id(plan)][row.key] = self._read(outcome, row)

            before = self._evaluator.asked
            self.rounds_left -= 1
            self._evaluator.run([Check(variants[id(plan)], row) for plan, row in new], record)
            self._last_batch = (self._evaluator.asked - before, len(new))
        found = [by_plan[id(plan)][row.key] for plan, row in checks]
        margins, answers = np.array([r.margin for r in found]), np.array([r.answer for r in found], dtype=int)
        return Scores(self._filled([result.score for result in found]), margins, answers)

    def result(self, plan: Plan, row: Row) -> Result | None:
        """None if that check has not been made."""
        return self._results.get(plan, {}).get(row.key)

    def logprobs(self, plan: Plan, row: Row) -> np.ndarray | None:
        return self._results[plan][row.key].logprobs

    def scores(self, plan: Plan, rows: Sequence[Row]) -> dict[str, float]:
        """What a plan has scored so far on those of the rows that it has had, by their keys."""
        results = self._results.get(plan, {})
        keys = [row.key for row in rows if row.key in results]
        return dict(zip(keys, self._filled([results[key].score for key in keys]).tolist(), strict=True))

    def plans(self) -> list[Plan]:
        """Every plan that has a score, in the order in which they were first tried."""
        return [plan for plan, results in self._results.items() if results]

    def all_scores(self, plan: Plan) -> np.ndarray:
        """What a plan has scored so far, with no tie-break."""
        return self._filled([result.score for result in self._results.get(plan, {}).values()]).round(8) + 0.0

    def plans_tried_on(self, rows: Sequence[Row]) -> int:
        return sum(any(row.key in results for row in rows) for results in self._results.values())

    def sample(self, plan: Plan, rows: Sequence[Row], count: int) -> np.ndarray:
        """The label ids of `count` independent samples for each row."""
        variant, labels = self._variant(plan), self._problem.labels
        outcomes = self._evaluator.outcomes([Check(variant, row, index) for row in rows for index in range(count)])
        return np.array([labels.id_of(outcome.prediction) for outcome in outcomes], dtype=int).reshape(-1, count)

    def trace(self, rows: Sequence[Row], record: Callable[[int, Outcome], None]) -> None:
        """Run the teacher on each row, and `record` its traced outcome by the row's index."""
        self.rounds_left -= bool(rows)
        self._evaluator.run([Check(self._teacher, row) for row in rows], record, traced=True)

    def traced(self, plan: Plan, rows: Sequence[Row]) -> list[Outcome]:
        """A plan's runs, with each predictor's steps. They are not kept."""
        return self._evaluator.outcomes([Check(self._variant(plan), row) for row in rows], traced=True)

    def expect(self, lm: dspy.BaseLM) -> None:
        """Refuse a further model now, if a dollar cap needs its price."""
        self._evaluator.admit(with_lm(self._problem.student, lm), own_models=True)

    def beside_checks(self, function: Callable[[Any], Any], arguments: Sequence[Any]) -> list[Any]:
        """Run other work concurrently. Each request takes a check's place, and says nothing of what a check costs."""
        before = self._evaluator.asked
        try:
            return self._evaluator.map(function, arguments)
        finally:
            self._beside += self._evaluator.asked - before

    def ask_for_logprobs(self, name: str, lm: dspy.BaseLM, plan: Plan, row: Row, metric: Callable[..., Any]) -> None:
        """From now on this predictor asks for log-probabilities, unless one check shows that its server refuses."""
        self._settings[name], self._variants = logprob_settings(lm), {}
        if not self._settings[name]:
            return
        self.rounds_left -= 1
        try:
            # A run of its own, since a refusal ends a run. Its reply is cached for this one.
            with Evaluator.open(metric, dataclasses.replace(self.access, progress=False), "") as trial:
                trial.outcomes([Check(self._variant(plan), row)])
        except ModelError:
            self._settings, self._variants = {}, {}

    def assume(self, plan: Plan, scores: Mapping[str, float]) -> None:
        """Take these cross-validated scores, by row key, for a plan that was fitted on those rows."""
        assumed = {key: Result(score, -1, None, math.nan) for key, score in scores.items()}
        self._results.setdefault(plan, assumed)  # a plan with no head has its own

    def _variant(self, plan: Plan) -> Variant:
        """Plans that differ only in their demos share one copy of the program."""
        adds_votes = plan.votes != self._problem.blank.votes  # and so gives the predictors other names
        frame = plan if adds_votes else plan.replace(demos={name: [] for name in plan.demos})
        if frame not in self._variants:
            program = frame.apply(self._problem.student, cache_dir=self._problem.cache_dir)
            for name, predictor in program.named_predictors():
                predictor.config = self._settings.get(name, {}) | predictor.config
            self._variants[frame] = self._evaluator.admit(program)
        return self._variants[frame].using({} if adds_votes else plan.demos)

    def _read(self, outcome: Outcome, row: Row) -> Result:
        labels, prediction = self._problem.labels, outcome.prediction
        self._extremes = (min(self._extremes[0], outcome.score), max(self._extremes[1], outcome.score))
        answer, gold = labels.id_of(prediction), labels.id_of(row.example)
        found = label_logprobs(prediction, str(labels.field), labels.spellings) if answer >= 0 else None
        logprobs = np.array(list(found.values())) if found else None
        known = logprobs is not None and gold >= 0 and len(labels) > 1
        margin = logprobs[gold] - np.delete(logprobs, gold).max() if logprobs is not None and known else math.nan
        return Result(outcome.score_or_nan, answer, logprobs, margin, outcome.unanswerable)

    def _filled(self, scores: list[float]) -> np.ndarray:
        return filled(np.array([*self._extremes, *scores]))[2:] - _TIE_BREAK * np.isnan(scores)

    @property
    def checks(self) -> int:
        return self._evaluator.checks + self._beside.calls

    @property
    def exhausted(self) -> bool:
        return self._evaluator.exhausted

    @contextlib.contextmanager
    def until_exhausted(self) -> Iterator[None]:
        """The end of the budget ends only this block, so that a search can still hand over what it has."""
        try:
            yield
        except BudgetExhaustedError:
            self._evaluator.exhausted = True

    @property
    def by_batch(self) -> bool:
        return self.access.batch

    @property
    def follows_budget(self) -> bool:
        return self._allowance.follows_budget

    def planned_checks(self) -> int:
        """For the whole run, at what a check has cost so far. The progress bar takes the figure too."""
        later = self._held_back + self._allowance.reserve
        planned = self._evaluator.expected_checks = self.checks + int(self.checks_left()) + later
        return planned

    def planned_rounds(self, later_rounds: int = 0) -> float:
        """For a search among sets, which leaves `later_rounds` for what comes next."""
        return min(self.rounds_left - later_rounds, _BATCH_ROUNDS if self.by_batch else math.inf)

    def checks_left(self) -> float:
        """What the search may still plan for. The confirmation's checks are not among them."""
        return max(0, self._allowance.for_search(self.checks, self.affordable()) - self._held_back)

    @contextlib.contextmanager
    def holding_back(self, checks: int) -> Iterator[None]:
        """Inside, so many checks are left for what comes next."""
        self._held_back += checks
        try:
            yield
        finally:
            self._held_back -= checks

    def affordable(self, least_calls: int = 1) -> float:
        """How many more checks the caps allow, counting cached checks as paid so that a rerun plans the same."""
        asked, (batch, size), done = self._evaluator.asked, self._last_batch, max(self._evaluator.checks, 1)
        own = asked - self._beside
        each = {name: max(getattr(own, name) / done, getattr(batch, name) / max(size, 1)) for name in Cost.__slots__}
        return checks_within(self._evaluator.room, asked, each | {"calls": max(each["calls"], least_calls)})

    def room_for(self, cost: Cost) -> float:
        """How many requests of this cost the search's part of the caps still allows."""
        limits = {name: (1 - self._allowance.share) * cap for name, cap in self._evaluator.room.items()}
        return checks_within(limits, self._evaluator.asked, dataclasses.asdict(cost))

    def context_length(self) -> int | None:
        """Of the first predictor's model, if it is known."""
        return self._evaluator.context_length(self.access.models_of(self._problem.student)[0])


def _plans(checks: Sequence[tuple[Plan, Row]]) -> list[Plan]:
    """Each object once: hashing a plan reads its demos."""
    return list({id(plan): plan for plan, _ in checks}.values())
