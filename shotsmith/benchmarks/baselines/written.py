"""The baselines whose prompt is written beforehand."""

import dspy

from shotsmith.benchmarks.method import Setup
from shotsmith.errors import InputError
from shotsmith.programs.exemplars import ExemplarSet
from shotsmith.programs.plan import Plan

_RATIONALE_TOKENS = 256
_PLAN_AND_SOLVE = (
    "First work out what the problem gives and what it asks, with each quantity's value, and make a plan. "
    "Then follow the plan a step at a time, checking each calculation, and give the answer."
)


def zero_shot(setup: Setup) -> dspy.Module:
    program = setup.task.program()
    return Plan.of(program).without_demos().apply(program)


def manual(setup: Setup) -> dspy.Module:
    if not setup.manual:
        raise InputError("The method 'manual' needs its demos. Give them in a file, with --manual-demos.")
    program, predictor = setup.simple_program("manual")
    fields = list(predictor.signature.fields)
    for number, demo in enumerate(setup.manual, 1):
        if lacking := [name for name in fields if demo.get(name) in (None, "")]:
            raise InputError(
                f"Manual demo {number} has no {' and no '.join(lacking)}. "
                f"For {setup.task.name}, fill the columns {', '.join(fields)}."
            )
    return ExemplarSet(demos={"self": [{name: demo[name] for name in fields} for demo in setup.manual]}).apply(program)


def plan_and_solve(setup: Setup) -> dspy.Module:
    _, predictor = setup.simple_program("plan-and-solve")
    signature = predictor.signature.with_instructions(f"{predictor.signature.instructions} {_PLAN_AND_SOLVE}")
    if "reasoning" in signature.output_fields:
        return dspy.Predict(signature)
    # A label task's limit leaves no room for the plan. A reasoning model has no limit, and needs none.
    limit = setup.access.lm and setup.access.lm.kwargs.get("max_tokens")
    room = {"max_tokens": max(limit, _RATIONALE_TOKENS)} if limit else {}
    return dspy.ChainOfThought(signature, rationale_field_type=str, **room)
