import numpy as np
import pytest
from labelled import Labelled

from shotsmith.optimizers.auto.heads import Reply
from shotsmith.optimizers.auto.search import Prompt, schedule, search

STATIC, RETRIEVED, NONE = Prompt("static", 200, range(6)), Prompt("retrieved", 200), Prompt("none", 50)


def run(task, models, prompts=(STATIC, RETRIEVED, NONE), checks=105):
    def check(trials):
        return [models[prompt][row] for prompt, row in trials]

    *_, standing = search(prompts, range(task.train), check, checks, task.heads, task.rng)
    return standing


def deployed_score(task, models, standing):
    best = standing.ranked[0]
    return task.test_score(task.heads.fit(best.head, standing.replies.get(best.prompt, {})), models[best.prompt or 0])


@pytest.mark.parametrize("seed", range(20))
def test_no_check_is_past_the_budget_repeated_or_of_a_demo(seed):
    rng = np.random.default_rng(seed)
    task, checks = Labelled(seed, train=int(rng.choice([15, 60]))), int(rng.choice([0, 1, 7, 105, 5000]))
    prompts = [Prompt("static", 100, rng.permutation(task.train)[: rng.integers(9)]) for _ in range(rng.integers(9))]
    replies, asked = task.model(1), []

    def check(trials):
        asked.extend(trials)
        return [replies[row] if rng.random() < 0.8 else None for _, row in trials]

    standings = list(search(prompts, range(task.train), check, checks, task.heads, rng))
    assert len(set(asked)) == len(asked) <= checks
    assert not {row for _, row in asked} & {row for prompt, _ in asked for row in prompts[prompt].demos}
    assert len(standings) <= 4
    assert all(len({choice[:2] for choice in s.ranked}) == len(s.ranked) for s in standings)


@pytest.mark.parametrize(
    ("prompts", "items", "checks", "rounds"),
    [
        (4, 400, 105, [(4, 7), (2, 26), (1, 65)]),
        (3, 9, 105, [(3, 9)]),
        (1, 400, 30, [(1, 30)]),
        (12, 400, 600, [(12, 16), (5, 43), (2, 111), (1, 248)]),
        (7, 120, 1000, [(7, 120)]),
    ],
)
def test_schedules(prompts, items, checks, rounds):
    assert list(schedule(prompts, items, checks)) == rounds


def test_a_head_prefers_the_prompt_that_separates_the_labels_to_the_least_biased():
    task = Labelled(signal=0.5)
    models = [task.model(1), task.model(4, bias=9), task.model(0.5)]
    standing = run(task, models)
    assert standing.ranked[0].prompt == 1
    assert deployed_score(task, models, standing) > 0.9
    parts = standing.parts
    assert parts.with_head.score > 0.9 > 0.6 > max(parts.prompt_alone.score, parts.classifier_alone.score)
    assert parts.no_demos.prompt == 2
    assert not standing.race_pays


def test_a_tie_goes_to_the_cheaper_prompt():
    task = Labelled()
    assert run(task, [task.model(3)] * 3).ranked[0].prompt == 2


def test_retrieval_loses_a_tie_to_a_longer_static_prompt():
    task, shorter = Labelled(), Prompt("retrieved", 100)
    assert run(task, [task.model(3)] * 2, (shorter, STATIC)).ranked[0].prompt == 1


@pytest.mark.parametrize("logprobs", [True, False])
@pytest.mark.parametrize(("signal", "skill"), [(2, 0), (0.7, 2.8)], ids=["useless model", "strong model"])
def test_the_choice_is_within_a_point_of_the_better_part(signal, skill, logprobs):
    gaps = []
    for seed in range(8):
        task = Labelled(seed, signal=signal)
        models = [task.model(skill, logprobs=logprobs) for _ in range(3)]
        parts = [task.test_score(head, models[0]) for head in (None, task.heads.fit("classifier", {}))]
        gaps.append(deployed_score(task, models, run(task, models)) - max(parts))
    assert np.mean(gaps) > -0.01


def test_the_classifier_is_chosen_when_the_model_cannot_answer():
    task = Labelled(signal=3)
    assert run(task, [[Reply(0.0)] * 200] * 3).ranked[0][:2] == (None, "classifier")
