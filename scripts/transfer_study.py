"""Is it worth moving a plan from another model, or better to search again on the target?

    python scripts/transfer_study.py trec --data-dir DATA --source HuggingFaceTB/SmolLM2-360M-Instruct \
        --target ibm-granite/granite-4.0-350m

Every reply is cached, so an interrupted run resumes.
"""

import argparse
import random
from collections import defaultdict
from pathlib import Path

import dspy
import numpy as np
from figures import in_percent

from shotsmith import Auto, LocalLM, PlainAdapter, Race, compare, transfer
from shotsmith.benchmarks.tasks import get_task
from shotsmith.oracles.intervals import Interval, student_interval

SOURCE_CHECKS, TARGET_CHECKS, RACE_CHECKS, TRAIN_ROWS = 150, 100, 400, 600
MOVED = f"`transfer`, {TARGET_CHECKS} calls"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task")
    parser.add_argument("--source", required=True)
    parser.add_argument("--target", required=True)
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--test-size", type=int, default=300)
    parser.add_argument("--k", type=int, default=6)
    arguments = parser.parse_args()

    task, k = get_task(arguments.task), arguments.k
    train, test = task.load(arguments.data_dir)
    test = random.Random(0).sample(test, len(test))[: arguments.test_size]
    source, target = (LocalLM(name, max_tokens=task.max_tokens) for name in (arguments.source, arguments.target))
    dspy.configure(adapter=PlainAdapter())
    scores = defaultdict(list)
    for seed in range(arguments.seeds):
        rows = random.Random(seed).sample(train, len(train))[:TRAIN_ROWS]
        found = Auto(task.metric, k=k, checks=SOURCE_CHECKS, lm=source, seed=seed).compile(task.program(), rows)
        programs = {MOVED: transfer(found, to=target, metric=task.metric, valset=rows, checks=TARGET_CHECKS, seed=seed)}
        for kind, checks in ((Auto, TARGET_CHECKS), (Race, RACE_CHECKS)):
            search = kind(task.metric, k=k, checks=checks, lm=target, seed=seed)
            programs[f"`{kind.__name__}` from scratch, {checks} calls"] = search.compile(task.program(), rows)
        comparison = compare(programs, test, task.metric, lm=target)
        for name in programs:
            scores[name].append(comparison[name].score)
        print(f"Seed {seed}:", "; ".join(f"{name} {own[-1]:.1%}" for name, own in scores.items()), flush=True)

    print("| On the target | Accuracy, with its 95% interval over seeds | `transfer` less this |\n| --- | --- | --- |")
    for name, own in scores.items():
        lead = student_interval([ours - theirs for ours, theirs in zip(scores[MOVED], own, strict=True)])
        paired = "" if name == MOVED else in_percent(lead, "+")
        accuracy = in_percent(Interval(*np.clip(student_interval(own), 0, 1)))
        print(f"| {name} | {accuracy} | {paired} |")


if __name__ == "__main__":
    main()
