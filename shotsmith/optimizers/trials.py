"""What a search knows of the model: one callable that scores a batch of checks."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

Demos = tuple[int, ...]
"""Pool ids in prompt order. The empty tuple is the prompt with no demos."""

Trial = tuple[Demos, int]
"""Some demos and the id of the item to try them on."""


class Scores(NamedTuple):
    """One entry for each trial of a batch, in order."""

    scores: np.ndarray
    """The metric's value: 0 or 1, or graded on any scale. An unanswerable trial scores below every answer."""

    margins: np.ndarray
    """The gold label's log-probability less the best other label's. NaN where the model gives none."""

    answers: np.ndarray
    """The id of the label that the model chose, or -1 where there is no closed set of labels or no answer."""


ScoreTrials = Callable[[Sequence[Trial]], Scores]
"""Runs a batch concurrently. A repeated trial is free. It raises when the budget ends, which a search lets pass."""
