"""FEEDER's necessity search on each query's retrieved demos (the paper's Figure 5a)."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import dspy
import numpy as np

from shotsmith.optimizers.allowance import Allowance
from shotsmith.optimizers.feeder.mining import Miner
from shotsmith.optimizers.feeder.necessity import necessity
from shotsmith.optimizers.feeder.sufficiency import stand_ins
from shotsmith.optimizers.problem import Problem
from shotsmith.optimizers.scorer import Scorer
from shotsmith.optimizers.trials import Trial
from shotsmith.oracles.evaluator import Access, Evaluator
from shotsmith.programs.content import content_key
from shotsmith.programs.retrieval import RetrievingPredict


def prune_after_retrieval(
    problem: Problem, miner: Miner, metric: Callable[..., Any], access: Access, compiled: dspy.Module
) -> None:
    """Make each retriever drop the demos that the rows they stand for can do without.

    The checks are cached, and come out of the optimizer's budget. Once that is spent, demos stay as retrieved.
    """
    pool, stands_for = miner.pool, defaultdict(list)
    for row, demos in stand_ins(miner.mined).items():
        for stand_in in demos:
            stands_for[stand_in].append(row)

    def prune(rows: list[int], positions: list[int]) -> list[int]:
        retrieved = kept = tuple(rows[position] for position in positions)
        targets = sorted({target for demo in retrieved for target in stands_for[demo]})
        with Evaluator.open(metric, dataclasses.replace(access, progress=False), "Necessity") as evaluator:
            evaluate = Scorer(problem, evaluator, Allowance())

            def passes(trials: Sequence[Trial]) -> np.ndarray:
                return evaluate(pool.checks(trials, problem.train)).scores >= problem.threshold

            rng = np.random.default_rng(problem.seed)
            kept = necessity(passes, retrieved, targets, algorithm="tournament", rng=rng, max_rounds=1).demos
        return [position for position in positions if rows[position] in kept]

    for name, predictor in compiled.named_predictors():
        if name in problem.signatures and isinstance(predictor, RetrievingPredict):
            retriever = predictor.retriever
            ids = {content_key(demo, demo): row for row in miner.kept if (demo := pool[row].demos.get(name))}
            retriever.refine = functools.partial(prune, [ids[content_key(demo, demo)] for demo in retriever.spec.pool])
