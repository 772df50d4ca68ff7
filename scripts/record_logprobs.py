"""Record the label log-probabilities of random demo sets on training rows, for scripts/race_study.py.

    python scripts/record_logprobs.py --data-dir DATA sst5 trec subj

A table holds row numbers and log-probabilities, and no text. Its first line describes the items, and each later one is
a set, with its answers to the first so many items. A later run goes on from the last set written.
"""

import argparse
import itertools
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import get_args

import dspy
from recorded import read_lines

from shotsmith import LocalLM, PlainAdapter
from shotsmith.benchmarks.tasks import Task, get_task
from shotsmith.programs.probabilities import label_logprobs

FOLDER = Path(__file__).parents[1] / "docs" / "results" / "logprobs"
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

# Each set's demos and items. A set mostly shifts each label's logit, which a few items are enough to measure.
DESIGNS = {
    "sst5": [(6, 120)] * 3 + [(6, 12), (12, 12), (6, 12), (3, 12), (6, 12)] * 8,
    "subj": [(6, 60)] + [(6, 8), (12, 8), (6, 8), (3, 8)] * 4,
    "trec": [(6, 48)] * 9,
}


def record(task: Task, lm: LocalLM, data_dir: Path | None, design: list[tuple[int, int]]) -> None:
    rows, field, path = task.load(data_dir).train, task.answer_field, FOLDER / f"{task.name}.jsonl"
    labels = get_args(task.program().signature.output_fields[field].annotation)
    gold = [labels.index(row[field]) for row in rows]
    order = random.Random(task.name).sample(range(len(rows)), len(rows))
    most = max(items for _, items in design)
    asked, pool = order[:most], order[most:]

    def write(**line: object) -> None:
        with path.open("a") as file:
            print(json.dumps(line, separators=(",", ":")), file=file)

    def logprobs(program: dspy.Module, row: int) -> list[float]:
        with dspy.context(lm=lm, adapter=PlainAdapter()):
            found = label_logprobs(program(**rows[row].inputs()), field, labels)
        return [round(found[label], 2) for label in labels]

    if not path.exists():
        counts = [gold.count(label) for label in range(len(labels))]
        write(model=MODEL, labels=labels, counts=counts, items=asked, gold=[gold[row] for row in asked])
    for index, (size, items) in list(enumerate(design))[len(read_lines(path)) - 1 :]:
        demos = random.Random(f"{task.name} {index}").sample(pool, size)
        program = task.program()
        program.demos = [rows[row] for row in demos]
        with ThreadPoolExecutor(32) as threads:
            table = list(threads.map(logprobs, itertools.repeat(program), asked[:items]))
        write(demos=demos, gold=[gold[row] for row in demos], logprobs=table)
        print(f"{task.name}, set {index + 1} of {len(design)}: {time.process_time():.0f} CPU s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+", choices=DESIGNS)
    parser.add_argument("--data-dir", type=Path)
    arguments = parser.parse_args()
    FOLDER.mkdir(exist_ok=True)
    lm = LocalLM(MODEL)
    for name in arguments.tasks:
        record(get_task(name), lm, arguments.data_dir, DESIGNS[name])


if __name__ == "__main__":
    main()
