"""The kinds of prompt that Auto chooses among, as plans."""

import copy
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shotsmith.data.rows import Row
from shotsmith.optimizers import uncertainty
from shotsmith.optimizers.auto.search import PromptKind
from shotsmith.optimizers.bootstrap import Exemplar
from shotsmith.optimizers.exemplar_pool import KEPT_SETS, ExemplarPool
from shotsmith.optimizers.feeder.mining import Miner, Mining
from shotsmith.optimizers.problem import Problem
from shotsmith.optimizers.scorer import Scorer
from shotsmith.optimizers.trials import Demos
from shotsmith.programs.plan import Plan

MANY = 4
"""Times the usual number of demos."""

_FEW_RETRIEVED = 2
_MINING_SHARE = 0.25  # of the checks left: a FEEDER pool is tried only where it costs no more
_FEWEST_TO_MINE = 50


class Candidate(NamedTuple):
    kind: PromptKind
    plan: Plan
    ids: Demos = ()
    """The static demos that its prompt shows."""
    rows: Sequence[Row] = ()
    """The rows that those were made from."""


def candidates(
    problem: Problem, evaluate: Scorer, pool: ExemplarPool, rng: np.random.Generator, *, exact_size: bool, heads: bool
) -> Iterator[Candidate]:
    """In order of promise. Static sets come from `pool`, and retrieval from every row that may be a demo."""
    k, rows = problem.k, problem.train + ([] if problem.valset_given else problem.validation)
    first, second, third = (pool.covering(pool.random_set(rng)) for _ in range(3))
    everything = ExemplarPool(problem, evaluate, _with_rows(pool.exemplars, rows, problem))

    def retrieving(source: ExemplarPool, ids: Sequence[int], size: int = k, after: Demos = ()) -> Plan:
        retrieval = source.retrieval(ids, problem.retriever or "similar", size, after_static=bool(after))
        return pool.plan(after or first).replace(retrieval=retrieval)

    def showing(kind: PromptKind, static: Demos, plan: Plan | None = None) -> Candidate:
        return Candidate(kind, plan or pool.plan(static), static, [row for i in static if (row := pool[i].row)])

    ids: Sequence[int] = range(len(everything))
    if problem.retriever in uncertainty.METHODS:
        ids = uncertainty.ranked(problem, evaluate, {index: everything[index].row for index in ids[: KEPT_SETS * k]})
    if problem.retriever:
        yield Candidate("retrieved", retrieving(everything, ids))
        return
    own = problem.current.replace(heads={})  # the user's demos may gain from a head
    if own != problem.blank:
        yield Candidate("retrieved" if own.retrieval else "static", own)
    if own == problem.blank or own.retrieval:
        yield showing("static", first)
    yield Candidate("retrieved", retrieving(everything, ids))
    yield Candidate("none", problem.blank)
    if not exact_size and len(many := pool.random_set(rng, min(MANY * k, len(pool)))) >= 2 * k:
        yield showing("many", many)
    if not (heads or exact_size) and len(ids) > 4 * k:
        yield Candidate("retrieved", retrieving(everything, ids, 2 * k))
    # With no head, a pool's small lead over all the rows could not be seen.
    may_mine = heads and len(everything) == len(rows) and not evaluate.by_batch
    if may_mine and _FEWEST_TO_MINE <= len(rows) <= _MINING_SHARE * evaluate.checks_left():
        on_all_rows = copy.copy(problem)
        on_all_rows.train = rows
        miner = Miner(on_all_rows, evaluate, Mining())
        miner.run(rng)
        yield Candidate("retrieved", retrieving(miner.pool, miner.kept))
    yield showing("static", second)
    if static := first[:-_FEW_RETRIEVED] if exact_size else first:
        yield showing("mixed", static, retrieving(everything, ids, _FEW_RETRIEVED, static))
    yield showing("static", third)


def _with_rows(exemplars: list[Exemplar], rows: list[Row], problem: Problem) -> list[Exemplar]:
    """The exemplars, and every other row that is a demo as it stands."""
    known = {each.row.key for each in exemplars if each.row}
    others = (Exemplar.of(row, problem.signatures) for row in rows if row.key not in known)
    return [*exemplars, *(each for each in others if each.complete and each.tokens <= problem.max_length)]
