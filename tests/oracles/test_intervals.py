import numpy as np
import pytest

from shotsmith.oracles.intervals import mean_interval, paired_interval, student_interval

every_size = pytest.mark.parametrize("rows", [10, 30, 100])


def coverage(intervals, truth):
    return np.mean([each.low <= truth <= each.high for each in intervals])


def width(intervals):
    return np.mean([each.high - each.low for each in intervals])


@every_size
@pytest.mark.parametrize(
    ("usual", "rare", "jitter"),
    [(0.9, 0.1, 0), (0.1, 0.9, 0), (0.9, 0.1, 0.05), (5, 1, 0), (2, 5, 0), (90, 10, 5), (10, 90, 0), (-1, -9, 0)],
)
def test_a_score_that_comes_one_time_in_twenty_is_allowed_for(rows, usual, rare, jitter):
    rng = np.random.default_rng(0)
    scores = np.where(rng.random((400, rows)) < 0.05, rare, usual) + rng.uniform(-jitter, jitter, (400, rows))
    gap = 0.05 * (rare - usual)
    assert coverage(map(mean_interval, scores), usual + gap) >= 0.93
    assert coverage([paired_interval(each, [usual] * rows) for each in scores], gap) >= 0.93


@every_size
@pytest.mark.parametrize("draw", [lambda rng, size: rng.beta(4, 2, size), lambda rng, size: rng.integers(1, 6, size)])
def test_well_spread_scores_get_little_more_than_students_width(rows, draw):
    ours, theirs = draw(np.random.default_rng(0), (2, 200, rows))
    assert width(map(mean_interval, ours)) < 1.4 * width(map(student_interval, ours))
    assert width(map(paired_interval, ours, theirs)) < 1.4 * width(map(student_interval, ours - theirs))


@pytest.mark.parametrize("score", [-100, -1, -0.3, 0, 0.1, 0.5, 1, 3, 5, 100, 1e6])
@pytest.mark.parametrize("rows", [1, 2, 30])
def test_equal_scores_never_give_a_point(score, rows):
    for interval in (mean_interval([score] * rows), paired_interval([score] * rows, [score] * rows)):
        assert -np.inf < interval.low <= interval.mean <= interval.high < np.inf
        assert interval.low < interval.high
