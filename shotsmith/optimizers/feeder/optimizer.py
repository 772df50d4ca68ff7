"""FEEDER as a DSPy optimizer."""

import dataclasses
from collections.abc import Callable
from typing import Any

import dspy
import numpy as np

from shotsmith.data.rows import Row
from shotsmith.errors import InputError
from shotsmith.optimizers.base import Optimizer
from shotsmith.optimizers.bootstrap import ATTEMPTS_PER_DEMO, ATTEMPTS_PER_TRACE
from shotsmith.optimizers.exemplar_pool import Arena
from shotsmith.optimizers.feeder.mining import Mine, Mining
from shotsmith.optimizers.feeder.necessity import Algorithm
from shotsmith.optimizers.feeder.pool import Pool, row_id
from shotsmith.optimizers.feeder.query_necessity import prune_after_retrieval
from shotsmith.optimizers.feeder.sufficiency import Mined
from shotsmith.optimizers.forecast import Plan, bootstrap_plan
from shotsmith.optimizers.problem import Job
from shotsmith.optimizers.report import Report
from shotsmith.optimizers.run import Run
from shotsmith.optimizers.subsets import central_cover
from shotsmith.optimizers.trials import Demos
from shotsmith.oracles.estimate import Estimate, rehearsals
from shotsmith.oracles.evaluator import Evaluator

_STATIC_SAMPLE = 2000  # kept rows that are embedded to find central ones
_ITEMS = 20
_TRACES_PER_DEMO = 10
_MOST_DEMOS = 256  # for the estimate: a larger node outgrows the context


class Feeder(Optimizer):
    """Mines a pool of sufficient and necessary rows, by Jin et al. (ICML 2025).

    `mine` returns the pool. `compile` returns a program with `k` central members that cover the labels, or one that
    retrieves from the pool. See `Optimizer` for the shared settings.

    Args:
        depth: Levels of the sufficiency tree. One level takes at most a call a row and removes at most half of them;
            None climbs to the root.
        rounds: How many times the kept rows are reshuffled and mined again.
        require_gain: Remove a row only if the demo turns a wrong answer into a right one.
        necessity: Then prune each node with "exhaustive" (Algorithm 2) or "tournament" (Algorithm 3).
        necessity_rounds: A cap on that search's rounds. A pool that meets it is marked incomplete.
        necessity_after_retrieval: Prune each query's retrieved demos too. This costs calls at inference.
        audit: Check every removed row against the kept rows that stand for it.
    """

    def __init__(
        self,
        metric: Callable[..., Any],
        *,
        depth: int | None = 1,
        rounds: int = 1,
        require_gain: bool = False,
        necessity: Algorithm | None = None,
        necessity_rounds: int | None = None,
        necessity_after_retrieval: bool = False,
        audit: bool = False,
        **shared: Any,
    ) -> None:
        super().__init__(metric, **shared)
        if necessity_after_retrieval and not self.settings.retriever:
            raise InputError("necessity_after_retrieval needs a retriever. Pass retriever='similar', say.")
        self.mining = Mining(depth, rounds, require_gain, necessity, necessity_rounds, audit)
        self.necessity_after_retrieval = necessity_after_retrieval

    def mine(
        self,
        student: dspy.Module,
        trainset: Any = None,
        *,
        valset: Any = None,
        teacher: dspy.Module | None = None,
        update: Pool | None = None,
    ) -> Pool:
        """The rows that stand for all the others. A `valset` gives the necessity search its targets.

        With `update`, an earlier pool of today's `trainset`, only new and changed rows are checked, and those whose
        coverer is gone. An update makes no necessity search.
        """
        job = self._mining_job(student, trainset, valset, teacher)
        ids = [row_id(row.example) for row in job.pool]
        earlier = _earlier_state(update, ids)
        with self._open(job, self.mining.plan(job, earlier)) as evaluator:
            mine = Mine(Arena(job, evaluator), self.mining)
            mine.dig(np.random.default_rng(self.settings.seed), earlier)
        report = self.report = self._new_report(job)
        report.demos, report.details = len(mine.mined.kept), mine.details | mine.arena.teacher.details
        report.account_for(evaluator)
        covered_by = {ids[row]: [ids[demo] for demo in demos] for row, demos in mine.mined.covered_by.items()}
        kept = [job.pool[row].example for row in mine.mined.kept]
        return Pool(kept, covered_by, self._origin(report, evaluator), report)

    @rehearsals()
    def estimate_mining(
        self,
        student: dspy.Module,
        trainset: Any = None,
        *,
        valset: Any = None,
        teacher: dspy.Module | None = None,
        update: Pool | None = None,
    ) -> Estimate:
        """What `mine` would cost with an empty cache. It sends nothing."""
        job = self._mining_job(student, trainset, valset, teacher)
        earlier = _earlier_state(update, [row_id(row.example) for row in job.pool])
        return self._cost(job, self.mining.plan(job, earlier)).within(self.access.budget)

    def _mining_job(self, student: dspy.Module, trainset: Any, valset: Any, teacher: dspy.Module | None) -> Job:
        job = Job.of(student, self.settings, teacher)
        train = job.read(trainset, "trainset")
        validation = [] if valset is None else job.read(valset, "valset")
        if {row.key for row in train} <= {row.key for row in validation}:
            validation = []  # mining holds no rows out
        job.split(train, validation, k=1, most_items=len(validation))
        return job

    def _split(self, job: Job, train: list[Row], validation: list[Row] | None, checks: float) -> None:
        valset_serves = validation and len({row.key for row in train} - {row.key for row in validation}) >= self.k
        most_items = _ITEMS if valset_serves else min(_ITEMS, max(1, len(train) // 5))
        job.split(train, validation, k=self.k, most_items=most_items, checks=checks)
        if job.set_aside and not job.valset_given:
            job.pool, job.items = job.items + job.pool, []

    def _start(self, arena: Arena) -> Run:
        return _FeederRun(Mine(arena, self.mining), self.k, self.necessity_after_retrieval)

    def _plan(self, job: Job) -> Plan:
        mining, traces = self.mining.plan(job), bootstrap_plan(job, _TRACES_PER_DEMO * self.k)
        return Plan(mining.expected, mining.most + traces.most)

    def _demo_counts(self, job: Job) -> tuple[int, int]:
        node = self.mining.largest_node(len(job.pool))
        # The audit follows a row's coverers through every round.
        return min(node // 2, 4) or 1, max(self.k, min(node**self.mining.rounds, _MOST_DEMOS))

    def _retrieval_rows(self, job: Job) -> int:
        return len(job.pool)

    def _origin(self, report: Report, evaluator: Evaluator) -> dict[str, Any]:
        origin = super()._origin(report, evaluator)
        origin["settings"] |= dataclasses.asdict(self.mining)
        return origin


def _earlier_state(pool: Pool | None, ids: list[str]) -> Mined | None:
    """An earlier pool in today's row ids, with -1 for a row that is gone. None if none of its rows is left."""
    if pool is None:
        return None
    if not isinstance(pool, Pool):
        raise InputError(f"update is a {type(pool).__name__}. Give the Pool from mine(...) or Pool.load(...).")
    places = {name: row for row, name in enumerate(ids)}
    nodes: list[Demos] = [(places[name],) for row in pool if (name := row_id(row)) in places]
    covered = {places[r]: tuple(places.get(d, -1) for d in ds) for r, ds in pool.covered_by.items() if r in places}
    return Mined(nodes, covered) if nodes else None


class _FeederRun(Run):
    redundancy = 1.0

    def __init__(self, mine: Mine, k: int, necessity_after_retrieval: bool) -> None:
        super().__init__(mine.arena, k)
        self._mine, self._necessity_after_retrieval = mine, necessity_after_retrieval

    def search(self) -> None:
        arena, wanted = self.arena, _TRACES_PER_DEMO * self.k
        arena.require_room(arena.candidates, self.k)
        self.settings.embed(self.job.pool[:1])  # first, so that a missing encoder costs no calls
        self._mine.dig(self.rng)
        attempts = arena.teacher.attempts + ATTEMPTS_PER_TRACE * wanted
        arena.teacher.gather([arena.candidates[row] for row in self.pool()], wanted, attempts)
        arena.teacher.gather(arena.candidates, self.k, arena.teacher.attempts + ATTEMPTS_PER_DEMO * self.k)
        self.ranking = self.fallback()

    def fallback(self) -> list[Demos]:
        """The static set, from the pool as it stands. Removed rows serve only if the kept ones cannot make one."""
        candidates, labels = self.arena.candidates, self._mine.labels
        groups = (self.pool(), list(self._mine.rows))
        for group in (*([row for row in rows if candidates[row].complete] for rows in groups), *groups):
            # The pool is shuffled, so its first rows are a sample. One row of each label joins it.
            rare = {labels[row]: row for row in group}.values() if labels else ()
            rows = list(dict.fromkeys([*group[:_STATIC_SAMPLE], *rare]))
            if self.arena.has_room([candidates[row] for row in rows], self.k):
                break
        self.arena.require_room([candidates[row] for row in rows], self.k)
        chosen = central_cover(
            self.settings.embed([self.job.pool[row] for row in rows]),
            self.k,
            labels and [labels[row] for row in rows],
            lengths=[candidates[row].tokens for row in rows],
            max_length=self.settings.max_length,
        )
        return [tuple(rows[position] for position in chosen)]

    def pool(self) -> list[int]:
        return self._mine.mined.kept

    def conclude(self, report: Report) -> None:
        self.details = self._mine.details | self.details
        super().conclude(report)

    def program(self, origin: dict[str, Any]) -> dspy.Module:
        compiled = super().program(origin)
        if self._necessity_after_retrieval and self.settings.retriever:
            prune_after_retrieval(compiled, self._mine, self.retrieval_order)
        return compiled
