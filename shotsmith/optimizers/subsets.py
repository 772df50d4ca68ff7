"""Demo sets chosen from embeddings alone, with no model call.

`vectors` has one unit-length row for each pool id. Each selector returns exactly `k` distinct ids whose `lengths` sum
to at most `max_length`, provided that the `k` shortest do.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from shotsmith.optimizers.trials import Demos

Lengths = Sequence[int] | np.ndarray | None

KMEANS_STEPS = 25

MANY_LABELS = 10
"""Up to this many, a search learns for itself which labels need a demo. With more, its sets must cover them."""


def grow(
    size: int, k: int, choose: Callable[[list[int], np.ndarray], int], lengths: Lengths, max_length: float
) -> Demos:
    """Pick `k` of `size` ids in turn. `choose(chosen, allowed)` is offered only ids that leave room for the rest."""
    costs = np.zeros(size) if lengths is None else np.asarray(lengths)
    free = np.ones(size, dtype=bool)
    chosen: list[int] = []
    for later in reversed(range(k)):
        shortest = np.partition(costs[free], later)
        room = max_length - costs[chosen].sum() - shortest[:later].sum()
        chosen.append(int(choose(chosen, np.flatnonzero(free & (costs <= max(room, shortest[later]))))))
        free[chosen[-1]] = False
    return tuple(chosen)


def cover_labels(demos: Demos, labels: np.ndarray, lengths: np.ndarray, max_length: float) -> Demos:
    """Swap each demo of a repeated label for the next row of a missing one that fits."""
    chosen = np.array(demos)
    for place, demo in enumerate(demos):
        if labels[demo] in labels[chosen[:place]]:
            room = max_length - lengths[chosen].sum() + lengths[demo]
            spare = np.flatnonzero(~np.isin(labels, labels[chosen]) & (lengths <= room))
            if spare.size:
                chosen[place] = spare[np.searchsorted(spare, demo) % spare.size]
    return tuple(chosen.tolist())


def clusters(vectors: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
    """Each row's cluster in `range(k)`, by k-means++ on cosines. None is empty, which scipy's does not promise."""
    seeds = [int(rng.integers(len(vectors)))]
    distance = np.full(len(vectors), np.inf)
    for _ in range(k - 1):
        # The floor keeps the draw defined when every row repeats a seed.
        distance = np.minimum(distance, 1 - vectors @ vectors[seeds[-1]]).clip(min=1e-12)
        seeds.append(rng.choice(len(vectors), p=distance / distance.sum()))

    groups = _assign(vectors, vectors[seeds])
    for _ in range(KMEANS_STEPS):
        previous, groups = groups, _assign(vectors, _centres(vectors, groups, k))
        if np.array_equal(previous, groups):
            break
    return groups


def _centres(vectors: np.ndarray, groups: np.ndarray, k: int) -> np.ndarray:
    sums = (groups == np.arange(k)[:, None]).astype(vectors.dtype) @ vectors
    return sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(min=1e-12)


def _assign(vectors: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Each row's nearest centre. A centre with no row takes the nearest one that another cluster can spare."""
    similarity = vectors @ centres.T
    groups = similarity.argmax(axis=1)
    for empty in np.setdiff1d(np.arange(len(centres)), groups):
        spare = np.flatnonzero(np.bincount(groups)[groups] > 1)
        groups[spare[similarity[spare, empty].argmax()]] = empty
    return groups


def members(groups: np.ndarray, group: int, allowed: np.ndarray) -> np.ndarray:
    """The allowed ids of a cluster, or all the allowed ids when the length limit rules out the whole cluster."""
    inside = allowed[groups[allowed] == group]
    return inside if inside.size else allowed


def central_cover(
    vectors: np.ndarray,
    k: int,
    labels: Sequence[int] | np.ndarray | None = None,
    *,
    lengths: Lengths = None,
    max_length: float = math.inf,
) -> Demos:
    """FEEDER's static set: one row for each label, commonest first, then further rows in proportion to the labels.

    Within a label each pick brings the mean of its picks nearest to the mean of its rows (herding), so the first is
    the most central row and later ones do not repeat it.
    """
    _, groups, counts = np.unique(
        np.zeros(len(vectors)) if labels is None else labels, return_inverse=True, return_counts=True
    )

    def choose(chosen: list[int], allowed: np.ndarray) -> int:
        taken = np.bincount(groups[chosen], minlength=len(counts))
        group = max(np.unique(groups[allowed]), key=lambda g: (taken[g] == 0, counts[g] / (taken[g] + 1)))
        picked = vectors[[row for row in chosen if groups[row] == group]]
        lacking = vectors[groups == group].mean(axis=0) * (len(picked) + 1) - picked.sum(axis=0)
        rows = members(groups, group, allowed)
        return rows[(vectors[rows] @ lacking).argmax()]

    return grow(len(vectors), k, choose, lengths, max_length)


def facility_location(vectors: np.ndarray, k: int, *, lengths: Lengths = None, max_length: float = math.inf) -> Demos:
    """Greedily maximise the sum, over the pool, of each row's similarity to its nearest demo. Quadratic in the rows."""
    similarity = _affinity(vectors)

    def choose(chosen: list[int], allowed: np.ndarray) -> int:
        served = similarity[chosen].max(axis=0, initial=0)
        return allowed[np.maximum(similarity[allowed], served).sum(axis=1).argmax()]

    return grow(len(vectors), k, choose, lengths, max_length)


def graph_cut(vectors: np.ndarray, k: int, *, lengths: Lengths = None, max_length: float = math.inf) -> Demos:
    """Greedily maximise the summed similarity between the demos and the other rows. Quadratic in the rows."""
    similarity = _affinity(vectors)
    degree = similarity.sum(axis=1)

    def choose(chosen: list[int], allowed: np.ndarray) -> int:
        gain = degree - 2 * similarity[chosen].sum(axis=0)
        return allowed[gain[allowed].argmax()]

    return grow(len(vectors), k, choose, lengths, max_length)


def _affinity(vectors: np.ndarray) -> np.ndarray:
    """Cosines moved into [0, 1]: both objectives are submodular only for weights that are not negative."""
    return (1 + vectors @ vectors.T) / 2


def auto_cot(
    vectors: np.ndarray, k: int, rng: np.random.Generator, *, lengths: Lengths = None, max_length: float = math.inf
) -> Demos:
    """Auto-CoT's selection: the member nearest the centre of each of `k` clusters."""
    groups = clusters(vectors, k, rng)
    centres = _centres(vectors, groups, k)

    def choose(chosen: list[int], allowed: np.ndarray) -> int:
        rows = members(groups, len(chosen), allowed)
        return rows[(vectors[rows] @ centres[len(chosen)]).argmax()]

    return grow(len(vectors), k, choose, lengths, max_length)
