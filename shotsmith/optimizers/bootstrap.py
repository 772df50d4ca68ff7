"""Exemplars: rows as they stand, or the traces of a teacher's correct runs on them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import dspy

from shotsmith.data.answer_types import answer_type
from shotsmith.data.rows import Row
from shotsmith.optimizers.problem import Problem
from shotsmith.optimizers.scorer import Scorer
from shotsmith.oracles.checks import Outcome
from shotsmith.programs.content import content_key, demo_tokens
from shotsmith.programs.demos import restored
from shotsmith.programs.labels import allows_none
from shotsmith.programs.structure import answer_fields

ATTEMPTS_PER_TRACE = 3
"""Bootstrapping gives up after trying this many rows for each one wanted."""
ATTEMPTS_PER_DEMO = 9
"""While there are too few traces for even one set, it goes on to this many for each demo of a set."""
_LEAST_BATCH = 24


@dataclass
class Exemplar:
    """One demo for each predictor, all from the same row."""

    demos: dict[str, dict[str, Any]]
    row: Row | None = None
    complete: bool = True
    """False while some predictor's demo lacks a field."""

    @classmethod
    def of(cls, row: Row, signatures: dict[str, type[dspy.Signature]]) -> "Exemplar":
        demos, complete = {}, True
        for name, signature in signatures.items():
            demo = _demo(_showable(row.example, signature), signature)
            needed = [key for key, field in signature.fields.items() if field.is_required() and key not in row.inputs]
            complete &= all(key in demo for key in needed)
            if demo.keys() & signature.input_fields and demo.keys() & signature.output_fields:
                demos[name] = demo
        return cls(demos, row, complete and len(demos) == len(signatures))

    @cached_property
    def tokens(self) -> int:
        """The size of its largest demo: `max_demo_tokens` bounds each prompt, not their sum."""
        return max(map(demo_tokens, self.demos.values()), default=0)

    @property
    def values(self) -> Any:
        return self.row.example if self.row else {k: v for demo in self.demos.values() for k, v in demo.items()}


class Teacher:
    """Completes exemplars from correct runs. It tries each row once."""

    def __init__(self, problem: Problem, evaluate: Scorer) -> None:
        self._problem, self._evaluate = problem, evaluate
        self._tried: set[str] = set()
        self._succeeded = 0

    @property
    def attempts(self) -> int:
        return len(self._tried)

    def complete(self, exemplars: Sequence[Exemplar]) -> None:
        waiting = list({row.key: (each, row) for each, row in self._untried(exemplars)}.values())
        self._evaluate.trace([row for _, row in waiting], lambda index, run: self._learn(*waiting[index], run))

    def gather(self, exemplars: Sequence[Exemplar], wanted: int, attempts: float) -> None:
        """Complete exemplars, from the first on, until `wanted` are complete or `attempts` have been made in all."""
        pending = [each for each, _ in self._untried(exemplars)][: max(0, int(attempts) - self.attempts)]
        while pending and (lacking := wanted - sum(each.complete for each in exemplars)) > 0:
            size = math.ceil(lacking * (self.attempts + 1) / (self._succeeded + 1))
            if self._evaluate.by_batch:  # one wait, with rows to spare
                self.complete(pending[: max(2 * size, _LEAST_BATCH)])
                return
            self.complete(pending[:size])
            pending = pending[size:]

    def _untried(self, exemplars: Sequence[Exemplar]) -> list[tuple[Exemplar, Row]]:
        return [(e, e.row) for e in exemplars if e.row and not e.complete and e.row.key not in self._tried]

    def _learn(self, exemplar: Exemplar, row: Row, outcome: Outcome) -> None:
        problem = self._problem
        self._tried.add(row.key)
        if outcome.score_or_nan >= problem.threshold:
            calls: dict[str, list[dict[str, Any]]] = defaultdict(list)
            for taught_by, (_, inputs, outputs) in outcome.steps:
                calls[problem.teacher_names.get(taught_by, taught_by)].append({**inputs, **outputs})
            for name, signature in problem.signatures.items():
                if calls[name] and not exemplar.demos.get(name, {}).keys() >= signature.fields.keys():
                    *earlier, last = _sound(calls[name], signature, outcome.prediction)
                    # Rows take turns, so that the exemplars show every step. Most show an agent using a tool.
                    turns = [*earlier, *earlier, last]
                    exemplar.demos[name] = _demo(turns[self._succeeded % len(turns)], signature)
            exemplar.complete = True
            vars(exemplar).pop("tokens", None)
            self._succeeded += 1
        problem.details["bootstrapped"] = {"right": self._succeeded, "of": self.attempts}


def _demo(values: Any, signature: type[dspy.Signature]) -> dict[str, Any]:
    """The signature's fields among these values. None is kept only as an answer that the signature allows."""
    optional = {name for name, field in signature.output_fields.items() if allows_none(field.annotation)}
    present = (name for name in signature.fields if name in values and (name in optional or values[name] is not None))
    return restored({name: values[name] for name in present}, signature)


def _showable(example: dspy.Example, signature: type[dspy.Signature]) -> dict[str, Any]:
    """A row's values, less any output that this predictor could not have given."""
    values = dict(example.items())
    for name in values.keys() & answer_fields(signature):
        kind = answer_type(signature.fields[name].annotation)
        values[name] = kind.shown(values[name])
        if not kind.fits(values[name]):
            del values[name]
    return values


def _sound(calls: list[dict[str, Any]], signature: type[dspy.Signature], prediction: Any) -> list[dict[str, Any]]:
    """One predictor's calls in a correct run, less the drafts: those asked again, or whose answer was replaced."""
    final = prediction if isinstance(prediction, dspy.Example) else {}
    answers = [name for name in answer_fields(signature) if name in final]
    last_asked = {content_key(call, signature.input_fields): call for call in calls}.values()
    return [call for call in last_asked if content_key(call, answers) == content_key(final, answers)] or calls[-1:]
