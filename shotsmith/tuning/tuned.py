"""What `finetune` returns."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal

from shotsmith.models.local import LocalLM
from shotsmith.optimizers.feeder.pool import Pool
from shotsmith.oracles.compare import Comparison


@dataclass(frozen=True)
class MiningStep:
    iteration: int
    rows: int
    kept: int
    calls: int
    cached: int
    tokens: int
    seconds: float
    kind: Literal["mine"] = "mine"

    def __str__(self) -> str:
        return f"mined {self.kept:,} of {self.rows:,} rows with {self.calls:,} calls and {self.cached:,} cache hits"


@dataclass(frozen=True)
class TuningStep:
    iteration: int
    rows: int
    updates: int
    first_loss: float
    """The mean loss of an answer token over the first tenth of the updates."""
    last_loss: float
    seconds: float
    kind: Literal["tune"] = "tune"

    def __str__(self) -> str:
        losses = f"{self.first_loss:.3f} to {self.last_loss:.3f}"
        return f"tuned on {self.rows:,} rows in {self.updates:,} updates, training loss {losses}"


def read_step(stored: dict[str, Any]) -> MiningStep | TuningStep:
    return MiningStep(**stored) if stored["kind"] == "mine" else TuningStep(**stored)


@dataclass
class Tuned:
    lm: LocalLM
    """The tuned model, with the original's settings."""
    pools: list[Pool]
    """One for each iteration."""
    steps: list[MiningStep | TuningStep]
    resumed: int = 0
    """How many of the steps an earlier run had finished."""
    test: Comparison | None = None
    """The programs "before" and "after" on the testset."""
    cut_short: bool = False
    """Whether the budget ran out. The same call then resumes."""
    notes: list[str] = field(default_factory=list)

    @property
    def stop_reason(self) -> str:
        return "budget" if self.cut_short else "complete"

    @property
    def calls(self) -> int:
        """Requests sent by this run."""
        mining = sum(step.calls for step in self.steps[self.resumed :] if isinstance(step, MiningStep))
        return mining + (self.test.calls if self.test else 0)

    def to_dict(self) -> dict[str, Any]:
        return {
            "model": self.lm.model,
            "calls": self.calls,
            "stop_reason": self.stop_reason,
            "cut_short": self.cut_short,
            "resumed": self.resumed,
            "steps": [dataclasses.asdict(step) for step in self.steps],
            "test": None if self.test is None else self.test.to_dict(),
            "notes": self.notes,
        }

    def __str__(self) -> str:
        lines = [
            f"Iteration {step.iteration}: {step}, {step.seconds:.0f} s{' (in an earlier run)' * (i < self.resumed)}."
            for i, step in enumerate(self.steps)
        ]
        lines += self.notes
        if self.test is None or not self.test.rows:
            lines.append("No rows were tested, so no gain is claimed.")
        else:
            lines.append(f"\nHeld-out test. {self.test.table()}")
            if unanswerable := sum(self.test.unanswerable.values()):
                lines.append(f"{unanswerable:,} replies had no usable answer, and count as wrong.")
        if self.cut_short:
            lines.append("The budget ran out, and this is the model so far. Run it again to resume.")
        return "\n".join(lines)
