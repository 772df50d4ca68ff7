"""What the cache shares, what it keeps apart, and how it takes damage."""

import contextlib
import pickle
import sqlite3
from pathlib import Path
from typing import Literal

import dspy
import pytest
from dspy import lm15
from dspy.lm15 import Config, Message, Request, TextPart
from faulty import ENGINES, score, with_choice
from scripted import Colour, Engine, Server, exact, gold, items_in, make_rows

from shotsmith import Budget, PlainAdapter, compare
from shotsmith.errors import StorageError
from shotsmith.oracles.evaluator import Evaluator
from shotsmith.oracles.requests.cache import as_json, digest
from shotsmith.programs.sampling import Sampling


def scripted_lm(engine=None, **settings):
    return dspy.LM("scripted/model", engine=engine or Engine(), **settings)


def sql(folder, statement, *values):
    with contextlib.closing(sqlite3.connect(folder / "replies-v1" / "cache.db")) as connection, connection:
        return connection.execute(statement, values).fetchall()


@pytest.mark.parametrize("engine", ENGINES)
def test_identical_requests_in_flight_are_paid_once(engine):
    with Server(latency=0.1) as server:
        programs = {str(n): dspy.Predict(Colour) for n in range(8)}
        result = compare(programs, make_rows(2), exact, lm=server.lm(engine=engine), progress=False)
    assert (server.count, result.calls, result.cached) == (2, 2, 14)


@pytest.mark.parametrize("engine", ENGINES)
def test_two_endpoints_with_one_model_name_share_nothing(engine):
    with Server() as one, Server() as other:
        for server in (one, other, one):
            score(server.lm(engine=engine), 3)
        program = dspy.Predict(Colour, api_base=other.url)
        assert score(one.lm(engine=engine), 4, program=program).calls == 1
    assert (one.count, other.count) == (3, 4)


@pytest.mark.parametrize("engine", ENGINES)
def test_log_probabilities_come_back_from_the_cache_as_they_arrived(engine):
    top = [{"token": "red", "logprob": 0.0, "bytes": [114, 101, 100]}, {"token": "", "logprob": -9999.0, "bytes": None}]
    seen = []

    def metric(example, prediction):
        seen.append(prediction.logprobs)
        return True

    logprobs = {"content": [{**top[0], "top_logprobs": top}]}
    with Server(fault=lambda number, handler: with_choice(handler, logprobs=logprobs)) as server:
        for _ in range(2):
            score(server.lm(engine=engine, logprobs=True, top_logprobs=2), 1, metric=metric)
    assert (server.count, seen[0]) == (1, seen[1])
    assert [option.logprob for option in seen[1][0].top] == [0, -9999]


def test_a_new_metric_is_scored_afresh_for_nothing():
    right = score(scripted_lm())
    wrong = score(scripted_lm(), metric=lambda example, prediction: not exact(example, prediction))
    assert wrong.calls == 0
    assert wrong["it"].scores == [1 - value for value in right["it"].scores]


def test_replies_serve_runs_with_and_without_a_cap_on_tokens():
    assert score(scripted_lm(), 4, budget=Budget(tokens=10**6)).calls == 4
    assert score(scripted_lm(), 8).calls == 4
    assert score(scripted_lm(), 8, budget=Budget(tokens=10**6)).calls == 0


FORMATS = {  # a reply to Predict, and one to ChainOfThought
    dspy.XMLAdapter: ("<answer>\n{}\n</answer>", "<plan>\nLook.\n</plan>\n<answer>\n{}\n</answer>"),
    dspy.ChatAdapter: ("[[ ## answer ## ]]\n{}", "[[ ## plan ## ]]\nLook.\n\n[[ ## answer ## ]]\n{}"),
    dspy.JSONAdapter: ('{{"answer": "{}"}}', '{{"plan": "Look.", "answer": "{}"}}'),
    PlainAdapter: ("{}", "Look.\nAnswer: {}"),
}


@pytest.mark.parametrize("adapter", FORMATS)
@pytest.mark.parametrize("module", [dspy.Predict, dspy.ChainOfThought])
def test_the_shortcut_gives_what_the_slow_path_gives(adapter, module, tmp_path, monkeypatch):
    def reply(prompt):
        row = items_in(prompt)[1]
        if row == 0:
            raise dspy.lm15.ContextLengthError("Too long.")
        form = FORMATS[adapter][module is dspy.ChainOfThought]
        return {1: "", 2: form.format("mauve"), 3: "{"}.get(row, form.format(gold(row // 2)))

    def run():
        seen = {}

        def metric(example, prediction):
            seen[example.question] = (prediction.toDict(), repr(prediction), len(prediction.completions))
            return exact(example, prediction)

        with dspy.context(adapter=adapter()):
            result = score(scripted_lm(Engine(reply)), program=module(Colour), metric=metric, cache_dir=tmp_path)
        return result.calls, (seen, result["it"].scores, result.unanswerable, result.needed)

    rendered, predict = [], Evaluator._predict
    _, sent = run()
    monkeypatch.setattr(Evaluator, "_predict", lambda *given: rendered.append(given[1].row) or predict(*given))
    assert run() == (1, sent)  # the prompt that was too long is tried again
    assert {row.example.question for row in rendered} <= {"item 0", "item 1", "item 2", "item 3"}  # no first answer
    assert len(sent[0]) == 4
    sql(tmp_path, "DELETE FROM Cache WHERE key LIKE 'alias:%'")
    rendered.clear()
    assert run() == (1, sent)
    assert len(rendered) == 8


@pytest.mark.parametrize("adapter", [dspy.XMLAdapter, dspy.ChatAdapter, dspy.JSONAdapter])
def test_checks_send_the_deployed_prompt_though_an_engine_runs_a_predictor_of_its_own(adapter):
    def reply(prompt):
        dspy.Predict("question -> answer")(question="Hello?", lm=scripted_lm(inner))
        return FORMATS[adapter][False].format("red")

    inner, outer = Engine(lambda prompt: FORMATS[adapter][False].format("Hello.")), Engine(reply)
    with dspy.context(adapter=adapter()):
        result = score(scripted_lm(outer), program=predictor())
        predictor()(question="item 3", lm=scripted_lm(outer))
    assert outer.prompts.count(outer.prompts[-1]) == 2 and len(set(inner.prompts)) == 1 and not result.unanswerable


def predictor(signature=Colour, demos=(20, 21), **config):
    program = dspy.Predict(signature, **config)
    program.demos = [{"question": f"item {n}", "answer": gold(n)} for n in demos]
    return program


def relabelled():
    program = predictor()
    program.demos[0]["answer"] = "red"
    return program


CHANGES = {
    "instructions": lambda: {"program": predictor(Colour.with_instructions("Name the hue."))},
    "a description": lambda: {"program": predictor(Colour.with_updated_fields("answer", desc="A hue."))},
    "a type": lambda: {"program": predictor(Colour.with_updated_fields("answer", Literal["blue", "red", "green"]))},
    "a new field": lambda: {"program": predictor(Colour.append("hint", dspy.InputField(default="none"), str))},
    "the config": lambda: {"program": predictor(temperature=0.5)},
    "a rollout": lambda: {"program": predictor(rollout_id=1)},
    "a demo": lambda: {"program": predictor(demos=(20, 22))},
    "a demo's label": lambda: {"program": relabelled()},
    "the demos' order": lambda: {"program": predictor(demos=(21, 20))},
    "the model": lambda: {"lm": dspy.LM("scripted/other", engine=Engine())},
    "the model's settings": lambda: {"lm": scripted_lm(max_tokens=9)},
    "the adapter": lambda: {"adapter": PlainAdapter()},
    "a wrapper around the adapter": lambda: {"adapter": Sampling(1)},
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_misses_the_shortcut(change):
    assert [score(scripted_lm(), 1, program=predictor()).calls for _ in range(2)] == [1, 0]
    changed = {"lm": scripted_lm(), "program": predictor(), "adapter": None, **CHANGES[change]()}
    with dspy.context(adapter=changed.pop("adapter")):
        result = score(rows=1, **changed)
    assert (result.calls, result.cached) == (1, 0)


@pytest.mark.parametrize(
    "value",
    ['{"response": {"mod', "null", '"text"', '{"response": "x", "verdict": null, "tokens": 1, "usd": 0}', b"\xff", 7],
)
@pytest.mark.parametrize("aliases_too", [False, True])
def test_a_damaged_entry_is_asked_for_again(value, aliases_too, tmp_path):
    first = score(scripted_lm(), 3, cache_dir=tmp_path)
    sql(tmp_path, "UPDATE Cache SET value = ? WHERE ? OR key NOT LIKE 'alias:%'", value, aliases_too)
    second, third = (score(scripted_lm(), 3, cache_dir=tmp_path) for _ in range(2))
    assert (second.calls, third.calls, second["it"].scores) == (3, 0, first["it"].scores)


def test_a_pickle_in_the_cache_is_never_loaded(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").touch, ()

    score(scripted_lm(), 1, cache_dir=tmp_path)
    sql(tmp_path, "UPDATE Cache SET mode = 4, value = ?", pickle.dumps(Trap()))
    assert score(scripted_lm(), 1, cache_dir=tmp_path).calls == 1
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("damage", [lambda data: b"not a database" * 500, lambda data: data[: len(data) // 2]])
def test_a_damaged_cache_is_named_and_left_alone(damage, tmp_path):
    score(scripted_lm(), cache_dir=tmp_path / "whole")
    sql(tmp_path / "whole", "PRAGMA wal_checkpoint(TRUNCATE)")
    damaged, engine = damage((tmp_path / "whole/replies-v1/cache.db").read_bytes()), Engine()
    (tmp_path / "replies-v1").mkdir()
    (tmp_path / "replies-v1/cache.db").write_bytes(damaged)
    with pytest.raises(StorageError, match=r"is damaged.*shotsmith cache --clear"):
        score(scripted_lm(engine), cache_dir=tmp_path)
    assert engine.prompts == []
    assert (tmp_path / "replies-v1/cache.db").read_bytes() == damaged


def test_nothing_is_evicted_past_diskcaches_size_limit(tmp_path):
    score(scripted_lm(), 4, cache_dir=tmp_path)
    sql(tmp_path, "UPDATE Settings SET value = 1 WHERE key = 'size_limit'")
    assert [score(scripted_lm(), 12, cache_dir=tmp_path).calls for _ in range(2)] == [8, 0]


def every_kind_of_request():
    call = lm15.ToolCallPart("1", "find", {}, (lm15.ContinuationState("gemini", "signature", {"value": "x"}),))
    picture = [TextPart(""), lm15.ImagePart(data="aGk=", detail="low"), lm15.ImagePart(path=Path("a/b.png"))]
    results = [lm15.ToolResultPart("1", (TextPart("é"),)), lm15.ToolResultPart("2", (TextPart("no"),), "find", True)]
    tools = (lm15.FunctionTool("find", None, {}), lm15.BuiltinTool("web_search"))
    config = Config(
        max_tokens=9,
        temperature=0.0,
        stop=("\n",),
        seed=0,
        store=False,
        logprobs=0,
        response_format={"type": "json_object"},
        tool_choice=lm15.ToolChoice("required", parallel=False),
        reasoning=lm15.Reasoning("low"),
        cache=lm15.CacheConfig(),
        extensions={"extra_body": {"a": None, "b": []}},
    )
    turns = (Message("user", tuple(picture)), Message("assistant", (call,)), Message("tool", tuple(results)))
    return [
        Request("m", (Message.user("Hi."),)),
        Request("m", (Message.user("Hi."),), "Be brief.", config=Config(temperature=1)),
        Request("m", turns, (TextPart("Be brief."),), tools, config),
    ]


def test_keys_are_those_of_the_first_release():
    keys = [digest(as_json(request))[:16] for request in every_kind_of_request()]
    assert keys == ["f0a54488f281593f", "72373ad30738bd79", "16f08d0085a33d35"]
