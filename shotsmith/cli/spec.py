"""What a saved result records of its task, under `origin["task"]`."""

from typing import Any, Literal

import dspy
import pydantic

from shotsmith.data.readers.list_shapes import ListShape
from shotsmith.errors import InputError
from shotsmith.models.local import PREFIX
from shotsmith.programs.as_tested import ModelSettings
from shotsmith.programs.exemplars import ExemplarSet


class SplitSpec(pydantic.BaseModel):
    test_size: int = pydantic.Field(ge=0)
    seed: int
    used: str | None = None
    """The key of every row that the result was made from, with spaces between."""
    rows: str | None = None
    """A digest of the whole file, which is all that release 0.1 recorded."""


class TaskSpec(pydantic.BaseModel):
    """What it takes to build the program again, and to tell which rows it has not met."""

    inputs: list[str] = []
    outputs: list[str] = []
    label_sets: dict[str, list[str]] = {}
    structured: list[str] | None = None
    """The fields that hold lists or objects. Release 0.1 did not record them."""
    lists: dict[str, ListShape] = {}
    """The outputs that are scored by F1."""
    worked: list[str] = []
    """The outputs whose cells held their working before `####`."""
    instructions: str | None = None
    chain_of_thought: bool = False
    rationale: str | bool = False
    """The column that gave the demos their reasoning, or True if the working in the answers did."""
    teacher: str | None = None
    program: str | None = None
    metric: str | None = None
    """The user's own code, by name. It is never imported from here."""
    split: SplitSpec | None = None
    lm: ModelSettings | None = None

    @property
    def columns(self) -> tuple[set[str], set[str]]:
        return set(self.inputs), set(self.outputs)

    def build(self) -> dspy.Module:
        """The program of a task that was made from a file's columns."""
        fields: dict[str, Any] = {name: (self._type_of(name), dspy.InputField()) for name in self.inputs}
        fields |= {name: (self._type_of(name), dspy.OutputField()) for name in self.outputs}
        signature = dspy.make_signature(fields, self.instructions)
        if self.chain_of_thought:
            return dspy.ChainOfThought(signature, rationale_field_type=str)
        return dspy.Predict(signature)

    def _type_of(self, name: str) -> Any:
        if name in self.label_sets:
            return Literal[tuple(self.label_sets[name])]
        if name in self.lists:
            return self.lists[name].annotation()
        return Any if name in (self.structured or ()) else str

    @classmethod
    def of_result(cls, saved: ExemplarSet) -> "TaskSpec":
        """`of`, with the demos to tell what release 0.1 left out."""
        spec = cls.of(saved.origin)
        if spec.structured is None:
            sets = [demos for each in (saved.demos, *saved.runners_up) for demos in each.values()]
            demos = [demo for each in (*sets, *(each.pool for each in saved.retrieval.values())) for demo in each]
            spec.structured = sorted({name for demo in demos for name in demo if isinstance(demo[name], list | dict)})
        return spec

    @classmethod
    def of(cls, origin: dict[str, Any]) -> "TaskSpec":
        try:
            return cls.model_validate(origin.get("task") or {})
        except pydantic.ValidationError as error:
            raise InputError(f"The saved result is damaged, so restore it or make it again: {error}") from None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_one_output(cls, saved: Any) -> Any:
        if isinstance(saved, dict) and isinstance(output := saved.get("output"), str):
            return saved | {"outputs": [output], "label_sets": {output: saved["labels"]} if saved.get("labels") else {}}
        return saved


def model_of(origin: dict[str, Any]) -> str:
    return str(origin.get("copied_unverified_to") or origin.get("model") or "")


def model_named_by(origin: dict[str, Any]) -> str:
    """The result's model, if that runs here. Any other needs a key, and a file must never decide where one is sent."""
    model = model_of(origin)
    if model.startswith(PREFIX):
        return model
    if not model:
        raise InputError("This result does not name its model. Give one with --model.")
    raise InputError(f"This result was made for {model}. Give --model {model} (with any --api-base), or another model.")
