"""CASE (Purohit et al., 2025): a linear bandit over sets, which checks those that best tell leaders from challengers.

docs/baselines.md lists where this departs from the authors' code.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from shotsmith.optimizers.trials import Demos, ScoreTrials

CANDIDATES = 100
LEADERS, CHALLENGERS = 10, 5
RIDGE, NOISE, RISK = 1.0, 0.5, 0.05
TOLERANCE, STEADY_ROUNDS = 0.11, 20
MOST_ROUNDS = 1000  # a set that was checked before costs nothing, so checks alone would not end a search
ROWS, CHECKS = 20, 600
"""The authors' validation rows, and the checks that those suit. The rows follow the root of the checks."""


def case(
    check: ScoreTrials, candidates: Sequence[Demos], similarity: np.ndarray, *, checks: int, rng: np.random.Generator
) -> Iterator[list[Demos]]:
    """Yields the leaders, best first, after each round and after their recheck. `similarity` is [pool, items]."""
    items = similarity.shape[1]
    rows = max(1, min(items, round(ROWS * math.sqrt(checks / CHECKS))))
    affordable = checks // rows
    count = max(1, min(LEADERS, affordable // 3, len(candidates) - 1))
    features = similarity[:, :rows].mean(axis=1)[np.array(candidates)]
    design, moment = RIDGE * np.eye(features.shape[1]), np.zeros(features.shape[1])
    rewards: dict[int, float] = {}

    def scores(arms: list[int], on: range) -> np.ndarray:
        return check([(candidates[arm], item) for arm in arms for item in on]).scores.reshape(len(arms), -1)

    order = rng.permutation(len(candidates)).tolist()
    leaders, challengers, steady = order[:count], order[count:][:CHALLENGERS], 0
    yield [candidates[arm] for arm in leaders]
    for turn in range(1, MOST_ROUNDS + 1 if challengers else 0):
        inverse = np.linalg.inv(design)
        predicted = features @ inverse @ moment
        before = {*leaders}
        leaders, challengers = _refreshed(leaders, challengers, predicted, rng)
        steady = steady + 1 if {*leaders} == before else 0

        gaps = (features[challengers][:, None] - features[leaders]).reshape(-1, features.shape[1])
        width = NOISE * math.sqrt(2 * math.log((math.log(turn) + 1) / RISK))
        index = gaps @ inverse @ moment + width * np.sqrt(_squared_norms(gaps, inverse))
        if index.max() <= TOLERANCE and steady >= STEADY_ROUNDS:
            break
        # What checking each arm would take off the widest gap's variance, by Sherman and Morrison's formula.
        arms = leaders + challengers
        cuts = (features[arms] @ inverse @ gaps[index.argmax()]) ** 2 / (1 + _squared_norms(features[arms], inverse))
        arm = arms[cuts.argmax()]
        if arm not in rewards:
            if len(rewards) + count >= affordable:  # the rest is for the recheck
                break
            rewards[arm] = scores([arm], range(rows)).mean()
        design += np.outer(features[arm], features[arm])
        moment += rewards[arm] * features[arm]
        yield [candidates[arm] for arm in leaders]

    paid = rows * len(rewards.keys() - {*leaders})
    if recheck := range(min(items, (checks - paid) // count)):
        leaders = [leaders[place] for place in np.argsort(-scores(leaders, recheck).mean(axis=1), kind="stable")]
    yield [candidates[arm] for arm in leaders]


def _refreshed(
    leaders: list[int], challengers: list[int], predicted: np.ndarray, rng: np.random.Generator
) -> tuple[list[int], list[int]]:
    """The best challenger replaces a worse leader, and the challengers then compete with a few random arms."""

    def best_first(arms: list[int]) -> list[int]:
        return sorted(arms, key=lambda arm: -predicted[arm])

    best, *rest = best_first(challengers)
    *leaders, loser = best_first([*leaders, best])
    outside = np.setdiff1d(np.arange(len(predicted)), [*leaders, loser, *rest])
    return leaders, best_first([loser, *rest, *rng.permutation(outside)[:CHALLENGERS].tolist()])[:CHALLENGERS]


def _squared_norms(vectors: np.ndarray, inverse: np.ndarray) -> np.ndarray:
    return (vectors @ inverse * vectors).sum(axis=1)
