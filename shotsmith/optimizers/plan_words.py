"""A plan in plain words."""

from shotsmith.programs.demos import Demo
from shotsmith.programs.plan import Plan

NO_MODEL = "a light classifier of the input, with no model"
HEADS = {
    "none": "",
    "calibrated": ", with a head that calibrates the model's answer",
    "stacked": ", with a head that weighs the model's answer and a light classifier of the input",
}


def demos_in_words(plan: Plan) -> str:
    static = f"{plan.size} static demo{'s' * (plan.size > 1)}" if plan.size else "no demos"
    for spec in plan.retrieval.values():
        retrieved = f"{spec.k} demos retrieved from {len(spec.pool):,} rows"
        return f"{static}, then {retrieved}" if spec.after_static else retrieved
    return static


def rewritten(plan: Plan, original: Plan) -> dict[str, str]:
    """The instructions that are new, by predictor. Votes rename the predictors, so only the texts are compared."""
    return {name: text for name, text in plan.instructions.items() if text not in original.instructions.values()}


def in_words(plan: Plan, original: Plan) -> str:
    """`original` is the plan of the user's own program."""
    words = "rewritten instructions and " * bool(rewritten(plan, original)) + demos_in_words(plan)
    for head in list(plan.heads.values())[:1]:
        words = NO_MODEL if head.evidence == "input" else words + HEADS["stacked" if head.classifier else "calibrated"]
    return words + (f", by a majority of {plan.votes.n} samples" if plan.votes else "")


def static_demos(plan: Plan) -> dict[str, list[Demo]]:
    """Those that are in every prompt, by predictor. Retrieved ones may take their place, or a head the model's."""
    unused = {name for name, spec in plan.retrieval.items() if not spec.after_static}
    unused |= {name for name, head in plan.heads.items() if head.evidence == "input"}
    return {name: demos for name, demos in plan.demos.items() if demos and name not in unused}
