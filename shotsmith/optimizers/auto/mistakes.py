"""Finding a plan's mistakes on training rows, and describing them to a proposer."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from shotsmith.data.rows import Row
from shotsmith.optimizers.scorer import Scorer
from shotsmith.oracles.checks import Outcome
from shotsmith.oracles.metric import Metric
from shotsmith.oracles.requests.scope import RequestLog
from shotsmith.oracles.trace import Observer, own_copy
from shotsmith.oracles.unanswerable import outcome_of
from shotsmith.programs.content import as_text
from shotsmith.programs.plan import Plan

LONGEST_VALUE = 2000  # characters
SCORED = "This scored"


class Run(NamedTuple):
    row: Row
    outcome: Outcome


class Mistakes:
    """Searches `rows`, which must not be those that judge the new texts."""

    def __init__(self, rows: Sequence[Row], evaluate: Scorer) -> None:
        self._evaluate, self._unseen = evaluate, list(rows)
        self._found: list[Row] = []
        self._runs: dict[Plan, dict[str, Run]] = {}

    def of(self, plan: Plan, wanted: int, checks: int) -> list[Run]:
        """The worst runs first. Rows that earlier plans got wrong are tried before new ones."""
        runs = self._runs.setdefault(plan, {})
        again = [row for row in self._found if row.key not in runs]
        while (lacking := wanted - len(_imperfect(runs.values()))) > 0 and checks > 0 and (again or self._unseen):
            source = again or self._unseen
            rows = [source.pop(0) for _ in range(min(max(lacking, len(runs) // 2), checks, len(source)))]
            outcomes = self._evaluate.traced(plan, rows)
            runs |= {row.key: Run(row, outcome) for row, outcome in zip(rows, outcomes, strict=True)}
            checks -= len(rows)
        found = _imperfect(runs.values())
        self._found = list({row.key: row for row in [*self._found, *(run.row for run in found)]}.values())
        return found


def _imperfect(runs: Iterable[Run]) -> list[Run]:
    """A metric states no full score, so that is taken to be 1, or the best seen on any other scale."""
    ranked = sorted(runs, key=lambda run: (not run.outcome.unanswerable, run.outcome.score))
    scores = [run.outcome.score for run in ranked]
    full = 1 if all(0 <= score <= 1 for score in scores) else max(scores) + (min(scores) == max(scores))
    return [run for run in ranked if run.outcome.unanswerable or run.outcome.score < full]


def described(run: Run, name: str, outputs: Sequence[str], metric: Callable[..., Any]) -> dict[str, Any] | None:
    """One predictor's part in a run, as GEPA shows it. None if the run did not call that predictor."""
    row, outcome = run
    expected = "; ".join(f"{field}: {_clipped(row.example[field])}" for field in outputs if field in row.example)
    expected = f" The task's right answer is {expected}" if expected else ""
    if outcome.unanswerable:
        feedback = f"There was no usable answer ({outcome.unanswerable}).{expected}"
        return {"Inputs": _shown(row.inputs), "Generated Outputs": "(none)", "Feedback": feedback}
    steps = [step for predictor, step in outcome.steps if predictor == name]
    if not steps:
        return None
    try:
        trace = [step for _, step in outcome.steps]
        said = Metric(metric).feedback(own_copy(row).example, outcome.prediction, trace, name, steps[-1:])
    except Exception as error:
        outcome_of(error, "metric", row, RequestLog(), Observer(False))  # raises, unless a judge gave no answer
        said = None
    _, inputs, given = steps[-1]
    feedback = "\n".join([f"{SCORED} {outcome.score:g}.{expected}", *([_clipped(said)] if said else [])])
    return {"Inputs": _shown(inputs), "Generated Outputs": _shown(given), "Feedback": feedback}


def _shown(values: Mapping[str, Any]) -> dict[str, str]:
    return {name: _clipped(value) for name, value in values.items() if name not in ("logprobs", "probabilities")}


def _clipped(value: Any) -> str:
    text, half = as_text(value), LONGEST_VALUE // 2
    return text if len(text) <= LONGEST_VALUE else f"{text[:half]} [...] {text[-half:]}"
