"""FEEDER's sufficiency tree (Jin et al., Algorithm 1), its incremental update and its audit.

Item ids and pool ids are the same rows here, and `labels` is indexed by row id. docs/algorithms.md lists the
departures from the paper.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import TypeVar

import numpy as np

from shotsmith.optimizers.trials import Demos, Trial

T = TypeVar("T")

Passes = Callable[[Sequence[Trial]], np.ndarray]
"""Whether each trial is answered right. A repeated trial is free. It raises when the budget ends."""

Fits = Callable[[Demos], bool]
"""Whether these demos fit the model's context."""

Steps = Generator[list[Trial], list[bool], T]
"""One small search, written as if it ran alone: it yields the trials that it needs next and is sent which pass."""

CHUNK = 256
MOST_CHUNKS = 64
"""Callers copy their state after each batch, so a bound on the number of chunks keeps their time linear."""


@dataclass(frozen=True)
class Mined:
    """A pool, valid at whatever step the search stopped."""

    nodes: list[Demos]
    """The kept rows, grouped as the tree left them."""

    covered_by: dict[int, Demos]
    """For each removed row, the demos that it was checked right with. They may since have been removed themselves."""

    complete: bool = True
    """False while a necessity search is under way, and after one that met its cap on rounds."""

    @property
    def kept(self) -> list[int]:
        return sorted(chain.from_iterable(self.nodes))


def side_by_side(
    passes: Passes, searches: Iterable[Steps[T]], count: int, chunk: int = CHUNK
) -> Iterator[dict[int, T]]:
    """Run `count` searches in shared batches, a chunk at a time. Yields results, by position, as soon as they exist."""
    size = max(chunk, count // MOST_CHUNKS)
    waiting = iter(searches)
    for start in range(0, count, size):
        running = dict(zip(range(start, start + size), waiting, strict=False))
        passed: dict[int, list[bool]] = {}
        while running:
            wanted, finished = {}, {}
            for position, search in running.items():
                try:
                    wanted[position] = search.send(passed[position]) if passed else next(search)
                except StopIteration as end:
                    finished[position] = end.value
            if finished:
                yield finished
            batch = list(chain.from_iterable(wanted.values()))
            answers = iter(passes(batch) if batch else ())
            passed = {position: [bool(next(answers)) for _ in trials] for position, trials in wanted.items()}
            running = {position: running[position] for position in wanted}


def sufficiency(
    passes: Passes,
    rows: Sequence[int],
    *,
    depth: int | None = 1,
    rounds: int = 1,
    rng: np.random.Generator,
    fits: Fits = lambda demos: True,
    chunk: int = CHUNK,
    require_gain: bool = False,
    labels: Sequence[int] | None = None,
) -> Iterator[Mined]:
    """Yield the pool with every row kept, then again after each batch that settles a pair.

    Each of `rounds` shuffles the kept rows and climbs `depth` levels of the tree; `None` climbs to the root.
    """
    mined = Mined([(int(row),) for row in rows], {})
    yield mined
    for _ in range(rounds):
        nodes: dict[int, Demos] = dict(enumerate((row,) for row in rng.permutation(mined.kept).tolist()))
        covered_by = dict(mined.covered_by)
        climbing = list(nodes)
        for _ in range(_levels(len(nodes), depth)):
            climbing = [key for key in climbing if key in nodes and fits(nodes[key])]
            pairs = list(zip(climbing[::2], climbing[1::2], strict=False))
            anchors = _anchors(nodes, pairs, labels)
            contests = (_contest(nodes[left], nodes[right], anchors, require_gain) for left, right in pairs)
            for finished in side_by_side(passes, contests, len(pairs), chunk):
                for position, (parent, removed) in finished.items():
                    left, right = pairs[position]
                    nodes[left] = parent
                    del nodes[right]
                    covered_by.update(dict.fromkeys(removed, parent))
                mined = Mined(list(nodes.values()), dict(covered_by))
                yield mined


def _levels(rows: int, depth: int | None) -> int:
    height = max(rows - 1, 0).bit_length()
    return height if depth is None else min(depth, height)


def _anchors(nodes: dict[int, Demos], pairs: list[tuple[int, int]], labels: Sequence[int] | None) -> set[int]:
    """One row that must survive this level, for each class that could otherwise vanish.

    They are fixed before any check, so that no pair's outcome depends on another's.
    """
    if labels is None:
        return set()
    paired = set(chain.from_iterable(pairs))
    safe = {labels[row] for key, node in nodes.items() if key not in paired for row in node}
    for left, right in pairs:  # at most one node of a pair goes
        safe |= {labels[row] for row in nodes[left]} & {labels[row] for row in nodes[right]}
    return set({labels[row]: row for node in nodes.values() for row in node if labels[row] not in safe}.values())


def _contest(left: Demos, right: Demos, anchors: set[int], require_gain: bool) -> Steps[tuple[Demos, Demos]]:
    """The pair's parent, and the rows removed. The smaller node wins when both suffice, so it is tried first."""
    small, large = sorted((left, right), key=len)
    for demos, targets in ((small, large), (large, small)):
        if anchors.isdisjoint(targets) and (yield from _suffices(demos, targets, require_gain)):
            return demos, targets
    return left + right, ()


def _suffices(demos: Demos, targets: Demos, require_gain: bool) -> Steps[bool]:
    for target in targets:
        if require_gain and all((yield [((), target)])):
            return False
        if not all((yield [(demos, target)])):
            return False
    return True


def most_checks(rows: int, *, depth: int | None, rounds: int, require_gain: bool) -> int:
    """An upper bound on distinct trials: a row is a target at most once a level, and once with no demos."""
    return rows * (rounds * _levels(rows, depth) + require_gain)


def expected_checks(rows: int, *, depth: int | None, rounds: int, require_gain: bool) -> int:
    """About how many distinct trials a model takes that is right half of the time, at random."""
    target_passes, target_cost = (0.25, 1.5) if require_gain else (0.5, 1.0)
    kept, checks = float(rows), 0.0
    for _ in range(rounds):
        nodes, size = kept, 1.0
        for _ in range(_levels(round(kept), depth)):
            suffices = target_passes**size
            one_direction = target_cost * (1 - suffices) / (1 - target_passes)
            nodes /= 2
            checks += nodes * one_direction * (2 - suffices)
            size *= 1 + (1 - suffices) ** 2
        kept = nodes * size
    return min(round(checks), most_checks(rows, depth=depth, rounds=rounds, require_gain=require_gain))


def update(
    passes: Passes,
    previous_kept: Sequence[int],
    covered_by: dict[int, Demos],
    rows: Sequence[int],
    *,
    nearest: Callable[[Sequence[int], Sequence[int]], Sequence[int]],
    chunk: int = CHUNK,
    require_gain: bool = False,
    labels: Sequence[int] | None = None,
) -> Iterator[Mined]:
    """Bring a pool up to date with today's `rows`. Every node of the result is a single row.

    A new row, or one whose coverer is gone, is tried with the kept row that `nearest(rows, kept)` names, and is kept
    unless that suffices. When none of the old pool is left there is nothing to try them with, and all are kept.
    """
    present = dict.fromkeys(map(int, rows))
    pool = present.keys() & previous_kept
    intact = {demos for demos in set(covered_by.values()) if all(row in present for row in demos)}
    covered = {row: demos for row, demos in covered_by.items() if row in present and demos in intact}
    if labels is not None:
        # One row comes back for each class that the pool lacks; the later entry wins, so an uncovered row if any.
        returning = {labels[row]: row for row in sorted(present, key=lambda row: row not in covered)}
        pool |= {returning[label] for label in returning.keys() - {labels[row] for row in pool}}
        covered = {row: demos for row, demos in covered.items() if row not in pool}

    nodes: dict[int, Demos] = {row: (row,) for row in present if row not in covered}
    yield Mined(list(nodes.values()), dict(covered))

    pending = [row for row in nodes if row not in pool]
    if not pool or not pending:
        return
    coverers = [(int(row),) for row in nearest(pending, sorted(pool))]
    searches = (_suffices(demos, (row,), require_gain) for demos, row in zip(coverers, pending, strict=True))
    for finished in side_by_side(passes, searches, len(pending), chunk):
        for position, suffices in finished.items():
            if suffices:
                covered[pending[position]] = coverers[position]
                del nodes[pending[position]]
        yield Mined(list(nodes.values()), dict(covered))


def stand_ins(mined: Mined) -> dict[int, Demos]:
    """For each removed row, the kept rows that stand for it, following `covered_by` transitively."""
    kept = set(mined.kept)

    @cache
    def resolve(demos: Demos) -> Demos:
        parts = ((row,) if row in kept else resolve(mined.covered_by.get(row, ())) for row in demos)
        return tuple(dict.fromkeys(chain.from_iterable(parts)))

    return {row: resolve(demos) for row, demos in sorted(mined.covered_by.items())}


def audit_trials(mined: Mined, fits: Fits) -> list[Trial]:
    """The trials that test what the tree assumes. A row whose stand-ins do not fit in one prompt has none."""
    fits = cache(fits)
    return [(demos, row) for row, demos in stand_ins(mined).items() if fits(demos)]
