"""What every optimizer shares: its settings, and the steps from the user's rows to an estimate or a program."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, ClassVar

import dspy
import numpy as np

from shotsmith._dspy import Teleprompter
from shotsmith.data.rows import Row, distinct, read_rows
from shotsmith.data.splits import disjoint, split
from shotsmith.errors import InputError, require_whole, require_whole_or_none
from shotsmith.models.encoder import DEFAULT_ENCODER, Embedder
from shotsmith.optimizers import confirmation, uncertainty
from shotsmith.optimizers.allowance import Allowance, checks_within
from shotsmith.optimizers.forecast import Workload, cost_of_checks
from shotsmith.optimizers.history import History
from shotsmith.optimizers.problem import Problem, chosen_predictors
from shotsmith.optimizers.report import Report, attach
from shotsmith.optimizers.scorer import Scorer
from shotsmith.optimizers.verdict import Verdict
from shotsmith.oracles.estimate import Estimate, dry_runs
from shotsmith.oracles.evaluator import Access, Evaluator
from shotsmith.oracles.metric import Metric
from shotsmith.oracles.refusals import check_metric_can_read, refuse_if_uncapped
from shotsmith.oracles.requests.budget import Budget, Cost
from shotsmith.oracles.tracking import Record, traced_only_with
from shotsmith.programs.as_tested import adapter_of
from shotsmith.programs.exemplars import ExemplarSet
from shotsmith.programs.plan import Plan
from shotsmith.programs.retrieval import METHODS, Method
from shotsmith.programs.structure import clone, unlisted_predictors, with_lm
from shotsmith.storage import PathLike, write_document

MOST_CHECKS = 20_000  # past this, 1,000 validation rows have no more to tell


@dataclass(eq=False, repr=False)
class Optimizer(Teleprompter):
    """The base of every optimizer. A subclass gives `workload` and `search`.

    Args:
        metric: `metric(example, prediction)`, sync or async, giving a bool, a number or `Prediction(score=...)`.
        k: How many demos each predictor gets.
        lm: The model for every predictor. By default, whichever each would use.
        budget: Caps on the run. With none, a job that needs more than 10,000 calls is refused.
        checks: How many checks to plan for, the confirmation included. The budget may still cut the run short.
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
        batch: Send through OpenAI's or Anthropic's batch API, at half the price, in a few wide rounds.
    """

    metric: Callable[..., Any]
    _: KW_ONLY
    k: int | None = 5
    lm: dspy.BaseLM | None = None
    budget: Budget | None = None
    checks: int | None = None
    cache_dir: PathLike | None = None
    num_threads: int = 32
    seed: int = 0
    max_demo_tokens: int | None = None
    embedder: Embedder | None = None
    predictors: Sequence[str] | None = None
    metric_threshold: float | None = None
    retriever: Method | None = None
    patience: float = 60.0
    progress: bool = True
    batch: bool = False

    default_checks: ClassVar[float] = math.inf
    """What a run plans for with no `checks` and no budget. A search that has such a figure follows a budget."""
    usual_k: ClassVar[int] = 5
    """The size of a set where `k` is None."""
    confirms: ClassVar[bool] = True
    most_waits = 5
    """For batches, in a compile of one predictor."""
    validation_size = 0
    """The most rows that the search checks its candidates on."""

    def __post_init__(self) -> None:
        self.report: Report | None = None
        self.metric_threshold = 0.5 if self.metric_threshold is None else self.metric_threshold
        self.access, Metric(self.metric)
        require_whole_or_none(1, k=self.k, checks=self.checks, max_demo_tokens=self.max_demo_tokens)
        require_whole(0, seed=self.seed)
        if not (isinstance(self.metric_threshold, numbers.Real) and math.isfinite(self.metric_threshold)):
            raise InputError(f"metric_threshold is {self.metric_threshold!r}. Give the least score that is a pass.")
        if self.retriever not in (None, *METHODS):
            raise InputError(f"retriever is {self.retriever!r}. Choose one of {', '.join(METHODS)}.")
        if not (isinstance(self.embedder, str | None) or callable(self.embedder)):
            raise InputError(
                f"embedder is {self.embedder!r}. Give a sentence-transformers name, or a function from a list of "
                "texts to their vectors."
            )

    def workload(self, problem: Problem) -> Workload:
        """The checks that the search expects to take."""
        raise NotImplementedError

    def search(self, problem: Problem, evaluate: Scorer, rng: np.random.Generator) -> Iterator[list[Plan]]:
        """Yield plans, best first, as the ranking changes. There must be one ranking, however soon the budget ends."""
        raise NotImplementedError

    @traced_only_with("log_traces_from_compile")
    def compile(
        self, student: dspy.Module, trainset: Any = None, *, valset: Any = None, teacher: dspy.Module | None = None
    ) -> dspy.Module:
        """A copy of `student` with the best plan found, and a `report`."""
        problem = self._read(student, trainset, valset, teacher)
        with Record.open(type(self).__name__, self._parameters(problem), wanted=self.confirms) as record:
            compiled, report = self._compile(problem)
            record.log(report.figures(), report.progress, functools.partial(_write_result, compiled, report))
        return attach(report, compiled)

    def _compile(self, problem: Problem) -> tuple[dspy.Module, Report]:
        workload, allowance = self._split(problem)
        with self._open(problem, workload) as evaluator:
            evaluate = Scorer(problem, evaluator, allowance)
            history = History(problem, evaluate)
            with evaluator.keeping_back(allowance.share):
                for latest in self.search(problem, evaluate, np.random.default_rng(self.seed)):
                    ranking = latest
                    history.note(ranking[0], evaluator.asked.calls)
            verdict = Verdict(problem, evaluate, ranking[0])
            if self.confirms:
                affordable = evaluate.affordable(ranking[0].votes_added_to(problem.student))
                verdict.confirm(allowance.for_confirmation(evaluate.checks, affordable))
                history.note(ranking[0], evaluator.asked.calls)
        report = self._report(problem, evaluator)
        plan = verdict.conclude(report) if self.confirms else ranking[0]
        report.describe(
            plan, evaluate.scores(plan, problem.train + problem.validation + problem.set_aside), problem.labels
        )
        report.plans, report.progress = history.plans(plan), history.progress()
        exemplars = ExemplarSet(
            **dict(plan),
            adapter=type(adapter_of(problem.student)).__name__,
            origin=self._origin(report, evaluator),
            runners_up=[other.demos for other in ranking if other.demos != plan.demos],
        )
        compiled = exemplars.apply_unchecked(problem.student, self.cache_dir)
        if problem.finish and plan is ranking[0]:
            problem.finish(compiled)
        return compiled, report

    @dry_runs()
    def estimate(
        self, student: dspy.Module, trainset: Any = None, *, valset: Any = None, teacher: dspy.Module | None = None
    ) -> Estimate:
        """What `compile` would cost with an empty cache. It sends nothing, and runs the program on made-up replies."""
        problem = self._read(student, trainset, valset, teacher)
        workload, _ = self._split(problem)
        return self._estimate(problem, workload) + Estimate(notes=self._notes(problem))

    @property
    def access(self) -> Access:
        return Access(self.lm, self.budget, self.cache_dir, self.num_threads, self.patience, self.progress, self.batch)

    @property
    def _fewest_demos(self) -> int:
        """The fewest training rows that will do."""
        return self.k or 1

    def _default_embedder(self, rows: list[Row]) -> str:
        return DEFAULT_ENCODER

    def _read(self, student: dspy.Module, trainset: Any, valset: Any, teacher: dspy.Module | None) -> Problem:
        """The problem, with its rows checked against the program and not yet split."""
        for program in (student, *([] if teacher is None else [teacher])):
            self.access.require_fitting_heads(program)
        student = clone(student)
        chosen = chosen_predictors(student, self.predictors)
        notes = unlisted_predictors(student) if self.predictors is None else []

        def rows_of(data: Any, title: str) -> list[Row]:
            rows = distinct(read_rows(data, title, student, notes), student, notes)
            check_metric_can_read(rows, student, self.metric, self.access)
            return rows

        train = rows_of(trainset, "trainset")
        given = None if valset is None else rows_of(valset, "valset")
        assert self.metric_threshold is not None
        problem = Problem(
            student=student,
            signatures={name: predictor.signature for name, predictor in chosen.items()},
            teacher=teacher,
            train=train,
            validation=given or [],
            k=int(self.k or self.usual_k),
            max_length=self.max_demo_tokens or math.inf,
            threshold=self.metric_threshold,
            retriever=self.retriever,
            embedder=self._default_embedder(train + (given or [])) if self.embedder is None else self.embedder,
            cache_dir=self.cache_dir,
            seed=self.seed,
            notes=notes,
        )
        if self.retriever in uncertainty.METHODS and not problem.labels:
            raise InputError(
                f"retriever={self.retriever!r} needs a closed set of labels, and these answers are free text. "
                "Use 'similar' or 'diverse'."
            )
        return problem

    def _split(self, problem: Problem) -> tuple[Workload, Allowance]:
        """Set the confirmation's rows and checks aside. Returns the whole run's workload, and how it is shared."""
        k = self._fewest_demos
        train, valset = disjoint(problem.train, problem.validation or None, k, problem.notes)
        size, problem.valset_given = self.validation_size or (None if self.confirms else 0), bool(valset)

        def divide(checks: float) -> Workload:
            spare = functools.partial(confirmation.rows_to_set_aside, k=k, checks=checks)
            rows = split(train, valset, k=k, size=size, spare=spare, seed=self.seed)
            problem.train, problem.validation, problem.set_aside = rows
            return self.workload(problem)

        search, affordable = divide(0), math.inf
        if self.access.is_capped and self.confirms:
            each = self._cost(problem, search._replace(expected=1)).for_planning
            affordable = checks_within(self.access.budgets.left(), Cost(), dataclasses.asdict(each))
        follows = not self.checks and max(self.default_checks, affordable) < math.inf
        limit = self.checks or (MOST_CHECKS if follows else self.default_checks)
        planned = min(limit, affordable) if follows else limit
        if self.batch:
            limit = planned  # no wait is spent on learning what a check costs
            if follows and affordable < search.expected and self.access.budgets.bounds_tokens:
                problem.notes.append(
                    "A batch is reserved at its worst case, so part of the cap goes unspent. "
                    "A low max_tokens would leave room for more checks."
                )
        rounds = self.most_waits - self.confirms if self.batch else math.inf
        if not self.confirms:
            return search, Allowance(limit, rounds=rounds)

        search = divide(min(planned, confirmation.checks_with_confirmation(search.expected)))
        rows = len(problem.set_aside) or min(confirmation.REUSED_ROWS, len(problem.validation))
        wanted = confirmation.most_checks(rows, len(problem.baselines) + bool(self.retriever))
        reserve = int(min(wanted, planned * confirmation.MOST_SHARE))
        problem.search_checks = planned - reserve
        whole = search._replace(expected=int(min(search.expected + reserve, planned)), most=search.most + reserve)
        # Half a check less, so that rounding cannot take a call from the search.
        share = min(confirmation.MOST_SHARE, max(0, reserve - 0.5) / max(1, min(whole.expected, affordable)))
        return whole, Allowance(limit, follows, reserve, share, rounds)

    def _cost(self, problem: Problem, workload: Workload) -> Estimate:
        return cost_of_checks(problem, workload, self.metric, self.access).times(workload.expected, workload.most)

    def _notes(self, problem: Problem) -> tuple[str, ...]:
        """What the user should know of this search before paying for it."""
        return ()

    def _estimate(self, problem: Problem, workload: Workload) -> Estimate:
        return self._cost(problem, workload).within(self.budget)

    def _open(self, problem: Problem, workload: Workload) -> AbstractContextManager[Evaluator]:
        refuse_if_uncapped(self.access, [problem.student], workload.expected, lambda: self._cost(problem, workload))
        return Evaluator.open(self.metric, self.access, type(self).__name__, workload.expected)

    def _report(self, problem: Problem, evaluator: Evaluator) -> Report:
        found: dict[str, Any] = {"notes": problem.notes, "details": problem.details, "stop_reason": problem.stop_reason}
        self.report = Report(optimizer=type(self).__name__, model=self._models(problem), **found)
        self.report.account_for(evaluator)
        return self.report

    def _origin(self, report: Report, evaluator: Evaluator) -> dict[str, Any]:
        """What a saved result says of where it came from. Its cost is that of all its requests, cached or not."""
        cost = evaluator.asked
        return {
            "optimizer": report.optimizer,
            "model": report.model,
            "settings": self._settings(),
            "selection_score": report.score,
            "cost": {"calls": cost.calls, "tokens": cost.tokens, "usd": cost.usd if evaluator.knows_prices else None},
        }

    def _models(self, problem: Problem) -> str:
        return ", ".join(dict.fromkeys(lm.model for lm in self.access.models_of(problem.student)))

    def _settings(self) -> dict[str, Any]:
        """Those that are plain values, and that can change the result."""
        own = {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}
        return {
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in own.items()
            if name not in vars(self.access) and isinstance(value, str | int | float | np.generic | None)
        }

    def _parameters(self, problem: Problem) -> dict[str, Any]:
        """For a tracking server. Of the model's settings, it gets only those that cannot hold a key."""
        lm = self.access.models_of(problem.student)[0]
        return {
            "optimizer": type(self).__name__,
            "model": self._models(problem),
            **{name: lm.kwargs.get(name) for name in ("temperature", "max_tokens", "reasoning_effort")},
            "adapter": type(adapter_of(problem.student)).__name__,
            "metric": getattr(self.metric, "__name__", type(self.metric).__name__),
            "trainset_rows": len(problem.train),
            "valset_rows": len(problem.validation),
            **{f"budget_{name}": cap for name, cap in self.access.budgets.left().items() if cap < math.inf},
            **self._settings(),
        }


def _write_result(compiled: dspy.Module, report: Report, folder: Path) -> None:
    ExemplarSet.from_program(compiled).save(folder / "exemplars.json")
    with_lm(compiled, None).save(folder / "best_model.json")  # MLflow's name for it. An LM's settings can hold a key
    write_document(folder / "report.json", "report", 1, {"search": report.to_dict()})
