"""The search among versions of the instructions: propose, halve on shared items, and test against the user's own."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shotsmith.optimizers.confirmation import is_gain, z_score

OWN = 0
"""The user's version."""
MOST_GENERATIONS = 8

Score = Callable[[Sequence[int], int], np.ndarray]
"""Some versions' scores on the first so many items, as a table. A check that was made before is free."""
Propose = Callable[[int], list[int]]
"""New versions, written from the mistakes of this one."""

_START_SHARE = 0.5  # of the checks: past it no generation starts
_MOST_SHARE = 0.8  # and past this even a promising test ends
_FIRST_ITEMS = (6, 30)  # between these, a fortieth of the checks
_CHECKS_A_FIRST_ITEM = 40
_LOOK = 16  # items between looks
_HOPELESS, _PROMISING = -1.0, 1.0  # leads, in standard errors


class Standing(NamedTuple):
    best: int
    """The user's version, unless another has beaten it."""
    lead: float
    """Its mean lead over the user's. The items chose it, so this is too hopeful."""
    items: int
    tried: int


def search(
    score: Score, propose: Propose, items: int, remaining: Callable[[], float], patience: int
) -> Iterator[Standing]:
    """Yield the standing after each generation. It ends after `patience` in a row that change nothing."""
    checks = remaining()
    table = _Table(score, items, lambda: remaining() - (1 - _MOST_SHARE) * checks)
    first = int(np.clip(checks // _CHECKS_A_FIRST_ITEM, *_FIRST_ITEMS))
    standing, parent, misses = Standing(OWN, 0.0, 0, 0), OWN, 0
    for _ in range(MOST_GENERATIONS):
        if misses >= patience or remaining() < max((1 - _START_SHARE) * checks, 4 * first):
            return
        if not (field := propose(parent)):
            return
        standing, misses = standing._replace(tried=standing.tried + len(field)), misses + 1
        # A version that is merely ahead is built on, so that gains too small to prove can add up.
        if (winner := _halve(table, field, parent, first)) != parent:
            parent, leads = winner, _test(table, winner, standing.tried)
            if is_gain(leads, standing.tried) and table.leads(winner, standing.best, len(leads)).sum() > 0:
                standing, misses = Standing(winner, float(leads.mean()), len(leads), standing.tried), 0
            elif leads.sum() <= 0 or standing.best != OWN:
                parent = standing.best
        yield standing


class _Table:
    """Scores on as many of the items asked for as the checks allow."""

    def __init__(self, score: Score, items: int, remaining: Callable[[], float]) -> None:
        self._score, self._items, self._remaining = score, items, remaining
        self.had: Counter[int] = Counter()

    def scores(self, versions: Sequence[int], items: int) -> np.ndarray:
        items, room = min(items, self._items), max(0, self._remaining())
        while sum(max(0, items - self.had[version]) for version in set(versions)) > room:
            items -= 1
        self.had |= Counter(dict.fromkeys(versions, items))
        return self._score(versions, items) if items else np.zeros((len(versions), 0))

    def leads(self, version: int, other: int, items: int) -> np.ndarray:
        ours, theirs = self.scores([version, other], items)
        return ours - theirs


def _halve(table: _Table, field: list[int], parent: int, items: int) -> int:
    """The best of the field, or their parent if none is ahead of it."""
    for _ in range(max(2, math.ceil(math.log2(len(field))))):
        theirs, *rows = table.scores([parent, *field], items)
        leads = {version: row - theirs for version, row in zip(field, rows, strict=True)}
        ranked = sorted(field, key=lambda version: -leads[version].sum())
        field = [each for each in ranked[: math.ceil(len(field) / 2)] if z_score(leads[each]) > _HOPELESS]
        if not field:
            return parent
        items *= 2
    return field[0] if leads[field[0]].sum() > 0 else parent


def _test(table: _Table, version: int, tried: int) -> np.ndarray:
    """Its leads over the user's version, on more items for as long as they promise a gain that is not yet sure."""
    leads = table.leads(version, OWN, table.had[version])
    while not is_gain(leads, tried):
        seen, leads = len(leads), table.leads(version, OWN, len(leads) + _LOOK)
        if len(leads) == seen or z_score(leads) < _PROMISING:
            break
    return leads
