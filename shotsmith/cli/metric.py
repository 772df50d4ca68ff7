"""The metric of a task from a file, for a user who gave none."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import dspy

from shotsmith.benchmarks.scoring import gsm8k
from shotsmith.programs.answers import whole_number
from shotsmith.programs.content import as_text, normalised
from shotsmith.programs.vote import ballot

OutputScore = Callable[[dspy.Example, str, Any], float]
"""Of a row, an output's name and the answer given."""


@dataclass(frozen=True)
class FileMetric:
    """The mean F1 of the lists, or 1 if there are none, provided that every other output is right."""

    outputs: dict[str, OutputScore]

    def __call__(self, example: dspy.Example, prediction: dspy.Prediction, trace: Any = None) -> float:
        scores = {name: score(example, name, prediction[name]) for name, score in self.outputs.items()}
        graded = [scores.pop(name) for name, score in self.outputs.items() if score is f1]
        total = all(scores.values()) * (sum(graded) / len(graded) if graded else 1)
        # A traced run may become a demo, and a demo must be wholly right.
        return total if trace is None else total == 1


def same_label(example: dspy.Example, name: str, given: Any) -> bool:
    return normalised(example[name]) == normalised(given)


def same_answer(example: dspy.Example, name: str, given: Any) -> bool:
    """As votes are compared, so 1,000 is 1000.0 and -5 is not 5."""
    return ballot({name: example[name]}) == ballot({name: given})


def same_final_answer(example: dspy.Example, name: str, given: Any) -> bool:
    """After `####` a number stands without its unit, so "18 eggs" is 18, as in the benchmark."""
    if not whole_number(answer := as_text(example[name])):
        return same_answer(example, name, given)
    question = " ".join(map(as_text, example.inputs().values()))
    return gsm8k(dspy.Example(question=question, answer=answer), dspy.Prediction(answer=given))


def f1(example: dspy.Example, name: str, given: Any) -> float:
    wanted, found = _items(example[name]), _items(given)
    return 2 * len(wanted & found) / (len(wanted) + len(found)) if wanted or found else 1.0


def _items(value: Any) -> set[Hashable]:
    if isinstance(value, Mapping):
        return {(group, item) for group, items in value.items() for item in _items(items)}
    if not isinstance(value, list | tuple | set | frozenset):
        value = [] if value is None else [value]
    return set(map(ballot, value))
