"""The settings, inputs and programs that every optimizer takes."""

import json
import threading

import dspy
import numpy as np
import pandas as pd
import pytest
from contract import (
    SMALL,
    Pipeline,
    always_right,
    always_wrong,
    build,
    chosen,
    compile_with,
    every_optimizer,
    in_new_process,
    model,
    needs_a_demo,
    numbers,
    with_summaries,
)
from scripted import LABELS, Colour, chance, exact, items_in, learner, make_rows

from shotsmith import Auto, Budget, ExemplarSet, Explora, Feeder, PlainAdapter, Race, SelfConsistency, ShotsmithError
from shotsmith.models import encoder
from shotsmith.programs.content import demo_tokens

ROWS = make_rows(30)


@every_optimizer
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"rows": []}, "trainset is empty"),
        ({"rows": "rows.csv"}, "trainset is a str"),
        ({"rows": [("item 1", "red")]}, r"trainset\[0\] is a tuple"),
        ({"rows": [{"text": "item 1", "answer": "red"}]}, r"text.*question"),
        ({"rows": [*ROWS, {"question": "item 99", "answer": "pink"}]}, r"trainset\[30\].*pink.*red"),
        ({"rows": [row.with_inputs("question", "answer") for row in ROWS]}, "among its inputs"),
        ({"rows": [{"question": row.question} for row in ROWS]}, "answer"),
        ({"rows": ROWS[:1], "k": 1}, "larger than the pool"),
        ({"valset": []}, "valset is empty"),
        ({"k": 30}, "k=30 is larger than the pool"),
        ({"k": 0}, "k is 0"),
        ({"k": 2.5}, "k is 2.5"),
        ({"seed": -1}, "seed is -1"),
        ({"num_threads": 0}, "num_threads is 0"),
        ({"budget": 100}, "Give a Budget"),
        ({"metric": "exact"}, "metric is 'exact'"),
        ({"metric_threshold": "high"}, "metric_threshold is 'high'"),
        ({"max_demo_tokens": 5}, "max_demo_tokens=5"),
        ({"retriever": "knn"}, "similar, diverse"),
        ({"embedder": 3}, "embedder is 3"),
        ({"embedder": lambda texts: None, "retriever": "similar"}, "embedder"),
        ({"predictors": []}, "Choose from"),
        ({"program": dspy.Predict}, "Give a DSPy module"),
        ({"teacher": "openai/gpt-5"}, "Give a DSPy module"),
        ({"teacher": dspy.Predict("text -> tag")}, "The teacher has no predictor like"),
    ],
)
def test_bad_input_is_explained_before_any_call(kind, given, message):
    lm = model()
    with pytest.raises(ShotsmithError, match=message):
        compile_with(kind, lm, **given)
    assert not lm.engine.prompts


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (Race, {"checks": 0}),
        (Explora, {"top": 0}),
        (Explora, {"rounds": -1}),
        (Feeder, {"depth": 0}),
        (Feeder, {"necessity": True}),
        (Feeder, {"necessity": "exhaustive", "depth": None}),
        (Feeder, {"necessity_after_retrieval": True}),
    ],
)
def test_an_optimizers_own_settings_are_checked(kind, settings):
    with pytest.raises(ShotsmithError, match=next(iter(settings))):
        kind(exact, **settings)


@every_optimizer
def test_no_model_is_explained(kind):
    with pytest.raises(ShotsmithError, match="No model is configured"):
        compile_with(kind, None)


@every_optimizer
@pytest.mark.parametrize("count", [15, 30])
def test_a_few_rows_are_enough_for_the_default_settings(kind, count):
    optimizer = kind(exact, embedder=build(kind).embedder, progress=False, num_threads=1)
    with dspy.context(lm=model(needs_a_demo), adapter=PlainAdapter()):
        compiled = optimizer.compile(dspy.Predict(Colour), trainset=make_rows(count))
    assert len(set(chosen(compiled))) == optimizer.k or (kind is Auto and chosen(compiled))
    assert compiled.report.improved is None
    assert "not enough rows to tell" in str(compiled.report)
    assert compiled.report is optimizer.report


@every_optimizer
def test_every_kind_of_table_gives_the_same_result(kind):
    datasets = pytest.importorskip("datasets")
    lm, dicts = model(), [dict(row) for row in ROWS]
    numbered = {"question": [row.question for row in ROWS], "answer": [LABELS.index(row.answer) for row in ROWS]}
    tables = [
        dicts,
        iter(dicts),
        [dspy.Example(row) for row in dicts],
        [{name: np.str_(value) for name, value in row.items()} for row in dicts],
        pd.DataFrame(dicts).astype({"answer": "category"}),
        datasets.Dataset.from_dict(numbered).cast_column("answer", datasets.ClassLabel(names=list(LABELS))),
    ]
    expected = compile_with(kind, lm).demos
    for table in tables:
        compiled = compile_with(kind, lm, rows=table)
        assert (compiled.demos, compiled.report.calls) == (expected, 0)


@every_optimizer
def test_rows_with_gaps_are_left_out_and_named(kind):
    gaps = [{"question": f"item {90 + i}", "answer": gap} for i, gap in enumerate([np.nan, pd.NA, pd.NaT, None])]
    records = [*map(dict, ROWS), *gaps, {"question": np.float32("nan"), "answer": "red"}]
    lm = model()
    for table in (records, pd.DataFrame(records), pd.DataFrame(records).convert_dtypes()):
        compiled = compile_with(kind, lm, rows=table)
        assert chosen(compiled) == chosen(compile_with(kind, lm))
        assert ", ".join(f"trainset[{index}]" for index in range(30, 35)) in str(compiled.report)


def test_numpy_cells_become_pythons_own():
    frame = pd.DataFrame({"question": [f"item {n}" for n in range(9)], "tags": [np.array([1, 2])] * 9})
    frame["answer"] = [*range(8), None]
    program, lm = dspy.Predict("question, tags: list[int] -> answer: int"), model(lambda prompt: "<answer>1</answer>")
    demo = compile_with(Race, lm, program, frame, k=np.int64(2), seed=np.int64(0), checks=8).demos[0]
    assert (type(demo.answer), demo.tags) == (int, [1, 2])


@every_optimizer
def test_the_student_is_untouched_and_no_model_is_bound(kind):
    student = Pipeline()
    before = student.dump_state(), set(vars(student))
    with dspy.context(lm=model(with_summaries())):
        compiled = compile_with(kind, None, student, retriever="similar")
    assert (student.dump_state(), set(vars(student))) == before
    assert type(student.summarise) is dspy.Predict
    assert [predictor.lm for predictor in compiled.predictors()] == [None, None]


@every_optimizer
def test_a_report_attribute_of_the_users_own_is_kept(kind):
    student, optimizer = dspy.Predict(Colour), build(kind, lm=model())
    student.report = "quarterly"
    assert optimizer.compile(student, ROWS).report == "quarterly"
    assert optimizer.report.calls > 0


@every_optimizer
def test_each_predictors_demos_come_from_the_same_rows(kind):
    compiled = compile_with(kind, model(with_summaries(always_right)), Pipeline())
    rows = numbers(compiled.summarise.demos)
    assert len(rows) == 3
    assert numbers(compiled.classify.predict.demos, "summary") == rows


@every_optimizer
@pytest.mark.parametrize("wrap", [lambda program: program, lambda program: SelfConsistency(program, n=2)])
def test_a_teacher_writes_the_traces_with_its_own_model(kind, wrap):
    teacher, strong = dspy.ChainOfThought(Colour), model(always_right, name="scripted/strong")
    teacher.set_lm(strong)
    weak = model(always_wrong)
    compiled = compile_with(kind, weak, wrap(dspy.ChainOfThought(Colour)), make_rows(15), teacher=teacher)
    demos = compiled.predictors()[0].demos
    assert [str(demo.reasoning) for demo in demos] == [f"It looks {LABELS[n % 3]}." for n in numbers(demos)]
    assert compiled.report.calls == len(weak.engine.prompts) + len(strong.engine.prompts)


@every_optimizer
def test_a_weak_teacher_keeps_trying_until_it_has_k_traces(kind):
    def seldom_right(prompt):
        return always_right(prompt) if items_in(prompt)[1] % 5 == 1 else always_wrong(prompt)

    compiled = compile_with(kind, model(seldom_right), dspy.ChainOfThought(Colour), make_rows(90), k=4)
    assert ["reasoning" in demo for demo in compiled.predict.demos] == [True] * 4


@every_optimizer
def test_current_demos_are_a_baseline(kind):
    student = dspy.Predict(Colour)
    student.demos = make_rows(1, start=900)
    lm = model(lambda prompt: always_right(prompt) if 900 in items_in(prompt)[0] else always_wrong(prompt))
    compiled = compile_with(kind, lm, student)
    assert compiled.report.baselines == {"no demos": 0, "the current demos": 1}
    assert compiled.report.improved is False
    assert chosen(compiled) == [900]


@every_optimizer
@pytest.mark.parametrize("signature", [dspy.Predict, dspy.ChainOfThought])
def test_demos_fit_in_max_demo_tokens(kind, signature):
    rows = [{**row, "question": row.question + " and so on" * (index % 10)} for index, row in enumerate(make_rows(40))]
    (predictor,) = compile_with(kind, model(always_right), signature(Colour), rows, max_demo_tokens=90).predictors()
    assert len(predictor.demos) == 3
    assert sum(map(demo_tokens, predictor.demos)) <= 90


@every_optimizer
def test_a_graded_metric_is_reported_on_its_own_scale(kind):
    report = compile_with(kind, model(needs_a_demo), metric=lambda e, p: 1 + 4 * exact(e, p), metric_threshold=4).report
    assert (report.score, report.baselines, report.gains) == (5, {"no demos": 1}, {"no demos": 4})


@every_optimizer
def test_the_thread_count_never_changes_the_result(kind, tmp_path):
    runs = [compile_with(kind, model(), num_threads=n, cache_dir=tmp_path / str(n)) for n in (1, 32)]
    one, many = map(ExemplarSet.from_program, runs)
    assert (one.demos, one.runners_up) == (many.demos, many.runners_up)


@every_optimizer
def test_32_requests_are_in_flight_by_default(kind):
    together, arrivals = threading.Barrier(32), iter(range(10**6))

    def waits_for_company(prompt):
        if next(arrivals) < 32:
            together.wait(30)
        return learner(prompt)

    own = {
        Race: {"checks": 200},
        Auto: {"checks": 200, "use_probabilities": False},  # one request goes ahead to ask for them
        Explora: {"rounds": 0, "top": 2, "others": 0},
        Feeder: {},
    }[kind]
    optimizer = kind(exact, lm=model(waits_for_company), embedder=build(kind).embedder, progress=False, **own)
    with dspy.context(adapter=PlainAdapter()):
        assert optimizer.compile(dspy.Predict(Colour), make_rows(90)).report.failed == 0
    assert not together.broken


@every_optimizer
def test_the_trainset_may_be_the_valset(kind):
    lm = model()
    compiled = compile_with(kind, lm, valset=ROWS)
    assert chosen(compiled) == chosen(compile_with(kind, lm))
    assert "in both the trainset and the valset" in str(compiled.report)


def test_race_stops_early_when_it_cannot_tell_sets_apart():
    with dspy.context(adapter=PlainAdapter()):
        report = compile_with(Race, model(always_right), rows=make_rows(200), checks=None).report
    assert report.stop_reason == "settled"
    assert report.calls < 500
    assert "stopped early" in str(report)


def test_race_prefers_the_shorter_of_equal_prompts_when_it_searches_the_size():
    def needs_three(prompt):
        return always_right(prompt) if len(items_in(prompt)[0]) >= 3 else always_wrong(prompt)

    with dspy.context(adapter=PlainAdapter()):
        compiled = compile_with(Race, model(needs_three), rows=make_rows(60), k=None, checks=300)
    assert 3 <= len(compiled.demos) <= 5


def test_race_climbs_a_graded_metric_that_never_passes():
    def reply(prompt):
        demos, query = items_in(prompt)
        return f"{0.1 * sum(demo % 4 == 0 for demo in demos) + 0.05 * chance(query, demos):.4f}"

    with dspy.context(adapter=PlainAdapter()):
        program, graded = dspy.Predict("question -> answer"), lambda example, prediction: float(prediction.answer)
        compiled = compile_with(Race, model(reply), program, make_rows(60), metric=graded, checks=300)
    assert sum(number % 4 == 0 for number in chosen(compiled)) >= 2


def test_plain_dspy_loads_the_demos_without_importing_shotsmith(tmp_path):
    programs = [compile_with(kind, model(), retriever=retriever) for kind in SMALL for retriever in (None, "similar")]
    for index, program in enumerate(programs):
        program.save(tmp_path / f"{index}.json")
    code = """
        import json, sys, dspy
        sys.modules["shotsmith"] = None
        programs = [dspy.Predict("question -> answer") for _ in range(8)]
        for index, program in enumerate(programs):
            program.load(f"{index}.json")
        print(json.dumps([program.demos for program in programs]))
    """
    assert list(map(numbers, json.loads(in_new_process(code, tmp_path)))) == list(map(chosen, programs))


@every_optimizer
def test_the_report_prints_and_serialises(kind, capsys):
    lm = model(needs_a_demo)
    report = compile_with(kind, lm, progress=True, budget=Budget(prices={lm.model: (1, 1)})).report
    lines, rows = str(report).splitlines(), report.baseline_rows["no demos"]
    assert lines[0] == f"{kind.__name__} on scripted/model" + ("." if kind is Auto else ": 3 demos.")
    assert "not a held-out score" in lines[1]
    assert lines[2] == f"  The winner scores 1.000 where no demos score 0.000, on {rows} rows."
    assert f"Cost: {len(lm.engine.prompts)} calls" in str(report)
    assert json.loads(json.dumps(report.to_dict()))["usd"] > 0
    assert f"{report.calls} calls" in capsys.readouterr().err


def test_a_sets_recorded_cost_is_the_same_when_the_cache_paid_for_it():
    lm = model()
    first, second = (ExemplarSet.from_program(compile_with(Race, lm)).origin["cost"] for _ in range(2))

    assert first == second
    assert first["calls"] == len(lm.engine.prompts)
    assert first["tokens"] > 0
    assert first["usd"] is None


def test_explora_finds_a_broken_model_before_it_loads_the_encoder(monkeypatch):
    loaded = []
    monkeypatch.setattr(encoder, "_load", loaded.append)

    with pytest.raises(ShotsmithError, match="rejected the request"):
        compile_with(Explora, model(lambda prompt: 1 / 0), embedder=None)
    assert len(chosen(compile_with(Explora, model(), embedder=None, budget=Budget(calls=0)))) == 3
    assert not loaded
