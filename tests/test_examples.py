"""The examples, against scripted servers on loopback."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import bench_tasks
import pytest
from scripted import Server

from shotsmith import ExemplarSet

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def servers(tmp_path, monkeypatch):
    """The source and the target, with task files in the working folder."""
    bench_tasks.use_scripted_encoder(monkeypatch)
    bench_tasks.write_tasks(tmp_path / "data", train=24, test=4)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test")
    with Server(bench_tasks.reply) as source, Server(bench_tasks.reply, usage=(1000, 0)) as target:
        yield source, target


def test_a_set_mined_on_a_server_moves_to_a_gpt_model_under_a_dollar_cap(servers, monkeypatch, capsys):
    source, target = servers
    options = f"--data-dir data --source-api-base {source.url} --target-api-base {target.url} --out out"
    options += " --source-calls 60 --target-calls 24"
    for cap, tested in ((0.009, False), (0.5, True)):
        before = target.count
        monkeypatch.setattr(sys, "argv", ["mistral_to_gpt.py", *options.split(), "--max-usd", str(cap)])
        runpy.run_path(str(EXAMPLES / "mistral_to_gpt.py"), run_name="__main__")
        said = capsys.readouterr().out
        paid = (target.count - before) * 1000 * 0.10 / 1e6  # gpt-6-luna's list price
        assert 0 < paid <= cap and f"${paid:.4f} of" in said
        assert ("Scores on 4 rows" in said) == tested
    assert {body["model"] for body in source.bodies} == {"mistralai/Mistral-7B-Instruct-v0.3"}
    assert {body["model"] for body in target.bodies} == {"gpt-6-luna"}
    assert "Mistral" in ExemplarSet.load("out/source.json").origin["model"]
    assert "gpt" in ExemplarSet.load("out/target.json").origin["model"]


def commands_of(script, arguments, **variables):
    """The script's commands, caught by a stand-in so that they can run in this process, which has DSPy loaded."""
    stand_in = Path("shotsmith")
    stand_in.write_text('#!/bin/sh\necho "$@"\n')
    stand_in.chmod(0o755)
    variables["PATH"] = f"{Path.cwd()}{os.pathsep}{os.defpath}"
    lines = subprocess.check_output([EXAMPLES / script, *arguments.split()], env=variables, text=True).splitlines()
    return [line.removeprefix("bench ").split() for line in lines]


@pytest.mark.parametrize(
    ("script", "variables", "options", "runs"),
    [
        ("explora_table.sh", {"TASKS": "gsm8k"}, "--select-api-base {} --calls 30 --train-size 12 --test-size 1", 17),
        ("feeder_table.sh", {"TASKS": "trec", "SHOTS": "5"}, "--model gpt-4o-mini --seeds 1 --test-size 1", 9),
    ],
)
def test_the_commands_of_a_papers_table_run(servers, script, variables, options, runs):
    source, target = servers
    options = f"{options.format(source.url)} --api-base {target.url} --data-dir data --max-usd 1 --json"
    results = [json.loads(bench_tasks.bench(*command).stdout) for command in commands_of(script, options, **variables)]
    assert all(each["complete"] for each in results)
    assert sum(len(each["runs"]) for each in results) == runs
    assert sum(each["calls_sent"] for each in results) == source.count + target.count
