"""The cost of a job's checks, before it starts."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import dspy

from shotsmith.data.rows import Row
from shotsmith.optimizers.bootstrap import ATTEMPTS_PER_DEMO, ATTEMPTS_PER_TRACE, Exemplar
from shotsmith.optimizers.problem import Problem
from shotsmith.oracles.estimate import Estimate, cost_of_a_check, cost_on_row
from shotsmith.oracles.evaluator import Access
from shotsmith.oracles.requests.budget import Cost
from shotsmith.programs.content import as_text
from shotsmith.programs.structure import all_predictors, clone

_SAMPLES = 5
UNSEEN_FIELD = "word " * 100


class Workload(NamedTuple):
    """How many checks a job takes, and how many demos each has."""

    expected: int
    most: int
    usual_demos: int = 0
    most_demos: int = 0
    sharing: float = 1
    """The checks that each set of demos gets. All but the first may read it from the provider's cache."""

    def plus(self, other: "Workload") -> "Workload":
        return self._replace(expected=self.expected + other.expected, most=self.most + other.most)


def bootstrapping(problem: Problem, traces: int) -> Workload:
    """The teacher's checks for this many traces: none if the rows are demos as they stand."""
    rows, k = len(problem.train), problem.k
    if all(Exemplar.of(row, problem.signatures).complete for row in problem.train[:1000]):
        return Workload(0, 0, k, k)
    most = max(traces * ATTEMPTS_PER_TRACE, k * ATTEMPTS_PER_DEMO)
    return Workload(min(rows, traces * 3 // 2), min(rows, most), k, k)


def cost_of_checks(problem: Problem, workload: Workload, metric: Callable[..., Any], access: Access) -> Estimate:
    """One check: as it usually is, and with the longest demos on the longest row."""
    usual_demos, most_demos = workload.usual_demos, workload.most_demos

    def program(rows: list[Row]) -> dspy.Module:
        known = [Exemplar.of(row, problem.signatures).demos for row in rows]
        demos = {
            name: [dict.fromkeys(signature.fields, UNSEEN_FIELD) | each.get(name, {}) for each in known]
            for name, signature in problem.signatures.items()
        }
        return problem.blank.replace(demos=demos).apply(problem.student)

    def size(row: Row) -> int:
        return sum(len(as_text(value).encode()) for value in row.example.values())

    rows = problem.validation or problem.train
    # No demo is longer than the bound on all of them, and few tokens are longer than 8 bytes.
    eligible = [row for row in problem.train if size(row) <= 8 * problem.max_length]
    longest = sorted(eligible, key=size)[-most_demos:] if most_demos else []
    typical = [
        (program(problem.train[i * usual_demos :][:usual_demos] or problem.train[:usual_demos]), row)
        for i, row in enumerate(rows[:_SAMPLES])
    ]
    largest = max(problem.validation + problem.train, key=size)
    each = cost_of_a_check(typical, (program(longest), largest), metric, access, workload.sharing)
    # The demos that the student came with, or a teacher, can make a dearer check than any of ours.
    own = problem.current.static().apply(problem.student)
    others = [cost_on_row(own, largest, metric, access)] if problem.current.size else []
    if problem.teacher is not None:
        teacher = clone(problem.teacher)
        for predictor in all_predictors(teacher):
            predictor.lm = predictor.lm or access.lm
        others.append(cost_on_row(teacher, largest, metric, replace(access, lm=None)))
    upper = Cost(*(max(getattr(one.upper, name) for one in (each, *others)) for name in Cost.__slots__))
    return replace(each, upper=upper, priced=all(one.priced for one in (each, *others)))
