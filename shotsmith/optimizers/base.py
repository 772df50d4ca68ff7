"""What every optimizer shares: its settings, and the steps from the user's rows to an estimate or a program."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import dspy
import numpy as np

from shotsmith._dspy import Teleprompter
from shotsmith.models.encoder import DEFAULT_ENCODER, Embedder
from shotsmith.optimizers import uncertainty
from shotsmith.optimizers.confirmation import MOST_SHARE, REUSED_ROWS, checks_with_confirmation, most_checks
from shotsmith.optimizers.exemplar_pool import Arena, checks_within
from shotsmith.optimizers.forecast import Plan, cost_of_checks, refuse_if_uncapped
from shotsmith.optimizers.problem import Job
from shotsmith.optimizers.report import Report, attach
from shotsmith.optimizers.run import KEPT_SETS, Run
from shotsmith.optimizers.settings import Settings
from shotsmith.oracles.estimate import Estimate, rehearsals
from shotsmith.oracles.evaluator import Access, Evaluator
from shotsmith.oracles.requests.budget import Budget, Cost
from shotsmith.programs.retrieval import Method
from shotsmith.storage import PathLike

MOST_CHECKS = 20_000  # past this, 1,000 validation rows have no more to tell


class Optimizer(Teleprompter):
    """The base of `Race`, `Explora` and `Feeder`. A subclass gives `_plan` and `_start`.

    Args:
        metric: `metric(example, prediction)`, sync or async, giving a bool, a number or `Prediction(score=...)`.
        k: How many demos each predictor gets.
        lm: The model for every predictor. By default, whichever each would use.
        budget: Caps on the run. With none, a job that needs more than 10,000 calls is refused.
        cache_dir: Where replies are kept. By default $SHOTSMITH_CACHE_DIR, else ~/.cache/shotsmith.
        num_threads: The most requests in flight. It never changes the result.
        seed: Decides the split and the search.
        max_demo_tokens: A bound on all the demos of one prompt together, by a count that runs a little high.
        embedder: A sentence-transformers name, or a function from a list of texts to vectors.
        predictors: The names of the predictors that get demos. By default all.
        metric_threshold: The score that counts as a pass, where one is needed. By default 0.5.
        retriever: Pick demos for each query from the sets or the pool that the optimizer kept.
        patience: Seconds of failures alone after which a run gives up.
        progress: Whether to show a progress bar.
    """

    default_k: int = 5
    validation_size: int = 20
    """The most rows that candidates are checked on."""
    checks: int | None = None
    """The checks that the whole run plans for, where the user set them."""
    default_checks: float = math.inf
    """The same with no budget. A search that has such a figure plans for what a budget affords instead."""
    confirms = True

    def __init__(
        self,
        metric: Callable[..., Any],
        *,
        k: int | None = 5,
        lm: dspy.BaseLM | None = None,
        budget: Budget | None = None,
        cache_dir: PathLike | None = None,
        num_threads: int = 32,
        seed: int = 0,
        max_demo_tokens: int | None = None,
        embedder: Embedder | None = None,
        predictors: Sequence[str] | None = None,
        metric_threshold: float | None = None,
        retriever: Method | None = None,
        patience: float = 60.0,
        progress: bool = True,
    ) -> None:
        super().__init__()
        self.metric = metric
        self.access = Access(lm, budget, cache_dir, num_threads, patience, progress)
        self.settings = Settings(
            metric,
            self.access,
            k=k,
            seed=seed,
            max_demo_tokens=max_demo_tokens,
            embedder=DEFAULT_ENCODER if embedder is None else embedder,
            predictors=predictors,
            metric_threshold=0.5 if metric_threshold is None else metric_threshold,
            retriever=retriever,
        )
        self.report: Report | None = None

    @property
    def k(self) -> int:
        """How many demos a set has, or usually has where the size is searched."""
        return int(self.settings.k or self.default_k)

    def compile(
        self, student: dspy.Module, trainset: Any = None, *, valset: Any = None, teacher: dspy.Module | None = None
    ) -> dspy.Module:
        """A copy of `student` with the best demos found, and a `report`."""
        job = self._job(student, trainset, valset, teacher)
        with self._open(job, self._whole_plan(job)) as evaluator:
            run = self._start(Arena(job, evaluator))
            affordable = self._affordable(job, evaluator.room)
            run.follows_budget = self._follows_budget and affordable < math.inf
            run.limit, run.reserve = MOST_CHECKS if run.follows_budget else self._limit(job), self._reserve(job)
            whole = min(affordable, max(self._limit(job), 1), self._search_plan(job).expected + run.reserve)
            run.share = min(MOST_SHARE, max(0, run.reserve - 0.5) / max(1, whole))
            run.execute()
        report = self.report = self._new_report(job)
        run.conclude(report)
        return attach(report, run.program(self._origin(report, evaluator)))

    @rehearsals()
    def estimate(
        self, student: dspy.Module, trainset: Any = None, *, valset: Any = None, teacher: dspy.Module | None = None
    ) -> Estimate:
        """What `compile` would cost with an empty cache. It sends nothing, and runs the program on made-up replies."""
        job = self._job(student, trainset, valset, teacher)
        return self._cost(job, self._whole_plan(job)).within(self.access.budget)

    def _start(self, arena: Arena) -> Run:
        """This optimizer's run. It makes no check yet."""
        raise NotImplementedError

    def _plan(self, job: Job) -> Plan:
        """The checks that the search takes."""
        raise NotImplementedError

    @property
    def _follows_budget(self) -> bool:
        return self.default_checks < math.inf and not self.checks and self.access.is_capped

    def _affordable(self, job: Job, limits: dict[str, float]) -> float:
        each = self._cost(job, Plan(1, 1)).expected
        return checks_within(limits, Cost(), {name: getattr(each, name) for name in Cost.__slots__})

    def _limit(self, job: Job) -> float:
        """The checks that the whole run plans for."""
        affordable = self._affordable(job, self.access.budget_in_force().left()) if self._follows_budget else math.inf
        return self.checks or (min(affordable, MOST_CHECKS) if affordable < math.inf else self.default_checks)

    def _reserve(self, job: Job) -> int:
        rows = len(job.set_aside) or min(REUSED_ROWS, len(job.items))
        wanted = most_checks(rows, self._baseline_count(job)) if self.confirms else 0
        return int(min(wanted, self._limit(job) * MOST_SHARE))

    def _baseline_count(self, job: Job) -> int:
        return 1 + job.has_demos + bool(self.settings.retriever)

    def _search_plan(self, job: Job) -> Plan:
        ranking = self._retrieval_checks(job)
        return Plan(*(checks + ranking for checks in self._plan(job)))

    def _whole_plan(self, job: Job) -> Plan:
        expected, most = (checks + self._reserve(job) for checks in self._search_plan(job))
        return Plan(int(min(expected, self._limit(job))), most)

    def _retrieval_checks(self, job: Job) -> int:
        """For ranking the pool."""
        return uncertainty.most_checks(self.settings.retriever, self._retrieval_rows(job))

    def _retrieval_rows(self, job: Job) -> int:
        return min(len(job.pool), KEPT_SETS * self._demo_counts(job)[1])

    def _demo_counts(self, job: Job) -> tuple[int, int]:
        """How many demos a check usually has, and the most."""
        return self.k, self.k

    def _job(self, student: dspy.Module, trainset: Any, valset: Any, teacher: dspy.Module | None) -> Job:
        job = Job.of(student, self.settings, teacher)
        train = job.read(trainset, "trainset")
        validation = None if valset is None else job.read(valset, "valset")
        notes = list(job.notes)
        self._split(job, train, validation, 0)
        if self.confirms:
            job.notes[:] = notes
            self._split(
                job, train, validation, min(self._limit(job), checks_with_confirmation(self._plan(job).expected))
            )
        uncertainty.require_labels(job)
        return job

    def _split(self, job: Job, train: list[Any], validation: list[Any] | None, checks: float) -> None:
        job.split(train, validation, k=self.k, most_items=self.validation_size, checks=checks)

    def _cost(self, job: Job, plan: Plan) -> Estimate:
        return cost_of_checks(job, *self._demo_counts(job)).times(*plan)

    def _open(self, job: Job, plan: Plan) -> AbstractContextManager[Evaluator]:
        refuse_if_uncapped(self.access, [job.student], plan.expected, lambda: self._cost(job, plan))
        return Evaluator.open(self.metric, self.access, type(self).__name__, plan.expected)

    def _new_report(self, job: Job) -> Report:
        models = dict.fromkeys(lm.model for lm in self.access.models_of(job.student))
        return Report(optimizer=type(self).__name__, model=", ".join(models), notes=job.notes)

    def _origin(self, report: Report, evaluator: Evaluator) -> dict[str, Any]:
        """What a saved result says of where it came from. Its cost is that of all its requests, cached or not."""
        cost = evaluator.asked
        settings = {
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in (vars(self.settings) | vars(self)).items()
            if name != "report" and isinstance(value, str | int | float | np.generic | None)
        }
        return {
            "optimizer": report.optimizer,
            "model": report.model,
            "settings": settings,
            "selection_score": report.score,
            "cost": {
                "calls": cost.calls,
                "tokens": cost.tokens,
                "usd": cost.usd if evaluator.knows_prices else None,
            },
        }
