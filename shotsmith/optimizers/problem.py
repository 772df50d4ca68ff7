"""What one compile is asked to do: its program, its rows and the rules that a result must keep."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import dspy
import numpy as np

from shotsmith.data.labels import Labels
from shotsmith.data.rows import Row
from shotsmith.errors import InputError
from shotsmith.models.encoder import Embedder, encode_cached
from shotsmith.programs.content import demo_tokens, text_of
from shotsmith.programs.plan import Plan
from shotsmith.programs.retrieval import Method
from shotsmith.programs.structure import counterparts, unlisted_predictors
from shotsmith.storage import PathLike

NO_DEMOS, CURRENT = "no demos", "the current demos"


@dataclass(kw_only=True)
class Problem:
    """Nothing here calls a model. `Optimizer`'s docstring describes the settings that it repeats."""

    student: dspy.Module
    """A copy of the user's program."""
    signatures: dict[str, type[dspy.Signature]]
    """Those of the predictors that get demos, by name."""
    teacher: dspy.Module | None
    train: list[Row]
    validation: list[Row]
    set_aside: list[Row] = field(default_factory=list)
    valset_given: bool = False
    search_checks: float = 0
    """What the search may plan for, as far as that can be told before any call."""
    k: int
    """How many demos a set has, or usually has where the size is searched."""
    max_length: float
    threshold: float
    retriever: Method | None
    embedder: Embedder
    cache_dir: PathLike | None
    seed: int

    notes: list[str]
    details: dict[str, Any] = field(default_factory=dict)
    stop_reason: str = "complete"
    """A search adds to these three, for the report."""
    finish: Callable[[dspy.Module], None] | None = None
    """What a search has left to do to the compiled program, which no plan can hold."""

    def __post_init__(self) -> None:
        self.labels = Labels.of(self.student, [row.example for row in self.train + self.validation])
        self.current = Plan.of(self.student, self.signatures)
        self.blank = self.current.without_demos()
        had_demos = self.current != self.blank
        self.baselines = ({CURRENT: self.current} if had_demos else {}) | {NO_DEMOS: self.blank}
        """What the winner is compared with. The first is what the user had."""
        self.keep: Literal["unless beaten", "if ahead", "never"] = "unless beaten" if had_demos else "if ahead"
        """When that is returned in the winner's place. Demos are likelier to help than to harm."""
        if any(sum(map(demo_tokens, demos)) > self.max_length for demos in self.current.demos.values()):
            self.keep = "never"
            self.notes.append("The program's own demos are longer than max_demo_tokens, so they cannot stay.")
        self.teacher_names = self._match_teacher() if self.teacher is not None else {}
        """The student's name for each of the teacher's predictors."""

    def reword(self, instructions: dict[str, str]) -> None:
        """Plans that are made from now on have these instructions. The baselines keep the user's."""
        self.current, self.blank = (plan.replace(instructions=instructions) for plan in (self.current, self.blank))

    def _match_teacher(self) -> dict[str, str]:
        assert self.teacher is not None
        theirs = dict(self.teacher.named_predictors())
        names = counterparts(list(theirs), self.student)
        fields = {names[name]: predictor.signature.fields.keys() for name, predictor in theirs.items()}
        for name, signature in self.signatures.items():
            if not signature.fields.keys() <= set(fields.get(name, ())):
                raise InputError(
                    f"The teacher has no predictor like the student's {name!r}, with the fields "
                    f"{list(signature.fields)}. Give a copy of the student with other demos or another model."
                )
        return names

    def label_ids(self, records: Sequence[Any]) -> np.ndarray | None:
        """None if there are no labels. A record with no known label is a class of its own."""
        ids = np.array([self.labels.id_of(record) for record in records], dtype=int)
        return np.where(ids < 0, len(self.labels), ids) if self.labels else None

    def embed(self, rows: Sequence[Row | None]) -> np.ndarray:
        texts = [text_of(row.inputs, row.inputs) if row else "" for row in rows]
        return encode_cached(texts, self.embedder, self.cache_dir)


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
