"""Where Race's candidates come from: fresh sets, and small changes to good ones."""

import numpy as np

from shotsmith.optimizers.race.priors import Priors
from shotsmith.optimizers.subsets import MANY_LABELS, cover_labels
from shotsmith.optimizers.trials import Demos


class Moves:
    """Draws sets that have an allowed size, repeat no demo, fit `max_length` and, if labels are many, cover them."""

    def __init__(
        self,
        labels: np.ndarray,
        lengths: np.ndarray,
        k: int | None,
        max_length: float,
        rng: np.random.Generator,
        priors: Priors,
    ) -> None:
        self.labels, self.lengths, self.max_length, self.rng, self.priors = labels, lengths, max_length, rng, priors
        most_that_fit = int((np.sort(lengths).cumsum() <= max_length).sum())
        self._label_count = len(np.unique(labels))
        most_wanted = int(np.clip(self._label_count, *priors.most_demos))
        most = max(1, min(most_that_fit, most_wanted))
        self.sizes = range(k, k + 1) if k is not None else range(min(priors.fewest_demos, most), most + 1)

    def propose(self, ranking: list[Demos], *, mutate: bool) -> list[Demos]:
        """A round's new sets: fresh ones and, if asked, mutants of the best."""
        mutants, tops = self.priors.mutants if mutate else 0, (self.priors.parents, self.priors.leaders)
        parents, donors = (self.rng.integers(min(top, len(ranking)), size=mutants) for top in tops)
        changed = [self.mutant(ranking[parent], ranking[donor]) for parent, donor in zip(parents, donors, strict=True)]
        for step in range(1, self.priors.most_changes):
            start = step * mutants // self.priors.most_changes  # so that each number of changes is as common
            changed[start:] = [self.mutant(each, ranking[0]) for each in changed[start:]]
        return changed + [self.fresh() for _ in range(self.priors.proposals - mutants)]

    def allows(self, demos: Demos) -> bool:
        """Whether a set from elsewhere keeps the rules."""
        distinct = len(set(demos) & set(range(len(self.labels)))) == len(demos)
        return distinct and len(demos) in self.sizes and self.lengths[list(demos)].sum() <= self.max_length

    def fresh(self) -> Demos:
        """A random set of a random allowed size."""
        size = self.sizes[self.rng.integers(len(self.sizes))]
        if self.priors.uneven_labels:
            _, label, counts = np.unique(self.labels, return_inverse=True, return_counts=True)
            weights = (self.rng.exponential(size=len(counts)) / counts)[label]
            drawn = self.rng.choice(len(label), size, replace=False, p=weights / weights.sum())
            return self._within_rules(drawn.tolist())
        drawn = self.rng.choice(
            len(self.labels), min(len(self.labels), self.priors.covering_draws * size), replace=False
        )
        if self.rng.random() < self.priors.covering_share:
            drawn = drawn[np.argsort(place_in_label(self.labels[drawn]), kind="stable")]
        return self._within_rules(self.rng.permutation(drawn[:size]).tolist())

    def mutant(self, parent: Demos, donor: Demos) -> Demos:
        """The parent with one demo moved, swapped, added or dropped."""
        demos = list(parent)
        move, slot, place = self.rng.random(), self.rng.integers(len(demos)), self.rng.integers(len(demos))
        source = range(len(self.labels)) if move < self.priors.from_pool else donor
        newcomer = source[self.rng.integers(len(source))]
        size = len(demos) + int(self.rng.integers(-1, 2))
        if size < len(demos) and size in self.sizes:
            del demos[slot]
        elif move > self.priors.from_pool + self.priors.from_leader or newcomer in demos:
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
