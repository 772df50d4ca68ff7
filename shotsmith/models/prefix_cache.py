"""Which slot of the key-value store holds each token of each prompt seen lately."""

import itertools
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

_ROOT = -1


@dataclass(slots=True)
class _Node:
    id: int
    slot: int
    last_step: int


class PrefixCache:
    """A trie of tokens in a fixed number of slots.

    Eviction is segmented LRU: tokens read only once, such as an item's, go before shared ones, such as a demo set's.
    Nothing that the current step reads is evicted.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._ids = itertools.count()
        self._step = 0
        self.clear()

    def clear(self) -> None:
        # Keyed by the parent's id and the token. Ids are never reused, so an orphan is unreachable and ages out.
        self._once: OrderedDict[tuple[int, int], _Node] = OrderedDict()
        self._shared: OrderedDict[tuple[int, int], _Node] = OrderedDict()
        self._unused = list(reversed(range(self.capacity)))
        self._lent: list[int] = []
        self.room = self.capacity

    def begin_step(self) -> None:
        self._step += 1
        self._unused += self._lent
        self._lent = []
        self.room = self.capacity

    def claim(self, tokens: Sequence[int], spare: int, most_new: int) -> tuple[list[int], int, list[int]] | None:
        """Slots for `tokens`, how many of them are already filled, and `spare` more slots for this step alone.

        Past `most_new` new tokens the rest gets no slots. None means that the step has no room left.
        """
        path = self._find(tokens)
        new = tokens[len(path) : len(path) + most_new]
        needed = sum(node.last_step != self._step for _, node in path) + len(new) + spare
        if needed > self.room:
            return None
        self.room -= needed
        for key, node in reversed(path):  # Leaves age before their roots.
            node.last_step = self._step
            self._once.pop(key, None)
            self._shared[key] = node
            self._shared.move_to_end(key)
        slots = [node.slot for _, node in path]
        parent = path[-1][1].id if path else _ROOT
        for token in new:
            node = self._once[parent, token] = _Node(next(self._ids), self._free_slot(), self._step)
            slots.append(node.slot)
            parent = node.id
        lent = [self._free_slot() for _ in range(spare)]
        self._lent += lent
        return slots, len(path), lent

    def _find(self, tokens: Sequence[int]) -> list[tuple[tuple[int, int], _Node]]:
        path = []
        parent = _ROOT
        for token in tokens:
            key = (parent, token)
            node = self._shared.get(key) or self._once.get(key)
            if node is None:
                break
            path.append((key, node))
            parent = node.id
        return path

    def _free_slot(self) -> int:
        if self._unused:
            return self._unused.pop()
        crowded = len(self._once) > self.capacity // 8
        queues = (self._once, self._shared) if crowded else (self._shared, self._once)
        queue = next(queue for queue in queues if queue and next(iter(queue.values())).last_step != self._step)
        return queue.popitem(last=False)[1].slot
