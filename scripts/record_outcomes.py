"""Record which items each of many random demo sets gets right. scripts/recorded.py reads the tables.

    python scripts/record_outcomes.py --data-dir DATA gsm8k strategyqa

A table is written after each set, and a later run goes on from it, on any machine. It holds row numbers and outcomes,
and no text. Half of the items are training rows and half are test rows.
"""

import argparse
import hashlib
import json
import logging
import random
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dspy
from dspy.utils.exceptions import AdapterParseError
from recorded import FOLDER, read_lines

from shotsmith import LocalLM, PlainAdapter
from shotsmith.benchmarks.tasks import get_task
from shotsmith.programs.answers import read_number, read_yes_no
from shotsmith.storage import write_text

DEMOS = 4


@dataclass(frozen=True)
class Design:
    model: str
    sets: int
    items: int
    max_tokens: int


DESIGNS = {
    "gsm8k": Design("ibm-granite/granite-4.0-350m", sets=32, items=300, max_tokens=320),
    "strategyqa": Design("HuggingFaceTB/SmolLM3-3B", sets=12, items=150, max_tokens=192),
}


class Recording:
    def __init__(self, name: str, design: Design, data_dir: Path | None) -> None:
        self.task, self.design = get_task(name), design
        self.lm = LocalLM(design.model, max_tokens=design.max_tokens)
        self.splits = self.task.load(data_dir)._asdict()
        rng = random.Random(name)
        drawn = {split: rng.sample(range(len(rows)), design.items // 2) for split, rows in self.splits.items()}
        self.items = [[split, row] for split, rows in drawn.items() for row in rows]
        self.pool = sorted(set(range(len(self.splits["train"]))) - set(drawn["train"]))

    def demos(self, index: int) -> list[int]:
        return random.Random(f"{self.task.name} {index}").sample(self.pool, DEMOS if index else 0)

    def program(self, index: int) -> dspy.Module:
        program = self.task.program()
        program.predictors()[0].demos = [self.splits["train"][row] for row in self.demos(index)]
        return program

    def plan(self) -> dict[str, Any]:
        """What must not change between runs. The digest notices other rows, and another wording of the prompt."""
        (predictor,) = self.program(1).predictors()
        inputs = [self.splits[split][row].inputs() for split, row in self.items]
        prompts = [PlainAdapter().prompt_text(predictor.signature, predictor.demos, each) for each in inputs]
        return {
            "task": self.task.name,
            "model": self.design.model,
            "max_tokens": self.design.max_tokens,
            "prompts": hashlib.sha256(json.dumps(prompts).encode()).hexdigest()[:16],
            "items": self.items,
        }

    def check(self, program: dspy.Module, row: dspy.Example) -> dict[str, int]:
        with dspy.context(lm=self.lm, adapter=PlainAdapter()), dspy.track_usage() as tracker:
            try:
                prediction = program(**row.inputs())
            except AdapterParseError:
                prediction = dspy.Prediction(answer="")
        (usage,) = tracker.get_total_tokens().values()
        number = read_number(prediction.answer)
        answer = read_yes_no(prediction.answer) if row.answer in ("yes", "no") else number and number.value
        return {
            "right": int(self.task.metric(row, prediction)),
            "answers": 0 if answer is None else 1 + zlib.crc32(str(answer).encode()) % 99_999,
            "prompt_tokens": usage["prompt_tokens"],
            "reply_tokens": usage["completion_tokens"],
        }

    def extend(self, path: Path, sets: int, threads: int) -> None:
        lines = read_lines(path) if path.exists() else [self.plan()]
        if lines[0] != self.plan():
            raise SystemExit(f"{path} was recorded with other rows, prompts or settings. Move it away to start again.")
        rows = [self.splits[split][row] for split, row in self.items]
        programs = {index: self.program(index) for index in range(len(lines) - 1, sets + 1)}
        pool = ThreadPoolExecutor(threads)
        try:
            # Every set is queued at once, so that the batch stays full from one to the next.
            queued = {index: [pool.submit(self.check, each, row) for row in rows] for index, each in programs.items()}
            for index, checks in queued.items():
                outcomes = [check.result() for check in checks]
                columns = {name: [outcome[name] for outcome in outcomes] for name in outcomes[0]}
                lines.append({"demos": self.demos(index), "weights": self.lm.fingerprint, **columns})
                write_text(path, "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines))
                score = f"{sum(columns['right'])} of {len(rows)} right"
                print(f"{self.task.name}, set {index} of {sets}: {score}, {time.process_time():.0f} CPU s", flush=True)
        finally:
            pool.shutdown(cancel_futures=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+", choices=DESIGNS)
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--sets", type=int, help="stop at so many sets with demos")
    parser.add_argument("--threads", type=int, default=96, help="requests in flight")
    arguments = parser.parse_args()
    logging.getLogger("dspy.clients.lm").setLevel(logging.ERROR)  # A reply that reaches the limit is an outcome.
    for name in arguments.tasks:
        sets = arguments.sets or DESIGNS[name].sets
        Recording(name, DESIGNS[name], arguments.data_dir).extend(FOLDER / f"{name}.jsonl", sets, arguments.threads)


if __name__ == "__main__":
    main()
