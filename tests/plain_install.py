"""What an install with no extras can do. `.ci/plain` runs this file in one, so `make test` does not collect it."""

from importlib.util import find_spec

import dspy
import pytest
from command import served_by, write_rows
from scripted import Colour, Server, exact, gold, in_format, items_in, make_rows

from shotsmith import ExemplarSet, LocalLM, Race, ShotsmithError

pytestmark = pytest.mark.real_encoder
COMPILE = ("compile", "rows.csv", "--k", 2, "--test-size", 10, "--json")


@pytest.fixture
def server(tmp_path):
    write_rows(tmp_path / "rows.csv", 80)
    with Server() as running:
        yield running


def test_the_large_packages_are_absent():
    assert not [name for name in ("torch", "transformers", "sentence_transformers", "litellm") if find_spec(name)]


@pytest.mark.parametrize("optimizer", ["race", "explora", "feeder"])
def test_an_optimizer_compiles_and_its_result_retrieves(shotsmith, server, optimizer):
    options = "--optimizer", optimizer, "--retriever", "similar", "--max-calls", 200
    ran = shotsmith(*COMPILE, *served_by(server), *options)
    assert ran.status == 0, ran.err
    assert ran.json["calls"] == server.count > 0

    program = ExemplarSet.load("shotsmith-out/exemplars.json").apply(dspy.Predict(Colour))
    program(question="item 500", lm=server.lm())
    assert len(items_in(str(server.bodies[-1]))[0]) == 2


def test_auto_fits_a_head(shotsmith, server):
    server.reply = lambda prompt: in_format(prompt, gold(items_in(prompt)[1] + 1))
    scores = shotsmith(*COMPILE, *served_by(server), "--checks", 120).json["test"]["programs"]
    assert (scores["no demos"]["score"], scores["compiled"]["score"]) == (0, 1)


@pytest.mark.parametrize(
    ("model", "sent"),
    [
        ("hosted_vllm/Qwen/Qwen3-8B", "Qwen/Qwen3-8B"),
        ("Qwen/Qwen3-8B", "Qwen/Qwen3-8B"),
        ("ollama_chat/qwen3", "qwen3"),
    ],
)
def test_a_server_of_ones_own_is_reached(shotsmith, server, model, sent):
    assert shotsmith(*COMPILE, *served_by(server, model), "--optimizer", "race", "--checks", 10).status == 0
    assert {body["model"] for body in server.bodies} == {sent}


@pytest.mark.parametrize("model", ["openai/gpt-6-luna", "anthropic/claude-haiku-4-5", "gemini/gemini-2.5-flash"])
def test_a_hosted_model_has_its_price(shotsmith, server, model):
    assert shotsmith(*COMPILE, "--model", model, "--max-usd", 1, "--dry-run").json["estimate"]["upper"]["usd"] > 0


def test_the_command_names_the_extra_that_it_lacks(shotsmith, server):
    for arguments, extra in [
        (["demo"], "local"),
        (["compile", "rows.csv"], "local"),
        (["compile", "rows.csv", *served_by(server), "--engine", "litellm"], "litellm"),
        (["compile", "rows.csv", "--model", "mistral/mistral-small", "--dry-run"], "litellm"),
    ]:
        ran = shotsmith(*arguments)
        assert ran.status == 2 and f"pip install '.[{extra}]'" in ran.err
    assert server.count == 0


def test_python_names_the_extra_that_it_lacks(server):
    with pytest.raises(ShotsmithError, match=r"shotsmith\[local\]"):
        LocalLM()
    race = Race(exact, lm=server.lm(), retriever="similar", embedder="sentence-transformers/all-MiniLM-L12-v2")
    with pytest.raises(ShotsmithError, match=r"shotsmith\[local\]"):
        race.compile(dspy.Predict(Colour), make_rows(30))
    assert server.count == 0
