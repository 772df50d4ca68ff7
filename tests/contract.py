"""Small optimizers, programs and scripted models for the optimizers' tests. Their scores mean nothing."""

import asyncio
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import dspy
import pytest
from scripted import QUESTION, Colour, Engine, chance, embed, exact, gold, in_format, items_in, learner, make_rows

from shotsmith import Auto, Explora, Feeder, Race

SMALL = {
    Race: {"checks": 50},
    Auto: {"checks": 50},
    Explora: {"validation_size": 6, "top": 3, "others": 2, "rounds": 2},
    Feeder: {},
}
every_optimizer = pytest.mark.parametrize("kind", list(SMALL), ids=lambda kind: kind.__name__)


def build(kind, metric=exact, **settings):
    return kind(metric, **{"k": 3, "embedder": embed, "progress": False, "num_threads": 2, **SMALL[kind], **settings})


def static(kind):
    """For promises about a static set, which is one of several kinds of plan that Auto may return."""
    return {"static": True} if kind is Auto else {}


def compile_with(kind, lm, program=None, rows=None, *, valset=None, teacher=None, **settings):
    program = dspy.Predict(Colour) if program is None else program
    rows = make_rows(30) if rows is None else rows
    return build(kind, lm=lm, **settings).compile(program, rows, valset=valset, teacher=teacher)


def model(reply=learner, name="scripted/model", **settings):
    """Its `engine.prompts` are the requests that it has taken."""
    return dspy.LM(name, engine=Engine(reply), cache=False, **settings)


class AsyncEngine:
    def __init__(self, engine):
        self.engine = engine

    async def complete(self, request):
        await asyncio.sleep(0)
        return self.engine.complete(request)


def async_model(reply=learner, name="scripted/model"):
    engine = Engine(reply)
    return dspy.LM(name, engine=engine, async_engine=AsyncEngine(engine), cache=False)


def always_right(prompt):
    return in_format(prompt, gold(items_in(prompt)[1]))


def always_wrong(prompt):
    return in_format(prompt, gold(items_in(prompt)[1] + 1))


def erratic(prompt):
    """Always wrong, in no way that a head could learn."""
    demos, query = items_in(prompt)
    return in_format(prompt, gold(query + 1 + (chance(query, demos) < 0.5)))


def needs_a_demo(prompt):
    return always_right(prompt) if items_in(prompt)[0] else always_wrong(prompt)


def numbers(demos, field="question"):
    return [int(QUESTION.search(demo[field])[1]) for demo in demos]


def chosen(program):
    """The item numbers of a lone predictor's demos."""
    (predictor,) = program.predictors()
    return numbers(predictor.demos)


class Classify(dspy.Signature):
    summary: str = dspy.InputField()
    answer: str = dspy.OutputField()


class Pipeline(dspy.Module):
    def __init__(self):
        super().__init__()
        self.summarise = dspy.Predict("question -> summary")
        self.classify = dspy.ChainOfThought(Classify)

    def forward(self, question):
        return self.classify(summary=self.summarise(question=question).summary)


def with_summaries(reply=learner):
    def answer(prompt):
        if "<answer>" in prompt or re.search(r"^(Reasoning|Answer):", prompt, re.MULTILINE):
            return reply(prompt)
        summary = f"about item {items_in(prompt)[1]}"
        return f"<summary>\n{summary}\n</summary>" if "<summary>" in prompt else summary

    return answer


def in_new_process(code, folder):
    """What `code` prints."""
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parent), "PYTHONHASHSEED": "12345"}
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout
