"""The manual's code runs as printed, on a scripted server in place of hosted models and a tiny local one."""

import json
import re
import shlex
from pathlib import Path

import dspy
import pytest
from bench_tasks import reply, use_scripted_encoder, write_tasks
from command import write_rows
from hosted import Provider
from scripted import Colour, Server, exact, learner, make_rows
from tiny_model import write_tiny_model

from shotsmith.benchmarks import tasks

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STARTING_FROM_A_RESULT = ("deploy.md",)  # their Python uses what their commands wrote


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    lines = "\n".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    # A line with a placeholder in capitals, such as DATA, is for the reader to fill in.
    return [line for line in lines if line.startswith("shotsmith ") and not re.search(r"\b[A-Z]{4,}\b", line)]


def answer(prompt):
    if prompt.endswith("\nTeam:"):
        return " billing\n\nTick"
    if "delivering order" in prompt:
        return in_the_shop(prompt)
    if "<team>" in prompt:
        return "<team>\nbilling\n</team>"
    return reply(prompt) if "location" in prompt else learner(prompt)


def in_the_shop(prompt):
    """The recipes' programs. A carrier can be known only from a passage, and one order in four is muddled."""
    if "new_instruction" in prompt:
        return json.dumps({"new_instruction": "Name the carrier."})
    number = re.findall(r"delivering order (\d+)", prompt)[-1]
    asked = prompt[prompt.rindex(f"delivering order {number}") :]
    if "<agrees_with_reference>" in asked:
        return f"<agrees_with_reference>{len(set(re.findall('DHL|UPS|FedEx', asked))) == 1}</agrees_with_reference>"
    if "<query>" in asked:
        return f"<query>order {int(number) + (int(number) % 4 == 0)}</query>"
    return f"<answer>{re.findall(r'with (DHL|UPS|FedEx)', prompt)[-3]}</answer>"


def call_a_tool(number, handler):
    """The recipes' agent, whose model calls tools natively. It looks the order up, and submits what it found."""
    if "tools" not in handler.body:
        return False
    asked = json.dumps(handler.body["messages"]).rpartition("delivering order ")[2]
    found = re.findall("DHL|UPS|FedEx", asked)
    name, arguments = ("submit", {"answer": found[0]}) if found else ("look_up_order", {"number": int(asked[:4])})
    call = {"id": "call-1", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    message = {"role": "assistant", "content": "<next_thought>Go on.</next_thought>", "tool_calls": [call]}
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls"}
    return handler.send(200, {"choices": [choice], "usage": {"prompt_tokens": 300, "completion_tokens": 20}})


@pytest.fixture
def server(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    use_scripted_encoder(monkeypatch)
    data = write_tasks(tmp_path / "data")
    monkeypatch.setattr(tasks, "download", lambda name: data / name)
    construct = dspy.LM.__init__

    with Provider(answer) if page.name == "batch.md" else Server(answer, fault=call_a_tool) as running:

        def redirected(lm, model, **settings):
            if isinstance(settings.get("engine", ""), str):
                settings |= {"api_base": running.url, "api_key": "none", "model_type": "chat"}
            construct(lm, model, **settings)

        monkeypatch.setattr(dspy.LM, "__init__", redirected)
        monkeypatch.setenv("OPENAI_BASE_URL", running.url)
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        yield running
    dspy.configure(lm=None, adapter=None)


def with_tiny_model(text):
    if SMALL_MODEL in text and not Path("tiny").exists():
        write_tiny_model(Path("tiny"))
    return text.replace(SMALL_MODEL, "tiny")


@pytest.mark.parametrize("page", [TUTORIAL], ids=lambda page: page.name)
def test_the_tutorial_runs_from_top_to_bottom(page, server, shotsmith):
    text, names = page.read_text().replace("http://127.0.0.1:8080/v1", server.url).replace("\\\n", " "), {}
    for language, code in re.findall(r"^```(python|sh)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        elif code.startswith("shotsmith "):
            line, _, file = code.partition(" > ")
            ran = shotsmith(*shlex.split(line)[1:])
            assert ran.status == 0, (line, ran.err)
            Path(file.strip() or "printed.txt").write_text(ran.out)

    written, (shown,) = Path("new-tickets-predictions.csv").read_text().splitlines(), blocks(page, "csv")
    assert [line.rsplit(",", 3)[0] for line in written] == [line.rsplit(",", 3)[0] for line in shown.splitlines()]
    assert (names["team"], names["request"] in server.bodies) == ("billing", True)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python") and page != TUTORIAL], ids=lambda page: page.name
)
def test_python_blocks_run_in_order(page, server, shotsmith):
    if page.name in STARTING_FROM_A_RESULT:
        run_commands(page, shotsmith)
    dspy.configure(lm=server.lm())
    rows = {"trainset": make_rows(45), "valset": make_rows(21, 100), "testset": make_rows(12, 200)}
    names = {"program": dspy.Predict(Colour), "metric": exact, **rows}
    code = "\n".join(blocks(page, "python"))

    exec(compile(with_tiny_model(code), page.name, "exec"), names)

    assert (server.count > 0) == (".compile(" in code or page.name in STARTING_FROM_A_RESULT)
    if page.name == "recipes.md":
        assert all(each.demos for name in ("rag", "taught", "compiled") for each in names[name].predictors())
        assert names["budget"].spent.calls == 60 and names["best"].keys() == {"write_query", "respond"}


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if commands(page) and page.name not in (*STARTING_FROM_A_RESULT, TUTORIAL.name)],
    ids=lambda page: page.name,
)
def test_commands_run_in_order(page, server, shotsmith):
    run_commands(page, shotsmith)


def run_commands(page, shotsmith):
    write_rows(Path("tickets.csv"), 24)
    write_rows(Path("new-tickets.csv"), 6, start=100)
    Path("my_app.py").write_text("from scripted import Colour as Router, exact as same_team\n")

    for line in commands(page):
        ran = shotsmith(*shlex.split(with_tiny_model(line), comments=True)[1:])
        assert ran.status == 0, (line, ran.err)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "examples/README.md"], ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"
