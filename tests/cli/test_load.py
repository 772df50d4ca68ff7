"""`shotsmith.load` sends what the command measured."""

import asyncio
import json
from pathlib import Path

import dspy
import pytest
from command import served_by, write_rows
from saved_results import knows_all, write_result
from scripted import Colour, Engine, Server, gold, items_in
from tiny_model import write_tiny_model

from shotsmith import ExemplarSet, PlainAdapter, SelfConsistency, load
from shotsmith.errors import InputError

SAMPLES = Path(__file__).parents[1] / "formats/samples"
QUICK = ("--optimizer", "race", "--k", 2, "--checks", 6, "--test-size", 2)


@pytest.fixture
def server():
    with Server(knows_all) as running:
        yield running


@pytest.mark.parametrize(
    "options",
    [
        ("--adapter", "plain", "--max-tokens", 9, "--temperature", 0.2, "--votes", 3),
        ("--adapter", "plain", "--chain-of-thought", "--instructions", "Colours.\n    Indented."),
        ("--retriever", "similar"),
    ],
    ids=["votes", "reasoning", "retrieval"],
)
def test_it_makes_the_request_that_was_measured_whatever_is_configured(options, shotsmith, server):
    assert shotsmith("compile", write_rows(Path("rows.csv"), 15), *served_by(server), *QUICK, *options).status == 0
    measured = server.bodies.copy()
    number = items_in(str(measured[-1]))[1]
    server.bodies.clear()

    router = load("shotsmith-out")
    with dspy.context(lm=server.lm(cache=False), adapter=dspy.JSONAdapter()):
        question = f"item {number}"
        answers = [router(question=question).answer, asyncio.run(router.acall(question=question)).answer]

    assert answers == [gold(number)] * 2
    assert server.bodies
    assert all(body in measured for body in server.bodies)
    assert dspy.settings.adapter is None


def test_the_first_releases_folder_sends_its_prompt_at_temperature_0(server):
    expected = json.loads((SAMPLES / "expected.json").read_bytes())["command"]["messages"]
    with dspy.context(lm=server.lm(), adapter=PlainAdapter()):
        assert load(SAMPLES / "command-v1")(question=f"item {items_in(str(expected))[1]}").answer
    assert (server.bodies[0]["messages"], server.bodies[0]["temperature"]) == (expected, 0)


@pytest.mark.parametrize(
    ("model", "own", "sent"),
    [
        ("openai/gpt-4o-mini", {}, (0.3, 7)),
        ("openai/gpt-4o-mini", {"temperature": 0.0, "max_tokens": 50}, (0.0, 50)),
        ("openai/other", {}, (0.3, None)),
        ("openai/gpt-6-luna", {}, (None, None)),
    ],
)
def test_tested_settings_fill_only_what_the_lm_leaves_open(model, own, sent, tmp_path):
    settings = {"model": "openai/gpt-4o-mini", "temperature": 0.3, "max_tokens": 7}
    engine = Engine(knows_all)
    load(write_result(tmp_path, task={"lm": settings}))(question="item 1", lm=dspy.LM(model, engine=engine, **own))
    assert (engine.requests[0].config.temperature, engine.requests[0].config.max_tokens) == sent


def test_votes_around_a_loaded_program_are_distinct_samples(tmp_path):
    engine = Engine(knows_all)
    with dspy.context(lm=dspy.LM("scripted/model", engine=engine)):
        SelfConsistency(load(write_result(tmp_path)), n=3, early_stop=False)(question="item 5")
    assert [request.config.temperature for request in engine.requests] == [0.5] * 3
    assert all(prompt.endswith("Answer:") for prompt in engine.prompts)


def test_a_users_own_program_is_asked_for_and_never_imported(tmp_path):
    write_result(tmp_path, task={"program": "no_such_module:App"})
    with pytest.raises(InputError, match="--program no_such_module:App"):
        load(tmp_path)
    assert len(ExemplarSet.from_program(load(tmp_path, dspy.Predict(Colour))).demos["self"]) == 2


def test_with_no_lm_configured_a_local_result_runs_its_own_model(tmp_path):
    write_tiny_model(tmp_path / "tiny")
    assert load(write_result(tmp_path, model=f"local/{tmp_path / 'tiny'}"))(question="item 1").answer in map(
        gold, range(3)
    )
