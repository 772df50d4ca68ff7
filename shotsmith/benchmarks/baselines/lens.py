"""LENS (Li and Qiu, 2023): filter a pool by what each row teaches alone, then search among sets of the rest.

docs/baselines.md lists where this departs from the authors' code.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from shotsmith.optimizers.trials import Demos, ScoreTrials, Trial

Losses = Callable[[Sequence[Trial]], np.ndarray]
"""Like `ScoreTrials`, but it gives each trial's loss."""

FILTER_SHARE = 0.8
"""Of the checks, as in the authors' TREC run."""
HALVINGS = 3
DIVERSITY = 4.0
SEED_ROUNDS, SEED_WIDTH = 20, 16
SWAP_CHOICES = 4
SHUFFLE_SHARE = 0.25


class Sizes(NamedTuple):
    candidates: int
    probes: int
    """In the filter's first stage."""
    survivors: int
    rows: int
    """That each set is scored on."""
    beam: int
    """The sets kept in each round, and the children that each has."""

    @classmethod
    def for_checks(cls, checks: int, *, pool: int, items: int, k: int) -> "Sizes":
        """The authors' TREC run has 5,452 candidates, 20 probes, 500 survivors, 100 rows and a beam of 8."""
        first_stage = FILTER_SHARE * checks / 2  # each later one costs half as much
        probes = max(2, min(20, items // 2 ** (HALVINGS - 1), round(math.sqrt(first_stage) / 5)))
        candidates = min(pool, max(k, int(first_stage / probes)))
        survivors = min(candidates, max(3 * k, candidates // 2**HALVINGS))
        rows = max(1, min(100, items, round(math.sqrt(checks))))
        beam = max(1, min(8, round((checks / rows / 10) ** 0.5)))
        return cls(candidates, probes, survivors, rows, beam)


def relative_loss(logprobs: np.ndarray, gold: int) -> float:
    """The gold label's loss, over the sum of every label's."""
    return float(logprobs[gold] / min(logprobs.sum(), -1e-12))


def lens(
    check: ScoreTrials,
    losses: Losses,
    *,
    labels: np.ndarray,
    items: int,
    k: int,
    checks: int,
    rng: np.random.Generator,
) -> Iterator[list[Demos]]:
    """Yields the beam, best first, once it is seeded and after each round. `labels` are the pool's, or all 0."""
    sizes = Sizes.for_checks(checks, pool=len(labels), items=items, k=k)
    drawn = _best_per_label(rng.permutation(len(labels)), labels, sizes.candidates)
    ids, gains, spent = _filter(losses, drawn, labels, sizes, items, checks)
    merit = _Merit(gains, labels[ids])

    def in_pool(sets: list[Demos]) -> list[Demos]:
        return [tuple(ids[list(members)].tolist()) for members in sets]

    beam = _seeds(merit, k, sizes.beam, rng)
    yield in_pool(beam)

    rows, totals, field = range(items - sizes.rows, items), dict[Demos, float](), beam
    while new := [each for each in dict.fromkeys(field) if each not in totals][: (checks - spent) // len(rows)]:
        scores = check([(demos, item) for demos in in_pool(new) for item in rows]).scores
        totals.update(zip(new, scores.reshape(len(new), -1).sum(axis=1), strict=True))
        spent += scores.size
        beam = sorted(totals, key=lambda members: -totals[members])[: sizes.beam]
        yield in_pool(beam)
        field = [child for parent in beam for child in _children(parent, merit, max(2, sizes.beam), totals, rng)]


def _filter(
    losses: Losses, ids: np.ndarray, labels: np.ndarray, sizes: Sizes, items: int, checks: int
) -> tuple[np.ndarray, np.ndarray, int]:
    """The survivors, how much each lowers each probe's loss as the only demo, and the checks spent."""
    gains, spent = np.zeros((len(ids), 0)), 0
    while len(ids) > sizes.survivors or not gains.size:
        probes = range(gains.shape[1], min(items, max(sizes.probes, 2 * gains.shape[1])))
        trials = [(demos, item) for demos in [(), *((row,) for row in ids.tolist())] for item in probes]
        if not trials or spent + len(trials) > checks:
            break
        found = losses(trials).reshape(-1, len(probes))
        gains, spent = np.hstack([gains, found[0] - found[1:]]), spent + len(trials)
        order = np.argsort(-gains.mean(axis=1), kind="stable")
        kept = _best_per_label(order, labels[ids], max(sizes.survivors, len(ids) // 2))
        ids, gains = ids[kept], gains[kept]
    return ids, gains if gains.size else np.zeros((len(ids), 1)), spent


def _best_per_label(order: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    """The first of each label, then the second of each, until there are `count`."""
    places = np.zeros(len(order), dtype=int)
    for label in np.unique(labels):
        places[labels[order] == label] = range((labels == label).sum())
    return order[np.argsort(places, kind="stable")[:count]]


class _Merit:
    """A survivor's mean gain, less its likeness to a set's other members. Both are standardized."""

    def __init__(self, gains: np.ndarray, labels: np.ndarray) -> None:
        units = gains / np.linalg.norm(gains, axis=1, keepdims=True).clip(min=1e-12)
        self.labels = labels
        self._gain, self._likeness = _standardized(gains.mean(axis=1)), _standardized(units @ units.T)

    def beside(self, others: Sequence[int]) -> np.ndarray:
        return self._gain - DIVERSITY * self._likeness[list(others)].sum(axis=0) / max(1, len(others))

    def total(self, members: Demos) -> float:
        return sum(self.beside(members[:slot] + members[slot + 1 :])[row] for slot, row in enumerate(members))

    def swap(self, members: Demos, rng: np.random.Generator) -> Demos:
        """One member gives way to one of the best rows of its label."""
        slot = rng.integers(len(members))
        spare = np.setdiff1d(np.flatnonzero(self.labels == self.labels[members[slot]]), members)
        if not spare.size:
            return members
        merits = self.beside(members[:slot] + members[slot + 1 :])
        best = spare[np.argsort(-merits[spare], kind="stable")[:SWAP_CHOICES]]
        return (*members[:slot], int(rng.choice(best, p=softmax(merits[best]))), *members[slot + 1 :])


def _seeds(merit: _Merit, k: int, count: int, rng: np.random.Generator) -> list[Demos]:
    """Sets of high merit and balanced labels, by a beam search that makes no check. They overlap little."""
    seeds: list[Demos] = []

    def rank(members: Demos) -> tuple[int, float]:
        shared = max((len({*members} & {*seed}) for seed in seeds), default=0)
        return max(shared, k // 3), -merit.total(members)

    def balanced() -> Demos:
        return tuple(rng.permutation(_best_per_label(rng.permutation(len(merit.labels)), merit.labels, k)).tolist())

    for _ in range(count):
        beam = [balanced() for _ in range(SEED_WIDTH)]
        for _ in range(SEED_ROUNDS):
            beam = sorted(dict.fromkeys(beam + [merit.swap(members, rng) for members in beam]), key=rank)[:SEED_WIDTH]
        seeds.append(beam[0])
    return seeds


def _children(
    parent: Demos, merit: _Merit, count: int, tried: dict[Demos, float], rng: np.random.Generator
) -> list[Demos]:
    """Up to `count` untried sets. Most swap one member, and the rest are the same members in another order."""
    drawn = (
        tuple(rng.permutation(parent).tolist()) if rng.random() < SHUFFLE_SHARE else merit.swap(parent, rng)
        for _ in range(10 * count)
    )
    return [child for child in dict.fromkeys(drawn) if child not in tried][:count]


def _standardized(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / (values.std() or 1)
