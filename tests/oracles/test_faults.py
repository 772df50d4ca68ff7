"""What servers do wrong, on DSPy's own client and on LiteLLM."""

import email.utils
import logging
import socket
import threading
import time
import traceback

import dspy
import pytest
from faulty import ENGINES, KEY, after, bytes_under, chosen, half_a_body, hang, hang_up, on, race, score
from faulty import with_choice as choice
from scripted import Engine, Server, chance, items_in

from shotsmith import Budget
from shotsmith.errors import InputError, ModelError
from shotsmith.oracles.requests import throttle

both_engines = pytest.mark.parametrize("engine", ENGINES)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    """The same jobs with no faults."""
    lm, folder = dspy.LM("scripted/model", engine=Engine()), tmp_path_factory.mktemp("clean")
    return {"race": race(lm, cache_dir=folder), "scores": score(lm, cache_dir=folder)["it"].scores}


def one_in_five(number, handler):
    return chance(number) < 0.2 and handler.fail((429, 500, 502, 503, 529)[number % 5])


@both_engines
def test_a_fifth_of_requests_failing_changes_nothing_and_the_rerun_is_free(engine, clean, capfd, caplog):
    with Server(fault=one_in_five) as server:
        compiled = race(server.lm(engine=engine))
        sent, report = server.count, compiled.report
        server.fault = None
        again = race(server.lm(engine=engine))
    assert chosen(compiled) == chosen(again) == chosen(clean["race"])
    assert report.score == clean["race"].report.score
    assert report.calls == sent == report.needed + report.failed
    assert report.failed == sum(chance(number) < 0.2 for number in range(1, sent + 1)) > 10
    assert (again.report.calls, server.count) == (0, sent)
    assert capfd.readouterr() == ("", "")
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@both_engines
@pytest.mark.parametrize("cap", [7, 50])
def test_retries_count_against_the_cap(engine, cap):
    with Server(fault=one_in_five) as server:
        compiled = race(server.lm(engine=engine), budget=Budget(calls=cap))
    assert compiled.report.calls == server.count == cap
    assert compiled.report.stop_reason == "budget"
    assert len(chosen(compiled)) == 3


@both_engines
@pytest.mark.parametrize("threads", [1, 8, 32])
def test_an_outage_of_forty_requests_changes_nothing(engine, threads, clean, monkeypatch):
    monkeypatch.setattr(throttle, "_FIRST_PAUSE", 0.0002)
    with Server(fault=on(range(30, 70), lambda handler: handler.fail(503))) as server:
        compiled = race(server.lm(engine=engine), num_threads=threads)
    assert chosen(compiled) == chosen(clean["race"])
    assert (compiled.report.failed, compiled.report.calls) == (40, server.count)


def test_the_default_patience_outlasts_forty_failures_and_a_long_outage_costs_few_calls():
    pauses = [throttle.Throttle(1).back_off(failures) for failures in range(1, 81)]
    assert sum(pauses[:40]) < 20
    assert sum(pauses) > 60


BROKEN = {
    "an empty object": lambda handler: handler.send(200, {}),
    "null": lambda handler: handler.send(200, b"null"),
    "no choices": lambda handler: handler.send(200, {**handler.completion(), "choices": []}),
    "an empty choice": lambda handler: handler.send(200, {**handler.completion(), "choices": [{}]}),
    "HTML": lambda handler: handler.send(200, b"<html>Sign in</html>", {"Content-Type": "text/html"}),
    "half of the JSON": lambda handler: handler.send(200, b'{"choices": [{"message": {"content": "<answer>'),
    "half a body": half_a_body,
    "no body": hang_up,
    "an error in a 200": lambda handler: handler.send(200, {"error": {"message": "Upstream", "code": 502}}),
    "aborted": lambda handler: choice(handler, finish_reason="abort", message={"role": "assistant", "content": "<a"}),
    "ended in error": lambda handler: choice(handler, finish_reason="error"),
    "a conflict": lambda handler: handler.fail(409),
}


@both_engines
@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_reply_is_neither_scored_nor_cached(engine, fault, clean):
    with Server(fault=on({2, 5}, BROKEN[fault])) as server:
        first, again = score(server.lm(engine=engine)), score(server.lm(engine=engine))
    assert first["it"].scores == again["it"].scores == clean["scores"]
    assert (first.calls, first.failed, first.unanswerable, again.calls, server.count) == (10, 2, {}, 0, 10)


@both_engines
def test_a_hung_request_times_out_and_is_sent_again(engine, clean):
    with Server(fault=on({3}, hang(30))) as server:
        result = score(server.lm(engine=engine, timeout=1))
    assert result["it"].scores == clean["scores"]
    assert result.failed >= 1
    assert result.calls == server.count


@both_engines
@pytest.mark.parametrize(
    ("fault", "billed"),
    [(half_a_body, True), (BROKEN["HTML"], True), (lambda h: h.fail(500), False), (lambda h: h.fail(429), False)],
)
def test_a_failure_that_may_have_been_billed_counts_at_its_worst_case(engine, fault, billed):
    with Server(fault=on({1}, fault), usage=(100, 3)) as server:
        result = score(server.lm(engine=engine, max_tokens=5000), 1)
    assert result.tokens > 5000 if billed else result.tokens == 103


@both_engines
def test_a_reply_with_no_usage_is_scored_and_counts_at_its_worst_case(engine, clean):
    def no_usage(handler):
        return handler.send(200, {**handler.completion(), "usage": None})

    with Server(fault=after(0, no_usage)) as server:
        whole = score(server.lm(engine=engine, max_tokens=1000))
        capped = score(server.lm(engine=engine, max_tokens=1001), budget=Budget(tokens=6000))
    assert whole["it"].scores == clean["scores"]
    assert whole.tokens > 8 * 1000
    assert capped.cut_short
    assert 0 < capped.calls * 1001 < capped.tokens <= 6000


@both_engines
def test_an_empty_or_truncated_answer_is_the_models_own_and_is_kept(engine, caplog, monkeypatch):
    def empty(number, handler):
        ending = "length" if items_in(handler.prompt)[1] % 2 else "stop"
        return choice(handler, finish_reason=ending, message={"role": "assistant", "content": ""})

    monkeypatch.setattr(logging.getLogger("dspy"), "propagate", True)
    with Server(fault=empty) as server:
        first, again = score(server.lm(engine=engine)), score(server.lm(engine=engine))
    assert first.unanswerable == again.unanswerable == {"unparsable": 8}
    assert (first.failed, again.calls) == (0, 0)
    assert len({id(record) for record in caplog.records if "truncated" in record.getMessage()}) == 1


def says(status, message, code=None):
    return lambda handler: handler.fail(status, message, code)


UNANSWERABLE = {
    "too long": [
        says(400, "Your input exceeds the context window of this model.", "context_length_exceeded"),
        says(400, "This model's maximum context length is 2048 tokens. However, you requested 2600 tokens."),
        says(400, "The decoder prompt (length 2600) is longer than the maximum model length of 2048."),
        says(400, "Input prompt (2600 tokens) is too long and exceeds limit of 2048"),
        says(400, "max_tokens must be at least 1, got -552."),
        says(400, "prompt is too long: 200600 tokens > 200000 maximum", "invalid_request_error"),
        says(400, "input length and `max_tokens` exceed context limit: 199000 + 16000 > 200000"),
        says(400, "the request exceeds the available context size, try increasing it", "exceed_context_size_error"),
        says(400, "The input token count (2600) exceeds the maximum number of tokens allowed (2048)."),
        says(413, "Request exceeds the maximum allowed number of bytes.", "request_too_large"),
    ],
    "refused": [
        says(400, "Invalid prompt: your prompt was flagged.", "invalid_prompt"),
        says(400, "The response was filtered by the content management policy.", "content_filter"),
        lambda handler: choice(handler, message={"role": "assistant", "content": None, "refusal": "I cannot."}),
        lambda handler: choice(handler, finish_reason="content_filter"),
    ],
}


@both_engines
@pytest.mark.parametrize("reason", UNANSWERABLE)
def test_a_prompt_that_cannot_be_answered_is_reported_apart_and_only_the_models_own_refusal_is_stored(engine, reason):
    faults = UNANSWERABLE[reason]
    rows = len(faults) + 3

    def fault(number, handler):
        row = items_in(handler.prompt)[1]
        return row < len(faults) and faults[row](handler)

    with Server(fault=fault) as server:
        results = [score(server.lm(engine=engine), rows) for _ in range(2)]
    assert server.count == rows + len(faults) - (reason == "refused")
    for result in results:
        assert (result.unanswerable, result.failed) == ({reason: len(faults)}, 0)
        assert not any(result["it"].scores[: len(faults)])


LASTING = [
    (says(429, "You exceeded your current quota.", "insufficient_quota"), "no quota or credit"),
    (says(429, "The project is at its limit.", "project_spend_limit_exceeded"), "no quota or credit"),
    (says(429, "Nothing is left.", "credit_balance_exhausted"), "no quota or credit"),
    (says(400, "Your credit balance is too low."), "no quota or credit"),
    (says(400, "You have reached your specified API usage limits."), "no quota or credit"),
    (says(422, "Over the key's cap.", "budget_exceeded"), "no quota or credit"),
    (says(429, "Request too large for m on tokens per min (TPM): Limit 300, Requested 900."), "Lower max_tokens"),
    (says(413, "Request too large for model m on tokens per minute (TPM): Limit 300."), "Lower max_tokens"),
    (says(404, "The model does not exist.", "model_not_found"), "model's name"),
    (says(405, "Method not allowed."), "address"),
    (says(400, "Unsupported parameter: 'logprobs'."), "logprobs"),
]


@both_engines
@pytest.mark.parametrize(("fault", "cause"), LASTING)
def test_a_lasting_fault_stops_the_run_at_once_with_its_cause(engine, fault, cause):
    with Server(fault=after(2, fault)) as server, pytest.raises(ModelError, match=cause):
        score(server.lm(engine=engine), 40, num_threads=4, patience=3)
    assert server.count <= 2 + 4


@both_engines
def test_a_key_that_expires_loses_nothing_and_is_shown_nowhere(engine, clean, tmp_path, capfd, caplog):
    def echo(handler):
        return handler.fail(401, f"Incorrect key {handler.headers['Authorization'].split()[1]}.", "invalid_api_key")

    with Server(fault=after(39, echo)) as server:
        with pytest.raises(ModelError, match="no valid API key") as raised:
            race(server.lm(engine=engine, api_key=KEY))
        assert server.count <= 39 + 8
        server.fault = None
        compiled = race(server.lm(engine=engine, api_key=KEY + "new"))
    assert chosen(compiled) == chosen(clean["race"])
    assert compiled.report.calls == clean["race"].report.needed - 39
    compiled.save(tmp_path / "program.json")
    shown = [*traceback.format_exception(raised.value), *capfd.readouterr(), caplog.text, repr(compiled.report)]
    assert KEY not in "".join(shown)
    assert KEY.encode() not in bytes_under(tmp_path)


def test_a_key_echoed_to_a_metrics_direct_call_stays_out_of_the_traceback():
    with Server(fault=after(0, says(401, "Incorrect key sk-test-secret."))) as server:
        judge = server.lm()
        with pytest.raises(ModelError, match="no valid API key") as raised:
            score(dspy.LM("scripted/model", engine=Engine()), metric=lambda example, prediction: judge("Is it?"))
    assert "test-secret" not in "".join(traceback.format_exception(raised.value))


@both_engines
def test_a_closed_port_is_named_and_costs_nothing(engine):
    budget = Budget(usd=1)
    with socket.socket() as held:  # bound and not listening, so that nobody else can have the port
        held.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{held.getsockname()[1]}/v1"
        lm = dspy.LM("openai/gpt-4o-mini", api_base=address, api_key=KEY, model_type="chat", engine=engine)
        with pytest.raises(ModelError, match=r"is not answering.*Connection"):
            score(lm, patience=1.2, budget=budget)
    assert budget.spent.usd == 0


@both_engines
def test_an_outage_that_outlasts_the_patience_raises_and_keeps_what_was_paid_for(engine):
    with Server(fault=after(10, says(503, "Down."))) as server:
        with pytest.raises(ModelError, match=r"is not answering.*Down"):
            score(server.lm(engine=engine), 30, patience=0.3)
        server.fault = None
        assert score(server.lm(engine=engine), 30).calls == 20


def test_one_request_that_always_fails_ends_the_run_though_others_pass():
    def poisoned(number, handler):
        return items_in(handler.prompt)[1] == 0 and handler.fail(500, "Poison.")

    with Server(fault=poisoned) as server, pytest.raises(ModelError, match="Poison"):
        score(server.lm(), 30, patience=0.3)


def test_a_cap_spent_on_failures_alone_blames_the_server():
    with Server(fault=after(0, says(503, "Down."))) as server, pytest.raises(ModelError, match="Down"):
        score(server.lm(), budget=Budget(calls=5))
    assert server.count == 5


@both_engines
@pytest.mark.parametrize("form", ["seconds", "date"])
def test_retry_after_is_honoured(engine, form):
    not_before, arrivals = [], []

    def fault(number, handler):
        arrivals.append(time.time())
        if number == 1:
            not_before.append(time.time() + 1 if form == "seconds" else int(time.time() + 1.5))
            value = 1 if form == "seconds" else email.utils.formatdate(not_before[0], usegmt=True)
            return handler.fail(429, headers={"Retry-After": value})
        return False

    with Server(fault=fault) as server:
        # A wait as long as the whole patience is still made.
        score(server.lm(engine=engine), 1, patience=1 if form == "seconds" else 5)
    assert len(arrivals) == 2
    assert arrivals[1] >= not_before[0] - 0.01


@both_engines
def test_a_retry_after_beyond_the_patience_is_not_waited_for(engine):
    fault = after(0, lambda handler: handler.fail(429, headers={"Retry-After": 86400}))
    with Server(fault=fault) as server, pytest.raises(ModelError, match="wait 86,400 s"):
        score(server.lm(engine=engine), 40)
    assert server.count <= 8


@both_engines
def test_concurrency_backs_off_under_a_rate_limit_and_recovers(engine):
    threads, recovered, served = 8, threading.Event(), threading.Semaphore(2)

    def fault(number, handler):
        if number <= 60:
            if not served.acquire(blocking=False):
                return handler.fail(429)
            time.sleep(0.02)
            served.release()
        elif number > 120:
            if handler.server.busy >= threads:
                recovered.set()
            recovered.wait(1)
        return False

    with Server(fault=fault) as server:
        result = score(server.lm(engine=engine), 140, num_threads=threads)
    assert 0 < result.failed < 30  # with no backing off, three in four of the first 60 would fail
    assert recovered.is_set()


def test_a_bug_in_a_custom_engine_is_not_retried():
    engine = Engine(lambda prompt: 1 / 0)
    with pytest.raises(ModelError, match="division by zero"):
        score(dspy.LM("scripted/model", engine=engine), num_threads=1)
    assert len(engine.prompts) == 1


@pytest.mark.parametrize("patience", [-1, None, "60", float("nan")])
def test_a_bad_patience_is_refused(patience):
    with pytest.raises(InputError, match="patience"):
        score(dspy.LM("scripted/model", engine=Engine()), patience=patience)
