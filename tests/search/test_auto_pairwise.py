import numpy as np
import pytest

from shotsmith.optimizers.auto.heads import Reply
from shotsmith.optimizers.auto.pairwise import search
from shotsmith.optimizers.auto.search import Prompt

PROMPTS = Prompt("static", 200, range(6)), Prompt("retrieved", 200), Prompt("none", 50), Prompt("many", 700, range(24))


def run(accuracies, seed=0, checks=400, items=300):
    """The standings, and the checks asked for. Items differ in difficulty, as real ones do."""
    rng, asked = np.random.default_rng(seed), []
    draws = np.where(rng.random((4, items)) < 0.5, rng.random(items), rng.random((4, items)))

    def check(trials):
        asked.extend(trials)
        return [Reply(float(draws[prompt, item] < accuracies[prompt])) for prompt, item in trials]

    return list(search(PROMPTS, range(items), check, checks, rng)), asked


@pytest.mark.parametrize("seed", range(30))
def test_no_check_is_past_the_budget_repeated_or_of_its_own_demo(seed):
    rng = np.random.default_rng(seed)
    checks = int(rng.choice([0, 1, 7, 105, 5000]))
    standings, asked = run(rng.choice([0, 0.2, 0.6, 1], 4), seed, checks, int(rng.choice([6, 10, 300])))
    assert len(set(asked)) == len(asked) <= checks
    assert not any(item in PROMPTS[prompt].demos for prompt, item in asked)
    assert all(standing.checks <= len(asked) for standing in standings)


def test_retrieval_is_found_where_it_alone_is_ever_right():
    assert {run([0, 0.15, 0, 0], seed, checks=100)[0][-1].ranked[0].prompt for seed in range(50)} == {1}


def test_one_round_is_enough_for_a_batch():
    rounds = []

    def check(trials):
        rounds.append(len(trials))
        return [Reply(float(prompt == 1 and item % 2)) for prompt, item in trials]

    *_, standing = search(PROMPTS, range(300), check, 400, np.random.default_rng(0), at_once=160)
    assert (rounds, standing.ranked[0].prompt) == ([160], 1)


def test_where_kinds_are_alike_most_checks_are_left_for_a_race():
    last = [run([0.4, 0.4, 0.33, 0.4], seed)[0][-1] for seed in range(50)]
    assert np.mean([standing.race_pays for standing in last]) > 0.8
    assert np.mean([standing.checks for standing in last]) < 140


@pytest.mark.parametrize("accuracies", [[1, 1, 1, 1], [0.3, 0.3, 0.9, 0.3]], ids=["a tie", "demos harm"])
def test_no_demos_win_where_demos_add_nothing(accuracies):
    standing = run(accuracies)[0][-1]
    assert (standing.ranked[0].prompt, standing.race_pays) == (2, False)
