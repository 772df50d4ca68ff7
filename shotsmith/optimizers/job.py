"""One compile's inputs, checked and split. Nothing here calls a model."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import dspy
import numpy as np

from shotsmith.errors import InputError
from shotsmith.optimizers.rows import distinct, read_rows
from shotsmith.oracles.checks import Row
from shotsmith.oracles.estimate import rehearse
from shotsmith.oracles.oracle import Access
from shotsmith.programs.content import normalised
from shotsmith.programs.labels import closed_set, label_text
from shotsmith.programs.retrieval import set_retriever
from shotsmith.programs.structure import answer_fields, clone

_MOST_LABELS = 500


@dataclass
class Job:
    student: dspy.Module
    """A copy of the user's program."""
    signatures: dict[str, type[dspy.Signature]]
    """Those of the predictors that get demos, by name."""
    teacher: dspy.Module | None = None
    pool: list[Row] = field(default_factory=list)
    items: list[Row] = field(default_factory=list)
    """The validation rows, which share no question with the pool."""
    valset_given: bool = False
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, student: dspy.Module, predictors: Sequence[str] | None, teacher: dspy.Module | None = None) -> "Job":
        student = clone(student)
        named = dict(student.named_predictors())
        wanted = list(named) if predictors is None else [predictors] if isinstance(predictors, str) else predictors
        # A module's name stands for the predictors inside it, as "classify" does for "classify.predict".
        matches = {name: [n for n in named if n == name or n.startswith(f"{name}.")] for name in wanted}
        if not matches or not all(matches.values()):
            raise InputError(
                f"predictors={list(wanted)} names no predictor or an unknown one. Choose from {list(named)}."
            )
        names = [name for name in named if any(name in found for found in matches.values())]
        for name in names:
            set_retriever(named[name], None)
        if teacher is not None and not (
            isinstance(teacher, dspy.Module) and set(names) <= dict(teacher.named_predictors()).keys()
        ):
            raise InputError(f"The teacher must be a DSPy module with the student's predictors, {names}.")
        return cls(student, {name: named[name].signature for name in names}, teacher)

    def read(self, data: Any, title: str, metric: Callable[..., Any], access: Access) -> list[Row]:
        rows = distinct(read_rows(data, title, self.student, self.notes), self.notes)
        check_metric_can_read(rows, self.student, metric, access)
        return rows

    def split(self, train: list[Row], validation: list[Row] | None, *, k: int, most_items: int, seed: int) -> None:
        """Set the pool and the items, both shuffled. Without a valset, the pool keeps a third of the rows or more."""
        rng = np.random.default_rng(seed)
        if validation is not None:
            held_out = {row.key for row in validation}
            rest = [row for row in train if row.key not in held_out]
            if len(rest) < len(train):
                self.notes.append(f"{len(train) - len(rest):,} rows are in both the trainset and the valset.")
                if len(rest) < k:  # valset=trainset is common, and is as good as no valset
                    rest, validation = rest + validation, None
            train = rest
        self.pool = [train[index] for index in rng.permutation(len(train))]
        self.valset_given = bool(validation)
        if validation is None:
            count = min(most_items, len(train) - max(k, len(train) // 3, min(2 * k, len(train) // 2)))
            count = max(count, min(1, most_items))
            self.items, self.pool = self.pool[:count], self.pool[count:]
        else:
            self.items = [validation[index] for index in rng.permutation(len(validation))[:most_items]]
        if len(self.pool) < k:
            raise InputError(
                f"k={k} is larger than the pool: {len(self.pool)} distinct rows are left to be demos, beside "
                f"{len(self.items)} to check them on. Lower k, or add rows."
            )

    @cached_property
    def label_field(self) -> str | None:
        """The output whose values form a closed set, by its type or because they repeat."""
        rows = self.pool + self.items
        for predictor in reversed(self.student.predictors()):
            for name in answer_fields(predictor.signature):
                annotation = predictor.signature.fields[name].annotation
                if all(name in row.example for row in rows[:50]) and (closed_set(annotation) or annotation is str):
                    counts = Counter(normalised(row.example.get(name)) for row in rows[:5000])
                    repeat = len(counts) <= min(_MOST_LABELS, counts.total() * 0.6)
                    words = not all(text.lstrip("-").replace(",", "").replace(".", "").isdigit() for text in counts)
                    if closed_set(annotation) or (repeat and (words or len(counts) <= 10)):
                        return name
        return None

    @cached_property
    def labels(self) -> dict[str, str]:
        """Each label as the user spells it, by its normalised text. A label's id is its place here."""
        name = self.label_field
        values = (row.example.get(name) for row in self.pool + self.items) if name else ()
        spellings = dict.fromkeys(label_text(value) for value in values if value is not None)
        return dict(sorted((normalised(text), text) for text in spellings))

    @cached_property
    def _label_ids(self) -> dict[str, int]:
        return {text: index for index, text in enumerate(self.labels)}

    def label_id(self, values: Any) -> int:
        """The id of the label in a row, a demo or a prediction, or -1."""
        if self.label_field is None or not isinstance(values, dspy.Example | dict):
            return -1
        return self._label_ids.get(normalised(label_text(values.get(self.label_field))), -1)


def check_metric_can_read(rows: list[Row], program: dspy.Module, metric: Callable[..., Any], access: Access) -> None:
    """A row with none of the outputs may suit a judge, or may lack its answer. A rehearsal tells which."""
    outputs = list(dict.fromkeys(name for p in program.predictors() for name in answer_fields(p.signature)))
    doubtful = {tuple(row.example): row for row in reversed(rows) if not any(name in row.example for name in outputs)}
    for fields, row in list(doubtful.items())[:10]:
        _, error = rehearse(program, row, metric, access)
        if isinstance(error, AttributeError | KeyError) and any(
            repr(name) in str(error) for name in (*outputs, *fields)
        ):
            raise InputError(
                f"{row.name} has the fields {list(fields)}, the program's outputs are {outputs}, and the metric fails "
                f"on them: {error}. Add or rename the field, so that they match."
            )
