"""What a job will cost, from its signatures and rows, or by a dry run on made-up replies. Nothing is sent."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, get_origin

import dspy
from dspy.lm15 import Request

from shotsmith import _dspy
from shotsmith.data.rows import Row
from shotsmith.oracles.evaluator import Access
from shotsmith.oracles.metric import Metric
from shotsmith.oracles.progress import dollars
from shotsmith.oracles.requests.batches.apis import takes_batches
from shotsmith.oracles.requests.budget import Budget, BudgetExhaustedError, Cost
from shotsmith.oracles.requests.cache import as_json
from shotsmith.oracles.requests.meter import Route, metering
from shotsmith.oracles.requests.pricing import DEFAULT_MAX_TOKENS, Prices, in_batch
from shotsmith.oracles.requests.scope import RequestLog, Scope, current_scope
from shotsmith.oracles.requests.sender import Sender
from shotsmith.oracles.requests.threads import in_background
from shotsmith.oracles.trace import own_copy
from shotsmith.programs.adapter_wrapper import AdapterWrapper, Call, current_adapter
from shotsmith.programs.content import as_text, rough_tokens
from shotsmith.programs.headed_predict import head_of
from shotsmith.programs.labels import closed_set
from shotsmith.programs.marking_predict import mark_for, marker_for, marker_of
from shotsmith.programs.prompt_cache import Marker, PromptCache, shared_messages, size
from shotsmith.programs.self_consistency import SelfConsistency
from shotsmith.programs.structure import all_predictors, clone, modules_of, run_program, sole_predictor, with_lm

_UNSEEN_TEXT = "word " * 100  # stands in for a field that the rows do not hold, such as a rationale
_LONGEST_DRY_RUN = 200  # calls; a loop that waits for a real answer would never end
# With no max_tokens, the upper figure allows each reply this many times its expected length, and room to think.
_LONG_REPLY, _LEAST_REPLY, _THINKING = 4, 128, 4000
_may_dry_run: ContextVar[bool] = ContextVar("may_dry_run")


@dataclass(frozen=True)
class Estimate:
    """The expected cost with an empty cache, and an upper figure. Retries of failed requests come on top."""

    expected: Cost = field(default_factory=Cost)
    upper: Cost = field(default_factory=Cost)
    priced: bool = True
    notes: tuple[str, ...] = ()
    reserved: Cost = field(default_factory=Cost)
    """What the expected requests take of a cap while they wait in a batch."""

    @property
    def for_planning(self) -> Cost:
        """What they need of a cap, if the last batch is to fit whole. A batch has at most half of a run's checks."""
        return self.expected + Cost(0, self.reserved.tokens // 2, self.reserved.usd / 2)

    @property
    def calls(self) -> int:
        return self.expected.calls

    @property
    def tokens(self) -> int:
        return self.expected.tokens

    @property
    def usd(self) -> float | None:
        return self.expected.usd if self.priced else None

    def __add__(self, other: "Estimate") -> "Estimate":
        notes = tuple(dict.fromkeys(self.notes + other.notes))
        priced, reserved = self.priced and other.priced, self.reserved + other.reserved
        return Estimate(self.expected + other.expected, self.upper + other.upper, priced, notes, reserved)

    def times(self, expected_checks: int, most_checks: int) -> "Estimate":
        expected, reserved = self.expected * expected_checks, self.reserved * expected_checks
        return replace(self, expected=expected, upper=self.upper * most_checks, reserved=reserved)

    def within(self, budget: Budget | None) -> "Estimate":
        """Cut down to what this budget, and those open around it, still let through."""
        left = {name: cap for name, cap in Access(budget=budget).budgets.left().items() if name != "seconds"}

        def cut(cost: Cost, caps: Iterable[str]) -> Cost:
            share = min([1.0, *(left[name] / getattr(cost, name) for name in caps if getattr(cost, name))])
            return Cost(round(cost.calls * share), round(cost.tokens * share), cost.usd * share)

        # Fewer calls cost less, but a dollar may go on more calls than the dearest would allow.
        upper = cut(self.upper, left.keys() & {"calls"})
        calls, tokens, usd = (min(getattr(upper, name), left.get(name, math.inf)) for name in Cost.__slots__)
        return Estimate(cut(self.expected, left), Cost(int(calls), int(tokens), usd), self.priced, self.notes)

    def to_dict(self) -> dict[str, Any]:
        def figures(cost: Cost) -> dict[str, Any]:
            return {"calls": cost.calls, "tokens": cost.tokens, "usd": cost.usd if self.priced else None}

        return {"expected": figures(self.expected), "upper": figures(self.upper), "notes": list(self.notes)}

    def __str__(self) -> str:
        lines = [
            f"{title} {cost.calls:,} calls, {cost.tokens:,} tokens, {dollars(cost.usd if self.priced else None)}"
            for title, cost in (("Expected:", self.expected), ("At most: ", self.upper))
        ]
        return "\n".join([*lines, *self.notes])


class _DryRun(_dspy.BaseCallback):
    """Prices each request of one check, and answers from the row.

    As a callback, it gives every predictor that the check calls, on any thread, an adapter that makes up its outputs.
    `sharing` checks send the same demos, so that one writes them to the provider's cache and the others read them.
    """

    def __init__(self, row: Row, access: Access, sharing: float = 1) -> None:
        self.estimate = Estimate()
        self.log = RequestLog()
        self._row, self._prices, self._sharing = row, access.budgets.prices, sharing
        self._batch = access.batch
        self._contexts: dict[str, Any] = {}
        self._lock = threading.Lock()

    def predict(self, call: Call, marker: Marker | None = None) -> list[dict[str, Any]]:
        lm, config, signature, demos, inputs = call
        adapter, outputs = current_adapter(), self.made_up(signature.output_fields)
        asked = _dspy.asked_signature(adapter, lm, config, signature, inputs)
        request = _dspy.build_request(lm, adapter.format(asked, demos, inputs), config)
        samples = config.get("n") or lm.kwargs.get("n") or 1
        # DSPy's own adapters ask again, in JSON, when a reply does not parse.
        attempts, marker = 2 if isinstance(adapter, dspy.ChatAdapter) else 1, marker or marker_of(lm)
        marked = marker.mark(request, reused=self._sharing > 1) if marker else request
        if marked is not request and _dspy.native_client(lm, request, config):
            request = marked
        self._count(lm, request, as_text(outputs), samples, attempts)
        return [outputs] * samples

    def reply(self, lm: dspy.BaseLM, call: _dspy.PreparedCall) -> str:
        """To a direct call of an LM."""
        self._count(lm, call.request, _UNSEEN_TEXT, call.n, 1)
        return _UNSEEN_TEXT

    def made_up(self, fields: dict[str, Any]) -> dict[str, Any]:
        example = self._row.example
        return {name: example[name] if name in example else _value_of(f.annotation) for name, f in fields.items()}

    def _count(self, lm: dspy.BaseLM, request: Request, reply: str, samples: int, attempts: int) -> None:
        prices = Prices(lm, self._prices)
        prompt = " ".join([as_text(request.system or ""), *(message.text or "" for message in request.messages)])
        given, made = rough_tokens(prompt), rough_tokens(reply)
        longest = max(_LONG_REPLY * made, _LEAST_REPLY) + _THINKING * lm.supports_reasoning
        cached = 0 if (shared := shared_messages(request)) is None else min(given, size(request, shared))
        written = round(cached / self._sharing)
        usual = prices.plain(given, made, written=written, read=cached - written)
        upper = prices.plain(given, request.config.max_tokens or longest, written=cached) * attempts
        reserved = Cost()
        if self._batch and takes_batches(lm, {}):
            limit = replace(request.config, max_tokens=request.config.max_tokens or DEFAULT_MAX_TOKENS)
            reserved = prices.worst(replace(request, config=limit), as_json(request))
            usual, upper, reserved = map(in_batch, (usual, upper, reserved))
        with self._lock:
            self.estimate += Estimate(usual * samples, upper * samples, prices.known, (), reserved * samples)
        if self.estimate.calls > _LONGEST_DRY_RUN or self.log.refusal:
            raise BudgetExhaustedError

    def on_module_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        if isinstance(instance, dspy.Predict) and current_scope().log is self.log:
            self._contexts[call_id] = dspy.context(adapter=_MadeUpOutputs(self))
            self._contexts[call_id].__enter__()

    def on_module_end(self, call_id: str, outputs: Any, exception: BaseException | None = None) -> None:
        if context := self._contexts.pop(call_id, None):
            context.__exit__(None, None, None)


class _MadeUpOutputs(AdapterWrapper):
    def __init__(self, dry_run: _DryRun) -> None:
        super().__init__()
        self._dry_run = dry_run

    def __call__(self, *args: Any, **kwargs: Any) -> list[dict[str, Any]]:
        return self._dry_run.predict(Call(*args, **kwargs))

    async def acall(self, *args: Any, **kwargs: Any) -> list[dict[str, Any]]:
        return self(*args, **kwargs)


def _value_of(annotation: Any) -> Any:
    if options := closed_set(annotation):
        return options[0]
    kind = get_origin(annotation) or annotation
    if kind is dspy.Reasoning:
        return dspy.Reasoning(content=_UNSEEN_TEXT)
    return kind() if kind in (int, float, list, dict) else _UNSEEN_TEXT


def _without_sending(dry_run: _DryRun, function: Callable[[], Any]) -> Exception | None:
    """Run the user's code on made-up replies, and give the error that it raised."""

    def run() -> None:
        with (
            metering(route=Route(Sender(), dry_run=dry_run.reply), quiet=True) as meter,
            _dspy.handing_down(Scope(meter, dry_run.log)),
            dspy.context(callbacks=[], trace=[], disable_history=True),
        ):
            function()

    _dspy.register_callback(dry_run)
    try:
        # On its own thread, as in a real run, so that async code works inside a notebook's event loop.
        error = in_background(run, Future()).exception()
    finally:
        _dspy.unregister_callback(dry_run)
        dry_run.log.refusal = BudgetExhaustedError()  # for a thread that the code left running
    return error if isinstance(error, Exception) else None


def _cost_of_a_dry_run(
    program: dspy.Module, row: Row, metric: Callable[..., Any], access: Access, sharing: float
) -> Estimate:
    """The cost of one check, by running the program, with its tools, and the metric."""
    row, program = own_copy(row), with_lm(program, access.lm) if access.lm else clone(program)
    for module in modules_of(program):
        if isinstance(module, SelfConsistency):
            module.early_stop = False  # made-up votes always agree; real ones may not
        elif isinstance(module, dspy.Predict):
            mark_for(module, module.lm or dspy.settings.lm)

    def check() -> None:
        prediction = dspy.Prediction(**row.example)
        with contextlib.suppress(Exception), dspy.context(lm=access.lm or dspy.settings.lm):
            prediction = run_program(program, **row.inputs)
        Metric(metric)(row.example, prediction)

    dry_run = _DryRun(row, access, sharing)
    _without_sending(dry_run, check)
    return dry_run.estimate


def cost_from_signatures(program: dspy.Module, row: Row, access: Access, sharing: float = 1) -> Estimate:
    """The cost of one check if each predictor is called once for each vote. None of the user's code is run."""
    voters = [module for module in modules_of(program) if isinstance(module, SelfConsistency)]
    total = Estimate()
    for predictor in all_predictors(program):
        if (head := head_of(predictor)) and head.evidence == "input":
            continue
        dry_run, lm = _DryRun(row, access, sharing), access.lm or predictor.lm or dspy.settings.lm
        # Inputs that the row lacks come from the program's own code, so any text stands for them.
        signature = predictor.signature
        tools = [name for name, f in signature.input_fields.items() if f.annotation in (dspy.Tool, list[dspy.Tool])]
        for name in signature.input_fields.keys() - row.example.keys() - set(tools):
            signature = signature.with_updated_fields(name, str)
        inputs: dict[str, Any] = dry_run.made_up(signature.input_fields) | {name: [] for name in tools}
        marker = marker_for(predictor, cache, reused=True) if (cache := PromptCache.of(lm)) else None
        dry_run.predict(Call(lm, dict(predictor.config), signature, predictor.demos, inputs), marker)
        votes = math.prod(voter.n for voter in voters if predictor in all_predictors(voter))
        total += dry_run.estimate.times(votes, votes)
    return total


def error_of_metric(program: dspy.Module, row: Row, metric: Callable[..., Any], access: Access) -> Exception | None:
    """What the metric raises on this row and a prediction of the program's shape. The program is not run."""
    row = own_copy(row)
    dry_run = _DryRun(row, access)
    outputs = {name: f for each in all_predictors(program) for name, f in each.signature.output_fields.items()}
    prediction = dspy.Prediction({**({} if sole_predictor(program) else row.example), **dry_run.made_up(outputs)})
    return _without_sending(dry_run, lambda: Metric(metric)(row.example, prediction))


def metric_is_free(metric: Callable[..., Any], row: Row, prediction: dspy.Prediction, access: Access) -> bool:
    """Whether the metric scores this prediction with no error and no call to a model."""
    dry_run = _DryRun(row := own_copy(row), access)
    error = _without_sending(dry_run, lambda: Metric(metric)(row.example, prediction))
    return error is None and not dry_run.estimate.calls


@contextlib.contextmanager
def dry_runs(allowed: bool = True) -> Iterator[None]:
    """Inside, estimates may run the user's code on made-up replies, or may not. The outermost of these decides.

    Only an estimate that the user asked for allows it: their tools would act on those replies.
    """
    token = _may_dry_run.set(_may_dry_run.get(allowed))
    try:
        yield
    finally:
        _may_dry_run.reset(token)


def cost_on_row(
    program: dspy.Module, row: Row, metric: Callable[..., Any], access: Access, sharing: float = 1
) -> Estimate:
    """`sharing` is the number of checks that send the same demos."""
    if _may_dry_run.get(False):
        return _cost_of_a_dry_run(program, row, metric, access, sharing)
    return cost_from_signatures(program, row, access, sharing)


def cost_of_a_check(
    typical: Sequence[tuple[dspy.Module, Row]],
    largest: tuple[dspy.Module, Row],
    metric: Any,
    access: Access,
    sharing: float,
) -> Estimate:
    """Expected from the median of some typical checks, and bounded by the largest."""
    usual = sorted((cost_on_row(*check, metric, access, sharing) for check in typical), key=lambda each: each.tokens)
    middle, worst = usual[len(usual) // 2], cost_on_row(*largest, metric, access, sharing)
    return replace(worst, expected=middle.expected, reserved=middle.reserved)
