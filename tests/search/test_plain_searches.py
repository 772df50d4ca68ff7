import numpy as np
import pytest

from shotsmith.benchmarks.baselines.halving import halving
from shotsmith.benchmarks.baselines.mutation import mutation
from shotsmith.optimizers.trials import Scores

both = pytest.mark.parametrize("search", [halving, mutation])


def run(search, *, seed=0, pool=50, items=200, k=3, checks=600):
    """Low ids make better demos, on every item."""
    batches = []

    def check(trials):
        batches.append(list(trials))
        scores = np.array([item % 7 - sum(demos) for demos, item in trials], float)
        return Scores(scores, np.full(len(trials), np.nan), np.full(len(trials), -1))

    rankings = list(search(check, pool=pool, items=items, k=k, checks=checks, rng=np.random.default_rng(seed)))
    return rankings, batches


@both
@pytest.mark.parametrize("checks", [0, 1, 7, 100, 1200])
@pytest.mark.parametrize(("pool", "items", "k"), [(4, 4, 4), (1, 1, 1), (8, 7, 1), (300, 300, 6)])
def test_keeps_to_its_checks_and_returns_valid_sets(search, checks, pool, items, k):
    rankings, batches = run(search, pool=pool, items=items, k=k, checks=checks)
    trials = [trial for batch in batches for trial in batch]
    assert len(set(trials)) == len(trials) <= checks
    assert all(0 <= item < items for _, item in trials)
    assert rankings[-1]
    assert all(len(demos) == len(set(demos) & set(range(pool))) == k for demos in rankings[-1])


@both
def test_spends_its_checks_and_returns_the_best_set_tried(search):
    rankings, batches = run(search)
    assert sum(map(len, batches)) > 550
    assert sum(rankings[-1][0]) == min(sum(demos) for batch in batches for demos, _ in batch)


@both
def test_the_seed_decides(search):
    assert run(search, seed=1) == run(search, seed=1) != run(search, seed=2)


def test_halving_schedule():
    _, batches = run(halving)
    shapes = [(len({demos for demos, _ in batch}), len({item for _, item in batch})) for batch in batches]
    assert shapes == [(50, 2), (25, 4), (13, 7), (7, 14), (4, 26), (2, 53)]


def test_mutants_differ_from_the_best_set_by_one_demo():
    rankings, batches = run(mutation)
    for ranking, batch in zip(rankings, batches[1:], strict=False):
        assert all(np.not_equal(demos, ranking[0]).sum() == 1 for demos, _ in batch)
