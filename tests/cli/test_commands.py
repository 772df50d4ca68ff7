import json
import subprocess
import sys
import threading
from pathlib import Path

import dspy
import pytest
from command import served_by, write_rows
from scripted import Colour, Server, in_format, items_in

from shotsmith import ExemplarSet, Pool


@pytest.fixture
def server():
    with Server() as running:
        yield running


@pytest.fixture
def rows(tmp_path):
    return write_rows(tmp_path / "rows.csv", 90)


def test_compile_prints_three_scores_and_writes_files_that_load(shotsmith, server, rows):
    ran = shotsmith("compile", rows, *served_by(server), "--k", 3, "--checks", 150)

    assert ran.status == 0
    assert "Input: question. Output: answer (one of 3 labels)" in ran.out
    assert all(name in ran.out for name in ("no demos", "random demos", "compiled", "95% intervals"))
    assert f"In all: {server.count} calls" in ran.out
    saved = ExemplarSet.load("shotsmith-out/exemplars.json")
    program = dspy.Predict(Colour)
    program.load("shotsmith-out/program.json")
    assert len(program.demos) == 3
    assert program.demos == saved.demos["self"]


def test_a_rerun_sends_nothing_and_json_stands_alone_on_standard_output(shotsmith, server, rows):
    arguments = ("compile", rows, *served_by(server), "--checks", 100, "--json")
    first = shotsmith(*arguments).json
    second = shotsmith(*arguments).json

    assert first["calls"] == server.count > 0
    assert second["calls"] == 0
    assert second["test"]["programs"] == first["test"]["programs"]


def test_test_rows_are_neither_demos_nor_seen_by_the_search(shotsmith, server, rows):
    report = shotsmith("compile", rows, *served_by(server), "--checks", 100, "--json").json
    prompts = [items_in(json.dumps(body["messages"])) for body in server.bodies]
    search, test = prompts[: report["search"]["calls"]], prompts[report["search"]["calls"] :]

    tested = {query for _, query in test}
    assert len(tested) == 30
    assert tested.isdisjoint(query for _, query in search)
    assert tested.isdisjoint(demo for demos, _ in prompts for demo in demos)


@pytest.mark.parametrize("cap", [1, 25, 120])
def test_reaching_a_cap_is_an_ordinary_end(shotsmith, server, rows, cap):
    ran = shotsmith("compile", rows, *served_by(server), "--max-calls", cap, "--out", "here", "--json")

    assert ran.status == 0
    assert ran.json["calls"] == server.count <= cap
    assert ExemplarSet.load("here/exemplars.json").origin["optimizer"] == "Auto"
    assert cap < 25 or ran.json["test"]["rows"] > 0


def test_requests_left_hanging_at_a_time_cap_are_in_the_total(shotsmith, rows):
    released = threading.Event()
    with Server(fault=lambda number, _: number > 5 and released.wait(30)) as server:
        report = shotsmith("compile", rows, *served_by(server), "--max-seconds", 3, "--threads", 4, "--json").json
        released.set()

    assert report["cut_short"]
    assert report["calls"] == report["search"]["calls"] == server.count


def test_a_dollar_cap_leaves_room_for_the_test(shotsmith, server, rows):
    report = shotsmith("compile", rows, *served_by(server, "mine"), "--max-usd", 0.1, "--price", "5,1", "--json").json

    assert 0.05 < report["usd"] <= 0.1
    assert report["test"]["rows"] > 0


def test_a_dry_run_sends_and_writes_nothing_and_covers_the_real_run(shotsmith, server, rows):
    arguments = (
        "compile",
        rows,
        *served_by(server),
        "--checks",
        80,
        "--k",
        2,
        "--chain-of-thought",
        "--adapter",
        "plain",
        "--json",
    )
    upper = shotsmith(*arguments, "--dry-run").json["estimate"]["upper"]
    assert server.count == 0
    assert not Path("shotsmith-out").exists()

    real = shotsmith(*arguments).json
    assert 0 < real["calls"] <= upper["calls"]
    assert 0 < real["usd"] <= upper["usd"]
    assert all(demo["reasoning"] for demo in ExemplarSet.load("shotsmith-out/exemplars.json").demos["predict"])


def test_eval_on_the_compiled_file_scores_only_its_held_out_rows(shotsmith, server, rows, tmp_path):
    compiled = shotsmith("compile", rows, *served_by(server), "--checks", 100, "--adapter", "plain", "--json").json
    same = shotsmith("eval", rows, *served_by(server), "--json").json
    other = shotsmith("eval", write_rows(tmp_path / "new.csv", 12, start=500), *served_by(server), "--json").json

    assert (same["rows"], same["calls"]) == (30, 0)
    assert same["programs"]["compiled"]["score"] == compiled["test"]["programs"]["compiled"]["score"]
    assert (other["rows"], other["calls"]) == (12, 24)


def test_mine_writes_the_pool_and_updates_it_cheaply(shotsmith, server, tmp_path):
    file = write_rows(tmp_path / "rows.csv", 200)
    fresh = shotsmith("mine", file, *served_by(server), "--json").json
    pool = Pool.load("shotsmith-out/pool.json")
    chat = [json.loads(line) for line in Path("shotsmith-out/chat.jsonl").read_text().splitlines()]
    assert 100 <= len(pool) == len(chat) < 200
    assert chat[0]["messages"][-1]["role"] == "assistant"

    write_rows(file, 210)
    update = shotsmith("mine", file, *served_by(server), "--update", "shotsmith-out", "--cache-dir", "new", "--json")
    assert 0 < update.json["calls"] <= fresh["calls"] / 10


def test_transfer_copies_without_rows_and_verifies_with_them(shotsmith, server, rows):
    shotsmith("compile", rows, *served_by(server), "--k", 3, "--checks", 100)
    with Server() as target:
        copied = shotsmith("transfer", "shotsmith-out", *served_by(target), "--out", "copy")
        assert "unverified" in copied.out
        assert target.count == 0
        assert ExemplarSet.load("copy/exemplars.json").demos == ExemplarSet.load("shotsmith-out/exemplars.json").demos

        verified = shotsmith("transfer", "shotsmith-out", rows, *served_by(target), "--json").json
        assert verified["calls"] == target.count
        assert verified["search"]["calls"] <= 200
        assert list(verified["test"]["programs"]) == ["no demos", "random demos", "copied", "static part", "verified"]
    assert shotsmith("transfer", "shotsmith-out", *served_by(server), "--out", "shotsmith-out").status == 2


def test_a_program_and_a_metric_of_the_users_own(shotsmith, server, rows):
    Path("my_colours.py").write_text(
        "import dspy\n"
        "from scripted import Colour\n"
        "class App(dspy.Module):\n"
        "    def __init__(self):\n"
        "        self.pick = dspy.ChainOfThought(Colour)\n"
        "    def forward(self, question):\n"
        "        return self.pick(question=question)\n"
        "def half(example, prediction):\n"
        "    return (example.answer == prediction.answer) / 2\n"
    )
    own = ("--program", "my_colours:App", "--metric", "my_colours:half")
    report = shotsmith("compile", rows, *served_by(server), *own, "--k", 2, "--checks", 120, "--json").json

    assert 0 < report["test"]["programs"]["compiled"]["score"] <= 0.5
    assert len(ExemplarSet.load("shotsmith-out/exemplars.json").demos["pick.predict"]) == 2
    assert "--program my_colours:App" in shotsmith("eval", rows, *served_by(server)).err
    assert shotsmith("eval", rows, *served_by(server), *own, "--json").json["calls"] == 0


def test_an_empty_cell_is_an_answer_where_the_users_program_allows_none(shotsmith, server):
    Path("my_optional.py").write_text("import dspy\nprogram = dspy.Predict('question -> answer: str | None')\n")
    Path("gaps.csv").write_text("question,answer\n" + "".join(f"item {n},{'red' * (n % 2)}\n" for n in range(30)))
    options = ("--program", "my_optional:program", "--k", 2, "--checks", 20)
    assert "30 rows for my_optional" in "".join(shotsmith("compile", "gaps.csv", *served_by(server), *options)[1:3])


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (("--output", "colour"), 2, "colour"),
        (("--k", "500"), 2, "larger than the pool"),
        (("--k", "many"), 2, "whole number"),
        (("--optimizer", "magic"), 2, "race, explora or feeder"),
        (("--retriever", "nearest"), 2, "similar"),
        (("--test-size", "90"), 2, "none of the 90 rows"),
        (("--program", "nowhere:thing"), 2, "No module named 'nowhere'"),
        (("--metric", "json"), 2, "module:name"),
        (("--model", "unpriced", "--max-usd", "1"), 2, "--price"),
        (("--price", "cheap"), 2, "0.15,0.60"),
        (("--votes", "500"), 2, "--max-calls"),
        (("--out", "rows.csv/inside"), 4, "--out"),
    ],
)
def test_a_mistake_gets_a_message_and_a_status_before_any_call(shotsmith, server, rows, arguments, status, cause):
    ran = shotsmith("compile", rows, *served_by(server), *arguments)

    assert (ran.status, server.count) == (status, 0)
    assert cause in ran.err
    assert "Traceback" not in ran.err


@pytest.mark.parametrize(
    ("model", "sent"),
    [("mine", "mine"), ("Qwen/Qwen3-8B", "Qwen/Qwen3-8B"), ("hosted_vllm/Qwen/Qwen3-8B", "Qwen/Qwen3-8B")],
)
def test_a_server_gets_the_name_that_it_knows_its_model_by(shotsmith, server, rows, model, sent):
    assert shotsmith("mine", rows, *served_by(server, model), "--max-calls", 2).status == 0
    assert {body["model"] for body in server.bodies} == {sent}


def test_a_model_of_ones_own_needs_an_address(shotsmith, rows):
    ran = shotsmith("compile", rows, "--model", "hosted_vllm/mine", "--dry-run")

    assert ran.status == 2
    assert "--api-base" in ran.err


def test_a_bad_key_has_its_own_status_and_is_not_shown(shotsmith, rows, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-very-secret")
    with Server(fault=lambda _, reply: reply.fail(401, "Bad key sk-very-secret", "invalid_api_key")) as server:
        ran = shotsmith("compile", rows, *served_by(server))

    assert ran.status == 3
    assert "API key" in ran.err
    assert "sk-very-secret" not in ran.out + ran.err


def test_markup_and_escapes_in_rows_stay_text(shotsmith, tmp_path):
    labels = ["[red]x[/blue]", "\x1b[2Jwipe", "<script>"]
    file = tmp_path / "odd.jsonl"
    file.write_text("\n".join(json.dumps({"question": f"item {n}", "answer": labels[n % 3]}) for n in range(30)))
    with Server(lambda prompt: in_format(prompt, labels[0])) as server:
        ran = shotsmith("mine", file, *served_by(server))

    assert "[red]x[/blue]" in ran.out
    assert "<script>" in ran.out
    assert "\\x1b[2Jwipe" in ran.out
    assert "\x1b" not in ran.out + ran.err


def test_help_and_import_load_nothing_heavy():
    script = (
        "import sys, shotsmith\n"
        "from shotsmith.cli.main import app\n"
        "app(['--help'], standalone_mode=False)\n"
        "assert not {'dspy', 'numpy', 'torch', 'litellm'} & sys.modules.keys()\n"
        "[getattr(shotsmith, name) for name in shotsmith.__all__]\n"
        "assert not {'torch', 'litellm'} & sys.modules.keys()\n"
    )
    shown = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout

    assert all(name in shown for name in ("demo", "compile", "mine", "eval", "transfer", "bench", "finetune", "cache"))


@pytest.mark.real_encoder
def test_the_demo_runs_on_a_real_model(shotsmith):
    model = "local/HuggingFaceTB/SmolLM2-135M-Instruct"
    ran = shotsmith("demo", "--model", model, "--max-calls", 60, "--json")

    assert "model-labelled" in ran.err
    assert ran.json["calls"] <= 60
    assert ran.json["test"]["rows"] >= 7
    assert not ran.json["test"]["unanswerable"]
    assert ran.json["test"]["programs"]["compiled"]["score"] > 0
