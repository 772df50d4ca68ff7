"""Which slot of the key-value store holds each token of each prompt seen lately."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

_NONE = -1


class Claim(NamedTuple):
    """A request's share of one step: its tokens' slots, of which the first `filled` were cached, and its spare ones."""

    slots: np.ndarray
    filled: int
    spare: list[int]


class PrefixCache:
    """A trie of tokens in a fixed number of slots.

    Eviction is segmented LRU: tokens read only once, such as an item's, go before shared ones, such as a demo set's.
    Nothing that the current step reads is evicted.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._new_ids = itertools.count()
        self._step = 1
        self.clear()

    def clear(self) -> None:
        # Keyed by the parent's id and the token. Ids are never reused, so an orphan is unreachable and ages out.
        self._children: dict[tuple[int, int], int] = {}
        self._keys: dict[int, tuple[int, int]] = {}
        self._ids = np.full(self.capacity, _NONE)
        self._last_step = np.zeros(self.capacity, int)
        self._shared = np.zeros(self.capacity, bool)
        # The slots and ids of this step's claims. A reply extends its last claim, and need not walk the trie again.
        self._paths: dict[tuple[int, ...], tuple[np.ndarray, np.ndarray]] = {}
        self.begin_step()

    def begin_step(self) -> None:
        self._step += 1
        self._last_paths, self._paths = self._paths, {}
        self._victims = self._in_order_of_eviction()
        self._room = self.capacity

    def claim(self, tokens: Sequence[int], spare: int, most_new: int) -> Claim | None:
        """Room for `tokens`, and for `spare` more in this step alone. Past `most_new` new tokens the rest waits.

        None means that they do not all fit: a prompt that could not be finished would be evicted and begun again.
        """
        found = self._find(tokens)
        needed = int((self._last_step[found] != self._step).sum()) + len(tokens) - len(found) + spare
        if needed > self._room:
            return None
        self._room -= needed
        self._last_step[found], self._shared[found] = self._step, True
        parent = int(self._ids[found[-1]]) if len(found) else _NONE
        added = []
        for token in tokens[len(found) : len(found) + most_new]:
            added.append(slot := self._evict())
            self._keys[slot], self._children[parent, token] = (parent, token), slot
            self._ids[slot] = parent = next(self._new_ids)
        slots = np.append(found, np.array(added, int))
        self._paths[tuple(tokens[: len(slots)])] = slots, self._ids[slots]
        return Claim(slots, len(found), [self._evict() for _ in range(spare)])

    def _find(self, tokens: Sequence[int]) -> np.ndarray:
        slots, ids = self._last_paths.get(tuple(tokens[:-1]), (np.empty(0, int),) * 2)
        slots = slots[np.logical_and.accumulate(self._ids[slots] == ids)]
        parent = self._ids[slots[-1]] if len(slots) else _NONE
        further = []
        for token in tokens[len(slots) :]:
            if (slot := self._children.get((parent, token))) is None:
                break
            further.append(slot)
            parent = self._ids[slot]
        return np.append(slots, np.array(further, int))

    def _evict(self) -> int:
        slot = next(slot for slot in self._victims if self._last_step[slot] != self._step)
        if slot in self._keys:
            del self._children[self._keys.pop(slot)]
        self._ids[slot], self._last_step[slot], self._shared[slot] = _NONE, self._step, False
        return slot

    def _in_order_of_eviction(self) -> Iterator[int]:
        """Empty slots come first. The last step's come last, since its requests are likely to go on."""
        empty = self._ids == _NONE
        yield from map(int, np.flatnonzero(empty))
        crowded = (~self._shared & ~empty).sum() > self.capacity // 8
        # Leaves have the later ids, and go before their roots.
        order = np.lexsort((-self._ids, self._last_step, self._shared == crowded, self._last_step >= self._step - 1))
        yield from map(int, order)
