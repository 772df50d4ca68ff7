"""DSPy's own optimizers, set up for a number of calls and counted at our meter."""

import contextlib
import io
import logging
import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import dspy

from shotsmith.errors import InputError
from shotsmith.oracles.evaluator import Access, Evaluator
from shotsmith.oracles.progress import logging_only
from shotsmith.oracles.spending import Spending
from shotsmith.programs.content import demo_tokens

# Rows that hold their answers need no traces, and one is the fewest that random search allows.
_BOOTSTRAPPED = 1
_CALLS_TO_BOOTSTRAP = 2
_INSTRUCTIONS = 3  # the program's own, and two proposals
_MINIBATCH = 35
_FULL_EVALUATION_EVERY = 5
_DISTINCT_SHARE = 0.7  # MIPROv2 often repeats a trial's requests, and repeats are free

Peer = Callable[..., dspy.Module]


def split(
    rows: list[dspy.Example], *, k: int, calls: int, seed: int, max_demo_tokens: int | None
) -> tuple[list[dspy.Example], list[dspy.Example]]:
    """A peer's training and validation rows."""
    rows = random.Random(seed).sample(rows, len(rows))
    # More candidates or more rows for each: in a replay of recorded answers, the best split grew with the root.
    size = max(1, min(round(1.7 * math.sqrt(calls)), len(rows) * 2 // 3))
    # The peers know nothing of lengths, so they get only demos of which any k fit.
    train = [row for row in rows[size:] if not max_demo_tokens or demo_tokens(dict(row)) * k <= max_demo_tokens]
    if len(train) < k:
        raise InputError(
            f"DSPy's optimizers would have {len(train)} rows to make {k} demos from, beside {size} to check them on. "
            f"Lower --k, or raise --train-size{' or --max-demo-tokens' if max_demo_tokens else ''}."
        )
    return train, rows[:size]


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
        _silenced(),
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


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """The peers print every score and draw a bar for every candidate."""
    sink = io.StringIO()
    with logging_only(logging.CRITICAL, "dspy"), contextlib.redirect_stdout(sink), contextlib.redirect_stderr(sink):
        yield
