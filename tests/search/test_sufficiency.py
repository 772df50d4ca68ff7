import numpy as np
import pytest
from coverage_problems import Coverage, always, last

from shotsmith.optimizers.feeder import sufficiency as module
from shotsmith.optimizers.feeder.sufficiency import (
    Mined,
    audit_trials,
    expected_checks,
    most_checks,
    sufficiency,
    update,
)

rng = np.random.default_rng


def mine(model, size, **settings):
    return last(sufficiency(model, range(size), rng=rng(0), **settings))


def first_kept(rows, kept):
    return [kept[0]] * len(rows)


def assert_valid(mined, model, rows):
    assert sorted([*mined.kept, *mined.covered_by]) == sorted(rows)
    assert all(model.right(demos, row) for row, demos in mined.covered_by.items())


@pytest.mark.parametrize("seed", range(60))
def test_every_state_is_valid_on_generated_problems(seed):
    draw = rng(seed)
    size = int(draw.integers(0, 60))
    settings = {"depth": [1, 2, None][seed % 3], "rounds": int(draw.integers(1, 4)), "require_gain": seed % 4 == 0}
    model = Coverage(seed, size, known=0.3, noise=draw.choice([0, 0.2]))
    labels = draw.geometric(0.4, size)
    states = list(sufficiency(model, range(size), rng=draw, labels=labels, fits=lambda d: len(d) <= 5, **settings))
    assert states[0].kept == list(range(size))
    for mined in states:
        assert_valid(mined, model, range(size))
        assert set(labels[mined.kept]) == set(labels)
    assert {(demos, row) for row, demos in states[-1].covered_by.items()} <= model.trials
    assert all(len(demos) <= 5 and item not in demos for demos, item in model.trials)
    assert len(model.trials) <= most_checks(size, **settings)
    if settings["require_gain"]:
        assert not any(model.right((), row) for row in states[-1].covered_by)


@pytest.mark.parametrize("seed", range(10))
def test_the_pool_is_sufficient_when_sufficiency_is_transitive(seed):
    model = Coverage(seed, 80)
    model.teaches = np.eye(4, dtype=bool)[model.needs]
    mined = mine(model, 80, depth=None, rounds=2)
    trials = audit_trials(mined, lambda demos: True)
    assert len(trials) == 80 - len(mined.kept) > 60
    assert all(set(demos) <= set(mined.kept) and model.right(demos, row) for demos, row in trials)


@pytest.mark.parametrize(
    ("verdict", "size", "settings", "kept", "batches"),
    [
        (True, 8, {}, 4, [4]),
        (True, 9, {}, 5, [4]),
        (True, 8, {"rounds": 2}, 2, [4, 2]),
        (True, 5, {"depth": None}, 1, [2, 1, 1]),
        (True, 8, {"require_gain": True}, 8, [4, 4]),
        (True, 8, {"labels": range(8)}, 8, []),
        (True, 600, {}, 300, [256, 44]),
        (False, 8, {"depth": None}, 8, [4, 4, 2, 2, 1, 1]),
        (False, 8, {"depth": None, "fits": lambda demos: len(demos) < 2}, 8, [4, 4]),
    ],
)
def test_schedules(verdict, size, settings, kept, batches):
    model = always(verdict)
    assert len(mine(model, size, **settings).kept) == kept
    assert [len(batch) for batch in model.batches] == batches


def test_the_smaller_node_wins_when_both_suffice():
    calls = []

    def passes(trials):  # the first pair fails both ways and merges; everything after it passes
        calls.append(trials)
        return np.full(len(trials), len(calls) > 2)

    mined = mine(passes, 3, depth=None)
    assert len(mined.kept) == 1
    assert set(mined.covered_by.values()) == {tuple(mined.kept)}


def test_the_result_does_not_depend_on_chunking(monkeypatch):
    def run():
        labels = rng(0).geometric(0.3, 200)
        return mine(Coverage(0, 200, noise=0.1), 200, depth=3, rounds=2, labels=labels)

    whole = run()
    monkeypatch.setattr(module, "CHUNK", 3)
    assert run() == whole


def test_a_budget_cut_keeps_the_removals_paid_for():
    model, states = Coverage(0, 2000), []

    def passes(trials):
        if len(model.batches) == 3:
            raise TimeoutError
        return model(trials)

    with pytest.raises(TimeoutError):
        states.extend(sufficiency(passes, range(2000), rng=rng(0)))
    assert_valid(states[-1], model, range(2000))
    assert len(states[-1].covered_by) == sum(model.right(*trial) for trial in model.trials) > 0


@pytest.mark.parametrize(("depth", "rounds", "gain"), [(1, 1, False), (1, 1, True), (1, 3, False), (None, 1, False)])
def test_expected_checks_match_a_model_that_is_right_half_of_the_time(depth, rounds, gain):
    model = Coverage(0, 2000, known=1, noise=0.5)
    settings = {"depth": depth, "rounds": rounds, "require_gain": gain}
    mine(model, 2000, **settings)
    assert len(model.trials) == pytest.approx(expected_checks(2000, **settings), rel=0.1)


@pytest.mark.parametrize("require_gain", [False, True])
@pytest.mark.parametrize(("known", "noise"), [(0, 0), (0.5, 0.2), (1, 0), (1, 1)])
def test_adding_a_twentieth_costs_at_most_a_tenth(known, noise, require_gain):
    old, afresh, model = (Coverage(0, 420, known=known, noise=noise) for _ in range(3))
    before = mine(old, 400, require_gain=require_gain)
    mine(afresh, 420, require_gain=require_gain)
    after = last(
        update(model, before.kept, before.covered_by, range(420), nearest=first_kept, require_gain=require_gain)
    )
    assert_valid(after, model, range(420))
    assert {item for _, item in model.trials} == set(range(400, 420))
    assert len(model.trials) <= len(afresh.trials) / 10


def test_update_rechecks_only_the_rows_whose_coverer_is_gone():
    model = always(True)
    covered_by = {2: (0,), 3: (2,), 4: (1,), 5: (1, 6), 6: (1,)}
    mined = last(update(model, [0, 1], covered_by, [1, 2, 3, 4, 5], nearest=first_kept))
    assert model.trials == {((1,), 2), ((1,), 5)}
    assert mined == Mined([(1,)], {2: (1,), 3: (2,), 4: (1,), 5: (1,)})


def test_update_keeps_a_row_of_a_new_class_and_of_one_that_lost_its_kept_row():
    mined = last(update(always(True), [0, 1], {2: (0,)}, [0, 2, 3, 4], nearest=first_kept, labels=[0, 1, 1, 2, 2]))
    assert mined == Mined([(0,), (2,), (4,)], {3: (0,)})


@pytest.mark.parametrize(("rows", "kept"), [([0, 1], [0]), ([2, 3], [2, 3])], ids=["no change", "no pool left"])
def test_update_with_nothing_to_check(rows, kept):
    assert last(update(None, [0], {1: (0,)}, rows, nearest=None)).kept == kept


def test_the_audit_follows_coverers_to_kept_rows_and_never_truncates():
    mined = Mined([(0, 1), (2,)], {3: (0, 1), 4: (3, 0), 5: (4, 2), 6: (2,)})
    assert audit_trials(mined, lambda demos: len(demos) < 3) == [((0, 1), 3), ((0, 1), 4), ((2,), 6)]
