"""Runs methods side by side under one budget, saving after each so that a run cut short can resume."""

import dataclasses
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dspy

from shotsmith.benchmarks.methods import METHODS, Entry, Setup
from shotsmith.benchmarks.page import write_page
from shotsmith.benchmarks.results import Results, Run, Settings
from shotsmith.benchmarks.splits import Splits
from shotsmith.benchmarks.tasks import Task
from shotsmith.errors import InputError
from shotsmith.optimizers.comparison import estimate_comparison, run_comparison
from shotsmith.optimizers.forecast import require_a_cap
from shotsmith.optimizers.report import Spending
from shotsmith.oracles.budget import Cost
from shotsmith.oracles.estimate import Estimate
from shotsmith.oracles.oracle import Access
from shotsmith.programs.exemplars import ExemplarSet
from shotsmith.programs.self_consistency import SelfConsistency

RESULTS_FILE, PAGE_FILE = "results.json", "report.html"


@dataclass
class Benchmark:
    """Each seed draws its own training rows, which all methods share. The test rows are the same throughout."""

    task: Task
    splits: Splits
    settings: Settings
    entries: Sequence[Entry]
    seeds: int
    access: Access
    """Its model answers the test rows."""
    out: Path
    select_lm: dspy.BaseLM | None = None
    manual: Sequence[dict[str, Any]] = ()

    def __post_init__(self) -> None:
        if any(entry.method == "manual" for entry in self.entries):
            if not self.manual:
                raise InputError("The method 'manual' needs its demos. Give them in a file, with --manual-demos.")
            METHODS["manual"].select(self._setup(Entry("manual", None), 0, self.access))
        self.test = _sample(self.splits.test, self.settings.test_size, seed=0)
        self.results = self._earlier_results() or Results(settings=self.settings, credit=self.task.credit)

    def estimate(self) -> Estimate:
        """The cost of the runs that are still missing, with an empty cache and no cap."""
        uncapped = dataclasses.replace(self.access, budget=self.access.budget and self.access.budget.uncapped())
        total = Estimate(Cost(), Cost())
        missing = self._missing()
        for entry in dict.fromkeys(entry for entry, _ in missing):
            setup = self._setup(entry, 0, uncapped)
            demos = [] if entry.method in ("zero-shot", "plan-and-solve") else setup.rows[: self.settings.k]
            tested = ExemplarSet(demos={"self": [dict(row) for row in demos]}).apply(self.task.program())
            test = estimate_comparison({"": self._voting(tested)}, self.test, self.task.metric, uncapped)
            seeds = sum(each == entry for each, _ in missing)
            total += (METHODS[entry.method].estimate(setup) + test).times(seeds, seeds)
        return total

    def run(self, on_run: Callable[[Run], None] = lambda run: None) -> Results:
        if not self.access.is_capped:
            require_a_cap(self.estimate())
        budget = self.access.budget_in_force()
        access = dataclasses.replace(self.access, budget=budget)
        counted = budget.spent

        def save() -> None:
            nonlocal counted
            results, spent = self.results, budget.spent + counted * -1
            counted = budget.spent
            results.calls_sent += spent.calls
            results.usd = None if results.usd is None else results.usd + spent.usd
            results.missing = [f"{entry} (seed {seed})" for entry, seed in self._missing()]
            results.complete = not results.missing
            results.save(self.out / RESULTS_FILE)
            write_page(results, self.out / PAGE_FILE)

        save()  # first, so that a folder that cannot be written costs nothing
        try:
            for entry, seed in self._missing():
                if not (run := self._run(entry, seed, access)):
                    break
                self.results.runs.append(run)
                save()
                on_run(run)
        finally:
            save()
        return self.results

    def _run(self, entry: Entry, seed: int, access: Access) -> Run | None:
        program, selection = METHODS[entry.method].select(self._setup(entry, seed, access))
        self._note_price(selection)
        if program is None:
            return None
        test = run_comparison({str(entry): self._voting(program)}, self.test, self.task.metric, access)
        self._note_price(test)
        if test.cut_short:
            return None
        exemplars = ExemplarSet.from_program(program)
        return Run(
            method=entry.method,
            planned_calls=entry.calls,
            seed=seed,
            calls=selection.needed,
            usd=None if selection.usd is None or test.usd is None else selection.usd + test.usd,
            seconds=round(selection.seconds + test.seconds, 1),
            unanswerable=sum(test.unanswerable.values()),
            pool_size=next((len(spec.pool) for spec in exemplars.retrieval.values()), None),
            instructions=program.predictors()[0].signature.instructions,
            demos=[{k: v for k, v in d.items() if k != "augmented"} for each in exemplars.demos.values() for d in each],
            scores=test[str(entry)].scores,
        )

    def _note_price(self, spending: Spending) -> None:
        if spending.usd is None:
            self.results.usd = None

    def _setup(self, entry: Entry, seed: int, access: Access) -> Setup:
        settings = self.settings
        return Setup(
            self.task,
            _sample(self.splits.train, settings.train_size, seed),
            dataclasses.replace(access, lm=self.select_lm or access.lm),
            settings.k,
            seed,
            entry.calls or 0,
            settings.retriever,
            settings.max_demo_tokens,
            self.manual,
        )

    def _voting(self, program: dspy.Module) -> dspy.Module:
        return SelfConsistency(program, n=self.settings.votes) if self.settings.votes > 1 else program

    def _missing(self) -> list[tuple[Entry, int]]:
        """Seed by seed, so that a run cut short has every method's first seeds."""
        done = {(run.name, run.seed) for run in self.results.runs}
        return [(e, seed) for seed in range(self.seeds) for e in self.entries if (str(e), seed) not in done]

    def _earlier_results(self) -> Results | None:
        path = self.out / RESULTS_FILE
        if not path.exists():
            return None
        earlier = Results.load(path)
        before, now = earlier.settings.model_dump(), self.settings.model_dump()
        if changed := [f"{name} was {before[name]}" for name in now if before[name] != now[name]]:
            raise InputError(f"{path} holds a benchmark with other settings ({', '.join(changed)}). Use another --out.")
        return earlier


def _sample(rows: list[dspy.Example], size: int, seed: int) -> list[dspy.Example]:
    """A smaller sample is the start of a larger one, so that their replies are shared."""
    return random.Random(seed).sample(rows, len(rows))[:size]
