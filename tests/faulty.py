"""Small jobs and scripted faults for testing the evaluator. Every server is on loopback."""

import json
import tempfile
import time
from pathlib import Path

import dspy
from scripted import Colour, exact, make_rows

from shotsmith import Race, compare

ENGINES = ("lm15", "litellm")
KEY = "unusual-secret-0123456789"


def fresh(folder):
    return tempfile.mkdtemp(dir=folder)


def race(lm, *, metric=exact, program=None, teacher=None, checks=120, **settings):
    optimizer = Race(metric, k=3, lm=lm, checks=checks, **{"num_threads": 8, "progress": False, **settings})
    return optimizer.compile(program or dspy.Predict(Colour), make_rows(60), teacher=teacher)


def score(lm, rows=8, *, metric=exact, program=None, **settings):
    """One request for each row, unless the program or the metric makes more."""
    programs = {"it": program or dspy.Predict(Colour)}
    return compare(programs, make_rows(rows), metric, lm=lm, **{"num_threads": 8, "progress": False, **settings})


def chosen(compiled):
    return [demo["question"] for demo in compiled.predictors()[0].demos]


def bytes_under(folder):
    return b"".join(path.read_bytes() for path in Path(folder).rglob("*") if path.is_file())


def on(numbers, fault):
    """A `Server` fault for the requests with these numbers, counted from 1."""
    return lambda number, handler: number in numbers and fault(handler)


def after(count, fault):
    return lambda number, handler: number > count and fault(handler)


def with_choice(handler, **changes):
    completion = handler.completion()
    completion["choices"][0].update(changes)
    return handler.send(200, completion)


def hang_up(handler):
    handler.close_connection = True
    return True


def half_a_body(handler):
    body = json.dumps(handler.completion()).encode()
    handler.send(200, body[:50], {"Content-Length": len(body)})
    return hang_up(handler)


def hang(seconds):
    return lambda handler: time.sleep(seconds) or hang_up(handler)
