"""Race: rounds of checks on the sets that a model of all the checks so far finds most promising."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .checks import Check, Demos, Trial
from .race_model import believe
from .race_moves import Moves

ROUNDS = 10
FIRST = 5
LASTW = 3
UCB = 1.0
PROPOSALS = 200
FRESH = 0.25
PARENTS = 4
STOP = 0.018
STRAT = 1
DEPTH = 0.3


class Standing(NamedTuple):
    """The state of the race after a round."""

    ranking: list[Demos]
    """The leading sets, best first. Baselines are not among them."""

    settled: bool
    """True on a last standing that leaves budget unspent because more checks are not worth their cost."""


def race(
    check: Check,
    *,
    pool: int,
    items: int,
    k: int | None,
    remaining: Callable[[], int],
    rng: np.random.Generator,
    baselines: Sequence[Demos] = ((),),
    starts: Sequence[Demos] = (),
    pool_labels: np.ndarray | None = None,
    item_labels: np.ndarray | None = None,
    lengths: np.ndarray | None = None,
    max_length: float = math.inf,
) -> Iterator[Standing]:
    """Search for the best ordered set of demos, and yield the standing after each round."""
    if pool_labels is None or item_labels is None:
        pool_labels, item_labels = np.zeros(pool, int), np.zeros(items, int)
    lengths = np.ones(pool) if lengths is None else lengths
    moves = Moves(pool_labels, lengths, k, max_length, rng)
    order = _stratified(item_labels) if STRAT else np.arange(items)
    results: dict[Trial, tuple[float, float, int]] = {}
    entrants = [d for d in starts if moves.allows(d)] + [moves.fresh() for _ in range(PROPOSALS)]
    queue = [d for d in dict.fromkeys(entrants) if d not in baselines] or entrants[:1]
    ranking = queue[:1]
    tried: dict[Demos, None] = {}
    limit, cursor, done, left = max(200, 30 * items), 0, 0, ROUNDS
    rivals = list(baselines)
    while left and (budget := min(remaining(), limit - len(results))) > 0:
        left = min(left, max(1, budget // 40))
        batch = budget // left
        first = FIRST * max(1, batch / 60) ** DEPTH
        progress = done / max(1, done + left - 1) if left > 1 else 1
        depth = first ** (1 - progress) * (batch / (LASTW * max(1, batch / 60) ** DEPTH)) ** progress
        yard = rivals if left <= 2 else []
        if not done:
            depth = min(depth, batch / (len(yard) + 2))
        depth = int(np.clip(depth, 1, items))
        window = order[(cursor + np.arange(depth)) % items].tolist()
        cursor += depth
        trials: list[Trial] = []
        field = []
        for demos in [queue[0], *yard, *queue[1:]]:
            new = [
                (demos, i)
                for i in (window[:24] if demos in yard and left == 2 else window)
                if (demos, i) not in results
            ]
            if len(trials) + len(new) > min(budget, batch + depth // 2) and field:
                break
            trials += new[:budget]
            if demos not in baselines or demos == queue[0]:
                field.append(demos)
        if trials:
            results.update(zip(trials, zip(*check(trials))))
        tried.update(dict.fromkeys(field))
        done += 1
        left -= 1
        if left == 1 and yard:
            rivals = [b for b in rivals if _close(results, b, field[0])]
        sets = list(tried)
        if left > 1:
            b = believe(results, sets, pool_labels, item_labels, lengths)
            top = [sets[i] for i in np.argsort(-b.means, kind="stable")[:8]]
            new = [
                moves.fresh()
                if rng.random() < FRESH
                else moves.mutant(top[rng.integers(min(PARENTS, len(top)))], top[rng.integers(len(top))])
                for _ in range(PROPOSALS)
            ]
            sets += [d for d in dict.fromkeys(new) if d not in tried and d not in baselines]
        b = believe(results, sets, pool_labels, item_labels, lengths)
        ranking = [sets[i] for i in np.argsort(-b.means[: len(tried)], kind="stable")]
        if not left:
            ranking.sort(key=lambda d: d not in field)
        queue = [sets[i] for i in np.argsort(-b.means - UCB * b.deviations, kind="stable")]
        if left > 2 and len(results) >= 150 and b.spread < STOP:
            left, limit = 1, min(limit, len(results) + 24 * (3 + len(baselines)))
            queue = ranking
        if left:
            yield Standing(ranking[:8], False)
    yield Standing(ranking[:8], limit - len(results) < remaining())


def _close(results, baseline, leader):
    gaps = np.array(
        [results[leader, i][0] - r[0] for (d, i), r in results.items() if d == baseline and (leader, i) in results]
    )
    return len(gaps) < 16 or gaps.mean() <= gaps.std() / len(gaps) ** 0.5


def _stratified(labels: np.ndarray) -> np.ndarray:
    """The items in an order that keeps the labels' proportions in every stretch."""
    places = np.empty(len(labels))
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        places[members] = (np.arange(len(members)) + 0.5) / len(members)
    return np.argsort(places, kind="stable")
