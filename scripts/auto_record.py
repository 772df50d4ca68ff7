"""Record a local model's label log-probabilities under each kind of prompt, for `auto_replay.py`.

python scripts/auto_record.py --data-dir DATA trec
python scripts/auto_record.py --data-dir DATA sst2 --rows 160 --prompts 3

Only training rows are read, and only numbers and row positions are written.
"""

import argparse
import csv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import dspy
import numpy as np

import shotsmith
from shotsmith import LocalLM, PlainAdapter
from shotsmith.benchmarks.tasks import get_task
from shotsmith.models.encoder import DEFAULT_ENCODER, encode_cached
from shotsmith.programs.labels import closed_set

RECORDINGS = Path(__file__).with_name("auto_recordings")
ROWS = 660
PROMPTS = {  # static demos, retrieved demos
    "none": (0, 0),
    "static-1": (6, 0),
    "static-2": (6, 0),
    "static-3": (6, 0),
    "many": (24, 0),
    "retrieved": (0, 6),
    "mixed": (6, 2),
}


def load(name, data_dir):
    """A task's signature, its labels, and its training rows' texts and label positions."""
    if name == "tickets":
        with (Path(shotsmith.__file__).parent / "cli/tickets.csv").open(encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file))
        teams = Literal[tuple(sorted({row["team"] for row in rows}))]
        fields = {"ticket": (str, dspy.InputField()), "team": (teams, dspy.OutputField())}
        signature = dspy.make_signature(fields, "Route each support ticket to a team.")
    else:
        signature, rows = get_task(name).program().signature, get_task(name).load(data_dir).train
    (question,), ((answer, field),) = signature.input_fields, signature.output_fields.items()
    labels = closed_set(field.annotation)
    return signature, labels, [row[question] for row in rows], np.array([labels.index(row[answer]) for row in rows])


def record(name, data_dir, lm, rows, prompts):
    signature, labels, texts, gold = load(name, data_dir)
    question, answer = signature.fields
    rng = np.random.default_rng(0)
    # Demos come from the pool alone, so any asked row can serve a replay as an item or as a test row.
    asked, pool = np.split(rng.permutation(len(texts))[:ROWS], [rows])
    vectors = encode_cached([texts[row] for row in [*asked, *pool]], DEFAULT_ENCODER)
    nearest = pool[np.argsort(vectors[: len(asked)] @ vectors[len(asked) :].T, axis=1)]
    predict = dspy.Predict(signature)

    def ask(row, demos):
        shown = [{question: texts[demo], answer: labels[gold[demo]]} for demo in demos]
        with dspy.context(lm=lm, adapter=PlainAdapter()):
            return [option.logprob for option in predict(**{question: texts[row]}, demos=shown).logprobs[0].top]

    logprobs = []
    for prompt, (static, retrieved) in list(PROMPTS.items())[:prompts]:
        fixed = rng.choice(pool, static, replace=False)
        demos = [[*fixed, *near[len(near) - retrieved :]] for near in nearest]
        with ThreadPoolExecutor(16) as threads:
            logprobs.append(list(threads.map(ask, asked, demos)))
        print(name, prompt, f"{(np.argmax(logprobs[-1], axis=1) == gold[asked]).mean():.1%}", flush=True)
    np.savez_compressed(RECORDINGS / f"{name}.npz", asked=asked, pool=pool, logprobs=np.float16(logprobs))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--rows", type=int, default=240, help="how many rows to ask")
    parser.add_argument("--prompts", type=int, default=len(PROMPTS), help="how many of the prompts, from the first")
    arguments = parser.parse_args()
    model = LocalLM()
    for task in arguments.tasks:
        record(task, arguments.data_dir, model, arguments.rows, arguments.prompts)
