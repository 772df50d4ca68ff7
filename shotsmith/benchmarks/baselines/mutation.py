"""Plain mutation search (Wan et al., "Teach Better or Show Smarter", 2024), a baseline for Race."""

import math
from collections.abc import Iterator

import numpy as np

from shotsmith.optimizers.trials import Demos, ScoreTrials

ROUNDS = 8
"""The first round scores random sets, and each later one mutants of the best so far."""


def mutation(
    check: ScoreTrials, *, pool: int, items: int, k: int, checks: int, rng: np.random.Generator
) -> Iterator[list[Demos]]:
    """Swap one demo of the best set, scoring each on the same items. Yields the ranking after each round."""
    subset = range(min(items, checks, round(1.5 * math.sqrt(checks))))
    sets = max(1, checks // max(1, len(subset)))
    totals: dict[Demos, float] = {}
    ranking: list[Demos] = []
    for turn in np.array_split(range(sets), min(sets, ROUNDS)):
        drawn = [
            _swap_one(ranking[0], pool, rng) if ranking else tuple(rng.choice(pool, k, replace=False).tolist())
            for _ in turn
        ]
        field = [demos for demos in dict.fromkeys(drawn) if demos not in totals]
        trials = [(demos, item) for demos in field for item in subset]
        scores = check(trials).scores if trials else np.zeros(0)
        totals.update(zip(field, scores.reshape(len(field), len(subset)).sum(axis=1), strict=True))
        ranking = sorted(totals, key=lambda demos: -totals[demos])
        yield ranking


def _swap_one(demos: Demos, pool: int, rng: np.random.Generator) -> Demos:
    unused = np.setdiff1d(np.arange(pool), demos)
    if not unused.size:
        return tuple(rng.permutation(demos).tolist())
    slot = rng.integers(len(demos))
    return (*demos[:slot], int(rng.choice(unused)), *demos[slot + 1 :])
