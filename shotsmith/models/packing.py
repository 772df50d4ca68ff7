"""A batch of training pairs as rows of tokens with no padding, in which their shared instructions appear once."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

import torch

from shotsmith.models.tuning import TrainingPair

_SHARED = -1


def packs(pairs: Sequence[TrainingPair], most_tokens: int) -> Iterator[dict[str, Any]]:
    """The inputs of each forward pass, with the `targets` of its logits. A long pair has a pass to itself."""
    # A prompt's last token predicts the answer, so each pair keeps its own.
    columns = zip(*(pair.prompt[:-1] for pair in pairs), strict=False)
    shared = len(list(takewhile(lambda tokens: len(set(tokens)) == 1, columns)))
    group: list[TrainingPair] = []
    for pair in pairs:
        if group and shared + sum(each.length - shared for each in (*group, pair)) > most_tokens:
            yield _pack(group, shared)
            group = []
        group.append(pair)
    yield _pack(group, shared)


def _pack(pairs: list[TrainingPair], shared: int) -> dict[str, Any]:
    tokens, positions, owners = pairs[0].prompt[:shared], list(range(shared)), [_SHARED] * shared
    predicting: list[int] = []
    for owner, pair in enumerate(pairs):
        own = pair.prompt[shared:] + pair.answer[:-1]
        tokens += own
        positions += range(shared, shared + len(own))
        owners += [owner] * len(own)
        predicting += range(len(tokens) - len(pair.answer), len(tokens))
    return {
        "input_ids": torch.tensor([tokens]),
        "position_ids": torch.tensor([positions]),
        "attention_mask": _mask(torch.tensor(owners)) if len(pairs) > 1 else None,
        "logits_to_keep": torch.tensor(predicting),
        "targets": torch.tensor([token for pair in pairs for token in pair.answer]),
    }


def _mask(owners: torch.Tensor) -> torch.Tensor:
    """Added to the attention scores: a token sees the shared tokens and its own pair's, up to itself."""
    visible = ((owners[:, None] == owners) | (owners == _SHARED)).tril()
    return torch.where(visible, 0.0, -torch.inf)[None, None]
