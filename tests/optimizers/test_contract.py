"""What every optimizer owes its users."""

import asyncio
import datetime
import json
import math
import random
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import Literal

import dspy
import numpy as np
import pydantic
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
    static,
    with_summaries,
)
from scripted import Colour, Server, exact, in_format, items_in, learner, make_rows

from shotsmith import Budget, ExemplarSet, SelfConsistency, ShotsmithError, compare


@every_optimizer
@pytest.mark.parametrize("wrong", [False, 0.0, dspy.Prediction(score=False)], ids=repr)
def test_false_in_any_form_is_a_wrong_answer(kind, wrong):
    lm = model()
    plain = compile_with(kind, lm)
    other = compile_with(kind, lm, metric=lambda example, prediction: exact(example, prediction) or wrong)
    assert (chosen(other), other.report.score) == (chosen(plain), plain.report.score)
    assert other.report.baselines == plain.report.baselines


@every_optimizer
@pytest.mark.parametrize("result", [None, math.nan])
def test_a_metric_with_no_score_raises_and_names_the_row(kind, result):
    with pytest.raises(ShotsmithError, match=r"trainset\[\d+\]"):
        compile_with(kind, model(), metric=lambda example, prediction: result)


@every_optimizer
def test_only_scores_past_the_threshold_pass_and_a_new_threshold_repays_nothing(kind):
    def graded(example, prediction):
        return {"red": 0.01, "green": 0.1, "blue": 0.8}[example.answer]

    lm, program = model(always_right), dspy.ChainOfThought(Colour)
    compiled = compile_with(kind, lm, program, metric=graded)
    assert [demo.answer for demo in compiled.predict.demos] == ["blue"] * 3
    assert compile_with(kind, lm, program, metric=graded, metric_threshold=0.7).report.calls == 0

    lenient = compile_with(kind, lm, program, metric=graded, metric_threshold=0.05)
    assert lenient.report.details["bootstrapped"]["right"] > compiled.report.details["bootstrapped"]["right"]
    assert len(lm.engine.prompts) == len(set(lm.engine.prompts))


@every_optimizer
def test_async_metrics_and_programs_select_as_their_sync_twins_do(kind):
    class OnlyAsync(dspy.Module):
        def __init__(self):
            super().__init__()
            self.predict = dspy.Predict(Colour)

        async def aforward(self, question):
            return await self.predict.acall(question=question)

    async def metric(example, prediction):
        await asyncio.sleep(0)
        return exact(example, prediction)

    async def inside_a_notebook():
        return compile_with(kind, lm, OnlyAsync(), metric=metric)

    lm = model()
    assert chosen(asyncio.run(inside_a_notebook())) == chosen(compile_with(kind, lm))


@every_optimizer
def test_a_model_that_is_always_wrong_ends_with_nothing_helped(kind):
    report = compile_with(kind, model(always_wrong), **static(kind)).report
    assert report.improved is False
    assert "Nothing helped" in str(report)

    untaught = compile_with(kind, model(always_wrong), dspy.ChainOfThought(Colour), **static(kind))
    assert len(chosen(untaught)) == 3
    assert "3 of the 3 chosen rows have no correct run" in str(untaught.report)


@every_optimizer
def test_without_a_valset_the_split_is_seeded_and_disjoint(kind):
    def asked_with_no_demos(seed):
        lm = model(needs_a_demo, name=f"scripted/{len(runs)}")
        runs.append(compile_with(kind, lm, rows=make_rows(9), seed=seed, **static(kind)))
        checks = list(map(items_in, lm.engine.prompts))
        held_out = {query for demos, query in checks if not demos}
        assert held_out
        assert held_out.isdisjoint(demo for demos, _ in checks for demo in demos)
        return held_out

    runs = []
    assert asked_with_no_demos(0) == asked_with_no_demos(0) != asked_with_no_demos(1)


@every_optimizer
@pytest.mark.parametrize("retriever", [None, "similar"])
def test_a_repeated_question_is_never_its_own_demo(kind, retriever):
    lm, rows = model(), make_rows(20)
    twins = [row.copy(question=f"{row.question} ").with_inputs("question") for row in rows]
    compiled = compile_with(kind, lm, rows=rows + twins, valset=twins[:8], retriever=retriever)
    compare({"compiled": compiled}, twins, exact, lm=lm, progress=False)
    assert not any(query in demos for demos, query in map(items_in, lm.engine.prompts))
    assert "Left out as repeats: trainset[20] (as trainset[0])" in str(compiled.report)


@every_optimizer
def test_rows_with_another_name_for_the_answer_fail_before_any_call(kind):
    lm, rows = model(), [{"question": row.question, "label": row.answer} for row in make_rows(30)]
    for program in (dspy.Predict(Colour), Pipeline()):
        with pytest.raises(ShotsmithError, match=r"label.*answer"):
            compile_with(kind, lm, program, rows)
    assert not lm.engine.prompts


@every_optimizer
def test_a_dollar_cap_holds_with_threads_and_a_judge(kind):
    with Server(always_right, usage=(0, 10)) as server:
        judge, asks = server.lm("openai/judge", max_tokens=10), dspy.Predict(Colour)

        def judged(example, prediction):
            return asks(question=f"{prediction.answer} for {example.question}", lm=judge).answer == prediction.answer

        budget = Budget(usd=0.25, prices={"openai/student": (0, 1000), "openai/judge": (0, 1000)})
        lm = server.lm("openai/student", max_tokens=10)
        compiled = compile_with(kind, lm, metric=judged, budget=budget, num_threads=8)
    assert {body["model"] for body in server.bodies} == {"student", "judge"}
    assert compiled.report.calls == server.count <= 25
    assert compiled.report.stop_reason == "budget"
    assert len(chosen(compiled)) == 3


@every_optimizer
@pytest.mark.parametrize("program", [dspy.Predict(Colour), Pipeline()], ids=["predict", "pipeline"])
def test_a_dry_run_calls_nothing_and_its_upper_figure_covers_the_run(kind, program):
    lm = model(with_summaries(), max_tokens=50)
    optimizer = build(kind, lm=lm, budget=Budget(prices={lm.model: (1, 2)}))
    estimate = optimizer.estimate(program, make_rows(30))
    assert not lm.engine.prompts
    report = optimizer.compile(program, make_rows(30)).report
    assert report.calls <= estimate.upper.calls
    assert report.tokens <= estimate.upper.tokens
    assert 0 < report.usd <= estimate.upper.usd
    assert estimate.calls / 3 < report.calls < estimate.calls * 2


@every_optimizer
def test_rate_limits_do_not_change_the_selection(kind):
    def every_third(number, handler):
        return number % 3 == 0 and handler.fail(429, headers={"Retry-After": "0.001"})

    with Server(fault=every_third) as server:
        limited = compile_with(kind, server.lm(), rows=make_rows(15))
    assert limited.report.failed > 0
    assert chosen(limited) == chosen(compile_with(kind, model(), rows=make_rows(15)))


@every_optimizer
def test_an_expired_key_is_explained_and_the_rerun_pays_only_for_the_rest(kind, tmp_path):
    def expires(number, handler):
        return number >= 40 and handler.fail(401, "Incorrect API key: sk-test-secret", "invalid_api_key")

    settings = {"rows": make_rows(50), "cache_dir": tmp_path / "cache"}
    with Server(fault=expires) as server:
        with pytest.raises(ShotsmithError, match="key") as raised:
            compile_with(kind, server.lm(), **settings)
        server.fault, answered, before = None, server.bodies[:39], server.count
        compiled = compile_with(kind, server.lm(api_key="sk-test-renewed"), **settings)
    assert 0 < compiled.report.calls == server.count - before
    assert not [body for body in server.bodies[before:] if body in answered]
    ExemplarSet.from_program(compiled).save(tmp_path / "set.json")
    assert "sk-test" not in str(raised.value)
    assert not any(b"sk-test" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT], ids=["killed", "ctrl-c"])
def test_a_run_stopped_half_way_resumes_to_the_unbroken_result(stop):
    """One child runs all three optimizers at once, because starting Python is the slow part."""
    code = """if True:
        import signal, sys, threading, dspy
        from contract import SMALL, compile_with
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs inherit it ignored
        def run(kind):
            compile_with(kind, dspy.LM("openai/" + kind.__name__, api_base=sys.argv[1], api_key="k", model_type="chat"))
        first, *others = SMALL
        for kind in others:
            threading.Thread(target=run, args=(kind,), daemon=True).start()
        run(first)
    """
    half_way = {kind.__name__: threading.Event() for kind in SMALL}
    released = threading.Event()

    def asked_of(name):
        return sum(body["model"] == name for body in server.bodies)

    def hang_after_ten(number, handler):
        name = handler.body["model"]
        if asked_of(name) > 10 and not released.is_set():
            half_way[name].set()
            return released.wait()
        return False

    with Server(fault=hang_after_ten) as server:
        tests = Path(__file__).parents[1]
        with subprocess.Popen([sys.executable, "-c", code, server.url], cwd=tests, stderr=subprocess.DEVNULL) as child:
            reached = all(event.wait(120) for event in half_way.values())
            child.send_signal(stop)
        released.set()
        assert reached
        for kind in SMALL:
            resumed = compile_with(kind, server.lm(f"openai/{kind.__name__}"))
            assert chosen(resumed) == chosen(compile_with(kind, model()))
            assert asked_of(kind.__name__) <= resumed.report.needed + 2  # the two threads' requests


@every_optimizer
def test_bootstrapping_overlaps_its_calls_and_selects_as_one_thread_does(kind):
    together, arrivals = threading.Barrier(4), iter(range(10**6))

    def slow_at_first(prompt):
        if next(arrivals) < 4:
            together.wait(30)
        return learner(prompt)

    program = dspy.ChainOfThought(Colour)
    overlapped = compile_with(kind, model(slow_at_first, name="scripted/slow"), program, num_threads=8)
    assert overlapped.predict.demos == compile_with(kind, model(), program, num_threads=1).predict.demos


def test_a_seed_gives_the_same_demos_in_every_process(tmp_path):
    code = """
        from contract import *
        print([chosen(compile_with(kind, model(), seed=0, cache_dir="own")) for kind in SMALL])
    """
    assert json.loads(in_new_process(code, tmp_path)) == [chosen(compile_with(kind, model())) for kind in SMALL]


@every_optimizer
def test_global_random_state_is_untouched(kind):
    lm, program = model(), dspy.ChainOfThought(Colour)
    before = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
    compile_with(kind, lm, program, retriever="random")
    assert (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]) == before


@every_optimizer
def test_only_the_named_predictors_change(kind):
    lm, program = model(with_summaries(always_right)), Pipeline()
    program.summarise.demos = [dspy.Example(question="item 900", summary="mine")]
    compiled = compile_with(kind, lm, program, predictors=["classify"])
    assert compiled.summarise.demos == program.summarise.demos
    assert [list(demo) for demo in compiled.classify.predict.demos] == [["summary", "reasoning", "answer"]] * 3
    with pytest.raises(ShotsmithError, match=r"clasify.*summarise.*classify"):
        compile_with(kind, lm, program, predictors=["clasify"])


@every_optimizer
def test_bootstrapped_reasoning_survives_the_cache_and_saving(kind, tmp_path):
    lm, program = model(always_right), dspy.ChainOfThought(Colour)
    compile_with(kind, lm, program)
    cached = compile_with(kind, lm, program)
    assert cached.report.calls == 0
    ExemplarSet.from_program(cached).save(tmp_path / "set.json")
    cached.save(tmp_path / "program.json")
    plain = dspy.ChainOfThought(Colour)
    plain.load(tmp_path / "program.json")
    for each in (cached, plain, ExemplarSet.load(tmp_path / "set.json").apply(program)):
        each(question="item 500", lm=lm)
    assert lm.engine.prompts[-1] == lm.engine.prompts[-2] == lm.engine.prompts[-3]
    assert lm.engine.prompts[-1].count("It looks") == 3


@every_optimizer
@pytest.mark.parametrize("k", [20, 41])
def test_many_labels_are_covered_as_far_as_k_allows(kind, k):
    labels = tuple(f"class-{number}" for number in range(41))
    signature = dspy.Signature({"question": dspy.InputField(), "answer": (Literal[labels], dspy.OutputField())})
    rows = [{"question": f"item {n}", "answer": labels[n % 41]} for n in range(130)]
    lm = model(lambda prompt: in_format(prompt, labels[items_in(prompt)[1] % 41]))
    compiled = compile_with(kind, lm, dspy.Predict(signature), rows[:123], valset=rows[123:], k=k, **static(kind))
    covered = {demo.answer for demo in compiled.demos}
    assert len(covered) == k
    assert set(compiled.report.labels_left_out) == set(labels) - covered
    assert all(label in str(compiled.report) for label in compiled.report.labels_left_out[:12])


@every_optimizer
def test_only_the_named_model_is_called(kind):
    named, own = model(with_summaries()), model(name="scripted/own")
    program = Pipeline()
    program.classify.set_lm(own)
    compiled = compile_with(kind, named, program)
    assert compiled.report.calls == len(named.engine.prompts) > 0
    assert not own.engine.prompts
    assert (compiled.summarise.lm, compiled.classify.predict.lm) == (None, own)


def test_a_retrieving_program_gives_the_same_neighbours_in_a_new_process(tmp_path):
    expected = []
    for kind in SMALL:
        for retriever in ("similar", "diverse", "random", "entropy", "inter_prompt"):
            lm = model()
            compiled = compile_with(kind, lm, rows=make_rows(15), retriever=retriever)
            folder = tmp_path / f"saved-{len(expected):02}"
            compiled.save(folder, save_program=True)
            compiled.save(folder / "state.json")
            ExemplarSet.from_program(compiled).save(folder / "set.json")
            lm.engine.prompts.clear()
            compiled(question="item 500", lm=lm)
            ((neighbours, _),) = map(items_in, lm.engine.prompts)
            assert len(set(neighbours)) == 3
            expected.append([neighbours] * 6)
    code = """
        from contract import *
        from shotsmith import ExemplarSet
        found = []
        for folder in sorted(Path().glob("saved-*")):
            dspy.configure(lm=(lm := async_model()))
            sets = [ExemplarSet.load(folder / name) for name in ("state.json", "set.json")]
            programs = [each.apply(dspy.Predict(Colour), embedder=embed) for each in sets]
            for program in [*programs, dspy.load(folder, allow_pickle=True)]:
                program(question="item 500")
                asyncio.run(program.acall(question="item 500"))
            found.append([items_in(prompt)[0] for prompt in lm.engine.prompts])
        print(found)
    """
    assert json.loads(in_new_process(code, tmp_path)) == expected


class Sender(pydantic.BaseModel):
    name: str
    joined: datetime.date


class Envelope(pydantic.BaseModel):
    sender: Sender
    tags: list[str]


class Rich(dspy.Signature):
    picture: dspy.Image = dspy.InputField()
    envelope: Envelope = dspy.InputField()
    day: datetime.date = dspy.InputField()
    answer: str = dspy.OutputField()


@every_optimizer
def test_images_models_and_dates_render_the_same_after_loading(kind, tmp_path):
    day = datetime.date(2020, 2, 29)
    shared = {"envelope": Envelope(sender=Sender(name="Zoë", joined=day), tags=["a"]), "day": day}
    pictures = [dspy.Image(f"data:image/png;base64,{number:04}{'AAAA' * 4000}") for number in range(15)]
    lm = model(lambda prompt: in_format(prompt, "red"))
    compiled = compile_with(kind, lm, dspy.Predict(Rich), [{"picture": p, **shared, "answer": "red"} for p in pictures])
    assert compiled.report.calls == compiled.report.checks  # the rows differ only in their pictures
    assert compiled.report.notes == []

    ExemplarSet.from_program(compiled).save(tmp_path / "set.json")
    compiled.save(tmp_path / "program.json")
    plain = dspy.Predict(Rich)
    plain.load(tmp_path / "program.json")
    for each in (compiled, plain, ExemplarSet.load(tmp_path / "set.json").apply(dspy.Predict(Rich))):
        each(picture=pictures[0], **shared, lm=lm)
    original, *loaded = (request.messages for request in lm.engine.requests[-3:])
    assert loaded == [original, original]
    assert sum(part.type == "image" for message in original for part in message.parts) == 4


@every_optimizer
def test_votes_are_cached_one_by_one(kind):
    def voting(n):
        program = SelfConsistency(dspy.Predict(Colour), n=n, early_stop=False)
        return compile_with(kind, lm, program, make_rows(8), valset=make_rows(2, 100), k=2, **few)

    lm, few = model(needs_a_demo), {name: 8 for name in SMALL[kind] if name == "checks"}
    five = voting(5)
    assert five.report.calls == 5 * five.report.checks
    assert len(numbers(five.program.demos)) == 2
    again = voting(5).report
    assert (again.calls, again.cached) == (0, five.report.calls)
    assert voting(7).report.calls == 2 * five.report.checks


@every_optimizer
@pytest.mark.parametrize("temperature", [0.0, 0.1])
def test_an_explicit_temperature_reaches_the_model(kind, temperature):
    programs = {
        "scripted/config": dspy.Predict(Colour, temperature=temperature),
        "scripted/votes": SelfConsistency(dspy.Predict(Colour), n=2, temperature=temperature),
    }
    for name, program in programs.items():
        lm = model(name=name, temperature=0.9)
        compile_with(kind, lm, program, budget=Budget(calls=8))
        assert {request.config.temperature for request in lm.engine.requests} == {temperature}
