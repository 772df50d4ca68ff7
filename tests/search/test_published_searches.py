"""LENS, PromptPG and CASE, on tables of scores."""

import numpy as np
import pytest
from scipy.special import log_softmax, softmax

from shotsmith.benchmarks.baselines.case import case
from shotsmith.benchmarks.baselines.lens import lens, relative_loss
from shotsmith.benchmarks.baselines.promptpg import Policy, promptpg
from shotsmith.optimizers.trials import Scores


class Table:
    def __init__(self, score):
        self.score, self.trials = score, []

    def __call__(self, trials):
        self.trials += trials
        scores = np.array([self.score(*trial) for trial in trials], float)
        return Scores(scores, np.full(len(trials), np.nan), np.full(len(trials), -1))


def units(rng, count, size=16):
    vectors = rng.normal(size=(count, size))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def run_lens(table, pool, items, k, checks, rng):
    labels = np.arange(pool) % 3
    *_, last = lens(table, lambda t: 1 - table(t).scores, labels=labels, items=items, k=k, checks=checks, rng=rng)
    return last[0]


def run_case(table, pool, items, k, checks, rng):
    candidates = list(dict.fromkeys(tuple(rng.choice(pool, k, replace=False).tolist()) for _ in range(100)))
    similarity = np.linspace(0, 1, pool)[:, None] * np.ones(items)
    *_, last = case(table, candidates, similarity, checks=checks, rng=rng)
    return last[0]


def run_promptpg(table, pool, items, k, checks, rng):
    queries = units(rng, items)
    *_, policy = promptpg(table, units(rng, min(pool, 20)), queries, k=k, checks=checks, rng=rng)
    return policy.best(queries[0], k)


every = pytest.mark.parametrize("search", [run_lens, run_case, run_promptpg])


@every
@pytest.mark.parametrize("checks", [0, 1, 7, 100, 1200])
@pytest.mark.parametrize(("pool", "items", "k"), [(4, 4, 4), (1, 1, 1), (8, 7, 1), (200, 300, 6)])
def test_keeps_to_its_checks_and_returns_a_valid_set(search, checks, pool, items, k):
    table = Table(lambda demos, item: (item + sum(demos)) % 2)
    winner = search(table, pool, items, k, checks, np.random.default_rng(0))
    assert len(set(table.trials)) <= checks
    assert all(0 <= item < items for _, item in table.trials)
    assert len(winner) == len(set(winner) & set(range(pool))) == k
    if pool == 200 and checks >= 100:
        assert len(set(table.trials)) > 0.85 * checks


@every
def test_the_seed_decides(search):
    def trials(seed):
        search(table := Table(lambda demos, item: sum(demos) % 2), 50, 50, 3, 200, np.random.default_rng(seed))
        return table.trials

    assert trials(1) == trials(1) != trials(2)


@pytest.mark.parametrize("search", [run_lens, run_case])
def test_finds_a_far_better_set_than_a_random_one(search):
    """High ids make better demos, and a random set scores a half."""
    table = Table(lambda demos, item: sum(demos) / 99 / max(1, len(demos)))
    winners = [search(table, 100, 200, 3, 600, np.random.default_rng(seed)) for seed in range(5)]
    assert np.mean([table.score(winner, 0) for winner in winners]) > 0.75


def test_lens_halves_its_candidates_as_it_doubles_its_probes_and_balances_its_labels():
    stages, table = [], Table(lambda demos, item: sum(demos) / 1000)

    def losses(trials):
        stages.append((len({demos for demos, _ in trials} - {()}), sorted({item for _, item in trials})))
        return 1 - table(trials).scores

    *_, beam = lens(table, losses, labels=np.arange(400) % 3, items=300, k=3, checks=900, rng=np.random.default_rng(0))
    assert stages == [(90, [*range(4)]), (45, [*range(4, 8)]), (22, [*range(8, 16)])]
    assert all(sorted(row % 3 for row in demos) == [0, 1, 2] for demos in beam)
    assert relative_loss(np.array([-1.0, -3.0]), gold=0) == 0.25


def test_promptpgs_gradient_is_that_of_its_loss():
    rng = np.random.default_rng(0)
    policy, queries = Policy(units(rng, 5, 4), rng.normal(size=(5, 3)) / 3), units(rng, 2, 4)
    chosen, rewards = np.array([[1, 0, 1, 0, 0], [0, 1, 0, 0, 1]]), np.array([[1], [-1]])

    def loss(weights):
        return -(rewards * chosen * log_softmax(policy._replace(weights=weights).logits(queries), axis=1)).sum()

    gradient = policy.gradient(queries, -rewards * (chosen - 2 * softmax(policy.logits(queries), axis=1)))
    step = 1e-6 * rng.normal(size=gradient.shape)
    assert loss(policy.weights + step) - loss(policy.weights) == pytest.approx((gradient * step).sum(), rel=1e-3)


@pytest.mark.parametrize("k", [2, 6])
def test_promptpg_learns_which_demos_each_kind_of_query_needs(k):
    """Even demos help even items. `COORDINATE` was chosen on this problem."""
    rng = np.random.default_rng(0)
    queries = units(rng, 2, 384)[np.arange(160) % 2] + 0.5 * units(rng, 160, 384)
    queries /= np.linalg.norm(queries, axis=1, keepdims=True)

    def fitting(demos, item):
        return np.mean([demo % 2 == item % 2 for demo in demos])

    table = Table(lambda demos, item: fitting(demos, item) > rng.random())
    first, *_, last = promptpg(table, units(rng, 20, 384), queries, k=k, checks=600, rng=rng)
    before, after = (np.mean([fitting(each.best(queries[i], k), i) for i in range(160)]) for each in (first, last))
    assert before < 0.7 < 0.9 < after
