"""What a run found and what it cost."""

import dataclasses
import logging
from dataclasses import dataclass, field
from typing import Any

import dspy

from shotsmith.optimizers.rows import listed
from shotsmith.oracles.evaluator import UNPARSABLE, Evaluator
from shotsmith.oracles.progress import dollars

logger = logging.getLogger("shotsmith")

_STOPS = {
    "settled": "It stopped early: more checks would not tell the candidates apart.",
    "budget": "The budget set the size of the search. A larger one would search further.",
}
_DETAILS = {
    "pool": "Pool: {kept:,} of {of:,} rows kept.",
    "bootstrapped": "Bootstrapping: the teacher was right on {right:,} of {of:,} rows.",
    "audit": "Audit: {right:,} of {checked:,} removed rows are right with the kept rows that stand for them.",
    "retrieval_score": "On {rows} validation rows, retrieved demos score {retrieved:.3f} and static ones {static:.3f}.",
    "trivial_share": "Of a sample of the removed rows, {:.0%} are right with no demos at all.",
}


@dataclass(kw_only=True)
class Spending:
    calls: int = 0
    """Requests sent, retries among them."""
    cached: int = 0
    """Requests answered by the cache."""
    needed: int = 0
    """Distinct requests, cached or not: what a clean run with an empty cache would send."""
    failed: int = 0
    checks: int = 0
    tokens: int = 0
    usd: float | None = 0.0
    """None if a model of unknown price was called."""
    seconds: float = 0.0
    unanswerable: dict[str, int] = field(default_factory=dict)
    """Checks counted as wrong for having no answer, by reason."""
    stop_reason: str = "complete"
    """One of "complete", "settled" and "budget"."""
    cut_short: bool = False
    """Whether the budget refused a request. The same call then resumes from the cache."""
    notes: list[str] = field(default_factory=list)

    def account_for(self, evaluator: Evaluator) -> None:
        meter = evaluator.meter
        self.calls, self.tokens, self.usd = (
            meter.sent.calls,
            meter.sent.tokens,
            None if meter.unpriced else meter.sent.usd,
        )
        self.cached, self.needed, self.failed = meter.cached, meter.asked.calls, meter.failed
        self.checks, self.seconds, self.unanswerable = evaluator.checks, evaluator.seconds, dict(evaluator.unanswerable)
        self.notes += [
            f"{model} had no max_tokens; to bound the cost it got {limit:,}."
            for model, limit in meter.given_max_tokens.items()
        ]
        if self.unanswerable.get(UNPARSABLE, 0) > self.checks / 2:
            self.notes.append(
                "Most replies did not parse. A small model may need dspy.configure(adapter=PlainAdapter())."
            )
        if evaluator.exhausted and meter.budget.bounds_tokens and not (self.calls or self.cached):
            worst = meter.sender.last_bound
            size = f"{worst.tokens:,} tokens and {dollars(worst.usd)}"
            self.notes.append(f"Nothing was sent: one request may take {size}. Raise the cap, or lower max_tokens.")
        if evaluator.exhausted:
            self.stop_reason, self.cut_short = "budget", True
            logger.warning("The budget ran out after %d calls. The result is the best so far.", self.calls)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def _closing_lines(self) -> list[str]:
        lines = [
            f"Cost: {self.calls:,} calls, {self.cached:,} cache hits, {self.tokens:,} tokens, {dollars(self.usd)}, "
            f"{self.seconds:.0f} s."
        ]
        if self.failed:
            lines.append(f"{self.failed:,} of the calls failed. None of those was scored.")
        if self.unanswerable:
            reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.unanswerable.items())
            lines.append(f"Counted as wrong for having no answer: {reasons}.")
        if self.cut_short:
            lines.append("The budget ran out, so this is the best so far. Run it again to resume from the cache.")
        elif self.stop_reason != "complete":
            lines.append(_STOPS[self.stop_reason])
        return lines + self.notes


@dataclass(kw_only=True)
class Report(Spending):
    optimizer: str
    model: str
    demos: int = 0
    score: float | None = None
    """The result's mean score on the validation rows that chose it, so too hopeful. `compare` measures a gain."""
    items: int = 0
    """How many rows `score` rests on."""
    baselines: dict[str, float] = field(default_factory=dict)
    """Each baseline's mean score, on the rows that it shares with the result."""
    gains: dict[str, float] = field(default_factory=dict)
    """The best set's lead over each baseline on those rows."""
    improved: bool | None = None
    """Whether it leads every baseline by more than one standard error. None if they were not all checked."""
    verdict: str = ""
    labels_left_out: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    """Figures particular to the optimizer."""

    def __str__(self) -> str:
        mined_only = "pool" in self.details and not (self.verdict or self.baselines)
        lines = [f"{self.optimizer} on {self.model}" + ("." if mined_only else f": {self.demos:,} demos.")]
        if self.score is not None:
            lines.append(f"Selection score: {self.score:.3f} on {self.items} validation rows (not a held-out score).")
        lines += [
            f"  The best set scores {score + self.gains[name]:.3f} where {name} score {score:.3f}."
            for name, score in self.baselines.items()
        ]
        lines += filter(None, [self.verdict])
        if self.labels_left_out:
            lines.append(f"Labels with no demo: {listed(self.labels_left_out, most=50)}.")
        lines += [_detail(name, value) for name, value in self.details.items()]
        return "\n".join(lines + self._closing_lines())


def attach(report: Report, program: dspy.Module) -> dspy.Module:
    if isinstance(getattr(program, "report", report), Report):  # never over an attribute of the user's own
        program.report = report
    return program


def _detail(name: str, value: Any) -> str:
    if name not in _DETAILS:
        return f"{name.replace('_', ' ').capitalize()}: {_shown(value)}."
    return _DETAILS[name].format(**value) if isinstance(value, dict) else _DETAILS[name].format(value)


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return listed([f"{key} {_shown(each)}" for key, each in value.items()], most=20)
    return f"{value:.3f}" if isinstance(value, float) else str(value)
