"""FEEDER's searches on an arena in which each pool row is both a demo and a target."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from shotsmith.optimizers.arena import NO_DEMOS, Arena
from shotsmith.optimizers.candidates import Candidate
from shotsmith.optimizers.search.checks import Demos, Trial
from shotsmith.optimizers.search.sufficiency import Mined, audit_trials
from shotsmith.oracles.endpoint import identity
from shotsmith.programs.content import demo_tokens

TRIVIAL_SAMPLE = 30
_ASSUMED_CONTEXT = 8192
_REPLY_ROOM = 512


class Mine:
    """Row ids are the pool's; a validation row's id is the pool's size plus its own. `mined` is the latest state."""

    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        job = arena.job
        arena.candidates = [Candidate.from_row(row, job) for row in job.pool]
        arena.items = job.items + job.pool
        self.rows = range(len(job.pool))
        self.validation = range(len(job.pool), len(arena.items))
        labels = arena.candidate_labels
        self.labels: list[int] | None = None if labels is None else labels.tolist()
        self.mined = Mined([(row,) for row in self.rows], {})
        lm = arena.oracle.access.models_of(job.student)[0]
        listed = arena.oracle.gate.endpoint(lm, identity(lm)).tariff.context_length
        context = getattr(lm, "context_length", None) or listed or _ASSUMED_CONTEXT
        longest = max(demo_tokens(row.inputs) for row in job.pool[:1000])
        self._room = min(arena.max_length, context - _REPLY_ROOM - longest)

    def passes(self, trials: Sequence[Trial]) -> np.ndarray:
        arena = self.arena
        arena.teacher.complete([arena.candidates[row] for demos, _ in trials for row in demos])
        offset = len(self.validation)
        return arena.passes([(demos, (row + offset) % len(arena.items)) for demos, row in trials])

    def fits(self, demos: Demos) -> bool:
        return sum(self.arena.candidates[row].tokens for row in demos) <= self._room

    def measure_trivial_share(self, rng: np.random.Generator) -> None:
        """On a sample of the removed rows: how many the model gets right with no demos, which covers them for free."""
        removed = sorted(self.mined.covered_by)
        # A share of the rows, so that the figure stays a small part of the bill.
        if size := min(len(removed), TRIVIAL_SAMPLE, len(self.rows) // 10):
            sample = rng.choice(removed, size, replace=False)
            right = int(self.passes([(NO_DEMOS, int(row)) for row in sample]).sum())
            self.arena.details["trivial_share"] = right / size
            self.arena.details["trivial_share_from"] = f"{size} removed rows, asked with no demos"

    def audit(self) -> None:
        """Test the transitivity that the tree assumes: each removed row, with the kept rows that stand for it."""
        trials = audit_trials(self.mined, self.fits)
        right = int(self.passes(trials).sum())
        self.arena.details["audit"] = {"right": right, "checked": len(trials), "removed": len(self.mined.covered_by)}

    def describe(self) -> None:
        kept, details = self.mined.kept, self.arena.details
        details["pool"] = {"kept": len(kept), "of": len(self.rows)}
        if not self.mined.complete:
            details["necessity"] = "incomplete"
        if self.labels is not None:
            before, after = Counter(self.labels), Counter(self.labels[row] for row in kept)
            names = enumerate(self.arena.job.labels.values())
            details["label_balance"] = {name: f"{after[i]}/{before[i]}" for i, name in names if before[i]}
