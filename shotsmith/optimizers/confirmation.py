"""Confirming a winner: a paired, sequential test against what the user had, on rows that did not choose it.

The statistic is McNemar's, which also serves graded scores, and the boundaries are Haybittle and Peto's: strict at the
early looks, so that the last one keeps nearly all of the power. docs/confirmation.md has the measured error rates.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from scipy.special import ndtr, ndtri

Candidate = TypeVar("Candidate")
Item = TypeVar("Item")

FEWEST_ROWS, MOST_ROWS = 15, 100
"""With fewer, only a landslide would show. With the most, a gain of 20 points shows at least four times in five."""

MOST_SHARE = 1 / 3
"""Of a run's checks."""

REUSED_ROWS = 30
"""Where no rows can be set aside, the baselines meet the winner on this many of those that chose it."""

_LOOK = 16  # rows between looks: with two candidates, one wave of 32 requests
_EARLY_Z, _LAST_Z = 2.7, 1.85  # together they find a gain that is not there about 3 times in 100
_WORTHWHILE = 0.05  # of the scores' range
_DIGITS = 6  # smaller leads are rounding


def rows_to_set_aside(rows: int, k: int, checks: float) -> int:
    """How many of `rows` to keep from a search for `k` demos, in a run of so many checks. 0 if too few can be."""
    spare = 0.6 * (rows - max(25, 2 * k))
    count = int(min(spare, MOST_ROWS, checks * MOST_SHARE / 2))
    return count if count >= FEWEST_ROWS else 0


def checks_with_confirmation(search_checks: int) -> float:
    """The size of a run that has no set size: its search, and a confirmation in proportion."""
    return max(search_checks / (1 - MOST_SHARE), 2 * FEWEST_ROWS / MOST_SHARE)


def most_checks(rows: int, baselines: int) -> int:
    return 2 * rows + (baselines - 1) * min(rows, _LOOK)


def confirm(
    score: Callable[[Sequence[Candidate], Sequence[Item]], np.ndarray],
    winner: Candidate,
    baselines: Sequence[Candidate],
    rows: Sequence[Item],
    checks: float,
    most_looks: float = math.inf,
    at_once: Callable[[list[tuple[Candidate, Item]]], object] | None = None,
) -> None:
    """Check the winner beside the first baseline until the answer is clear, or the rows or the checks run out.

    `score` gives a table of candidates by rows, and keeps it for the caller. The other baselines are there for the
    report, and get only the first look. Given `at_once`, each look's checks go to that together.
    """
    incumbent, *others = baselines
    first = int(min(len(rows), _LOOK, checks // (2 + 2 * len(others)))) if others else 0
    rows = rows[: int(min(len(rows), (checks - first * len(others)) // 2))]
    for end in _looks(len(rows), most_looks):
        if at_once:
            pairs = [(each, row) for row in rows[:end] for each in (winner, incumbent)]
            at_once([*pairs, *((each, row) for each in others for row in rows[:first])])
        ours, theirs = table = score([winner, incumbent], rows[:end])
        if z_score(ours - theirs) >= _EARLY_Z or _is_futile(ours - theirs, table):
            break
    score([winner, *others], rows[:first])


def _looks(rows: int, most: float) -> list[int]:
    """How many rows each look has seen. Where looks are few, the first waits until it is likely to decide."""
    early = list(range(_LOOK, rows - _LOOK // 2 + 1, _LOOK))
    if len(early) >= most:
        early = early[len(early) // 3 :][: int(most) - 1]
    return [*early, rows]


def is_gain(leads: np.ndarray, chosen_among: int = 1) -> bool:
    """Whether the leads are beyond the noise. If their rows chose the winner, say among how many candidates."""
    return bool(z_score(leads) >= -ndtri(ndtr(-_LAST_Z) / chosen_among))


def z_score(leads: np.ndarray) -> float:
    """One more lead of the usual size is counted in the noise, or four wins in four would pass."""
    leads = leads[leads.round(_DIGITS) != 0]
    return float(leads.sum() / math.sqrt((leads**2).sum() * (1 + 1 / len(leads)))) if len(leads) else 0.0


def _is_futile(leads: np.ndarray, scores: np.ndarray) -> bool:
    """Whether a worthwhile gain is already ruled out."""
    if not len(leads):
        return True
    leads = leads / (np.ptp(scores) or 1)
    return bool((leads.sum() + 2 * math.sqrt((leads**2).sum() + 1)) / len(leads) < _WORTHWHILE)
