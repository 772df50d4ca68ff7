"""The labels of a program's rows."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from types import NoneType
from typing import Any

import dspy

from shotsmith.data.closed_sets import is_closed_set
from shotsmith.programs.content import normalised
from shotsmith.programs.labels import allows_none, alternatives, closed_set, label_text
from shotsmith.programs.structure import answer_fields


@dataclasses.dataclass(frozen=True)
class Labels:
    """Those that an output's type allows, or else that the rows have. There are none if no output is a closed set."""

    field: str | None = None
    spellings: dict[str, str] = dataclasses.field(default_factory=dict)
    """Each label as the user spells it, by its normalised text. A label's id is its place here."""

    @classmethod
    def of(cls, program: dspy.Module, examples: Sequence[dspy.Example]) -> "Labels":
        """From the last output whose values form a closed set, by its type or because they repeat."""
        for predictor in reversed(program.predictors()):
            for name in answer_fields(predictor.signature):
                annotation = predictor.signature.fields[name].annotation
                is_text = set(alternatives(annotation)) <= {str, NoneType}
                if not (is_text or closed_set(annotation)) or not all(name in each for each in examples[:50]):
                    continue
                values, optional = [each[name] for each in examples if name in each], allows_none(annotation)
                texts = [label_text(value) for value in values if optional or value is not None]
                texts += map(label_text, closed_set(annotation) or ())
                # However often None is the answer, it does not make the other answers labels.
                counts = Counter(normalised(label_text(value)) for value in values if value is not None)
                if not is_text or (counts and is_closed_set(counts, name)):
                    return cls(name, dict(sorted((normalised(text), text) for text in set(texts))))
        return cls()

    def __len__(self) -> int:
        return len(self.spellings)

    def id_of(self, values: Any) -> int:
        """The id of the label in a row, a demo or a prediction, or -1."""
        if not isinstance(values, dspy.Example | dict) or self.field not in values:
            return -1
        return self._ids.get(normalised(label_text(values[self.field])), -1)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {text: index for index, text in enumerate(self.spellings)}
