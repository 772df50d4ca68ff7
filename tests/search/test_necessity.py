from itertools import combinations

import numpy as np
import pytest
from coverage_problems import Coverage, always, last

from shotsmith.optimizers.feeder import sufficiency as sufficiency_module
from shotsmith.optimizers.feeder.necessity import most_checks, necessity, prune_nodes
from shotsmith.optimizers.feeder.sufficiency import Mined, audit_trials, sufficiency

rng = np.random.default_rng
both_algorithms = pytest.mark.parametrize("algorithm", ["exhaustive", "tournament"])


def prune(model, mined, algorithm="tournament", fits=lambda demos: True, **settings):
    return list(prune_nodes(model, mined, algorithm=algorithm, rng=rng(0), fits=fits, **settings))


@both_algorithms
@pytest.mark.parametrize("noise", [0, 0.05, 0.3])
def test_the_result_is_sufficient_and_no_single_member_can_go(algorithm, noise):
    for seed in range(60):
        model, draw = Coverage(seed, 20, skills=6, known=0.1, noise=noise), rng(seed)
        demos = tuple(draw.permutation(8)[: draw.integers(9)].tolist())
        targets = range(8, draw.integers(9, 20))
        pruned = necessity(model, demos, targets, algorithm=algorithm, rng=draw)
        protected = [target for target in targets if model.right(demos, target)]

        assert pruned.complete
        assert pruned.demos == tuple(row for row in demos if row in pruned.demos or not protected)
        assert all(model.right(pruned.demos, t) and (pruned.demos, t) in model.trials for t in protected)
        for fewer in combinations(pruned.demos, len(pruned.demos) - 1) if protected and pruned.demos else ():
            assert not all(model.right(fewer, target) for target in protected)
        assert len(model.trials) <= most_checks(len(demos), len(targets), algorithm, None)


@pytest.mark.parametrize("seed", range(20))
def test_the_exhaustive_search_finds_a_smallest_set_when_more_demos_never_hurt(seed):
    model = Coverage(seed, 24, skills=7)
    pruned = necessity(model, tuple(range(8)), range(8, 24), algorithm="exhaustive", rng=rng(0), max_rounds=1)
    smaller = combinations(range(8), len(pruned.demos) - 1)
    assert not any(all(model.right(demos, target) for target in pruned.protected) for demos in smaller)


def test_a_tournament_of_failing_pairs_ends_and_a_capped_one_is_incomplete():
    def passes(trials):
        return np.array([len(demos) >= 5 for demos, _ in trials])

    for max_rounds, complete in [(None, True), (2, True), (1, False)]:
        pruned = necessity(passes, tuple(range(6)), [9], algorithm="tournament", rng=rng(0), max_rounds=max_rounds)
        assert (len(pruned.demos), pruned.complete) == (5, complete)


@both_algorithms
def test_every_demo_can_go_unless_its_class_would_vanish(algorithm):
    settings = {"algorithm": algorithm, "rng": rng(0)}
    assert necessity(always(True), (3, 2, 1, 0), [9], **settings).demos == ()
    labels = [0, 0, 0, 1]
    assert [labels[row] for row in necessity(always(True), (3, 2, 1, 0), [9], labels=labels, **settings).demos] == [
        1,
        0,
    ]


def test_a_round_is_bounded_and_sent_in_few_batches():
    model = always(True)
    necessity(model, tuple(range(8)), range(8, 71), algorithm="tournament", rng=rng(0), max_rounds=1)
    assert len(model.trials) == most_checks(8, 63, "tournament", 1) - 8
    assert len(model.batches) == 1 + 4 * 6  # the leaves and three levels, each in six doublings


@both_algorithms
@pytest.mark.parametrize("valset", [None, range(60, 66)])
@pytest.mark.parametrize("seed", range(12))
def test_pruning_a_pool_stays_truthful_and_keeps_every_class(seed, valset, algorithm, monkeypatch):
    model = Coverage(seed, 66, skills=8, known=0.2, noise=seed % 2 * 0.15)
    labels = rng(seed).geometric(0.4, 60)
    mined = last(sufficiency(model, range(60), depth=3, rounds=1 + seed % 3, rng=rng(seed), labels=labels))
    settings = {"targets": valset, "labels": labels, "fits": lambda demos: len(demos) <= 6}
    states = prune(model, mined, algorithm, **settings)

    assert states[0].kept == mined.kept
    assert [state.complete for state in states] == [False] * (len(states) - 1) + [True]
    for state in states:
        assert set(labels[state.kept]) == set(labels)
        assert set(mined.covered_by) <= set(state.covered_by) <= set(range(60)) - set(state.kept)
        assert all(model.right(d, row) and (d, row) in model.trials for row, d in state.covered_by.items())
        assert {node for node in mined.nodes if len(node) > 6} <= set(state.nodes)
        assert all(set(demos) <= set(state.kept) for demos, _ in audit_trials(state, lambda demos: True))

    monkeypatch.setattr(sufficiency_module, "CHUNK", 2)
    assert prune(model, mined, algorithm, **settings)[-1] == states[-1]


def test_nodes_share_batches_and_one_with_no_protected_target_is_left_alone():
    right = {((0, 1), 6), ((1,), 6), ((1,), 0), ((2, 3), 7), ((2,), 7)}
    batches = []

    def passes(trials):
        batches.append(trials)
        return np.array([trial in right for trial in trials])

    mined = Mined([(0, 1), (2, 3), (4, 5), (9, 10)], {6: (0, 1), 7: (2,), 8: (4,)})
    assert prune(passes, mined)[-1] == Mined([(1,), (2,), (4, 5), (9, 10)], {6: (1,), 0: (1,), 7: (2,), 8: (4,)})
    assert batches[0] == [((0, 1), 6), ((2, 3), 7), ((4, 5), 8)]


def test_the_pool_never_empties_and_a_capped_pruning_is_incomplete():
    mined = Mined([(0, 1), (2, 3)], {})
    assert len(prune(always(True), mined, targets=[9])[-1].kept) == 1
    assert not prune(always(True), mined, targets=[9], max_rounds=1)[-1].complete
