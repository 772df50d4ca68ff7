"""The cost of a job's checks, before it starts."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import dspy

from shotsmith.data.rows import Row
from shotsmith.errors import InputError
from shotsmith.optimizers.bootstrap import ATTEMPTS_PER_DEMO, ATTEMPTS_PER_TRACE, Candidate, assemble
from shotsmith.optimizers.problem import Job
from shotsmith.oracles.estimate import Estimate, cost_of_a_check, cost_on_row
from shotsmith.oracles.evaluator import Access
from shotsmith.oracles.requests.budget import DEFAULT_CALLS, Cost
from shotsmith.programs.content import as_text
from shotsmith.programs.self_consistency import SelfConsistency
from shotsmith.programs.structure import all_predictors, modules_of, with_demos

_SAMPLES = 5
_UNSEEN_FIELD = "word " * 100


class Plan(NamedTuple):
    """How many checks a job takes."""

    expected: int
    most: int


def bootstrap_plan(job: Job, traces: int) -> Plan:
    """The teacher's checks for this many traces: none if the rows are demos as they stand."""
    if all(Candidate.from_row(row, job).complete for row in job.pool[:1000]):
        return Plan(0, 0)
    most = max(traces * ATTEMPTS_PER_TRACE, (job.settings.k or traces) * ATTEMPTS_PER_DEMO)
    return Plan(min(len(job.pool), traces * 3 // 2), min(len(job.pool), most))


def cost_of_checks(job: Job, usual_demos: int, most_demos: int) -> Estimate:
    """One check: as it usually is, and with the longest demos on the longest row."""
    metric, access = job.settings.metric, job.settings.access

    def program(rows: list[Row]) -> dspy.Module:
        candidates = [Candidate.from_row(row, job) for row in rows]
        for candidate in candidates:
            for name, signature in job.signatures.items():
                candidate.demos[name] = dict.fromkeys(signature.fields, _UNSEEN_FIELD) | candidate.demos.get(name, {})
        return with_demos(job.student, assemble(candidates, job))

    def size(row: Row) -> int:
        return sum(len(as_text(value).encode()) for value in row.example.values())

    rows = job.items or job.pool
    # No demo is longer than the bound on all of them, and few tokens are longer than 8 bytes.
    eligible = [row for row in job.pool if size(row) <= 8 * job.settings.max_length]
    longest = sorted(eligible, key=size)[-most_demos:] if most_demos else []
    typical = [
        (program(job.pool[i * usual_demos :][:usual_demos] or job.pool[:usual_demos]), row)
        for i, row in enumerate(rows[:_SAMPLES])
    ]
    largest = max(job.items + job.pool, key=size)
    each = cost_of_a_check(typical, (program(longest), largest), metric, access)
    # The demos that the student came with, or a teacher, can make a dearer check than any of ours.
    others = [cost_on_row(job.student, largest, metric, access)] if job.has_demos else []
    if job.teacher is not None:
        teacher = with_demos(job.teacher, {})
        for predictor in all_predictors(teacher):
            predictor.lm = predictor.lm or access.lm
        others.append(cost_on_row(teacher, largest, metric, Access(budget=access.budget)))
    upper = Cost(*(max(getattr(one.upper, name) for one in (each, *others)) for name in Cost.__slots__))
    return Estimate(each.expected, upper, all(one.priced for one in (each, *others)), each.notes)


def refuse_if_uncapped(
    access: Access, programs: Iterable[dspy.Module], checks: int, estimate: Callable[[], Estimate]
) -> None:
    """With no budget, refuse at the start a job that needs more than the default cap."""
    # An estimate renders many prompts, so it is left out where the job is plainly small.
    plainly_small = checks * max(map(_calls_in_sight, programs)) <= DEFAULT_CALLS / 4
    if not access.is_capped and not plainly_small:
        require_a_cap(estimate())


def _calls_in_sight(program: dspy.Module) -> int:
    votes = math.prod(module.n for module in modules_of(program) if isinstance(module, SelfConsistency))
    return len(all_predictors(program)) * votes


def require_a_cap(cost: Estimate) -> None:
    if cost.calls > DEFAULT_CALLS:
        raise InputError(
            f"This job needs more than the default cap of {DEFAULT_CALLS:,} calls.\n{cost}\n"
            f"To run it, pass budget=Budget(calls={cost.upper.calls}) or --max-calls {cost.upper.calls}."
        )
