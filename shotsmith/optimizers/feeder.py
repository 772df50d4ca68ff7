"""FEEDER as a DSPy optimizer."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, get_args

import dspy
import numpy as np

from shotsmith.errors import InputError
from shotsmith.optimizers.arena import Arena
from shotsmith.optimizers.base import BASELINE_ITEMS, Optimizer, Plan, require_whole
from shotsmith.optimizers.job import Job
from shotsmith.optimizers.mine import TRIVIAL_SAMPLE, Mine
from shotsmith.optimizers.pool import Pool, row_id
from shotsmith.optimizers.query_necessity import prune_after_retrieval
from shotsmith.optimizers.report import Report
from shotsmith.optimizers.search import necessity, sufficiency
from shotsmith.optimizers.search.checks import Demos
from shotsmith.optimizers.search.subsets import central_cover
from shotsmith.oracles.estimate import Estimate

_STATIC_SAMPLE = 2000  # kept rows that are embedded to find central ones
_LARGEST_EXHAUSTIVE_DEPTH = 3  # Algorithm 2 may try every subset of a node
_NEAREST_CHUNK = 1024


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

    redundancy = 1.0
    yields_to_baselines = False

    def __init__(
        self,
        metric: Callable[..., Any],
        *,
        depth: int | None = 1,
        rounds: int = 1,
        require_gain: bool = False,
        necessity: necessity.Algorithm | None = None,
        necessity_rounds: int | None = None,
        necessity_after_retrieval: bool = False,
        audit: bool = False,
        **shared: Any,
    ) -> None:
        super().__init__(metric, **shared)
        self.k, self.depth, self.rounds, self.require_gain = self._size, depth, rounds, require_gain
        self.necessity, self.necessity_rounds = necessity, necessity_rounds
        self.necessity_after_retrieval, self.audit = necessity_after_retrieval, audit
        self._check_settings()

    def _check_settings(self) -> None:
        optional = {"depth": self.depth, "necessity_rounds": self.necessity_rounds}
        require_whole(1, rounds=self.rounds, **{name: value for name, value in optional.items() if value is not None})
        if self.necessity not in (None, *get_args(necessity.Algorithm)):
            raise InputError(f"necessity is {self.necessity!r}. Choose 'exhaustive' or 'tournament'.")
        if self.necessity == "exhaustive" and (self.depth or 99) > _LARGEST_EXHAUSTIVE_DEPTH:
            raise InputError("necessity='exhaustive' tries every subset of a node. Use depth <= 3, or 'tournament'.")
        if self.necessity_after_retrieval and not self.retriever:
            raise InputError("necessity_after_retrieval needs a retriever. Pass retriever='similar', say.")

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
        coverer is gone.
        """
        job = self._prepare_mining(student, trainset, valset, teacher)
        report = self._new_report(job)
        ids = [row_id(row.example) for row in job.pool]
        earlier = self._earlier_state(update, ids)
        with self._open(job, self._mining_plan(job, earlier)) as oracle:
            mine = Mine(self._arena(job, oracle))
            self._dig(mine, np.random.default_rng(self.seed), earlier)
        mine.describe()
        report.demos = len(mine.mined.kept)
        self._close_report(report, mine.arena, None)
        covered_by = {ids[row]: [ids[demo] for demo in demos] for row, demos in mine.mined.covered_by.items()}
        return Pool([job.pool[row].example for row in mine.mined.kept], covered_by, self._origin(report), report)

    def estimate_mining(
        self, student: dspy.Module, trainset: Any = None, *, valset: Any = None, update: Pool | None = None
    ) -> Estimate:
        """What `mine` would cost with an empty cache. It sends nothing."""
        job = self._prepare_mining(student, trainset, valset, None)
        earlier = self._earlier_state(update, [row_id(row.example) for row in job.pool])
        return self._cost(job, self._mining_plan(job, earlier)).within(self.access.budget)

    def _prepare_mining(self, student: dspy.Module, trainset: Any, valset: Any, teacher: dspy.Module | None) -> Job:
        self.access.models_of(student)
        job = Job.of(student, self.predictors, teacher)
        train = job.read(trainset, "trainset", self.metric, self.access)
        validation = [] if valset is None else job.read(valset, "valset", self.metric, self.access)
        job.split(train, validation, k=1, most_items=len(validation), seed=self.seed)
        return job

    @staticmethod
    def _earlier_state(pool: Pool | None, ids: list[str]) -> sufficiency.Mined | None:
        """An earlier pool in today's row ids, with -1 for a row that is gone. None if none of its rows is left."""
        if pool is None:
            return None
        if not isinstance(pool, Pool):
            raise InputError(f"update is a {type(pool).__name__}. Give the Pool from mine(...) or Pool.load(...).")
        places = {name: row for row, name in enumerate(ids)}
        nodes: list[Demos] = [(places[name],) for row in pool if (name := row_id(row)) in places]
        covered = {places[r]: tuple(places.get(d, -1) for d in ds) for r, ds in pool.covered_by.items() if r in places}
        return sufficiency.Mined(nodes, covered) if nodes else None

    def _dig(self, mine: Mine, rng: np.random.Generator, earlier: sufficiency.Mined | None = None) -> None:
        shared: dict[str, Any] = {"require_gain": self.require_gain, "labels": mine.labels}
        if earlier:
            states = sufficiency.update(
                mine.passes, earlier.kept, earlier.covered_by, mine.rows, nearest=self._nearest(mine), **shared
            )
        else:
            states = sufficiency.sufficiency(
                mine.passes, mine.rows, depth=self.depth, rounds=self.rounds, rng=rng, fits=mine.fits, **shared
            )
        for state in states:
            mine.mined = state
        if self.necessity:
            for state in necessity.prune_nodes(
                mine.passes,
                mine.mined,
                algorithm=self.necessity,
                rng=rng,
                fits=mine.fits,
                max_rounds=self.necessity_rounds,
                targets=mine.validation if mine.arena.job.valset_given and mine.validation else None,
                labels=mine.labels,
            ):
                mine.mined = state
        if not (earlier or self.require_gain):
            mine.measure_trivial_share(rng)
        if self.audit:
            mine.audit()

    def _nearest(self, mine: Mine) -> Callable[[Sequence[int], Sequence[int]], list[int]]:
        def nearest(rows: Sequence[int], kept: Sequence[int]) -> list[int]:
            queries, members = (self._embed([mine.arena.job.pool[row] for row in ids]) for ids in (rows, kept))
            chunks = np.array_split(queries, 1 + len(queries) // _NEAREST_CHUNK)
            return [kept[best] for chunk in chunks for best in (chunk @ members.T).argmax(axis=1)]

        return nearest

    def _validation_size(self, rows: int, valset_given: bool) -> int:
        return BASELINE_ITEMS if valset_given else min(BASELINE_ITEMS, max(1, rows // 5))

    def _mining_plan(self, job: Job, earlier: sufficiency.Mined | None = None) -> Plan:
        rows = len(job.pool)
        tree: dict[str, Any] = {"depth": self.depth, "rounds": self.rounds, "require_gain": self.require_gain}
        expected, most = sufficiency.expected_checks(rows, **tree), sufficiency.most_checks(rows, **tree)
        if earlier:
            settled = len(earlier.nodes) + sum(-1 not in demos for demos in earlier.covered_by.values())
            expected = most = (rows - settled) * (1 + self.require_gain)
        extra = (0 if earlier else min(TRIVIAL_SAMPLE, rows // 10)) + self.audit * rows
        if self._bootstrap_plan(job, 1).most:
            extra += min(rows, most + self._size)
        if self.necessity:
            size = self._node_size(job)
            nodes, targets = -(-rows // size) * 2, len(job.items) if job.valset_given else size
            expected += rows * max(1, targets // 2)
            most += nodes * necessity.most_checks(size, targets, self.necessity, self.necessity_rounds)
        return Plan(expected + extra, most + extra)

    def _plan(self, job: Job) -> Plan:
        static = len(job.items) + self._bootstrap_plan(job, self._size).most * 10
        return Plan(*(checks + static for checks in self._mining_plan(job)))

    def _node_size(self, job: Job) -> int:
        return min(len(job.pool), 2 ** (self.depth or 30))

    def _demo_counts(self, job: Job) -> tuple[int, int]:
        return min(self._node_size(job) // 2, 4) or 1, max(self._size, min(self._node_size(job), 256))

    def _retrieval_rows(self, job: Job) -> int:
        return len(job.pool)

    def _search(self, arena: Arena, rng: np.random.Generator) -> Iterator[list[Demos]]:
        mine = arena.mine = Mine(arena)
        if self.max_demo_tokens:
            arena.require_room(arena.candidates, self._size)
        self._embed(arena.items[:1])  # first, so that a missing encoder costs no calls
        try:
            self._dig(mine, rng)
        finally:
            mine.describe()
        arena.teacher.gather([arena.candidates[row] for row in mine.mined.kept], 10 * self._size, 30 * self._size)
        yield self._unfinished(arena)

    def _unfinished(self, arena: Arena) -> list[Demos]:
        """The static set, from the pool as it stands. Removed rows serve only if the kept ones cannot make one."""
        kept, everyone = arena.mine.mined.kept, list(arena.mine.rows)
        groups = ([row for row in rows if arena.candidates[row].complete] for rows in (kept, everyone))
        labels = arena.mine.labels
        for rows in (*groups, kept, everyone):
            # The pool is shuffled, so its first rows are a sample. One row of each label joins it.
            rare = {labels[row]: row for row in rows}.values() if labels else ()
            rows = list(dict.fromkeys([*rows[:_STATIC_SAMPLE], *rare]))
            if arena.has_room([arena.candidates[row] for row in rows], self._size):
                break
        chosen = central_cover(
            self._embed([arena.job.pool[row] for row in rows]),
            self._size,
            labels and [labels[row] for row in rows],
            lengths=[arena.candidates[row].tokens for row in rows],
            max_length=arena.max_length,
        )
        return [tuple(rows[position] for position in chosen)]

    def _retrieval_pool(self, arena: Arena, ranking: list[Demos]) -> list[int]:
        return arena.mine.mined.kept

    def _result(self, arena: Arena, ranking: list[Demos], report: Report) -> dspy.Module:
        compiled = super()._result(arena, ranking, report)
        if self.necessity_after_retrieval:
            order = arena.retrieval_order or arena.mine.mined.kept
            prune_after_retrieval(compiled, arena.mine, order, self.metric, self.seed)
        return compiled
