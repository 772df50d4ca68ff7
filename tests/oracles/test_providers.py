"""OpenAI's Responses API and Anthropic's Messages API, scripted after their published formats."""

import json
import re

import dspy
import pytest
from faulty import ENGINES, KEY, chosen, race, score
from scripted import Engine, Server, chance, items_in, learner

from shotsmith import Budget
from shotsmith.errors import ModelError

pytestmark = pytest.mark.parametrize("engine", ENGINES)


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch):
    """LiteLLM otherwise fetches a list of Anthropic's beta headers at its first call."""
    monkeypatch.setenv("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True")


def prompt_of(handler):
    return re.sub(r"\\+n", "\n", json.dumps(handler.body))


class Responses:
    """gpt-5-mini lists at $0.25 a million input tokens, $0.025 if cached, and $2 for output, reasoning included."""

    path, limit = "/v1/responses", "max_output_tokens"
    tokens, usd = 1500, (200 * 0.25 + 800 * 0.025 + 500 * 2) / 1e6

    def lm(self, server, **settings):
        return dspy.LM("openai/gpt-5-mini", api_base=server.url, api_key=KEY, model_type="responses", **settings)

    def reply(self, handler, content=None, **changes):
        content = content or {"type": "output_text", "text": learner(prompt_of(handler)), "annotations": []}
        message = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": [content]}
        usage = {
            "input_tokens": 1000,
            "input_tokens_details": {"cached_tokens": 800},
            "output_tokens": 500,
            "output_tokens_details": {"reasoning_tokens": 490},
            "total_tokens": 1500,
        }
        body = {"id": "resp_1", "object": "response", "created_at": 1, "model": handler.body["model"], "usage": usage}
        output = [{"type": "reasoning", "id": "rs_1", "summary": []}, message]
        return handler.send(200, {**body, "status": "completed", "output": output, **changes})

    def error(self, handler, status, message, code):
        return handler.fail(status, message, code)

    def overloaded(self, handler):
        return handler.fail(503, "The engine is overloaded.", "server_error")

    def unfinished(self, handler):
        return self.reply(handler, status="failed", output=[], error={"code": "server_error", "message": "Sorry."})

    def refusal(self, handler):
        return self.reply(handler, {"type": "refusal", "refusal": "I cannot help with that."})

    def too_long(self, handler):
        return handler.fail(400, "Your input exceeds the context window of this model.", "context_length_exceeded")

    def out_of_tokens(self, handler):
        output = [{"type": "reasoning", "id": "rs_1", "summary": []}]
        return self.reply(handler, status="incomplete", incomplete_details={"reason": self.limit}, output=output)

    def no_credit(self, handler):
        return handler.fail(429, "You exceeded your current quota.", "insufficient_quota")


class Messages:
    """Haiku 4.5 lists at $1 a million input tokens, $0.10 read from its cache, $1.25 written, and $5 for output."""

    path, limit = "/v1/messages", "max_tokens"
    tokens, usd = 1020, (100 * 1 + 600 * 0.1 + 300 * 1.25 + 20 * 5) / 1e6

    def lm(self, server, **settings):
        address = server.url.removesuffix("/v1") if settings["engine"] == "litellm" else server.url
        return dspy.LM("anthropic/claude-haiku-4-5", api_base=address, api_key=KEY, **settings)

    def reply(self, handler, **changes):
        usage = {"input_tokens": 100, "cache_read_input_tokens": 600, "cache_creation_input_tokens": 300}
        body = {"id": "msg_1", "type": "message", "role": "assistant", "model": handler.body["model"]}
        body |= {"content": [{"type": "text", "text": learner(prompt_of(handler))}], "stop_reason": "end_turn"}
        return handler.send(200, {**body, "stop_sequence": None, "usage": {**usage, "output_tokens": 20}, **changes})

    def error(self, handler, status, message, kind):
        return handler.send(status, {"type": "error", "error": {"type": kind, "message": message}})

    def overloaded(self, handler):
        return self.error(handler, 529, "Overloaded", "overloaded_error")

    def unfinished(self, handler):
        return handler.send(200, b'{"type": "message", "content": [{"type": "te')

    def refusal(self, handler):
        return self.reply(handler, content=[], stop_reason="refusal")

    def too_long(self, handler):
        return self.error(handler, 400, "prompt is too long: 200600 tokens > 200000 maximum", "invalid_request_error")

    def out_of_tokens(self, handler):
        return self.reply(handler, content=[{"type": "text", "text": "<ans"}], stop_reason="max_tokens")

    def no_credit(self, handler):
        return self.error(handler, 400, "Your credit balance is too low.", "invalid_request_error")


@pytest.fixture(params=[Responses, Messages])
def api(request):
    return request.param()


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return race(dspy.LM("scripted/model", engine=Engine()), checks=60, cache_dir=tmp_path_factory.mktemp("clean"))


def test_a_compile_under_faults_and_a_dollar_cap(api, engine, clean, capfd):
    paths = set()

    def serve(number, handler):
        paths.add(handler.path)
        faults = (api.overloaded, api.unfinished, lambda h: h.send(200, {}), lambda h: api.error(h, 429, "Slow.", None))
        return faults[number % 4](handler) if chance(number) < 0.2 else api.reply(handler)

    with Server(fault=serve) as server:
        compiled, again = (race(api.lm(server, engine=engine), checks=60, budget=Budget(usd=5)) for _ in range(2))
    assert chosen(compiled) == chosen(again) == chosen(clean)
    assert compiled.report.calls == server.count == clean.report.calls + compiled.report.failed
    assert (again.report.calls, paths) == (0, {api.path})
    assert {body[api.limit] for body in server.bodies} == {16_000}
    assert capfd.readouterr() == ("", "")


def test_cached_and_reasoning_tokens_have_their_own_prices(api, engine):
    with Server(fault=lambda number, handler: api.reply(handler)) as server:
        result = score(api.lm(server, engine=engine), 2)
    assert (result.tokens, result.usd) == (2 * api.tokens, pytest.approx(2 * api.usd))


def test_prompts_with_no_answer_are_reported_by_reason(api, engine):
    def serve(number, handler):
        return (api.refusal, api.too_long, api.out_of_tokens, api.reply)[items_in(prompt_of(handler))[1]](handler)

    with Server(fault=serve) as server:
        first, again = (score(api.lm(server, engine=engine), 4) for _ in range(2))
    assert first.unanswerable == again.unanswerable == {"refused": 1, "too long": 1, "unparsable": 1}
    assert (first.failed, first.calls + again.calls) == (0, server.count)
    assert again.calls == (1 if isinstance(api, Responses) else 2)  # Claude's refusal is a filter's


def test_no_credit_and_a_bad_key_stop_at_the_first_request(api, engine):
    def bad_key(handler):
        return api.error(handler, 401, f"{KEY} is not valid.", "authentication_error")

    for fault, cause in ((api.no_credit, "no quota or credit"), (bad_key, "no valid API key")):
        with Server(fault=lambda number, handler, fault=fault: fault(handler)) as server:
            with pytest.raises(ModelError, match=cause) as raised:
                score(api.lm(server, engine=engine), num_threads=1)
            assert server.count == 1
        assert KEY not in str(raised.value)


def test_claudes_thinking_budget_is_reserved_too(engine):
    api = Messages()

    def thinks_to_the_limit(number, handler):
        return api.reply(handler, usage={"input_tokens": 100, "output_tokens": handler.body["max_tokens"]})

    with Server(fault=thinks_to_the_limit) as server:
        lm = api.lm(server, engine=engine, max_tokens=500, reasoning_effort="low")
        result = score(lm, budget=Budget(tokens=6500))
    assert 0 < result.tokens <= 6500
