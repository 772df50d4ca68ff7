"""Each label's log-probability, read from a prediction's token log-probabilities."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from shotsmith.programs.content import normalised


def label_logprobs(prediction: Any, field: str, labels: Collection[str]) -> dict[str, float] | None:
    """Log-probabilities by normalised label, or None where the reply's tokens do not tell the labels apart.

    `LocalLM` gives whole labels. An API gives the alternatives to the answer's first token; a label that is not among
    them gets the least likely one's value, which is an upper bound.
    """
    tokens = prediction.get("logprobs") or ()
    answer = normalised(prediction.get(field))
    for start in reversed(range(len(tokens))):
        first = tokens[start]
        spelled = normalised("".join(token.token for token in tokens[start : start + len(answer) + 1]))
        if first.top and first.token.strip() and spelled.startswith(answer):
            break
    else:
        return None
    found: dict[str, float] = {}
    for option in first.top:
        piece = normalised(option.token)
        meant = [piece] if piece in labels else [label for label in labels if piece and label.startswith(piece)]
        if len(meant) > 1 and piece == normalised(first.token):
            return None
        if len(meant) == 1:
            found[meant[0]] = float(np.logaddexp(found.get(meant[0], -math.inf), option.logprob))
    floor = min(option.logprob for option in first.top)
    return {label: found.get(label, floor) for label in labels} if answer in found and len(first.top) > 1 else None
