"""A budget can cut a run anywhere."""

import dspy
import pytest
from contract import (
    Pipeline,
    always_right,
    build,
    chosen,
    compile_with,
    every_optimizer,
    model,
    needs_a_demo,
    with_summaries,
)
from scripted import Colour, items_in, make_rows

from shotsmith import Auto, Budget, Explora, Feeder, PlainAdapter, Race, SelfConsistency, ShotsmithError


@every_optimizer
@pytest.mark.parametrize("program", [dspy.Predict(Colour), dspy.ChainOfThought(Colour)], ids=["plain", "bootstrapped"])
def test_a_run_cut_at_any_stage_gives_a_usable_program_and_resumes(kind, program, tmp_path):
    def within(calls):
        return compile_with(kind, lm, program, budget=Budget(calls=calls), cache_dir=tmp_path / str(calls))

    lm = model()
    for calls in (0, 1, 3, 20):
        cut = within(calls)
        assert cut.report.calls <= calls
        assert cut.report.stop_reason == "budget"
        assert "The budget" in str(cut.report)
        cut(question="item 500", lm=lm)
        assert len(set(items_in(lm.engine.prompts[-1])[0])) == 3

    reports = [cut.report]
    while reports[-1].cut_short and len(reports) < 10:
        reports.append(within(20).report)
    assert not reports[-1].cut_short
    # A run that was cut has also confirmed the winner that it had then.
    assert 0 <= sum(report.calls for report in reports) - reports[-1].needed <= 7 * (len(reports) - 1)


@every_optimizer
def test_a_run_cut_near_its_end_resumes_to_the_unbroken_result(kind, tmp_path):
    lm = model()
    whole = compile_with(kind, lm, cache_dir=tmp_path / "whole")
    assert compile_with(kind, lm, budget=Budget(calls=whole.report.calls - 1)).report.cut_short
    resumed = compile_with(kind, lm)
    assert chosen(resumed) == chosen(whole)
    assert 0 < resumed.report.calls < whole.report.calls / 2


@pytest.mark.parametrize("calls", [0, 1, 2, 3, 5, 9, 20, 45])
@pytest.mark.parametrize("program", [dspy.Predict(Colour), Pipeline()], ids=["plain", "pipeline"])
def test_race_plans_for_any_budget(calls, program):
    lm = model(with_summaries(always_right))
    compiled = compile_with(Race, lm, program, checks=None, budget=Budget(calls=calls))
    assert compiled.report.calls == len(lm.engine.prompts) <= calls
    assert compiled.report.stop_reason == "budget"
    if calls >= 20:
        assert not compiled.report.cut_short
        assert [len(predictor.demos) for predictor in compiled.predictors()] == [3] * len(program.predictors())


@every_optimizer
@pytest.mark.parametrize("retriever", ["similar", "entropy"])
@pytest.mark.parametrize("budget", [{"calls": 0}, {"calls": 60}, {"tokens": 3000}, {"seconds": 0}], ids=str)
def test_a_retrieving_program_that_was_cut_still_retrieves(kind, retriever, budget):
    lm = model(needs_a_demo, max_tokens=10)  # or no demos might win, on the few rows that the cap allows
    compiled = compile_with(kind, lm, rows=make_rows(60), retriever=retriever, budget=Budget(**budget), **more(kind))
    assert compiled.report.stop_reason == "budget"
    compiled(question="item 500", lm=lm)
    assert len(set(items_in(lm.engine.prompts[-1])[0])) == 3


def more(kind):
    return {Race: {"checks": 100}, Auto: {"checks": 100}, Explora: {"validation_size": 20}, Feeder: {}}[kind]


@every_optimizer
def test_one_budget_spans_runs(kind):
    lm, budget = model(), Budget(calls=40)
    reports = [compile_with(kind, lm, budget=budget, seed=seed).report for seed in range(3)]
    assert sum(report.calls for report in reports) == len(lm.engine.prompts) == 40


@every_optimizer
@pytest.mark.parametrize("retriever", [None, "inter_prompt"])
def test_the_upper_estimate_holds_with_no_room_for_a_second_attempt(kind, retriever):
    """PlainAdapter never asks twice, so the figure is the plan's own."""
    lm, student = model(max_tokens=20), dspy.ChainOfThought(Colour)
    student.predict.demos = make_rows(8, start=900)
    optimizer = build(kind, lm=lm, retriever=retriever)
    with dspy.context(adapter=PlainAdapter()):
        upper = optimizer.estimate(student, make_rows(20)).upper
        report = optimizer.compile(student, make_rows(20)).report
    assert report.calls <= upper.calls
    assert report.tokens <= upper.tokens


@every_optimizer
def test_an_estimate_stays_within_the_budget(kind):
    estimate = build(kind, lm=model(), budget=Budget(calls=10)).estimate(dspy.Predict(Colour), make_rows(30))
    assert estimate.calls == estimate.upper.calls == 10


@pytest.mark.parametrize(
    ("kind", "settings"), [(Race, {"checks": 1000}), (Explora, {"validation_size": 200}), (Feeder, {"rounds": 3})]
)
def test_a_job_past_the_default_cap_is_refused_with_its_estimate(kind, settings):
    lm, program = model(), SelfConsistency(dspy.Predict(Colour), n=20)
    with pytest.raises(ShotsmithError, match=r"(?s)default cap of 10,000 calls.*Expected.*Budget\(calls="):
        compile_with(kind, lm, program, make_rows(400), **settings)
    assert not lm.engine.prompts
