"""Race: rounds of checks on the sets that a model of all the checks so far finds most promising."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .checks import Check, Demos, Results, Trial
from .race_model import Model
from .race_moves import Moves, place_in_label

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

BASELINE_ITEMS = 20
"""How many of the winner's items a baseline gets when it is plainly behind."""

Record = dict[Trial, tuple[float, float, int]]


class Standing(NamedTuple):
    """The state of the race after a round."""

    ranking: list[Demos]
    """The leading sets, best first. Baselines are not among them."""

    settled: bool
    """True on a last standing that leaves budget unspent because more checks are not worth their cost."""


def race(
    check: Check,
    *,
    pool: int,
    items: int,
    k: int | None,
    remaining: Callable[[], int],
    rng: np.random.Generator,
    baselines: Sequence[Demos] = ((),),
    starts: Sequence[Demos] = (),
    pool_labels: np.ndarray | None = None,
    item_labels: np.ndarray | None = None,
    lengths: np.ndarray | None = None,
    max_length: float = math.inf,
) -> Iterator[Standing]:
    """Search for the best ordered set of demos, and yield the standing after each round.

    No batch holds more new trials than `remaining()`. Sets have `k` demos, or any number if it is None, and their
    `lengths` sum to at most `max_length`. Those of `starts` that keep these rules enter the first round.
    `baselines` cannot win: they are checked on some of the winner's items, so that the caller can compare them.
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
    queue = [demos for demos in dict.fromkeys(entrants) if demos not in baselines] or entrants[:1]
    ranking, settled = queue[:1], False
    done, left = 0, _rounds(max(0, min(remaining(), limit)))
    while left and (budget := min(remaining(), limit - len(record))) > 0:
        if done:
            yield Standing(ranking[:RANKED], settled=False)
        left = min(left, max(1, budget // SMALLEST_BATCH))
        guests = baselines if left <= 2 else ()
        reserved = min(BASELINE_ITEMS * len(baselines), budget // 4) if left > 1 else 0
        batch = (budget - reserved) // left
        depth = max(1, min(items, _depth(batch, done, left), batch // (2 + len(guests))))
        window, upcoming = upcoming[:depth].tolist(), np.roll(upcoming, -depth)

        # The leader goes first, then any baselines, then as many of the queue as the batch holds.
        entries = {ranking[0]: window}
        for demos in [*guests, *queue]:
            entries.setdefault(demos, _share(window, _gaps(ranking[0], demos, record)) if demos in guests else window)
        room = min(budget, batch + depth // 2 + (reserved if guests else 0))
        if room > 3.5 * WAVE and left > 2:
            room = min(budget, WAVE * round(room / WAVE))
            field, trials = _fill(entries, record, room + depth - 1)
            del trials[room:]
        else:
            field, trials = _fill(entries, record, room)
        settled = budget < remaining() or 2 * len(trials) < batch
        if trials:
            record.update(zip(trials, zip(*check(trials), strict=True), strict=True))
        done, left = done + 1, left - 1

        raced = [trial for trial in record if trial[0] not in baselines or trial[0] == ranking[0]]
        tried = list(dict.fromkeys(demos for demos, _ in raced))
        proposals = _propose(moves, ranking, mutate=2 * done > left) if left > 2 else []
        sets = list(dict.fromkeys(tried + [demos for demos in proposals if demos not in baselines]))
        belief = model.believe(sets, raced, Results(*map(np.array, zip(*map(record.get, raced), strict=True))))
        ranking = _best_first(tried, belief.values[: len(tried)])
        queue = _best_first(sets, belief.values + OPTIMISM * belief.doubts)

        if left < 2:
            # The winner must have met the baselines, so it comes from the sets that have just raced.
            ranking.sort(key=lambda demos: demos not in field)
            queue = [demos for demos in queue if demos in field]
        elif belief.prize < np.interp(len(record), SETTLING_CHECKS, SETTLING_PRIZES, left=0):
            left, limit, queue = 1, min(limit, len(record) + BASELINE_ITEMS * (3 + len(baselines))), ranking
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


def _share(window: list[int], gaps: np.ndarray) -> list[int]:
    """A baseline's items: the whole window if it is within a standard error of the leader, else what it is owed."""
    close = gaps.size and gaps.mean() <= gaps.std() / math.sqrt(gaps.size)
    return window if close else window[: max(0, BASELINE_ITEMS - gaps.size)]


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
    return np.array([record[leader, item][0] - record[other, item][0] for item in shared])


def _best_first(sets: list[Demos], values: np.ndarray) -> list[Demos]:
    return [sets[index] for index in np.argsort(-values, kind="stable")]


def _stratified(labels: np.ndarray) -> np.ndarray:
    """The items in an order that keeps the labels' proportions in every stretch."""
    _, label, counts = np.unique(labels, return_inverse=True, return_counts=True)
    return np.argsort((place_in_label(labels) + 0.5) / counts[label], kind="stable")
