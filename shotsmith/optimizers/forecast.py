"""The cost of a job's checks, before it starts."""

import math
from collections.abc import Callable
from typing import Any

import dspy

from shotsmith.errors import InputError
from shotsmith.optimizers.candidates import Candidate, assemble
from shotsmith.optimizers.job import Job
from shotsmith.oracles.budget import DEFAULT_CALLS
from shotsmith.oracles.estimate import Estimate, cost_of_a_check, rehearse
from shotsmith.oracles.oracle import Access
from shotsmith.programs.content import as_text
from shotsmith.programs.self_consistency import SelfConsistency
from shotsmith.programs.structure import all_predictors, with_demos

_SAMPLES = 5
_UNSEEN_FIELD = "word " * 100


def cost_of_checks(
    job: Job, metric: Callable[..., Any], access: Access, usual_demos: int, most_demos: int, max_demo_tokens: int | None
) -> Estimate:
    """One check: as it usually is, and with the longest demos on the longest row."""

    def program(rows: list[Any]) -> dspy.Module:
        candidates = [Candidate.from_row(row, job) for row in rows]
        for candidate in candidates:
            for name, signature in job.signatures.items():
                candidate.demos[name] = dict.fromkeys(signature.fields, _UNSEEN_FIELD) | candidate.demos.get(name, {})
        return with_demos(job.student, assemble(candidates, job))

    def size(row: Any) -> int:
        return sum(len(as_text(value).encode()) for value in row.example.values())

    rows = job.items or job.pool
    # No demo is longer than the bound on all of them, and few tokens are longer than 8 bytes.
    eligible = [row for row in job.pool if size(row) <= 8 * (max_demo_tokens or math.inf)]
    longest = sorted(eligible, key=size)[-most_demos:] if most_demos else []
    typical = [
        (program(job.pool[i * usual_demos :][:usual_demos] or job.pool[:usual_demos]), row)
        for i, row in enumerate(rows[:_SAMPLES])
    ]
    largest = max(job.items + job.pool, key=size)
    each = cost_of_a_check(typical, (program(longest), largest), metric, access)
    if job.teacher is None:
        return each
    # A teacher can be the dearer model.
    taught, _ = rehearse(job.teacher, largest, metric, Access(budget=access.budget))
    return Estimate(
        each.expected,
        max(each.upper, taught.upper, key=lambda cost: cost.usd),
        each.priced and taught.priced,
        each.notes,
    )


def refuse_if_uncapped(access: Access, program: dspy.Module, checks: int, estimate: Callable[[], Estimate]) -> None:
    """With no budget, refuse at the start a job that needs more than the default cap."""
    # Rehearsing runs the user's code, so it is left out where the job is plainly small.
    votes = program.n if isinstance(program, SelfConsistency) else 1
    plainly_small = checks * len(all_predictors(program)) * votes <= DEFAULT_CALLS / 4
    if not access.is_capped and not plainly_small:
        require_a_cap(estimate())


def require_a_cap(cost: Estimate) -> None:
    if cost.calls > DEFAULT_CALLS:
        raise InputError(
            f"This job needs more than the default cap of {DEFAULT_CALLS:,} calls.\n{cost}\n"
            f"To run it, pass budget=Budget(calls={cost.upper.calls}) or --max-calls {cost.upper.calls}."
        )
