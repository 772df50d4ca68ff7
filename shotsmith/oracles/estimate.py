"""What a job will cost, found by rehearsing the program and the metric on made-up replies. Nothing is sent."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, get_origin

import dspy
from dspy._vendor.lm15.serde import request_to_dict
from dspy.clients.requests import build_request
from dspy.utils.callback import BaseCallback

from shotsmith.data.rows import Row
from shotsmith.oracles.escort import Escort
from shotsmith.oracles.evaluator import Access
from shotsmith.oracles.metric import Metric
from shotsmith.oracles.progress import dollars
from shotsmith.oracles.requests.budget import Budget, Cost, Halt
from shotsmith.oracles.requests.pricing import Prices
from shotsmith.programs.adapter_wrapper import AdapterWrapper, Call
from shotsmith.programs.content import as_text, rough_tokens
from shotsmith.programs.labels import closed_set
from shotsmith.programs.self_consistency import SelfConsistency
from shotsmith.programs.structure import all_predictors, clone, modules_of, run_program

_UNSEEN_TEXT = "word " * 100  # stands in for an output that the rows do not hold, such as a rationale
_LONGEST_REHEARSAL = 200  # calls; a loop that waits for a real answer would never end


@dataclass(frozen=True)
class Estimate:
    """The expected cost with an empty cache, and an upper figure. Retries of failed requests come on top."""

    expected: Cost
    upper: Cost
    priced: bool = True
    notes: tuple[str, ...] = ()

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
        return Estimate(self.expected + other.expected, self.upper + other.upper, self.priced and other.priced, notes)

    def times(self, expected_checks: int, most_checks: int) -> "Estimate":
        return Estimate(self.expected * expected_checks, self.upper * most_checks, self.priced, self.notes)

    def within(self, budget: Budget | None) -> "Estimate":
        """Cut down to what the caps let through."""
        limits = {name: cap for name, cap in (budget.limits if budget else {}).items() if name != "seconds"}
        share = min([1.0, *(cap / (getattr(self.expected, name) or cap or 1) for name, cap in limits.items())])
        expected = Cost(round(self.calls * share), round(self.tokens * share), self.expected.usd * share)
        calls, tokens, usd = (min(getattr(self.upper, n), limits.get(n, float("inf"))) for n in Cost.__slots__)
        return Estimate(expected, Cost(int(calls), int(tokens), usd), self.priced, self.notes)

    def to_dict(self) -> dict[str, Any]:
        figures = {"expected": self.expected, "upper": self.upper}
        return {
            **{
                n: {"calls": c.calls, "tokens": c.tokens, "usd": c.usd if self.priced else None}
                for n, c in figures.items()
            },
            "notes": list(self.notes),
        }

    def __str__(self) -> str:
        lines = [
            f"{title} {cost.calls:,} calls, {cost.tokens:,} tokens, {dollars(cost.usd if self.priced else None)}"
            for title, cost in (("Expected:", self.expected), ("At most: ", self.upper))
        ]
        return "\n".join([*lines, *self.notes])


class _Understudy(AdapterWrapper, BaseCallback):
    """Prices each prompt, and answers from the row. As a callback, it stops any call that goes around the adapter."""

    def __init__(self, row: Row, budget: Budget | None) -> None:
        super().__init__()
        self.estimate = Estimate(Cost(), Cost())
        self._row, self._prices = row, budget.prices if budget else {}
        self._lock = threading.Lock()

    def __call__(self, *args: Any, **kwargs: Any) -> list[dict[str, Any]]:
        lm, lm_kwargs, signature, demos, inputs = Call(*args, **kwargs)
        asked = self.inner._call_preprocess(lm, lm_kwargs, signature, inputs)
        request = build_request(lm, self.inner.format(asked, demos, inputs), lm_kwargs)
        outputs = {name: self._made_up(name, field.annotation) for name, field in signature.output_fields.items()}
        prices = Prices(lm, self._prices)
        prompt = " ".join([as_text(request.system or ""), *(message.text or "" for message in request.messages)])
        expected = prices.plain(rough_tokens(prompt), rough_tokens(as_text(outputs)))
        # DSPy's own adapters ask again, in JSON, when a reply does not parse.
        attempts = 2 if isinstance(self.inner, dspy.ChatAdapter) else 1
        upper = prices.worst(request, request_to_dict(request)) * attempts
        samples = lm_kwargs.get("n") or lm.kwargs.get("n") or 1
        with self._lock:
            self.estimate += Estimate(expected * samples, upper * samples, prices.known)
            if self.estimate.calls > _LONGEST_REHEARSAL:
                raise Halt
        return [outputs] * samples

    async def acall(self, *args: Any, **kwargs: Any) -> list[dict[str, Any]]:
        return self(*args, **kwargs)

    def on_lm_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        note = f"The program or the metric calls {instance.model} directly. Such calls are not in these figures."
        self.estimate += Estimate(Cost(), Cost(), notes=(note,))
        raise Halt

    def _made_up(self, name: str, annotation: Any) -> Any:
        if name in self._row.example:
            return self._row.example[name]
        if options := closed_set(annotation):
            return options[0]
        kind = get_origin(annotation) or annotation
        if kind is dspy.Reasoning:
            return dspy.Reasoning(content=_UNSEEN_TEXT)
        return kind() if kind in (int, float, list, dict) else _UNSEEN_TEXT


def rehearse(
    program: dspy.Module, row: Row, metric: Callable[..., Any], access: Access
) -> tuple[Estimate, Exception | None]:
    """The cost of one check, and the error that the metric raised, if it did."""
    understudy = _Understudy(row, access.budget)
    program = clone(program)
    for predictor in all_predictors(program):
        predictor.lm = access.lm or predictor.lm
    for module in modules_of(program):
        if isinstance(module, SelfConsistency):
            module.early_stop = False  # made-up votes always agree; real ones may not
    escort = Escort(_Understudy, lambda: understudy)
    escort.join(program)
    failure: list[Exception] = []

    def play() -> None:
        with dspy.context(adapter=understudy, callbacks=[understudy, escort], trace=[]), contextlib.suppress(Halt):
            prediction = dspy.Prediction(**row.example)
            with contextlib.suppress(Exception), dspy.context(lm=access.lm or dspy.settings.lm):
                prediction = run_program(program, **row.inputs)
            try:
                Metric(metric)(row.example, prediction)
            except Exception as error:
                failure.append(error)

    # On its own thread, as in a real run, so that async code works inside a notebook's event loop.
    thread = threading.Thread(target=contextvars.copy_context().run, args=(play,), daemon=True)
    thread.start()
    thread.join()
    return understudy.estimate, failure[0] if failure else None


def cost_of_a_check(
    typical: Sequence[tuple[dspy.Module, Row]], largest: tuple[dspy.Module, Row], metric: Any, access: Access
) -> Estimate:
    """Expected from the median of some typical checks, and bounded by the largest."""
    usual = sorted((rehearse(*check, metric, access)[0] for check in typical), key=lambda each: each.tokens)
    middle, worst = usual[len(usual) // 2], rehearse(*largest, metric, access)[0]
    return Estimate(middle.expected, worst.upper, worst.priced, worst.notes)
