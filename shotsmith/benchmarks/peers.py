"""DSPy's own optimizers, set up for a number of calls and counted at our meter."""

import contextlib
import io
import logging
import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import dspy
from dspy.experimental import ReAnchor

from shotsmith.errors import InputError, ModelError
from shotsmith.models.encoder import DEFAULT_ENCODER, encode_cached
from shotsmith.models.local import LocalLM
from shotsmith.oracles.evaluator import Access, Evaluator
from shotsmith.oracles.progress import logging_only
from shotsmith.oracles.spending import Spending
from shotsmith.programs.content import demo_tokens
from shotsmith.programs.labels import closed_set
from shotsmith.programs.structure import with_demos

# Rows that hold their answers need no traces, and one is the fewest that random search allows.
_BOOTSTRAPPED = 1
_CALLS_TO_BOOTSTRAP = 2
_INSTRUCTIONS = 3  # the program's own, and two proposals
_MINIBATCH = 35
_FULL_EVALUATION_EVERY = 5
_DISTINCT_SHARE = 0.7  # MIPROv2 often repeats a trial's requests, and repeats are free
_KNN_BOOTSTRAPPED = 4  # DSPy's default
_TOKENS_A_LABEL = 24  # for its name and its probability, in JSON

Peer = Callable[..., dspy.Module]


def split(
    rows: list[dspy.Example], *, k: int, calls: int, seed: int, max_demo_tokens: int | None
) -> tuple[list[dspy.Example], list[dspy.Example]]:
    """A peer's training and validation rows."""
    rows = random.Random(seed).sample(rows, len(rows))
    # More candidates or more rows for each: in a replay of recorded answers, the best split grew with the root.
    size = max(1, min(round(1.7 * math.sqrt(calls)), len(rows) * 2 // 3))
    return demo_rows(rows[size:], k, max_demo_tokens), rows[:size]


def demo_rows(rows: list[dspy.Example], k: int, max_demo_tokens: int | None) -> list[dspy.Example]:
    """The peers know nothing of lengths, so they get only demos of which any k fit."""
    rows = [row for row in rows if not max_demo_tokens or demo_tokens(dict(row)) * k <= max_demo_tokens]
    if len(rows) < k:
        raise InputError(
            f"DSPy's optimizers would have {len(rows)} rows to make {k} demos from. "
            f"Lower --k, or raise --train-size{' or --max-demo-tokens' if max_demo_tokens else ''}."
        )
    return rows


def run_peer(
    peer: Peer,
    program: dspy.Module,
    train: list[dspy.Example],
    val: list[dspy.Example],
    metric: Any,
    access: Access,
    *,
    k: int,
    calls: int,
    seed: int,
) -> tuple[dspy.Module | None, Spending]:
    """The peer's result, or None if the budget cut it short, and what it spent."""
    shared = {"metric": metric, "max_bootstrapped_demos": _BOOTSTRAPPED, "max_labeled_demos": k}
    shared |= {"num_threads": access.num_threads, "max_errors": 10**9}
    compiled, spending = None, Spending()
    with (
        dspy.context(lm=access.lm, disable_history=True),
        Evaluator.open(metric, access, peer.__name__) as evaluator,
        silenced(),
    ):
        compiled = peer(program, train, val, calls, seed, shared)
    spending.account_for(evaluator)
    return None if evaluator.exhausted else compiled, spending


def random_search(program: dspy.Module, train: list[Any], val: list[Any], calls: int, seed: int, shared: Any) -> Any:
    programs = calls // (len(val) + _CALLS_TO_BOOTSTRAP)
    # It adds three programs of its own to the candidates asked for.
    optimizer = dspy.BootstrapFewShotWithRandomSearch(num_candidate_programs=max(0, programs - 3), **shared)
    return optimizer.compile(program, trainset=train, valset=val)


def mipro(program: dspy.Module, train: list[Any], val: list[Any], calls: int, seed: int, shared: Any) -> Any:
    minibatch = len(val) > 2 * _MINIBATCH
    each = _MINIBATCH + len(val) / _FULL_EVALUATION_EVERY if minibatch else len(val)
    trials = max(1, int((calls - 2 * len(val)) / (each * _DISTINCT_SHARE)))
    writer = dspy.settings.lm.copy(max_tokens=max(96, dspy.settings.lm.kwargs.get("max_tokens") or 0))
    if dspy.settings.lm.supports_reasoning:
        writer = dspy.settings.lm
    optimizer = dspy.MIPROv2(
        auto=None, num_candidates=max(4, trials * 2 // 3), prompt_model=writer, seed=seed, **shared
    )
    optimizer.num_instruct_candidates = _INSTRUCTIONS
    return optimizer.compile(
        program,
        trainset=train,
        valset=val,
        num_trials=trials,
        minibatch=minibatch,
        minibatch_size=_MINIBATCH,
        minibatch_full_eval_steps=_FULL_EVALUATION_EVERY,
        program_aware_proposer=False,
        data_aware_proposer=False,
    )


def knn_fewshot(program: dspy.Module, rows: list[dspy.Example], metric: Any, access: Access, k: int) -> dspy.Module:
    """It bootstraps each query's neighbours as it answers. With no metric, wrong replies would become demos."""
    # DSPy's own cache of vectors cannot tell one encoder from another.
    embedder = dspy.Embedder(lambda texts: encode_cached(texts, DEFAULT_ENCODER, access.cache_dir), caching=False)
    demos = {"max_bootstrapped_demos": min(k, _KNN_BOOTSTRAPPED), "max_labeled_demos": k}
    return dspy.KNNFewShot(k, rows, embedder, metric=metric, max_errors=10**9, **demos).compile(program)


def reanchor(program: dspy.Module, train: list[Any], val: list[Any], calls: int, seed: int, shared: Any) -> Any:
    """It chooses no demos, so it gets a random set. It asks of each row twice: for the label, and for probabilities."""
    k = shared["max_labeled_demos"]
    program = ready_for_reanchor(program, train[:k], dspy.settings.lm)
    optimizer = ReAnchor(shared["metric"], num_threads=shared["num_threads"], require_cache=False)  # the meter caches
    try:
        return optimizer.compile(program, trainset=(val + train[k:])[: max(1, calls // 2)])
    except Exception as error:  # DSPy raises a bare one, whatever the cause
        raise ModelError(
            f"ReAnchor gave up ({error}). It stops at the first reply that fails or that lacks a probability for "
            "each label, in JSON. Use a stronger model, or leave out 'reanchor'."
        ) from error


def ready_for_reanchor(program: dspy.Module, demos: list[dspy.Example], lm: Any) -> dspy.Module:
    """The program with these demos, and with room to write a probability for each label. Or why it cannot run."""
    ((name, predictor),) = program.named_predictors()
    labels = sum(len(closed_set(field.annotation) or ()) for field in predictor.signature.output_fields.values())
    if not labels:
        raise InputError("ReAnchor weighs a closed set of labels, and this task has none. Leave out 'reanchor'.")
    if isinstance(lm, LocalLM):
        raise InputError(
            "ReAnchor reads no log-probabilities: the model must write a probability for each label in JSON, and one "
            f"malformed reply ends it. Nothing holds {lm.model} to that format. Use a served model, or leave it out."
        )
    program = with_demos(program, {name: demos})
    (predictor,) = program.predictors()
    for output, field in predictor.signature.output_fields.items():
        if field.json_schema_extra["desc"] == f"${{{output}}}":  # DSPy's placeholder, which ReAnchor refuses
            predictor.signature = predictor.signature.with_updated_fields(output, desc=predictor.signature.instructions)
    if limit := lm.kwargs.get("max_tokens"):
        predictor.update_config(max_tokens=limit + _TOKENS_A_LABEL * (labels + 1))
    return program


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """The peers print every score and draw a bar for every candidate."""
    sink = io.StringIO()
    with logging_only(logging.CRITICAL, "dspy"), contextlib.redirect_stdout(sink), contextlib.redirect_stderr(sink):
        yield
