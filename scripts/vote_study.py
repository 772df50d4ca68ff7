"""Does weighing votes by the model's confidence beat a plain majority? On GSM8K's training rows.

    python scripts/vote_study.py --data-dir DATA --rows 200

A sample's confidence is the mean log-probability of its tokens. The recording holds no text, a later run goes on from
it, and without --data-dir it is only summarised.
"""

import argparse
import itertools
import json
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest.mock import patch

import dspy
import numpy as np
from record_outcomes import DESIGNS, Recording
from recorded import read_lines
from scipy import stats
from scipy.special import logsumexp, softmax

from shotsmith.models.replies import Replier
from shotsmith.programs.sampling import Sampling

PATH = Path(__file__).parents[1] / "docs" / "results" / "votes" / "gsm8k.jsonl"
SAMPLES, ROWS_AT_ONCE = 5, 8
WEIGHTS = {  # of a row's samples
    "plain majority": lambda confidence: np.ones(len(confidence)),
    "confidence breaks ties": lambda confidence: 1 + 0.01 * softmax(confidence),
    "weighed by probability": np.exp,
    "weighed sharply": lambda confidence: softmax(10 * confidence),
    "the most confident alone": lambda confidence: 1.0 * (confidence == confidence.max()),
}


class Listening:
    """A sampler that keeps its tokens' log-probabilities, which `LocalLM` reports only for labels."""

    def __init__(self, sampler: Any) -> None:
        self._sampler, self.logprobs = sampler, []

    def pick(self, logits: np.ndarray) -> int:
        token = self._sampler.pick(logits)
        self.logprobs.append(float(logits[token] - logsumexp(logits)))
        return token


def record(data_dir: Path, rows: int) -> None:
    recording, confidences, write = Recording("gsm8k", DESIGNS["gsm8k"], data_dir), {}, Replier._write
    program = recording.program(1)

    def listened(replier: Replier, prompt: Any, limit: int, stops: Any, sampler: Any, blank: Any = None) -> Any:
        result = yield from write(replier, prompt, limit, stops, heard := Listening(sampler), blank)
        confidences[result[0].strip()] = np.mean(heard.logprobs)
        return result

    def sample(row: int, index: int) -> dict[str, float]:
        reasoning = []

        def sampled(**inputs: Any) -> dspy.Prediction:
            with dspy.context(adapter=Sampling(index)):
                prediction = program(**inputs)
            reasoning.append(prediction.reasoning)
            return prediction

        outcome = recording.check(sampled, recording.splits["train"][row])
        confidence = confidences[reasoning[0]] if reasoning else -9
        return {"right": outcome["right"], "answer": outcome["answers"], "confidence": round(confidence, 4)}

    PATH.parent.mkdir(exist_ok=True)
    PATH.touch()
    asked = [row for row in recording.pool if row not in recording.demos(1)][len(read_lines(PATH)) : rows]
    with patch.object(Replier, "_write", listened), ThreadPoolExecutor(SAMPLES * ROWS_AT_ONCE) as threads:
        queued = {row: [threads.submit(sample, row, index) for index in range(SAMPLES)] for row in asked}
        for row, samples in queued.items():
            line = {"row": row, "samples": [each.result() for each in samples]}
            with PATH.open("a") as file:
                print(json.dumps(line, separators=(",", ":")), file=file)


def summarise() -> None:
    lines = read_lines(PATH)
    right, answers, confidences = (
        np.array([[sample[name] for sample in line["samples"]] for line in lines])
        for name in ("right", "answer", "confidence")
    )
    print(f"{len(lines)} rows. One sample: {right.mean():.1%}")
    scores = {name: [] for name in WEIGHTS}
    for (name, weigh), row in itertools.product(WEIGHTS.items(), range(len(lines))):
        support = (answers[row, :, None] == answers[row]) @ weigh(confidences[row]) * (answers[row] > 0)
        scores[name].append(100 * right[row, np.isclose(support, support.max(), rtol=1e-9)].mean())  # ties share
    for name, own in scores.items():
        leads = np.subtract(own, scores["plain majority"])
        error = stats.t.ppf(0.975, len(leads) - 1) * stats.sem(leads)
        print(f"{name}: {np.mean(own):.1f} ({leads.mean():+.1f} ± {error:.1f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--rows", type=int, default=200)
    arguments = parser.parse_args()
    logging.getLogger("dspy.clients.lm").setLevel(logging.ERROR)
    if arguments.data_dir:
        record(arguments.data_dir, arguments.rows)
    summarise()
