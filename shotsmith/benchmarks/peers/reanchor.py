"""DSPy's ReAnchor, which fits a weight for each label."""

import dspy
from dspy.experimental import ReAnchor

from shotsmith.benchmarks.method import Method, Setup
from shotsmith.benchmarks.peers.running import metered, plain_metric, split
from shotsmith.errors import InputError, ModelError
from shotsmith.models.local import LocalLM
from shotsmith.oracles.compare import estimate_comparison
from shotsmith.oracles.estimate import Estimate
from shotsmith.programs.labels import closed_set

_TOKENS_A_LABEL = 24  # for its name and its probability, in JSON


def _reanchor(setup: Setup) -> dspy.Module:
    """It asks of each row twice: for the label, and for probabilities."""
    program, (train, val) = _program(setup), split(setup)
    threads = setup.access.num_threads
    optimizer = ReAnchor(plain_metric(setup), num_threads=threads, require_cache=False)  # the meter caches
    try:
        return optimizer.compile(program, trainset=(val + train[setup.k :])[: max(1, setup.calls // 2)])
    except Exception as error:  # DSPy raises a bare one, whatever the cause
        raise ModelError(
            f"ReAnchor gave up ({error}). It stops at the first reply that fails or that lacks a probability for "
            "each label, in JSON. Use a stronger model, or leave out 'reanchor'."
        ) from error


def _program(setup: Setup) -> dspy.Module:
    """It chooses no demos, so it gets a random set, and room to write a probability for each label."""
    (program, predictor), (lm, *_) = setup.simple_program("reanchor"), setup.access.models_of(setup.task.program())
    labels = sum(len(closed_set(field.annotation) or ()) for field in predictor.signature.output_fields.values())
    if not labels:
        raise InputError("ReAnchor weighs a closed set of labels, and this task has none. Leave out 'reanchor'.")
    if isinstance(lm, LocalLM):
        raise InputError(
            "ReAnchor reads no log-probabilities: the model must write a probability for each label in JSON, and one "
            f"malformed reply ends it. Nothing holds {lm.model} to that format. Use a served model, or leave it out."
        )
    for name, field in predictor.signature.output_fields.items():
        if field.json_schema_extra["desc"] == f"${{{name}}}":  # it refuses a label that has only DSPy's placeholder
            predictor.signature = predictor.signature.with_updated_fields(name, desc=predictor.signature.instructions)
    predictor.demos = split(setup)[0][: setup.k]
    if limit := lm.kwargs.get("max_tokens"):
        predictor.update_config(max_tokens=limit + _TOKENS_A_LABEL * (labels + 1))
    return program


def _estimate(setup: Setup) -> Estimate:
    calls = min(setup.calls, 2 * len(setup.rows))
    check = estimate_comparison({"": _program(setup)}, setup.rows[-1:], setup.task.metric, setup.access)
    return check.times(calls, 2 * calls)  # half of its prompts also hold a schema


REANCHOR = Method(metered(_reanchor), _estimate, plans_calls=True, tied_to_model=True, dearest=_program)
