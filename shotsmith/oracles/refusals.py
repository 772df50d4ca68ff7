"""Jobs that are refused before any call: one too large to run with no cap, or whose metric cannot read its rows."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import dspy

from shotsmith.data.rows import Row
from shotsmith.errors import InputError
from shotsmith.oracles.estimate import Estimate, error_of_metric
from shotsmith.oracles.evaluator import Access
from shotsmith.oracles.requests.budget import DEFAULT_CALLS
from shotsmith.programs.self_consistency import SelfConsistency
from shotsmith.programs.structure import all_predictors, answers_of, modules_of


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


def check_metric_can_read(rows: list[Row], program: dspy.Module, metric: Callable[..., Any], access: Access) -> None:
    """A row with none of the outputs may suit a judge, or may lack its answer. Trying the metric tells which."""
    outputs = answers_of(program)
    doubtful = {tuple(row.example): row for row in reversed(rows) if not any(name in row.example for name in outputs)}
    for fields, row in list(doubtful.items())[:10]:
        error = error_of_metric(program, row, metric, access)
        if isinstance(error, AttributeError | KeyError) and any(
            repr(name) in str(error) for name in (*outputs, *fields)
        ):
            raise InputError(
                f"{row.name} has the fields {list(fields)}, the program's outputs are {outputs}, and the metric fails "
                f"on them: {error}. Add or rename the field, so that they match."
            )
