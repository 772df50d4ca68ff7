"""A batch of lessons as rows of tokens with no padding, in which their shared instructions appear once."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

import torch

from shotsmith.models.tuning import Lesson

_SHARED = -1


def packs(lessons: Sequence[Lesson], most_tokens: int) -> Iterator[dict[str, Any]]:
    """The inputs of each forward pass, with the `targets` of its logits. A long lesson has a pass to itself."""
    # A prompt's last token predicts the answer, so each lesson keeps its own.
    columns = zip(*(lesson.prompt[:-1] for lesson in lessons), strict=False)
    shared = len(list(takewhile(lambda tokens: len(set(tokens)) == 1, columns)))
    group: list[Lesson] = []
    for lesson in lessons:
        if group and shared + sum(each.length - shared for each in (*group, lesson)) > most_tokens:
            yield _pack(group, shared)
            group = []
        group.append(lesson)
    yield _pack(group, shared)


def _pack(lessons: list[Lesson], shared: int) -> dict[str, Any]:
    tokens, positions, owners = lessons[0].prompt[:shared], list(range(shared)), [_SHARED] * shared
    predicting: list[int] = []
    for owner, lesson in enumerate(lessons):
        own = lesson.prompt[shared:] + lesson.answer[:-1]
        tokens += own
        positions += range(shared, shared + len(own))
        owners += [owner] * len(own)
        predicting += range(len(tokens) - len(lesson.answer), len(tokens))
    return {
        "input_ids": torch.tensor([tokens]),
        "position_ids": torch.tensor([positions]),
        "attention_mask": _mask(torch.tensor(owners)) if len(lessons) > 1 else None,
        "logits_to_keep": torch.tensor(predicting),
        "targets": torch.tensor([token for lesson in lessons for token in lesson.answer]),
    }


def _mask(owners: torch.Tensor) -> torch.Tensor:
    """Added to the attention scores: a token sees the shared tokens and its own lesson's, up to itself."""
    visible = ((owners[:, None] == owners) | (owners == _SHARED)).tril()
    return torch.where(visible, 0.0, -torch.inf)[None, None]
