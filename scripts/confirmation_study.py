"""How often `Race` reports a gain that is not there, and how often it finds one that is. The model is scripted.

python scripts/confirmation_study.py
"""

import argparse
import logging
import random
import re
import tempfile
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, NamedTuple

import dspy
from dspy.lm15 import Message, Request, Response, Usage

from shotsmith import Budget, PlainAdapter, Race
from shotsmith.oracles.intervals import mean_interval

LABELS = ("red", "green", "blue")
CALLS = 600
BASE = 0.6
ONE_IN = 10  # rows is a helpful demo


class Colour(dspy.Signature):
    """Name the colour."""

    question: str = dspy.InputField()
    answer: Literal["red", "green", "blue"] = dspy.OutputField()


class Outcome(NamedTuple):
    improved: bool
    helpful: bool
    """Whether the search's winner holds a helpful demo."""
    confirmation_calls: int


@dataclass
class Model:
    """Right by a chance that is drawn afresh for each prompt, and is `gain` higher beside a helpful demo."""

    seed: int
    gain: float
    prompts: list[list[int]]

    def __deepcopy__(self, memo: object) -> "Model":
        return self

    def complete(self, request: Request) -> Response:
        text = " ".join(message.text or "" for message in request.messages)
        *demos, query = items = [int(number) for number in re.findall(r"item (\d+)", text)]
        self.prompts.append(items)
        right = random.Random(f"{self.seed} {items}").random() < BASE + self.gain * holds_helpful(demos)
        answer = LABELS[(query + (not right)) % len(LABELS)]
        return Response(None, request.model, Message.assistant(answer), "stop", Usage(input_tokens=1, output_tokens=1))


def holds_helpful(demos: list[int]) -> bool:
    return any(demo % ONE_IN == 0 for demo in demos)


def run(seed: int, rows: int, gain: float) -> Outcome:
    model = Model(seed, gain, [])
    lm = dspy.LM("scripted/model", engine=model, cache=False)
    trainset = [{"question": f"item {number}", "answer": LABELS[number % len(LABELS)]} for number in range(rows)]
    with tempfile.TemporaryDirectory() as cache, dspy.context(adapter=PlainAdapter()):
        race = Race(
            lambda example, prediction: example.answer == prediction.answer,
            lm=lm,
            budget=Budget(calls=CALLS),
            num_threads=1,
            cache_dir=cache,
            seed=seed,
            progress=False,
        )
        report = race.compile(dspy.Predict(Colour), trainset).report
    # Only the confirmation asks about the rows on which no demos are tried.
    confirming = {query for *demos, query in model.prompts if not demos}
    assert len(confirming) == report.confirmation_rows
    asked = [demos for *demos, query in model.prompts if query in confirming]
    return Outcome(bool(report.improved), any(map(holds_helpful, asked)), len(asked))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100, help="for each case with a gain, and twice as many for none")
    seeds = parser.parse_args().seeds
    logging.getLogger("shotsmith").setLevel(logging.ERROR)
    print("| True gain | Rows | Seeds | `improved` | 95% interval | Winner has a helpful demo | Calls to confirm |")
    print("|---|---|---|---|---|---|---|")
    for gain, rows, count in ((0.0, 300, 2 * seeds), (0.2, 150, seeds), (0.2, 300, seeds)):
        outcomes = [run(seed, rows, gain) for seed in range(count)]
        rate, low, high = mean_interval([each.improved for each in outcomes])
        helpful = f"{fmean(each.helpful for each in outcomes):.0%}" if gain else ""
        calls = fmean(each.confirmation_calls for each in outcomes)
        cells = (
            f"{100 * gain:.0f} points",
            rows,
            count,
            f"{rate:.1%}",
            f"{low:.1%} to {high:.1%}",
            helpful,
            f"{calls:.0f}",
        )
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
