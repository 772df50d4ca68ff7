"""What a request asks of a model's weights, however they are run."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass
class Query:
    """Asks what follows `tokens`, and what follows each of `branches` after them.

    The branches are sorted, and hold all their own prefixes. The answer is a row of logits, and one for each branch.
    The first `preamble` tokens are those that many requests begin with. The last `written` are the reply so far.
    """

    tokens: list[int]
    branches: Sequence[tuple[int, ...]] = ()
    preamble: int = 0
    written: int = 0

    def __post_init__(self) -> None:
        if self.preamble >= len(self.tokens) - self.written:
            self.preamble = 0


class Network(ABC):
    """A causal language model. Only one thread may call `step`."""

    capacity: float = np.inf  # the most tokens and branches in a query

    def __init__(self, model: Any, context_length: int) -> None:
        self.model = model.eval().requires_grad_(False)
        self.context_length = context_length
        ends = model.generation_config.eos_token_id
        self.end_tokens = set(ends if isinstance(ends, list) else [ends]) - {None}
        self.device = model.device

    @abstractmethod
    def step(self, queries: Sequence[Query]) -> dict[int, np.ndarray]:
        """Work on the first queries, and return the finished ones' answers by index."""
