"""EXPLORA (Purohit et al., EMNLP 2024). docs/algorithms.md has the pseudo-code that this follows."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from shotsmith.optimizers.subsets import Lengths, clusters, grow, members
from shotsmith.optimizers.trials import Demos, ScoreTrials

DRAWS_PER_CANDIDATE = 20
"""Draws repeat in a small pool. With this many, the chance of missing a given set is about exp(-20)."""


def draw_candidates(
    pool_vectors: np.ndarray,
    *,
    k: int,
    count: int,
    rng: np.random.Generator,
    lengths: Lengths = None,
    max_length: float = math.inf,
) -> list[Demos]:
    """Up to `count` distinct sets, each with one member from each of `k` clusters, in the clusters' order.

    A cluster with no member short enough for the room that is left gives its place to a row of another.
    """
    groups = clusters(pool_vectors, k, rng)
    count = min(count, math.prod(np.bincount(groups).tolist()))

    def draw() -> Demos:
        turns = rng.permutation(k)  # so that no cluster always gets the last of the room
        demos = grow(
            len(groups),
            k,
            lambda chosen, allowed: rng.choice(members(groups, turns[len(chosen)], allowed)),
            lengths,
            max_length,
        )
        return tuple(sorted(demos, key=lambda row: (groups[row], row)))

    candidates: dict[Demos, None] = {}
    for _ in range(DRAWS_PER_CANDIDATE * count):
        candidates[draw()] = None
        if len(candidates) == count:
            break
    return list(candidates)


def explora(
    check: ScoreTrials,
    candidates: Sequence[Demos],
    similarity: np.ndarray,
    *,
    top: int = 10,
    others: int = 5,
    rounds: int = 10,
    fits: float = math.inf,
    rng: np.random.Generator,
) -> Iterator[list[Demos]]:
    """Yield U, lowest measured loss first, after the first measurement and after each round.

    In the paper's symbols `similarity` is E[pool, items], `top` is l, `others` is l' and `rounds` is T. With no more
    than `top` candidates all are measured at once and there are no rounds. Ties go to the set that came first.
    With fewer `fits` than rounds, each fit swaps several sets, up to half of U.
    """
    items = range(similarity.shape[1])
    scores: dict[Demos, np.ndarray] = {}

    def measure(sets: list[Demos]) -> None:
        if new := [demos for demos in sets if demos not in scores]:
            results = check([(demos, item) for demos in new for item in items])
            scores.update(zip(new, np.asarray(results.scores, dtype=float).reshape(len(new), -1), strict=True))

    def best_first(sets: list[Demos]) -> list[Demos]:
        return sorted(sets, key=lambda demos: -scores[demos].mean())

    shuffled = [candidates[index] for index in rng.permutation(len(candidates))]
    u, outsiders = shuffled[:top], shuffled[top:]
    v = outsiders[:others]
    measure(u + v)
    yield best_first(u)

    fits = int(min(rounds, fits))
    for fit in range(fits if outsiders else 0):
        alpha = _fit_alpha(u + v, _losses(scores, u + v), similarity)
        predicted = {demos: _predict_loss(alpha, demos, similarity) for demos in shuffled}

        swaps = min(len(range(fit, rounds, fits)), len(outsiders), max(1, len(u) // 2))
        leavers = sorted(u, key=predicted.__getitem__, reverse=True)[:swaps]
        newcomers = sorted(outsiders, key=predicted.__getitem__)[:swaps]
        u = [demos for demos in u if demos not in leavers] + newcomers
        outsiders = [demos for demos in outsiders if demos not in newcomers] + leavers

        v = sorted(outsiders, key=predicted.__getitem__, reverse=True)[:others]
        measure([*newcomers, *v])
        yield best_first(u)


def _losses(scores: dict[Demos, np.ndarray], sets: list[Demos]) -> np.ndarray:
    """loss[S, j] in [0, 1]: the shortfall from the best score seen, which is 1 - score for right or wrong."""
    seen = np.array(list(scores.values()))
    return (seen.max() - np.array([scores[demos] for demos in sets])) / (np.ptp(seen) or 1)


def _fit_alpha(sets: list[Demos], losses: np.ndarray, similarity: np.ndarray) -> np.ndarray:
    """Least squares for loss[S, j] ~ sum over i in S of alpha[i] * E[i, j]. A row in none of the sets gets 0."""
    used = np.unique(np.concatenate(sets))
    design = np.vstack([similarity[used].T * np.isin(used, demos) for demos in sets])
    alpha = np.zeros(len(similarity))
    alpha[used] = np.linalg.lstsq(design, losses.ravel())[0]
    return alpha


def _predict_loss(alpha: np.ndarray, demos: Demos, similarity: np.ndarray) -> float:
    """The mean over the items, rounded so that the solver's last digits do not break ties."""
    return round(float((alpha[list(demos)] @ similarity[list(demos)]).mean()), 9)
