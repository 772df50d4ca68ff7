"""Runs methods side by side under one budget, saving after each so that a run cut short can resume."""

import contextlib
import dataclasses
import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, cast

import dspy

from shotsmith.benchmarks.method import Setup, with_longer_instructions
from shotsmith.benchmarks.methods import METHODS, PlannedMethod
from shotsmith.benchmarks.page import page_file, write_page
from shotsmith.benchmarks.peers.running import silenced
from shotsmith.benchmarks.results import BenchmarkSettings, Results, SeedResult
from shotsmith.benchmarks.splits import Splits
from shotsmith.benchmarks.tasks import Task
from shotsmith.errors import InputError
from shotsmith.optimizers.auto.optimizer import Auto
from shotsmith.optimizers.auto.prompts import MANY
from shotsmith.optimizers.auto.proposer import MOST_TOKENS
from shotsmith.oracles.compare import estimate_comparison, run_comparison
from shotsmith.oracles.estimate import Estimate
from shotsmith.oracles.evaluator import Access
from shotsmith.oracles.refusals import require_a_cap
from shotsmith.oracles.requests.budget import Budget
from shotsmith.oracles.requests.pricing import Prices
from shotsmith.oracles.spending import Spending
from shotsmith.programs.exemplars import ExemplarSet
from shotsmith.programs.retrieval import Method as RetrievalMethod
from shotsmith.programs.self_consistency import SelfConsistency
from shotsmith.storage import recover, replacing

RESULTS_FILE = "results.json"


@dataclass
class Benchmark:
    """Each seed draws its own training rows, which all methods share. The test rows are the same throughout."""

    task: Task
    splits: Splits
    settings: BenchmarkSettings
    entries: Sequence[PlannedMethod]
    seeds: int
    access: Access
    """Its model answers the test rows."""
    out: Path
    select_lm: dspy.BaseLM | None = None
    manual: Sequence[dict[str, Any]] = ()
    exact_k: bool = False
    """Whether the settings' k also binds the methods that would choose their own."""
    proposer: dspy.BaseLM | Literal[False] | None = None

    def __post_init__(self) -> None:
        if self.select_lm and (tied := [str(entry) for entry in self.entries if METHODS[entry.method].tied_to_model]):
            raise InputError(
                f"{tied[0]} fits weights to one model's replies, and they would misread another's. "
                "Leave out --select-model, or use auto-static or race with it."
            )
        self.test = _sample(self.splits.test, self.settings.test_size, seed=0)
        self.results = earlier_results(self.out) or Results(settings=self.settings, credit=self.task.credit)
        self._refuse_other_settings()

    def estimate(self) -> Estimate:
        """The cost of the runs that are still missing, with an empty cache and no cap. It refuses what they would."""
        uncapped = dataclasses.replace(self.access, budget=Budget(prices=self.access.budgets.prices))
        total, mined = Estimate(), False
        for entry, seeds in Counter(entry for entry, _ in self._missing()).items():
            method, setup = METHODS[entry.method], self._setup(entry, 0, uncapped)
            selection = method.estimate(setup).times(0 if mined and method.mines else seeds, seeds)
            mined |= method.mines
            most = MANY * Auto.usual_k if self._chooses_k(entry.method) else setup.k
            programs = [method.select(setup).program] if method.fixed else setup.sample_programs(setup.k, most)
            programs += [method.dearest(setup)] if method.dearest else []
            programs += [with_longer_instructions(programs[-1], MOST_TOKENS)] if method.rewrites else []
            tests = [
                estimate_comparison({"": self._voting(p)}, self.test, self.task.metric, uncapped) for p in programs
            ]
            repeats = method.calls_to_answer(setup.k) * (1 if method.fixed else seeds)
            total += selection + dataclasses.replace(tests[0], upper=tests[-1].upper).times(repeats, repeats)
        return total

    def run(self, on_run: Callable[[SeedResult], None] = lambda run: None) -> Results:
        estimate = self.estimate()  # so that a later method's bad setting costs nothing
        if not self.access.is_capped:
            require_a_cap(estimate)
        budget = self.access.budget_in_force()
        if budget.usd is not None:  # before the selecting model is paid
            Prices(self.access.lm, budget.prices).require()
        access = dataclasses.replace(self.access, budget=budget)
        counted = budget.spent

        def save() -> None:
            nonlocal counted
            results, spent = self.results, budget.spent - counted
            counted = budget.spent
            results.calls_sent += spent.calls
            results.usd = None if results.usd is None else results.usd + spent.usd
            results.missing = [f"{entry} (seed {seed})" for entry, seed in self._missing()]
            results.complete = not results.missing
            with replacing(self.out) as draft:
                results.save(draft / RESULTS_FILE)
                write_page(results, draft / page_file(self.out))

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

    def _run(self, entry: PlannedMethod, seed: int, access: Access) -> SeedResult | None:
        program, selection, chosen = METHODS[entry.method].select(self._setup(entry, seed, access))
        self._note_price(selection)
        if program is None:
            return None
        with silenced() if entry.method == "knn-fewshot" else contextlib.nullcontext():  # it prints for every row
            test = run_comparison({str(entry): self._voting(program)}, self.test, self.task.metric, access)
        self._note_price(test)
        if test.cut_short:
            return None
        scores = test[str(entry)].scores
        if not 0 <= min(scores) <= max(scores) <= 1:
            raise InputError(
                f"A benchmark needs scores from 0 to 1, and the metric gave {min(scores):g} to {max(scores):g}. "
                "Rescale it. The replies so far are in the cache, and will not be paid for again."
            )
        exemplars = ExemplarSet.from_program(program)
        return SeedResult(
            method=entry.method,
            planned_calls=entry.calls,
            seed=seed,
            calls=selection.needed,
            usd=None if selection.usd is None or test.usd is None else selection.usd + test.usd,
            seconds=round(selection.seconds + test.seconds, 1),
            unanswerable=sum(test.unanswerable.values()),
            pool_size=next((len(spec.pool) for spec in exemplars.retrieval.values()), None),
            chosen=chosen,
            chose_k=self._chooses_k(entry.method),
            test_calls=test.needed,
            proposer=self._proposer_of(entry.method),
            instructions="\n\n".join(each.signature.instructions for each in program.predictors()),
            demos=_demos(program),
            scores=scores,
        )

    def _chooses_k(self, method: str) -> bool:
        return METHODS[method].chooses_k and not self.exact_k

    def _proposer_of(self, method: str) -> str | None:
        if self.proposer is None or not METHODS[method].rewrites:
            return None
        return self.proposer.model if self.proposer else "none"

    def _note_price(self, spending: Spending) -> None:
        if spending.usd is None:
            self.results.usd = None

    def _setup(self, entry: PlannedMethod, seed: int, access: Access) -> Setup:
        settings = self.settings
        selects = self.select_lm and not METHODS[entry.method].fixed
        return Setup(
            self.task,
            _sample(self.splits.train, settings.train_size, seed),
            dataclasses.replace(access, lm=self.select_lm) if selects else access,
            settings.k,
            seed,
            entry.calls or 0,
            cast(RetrievalMethod | None, settings.retriever),
            settings.max_demo_tokens,
            self.manual,
            settings.rounds or 1,
            self.exact_k,
            self.proposer,
        )

    def _voting(self, program: dspy.Module) -> dspy.Module:
        return SelfConsistency(program, n=self.settings.votes) if self.settings.votes > 1 else program

    def _missing(self) -> list[tuple[PlannedMethod, int]]:
        """Seed by seed, so that a run cut short has every method's first seeds."""
        done = {(run.name, run.seed) for run in self.results.runs}
        return [(e, seed) for seed in range(self.seeds) for e in self.entries if (str(e), seed) not in done]

    def _refuse_other_settings(self) -> None:
        before, now = self.results.settings.model_dump(), self.settings.model_dump()
        changed = ["the rows, program or metric differ"] * (before.pop("fingerprint") != now.pop("fingerprint"))
        changed += [f"{name} was {before[name]}" for name in now if before[name] != now[name]]
        asked = {entry.method for entry in self.entries}
        if any(run.chose_k != self._chooses_k(run.method) for run in self.results.runs if run.method in asked):
            changed.append("Auto chose its own k" if self.exact_k else "Auto was held to --k")
        others = {
            run.proposer
            for run in self.results.runs
            if run.method in asked and run.proposer != self._proposer_of(run.method)
        }
        changed += [f"the proposer was {name or 'not named'}" for name in others]
        manual = PlannedMethod("manual", None)
        if manual in self.entries and (runs := self.results.by_name().get("manual")):
            program = METHODS["manual"].select(self._setup(manual, 0, self.access)).program
            changed += ["the manual demos differ"] * (runs[0].demos != _demos(program))
        if changed:
            raise InputError(
                f"{self.out / RESULTS_FILE} holds a benchmark with other settings ({', '.join(changed)}). "
                "Use another --out."
            )


def earlier_results(out: Path) -> Results | None:
    recover(out)
    return Results.load(out / RESULTS_FILE) if (out / RESULTS_FILE).is_file() else None


def _demos(program: dspy.Module) -> list[dict[str, Any]]:
    """What the prompts show of each demo, predictor by predictor."""
    shown = ((demo, each.signature.fields) for each in program.predictors() for demo in each.demos)
    return [{name: demo[name] for name in fields if name in demo} for demo, fields in shown]


def _sample(rows: list[dspy.Example], size: int, seed: int) -> list[dspy.Example]:
    """A smaller sample is the start of a larger one, so that their replies are shared."""
    return random.Random(seed).sample(rows, len(rows))[:size]
