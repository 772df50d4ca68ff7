"""Coverage by simulation: rows differ in difficulty, and each seed's demos shift them all."""

import numpy as np
import pytest
from scipy.special import ndtr, ndtri

from shotsmith.benchmarks.intervals import gain_interval, score_interval

TRIALS = 1000


def simulated(rng, accuracy, seeds, rows, seed_spread):
    """Two methods' scores on the same rows. At 50% accuracy, a spread of 0.18 is a deviation of 5 points."""
    centre = ndtri(accuracy) * np.sqrt(2 + seed_spread**2)
    chances = ndtr(centre + rng.normal(size=rows) + seed_spread * rng.normal(size=(2, seeds, 1)))
    return (rng.random(chances.shape) < chances).astype(float)


@pytest.mark.parametrize("seeds", [2, 3, 5])
@pytest.mark.parametrize(
    ("accuracy", "rows", "seed_spread"), [(0.5, 300, 0), (0.5, 300, 0.18), (0.5, 50, 0.28), (0.9, 50, 0.18)]
)
def test_intervals_cover_the_truth_and_two_seeds_say_something(seeds, accuracy, rows, seed_spread):
    rng = np.random.default_rng(0)
    trials = [simulated(rng, accuracy, seeds, rows, seed_spread) for _ in range(TRIALS)]
    scores, gains = [score_interval(ours) for ours, _ in trials], [gain_interval(*both) for both in trials]

    assert np.mean([low <= accuracy <= high for _, low, high in scores]) >= 0.93
    assert np.mean([low <= 0 <= high for _, low, high in gains]) >= 0.93
    assert np.median([high - low for _, low, high in scores]) < (0.3 if rows == 300 else 0.45)


def test_seeds_that_answer_alike_leave_the_rows_luck():
    assert score_interval(np.ones((3, 20))) == pytest.approx((1, 0.839, 1), abs=0.001)
