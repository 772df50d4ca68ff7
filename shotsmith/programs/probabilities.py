"""Each label's log-probability, read from a prediction's token log-probabilities."""

import math
from collections.abc import Collection, Sequence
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
    first = _first_token(tokens, answer)
    if first is None:
        return None
    # Providers differ on whether the alternatives include the token chosen.
    options = [*first.top, *([] if any(option.token == first.token for option in first.top) else [first])]
    found: dict[str, float] = {}
    for option in options:
        piece = normalised(option.token)
        meant = [piece] if piece in labels else [label for label in labels if piece and label.startswith(piece)]
        if len(meant) > 1 and piece == normalised(first.token):
            return None
        if len(meant) == 1:
            found[meant[0]] = float(np.logaddexp(found.get(meant[0], -math.inf), option.logprob))
    floor = min(option.logprob for option in options)
    return {label: found.get(label, floor) for label in labels} if answer in found and len(options) > 1 else None


def _first_token(tokens: Sequence[Any], answer: str) -> Any:
    """The token that starts the answer's last mention. Whole tokens must spell it: "a" is not in "</answer>"."""
    for start in reversed(range(len(tokens))):
        if not (tokens[start].top and tokens[start].token.strip()):
            continue
        text = ""
        for token in tokens[start : start + len(answer) + 1]:
            text += token.token
            spelled = normalised(text)
            if spelled.startswith(answer) and not spelled[len(answer) : len(answer) + 1].isalnum():
                return tokens[start]
            if not answer.startswith(spelled):
                break
    return None
