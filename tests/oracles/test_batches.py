"""Batch APIs and the flex tier, against a scripted provider that follows the published formats."""

import _thread
import asyncio
import itertools
import json
import random
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import anthropic
import dspy
import openai
import pytest
from hosted import CLAUDE, GPT, OLD_GPT, Provider, error, is_marked, long_rows, prompt_of, with_demos
from scripted import Colour, Engine, chance, embed, exact, gold, in_format, items_in, learner, make_rows

from shotsmith import Auto, Budget, Explora, Feeder, PlainAdapter, Race, SelfConsistency, ShotsmithError, compare
from shotsmith.errors import InputError, ModelError
from shotsmith.oracles.compare import estimate_comparison
from shotsmith.oracles.evaluator import Access
from shotsmith.oracles.requests.batches import round as rounds
from shotsmith.oracles.requests.batches import sender

BOTH = pytest.mark.parametrize("model", [GPT, CLAUDE])


def score(lm, rows=8, program=None, metric=exact, **settings):
    programs = {"it": program or dspy.Predict(Colour)}
    return compare(programs, make_rows(rows), metric, lm=lm, progress=False, **{"batch": True, **settings})


def query(body):
    return items_in(prompt_of(body))[1]


def paid_once(server):
    return max(Counter(server.paid_for).values()) == 1


def pending(tmp_path):
    return list(tmp_path.glob("default-cache/batches-v1/*.json"))


def is_creation(handler):
    return handler.command == "POST" and handler.path.endswith("/batches")


@pytest.mark.parametrize(("model", "kind"), [(GPT, "auto"), (OLD_GPT, "chat"), (CLAUDE, "auto")])
def test_a_batch_gives_the_direct_scores_at_half_the_price_and_shares_the_cache(model, kind, tmp_path):
    with Provider(lambda prompt: "\u2028" + learner(prompt)) as server:
        lm = server.lm(model, model_type=kind)
        estimate = estimate_comparison({"it": dspy.Predict(Colour)}, make_rows(12), exact, Access(lm, batch=True))
        batched = score(lm, 12)
        assert (server.count, server.waits, batched.waits, batched.calls, batched.cached) == (0, 1, 1, 12, 0)
        assert batched.usd == pytest.approx(server.usd) and not pending(tmp_path)
        assert score(lm, 12, batch=False).calls == score(lm, 12).calls == 0
        direct = score(lm, 12, batch=False, cache_dir=tmp_path / "other")
        full = estimate_comparison({"it": dspy.Predict(Colour)}, make_rows(12), exact, Access(lm))
    assert batched["it"].scores == direct["it"].scores and 0 < direct["it"].score < 1
    assert batched.usd == pytest.approx(direct.usd / 2) and estimate.usd == pytest.approx(full.usd / 2)


def test_the_real_openai_client_reads_our_batch_and_agrees_with_the_scripted_server():
    faults = {1: "expired", 2: error(500)}
    with Provider(line_fault=lambda body, attempt: attempt == 1 and faults.get(query(body))) as server:
        score(server.lm(GPT), 4)
        with openai.OpenAI(base_url=server.url, api_key="scripted") as client:
            retry, first = (openai.types.Batch.model_validate(each.to_dict()) for each in client.batches.list())
            ours = client.files.content("file-0").content
            good = [json.loads(line) for line in client.files.content(first.output_file_id).iter_lines()]
            bad = [json.loads(line) for line in client.files.content(first.error_file_id).iter_lines()]
            file = client.files.create(file=("ours.jsonl", ours), purpose="batch")
            again = client.batches.create(input_file_id=file.id, endpoint="/v1/responses", completion_window="24h")
            assert (again.status, client.batches.retrieve(again.id).request_counts.completed) == ("in_progress", 4)
    assert (first.status, retry.status, retry.request_counts.total, len(bad)) == ("expired", "completed", 2, 2)
    responses = [openai.types.responses.Response.construct(**line["response"]["body"]) for line in good]
    assert len(responses) == 2 and all(response.output_text.startswith("<answer>") for response in responses)
    allowed = openai.types.responses.ResponseCreateParams.__args__[0].__annotations__.keys()
    assert all(body.keys() <= allowed for body in server.lines)


def test_the_real_anthropic_client_reads_our_batch_and_agrees_with_the_scripted_server():
    faults = {1: "expired", 2: error(429)}
    with Provider(line_fault=lambda body, attempt: attempt == 1 and faults.get(query(body))) as server:
        score(server.lm(CLAUDE), 4)
        with anthropic.Anthropic(base_url=server.url.removesuffix("/v1"), api_key="scripted") as client:
            results = {each.custom_id: each.result.type for each in client.messages.batches.results("batch_0")}
            ours = [{"custom_id": name, "params": body} for name, body in server.batches["batch_0"].lines.items()]
            again = client.messages.batches.create(requests=ours)
            assert client.messages.batches.retrieve(again.id).request_counts.succeeded == 4
    assert Counter(results.values()) == {"succeeded": 2, "expired": 1, "errored": 1}


@BOTH
@pytest.mark.parametrize("seed", range(2))
def test_lines_that_fail_or_expire_are_sent_again_alone(model, seed, tmp_path):
    rng = random.Random(seed)
    kinds = ["expired", "missing", "canceled", error(500), error(429), None, None, None]
    faults = {(row, attempt): rng.choice(kinds) for row in range(12) for attempt in (1, 2)}
    with Provider(line_fault=lambda body, attempt: faults.get((query(body), attempt))) as server:
        result = score(server.lm(model), 12)
        direct = score(server.lm(model), 12, batch=False, cache_dir=tmp_path / "other")
    failures = sum(bool(faults[row, 1]) + bool(faults[row, 1] and faults[row, 2]) for row in range(12))
    assert result["it"].scores == direct["it"].scores and result.usd == pytest.approx(direct.usd / 2)
    assert (result.failed, result.calls, len(server.lines)) == (failures, 12 + failures, 12 + failures)
    assert not pending(tmp_path)


@BOTH
def test_a_prompt_that_is_too_long_is_one_unanswerable_check(model):
    too_long = error(400, "prompt is too long: 300000 tokens > 200000 maximum", "context_length_exceeded")
    with Provider(line_fault=lambda body, attempt: query(body) == 3 and too_long) as server:
        result = score(server.lm(model))
    assert (result.unanswerable, result.waits, result.failed) == ({"too long": 1}, 1, 0)


@BOTH
@pytest.mark.parametrize(
    ("fault", "words"), [("expired", "failed in 3 batches"), (error(400, "Bad sk-test-secret"), "Bad")]
)
def test_a_line_that_never_passes_ends_the_run_and_the_rest_are_kept(model, fault, words):
    with Provider(line_fault=lambda body, attempt: query(body) == 3 and fault) as server:
        with pytest.raises(ModelError, match=words) as raised:
            score(server.lm(model))
        server.line_fault = None
        assert score(server.lm(model)).calls == 1
    assert paid_once(server) and "sk-test-secret" not in str(raised.value)


@BOTH
def test_a_batch_that_its_owner_cancels_is_not_sent_again(model):
    def cancel(number, handler):
        for batch in handler.server.batches.values():
            handler.server.cancel(batch)

    with Provider(fault=cancel) as server, pytest.raises(ModelError, match="cancelled"):
        score(server.lm(model))
    assert len(server.batches) == 1


def test_batches_are_split_at_the_providers_limits(monkeypatch, tmp_path):
    with Provider(most_queued=5) as server:
        assert score(server.lm(GPT), 12).calls == 12 and paid_once(server)
    monkeypatch.setattr(sender, "MOST_LINES", 5)
    with Provider() as server:
        assert score(server.lm(CLAUDE), 12).waits == server.waits == 1
    assert [len(batch.lines) for batch in server.batches.values()] == [5, 5, 2]


@BOTH
@pytest.mark.parametrize("moment", ["while it waits", "before the id is known"])
def test_after_ctrl_c_the_same_call_collects_the_batch(model, moment, tmp_path):
    def interrupt(number, handler):
        if is_creation(handler) if moment == "before the id is known" else "batch_0" in handler.path:
            answer, handler.server.fault = handler.answer(), None
            _thread.interrupt_main()
            return handler.send(*answer)
        return None

    budget = Budget(calls=8, usd=0.01)
    with Provider(fault=interrupt) as server:
        with pytest.raises(KeyboardInterrupt):
            score(server.lm(model), budget=budget)
        [entry] = pending(tmp_path)
        assert ("batch_0" in entry.read_text()) == (moment == "while it waits") and "item" not in entry.read_text()
        assert budget.spent.calls == 8
        assert score(server.lm(model), budget=budget).rows == 8
    assert len(server.batches) == 1 and budget.spent.usd == pytest.approx(server.usd) and not pending(tmp_path)


_CHILD = """
import sys, dspy, scripted, shotsmith
lm = dspy.LM(sys.argv[1], api_base=sys.argv[2], api_key="sk-test-secret")
search = shotsmith.Race(scripted.exact, k=2, checks=150, lm=lm, batch=True, progress=False)
search.compile(dspy.Predict(scripted.Colour), scripted.make_rows(80))
"""


def test_after_kill_9_a_compile_goes_on_and_pays_nothing_twice(tmp_path):
    def kill(number, handler):
        if is_creation(handler) and handler.server.batches:  # the second batch is taken, and its id never arrives
            handler.answer()
            child.kill()
            return True
        return False

    def race(**settings):
        search = Race(exact, k=2, checks=150, lm=server.lm(CLAUDE), batch=True, progress=False, **settings)
        return search.compile(dspy.Predict(Colour), make_rows(80)).demos

    with Provider(fault=kill) as server:
        with subprocess.Popen(
            [sys.executable, "-c", _CHILD, CLAUDE, server.url], cwd=Path(__file__).parents[1]
        ) as child:
            assert child.wait() == -9
        server.fault = None
        resumed, lines = race(), len(server.lines)
        assert paid_once(server) and not pending(tmp_path)
        assert race(cache_dir=tmp_path / "clean") == resumed and len(server.lines) == 2 * lines


@BOTH
@pytest.mark.parametrize("is_taken", [True, False])
def test_a_failed_submission_or_look_is_retried_without_a_second_batch(model, is_taken):
    seen = set()

    def fail_once(number, handler):
        if (handler.command, handler.path) in seen:
            return False
        seen.add((handler.command, handler.path))
        if is_taken:
            handler.answer()
        return handler.fail(503)

    with Provider(fault=fail_once) as server:
        assert score(server.lm(model)).calls == 8
    assert len(server.batches) == 1


@BOTH
def test_a_time_cap_leaves_the_batch_for_later_and_one_that_is_deleted_is_sent_again(model):
    with Provider() as server:
        server.held = True
        while not server.batches:
            assert score(server.lm(model), budget=Budget(seconds=1)).cut_short
        server.held = False
        assert score(server.lm(model), 4).rows == 4 and len(server.batches) == 1
        server.batches.clear()
        assert score(server.lm(model)).rows == 8 and len(server.lines) == 4


@BOTH
@pytest.mark.parametrize("caps", [{"calls": 7}, {"usd": 0.002}, {"tokens": 9000}, {"usd": 0.00001}])
def test_a_batch_is_reserved_before_it_is_sent(model, caps):
    budget = Budget(**caps)
    with Provider(lambda prompt: learner(prompt) + " " * 4000) as server:  # near the worst case
        result = score(server.lm(model, max_tokens=1024 if model == CLAUDE else None), 30, budget=budget)
    assert result.cut_short and result.rows == len(server.lines) == budget.spent.calls < 30
    assert budget.allows(budget.spent) and budget.spent.usd == pytest.approx(server.usd)
    assert bool(server.lines) == (caps != {"usd": 0.00001})


@BOTH
def test_a_limit_of_ours_never_shortens_a_reply(model):
    def reply(prompt):
        return " " * 6000 * (items_in(prompt)[1] == 2) + learner(prompt)

    with Provider(reply) as server:
        result = score(server.lm(model), budget=Budget(usd=0.004))
    assert (result.rows, result.calls, result.unanswerable) == (8, 9, {}) and result.usd == pytest.approx(server.usd)


def test_a_stop_that_the_api_lacks_is_still_kept():
    with Provider(lambda prompt: "red END blue") as server, dspy.context(adapter=PlainAdapter()):
        assert not score(server.lm(OLD_GPT, stop=[" END"]), 3).unanswerable


def test_marks_stack_with_the_batch():
    with Provider() as server:
        result = score(server.lm(CLAUDE), program=with_demos(long_rows(4, 500, 100)))
    assert all(map(is_marked, server.lines)) and result.usd == pytest.approx(server.usd)


class TwoSteps(dspy.Module):
    """Its second prompt differs on every run, as with a live tool."""

    runs = itertools.count()

    def __init__(self):
        self.draft, self.check = dspy.Predict(Colour), dspy.Predict("question, draft -> answer")

    def forward(self, question):
        draft = self.draft(question=question).answer
        return self.check(question=question, draft=f"{draft} {next(self.runs)}")


class Awaited(dspy.Module):
    def __init__(self):
        self.ask = dspy.Predict(Colour)

    async def aforward(self, question):
        both = (self.ask.acall(question=question), self.ask.acall(question=f"{question}?"))
        return (await asyncio.gather(*both))[0]


def test_each_step_of_a_program_is_one_wait_and_its_code_runs_once():
    before = next(TwoSteps.runs)
    with Provider() as server:
        result = score(server.lm(), 40, TwoSteps(), num_threads=4)
    assert (result.rows, server.waits, server.count, next(TwoSteps.runs) - before) == (40, 2, 0, 41)


def test_a_cap_on_calls_is_not_all_spent_on_first_steps():
    with Provider() as server:
        assert score(server.lm(), 40, TwoSteps(), budget=Budget(calls=20), num_threads=1).rows == 10


def test_only_the_users_own_code_needs_a_thread_to_wait_on(monkeypatch):
    monkeypatch.setattr("shotsmith.oracles.evaluator.MOST_WAITING", 5)
    with Provider() as server:
        assert score(server.lm(), 20, num_threads=1).waits == 1
        assert score(server.lm(CLAUDE), 10, TwoSteps(), num_threads=1).waits == 4


@pytest.mark.parametrize(("make", "lines"), [(Awaited, 8), (lambda: SelfConsistency(dspy.Predict(Colour), 3), 8)])
def test_requests_from_a_checks_other_threads_join_the_batch(make, lines):
    with Provider() as server:
        result = score(server.lm(), 4, make())
    assert (result.rows, len(server.lines), server.count) == (4, lines, 0)


def test_a_lock_around_the_model_call_does_not_hang(monkeypatch):
    monkeypatch.setattr(rounds, "_STALLED_SECONDS", 0.05)
    lock = threading.Lock()

    class Locked(Awaited):
        def forward(self, question):
            with lock:
                return self.ask(question=question)

    with Provider() as server:
        assert score(server.lm(), 3, Locked()).rows == 3


def test_a_judge_goes_by_batch_if_it_can_and_else_directly():
    def judged_by(lm):
        return lambda example, prediction: bool(dspy.Predict(Colour)(question=f"{example.question}!", lm=lm))

    with Provider() as server:
        assert score(server.lm(), metric=judged_by(server.lm(CLAUDE))).waits == 2 and len(server.lines) == 16
        result = score(server.lm(), metric=judged_by(dspy.LM("scripted/judge", engine=Engine())))
    assert (result.waits, result.calls) == (0, 8)


def test_an_error_in_the_users_code_ends_the_round_and_keeps_what_was_paid_for():
    threads = threading.active_count()
    with Provider() as server:
        with pytest.raises(InputError, match="ZeroDivisionError"):
            score(server.lm(), 12, metric=lambda example, prediction: 1 / 0, num_threads=2)
        assert score(server.lm(), 12).rows == 12 and len(server.batches) == 1
    while threading.active_count() > threads:
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda server: dspy.LM("scripted/model", engine=Engine()), "cannot be reached by batch"),
        (lambda server: server.lm("groq/some-model"), "cannot be reached by batch"),
        (lambda server: server.lm(service_tier="flex"), "no service tier"),
    ],
)
def test_a_model_with_no_batch_api_is_refused_before_any_request(make, words):
    with Provider() as server, pytest.raises(InputError, match=words):
        score(make(server))
    assert not server.requests


def test_a_server_with_no_batch_api_is_named_and_costs_nothing(tmp_path):
    budget = Budget(calls=8)
    server = Provider(fault=lambda number, handler: handler.fail(404, "Not found"))
    with server, pytest.raises(ShotsmithError, match="has no batch API"):
        score(server.lm(), budget=budget)
    assert budget.spent.calls == 0 and not pending(tmp_path)


@pytest.mark.parametrize(
    ("kind", "settings", "program", "model"),
    [
        (Race, {"checks": 400}, dspy.Predict(Colour), GPT),
        (Race, {"budget": Budget(usd=0.04)}, dspy.Predict(Colour), CLAUDE),
        (Race, {"budget": Budget(calls=200)}, dspy.ChainOfThought(Colour), OLD_GPT),
        (Auto, {"checks": 200}, dspy.Predict(Colour), OLD_GPT),
        (Auto, {"checks": 200}, dspy.ChainOfThought(Colour), OLD_GPT),
        (Explora, {"validation_size": 4}, dspy.Predict(Colour), CLAUDE),
        (Feeder, {}, dspy.ChainOfThought(Colour), OLD_GPT),
    ],
)
def test_a_compile_of_one_predictor_waits_at_most_five_times(kind, settings, program, model):
    with Provider() as server:
        search = kind(exact, k=3, lm=server.lm(model), batch=True, embedder=embed, progress=False, **settings)
        report = search.compile(program, make_rows(90)).report
        assert (server.count, report.cut_short, report.waits) == (0, False, server.waits) and 3 <= server.waits <= 5
        assert report.confirmation_rows and report.usd == pytest.approx(server.usd)


@pytest.mark.parametrize(("demos_help", "looks"), [(True, [16]), (False, [16, 34])])
def test_a_clear_gain_is_confirmed_at_the_first_of_two_looks(demos_help, looks):
    def answer(prompt):
        demos, row = items_in(prompt)
        right = bool(demos) if demos_help else chance(row, demos) < 0.5
        return in_format(prompt, gold(row + (not right)))

    with Provider(answer) as server:
        search = Race(exact, k=2, checks=300, lm=server.lm(OLD_GPT), batch=True, progress=False)
        report = search.compile(dspy.Predict(Colour), make_rows(110)).report
    assert (report.confirmation_rows, report.improved) == (sum(looks), demos_help) and server.waits <= 5
    assert [len(batch.lines) // 2 for batch in server.batches.values()][-len(looks) :] == looks


def test_mining_by_batch_finds_the_same_pool(monkeypatch, tmp_path):
    def mine(batch):
        feeder = Feeder(exact, lm=server.lm(), batch=batch, cache_dir=tmp_path / str(batch), progress=False)
        return list(feeder.mine(dspy.Predict(Colour), make_rows(40)))

    monkeypatch.setattr("shotsmith.optimizers.feeder.sufficiency.CHUNK", 4)
    with Provider() as server:
        assert mine(True) == mine(False) and server.waits == 3


def test_the_commands_compile_mine_score_and_predict_by_batch(shotsmith, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, rows in (("rows", make_rows(120)), ("new", make_rows(20, 500)), ("more", make_rows(20, 600))):
        Path(f"{name}.csv").write_text("question,answer\n" + "".join(f"{r.question},{r.answer}\n" for r in rows))
    with Provider() as server:
        for words, waits in [
            (("compile", "rows.csv", "--optimizer", "race", "--k", 2, "--max-usd", 0.1, "--checks", 200), 5),
            (("mine", "new.csv", "--out", "mined"), 3),
            (("eval", "new.csv"), 1),
            (("predict", "more.csv"), 1),
        ]:
            server.waits = 0
            result = shotsmith(*words, "--model", GPT, "--api-base", server.url, "--batch")
            assert (result.status, server.count) == (0, 0) and 1 <= server.waits <= waits, result
    assert shotsmith("eval", "new.csv", "--model", "local/none", "--batch").status


def test_flex_waits_out_a_lack_of_capacity_and_costs_half():
    def busy(number, handler):
        return number <= 5 and handler.fail(
            429, "Resource unavailable.", "resource_unavailable", {"retry-after-ms": 150}
        )

    with Provider(fault=busy) as server:
        lm = server.lm(service_tier="flex")
        programs = {"it": dspy.Predict(Colour)}
        estimates = [estimate_comparison(programs, make_rows(3), exact, Access(each)).usd for each in (lm, server.lm())]
        result = score(lm, 3, batch=False, patience=0.5, num_threads=1, budget=Budget(usd=1))
    assert (
        result.rows == 3 and result.usd == pytest.approx(server.usd) and estimates[0] == pytest.approx(estimates[1] / 2)
    )
    assert all(body["service_tier"] == "flex" for body in server.bodies)
