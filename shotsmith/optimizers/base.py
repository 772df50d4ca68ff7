"""What every optimizer shares: settings, validation, the estimate, the baselines, the report and the result."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import dspy
import numpy as np
from dspy.teleprompt.teleprompt import Teleprompter

from shotsmith.errors import InputError
from shotsmith.models.encoder import DEFAULT_ENCODER, Embedder, encode_cached
from shotsmith.optimizers import uncertainty
from shotsmith.optimizers.arena import Arena
from shotsmith.optimizers.candidates import ATTEMPTS_PER_TRACE, Candidate, assemble
from shotsmith.optimizers.forecast import cost_of_checks, refuse_if_uncapped
from shotsmith.optimizers.job import Job
from shotsmith.optimizers.report import Report
from shotsmith.optimizers.search.checks import Demos
from shotsmith.optimizers.search.subsets import grow
from shotsmith.optimizers.verdict import judge
from shotsmith.oracles.budget import Budget
from shotsmith.oracles.checks import Check, Row
from shotsmith.oracles.estimate import Estimate
from shotsmith.oracles.metric import Metric
from shotsmith.oracles.oracle import Access, Oracle
from shotsmith.programs.adapter_wrapper import current_adapter
from shotsmith.programs.content import text_of
from shotsmith.programs.exemplars import ExemplarSet
from shotsmith.programs.retrieval import METHODS, Method, Retrieval
from shotsmith.storage import PathLike

BASELINE_ITEMS = 20
_RUNNERS_UP = 9


class Plan(NamedTuple):
    """How many checks a job takes."""

    expected: int
    most: int


class Optimizer(Teleprompter):
    """The base of `Race`, `Explora` and `Feeder`.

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
    redundancy: float = 0.3 / 0.7
    """For `retriever="diverse"`: maximal marginal relevance, weighed as in EXPLORA."""
    checks_baselines = True
    yields_to_baselines = True
    """Whether a baseline that scores higher than the best set is returned in its place."""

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
        Metric(metric)
        require_whole(
            1, k=self.default_k if k is None else k, max_demo_tokens=1 if max_demo_tokens is None else max_demo_tokens
        )
        require_whole(0, seed=seed)
        if retriever not in (None, *METHODS):
            raise InputError(f"retriever is {retriever!r}. Choose one of {', '.join(METHODS)}.")
        self.metric, self.k, self.seed, self.max_demo_tokens = metric, k, seed, max_demo_tokens
        self.predictors, self.metric_threshold, self.retriever = predictors, metric_threshold, retriever
        self.embedder = embedder or DEFAULT_ENCODER
        self.access = Access(lm, budget, cache_dir, num_threads, patience, progress)
        self.report: Report | None = None

    def compile(
        self, student: dspy.Module, trainset: Any = None, *, valset: Any = None, teacher: dspy.Module | None = None
    ) -> dspy.Module:
        """A copy of `student` with the best demos found, and a `report`."""
        job = self._prepare(student, trainset, valset, teacher)
        ranking: list[Demos] = []
        report = self._new_report(job)
        with self._open(job, self._whole_plan(job)) as oracle:
            arena = self._arena(job, oracle)
            for standing in self._search(arena, np.random.default_rng(self.seed)):
                ranking = standing
            if self.checks_baselines:
                self._check_baselines(arena, ranking[0])
            if self.retriever:
                self._try_retrieval(arena, ranking)
        ranking = ranking or self._unfinished(arena)
        best = arena.scores(ranking[0])
        baselines = {name: arena.scores(demos) for name, demos in arena.baselines.items()} | arena.other_baselines
        ahead = judge(report, best, baselines) if self.checks_baselines else None
        if ahead in arena.baselines and self.yields_to_baselines and not (self.retriever or oracle.exhausted):
            ranking = [arena.baselines[ahead], *ranking]
            report.verdict += f" The program keeps {ahead}, which scored higher."
        self._close_report(report, arena, ranking[0])
        return self._result(arena, ranking, report)

    def estimate(
        self, student: dspy.Module, trainset: Any = None, *, valset: Any = None, teacher: dspy.Module | None = None
    ) -> Estimate:
        """What `compile` would cost with an empty cache. It rehearses the program and the metric, and sends nothing."""
        job = self._prepare(student, trainset, valset, teacher)
        return self._cost(job, self._whole_plan(job)).within(self.access.budget)

    def _plan(self, job: Job) -> Plan:
        """The checks that `_search` takes."""
        raise NotImplementedError

    def _search(self, arena: Arena, rng: np.random.Generator) -> Iterator[list[Demos]]:
        """Stock the arena, then yield the sets, best first, whenever there is a ranking worth keeping."""
        raise NotImplementedError

    def _retrieval_pool(self, arena: Arena, ranking: list[Demos]) -> list[int]:
        return list(dict.fromkeys(index for demos in ranking for index in demos))

    def _validation_size(self, rows: int, valset_given: bool) -> int:
        return self.validation_size

    @property
    def _size(self) -> int:
        return self.k or self.default_k

    @property
    def _fewest_pool_rows(self) -> int:
        return self.k or 1

    def _prepare(self, student: dspy.Module, trainset: Any, valset: Any, teacher: dspy.Module | None) -> Job:
        self.access.models_of(student)
        job = Job.of(student, self.predictors, teacher)
        train = job.read(trainset, "trainset", self.metric, self.access)
        validation = None if valset is None else job.read(valset, "valset", self.metric, self.access)
        most_items = self._validation_size(len(train), valset is not None)
        job.split(train, validation, k=self._fewest_pool_rows, most_items=most_items, seed=self.seed)
        if self.retriever in uncertainty.METHODS and job.label_field is None:
            raise InputError(f"retriever={self.retriever!r} needs a closed set of labels. Use 'similar' or 'diverse'.")
        return job

    def _whole_plan(self, job: Job) -> Plan:
        expected, most = self._plan(job)
        closing = self._closing_checks(job)
        ranking = uncertainty.most_checks(self.retriever, self._retrieval_rows(job))
        return Plan(expected + closing + ranking, most + closing + ranking)

    def _retrieval_rows(self, job: Job) -> int:
        return min(len(job.pool), (_RUNNERS_UP + 1) * self._size)

    def _closing_checks(self, job: Job) -> int:
        has_demos = any(predictor.demos for predictor in job.student.predictors())
        programs = self.checks_baselines * (1 + has_demos + bool(self.retriever))
        return programs * min(BASELINE_ITEMS, len(job.items))

    def _bootstrap_plan(self, job: Job, traces: int) -> Plan:
        if all(Candidate.from_row(row, job).complete for row in job.pool[:1000]):
            return Plan(0, 0)
        return Plan(min(len(job.pool), traces * 3 // 2), min(len(job.pool), traces * ATTEMPTS_PER_TRACE))

    def _cost(self, job: Job, plan: Plan) -> Estimate:
        each = cost_of_checks(job, self.metric, self.access, *self._demo_counts(job), self.max_demo_tokens)
        return each.times(*plan)

    def _demo_counts(self, job: Job) -> tuple[int, int]:
        """How many demos a check usually has, and the most."""
        return self._size, self._size

    def _open(self, job: Job, plan: Plan) -> AbstractContextManager[Oracle]:
        refuse_if_uncapped(self.access, job.student, plan.expected, lambda: self._cost(job, plan))
        return Oracle.open(self.metric, self.access, type(self).__name__, plan.expected)

    def _arena(self, job: Job, oracle: Oracle) -> Arena:
        pass_mark = 0.5 if self.metric_threshold is None else self.metric_threshold
        return Arena(job, oracle, pass_mark=pass_mark, max_demo_tokens=self.max_demo_tokens)

    def _embed(self, rows: Sequence[Row | None]) -> np.ndarray:
        texts = [text_of(row.inputs, row.inputs) if row else "" for row in rows]
        return encode_cached(texts, self.embedder, self.access.cache_dir)

    def _random_set(self, arena: Arena, rng: np.random.Generator, among: Sequence[int] | None = None) -> Demos:
        ids = np.arange(len(arena.candidates)) if among is None else np.array(among)
        lengths = arena.lengths[ids]
        k = int((np.sort(lengths)[: self._size].cumsum() <= arena.max_length).sum())
        chosen = grow(len(ids), k, lambda _, allowed: rng.choice(allowed), lengths, arena.max_length)
        return tuple(ids[list(chosen)].tolist())

    def _unfinished(self, arena: Arena) -> list[Demos]:
        """The ranking of a run that the budget cut before its search had one."""
        return arena.best_so_far() or [self._random_set(arena, np.random.default_rng(self.seed))]

    def _check_baselines(self, arena: Arena, best: Demos) -> None:
        """See that the best set and each baseline share some rows."""
        checked = [set(arena.scores(demos)) for demos in (best, *arena.baselines.values())]
        items = sorted(range(len(arena.job.items)), key=lambda item: -sum(item in each for each in checked))
        trials = [(demos, item) for item in items[:BASELINE_ITEMS] for demos in (best, *arena.baselines.values())]
        new = [(demos, item) for demos, item in trials if item not in arena.scores(demos)]
        arena(new[: int(min(len(new), arena.checks_left()))])

    def _try_retrieval(self, arena: Arena, ranking: list[Demos]) -> None:
        """Rank the pool if the retriever needs it, and score retrieval beside the static set."""
        if self.retriever in uncertainty.METHODS:
            arena.retrieval_order = uncertainty.ranked(arena, self._retrieval_pool(arena, ranking), self.retriever)
        if items := sorted(arena.scores(ranking[0]))[:BASELINE_ITEMS] if self.checks_baselines else []:
            program = arena.oracle.admit(self._apply(self._exemplars(arena, ranking), arena))
            outcomes = arena.oracle.outcomes([Check(program, arena.items[item]) for item in items])
            static = arena.scores(ranking[0])
            arena.details[f"score_on_{len(items)}_rows"] = {
                "retrieved": float(np.mean([outcome.score for outcome in outcomes])),
                "static": float(np.mean([static[item] for item in items])),
            }

    def _new_report(self, job: Job) -> Report:
        models = dict.fromkeys(lm.model for lm in self.access.models_of(job.student))
        return Report(optimizer=type(self).__name__, model=", ".join(models), notes=job.notes)

    def _close_report(self, report: Report, arena: Arena, chosen: Demos | None) -> None:
        report.stop_reason = "settled" if arena.settled else "budget" if arena.planned_for_budget else "complete"
        report.details = arena.details
        if chosen is not None:
            demos, scores = arena.demos(chosen), list(arena.scores(chosen).values())
            report.demos = max(map(len, demos.values()))
            report.score, report.items = float(np.mean(scores)) if scores else None, len(scores)
            covered = {arena.job.label_id(demo) for each in demos.values() for demo in each}
            if covered - {-1}:
                report.labels_left_out = [t for i, t in enumerate(arena.job.labels.values()) if i not in covered]
        if teacher := arena.teacher.tried:
            report.details["bootstrapped"] = f"{arena.teacher.succeeded:,} of {len(teacher):,} rows tried"
        report.account_for(arena.oracle)
        self.report = report

    def _exemplars(self, arena: Arena, ranking: list[Demos], origin: dict[str, Any] | None = None) -> ExemplarSet:
        retrieval = {}
        if self.retriever:
            order = arena.retrieval_order or self._retrieval_pool(arena, ranking)
            pools = assemble((arena.candidates[index] for index in order), arena.job)
            retrieval = {
                name: Retrieval(
                    method=self.retriever,
                    k=self.k or len(ranking[0]),
                    inputs=list(arena.job.signatures[name].input_fields),
                    embedder=self.embedder if isinstance(self.embedder, str) else None,
                    redundancy=self.redundancy,
                    max_demo_tokens=self.max_demo_tokens,
                    seed=self.seed,
                    pool=pool,
                )
                for name, pool in pools.items()
                if pool
            }
        return ExemplarSet(
            demos=arena.demos(ranking[0]),
            runners_up=[arena.demos(demos) for demos in ranking[1 : 1 + _RUNNERS_UP]],
            adapter=type(current_adapter()).__name__,
            origin=origin or {},
            retrieval=retrieval,
        )

    def _apply(self, exemplars: ExemplarSet, arena: Arena) -> dspy.Module:
        return exemplars.apply(arena.job.student, embedder=self.embedder, cache_dir=self.access.cache_dir)

    def _origin(self, report: Report) -> dict[str, Any]:
        settings = {name: v for name, v in vars(self).items() if v is None or isinstance(v, str | int | float)}
        return {
            "optimizer": report.optimizer,
            "model": report.model,
            "settings": settings,
            "selection_score": report.score,
            "cost": {"calls": report.needed, "tokens": report.tokens, "usd": report.usd},
        }

    def _result(self, arena: Arena, ranking: list[Demos], report: Report) -> dspy.Module:
        compiled = self._apply(self._exemplars(arena, ranking, self._origin(report)), arena)
        return attach(report, compiled)


def attach(report: Report, program: dspy.Module) -> dspy.Module:
    if isinstance(getattr(program, "report", report), Report):  # never over an attribute of the user's own
        program.report = report
    return program


def require_whole(least: int, **settings: Any) -> None:
    for name, value in settings.items():
        if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
            raise InputError(f"{name} is {value!r}. Give a whole number of {least} or more.")
