"""Runs batches of checks. All model traffic of every optimizer, benchmark and transfer passes through here."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import dspy
from dspy.utils.exceptions import AdapterParseError, ContextWindowExceededError, LMError

from shotsmith.data.rows import Row
from shotsmith.errors import InputError, ModelError, ShotsmithError
from shotsmith.oracles.checks import Check, Outcome, Variant
from shotsmith.oracles.escort import Escort
from shotsmith.oracles.metric import Metric, as_score
from shotsmith.oracles.progress import progress_bar, without_repeats
from shotsmith.oracles.requests import provider_errors
from shotsmith.oracles.requests.budget import DEFAULT_CALLS, Budget, BudgetExhaustedError, Cost, Halt, is_amount
from shotsmith.oracles.requests.cache import ReplyCache
from shotsmith.oracles.requests.endpoint import identity
from shotsmith.oracles.requests.meter import Meter, Receipt
from shotsmith.oracles.requests.metered_lm import MeteringAdapter
from shotsmith.oracles.shortcut import Shortcut
from shotsmith.oracles.workers import Workers
from shotsmith.programs.adapter_wrapper import current_adapter
from shotsmith.programs.sampling import Sampling
from shotsmith.programs.structure import all_predictors, clone, run_program
from shotsmith.storage import PathLike

UNPARSABLE = "unparsable"
_UNANSWERABLE = {
    AdapterParseError: UNPARSABLE,
    ContextWindowExceededError: provider_errors.TOO_LONG,
    provider_errors.RefusedError: provider_errors.REFUSED,
}
_GRACE_SECONDS = 1.0  # for replies in flight when the time is up


@dataclass(frozen=True)
class Access:
    """How a job reaches its model. The optimizers' docstring describes each setting."""

    lm: dspy.BaseLM | None = None
    budget: Budget | None = None
    cache_dir: PathLike | None = None
    num_threads: int = 32
    patience: float = 60.0
    progress: bool = True

    def __post_init__(self) -> None:
        if self.lm is not None and not isinstance(self.lm, dspy.BaseLM):
            raise InputError(f"lm is {self.lm!r}. Give a model object, such as dspy.LM('openai/gpt-6-luna').")
        if self.budget is not None and not isinstance(self.budget, Budget):
            raise InputError(f"budget is {self.budget!r}. Give a Budget, such as Budget(calls=1000, usd=2.00).")
        if not isinstance(self.num_threads, int) or self.num_threads < 1:
            raise InputError(f"num_threads is {self.num_threads!r}. Give a whole number of 1 or more.")
        if not (is_amount(self.patience) or self.patience == math.inf):
            raise InputError(f"patience is {self.patience!r}. Give a number of seconds, 0 or more.")

    def as_keywords(self) -> dict[str, Any]:
        """The arguments that give an optimizer this access."""
        return dict(vars(self))

    @property
    def is_capped(self) -> bool:
        return bool(self.budget and self.budget.limits)

    def budget_in_force(self) -> Budget:
        if self.budget and self.is_capped:
            return self.budget
        return Budget(calls=DEFAULT_CALLS, prices=self.budget.prices if self.budget else None)

    def models_of(self, program: dspy.Module) -> list[dspy.BaseLM]:
        """The model that each predictor will call."""
        if not isinstance(program, dspy.Module) or not all_predictors(program):
            raise InputError(f"{program!r} has no predictors. Give a DSPy module, such as dspy.Predict('text -> tag').")
        models = [self.lm or predictor.lm or dspy.settings.lm for predictor in all_predictors(program)]
        if not all(isinstance(model, dspy.BaseLM) for model in models):
            raise InputError("No model is configured. Pass lm=dspy.LM(...), or call dspy.configure(lm=dspy.LM(...)).")
        return models


class Evaluator:
    """Open one with `Evaluator.open`."""

    def __init__(self, metric: Callable[..., Any], access: Access, meter: Meter) -> None:
        self.meter, self.access = meter, access
        self.checks = 0
        self.expected_checks: int | None = None
        self.unanswerable: Counter[str] = Counter()
        self.exhausted = False
        self._metric = Metric(metric)
        self._escort = Escort(MeteringAdapter, lambda: MeteringAdapter(meter))
        self._workers = Workers(access.num_threads)
        self._started = time.monotonic()
        self.budget = meter.budget
        self.room = self.budget.left()
        """What the caps had left when the run began, by "calls", "tokens", "usd" and "seconds"."""

    @classmethod
    @contextlib.contextmanager
    def open(
        cls, metric: Callable[..., Any], access: Access, title: str, expected_checks: int | None = None
    ) -> Iterator["Evaluator"]:
        """Inside, DSPy calls are gated. Running out of budget ends the block quietly and sets `exhausted`."""
        with contextlib.closing(ReplyCache(access.cache_dir)) as cache:
            meter = Meter(access.budget_in_force(), cache, num_threads=access.num_threads, patience=access.patience)
            evaluator = cls(metric, access, meter)
            evaluator.expected_checks = expected_checks
            try:
                with meter.guarding(), without_repeats(), progress_bar(title, evaluator, shown=access.progress):
                    yield evaluator
            except Halt:
                evaluator.exhausted = True
            finally:
                meter.stop()
                evaluator._workers.close()
        if meter.error:
            raise meter.error from None
        if evaluator.exhausted and not meter.asked.calls and meter.sender.last_failure:
            raise meter.sender.last_failure from None  # the cap went on retries alone: the server is the cause

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def asked(self) -> Cost:
        """The cost of the distinct requests so far, cached or not. Faults and thread timing do not move it."""
        return self.meter.asked

    @property
    def knows_prices(self) -> bool:
        return self.meter.knows_prices

    def context_length(self, lm: dspy.BaseLM) -> int | None:
        return getattr(lm, "context_length", None) or self.meter.endpoint(lm, identity(lm)).prices.context_length

    @contextlib.contextmanager
    def keeping_back(self, share: float) -> Iterator[None]:
        """Inside, this share of the `room` cannot be spent. Meeting that limit ends the block and sets `exhausted`."""
        self.budget.kept_back = {name: share * amount for name, amount in self.room.items()}
        try:
            yield
        except BudgetExhaustedError:
            self.exhausted = True
        finally:
            self.budget.kept_back = {}

    def admit(self, program: dspy.Module, *, own_models: bool = False) -> Variant:
        """The program as it stands, ready for checks. `access.lm` replaces its LMs, unless it keeps its own."""
        base = clone(program)
        for predictor in all_predictors(base):
            lm = (predictor.lm or self.access.lm) if own_models else (self.access.lm or predictor.lm)
            predictor.lm = lm and self.meter.wrap(lm)
            if used := lm or dspy.settings.lm:
                self.meter.endpoint(used, identity(used))  # an unknown price is refused before any call
        demos = {name: list(predictor.demos) for name, predictor in base.named_predictors()}
        for predictor in base.predictors():
            predictor.demos = []
        shortcut = Shortcut.of(base, dspy.settings.lm, current_adapter(), self.meter.budget.bounds_tokens)
        return Variant(base, demos, shortcut, self._escort)

    def run(self, checks: Sequence[Check], record: Callable[[int, Outcome], None], *, traced: bool = False) -> None:
        """Run checks concurrently, in the order given, and `record` each by its index.

        Raises `BudgetExhaustedError` if the budget ends first; what was scored by then has been recorded.
        """
        checks = [check._replace(variant=check.variant.unaware_of(check.row)) for check in checks]
        aliases = [None if traced or check.sample is not None else check.variant.alias(check.row) for check in checks]
        recalled = [alias and self._recall(check, alias) for check, alias in zip(checks, aliases, strict=True)]
        new_aliases: dict[str, str] = {}
        outcomes: dict[int, Outcome] = {}

        def work(index: int) -> None:
            check, receipt = checks[index], Receipt()
            outcome = recalled[index] or self._predict(check, receipt, traced)
            if (alias := aliases[index]) and len(receipt.keys) == 1:
                new_aliases[alias] = receipt.keys[0]
            outcome = outcome if outcome.unanswerable else self._score(check, outcome, receipt, traced)
            if receipt.halted:  # the user's code swallowed the halt, so its answer means nothing
                raise Halt
            outcomes[index] = outcome
            self.checks += 1

        try:
            seconds = self.meter.budget.seconds_left() + _GRACE_SECONDS
            self._workers.run_all(work, len(checks), max(seconds, _GRACE_SECONDS))
        finally:
            for index, outcome in sorted(outcomes.copy().items()):
                record(index, outcome)
                if outcome.unanswerable:
                    self.unanswerable[outcome.unanswerable] += 1
            if new_aliases and not self.meter.error:
                self.meter.cache.put(new_aliases.copy())
        if len(outcomes) < len(checks):
            raise BudgetExhaustedError

    def outcomes(self, checks: Sequence[Check], *, traced: bool = False) -> list[Outcome]:
        """`run`, for a caller with no use for half a batch."""
        found: dict[int, Outcome] = {}
        self.run(checks, found.__setitem__, traced=traced)
        return list(found.values())

    def _recall(self, check: Check, alias: str) -> Outcome | None:
        key = self.meter.cache.get(alias)
        reply = self.meter.recall(key) if isinstance(key, str) else None
        if reply is None or check.variant.shortcut is None:
            return None
        try:
            return (
                Outcome(0.0, None, reply.unanswerable)
                if reply.unanswerable
                else Outcome(0.0, check.variant.shortcut.parse(reply.response))
            )
        except (AdapterParseError, ValueError):
            return Outcome(0.0, None, UNPARSABLE)

    def _predict(self, check: Check, receipt: Receipt, traced: bool) -> Outcome:
        settings: dict[str, Any] = {"shotsmith_receipt": receipt, "trace": []}
        if self.access.lm:
            settings["lm"] = self.meter.wrap(self.access.lm)
        if check.sample is not None:
            settings["adapter"] = Sampling(check.sample)
        program = check.variant.program
        try:
            with dspy.context(**settings):
                prediction = run_program(program, **check.row.inputs)
        except Exception as error:
            # A ValueError after a reply is the program's own parsing, such as int(prediction.answer).
            if isinstance(error, ValueError) and not isinstance(error, ShotsmithError) and receipt.keys:
                return Outcome(0.0, None, UNPARSABLE)
            return _unanswerable(error, "program", check.row)
        return Outcome(0.0, prediction, steps=_named(settings["trace"], program) if traced else ())

    def _score(self, check: Check, outcome: Outcome, receipt: Receipt, traced: bool) -> Outcome:
        try:
            callbacks = [*dspy.settings.callbacks, self._escort]  # a judge may bring its own adapter
            with dspy.context(shotsmith_receipt=receipt, trace=[], callbacks=callbacks):
                trace = [step for *_, step in outcome.steps] if traced else None
                result = self._metric(check.row.example, outcome.prediction, trace)
        except Exception as error:
            return _unanswerable(error, "metric", check.row)
        score = as_score(result)
        if score is None and not receipt.halted:
            raise InputError(f"The metric returned {result!r} for {check.row.name}. Return a number or a bool.")
        return outcome._replace(score=score or 0.0)


def _named(trace: list[Any], program: dspy.Module) -> list[tuple[str, Any]]:
    names = {id(predictor): name for name, predictor in program.named_predictors()}
    return [(names.get(id(step[0]), ""), step) for step in trace]


def _unanswerable(error: Exception, culprit: str, row: Row) -> Outcome:
    for kind, reason in _UNANSWERABLE.items():
        if isinstance(error, kind):
            return Outcome(0.0, None, reason)
    if isinstance(error, ShotsmithError):
        raise error
    words = provider_errors.without_secrets(str(error), {})
    said = f"The {culprit} raised {type(error).__name__} on {row.name}: {words}. "
    if isinstance(error, LMError):  # the server's own words, which may echo a key, stay out of the traceback
        raise ModelError(said + "Check its model. Only calls made by DSPy modules are retried and counted.") from None
    raise InputError(said + "Mend it and run again: every reply so far is in the cache.") from error
