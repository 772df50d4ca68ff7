"""An exported prompt, sent by the provider's own client, is the request that was measured."""

import json
import re
from pathlib import Path
from typing import Literal

import anthropic
import dspy
import openai
import pydantic
import pytest
from command import served_by, write_rows
from saved_results import MODEL, knows_all, write_result
from scripted import Colour, Server, exact, gold, items_in, learner, make_rows

from shotsmith import PlainAdapter, Race, export, load
from shotsmith.data.readers.list_shapes import ListShape
from shotsmith.errors import InputError
from shotsmith.programs.plan import Votes

SAMPLES = Path(__file__).parents[1] / "formats/samples"
QUICK = ("--optimizer", "race", "--k", 2, "--checks", 6, "--test-size", 4)
LONG = [{"question": f"item {n}{' word' * 3000}", "answer": gold(n)} for n in (900, 901)]  # which a provider caches
AWKWARD = 'item 7 <b> & "{{x}}"\n\\n né'


@pytest.fixture
def server():
    with Server(knows_all) as running:
        yield running


def filled(template, text, slot="{{question}}"):
    return json.loads(template.replace(slot, json.dumps(text)[1:-1]))


def send(server, request):
    with openai.OpenAI(base_url=server.url, api_key="none") as client:
        return client.chat.completions.create(**request).choices[0].message.content


@pytest.mark.parametrize(
    "options",
    [(), ("--adapter", "plain", "--max-tokens", 9, "--votes", 3), ("--adapter", "plain", "--chain-of-thought")],
    ids=["default", "votes", "reasoning"],
)
def test_the_openai_client_sends_the_request_that_was_measured(options, shotsmith, server):
    compiled = shotsmith("compile", write_rows(Path("rows.csv"), 15), *served_by(server), *QUICK, *options, "--json")
    measured = server.bodies.copy()
    number = items_in(str(measured[-1]))[1]

    ran, prompt = shotsmith("export", "shotsmith-out", "--format", "openai"), export("shotsmith-out")
    reply = send(server, filled(ran.out, f"item {number}"))

    assert server.bodies[-1] in measured
    assert server.bodies[-1] == prompt.request(question=f"item {number}")
    assert prompt.parse(reply)["answer"] == gold(number)
    assert ("reasoning" in prompt.parse(reply)) == ("--chain-of-thought" in options)
    assert prompt.score["score"] == compiled.json["test"]["programs"]["compiled"]["score"]
    assert ("3 times" in ran.err) == ("--votes" in options)


@pytest.mark.parametrize("adapter", ["Plain", "XML", "Chat", "JSON"])
@pytest.mark.parametrize("model", [MODEL, "openai/gpt-6-luna", "hosted_vllm/Qwen/Qwen3-8B"])
def test_a_filled_slot_gives_the_loaded_programs_request_and_the_stated_reply_parses(adapter, model, server, tmp_path):
    settings = {"model": model, **({"reasoning_effort": "low"} if "luna" in model else {"temperature": 0.0})}
    prompt = export(
        write_result(
            tmp_path,
            LONG if "luna" in model else [900],
            adapter=f"{adapter}Adapter",
            model=model,
            task={"lm": settings},
        )
    )
    server.reply = lambda _: prompt.reply_format.replace("{answer}", "green")

    assert load(tmp_path)(question=AWKWARD, lm=server.lm(model, cache=False)).answer == "green"
    assert prompt.parse(send(server, filled(json.dumps(prompt.template), AWKWARD))) == {"answer": "green"}
    assert server.bodies[0] == server.bodies[1]


@pytest.mark.parametrize("adapter", ["PlainAdapter", "XMLAdapter"])
def test_the_anthropic_client_sends_the_loaded_programs_request(adapter, server, shotsmith):
    model = "anthropic/claude-haiku-4-5"
    write_result(
        demos=LONG, adapter=adapter, model=model, task={"lm": {"model": model, "temperature": 0.0, "max_tokens": 20}}
    )
    template = shotsmith("export", "--format", "anthropic").out
    assert "cache_control" in template
    content = [{"type": "text", "text": export("shotsmith-out").reply_format.replace("{answer}", "red")}]
    message = {"id": "1", "type": "message", "role": "assistant", "content": content, "stop_reason": "end_turn"}
    server.fault = lambda _, handler: handler.send(200, message | {"usage": {"input_tokens": 1, "output_tokens": 1}})

    load("shotsmith-out")(question=AWKWARD, lm=server.lm(model, cache=False))
    with anthropic.Anthropic(base_url=server.url, api_key="none") as client:
        client.messages.create(**export("shotsmith-out", "anthropic").request(question=AWKWARD))
        assert server.bodies[0] == server.bodies[1] == filled(template, AWKWARD)
        write_result(adapter=adapter)
        unlimited = export("shotsmith-out", "anthropic", model="claude-haiku-4-5")
        assert client.messages.create(**unlimited.request(question="item 1")).content[0].text
    assert (unlimited.score, f"tested on {MODEL}" in str(unlimited)) == (None, True)


def test_a_plan_that_retrieves_gives_its_static_part_and_that_parts_score(shotsmith, server):
    server.reply = learner
    shotsmith("compile", write_rows(Path("rows.csv"), 15), *served_by(server), *QUICK, "--retriever", "similar")
    server.bodies.clear()
    moved = shotsmith(
        "transfer", "shotsmith-out", "rows.csv", *served_by(server, "openai/other"), "--checks", 6, "--json"
    )

    ran, scores = shotsmith("export", "shotsmith-transfer", "--json"), moved.json["test"]["programs"]
    assert ran.json["score"]["score"] == scores["static part"]["score"] != scores["verified"]["score"]
    assert ran.json["score"]["whole_plan"] == scores["verified"]["score"]
    assert "only its static part" in ran.err
    assert any(filled(json.dumps(ran.json["request"]), f"item {n}") in server.bodies for n in range(15))


def test_the_first_releases_folder_gives_its_prompt_and_score():
    expected = json.loads((SAMPLES / "expected.json").read_bytes())["command"]["messages"]
    prompt = export(SAMPLES / "command-v1")
    request = prompt.request(question=f"item {items_in(str(expected))[1]}")
    assert (request["messages"], request["temperature"]) == (expected, 0)
    assert "60.0% (31.3% to 83.2%) on 10 held-out rows" in str(prompt)


def test_text_is_exact_and_a_slot_is_unlike_any_demo(shotsmith):
    write_result(demos=[{"question": "{{question}} \x1b[0m 語", "answer": "red"}], model="local/some/model")
    ran = shotsmith("export", "--format", "text")
    assert ran.out.endswith("Question: {{question}} \x1b[0m 語\nAnswer: red\n\nQuestion: {{{question}}}\nAnswer:")
    assert "may score less" in ran.err
    assert '{"temperature": 0.0, "stop": ["\\n\\nQuestion:"]}' in ran.err
    assert export("shotsmith-out").template["model"] == "some/model"


def test_a_compiled_program_is_exported_under_the_configured_model(server):
    with dspy.context(lm=server.lm(temperature=0.3, top_p=0.9)):
        compiled = Race(exact, k=2, checks=8, progress=False).compile(dspy.ChainOfThought(Colour), make_rows(12))
        compiled(question="item 99")
        prompt = export(compiled)
    assert prompt.request(question="item 99") == server.bodies[-1]
    assert list(prompt.parse(prompt.reply_format.replace("{answer}", "red"))) == ["reasoning", "answer"]
    assert prompt.score == {"score": compiled.report.score, "rows": compiled.report.items, "held_out": False}


def test_a_loaded_program_is_exported_as_its_folder_is(tmp_path):
    write_result(tmp_path, votes=Votes(n=3))
    assert export(load(tmp_path)).to_dict() == export(tmp_path).to_dict()


class Place(pydantic.BaseModel):
    kind: Literal["city", "land"]
    inside: "Place | None" = None


@pytest.mark.parametrize("adapter", [PlainAdapter, dspy.XMLAdapter, dspy.ChatAdapter, dspy.JSONAdapter])
def test_the_stated_reply_shows_the_parts_of_objects(adapter):
    entities = ListShape(kind="objects", keys={"text": [], "type": ["person", "place"]}).annotation()
    with dspy.context(adapter=adapter()):
        prompt = export(dspy.Predict(Colour.with_updated_fields("answer", entities)), model="m")
        nested = export(dspy.Predict(Colour.with_updated_fields("answer", Place)), model="m")
    reply = re.sub(r',\s*"\.{3}"|<item>\s*\.{3}\s*</item>', "", prompt.reply_format).replace("{answer.type}", "place")
    assert prompt.parse(reply) == {"answer": [{"text": "{answer.text}", "type": "place"}]}
    assert (prompt.labels, nested.labels) == ({"answer.type": ["person", "place"]}, {"answer.kind": ["city", "land"]})
    assert "{answer.inside}" in nested.reply_format


def test_what_one_text_cannot_hold_is_refused():
    program = dspy.Module()
    program.first, program.second = dspy.Predict("a -> b"), dspy.Predict("b, image: dspy.Image -> c")
    assert "whole program" in str(export(program, predictor="first", model="m"))
    for settings, cause in [({}, "'first', 'second'"), ({"predictor": "second"}, "image")]:
        with pytest.raises(InputError, match=cause):
            export(program, model="m", **settings)
    with pytest.raises(InputError, match="Choose one of"):
        export(program.first, "gemini", model="m")
    with pytest.raises(InputError, match="takes"):
        export(program.first, model="m").request(b="x")
