"""Does tuning on FEEDER's pool beat tuning on all rows, or on as many random ones? Prints a Markdown table.

Each cell is saved when it ends, and the same command resumes. Times are this process's CPU seconds, so run it with
OMP_NUM_THREADS=1, where they equal the time on an idle machine.
"""

import argparse
import random
import shutil
import time
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

import dspy
from figures import in_percent

from shotsmith import ExemplarSet, Feeder, LocalLM, PlainAdapter, Pool, compare
from shotsmith.benchmarks.tasks import get_task
from shotsmith.models.encoder import DEFAULT_ENCODER
from shotsmith.models.finetune import train
from shotsmith.models.tuning import Tuning
from shotsmith.oracles.intervals import student_interval
from shotsmith.programs.demos import stored
from shotsmith.programs.retrieval import Retrieval
from shotsmith.storage import read_json, write_document
from shotsmith.tuning.bilevel import training_pairs

ARMS = ("untuned", "all rows", "mined pool", "random pool", "two iterations")
Cell = dict[str, Any]


class Trial:
    """One task and seed. Its arms share the training rows, the test rows, and the demos retrieved for each query."""

    def __init__(self, name: str, seed: int, options: argparse.Namespace) -> None:
        self.task, self.seed, self.options = get_task(name), seed, options
        splits = self.task.load(options.data_dir)
        self.rows = random.Random(seed).sample(splits.train, min(options.rows, len(splits.train)))
        self.test = random.Random(0).sample(splits.test, min(options.test_size, len(splits.test)))
        self.folder, self.cache = options.out / f"{name}-{seed}", options.out / "cache"
        self.program, self.base = self.task.program(), LocalLM(options.model)

    def run(self, arm: str, done: dict[str, Cell]) -> Cell:
        # The loop's first iteration is the "mined pool" arm. Its second takes the next seed, as `finetune` does.
        second = arm == "two iterations"
        lm, seed = (LocalLM(self.folder / "mined pool"), self.seed + 1) if second else (self.base, self.seed)
        earlier = done["mined pool"] if second else {"mining": 0.0, "tuning": 0.0}
        rows, mining, tuning = self.rows, 0.0, 0.0
        if arm in ("mined pool", "two iterations"):
            rows, mining = self._mine(arm, lm, seed)
        elif arm == "random pool":
            rows = random.Random(f"pool {seed}").sample(self.rows, done["mined pool"]["rows"])
        if arm == "untuned":
            rows = []
        else:
            started = time.process_time()
            train(lm, training_pairs(self.program, rows, lm), self.folder / arm, Tuning(), seed=seed, progress=False)
            lm, tuning = LocalLM(self.folder / arm), time.process_time() - started
        cost = {"mining": earlier["mining"] + mining, "tuning": earlier["tuning"] + tuning}
        return {"rows": len(rows), **cost, **self._score(lm)}

    def _mine(self, arm: str, lm: LocalLM, seed: int) -> tuple[Pool, float]:
        """From an empty cache, so that the time is the whole of it."""
        path, cache = self.folder / f"{arm}.json", self.folder / "mining-cache"
        if not path.exists():
            shutil.rmtree(cache, ignore_errors=True)
            started = time.process_time()
            feeder = Feeder(self.task.metric, lm=lm, seed=seed, cache_dir=cache, progress=False)
            pool = feeder.mine(self.program, self.rows)
            pool.origin["seconds"] = time.process_time() - started
            pool.save(path)
        pool = Pool.load(path)
        return pool, pool.origin["seconds"]

    def _score(self, lm: LocalLM) -> Cell:
        ((name, predictor),) = self.program.named_predictors()
        retrieval = Retrieval(
            method="similar",
            k=self.options.k,
            inputs=list(predictor.signature.input_fields),
            embedder=DEFAULT_ENCODER,
            pool=[stored(row) for row in self.rows],
        )
        exemplars = ExemplarSet(demos={name: []}, retrieval={name: retrieval})
        programs = {"no demos": self.program, "retrieved": exemplars.apply(self.program, cache_dir=self.cache)}
        scores = compare(programs, self.test, self.task.metric, lm=lm, cache_dir=self.cache, progress=False)
        return {name: scores[name].score for name in programs}


def table(results: dict[str, dict[str, dict[str, Cell]]]) -> str:
    lines = [
        "| task | tuned on | seeds | rows | no demos, % | against the mined pool | retrieved demos, % "
        "| against the mined pool | mining, s | tuning, s | total, s |",
        "|---|---|" + "---:|" * 9,
    ]
    for task, seeds in results.items():
        trials = [trial for trial in seeds.values() if len(trial) == len(ARMS)]
        for arm in ARMS if trials else ():
            rows, mining, tuning = (fmean(trial[arm][key] for trial in trials) for key in ("rows", "mining", "tuning"))
            scores = []
            for key in ("no demos", "retrieved"):
                leads = [trial[arm][key] - trial["mined pool"][key] for trial in trials]
                scores.append(in_percent(student_interval([trial[arm][key] for trial in trials])))
                scores.append("" if arm == "mined pool" else in_percent(student_interval(leads), "+"))
            times = [f"{seconds:.0f}" for seconds in (mining, tuning, mining + tuning)]
            lines.append(f"| {' | '.join([task, arm, str(len(trials)), f'{rows:.0f}', *scores, *times])} |")
    note = "Means with 95% Student intervals over seeds; differences are paired by seed. Times are CPU seconds."
    return "\n".join([*lines, "", note])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--tasks", type=lambda text: text.split(","), default="trec,subj")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--test-size", type=int, default=200)
    parser.add_argument("--k", type=int, default=5, help="demos retrieved for each query, from all the training rows")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()

    path = options.out / "study.json"
    settings = {name: getattr(options, name) for name in ("model", "rows", "test_size", "k")} | asdict(Tuning())
    saved = read_json(path) if path.exists() else {"settings": settings, "results": {}}
    if saved["settings"] != settings:
        parser.error(f"{path} was made with {saved['settings']}. Choose another --out.")
    results = saved["results"]
    dspy.configure(adapter=PlainAdapter())
    for seed in range(options.seeds):
        for name in options.tasks:
            done, trial = results.setdefault(name, {}).setdefault(str(seed), {}), Trial(name, seed, options)
            for arm in ARMS:
                if arm not in done:
                    done[arm] = trial.run(arm, done)
                    write_document(path, "finetune_study", 1, {"settings": settings, "results": results})
                    print(f"{name}, seed {seed}, {arm}: {done[arm]}", flush=True)
            shutil.rmtree(trial.folder, ignore_errors=True)
    print(f"\n{table(results)}")


if __name__ == "__main__":
    main()
