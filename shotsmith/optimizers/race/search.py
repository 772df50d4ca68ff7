"""Race: rounds of checks on the sets that a model of all the checks so far finds most promising."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shotsmith.optimizers.race.model import Model
from shotsmith.optimizers.race.moves import Moves, place_in_label
from shotsmith.optimizers.trials import Demos, ScoreTrials, Trial

MOST_ROUNDS = 12
SMALLEST_BATCH = 40
RANKED = 8

WAVE = 32
"""The usual number of requests in flight. Large rounds are whole waves, so that few threads idle at their end."""

MOST_CHECKS_AN_ITEM = 30
"""Past this, more checks fit the validation items' accidents and little else."""

PROPOSALS, MUTANTS = 150, 90
"""New sets that the model judges each round at no cost in checks, and how many are mutants in later rounds."""

OPTIMISM = 2.0
"""Sets are checked in order of their value plus this many deviations."""

SETTLING_CHECKS, SETTLING_PRIZES = (120, 400), (0.005, 0.035)
"""The race settles when the model's prize is below the line through these. Early on it takes surer signs."""

SETTLING_BATCH = 60
"""The checks of the last round, once the race has settled."""

Record = dict[Trial, float]


class Standing(NamedTuple):
    """The state of the race after a round."""

    ranking: list[Demos]
    """The leading sets, best first."""

    settled: bool
    """True on a last standing that leaves budget unspent because more checks are not worth their cost."""


def race(
    check: ScoreTrials,
    *,
    pool: int,
    items: int,
    k: int | None,
    remaining: Callable[[], int],
    rng: np.random.Generator,
    starts: Sequence[Demos] = (),
    pool_labels: np.ndarray | None = None,
    item_labels: np.ndarray | None = None,
    lengths: np.ndarray | None = None,
    max_length: float = math.inf,
) -> Iterator[Standing]:
    """Search for the best ordered set of demos, and yield the standing after each round.

    No batch holds more new trials than `remaining()`. Sets have `k` demos, or any number if it is None, and their
    `lengths` sum to at most `max_length`. Those of `starts` that keep these rules enter the first round.
    """
    if pool_labels is None or item_labels is None:
        pool_labels, item_labels = np.zeros(pool, int), np.zeros(items, int)
    lengths = np.ones(pool) if lengths is None else lengths
    moves = Moves(pool_labels, lengths, k, max_length, rng)
    model = Model(pool_labels, item_labels, lengths / (lengths.mean() or 1) * (k is None), starts)
    upcoming = _stratified(item_labels)
    limit = MOST_CHECKS_AN_ITEM * max(items, 10)
    record: Record = {}

    entrants = [*filter(moves.allows, starts), *(moves.fresh() for _ in range(2 * PROPOSALS))]
    queue = list(dict.fromkeys(entrants))
    ranking, settled = queue[:1], False
    done, left = 0, _rounds(max(0, min(remaining(), limit)))
    while left and (budget := min(remaining(), limit - len(record))) > 0:
        if done:
            yield Standing(ranking[:RANKED], settled=False)
        left = min(left, max(1, budget // SMALLEST_BATCH))
        batch = budget // left
        depth = max(1, min(items, _depth(batch, done, left), batch // 2))
        window, upcoming = upcoming[:depth].tolist(), np.roll(upcoming, -depth)

        # The leader goes first, then as many of the queue as the batch holds.
        entries = dict.fromkeys([ranking[0], *queue], window)
        room = min(budget, batch + depth // 2)
        if room > 3.5 * WAVE and left > 2:
            room = min(budget, WAVE * round(room / WAVE))
            field, trials = _fill(entries, record, room + depth - 1)
            del trials[room:]
        else:
            field, trials = _fill(entries, record, room)
        settled = budget < remaining() or 2 * len(trials) < batch
        raced = [*record, *trials]
        results = check(raced)  # all of them, since a new lowest score moves those that had no answer
        record = dict(zip(raced, results.scores, strict=True))
        done, left = done + 1, left - 1

        tried = list(dict.fromkeys(demos for demos, _ in raced))
        proposals = _propose(moves, ranking, mutate=2 * done > left) if left > 2 else []
        sets = list(dict.fromkeys(tried + proposals))
        belief = model.believe(sets, raced, results)
        ranking = _best_first(tried, belief.values[: len(tried)])
        queue = _best_first(sets, belief.values + OPTIMISM * belief.doubts)

        if left < 2:
            # The winner comes from the sets that have just had the most items.
            ranking.sort(key=lambda demos: demos not in field)
            queue = [demos for demos in queue if demos in field]
        elif belief.prize < np.interp(len(record), SETTLING_CHECKS, SETTLING_PRIZES, left=0):
            left, limit, queue = 1, min(limit, len(record) + SETTLING_BATCH), ranking
        if not left and k is None:
            equals = [demos for demos in ranking if demos in field and _gaps(ranking[0], demos, record).sum() <= 0]
            winner = min(equals, key=lambda demos: lengths[list(demos)].sum())
            ranking.sort(key=lambda demos: demos != winner)
    yield Standing(ranking[:RANKED], settled)


def _rounds(checks: int) -> int:
    """Each round ends in a wait, so a budget that affords eight rounds of four waves is spent in such rounds."""
    wide = round(checks / (4 * WAVE))
    return min(wide, MOST_ROUNDS) if wide >= 8 else max(1, math.isqrt(checks // 6))


def _depth(batch: int, done: int, left: int) -> int:
    """Items for each set this round. Batches of 60 go geometrically from 30 sets on 2 items to 3 sets on 20."""
    scale = math.sqrt(max(1, batch / 60))
    first, last = 2 * scale, batch / (3 * scale)
    progress = done / (done + left - 1) if done + left > 1 else 0.5
    return int(first * (last / first) ** progress)


def _fill(entries: dict[Demos, list[int]], record: Record, room: int) -> tuple[set[Demos], list[Trial]]:
    """The entries, in order, whose new trials fit in `room`, and those trials."""
    field: set[Demos] = set()
    trials: list[Trial] = []
    for demos, window in entries.items():
        new = [(demos, item) for item in window if (demos, item) not in record]
        if len(trials) + len(new) > room:
            break
        field.add(demos)
        trials += new
    return field, trials


def _propose(moves: Moves, ranking: list[Demos], *, mutate: bool) -> list[Demos]:
    """Fresh sets, and mutants of the top four that may borrow a demo from the top eight."""
    mutants = MUTANTS if mutate else 0
    parents, donors = (moves.rng.integers(min(top, len(ranking)), size=mutants) for top in (4, 8))
    changed = [moves.mutant(ranking[parent], ranking[donor]) for parent, donor in zip(parents, donors, strict=True)]
    return changed + [moves.fresh() for _ in range(PROPOSALS - mutants)]


def _gaps(leader: Demos, other: Demos, record: Record) -> np.ndarray:
    """The leader's score less the other's, on each item that both have had."""
    shared = [item for demos, item in record if demos == other and (leader, item) in record]
    return np.array([record[leader, item] - record[other, item] for item in shared])


def _best_first(sets: list[Demos], values: np.ndarray) -> list[Demos]:
    return [sets[index] for index in np.argsort(-values, kind="stable")]


def _stratified(labels: np.ndarray) -> np.ndarray:
    """The items in an order that keeps the labels' proportions in every stretch."""
    _, label, counts = np.unique(labels, return_inverse=True, return_counts=True)
    return np.argsort((place_in_label(labels) + 0.5) / counts[label], kind="stable")
