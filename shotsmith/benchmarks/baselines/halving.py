"""Plain successive halving over random sets (Karnin et al., 2013), a baseline for Race."""

import math
from collections.abc import Iterator

import numpy as np

from shotsmith.optimizers.trials import Demos, ScoreTrials

FIRST_ITEMS = 2
"""Items for each set in the first round. In simulation, many sets on 2 items beat fewer on 4, 6 or 10."""


def halving(
    check: ScoreTrials, *, pool: int, items: int, k: int, checks: int, rng: np.random.Generator
) -> Iterator[list[Demos]]:
    """Score random sets on a few items, keep the better half, and repeat. Yields the ranking after each round."""
    width = 2
    while (width + 1) * math.ceil(math.log2(width + 1)) * min(FIRST_ITEMS, items) <= checks:
        width += 1
    totals = {tuple(rng.choice(pool, k, replace=False).tolist()): 0.0 for _ in range(width)}
    ranking = list(totals)
    alive, seen = len(ranking), 0
    for rounds_left in range(max(1, math.ceil(math.log2(alive))), 0, -1):
        field = ranking[:alive]
        fresh = range(seen, min(items, seen + checks // rounds_left // alive))
        if fresh:
            scores = check([(demos, item) for demos in field for item in fresh]).scores
            for demos, row in zip(field, scores.reshape(alive, -1), strict=True):
                totals[demos] += row.sum()
            checks, seen = checks - scores.size, fresh.stop
        ranking = sorted(field, key=lambda demos: -totals[demos]) + ranking[alive:]
        alive = math.ceil(alive / 2)
        yield ranking
