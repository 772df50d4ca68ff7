"""One compile's inputs, checked and split. Nothing here calls a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import dspy
import numpy as np

from shotsmith.data.labels import Labels
from shotsmith.data.rows import Row, distinct, read_rows
from shotsmith.errors import InputError
from shotsmith.optimizers.confirmation import rows_to_set_aside
from shotsmith.optimizers.settings import Settings
from shotsmith.oracles.checks import Outcome
from shotsmith.oracles.estimate import error_of_metric
from shotsmith.oracles.evaluator import Access
from shotsmith.programs.probabilities import label_logprobs
from shotsmith.programs.retrieval import set_retriever
from shotsmith.programs.structure import answer_fields, clone, counterparts, unlisted_predictors


@dataclass
class Job:
    student: dspy.Module
    """A copy of the user's program."""
    signatures: dict[str, type[dspy.Signature]]
    """Those of the predictors that get demos, by name."""
    settings: Settings
    teacher: dspy.Module | None = None
    pupils: dict[str, str] = field(default_factory=dict)
    """The student's name for each of the teacher's predictors."""
    pool: list[Row] = field(default_factory=list)
    items: list[Row] = field(default_factory=list)
    """The validation rows, which share no question with the pool."""
    set_aside: list[Row] = field(default_factory=list)
    """The rows that confirm the winner. No search sees them."""
    valset_given: bool = False
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, student: dspy.Module, settings: Settings, teacher: dspy.Module | None = None) -> "Job":
        settings.access.models_of(student)
        student = clone(student)
        chosen = chosen_predictors(student, settings.predictors)
        for predictor in chosen.values():
            set_retriever(predictor, None)
        job = cls(student, {name: predictor.signature for name, predictor in chosen.items()}, settings, teacher)
        if settings.predictors is None:
            job.notes += unlisted_predictors(student)
        if teacher is not None:
            settings.access.models_of(teacher)
            job._match_teacher(teacher)
        return job

    def _match_teacher(self, teacher: dspy.Module) -> None:
        theirs = dict(teacher.named_predictors())
        self.pupils = counterparts(list(theirs), self.student)
        fields = {self.pupils[name]: predictor.signature.fields.keys() for name, predictor in theirs.items()}
        for name, signature in self.signatures.items():
            if not signature.fields.keys() <= set(fields.get(name, ())):
                raise InputError(
                    f"The teacher has no predictor like the student's {name!r}, with the fields "
                    f"{list(signature.fields)}. Give a copy of the student with other demos or another model."
                )

    @property
    def has_demos(self) -> bool:
        """Whether the student came with demos where it will get ours."""
        return any(predictor.demos for name, predictor in self.student.named_predictors() if name in self.signatures)

    def passes(self, outcome: Outcome) -> bool:
        return not outcome.unanswerable and outcome.score >= self.settings.metric_threshold

    def read(self, data: Any, title: str) -> list[Row]:
        rows = distinct(read_rows(data, title, self.student, self.notes), self.student, self.notes)
        check_metric_can_read(rows, self.student, self.settings.metric, self.settings.access)
        return rows

    def split(
        self, train: list[Row], validation: list[Row] | None, *, k: int, most_items: int, checks: float = 0
    ) -> None:
        """Set the pool and the items, both shuffled. Without a valset, the pool keeps a third of the rows or more."""
        rng = np.random.default_rng(self.settings.seed)
        if validation is not None:
            held_out = {row.key for row in validation}
            rest = [row for row in train if row.key not in held_out]
            if shared := len(train) - len(rest):
                use = "They are not used as demos."
                if len(rest) < max(k, 1):  # valset=trainset is common, and is as good as no valset
                    rest, validation, use = rest + validation, None, "All the rows were split afresh."
                self.notes.append(f"{shared:,} rows are in both the trainset and the valset. {use}")
            train = rest
        self.pool = [train[index] for index in rng.permutation(len(train))]
        self.valset_given = bool(validation)
        validation = validation and [validation[index] for index in rng.permutation(len(validation))]
        source = max(validation or [], self.pool, key=lambda rows: rows_to_set_aside(len(rows), k, checks))
        self.set_aside = [source.pop() for _ in range(rows_to_set_aside(len(source), k, checks))]
        train = self.pool
        if validation is None:
            count = min(most_items, len(train) - max(k, len(train) // 3, min(2 * k, len(train) // 2)))
            count = max(count, min(1, most_items))
            self.items, self.pool = self.pool[:count], self.pool[count:]
        else:
            self.items = validation[:most_items]
        if len(self.pool) < k:
            raise InputError(
                f"k={k} is larger than the pool: {len(self.pool)} distinct rows are left to be demos, beside "
                f"{len(self.items)} to check them on. Lower k, or add rows."
            )

    @cached_property
    def label_set(self) -> Labels:
        return Labels.of(self.student, [row.example for row in self.pool + self.items + self.set_aside])

    @property
    def label_field(self) -> str | None:
        return self.label_set.field

    @property
    def labels(self) -> dict[str, str]:
        return self.label_set.spellings

    def label_id(self, values: Any) -> int:
        return self.label_set.id_of(values)

    def label_logprobs(self, prediction: Any) -> dict[str, float] | None:
        """Each label's log-probability, in the order of their ids, where the prediction carries them."""
        if self.label_field is None or self.label_id(prediction) < 0:
            return None
        return label_logprobs(prediction, self.label_field, self.labels)


def chosen_predictors(program: dspy.Module, wanted: Sequence[str] | None) -> dict[str, dspy.Predict]:
    """The predictors that get demos. A module's name stands for those inside it: "classify", "classify.predict"."""
    named = dict(program.named_predictors())
    if not named:
        raise InputError(" ".join(["No predictor can be given demos.", *unlisted_predictors(program)]))
    if wanted is None:
        return named
    names = list(wanted) if isinstance(wanted, list | tuple | set) else [wanted]
    matches = [{each for each in named if each == name or each.startswith(f"{name}.")} for name in names]
    if not matches or not all(matches):
        problem = f"predictors={names} names no predictor or an unknown one. Choose from {list(named)}."
        raise InputError(" ".join([problem, *unlisted_predictors(program)]))
    return {name: predictor for name, predictor in named.items() if any(name in found for found in matches)}


def check_metric_can_read(rows: list[Row], program: dspy.Module, metric: Callable[..., Any], access: Access) -> None:
    """A row with none of the outputs may suit a judge, or may lack its answer. Trying the metric tells which."""
    outputs = list(dict.fromkeys(name for p in program.predictors() for name in answer_fields(p.signature)))
    doubtful = {tuple(row.example): row for row in reversed(rows) if not any(name in row.example for name in outputs)}
    for fields, row in list(doubtful.items())[:10]:
        error = error_of_metric(program, row, metric, access)
        if isinstance(error, AttributeError | KeyError) and any(
            repr(name) in str(error) for name in (*outputs, *fields)
        ):
            raise InputError(
                f"{row.name} has the fields {list(fields)}, the program's outputs are {outputs}, and the metric fails "
                f"on them: {error}. Add or rename the field, so that they match."
            )
