"""The settings that every optimizer takes, checked once. `Optimizer`'s docstring describes each."""

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shotsmith.data.rows import Row
from shotsmith.errors import InputError
from shotsmith.models.encoder import Embedder, encode_cached
from shotsmith.oracles.evaluator import Access
from shotsmith.oracles.metric import Metric
from shotsmith.programs.content import text_of
from shotsmith.programs.retrieval import METHODS, Method


@dataclass(frozen=True)
class Settings:
    metric: Callable[..., Any]
    access: Access
    k: int | None
    seed: int
    max_demo_tokens: int | None
    embedder: Embedder
    predictors: Sequence[str] | None
    metric_threshold: float
    retriever: Method | None

    def __post_init__(self) -> None:
        Metric(self.metric)
        require_whole_or_none(1, k=self.k, max_demo_tokens=self.max_demo_tokens)
        require_whole(0, seed=self.seed)
        if not (isinstance(self.metric_threshold, numbers.Real) and math.isfinite(self.metric_threshold)):
            raise InputError(f"metric_threshold is {self.metric_threshold!r}. Give the least score that is a pass.")
        if self.retriever not in (None, *METHODS):
            raise InputError(f"retriever is {self.retriever!r}. Choose one of {', '.join(METHODS)}.")
        if not (isinstance(self.embedder, str) or callable(self.embedder)):
            raise InputError(
                f"embedder is {self.embedder!r}. Give a sentence-transformers name, or a function from a list of "
                "texts to their vectors."
            )

    @property
    def max_length(self) -> float:
        return self.max_demo_tokens or math.inf

    def embed(self, rows: Sequence[Row | None]) -> np.ndarray:
        texts = [text_of(row.inputs, row.inputs) if row else "" for row in rows]
        return encode_cached(texts, self.embedder, self.access.cache_dir)


def require_whole(least: int, **settings: Any) -> None:
    for name, value in settings.items():
        if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
            raise InputError(f"{name} is {value!r}. Give a whole number of {least} or more.")


def require_whole_or_none(least: int, **settings: Any) -> None:
    require_whole(least, **{name: value for name, value in settings.items() if value is not None})
