"""FEEDER's bi-level loop: mine a pool with the frozen model, tune the model on it, and repeat."""

import dataclasses
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import dspy

from shotsmith.data.rows import distinct, read_rows
from shotsmith.data.wording import listed
from shotsmith.errors import InputError, require_extra, require_whole
from shotsmith.models.local import LocalLM
from shotsmith.models.tuning import TrainingPair, Tuning
from shotsmith.optimizers.feeder.optimizer import Feeder
from shotsmith.optimizers.feeder.pool import Pool, row_id
from shotsmith.optimizers.report import Report
from shotsmith.oracles.compare import Comparison, estimate_comparison, run_comparison
from shotsmith.oracles.estimate import Estimate
from shotsmith.oracles.evaluator import Access
from shotsmith.oracles.requests.budget import Budget
from shotsmith.oracles.requests.cache import digest
from shotsmith.programs.adapter_wrapper import current_adapter
from shotsmith.programs.chat_export import calls_of, conversation
from shotsmith.programs.plain_adapter import PlainAdapter
from shotsmith.programs.structure import with_lm
from shotsmith.storage import PathLike
from shotsmith.tuning.model_folder import ModelFolder
from shotsmith.tuning.tuned import MiningStep, Tuned, TuningStep, read_step


def finetune(
    program: dspy.Module,
    trainset: Any,
    metric: Callable[..., Any],
    *,
    lm: LocalLM,
    out: PathLike,
    iterations: int = 1,
    lora: bool = Tuning.lora,
    epochs: float = Tuning.epochs,
    learning_rate: float | None = None,
    batch_size: int = Tuning.batch_size,
    mining: Mapping[str, Any] | None = None,
    testset: Any = None,
    overwrite: bool = False,
    budget: Budget | None = None,
    cache_dir: PathLike | None = None,
    num_threads: int = 32,
    seed: int = 0,
    progress: bool = True,
) -> Tuned:
    """Mine a pool with FEEDER and tune `lm` on it, under the configured adapter. `lm` and `program` stay as they are.

    Args:
        out: The folder for the model. A job that was stopped resumes there, if it is called in the same way.
        iterations: Each one after the first mines all the rows again with the tuned model, and tunes that further.
        lora: Train low-rank adapters and merge them in, or with False train every weight.
        learning_rate: The peak. By default 1e-3 with LoRA and 1e-4 without.
        mining: `Feeder`'s own settings, such as `{"depth": 2}`.
        testset: Rows on which to compare the model before and after. They are not trained on.
        overwrite: Allow an `out` that holds files. Only a model in it is replaced.
        budget: Caps on the calls of mining and the test; training makes none. At a cap, the model is tuned on the
            pool as it stands, and the job stays open to be resumed.
    """
    tuning = Tuning(lora, epochs, learning_rate, batch_size)
    access = Access(lm, budget, cache_dir, num_threads, progress=progress)
    job = TuningJob(program, trainset, metric, access, out, iterations, tuning, mining or {}, testset, overwrite, seed)
    return job.run()


def training_pairs(program: dspy.Module, rows: Iterable[Any], lm: LocalLM) -> list[TrainingPair]:
    """What `lm` reads for each row under the configured adapter, with no demos, and what it should reply."""
    adapter = current_adapter()
    if isinstance(adapter, PlainAdapter):
        return [TrainingPair.of_text(lm, *adapter.training_pair(*call)) for call in calls_of(program, rows)]
    return [TrainingPair.of_chat(lm, conversation(*call)) for call in calls_of(program, rows)]


@dataclass
class TuningJob:
    """One call of `finetune`. Making it checks everything that can be checked, and writes nothing."""

    program: dspy.Module
    trainset: Any
    metric: Callable[..., Any]
    access: Access
    out: PathLike
    iterations: int
    tuning: Tuning
    mining: Mapping[str, Any]
    testset: Any
    overwrite: bool
    seed: int

    def __post_init__(self) -> None:
        if not isinstance(lm := self.access.lm, LocalLM):
            raise InputError(
                "Only a local model can be tuned: give LocalLM(...), or --model local/<Hugging Face id or folder>. "
                "To tune another elsewhere, `shotsmith mine` writes the pool in the common chat format."
            )
        require_whole(1, iterations=self.iterations)
        require_extra("Fine-tuning", "finetune", "accelerate", "peft")
        self._feeder(lm, 1).access.models_of(self.program)
        self._notes: list[str] = []
        rows = distinct(read_rows(self.trainset, "trainset", self.program, self._notes), self.program, self._notes)
        test_rows = [] if self.testset is None else read_rows(self.testset, "testset", self.program, [])
        tested = {row.key for row in test_rows}
        self._leave_out([row.name for row in rows if row.key in tested], "being in the testset")
        rows = [row for row in rows if row.key not in tested]

        self._in_place = Path(lm.source).resolve() == Path(self.out).expanduser().resolve()
        self._folder = ModelFolder(self.out, self._name(lm, [row.example for row in rows]), overwrite=self.overwrite)
        self._lm = lm
        # A job that was stopped while it replaced its own model has the original only as a copy.
        self._base = base = self._model(0) if self._folder.steps is not None else lm
        fits = {
            row.name: all(
                each.length <= base.context_length for each in training_pairs(self.program, [row.example], base)
            )
            for row in rows
        }
        self._leave_out([name for name in fits if not fits[name]], "being longer than the model's context")
        self._rows = [row.example for row in rows if fits[row.name]]
        if not self._rows:
            raise InputError(f"No row is left to train on. {' '.join(self._notes)} Give other rows.")

    def estimate(self) -> Estimate:
        """The calls of mining and the test, with an empty cache. It sends nothing."""
        cost = self._feeder(self._base, 1).estimate_mining(self.program, self._rows)
        cost = cost.times(self.iterations, self.iterations)
        if self.testset is not None:
            access = dataclasses.replace(self.access, lm=self._base)
            cost += estimate_comparison({"": self.program}, self.testset, self.metric, access).times(2, 2)
        return cost.within(self.access.budget)

    def run(self) -> Tuned:
        folder = self._folder
        with folder.claimed(keep_original=self._in_place):
            steps = [read_step(step) for step in folder.steps or ()]
            result = Tuned(self._loaded_from(folder.path), [], steps, resumed=len(steps), notes=self._notes)
            for iteration in range(1, self.iterations + 1):
                if len(steps) < 2 * iteration - 1:
                    self._mine(iteration, result)
                else:
                    result.pools.append(Pool.load(folder.pool_path(iteration)))
                if len(steps) < 2 * iteration:
                    self._tune(iteration, result)
                if result.cut_short:
                    break
            folder.publish(iteration, result.pools)
            if self.testset is not None and not result.cut_short:
                result.test = self._test(result.lm)
                result.cut_short = result.test.cut_short
            folder.close(result.to_dict(), finished=not result.cut_short)
        return result

    def _mine(self, iteration: int, result: Tuned) -> None:
        feeder = self._feeder(self._model(iteration - 1), iteration)
        pool = feeder.mine(self.program, self._rows)
        report = cast(Report, pool.report)
        if report.cut_short and not report.checks and iteration == 1:
            raise InputError("The cap is too small to check one row, so no model was tuned. Raise it.")
        pool.save(self._folder.pool_path(iteration))
        result.pools.append(pool)
        result.cut_short = report.cut_short
        result.notes += [note for note in report.notes if note not in result.notes]
        cost = (report.calls, report.cached, report.tokens, report.seconds)
        self._add_step(result, MiningStep(iteration, len(self._rows), len(pool), *cost))

    def _tune(self, iteration: int, result: Tuned) -> None:
        from shotsmith.models.finetune import train

        started, lm, pool = time.monotonic(), self._model(iteration - 1), result.pools[-1]
        self._folder.discard_model(iteration)
        losses = train(
            lm,
            training_pairs(self.program, pool, lm),
            self._folder.model_path(iteration),
            self.tuning,
            seed=self._seed(iteration),
            progress=self.access.progress,
        )
        tenth = max(1, len(losses) // 10)
        first, last = fmean(losses[:tenth]), fmean(losses[-tenth:])
        self._add_step(result, TuningStep(iteration, len(pool), len(losses), first, last, time.monotonic() - started))
        if iteration > 1 and not result.cut_short:
            self._folder.discard_model(iteration - 1)

    def _add_step(self, result: Tuned, step: MiningStep | TuningStep) -> None:
        result.steps.append(step)
        if not result.cut_short:  # what a cap cut is done again on resuming, the mining from the cache
            self._folder.record([dataclasses.asdict(each) for each in result.steps])

    def _test(self, tuned: LocalLM) -> Comparison:
        programs = {"before": with_lm(self.program, self._model(0)), "after": with_lm(self.program, tuned)}
        return run_comparison(programs, self.testset, self.metric, dataclasses.replace(self.access, lm=None))

    def _model(self, iteration: int) -> LocalLM:
        """The model as an iteration leaves it. Tuned in place, the original is read from its copy."""
        return self._loaded_from(self._folder.model_path(iteration)) if iteration or self._in_place else self._lm

    def _loaded_from(self, folder: Path) -> LocalLM:
        return LocalLM(folder, **self._lm.settings)

    def _feeder(self, lm: LocalLM, iteration: int) -> Feeder:
        shared = self.access.as_keywords() | {"lm": lm, "seed": self._seed(iteration)}
        return Feeder(self.metric, **{**self.mining, **shared})

    def _seed(self, iteration: int) -> int:
        return self.seed + iteration - 1

    def _name(self, lm: LocalLM, rows: list[dspy.Example]) -> str:
        """Everything that decides the model, but for the caps, which may be raised to resume."""
        return digest(
            "in place" if self._in_place else lm.fingerprint,
            lm.kwargs,
            type(current_adapter()).__name__,
            [conversation(*call) for call in calls_of(self.program, rows[:1])],
            getattr(self.metric, "__qualname__", type(self.metric).__qualname__),
            [row_id(row) for row in rows],
            [self.iterations, self.seed, dataclasses.asdict(self.tuning), dict(self.mining)],
        )

    def _leave_out(self, names: list[str], reason: str) -> None:
        if names:
            self._notes.append(f"Left out for {reason}: {listed(names)}.")
