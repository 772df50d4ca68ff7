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
    """Wilson's interval for right-or-wrong scores, and Student's for graded ones."""
    values = np.asarray(scores, dtype=float)
    if not _is_binary(values):
        return student_interval(values)
    n, mean = len(values), float(values.mean())
    centre = (mean + _Z**2 / (2 * n)) / (1 + _Z**2 / n)
    half = _Z * math.sqrt(mean * (1 - mean) / n + _Z**2 / (4 * n**2)) / (1 + _Z**2 / n)
    return Interval(mean, max(0.0, min(mean, centre - half)), min(1.0, max(mean, centre + half)))


def paired_interval(scores: Sequence[float] | np.ndarray, baseline: Sequence[float] | np.ndarray) -> Interval:
    """For `scores - baseline`. Right-or-wrong scores get Bonett and Price's interval, which is never a point."""
    ours, theirs = np.asarray(scores, dtype=float), np.asarray(baseline, dtype=float)
    if not (_is_binary(ours) and _is_binary(theirs)):
        return student_interval(ours - theirs)
    n, mean = len(ours) + 2, float((ours - theirs).mean())
    wins, losses = (int((ours > theirs).sum()) + 1) / n, (int((ours < theirs).sum()) + 1) / n
    half = _Z * math.sqrt((wins + losses - (wins - losses) ** 2) / n)
    return Interval(mean, max(-1.0, wins - losses - half), min(1.0, wins - losses + half))


def student_interval(values: Sequence[float] | np.ndarray) -> Interval:
    """Student's interval. One value says nothing of the spread, so its interval is unbounded."""
    n, mean = len(values), float(np.mean(values))
    half = float(stdtrit(n - 1, 0.975) * np.std(values, ddof=1) / math.sqrt(n)) if n > 1 else math.inf
    return Interval(mean, mean - half, mean + half)


def _is_binary(values: np.ndarray) -> bool:
    return bool(np.isin(values, (0, 1)).all())
