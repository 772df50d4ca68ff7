"""Explora at the paper's settings against random sets on TREC's test rows, through Python and through the command.

    python scripts/explora_study.py DATA

The two ways get the same rows and seeds, so the second is answered from the cache if they agree.
"""

import csv
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import dspy
from figures import in_percent

from shotsmith import Explora, LocalLM, PlainAdapter, compare
from shotsmith.benchmarks.baselines.optimizers import RandomSet
from shotsmith.benchmarks.tasks import get_task
from shotsmith.oracles.intervals import student_interval

SEEDS, K, TRAIN_ROWS, TEST_ROWS = 3, 6, 600, 300


def through_the_command(train: list[dspy.Example], test: list[dspy.Example], instructions: str, seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        for name, rows in (("train.csv", train), ("test.csv", test)):
            with Path(folder, name).open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows([("question", "type"), *((row.question, row.type) for row in rows)])

        def run(*words: object) -> dict:
            command = [sys.executable, "-m", "shotsmith", *map(str, words), "--max-tokens", "32", "--json"]
            return json.loads(subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE).stdout)

        search = ("--optimizer", "explora", "--k", K, "--seed", seed, "--test-size", 0)
        run("compile", "train.csv", *search, "--instructions", instructions)
        return run("eval", "test.csv")["programs"]["compiled"]["score"]


def main() -> None:
    task = get_task("trec")
    train, test = task.load(Path(sys.argv[1]))
    test = random.Random(0).sample(test, len(test))[:TEST_ROWS]
    dspy.configure(lm=LocalLM(max_tokens=task.max_tokens), adapter=PlainAdapter())
    scores: dict[str, list[float]] = {"random": [], "Explora, Python": [], "Explora, command": []}
    for seed in range(SEEDS):
        rows, program = random.Random(seed).sample(train, len(train))[:TRAIN_ROWS], task.program()
        shuffled = random.Random(seed).sample(rows, len(rows))  # as the command does
        programs = {
            "random": RandomSet(task.metric, k=K, seed=seed).compile(program, rows),
            "Explora, Python": Explora(task.metric, k=K, seed=seed).compile(program, shuffled),
        }
        comparison = compare(programs, test, task.metric)
        for name in programs:
            scores[name].append(comparison[name].score)
        scores["Explora, command"].append(through_the_command(rows, test, program.signature.instructions, seed))
    for name, own in scores.items():
        by_seed = ", ".join(f"{100 * score:.1f}" for score in own)
        print(f"| {name} | {by_seed} | {in_percent(student_interval(own))} |")


if __name__ == "__main__":
    main()
