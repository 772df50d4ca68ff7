"""`shotsmith bench` on the user's own file, program and metric."""

import json
import sys
from pathlib import Path

import bench_tasks
import pytest
from command import served_by, write_rows
from scripted import Server, items_in, learner

from shotsmith.benchmarks.methods import METHODS

SMALL = ("--k", 2, "--calls", 16, "--seeds", 1, "--test-size", 4, "--threads", 4, "--json")
APP = """
import dspy

class TwoSteps(dspy.Module):
    def __init__(self):
        self.copy, self.answer = dspy.Predict("question -> note"), dspy.Predict("note -> answer")
        self.answer.demos = [dspy.Example(note="item 900", answer="red")]

    def forward(self, question):
        return self.answer(note=self.copy(question=question).note)

async def graded(example, prediction):
    return dspy.Prediction(score=1 if example.answer == prediction.answer else 0.25, feedback="Look again.")

def out_of_five(example, prediction):
    return 5

trec = dspy.Predict(dspy.Signature("question -> type", "Say human, location or number."))
"""


def two_steps(prompt):
    if "new_instruction" in prompt or "module_advice" in prompt or "proposed_instruction" in prompt:
        return bench_tasks.reply(prompt)
    return learner(prompt) if "<answer>" in prompt else f"<note>\nitem {items_in(prompt)[1]}\n</note>"


@pytest.fixture(autouse=True)
def files(shotsmith):
    write_rows(Path("rows.csv"), 45)
    Path("own_app.py").write_text(APP)
    yield
    sys.modules.pop("own_app", None)


def test_a_file_is_split_as_compile_splits_it_and_a_changed_one_is_not_mixed_in(shotsmith):
    with Server(learner) as server:
        command = ("bench", "rows.csv", *served_by(server), *SMALL, "--methods", "zero-shot,race")
        ran = shotsmith(*command)
        assert ran.json["complete"] and "Output: answer (one of 3 labels)" in ran.err
        assert (ran.json["settings"]["task"], ran.json["settings"]["train_size"]) == ("rows.csv", 30)
        prompts = [items_in(str(body["messages"])) for body in server.bodies]
        tested = {query for _, query in prompts[:4]}
        assert not tested & {item for demos, query in prompts[4:-4] for item in (*demos, query)}
        assert shotsmith(*command).json["runs"] == ran.json["runs"] and server.count == len(prompts)
        write_rows(Path("rows.csv"), 46)
        changed = shotsmith(*command, "--train-size", 30)
        assert changed.status == 2 and "rows, program or metric differ" in changed.err


def test_every_method_runs_a_program_of_two_steps_or_says_why_not(shotsmith):
    refused = {"manual": "plain Predict", "plan-and-solve": "plain Predict", "reanchor": "plain Predict"}
    refused |= {"no-model": "closed set"}
    Path("demos.csv").write_text("question,answer\nitem 900,red\n")
    with Server(two_steps) as server:
        command = ("bench", "rows.csv", "--program", "own_app:TwoSteps", "--metric", "own_app:graded", *SMALL)
        command += (*served_by(server), "--manual-demos", "demos.csv", "--methods")
        for method, why in refused.items():
            ran = shotsmith(*command, "zero-shot", method)
            assert ran.status == 2 and why in ran.err, ran.err
        assert server.count == 0
        ran = shotsmith(*command, *(method for method in METHODS if method not in refused))
    assert ran.status == 0, ran.err
    runs = {run["method"]: run for run in ran.json["runs"]}
    assert ran.json["complete"] and ran.json["calls_sent"] == server.count
    assert (runs["zero-shot"]["demos"], len(runs["current"]["demos"]), len(runs["random"]["demos"])) == ([], 1, 4)
    assert all(set(run["scores"].split()) <= {"1", "0.25"} for run in runs.values())


def test_a_public_task_takes_your_program_and_a_metric_must_score_from_0_to_1(shotsmith):
    bench_tasks.write_tasks(Path("data"))
    with Server(bench_tasks.reply) as server:
        command = ("bench", "trec", "--data-dir", "data", "--program", "own_app:trec", *served_by(server), *SMALL)
        (run,) = shotsmith(*command, "--methods", "random").json["runs"]
        assert run["instructions"] == "Say human, location or number." and len(run["demos"]) == 2
        ran = shotsmith(*command, "--methods", "random", "--metric", "own_app:out_of_five", "--out", "other")
    assert ran.status == 2 and "from 0 to 1" in ran.err
    assert json.loads(Path("other/results.json").read_text())["runs"] == []
