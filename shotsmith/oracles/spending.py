"""What a run cost, and why it ended."""

import dataclasses
import logging
from dataclasses import dataclass, field
from typing import Any

from shotsmith.oracles.evaluator import Evaluator
from shotsmith.oracles.progress import dollars
from shotsmith.oracles.unanswerable import UNPARSABLE

logger = logging.getLogger("shotsmith")

_STOPS = {
    "settled": "It stopped early: more checks would not tell the candidates apart.",
    "budget": "The budget set the size of the search. A larger one would search further.",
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
    waits: int = 0
    """Times that the run waited for a batch."""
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
        sent, sender = evaluator.total.spent, evaluator.sender
        self.calls, self.tokens, self.usd = sent.calls, sent.tokens, None if sender.unpriced else sent.usd
        self.cached, self.needed, self.failed = evaluator.cache.hits, evaluator.asked.calls, sender.failed
        self.checks, self.seconds, self.unanswerable = evaluator.checks, evaluator.seconds, dict(evaluator.unanswerable)
        self.waits = evaluator.total.waits
        self.notes += [f"{error}. Such checks count as wrong." for error in evaluator.errors.values()]
        if self.unanswerable.get(UNPARSABLE, 0) > self.checks / 2:
            self.notes.append(
                "Most replies did not parse. A small model may need dspy.configure(adapter=PlainAdapter())."
            )
        if evaluator.exhausted and evaluator.room.keys() & {"usd", "tokens"} and not (self.calls or self.cached):
            worst = sender.last_bound
            size = f"{worst.tokens:,} tokens and {dollars(worst.usd)}"
            self.notes.append(f"Nothing was sent: one request may take {size}. Raise the cap, or lower max_tokens.")
        if evaluator.exhausted:
            self.stop_reason, self.cut_short = "budget", True
            logger.warning("The budget ran out after %d calls. The result is the best so far.", self.calls)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def cost_line(self) -> str:
        return (
            f"Cost: {self.calls:,} calls, {self.cached:,} cache hits, {self.tokens:,} tokens, {dollars(self.usd)}, "
            f"{self.seconds:.0f} s.{f' Waits for batches: {self.waits}.' if self.waits else ''}"
        )

    def closing_lines(self) -> list[str]:
        lines = [self.cost_line()]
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
