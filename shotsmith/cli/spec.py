"""What a saved result records of its task, under `origin["task"]`."""

from typing import Any

import pydantic

from shotsmith.errors import InputError
from shotsmith.models.local import PREFIX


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
    instructions: str | None = None
    chain_of_thought: bool = False
    program: str | None = None
    metric: str | None = None
    """The user's own code, by name. It is never imported from here."""
    split: SplitSpec | None = None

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


def model_named_by(origin: dict[str, Any]) -> str:
    """The result's model, if that runs here. Any other needs a key, and a file must never decide where one is sent."""
    model = str(origin.get("copied_unverified_to") or origin.get("model") or "")
    if model.startswith(PREFIX):
        return model
    if not model:
        raise InputError("This result does not name its model. Give one with --model.")
    raise InputError(f"This result was made for {model}. Give --model {model} (with any --api-base), or another model.")
