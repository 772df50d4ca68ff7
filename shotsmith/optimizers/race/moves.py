"""Where Race's candidates come from: fresh sets, and small changes to good ones."""

import numpy as np

from shotsmith.optimizers.subsets import MANY_LABELS, cover_labels
from shotsmith.optimizers.trials import Demos

COVERING = 0.7
"""The share of fresh sets that cover as many labels as they can. The rest let the evidence say otherwise."""

FROM_POOL, FROM_DONOR = 0.55, 0.3
"""The shares of mutants by where their new demo comes from. The rest only change the order."""


class Moves:
    """Draws sets that have an allowed size, repeat no demo, fit `max_length` and, if labels are many, cover them."""

    def __init__(
        self, labels: np.ndarray, lengths: np.ndarray, k: int | None, max_length: float, rng: np.random.Generator
    ) -> None:
        self.labels, self.lengths, self.max_length, self.rng = labels, lengths, max_length, rng
        most_that_fit = int((np.sort(lengths).cumsum() <= max_length).sum())
        self._label_count = len(np.unique(labels))
        most_wanted = int(np.clip(self._label_count, 12, 48))
        self.sizes = range(k, k + 1) if k is not None else range(1, max(1, min(most_that_fit, most_wanted)) + 1)

    def allows(self, demos: Demos) -> bool:
        """Whether a set from elsewhere keeps the rules."""
        distinct = len(set(demos) & set(range(len(self.labels)))) == len(demos)
        return distinct and len(demos) in self.sizes and self.lengths[list(demos)].sum() <= self.max_length

    def fresh(self) -> Demos:
        """A random set of a random allowed size."""
        size = self.sizes[self.rng.integers(len(self.sizes))]
        drawn = self.rng.choice(len(self.labels), min(len(self.labels), 4 * size), replace=False)
        if self.rng.random() < COVERING:
            drawn = drawn[np.argsort(place_in_label(self.labels[drawn]), kind="stable")]
        return self._within_rules(self.rng.permutation(drawn[:size]).tolist())

    def mutant(self, parent: Demos, donor: Demos) -> Demos:
        """The parent with one demo moved, swapped, added or dropped."""
        demos = list(parent)
        move, slot, place = self.rng.random(), self.rng.integers(len(demos)), self.rng.integers(len(demos))
        source = range(len(self.labels)) if move < FROM_POOL else donor
        newcomer = source[self.rng.integers(len(source))]
        size = len(demos) + int(self.rng.integers(-1, 2))
        if size < len(demos) and size in self.sizes:
            del demos[slot]
        elif move > FROM_POOL + FROM_DONOR or newcomer in demos:
            demos.insert(place, demos.pop(slot))
        elif size > len(demos) and size in self.sizes:
            demos.insert(place, newcomer)
        else:
            demos[slot] = newcomer
        return self._within_rules(demos)

    def _within_rules(self, demos: list[int]) -> Demos:
        while (lengths := self.lengths[demos]).sum() > self.max_length:
            shorter = np.setdiff1d(np.flatnonzero(self.lengths < lengths.max()), demos)
            if not shorter.size:
                break  # These are the shortest there are, and only rounding put them over.
            demos[lengths.argmax()] = int(self.rng.choice(shorter))
        if self._label_count > MANY_LABELS:
            return cover_labels(tuple(demos), self.labels, self.lengths, self.max_length)
        return tuple(demos)


def place_in_label(labels: np.ndarray) -> np.ndarray:
    """For each entry, how many earlier ones have its label."""
    return np.tril(labels[:, None] == labels, -1).sum(axis=1)
