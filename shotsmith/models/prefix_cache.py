"""Which slot of the key-value store holds each token of each prompt seen lately."""

import itertools
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

_ROOT = -1


@dataclass(slots=True)
class _Node:
    id: int
    last_step: int
    slot: int = -1


@dataclass
class Claim:
    """A request's share of one step. Its slots are known once the step is settled."""

    nodes: list[_Node]
    filled: int
    spare: list[_Node]

    def slots(self) -> list[int]:
        return [node.slot for node in (*self.nodes, *self.spare)]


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
        self._lent: list[_Node] = []
        self._unplaced: list[_Node] = []
        self.room = self.capacity

    def begin_step(self) -> None:
        self._step += 1
        self._unused += [node.slot for node in self._lent]
        self._lent = []
        self.room = self.capacity

    def claim(self, tokens: Sequence[int], spare: int, most_new: int) -> Claim | None:
        """Room for `tokens`, and for `spare` more in this step alone. Past `most_new` new tokens the rest waits.

        None means that they do not all fit: a prompt that could not be finished would be evicted and begun again.
        """
        path = self._find(tokens)
        needed = sum(node.last_step != self._step for _, node in path) + len(tokens) - len(path) + spare
        if needed > self.room:
            return None
        self.room -= needed
        for key, node in reversed(path):  # Leaves age before their roots.
            node.last_step = self._step
            self._once.pop(key, None)
            self._shared[key] = node
            self._shared.move_to_end(key)
        nodes = [node for _, node in path]
        for token in tokens[len(path) : len(path) + most_new]:
            parent = nodes[-1].id if nodes else _ROOT
            nodes.append(_Node(next(self._ids), self._step))
            self._once[parent, token] = nodes[-1]
        lent = [_Node(next(self._ids), self._step) for _ in range(spare)]
        self._lent += lent
        self._unplaced += nodes[len(path) :] + lent
        return Claim(nodes, len(path), lent)

    def settle(self) -> None:
        """Give the new tokens their slots. Doing so between claims would evict what a later claim needs."""
        for node in self._unplaced:
            node.slot = self._free_slot()
        self._unplaced = []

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
