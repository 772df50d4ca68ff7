"""FEEDER's searches on a problem in which each training row is both a demo and a target."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from shotsmith.errors import InputError, require_whole, require_whole_or_none
from shotsmith.optimizers.bootstrap import Exemplar
from shotsmith.optimizers.exemplar_pool import ExemplarPool
from shotsmith.optimizers.feeder import necessity, sufficiency
from shotsmith.optimizers.feeder.necessity import Algorithm
from shotsmith.optimizers.feeder.sufficiency import Mined
from shotsmith.optimizers.forecast import Workload, bootstrapping
from shotsmith.optimizers.problem import Problem
from shotsmith.optimizers.scorer import Scorer
from shotsmith.optimizers.subsets import central_cover
from shotsmith.optimizers.trials import Demos, Trial
from shotsmith.oracles.requests.budget import BudgetExhaustedError
from shotsmith.programs.content import demo_tokens

_TRIVIAL_SAMPLE = 30
_ASSUMED_CONTEXT = 8192
_REPLY_ROOM = 512
_LARGEST_EXHAUSTIVE_DEPTH = 3  # Algorithm 2 may try every subset of a node
_NEAREST_CHUNK = 1024
_STATIC_SAMPLE = 2000  # kept rows that are embedded to find central ones
_MOST_DEMOS = 256  # for the estimate: a larger node outgrows the context


@dataclass(eq=False, repr=False, kw_only=True)
class Mining:
    """The settings of FEEDER's searches.

    Args:
        depth: Levels of the sufficiency tree. One level takes at most a call a row and removes at most half of them;
            None climbs to the root.
        rounds: How many times the kept rows are reshuffled and mined again.
        require_gain: Remove a row only if the demo turns a wrong answer into a right one.
        necessity: Then prune each node with "exhaustive" (Algorithm 2) or "tournament" (Algorithm 3).
        necessity_rounds: A cap on that search's rounds. A pool that meets it is marked incomplete.
        audit: Check every removed row against the kept rows that stand for it.
    """

    depth: int | None = 1
    rounds: int = 1
    require_gain: bool = False
    necessity: Algorithm | None = None
    necessity_rounds: int | None = None
    audit: bool = False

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

    def mining_workload(self, problem: Problem, earlier: Mined | None = None) -> Workload:
        rows = len(problem.train)
        size = rows if self.depth is None else min(rows, 2**self.depth)  # of the largest node
        if earlier:
            settled = len(earlier.nodes) + sum(-1 not in demos for demos in earlier.covered_by.values())
            expected = most = (rows - settled) * (1 + self.require_gain)
        else:
            expected = sufficiency.expected_checks(rows, **self.tree) + _trivial_sample(rows)
            most = sufficiency.most_checks(rows, **self.tree) + _trivial_sample(rows)
        if self.necessity and not earlier:
            nodes = 2 * -(-rows // size)
            targets = len(problem.validation) if problem.valset_given else size * self.rounds
            expected += rows * max(1, targets // 2)
            most += nodes * necessity.most_checks(size, targets, self.necessity, self.necessity_rounds)
        extra = (min(rows, most) if bootstrapping(problem, 1).most else 0) + self.audit * rows
        # The audit follows a row's stand-ins through every round.
        most_demos = max(problem.k, min(size**self.rounds, _MOST_DEMOS))
        return Workload(expected + extra, most + extra, min(size // 2, 4) or 1, most_demos)


def _trivial_sample(rows: int) -> int:
    return min(_TRIVIAL_SAMPLE, rows // 10)  # a share of the rows, so that it stays a small part of the bill


class Miner:
    """Ids number the training rows and then the validation rows. It always has a pool, wherever the budget ends."""

    def __init__(self, problem: Problem, evaluate: Scorer, mining: Mining) -> None:
        self._problem, self._evaluate, self._mining = problem, evaluate, mining
        self.pool = ExemplarPool(problem, evaluate, [Exemplar.of(row, problem.signatures) for row in problem.train])
        self._rows, self._targets = range(len(problem.train)), problem.train + problem.validation
        labels = self.pool.labels
        self._labels: list[int] | None = None if labels is None else labels.tolist()
        self.mined = Mined([(row,) for row in self._rows], {})
        self._findings: dict[str, Any] = {}
        context = evaluate.context_length() or _ASSUMED_CONTEXT
        longest = max(demo_tokens(row.inputs) for row in problem.train[:1000])
        self._room = min(problem.max_length, context - _REPLY_ROOM - longest)
        if too_long := sum(not self._fits((row,)) for row in self._rows):
            problem.notes.append(
                f"{too_long:,} rows are kept unchecked: as demos they would pass max_demo_tokens, or the model's "
                f"context, taken to be {context:,} tokens."
            )

    @property
    def kept(self) -> list[int]:
        return self.mined.kept

    @property
    def covered_by(self) -> dict[int, Demos]:
        return self.mined.covered_by

    def run(self, rng: np.random.Generator, earlier: Mined | None = None) -> None:
        """Mine afresh, or bring an earlier pool up to date."""
        mining, passes, labels = self._mining, self._passes_until_cut, self._labels
        chunk = len(self._rows) if self._evaluate.by_batch else sufficiency.CHUNK
        if self._evaluate.by_batch and not earlier:  # one wait for all the traces, in place of one before each step
            with self._evaluate.until_exhausted():
                self.pool.teacher.complete(self.pool.exemplars)
        if earlier:
            rules: dict[str, Any] = {"nearest": self._nearest, "require_gain": mining.require_gain, "labels": labels}
            states = sufficiency.update(passes, earlier.kept, earlier.covered_by, self._rows, chunk=chunk, **rules)
        else:
            states = sufficiency.sufficiency(
                passes, self._rows, rng=rng, fits=self._fits, labels=labels, chunk=chunk, **mining.tree
            )
        for state in states:
            self.mined = state
        self._stop_if_exhausted()
        if mining.necessity and not earlier:
            self._prune(mining.necessity, rng)
        if not (earlier or mining.require_gain) and self._evaluate.rounds_left > 0:
            self._measure_trivial_share(rng)
        if mining.audit:
            self._audit()

    def static_set(self) -> Demos:
        """Central members of the pool as it stands. Removed rows serve only if the kept ones cannot make a set."""
        problem, pool, labels = self._problem, self.pool, self._labels
        groups = (self.kept, list(self._rows))
        for group in (*([row for row in rows if pool[row].complete] for rows in groups), *groups):
            # The rows are shuffled, so the first are a sample. One row of each label joins it.
            rare = {labels[row]: row for row in group}.values() if labels else ()
            rows = list(dict.fromkeys([*group[:_STATIC_SAMPLE], *rare]))
            if pool.has_room([pool[row] for row in rows], problem.k):
                break
        pool.require_room([pool[row] for row in rows], problem.k)
        chosen = central_cover(
            problem.embed([problem.train[row] for row in rows]),
            problem.k,
            labels and [labels[row] for row in rows],
            lengths=[pool[row].tokens for row in rows],
            max_length=problem.max_length,
        )
        return tuple(rows[position] for position in chosen)

    def _prune(self, algorithm: Algorithm, rng: np.random.Generator) -> None:
        for state in necessity.prune_nodes(
            self._passes,
            self.mined,
            algorithm=algorithm,
            rng=rng,
            fits=self._fits,
            max_rounds=self._mining.necessity_rounds,
            targets=range(len(self._rows), len(self._targets)) if self._problem.valset_given else None,
            labels=self._labels,
        ):
            self.mined = state

    def _passes(self, trials: Sequence[Trial]) -> np.ndarray:
        passed = self._passes_until_cut(trials)
        self._stop_if_exhausted()
        return passed

    def _passes_until_cut(self, trials: Sequence[Trial]) -> np.ndarray:
        """The batch that the budget cuts still counts. A trial that was not made fails, which only keeps rows."""
        pool, evaluate = self.pool, self._evaluate
        self._stop_if_exhausted()
        with evaluate.until_exhausted():
            pool.teacher.complete([pool[row] for demos, _ in trials for row in demos])
        checks = pool.checks(trials, self._targets)
        with evaluate.until_exhausted():
            evaluate([] if evaluate.exhausted else checks)
        results = (evaluate.result(*check) for check in checks)
        return np.array([bool(result and result.score >= self._problem.threshold) for result in results], dtype=bool)

    def _stop_if_exhausted(self) -> None:
        if self._evaluate.exhausted:
            raise BudgetExhaustedError

    def _fits(self, demos: Demos) -> bool:
        return sum(self.pool[row].tokens for row in demos) <= self._room

    def _nearest(self, rows: Sequence[int], kept: Sequence[int]) -> list[int]:
        queries, members = (self._problem.embed([self._targets[row] for row in ids]) for ids in (rows, kept))
        chunks = np.array_split(queries, 1 + len(queries) // _NEAREST_CHUNK)
        return [kept[best] for chunk in chunks for best in (chunk @ members.T).argmax(axis=1)]

    def _measure_trivial_share(self, rng: np.random.Generator) -> None:
        """On a sample of the removed rows: how many the model gets right with no demos, which covers them for free."""
        removed = sorted(self.covered_by)
        if size := min(len(removed), _trivial_sample(len(self._rows))):
            sample = rng.choice(removed, size, replace=False)
            self._findings["trivial_share"] = int(self._passes([((), int(row)) for row in sample]).sum()) / size

    def _audit(self) -> None:
        """Test the transitivity that the tree assumes: each removed row, with the kept rows that stand for it."""
        trials = sufficiency.audit_trials(self.mined, self._fits)
        right = int(self._passes(trials).sum())
        self._findings["audit"] = {"right": right, "checked": len(trials), "removed": len(self.covered_by)}

    @property
    def details(self) -> dict[str, Any]:
        """The pool as it stands, for the report."""
        details: dict[str, Any] = {"pool": {"kept": len(self.kept), "of": len(self._rows)}}
        if not self.mined.complete:
            details["necessity"] = "incomplete"
        if self._labels is not None:
            before, after = Counter(self._labels), Counter(self._labels[row] for row in self.kept)
            names = enumerate(self._problem.labels.spellings.values())
            details["label_balance"] = {name: f"{after[i]}/{before[i]}" for i, name in names if before[i]}
        return details | self._findings
