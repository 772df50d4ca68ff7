"""What DSPy's optimizers share in a benchmark: their rows, their metric, and running under the meter."""

import contextlib
import io
import logging
import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import dspy

from shotsmith.benchmarks.method import Selection, Setup
from shotsmith.errors import InputError
from shotsmith.oracles.evaluator import Evaluator
from shotsmith.oracles.metric import Metric, as_score
from shotsmith.oracles.progress import logging_only
from shotsmith.oracles.spending import Spending
from shotsmith.programs.content import demo_tokens

NO_LIMIT = 10**9


def split(setup: Setup, validation: int | None = None) -> tuple[list[dspy.Example], list[dspy.Example]]:
    """Training and validation rows."""
    rows = random.Random(setup.seed).sample(setup.rows, len(setup.rows))
    # More candidates or more rows for each: in a replay of recorded answers, the best split grew with the root.
    wanted = round(1.7 * math.sqrt(setup.calls)) if validation is None else validation
    size = max(1, min(wanted, len(rows) * 2 // 3))
    return demo_rows(setup, rows[size:]), rows[:size]


def demo_rows(setup: Setup, rows: list[dspy.Example]) -> list[dspy.Example]:
    """The peers know nothing of lengths, so they get only demos of which any k fit."""
    k, bound = setup.k, setup.max_demo_tokens
    rows = [row for row in rows if not bound or demo_tokens(dict(row)) * k <= bound]
    if len(rows) < k:
        raise InputError(
            f"DSPy's optimizers would have {len(rows)} rows to make {k} demos from. "
            f"Lower --k, or raise --train-size{' or --max-demo-tokens' if bound else ''}."
        )
    return rows


def plain_metric(setup: Setup) -> Callable[..., float]:
    """The task's metric as they call it: sync, with a trace, and giving a number."""
    metric = Metric(setup.task.metric)

    def score(example: dspy.Example, prediction: Any, trace: list[Any] | None = None) -> float:
        return as_score(metric(example, prediction, trace)) or 0.0

    return score


def metered(peer: Callable[[Setup], dspy.Module]) -> Callable[[Setup], Selection]:
    def select(setup: Setup) -> Selection:
        compiled, spending = None, Spending()
        with (
            dspy.context(lm=setup.access.lm, disable_history=True),
            Evaluator.open(setup.task.metric, setup.access, peer.__name__.lstrip("_")) as evaluator,
            silenced(),
        ):
            compiled = peer(setup)
        spending.account_for(evaluator)
        return Selection(None if evaluator.exhausted else compiled, spending)

    return select


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """The peers print every score and draw a bar for every candidate."""
    sink = io.StringIO()
    with logging_only(logging.CRITICAL, "dspy"), contextlib.redirect_stdout(sink), contextlib.redirect_stderr(sink):
        yield
