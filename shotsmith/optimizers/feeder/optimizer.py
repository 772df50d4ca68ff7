"""FEEDER as a DSPy optimizer."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import dspy
import numpy as np

from shotsmith.data.splits import disjoint, split
from shotsmith.errors import InputError
from shotsmith.optimizers.allowance import Allowance
from shotsmith.optimizers.base import Optimizer
from shotsmith.optimizers.bootstrap import ATTEMPTS_PER_DEMO, ATTEMPTS_PER_TRACE
from shotsmith.optimizers.feeder.mining import Miner, Mining
from shotsmith.optimizers.feeder.pool import Pool, row_id
from shotsmith.optimizers.feeder.query_necessity import prune_after_retrieval
from shotsmith.optimizers.feeder.sufficiency import Mined
from shotsmith.optimizers.forecast import Workload, bootstrapping
from shotsmith.optimizers.problem import Problem
from shotsmith.optimizers.scorer import Scorer
from shotsmith.optimizers.trials import Demos
from shotsmith.optimizers.uncertainty import ranking_checks
from shotsmith.oracles.estimate import Estimate, dry_runs
from shotsmith.oracles.tracking import traced_only_with
from shotsmith.programs.plan import Plan

_TRACES_PER_DEMO = 10
_REDUNDANCY = 1.0  # the paper's eta, for "diverse"


@dataclass(eq=False, repr=False, kw_only=True)
class Feeder(Mining, Optimizer):
    """Mines a pool of sufficient and necessary rows, by Jin et al. (ICML 2025).

    `mine` returns the pool. `compile` returns a program with `k` central members that cover the labels, or one that
    retrieves from the pool. See `Mining` for the settings of the searches, and `Optimizer` for the shared ones.

    Args:
        necessity_after_retrieval: Prune each query's retrieved demos too. This costs calls at inference.
    """

    necessity_after_retrieval: bool = False
    checks: None = field(default=None, init=False)  # they follow from the rows

    def __post_init__(self) -> None:
        self.k = self.usual_k if self.k is None else self.k
        Optimizer.__post_init__(self)
        Mining.__post_init__(self)
        if self.necessity_after_retrieval and not self.retriever:
            raise InputError("necessity_after_retrieval needs a retriever. Pass retriever='similar', say.")

    def workload(self, problem: Problem) -> Workload:
        ranking = ranking_checks(problem, len(problem.train))
        traces = bootstrapping(problem, _TRACES_PER_DEMO * problem.k)
        return self.mining_workload(problem).plus(Workload(ranking, ranking + traces.most))

    def search(self, problem: Problem, evaluate: Scorer, rng: np.random.Generator) -> Iterator[list[Plan]]:
        miner, wanted = Miner(problem, evaluate, self), _TRACES_PER_DEMO * problem.k
        pool, teacher = miner.pool, miner.pool.teacher
        pool.require_room(pool.exemplars, problem.k)
        problem.embed(problem.train[:1])  # first, so that a missing encoder costs no calls
        with evaluate.until_exhausted():
            miner.run(rng)
            teacher.gather([pool[row] for row in miner.kept], wanted, teacher.attempts + ATTEMPTS_PER_TRACE * wanted)
            teacher.gather(pool.exemplars, problem.k, teacher.attempts + ATTEMPTS_PER_DEMO * problem.k)
        problem.details |= miner.details
        if self.necessity_after_retrieval:
            access = replace(evaluate.access, batch=False)  # a deployed query cannot wait for a batch
            problem.finish = functools.partial(prune_after_retrieval, problem, miner, self.metric, access)
        return pool.ranked_plans([[miner.static_set()]], among=miner.kept, redundancy=_REDUNDANCY)

    @traced_only_with("log_traces_from_compile")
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
        stand-ins are gone. An update makes no necessity search.
        """
        problem = self._mining_problem(student, trainset, valset, teacher)
        ids = [row_id(row.example) for row in problem.train]
        earlier = _earlier_state(update, ids)
        with self._open(problem, self.mining_workload(problem, earlier)) as evaluator:
            miner = Miner(problem, Scorer(problem, evaluator, Allowance()), self)
            miner.run(np.random.default_rng(self.seed), earlier)
        problem.details |= miner.details
        report = self._report(problem, evaluator)
        report.demos = len(miner.kept)
        covered_by = {ids[row]: [ids[demo] for demo in demos] for row, demos in miner.covered_by.items()}
        kept = [problem.train[row].example for row in miner.kept]
        return Pool(kept, covered_by, self._origin(report, evaluator), report)

    @dry_runs()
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
        problem = self._mining_problem(student, trainset, valset, teacher)
        earlier = _earlier_state(update, [row_id(row.example) for row in problem.train])
        return self._cost(problem, self.mining_workload(problem, earlier)).within(self.budget)

    def _mining_problem(self, student: dspy.Module, trainset: Any, valset: Any, teacher: dspy.Module | None) -> Problem:
        """Mining holds no rows out."""
        problem = self._read(student, trainset, valset, teacher)
        covers_all = {row.key for row in problem.train} <= {row.key for row in problem.validation}
        train, targets = disjoint(problem.train, [] if covers_all else problem.validation, 1, problem.notes)
        rows = split(train, targets, k=1, size=len(targets or ()), spare=lambda _: 0, seed=self.seed)
        problem.train, problem.validation, problem.valset_given = rows.train, rows.validation, bool(targets)
        return problem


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
