"""Votes in Auto's plans. The models are scripted, so their scores mean nothing."""

import itertools
from collections import defaultdict

import dspy
import pytest
from contract import always_right, model
from scripted import embed, exact, gold, in_format, items_in, make_rows

from shotsmith import Auto, Budget, ExemplarSet, PlainAdapter, SelfConsistency, ShotsmithError, compare

ROWS = [dspy.Example(**row, reasoning="So.").with_inputs("question") for row in make_rows(90)]


@pytest.fixture(autouse=True)
def short_prompts():
    with dspy.context(adapter=PlainAdapter()):
        yield


def program():
    return dspy.ChainOfThought("question -> answer: str")


def free_answers(rows):
    return [row.copy(answer=f"{row.answer} {row.question[5:]}").with_inputs("question") for row in rows]


def wrong_at_first():
    """The first reply to each prompt is wrong, and later ones are right."""
    counts = defaultdict(itertools.count)

    def reply(prompt):
        number = items_in(prompt)[1]
        return in_format(prompt, f"{gold(number + (not next(counts[prompt])))} {number}")

    return model(reply)


def build(lm, **settings):
    return Auto(exact, lm=lm, **{"embedder": embed, "progress": False, "k": 2, "budget": Budget(calls=200)} | settings)


def test_votes_that_help_are_confirmed_deployed_and_saved(tmp_path):
    lm, test = wrong_at_first(), free_answers(make_rows(5, 500))
    optimizer = build(lm, votes=3)
    compiled = optimizer.compile(program(), free_answers(ROWS))
    report = compiled.report
    assert (report.improved, report.cut_short, report.details["votes"]["kept"]) == (True, False, True)
    assert report.calls == len(lm.engine.prompts) <= 200
    assert "a majority of 3 samples" in str(report)

    ExemplarSet.from_program(compiled).save(tmp_path / "set.json")
    saved = ExemplarSet.load(tmp_path / "set.json")
    restored = saved.apply(program(), embedder=embed)
    assert (saved.origin["optimizer"], restored.n, restored.dump_state()) == ("Auto", 3, compiled.dump_state())
    assert compare({"": restored}, test, exact, lm=lm, progress=False)[""].score == 1


def test_the_estimate_covers_the_samples():
    optimizer = build(wrong_at_first(), votes=3, budget=None, checks=200)
    upper = optimizer.estimate(program(), free_answers(ROWS)).upper
    assert optimizer.compile(program(), free_answers(ROWS)).report.calls <= upper.calls


def test_a_prediction_costs_one_call_unless_more_are_allowed():
    compiled = build(lm := wrong_at_first(), budget=Budget(calls=60)).compile(program(), free_answers(ROWS))
    assert not isinstance(compiled, SelfConsistency)
    assert not any(request.config.temperature for request in lm.engine.requests)


@pytest.mark.parametrize(("calls", "said"), [(200, "kept to one sample"), (40, "Votes were not tried: the budget")])
def test_votes_that_are_not_shown_to_help_are_left_out(calls, said):
    lm = model(lambda prompt: f"{always_right(prompt)} {items_in(prompt)[1]}")
    compiled = build(lm, votes=3, budget=Budget(calls=calls)).compile(program(), free_answers(ROWS))
    assert not isinstance(compiled, SelfConsistency)
    assert said in str(compiled.report)


def test_votes_are_refused_where_they_cannot_be_deployed():
    with pytest.raises(ShotsmithError, match="cannot vote"):
        Auto(exact, votes=3, static=True)
    with pytest.raises(ShotsmithError, match="votes is 0"):
        Auto(exact, votes=0)
    with pytest.raises(ShotsmithError, match="already votes"):
        build(model(), votes=3).compile(SelfConsistency(program()), ROWS)
