"""Runs batches of checks: a program on a row, scored by the metric. Every optimizer and comparison uses it."""

import contextlib
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import dspy

from shotsmith import _dspy
from shotsmith.data.rows import Row
from shotsmith.errors import InputError, ShotsmithError, require_whole
from shotsmith.oracles.checks import Check, Outcome, Variant, writers_first
from shotsmith.oracles.memoized import memoized
from shotsmith.oracles.metric import Metric, as_score
from shotsmith.oracles.progress import progress_bar, without_repeats
from shotsmith.oracles.requests.batches.apis import require_batch_api
from shotsmith.oracles.requests.batches.journal import Journal
from shotsmith.oracles.requests.batches.round import MOST_WAITING, Round
from shotsmith.oracles.requests.batches.sender import BatchSender
from shotsmith.oracles.requests.budget import (
    DEFAULT_CALLS,
    Budget,
    BudgetExhaustedError,
    Budgets,
    Cost,
    InternalBudget,
    is_amount,
)
from shotsmith.oracles.requests.cache import ReplyCache
from shotsmith.oracles.requests.endpoint import identity
from shotsmith.oracles.requests.meter import Meter, Route, metering
from shotsmith.oracles.requests.scope import RequestLog, Scope, current_scope
from shotsmith.oracles.requests.sender import GRACE_SECONDS, Endpoint, Sender
from shotsmith.oracles.shortcut import Shortcut
from shotsmith.oracles.trace import Observer, named_steps, own_copy
from shotsmith.oracles.unanswerable import NoAnswers, outcome_of, unparsable
from shotsmith.oracles.workers import Workers
from shotsmith.programs.headed_predict import HeadedPredict
from shotsmith.programs.marking_predict import mark_for
from shotsmith.programs.sampling import Sampling
from shotsmith.programs.structure import all_predictors, clone, run_program, sole_predictor
from shotsmith.storage import PathLike, cache_folder

_TIMEOUT = 120.0
_HISTORY = 100  # of a run's calls are left for dspy.inspect_history


@dataclass(frozen=True)
class Access:
    """How a job reaches its model. The optimizers' docstring describes each setting."""

    lm: dspy.BaseLM | None = None
    budget: Budget | None = None
    cache_dir: PathLike | None = None
    num_threads: int = 32
    patience: float = 60.0
    progress: bool = True
    batch: bool = False

    def __post_init__(self) -> None:
        if self.lm is not None and not isinstance(self.lm, dspy.BaseLM):
            raise InputError(f"lm is {self.lm!r}. Give a model object, such as dspy.LM('openai/gpt-6-luna').")
        if self.budget is not None and not isinstance(self.budget, Budget):
            raise InputError(f"budget is {self.budget!r}. Give a Budget, such as Budget(calls=1000, usd=2.00).")
        require_whole(1, num_threads=self.num_threads)
        if not (is_amount(self.patience) or self.patience == math.inf):
            raise InputError(f"patience is {self.patience!r}. Give a number of seconds, 0 or more.")
        if not isinstance(self.batch, bool):
            raise InputError(f"batch is {self.batch!r}. Give True or False.")

    def as_keywords(self) -> dict[str, Any]:
        """The arguments that give an optimizer this access."""
        return dict(vars(self))

    @property
    def budgets(self) -> Budgets:
        """The user's: those of the blocks and runs around the job, and its own."""
        around = (budget for budget in current_scope().budgets if not isinstance(budget, InternalBudget))
        return Budgets(around).plus(self.budget)

    @property
    def is_capped(self) -> bool:
        return any(budget.limits for budget in self.budgets)

    def budget_in_force(self) -> Budget:
        """The job's own budget, or the default cap if it has no cap at all."""
        if self.is_capped:
            return self.budget or Budget()
        return InternalBudget(calls=DEFAULT_CALLS, prices=self.budgets.prices)

    def models_of(self, program: dspy.Module) -> list[dspy.BaseLM]:
        """The model that each predictor will call."""
        if not isinstance(program, dspy.Module) or not all_predictors(program):
            raise InputError(f"{program!r} has no predictors. Give a DSPy module, such as dspy.Predict('text -> tag').")
        models = [self.lm or predictor.lm or dspy.settings.lm for predictor in all_predictors(program)]
        if not all(isinstance(model, dspy.BaseLM) for model in models):
            raise InputError("No model is configured. Pass lm=dspy.LM(...), or call dspy.configure(lm=dspy.LM(...)).")
        return models

    def require_fitting_heads(self, program: dspy.Module) -> None:
        """A head refuses another model when it is called, but by then other checks have been paid for."""
        for predictor, model in zip(all_predictors(program), self.models_of(program), strict=True):
            if isinstance(predictor, HeadedPredict):
                predictor.head.require_model(model.model)


class Evaluator:
    """Open one with `Evaluator.open`."""

    def __init__(self, metric: Callable[..., Any], access: Access, cache: ReplyCache) -> None:
        self.access, self.cache, self.budget = access, cache, access.budget_in_force()
        self.sender = Sender(access.num_threads, access.patience, _TIMEOUT)
        self.batches = BatchSender(self.sender, Journal(cache_folder(access.cache_dir)))
        self.total = InternalBudget()
        """It counts the run's requests, with those of any run inside it."""
        self.room = current_scope().budgets.plus(self.budget).left()
        """What the tightest caps had left when the run began, by "calls", "tokens", "usd" and "seconds"."""
        self.checks = 0
        self.expected_checks: int | None = None
        self.unanswerable: Counter[str] = Counter()
        self.errors: dict[str, str] = {}
        """For each reason that a check was unanswerable, the first error that the program raised."""
        self.exhausted = False
        self._metric = Metric(metric)
        self._no_answers = NoAnswers()
        self._workers = Workers(access.num_threads, at_end=cache.close)
        self._started, self._history_start = time.monotonic(), _dspy.history_length()

    @classmethod
    @contextlib.contextmanager
    def open(
        cls,
        metric: Callable[..., Any],
        access: Access,
        title: str,
        expected_checks: int | None = None,
        goes_on_after: Callable[[ShotsmithError], bool] | None = None,
    ) -> Iterator["Evaluator"]:
        """Inside, every request is metered. Running out of budget ends the block quietly and sets `exhausted`."""
        with contextlib.closing(ReplyCache(access.cache_dir)) as cache:
            self = cls(metric, access, cache)
            self.expected_checks, route = expected_checks, Route(self.sender, self.cache, goes_on_after=goes_on_after)
            with (
                contextlib.closing(self._workers),
                metering(access.budget, self.budget, self.total, route=route, quiet=True) as meter,
                without_repeats(),
                progress_bar(title, self, shown=access.progress),
            ):
                yield self
        self.exhausted |= meter.refusal is not None
        if self.exhausted and not self.asked.calls and self.sender.last_failure:
            raise self.sender.last_failure from None  # the cap went on retries alone: the server is the cause
        self._no_answers.raise_at_end()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def asked(self) -> Cost:
        """The cost of the distinct requests so far, cached or not. Faults and thread timing do not move it."""
        return self.cache.asked

    @property
    def knows_prices(self) -> bool:
        return self.sender.knows_prices

    def context_length(self, lm: dspy.BaseLM) -> int | None:
        return getattr(lm, "context_length", None) or self._endpoint(lm).prices.context_length

    def _endpoint(self, lm: dspy.BaseLM) -> Endpoint:
        return self.sender.endpoint(lm, identity(lm), self.access.budgets)

    @contextlib.contextmanager
    def keeping_back(self, share: float) -> Iterator[None]:
        """Inside, this share of the `room` cannot be spent. Meeting that limit ends the block and sets `exhausted`."""
        left = current_scope().budgets.left()
        caps: dict[str, Any] = {name: max(0, left[name] - share * amount) for name, amount in self.room.items()}
        with metering(InternalBudget(**caps), quiet=True) as meter:
            yield
        self.exhausted |= meter.refusal is not None

    def admit(self, program: dspy.Module, *, own_models: bool = False) -> Variant:
        """The program as it stands, ready for checks. `access.lm` replaces its LMs, unless it keeps its own."""
        base = clone(program)
        for predictor in all_predictors(base):
            lm = (predictor.lm or self.access.lm) if own_models else (self.access.lm or predictor.lm)
            if used := lm or dspy.settings.lm:
                self._endpoint(used)  # an unknown price is refused before any call
                _meter().expect(used)
                if self.access.batch and not own_models:
                    require_batch_api(used, predictor.config)
            mark_for(predictor, used)
            predictor.lm = lm and lm.copy()  # which has no history, for wrappers that deep-copy the predictor
        demos = {name: list(predictor.demos) for name, predictor in base.named_predictors()}
        for predictor in base.predictors():
            predictor.demos = []
        shortcut = Shortcut.of(base, dspy.settings.lm)
        adapter = memoized(_dspy.adapter_in_force(), base.predictors()[0].signature) if shortcut else None
        return Variant(base, demos, shortcut, adapter)

    def run(self, checks: Sequence[Check], record: Callable[[int, Outcome], None], *, traced: bool = False) -> None:
        """Run checks concurrently, in the order given, and `record` each by its index.

        Raises `BudgetExhaustedError` if the budget ends first; what was scored by then has been recorded.
        """
        meter = _meter()
        checks = [check._replace(variant=check.variant.unaware_of(check.row)) for check in checks]
        aliases = [None if traced or check.sample is not None else check.variant.alias(check.row) for check in checks]
        recalled = [self._recall(check, alias) if alias else None for check, alias in zip(checks, aliases, strict=True)]
        new_aliases: dict[str, str] = {}
        outcomes: dict[int, Outcome] = {}
        judged, judging = 0, threading.Lock()
        sharing = Counter(check.variant for check, known in zip(checks, recalled, strict=True) if not known)
        order = range(len(checks)) if self.access.batch else writers_first(checks)
        batched = self._round(checks) if self.access.batch and checks else None

        def work(place: int) -> None:
            nonlocal judged
            index = order[place]
            variant = checks[index].variant
            log = RequestLog(reused=sharing[variant] > 1, round=batched, place=place, may_start_again=variant.is_bare)
            outcomes[index], keys = self._check(checks[index], meter, log, recalled[index], traced)
            self.checks += 1
            if (alias := aliases[index]) and len(keys) == 1:
                new_aliases[alias] = keys[0]
            with judging:  # in the order given, since failures come back sooner than answers
                while self._no_answers.so_far and judged in outcomes:
                    self._no_answers.add(checks[judged], outcomes[judged], self._probe)
                    judged += 1

        try:
            (batched or self._workers).run_all(
                work, len(checks), max(0.0, meter.budgets.seconds_left()) + GRACE_SECONDS
            )
        finally:
            for index, outcome in sorted(outcomes.copy().items()):
                record(index, outcome)
                if outcome.unanswerable:
                    self.unanswerable[outcome.unanswerable] += 1
                    if outcome.error:
                        self.errors.setdefault(outcome.unanswerable, outcome.error)
            if new_aliases and not meter.error:
                self.cache.write(new_aliases.copy())
            _dspy.trim_history(self._history_start, _HISTORY)
        if len(outcomes) < len(checks):
            raise BudgetExhaustedError

    def _round(self, checks: Sequence[Check]) -> Round:
        """So few checks wait at once that a cap on calls is not all spent on their first steps."""
        steps = len(all_predictors(checks[0].variant.base))
        affordable = _meter().budgets.left().get("calls", math.inf) / steps
        return Round(self.batches, self.cache, self.access.num_threads, max(1, int(min(MOST_WAITING, affordable))))

    def outcomes(self, checks: Sequence[Check], *, traced: bool = False) -> list[Outcome]:
        """`run`, for a caller with no use for half a batch."""
        found: dict[int, Outcome] = {}
        self.run(checks, found.__setitem__, traced=traced)
        return list(found.values())

    def map(self, function: Callable[[Any], Any], arguments: Sequence[Any]) -> list[Any]:
        """Run work that is no check, on the same threads and under the same meter."""
        results: dict[int, Any] = {}
        seconds = max(0.0, _meter().budgets.seconds_left()) + GRACE_SECONDS
        self._workers.run_all(
            lambda index: results.update({index: function(arguments[index])}), len(arguments), seconds
        )
        if len(results) < len(arguments):
            raise BudgetExhaustedError
        return [results[index] for index in range(len(arguments))]

    def _recall(self, check: Check, alias: str) -> Outcome | None:
        reply, shortcut = self.cache.by_alias(alias), check.variant.shortcut
        if reply is None or shortcut is None:
            return None
        if reply.unanswerable or reply.response is None:
            return Outcome(0.0, None, reply.unanswerable, replies=[reply])
        try:
            return Outcome(0.0, shortcut.parse(reply.response), replies=[reply])
        except (dspy.AdapterParseError, ValueError):
            return unparsable([reply])._replace(replies=[reply])

    def _probe(self, check: Check) -> Outcome:
        return self._check(check, _meter(), RequestLog())[0]

    def _check(
        self, check: Check, meter: Meter, log: RequestLog, recalled: Outcome | None = None, traced: bool = False
    ) -> tuple[Outcome, list[str]]:
        """The outcome, and the keys of the program's requests."""
        row, observer = own_copy(check.row), Observer(traced)
        try:
            with _dspy.handing_down(Scope(meter, log)):
                outcome = recalled or self._predict(check._replace(row=row), log, observer)
                log.may_start_again = False
                keys, replies = list(log.replies), outcome.replies or list(log.replies.values())
                outcome = outcome if outcome.unanswerable else self._score(row, outcome, log, observer)
                return outcome._replace(replies=replies), keys
        finally:
            # After a refusal, whatever the user's code returned or raised means nothing.
            if refusal := log.refusal or (meter.refused_a_thread and meter.refusal):
                raise refusal

    def _predict(self, check: Check, log: RequestLog, observer: Observer) -> Outcome:
        program, trace = check.variant.program, list[Any]()
        settings: dict[str, Any] = {"lm": self.access.lm or dspy.settings.lm}
        if sole_predictor(program) is None:
            settings["callbacks"] = [*dspy.settings.callbacks, observer]
        if check.sample is not None:
            settings["adapter"] = Sampling(check.sample)
        elif adapter := check.variant.adapter:
            settings["adapter"] = adapter
        try:
            with dspy.context(trace=trace, max_history_size=0, **settings):
                prediction = run_program(program, **check.row.inputs)
            if prediction is None and observer.errors:  # a wrapper swallowed them
                raise observer.errors[-1]
        except Exception as error:
            return outcome_of(error, "program", check.row, log, observer)
        return Outcome(0.0, prediction, steps=named_steps(trace))

    def _score(self, row: Row, outcome: Outcome, log: RequestLog, observer: Observer) -> Outcome:
        trace = [step for _, step in outcome.steps] if observer.traced else None
        try:
            with dspy.context(trace=[], max_history_size=0, callbacks=[*dspy.settings.callbacks, observer]):
                result = self._metric(row.example, outcome.prediction, trace)
        except Exception as error:
            return outcome_of(error, "metric", row, log, observer)
        if (score := as_score(result)) is None:
            raise InputError(f"The metric returned {result!r} for {row.name}. Return a number or a bool.")
        return outcome._replace(score=score)


def _meter() -> Meter:
    meter = current_scope().meter
    assert meter, "an evaluator is used inside its own block"
    return meter
