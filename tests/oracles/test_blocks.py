"""`with Budget(...)` around any DSPy code."""

import asyncio
import contextlib
import multiprocessing.pool
import pickle
import queue
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import dspy
import pytest
from dspy.dsp.utils.settings import main_thread_config
from dspy.lm15 import response_to_events
from faulty import after, fresh, on, race, score
from scripted import Colour, Engine, Server, chance, exact, learner, make_rows

from shotsmith import Budget, Race, ShotsmithError
from shotsmith.data.rows import read_rows
from shotsmith.errors import BudgetError, ModelError
from shotsmith.oracles.checks import Check
from shotsmith.oracles.evaluator import Access, Evaluator


def scripted_lm(engine=None, **settings):
    return dspy.LM("scripted/model", engine=engine or Engine(lambda prompt: "yes"), **{"cache": False, **settings})


def writer(prompt):
    """Answers whichever fields an optimizer's own prompts ask for."""
    if "discussion" in prompt:
        return "<discussion>\nNone.\n</discussion>\n<module_advice>\n{}\n</module_advice>"
    text, fields = (
        f"Name the colour, take {chance(prompt)}.",
        re.findall(r"\d\. `(\w+)`", prompt.partition("output fields")[2]),
    )
    return "".join(f"<{name}>\n{text}\n</{name}>\n" for name in fields) or f"```\n{text}\n```"


def graded(example, prediction, trace=None, pred_name=None, pred_trace=None):
    return float(exact(example, prediction))


def gepa(program, rows, proposer):
    optimizer = dspy.GEPA(graded, max_metric_calls=2000, reflection_lm=proposer, num_threads=4)
    return optimizer.compile(program, trainset=rows[:12], valset=rows[12:20])


def random_search(program, rows, proposer):
    optimizer = dspy.BootstrapFewShotWithRandomSearch(graded, num_threads=8, max_errors=10**6)
    return optimizer.compile(program, trainset=rows)


def mipro(program, rows, proposer):
    optimizer = dspy.MIPROv2(graded, auto="light", prompt_model=proposer, num_threads=4, max_bootstrapped_demos=1)
    return optimizer.compile(program, trainset=rows)


def simba(program, rows, proposer):
    optimizer = dspy.SIMBA(metric=graded, bsize=4, num_candidates=3, max_demos=0, prompt_model=proposer, num_threads=4)
    return optimizer.compile(program, trainset=rows)


def better_together(program, rows, proposer):
    program.set_lm(dspy.settings.lm)
    inner = dspy.GEPA(graded, max_metric_calls=2000, reflection_lm=proposer, num_threads=4)
    return dspy.BetterTogether(graded, p=inner).compile(program, trainset=rows, strategy="p -> p")


@pytest.mark.parametrize("optimize", [gepa, random_search, mipro, simba, better_together])
def test_dspys_optimizers_stop_at_the_cap_with_every_request_counted(optimize):
    def one_in_ten(number, handler):
        return number % 10 == 0 and handler.fail(503)

    def fickle(prompt):
        return learner(prompt.replace("item ", f"item {int(3 * chance(students.count))}"))

    with Server(fickle, fault=one_in_ten, latency=0.002) as students, Server(writer, fault=one_in_ten) as writers:
        with (
            pytest.raises(ShotsmithError, match=r"Budget\(calls=90\) ran out"),
            dspy.context(lm=students.lm(cache=False)),
            Budget(calls=90) as budget,
        ):
            optimize(dspy.Predict(Colour), make_rows(30), writers.lm(cache=False))
        assert budget.spent.calls == students.count + writers.count == 90
    assert (writers.count > 0) == (optimize is not random_search)


def test_a_block_keeps_the_meaning_of_the_code_inside(monkeypatch):
    engine = Engine(lambda prompt: f"reply {len(engine.prompts)}")
    with Budget(prices={"scripted/model": (1, 1)}) as budget:
        monkeypatch.setitem(main_thread_config, "lm", scripted_lm(engine))  # as dspy.configure does
        sampling, caching = dspy.settings.lm, scripted_lm(engine, cache=True)
        replies = [sampling("Hi."), sampling.copy()("Hi.", n=2), caching("Hi."), caching("Hi.")]
    assert replies == [["reply 1"], ["reply 2", "reply 3"], ["reply 4"], ["reply 4"]]
    assert caching("Hi.") == ["reply 4"]
    assert (budget.spent.calls, budget.spent.usd) == (4, pytest.approx(budget.spent.tokens / 1e6))


def test_what_a_block_returns_holds_nothing_of_ours():
    with Server() as server, Budget(calls=50):
        program = dspy.Predict(Colour)
        program.set_lm(server.lm())
        compiled = dspy.BootstrapFewShot(exact).compile(program, trainset=make_rows(4))
    assert b"shotsmith" not in pickle.dumps((compiled.lm, compiled.demos, list(vars(compiled))))


def test_an_error_about_one_request_is_the_callers_and_a_bad_key_ends_the_block():
    with Server(fault=lambda number, handler: handler.fail({1: 400}.get(number, 401), "No.")) as server:
        lm = server.lm(cache=False)
        with pytest.raises(ModelError, match="no valid API key"), Budget() as budget:
            with pytest.raises(dspy.LMInvalidRequestError):
                lm("Hi.")
            for _ in range(3):
                with contextlib.suppress(Exception):
                    lm("Hi.")
    assert budget.spent.calls == server.count == 2


def test_a_swallowed_refusal_still_ends_the_block_with_an_error():
    lm = scripted_lm()
    with pytest.raises(BudgetError), Budget(calls=1):
        for _ in range(3):
            with contextlib.suppress(BaseException):
                lm("Hi.")
    assert lm("Hi.") == ["yes"]
    assert len(lm.engine.prompts) == 2


def test_an_inner_cap_ends_the_inner_block_and_an_outer_cap_ends_both():
    lm, inner = scripted_lm(), []
    with pytest.raises(BudgetError, match="calls=5"), Budget(calls=5) as outer:
        while True:
            with contextlib.suppress(ShotsmithError), outer, Budget(calls=2) as budget:
                inner.append(budget)
                lm("Hi.", n=3)
    assert [budget.spent.calls for budget in (*inner, outer)] == [2, 2, 1, 5]


@pytest.mark.parametrize("passed", ["none", "the same", "a larger one"])
def test_a_job_in_a_block_plans_for_what_is_left(passed):
    lm = scripted_lm(Engine())
    with Budget(calls=150) as budget:
        lm("item 1", n=30)
        own = {"none": None, "the same": budget, "a larger one": Budget(calls=1000)}[passed]
        estimate = Race(exact, k=3, lm=lm, budget=own).estimate(dspy.Predict(Colour), make_rows(60))
        report = race(lm, checks=None, budget=own).report
    assert estimate.upper.calls == 120
    assert 60 < report.calls == budget.spent.calls - 30 == len(lm.engine.prompts) - 30 <= 120
    assert not report.cut_short


def test_a_run_in_a_metric_counts_for_both_and_a_check_that_it_cut_is_not_scored(tmp_path):
    lm, inner = scripted_lm(Engine()), Budget(calls=100)

    def metric(example, prediction):
        return score(lm, 4, budget=inner, cache_dir=fresh(tmp_path)).rows

    result = score(lm, metric=metric, budget=Budget(calls=12), num_threads=1)
    assert (result.calls, len(lm.engine.prompts), inner.spent.calls) == (12, 12, 9)
    assert result["it"].scores == [4, 4]


def test_a_run_in_a_metric_may_meet_its_own_cap_and_the_outer_run_goes_on(tmp_path):
    def metric(example, prediction):
        return race(lm, budget=inner, cache_dir=fresh(tmp_path)).report.cut_short

    lm, inner = scripted_lm(Engine()), Budget(calls=20)
    result = score(lm, 3, metric=metric, num_threads=1)
    assert (result["it"].scores, result.cut_short) == ([1, 1, 1], False)
    assert result.calls == len(lm.engine.prompts) == inner.spent.calls + 3 <= 23


def test_dspys_own_stand_in_model_works_in_a_block():
    with dspy.context(lm=dspy.utils.DummyLM([{"answer": "red"}, {"answer": "blue"}])), Budget() as budget:
        answers = [dspy.Predict(Colour)(question="item 1").answer for _ in range(2)]
    assert (answers, budget.spent.calls) == (["red", "blue"], 2)


def test_what_is_kept_back_is_safe_from_retries_and_can_be_spent_afterwards():
    program = dspy.Predict(Colour)
    rows = read_rows(make_rows(40), "rows", program, [])
    with Server(fault=on(range(2, 15, 2), lambda handler: handler.fail(503))) as server:
        access = Access(server.lm(), Budget(calls=100), progress=False)
        with Budget(calls=20), Evaluator.open(exact, access, "Test") as evaluator:
            checks = [Check(evaluator.admit(program), row) for row in rows]
            with evaluator.keeping_back(0.25):
                evaluator.outcomes(checks[:35])
            assert (server.count, evaluator.exhausted, evaluator.room) == (15, True, {"calls": 20})
            assert len(evaluator.outcomes(checks[35:])) == 5


def test_async_calls_at_the_cap_have_all_arrived_when_the_block_ends():
    async def ask(lm):
        await asyncio.gather(*(lm.acall(f"item {n}") for n in range(30)))

    with Server(latency=0.02) as server:
        with pytest.raises(BudgetError), Budget(calls=12) as budget:
            asyncio.run(ask(server.lm(cache=False)))
        assert budget.spent.calls == server.count == 12


class AsyncEngine:
    def __init__(self):
        self.engine, self.loops = Engine(), set()

    async def complete(self, request):
        self.loops.add(asyncio.get_running_loop())
        return self.engine.complete(request)

    async def stream(self, request):
        for event in response_to_events(await self.complete(request)):
            yield event


def test_a_stream_is_counted_and_runs_on_the_callers_loop():
    engine = AsyncEngine()
    lm = dspy.LM("scripted/model", engine=None, async_engine=engine, cache=False)
    program = dspy.streamify(dspy.Predict(Colour), is_async_program=True)

    async def listen():
        with dspy.context(lm=lm), Budget(calls=1):
            chunks.extend([chunk async for chunk in program(question="item 1")])
            assert engine.loops == {asyncio.get_running_loop()}
            [chunk async for chunk in program(question="item 2")]

    chunks = []
    with pytest.raises(BudgetError):
        asyncio.run(listen())
    assert len(chunks) > 1
    assert isinstance(chunks[-1], dspy.Prediction)
    assert len(engine.engine.prompts) == 1


def test_an_engine_that_passes_requests_on_is_counted_once():
    class Forwarding:
        def complete(self, request):
            return inner(request)

    with Server(fault=on({1}, lambda handler: handler.fail(503))) as server, Budget(calls=5) as budget:
        inner = server.lm(cache=False)
        dspy.LM(inner.model, engine=Forwarding(), cache=False)("item 1")
    assert budget.spent.calls == server.count == 2


@contextlib.contextmanager
def new_thread():
    def call(function):
        thread = threading.Thread(target=lambda: with_errors_kept(function, results))
        thread.start()
        thread.join()
        return results.get()

    results = queue.SimpleQueue()
    yield call


def with_errors_kept(function, results):
    try:
        results.put(function())
    except Exception as error:
        results.put(error)


@contextlib.contextmanager
def older_executor():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield lambda function: pool.submit(function).result()


@contextlib.contextmanager
def older_pool():
    with multiprocessing.pool.ThreadPool(1) as pool:
        pool.apply(int)
        yield pool.apply


@contextlib.contextmanager
def older_worker(kind=queue.Queue):
    def serve():
        for function in iter(work.get, None):
            with_errors_kept(function, results)

    work, results = kind(), queue.SimpleQueue()
    threading.Thread(target=serve).start()
    while kind is queue.Queue and not work.not_empty._waiters:
        threading.Event().wait(0.001)
    yield lambda function: work.put(function) or results.get()
    work.put(None)


@pytest.mark.parametrize("elsewhere", [new_thread, older_executor, older_pool, older_worker])
def test_a_judge_on_any_thread_is_capped_and_sends_nothing_in_a_dry_run(elsewhere):
    student, judge = scripted_lm(Engine()), scripted_lm()

    def metric(example, prediction):
        return call(lambda: judge(f"Is {example.question} {prediction.answer}?")) == ["yes"]

    with elsewhere() as call:
        estimates = [
            Race(m, k=3, lm=student, checks=60).estimate(dspy.Predict(Colour), make_rows(60)) for m in (exact, metric)
        ]
        assert not judge.engine.prompts
        result = score(student, metric=metric, budget=Budget(calls=9), num_threads=1)
        assert call(lambda: judge("After the run.")) == ["yes"]
    assert estimates[1].calls == 2 * estimates[0].calls
    assert result.calls == len(student.engine.prompts) + len(judge.engine.prompts) - 1 == 9
    assert result["it"].scores == [1] * 4


def test_an_older_thread_is_left_alone_unless_it_uses_the_blocks_own_lm():
    ours, theirs = scripted_lm(), scripted_lm()
    with older_worker(queue.SimpleQueue) as call, Budget(calls=5) as budget:
        ours("Hi.")
        call(lambda: theirs("Hi."))
        assert budget.spent.calls == 1
        call(lambda: ours.copy()("Hi."))
        assert budget.spent.calls == 2


def test_the_application_is_left_alone_while_a_block_is_open_on_another_thread():
    def block():
        with budget:
            lm("Hi.")
            opened.set()
            done.wait(30)

    lm, budget, opened, done = scripted_lm(), Budget(calls=1), threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as background, new_thread() as on_thread, older_executor() as in_pool:
        running = background.submit(block)
        opened.wait(30)
        replies = [lm("Hi."), on_thread(lambda: lm("Hi.")), in_pool(lambda: lm("Hi."))]
        done.set()
        running.result()
    assert (replies, budget.spent.calls) == ([["yes"]] * 3, 1)


def test_work_left_running_stays_under_the_cap():
    lm, ended = scripted_lm(), threading.Event()
    with ThreadPoolExecutor(2) as pool:
        with Budget(calls=3) as budget:
            for _ in range(10):
                pool.submit(lambda: ended.wait(30) and lm("Hi."))
        ended.set()
    assert budget.spent.calls == len(lm.engine.prompts) == 3


def test_a_time_cap_ends_a_block_whose_server_hangs():
    released = threading.Event()
    with Server(fault=after(0, lambda handler: released.wait(60))) as server:
        with pytest.raises(BudgetError, match="seconds"), Budget(seconds=0.5):
            server.lm()("item 1")
        released.set()
