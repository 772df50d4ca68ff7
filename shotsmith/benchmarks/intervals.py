"""95% intervals over a benchmark's two kinds of luck: the seeds, and the test rows that all seeds share."""

import math

import numpy as np
from scipy.special import stdtrit

from shotsmith.oracles.intervals import Interval, mean_interval, paired_interval, student_interval

# Two or three seeds say almost nothing of their own spread. So it is pooled with a usual one (Smyth's moderated t).
_USUAL_SEED_DEVIATION = 0.05
_FEWEST_DEGREES_OF_FREEDOM = 3


def score_interval(scores: np.ndarray) -> Interval:
    """For scores from 0 to 1, as seeds by rows. One seed, or seeds that answer alike, leave only the rows' luck."""
    if (scores == scores[0]).all():
        return mean_interval(scores[0])
    return _over_seeds_and_rows(scores, _USUAL_SEED_DEVIATION, lowest=0)


def gain_interval(scores: np.ndarray, baseline: np.ndarray) -> Interval:
    """For `scores - baseline`, paired by seed and by row."""
    if (scores == scores[0]).all() and (baseline == baseline[0]).all():
        return paired_interval(scores[0], baseline[0])
    return _over_seeds_and_rows(scores - baseline, math.sqrt(2) * _USUAL_SEED_DEVIATION, lowest=-1)


def _over_seeds_and_rows(values: np.ndarray, usual_deviation: float, *, lowest: float) -> Interval:
    seeds = len(values)
    freedom = max(seeds - 1, _FEWEST_DEGREES_OF_FREEDOM)
    squares = seeds * values.mean(axis=1).var() + (freedom - (seeds - 1)) * usual_deviation**2
    by_rows = student_interval(values.mean(axis=0))
    half = math.hypot(stdtrit(freedom, 0.975) * math.sqrt(squares / freedom / seeds), by_rows.high - by_rows.mean)
    return Interval(by_rows.mean, max(lowest, by_rows.mean - half), min(1.0, by_rows.mean + half))
