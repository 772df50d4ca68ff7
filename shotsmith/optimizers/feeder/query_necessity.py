"""FEEDER's necessity search on each query's retrieved demos (the paper's Figure 5a)."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence

import dspy
import numpy as np

from shotsmith.optimizers.bootstrap import assemble
from shotsmith.optimizers.feeder.mining import Mine
from shotsmith.optimizers.feeder.necessity import necessity
from shotsmith.optimizers.feeder.sufficiency import stand_ins
from shotsmith.optimizers.trials import Trial
from shotsmith.oracles.checks import Check
from shotsmith.oracles.evaluator import Evaluator
from shotsmith.programs.retrieval import RetrievingPredict


def prune_after_retrieval(compiled: dspy.Module, mine: Mine, order: list[int]) -> None:
    """Make each retriever drop the demos that the rows they stand for can do without.

    The checks are cached, and come out of the optimizer's budget. Once that is spent, demos stay as retrieved.
    """
    job, candidates, settings = mine.arena.job, mine.arena.candidates, mine.arena.job.settings
    access = dataclasses.replace(settings.access, budget=mine.arena.evaluator.budget, progress=False)
    stands_for = defaultdict(list)
    for row, demos in stand_ins(mine.mined).items():
        for demo in demos:
            stands_for[demo].append(row)

    def pruner(rows: list[int]) -> Callable[[list[int]], list[int]]:
        def prune(positions: list[int]) -> list[int]:
            retrieved = kept = tuple(rows[position] for position in positions)
            targets = sorted({target for demo in retrieved for target in stands_for[demo]})
            with Evaluator.open(settings.metric, access, "Necessity") as evaluator:
                student = evaluator.admit(job.student)

                def passes(trials: Sequence[Trial]) -> np.ndarray:
                    checks = [
                        Check(student.using(assemble((candidates[row] for row in demos), job)), job.pool[target])
                        for demos, target in trials
                    ]
                    return np.array(
                        [outcome.score >= settings.metric_threshold for outcome in evaluator.outcomes(checks)]
                    )

                rng = np.random.default_rng(settings.seed)
                kept = necessity(passes, retrieved, targets, algorithm="tournament", rng=rng, max_rounds=1).demos
            return [position for position in positions if rows[position] in kept]

        return prune

    for name, predictor in compiled.named_predictors():
        if name in job.signatures and isinstance(predictor, RetrievingPredict):
            predictor.retriever.refine = pruner([row for row in order if name in candidates[row].demos])
