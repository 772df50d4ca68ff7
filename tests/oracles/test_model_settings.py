"""What a model's settings decide: its name in the cache, its price, its temperature, and what must not be shown."""

import base64
import json
import random
import string
import traceback
from urllib.parse import quote

import dspy
import pytest
from dspy._vendor.lm15.serde import request_to_dict
from dspy.lm15 import Config, Message, Request, Response, Usage
from faulty import bytes_under, score
from scripted import Colour, Server

from shotsmith import SelfConsistency
from shotsmith.cli.models import make_lm
from shotsmith.cli.options import ModelOptions
from shotsmith.errors import InputError, ModelError
from shotsmith.oracles.requests.endpoint import identity
from shotsmith.oracles.requests.pricing import Prices
from shotsmith.oracles.requests.redaction import without_secrets
from shotsmith.programs.sampling import has_fixed_temperature

ADDRESS = "http://127.0.0.1:9/v1"
SECRET = "Xy7/unusual+value"


def name(**settings):
    return identity(dspy.LM("openai/m", **{"api_base": ADDRESS, **settings}))


def test_settings_that_choose_the_model_are_part_of_its_identity():
    choices = [
        lambda value: {"extra_headers": {"x-portkey-config": value}},
        lambda value: {"headers": {"X-Routing-Key": value}},
        lambda value: {"extra_query": {"deployment": value}},
        lambda value: {"api_base": f"{ADDRESS}?deployment={value}"},
        lambda value: {"project": value},
        lambda value: {"organization": value},
    ]
    names = [name(), *(name(**choice(value)) for choice in choices for value in "ab")]
    assert len(set(names)) == len(names)


@pytest.mark.parametrize(
    "settings",
    [
        {"api_key": "a", "timeout": 3},
        {"extra_headers": {"Authorization": "a", "X-Api-Key": "a", "X-Auth": "a", "cf-access-token": "a"}},
        {"headers": {"traceparent": "a", "X-Request-ID": "a", "User-Agent": "a"}},
        {"extra_query": {"key": "a"}},
        {"api_base": ADDRESS.replace("//", "//user:a@") + "?token=a"},
    ],
)
def test_keys_and_tracing_leave_the_identity_as_it_was(settings):
    assert name(**settings) == ("openai/m", "auto", ADDRESS)


def test_a_clouds_project_in_the_environment_is_part_of_the_identity(monkeypatch):
    names = set()
    for project in "ab":
        monkeypatch.setenv("VERTEXAI_PROJECT", project)
        names |= {identity(dspy.LM("vertex_ai/m")), name()}
    assert len(names) == 3


def test_the_body_chooses_the_model_too_and_its_keys_do_not():
    with Server() as server:
        bodies = [{"adapter": adapter, "api_key": key} for adapter, key in zip("aba", "xyz", strict=True)]
        calls = [score(server.lm(extra_body=body), 1).calls for body in bodies]
    assert calls == [1, 1, 0]


PLACES = [
    lambda url, secret: {"api_base": url.replace("//", f"//user:{quote(secret, safe='')}@"), "engine": "litellm"},
    lambda url, secret: {"api_base": f"{url}?sas={quote(secret, safe='')}"},
    lambda url, secret: {"extra_headers": {"X-Team": secret}},
    lambda url, secret: {"headers": {"X-Proxy": f"Custom {secret}"}},
    lambda url, secret: {"extra_query": {"pass": secret}},
    lambda url, secret: {"extra_body": {"login": {"phrase": secret}}},
]


@pytest.mark.parametrize("place", PLACES)
def test_a_secret_that_the_server_echoes_is_neither_shown_nor_stored(place, tmp_path, capfd, caplog):
    def echo(number, handler):
        return number > 1 and handler.fail(400, f"Bad {SECRET} in {handler.path} {handler.headers['Authorization']}")

    with Server(fault=echo) as server, pytest.raises(ModelError, match=r"Bad \[hidden\]") as raised:
        score(server.lm(**place(server.url, SECRET)), 2, num_threads=1, cache_dir=tmp_path)
    shown = "".join([*traceback.format_exception(raised.value), *capfd.readouterr(), caplog.text])
    assert "unusual" not in shown
    assert base64.b64encode(f"user:{SECRET}".encode()).decode() not in shown
    assert b"unusual" not in bytes_under(tmp_path)


def test_any_secret_is_hidden_in_any_place_and_spelling(monkeypatch):
    for seed in range(60):
        rng = random.Random(seed)
        secret = "".join(rng.choices(string.ascii_letters + '/+="é', k=rng.randint(8, 40)))
        monkeypatch.setenv("GATEWAY_PASSWORD", secret)
        assert without_secrets(f"Bad {secret}.", {}) == "Bad [hidden]."
        monkeypatch.delenv("GATEWAY_PASSWORD")
        for spelt in (secret, quote(secret, safe="")):
            assert without_secrets(f"Bad {spelt}.", rng.choice(PLACES)(ADDRESS, secret)) == "Bad [hidden]."
        assert without_secrets(json.dumps(secret), {"api_key": secret}) == '"[hidden]"'


@pytest.mark.parametrize(
    ("model", "tokens", "rates"),
    [
        ("anthropic/claude-haiku-5-5", 100_000, (0.10, 0.50)),
        ("anthropic/claude-haiku-5-5", 100_001, (0.50, 2.50)),
        ("openai/gpt-6-luna", 200_000, (0.10, 0.50)),
        ("openai/gpt-6-luna", 300_000, (0.20, 0.75)),
        ("dashscope/qwen-flash", 200_000, (0.05, 0.40)),
        ("dashscope/qwen-flash", 300_000, (0.25, 2.00)),
    ],
)
def test_prices_follow_the_tables_tiers(model, tokens, rates):
    prices = Prices(dspy.LM(model), {})
    request = Request(model, (Message.user("x" * (tokens - 500)),), config=Config(max_tokens=100))

    def bill(read):
        usage = Usage(input_tokens=read, output_tokens=100)
        return prices.actual(request, Response(None, model.split("/")[1], Message.assistant("a"), "stop", usage)).usd

    due = (tokens * rates[0] + 100 * rates[1]) / 1e6
    assert bill(10) < bill(tokens) == pytest.approx(due)
    assert prices.plain(tokens, 100).usd == pytest.approx(due)
    request = Request(
        model,
        (
            Message.user(
                "x" * (tokens - (500 if tokens == 100_000 else 0)),
            )
        ),
        config=request.config,
    )
    assert 0.99 * due <= prices.worst(request, request_to_dict(request)).usd <= 1.3 * due  # a cache write is 1.25


def test_models_with_a_fixed_temperature():
    fixed = ["gpt-6-luna", "azure/gpt-5.6-sol", "openai/o3", "anthropic/claude-haiku-5-5", "openai/claude-opus-4-7"]
    fixed += ["openrouter/anthropic/claude-opus-4.8", "bedrock/us.anthropic.claude-sonnet-5"]
    free = [
        "openai/gpt-oss-20b",
        "openai/gpt-5.1-chat",
        "anthropic/claude-haiku-4-5",
        "gemini/gemini-3.5-flash",
        "olmo",
    ]
    assert [model for model in fixed + free if has_fixed_temperature(model)] == fixed


@pytest.mark.parametrize(
    ("model", "options", "sent", "in_votes"),
    [
        ("m", {}, {"temperature": 0, "limit": 32}, 0.5),
        ("gpt-6-luna", {"max_tokens": 2000}, {"limit": 2000}, None),
        ("claude-haiku-5-5", {}, {}, None),
        ("deepseek/deepseek-v4-flash", {"max_tokens": 2000}, {"temperature": 0, "limit": 2000}, 1),
        *(
            (model, {"reasoning_effort": "low", "engine": engine}, {"reasoning_effort": "low"}, 0.5)
            for model in ("Qwen/Qwen3-8B", "hosted_vllm/m")
            for engine in ("auto", "litellm")
        ),
        ("m", {"reasoning_effort": "none"}, {"temperature": 0, "limit": 32, "reasoning_effort": "none"}, 0.5),
    ],
)
def test_the_command_sends_only_settings_that_the_model_takes(model, options, sent, in_votes):
    with Server() as server:
        lm = make_lm(ModelOptions(model=model, api_base=server.url, **options), 32)
        with dspy.context(lm=lm):
            dspy.Predict(Colour)(question="item 1")
            SelfConsistency(dspy.Predict(Colour), 2, early_stop=False)(question="item 1")
        lm.close()
    first, *votes = server.bodies
    first["limit"] = first.get("max_tokens") or first.get("max_completion_tokens")
    assert {k: first[k] for k in ("temperature", "limit", "reasoning_effort") if first.get(k) is not None} == sent
    assert [vote.get("temperature") for vote in votes] == [in_votes] * 2


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"model": "openai/gpt-6-luna", "temperature": 0.0}, "Leave out --temperature"),
        ({"reasoning_effort": "low"}, "Leave out --reasoning-effort"),
        ({"model": "m", "api_base": "user:unusual@host/v1"}, "must start with http"),
    ],
)
def test_the_command_refuses_a_setting_that_cannot_work(options, said):
    with pytest.raises(InputError, match=said) as raised:
        make_lm(ModelOptions(**options))
    assert "unusual" not in str(raised.value)
