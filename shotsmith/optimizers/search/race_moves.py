"""Where Race's candidates come from: fresh sets, and small changes to good ones."""

import numpy as np

from .checks import Demos

SAME_LABEL = 0.0
COVER = 0.7
MOVES = (0.5, 0.2, 0.3)


class Moves:
    """Draws sets that have an allowed size, repeat no demo and fit `max_length`."""

    def __init__(
        self, labels: np.ndarray, lengths: np.ndarray, k: int | None, max_length: float, rng: np.random.Generator
    ) -> None:
        self.labels, self.lengths, self.max_length, self.rng = labels, lengths, max_length, rng
        most_that_fit = int((np.sort(lengths).cumsum() <= max_length).sum())
        most_wanted = int(np.clip(len(np.unique(labels)), 12, 48))
        self.sizes = range(k, k + 1) if k is not None else range(1, max(1, min(most_that_fit, most_wanted)) + 1)

    def allows(self, demos: Demos) -> bool:
        """Whether a set from elsewhere keeps the rules."""
        distinct = len(set(demos) & set(range(len(self.labels)))) == len(demos)
        return distinct and len(demos) in self.sizes and self.lengths[list(demos)].sum() <= self.max_length

    def fresh(self) -> Demos:
        """A random set. Most cover as many labels as they can; the rest let the evidence say otherwise."""
        size = self.sizes[self.rng.integers(len(self.sizes))]
        drawn = self.rng.choice(len(self.labels), min(len(self.labels), 6 * size), replace=False)
        if self.rng.random() < COVER:
            labels = self.labels[drawn]
            earlier_of_its_label = np.tril(labels[:, None] == labels).sum(axis=1)
            drawn = drawn[np.argsort(earlier_of_its_label, kind="stable")]
        return self._shortened(self.rng.permutation(drawn[:size]).tolist())

    def mutant(self, parent: Demos, donor: Demos) -> Demos:
        """The parent with one demo moved, swapped, added or dropped. A newcomer is the donor's or the pool's."""
        demos = list(parent)
        move, slot, place = self.rng.random(), self.rng.integers(len(demos)), self.rng.integers(len(demos))
        newcomer = int(self.rng.integers(len(self.labels))) if move < MOVES[0] else donor[self.rng.integers(len(donor))]
        if move > 1 - MOVES[1] or newcomer in demos:
            demos.insert(place, demos.pop(slot))
        elif (size := len(demos) + self.rng.integers(-1, 2)) == len(demos) or size not in self.sizes:
            demos[slot] = newcomer
        elif size > len(demos):
            demos.insert(place, newcomer)
        else:
            del demos[slot]
        return self._shortened(demos)

    def _shortened(self, demos: list[int]) -> Demos:
        while (lengths := self.lengths[demos]).sum() > self.max_length:
            shorter = np.setdiff1d(np.flatnonzero(self.lengths < lengths.max()), demos)
            if not shorter.size:
                break  # These are the shortest there are, and only rounding put them over.
            demos[lengths.argmax()] = int(self.rng.choice(shorter))
        return tuple(demos)
