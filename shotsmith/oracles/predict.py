"""A program's answers to rows that have no labels, through the same cache, caps and retries as a check."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import dspy

from shotsmith.data.readers.rationales import REASONING
from shotsmith.data.rows import Row
from shotsmith.errors import InputError, ModelError, ShotsmithError
from shotsmith.models.encoder import storing_queries
from shotsmith.oracles.answers import Answer
from shotsmith.oracles.checks import Check, Outcome
from shotsmith.oracles.compare import cost_on_rows
from shotsmith.oracles.estimate import Estimate
from shotsmith.oracles.evaluator import Access, Evaluator
from shotsmith.oracles.requests.batches.sender import MOST_LINES
from shotsmith.oracles.spending import Spending
from shotsmith.programs.confidence import confidence_of
from shotsmith.programs.content import json_form
from shotsmith.programs.structure import field_types

NO_INPUT, NOT_TRIED = "no input", "not tried"
_WAVE = 10_000  # rows whose replies are in memory at once
_SPARE_FAILURES, _FAILING_SHARE = 5, 0.01


class Predicted(NamedTuple):
    values: dict[str, Any]
    """The program's outputs as JSON data, with any reasoning last."""
    confidence: float | None = None
    unanswered: str | None = None

    @classmethod
    def of(cls, outcome: Outcome, types: dict[str, Any]) -> Self:
        if outcome.unanswerable:
            return cls({}, None, outcome.unanswerable)
        values, made = Answer.of(outcome).values, outcome.prediction
        if isinstance(made, dspy.Example) and (reasoning := made.get(REASONING)):
            values.setdefault(REASONING, str(reasoning))
        plain = {name: value if type(value) is str else json_form(value) for name, value in values.items()}
        return cls(plain, confidence_of(outcome.prediction, types))


class Predictions:
    """One for each of `inputs`, in order. What `run` had found stays here if it is stopped."""

    def __init__(self, program: dspy.Module, inputs: Sequence[dict[str, Any]], names: Sequence[str]) -> None:
        self.spending = Spending()
        self.failures: list[ShotsmithError] = []
        self._program = program
        self._rows: dict[str, Row] = {}
        self._found: dict[str | None, Predicted] = {None: Predicted({}, None, NO_INPUT)}
        self._keys = [repr(each) if any(value != "" for value in each.values()) else None for each in inputs]
        if not any(self._keys):
            raise InputError("Every row's input is empty. Check the file and its columns.")
        for key, given, name in zip(self._keys, inputs, names, strict=True):
            if key and key not in self._rows:
                # No demo has such a key, so one that asks the same question stays in the prompt, as when deployed.
                self._rows[key] = Row(dspy.Example(given).with_inputs(*given), given, name, key, len(self._rows))

    def __iter__(self) -> Iterator[Predicted]:
        untried = Predicted({}, None, NOT_TRIED)
        return (self._found.get(key, untried) for key in self._keys)

    @property
    def unanswered(self) -> Counter[str]:
        return Counter(each.unanswered for each in self if each.unanswered)

    def estimate(self, access: Access) -> Estimate:
        return cost_on_rows({"": self._program}, list(self._rows.values()), _unscored, access)

    def run(self, access: Access) -> None:
        rows, types = list(self._rows.values()), field_types(self._program)

        def goes_on_after(failure: ShotsmithError) -> bool:
            """A row that the server cannot take must not hold up the rest. Many such mean that the server is down."""
            self.failures.append(failure)
            allowed = _SPARE_FAILURES + _FAILING_SHARE * evaluator.checks
            return isinstance(failure, ModelError) and len(self.failures) <= allowed

        with (
            storing_queries(access.cache_dir),
            Evaluator.open(_unscored, access, "Predicting", len(rows), goes_on_after) as evaluator,
        ):
            variant = evaluator.admit(self._program)
            width = MOST_LINES if access.batch else _WAVE
            for start in range(0, len(rows), width):

                def record(index: int, outcome: Outcome, start: int = start) -> None:
                    self._found[rows[start + index].key] = Predicted.of(outcome, types)

                evaluator.run([Check(variant, row) for row in rows[start : start + width]], record)
        self.spending.account_for(evaluator)


def _unscored(example: dspy.Example, prediction: Any) -> float:
    return 0.0
