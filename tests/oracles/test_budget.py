"""Caps are never passed, whoever makes the calls."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import dspy
import pytest
from dspy.dsp.utils.settings import main_thread_config
from faulty import ENGINES, after, chosen, fresh, race, score
from scripted import Colour, Engine, Server, chance, embed, exact, learner, make_rows

from shotsmith import Budget, Explora, Feeder, PlainAdapter, Race, SelfConsistency
from shotsmith.errors import InputError
from shotsmith.oracles.requests.budget import BudgetExhaustedError, Budgets, Cost

both_engines = pytest.mark.parametrize("engine", ENGINES)
MODEL = "openai/gpt-4o-mini"
A_CENT_A_CALL = {"usage": (9_990, 10), "prices": {MODEL: (1.0, 1.0)}}


def scripted_lm(engine=None, **settings):
    return dspy.LM("scripted/model", engine=engine or Engine(), **settings)


def judged_by(lm, **context):
    def metric(example, prediction):
        with dspy.context(lm=lm, **context):
            return dspy.Predict(Colour)(question=f"{prediction.answer} for {example.question}").answer != "red"

    return metric


class Wrapping(dspy.Module):
    def __init__(self):
        self.predict = dspy.Predict(Colour)


class Swallowing(Wrapping):
    def forward(self, question):
        for _ in range(3):
            with contextlib.suppress(BaseException):
                return self.predict(question=question)
        return dspy.Prediction(answer="red")


class Threaded(Wrapping):
    def forward(self, question):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(self.predict, question=question).result()


class OwnAdapter(Wrapping):
    def forward(self, question):
        with dspy.context(adapter=PlainAdapter()):
            return self.predict(question=question)


class Asynchronous(Wrapping):
    async def aforward(self, question):
        return await self.predict.acall(question=question)


JOBS = {
    "a judge": lambda lm: {"metric": judged_by(lm.copy())},
    "a judge with its own adapter": lambda lm: {"metric": judged_by(lm.copy(), adapter=PlainAdapter())},
    "a teacher": lambda lm: {"program": dspy.ChainOfThought(Colour), "teacher": taught_by(lm.copy(temperature=0.3))},
    "votes": lambda lm: {"program": SelfConsistency(dspy.Predict(Colour), n=3)},
    "several samples": lambda lm: {"program": dspy.Predict(Colour, n=3)},
    "swallowed exceptions": lambda lm: {"program": Swallowing()},
    "async": lambda lm: {"program": Asynchronous()},
}


def taught_by(lm):
    teacher = dspy.ChainOfThought(Colour)
    teacher.set_lm(lm)
    return teacher


@both_engines
@pytest.mark.parametrize("job", JOBS)
def test_every_kind_of_call_counts_against_the_cap(engine, job):
    with Server() as server:
        lm = server.lm(engine=engine)
        report = race(lm, budget=Budget(calls=25), **JOBS[job](lm)).report
    assert (report.calls, server.count, report.stop_reason) == (25, 25, "budget")


@both_engines
def test_the_adapters_second_try_counts(engine):
    with Server(lambda prompt: "No idea.") as server:
        result = score(server.lm(engine=engine), 20, budget=Budget(calls=15), num_threads=1)
    assert (result.calls, server.count, result.unanswerable) == (15, 15, {"unparsable": 7})


@pytest.mark.parametrize("program", [Threaded, OwnAdapter])
def test_a_program_that_leaves_our_context_is_still_capped_and_its_estimate_sends_nothing(program, monkeypatch):
    engine = Engine()
    monkeypatch.setitem(main_thread_config, "lm", scripted_lm(engine))  # dspy.configure, for this test alone
    assert Race(exact, k=3, checks=120).estimate(program(), make_rows(60)).calls == 120
    assert engine.prompts == []
    compiled = race(None, program=program(), budget=Budget(calls=25))
    assert compiled.report.calls == len(engine.prompts) == 25
    assert compiled.predict.callbacks == []


def test_what_a_program_makes_up_after_swallowing_the_refusal_is_not_scored():
    result = score(scripted_lm(), 20, program=Swallowing(), budget=Budget(calls=5))
    assert (result.rows, result.cut_short) == (5, True)


def test_a_judge_keeps_its_own_model():
    student, judge = Engine(), Engine()
    result = score(scripted_lm(student), metric=judged_by(dspy.LM("scripted/judge", engine=judge)))
    assert (len(student.prompts), len(judge.prompts), result.calls) == (8, 8, 16)


@both_engines
@pytest.mark.parametrize("max_tokens", [10, 9_000, None])
def test_a_server_that_bills_a_cent_a_call_gets_at_most_25_of_a_quarter(engine, max_tokens):
    budget = Budget(usd=0.25, prices=A_CENT_A_CALL["prices"])
    with Server(usage=A_CENT_A_CALL["usage"], latency=0.01) as server:
        lm = server.lm(engine=engine, max_tokens=max_tokens)
        report = race(lm, metric=judged_by(lm.copy()), budget=budget).report
    assert 23 <= server.count == report.calls <= 25
    assert report.usd == budget.spent.usd == pytest.approx(server.count / 100)
    assert report.usd <= 0.25
    assert report.stop_reason == "budget"


def test_a_second_run_on_one_budget_remembers_what_the_server_bills(tmp_path):
    budget = Budget(usd=0.085, prices=A_CENT_A_CALL["prices"])
    with Server(usage=A_CENT_A_CALL["usage"]) as server:
        for _ in range(3):
            score(server.lm(max_tokens=10), budget=budget, cache_dir=fresh(tmp_path))
    assert server.count == 8


@both_engines
@pytest.mark.parametrize("cap", [{"usd": 0.002}, {"tokens": 9000}])
def test_dollars_and_tokens_are_reserved_for_the_longest_reply(engine, cap):
    billed = []

    def verbose(number, handler):
        completion = handler.completion()
        limit = handler.body.get("max_tokens") or handler.body["max_completion_tokens"]
        billed.append((len(handler.prompt), limit if number > 1 else 1))
        given, made = billed[-1]
        completion["usage"] = {"prompt_tokens": given, "completion_tokens": made, "total_tokens": given + made}
        return handler.send(200, completion)

    with Server(fault=verbose) as server:
        result = score(server.lm(engine=engine), 30, budget=Budget(**cap))
    assert result.cut_short
    assert result.tokens == sum(map(sum, billed))
    assert result.usd == pytest.approx(sum(0.15 * given + 0.6 * made for given, made in billed) / 1e6)
    assert all(limit / 2 < getattr(result, name) <= limit for name, limit in cap.items())


@pytest.mark.parametrize(
    ("cap", "calls"),
    [({"calls": 0}, 0), ({"calls": 1}, 1), ({"calls": 2.9}, 2), ({"calls": 1e1}, 10), ({"usd": 1e-9}, 0)]
    + [({name: 0}, 0) for name in ("usd", "tokens", "seconds")],
)
@pytest.mark.parametrize("optimizer", [Race, Explora, Feeder])
def test_a_tiny_or_fractional_cap_is_an_ordinary_end(optimizer, cap, calls):
    engine = Engine()
    budget = Budget(**cap, prices={"scripted/model": (1, 1)})
    compiled = optimizer(exact, k=3, lm=scripted_lm(engine), budget=budget, embedder=embed, progress=False).compile(
        dspy.Predict(Colour), make_rows(30)
    )
    assert compiled.report.calls == len(engine.prompts) <= calls
    assert compiled.report.stop_reason == "budget"


def test_a_cap_below_one_request_says_what_to_change():
    result = score(scripted_lm(), budget=Budget(tokens=500))
    assert result.calls == 0
    assert "lower max_tokens" in str(result)


@pytest.mark.parametrize("cap", [-1, "5", True, float("nan"), float("inf")])
def test_a_cap_that_is_no_amount_is_refused(cap):
    with pytest.raises(InputError, match="cap on calls"):
        Budget(calls=cap)


def test_a_dollar_cap_needs_a_price_for_the_student_and_for_the_judge():
    student, judge = Engine(), Engine()
    with pytest.raises(InputError, match="price of scripted/model"):
        score(scripted_lm(student), budget=Budget(usd=1))
    assert student.prompts == []
    with pytest.raises(InputError, match="price of scripted/judge"):
        metric = judged_by(dspy.LM("scripted/judge", engine=judge))
        score(scripted_lm(student), metric=metric, budget=Budget(usd=1, prices={"scripted/model": (1, 1)}))
    assert judge.prompts == []


@both_engines
def test_a_time_cap_ends_a_run_whose_server_hangs(engine, tmp_path):
    released = threading.Event()
    with Server(fault=after(3, lambda handler: released.wait(60))) as server:
        score(server.lm(engine=engine), 1, cache_dir=tmp_path)  # so that loading the client is not on the clock
        result = score(server.lm(engine=engine), 30, budget=Budget(seconds=1), num_threads=4)
        assert server.busy == 4
        released.set()
    assert (result.stop_reason, result.rows) == ("budget", 2)
    assert result.calls == server.count - 1 == 6
    assert result.tokens > 4 * 1024  # the abandoned requests may yet be billed


def test_one_budget_spans_runs_one_after_another_and_at_once(tmp_path):
    engine, budget = Engine(), Budget(calls=50)

    def run(_):
        return score(scripted_lm(engine), 20, budget=budget, cache_dir=fresh(tmp_path)).calls

    first = run(0)
    with ThreadPoolExecutor(3) as pool:
        rest = list(pool.map(run, range(3)))
    assert (first, sum(rest), len(engine.prompts), budget.spent.calls) == (20, 30, 50, 50)


def test_time_counts_only_inside_runs_and_until_the_last_of_them_ends():
    budget = Budget(seconds=100)
    first, second = budget.running(), budget.running()
    time.sleep(0.01)
    assert budget.seconds_left() == 100
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    left = budget.seconds_left()
    time.sleep(0.01)
    second.__exit__(None, None, None)
    assert budget.seconds_left() <= left - 0.01


def test_cents_add_up_exactly():
    budgets, cent = Budgets([Budget(usd=0.25)]), Cost(1, 0, 0.01)
    for _ in range(25):
        budgets.settle(budgets.reserve(lambda: cent), cent)
    assert budgets[0].spent.usd == 0.25
    with pytest.raises(BudgetExhaustedError):
        budgets.reserve(lambda: cent)


def test_a_run_that_was_cut_resumes_to_the_unbroken_result(tmp_path):
    whole, engine = race(scripted_lm(), cache_dir=fresh(tmp_path)), Engine()
    runs = [race(scripted_lm(engine), budget=Budget(calls=50)) for _ in range(3)]
    assert [run.report.cut_short for run in runs] == [True, True, False]
    assert chosen(runs[-1]) == chosen(whole)
    assert len(engine.prompts) == len(set(engine.prompts))
    # A run that was cut also confirms the leader that it had.
    assert whole.report.calls <= len(engine.prompts) <= whole.report.calls + 2 * 50 / 3


@pytest.mark.parametrize("cap", [{"calls": 150}, {"usd": 0.05}, {"tokens": 50_000}])
def test_a_plan_made_for_a_cap_is_the_same_on_any_threads_and_from_the_cache(cap, tmp_path):
    def run(threads, folder):
        budget = Budget(**cap, prices={"scripted/model": (1, 1)})
        return race(scripted_lm(max_tokens=20), checks=None, budget=budget, num_threads=threads, cache_dir=folder)

    folder = fresh(tmp_path)
    one, many, again = run(1, fresh(tmp_path)), run(32, folder), run(8, folder)
    assert chosen(one) == chosen(many) == chosen(again)
    assert (one.report.calls, again.report.calls, many.report.cut_short) == (many.report.calls, 0, False)


@pytest.mark.parametrize("job", ["a judge", "a judge with its own adapter", "a teacher", "votes"])
@pytest.mark.parametrize("reply", [learner, lambda prompt: "No idea." if chance(prompt) < 0.4 else learner(prompt)])
def test_the_estimate_sends_nothing_and_its_upper_figure_covers_the_run(job, reply):
    engine = Engine(reply)
    lm = scripted_lm(engine, max_tokens=50, input_cost_per_token=1e-6, output_cost_per_token=2e-6)
    settings = {"program": dspy.Predict(Colour), "metric": exact, "teacher": None, **JOBS[job](lm)}
    estimate = Race(settings["metric"], k=3, lm=lm, checks=60).estimate(
        settings["program"], make_rows(60), teacher=settings["teacher"]
    )
    assert engine.prompts == []
    report = race(lm, checks=60, **settings).report
    assert 0 < report.calls <= estimate.upper.calls
    assert report.tokens <= estimate.upper.tokens
    assert 0 < report.usd <= estimate.upper.usd
