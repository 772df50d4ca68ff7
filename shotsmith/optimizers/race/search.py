"""Race: rounds of checks on the sets that a model of all the checks so far finds most promising."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shotsmith.optimizers.race.model import Model
from shotsmith.optimizers.race.moves import Moves
from shotsmith.optimizers.race.priors import PRIORS, Priors
from shotsmith.optimizers.race.schedule import Schedule
from shotsmith.optimizers.trials import Demos, ScoreTrials, Trial

MOST_CHECKS_AN_ITEM = PRIORS.most_checks_an_item


class Standing(NamedTuple):
    ranking: list[Demos]  # the leading sets, best first
    settled: bool  # true on a last standing that leaves budget unspent because more checks are not worth their cost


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
    most_rounds: float = math.inf,
    priors: Priors = PRIORS,
) -> Iterator[Standing]:
    """Search for the best ordered set of demos, and yield the standing after each round. docs/race.md has the steps.

    No batch holds more new trials than `remaining()`. Sets have `k` demos, or any number if it is None, and their
    `lengths` sum to at most `max_length`. Those of `starts` that keep these rules enter the first round.
    """
    if pool_labels is None or item_labels is None:
        pool_labels, item_labels = np.zeros(pool, int), np.zeros(items, int)
    lengths = np.ones(pool) if lengths is None else lengths
    moves = Moves(pool_labels, lengths, k, max_length, rng, priors)
    model = Model(pool_labels, item_labels, lengths, lengths / (lengths.mean() or 1) * (k is None), starts, priors)
    schedule = Schedule(remaining, item_labels, priors, most_rounds)
    scores: dict[Trial, float] = {}

    queue = [*filter(moves.allows, starts), *(moves.fresh() for _ in range(priors.first_proposals))]
    ranking = queue[:1]
    while schedule.left and (budget := schedule.budget()):
        if schedule.done:
            yield Standing(ranking[: priors.leaders], settled=False)
        entrants, new = schedule.next_round(budget, [ranking[0], *queue], scores)
        trials = [*scores, *new]  # the old ones are free, and a new lowest score moves those that had no answer
        results = check(trials)
        scores = dict(zip(trials, results.scores, strict=True))

        checked = list(dict.fromkeys(demos for demos, _ in trials))
        proposals = moves.propose(ranking, mutate=2 * schedule.done > schedule.left) if schedule.left > 2 else []
        sets = list(dict.fromkeys(checked + proposals))
        posterior = model.fit(sets, trials, results)
        ranking = _best_first(checked, posterior.means[: len(checked)])
        queue = _best_first(sets, posterior.means + priors.optimism * posterior.sds)

        if schedule.left < 2:
            ranking.sort(key=lambda demos: demos not in entrants)
            queue = [demos for demos in queue if demos in entrants]
        elif posterior.expected_gain < np.interp(len(scores), priors.settling_checks, priors.settling_gains, left=0):
            schedule.end_early()
            queue = ranking
    if k is None and not schedule.left:
        tied = [demos for demos in ranking if demos in entrants and _lead(ranking[0], demos, scores) <= 0]
        shortest = min(tied, key=lambda demos: lengths[list(demos)].sum())
        ranking.sort(key=lambda demos: demos != shortest)
    yield Standing(ranking[: priors.leaders], schedule.settled)


def _best_first(sets: list[Demos], values: np.ndarray) -> list[Demos]:
    return [sets[index] for index in np.argsort(-values, kind="stable")]


def _lead(leader: Demos, other: Demos, scores: dict[Trial, float]) -> float:
    """The leader's total score less the other's, on the items that both have had."""
    shared = [item for demos, item in scores if demos == other and (leader, item) in scores]
    return np.sum([scores[leader, item] - scores[other, item] for item in shared])
