"""The base of the values that users store."""

from typing import Any, Self

import pydantic


class Stored(pydantic.BaseModel, frozen=True):
    """Frozen, so copies of a program share it: it may hold a large pool."""

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self:
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle from an earlier release lacks the fields that came after it."""
        super().__setstate__({**state, "__dict__": {**vars(self.model_construct()), **state["__dict__"]}})

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)
