import functools
import importlib
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from shotsmith.benchmarks.baselines.halving import halving
from shotsmith.optimizers.race.priors import PRIORS
from shotsmith.optimizers.race.regression import Regression
from shotsmith.optimizers.race.schedule import Schedule
from shotsmith.optimizers.race.search import race
from shotsmith.optimizers.trials import Scores


@functools.cache
def luck(*key):
    """A fixed uniform number for each key."""
    return np.random.default_rng(key).random()


class Meter:
    """Makes a `check` of `outcome(demos, item)`, a score or (score, margin, answer), and enforces a budget."""

    def __init__(self, outcome, budget, price=1):
        self.outcome, self.budget, self.price = outcome, budget, price
        self.items_of, self.batches = defaultdict(set), []

    @property
    def spent(self):
        return sum(self.batches)

    def remaining(self):
        return max(0, self.budget - self.price * self.spent)

    def __call__(self, trials):
        new = [(demos, item) for demos, item in trials if item not in self.items_of[demos]]
        assert len(set(new)) == len(new) <= self.remaining()
        self.batches.append(len(new))
        for demos, item in new:
            self.items_of[demos].add(item)
        outcomes = [self.outcome(*trial) for trial in trials]
        rows = [row if isinstance(row, tuple) else (float(row), np.nan, -1) for row in outcomes]
        return Scores(*map(np.array, zip(*rows, strict=True)))


def run(outcome, budget=600, *, seed=0, price=1, pool=100, items=200, k=4, **settings):
    meter = Meter(outcome, budget, price)
    rng = np.random.default_rng(seed)
    standings = list(race(meter, pool=pool, items=items, k=k, remaining=meter.remaining, rng=rng, **settings))
    assert not any(standing.settled for standing in standings[:-1])
    return standings[-1], meter


def accuracy(demos):
    """Every fifth demo helps."""
    return 0.3 + 0.15 * sum(demo % 5 == 0 for demo in demos)


def some_demos_help(demos, item):
    return luck(item, *demos) < accuracy(demos)


class Classifier:
    """Each demo draws the answers towards one label, by its own amount."""

    def __init__(self, labels, seed=0, margins=False):
        rng = np.random.default_rng(seed)
        self.labels = {"pool_labels": rng.integers(labels, size=100), "item_labels": rng.integers(labels, size=200)}
        self.gold, self.margins = self.labels["item_labels"], margins
        self.logits = 1.5 * np.eye(labels)[self.gold] + rng.normal(size=(200, labels))
        self.shifts = 0.5 * np.eye(labels)[self.labels["pool_labels"]] + 0.5 * rng.normal(size=(100, labels))

    def __call__(self, demos, item):
        logits, gold = self.logits[item] + self.shifts[list(demos)].sum(axis=0), self.gold[item]
        margin = logits[gold] - np.delete(logits, gold).max()
        return float(margin > 0), margin if self.margins else np.nan, int(logits.argmax())

    def accuracy(self, demos):
        return np.mean((self.logits + self.shifts[list(demos)].sum(axis=0)).argmax(axis=1) == self.gold)


@pytest.mark.parametrize("seed", range(60))
def test_keeps_its_rules_on_any_problem(seed):
    rng = np.random.default_rng(seed)
    pool, items = rng.choice([1, 4, 8, 60], 2).tolist()
    k = int(rng.integers(1, min(pool, 6) + 1))
    lengths = rng.integers(1, 50, pool)
    max_length = np.sort(lengths)[:k].sum() + rng.choice([0, 30, np.inf])
    exact, labels = rng.random() < 0.6, rng.choice([1, 2, 41])

    def outcome(demos, item):
        draw = luck(item, *demos)
        return draw, [np.nan, np.inf, draw - 0.5][item % 3], int(draw * (labels + 1)) - 1

    last, meter = run(
        outcome,
        int(rng.choice([0, 1, 2, 5, 20, 45, 90, 200, 400])),
        seed=seed,
        price=int(rng.choice([1, 3])),
        pool=pool,
        items=items,
        k=k if exact else None,
        starts=[(0, 0), (pool,), tuple(range(k))],
        pool_labels=rng.integers(labels, size=pool),
        item_labels=rng.integers(labels, size=items),
        lengths=lengths,
        max_length=max_length,
    )
    assert 1 <= len(set(last.ranking)) == len(last.ranking) <= 8
    for demos in {*last.ranking, *meter.items_of}:
        assert all(type(demo) is int for demo in demos)
        assert 0 < len(demos) == len(set(demos) & set(range(pool)))
        assert len(demos) == k or not exact
        assert lengths[list(demos)].sum() <= max_length
        assert meter.items_of[demos] <= set(range(items))


@pytest.mark.parametrize("budget", [600, 1000])
def test_spends_the_budget_in_few_wide_rounds(budget):
    last, meter = run(some_demos_help, budget)
    assert not last.settled
    assert meter.spent > 0.95 * budget
    assert 6 <= len(meter.batches) <= 12
    assert min(meter.batches) >= 32


def test_rounds_go_from_many_sets_on_few_items_to_few_sets_on_many():
    made, shapes = [], []
    schedule = Schedule(lambda: 400 - len(made), np.zeros(300, int), PRIORS)
    while schedule.left:
        entrants, trials = schedule.next_round(schedule.budget(), [(demo,) for demo in range(99)], made)
        made += trials
        shapes.append((len(entrants), len(trials) // len(entrants)))
    assert shapes == [(25, 2), (25, 2), (17, 3), (12, 4), (8, 6), (6, 9), (4, 12), (3, 17)]


def test_the_priors_can_be_varied():
    _, meter = run(some_demos_help, priors=replace(PRIORS, first_proposals=5, proposals=0, mutants=0))
    assert len(meter.items_of) == 5


def test_the_seed_decides_and_the_scale_of_scores_does_not():
    last, _ = run(some_demos_help)
    assert run(lambda *trial: 100 * some_demos_help(*trial) - 1000)[0] == last
    assert run(some_demos_help, seed=1)[0] != last


def test_finds_the_demos_that_help():
    winners = [run(some_demos_help, seed=seed)[0].ranking[0] for seed in range(8)]
    assert np.mean([accuracy(demos) for demos in winners]) > 0.68  # A random set averages 0.42.


@pytest.mark.parametrize("margins", [False, True])
def test_beats_halving_on_a_classifier(margins):
    gaps = []
    for seed in range(8):
        model = Classifier(5, seed, margins)
        ours = run(model, seed=seed, **model.labels)[0].ranking[0]
        *_, theirs = halving(Meter(model, 600), pool=100, items=200, k=4, checks=600, rng=np.random.default_rng(seed))
        gaps.append(model.accuracy(ours) - model.accuracy(theirs[0]))
    assert np.mean(gaps) > 0


def test_the_metric_wins_over_the_gold_label():
    model = Classifier(2, margins=True)

    def wants_label_zero(demos, item):
        _, margin, answer = model(demos, item)
        return float(answer == 0), margin, answer

    winner = run(wants_label_zero, **model.labels)[0].ranking[0]
    assert np.mean([wants_label_zero(winner, item)[0] for item in range(200)]) > 0.9


@pytest.mark.parametrize("outcome", [lambda _, item: 1, lambda _, item: 0, lambda _, item: item % 10 > 0])
def test_keeps_the_money_when_sets_are_alike(outcome):
    last, meter = run(outcome, 1000)
    assert last.settled
    assert meter.spent < 450


def test_usually_keeps_the_money_when_a_strong_model_errs_at_random():
    def spent(seed):
        return run(lambda demos, item: luck(seed, item, *demos) < 0.9, 1000, seed=seed)[1].spent

    assert np.median([spent(seed) for seed in range(9)]) < 600


def test_a_huge_budget_stops_when_the_items_can_tell_no_more():
    last, meter = run(some_demos_help, 10**6, items=20)
    assert last.settled
    assert meter.spent <= 600


def test_a_good_start_wins_and_a_bad_one_does_not():
    good, bad = (0, 5, 10, 15), (1, 2, 3, 4)
    winners = [run(some_demos_help, 200, seed=seed, starts=[bad, good])[0].ranking[0] for seed in range(8)]
    assert bad not in winners
    assert np.mean([accuracy(demos) for demos in winners]) > 0.8


def test_the_size_is_searched_and_a_tie_goes_to_the_shorter_prompt():
    assert len(run(lambda demos, item: 1, k=None)[0].ranking[0]) == 1
    assert len(run(lambda demos, item: min(len(demos), 5) + item % 3, k=None)[0].ranking[0]) == 5


def test_few_demos_cover_as_many_of_many_labels_as_they_can():
    labels = np.minimum(np.random.default_rng(0).geometric(0.15, 200), 41) - 1
    last, meter = run(some_demos_help, k=6, pool_labels=labels[:100], item_labels=labels)
    assert {len(set(labels[list(demos)])) for demos in [*last.ranking, *meter.items_of]} == {6}


def test_regression_does_not_credit_a_set_with_its_easy_items():
    # Set 1 beats set 0 wherever they meet, but set 0 alone was given the items that set 2 shows to be easy.
    checks = [(0, item, 0.0) for item in range(10)] + [(1, item, 1.0) for item in range(10)]
    checks += [(number, item, 10.0) for number in (0, 2) for item in range(10, 20)]
    sets, items, values = map(np.array, zip(*checks, strict=True))
    means = Regression(sets, items, values[:, None], 5).means(100 * np.eye(3), np.zeros((3, 1)))
    assert 0.5 < means[1, 0] - means[0, 0] <= 1


@pytest.fixture
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    return importlib.import_module


def test_the_study_runs_every_method_on_every_task_within_its_checks(scripts):
    study = scripts("race_study")
    for task in study.TASKS:
        for name in ["race", "race-no-probs", *study.PLAIN]:
            score, spent = study.run(task, f"{name}@40", seed=0)
            assert 0 < score <= 100
            assert 0 < spent <= 40


def test_simulated_sets_score_as_the_recorded_ones_do(scripts):
    tasks = scripts("race_simulator").TASKS
    replay, simulation = tasks["replayed-trec"](0), tasks["trec"](0)
    recorded = np.mean([replay.outcomes(demos).scores for demos in replay.sets])
    simulated = np.mean([simulation.outcomes(tuple(range(first, first + 6))).scores for first in range(150)])
    assert simulated == pytest.approx(recorded, abs=0.06)
