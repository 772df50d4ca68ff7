"""What the training rows are worth with no language model at all."""

from collections.abc import Iterator

import numpy as np

from shotsmith.errors import InputError
from shotsmith.optimizers.auto.findings import NO_MODEL
from shotsmith.optimizers.auto.headed_plans import HeadedPlans
from shotsmith.optimizers.base import Optimizer
from shotsmith.optimizers.forecast import Workload
from shotsmith.optimizers.problem import Problem
from shotsmith.optimizers.scorer import Scorer
from shotsmith.programs.plan import Plan

_NEEDS_LABELS = "The method 'no-model' classifies, so it needs a closed set of labels. Leave it out for this task."


class NoModel(Optimizer):
    """Auto's light classifier alone, fitted on all the rows."""

    confirms = False

    def workload(self, problem: Problem) -> Workload:
        if len(problem.labels) < 2:
            raise InputError(_NEEDS_LABELS)
        return Workload(0, 0)

    def search(self, problem: Problem, evaluate: Scorer, rng: np.random.Generator) -> Iterator[list[Plan]]:
        if not (headed := HeadedPlans.of(problem, problem.train, self.metric, self.access)):
            raise InputError(_NEEDS_LABELS)
        problem.details["chosen"] = NO_MODEL
        yield [headed.fitted(problem.blank, "classifier", headed.without_replies())[0]]
