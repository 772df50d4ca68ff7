"""What the training rows are worth with no language model at all."""

from collections.abc import Iterator

import numpy as np

from shotsmith.data.rows import Row
from shotsmith.errors import InputError
from shotsmith.optimizers.auto.classifier import encoder_for
from shotsmith.optimizers.auto.findings import NO_MODEL
from shotsmith.optimizers.auto.headed_plans import HeadedPlans
from shotsmith.optimizers.base import Optimizer
from shotsmith.optimizers.forecast import Workload
from shotsmith.optimizers.problem import Problem
from shotsmith.optimizers.scorer import Scorer
from shotsmith.programs.plan import Plan


class NoModel(Optimizer):
    """Auto's light classifier alone, fitted on all the rows."""

    confirms = False

    def workload(self, problem: Problem) -> Workload:
        self._headed(problem)  # so that an estimate refuses what the run would
        return Workload(0, 0)

    def search(self, problem: Problem, evaluate: Scorer, rng: np.random.Generator) -> Iterator[list[Plan]]:
        headed = self._headed(problem)
        problem.details["chosen"] = NO_MODEL
        yield [headed.fitted(problem.blank, "classifier", headed.without_replies())[0]]

    def _default_embedder(self, rows: list[Row]) -> str:
        return encoder_for(rows)

    def _headed(self, problem: Problem) -> HeadedPlans:
        if not (headed := HeadedPlans.of(problem, problem.train, self.metric, self.access)):
            raise InputError(
                "The method 'no-model' classifies, so it needs a closed set of labels, one predictor that gives the "
                "label from a row's inputs, and a metric that calls no model. Leave it out for this task."
            )
        return headed
