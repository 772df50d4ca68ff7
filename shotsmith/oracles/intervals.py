"""95% intervals for a mean score, and for a difference between scores on the same rows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

_Z = 1.959964


class Interval(NamedTuple):
    mean: float
    low: float
    high: float


def mean_interval(scores: Sequence[float] | np.ndarray) -> Interval:
    """Wilson's interval for right-or-wrong scores, and a generalisation of it for graded ones."""
    values = np.asarray(scores, dtype=float)
    if not _is_binary(values):
        return _graded_interval(values, *_scale(values))
    n, mean = len(values), float(values.mean())
    centre = (mean + _Z**2 / (2 * n)) / (1 + _Z**2 / n)
    half = _Z * math.sqrt(mean * (1 - mean) / n + _Z**2 / (4 * n**2)) / (1 + _Z**2 / n)
    return Interval(mean, max(0.0, min(mean, centre - half)), min(1.0, max(mean, centre + half)))


def paired_interval(scores: Sequence[float] | np.ndarray, baseline: Sequence[float] | np.ndarray) -> Interval:
    """For `scores - baseline`. Right-or-wrong scores get Bonett and Price's interval, which is never a point."""
    ours, theirs = np.asarray(scores, dtype=float), np.asarray(baseline, dtype=float)
    if not (_is_binary(ours) and _is_binary(theirs)):
        bottom, top = _scale(np.concatenate([ours, theirs]))
        # On a row unlike those seen, one program is at an end of the scale while the other scores as usual.
        least = min(bottom - theirs.mean(), ours.mean() - top)
        return _graded_interval(ours - theirs, least, max(top - theirs.mean(), ours.mean() - bottom))
    n, mean = len(ours) + 2, float((ours - theirs).mean())
    wins, losses = (int((ours > theirs).sum()) + 1) / n, (int((ours < theirs).sum()) + 1) / n
    half = _Z * math.sqrt((wins + losses - (wins - losses) ** 2) / n)
    return Interval(mean, max(-1.0, wins - losses - half), min(1.0, wins - losses + half))


def student_interval(values: Sequence[float] | np.ndarray) -> Interval:
    """Student's interval. One value says nothing of the spread, so its interval is unbounded."""
    n, mean = len(values), float(np.mean(values))
    half = float(stdtrit(n - 1, 0.975) * np.std(values, ddof=1) / math.sqrt(n)) if n > 1 else math.inf
    return Interval(mean, mean - half, mean + half)


def _graded_interval(values: np.ndarray, least: float, most: float) -> Interval:
    """Each end allows for the skew of the scores seen, and for rare scores as far out as `least` and `most`."""
    n, mean = len(values), float(values.mean())
    if n == 1:
        return Interval(mean, float(least), float(most))
    # A kind of row that is any commoner than this shows up in 97.5% of samples.
    unseen = 1 - 0.025 ** (1 / n)
    step = np.ptp(values) / n  # a quarter of it corrects for the jumps in a mean of few distinct scores
    variance, factor = float(values.var(ddof=1)), float(stdtrit(n - 1, 0.975)) ** 2 / n

    def reach(to_extreme: float, to_end: float) -> float:
        # Wilson's construction: move weight to the extreme score until the mean of that mixture is rejected. At a
        # distance r, its variance is (1 - r / to_extreme) * (variance + r * to_extreme), so r solves a quadratic.
        half = factor * (to_extreme - variance / to_extreme) / 2 if to_extreme > 0 else 0.0
        seen = (half + math.sqrt(half**2 + (1 + factor) * factor * variance)) / (1 + factor)
        return float(min(max(seen + step / 4, unseen * to_end), max(to_end, to_extreme)))

    low, high = mean - reach(mean - values.min(), mean - least), mean + reach(values.max() - mean, most - mean)
    return Interval(mean, low, high)


def _scale(values: np.ndarray) -> tuple[float, float]:
    """A guess at the ends of the metric's scale: 0, and the first of 1, 5, 10, 100, 1000... that holds the scores."""

    def end(scores: np.ndarray) -> float:
        largest = float(scores.max())
        if largest <= 0:
            return 0.0
        if largest == scores.min() and largest in (1, 5, 10):
            largest += 5  # scores that are all at such an end may as well be low marks on a longer scale
        return next((each for each in (1, 5, 10) if largest <= each), 10 ** max(2, float(np.ceil(np.log10(largest)))))

    return -end(-values), end(values)


def _is_binary(values: np.ndarray) -> bool:
    return bool(np.isin(values, (0, 1)).all())
