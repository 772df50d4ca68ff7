"""FEEDER's necessity searches (Jin et al., Algorithms 2 and 3): drop the demos that no target needs.

docs/algorithms.md lists the departures from the paper.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, compress
from typing import Literal

import numpy as np

from shotsmith.optimizers.feeder.sufficiency import Fits, Mined, Passes, Steps, side_by_side, stand_ins
from shotsmith.optimizers.trials import Demos

Algorithm = Literal["exhaustive", "tournament"]

Group = frozenset[int]
"""Demos to remove together: a node of the paper's necessity tree."""

Removable = Callable[[list[Group]], Steps[list[Group]]]
"""Finds those of the groups that can go, each judged apart from the others."""


@dataclass(frozen=True)
class Pruned:
    demos: Demos
    """What is left, in its first order. This very set was checked right on every protected target."""

    complete: bool
    """False when `max_rounds` ended the search before it showed that no single demo can go."""

    protected: tuple[int, ...] = ()
    """The targets that were right with all the demos. Where there are none, the demos are left alone."""


def necessity(
    passes: Passes,
    demos: Demos,
    targets: Sequence[int],
    *,
    algorithm: Algorithm,
    rng: np.random.Generator,
    max_rounds: int | None = None,
    labels: Sequence[int] | None = None,
) -> Pruned:
    """Remove demos for as long as the targets that start right stay right. With `labels`, each class keeps a demo."""
    classes = [] if labels is None else list(_classes(demos, labels).values())
    search = _prune(demos, targets, classes, algorithm, rng.permutation(demos).tolist(), max_rounds)
    return next(side_by_side(passes, [search], 1))[0]


def prune_nodes(
    passes: Passes,
    mined: Mined,
    *,
    algorithm: Algorithm,
    rng: np.random.Generator,
    fits: Fits,
    max_rounds: int | None = None,
    targets: Sequence[int] | None = None,
    labels: Sequence[int] | None = None,
) -> Iterator[Mined]:
    """Run necessity on each node that fits. Yields the pool as it is, then after each batch that finishes a node.

    A node's targets are the removed rows that it stands for, or else `targets`. No class vanishes and the pool never
    empties. A pruned demo enters `covered_by` only if the rest of its node answers it right.
    """
    targets_of = _rows_stood_for(mined) if targets is None else dict.fromkeys(mined.nodes, targets)
    todo = {node: targets_of[node] for node in mined.nodes if len(targets_of.get(node, ())) and fits(node)}
    guarded = _share_out_classes(mined.nodes, todo, labels)
    nodes, covered_by = {node: node for node in mined.nodes}, dict(mined.covered_by)
    yield Mined(mined.nodes, mined.covered_by, complete=not todo)

    def prune(node: Demos, order: list[int]) -> Steps[tuple[Demos, Pruned, list[int]]]:
        pruned = yield from _prune(node, todo[node], guarded[node], algorithm, order, max_rounds)
        covered = yield from _answered(pruned.demos, [row for row in node if row not in pruned.demos])
        return node, pruned, covered + [row for row in pruned.protected if row in mined.covered_by]

    unproven = len(todo)
    searches = (prune(node, rng.permutation(node).tolist()) for node in todo)
    latest: dict[int, int] = {}
    for finished in side_by_side(passes, searches, len(todo)):
        for position, (node, pruned, covered) in finished.items():
            nodes[node] = pruned.demos
            unproven -= pruned.complete
            for row in covered:
                # Several nodes may cover a row. The last in the pool is recorded, whichever finishes first.
                if position >= latest.get(row, 0):
                    latest[row], covered_by[row] = position, pruned.demos
        yield Mined(list(filter(None, nodes.values())), dict(covered_by), complete=not unproven)


def most_checks(size: int, targets: int, algorithm: Algorithm, max_rounds: int | None) -> int:
    """An upper bound on distinct trials for one set, with the one that `prune_nodes` spends on each pruned demo."""
    prompts = 2**size
    if algorithm == "tournament":
        # A round on n demos tries n single removals and at most n - 1 unions, and removes at least one.
        prompts = min(prompts, 1 + sum(2 * n - 1 for n in range(size, 0, -1)[:max_rounds]))
    return prompts * targets + size


def _prune(
    demos: Demos,
    targets: Sequence[int],
    classes: list[set[int]],
    algorithm: Algorithm,
    order: list[int],
    max_rounds: int | None,
) -> Steps[Pruned]:
    """The rounds of either algorithm. One row of each of `classes` stays, and `order` seeds the pairing."""
    protected = tuple((yield from _answered(demos, targets)))
    if not protected:
        return Pruned(demos, complete=True)

    def without(group: Group) -> Demos:
        return tuple(row for row in demos if row not in group)

    def removable(groups: list[Group]) -> Steps[list[Group]]:
        left = {group: without(group) for group in groups}
        groups = [group for group in groups if not any(rows.isdisjoint(left[group]) for rows in classes)]
        # Targets go 1, 2, 4, ... at a time: a bad removal fails cheaply and a good one takes few batches.
        start = 0
        while groups and (batch := protected[start : 2 * start + 1]):
            passed = yield [(left[group], target) for group in groups for target in batch]
            groups = list(compress(groups, map(all, np.reshape(passed, (len(groups), -1)))))
            start += len(batch)
        return groups

    find_root = {"exhaustive": _exhaustive, "tournament": _tournament}[algorithm]
    rounds = 0
    while demos:
        if rounds == max_rounds:
            return Pruned(demos, False, protected)
        leaves = yield from removable([frozenset([row]) for row in order if row in demos])
        if not leaves:
            break
        demos = without((yield from find_root(leaves, removable)))
        rounds += 1
    return Pruned(demos, True, protected)


def _exhaustive(level: list[Group], removable: Removable) -> Steps[Group]:
    """Algorithm 2: try the union of every pair, and carry up the new nodes and the largest."""
    everything = frozenset().union(*level)
    if len(level) == 1 or (yield from removable([everything])):
        return everything  # no root can be larger
    tried = {everything, *level}
    while len(level) > 1:
        unions = list(dict.fromkeys(union for a, b in combinations(level, 2) if (union := a | b) not in tried))
        tried.update(unions)
        new = yield from removable(unions)
        level = list(dict.fromkeys([*new, max(new + level, key=len)]))
    return level[0]


def _tournament(level: list[Group], removable: Removable) -> Steps[Group]:
    """Algorithm 3: try the unions of disjoint pairs. A pair that fails sends up its larger node."""
    while len(level) > 1:
        pairs = list(zip(level[::2], level[1::2], strict=False))
        passed = yield from removable([a | b for a, b in pairs])
        level = [a | b if a | b in passed else max(a, b, key=len) for a, b in pairs] + level[2 * len(pairs) :]
    return level[0]


def _answered(demos: Demos, rows: Sequence[int]) -> Steps[list[int]]:
    passed = yield [(demos, int(row)) for row in rows]
    return [int(row) for row in compress(rows, passed)]


def _rows_stood_for(mined: Mined) -> dict[Demos, Sequence[int]]:
    """Each node's removed rows. After several rounds a row's stand-ins can lie in more than one node."""
    home = {row: position for position, node in enumerate(mined.nodes) for row in node}
    rows: dict[int, list[int]] = defaultdict(list)
    for row, demos in stand_ins(mined).items():
        for position in {home[demo] for demo in demos}:
            rows[position].append(row)
    return {mined.nodes[position]: removed for position, removed in rows.items()}


def _classes(demos: Demos, labels: Sequence[int] | None) -> dict[Hashable, set[int]]:
    """The demos of each class. With no labels they are all of one."""
    classes: dict[Hashable, set[int]] = defaultdict(set)
    for row in demos:
        classes[None if labels is None else labels[row]].add(row)
    return classes


def _share_out_classes(
    nodes: list[Demos], todo: dict[Demos, Sequence[int]], labels: Sequence[int] | None
) -> dict[Demos, list[set[int]]]:
    """Make one node answer for each class, so that nodes can be pruned apart. Untouched nodes are asked first."""
    taken: set[Hashable] = set()
    guarded = {}
    for node in sorted(nodes, key=todo.__contains__):
        classes = _classes(node, labels)
        guarded[node] = [rows for label, rows in classes.items() if label not in taken]
        taken.update(classes)
    return guarded
