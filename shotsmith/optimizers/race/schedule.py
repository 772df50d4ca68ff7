"""How Race divides its checks into rounds, and each round between sets and items."""

import math
from collections.abc import Callable, Collection, Sequence

import numpy as np

from shotsmith.optimizers.race.moves import place_in_label
from shotsmith.optimizers.race.priors import Priors
from shotsmith.optimizers.trials import Demos, Trial


class Schedule:
    """Rounds with equal shares of the budget, which go from many sets on few items to few sets on many."""

    def __init__(
        self, remaining: Callable[[], int], item_labels: np.ndarray, priors: Priors, most_rounds: float = math.inf
    ) -> None:
        self._remaining, self._priors, self._items = remaining, priors, _stratified(item_labels)
        self._useful_checks = priors.most_checks_an_item * max(len(item_labels), priors.fewest_items_counted)
        self.done, self.left, self.settled = 0, int(min(_rounds(self.budget(), priors), most_rounds)), False

    def budget(self) -> int:
        """The checks that are both affordable and worth making."""
        return max(0, min(self._remaining(), self._useful_checks))

    def next_round(
        self, budget: int, queue: Sequence[Demos], made: Collection[Trial]
    ) -> tuple[set[Demos], list[Trial]]:
        """As many sets from the head of the queue as the round pays for, and their new trials on the next items."""
        self.left = min(self.left, max(1, budget // self._priors.smallest_round))
        share = budget // self.left
        depth = max(1, min(len(self._items), self._items_a_set(share), share // 2))
        items, self._items = self._items[:depth].tolist(), np.roll(self._items, -depth)

        size, overhang, wave = min(budget, share + depth // 2), 0, self._priors.wave
        if size > (self._priors.wide_round_waves - 0.5) * wave and self.left > 2:
            # Whole waves leave no thread idle. The last set is cut short to fit.
            size, overhang = min(budget, wave * round(size / wave)), depth - 1
        entrants, trials = _fill(queue, items, made, size + overhang)
        del trials[size:]

        self.settled = budget < self._remaining() or 2 * len(trials) < share
        self._useful_checks -= len(trials)
        self.done, self.left = self.done + 1, self.left - 1
        return entrants, trials

    def end_early(self) -> None:
        """Leave one more round, of the usual size at most."""
        self.left, self._useful_checks = 1, min(self._useful_checks, self._priors.usual_round)

    def _items_a_set(self, checks: int) -> int:
        """Rounds of 60 checks go geometrically from 30 sets on 2 items to 3 sets on 20."""
        scale = math.sqrt(max(1, checks / self._priors.usual_round))
        first, last = self._priors.first_round_items * scale, checks / (self._priors.last_round_sets * scale)
        progress = self.done / (self.done + self.left - 1) if self.done + self.left > 1 else 0.5
        return int(first * (last / first) ** progress)


def _rounds(checks: int, priors: Priors) -> int:
    wide, (fewest, most) = round(checks / (priors.wide_round_waves * priors.wave)), priors.wide_rounds
    return min(wide, most) if wide >= fewest else max(1, math.isqrt(checks // priors.narrow_round_ratio))


def _fill(
    queue: Sequence[Demos], items: list[int], made: Collection[Trial], size: int
) -> tuple[set[Demos], list[Trial]]:
    entrants: set[Demos] = set()
    trials: list[Trial] = []
    for demos in dict.fromkeys(queue):
        new = [(demos, item) for item in items if (demos, item) not in made]
        if len(trials) + len(new) > size:
            break
        entrants.add(demos)
        trials += new
    return entrants, trials


def _stratified(labels: np.ndarray) -> np.ndarray:
    """The items in an order that keeps the labels' proportions in every stretch."""
    _, label, counts = np.unique(labels, return_inverse=True, return_counts=True)
    return np.argsort((place_in_label(labels) + 0.5) / counts[label], kind="stable")
