import json

import dspy
import numpy as np
import pytest
from contract import Pipeline, always_right, model, needs_a_demo, with_summaries
from scripted import Colour, exact, items_in, make_rows

from shotsmith import Budget, ShotsmithError, compare
from shotsmith.oracles.intervals import mean_interval, paired_interval


@pytest.fixture
def programs():
    after = dspy.Predict(Colour)
    after.demos = make_rows(2, start=900)
    return {"before": dspy.Predict(Colour), "after": after}


def test_scores_are_paired_and_print_with_intervals(programs):
    lm = model(lambda prompt: always_right(prompt) if items_in(prompt)[1] % 2 else needs_a_demo(prompt))
    result = compare(programs, make_rows(20), exact, lm=lm, progress=False)
    assert result["before"].scores == [0, 1] * 10
    assert result["after"].gain == result.gain("after", over="before")
    assert str(result).splitlines()[:3] == [
        "Scores on 20 rows, with 95% intervals:",
        "  before   50.0% (29.9 to 70.1)",
        "  after   100.0% (83.9 to 100.0)  +50.0 (+21.1 to +69.8) over before",
    ]
    assert json.loads(json.dumps(result.to_dict()))["programs"]["after"]["gain"] == 0.5
    assert compare(programs, make_rows(20), exact, lm=lm, progress=False).calls == 0


def test_each_program_keeps_its_own_model(programs):
    programs["before"].lm, programs["after"].lm = model(always_right, "scripted/a"), model(always_right, "scripted/b")
    result = compare(programs, make_rows(5), exact, progress=False)
    assert [len(program.lm.engine.prompts) for program in programs.values()] == [5, 5]
    assert "within the noise" in str(result)


@pytest.mark.parametrize("budget", [{"calls": 41}, {"tokens": 6000}], ids=str)
def test_a_comparison_cut_short_is_a_paired_random_sample(programs, budget):
    lm, by_label = model(always_right, max_tokens=10), sorted(make_rows(150), key=lambda row: row.answer)
    result = compare(programs, by_label, exact, lm=lm, budget=Budget(**budget), progress=False)
    assert result.stop_reason == "budget"
    assert len(result["before"].scores) == len(result["after"].scores) == result.rows >= 0.35 * result.calls
    assert len({items_in(prompt)[1] % 3 for prompt in lm.engine.prompts}) == 3
    assert f"a random {result.rows} of the 150 rows" in str(result)


def test_a_comparison_with_no_budget_left_says_so(programs):
    result = compare(programs, make_rows(5), exact, lm=model(), budget=Budget(calls=1), progress=False)
    assert "No row was scored by every program" in str(result)


def test_mistakes_are_explained_before_any_call(programs):
    lm = model()
    for given, rows, message in [
        (list(programs.values()), make_rows(5), "by name"),
        (programs, [], "testset is empty"),
        (programs | {"other": dspy.Predict("text -> tag")}, make_rows(5), "text"),
        (programs, make_rows(5001), "default cap"),
    ]:
        with pytest.raises(ShotsmithError, match=message):
            compare(given, rows, exact, lm=lm, progress=False)
    assert not lm.engine.prompts


def coverage(intervals, truth):
    return np.mean([each.low <= truth <= each.high for each in intervals])


@pytest.mark.parametrize("rows", [20, 200])
@pytest.mark.parametrize(("both", "wins", "losses"), [(0.4, 0.2, 0.1), (0.9, 0.05, 0.01), (0.1, 0.3, 0.3)])
def test_intervals_for_right_or_wrong_cover_the_truth(rows, both, wins, losses):
    draws = np.random.default_rng(0).choice(4, (1000, rows), p=[both, wins, losses, 1 - both - wins - losses])
    ours, theirs = draws <= 1, (draws == 0) | (draws == 2)
    assert 0.91 <= coverage(map(mean_interval, ours), both + wins) <= 0.98
    assert coverage(map(paired_interval, ours, theirs), wins - losses) >= 0.93


@pytest.mark.parametrize("rows", [20, 200])
def test_intervals_for_graded_scores_cover_the_truth(rows):
    rng = np.random.default_rng(0)
    theirs = rng.beta(4, 2, (1000, rows))
    ours = theirs + rng.normal(0.05, 0.1, theirs.shape)
    assert coverage(map(mean_interval, theirs), 2 / 3) >= 0.93
    assert coverage(map(paired_interval, ours, theirs), 0.05) >= 0.93


def test_a_row_that_is_a_demo_is_hidden_from_every_predictor_of_a_pipeline():
    program, lm = Pipeline(), model(with_summaries())
    program.summarise.demos = [{"question": f"item {n}", "summary": f"about item {n}"} for n in (1, 2)]
    program.classify.predict.demos = [
        {"summary": f"about item {n}", "reasoning": f"Secret {n}.", "answer": "red"} for n in (1, 2)
    ]
    compare({"": program}, make_rows(1, start=1), exact, lm=lm, progress=False)

    prompts = "".join(lm.engine.prompts)
    assert "Secret 2." in prompts
    assert "Secret 1." not in prompts
