"""How sure a prediction is of its answer, where it says."""

import math
from collections.abc import Mapping
from typing import Any

import dspy

from shotsmith.programs.content import normalised
from shotsmith.programs.labels import closed_set, label_text
from shotsmith.programs.probabilities import label_logprobs
from shotsmith.programs.vote import answer_of, extras_of


def confidence_of(prediction: Any, types: Mapping[str, Any]) -> float | None:
    """The winner's share of the votes, else a head's probability, else the model's own for all its labels together."""
    if not isinstance(prediction, dspy.Prediction):
        return None
    answer, extras = answer_of(prediction), extras_of(prediction)
    if "agreement" in extras:
        return extras["agreement"]
    if by_label := extras.get("probabilities"):
        return next((by_label[text] for text in map(label_text, answer.values()) if text in by_label), None)
    if not prediction.get("logprobs"):
        return None
    confidence = 1.0
    for name, value in answer.items():
        labels = {normalised(label_text(label)) for label in closed_set(types.get(name)) or ()}
        if not (found := label_logprobs(prediction, name, labels)):
            return None
        confidence *= math.exp(found[normalised(value)]) / sum(map(math.exp, found.values()))
    return confidence
