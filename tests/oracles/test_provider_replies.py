"""How each provider's errors and endings are read, from a server on loopback, through both of DSPy's clients."""

import datetime
import random
import time

import dspy
import pytest
from dspy.lm15 import Config, Message, Request, Response, Usage
from faulty import ENGINES, KEY, after, on, score, with_choice
from scripted import Server, items_in

from shotsmith import Budget
from shotsmith.errors import ModelError
from shotsmith.oracles.requests import provider_errors
from shotsmith.oracles.requests.budget import Cost
from shotsmith.oracles.requests.provider_errors import REFUSED, TOO_LONG
from shotsmith.oracles.requests.reply import Reply
from shotsmith.oracles.requests.truncation import overflowed_context

both_engines = pytest.mark.parametrize("engine", ENGINES)
CHAT, CLAUDE, GEMINI = "openai/m", "anthropic/claude-haiku-4-5", "gemini/gemini-3.5-flash"
ROUTER = "openrouter/owner/m"
RETRY, STOP = "retry", "stop"


@pytest.fixture(scope="module")
def server():
    with Server() as running:
        yield running


def error(message, code=None, **more):
    return {"error": {"message": message, "code": code, **more}}


def ended(ending):
    choice = {"index": 0, "message": {"role": "assistant", "content": "re"}, "finish_reason": ending}
    return {"id": "c", "object": "chat.completion", "created": 1, "model": "m", "choices": [choice]}


def candidate(**fields):
    return {"candidates": [fields], "usageMetadata": {"promptTokenCount": 9, "totalTokenCount": 9}}


def read(server, model, engine, *reply):
    """What the sender is told to do, and the wait."""
    server.fault = lambda number, handler: handler.send(*reply)
    lm = server.lm(model, engine=engine, num_retries=0, cache=False)
    request = Request(model, (Message.user("Hello."),))
    try:
        return provider_errors.reason_in_reply(lm(request), lm, request), None
    except dspy.LMError as raised:
        action = RETRY if provider_errors.is_transient(raised, lm) else STOP
        return provider_errors.reason_in_error(raised) or action, provider_errors.stated_wait(raised)


@both_engines
@pytest.mark.parametrize(
    ("model", "status", "body", "expected"),
    [
        (CLAUDE, 429, error("The prompt is too long for your tokens a minute.", type="rate_limit_error"), RETRY),
        (CLAUDE, 400, error("max_tokens exceeds this model's limit.", type="invalid_request_error"), STOP),
        (GEMINI, 429, error("The token limit a minute is exceeded.", 429, status="RESOURCE_EXHAUSTED"), RETRY),
        (GEMINI, 503, error("The service is at its token limit.", 503, status="UNAVAILABLE"), RETRY),
        (GEMINI, 403, error("This key's token limit is 0.", 403, status="PERMISSION_DENIED"), STOP),
        (GEMINI, 200, {"promptFeedback": {"blockReason": "OTHER"}, "usageMetadata": {}}, REFUSED),
        (GEMINI, 200, candidate(finishReason="SPII"), REFUSED),
        (GEMINI, 200, candidate(finishReason="MALFORMED_FUNCTION_CALL"), REFUSED),
        (GEMINI, 200, candidate(finishReason="OTHER", content={"parts": [{"text": "re"}]}), REFUSED),
        (ROUTER, 403, error("Your input was flagged.", 403), REFUSED),
        (ROUTER, 403, error("Your account was flagged.", 403), STOP),
        (ROUTER, 402, error("Add funds.", 402), STOP),
        (ROUTER, 200, error("The maximum context length is 8.", 400), TOO_LONG),
        (ROUTER, 200, error("Too many tokens a minute.", 429), RETRY),
        (ROUTER, 400, error("Provider returned error", 400, metadata={"raw": "prompt is too long"}), TOO_LONG),
        (ROUTER, 403, error("It was flagged.", 403, metadata={"flagged_input": "my credit balance"}), REFUSED),
        (CHAT, 400, error("No.", "weapons_policy"), REFUSED),
        (CHAT, 400, error("Too many tokens, slow down.", "ThrottlingException"), RETRY),
        (CHAT, 400, error("There is no setting named rate limit.", "unknown_parameter"), STOP),
        (CHAT, 500, error("The context size is used up by other requests."), RETRY),
        (CHAT, 500, error("No room.", 500, type="exceed_context_size_error"), TOO_LONG),
        (CHAT, 200, ended("insufficient_system_resource"), RETRY),
        (CHAT, 200, ended("network_error"), RETRY),
        (CHAT, 200, ended("sensitive"), REFUSED),
        (CHAT, 200, ended("model_length"), TOO_LONG),
        (CHAT, 200, ended("eos"), None),
        (CHAT, 200, ended("length"), None),
    ],
)
def test_the_status_and_the_code_come_before_the_wording(server, engine, model, status, body, expected):
    assert read(server, model, engine, status, body)[0] == expected


@both_engines
def test_a_blocked_prompt_is_billed_at_the_usage_that_it_states(engine):
    blocked = candidate(finishReason="RECITATION")
    blocked["usageMetadata"] |= {"candidatesTokenCount": 20, "totalTokenCount": 29}
    answer = candidate(finishReason="STOP", content={"parts": [{"text": "<answer>\nred\n</answer>"}]})
    with Server(fault=lambda n, h: h.send(200, blocked if n == 2 else answer)) as server:
        result = score(server.lm(GEMINI, engine=engine), 2, num_threads=1)
    assert (result.unanswerable, result.tokens) == ({"refused": 1}, 9 + 29)


def test_a_flagged_prompt_does_not_end_a_budgets_block(server):
    server.fault = on({server.count + 1}, lambda handler: handler.fail(403, "Your input was flagged."))
    lm = server.lm(cache=False)
    with Budget(calls=5) as budget:
        with pytest.raises(dspy.LMError, match="flagged"):
            lm("item 1")
        lm("item 2")
    assert budget.spent.calls == 2


def limits(unit, remaining, reset):
    return {f"x-ratelimit-remaining-{unit}": remaining, f"x-ratelimit-reset-{unit}": reset}


@both_engines
@pytest.mark.parametrize(
    ("model", "status", "body", "headers", "wait"),
    [
        (CHAT, 429, error("Slow down."), {"retry-after-ms": 1500}, 1.5),
        (CHAT, 429, error("Please try again in 1.2s."), {}, 1.2),
        (CHAT, 429, error("Please try again in 1m2.5s. See 3 more."), {}, 62.5),
        (CHAT, 429, error("Please try again in 20ms"), {}, 0.02),
        (CHAT, 503, error("Retry after 2 minutes."), {}, 120),
        (CHAT, 429, error("Slow down."), limits("tokens", 0, "6s") | limits("requests", 5, "2h"), 6),
        (CHAT, 429, error("Slow down."), limits("tokens", 0, "6m0s") | {"Retry-After": 2}, 2),
        (CHAT, 503, error("Down."), limits("tokens", 0, "6s"), None),
        (CHAT, 429, error("Wait for 3 more slots."), {"Retry-After": "soon", "x-ratelimit-reset": "nan"}, None),
        (CLAUDE, 429, error("Slow down.", type="rate_limit_error"), {"Retry-After": 7}, 7),
        (GEMINI, 429, error("Slow down.", 429, details=[{"retryDelay": "31s"}]), {}, 31),
        (ROUTER, 402, error("Too much is in flight.", 402), {"Retry-After": 3}, 3),
    ],
)
def test_a_stated_wait_is_kept(server, engine, model, status, body, headers, wait):
    assert read(server, model, engine, status, body, headers) == (RETRY, wait and pytest.approx(wait))


@pytest.mark.parametrize("spell", [int, lambda t: int(t * 1000), datetime.datetime.fromtimestamp])
def test_a_reset_header_may_hold_a_moment(server, spell):
    headers = {"X-RateLimit-Reset": spell(time.time() + 3600)}
    assert read(server, CHAT, "lm15", 429, error("Slow down."), headers) == (RETRY, pytest.approx(3600, abs=60))


def test_an_earlier_failure_does_not_colour_the_next(server):
    server.fault = after(0, lambda handler: handler.fail(429, headers={"Retry-After": 9}))
    try:
        server.lm(num_retries=0, cache=False)("Hello.")
    except dspy.LMRateLimitError:
        assert read(server, CHAT, "lm15", 200, ended("abort")) == (RETRY, None)
    else:
        pytest.fail("The server was to fail.")


def exchange(text, read, written=3, finish="stop", answer="red", cached=None, **config):
    usage = Usage(input_tokens=read, output_tokens=written, cache_read_tokens=cached)
    request = Request("m", (Message.user(text),), config=Config(**config))
    return Response(None, "m", Message.assistant(answer), finish, usage), request


@pytest.mark.parametrize(
    ("given", "cut"),
    [
        (exchange("word " * 5000, 4096), True),
        (exchange("word " * 5000, 4095), True),
        (exchange("word " * 5000, 2050), True),
        (exchange("文" * 9000, 2048), True),
        (exchange("word " * 5000, 3300, extensions={"num_ctx": 3300}), True),
        (exchange("word " * 2000, 2040, 8, "length", max_tokens=100), True),
        (exchange("word " * 2000, 2040, 8, "length", max_tokens=8), False),
        (exchange("word " * 5000, 37), False),  # the rest was in the server's cache
        (exchange("word " * 4000, 2048, cached=2000), False),
        (exchange("international " * 2000 + " " * 9000, 2048), False),
    ],
)
def test_a_prompt_cut_to_the_context_is_told_from_one_that_fits(given, cut):
    assert overflowed_context(*given) is cut


def test_no_real_tokenizers_count_is_taken_for_a_cut():
    tokenizer = pytest.importorskip("tokenizers").Tokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    words = [
        "the",
        "Internationalization",
        "12345.67",
        "<answer>\n",
        "-" * 40,
        " " * 30,
        "don't",
        "naïve",
        "中文",
        "a_b",
    ]
    for seed in range(40):
        rng = random.Random(seed)
        tokens = tokenizer.encode(" ".join(rng.choices(rng.sample(words, 3), k=1100))).ids
        assert not overflowed_context(*exchange(tokenizer.decode(tokens[:1024]), 1024))


@both_engines
def test_a_cut_prompt_is_too_long_until_the_context_is_raised(engine):
    program = dspy.Predict(dspy.Signature("question -> answer", "Name the colour. " + "Look closely. " * 900))
    with Server(usage=(2048, 3), fault=lambda n, h: items_in(h.prompt)[1] and with_usage(h, 2900)) as server:
        assert score(server.lm(engine=engine), 3, program=program).unanswerable == {"too long": 1}
        server.usage = (2900, 3)
        again = score(server.lm(engine=engine), 3, program=program)
    assert (again.calls, again.unanswerable) == (1, {})


def with_usage(handler, read):
    usage = {"prompt_tokens": read, "completion_tokens": 3, "total_tokens": read + 3}
    return handler.send(200, {**handler.completion(), "usage": usage})


@both_engines
@pytest.mark.parametrize("message", [{"content": None, "reasoning_content": "Hmm"}, {"content": "<think>Hmm"}])
def test_a_model_with_no_room_to_think_stops_the_run_with_the_cause(engine, message):
    fault = after(0, lambda h: with_choice(h, finish_reason="length", message={"role": "assistant", **message}))
    with Server(fault=fault) as server, pytest.raises(ModelError, match=r"32 tokens.*thinking.*--max-tokens"):
        score(server.lm("hosted_vllm/m", engine=engine, max_tokens=32), num_threads=1)
    assert server.count == 1


def test_stored_records_that_are_not_the_models_own_are_ignored():
    def load(response, request):
        return Reply.load(Reply(response, None, Cost(1)).dump(), request)

    for reason in (TOO_LONG, REFUSED):
        assert Reply.load({"response": None, "verdict": reason, "tokens": 0, "usd": 0.0}) is None
    assert load(*exchange("word " * 5000, 4096)) is None
    assert load(*exchange("word", 9, 32, "length", "<think>Hmm", max_tokens=32)) is None
    assert load(*exchange("word " * 4000, 4096)).response.text == "red"


@both_engines
def test_a_name_with_an_owner_can_be_sent_whole_and_the_error_shows_how(engine):
    def serve(number, handler):
        return handler.body["model"] != "openai/gpt-oss-20b" and handler.fail(404, "No such model.")

    with Server(fault=serve) as server:
        with pytest.raises(ModelError, match=r"as 'gpt-oss-20b'.*write openai/openai/gpt-oss-20b"):
            score(server.lm("openai/gpt-oss-20b", engine=engine, api_key=KEY), 1)
        assert score(server.lm("openai/openai/gpt-oss-20b", engine=engine), 1).failed == 0
