from itertools import pairwise

import numpy as np
import pytest

from shotsmith.optimizers.explora.search import draw_candidates, explora
from shotsmith.optimizers.subsets import clusters
from shotsmith.optimizers.trials import Scores

rng = np.random.default_rng


def vectors(size):
    rows = rng(0).normal(size=(size, 6))
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


class LinearModel:
    """A simulated model whose loss has the form that EXPLORA fits."""

    def __init__(self, seed=0, scale=1.0, shift=0.0):
        self.alpha = rng(seed).random(15) / 3
        self.similarity = rng(seed).uniform(0.2, 1, (15, 20))
        self.candidates = draw_candidates(vectors(15), k=3, count=100, rng=rng(seed))
        self.scale, self.shift = scale, shift
        self.batches = []

    def loss(self, demos):
        return self.alpha[list(demos)] @ self.similarity[list(demos)]

    def __call__(self, trials):
        self.batches.append(trials)
        scores = np.array([1 - self.loss(demos)[item] for demos, item in trials]) * self.scale + self.shift
        return Scores(scores, np.full(len(trials), np.nan), np.full(len(trials), -1))

    def search(self, count=100, **settings):
        return list(explora(self, self.candidates[:count], self.similarity, rng=rng(0), **settings))


def test_candidates_are_distinct_with_one_member_from_each_cluster():
    groups = clusters(vectors(60), 5, rng(3))
    candidates = draw_candidates(vectors(60), k=5, count=100, rng=rng(3))
    assert len(set(map(frozenset, candidates))) == 100
    assert all(list(groups[list(demos)]) == [0, 1, 2, 3, 4] for demos in candidates)


@pytest.mark.parametrize(("pool", "expected"), [(5, 1), (6, 2)])
@pytest.mark.parametrize("duplicates", [False, True])
def test_a_small_pool_gives_the_sets_that_it_allows(pool, expected, duplicates):
    rows = vectors(pool)[[0] * pool] if duplicates else vectors(pool)
    candidates = draw_candidates(rows, k=5, count=100, rng=rng(0))
    assert [len(set(demos)) for demos in candidates] == [5] * expected


def test_candidates_keep_to_the_length_limit():
    lengths = np.arange(1, 31)
    assert [set(d) for d in draw_candidates(vectors(30), k=3, count=9, rng=rng(0), lengths=lengths, max_length=6)] == [
        {0, 1, 2}
    ]
    candidates = draw_candidates(vectors(30), k=3, count=30, rng=rng(0), lengths=lengths, max_length=25)
    assert len(candidates) == 30
    assert all(lengths[list(demos)].sum() <= 25 for demos in candidates)


def test_the_schedule_is_the_papers_and_nothing_is_measured_twice():
    model = LinearModel()
    states = model.search()
    trials = [trial for batch in model.batches for trial in batch]
    assert len(states) == 11
    assert len(model.batches[0]) == 15 * 20
    assert all(len(batch) <= 6 * 20 for batch in model.batches[1:])
    assert len(trials) == len(set(trials))
    for before, after in pairwise(states):
        assert len(set(after)) == 10
        assert len(set(after) - set(before)) == 1
        assert after == sorted(after, key=lambda demos: model.loss(demos).mean())


@pytest.mark.parametrize("seed", range(5))
def test_it_finds_the_best_candidate_when_the_loss_is_linear(seed):
    model = LinearModel(seed)
    assert model.search()[-1][0] == min(model.candidates, key=lambda demos: model.loss(demos).mean())


@pytest.mark.parametrize(("scale", "shift"), [(100, 0), (4, 1), (0.001, -7)])
def test_the_scale_of_the_metric_changes_nothing(scale, shift):
    assert LinearModel(scale=scale, shift=shift).search() == LinearModel().search()


def test_ties_are_deterministic():
    assert LinearModel(scale=0).search() == LinearModel(scale=0).search()


@pytest.mark.parametrize(("count", "states"), [(1, 1), (10, 1), (11, 11), (13, 11)])
def test_few_candidates(count, states):
    found = LinearModel().search(count)
    assert len(found) == states
    assert len(set(found[-1])) == min(count, 10)
