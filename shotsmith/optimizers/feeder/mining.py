"""FEEDER's searches on an arena in which each pool row is both a demo and a target."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from shotsmith.errors import InputError
from shotsmith.optimizers.exemplar_pool import NO_DEMOS, Arena
from shotsmith.optimizers.feeder import necessity, sufficiency
from shotsmith.optimizers.feeder.necessity import Algorithm
from shotsmith.optimizers.feeder.sufficiency import Mined
from shotsmith.optimizers.forecast import Plan, bootstrap_plan
from shotsmith.optimizers.problem import Job
from shotsmith.optimizers.settings import require_whole, require_whole_or_none
from shotsmith.optimizers.trials import Demos, Trial
from shotsmith.oracles.requests.budget import BudgetExhaustedError
from shotsmith.programs.content import demo_tokens

_TRIVIAL_SAMPLE = 30
_ASSUMED_CONTEXT = 8192
_REPLY_ROOM = 512
_LARGEST_EXHAUSTIVE_DEPTH = 3  # Algorithm 2 may try every subset of a node
_NEAREST_CHUNK = 1024


@dataclass(frozen=True)
class Mining:
    """How to mine. `Feeder`'s docstring describes each setting."""

    depth: int | None
    rounds: int
    require_gain: bool
    necessity: Algorithm | None
    necessity_rounds: int | None
    audit: bool

    def __post_init__(self) -> None:
        require_whole(1, rounds=self.rounds)
        require_whole_or_none(1, depth=self.depth, necessity_rounds=self.necessity_rounds)
        if self.necessity not in (None, *get_args(Algorithm)):
            raise InputError(f"necessity is {self.necessity!r}. Choose 'exhaustive' or 'tournament'.")
        if self.necessity == "exhaustive" and (self.depth is None or self.depth > _LARGEST_EXHAUSTIVE_DEPTH):
            raise InputError(
                "necessity='exhaustive' tries every subset of a node. "
                f"Use a depth of {_LARGEST_EXHAUSTIVE_DEPTH} or less, or necessity='tournament'."
            )

    @property
    def tree(self) -> dict[str, Any]:
        return {"depth": self.depth, "rounds": self.rounds, "require_gain": self.require_gain}

    def largest_node(self, rows: int) -> int:
        return rows if self.depth is None else min(rows, 2**self.depth)

    def plan(self, job: Job, earlier: Mined | None = None) -> Plan:
        rows = len(job.pool)
        if earlier:
            settled = len(earlier.nodes) + sum(-1 not in demos for demos in earlier.covered_by.values())
            expected = most = (rows - settled) * (1 + self.require_gain)
        else:
            expected = sufficiency.expected_checks(rows, **self.tree) + _trivial_sample(rows)
            most = sufficiency.most_checks(rows, **self.tree) + _trivial_sample(rows)
        if self.necessity and not earlier:
            size = self.largest_node(rows)
            nodes, targets = 2 * -(-rows // size), len(job.items) if job.valset_given else size * self.rounds
            expected += rows * max(1, targets // 2)
            most += nodes * necessity.most_checks(size, targets, self.necessity, self.necessity_rounds)
        traces = min(rows, most) if bootstrap_plan(job, 1).most else 0
        return Plan(*(checks + traces + self.audit * rows for checks in (expected, most)))


def _trivial_sample(rows: int) -> int:
    return min(_TRIVIAL_SAMPLE, rows // 10)  # a share of the rows, so that it stays a small part of the bill


class Mine:
    """Row ids are the pool's; a validation row's id is the pool's size plus its own. `mined` is the latest state."""

    def __init__(self, arena: Arena, mining: Mining) -> None:
        self.arena, self._mining = arena, mining
        job = self._job = arena.job
        arena.stock_whole_pool()
        self.rows = range(len(job.pool))
        labels = arena.candidate_labels
        self.labels: list[int] | None = None if labels is None else labels.tolist()
        self.mined = Mined([(row,) for row in self.rows], {})
        self._findings: dict[str, Any] = {}
        self._cut = False
        lm = job.settings.access.models_of(job.student)[0]
        listed = arena.evaluator.context_length(lm)
        context = listed or _ASSUMED_CONTEXT
        longest = max(demo_tokens(row.inputs) for row in job.pool[:1000])
        self._room = min(job.settings.max_length, context - _REPLY_ROOM - longest)
        if too_long := sum(not self._fits((row,)) for row in self.rows):
            job.notes.append(
                f"{too_long:,} rows are kept unchecked: as demos they would pass max_demo_tokens, or the model's "
                f"context, taken to be {context:,} tokens."
            )

    def dig(self, rng: np.random.Generator, earlier: Mined | None = None) -> None:
        """Mine afresh, or bring an earlier pool up to date."""
        mining = self._mining
        if earlier:
            states = sufficiency.update(
                self._passes_until_cut,
                earlier.kept,
                earlier.covered_by,
                self.rows,
                nearest=self._nearest,
                require_gain=mining.require_gain,
                labels=self.labels,
            )
        else:
            states = sufficiency.sufficiency(
                self._passes_until_cut, self.rows, rng=rng, fits=self._fits, labels=self.labels, **mining.tree
            )
        for state in states:
            self.mined = state
        if self._cut:
            raise BudgetExhaustedError
        if mining.necessity and not earlier:
            self._prune(mining.necessity, rng)
        if not (earlier or mining.require_gain):
            self._measure_trivial_share(rng)
        if mining.audit:
            self._audit()

    def _prune(self, algorithm: Algorithm, rng: np.random.Generator) -> None:
        validation = range(len(self.rows), len(self.rows) + len(self._job.items))
        for state in necessity.prune_nodes(
            self._passes,
            self.mined,
            algorithm=algorithm,
            rng=rng,
            fits=self._fits,
            max_rounds=self._mining.necessity_rounds,
            targets=validation if self._job.valset_given else None,
            labels=self.labels,
        ):
            self.mined = state

    def _in_arena(self, trials: Sequence[Trial]) -> list[Trial]:
        """The arena numbers the validation rows first."""
        items = len(self._job.items)
        return [(demos, (row + items) % (len(self.rows) + items)) for demos, row in trials]

    def _passes(self, trials: Sequence[Trial]) -> np.ndarray:
        arena = self.arena
        arena.teacher.complete([arena.candidates[row] for demos, _ in trials for row in demos])
        arena(self._in_arena(trials))
        return arena.passed(self._in_arena(trials))

    def _passes_until_cut(self, trials: Sequence[Trial]) -> np.ndarray:
        """The batch that the budget cuts still counts. A trial that was not made fails, which only keeps rows."""
        if self._cut:
            raise BudgetExhaustedError
        try:
            return self._passes(trials)
        except BudgetExhaustedError:
            self._cut = True
            return self.arena.passed(self._in_arena(trials))

    def _fits(self, demos: Demos) -> bool:
        return sum(self.arena.candidates[row].tokens for row in demos) <= self._room

    def _nearest(self, rows: Sequence[int], kept: Sequence[int]) -> list[int]:
        queries, members = (self._job.settings.embed([self._job.pool[row] for row in ids]) for ids in (rows, kept))
        chunks = np.array_split(queries, 1 + len(queries) // _NEAREST_CHUNK)
        return [kept[best] for chunk in chunks for best in (chunk @ members.T).argmax(axis=1)]

    def _measure_trivial_share(self, rng: np.random.Generator) -> None:
        """On a sample of the removed rows: how many the model gets right with no demos, which covers them for free."""
        removed = sorted(self.mined.covered_by)
        if size := min(len(removed), _trivial_sample(len(self.rows))):
            sample = rng.choice(removed, size, replace=False)
            right = int(self._passes([(NO_DEMOS, int(row)) for row in sample]).sum())
            self._findings["trivial_share"] = right / size

    def _audit(self) -> None:
        """Test the transitivity that the tree assumes: each removed row, with the kept rows that stand for it."""
        trials = sufficiency.audit_trials(self.mined, self._fits)
        right = int(self._passes(trials).sum())
        self._findings["audit"] = {"right": right, "checked": len(trials), "removed": len(self.mined.covered_by)}

    @property
    def details(self) -> dict[str, Any]:
        """The pool as it stands, for the report."""
        kept = self.mined.kept
        details: dict[str, Any] = {"pool": {"kept": len(kept), "of": len(self.rows)}}
        if not self.mined.complete:
            details["necessity"] = "incomplete"
        if self.labels is not None:
            before, after = Counter(self.labels), Counter(self.labels[row] for row in kept)
            names = enumerate(self._job.labels.values())
            details["label_balance"] = {name: f"{after[i]}/{before[i]}" for i, name in names if before[i]}
        return details | self._findings
