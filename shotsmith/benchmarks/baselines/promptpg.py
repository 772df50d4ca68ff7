"""PromptPG (Lu et al., 2023): a policy that picks each query's demos, trained by policy gradient.

docs/baselines.md lists where this departs from the authors' code.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from shotsmith.optimizers.trials import Demos, ScoreTrials

CANDIDATES = 20
ROWS, CHECKS = 160, 3200
"""The authors' training rows, and the checks of their 20 epochs. Rows and epochs shrink or grow alike."""
WIDTH, BATCH = 128, 20
LEARNING_RATE, ADAM_DECAYS = 0.001, (0.9, 0.999)
COORDINATE = 0.1
"""Unit vectors are scaled to coordinates of this size. Larger ones make the first policy too sure to explore."""


class Policy(NamedTuple):
    """One linear layer, shared by the candidates and the queries."""

    candidates: np.ndarray
    """Their unit vectors."""
    weights: np.ndarray
    """The last row is the bias."""

    def logits(self, queries: np.ndarray) -> np.ndarray:
        return (_layer_input(queries) @ self.weights) @ (_layer_input(self.candidates) @ self.weights).T

    def gradient(self, queries: np.ndarray, by_logit: np.ndarray) -> np.ndarray:
        """Of a loss by the weights, given its gradient by the logits."""
        outer = _layer_input(queries).T @ by_logit @ _layer_input(self.candidates)
        return (outer + outer.T) @ self.weights

    def best(self, query: np.ndarray, k: int) -> Demos:
        """The best goes last, next to the query."""
        return tuple(np.argsort(self.logits(query[None])[0], kind="stable")[-k:].tolist())


def promptpg(
    check: ScoreTrials, candidates: np.ndarray, items: np.ndarray, *, k: int, checks: int, rng: np.random.Generator
) -> Iterator[Policy]:
    """Yields the policy before training and after each step. `candidates` and `items` are unit vectors."""
    size = candidates.shape[1]
    policy = Policy(candidates, rng.uniform(-1, 1, (size + 1, WIDTH)) / math.sqrt(size))
    yield policy

    rows = max(1, min(len(items), round(ROWS * math.sqrt(checks / CHECKS))))
    epochs = np.concatenate([rng.permutation(rows) for _ in range(checks // rows + 1)])[:checks]
    (fast, slow), mean, square = ADAM_DECAYS, np.zeros_like(policy.weights), np.zeros_like(policy.weights)
    for step, start in enumerate(range(0, checks, BATCH), 1):
        batch = epochs[start : start + BATCH]
        logits = policy.logits(items[batch])
        # The largest of the logits plus Gumbel noise are a draw without replacement, and the first drawn is last.
        drawn = np.argsort(logits + rng.gumbel(size=logits.shape), axis=1)[:, -k:]
        rewards = 2 * check(list(zip(map(tuple, drawn.tolist()), batch.tolist(), strict=True))).scores - 1
        chosen = (drawn[..., None] == range(len(candidates))).sum(axis=1)
        gradient = policy.gradient(items[batch], -rewards[:, None] * (chosen - k * softmax(logits, axis=1)))

        mean, square = fast * mean + (1 - fast) * gradient, slow * square + (1 - slow) * gradient**2
        move = mean / (1 - fast**step) / (np.sqrt(square / (1 - slow**step)) + 1e-8)
        policy = policy._replace(weights=policy.weights - LEARNING_RATE * move)
        yield policy


def _layer_input(vectors: np.ndarray) -> np.ndarray:
    return np.c_[vectors * COORDINATE * math.sqrt(vectors.shape[1]), np.ones(len(vectors))]
